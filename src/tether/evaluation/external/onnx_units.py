"""Finds out in which units an ONNX model gives a continuous action, and converts it to the environment's."""

from typing import Any, Literal

import numpy as np

from tether.errors import TetherError
from tether.spaces import Actions, Leaf

# `normalised` is from -1 to 1. `unclipped` is in the environment's units, but may lie beyond its bounds.
Units = Literal["environment", "normalised", "unclipped"]

_METADATA_KEY = "action_units"
# These pass on the values of their first input, in another shape or type.
_RESHAPING = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Transpose", "Slice", "Split")
_AFFINE = ("Gemm", "MatMul", "Add")
# The last layer of the actor in Stable-Baselines3: `mu` in SAC, TD3 and DDPG, and `action_net` in PPO and A2C.
_BASELINES_LAYERS = {"mu", "action_net"}


def action_units(model: Any, output: str, leaf: Leaf, title: str) -> Units:
    """The units of one output of an `onnx.ModelProto`, which is to be that leaf of the action.

    Raises:
        TetherError: The output could be meant in either of two units.
    """
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    if leaf.kind != "box" or "tether" in metadata:
        return "environment"
    bounded = Actions((leaf,)).bounded
    stated = metadata.get(_METADATA_KEY)
    if stated == "environment":
        return "unclipped"
    if stated == "normalised" and bounded:
        return "normalised"
    if stated is not None:
        raise TetherError(
            f'{title} has {_METADATA_KEY} = {stated!r:.40}. It must be "environment", '
            'or "normalised" where the action space has bounds.'
        )

    operations = _last_operations(model.graph, output)
    if operations and operations[0] in _AFFINE:
        return "unclipped"
    low, high = leaf.bounds
    squashed = operations[:1] == ["Tanh"] or operations[:2] == ["Clip", "Tanh"]
    if not squashed or not bounded or ((low == -1).all() and (high == 1).all()):
        return "environment"
    if operations[0] == "Tanh":
        name_parts = {part for weights in model.graph.initializer for part in weights.name.split(".")}
        fits_as_it_is = (low <= -1).all() and (high >= 1).all()
        if name_parts & _BASELINES_LAYERS or not fits_as_it_is:
            return "normalised"
    raise TetherError(
        f"{title} ends in a tanh, so its actions are from -1 to 1, while {leaf.name('action')} is from "
        f"{low.min():g} to {high.max():g}. Say in the model whether they are to be scaled to that range:\n"
        f'  model = onnx.load(path); model.metadata_props.add(key="{_METADATA_KEY}", value="normalised"); '
        "onnx.save(model, path)\n"
        'If they are already in the environment\'s units, the value is "environment".'
    )


def in_environments_units(action: np.ndarray, units: Units, leaf: Leaf) -> np.ndarray:
    """Scales or clips as Stable-Baselines3's `predict` does. An action that does not fit is left to be refused."""
    if units == "environment" or action.size != leaf.size or not np.isfinite(action).all():
        return action
    low, high = leaf.bounds
    action = action.reshape(leaf.shape)
    if units == "normalised":
        action = low + (action + 1) / 2 * (high - low)
    return np.clip(action, low, high)


def _last_operations(graph: Any, output: str) -> list[str]:
    """The operations that lead to an output through their first inputs, the last one first."""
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
