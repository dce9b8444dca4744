"""Finds the range of a cost expression by interval arithmetic.

Only what is certain is used. Tether keeps every action inside its space, and a comparison gives 0 or 1. An
observation's declared bounds are not used, because nothing holds an environment to them.
"""

import ast
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tether.spaces import Spaces, nest


class Range(NamedTuple):
    """The least and the most that each entry can be.

    What is read from the info may be an array of any size, so it is not `sized`. It is also `optional`: on a step that
    lacks the key, a part of the expression that reads it may count as 0.
    """

    low: Any = -np.inf
    high: Any = np.inf
    sized: bool = True
    optional: bool = False


_UNKNOWN = Range(sized=False, optional=True)


def step_range(text: str, spaces: Spaces, *, last: bool) -> tuple[float, float]:
    """The least and the most that a valid expression can give on an episode's `last` step, or on any other."""
    action = nest(spaces.actions.leaves, [Range(*np.array(leaf.bounds, float)) for leaf in spaces.actions.leaves])
    unbounded = [np.full(leaf.shape, np.inf) for leaf in spaces.observation]
    observation = nest(spaces.observation, [Range(-most, most) for most in unbounded])
    ending = Range(0.0, float(last))
    inputs = {
        "action": action,
        "previous_action": action,
        "obs": observation,
        "next_obs": observation,
        "reward": _UNKNOWN,
        "terminated": ending,
        "truncated": ending,
    }
    with np.errstate(all="ignore"):
        result = _range(ast.parse(text, mode="eval").body, inputs)
    return float(np.min(result.low)), float(np.max(result.high))


def _range(node: ast.expr, inputs: Mapping[str, Any]) -> Range:
    found = _value(node, inputs)
    return found if isinstance(found, Range) else _UNKNOWN


def _value(node: ast.expr, inputs: Mapping[str, Any]) -> Any:
    """A range, or the dict or tuple of ranges that a nested space has."""

    def apply(operation: Callable[..., tuple[Any, Any]], *operands: ast.expr, joins: bool = False) -> Range:
        return _apply(operation, [_range(operand, inputs) for operand in operands], joins)

    match node:
        case ast.Constant(value=int() | float() as number):
            return Range(float(number), float(number))
        case ast.Name(id=name):
            return inputs.get(name, _UNKNOWN)
        case ast.Subscript(value=owner, slice=index):
            return _entry(_value(owner, inputs), index)
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return apply(_join, *items, joins=True)
        case ast.Compare(left=left, comparators=others):
            return apply(_truth, left, *others)
        case ast.UnaryOp(op=operator, operand=operand):
            return apply(_OPERATORS[type(operator)], operand)
        case ast.BinOp(left=left, op=operator, right=right):
            return apply(_OPERATORS[type(operator)], left, right)
        case ast.BoolOp(op=operator, values=operands):
            return apply(_pairwise(_OPERATORS[type(operator)]), *operands)
        case ast.Call(func=ast.Name(id=name), args=[argument]):
            return apply(_FUNCTIONS_OF_ONE[name], argument)
        case ast.Call(func=ast.Name(id=name), args=arguments):
            return apply(_pairwise(_FUNCTIONS_OF_TWO[name]), *arguments)
    return _UNKNOWN


def _apply(operation: Callable[..., tuple[Any, Any]], operands: list[Range], joins: bool) -> Range:
    low, high = operation(*operands)
    low = np.where(np.isnan(low), -np.inf, low)
    high = np.where(np.isnan(high), np.inf, high)
    sized = all(operand.sized for operand in operands)
    if joins and not sized:
        # It is not known where each item begins.
        low, high = low.min(), high.max()
    optional = any(operand.optional for operand in operands)
    if optional:
        low, high = np.minimum(low, 0), np.maximum(high, 0)
    return Range(low, high, sized, optional)


def _entry(owner: Any, index: ast.expr) -> Any:
    if not isinstance(owner, Range):
        return owner[_index(index)]
    if not owner.sized:
        return owner._replace(low=np.min(owner.low), high=np.max(owner.high))
    low, high = np.broadcast_arrays(owner.low, owner.high)
    return owner._replace(low=low[_index(index)], high=high[_index(index)])


def _index(node: ast.expr) -> Any:
    if isinstance(node, ast.Slice):
        return slice(*(part and _index(part) for part in (node.lower, node.upper, node.step)))
    if isinstance(node, ast.Tuple):
        return tuple(map(_index, node.elts))
    return ast.literal_eval(node)


def _pairwise(operation: Callable[[Range, Range], tuple[Any, Any]]) -> Callable[..., tuple[Any, Any]]:
    def fold(*operands: Range) -> tuple[Any, Any]:
        return functools.reduce(lambda a, b: Range(*operation(a, b)), operands)[:2]

    return fold


