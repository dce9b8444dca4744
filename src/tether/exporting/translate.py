"""Adds a function that JAX has traced to an ONNX graph."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from tether.exporting.graph import Graph, Tensor, Value, is_fixed
from tether.exporting.primitives import TRANSLATIONS
from tether.policy import jaxprs
from tether.policy.jaxprs import Unsupported, shape_of


def translate(graph: Graph, traced: Any, inputs: Sequence[Value]) -> list[Value]:
    """The outputs of a jaxpr. Whatever does not depend on the model's inputs becomes a constant."""
    return jaxprs.interpret(traced, inputs, functools.partial(_results_with_shapes, graph))


def _results_with_shapes(graph: Graph, equation: JaxprEqn, inputs: list[Value]) -> list[Value]:
    results = zip(equation.outvars, _results(graph, equation, inputs), strict=True)
    return [
        value._replace(shape=shape_of(variable)) if isinstance(value, Tensor) else value for variable, value in results
    ]


def _results(graph: Graph, equation: JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
    name = equation.primitive.name
    shapes = [shape_of(variable) for variable in equation.outvars]
    if all(0 in shape for shape in shapes):
        # Empty arrays, such as the continuous part of a discrete action, are left out, since runtimes differ over them.
        return [Tensor("empty")] * len(shapes)
    called = jaxprs.called_jaxpr(equation)
    if called is not None:
        return translate(graph, called, inputs)
    constants = [value for value in inputs if isinstance(value, np.ndarray)]
    if len(constants) == len(inputs) and all(map(is_fixed, shapes)):
        return jaxprs.evaluate(equation, constants)
    if name not in TRANSLATIONS:
        raise Unsupported(f"JAX's {name!r}")
    results = TRANSLATIONS[name](graph, equation, *inputs)
    return results if equation.primitive.multiple_results else [results]
