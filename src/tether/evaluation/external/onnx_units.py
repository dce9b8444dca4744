"""Finds out in which units an ONNX model gives a continuous action, and converts it to the environment's."""

from typing import Any, Literal

import numpy as np

from tether.errors import TetherError
from tether.spaces import Actions, Leaf

# An "environment" action is used as it is. A "normalised" action is from -1 to 1. An "unclipped" action is in the
# environment's units, but may lie beyond its bounds.
Units = Literal["environment", "normalised", "unclipped"]

# A model can state its units under this key of its metadata.
_METADATA_KEY = "action_units"
# These operations pass on the values of their first input, in another shape or type.
_RESHAPING = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Transpose", "Slice", "Split")
# A model that ends in one of these operations has a linear last layer, whose output has no bounds.
_AFFINE = ("Gemm", "MatMul", "Add")
# The last layer of the actor in Stable-Baselines3: `mu` in SAC, TD3 and DDPG, and `action_net` in PPO and A2C.
_BASELINES_LAYERS = {"mu", "action_net"}


def action_units(model: Any, output: str, leaf: Leaf, title: str) -> Units:
    """Find the units of one output of a model.

    Args:
        model: An `onnx.ModelProto`.
        output: The name of the output.
        leaf: The array of the action space that this output gives.
        title: What an error message calls the model.

    Raises:
        TetherError: The model states units that cannot be right, or its output could be meant in either of two units.
    """
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    if leaf.kind != "box" or "tether" in metadata:
        return "environment"
    is_bounded = Actions((leaf,)).bounded
    stated = metadata.get(_METADATA_KEY)
    if stated is None:
        return _units_from_graph(model.graph, output, leaf, is_bounded, title)
    if stated == "environment":
        return "unclipped"
    if stated == "normalised" and is_bounded:
        return "normalised"
    raise TetherError(
        f'{title} has {_METADATA_KEY} = {stated!r:.40}. It must be "environment", '
        'or "normalised" where the action space has bounds.'
    )


def _units_from_graph(graph: Any, output: str, leaf: Leaf, is_bounded: bool, title: str) -> Units:
    """Infer the units from the last operations of the graph. `operations[0]` is the very last."""
    operations = _last_operations(graph, output)
    if operations and operations[0] in _AFFINE:
        return "unclipped"
    low, high = leaf.bounds
    ends_in_tanh = operations[:1] == ["Tanh"]
    ends_in_clipped_tanh = operations[:2] == ["Clip", "Tanh"]
    has_unit_range = (low == -1).all() and (high == 1).all()
    if not (ends_in_tanh or ends_in_clipped_tanh) or not is_bounded or has_unit_range:
        return "environment"

    if ends_in_tanh:
        layer_names = {part for weights in graph.initializer for part in weights.name.split(".")}
        is_from_baselines = bool(layer_names & _BASELINES_LAYERS)
        fits_without_scaling = (low <= -1).all() and (high >= 1).all()
        if is_from_baselines or not fits_without_scaling:
            return "normalised"
    raise TetherError(
        f"{title} ends in a tanh, so its actions are from -1 to 1, while {leaf.name('action')} is from "
        f"{low.min():g} to {high.max():g}. Say in the model whether they are to be scaled to that range:\n"
        f'  model = onnx.load(path); model.metadata_props.add(key="{_METADATA_KEY}", value="normalised"); '
        "onnx.save(model, path)\n"
        'If they are already in the environment\'s units, the value is "environment".'
    )


def in_environments_units(action: np.ndarray, units: Units, leaf: Leaf) -> np.ndarray:
    """Scale or clip an action, as Stable-Baselines3's `predict` does.

    An action that has the wrong size, or is not finite, is returned as it is, so that the caller refuses it.
    """
    if units == "environment" or action.size != leaf.size or not np.isfinite(action).all():
        return action
    low, high = leaf.bounds
    action = action.reshape(leaf.shape)
    if units == "normalised":
        action = low + (action + 1) / 2 * (high - low)
    return np.clip(action, low, high)


def _last_operations(graph: Any, output: str) -> list[str]:
    """The operations that lead to an output by their first inputs, the last one first. Reshaping is left out."""
    producers = {name: node for node in graph.node for name in node.output}
    operations = []
    while output in producers:
        node = producers[output]
        if node.op_type not in _RESHAPING:
            operations.append(node.op_type)
        if not node.input:
            break
        output = node.input[0]
    return operations
