"""Translates each JAX primitive into ONNX operators. To support another primitive, add a function to `TRANSLATIONS`.

Each function takes the graph, the primitive's equation in the jaxpr, and the equation's inputs. It adds nodes to the
graph, and returns the result, or a list if the primitive has several results. It raises `Unsupported` for a use of the
primitive that it cannot translate.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from tether.exporting.graph import Graph, Value, integers, is_fixed
from tether.policy.jaxprs import Unsupported, dtype_of, shape_of

Translation = Callable[..., Any]

# ONNX clamps the end of a slice, so this end stands for "as far back as the first entry, and including it".
_BEFORE_FIRST_ENTRY = -(2**31)


def _input_shape(equation: JaxprEqn, index: int = 0) -> tuple[Any, ...]:
    return shape_of(equation.invars[index])


def _result_shape(equation: JaxprEqn) -> tuple[Any, ...]:
    return shape_of(equation.outvars[0])


def _input_dtype(equation: JaxprEqn, index: int = 0) -> Any:
    return dtype_of(equation.invars[index])


def _result_dtype(equation: JaxprEqn) -> Any:
    return dtype_of(equation.outvars[0])


def _constant(equation: JaxprEqn, value: float) -> np.ndarray:
    """A scalar of the same type as the equation's result."""
    return np.array(value, _result_dtype(equation))


def _inverse_permutation(order: Sequence[int]) -> list[int]:
    return np.argsort(order).tolist()


# Operations on each entry.


def _operator(name: str) -> Translation:
    """The translation of a primitive that is the same as one ONNX operator."""
    return lambda graph, equation, *inputs: graph.op(name, *inputs)


def _logical_operator(name: str) -> Translation:
    """Like `_operator`. JAX also applies these primitives to the bits of integers, which this opset cannot do."""

    def translate(graph: Graph, equation: JaxprEqn, *inputs: Value) -> Value:
        if _result_dtype(equation) != np.bool_:
            raise Unsupported(f"a bitwise {equation.primitive.name}")
        return graph.op(name, *inputs)

    return translate


def _identity(graph: Graph, equation: JaxprEqn, operand: Value) -> Value:
    return operand


def _convert_element_type(graph: Graph, equation: JaxprEqn, operand: Value) -> Value:
    dtype = _result_dtype(equation)
    return operand if dtype == _input_dtype(equation) else graph.cast(operand, dtype)


def _round(graph: Graph, equation: JaxprEqn, operand: Value) -> Value:
    if equation.params["rounding_method"] != jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        raise Unsupported("rounding away from zero")
    return graph.op("Round", operand)


def _select_n(graph: Graph, equation: JaxprEqn, condition: Value, *cases: Value) -> Value:
    if _input_dtype(equation) != np.bool_ or len(cases) != 2:
        raise Unsupported("select_n by an integer")
    if_false, if_true = cases
    if _result_dtype(equation) != np.bool_:
        return graph.op("Where", condition, if_true, if_false)
    # onnxruntime has no Where for Boolean values.
    where_true = graph.op("And", condition, if_true)
    where_false = graph.op("And", graph.op("Not", condition), if_false)
    return graph.op("Or", where_true, where_false)


def _clamp(graph: Graph, equation: JaxprEqn, low: Value, operand: Value, high: Value) -> Value:
    return graph.op("Min", graph.op("Max", operand, low), high)


def _erfc(graph: Graph, equation: JaxprEqn, operand: Value) -> Value:
    return graph.op("Sub", _constant(equation, 1), graph.op("Erf", operand))


def _expm1(graph: Graph, equation: JaxprEqn, operand: Value) -> Value:
    return graph.op("Sub", graph.op("Exp", operand), _constant(equation, 1))


def _log1p(graph: Graph, equation: JaxprEqn, operand: Value) -> Value:
    return graph.op("Log", graph.op("Add", operand, _constant(equation, 1)))


def _integer_pow(graph: Graph, equation: JaxprEqn, operand: Value) -> Value:
    exponent = equation.params["y"]
    return graph.op("Pow", operand, _constant(equation, exponent))


def _square(graph: Graph, equation: JaxprEqn, operand: Value) -> Value:
    return graph.op("Mul", operand, operand)


def _rsqrt(graph: Graph, equation: JaxprEqn, operand: Value) -> Value:
    return graph.op("Reciprocal", graph.op("Sqrt", operand))


def _is_finite(graph: Graph, equation: JaxprEqn, operand: Value) -> Value:
    return graph.op("Less", graph.op("Abs", operand), np.array(np.inf, _input_dtype(equation)))


