"""Puts a rule on the bench: real rollouts, and updates called one at a time."""

import contextlib

import jax
import numpy as np

import tether
from tether.settings import settled
from tether.spaces import Spaces
from tether.training.loop import Trainer
from tether.training.plan import Options, Plan

SMALL = tether.Network(hidden=(8,))


@contextlib.contextmanager
def trainer_for(env, algorithm, *, network=SMALL, limits=(), enforce=None, **options):
    options = Options(**{"envs": 4, "workers": 0, "steps": 10**6, **options})
    plan = Plan(env, algorithm, options, network, tuple(limits), enforce)
    environment = plan.environment()
    with (
        contextlib.closing(environment),
        contextlib.closing(Trainer(plan.resolved(environment), environment)) as trainer,
    ):
        trainer.start(trainer.fresh)
        yield trainer


def collect(trainer, update=0):
    return trainer.collector.collect(trainer.controller, update, 10**9, lambda: False).rollout


def setting(env, algorithm, **options):
    """A fresh learner, and a rollout that it collected."""
    with trainer_for(env, algorithm, **options) as trainer:
        return trainer.learner, jax.device_put(collect(trainer))


def update(algorithm, learner, rollout, progress=0.0, state=None):
    """The rule's next state and its report."""
    state = learner.rule if state is None else state
    actor = state.controller.actor
    algorithm = settled(algorithm, Spaces(actor.torso.encoder.leaves, actor.actions))
    return jax.jit(algorithm.update)(state, rollout, jax.random.key(0), learner.objective, np.float32(progress))


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def shaken(tree, seed=0, size=0.3):
    """With noise on every weight, so that nothing is zero by the accident of initialisation."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: x + size * rng.standard_normal(x.shape, np.float32), tree)


def quick(env, algorithm=None, **options):
    defaults = {"steps": 256, "envs": 4, "workers": 0, "network": SMALL, "eval_episodes": 0}
    return tether.train(env, algorithm or tether.A2C(rollout=16, optimiser="adam"), **{**defaults, **options})
