"""The operators and functions that an expression may use, on numbers and arrays alike.

Each operation first takes the array module `xp`, which is `numpy` or `jax.numpy`. False is 0 and true is 1.

A condition on a value that is not finite must give NaN, which stops the run, and never 0, which would look safe.
That is the purpose of each `0 * a` below: it adds 0 if `a` is finite, and NaN otherwise.
"""

import ast
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

Operation = Callable[..., Any]


def _arithmetic(function: Callable[..., Any]) -> Operation:
    return lambda xp, *values: function(*values)


def _comparison(function: Callable[[Any, Any], Any]) -> Operation:
    # NumPy adds a boolean to a float much more quickly than a float to a boolean.
    return lambda xp, a, b: 0 * a + 0 * b + function(a, b)


OPERATORS: dict[type, Operation] = {
    ast.Add: _arithmetic(operator.add),
    ast.Sub: _arithmetic(operator.sub),
    ast.Mult: _arithmetic(operator.mul),
    ast.Div: _arithmetic(operator.truediv),
    ast.Mod: _arithmetic(operator.mod),
    ast.Pow: _arithmetic(operator.pow),
    ast.USub: _arithmetic(operator.neg),
    ast.UAdd: _arithmetic(operator.pos),
    ast.Lt: _comparison(operator.lt),
    ast.LtE: _comparison(operator.le),
    ast.Gt: _comparison(operator.gt),
    ast.GtE: _comparison(operator.ge),
    ast.Eq: _comparison(operator.eq),
    ast.NotEq: _comparison(operator.ne),
    ast.Not: lambda xp, a: (a == 0) + 0 * a,
    # As in Python, `and` and `or` give one of their operands, so `terminated and error` is the error on termination.
    ast.And: lambda xp, a, b: xp.where(a != 0, b, a) + 0 * a,
    ast.Or: lambda xp, a, b: xp.where(a != 0, a, b),
}


class Function(NamedTuple):
    """A function that an expression may call. It has a form for one argument, for several, or for just three."""

    unary: Operation | None = None
    binary: Operation | None = None  # folded over two or more arguments
    ternary: Operation | None = None

    def accepts(self, argument_count: int) -> bool:
        if argument_count == 1:
            return self.unary is not None
        if self.ternary:
            return argument_count == 3
        return argument_count > 1 and self.binary is not None

    def apply(self, xp: Any, *values: Any) -> Any:
        if len(values) == 1 and self.unary:
            return self.unary(xp, *values)
        if self.ternary:
            return self.ternary(xp, *values)
        assert self.binary
        return functools.reduce(functools.partial(self.binary, xp), values)


def _sqrt(xp: Any, a: Any) -> Any:
    """Its derivative at 0 is 0, and not infinite."""
    return xp.sqrt(a + (a == 0)) * (a != 0)


FUNCTIONS = {
    "abs": Function(unary=lambda xp, a: xp.abs(a)),
    "sqrt": Function(unary=_sqrt),
    "min": Function(unary=lambda xp, a: xp.min(a), binary=lambda xp, a, b: xp.minimum(a, b)),
    "max": Function(unary=lambda xp, a: xp.max(a), binary=lambda xp, a, b: xp.maximum(a, b)),
    "clip": Function(ternary=lambda xp, a, low, high: xp.minimum(xp.maximum(a, low), high)),
    "hypot": Function(binary=lambda xp, a, b: xp.hypot(a, b)),
    "sum": Function(unary=lambda xp, a: xp.sum(a)),
    "norm": Function(unary=lambda xp, a: _sqrt(xp, xp.sum(a * a))),
    "any": Function(unary=lambda xp, a: xp.any(a != 0) + xp.sum(0 * a)),
    "all": Function(unary=lambda xp, a: xp.all(a != 0) + xp.sum(0 * a)),
}


def join(xp: Any, *values: Any) -> Any:
    """Evaluate a list such as `[x, y]`, by joining its items into one flat array."""
    return xp.concatenate([xp.ravel(value) for value in values])