def _not_equal(graph: Graph, equation: JaxprEqn, left: Value, right: Value) -> Value:
    return graph.op("Not", graph.op("Equal", left, right))


# Reductions.


def _reduction(name: str) -> Translation:
    """The translation of a primitive that reduces some axes with the named ONNX operator."""

    def translate(graph: Graph, equation: JaxprEqn, operand: Value) -> Value:
        axes = [int(axis) for axis in equation.params["axes"]]
        # ONNX would take an empty list of axes to mean all of them.
        if not axes:
            return operand
        # In this opset, only ReduceSum takes its axes as an input and not as an attribute.
        if name == "ReduceSum":
            return graph.op(name, operand, integers(axes), keepdims=0)
        if name in ("ArgMax", "ArgMin"):
            return graph.cast(graph.op(name, operand, axis=axes[0], keepdims=0), _result_dtype(equation))
        # "All" and "any" are the minimum and the maximum of zeros and ones.
        if _result_dtype(equation) == np.bool_:
            reduced = graph.op(name, graph.cast(operand, np.int32), axes=axes, keepdims=0)
            return graph.cast(reduced, bool)
        return graph.op(name, operand, axes=axes, keepdims=0)

    return translate


# Changes of shape.


def _reshape(graph: Graph, equation: JaxprEqn, operand: Value) -> Value:
    # JAX's reshape may permute the axes first.
    order = equation.params["dimensions"] or ()
    return graph.reshape(graph.transpose(operand, order), _result_shape(equation))


def _squeeze(graph: Graph, equation: JaxprEqn, operand: Value) -> Value:
    return graph.reshape(operand, _result_shape(equation))


def _transpose(graph: Graph, equation: JaxprEqn, operand: Value) -> Value:
    return graph.transpose(operand, equation.params["permutation"])


def _broadcast_in_dim(graph: Graph, equation: JaxprEqn, operand: Value) -> Value:
    """Insert the new axes with a size of 1, and then expand every axis that has to grow."""
    result_shape = _result_shape(equation)
    sizes_by_result_axis = dict(zip(equation.params["broadcast_dimensions"], _input_shape(equation), strict=True))
    aligned_shape = tuple(sizes_by_result_axis.get(axis, 1) for axis in range(len(result_shape)))
    aligned = graph.reshape(operand, aligned_shape)
    if aligned_shape == result_shape:
        return aligned
    # Expand leaves an axis as it is where the requested size is 1.
    expansion = [1 if old == new else new for old, new in zip(aligned_shape, result_shape, strict=True)]
    return graph.op("Expand", aligned, graph.size_vector(expansion))


def _tile(graph: Graph, equation: JaxprEqn, operand: Value) -> Value:
    return graph.op("Tile", operand, graph.size_vector(equation.params["reps"]))


def _concatenate(graph: Graph, equation: JaxprEqn, *parts: Value) -> Value:
    # Empty arrays are not in the graph.
    nonempty = [part for index, part in enumerate(parts) if 0 not in _input_shape(equation, index)]
    if len(nonempty) == 1:
        return nonempty[0]
    return graph.op("Concat", *nonempty, axis=int(equation.params["dimension"]))


def _stack(graph: Graph, equation: JaxprEqn, *parts: Value) -> Value:
    axis = int(equation.params["axis"])
    with_new_axis = [graph.op("Unsqueeze", part, integers([axis])) for part in parts]
    return graph.op("Concat", *with_new_axis, axis=axis)


def _unstack(graph: Graph, equation: JaxprEqn, operand: Value) -> list[Value]:
    axis = int(equation.params["axis"])
    return [graph.op("Gather", operand, integers(index), axis=axis) for index in range(len(equation.outvars))]


def _pad(graph: Graph, equation: JaxprEqn, operand: Value, fill: Value) -> Value:
    before, after, between = zip(*equation.params["padding_config"], strict=True)
    if any(between):
        raise Unsupported("padding between entries")
    return graph.op("Pad", operand, graph.size_vector(before + after), fill)


# Slicing and indexing.


class _AxisSlice(NamedTuple):
    """The slice `start:stop:step` of one axis. Its ends may depend on the batch size."""

    axis: int
    start: Any
    stop: Any
    step: int = 1


