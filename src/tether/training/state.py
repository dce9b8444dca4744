"""All that a run has done, as one value. A checkpoint is that value."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from tether.compiling import cached, host_device, numerics
from tether.envs.seeds import Stream, derive
from tether.errors import TetherError
from tether.limits.limit import Limit
from tether.limits.objective import Objective
from tether.limits.overspending import Overspent, add_counts, overspent
from tether.policy.controller import Controller
from tether.policy.explorers import Explorer
from tether.rollout.collector import Position
from tether.training.candidates import Candidate
from tether.training.setup import Setup
from tether.training.warm_start import INITIAL_STD, UNCAPPED, Imitation, WarmStart, held_steps


class Learner(NamedTuple):
    """The arrays that an update changes."""

    algorithm_state: Any
    objective: Objective


class Progress(NamedTuple):
    updates: int = 0
    steps: int = 0
    seconds: float = 0.0
    recent: Any = ()  # see `metrics.recent_window`
    failures: int = 0
    spent: Any = ()  # see `spending.tallied`; of the episodes that have ended, and of those that have not
    spending: Any = ()

    def overspent(self, limits: Sequence[Limit]) -> dict[str, Overspent]:
        return overspent(limits, add_counts(self.spent, self.spending))


class State(NamedTuple):
    """A step uses up the `learner`, whose arrays it writes over. The rest stays good, so it has its own `explorer`."""

    learner: Learner
    explorer: Explorer
    position: Position | None
    candidates: list[Candidate]
    progress: Progress
    start: WarmStart | None = None

    @property
    def controller(self) -> Controller:
        """The newest sound policy, brought to the host."""
        return jax.device_get(self.explorer.controller)

    @property
    def used_up(self) -> bool:
        return any(array.is_deleted() for array in jax.tree.leaves(self.learner))


def first_state(setup: Setup) -> State:
    """This process's part of it, on the host, with fresh weights."""
    plan, environment, problem, _, placement = setup

    def fresh() -> Learner:
        rule = plan.algorithm.init(np.random.default_rng(derive(plan.options.seed, Stream.WEIGHTS)), problem)
        deterministic = plan.enforces_deterministically(environment)
        return Learner(rule, Objective.create(plan.limits, plan.enforce, plan.options.steps, deterministic))

    with numerics(), jax.default_device(host_device()):
        learner = placement.blank(cached(fresh))
    return State(learner, learner.algorithm_state.explorer, None, [], Progress())


def started(setup: Setup, fresh: State, given: Controller, sample: bool, imitation: Imitation | None) -> State:
    """With the `given` actor and normaliser. The noise of one that is to `sample` is part of it, and is left alone."""
    # Whether the spread varies is the rule's choice.
    own = fresh.explorer.controller.actor.std_head
    kept = own and (given.actor.std_head or own)
    given = eqx.tree_at(lambda x: x.actor.std_head, given, kept, is_leaf=lambda x: x is None)
    max_std = UNCAPPED if sample else INITIAL_STD
    with numerics(), jax.default_device(host_device()):
        first = dataclasses.replace(given, actor=given.actor.with_std(max_std, jax.numpy.minimum))
    learner = with_controller(fresh.learner, jax.tree.map(np.array, first))
    held = max(held_steps(setup.plan.options.steps), int(1.5 * imitation.steps) if imitation else 0)
    start = WarmStart(
        jax.tree.unflatten(jax.tree.structure(fresh.controller), jax.tree.leaves(given)),
        sample,
        imitation,
        held,
        max_std,
    )
    return State(learner, learner.algorithm_state.explorer, None, [], fresh.progress, start)


def with_controller(learner: Learner, controller: Controller) -> Learner:
    """The learner with this controller's arrays in place of its own."""
    own = learner.algorithm_state.explorer.controller
    replacement = jax.tree.unflatten(jax.tree.structure(own), jax.tree.leaves(controller))
    return jax.tree.map(lambda node: replacement if node is own else node, learner, is_leaf=lambda node: node is own)


def with_budget(state: State, steps: int) -> State:
    """A saved state, aiming at the verdict that this run's budget pays for."""
    if state.progress.steps > steps:
        raise TetherError(f"this run has made {state.progress.steps:,} steps already. Set steps to more.")
    return state._replace(learner=eqx.tree_at(lambda x: x.objective.estimator.budget, state.learner, np.float32(steps)))
