"""A traced function as a list of operations on flat vectors, and how NumPy runs it.

This module does not import JAX, so a worker can run a program. `lowering` makes one, and the C export reads one.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

# Up to this batch size, broadcasting costs more than the arithmetic does.
_SMALL_BATCH = 64


class Vector(NamedTuple):
    """A value of a program, for one observation. Its `dtype` is "float32", "int32" or "bool"."""

    number: int
    size: int
    dtype: str


class Operation(NamedTuple):
    """One step of a program. `stage` names the stage of the controller that it comes from.

    | `name`                   | Computes                                                                  |
    |--------------------------|---------------------------------------------------------------------------|
    | A key of `ELEMENTWISE`   | That function. An input of size 1 is broadcast                            |
    | "cast"                   | Its input in the output's type                                            |
    | "take"                   | The entries of its input at `indices`, which is a slice or an array       |
    | "concatenate"            | Its inputs, one after another                                             |
    | "matmul"                 | The first input times the second, which is a matrix stored row by row     |
    | A key of `REDUCTIONS`    | One entry for each equal run of its input's entries                       |
    """

    name: str
    inputs: tuple[Vector, ...]
    output: Vector
    stage: str = ""
    indices: Any = None


def _erf(x: np.ndarray) -> np.ndarray:
    # SciPy is slow to import, and a policy that does not sample never needs it.
    from scipy.special import erf

    return erf(x)


def _logistic(x: np.ndarray) -> np.ndarray:
    # Below -88, the exponential would overflow a float32.
    return 1 / (1 + np.exp(-np.maximum(x, -88)))


# The keys are the names of JAX's primitives.
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "add": np.add,
    "and": np.logical_and,
    "atanh": np.arctanh,
    "ceil": np.ceil,
    "cos": np.cos,
    "cosh": np.cosh,
    "div": np.divide,
    "eq": np.equal,
    "erf": _erf,
    "exp": np.exp,
    "expm1": np.expm1,
    "floor": np.floor,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "log": np.log,
    "log1p": np.log1p,
    "logistic": _logistic,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.logical_not,
    "or": np.logical_or,
    "pow": np.power,
    "round": np.rint,
    "select_n": lambda condition, if_false, if_true: np.where(condition, if_true, if_false),
    "sign": np.sign,
    "sin": np.sin,
    "sqrt": np.sqrt,
    "sub": np.subtract,
    "tanh": np.tanh,
}
REDUCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "argmax": np.ndarray.argmax,
    "reduce_and": np.ndarray.all,
    "reduce_max": np.ndarray.max,
    "reduce_min": np.ndarray.min,
    "reduce_or": np.ndarray.any,
    "reduce_sum": np.ndarray.sum,
}


def numpy_function(operation: Operation) -> Callable[..., np.ndarray]:
    """The operation as a function of arrays, whose last axis is the vector and whose other axes are a batch."""
    name, output = operation.name, operation.output
    if name in ELEMENTWISE:
        return ELEMENTWISE[name]
    if name in REDUCTIONS:
        reduce = REDUCTIONS[name]
        runs = (output.size, operation.inputs[0].size // output.size)
        return lambda x: reduce(x.reshape(x.shape[:-1] + runs), -1).astype(output.dtype, copy=False)
    if name == "cast":
        return lambda x: x.astype(output.dtype)
    if name == "take":
        return operator.itemgetter((..., operation.indices))
    if name == "concatenate":
        return lambda *parts: np.concatenate(parts, -1)
    return lambda x, matrix: x @ matrix.reshape(-1, output.size)


class Program(NamedTuple):
    """The operations are in an order in which they can run. `constants` has the values that are known in advance."""

    inputs: tuple[Vector, ...]
    constants: dict[Vector, np.ndarray]
    operations: tuple[Operation, ...]
    outputs: tuple[Vector, ...]


class NumpyFunction:
    """Runs a program on a batch of one shape. Each input and output is an array of shape `(*batch, size)`.

    It runs between all steps of a simulator, so whatever can be looked up in advance is.
    """

    def __init__(self, program: Program, batch: tuple[int, ...]) -> None:
        # A call keeps its values in one list: the inputs, and then a copy of `_initial`.
        self._initial: list[np.ndarray | None] = []
        position = {vector: index for index, vector in enumerate(program.inputs)}

        def add_value(value: np.ndarray | None) -> int:
            self._initial.append(value)
            return len(program.inputs) + len(self._initial) - 1

        def position_of(vector: Vector, reader: str) -> int:
            if vector not in program.constants:
                return position[vector]
            constant = program.constants[vector]
            # NumPy is quickest with scalars, and with arrays that it need not broadcast.
            if reader in ELEMENTWISE and vector.size == 1:
                return add_value(constant.reshape(()))
            if reader in ("concatenate", "output") or (reader in ELEMENTWISE and math.prod(batch) <= _SMALL_BATCH):
                return add_value(np.full((*batch, vector.size), constant))
            return add_value(constant)

        self._steps = []
        for operation in program.operations:
            first, *rest = [position_of(vector, operation.name) for vector in operation.inputs]
            arguments_in = operator.itemgetter(first, *rest) if rest else operator.itemgetter(slice(first, first + 1))
            position[operation.output] = add_value(None)
            self._steps.append((numpy_function(operation), arguments_in, position[operation.output]))
        self._outputs = [position_of(vector, "output") for vector in program.outputs]

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        values: list[Any] = [*inputs, *self._initial]
        for function, arguments_in, result in self._steps:
            values[result] = function(*arguments_in(values))
        return [values[position] for position in self._outputs]


class ProgramTemplate:
    """A program whose first inputs are weights. What depends on those alone is computed once for each set of them."""

    def __init__(self, program: Program, weight_count: int) -> None:
        fixed = {*program.inputs[:weight_count], *program.constants}
        on_weights, at_each_step = [], []
        for operation in program.operations:
            if fixed.issuperset(operation.inputs):
                fixed.add(operation.output)
                on_weights.append(operation)
            else:
                at_each_step.append(operation)
        self._step = Program(program.inputs[weight_count:], {}, tuple(at_each_step), program.outputs)
        self._needed = tuple(vector for vector in _read_by(self._step) if vector in fixed)
        preparation = Program((), program.constants, tuple(on_weights), self._needed)
        read = _read_by(preparation)
        self._used_weights = [index for index in range(weight_count) if program.inputs[index] in read]
        inputs = tuple(program.inputs[index] for index in self._used_weights)
        self._prepare = NumpyFunction(preparation._replace(inputs=inputs), batch=())

    def with_weights(self, weights: Sequence[Any]) -> Program:
        with np.errstate(all="ignore"):
            values = self._prepare(*(np.asarray(weights[index]).ravel() for index in self._used_weights))
        return self._step._replace(constants=dict(zip(self._needed, values, strict=True)))


def _read_by(program: Program) -> dict[Vector, None]:
    """The vectors that an operation reads or that are outputs, as an ordered set."""
    inputs = [vector for operation in program.operations for vector in operation.inputs]
    return dict.fromkeys([*inputs, *program.outputs])