def _slice_axes(graph: Graph, operand: Value, slices: Sequence[_AxisSlice]) -> Value:
    if not slices:
        return operand
    starts = graph.size_vector([each.start for each in slices])
    stops = graph.size_vector([each.stop for each in slices])
    axes = integers([each.axis for each in slices])
    steps = integers([each.step for each in slices])
    return graph.op("Slice", operand, starts, stops, axes, steps)


def _slice_window(
    graph: Graph, operand: Value, shape: Sequence[Any], starts_by_axis: dict[int, int], window: Sequence[Any]
) -> Value:
    """Slice out a window of the given sizes. As in JAX, a window that would overhang is moved back inside."""
    slices = []
    for axis, (size, window_size) in enumerate(zip(shape, window, strict=True)):
        if window_size != size:
            start = max(0, min(starts_by_axis.get(axis, 0), size - window_size))
            slices.append(_AxisSlice(axis=axis, start=start, stop=start + window_size))
    return _slice_axes(graph, operand, slices)


def _slice(graph: Graph, equation: JaxprEqn, operand: Value) -> Value:
    starts = equation.params["start_indices"]
    stops = equation.params["limit_indices"]
    steps = equation.params["strides"] or [1] * len(starts)
    slices = []
    for axis, (old_size, new_size) in enumerate(zip(_input_shape(equation), _result_shape(equation), strict=True)):
        if old_size != new_size:
            slices.append(_AxisSlice(axis=axis, start=starts[axis], stop=stops[axis], step=steps[axis]))
    return _slice_axes(graph, operand, slices)


def _dynamic_slice(graph: Graph, equation: JaxprEqn, operand: Value, *starts: Value) -> Value:
    starts_by_axis = {}
    for axis, start in enumerate(starts):
        if not isinstance(start, np.ndarray):
            raise Unsupported("a slice whose position depends on the observation")
        starts_by_axis[axis] = int(start)
    return _slice_window(graph, operand, _input_shape(equation), starts_by_axis, equation.params["slice_sizes"])


def _split(graph: Graph, equation: JaxprEqn, operand: Value) -> list[Value]:
    parts = []
    start = 0
    for size in equation.params["sizes"]:
        part = _AxisSlice(axis=equation.params["axis"], start=start, stop=start + size)
        parts.append(_slice_axes(graph, operand, [part]))
        start += size
    return parts


def _reverse(graph: Graph, equation: JaxprEqn, operand: Value) -> Value:
    axes = equation.params["dimensions"]
    backwards = [_AxisSlice(axis=axis, start=-1, stop=_BEFORE_FIRST_ENTRY, step=-1) for axis in axes]
    return _slice_axes(graph, operand, backwards)


def _gather(graph: Graph, equation: JaxprEqn, operand: Value, indices: Value) -> Value:
    """Translate two uses of JAX's general gather (see `jax.lax.GatherDimensionNumbers`).

    One is a plain slice, which JAX traces as a gather when the batch size is unknown. The other is indexing along one
    axis, as in `array[..., indices]` or an embedding.
    """
    dimensions = equation.params["dimension_numbers"]
    shape = _input_shape(equation)
    result_shape = _result_shape(equation)
    # The last axis of `indices` holds the coordinates of one position, and the axes before it list the positions.
    *positions_shape, coordinate_count = _input_shape(equation, 1)

    if not positions_shape and isinstance(indices, np.ndarray):
        starts_by_axis = dict(zip(dimensions.start_index_map, indices.tolist(), strict=True))
        window = _slice_window(graph, operand, shape, starts_by_axis, equation.params["slice_sizes"])
        return graph.reshape(window, result_shape)

    axis = _indexed_axis(equation)
    if coordinate_count > 1:
        coordinate = dimensions.start_index_map.index(axis)
        indices = graph.op("Gather", indices, integers(coordinate), axis=len(positions_shape))
    indices = graph.cast(graph.reshape(indices, positions_shape), np.int64)
    indices = graph.op("Clip", indices, integers(0), integers(shape[axis] - 1))
    gathered = graph.op("Gather", operand, indices, axis=int(axis))
    return graph.reshape(graph.transpose(gathered, _order_of_gathered_axes(equation, axis)), result_shape)


