"""Reads numbers and words as people type them. Where a text has two readings, the error says how to write each."""

import math
import re
import warnings
from decimal import Decimal, DecimalException

BOOLEAN_WORDS = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}
NONE_WORDS = ("none", "null")
_SUFFIXES = {"k": 10**3, "m": 10**6, "b": 10**9}
# A count with more digits is refused before it is expanded, since 1e999999999 would take long.
_MAX_DIGITS = 30
# Digits grouped in thousands by one separator, or in the Indian way, and perhaps a fraction after another separator.
_GROUPED = re.compile(
    r"(?P<whole>[+-]?[1-9]\d{0,2}(?P<mark>[,.'’\s])(?:\d\d,)*\d{3}(?:(?P=mark)\d{3})*)"
    r"(?:(?!(?P=mark))[.,](?P<fraction>\d+))?"
)
# As in 1,500 or 1.500, whose separator may mark either thousands or a fraction.
_ONE_SEPARATOR = re.compile(r"[+-]?[1-9]\d{0,2}[,.]\d{3}")
_QUOTED = re.compile(r"""'([^']*)'|"([^"]*)"|[‘“„]([^‘’“”]*)[’”“]""")


class Ambiguous(ValueError):
    """A text with two readings. The caller puts the name of what it was reading before the message."""


def unquoted(text: str) -> str:
    """The text without the quotes that cmd.exe leaves in, or that a word processor has made curly."""
    text = text.strip()
    quoted = _QUOTED.fullmatch(text)
    return quoted[quoted.lastindex or 0] if quoted else text


def number(text: str) -> Decimal:
    """Read `0.5`, `0,5`, `1e-3`, `1,000.5`, `1.000,5` or `1 000`. A single point is a decimal point."""
    text = unquoted(text).replace("−", "-")
    grouped = _GROUPED.fullmatch(text)
    if _ONE_SEPARATOR.fullmatch(text):
        if "," in text:
            raise Ambiguous(_both_readings(text))
    elif grouped:
        whole = re.sub(r"[^\d+-]", "", grouped["whole"])
        text = f"{whole}.{grouped['fraction'] or ''}"
    with_decimal_point = re.sub(r"^([+-]?\d+),(?=\d)", r"\1.", text)
    try:
        return Decimal(with_decimal_point)
    except DecimalException:
        raise ValueError(text) from None


def count(text: str) -> int:
    """Read a whole number, which may be written as `200k`, `1.5M` or `1,000`."""
    text = unquoted(text)
    suffix = text[-1:] if text[-1:].lower() in _SUFFIXES else ""
    digits = text.removesuffix(suffix).strip()
    if _ONE_SEPARATOR.fullmatch(digits):
        # 1.500M and 1,500 are clear. 1,500M and 1.500 are not.
        if ("," in digits) == bool(suffix):
            raise Ambiguous(_both_readings(digits, suffix))
        digits = digits.replace(",", "")
    value = number(digits)
    if not value.is_finite() or value.adjusted() > _MAX_DIGITS:
        raise ValueError(text)
    value *= _SUFFIXES.get(suffix.lower(), 1)
    if value % 1:
        raise ValueError(text)
    return int(value)


def sizes(text: str, maximum: float | None) -> list[str]:
    """Split a list of whole numbers up to `maximum`. `64,64` is two numbers, and `1,024` is one."""
    # No size starts with a zero, so such digits belong to the number before them.
    text = re.sub(r"(?<![\d.])([1-9])[, ](0\d\d)(?!\d)", r"\1\2", unquoted(text))
    if text.startswith(("[", "(")):
        return items(text)
    for first, second in re.findall(r"(?<![\d.])([1-9]),(\d{3})(?!\d)", text):
        # 8,128 is surely two sizes, since both are powers of two. 8,192 may well be one.
        are_powers_of_two = int(first).bit_count() == int(second).bit_count() == 1
        if int(first + second) <= (maximum or math.inf) and not are_powers_of_two:
            raise Ambiguous(
                f"{first},{second} is ambiguous. Write {first}{second} for one, or {first} {second} for two."
            )
    return items(text)


def items(text: str) -> list[str]:
    """Split a list at commas, spaces and brackets."""
    return [unquoted(item) for item in re.findall(r"[^,\s()\[\]]+", unquoted(text))]


def ends_of_range(text: str) -> tuple[int | float, int | float]:
    """Read a range such as `0.8..1.2`, `0.8:1.2`, `0.8 to 1.2` or `(0.8, 1.2)`. A whole number stays an int."""
    bare = unquoted(text).strip("()[] ")
    separator = r"\.\.+|:|;|\sto\s" if re.search(r"\.\.|:|;|\sto\s", bare) else r",\s*|\s+"
    low, high = (end.strip() for end in re.split(separator, bare))
    return _int_or_float(low), _int_or_float(high)


def _int_or_float(text: str) -> int | float:
    return int(text) if re.fullmatch(r"[+-]?\d+", text) else float(number(text))


def formulas(text: str) -> list[str]:
    """Split a list of formulas, such as `obs[3], 2 * obs[4]`, at commas and at spaces that no operator adjoins."""
    pieces = re.split(r"[,;]|(?<=[\]\d)])\s+(?=[\w(])", unquoted(text))
    return [piece for piece in pieces if piece.strip()]


def warn_if_point_may_mark_thousands(what: str, text: str) -> None:
    """Warn that `25.000` is read as 25, since someone who meant 25 would seldom write the zeros."""
    text = unquoted(text)
    if re.fullmatch(r"[+-]?[1-9]\d{0,2}\.\d\d0", text):
        warnings.warn(
            f"{what}: {text} is read as {float(text):g}. For thousands, write {text.replace('.', '')}.", stacklevel=1
        )


def _both_readings(digits: str, suffix: str = "") -> str:
    as_thousands = re.sub("[,.]", "", digits) + suffix
    as_fraction = f"{float(digits.replace(',', '.')):g}{suffix}"
    return (
        f"{digits}{suffix} is ambiguous. Write {as_thousands} if the mark separates thousands, or else {as_fraction}."
    )
