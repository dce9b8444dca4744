"""How each of JAX's primitives is written in ONNX. To support another, add its rule to `RULES`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from tether.exporting.graph import Graph, Value, integers, is_fixed
from tether.policy.jaxprs import Unsupported, dtype_of, shape_of

# A rule takes the graph, the equation and its inputs, and gives a value, or a list where there are several results.
Rule = Callable[..., Any]


def _number(eqn: JaxprEqn, value: float) -> np.ndarray:
    return np.array(value, dtype_of(eqn.outvars[0]))


def _same(kind: str) -> Rule:
    return lambda graph, eqn, *inputs: graph.op(kind, *inputs)


def _logical(kind: str) -> Rule:
    def rule(graph: Graph, eqn: JaxprEqn, *inputs: Value) -> Value:
        if dtype_of(eqn.outvars[0]) != np.bool_:
            raise Unsupported(f"a bitwise {eqn.primitive.name}")
        return graph.op(kind, *inputs)

    return rule


def _convert(graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    dtype = dtype_of(eqn.outvars[0])
    return x if dtype == dtype_of(eqn.invars[0]) else graph.cast(x, dtype)


def _round(graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    if eqn.params["rounding_method"] != jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        raise Unsupported("rounding away from zero")
    return graph.op("Round", x)


def _select(graph: Graph, eqn: JaxprEqn, which: Value, *cases: Value) -> Value:
    if dtype_of(eqn.invars[0]) != np.bool_ or len(cases) != 2:
        raise Unsupported("select_n by an integer")
    if dtype_of(eqn.outvars[0]) == np.bool_:  # onnxruntime has no Where for truth values.
        return graph.op("Or", graph.op("And", which, cases[1]), graph.op("And", graph.op("Not", which), cases[0]))
    return graph.op("Where", which, cases[1], cases[0])


def _reduce(kind: str) -> Rule:
    def rule(graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
        axes = [int(axis) for axis in eqn.params["axes"]]
        if not axes:  # To ONNX, no axes means all of them.
            return x
        if kind == "ReduceSum":
            return graph.op(kind, x, integers(axes), keepdims=0)
        if kind.startswith("Arg"):
            return graph.cast(graph.op(kind, x, axis=axes[0], keepdims=0), dtype_of(eqn.outvars[0]))
        if dtype_of(eqn.outvars[0]) == np.bool_:
            return graph.cast(graph.op(kind, graph.cast(x, np.int32), axes=axes, keepdims=0), bool)
        return graph.op(kind, x, axes=axes, keepdims=0)

    return rule


def _reshape(graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    order = eqn.params["dimensions"] if eqn.primitive.name == "reshape" else None
    return graph.reshape(graph.transpose(x, order or ()), shape_of(eqn.outvars[0]))


def _broadcast(graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    shape = shape_of(eqn.outvars[0])
    kept = dict(zip(eqn.params["broadcast_dimensions"], shape_of(eqn.invars[0]), strict=True))
    sides = tuple(kept.get(axis, 1) for axis in range(len(shape)))
    x = graph.reshape(x, sides)
    if sides == shape:
        return x
    return graph.op("Expand", x, graph.sizes([1 if old == new else new for old, new in zip(sides, shape, strict=True)]))


def _concatenate(graph: Graph, eqn: JaxprEqn, *parts: Value) -> Value:
    filled = [part for part, variable in zip(parts, eqn.invars, strict=True) if 0 not in shape_of(variable)]
    return graph.op("Concat", *filled, axis=int(eqn.params["dimension"])) if len(filled) > 1 else filled[0]


def _stack(graph: Graph, eqn: JaxprEqn, *parts: Value) -> Value:
    axis = int(eqn.params["axis"])
    return graph.op("Concat", *(graph.op("Unsqueeze", part, integers([axis])) for part in parts), axis=axis)


def _cut(graph: Graph, x: Value, cuts: Sequence[tuple[Any, Any, int, int]]) -> Value:
    """Each cut is a start, an end, an axis and a step."""
    return graph.op("Slice", x, *map(graph.sizes, zip(*cuts, strict=True))) if cuts else x


def _slice(graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    before, after = shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])
    axes = range(len(before))
    steps = eqn.params["strides"] or [1] * len(before)
    cuts = zip(eqn.params["start_indices"], eqn.params["limit_indices"], axes, steps, strict=True)
    return _cut(graph, x, [cut for cut, old, new in zip(cuts, before, after, strict=True) if old != new])


def _window(graph: Graph, x: Value, shape: Sequence[Any], starts: dict[int, int], sizes: Sequence[Any]) -> Value:
    """A slice of the given sizes, moved back inside the array where it would overhang, as in JAX."""
    cuts = []
    for axis, (side, size) in enumerate(zip(shape, sizes, strict=True)):
        if size != side:
            start = max(0, min(starts.get(axis, 0), side - size))
            cuts.append((start, start + size, axis, 1))
    return _cut(graph, x, cuts)


def _dynamic_slice(graph: Graph, eqn: JaxprEqn, x: Value, *starts: Value) -> Value:
    fixed = {axis: int(start) for axis, start in enumerate(starts) if isinstance(start, np.ndarray)}
    if len(fixed) < len(starts):
        raise Unsupported("a slice whose place depends on the observation")
    return _window(graph, x, shape_of(eqn.invars[0]), fixed, eqn.params["slice_sizes"])


def _split(graph: Graph, eqn: JaxprEqn, x: Value) -> list[Value]:
    sizes, axis = eqn.params["sizes"], eqn.params["axis"]
    return [_cut(graph, x, [(sum(sizes[:i]), sum(sizes[: i + 1]), axis, 1)]) for i in range(len(sizes))]


def _unstack(graph: Graph, eqn: JaxprEqn, x: Value) -> list[Value]:
    return [graph.op("Gather", x, integers(i), axis=int(eqn.params["axis"])) for i in range(len(eqn.outvars))]


def _reverse(graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    return _cut(graph, x, [(-1, -(2**31), axis, -1) for axis in eqn.params["dimensions"]])


def _pad(graph: Graph, eqn: JaxprEqn, x: Value, fill: Value) -> Value:
    before, after, between = zip(*eqn.params["padding_config"], strict=True)
    if any(between):
        raise Unsupported("padding between entries")
    return graph.op("Pad", x, graph.sizes(before + after), fill)


def _gather(graph: Graph, eqn: JaxprEqn, x: Value, indices: Value) -> Value:
    """Indexing along one axis, as in `x[..., places]` or an embedding; or a slice, when the batch is unknown."""
    numbers, window = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    shape, (*places, width), result = shape_of(eqn.invars[0]), shape_of(eqn.invars[1]), shape_of(eqn.outvars[0])
    if not places and isinstance(indices, np.ndarray):
        starts = dict(zip(numbers.start_index_map, indices.tolist(), strict=True))
        return graph.reshape(_window(graph, x, shape, starts, window), result)
    narrowed = [axis for axis, side in enumerate(shape) if window[axis] != side]
    axis = (narrowed or numbers.collapsed_slice_dims or numbers.start_index_map)[0]
    others_whole = {*narrowed, *numbers.collapsed_slice_dims} <= {axis} and not numbers.operand_batching_dims
    if not others_whole or window[axis] != 1 or axis not in numbers.start_index_map:
        raise Unsupported("a gather other than indexing along one axis")
    if width > 1:
        indices = graph.op("Gather", indices, integers(numbers.start_index_map.index(axis)), axis=len(places))
    indices = graph.cast(graph.reshape(indices, places), np.int64)
    picked = graph.op("Gather", x, graph.op("Clip", indices, integers(0), integers(shape[axis] - 1)), axis=int(axis))
    # ONNX puts the indices' axes in place of the one indexed. JAX says where the others go, and fills the gaps.
    sources = [source for source in range(len(shape)) if source not in numbers.collapsed_slice_dims]
    kept = [target for source, target in zip(sources, numbers.offset_dims, strict=True) if source != axis]
    gaps = [target for target in range(len(result)) if target not in numbers.offset_dims]
    return graph.reshape(graph.transpose(picked, np.argsort(kept[:axis] + gaps + kept[axis:]).tolist()), result)


def _product(graph: Graph, eqn: JaxprEqn, *sides: Value) -> Value:
    """Any product of two arrays, as one of matrices or of stacks of them."""
    matrices = []
    for index, (summed, shared) in enumerate(zip(*eqn.params["dimension_numbers"], strict=True)):
        shape = shape_of(eqn.invars[index])
        free = [axis for axis in range(len(shape)) if axis not in (*summed, *shared)]
        groups = [shared] * bool(shared) + ([summed, free] if index else [free, summed])
        ordered = graph.transpose(sides[index], [axis for group in groups for axis in group])
        if dtype_of(eqn.invars[index]) != dtype_of(eqn.outvars[0]):
            ordered = graph.cast(ordered, dtype_of(eqn.outvars[0]))
        sizes = [math.prod(shape[axis] for axis in group) for group in groups]
        matrices.append((graph.reshape(ordered, sizes), sizes))
    (left, rows), (right, columns) = matrices
    product = graph.op("MatMul", left, right)._replace(shape=(*rows[:-1], columns[-1]))
    return graph.reshape(product, shape_of(eqn.outvars[0]))


def _pads(padding: Sequence[tuple[int, int]]) -> list[int]:
    return [int(pair[end]) for end in (0, 1) for pair in padding]


def _convolve(graph: Graph, eqn: JaxprEqn, x: Value, kernel: Value) -> Value:
    params, layout = eqn.params, eqn.params["dimension_numbers"]
    if params["batch_group_count"] != 1 or set(params["lhs_dilation"]) != {1}:
        raise Unsupported("a transposed convolution")
    sides = graph.transpose(x, layout.lhs_spec), graph.transpose(kernel, layout.rhs_spec)
    how = {"strides": params["window_strides"], "pads": _pads(params["padding"]), "dilations": params["rhs_dilation"]}
    convolved = graph.op("Conv", *sides, group=params["feature_group_count"], **how)
    return graph.transpose(convolved, np.argsort(layout.out_spec).tolist())


def _pool(graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    params, shape, result = eqn.params, shape_of(eqn.invars[0]), shape_of(eqn.outvars[0])
    window, strides, padding = params["window_dimensions"], params["window_strides"], params["padding"]
    pooled = [axis for axis in range(len(shape)) if (window[axis], strides[axis], *padding[axis]) != (1, 1, 0, 0)]
    if not pooled:
        return x
    if {*params["base_dilation"], *params["window_dilation"]} != {1} or not is_fixed(window):
        raise Unsupported("dilated pooling")
    # ONNX pools every axis after the first two, so the rest are folded into the first.
    rest = [axis for axis in range(len(shape)) if axis not in pooled]
    folded = [math.prod(shape[axis] for axis in rest), 1, *(shape[axis] for axis in pooled)]
    x = graph.reshape(graph.transpose(x, rest + pooled), folded)
    how = {
        "kernel_shape": [window[axis] for axis in pooled],
        "strides": [strides[axis] for axis in pooled],
        "pads": _pads([padding[axis] for axis in pooled]),
    }
    if eqn.primitive.name == "reduce_window_max":
        x = graph.op("MaxPool", x, **how)
    else:
        x = graph.op("Mul", graph.op("AveragePool", x, count_include_pad=1, **how), _number(eqn, math.prod(window)))
    x = graph.reshape(x, [result[axis] for axis in rest + pooled])
    return graph.transpose(x, np.argsort(rest + pooled).tolist())


def _power(graph: Graph, eqn: JaxprEqn, x: Value) -> Value:
    return graph.op("Pow", x, _number(eqn, eqn.params["y"]))


_CAPITALISED = "abs add ceil cos div erf exp floor log max min mul neg pow sign sin sqrt sub tanh"
_COMPARISONS = {"eq": "Equal", "ge": "GreaterOrEqual", "gt": "Greater", "le": "LessOrEqual", "lt": "Less"}
_REDUCTIONS = {"and": "Min", "max": "Max", "min": "Min", "or": "Max", "prod": "Prod", "sum": "Sum"}

RULES: dict[str, Rule] = {
    **{name: _same(name.title()) for name in _CAPITALISED.split()},
    **{name: _same(kind) for name, kind in _COMPARISONS.items()},
    **{name: _logical(name.title()) for name in ("and", "not", "or", "xor")},
    **{f"reduce_{name}": _reduce(f"Reduce{kind}") for name, kind in _REDUCTIONS.items()},
    **{f"arg{name}": _reduce(f"Arg{name.title()}") for name in ("max", "min")},
    **dict.fromkeys(("copy", "name", "stop_gradient"), lambda graph, eqn, x: x),
    "broadcast_in_dim": _broadcast,
    "clamp": lambda graph, eqn, low, x, high: graph.op("Min", graph.op("Max", x, low), high),
    "concatenate": _concatenate,
    "conv_general_dilated": _convolve,
    "convert_element_type": _convert,
    "dot_general": _product,
    "dynamic_slice": _dynamic_slice,
    "erfc": lambda graph, eqn, x: graph.op("Sub", _number(eqn, 1), graph.op("Erf", x)),
    "expm1": lambda graph, eqn, x: graph.op("Sub", graph.op("Exp", x), _number(eqn, 1)),
    "gather": _gather,
    "integer_pow": _power,
    "is_finite": lambda graph, eqn, x: graph.op("Less", graph.op("Abs", x), np.array(np.inf, dtype_of(eqn.invars[0]))),
    "log1p": lambda graph, eqn, x: graph.op("Log", graph.op("Add", x, _number(eqn, 1))),
    "logistic": _same("Sigmoid"),
    "ne": lambda graph, eqn, x, y: graph.op("Not", graph.op("Equal", x, y)),
    "pad": _pad,
    "reduce_window_max": _pool,
    "reduce_window_sum": _pool,
    "reshape": _reshape,
    "rev": _reverse,
    "round": _round,
    "rsqrt": lambda graph, eqn, x: graph.op("Reciprocal", graph.op("Sqrt", x)),
    "select_n": _select,
    "slice": _slice,
    "split": _split,
    "square": lambda graph, eqn, x: graph.op("Mul", x, x),
    "squeeze": _reshape,
    "stack": _stack,
    "tile": lambda graph, eqn, x: graph.op("Tile", x, graph.sizes(eqn.params["reps"])),
    "transpose": lambda graph, eqn, x: graph.transpose(x, eqn.params["permutation"]),
    "unstack": _unstack,
}
