"""Finds the range of a cost expression by interval arithmetic.

The range rests only on what is certain: Tether keeps every action inside its space, a comparison gives 0 or 1, and
a `Plant` keeps its inputs, its parameters and its signals inside their ranges.
An observation's declared bounds are not used, because nothing forces an environment to respect them.
"""

import ast
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tether.expressions.expression import NAMED_INPUTS, POSITIONAL_INPUTS
from tether.spaces import Leaf, Spaces, nest


class Range(NamedTuple):
    """Lower and upper bounds on each entry of a value.

    Attributes:
        low: The lower bounds.
        high: The upper bounds.
        has_known_shape: False for a value from the info, which may be an array of any size.
        may_be_absent: True if the value depends on a key of the info. On a step that lacks the key, it may count as 0.
    """

    low: Any = -np.inf
    high: Any = np.inf
    has_known_shape: bool = True
    may_be_absent: bool = False


_UNKNOWN = Range(has_known_shape=False, may_be_absent=True)
# The lower and the upper bounds that an operation gives.
_Bounds = tuple[Any, Any]


def step_range(
    text: str, spaces: Spaces, *, last: bool, known: Mapping[str, tuple[float, float] | str] | None = None
) -> tuple[float, float]:
    """Lower and upper bounds on a valid expression: on an episode's last step if `last`, or else on any other step.

    `known` has, for some keys of the info, the bounds that they never leave or the expression that defines them.
    """
    action = nest(spaces.actions.leaves, [_declared_range(leaf) for leaf in spaces.actions.leaves])
    observation = nest(spaces.observation, [_unbounded_range(leaf) for leaf in spaces.observation])
    ending = Range(low=0.0, high=float(last))
    inputs: dict[str, Any] = {
        **{key: given if isinstance(given, str) else Range(*given) for key, given in (known or {}).items()},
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


def _declared_range(leaf: Leaf) -> Range:
    low, high = np.array(leaf.bounds, float)
    return Range(low=low, high=high)


def _unbounded_range(leaf: Leaf) -> Range:
    return Range(low=np.full(leaf.shape, -np.inf), high=np.full(leaf.shape, np.inf))


def _range(node: ast.expr, inputs: Mapping[str, Any]) -> Range:
    result = _nested_ranges(node, inputs)
    return result if isinstance(result, Range) else _UNKNOWN


def _nested_ranges(node: ast.expr, inputs: Mapping[str, Any]) -> Any:
    """The range of a node. For a Dict or Tuple space, the result is a dict or a tuple of ranges."""

    def apply(operation: Callable[..., _Bounds], *operands: ast.expr) -> Range:
        return _apply(operation, [_range(operand, inputs) for operand in operands])

    match node:
        case ast.Constant(value=int() | float() as number):
            return Range(low=float(number), high=float(number))
        case ast.Subscript(value=ast.Name(id="info"), slice=ast.Constant(value=str() as key)):
            # `action` and the other inputs are not keys of the info.
            return _UNKNOWN if key in (*POSITIONAL_INPUTS, *NAMED_INPUTS) else _known_range(key, inputs)
        case ast.Name() | ast.Attribute() | ast.Subscript() if ast.unparse(node) in inputs:
            return _known_range(ast.unparse(node), inputs)
        case ast.Subscript(value=owner, slice=index):
            return _entry(_nested_ranges(owner, inputs), index)
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return apply(_join, *items)
        case ast.Compare(left=left, comparators=others):
            return apply(_zero_or_one, left, *others)
        case ast.UnaryOp(op=operator, operand=operand):
            return apply(_OPERATORS[type(operator)], operand)
        case ast.BinOp(left=left, op=operator, right=right):
            return apply(_OPERATORS[type(operator)], left, right)
        case ast.BoolOp(op=operator, values=operands):
            return apply(_pairwise(_OPERATORS[type(operator)]), *operands)
        case ast.Call(func=ast.Name(id="clip"), args=arguments):
            return apply(_clip, *arguments)
        case ast.Call(func=ast.Name(id=name), args=[argument]):
            return apply(_UNARY_FUNCTIONS[name], argument)
        case ast.Call(func=ast.Name(id=name), args=arguments):
            return apply(_pairwise(_BINARY_FUNCTIONS[name]), *arguments)
    return _UNKNOWN


def _known_range(name: str, inputs: Mapping[str, Any]) -> Any:
    known = inputs.get(name, _UNKNOWN)
    return _range(ast.parse(known, mode="eval").body, inputs) if isinstance(known, str) else known


def _apply(operation: Callable[..., _Bounds], operands: list[Range]) -> Range:
    """The range of an operation's result. A bound that comes out as NaN, as inf - inf does, is unknown."""
    low, high = operation(*operands)
    low = np.where(np.isnan(low), -np.inf, low)
    high = np.where(np.isnan(high), np.inf, high)
    has_known_shape = all(operand.has_known_shape for operand in operands)
    if operation is _join and not has_known_shape:
        # Any entry of the joined array could come from any of the items.
        low = low.min()
        high = high.max()
    may_be_absent = any(operand.may_be_absent for operand in operands)
    if may_be_absent:
        low = np.minimum(low, 0)
        high = np.maximum(high, 0)
    return Range(low=low, high=high, has_known_shape=has_known_shape, may_be_absent=may_be_absent)


def _entry(owner: Any, index: ast.expr) -> Any:
    """The range of `owner[index]`. If the shape is unknown, any entry may have the bounds of the whole."""
    if not isinstance(owner, Range):
        return owner[_index(index)]
    if not owner.has_known_shape:
        return owner._replace(low=np.min(owner.low), high=np.max(owner.high))
    low, high = np.broadcast_arrays(owner.low, owner.high)
    return owner._replace(low=low[_index(index)], high=high[_index(index)])


def _index(node: ast.expr | None) -> Any:
    if node is None:
        return None
    if isinstance(node, ast.Slice):
        return slice(_index(node.lower), _index(node.upper), _index(node.step))
    if isinstance(node, ast.Tuple):
        return tuple(map(_index, node.elts))
    return ast.literal_eval(node)


def _pairwise(operation: Callable[[Range, Range], _Bounds]) -> Callable[..., _Bounds]:
    """Extend a binary operation to any number of operands, from left to right."""

    def fold(result: Range, *operands: Range) -> _Bounds:
        for operand in operands:
            low, high = operation(result, operand)
            result = Range(low=low, high=high)
        return result.low, result.high

    return fold


def _min_and_max(*candidates: Any) -> _Bounds:
    return functools.reduce(np.minimum, candidates), functools.reduce(np.maximum, candidates)


def _join(*items: Range) -> _Bounds:
    return np.hstack([np.ravel(item.low) for item in items]), np.hstack([np.ravel(item.high) for item in items])


def _zero_or_one(*operands: Range) -> _Bounds:
    shape = np.broadcast_shapes(*(np.shape(operand.low) for operand in operands))
    return np.zeros(shape), np.ones(shape)


def _multiply(a: Range, b: Range) -> _Bounds:
    # An infinite bound stands for a large finite number, so its product with 0 is 0.
    products = [np.where((x == 0) | (y == 0), 0, x * y) for x in (a.low, a.high) for y in (b.low, b.high)]
    return _min_and_max(*products)


def _divide(a: Range, b: Range) -> _Bounds:
    spans_zero = (b.low <= 0) & (b.high >= 0)
    reciprocal = Range(
        low=np.where(spans_zero, -np.inf, np.divide(1, b.high)),
        high=np.where(spans_zero, np.inf, np.divide(1, b.low)),
    )
    return _multiply(a, reciprocal)


def _power(base: Range, exponent: Range) -> _Bounds:
    """A fixed, positive power has its extremes at the base's ends or nearest to 0. Any other's range is unknown."""
    nearest_zero = np.clip(0, base.low, base.high)
    low, high = _min_and_max(*(np.power(point, exponent.low) for point in (base.low, base.high, nearest_zero)))
    known = (exponent.low == exponent.high) & (exponent.low > 0)
    return np.where(known, low, -np.inf), np.where(known, high, np.inf)


def _modulo(a: Range, b: Range) -> _Bounds:
    return _min_and_max(np.zeros(np.shape(a.low)), b.low, b.high)


def _and(a: Range, b: Range) -> _Bounds:
    """`a and b` is 0 where `a` is 0, and `b` elsewhere."""
    can_be_true = (a.low != 0) | (a.high != 0)
    return _min_and_max(0, np.where(can_be_true, b.low, 0), np.where(can_be_true, b.high, 0))


def _abs(a: Range) -> _Bounds:
    return np.abs(np.clip(0, a.low, a.high)), np.maximum(np.abs(a.low), np.abs(a.high))


def _sum(a: Range) -> _Bounds:
    if a.has_known_shape:
        return np.sum(a.low), np.sum(a.high)
    # With an unknown number of entries, only the sign of the sum can be known.
    return np.where(np.min(a.low) < 0, -np.inf, 0), np.where(np.max(a.high) > 0, np.inf, 0)


def _norm(a: Range) -> _Bounds:
    low, high = _abs(a)
    sum_low, sum_high = _sum(a._replace(low=low**2, high=high**2))
    return _sqrt(Range(low=sum_low, high=sum_high))


def _sqrt(a: Range) -> _Bounds:
    return np.sqrt(np.maximum(a.low, 0)), np.sqrt(a.high)


def _clip(a: Range, low: Range, high: Range) -> _Bounds:
    return np.minimum(np.maximum(a.low, low.low), high.low), np.minimum(np.maximum(a.high, low.high), high.high)


def _hypot(a: Range, b: Range) -> _Bounds:
    a_low, a_high = _abs(a)
    b_low, b_high = _abs(b)
    return np.hypot(a_low, b_low), np.hypot(a_high, b_high)


_OPERATORS: dict[type, Callable[..., _Bounds]] = {
    ast.Add: lambda a, b: (a.low + b.low, a.high + b.high),
    ast.Sub: lambda a, b: (a.low - b.high, a.high - b.low),
    ast.Mult: _multiply,
    ast.Div: _divide,
    ast.Mod: _modulo,
    ast.Pow: _power,
    ast.USub: lambda a: (-a.high, -a.low),
    ast.UAdd: lambda a: (a.low, a.high),
    ast.Not: _zero_or_one,
    ast.And: _and,
    ast.Or: lambda a, b: _min_and_max(a.low, a.high, b.low, b.high),
}
_UNARY_FUNCTIONS: dict[str, Callable[[Range], _Bounds]] = {
    "abs": _abs,
    "sqrt": _sqrt,
    "sum": _sum,
    "norm": _norm,
    "min": lambda a: (np.min(a.low), np.min(a.high)),
    "max": lambda a: (np.max(a.low), np.max(a.high)),
    "any": lambda a: (0.0, 1.0),
    "all": lambda a: (0.0, 1.0),
}
_BINARY_FUNCTIONS: dict[str, Callable[[Range, Range], _Bounds]] = {
    "min": lambda a, b: (np.minimum(a.low, b.low), np.minimum(a.high, b.high)),
    "max": lambda a, b: (np.maximum(a.low, b.low), np.maximum(a.high, b.high)),
    "hypot": _hypot,
}
