"""Traces a JAX function of one observation, and lowers it to a `Program` on flat vectors.

Reshaping, slicing and broadcasting only move entries. So they are applied to arrays of indices while lowering, and
most of them leave no operation in the program.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from tether.compiling import host_device, numerics
from tether.policy import jaxprs
from tether.policy.jaxprs import Unsupported, dtype_of, shape_of
from tether.policy.program import ELEMENTWISE, REDUCTIONS, Operation, Program, ProgramTemplate, Vector

_DTYPES = ("float32", "int32", "bool")
# The largest float32 that an int32 holds.
_MAX_INTEGER_AS_FLOAT = 2**31 - 128
_IDENTITIES = ("copy", "name", "stop_gradient")
# These move the entries of all their inputs.
_JOINS = ("concatenate", "pad", "stack")
# These move the entries of their first input. Any other input says where to, and must be a constant.
_MOVES = (
    "broadcast_in_dim",
    "dynamic_slice",
    "gather",
    "reshape",
    "rev",
    "slice",
    "split",
    "squeeze",
    "tile",
    "transpose",
    "unstack",
)


class _View(NamedTuple):
    """An array whose entries are those of a `vector` at `indices`."""

    vector: Vector
    indices: np.ndarray


# A NumPy array is a constant.
_Value = _View | np.ndarray


def lower(function: Callable[..., Any], weights: Any, *inputs: Any) -> ProgramTemplate:
    """Lower `function(weights, *inputs)`, of which only the shapes and types are used.

    The program's inputs are the leaves of `inputs`, and its outputs are the leaves of the result.

    Raises:
        Unsupported: If the function uses an operation that a program does not have.
    """
    arguments = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), (weights, *inputs))
    weight_count = len(jax.tree.leaves(weights))
    builder = _Builder()
    with numerics(), jax.default_device(host_device()), np.errstate(all="ignore"):
        traced = jax.make_jaxpr(function)(*arguments)
        leaves = jax.tree.leaves(arguments)
        vectors = [builder.new_vector(math.prod(leaf.shape), leaf.dtype) for leaf in leaves]
        builder.varying.update(vectors[weight_count:])
        views = [_whole(vector, leaf.shape) for vector, leaf in zip(vectors, leaves, strict=True)]
        results = jaxprs.interpret(traced, views, builder.apply)
        outputs = [builder.vector_of(result) for result in results]
    program = Program(tuple(vectors), builder.constants, tuple(builder.operations), tuple(outputs))
    return ProgramTemplate(_without_unused(program), weight_count)


def _whole(vector: Vector, shape: Sequence[int]) -> _View:
    return _View(vector, np.arange(vector.size, dtype=np.int32).reshape(shape))


def _entries(value: _Value) -> np.ndarray:
    """The array that a move acts on: the constant itself, or a view's indices."""
    return value.indices if isinstance(value, _View) else value


def _rearranged(value: _Value, move: Callable[[np.ndarray], np.ndarray]) -> _Value:
    return _View(value.vector, move(value.indices)) if isinstance(value, _View) else move(value)


def _is_uniform(array: np.ndarray) -> bool:
    """Whether all entries are the same. 0.0 and -0.0 are not."""
    return bool(((array == array.flat[0]) & (np.signbit(array) == np.signbit(array.flat[0]))).all())


def _without_unused(program: Program) -> Program:
    needed = set(program.outputs)
    operations = []
    for operation in reversed(program.operations):
        if operation.output in needed:
            operations.append(operation)
            needed.update(operation.inputs)
    constants = {vector: value for vector, value in program.constants.items() if vector in needed}
    return program._replace(constants=constants, operations=tuple(reversed(operations)))