def _extremes(*candidates: Any) -> tuple[Any, Any]:
    return functools.reduce(np.minimum, candidates), functools.reduce(np.maximum, candidates)


def _join(*items: Range) -> tuple[Any, Any]:
    return np.hstack([np.ravel(item.low) for item in items]), np.hstack([np.ravel(item.high) for item in items])


def _truth(*operands: Range) -> tuple[Any, Any]:
    shape = np.broadcast_shapes(*(np.shape(operand.low) for operand in operands))
    return np.zeros(shape), np.ones(shape)


def _multiply(a: Range, b: Range) -> tuple[Any, Any]:
    # An infinite end stands for a large finite number, so 0 times it is 0.
    products = [np.where((x == 0) | (y == 0), 0, x * y) for x in (a.low, a.high) for y in (b.low, b.high)]
    return _extremes(*products)


def _divide(a: Range, b: Range) -> tuple[Any, Any]:
    spans_zero = (b.low <= 0) & (b.high >= 0)
    low = np.where(spans_zero, -np.inf, np.divide(1, b.high))
    high = np.where(spans_zero, np.inf, np.divide(1, b.low))
    return _multiply(a, Range(low, high))


def _power(base: Range, exponent: Range) -> tuple[Any, Any]:
    """A fixed, positive power is monotonic on each side of 0. The range of any other is taken to be unknown."""
    nearest_zero = np.clip(0, base.low, base.high)
    low, high = _extremes(*(np.power(x, exponent.low) for x in (base.low, base.high, nearest_zero)))
    known = (exponent.low == exponent.high) & (exponent.low > 0)
    return np.where(known, low, -np.inf), np.where(known, high, np.inf)


def _modulo(a: Range, b: Range) -> tuple[Any, Any]:
    return _extremes(np.zeros(np.shape(a.low)), b.low, b.high)


def _and(a: Range, b: Range) -> tuple[Any, Any]:
    """It gives 0 where `a` is 0, and else `b`."""
    can_be_true = (a.low != 0) | (a.high != 0)
    return _extremes(0, np.where(can_be_true, b.low, 0), np.where(can_be_true, b.high, 0))


def _abs(a: Range) -> tuple[Any, Any]:
    return np.abs(np.clip(0, a.low, a.high)), np.maximum(np.abs(a.low), np.abs(a.high))


def _sum(a: Range) -> tuple[Any, Any]:
    if a.sized:
        return np.sum(a.low), np.sum(a.high)
    return np.where(np.min(a.low) < 0, -np.inf, 0), np.where(np.max(a.high) > 0, np.inf, 0)


def _norm(a: Range) -> tuple[Any, Any]:
    low, high = _abs(a)
    return _sqrt(Range(*_sum(a._replace(low=low**2, high=high**2))))


def _sqrt(a: Range) -> tuple[Any, Any]:
    return np.sqrt(np.maximum(a.low, 0)), np.sqrt(a.high)


def _hypot(a: Range, b: Range) -> tuple[Any, Any]:
    (a_low, a_high), (b_low, b_high) = _abs(a), _abs(b)
    return np.hypot(a_low, b_low), np.hypot(a_high, b_high)


_OPERATORS: dict[type, Callable[..., tuple[Any, Any]]] = {
    ast.Add: lambda a, b: (a.low + b.low, a.high + b.high),
    ast.Sub: lambda a, b: (a.low - b.high, a.high - b.low),
    ast.Mult: _multiply,
    ast.Div: _divide,
    ast.Mod: _modulo,
    ast.Pow: _power,
    ast.USub: lambda a: (-a.high, -a.low),
    ast.UAdd: lambda a: (a.low, a.high),
    ast.Not: _truth,
    ast.And: _and,
    ast.Or: lambda a, b: _extremes(a.low, a.high, b.low, b.high),
}
_FUNCTIONS_OF_ONE: dict[str, Callable[[Range], tuple[Any, Any]]] = {
    "abs": _abs,
    "sqrt": _sqrt,
    "sum": _sum,
    "norm": _norm,
    "min": lambda a: (np.min(a.low), np.min(a.high)),
    "max": lambda a: (np.max(a.low), np.max(a.high)),
    "any": lambda a: (0.0, 1.0),
    "all": lambda a: (0.0, 1.0),
}
_FUNCTIONS_OF_TWO: dict[str, Callable[[Range, Range], tuple[Any, Any]]] = {
    "min": lambda a, b: (np.minimum(a.low, b.low), np.minimum(a.high, b.high)),
    "max": lambda a, b: (np.maximum(a.low, b.low), np.maximum(a.high, b.high)),
    "hypot": _hypot,
}
