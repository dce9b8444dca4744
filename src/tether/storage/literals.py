"""Stores Python values in TOML, so that they are read back unchanged.

A value is stored in the first of these forms that can hold it:

1. As itself, if it is made only of TOML's own types.
2. As the text of a Python literal. The tuple (1, None) becomes {"python_literal": "(1, None)"}.
3. As the placeholder `OBJECT`. The value is lost, and the user must pass it again.
"""

import ast
import contextlib
import datetime
import math
import tomllib
from typing import Any

import tomli_w

from tether.errors import TetherError
from tether.storage.validation import is_text

OBJECT = "<python object>"
_LITERAL_KEY = "python_literal"
# The parsers of TOML and of Python both recurse, so the nesting that they can read depends on the depth of the
# caller's stack. These depths are safe.
_MAX_TOML_DEPTH = 16
_MAX_LITERAL_DEPTH = 150
# Python neither prints nor reads an integer of over 4,300 digits.
_MAX_INTEGER_BITS = 14_000


def to_toml(value: Any) -> Any:
    with contextlib.suppress(ValueError):
        native = _to_native(value, _MAX_TOML_DEPTH)
        # A value that looks like one of the other two forms would be misread, so it is stored as a literal.
        if native != OBJECT and not _is_stored_literal(native):
            return native
    with contextlib.suppress(ValueError, RecursionError):
        return {_LITERAL_KEY: _to_literal(value, _MAX_LITERAL_DEPTH)}
    return OBJECT


def from_toml(stored: Any) -> Any:
    """Invert `to_toml`. The placeholder `OBJECT` is returned as it is."""
    if _is_stored_literal(stored):
        return parse_literal(stored[_LITERAL_KEY])
    return stored


def parse_literal(text: str) -> Any:
    """Evaluate a Python literal, in which `nan` and `inf` are allowed too. No code is run."""
    try:
        tree = ast.parse(text.strip(), mode="eval")
        return ast.literal_eval(_NonFiniteFloats().visit(tree))
    except (ValueError, SyntaxError, TypeError, AttributeError, RecursionError, MemoryError):
        raise TetherError(f"{text!r:.60} in the settings is not a Python literal.") from None


class _NonFiniteFloats(ast.NodeTransformer):
    """Replaces the names `nan` and `inf` with constants. `repr` writes them, but `literal_eval` cannot read them."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(float(node.id)) if node.id in ("nan", "inf") else node


def _is_stored_literal(value: Any) -> bool:
    return isinstance(value, dict) and list(value) == [_LITERAL_KEY]


def _to_native(value: Any, depth_left: int) -> Any:
    """Convert the value to TOML's own types, or raise ValueError. An instance of a subclass becomes a built-in."""
    if isinstance(value, bool):
        return value
    if isinstance(value, float):
        # Lists that hold NaN compare equal only if it is the same object in each.
        return math.nan if math.isnan(value) else float(value)
    if isinstance(value, int) and value.bit_length() <= _MAX_INTEGER_BITS:
        return int(value)
    if is_text(value):
        return str.__str__(value)
    if isinstance(value, list) and depth_left > 0:
        return [_to_native(item, depth_left - 1) for item in value]
    if isinstance(value, dict) and depth_left > 0 and all(map(is_text, value)):
        return {str.__str__(key): _to_native(item, depth_left - 1) for key, item in value.items()}
    if isinstance(value, datetime.date | datetime.time) and _survives_toml(value):
        return value
    raise ValueError


def _survives_toml(value: Any) -> bool:
    return tomllib.loads(tomli_w.dumps({"value": value}))["value"] == value


def _to_literal(value: Any, depth_left: int) -> str:
    """Write the value as `repr` does, or raise ValueError. Sets are sorted, so every process writes the same text."""
    kind = type(value)
    if isinstance(value, float):
        return repr(float(value))
    if isinstance(value, str):
        return str.__repr__(value)
    if value is None or kind in (int, bool, bytes):
        return repr(value)
    if kind is complex and math.isfinite(abs(value)):
        return repr(value)
    if kind not in (list, tuple, set, dict) or depth_left == 0:
        raise ValueError

    if kind is dict:
        pairs = [f"{_to_literal(key, depth_left - 1)}: {_to_literal(value[key], depth_left - 1)}" for key in value]
        return "{" + ", ".join(pairs) + "}"
    items = [_to_literal(item, depth_left - 1) for item in value]
    if kind is list:
        return "[" + ", ".join(items) + "]"
    if kind is set:
        return "{" + ", ".join(sorted(items)) + "}" if items else "set()"
    if len(items) == 1:
        return f"({items[0]},)"
    return "(" + ", ".join(items) + ")"