class _Builder:
    """Collects a program's operations. The `varying` vectors are those that depend on more than the weights."""

    def __init__(self) -> None:
        self.constants: dict[Vector, np.ndarray] = {}
        self.operations: list[Operation] = []
        self.varying: set[Vector] = set()
        self._numbers = itertools.count()
        self._stage = ""
        self._call_depth = 0

    def new_vector(self, size: int, dtype: Any) -> Vector:
        return Vector(next(self._numbers), size, np.dtype(dtype).name)

    def vector_of(self, value: _Value) -> Vector:
        """A vector that holds exactly the value's entries, in order."""
        if isinstance(value, np.ndarray):
            vector = self.new_vector(value.size, value.dtype)
            self.constants[vector] = value.ravel()
            return vector
        indices = value.indices.ravel()
        if not indices.size:
            return self.vector_of(np.zeros(0, value.vector.dtype))
        is_slice = (np.diff(indices) == 1).all()
        if is_slice and indices.size == value.vector.size:
            return value.vector
        taken = slice(int(indices[0]), int(indices[-1]) + 1) if is_slice else indices
        return self._add("take", [value.vector], indices.size, value.vector.dtype, taken)

    def apply(self, equation: JaxprEqn, inputs: list[_Value]) -> Sequence[_Value]:
        """The results of one equation."""
        name = equation.primitive.name
        if not self._call_depth:
            self._stage = str(equation.source_info.name_stack).partition("/")[0]
        if all(0 in shape_of(result) for result in equation.outvars):
            return [np.zeros(shape_of(result), dtype_of(result)) for result in equation.outvars]
        called = jaxprs.called_jaxpr(equation)
        if called is not None:
            self._call_depth += 1
            results = jaxprs.interpret(called, inputs, self.apply)
            self._call_depth -= 1
            return results
        if name in _IDENTITIES:
            return inputs
        if name in _JOINS or name in _MOVES:
            return self._move(equation, inputs)
        if name == "iota":
            return [_iota(shape_of(equation.outvars[0]), equation.params["dimension"], dtype_of(equation.outvars[0]))]
        if name == "dot_general":
            return [self._product(equation, *inputs)]
        if name in REDUCTIONS and _has_same_meaning(equation):
            return [self._reduce(name, inputs[0], equation.params["axes"], dtype_of(equation.outvars[0]))]
        return [self._arithmetic(equation, inputs)]

    def _add(self, name: str, inputs: Sequence[Vector], size: int, dtype: Any, indices: Any = None) -> Vector:
        output = self.new_vector(size, dtype)
        for vector in (*inputs, output):
            if vector.dtype not in _DTYPES:
                raise Unsupported(f"numbers of type {vector.dtype}")
        self.operations.append(Operation(name, tuple(inputs), output, self._stage, indices))
        if self.varying.intersection(inputs):
            self.varying.add(output)
        return output

    def _arithmetic(self, equation: JaxprEqn, inputs: list[_Value]) -> _Value:
        """An elementwise primitive, which may be written with simpler ones."""
        name = equation.primitive.name
        dtype = dtype_of(equation.outvars[0])
        first = inputs[0] if inputs else np.zeros(())

        def compute(name: str, *operands: _Value) -> _Value:
            return self._elementwise(name, operands, shape_of(equation.outvars[0]), dtype)

        if name == "convert_element_type":
            return self._cast(first, dtype_of(equation.invars[0]), dtype)
        if name == "clamp":
            low, value, high = inputs
            return compute("min", compute("max", value, low), high)
        if name == "square" or (name == "integer_pow" and equation.params["y"] == 2):
            return compute("mul", first, first)
        if name == "integer_pow" and dtype.kind == "f":
            return compute("pow", first, np.array(equation.params["y"], dtype))
        if name == "rsqrt":
            return compute("div", np.ones((), dtype), compute("sqrt", first))
        if name == "is_finite":
            size = self._elementwise("abs", [first], shape_of(equation.outvars[0]), np.float32)
            return compute("le", size, np.array(np.finfo(np.float32).max))
        if name == "select_n" and isinstance(first, np.ndarray) and _is_uniform(first):
            return inputs[1 + int(first.flat[0])]
        if not _has_same_meaning(equation):
            raise Unsupported(f"JAX's {name!r}")
        return compute(name, *inputs)

    def _cast(self, value: _Value, old_dtype: np.dtype, dtype: np.dtype) -> _Value:
        shape = _entries(value).shape
        if dtype == old_dtype:
            return value
        if old_dtype.kind == "f" and dtype.kind == "i":
            # JAX saturates a float that is too large for an integer. NumPy and C do not.
            value = self._elementwise("max", [value, np.array(-_MAX_INTEGER_AS_FLOAT, old_dtype)], shape, old_dtype)
            value = self._elementwise("min", [value, np.array(_MAX_INTEGER_AS_FLOAT, old_dtype)], shape, old_dtype)
        return self._elementwise("cast", [value], shape, dtype)

    def _elementwise(self, name: str, operands: Sequence[_Value], shape: tuple[int, ...], dtype: Any) -> _Value:
        if all(isinstance(operand, np.ndarray) for operand in operands):
            result = operands[0] if name == "cast" else ELEMENTWISE[name](*operands)
            return np.broadcast_to(np.asarray(result).astype(dtype), shape)

        def broadcast(entries: np.ndarray) -> np.ndarray:
            """One entry stands for an array of equal ones."""
            return entries.ravel()[:1] if _is_uniform(entries) else np.broadcast_to(entries, shape)

        vectors = [self.vector_of(_rearranged(operand, broadcast)) for operand in operands]
        output = self._add(name, vectors, max(vector.size for vector in vectors), dtype)
        return _View(output, np.zeros(shape, np.int32)) if output.size == 1 else _whole(output, shape)

    def _move(self, equation: JaxprEqn, inputs: list[_Value]) -> Sequence[_Value]:
        moved_count = len(inputs) if equation.primitive.name in _JOINS else 1
        moved, places = inputs[:moved_count], inputs[moved_count:]
        if any(isinstance(place, _View) for place in places):
            raise Unsupported("an index that depends on the observation or on a weight")
        if all(isinstance(value, np.ndarray) for value in moved):
            return _moved_entries(equation, [_entries(value) for value in inputs])
        views = self._in_one_vector(moved)
        if equation.primitive.name == "gather":
            # An index outside the array must give an entry that is recognised as no index.
            equation = equation.replace(params=equation.params | {"fill_value": -1})
        results = _moved_entries(equation, [_entries(value) for value in (*views, *places)])
        if any(indices.min(initial=0) < 0 for indices in results):
            raise Unsupported("an index outside its array")
        return [_View(views[0].vector, indices) for indices in results]

    def _in_one_vector(self, values: Sequence[_Value]) -> list[_View]:
        """The same values, as views of a single vector."""
        filled = [value for value in values if _entries(value).size]
        if len(filled) == 1 and isinstance(filled[0], _View):
            return [_View(filled[0].vector, _entries(value).astype(np.int32)) for value in values]
        parts = [self.vector_of(value) for value in filled]
        joined = self._add("concatenate", parts, sum(part.size for part in parts), parts[0].dtype)
        views = []
        start = 0
        for entries in map(_entries, values):
            views.append(_View(joined, np.arange(start, start + entries.size, dtype=np.int32).reshape(entries.shape)))
            start += entries.size
        return views

    def _reduce(self, name: str, value: _Value, axes: Sequence[int], dtype: Any) -> _Value:
        shape = _entries(value).shape
        kept_axes = [axis for axis in range(len(shape)) if axis not in axes]
        kept_shape = [shape[axis] for axis in kept_axes]
        runs = _rearranged(value, lambda entries: entries.transpose(*kept_axes, *axes).reshape(*kept_shape, -1))
        if not math.prod(shape):
            runs = np.zeros((*kept_shape, 0), dtype)
        if isinstance(runs, np.ndarray):
            return np.asarray(REDUCTIONS[name](runs, -1), dtype)
        return _whole(self._add(name, [self.vector_of(runs)], math.prod(kept_shape), dtype), kept_shape)

    def _product(self, equation: JaxprEqn, left: _Value, right: _Value) -> _Value:
        (left_summed, right_summed), (batch_axes, _) = equation.params["dimension_numbers"]
        if batch_axes or {dtype_of(variable).name for variable in equation.invars} != {"float32"}:
            raise Unsupported("a batched or integer matrix product")
        left = _rearranged(left, lambda entries: _with_summed_last(entries, left_summed))
        right = _rearranged(right, lambda entries: _with_summed_last(entries, right_summed))
        if not self._varies(right):
            product = self._rows_times_matrix(left, right)
        elif not self._varies(left):
            product = _rearranged(self._rows_times_matrix(right, left), np.transpose)
        else:
            shape = (len(_entries(left)), *_entries(right).shape)
            terms = self._elementwise("mul", [_rearranged(left, lambda x: x[:, None]), right], shape, np.float32)
            product = self._reduce("reduce_sum", terms, [2], np.float32)
        return _rearranged(product, lambda entries: entries.reshape(shape_of(equation.outvars[0])))

    def _varies(self, value: _Value) -> bool:
        return isinstance(value, _View) and value.vector in self.varying

    def _rows_times_matrix(self, rows: _Value, columns: _Value) -> _Value:
        """`rows @ columns.T`, where `columns` is the same for every observation."""
        row_count, column_count = len(_entries(rows)), len(_entries(columns))
        matrix = self.vector_of(_rearranged(columns, np.transpose))
        products = []
        for index in range(row_count):
            row = self.vector_of(_View(rows.vector, rows.indices[index]) if isinstance(rows, _View) else rows[index])
            products.append(_whole(self._add("matmul", [row, matrix], column_count, np.float32), [column_count]))
        views = self._in_one_vector(products)
        return _View(views[0].vector, np.stack([view.indices for view in views]))


