"""Reads numbers and words as people type them. Where there are two readings, it says how to write each."""

import math
import re
import warnings
from decimal import Decimal, DecimalException

TRUTHS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
NOTHING = ("none", "null")
_SUFFIXES = {"k": 10**3, "m": 10**6, "b": 10**9}
# Thousands, grouped by one mark throughout or in the Indian way, and then perhaps a fraction after another mark.
_GROUPED = re.compile(
    r"(?P<whole>[+-]?[1-9]\d{0,2}(?P<mark>[,.'’\s])(?:\d\d,)*\d{3}(?:(?P=mark)\d{3})*)"
    r"(?:(?!(?P=mark))[.,](?P<fraction>\d+))?"
)
_ONE_MARK = re.compile(r"[+-]?[1-9]\d{0,2}[,.]\d{3}")


class Ambiguous(ValueError):
    """Its words follow the name of what was being read."""


def unquoted(text: str) -> str:
    """Without the quotes that cmd.exe leaves in, or that a word processor curled."""
    found = re.fullmatch(r"""'([^']*)'|"([^"]*)"|[‘“„]([^‘’“”]*)[’”“]""", text := text.strip())
    return found[found.lastindex or 0] if found else text


def number(text: str) -> Decimal:
    """From `0.5`, `0,5`, `1e-3`, `1,000.5`, `1.000,5` or `1 000`. A lone point is a decimal point."""
    text = unquoted(text).replace("−", "-")
    if _ONE_MARK.fullmatch(text):
        if "," in text:
            raise Ambiguous(_both(text))
    elif grouped := _GROUPED.fullmatch(text):
        text = re.sub(r"[^\d+-]", "", grouped["whole"]) + f".{grouped['fraction'] or ''}"
    try:
        return Decimal(re.sub(r"^([+-]?\d+),(?=\d)", r"\1.", text))
    except DecimalException:
        raise ValueError(text) from None


def count(text: str) -> int:
    """A whole number, also from `200k`, `1.5M` or `1,000`."""
    text = unquoted(text)
    suffix = text[-1:] if text[-1:].lower() in _SUFFIXES else ""
    digits = text.removesuffix(suffix).strip()
    # Before a suffix a point is a decimal point, and without one a comma marks thousands.
    if _ONE_MARK.fullmatch(digits) and ("," in digits) == bool(suffix):
        raise Ambiguous(_both(digits, suffix))
    value = number(digits.replace(",", "") if _ONE_MARK.fullmatch(digits) else digits)
    if not value.is_finite() or value.adjusted() > 30 or (value := value * _SUFFIXES.get(suffix.lower(), 1)) % 1:
        raise ValueError(text)
    return int(value)


def sizes(text: str, most: float | None) -> list[str]:
    """The items of a list of whole numbers up to `most`, in which `64,64` is two and `1,024` is one."""
    text = re.sub(r"(?<![\d.])([1-9])[, ](0\d\d)(?!\d)", r"\1\2", unquoted(text))
    for first, second in re.findall(r"(?<![\d.])([1-9]),(\d{3})(?!\d)", "" if text.startswith(("[", "(")) else text):
        # 8,128 is surely two sizes, and 8,192 may well be one.
        if int(first + second) <= (most or math.inf) and not int(first).bit_count() == int(second).bit_count() == 1:
            raise Ambiguous(
                f"{first},{second} is ambiguous. Write {first}{second} for one, or {first} {second} for two."
            )
    return items(text)


def items(text: str) -> list[str]:
    return [unquoted(item) for item in re.findall(r"[^,\s()\[\]]+", unquoted(text))]


def doubt_point(what: str, text: str) -> None:
    """`25.000` is 25, but one who meant that would seldom write the zeros."""
    if re.fullmatch(r"[+-]?[1-9]\d{0,2}\.\d\d0", text := unquoted(text)):
        warnings.warn(
            f"{what}: {text} is read as {float(text):g}. For thousands, write {text.replace('.', '')}.", stacklevel=1
        )


def _both(digits: str, suffix: str = "") -> str:
    thousands, fraction = re.sub("[,.]", "", digits) + suffix, f"{float(digits.replace(',', '.')):g}{suffix}"
    return f"{digits}{suffix} is ambiguous. Write {thousands} if the mark parts thousands, or else {fraction}."
