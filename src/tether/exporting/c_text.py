"""Writes numbers and text as C source. The user's text is escaped, so that it can never become code."""

import json
import re
import textwrap
from typing import Any, NamedTuple

import numpy as np

_COMMENT_WIDTH = 112
# A C compiler need not accept a long string literal, so long text is cut into pieces of this many characters.
_STRING_PIECE_LENGTH = 80
_NUMBERS_PER_LINE = 7


def identifier(stem: str) -> str:
    """A valid C identifier that resembles a file's name."""
    name = re.sub(r"[^A-Za-z0-9]+", "_", stem).strip("_")
    if name[:1].isalpha():
        return name
    return f"policy_{name}" if name else "policy"


def number(value: Any) -> str:
    """The value as a C `float`."""
    if np.isnan(value):
        return "NAN"
    if np.isinf(value):
        return "INFINITY" if value > 0 else "-INFINITY"
    return f"{np.float32(value)!s}f"


def comment(text: object, indent: str = "") -> list[str]:
    """Wrap the text into lines of ASCII that are safe to put inside a C comment."""
    printable = re.sub(r"[^ -~]", lambda match: ascii(match[0])[1:-1], str(text))
    # A space is put inside each `*/` and `/*`, which end and start a comment, and each `??`, which starts a trigraph.
    safe = re.sub(r"\*(?=/)|/(?=\*)|\?(?=\?)", r"\g<0> ", printable)
    return textwrap.wrap(safe, _COMMENT_WIDTH, initial_indent=indent, subsequent_indent=f"{indent}  ") or [""]


def strings(content: Any) -> list[str]:
    """C string literals that, joined together, are the content as JSON."""
    text = json.dumps(content, allow_nan=False).replace("\x7f", "\\u007f")
    literals = []
    for start in range(0, len(text), _STRING_PIECE_LENGTH):
        piece = text[start : start + _STRING_PIECE_LENGTH]
        # A question mark is escaped because it could start a trigraph.
        escaped = re.sub(r'[\\"?]', r"\\\g<0>", piece)
        literals.append(f'"{escaped}"')
    return literals


class Table(NamedTuple):
    """A constant array in the C source."""

    name: str
    type: str  # the C type of an entry
    values: np.ndarray

    @property
    def size(self) -> int:
        return self.values.size

    @property
    def lines(self) -> list[str]:
        """The lines between the braces of the array's initialiser."""
        if self.type == "float":
            entries = [f"{number(value)}," for value in self.values.ravel()]
        else:
            entries = [f"{int(value)}," for value in self.values.ravel()]
        starts = range(0, len(entries), _NUMBERS_PER_LINE)
        return [" ".join(entries[start : start + _NUMBERS_PER_LINE]) for start in starts]