def _indexed_axis(equation: JaxprEqn) -> int:
    """The one axis from which a gather takes single entries. It must take the whole of every other axis."""
    dimensions = equation.params["dimension_numbers"]
    window = equation.params["slice_sizes"]
    partly_taken = [axis for axis, size in enumerate(_input_shape(equation)) if window[axis] != size]
    # An axis of size 1 is taken whole even if it is indexed, so the other two lists may have to name it.
    candidates = partly_taken or dimensions.collapsed_slice_dims or dimensions.start_index_map
    axis = candidates[0]
    others_are_whole = {*partly_taken, *dimensions.collapsed_slice_dims} <= {axis}
    takes_single_entries = window[axis] == 1 and axis in dimensions.start_index_map
    if dimensions.operand_batching_dims or not others_are_whole or not takes_single_entries:
        raise Unsupported("a gather other than indexing along one axis")
    return axis


def _order_of_gathered_axes(equation: JaxprEqn, indexed_axis: int) -> list[int]:
    """The permutation that takes the result of ONNX's Gather to the order of JAX's result.

    ONNX puts the axes of the indices where the indexed axis was. JAX puts the operand's axes at `offset_dims`, and the
    axes of the indices in the places that remain.
    """
    dimensions = equation.params["dimension_numbers"]
    operand_rank = len(_input_shape(equation))
    result_rank = len(_result_shape(equation))
    surviving_axes = [axis for axis in range(operand_rank) if axis not in dimensions.collapsed_slice_dims]
    places_of_operand_axes = [
        place for axis, place in zip(surviving_axes, dimensions.offset_dims, strict=True) if axis != indexed_axis
    ]
    places_of_index_axes = [place for place in range(result_rank) if place not in dimensions.offset_dims]
    places = places_of_operand_axes[:indexed_axis] + places_of_index_axes + places_of_operand_axes[indexed_axis:]
    return _inverse_permutation(places)


# Matrix products, convolution and pooling.


def _dot_general(graph: Graph, equation: JaxprEqn, left: Value, right: Value) -> Value:
    """Write any product of two arrays as `[batch, rows, contracted] @ [batch, contracted, columns]`."""
    (left_contracted, right_contracted), (left_batch, right_batch) = equation.params["dimension_numbers"]
    left_shape = _input_shape(equation, 0)
    right_shape = _input_shape(equation, 1)
    row_axes = [axis for axis in range(len(left_shape)) if axis not in (*left_contracted, *left_batch)]
    column_axes = [axis for axis in range(len(right_shape)) if axis not in (*right_contracted, *right_batch)]
    left_groups = [row_axes, left_contracted]
    right_groups = [right_contracted, column_axes]
    if left_batch:
        left_groups.insert(0, left_batch)
        right_groups.insert(0, right_batch)

    def as_matrices(operand: Value, index: int, axis_groups: list[Sequence[int]]) -> Value:
        """Merge each group of axes into one axis."""
        ordered = graph.transpose(operand, [axis for group in axis_groups for axis in group])
        if _input_dtype(equation, index) != _result_dtype(equation):
            ordered = graph.cast(ordered, _result_dtype(equation))
        return graph.reshape(ordered, _merged_sizes(_input_shape(equation, index), axis_groups))

    product = graph.op("MatMul", as_matrices(left, 0, left_groups), as_matrices(right, 1, right_groups))
    product_shape = (*_merged_sizes(left_shape, left_groups[:-1]), *_merged_sizes(right_shape, [column_axes]))
    return graph.reshape(product._replace(shape=product_shape), _result_shape(equation))


def _merged_sizes(shape: Sequence[Any], axis_groups: Sequence[Sequence[int]]) -> list[Any]:
    return [math.prod(shape[axis] for axis in group) for group in axis_groups]


def _onnx_pads(padding: Sequence[tuple[int, int]]) -> list[int]:
    """JAX gives a pair for each axis. ONNX lists the padding before every axis, and then the padding after."""
    return [int(before) for before, _ in padding] + [int(after) for _, after in padding]


def _convolution(graph: Graph, equation: JaxprEqn, operand: Value, kernel: Value) -> Value:
    params = equation.params
    if params["batch_group_count"] != 1 or set(params["lhs_dilation"]) != {1}:
        raise Unsupported("a transposed convolution")
    # ONNX has a single order of axes, and each of JAX's specs is the permutation that leads to it.
    layout = params["dimension_numbers"]
    convolved = graph.op(
        "Conv",
        graph.transpose(operand, layout.lhs_spec),
        graph.transpose(kernel, layout.rhs_spec),
        group=params["feature_group_count"],
        strides=params["window_strides"],
        pads=_onnx_pads(params["padding"]),
        dilations=params["rhs_dilation"],
    )
    return graph.transpose(convolved, _inverse_permutation(layout.out_spec))


