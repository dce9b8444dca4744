"""Turns the text of an `--env-arg` into a Python value.

Some text has two readings: `1,024` may be a number or a pair, and `off` may be False or a word. The type that the
environment expects then decides. If that type is unknown, the user is told how to write each reading.
"""

import ast
import contextlib
import math
import re
import warnings
from typing import Any

from tether import parsing
from tether.errors import TetherError
from tether.parsing import BOOLEAN_WORDS, NONE_WORDS, Ambiguous
from tether.runs.arguments import expected_type

# These words stand for constants, in upper or lower case.
_CONSTANTS = {
    "true": True,
    "false": False,
    "inf": math.inf,
    "infinity": math.inf,
    "nan": math.nan,
    **dict.fromkeys(NONE_WORDS),
}
_PARSE_ERRORS = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)

# A plain number or truth value means the same to every environment, so the environment need not be imported.
_UNAMBIGUOUS = re.compile(r"-?(0|[1-9]\d*)(\.\d*[1-9])?|true|false", re.IGNORECASE)
# Ambiguous text that a working command may hold, meaning a string or a pair: `off`, `007`, `1,5` and `a,b=c`.
# It keeps that reading, with a warning in place of an error.
_TOLERATED = re.compile(r"[a-z]+|0\d+|-?\d+,(0|[1-9]\d*)|[^\d\[({].*=.*", re.IGNORECASE)
# As in `1,count=2`.
_SEVERAL_ARGUMENTS = re.compile(r"[^=\[({]*[,; ] *\w+=.*")
# Digits with any marks of thousands or fractions, and an exponent or a suffix such as k.
_NUMBER_LIKE = re.compile(r"[-+−]?\d[\d,.'’\s]*(e[-+]?\d+|[kmb])?", re.IGNORECASE)
# Text that was clearly meant as a list or a table.
_COLLECTION_LIKE = re.compile(r"[\[({][-\d\s\[({'\"]|\[.*,.*\]$")


def parse_env_arg(name: str, text: str, env: Any) -> Any:
    """Return the value of the argument `name` of the environment `env`, which this may import."""
    expected = None if _UNAMBIGUOUS.fullmatch(text) else expected_type(env, name)
    try:
        return _parse(name, text, expected)
    except Ambiguous as error:
        if expected is None and _TOLERATED.fullmatch(text):
            value = _python_literal(text, fallback=text)
            warnings.warn(f"--env-arg {name}: {error} It is read as {value!r}.", stacklevel=1)
            return value
        raise TetherError(f"--env-arg {name}: {error}") from None


def _parse(name: str, text: str, expected: type | None) -> Any:
    bare = parsing.unquoted(text)
    text_advice = f"""For text, write "{name}='{text:.60}'"."""
    if expected is bool and bare.lower() in BOOLEAN_WORDS:
        return BOOLEAN_WORDS[bare.lower()]
    # Quotes make a string, except around digits where the environment expects a number.
    is_expected_number = expected in (int, float) and re.fullmatch(r"[-+.,\d]+", bare)
    if bare != text and not is_expected_number:
        return _parse_quoted(text, bare)
    if expected is str:
        return _parse_expected_string(text, text_advice)
    if expected is bool and text.isalpha() and text.lower() not in NONE_WORDS:
        raise Ambiguous(f"it takes true or false, not {text:.60}. {text_advice}")
    if _SEVERAL_ARGUMENTS.fullmatch(text):
        raise Ambiguous(f"{text:.60} looks like several arguments. Give each its own --env-arg. {text_advice}")

    if _NUMBER_LIKE.fullmatch(bare):
        if "," in bare:
            number = _parse_number_with_commas(name, bare, expected)
        else:
            number = _parse_number(name, bare, expected, text_advice)
        if number is not None:
            return number

    try:
        return _parse_lenient_literal(text, text_advice)
    except Ambiguous:
        raise
    except _PARSE_ERRORS:
        if _COLLECTION_LIKE.match(text):
            problem = f"{text:.60} is not a list such as [1, 1024] or ['a.csv'], or a table."
            raise Ambiguous(f"{problem} {text_advice}") from None
        return text


def _parse_quoted(text: str, bare: str) -> Any:
    """Read quoted text as a Python string, except that a backslash in a Windows path is not an escape."""
    has_python_quotes = text[0] in "'\""
    is_windows_path = re.match(r"\w:\\[^\\]", bare)
    if has_python_quotes and not is_windows_path:
        return _python_literal(text, fallback=bare)
    return bare


