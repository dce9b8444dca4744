"""An exported model acts in onnxruntime as its policy does, and export writes no model that does not."""

import re
import sys
from pathlib import Path
from typing import NamedTuple

import equinox as eqx
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple
from policies import CASES, TORQUES, VECTOR, flat, make, pixels, with_head

from tether.cli.main import main
from tether.errors import RunFailed, TetherError
from tether.exporting import export
from tether.exporting.interface import Interface
from tether.storage import policy_file

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

from tether.exporting import agreement, onnx_file, primitives  # noqa: E402
from tether.exporting.metadata import Metadata  # noqa: E402

NUMPY_TYPES = {"tensor(float)": np.float32, "tensor(uint8)": np.uint8, "tensor(int64)": np.int64, "tensor(bool)": bool}


def open_session(file):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(file, options)


class PolicyStep(NamedTuple):
    """What the policy was given and what it did, by the names of the model's inputs and outputs."""

    inputs: dict
    actions: dict


def play_episode(policy, observation_space, seed, mask_rng, steps):
    policy.reset(seed)
    # This draws the same noise as the policy does after that reset.
    noise_rng = np.random.default_rng(seed)
    episode = []
    for _ in range(steps):
        observation = observation_space.sample()
        mask = None
        if policy.spaces.masked:
            choices = policy.spaces.actions.choices
            mask = np.concatenate([mask_rng.permutation(count) <= mask_rng.integers(count) for count in choices])
        noise = noise_rng.standard_normal(policy.spaces.actions.noise_size, np.float32)
        inputs = {"mask": mask, "noise": noise, **flat(observation, "observation")}
        episode.append(PolicyStep(inputs=inputs, actions=flat(policy.act(observation, mask=mask), "action")))
    return episode


def subspace(space, output_name):
    """The part of an action space that an output such as `action.arm.0` belongs to."""
    for key in output_name.split(".")[1:]:
        space = space[key if isinstance(space, Dict) else int(key)]
    return space


def assert_model_acts_as_policy(policy, file, observation_space, action_space, batch_size=5, steps=4):
    observation_space.seed(1)
    mask_rng = np.random.default_rng(1)
    episodes = [play_episode(policy, observation_space, seed, mask_rng, steps) for seed in range(batch_size)]

    session = open_session(file)
    output_names = [port.name for port in session.get_outputs()]
    memory = np.zeros((batch_size, policy.network.memory or 0))
    for batch in zip(*episodes, strict=True):
        inputs = {}
        for port in session.get_inputs():
            values = memory if port.name == "memory" else [step.inputs[port.name] for step in batch]
            inputs[port.name] = np.array(values, NUMPY_TYPES[port.type])
        outputs = dict(zip(output_names, session.run(None, inputs), strict=True))
        memory = outputs.pop("next_memory", memory)
        outputs.pop("outside_training", None)
        assert list(outputs) == list(batch[0].actions)
        for name, actual in outputs.items():
            expected = np.array([step.actions[name] for step in batch], float)
            np.testing.assert_allclose(actual.astype(float), expected, atol=1e-4, strict=True)
            assert all(subspace(action_space, name).contains(np.asarray(action)) for action in actual)


@pytest.mark.parametrize("case", CASES)
def test_the_model_acts_as_the_policy_does(case, tmp_path):
    observations, actions, settings = CASES[case]
    policy = make(observations, actions, **settings)
    export(policy, tmp_path / "model.onnx")
    assert_model_acts_as_policy(policy, tmp_path / "model.onnx", observations, actions)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_observation_that_drives_the_raw_action_past_its_bound_gives_the_bound(dtype, tmp_path):
    # The nearest float32 to 0.1 is above it, so a float64 space needs more than a float32 clip.
    actions = Box(-0.1, 0.1, (2,), dtype)
    policy = with_head(make(VECTOR, actions, hidden=(), normalise_observations=False), 1, [0, 0])
    export(policy, tmp_path / "model.onnx")
    observations = np.array([[1e6] * 4, [-1e6] * 4], np.float32)
    (actual,) = open_session(tmp_path / "model.onnx").run(["action"], {"observation": observations})
    np.testing.assert_array_equal(actual, [actions.high, actions.low])
    np.testing.assert_array_equal(actual, [policy.act(row) for row in observations])