def _has_same_meaning(equation: JaxprEqn) -> bool:
    """Whether the operation of this name in a program computes what the equation does."""
    name = equation.primitive.name
    if name in ("and", "or", "not", "reduce_and", "reduce_or"):
        return dtype_of(equation.outvars[0]).kind == "b"
    if name in ("div", "pow"):
        return all(dtype_of(variable).kind == "f" for variable in equation.invars)
    if name == "select_n":
        return dtype_of(equation.invars[0]).kind == "b"
    if name == "round":
        return equation.params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN
    return name in ELEMENTWISE or name in REDUCTIONS


def _with_summed_last(entries: np.ndarray, summed_axes: Sequence[int]) -> np.ndarray:
    """As a matrix, whose columns are the axes that a product sums over."""
    free_axes = [axis for axis in range(entries.ndim) if axis not in summed_axes]
    return entries.transpose(*free_axes, *summed_axes).reshape(math.prod(entries.shape[x] for x in free_axes), -1)


def _iota(shape: tuple[int, ...], axis: int, dtype: Any) -> np.ndarray:
    return np.indices(shape, dtype)[axis]


def _moved_entries(equation: JaxprEqn, arrays: list[np.ndarray]) -> list[np.ndarray]:
    """JAX would compile each move that it computes, so NumPy does the common ones."""
    name, params = equation.primitive.name, equation.params
    first = arrays[0]
    shape = shape_of(equation.outvars[0])
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return [first.reshape(shape)]
    if name == "broadcast_in_dim":
        new_axes = [axis for axis in range(len(shape)) if axis not in params["broadcast_dimensions"]]
        return [np.broadcast_to(np.expand_dims(first, new_axes), shape)]
    if name == "slice":
        strides = params["strides"] or [1] * first.ndim
        return [np.asarray(first[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))])]
    if name == "split":
        return np.split(first, np.cumsum(params["sizes"])[:-1], params["axis"])
    if name == "concatenate":
        return [np.concatenate(arrays, params["dimension"])]
    if name == "transpose":
        return [first.transpose(params["permutation"])]
    return jaxprs.evaluate(equation, arrays)