def _pool(graph: Graph, equation: JaxprEqn, operand: Value) -> Value:
    """Translate the maximum or the sum over a sliding window."""
    params = equation.params
    window = params["window_dimensions"]
    strides = params["window_strides"]
    padding = params["padding"]
    shape = _input_shape(equation)
    axes = range(len(shape))
    pooled_axes = [axis for axis in axes if window[axis] != 1 or strides[axis] != 1 or tuple(padding[axis]) != (0, 0)]
    if not pooled_axes:
        return operand
    if {*params["base_dilation"], *params["window_dilation"]} != {1} or not is_fixed(window):
        raise Unsupported("dilated pooling")

    # ONNX pools every axis after the first two, so all the other axes are merged into the first.
    other_axes = [axis for axis in axes if axis not in pooled_axes]
    order = other_axes + pooled_axes
    merged_shape = [math.prod(shape[axis] for axis in other_axes), 1, *(shape[axis] for axis in pooled_axes)]
    merged = graph.reshape(graph.transpose(operand, order), merged_shape)

    attributes = {
        "kernel_shape": [window[axis] for axis in pooled_axes],
        "strides": [strides[axis] for axis in pooled_axes],
        "pads": _onnx_pads([padding[axis] for axis in pooled_axes]),
    }
    if equation.primitive.name == "reduce_window_max":
        pooled = graph.op("MaxPool", merged, **attributes)
    else:
        # ONNX has no pooling by sum, so the sum is the mean times the size of the window.
        mean = graph.op("AveragePool", merged, count_include_pad=1, **attributes)
        pooled = graph.op("Mul", mean, _constant(equation, math.prod(window)))

    result_shape = _result_shape(equation)
    unmerged = graph.reshape(pooled, [result_shape[axis] for axis in order])
    return graph.transpose(unmerged, _inverse_permutation(order))


# The translation of each primitive, by the primitive's name in JAX.
TRANSLATIONS: dict[str, Translation] = {
    "abs": _operator("Abs"),
    "add": _operator("Add"),
    "and": _logical_operator("And"),
    "argmax": _reduction("ArgMax"),
    "argmin": _reduction("ArgMin"),
    "broadcast_in_dim": _broadcast_in_dim,
    "ceil": _operator("Ceil"),
    "clamp": _clamp,
    "concatenate": _concatenate,
    "conv_general_dilated": _convolution,
    "convert_element_type": _convert_element_type,
    "copy": _identity,
    "cos": _operator("Cos"),
    "div": _operator("Div"),
    "dot_general": _dot_general,
    "dynamic_slice": _dynamic_slice,
    "eq": _operator("Equal"),
    "erf": _operator("Erf"),
    "erfc": _erfc,
    "exp": _operator("Exp"),
    "expm1": _expm1,
    "floor": _operator("Floor"),
    "gather": _gather,
    "ge": _operator("GreaterOrEqual"),
    "gt": _operator("Greater"),
    "integer_pow": _integer_pow,
    "is_finite": _is_finite,
    "le": _operator("LessOrEqual"),
    "log": _operator("Log"),
    "log1p": _log1p,
    "logistic": _operator("Sigmoid"),
    "lt": _operator("Less"),
    "max": _operator("Max"),
    "min": _operator("Min"),
    "mul": _operator("Mul"),
    "name": _identity,
    "ne": _not_equal,
    "neg": _operator("Neg"),
    "not": _logical_operator("Not"),
    "or": _logical_operator("Or"),
    "pad": _pad,
    "pow": _operator("Pow"),
    "reduce_and": _reduction("ReduceMin"),
    "reduce_max": _reduction("ReduceMax"),
    "reduce_min": _reduction("ReduceMin"),
    "reduce_or": _reduction("ReduceMax"),
    "reduce_prod": _reduction("ReduceProd"),
    "reduce_sum": _reduction("ReduceSum"),
    "reduce_window_max": _pool,
    "reduce_window_sum": _pool,
    "reshape": _reshape,
    "rev": _reverse,
    "round": _round,
    "rsqrt": _rsqrt,
    "select_n": _select_n,
    "sign": _operator("Sign"),
    "sin": _operator("Sin"),
    "slice": _slice,
    "split": _split,
    "sqrt": _operator("Sqrt"),
    "square": _square,
    "squeeze": _squeeze,
    "stack": _stack,
    "stop_gradient": _identity,
    "sub": _operator("Sub"),
    "tanh": _operator("Tanh"),
    "tile": _tile,
    "transpose": _transpose,
    "unstack": _unstack,
    "xor": _logical_operator("Xor"),
}