def _parse_expected_string(text: str, text_advice: str) -> Any:
    """Read an argument that is expected to be a string. A Python literal, or `none`, still has its own value."""
    # As a number, a version such as 1.10 would lose its last digit.
    if re.fullmatch(r"\d+\.\d+0", text):
        raise Ambiguous(f"{text} is ambiguous. For a number, write {float(text)}. {text_advice}")
    if text == "none":
        return None
    return _python_literal(text, fallback=text)


def _parse_number(name: str, text: str, expected: type | None, text_advice: str) -> float | None:
    """Read a number that has no comma. Return None to leave it to be read as a Python literal."""
    expects_number = expected in (int, float)
    has_leading_zero = re.fullmatch(r"[-+]?0\d+", text)
    if has_leading_zero and not expects_number:
        raise Ambiguous(f"{text} is ambiguous. For a number, write {int(text)}. {text_advice}")
    # 2.0 stays a float, even if the argument's default is an int.
    is_written_as_float = re.fullmatch(r"[-+]?\d+\.0?", text)
    if expected is int and not is_written_as_float:
        try:
            return parsing.count(text)
        except Ambiguous:
            raise
        except ValueError:
            pass
    # This warns if the point may be a mark of thousands, as in 25.000.
    parsing.warn_if_point_may_mark_thousands(f"--env-arg {name}", text)
    has_typographic_minus = text.startswith("−")
    if expects_number or has_typographic_minus:
        with contextlib.suppress(ValueError):
            return float(parsing.number(text))
    return None


def _parse_number_with_commas(name: str, text: str, expected: type | None) -> float | None:
    """Read text such as `1,024` as one number. Return None if it is not one, and so may be a tuple.

    Nobody pads the items of a tuple with zeros, and nobody puts a space after a comma inside a number.
    """
    is_zero_padded = re.search(r"(^|,)-?0\d", text)
    as_list = "[" + re.sub(r",0*(?=\d)", ", ", text) + "]"
    if expected is tuple and is_zero_padded:
        raise Ambiguous(f"{text} is ambiguous. Write a list without thousands marks, as in [1024] or {as_list}.")
    if expected is tuple or ", " in text:
        return None
    readings = _readings_as_number(text, expected)
    if not readings:
        return None
    is_decimal_fraction = expected is float and text.startswith(("0,", "-0,"))
    if len(readings) == 1 and (is_zero_padded or is_decimal_fraction):
        return readings[0]
    numbers = " or ".join(str(reading) for reading in readings)
    raise Ambiguous(f'{text} is ambiguous. Write {numbers} for one number, or "{name}={as_list}" for a list.')


def _readings_as_number(text: str, expected: type | None) -> list[float]:
    """Return the distinct numbers that the text could be, if its commas mark thousands or a decimal fraction."""
    readings: list[float] = []
    with contextlib.suppress(ValueError):
        readings.append(parsing.count(text))
    if expected is int and readings:
        return readings
    if re.fullmatch(r"-?\d+,\d+", text):
        text = text.replace(",", ".")
    with contextlib.suppress(ValueError):
        as_float = float(parsing.number(text))
        if as_float not in readings:
            readings.append(as_float)
    return readings


def _python_literal(text: str, fallback: str) -> Any:
    try:
        return ast.literal_eval(text)
    except _PARSE_ERRORS:
        return fallback


def _parse_lenient_literal(text: str, text_advice: str) -> Any:
    """Read a Python literal in which `true` or `null` may have any case, and words in brackets need no quotes."""
    tree = ast.parse(text, mode="eval")
    return ast.literal_eval(_WordsToConstants(text, text_advice).visit(tree))


class _WordsToConstants(ast.NodeTransformer):
    """A transformer that replaces the bare words in a syntax tree with constants, so that it becomes a literal."""

    def __init__(self, text: str, text_advice: str) -> None:
        self._text = text
        self._text_advice = text_advice
        self._is_collection = bool(re.match(r"\[|\{.*:|\(.*,", text))

    def visit_Name(self, node: ast.Name) -> ast.AST:
        word = node.id.lower()
        if word in _CONSTANTS:
            return ast.Constant(_CONSTANTS[word])
        if word in BOOLEAN_WORDS:
            # A word such as `yes` or `off` could be a truth value or a string.
            truth = str(BOOLEAN_WORDS[word]).lower()
            advice = self._text_advice if node.id == self._text else "For text, put it in quotes."
            raise Ambiguous(f"{node.id} is ambiguous. For a truth value, write {truth}. {advice}")
        return ast.Constant(node.id) if self._is_collection else node

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        # Python would read [1,000] as [1, 0].
        if node.value == 0 and re.match(r"0\d", ast.get_source_segment(self._text, node) or ""):
            raise ValueError
        return node
