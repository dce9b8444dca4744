"""Numbers and users' text as C source, in which text stays text."""

import json
import re
import textwrap
from typing import Any, NamedTuple

import numpy as np

_WIDTH = 112


def identifier(stem: str) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "_", stem).strip("_")
    return name if name[:1].isalpha() else f"policy_{name}".rstrip("_")


def number(value: Any) -> str:
    if not np.isfinite(value):
        return "NAN" if np.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
    return f"{np.float32(value)!s}f"


def comment(text: object, indent: str = "") -> list[str]:
    """Lines of ASCII that neither end a comment, nor start one, nor hold a trigraph."""
    plain = re.sub(r"[^ -~]", lambda found: ascii(found[0])[1:-1], str(text))
    plain = re.sub(r"\*(?=/)|/(?=\*)|\?(?=\?)", r"\g<0> ", plain)
    return textwrap.wrap(plain, _WIDTH, initial_indent=indent, subsequent_indent=f"{indent}  ") or [""]


def strings(content: Any) -> list[str]:
    """Literals that spell its JSON. A compiler need not take a long one."""
    text = json.dumps(content, allow_nan=False).replace("\x7f", "\\u007f")
    pieces = (text[start : start + 80] for start in range(0, len(text), 80))
    return ['"' + re.sub(r'[\\"?]', r"\\\g<0>", piece) + '"' for piece in pieces]


class Table(NamedTuple):
    """A constant array."""

    name: str
    type: str
    values: np.ndarray

    @property
    def size(self) -> int:
        return self.values.size

    @property
    def lines(self) -> list[str]:
        words = [f"{number(x) if self.type == 'float' else int(x)}," for x in self.values.ravel()]
        return [" ".join(words[start : start + 7]) for start in range(0, len(words), 7)]
