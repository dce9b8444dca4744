"""An algorithm, a constraint method and a network that are written here need only a line in a catalogue."""

from typing import Annotated, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from bench import flat, quick
from gymnasium import spaces
from jax_toys import Walk
from toys import Anything, Drift

import tether
from tether.algorithms import contract
from tether.algorithms.catalogue import ALGORITHMS
from tether.limits.catalogue import CONSTRAINT_METHODS
from tether.limits.method import Enforcement
from tether.limits.targets import cost_status
from tether.policy.controller import Controller
from tether.policy.explorers import Explorer
from tether.policy.networks import NETWORKS, SequenceStart
from tether.policy.networks.encoders import Encoder
from tether.policy.networks.layers import Dense
from tether.policy.networks.torso import Torso
from tether.settings import Setting, record


class Weights(NamedTuple):
    explorer: Explorer


class Gain(contract.Report):
    gain: jax.Array


@record
class Myopic:
    """REINFORCE on each step's own reward and costs. It has no critic, optimiser or discount."""

    name: ClassVar[str] = "myopic"
    enforceable: ClassVar[tuple[str, ...]] = ("advantages",)
    defaults: ClassVar[contract.Defaults] = contract.Defaults(num_envs=4, batch=64)

    rollout: Annotated[int | None, Setting("Steps per copy", low=1)] = None
    step_size: Annotated[float, Setting("Size of a step", above=0)] = 1.0

    def init(self, rng, problem):
        return Weights(Explorer(Controller.create(rng, problem.spaces, problem.network)))

    def update(self, state, rollout, key, objective, progress):
        controller, mixed = state.explorer.controller, rollout.rewards_and_costs @ objective.weights

        def gain(actor):
            distribution = actor.unroll(rollout.observation, SequenceStart(rollout.memory[0], rollout.starts))
            return (distribution.log_prob(rollout.action) * (mixed - mixed.mean())).mean()

        value, slope = jax.value_and_grad(gain)(controller.actor)
        actor = jax.tree.map(lambda weight, x: weight + self.step_size * x, controller.actor, slope)
        return Weights(Explorer(Controller(actor, controller.normaliser))), Gain(value)


@record
class Ratchet:
    """Raises a multiplier by a notch whenever its cost is over its training target, and never lowers it."""

    name: ClassVar[str] = "ratchet"
    acts_on: ClassVar[str] = "advantages"

    notch: Annotated[float, Setting("Rise of a multiplier", above=0)] = 0.5

    def init(self, limits):
        return {"clicks": jnp.zeros(limits, jnp.int32)}

    def update(self, state, estimator, steps):
        return {"clicks": state["clicks"] + (cost_status(estimator).violations > 0)}

    def enforcement(self, state, estimator):
        return Enforcement(multipliers=self.notch * state["clicks"])


class Leaky(Torso):
    encoder: Encoder
    layer: Dense
    kept: jax.Array

    def step(self, observation, memory):
        present = jnp.tanh(self.layer(self.encoder(observation)))
        memory = jax.nn.sigmoid(self.kept) * memory + jnp.concatenate([present, present], -1)
        return memory, memory


@record
class Traces(tether.Network):
    """Keeps two fading sums of each feature, so its memory is not the size that `memory` says."""

    name: ClassVar[str] = "traces"

    first_keep: Annotated[float, Setting("Logit of the share of a sum that is kept")] = 2.0

    def torso(self, rng, encoder):
        kept = jnp.repeat(jnp.float32([self.first_keep, -1]), self.memory)
        return Leaky(2 * self.memory, 2 * self.memory, encoder, Dense(rng, encoder.size, self.memory, 1.0), kept)


@pytest.fixture(autouse=True)
def catalogues(monkeypatch):
    for catalogue, kind in (ALGORITHMS, Myopic), (CONSTRAINT_METHODS, Ratchet), (NETWORKS, Traces):
        monkeypatch.setitem(catalogue, kind.name, kind)


LIMITS = [tether.Limit("cost", 4)]
PPO = tether.PPO(rollout=16, epochs=2)


@pytest.mark.parametrize(
    ("env", "algorithm", "given"),
    [
        (Drift, Myopic(step_size=0.1), {}),
        (Drift, PPO, {"limits": LIMITS, "enforce": Ratchet(notch=0.25)}),
        (Drift, PPO, {"network": Traces(memory=3, first_keep=1)}),
        (Walk, Myopic(step_size=0.1), {"limits": LIMITS, "enforce": Ratchet(), "network": Traces(memory=3, unroll=8)}),
    ],
    ids=["algorithm", "constraint method", "network", "all three in JAX"],
)
@pytest.mark.slow
def test_it_resumes_from_a_checkpoint_as_if_unbroken(env, algorithm, given, tmp_path):
    env = f"{env.__module__}:{env.__name__}"
    whole = quick(env, algorithm, steps=512, eval_episodes=4, **given)
    quick(env, algorithm, steps=512, out=tmp_path, callback=lambda line: line["update"] == 3, **given)
    resumed = tether.resume(tmp_path, eval_episodes=4)

    def untimed(run):
        return [{name: x for name, x in line.items() if "second" not in name} for line in run.metrics]

    assert untimed(resumed) == untimed(whole) and len(whole.metrics) > 3
    np.testing.assert_array_equal(flat(tether.load(tmp_path).controller), flat(whole.policy.controller))
    np.testing.assert_array_equal(resumed.evaluation.returns, whole.evaluation.returns)


def test_the_algorithm_and_the_constraint_method_learn_and_have_flags_and_a_report(tmp_path, tether_command):
    flags = [
        "toys:Bandit",
        "--algo",
        "myopic",
        "--step-size",
        "2",
        "--steps",
        "4k",
        "--workers",
        "0",
        "--eval-episodes",
        "8",
        "--no-sample",
    ]
    assert tether_command("train", *flags, "--out", tmp_path / "free")[0] == 0
    limited = ["--limit", "cost=0.2", "--enforce", "ratchet", "--notch", "3"]
    assert tether_command("train", *flags, *limited, "--out", tmp_path / "held")[0] == 0
    assert [tether.load(tmp_path / name).act([0]) for name in ("free", "held")] == [1, 0]
    assert tether_command("report", tmp_path / "held")[0] == 0


class Recall(Anything):
    """Shows a cue at first, and pays at the end for naming it."""

    def reset(self, *, seed=None, options=None):
        self.cue = super().reset(seed=seed)[0]
        return self.cue, {}

    def step(self, action):
        ended = super().step(action)[2]
        return 2, float(ended and action == self.cue % 2), ended, False, {}


@pytest.mark.slow
def test_the_network_remembers_and_is_exported_and_fine_tuned(tmp_path):
    def env():
        return Recall(spaces.Discrete(3), length=3)

    algorithm = tether.PPO(rollout=24, epochs=4, learning_rate=0.02)
    run = quick(env, algorithm, network=Traces(memory=4, unroll=6), steps=6000, eval_episodes=40, out=tmp_path / "run")
    # Without memory the best is 2 in 3.
    assert run.evaluation.mean_return == 1
    assert tether.export(tether.load(run.folder), tmp_path / "policy.onnx").memory.shape == (8,)
    tuned = quick(env, tether.A2C(learning_rate=0), network=None, start_from=run.folder, eval_episodes=40)
    assert tuned.evaluation.mean_return == 1
