"""Any Python value in a form that TOML gives back: as it is, as the text of a literal, or as a mark in its place."""

import ast
import contextlib
import datetime
import math
import tomllib
from typing import Any

import tomli_w

from tether.errors import TetherError
from tether.storage.files import is_text

# Stands for something that was a Python object, and must be passed again.
OBJECT = "<python object>"
_LITERAL = "python_literal"
# Both parsers recurse, so how deep they can go depends on who calls them. These are safe.
_DEEPEST_PLAIN, _DEEPEST_LITERAL = 16, 150
# Python neither prints nor reads a number of over 4,300 digits.
_MOST_BITS = 14_000


def stored(value: Any) -> Any:
    with contextlib.suppress(ValueError):
        plain = _plain(value, _DEEPEST_PLAIN)
        if plain != OBJECT and not _is_literal(plain):
            return plain
    with contextlib.suppress(ValueError, RecursionError):
        return {_LITERAL: _spelled(value, _DEEPEST_LITERAL)}
    return OBJECT


def restored(value: Any) -> Any:
    if not _is_literal(value):
        return value
    try:
        tree = ast.parse(value[_LITERAL].strip(), mode="eval")
        return ast.literal_eval(_NamedFloats().visit(tree))
    except (ValueError, SyntaxError, TypeError, AttributeError, RecursionError, MemoryError):
        raise TetherError(f"{value[_LITERAL]!r:.60} in the settings is not a Python literal.") from None


class _NamedFloats(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(float(node.id)) if node.id in ("nan", "inf") else node


def _is_literal(value: Any) -> bool:
    return isinstance(value, dict) and list(value) == [_LITERAL]


def _plain(value: Any, depth: int) -> Any:
    """In TOML's own types, or else it raises ValueError."""
    if isinstance(value, float):
        return math.nan if math.isnan(value) else float(value)
    if isinstance(value, int) and value.bit_length() <= _MOST_BITS:
        return value if isinstance(value, bool) else int(value)
    if is_text(value):
        return str.__str__(value)
    if isinstance(value, list) and depth:
        return [_plain(item, depth - 1) for item in value]
    if isinstance(value, dict) and depth and all(map(is_text, value)):
        return {str.__str__(key): _plain(item, depth - 1) for key, item in value.items()}
    if isinstance(value, datetime.date | datetime.time) and tomllib.loads(tomli_w.dumps({"x": value}))["x"] == value:
        return value
    raise ValueError


def _spelled(value: Any, depth: int) -> str:
    """As `repr` has it, but the same in every process. Raises ValueError for what is not a literal."""
    kind = type(value)
    if isinstance(value, float):
        return repr(float(value))
    if isinstance(value, str):
        return str.__repr__(value)
    if kind in (int, bool, bytes, complex, type(None)) and (kind is not complex or math.isfinite(abs(value))):
        return repr(value)
    if kind not in (list, tuple, set, dict) or not depth:
        raise ValueError
    items = [_spelled(item, depth - 1) for item in value]
    if kind is dict:
        return (
            "{"
            + ", ".join(f"{key}: {_spelled(x, depth - 1)}" for key, x in zip(items, value.values(), strict=True))
            + "}"
        )
    if kind is set:
        return "{" + ", ".join(sorted(items)) + "}" if items else "set()"
    return f"[{', '.join(items)}]" if kind is list else f"({', '.join(items)}{',' * (len(items) == 1)})"
