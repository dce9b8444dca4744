"""Builds and runs a policy's ONNX model. It is traced from the code that acts, so no network is defined twice."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import onnx
import onnxruntime

from tether.compiling import numerics
from tether.errors import RunFailed, TetherError, user_code_error
from tether.exporting import traced_step
from tether.exporting.agreement import Arrays, ModelRunner
from tether.exporting.graph import Graph, Value
from tether.exporting.interface import Interface, Port
from tether.exporting.metadata import Metadata
from tether.exporting.translate import translate
from tether.policy.controller import Controller
from tether.policy.jaxprs import Unsupported
from tether.policy.policy import Policy
from tether.runs.terminal import escaped
from tether.spaces import Leaf, Observation

# At this level onnxruntime logs only fatal errors. Its other errors reach the user as exceptions.
_LOG_ONLY_FATAL_ERRORS = 4


def build(policy: Policy, interface: Interface, metadata: Metadata) -> bytes:
    """The content of the policy's ONNX file."""
    graph = Graph(interface.inputs)
    try:
        with numerics():
            results = _add_control_step(graph, policy, interface)
    except Unsupported as error:
        if policy.network.encoder is None:
            raise RunFailed(
                f"with JAX {jax.__version__} this policy uses {error}, which export cannot write. Upgrade Tether."
            ) from error
        raise TetherError(
            f"your encoder, {type(policy.network.encoder).__name__}, uses {error}, which export cannot write as ONNX. "
            "Compute the same thing with other operations, or deploy the policy file."
        ) from error

    action_parts = results[: len(interface.actions)]
    for leaf, port, part in zip(policy.spaces.actions.leaves, interface.actions, action_parts, strict=True):
        graph.add_output(port, _cast_action(graph, leaf, port, part))
    for port, result in zip(interface.outputs[len(action_parts) :], results[len(action_parts) :], strict=True):
        graph.add_output(port, result)
    return graph.serialise(
        doc_string="\n".join(escaped(line) for line in metadata.lines),
        properties={"tether": json.dumps(metadata.as_json, allow_nan=False)},
    )


def runner(model: bytes, interface: Interface) -> ModelRunner:
    """Validate the model, and return a function that runs it in onnxruntime."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = _LOG_ONLY_FATAL_ERRORS
    with _reporting_model_errors():
        onnx.checker.check_model(model, full_check=True)
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    output_names = [port.name for port in interface.outputs]

    def run_model(inputs: Arrays) -> Arrays:
        with _reporting_model_errors():
            outputs = session.run(output_names, inputs)
        return dict(zip(output_names, outputs, strict=True))

    return run_model


@contextlib.contextmanager
def _reporting_model_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The errors of onnx and onnxruntime have no narrower class in common.
        raise RunFailed(f"the ONNX model does not run, so it was not written: {error}") from error


def _add_control_step(graph: Graph, policy: Policy, interface: Interface) -> list[Value]:
    """Trace one step of the controller into the graph. Returns the values of the interface's outputs."""

    def outputs(controller: Controller, inputs: traced_step.Inputs) -> list[Any]:
        results = traced_step.outputs(controller, inputs)
        flags = []
        if interface.outside_training:
            flags.append(policy.input_range.is_outside(policy.entries.vector(Observation(inputs.parts))).any(-1))
        if interface.guard_acts:
            flags.append(results[-1][:, 0] > 0)
        return results + flags

    input_shapes = traced_step.input_shapes(policy, interface, batch=(graph.batch,))
    try:
        jaxpr = jax.make_jaxpr(outputs)(policy.controller, input_shapes)
    except Exception as error:
        if policy.network.encoder is None:
            raise
        raise user_code_error("your encoder cannot be traced for a batch of any size", error) from error
    weights = [np.asarray(array) for array in jax.tree.leaves(policy.controller)]
    inputs = [_input_as_traced(graph, port) for port in interface.inputs]
    return translate(graph, jaxpr, [*weights, *inputs])


def _input_as_traced(graph: Graph, port: Port) -> Value:
    """The model's input, in the type that JAX traced it with."""
    dtype = traced_step.traced_dtype(port)
    return graph.input(port) if dtype == port.dtype else graph.cast(graph.input(port), dtype)


def _cast_action(graph: Graph, leaf: Leaf, port: Port, action: Value) -> Value:
    """Convert an array of the action to its type in the environment, and keep it inside its bounds.

    `Actions.for_environment` does the same, but cannot be traced because it works in float64.
    """
    if port.dtype == "float32":
        return action
    # A float32 holds the bounds of a 16-bit type exactly, but may round those of a wider type outwards.
    if leaf.kind == "box" and np.dtype(leaf.dtype).itemsize > 2:
        low, high = (np.asarray(bound, np.float64) for bound in leaf.bounds)
        action = graph.cast(action, np.float64)
        action = graph.op("Min", graph.op("Max", action, low), high)
    return graph.cast(action, port.dtype)
