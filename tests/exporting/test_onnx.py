"""An exported model acts in onnxruntime as its policy does, and export writes no model that does not."""

import re
import sys
from pathlib import Path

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


def opened(file):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(file, options)


def assert_acts_alike(policy, file, observations, actions, batch=5, steps=4):
    session, rng = opened(file), np.random.default_rng(1)
    types = {"tensor(float)": np.float32, "tensor(uint8)": np.uint8, "tensor(int64)": np.int64, "tensor(bool)": bool}
    observations.seed(1)
    rows = []
    for seed in range(batch):
        policy.reset(seed)
        noise, row = np.random.default_rng(seed), []
        for _ in range(steps):
            seen, mask = observations.sample(), None
            if policy.spaces.masked:
                mask = np.concatenate([rng.permutation(n) <= rng.integers(n) for n in policy.spaces.actions.choices])
            fed = {"mask": mask, "noise": noise.standard_normal(policy.spaces.actions.noise_size, np.float32)}
            row.append((fed | flat(seen, "observation"), flat(policy.act(seen, mask=mask), "action")))
        rows.append(row)
    memory = np.zeros((batch, policy.network.memory or 0))
    for step in zip(*rows, strict=True):
        fed = {
            port.name: np.array(memory if port.name == "memory" else [x[port.name] for x, _ in step], types[port.type])
            for port in session.get_inputs()
        }
        found = dict(zip([port.name for port in session.get_outputs()], session.run(None, fed), strict=True))
        memory = found.pop("next_memory", memory)
        assert list(found) == list(step[0][1])
        for name, array in found.items():
            expected = np.array([action[name] for _, action in step], float)
            np.testing.assert_allclose(array.astype(float), expected, atol=1e-4, strict=True)
            space = actions
            for key in name.split(".")[1:]:
                space = space[key if isinstance(space, Dict) else int(key)]
            assert all(space.contains(np.asarray(action)) for action in array)


@pytest.mark.parametrize("case", CASES)
def test_the_model_acts_as_the_policy_does(case, tmp_path):
    observations, actions, settings = CASES[case]
    policy = make(observations, actions, **settings)
    export(policy, tmp_path / "model.onnx")
    assert_acts_alike(policy, tmp_path / "model.onnx", observations, actions)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_observation_that_drives_the_raw_action_past_its_bound_gives_the_bound(dtype, tmp_path):
    # The nearest float32 to 0.1 is above it, so a float64 space needs more than a float32 clip.
    actions = Box(-0.1, 0.1, (2,), dtype)
    policy = with_head(make(VECTOR, actions, hidden=(), normalise_observations=False), 1, [0, 0])
    export(policy, tmp_path / "model.onnx")
    seen = np.array([[1e6] * 4, [-1e6] * 4], np.float32)
    (found,) = opened(tmp_path / "model.onnx").run(None, {"observation": seen})
    np.testing.assert_array_equal(found, [actions.high, actions.low])
    np.testing.assert_array_equal(found, [policy.act(row) for row in seen])


@pytest.mark.parametrize(
    ("space", "dtype"),
    [(Box(0, 1, (3,), np.float64), "float32"), (Box(0, 9, (3,), np.uint8), "float32"), (pixels(6, 6), "uint8")]
    + [(space, "int64") for space in (Discrete(3), MultiBinary(3))],
)
def test_a_plain_policy_has_one_input_of_a_usual_type(space, dtype):
    interface = Interface.of(make(space, MultiBinary(2)))
    assert [(x.name, x.dtype, x.shape) for x in interface.inputs] == [("observation", dtype, space.shape)]
    assert [(x.name, x.dtype) for x in interface.outputs] == [("action", "int64")]


def test_names_are_unique_whatever_the_keys_and_the_critics_keys_are_left_out(tmp_path):
    keys = [("a", Dict(b=VECTOR)), *((key, VECTOR) for key in ("a.b", "a.b_2", "mask", "", "é\0", "secret"))]
    policy = make(Dict(keys), Dict(mask=Discrete(2)), masked=True, memory=2, samples=True, critic_only=("secret",))
    export(policy, tmp_path / "model.onnx")
    session = opened(tmp_path / "model.onnx")
    leaves = [f"observation.{key}" for key in ("a.b", "a.b_3", "a.b_2", "mask", "", "é_")]
    assert [port.name for port in session.get_inputs()] == [*leaves, "mask", "memory", "noise"]
    assert [port.name for port in session.get_outputs()] == ["action.mask", "next_memory"]