@pytest.mark.parametrize(
    ("space", "dtype"),
    [
        (Box(0, 1, (3,), np.float64), "float32"),
        (Box(0, 9, (3,), np.uint8), "float32"),
        (pixels(6, 6), "uint8"),
        (Discrete(3), "int64"),
        (MultiBinary(3), "int64"),
    ],
)
def test_a_plain_policy_has_one_input_of_a_common_type(space, dtype):
    interface = Interface.of(make(space, MultiBinary(2)))
    assert [(port.name, port.dtype, port.shape) for port in interface.inputs] == [("observation", dtype, space.shape)]
    assert [(port.name, port.dtype) for port in interface.outputs if port not in interface.flags] == [
        ("action", "int64")
    ]


def test_names_are_unique_whatever_the_keys_and_the_critics_keys_are_left_out(tmp_path):
    keys = [("a", Dict(b=VECTOR)), *((key, VECTOR) for key in ("a.b", "a.b_2", "mask", "", "é\0", "secret"))]
    policy = make(Dict(keys), Dict(mask=Discrete(2)), masked=True, memory=2, samples=True, critic_only=("secret",))
    export(policy, tmp_path / "model.onnx")
    session = open_session(tmp_path / "model.onnx")
    leaves = [f"observation.{key}" for key in ("a.b", "a.b_3", "a.b_2", "mask", "", "é_")]
    assert [port.name for port in session.get_inputs()] == [*leaves, "mask", "memory", "noise"]
    assert [port.name for port in session.get_outputs()] == ["action.mask", "next_memory", "outside_training"]


class VariedEncoder(eqx.Module):
    """An encoder that uses most of the operations from which encoders are built."""

    convolution: eqx.nn.Conv2d
    embedding: eqx.nn.Embedding
    attention: eqx.nn.MultiheadAttention
    norm: eqx.nn.LayerNorm

    def __init__(self):
        key = jax.random.key(0)
        self.convolution = eqx.nn.Conv2d(2, 4, 3, padding=1, dilation=(1, 2), groups=2, key=key)
        self.embedding = eqx.nn.Embedding(weight=jnp.asarray(np.random.default_rng(0).normal(size=(5, 4)), "float32"))
        self.attention = eqx.nn.MultiheadAttention(2, 4, key=key)
        self.norm = eqx.nn.LayerNorm(4)

    def __call__(self, observation):
        feature_maps = jax.nn.gelu(self.convolution(observation["image"]), approximate=False)
        max_pooled = eqx.nn.MaxPool2d(2, 2, padding=1)(feature_maps).mean((1, 2))
        mean_pooled = eqx.nn.AvgPool2d(3, 2)(feature_maps)[:, 0, 1]
        embedded = self.embedding(observation["id"].argmax())
        vector = observation["vector"]
        tokens = jnp.stack([max_pooled + mean_pooled, embedded, self.norm(vector), jnp.pad(vector[::-2], 1)])
        first_attended, *_ = self.attention(tokens, tokens, tokens)
        features = [
            first_attended,
            tokens.ravel(),
            jnp.tile(vector.reshape(2, 2), (2, 1, 3)).ravel(),
            jax.nn.softplus(vector),
            jax.nn.leaky_relu(vector) ** 3 / 99,
            jnp.sin(vector)[np.array([2, 0])],
            (vector > 0).any()[None],
        ]
        return jnp.concatenate(features)


class Sorting(eqx.Module):
    def __call__(self, observation):
        return jnp.sort(observation)


def test_an_encoder_of_the_users_own_is_exported(tmp_path):
    observations = Dict(image=pixels(2, 8, 8), id=Discrete(5), vector=VECTOR)
    policy = make(observations, encoder=VariedEncoder())
    export(policy, tmp_path / "model.onnx")
    assert_model_acts_as_policy(policy, tmp_path / "model.onnx", observations, TORQUES)


