"""A traced function as a list of operations on flat vectors, and how NumPy runs it.

This module does not import JAX, so a worker can run a program. `lowering` makes one, and the C export reads one.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np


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
    "logistic": lambda x: 0.5 + 0.5 * np.tanh(0.5 * x),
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

    @property
    def used(self) -> set[Vector]:
        """The vectors that an operation reads, or that are outputs."""
        return {vector for operation in self.operations for vector in operation.inputs} | set(self.outputs)

    def with_weights(self, weights: Sequence[Any]) -> "Program":
        """Fix the first inputs, and compute everything that depends on those alone."""
        used = self.used
        known = dict(self.constants)
        for vector, array in zip(self.inputs, weights, strict=False):
            if vector in used:
                known[vector] = np.asarray(array).ravel()
        remaining = []
        with np.errstate(all="ignore"):
            for operation in self.operations:
                if all(vector in known for vector in operation.inputs):
                    known[operation.output] = numpy_function(operation)(*map(known.get, operation.inputs))
                else:
                    remaining.append(operation)
        program = Program(self.inputs[len(weights) :], {}, tuple(remaining), self.outputs)
        return program._replace(constants={vector: known[vector] for vector in program.used & known.keys()})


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

        def position_with_batch(vector: Vector) -> int:
            """For where NumPy would not broadcast a constant over the batch."""
            if vector in program.constants:
                return add_value(np.tile(program.constants[vector], (*batch, 1)))
            return position[vector]

        for vector, constant in program.constants.items():
            position[vector] = add_value(constant)
        self._steps = []
        for operation in program.operations:
            find = position_with_batch if operation.name == "concatenate" else position.__getitem__
            arguments = list(map(find, operation.inputs))
            position[operation.output] = add_value(None)
            self._steps.append((numpy_function(operation), arguments, position[operation.output]))
        self._outputs = list(map(position_with_batch, program.outputs))

    @np.errstate(all="ignore")
    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        values: list[Any] = [*inputs, *self._initial]
        read = values.__getitem__
        for function, arguments, result in self._steps:
            values[result] = function(*map(read, arguments))
        return list(map(read, self._outputs))
