"""Walks the program that JAX traced, and adds it to an ONNX graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from tether.exporting.graph import Graph, Tensor, Unsupported, Value, is_fixed
from tether.exporting.primitives import RULES, dtype_of, shape_of

# Primitives that only call another program, and the parameter that holds it.
_CALLS = dict.fromkeys(("checkpoint", "jit", "remat2"), "jaxpr")
_CALLS |= dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call", "eval_jaxpr"), "call_jaxpr")


def translate(graph: Graph, program: Any, inputs: Sequence[Value]) -> list[Value]:
    """The outputs of a jaxpr, open or closed. Whatever does not depend on the model's inputs becomes a constant."""
    jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    known: dict[Any, Value] = dict(zip(jaxpr.constvars, map(np.asarray, constants), strict=True))
    known.update(zip(jaxpr.invars, inputs, strict=True))

    def read(variable: Any) -> Value:
        return np.asarray(variable.val, dtype_of(variable)) if isinstance(variable, Literal) else known[variable]

    for eqn in _needed(jaxpr):
        results = _results(graph, eqn, [read(variable) for variable in eqn.invars])
        for variable, result in zip(eqn.outvars, results, strict=True):
            known[variable] = result._replace(shape=shape_of(variable)) if isinstance(result, Tensor) else result
    return [read(variable) for variable in jaxpr.outvars]


def _needed(jaxpr: Any) -> list[JaxprEqn]:
    """The equations that the outputs depend on."""
    wanted = {id(variable) for variable in jaxpr.outvars}
    needed = []
    for eqn in reversed(jaxpr.eqns):
        if any(id(variable) in wanted for variable in eqn.outvars):
            needed.append(eqn)
            wanted.update(map(id, eqn.invars))
    return needed[::-1]


def _results(graph: Graph, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
    name, shapes = eqn.primitive.name, [shape_of(variable) for variable in eqn.outvars]
    if all(0 in shape for shape in shapes):
        # Empty arrays, such as the continuous part of a discrete action, stay out: runtimes differ over them.
        return [Tensor("empty")] * len(shapes)
    if name in _CALLS:
        return translate(graph, eqn.params[_CALLS[name]], inputs)
    if all(isinstance(value, np.ndarray) for value in inputs) and all(map(is_fixed, shapes)):
        results = eqn.primitive.bind(*inputs, **eqn.params)
        try:
            return [np.asarray(result) for result in (results if eqn.primitive.multiple_results else [results])]
        except TypeError:
            raise Unsupported("random numbers") from None
    if name not in RULES:
        raise Unsupported(f"JAX's {name!r}")
    results = RULES[name](graph, eqn, *inputs)
    return results if eqn.primitive.multiple_results else [results]
