"""All that a run has done, as one value. A checkpoint is that value."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from tether.compiling import host_device, numerics
from tether.envs.collector import Position
from tether.envs.seeds import Stream, derive
from tether.errors import TetherError
from tether.limits.objective import Objective
from tether.networks import Controller, Explorer
from tether.training.candidates import Candidate
from tether.training.setup import Setup


class Learner(NamedTuple):
    """The arrays that an update changes."""

    rule: Any
    objective: Objective


class Progress(NamedTuple):
    updates: int = 0
    steps: int = 0
    seconds: float = 0.0
    recent: Any = ()  # see `metrics.recent_window`
    failures: int = 0


class State(NamedTuple):
    """A step uses up the `learner`, whose arrays it writes over. The rest stays good, so it has its own `explorer`."""

    learner: Learner
    explorer: Explorer
    position: Position | None
    candidates: list[Candidate]
    progress: Progress

    @property
    def controller(self) -> Controller:
        """The newest sound policy, brought to the host."""
        return jax.device_get(self.explorer.controller)

    @property
    def used_up(self) -> bool:
        return any(array.is_deleted() for array in jax.tree.leaves(self.learner))


def first_state(setup: Setup, start: Controller | None = None) -> State:
    """This process's part of it, on the host. It has fresh weights, or the actor and normaliser of `start`."""
    plan, environment, problem, _, placement = setup
    with numerics(), jax.default_device(host_device()):
        rng = np.random.default_rng(derive(plan.options.seed, Stream.WEIGHTS))
        rule = plan.algorithm.init(rng, problem)
        objective = Objective.create(plan.limits, plan.enforce, plan.options.steps, plan.steers_greedy(environment))
    if start:
        if start.squashed != rule.explorer.controller.squashed:
            raise TetherError(
                "ReplayTRPO and SAC squash continuous actions and the other rules clip them, "
                "so neither can start from the other's policy. Use a rule of the same kind."
            )
        # Whether the spread varies is the rule's choice.
        own = rule.explorer.controller.actor.spread_head
        kept = own and (start.actor.spread_head or own)
        start = eqx.tree_at(lambda x: x.actor.spread_head, start, kept, is_leaf=lambda x: x is None)
        rule = eqx.tree_at(lambda x: jax.tree.leaves(x.explorer.controller), rule, jax.tree.leaves(start))
    learner = placement.blank(Learner(rule, objective))
    return State(learner, learner.rule.explorer, None, [], Progress())


def with_budget(state: State, steps: int) -> State:
    """A saved state, aiming at the verdict that this run's budget pays for."""
    if state.progress.steps > steps:
        raise TetherError(f"this run has made {state.progress.steps:,} steps already. Set steps to more.")
    return state._replace(learner=eqx.tree_at(lambda x: x.objective.gauge.budget, state.learner, np.float32(steps)))