def test_an_operation_with_no_translation_is_refused_by_name(tmp_path):
    with pytest.raises(TetherError, match="your encoder, Sorting, uses JAX's 'sort'"):
        export(make(encoder=Sorting()), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def slightly_wrong(operator):
    return lambda graph, equation, operand: graph.op("Mul", graph.op(operator, operand), np.array(1.002, np.float32))


def ignore_the_bound(graph, equation, left, right):
    return right if isinstance(left, np.ndarray) else left


def ignore_the_condition(graph, equation, condition, if_false, if_true):
    return if_true


def always_zero(graph, equation, operand):
    return graph.op("Sub", operand, operand)


def mix_the_batch(graph, equation, operand):
    return graph.op("Softmax", operand, axis=0)


def unknown_operator(graph, equation, operand):
    return graph.op("Nothing", operand)


# Each fault is an action space, the policy's settings, a primitive, a wrong translation of it, and the expected error.
FAULTS = {
    "a small error": (TORQUES, {}, "tanh", slightly_wrong("Tanh"), "action has"),
    "no clipping": (TORQUES, {}, "min", ignore_the_bound, "action"),
    "memory alone": (Discrete(1), {"memory": 4}, "logistic", slightly_wrong("Sigmoid"), "next_memory has"),
    "an ignored mask": (Discrete(4), {"masked": True}, "select_n", ignore_the_condition, "action has"),
    "unused noise": (Discrete(4), {"samples": True}, "erf", always_zero, "action has"),
    "mixed rows": (TORQUES, {}, "tanh", mix_the_batch, "action has"),
    "an unknown operator": (TORQUES, {}, "tanh", unknown_operator, "does not run"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_model_is_caught_and_the_existing_file_is_kept(fault, tmp_path, monkeypatch):
    actions, settings, primitive, wrong_translation, message = FAULTS[fault]
    export(make(VECTOR, Discrete(2)), tmp_path / "model.onnx")
    before = (tmp_path / "model.onnx").read_bytes()
    monkeypatch.setitem(primitives.TRANSLATIONS, primitive, wrong_translation)
    with pytest.raises(RunFailed, match=message):
        export(make(VECTOR, actions, **settings), tmp_path / "model.onnx")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


def test_a_model_may_choose_another_action_only_at_a_near_tie():
    def policy_preferring_one(margin):
        return with_head(make(VECTOR, Tuple([Discrete(2), Box(0, 1, (1,), np.int32)])), 0, [margin, 0, margin])

    assert policy_preferring_one(1e-6).act(np.zeros(4)) == (1, 1)
    assert policy_preferring_one(-1e-6).act(np.zeros(4)) == (0, 0)
    interface = Interface.of(policy_preferring_one(0))
    model = onnx_file.build(policy_preferring_one(1e-6), interface, Metadata(lines=[], as_json={}))
    run_model = onnx_file.runner(model, interface)

    agreement.require_agreement(policy_preferring_one(-1e-6), interface, run_model, "the model")
    with pytest.raises(RunFailed, match="has 1 in place of 0"):
        agreement.require_agreement(policy_preferring_one(-1e-3), interface, run_model, "the model")


def test_exporting_in_mid_episode_leaves_the_policy_as_it_was(tmp_path):
    policy = make(memory=4, samples=True)
    observation = np.ones(4)
    policy.reset(3)
    expected = [policy.act(observation), policy.act(observation)]
    policy.reset(3)
    policy.act(observation)
    export(policy, tmp_path / "model.onnx")
    np.testing.assert_array_equal(policy.act(observation), expected[1])


@pytest.fixture
def run(tmp_path):
    (tmp_path / "run").mkdir()
    policy_file.save(make(), tmp_path / "run" / policy_file.NAME)
    return tmp_path / "run"


@pytest.mark.parametrize("source", ["", policy_file.NAME])
def test_the_command_writes_a_model_for_old_runtimes_and_prints_its_interface(source, run, tmp_path, capsys):
    file = tmp_path / "new" / "model.onnx"
    assert main(["export", str(run / source), "--onnx", str(file)]) == 0
    assert re.search(r"input +observation +float32\[batch, 4].*\noutput +action", capsys.readouterr().out)
    written = onnx.load(file)
    assert written.ir_version == 7
    assert [(opset.domain, opset.version) for opset in written.opset_import] == [("", 13)]
    assert len({node.name for node in written.graph.node}) == len(written.graph.node)


@pytest.mark.parametrize(
    ("target", "status", "message"),
    [(".", 2, "is a folder"), (policy_file.NAME, 2, "would be lost"), (f"{policy_file.NAME}/x", 1, "cannot write")],
)
def test_a_bad_destination_is_named_and_the_policy_survives(target, status, message, run, capsys):
    before = (run / policy_file.NAME).read_bytes()
    assert main(["export", str(run), "--onnx", str(run / target)]) == status
    assert message in capsys.readouterr().err
    assert [file.read_bytes() for file in run.iterdir()] == [before]


@pytest.mark.parametrize("module", ["onnx", "onnxruntime"])
def test_a_missing_extra_is_named(module, run, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, module, None)
    assert main(["export", str(run), "--onnx", str(run / "model.onnx")]) == 2
    assert "tether-rl[onnx]" in capsys.readouterr().err


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = gym.make("CartPole-v1")
    Path("runs/cartpole").mkdir(parents=True)
    policy_file.save(make(env.observation_space, env.action_space), Path("runs/cartpole", policy_file.NAME))
    assert main(["export", "runs/cartpole", "--onnx", "cartpole.onnx"]) == 0
    page = (Path(__file__).parents[2] / "docs" / "shipping.md").read_text(encoding="utf-8")
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {})
