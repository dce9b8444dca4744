"""Someone else's ONNX model acts as it does in the library that trained it."""

import numpy as np
import onnx
import pytest
from gymnasium import spaces
from onnx import helper, numpy_helper
from toys import Anything

import tether

BIAS = np.float32([-3.0, 0.5])
WIDE = spaces.Box(np.float32([-2, -4]), np.float32([2, 4]))
OFFSET = spaces.Box(np.float32([0, 10]), np.float32([1, 30]))


def action_of(path, space, layer, operations, units=None):
    """The action that reaches the plant from a model whose linear layer gives `BIAS`, followed by `operations`.

    `layer` is named as the exports of Stable-Baselines3 2.9 name it.
    """
    weights = {f"{layer}.weight": np.zeros((1, 2), np.float32), f"{layer}.bias": BIAS, "two": np.float32(2)}
    nodes = [helper.make_node("Gemm", ["input", f"{layer}.weight", f"{layer}.bias"], ["0"])]
    for index, operation in enumerate(operations):
        inputs = [str(index), "two"] if operation == "Mul" else [str(index)]
        nodes.append(helper.make_node(operation, inputs, [str(index + 1)]))
    graph = helper.make_graph(
        nodes,
        "policy",
        [helper.make_tensor_value_info("input", onnx.TensorProto.FLOAT, [1, 1])],
        [helper.make_tensor_value_info(str(len(operations)), onnx.TensorProto.FLOAT, [1, 2])],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    if units:
        model.metadata_props.add(key="action_units", value=units)
    onnx.save(model, path / "model.onnx")
    env = Anything(spaces.Box(0, 1, (1,)), space)
    tether.evaluate(path / "model.onnx", env, episodes=1)
    # Before and after the episode, the plant may be stepped with a neutral action.
    return env.taken[len(env.taken) // 2]


@pytest.mark.parametrize(
    ("space", "layer", "operations", "units", "expected"),
    [
        (WIDE, "actor.mu", ["Tanh"], None, np.tanh(BIAS) * [2, 4]),
        (WIDE, "actor.mu.2", ["Tanh", "Identity"], None, np.tanh(BIAS) * [2, 4]),
        (OFFSET, "head", ["Tanh"], None, np.tanh(BIAS) * [0.5, 10] + [0.5, 20]),
        (WIDE, "actor.mu", ["Tanh", "Mul"], None, 2 * np.tanh(BIAS)),
        (WIDE, "policy.action_net", ["Identity"], None, [-2, 0.5]),
        (spaces.Box(-1, 1, (2,)), "head", ["Tanh"], None, np.tanh(BIAS)),
        (WIDE, "head", ["Tanh"], "normalised", np.tanh(BIAS) * [2, 4]),
        (WIDE, "actor.mu", ["Tanh"], "environment", np.tanh(BIAS)),
    ],
    ids=["sac", "td3", "cannot be raw", "already scaled", "ppo", "unit range", "says normalised", "says environment"],
)
def test_an_action_is_scaled_or_clipped_once(space, layer, operations, units, expected, tmp_path):
    np.testing.assert_allclose(action_of(tmp_path, space, layer, operations, units), expected, rtol=1e-4)


def test_a_tanh_that_could_be_meant_either_way_is_refused_with_advice(tmp_path):
    with pytest.raises(tether.TetherError, match=r"(?s)ends in a tanh.*action_units"):
        action_of(tmp_path, WIDE, "head", ["Tanh"])
