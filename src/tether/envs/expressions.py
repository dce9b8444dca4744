"""Costs written as text, such as `x_velocity > 3.2`. The text is parsed into a small tree, and never run."""

import ast
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np

from tether.errors import TetherError, nearest

LONGEST = 500
DEEPEST = 32

_Term = Callable[[Any, Any, Mapping, Any], Any]
_OPERATORS: dict[type, Callable] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_FUNCTIONS = {"abs": "abs", "min": "minimum", "max": "maximum", "hypot": "hypot"}
_GRAMMAR = "Use info keys, obs[i], action[i], numbers, + - * / % **, comparisons, abs, min, max and hypot."


class Expression:
    """A cost function `(obs, action, info)`. It computes with `xp`, so it can be traced by JAX too."""

    def __init__(self, text: str) -> None:
        if len(text) > LONGEST:
            raise TetherError(f"a cost expression may have {LONGEST} characters; {text[:30]!r}... has {len(text)}.")
        self.text = " ".join(text.split())
        try:
            tree = ast.parse(self.text, mode="eval")
        except (SyntaxError, ValueError) as error:
            offset = getattr(error, "offset", None) or len(self.text) + 1
            self._refuse(offset - 1, f"it is not a whole expression. {_GRAMMAR}")
        self._term = self._read(tree.body, 0)

    def __call__(self, observation: Any, action: Any, info: Mapping, xp: Any = np) -> Any:
        return self._term(observation, action, info, xp)

    def __reduce__(self) -> tuple:
        return Expression, (self.text,)

    def __repr__(self) -> str:
        return repr(self.text)

    def _refuse(self, column: int, why: str) -> NoReturn:
        raise TetherError(f"cannot use this cost:\n    {self.text}\n    {' ' * column}^\n{why[0].upper()}{why[1:]}")

    def _read(self, node: ast.expr, depth: int) -> _Term:
        if depth > DEEPEST:
            self._refuse(node.col_offset, f"it is nested more than {DEEPEST} deep.")
        read = functools.partial(self._read, depth=depth + 1)
        match node:
            case ast.Constant(value=int() | float() as number) if abs(number) < 1e300:
                constant = np.float64(number)
                return lambda obs, action, info, xp: constant
            case ast.Name() | ast.Subscript():
                return self._lookup(node)
            case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
                sign, term = _OPERATORS[type(op)], read(operand)
                return lambda *given: sign(term(*given))
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                combine, first, second = _OPERATORS[type(op)], read(left), read(right)
                return lambda *given: combine(first(*given), second(*given))
            case ast.Compare(left=left, ops=ops, comparators=rest) if all(type(op) in _OPERATORS for op in ops):
                terms = [read(side) for side in (left, *rest)]
                tests = [_OPERATORS[type(op)] for op in ops]

                def compare(*given: Any) -> Any:
                    sides = [term(*given) for term in terms]
                    holds = 1.0
                    for test, a, b in zip(tests, sides, sides[1:], strict=False):
                        holds = test(a, b) * holds
                    # A side that is not finite makes this NaN, which stops the run, and not 0, which would look safe.
                    return holds + sum(0 * side for side in sides)

                return compare
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in _FUNCTIONS:
                if (len(arguments) != 1) if name == "abs" else (len(arguments) < 2):
                    self._refuse(node.col_offset, "abs takes one argument; min, max and hypot take two or more.")
                terms = [read(argument) for argument in arguments]

                def call(*given: Any) -> Any:
                    function, numbers = getattr(given[-1], _FUNCTIONS[name]), [term(*given) for term in terms]
                    return function(*numbers) if name == "abs" else functools.reduce(function, numbers)

                return call
        self._refuse(node.col_offset, f"this is not allowed. {_GRAMMAR}")

    def _lookup(self, node: ast.expr) -> _Term:
        column, keys = node.col_offset, []
        while isinstance(node, ast.Subscript):
            match node.slice:
                case ast.Constant(value=int() | str() as key):
                    keys.append(key)
                case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() as index)):
                    keys.append(-index)
                case _:
                    self._refuse(node.slice.col_offset, "an index must be a whole number or a quoted key.")
            node = node.value
        if not isinstance(node, ast.Name):
            self._refuse(column, f"this is not allowed. {_GRAMMAR}")
        root = node.id if node.id in ("obs", "action", "info") else "info"
        path = keys[::-1] if root == node.id else [node.id, *keys[::-1]]

        def look_up(obs: Any, action: Any, info: Mapping, xp: Any) -> Any:
            value = info if root == "info" else obs if root == "obs" else action
            for key in path:
                if isinstance(value, Mapping):
                    if key not in value:
                        has = [str(name) for name in value]
                        self._refuse(column, f"there is no {key!r}, only: {', '.join(has)}.{nearest(str(key), has)}")
                elif not isinstance(key, int) or not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0:
                    self._refuse(column, f"this cannot be indexed by {key!r}.")
                elif not -len(value) <= key < len(value):
                    self._refuse(column, f"index {key} is out of range: there are {len(value)} entries.")
                value = value[key]
            if isinstance(value, float):
                return np.float64(value)
            if isinstance(value, Mapping | str | tuple | None) or getattr(value, "size", 1) != 1:
                self._refuse(column, "this is not one number. Pick an entry, as in obs[0].")
            return xp.asarray(value, float).reshape(())[()]

        return look_up
