"""Walks a jaxpr, which is the program that JAX records when it traces a function."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Literal

# The primitives that only call another jaxpr, each with the parameter that holds it.
_CALLS = {
    "checkpoint": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "jit": "jaxpr",
    "remat2": "jaxpr",
}


class Unsupported(Exception):
    """An operation that has no translation. The message names it."""


def shape_of(variable: Any) -> tuple[Any, ...]:
    return variable.aval.shape


def dtype_of(variable: Any) -> np.dtype:
    return variable.aval.dtype


def called_jaxpr(equation: JaxprEqn) -> Any:
    """The jaxpr that an equation calls, or None if it is not a call."""
    parameter = _CALLS.get(equation.primitive.name)
    return equation.params[parameter] if parameter else None


def interpret(traced: Any, inputs: Sequence[Any], apply: Callable[[JaxprEqn, list[Any]], Sequence[Any]]) -> list[Any]:
    """The outputs of a jaxpr, where `apply` gives the results of each equation. Constants are NumPy arrays."""
    jaxpr = getattr(traced, "jaxpr", traced)
    constants = map(np.asarray, getattr(traced, "consts", ()))
    values = dict(zip(jaxpr.constvars, constants, strict=True))
    values.update(zip(jaxpr.invars, inputs, strict=True))

    def read(variable: Any) -> Any:
        return np.asarray(variable.val, dtype_of(variable)) if isinstance(variable, Literal) else values[variable]

    for equation in _needed_equations(jaxpr):
        results = apply(equation, [read(variable) for variable in equation.invars])
        values.update(zip(equation.outvars, results, strict=True))
    return [read(variable) for variable in jaxpr.outvars]


def evaluate(equation: JaxprEqn, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Let JAX compute an equation whose inputs are known."""
    results = equation.primitive.bind(*inputs, **equation.params)
    try:
        return [np.asarray(result) for result in (results if equation.primitive.multiple_results else [results])]
    except TypeError:
        raise Unsupported("random numbers") from None


def _needed_equations(jaxpr: Any) -> list[JaxprEqn]:
    """Those that the outputs depend on."""
    wanted = {id(variable) for variable in jaxpr.outvars}
    needed = []
    for equation in reversed(jaxpr.eqns):
        if any(id(variable) in wanted for variable in equation.outvars):
            needed.append(equation)
            wanted.update(map(id, equation.invars))
    return needed[::-1]
