"""Writes text that may be someone else's, so that it can neither command a terminal nor fail to be encoded."""

import os
import re
import sys
from collections.abc import Iterable
from typing import TextIO

# Controls, line and paragraph separators, overrides of direction, and the halves that stand for undecodable bytes.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_IN_ASCII = {"±": "+/-", "×": "x", "–": "-", "…": "...", "≈": "~", "≤": "<=", "≥": ">=", "“": '"', "”": '"'}
_IN_ASCII |= {"λ": "lambda", "δ": "delta", "Σ": "sum", "µ": "u", "²": "^2", "·": "*"}


def escaped(text: object) -> str:
    """One line, with each control character spelled as Python would."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def lines_of(text: object, names: Iterable[object] = ()) -> list[str]:
    """A line break inside one of the `names` is part of that name."""
    text = str(text)
    for name in sorted((str(name) for name in names if str(name).strip("\n")), key=len, reverse=True):
        text = text.replace(name, escaped(name))
    return text.split("\n")


def hanging(message: object) -> list[str]:
    """Later lines are indented, so that none can pass for a message of its own."""
    first, *rest = lines_of(message)
    return [first, *(line and f"  {line}" for line in rest)]


def fitted(line: object, stream: TextIO) -> str:
    encoding = getattr(stream, "encoding", None) or "utf-8"
    spelled = "".join(x if x.encode(encoding, "ignore") else _IN_ASCII.get(x, x) for x in escaped(line))
    return spelled.encode(encoding, "backslashreplace").decode(encoding)


def write(stream: TextIO | None, *lines: object) -> None:
    """In one piece, since another thread may be writing too. A program without a console has no stream.

    A reader that has gone, as `head` does, costs neither the run nor its exit status.
    """
    if not stream:
        return
    try:
        stream.write("".join(f"{fitted(line, stream)}\n" for line in lines))
        stream.flush()
    except BrokenPipeError:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())


def print_output(*lines: object) -> None:
    """A result, on standard output."""
    write(sys.stdout, *lines)


def print_notice(message: object) -> None:
    """Anything else, on standard error."""
    write(sys.stderr, *hanging(message))
