"""Splits the values of `--vary NAME=A,B,C`, which `sweep`, `tune` and `eval` take."""

import re
from collections.abc import Iterable

from tether.cli.flags import parse_pairs
from tether.errors import TetherError
from tether.parsing import unquoted

# One value in a comma-separated list. A comma inside brackets or quotes does not end the value.
_VALUE = re.compile(r"""(?:\[[^]]*]|\([^)]*\)|\{[^}]*}|'[^']*'|"[^"]*"|[^,])+""")


def parse_vary(texts: Iterable[str]) -> dict[str, list[str]]:
    """Return the values to try for each name, still as text."""
    return {name: _split_values(name, text) for name, text in parse_pairs("vary", texts).items()}


def _split_values(name: str, text: str) -> list[str]:
    """Split at semicolons if there are any, so that numbers may contain commas. Otherwise split at commas."""
    text = unquoted(text)
    is_one_bracketed_list = re.fullmatch(r"\[[^][]*]", text)
    if is_one_bracketed_list:
        text = text[1:-1]
    has_semicolons = ";" in text
    pieces = text.split(";") if has_semicolons else _VALUE.findall(text)
    values = [piece.strip() for piece in pieces if piece.strip()]
    if not values:
        raise TetherError(f"--vary {name} is given no values.")
    if not has_semicolons and _looks_like_split_numbers(values):
        raise TetherError(
            f"--vary {name}={text:.60} is ambiguous. Give each value once, and write numbers as 0.5 and 1000, "
            "or separate them with semicolons."
        )
    return values


def _looks_like_split_numbers(values: list[str]) -> bool:
    """Splitting `1,000` leaves a whole number with a leading zero, and splitting `0,1,0,5` leaves one that repeats."""
    whole_numbers = [value for value in values if re.fullmatch(r"-?\d+", value)]
    has_leading_zero = any(re.match(r"0\d", number) for number in whole_numbers)
    return has_leading_zero or len(set(whole_numbers)) < len(whole_numbers)
