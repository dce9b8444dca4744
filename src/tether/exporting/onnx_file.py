"""Makes a policy's ONNX model by tracing the very code that acts, so that no network is defined twice."""

import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import onnx
import onnxruntime as runtime

from tether.compiling import numerics
from tether.errors import RunFailed, TetherError, user_code_error
from tether.exporting import traced_step
from tether.exporting.agreement import Arrays
from tether.exporting.graph import Graph, Value
from tether.exporting.interface import Interface, Port
from tether.exporting.metadata import Metadata
from tether.exporting.translate import translate
from tether.policy.jaxprs import Unsupported
from tether.policy.policy import Policy
from tether.runs.terminal import escaped
from tether.spaces import Leaf


def build(policy: Policy, interface: Interface, export_metadata: Metadata) -> bytes:
    graph = Graph(interface.inputs)
    try:
        with numerics():
            results = _acting(graph, policy, interface)
    except Unsupported as error:
        if policy.network.encoder is None:
            raise RunFailed(
                f"with JAX {jax.__version__} this policy uses {error}, which export cannot write. Upgrade Tether."
            ) from error
        raise TetherError(
            f"your encoder, {type(policy.network.encoder).__name__}, uses {error}, which export cannot write as ONNX. "
            "Compute the same with other operations, or ship the policy file."
        ) from error
    for leaf, port, part in zip(policy.spaces.actions.leaves, interface.actions, results, strict=False):
        graph.output(port, _for_environment(graph, leaf, port, part))
    if interface.next_memory:
        graph.output(interface.next_memory, results[-1])
    words = "\n".join(escaped(line) for line in export_metadata.lines)
    return graph.serialised(words, {"tether": json.dumps(export_metadata.as_json, allow_nan=False)})


def runner(model: bytes, interface: Interface) -> Callable[[Arrays], Arrays]:
    options, names = runtime.SessionOptions(), [port.name for port in interface.outputs]
    options.intra_op_num_threads, options.log_severity_level = 1, 4

    def attempt(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        try:
            return function(*arguments, **keywords)
        except Exception as error:  # Their errors share no narrower class.
            raise RunFailed(f"the ONNX model does not run, so it was not written: {error}") from error

    attempt(onnx.checker.check_model, model, full_check=True)
    session = attempt(runtime.InferenceSession, model, options, providers=["CPUExecutionProvider"])
    return lambda fed: dict(zip(names, attempt(session.run, names, fed), strict=True))


def _acting(graph: Graph, policy: Policy, interface: Interface) -> list[Value]:
    """Each leaf of the action, and then the next memory."""

    def graph_input(port: Port) -> Value:
        dtype = traced_step.traced_dtype(port)
        return graph.input(port) if dtype == port.dtype else graph.cast(graph.input(port), dtype)

    shapes = traced_step.input_shapes(policy, interface, batch=(graph.batch,))
    try:
        traced = jax.make_jaxpr(traced_step.outputs)(policy.controller, shapes)
    except Exception as error:
        if policy.network.encoder is None:
            raise
        raise user_code_error("your encoder cannot be traced for a batch of any size", error) from error
    weights = [np.asarray(array) for array in jax.tree.leaves(policy.controller)]
    return translate(graph, traced, [*weights, *map(graph_input, interface.inputs)])


def _for_environment(graph: Graph, leaf: Leaf, port: Port, part: Value) -> Value:
    """What `Actions.for_environment` adds to `decode`. It works in float64, where it cannot be traced."""
    if port.dtype == "float32":
        return part
    if leaf.kind == "box" and np.dtype(leaf.dtype).itemsize > 2:  # A float32 holds the bounds of any narrower type.
        low, high = (np.asarray(bound, np.float64) for bound in leaf.bounds)
        part = graph.op("Min", graph.op("Max", graph.cast(part, np.float64), low), high)
    return graph.cast(part, port.dtype)