class Seeing(eqx.Module):
    """Most of what encoders are made of."""

    convolution: eqx.nn.Conv2d
    embedding: eqx.nn.Embedding
    attention: eqx.nn.MultiheadAttention
    norm: eqx.nn.LayerNorm

    def __init__(self):
        key = jax.random.key(0)
        self.convolution = eqx.nn.Conv2d(2, 4, 3, padding=1, dilation=(1, 2), groups=2, key=key)
        self.embedding = eqx.nn.Embedding(weight=jnp.asarray(np.random.default_rng(0).normal(size=(5, 4)), "float32"))
        self.attention, self.norm = eqx.nn.MultiheadAttention(2, 4, key=key), eqx.nn.LayerNorm(4)

    def __call__(self, seen):
        maps = jax.nn.gelu(self.convolution(seen["image"]), approximate=False)
        pooled = eqx.nn.MaxPool2d(2, 2, padding=1)(maps).mean((1, 2)) + eqx.nn.AvgPool2d(3, 2)(maps)[:, 0, 1]
        x = seen["vector"]
        tokens = jnp.stack([pooled, self.embedding(seen["id"].argmax()), self.norm(x), jnp.pad(x[::-2], 1)])
        first, *_ = self.attention(tokens, tokens, tokens)
        rest = [jax.nn.softplus(x), jax.nn.leaky_relu(x) ** 3 / 99, jnp.sin(x)[np.array([2, 0])], (x > 0).any()[None]]
        tiled = jnp.tile(x.reshape(2, 2), (2, 1, 3)).ravel()
        return jnp.concatenate([first, tokens.ravel(), tiled, *rest])


class Sorting(eqx.Module):
    def __call__(self, seen):
        return jnp.sort(seen)


def test_an_encoder_of_the_users_own_is_exported(tmp_path):
    observations = Dict(image=pixels(2, 8, 8), id=Discrete(5), vector=VECTOR)
    policy = make(observations, encoder=Seeing())
    export(policy, tmp_path / "model.onnx")
    assert_acts_alike(policy, tmp_path / "model.onnx", observations, TORQUES)


def test_an_operation_with_no_translation_is_refused_by_name(tmp_path):
    with pytest.raises(TetherError, match="your encoder, Sorting, uses JAX's 'sort'"):
        export(make(encoder=Sorting()), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def slightly_wrong(kind):
    return lambda graph, eqn, x: graph.op("Mul", graph.op(kind, x), np.array(1.002, np.float32))


FAULTS = {
    "a small error": (TORQUES, {}, "tanh", slightly_wrong("Tanh"), "action has"),
    "no clipping": (TORQUES, {}, "min", lambda graph, eqn, x, y: y if isinstance(x, np.ndarray) else x, "action"),
    "memory alone": (Discrete(1), {"memory": 4}, "logistic", slightly_wrong("Sigmoid"), "next_memory has"),
    "an ignored mask": (Discrete(4), {"masked": True}, "select_n", lambda graph, eqn, *x: x[2], "action has"),
    "unused noise": (Discrete(4), {"samples": True}, "erf", lambda graph, eqn, x: graph.op("Sub", x, x), "action has"),
    "mixed rows": (TORQUES, {}, "tanh", lambda graph, eqn, x: graph.op("Softmax", x, axis=0), "action has"),
    "an unknown operator": (TORQUES, {}, "tanh", lambda graph, eqn, x: graph.op("Nothing", x), "does not run"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_model_is_caught_and_the_file_before_it_stays(fault, tmp_path, monkeypatch):
    actions, settings, primitive, rule, message = FAULTS[fault]
    export(make(VECTOR, Discrete(2)), tmp_path / "model.onnx")
    before = (tmp_path / "model.onnx").read_bytes()
    monkeypatch.setitem(primitives.RULES, primitive, rule)
    with pytest.raises(RunFailed, match=message):
        export(make(VECTOR, actions, **settings), tmp_path / "model.onnx")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


def test_only_a_near_tie_may_fall_either_way():
    def policy(gap):
        return with_head(make(VECTOR, Tuple([Discrete(2), Box(0, 1, (1,), np.int32)])), 0, [gap, 0, gap])

    interface = Interface.of(policy(0))
    built = onnx_file.runner(onnx_file.build(policy(1e-6), interface, Metadata([], {})), interface)
    assert policy(1e-6).act(np.zeros(4)) == (1, 1) and policy(-1e-6).act(np.zeros(4)) == (0, 0)
    agreement.require_agreement(policy(-1e-6), interface, built, "it")
    with pytest.raises(RunFailed, match="has 1 in place of 0"):
        agreement.require_agreement(policy(-1e-3), interface, built, "it")


def test_exporting_in_mid_episode_leaves_the_policy_as_it_was(tmp_path):
    policy, seen = make(memory=4, samples=True), np.ones(4)
    policy.reset(3)
    expected = [policy.act(seen), policy.act(seen)]
    policy.reset(3)
    policy.act(seen)
    export(policy, tmp_path / "model.onnx")
    np.testing.assert_array_equal(policy.act(seen), expected[1])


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
    assert (written.ir_version, [(x.domain, x.version) for x in written.opset_import]) == (7, [("", 13)])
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
