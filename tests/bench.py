"""Runs an algorithm by hand: real rollouts, and updates that are called one at a time."""

import contextlib

import equinox as eqx
import jax
import numpy as np

import tether
from tether.runs.guarding import environment_of
from tether.settings import Sizes, with_automatic_values
from tether.spaces import Spaces
from tether.training.plan import Options, Plan
from tether.training.setup import set_up
from tether.training.state import first_state
from tether.training.step import RolloutStep, on_devices, open_collector

SMALL = tether.Network(hidden=(8,))


class Bench:
    def __init__(self, setup):
        self.setup, state = setup, on_devices(setup, first_state(setup))
        self.collector = open_collector(setup, state)
        self.state = state._replace(position=self.collector.go_to(None)[0])

    def change(self, where, value):
        """Part of the actor, both where it acts and where it learns."""
        for explorer in (lambda state: state.explorer), (lambda state: state.learner.algorithm_state.explorer):
            placed = jax.device_put(jax.tree.map(np.array, value))
            self.state = eqx.tree_at(lambda x, of=explorer: where(of(x).controller.actor), self.state, placed)

    def collect(self, update=0):
        state = self.state
        rollout, _, position, _ = self.collector.collect(state.explorer, state.position, update, 10**9, lambda: False)
        self.state = state._replace(position=position)
        return rollout

    def updates(self):
        step = RolloutStep(self.setup, self.collector, self.state)
        while (stepped := step(self.state, lambda: False))[1]:
            self.state = stepped[0]
            yield stepped[1]


@contextlib.contextmanager
def on_bench(env, algorithm, *, network=SMALL, limits=(), enforce=None, fallback=None, **options):
    options = Options(**{"envs": 4, "workers": 0, "steps": 10**6, **options})
    plan = Plan(env, algorithm, options, network, tuple(limits), enforce, fallback=fallback)
    with contextlib.closing(environment_of(plan)) as environment:
        bench = Bench(set_up(plan.resolved(environment), environment))
        with contextlib.closing(bench.collector):
            yield bench


def setting(env, algorithm, **options):
    """A fresh learner, and a rollout that it collected."""
    with on_bench(env, algorithm, **options) as bench:
        return bench.state.learner, jax.device_put(bench.collect())


def update(algorithm, learner, rollout, progress=0.0, state=None):
    """The algorithm's next state and its report."""
    state = learner.algorithm_state if state is None else state
    actor = state.controller.actor
    algorithm = with_automatic_values(
        algorithm, Sizes(Spaces(actor.torso.encoder.leaves, actor.actions), batch=rollout.episode_step.size)
    )
    return jax.jit(algorithm.update)(state, rollout, jax.random.key(0), learner.objective, np.float32(progress))


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def shaken(tree, seed=0, size=0.3):
    """With noise on every weight, so that nothing is zero by the accident of initialisation."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: x + size * rng.standard_normal(x.shape, np.float32), tree)


def quick(env, algorithm=None, **options):
    """A tiny run. PPO is what a run this short gets by default."""
    defaults = {"steps": 256, "envs": 4, "workers": 0, "network": SMALL, "eval_episodes": 0}
    return tether.train(env, algorithm or tether.PPO(rollout=16, epochs=2), **{**defaults, **options})
