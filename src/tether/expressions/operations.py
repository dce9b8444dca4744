"""What an expression can compute, on numbers and arrays alike. Each takes `xp`, which is NumPy or its JAX twin.

A truth is 0 or 1. What is not finite gives NaN, which stops the run, and never 0, which would look safe.
"""

import ast
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

Operation = Callable[..., Any]


def _plain(function: Callable[..., Any]) -> Operation:
    return lambda xp, *values: function(*values)


def _test(function: Callable[[Any, Any], Any]) -> Operation:
    return lambda xp, a, b: function(a, b) + 0 * a + 0 * b


OPERATORS: dict[type, Operation] = {
    ast.Add: _plain(operator.add),
    ast.Sub: _plain(operator.sub),
    ast.Mult: _plain(operator.mul),
    ast.Div: _plain(operator.truediv),
    ast.Mod: _plain(operator.mod),
    ast.Pow: _plain(operator.pow),
    ast.USub: _plain(operator.neg),
    ast.UAdd: _plain(operator.pos),
    ast.Lt: _test(operator.lt),
    ast.LtE: _test(operator.le),
    ast.Gt: _test(operator.gt),
    ast.GtE: _test(operator.ge),
    ast.Eq: _test(operator.eq),
    ast.NotEq: _test(operator.ne),
    ast.Not: lambda xp, a: (a == 0) + 0 * a,
    # As in Python, these give one of their operands, so `terminated and error` is the error.
    ast.And: lambda xp, a, b: xp.where(a != 0, b, a) + 0 * a,
    ast.Or: lambda xp, a, b: xp.where(a != 0, a, b),
}


class Function(NamedTuple):
    """What it does with one argument, and with each pair of several; None where it takes no such number."""

    of_one: Operation | None
    of_two: Operation | None = None

    def apply(self, xp: Any, *values: Any) -> Any:
        if len(values) == 1 and self.of_one:
            return self.of_one(xp, *values)
        assert self.of_two
        return functools.reduce(functools.partial(self.of_two, xp), values)


FUNCTIONS = {
    "abs": Function(lambda xp, a: xp.abs(a)),
    "sqrt": Function(lambda xp, a: xp.sqrt(a)),
    "min": Function(lambda xp, a: xp.min(a), lambda xp, a, b: xp.minimum(a, b)),
    "max": Function(lambda xp, a: xp.max(a), lambda xp, a, b: xp.maximum(a, b)),
    "hypot": Function(None, lambda xp, a, b: xp.hypot(a, b)),
    "sum": Function(lambda xp, a: xp.sum(a)),
    "norm": Function(lambda xp, a: xp.sqrt(xp.sum(a * a))),
    "any": Function(lambda xp, a: xp.any(a != 0) + xp.sum(0 * a)),
    "all": Function(lambda xp, a: xp.all(a != 0) + xp.sum(0 * a)),
}


def join(xp: Any, *values: Any) -> Any:
    """A list in brackets, as one flat array."""
    return xp.concatenate([xp.ravel(value) for value in values])
