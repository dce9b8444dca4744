"""Builds an ONNX graph, node by node. The batch size is the only size that is unknown until the model runs."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import onnx
from onnx import helper

import tether
from tether.errors import TetherError
from tether.exporting.interface import Port
from tether.policy.jaxprs import Unsupported

# These are the versions of ONNX 1.8, from 2020. No policy needs a later one, and runtimes on devices lag by years.
OPSET = 13
IR_VERSION = 7
# An ONNX file holds at most 2 GiB. This leaves 16 MiB for everything but the weights.
_MAX_WEIGHT_BYTES = 2**31 - 2**24


class Tensor(NamedTuple):
    """A value that is known only when the model runs."""

    name: str
    shape: tuple[Any, ...] | None = None  # None if it was not recorded; a size may be an expression in the batch size


# A NumPy array is a constant, which is known when the model is built.
Value = Tensor | np.ndarray


def integers(values: Any) -> np.ndarray:
    """A constant of the type that ONNX uses for sizes, axes and indices."""
    return np.array(values, np.int64)


def is_fixed(shape: Sequence[Any]) -> bool:
    """Whether no size in the shape depends on the batch size."""
    return not any(map(jax.export.is_symbolic_dim, shape))


class Graph:
    """An ONNX graph under construction. `batch` is JAX's symbol for the batch size."""

    def __init__(self, inputs: Sequence[Port]) -> None:
        (self.batch,) = jax.export.symbolic_shape("batch")
        self._inputs = inputs
        self._outputs: list[Port] = []
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, np.ndarray] = {}
        self._name_counter = itertools.count()

    def input(self, port: Port) -> Tensor:
        return Tensor(port.name, (self.batch, *port.shape))

    def add_output(self, port: Port, value: Value) -> None:
        self._nodes.append(helper.make_node("Identity", [self._name_of(value)], [port.name], name=port.name))
        self._outputs.append(port)

    def op(self, operator: str, *inputs: Value, **attributes: Any) -> Tensor:
        """Add a node for an ONNX operator that has one output, and return that output."""
        input_names = [self._name_of(value) for value in inputs]
        name = f"{operator}_{next(self._name_counter)}"
        # Each node needs a unique name. When onnxruntime 1.20 fuses nodes, it derives the new names from these, and it
        # refuses the model if two of the new names are equal.
        self._nodes.append(helper.make_node(operator, input_names, [name], name=name, **attributes))
        return Tensor(name)

    def _name_of(self, value: Value) -> str:
        """The name by which a node refers to the value. A constant is first added to the graph."""
        if isinstance(value, Tensor):
            return value.name
        name = f"constant_{next(self._name_counter)}"
        self._constants[name] = value
        return name

    def cast(self, value: Value, dtype: Any) -> Tensor:
        return self.op("Cast", value, to=_onnx_type(dtype))._replace(shape=value.shape)

    def transpose(self, value: Value, order: Sequence[int]) -> Value:
        """Permute the axes. No node is added for a constant, or if the order changes nothing."""
        order = [int(axis) for axis in order]
        if order == sorted(order):
            return value
        if isinstance(value, np.ndarray):
            return value.transpose(order)
        shape = None if value.shape is None else tuple(value.shape[axis] for axis in order)
        return self.op("Transpose", value, perm=order)._replace(shape=shape)

    def reshape(self, value: Value, shape: Sequence[Any]) -> Value:
        """Change the shape. No node is added for a constant, or if the value already has this shape."""
        if value.shape == tuple(shape):
            return value
        if isinstance(value, np.ndarray):
            return value.reshape(shape)
        # ONNX infers one size that is given as -1. If more depend on the batch size, the model must compute them.
        with_inferred_size = [size if is_fixed([size]) else -1 for size in shape]
        target = with_inferred_size if with_inferred_size.count(-1) < 2 else shape
        return self.op("Reshape", value, self.size_vector(target))._replace(shape=tuple(shape))

    def size_vector(self, sizes: Sequence[Any]) -> Value:
        """The sizes as a vector of integers. Each size must have the form `slope * batch + offset`."""
        if is_fixed(sizes):
            return integers(sizes)
        slopes = [0 if is_fixed([size]) else size // self.batch for size in sizes]
        offsets = [size - slope * self.batch for size, slope in zip(sizes, slopes, strict=True)]
        if not is_fixed(slopes + offsets):
            raise Unsupported(f"an array of shape {tuple(sizes)}")
        first_input_shape = self.op("Shape", self.input(self._inputs[0]))
        batch_size = self.op("Gather", first_input_shape, integers([0]))
        return self.op("Add", self.op("Mul", batch_size, integers(slopes)), integers(offsets))

    def serialise(self, doc_string: str, properties: dict[str, str]) -> bytes:
        """The content of the model's file. `properties` become its `metadata_props`."""
        weight_bytes = sum(array.nbytes for array in self._constants.values())
        if weight_bytes > _MAX_WEIGHT_BYTES:
            raise TetherError(
                f"the weights take {weight_bytes / 2**30:.1f} GiB, but an ONNX file holds 2. Train a smaller network."
            )
        graph = helper.make_graph(
            nodes=self._nodes,
            name="policy",
            inputs=[_value_info(port) for port in self._inputs],
            outputs=[_value_info(port) for port in self._outputs],
            initializer=[onnx.numpy_helper.from_array(array, name) for name, array in self._constants.items()],
        )
        model = helper.make_model(
            graph,
            ir_version=IR_VERSION,
            opset_imports=[helper.make_opsetid("", OPSET)],
            doc_string=doc_string,
            # Tether recognises its own models by this name.
            producer_name="tether",
            producer_version=tether.__version__,
        )
        helper.set_model_props(model, properties)
        return model.SerializeToString()


def _onnx_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _value_info(port: Port) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(port.name, _onnx_type(port.dtype), ["batch", *port.shape], port.meaning)
