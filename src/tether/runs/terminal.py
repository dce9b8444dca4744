"""Formats and prints text safely.

Names and messages may come from someone else's files. They must not be able to send control codes to a terminal, to
forge a line of output, or to fail on a stream with a narrow encoding.
"""

import os
import re
import sys
from collections.abc import Iterable
from typing import TextIO

# Control characters, line and paragraph separators, overrides of text direction, and the surrogates that stand for
# undecodable bytes.
_UNSAFE_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_ASCII_SPELLINGS = {
    "±": "+/-",
    "×": "x",
    "–": "-",
    "…": "...",
    "≈": "~",
    "≤": "<=",
    "≥": ">=",
    "“": '"',
    "”": '"',
    "λ": "lambda",
    "δ": "delta",
    "Σ": "sum",
    "µ": "u",
    "²": "^2",
    "·": "*",
}


def format_number(value: float, digits: int = 4) -> str:
    """Round to `digits` significant digits, but write a large number in full and not with an exponent."""
    rounded = f"{value:.{digits}g}"
    return f"{value:,.0f}" if abs(float(rounded)) >= 1000 else rounded


def escaped(text: object) -> str:
    """Return the text as one line, in which each unsafe character is written as a Python escape sequence."""
    return _UNSAFE_CHARACTER.sub(lambda match: ascii(match[0]).strip("'"), str(text))


def without_colours(text: str) -> str:
    """Remove ANSI colour codes, which `escaped` would otherwise spell out."""
    return re.sub(r"\x1b\[[\d;]*m", "", text)


def split_lines(text: object, names: Iterable[object] = ()) -> list[str]:
    """Split the text at its line breaks. A line break inside one of the `names` is escaped instead."""
    text = str(text)
    visible_names = [str(name) for name in names if str(name).strip("\n")]
    # The longest names go first, because one name may contain another.
    for name in sorted(visible_names, key=len, reverse=True):
        text = text.replace(name, escaped(name))
    return text.split("\n")


def indented_lines(message: object) -> list[str]:
    """Split a message into lines. All but the first are indented, so that none can pass for a message of its own."""
    first, *rest = split_lines(message)
    return [first, *(f"  {line}" if line else "" for line in rest)]


def encodable(line: object, stream: TextIO) -> str:
    """Escape the line, and replace each character that the stream's encoding lacks."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    characters = [
        character if character.encode(encoding, "ignore") else _ASCII_SPELLINGS.get(character, character)
        for character in escaped(line)
    ]
    return "".join(characters).encode(encoding, "backslashreplace").decode(encoding)


def write_lines(stream: TextIO | None, *lines: object) -> None:
    """Write the lines in one call, because another thread may be writing too."""
    # A program without a console has None for its streams.
    if not stream:
        return
    try:
        stream.write("".join(f"{encodable(line, stream)}\n" for line in lines))
        stream.flush()
    except BrokenPipeError:
        # The reader has exited, as `head` does. Further output is discarded, so the run and its exit status are safe.
        with open(os.devnull, "wb") as null_device:
            os.dup2(null_device.fileno(), stream.fileno())


def print_output(*lines: object) -> None:
    """Print a command's result on standard output."""
    write_lines(sys.stdout, *lines)


def print_notice(message: object) -> None:
    """Print progress, a warning or an error on standard error."""
    write_lines(sys.stderr, *indented_lines(message))
