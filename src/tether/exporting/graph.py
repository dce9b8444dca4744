"""An ONNX graph under construction, whose only unknown size is the batch."""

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

# Those of ONNX 1.8, from 2020. Nothing here needs more, and runtimes on devices lag by years.
OPSET, IR_VERSION = 13, 7
_MOST_BYTES = 2**31 - 2**24


class Tensor(NamedTuple):
    """A value that is known only when the model runs. Its shape, where noted, may hold multiples of the batch."""

    name: str
    shape: tuple[Any, ...] | None = None


Value = Tensor | np.ndarray


def integers(values: Any) -> np.ndarray:
    return np.array(values, np.int64)


def _type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def is_fixed(shape: Sequence[Any]) -> bool:
    return not any(map(jax.export.is_symbolic_dim, shape))


class Graph:
    def __init__(self, inputs: Sequence[Port]) -> None:
        (self.batch,) = jax.export.symbolic_shape("batch")
        self._inputs = inputs
        self._outputs: list[Port] = []
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, np.ndarray] = {}
        self._numbers = itertools.count()

    def input(self, port: Port) -> Tensor:
        return Tensor(port.name, (self.batch, *port.shape))

    def output(self, port: Port, value: Value) -> None:
        self._nodes.append(helper.make_node("Identity", [self._name(value)], [port.name], port.name))
        self._outputs.append(port)

    def op(self, kind: str, *inputs: Value, **attributes: Any) -> Tensor:
        names, output = [self._name(value) for value in inputs], f"{kind}_{next(self._numbers)}"
        # onnxruntime 1.20 names the nodes that it fuses after these, and refuses a model where two then clash.
        self._nodes.append(helper.make_node(kind, names, [output], output, **attributes))
        return Tensor(output)

    def _name(self, value: Value) -> str:
        if isinstance(value, Tensor):
            return value.name
        name = f"constant_{next(self._numbers)}"
        self._constants[name] = value
        return name

    def cast(self, value: Value, dtype: Any) -> Tensor:
        return self.op("Cast", value, to=_type(dtype))._replace(shape=value.shape)

    def transpose(self, value: Value, order: Sequence[int]) -> Value:
        order = [int(axis) for axis in order]
        if order == sorted(order):
            return value
        if isinstance(value, np.ndarray):
            return value.transpose(order)
        shape = value.shape and tuple(value.shape[axis] for axis in order)
        return self.op("Transpose", value, perm=order)._replace(shape=shape)

    def reshape(self, value: Value, shape: Sequence[Any]) -> Value:
        if value.shape == tuple(shape):
            return value
        if isinstance(value, np.ndarray):
            return value.reshape(shape)
        sides = [side if is_fixed([side]) else -1 for side in shape]
        return self.op("Reshape", value, self.sizes(sides if sides.count(-1) < 2 else shape))._replace(shape=(*shape,))

    def sizes(self, shape: Sequence[Any]) -> Value:
        """A shape as a vector, worked out from the first input's batch size where it depends on that."""
        if is_fixed(shape):
            return integers(shape)
        slopes = [0 if is_fixed([side]) else side // self.batch for side in shape]
        offsets = [side - slope * self.batch for side, slope in zip(shape, slopes, strict=True)]
        if not is_fixed(slopes + offsets):
            raise Unsupported(f"an array of shape {tuple(shape)}")
        batch = self.op("Gather", self.op("Shape", self.input(self._inputs[0])), integers([0]))
        return self.op("Add", self.op("Mul", batch, integers(slopes)), integers(offsets))

    def serialised(self, about: str, metadata: dict[str, str]) -> bytes:
        if (size := sum(array.nbytes for array in self._constants.values())) > _MOST_BYTES:
            raise TetherError(
                f"the weights take {size / 2**30:.1f} GiB, but an ONNX file holds 2. Train a smaller network."
            )
        inputs, outputs = (
            [helper.make_tensor_value_info(x.name, _type(x.dtype), ["batch", *x.shape], x.meaning) for x in ports]
            for ports in (self._inputs, self._outputs)
        )
        weights = [onnx.numpy_helper.from_array(array, name) for name, array in self._constants.items()]
        graph, opsets = (
            helper.make_graph(self._nodes, "policy", inputs, outputs, weights),
            [helper.make_opsetid("", OPSET)],
        )
        producer: dict[str, Any] = {"producer_name": "tether", "producer_version": tether.__version__}
        model = helper.make_model(graph, ir_version=IR_VERSION, opset_imports=opsets, doc_string=about, **producer)
        helper.set_model_props(model, metadata)
        return model.SerializeToString()
