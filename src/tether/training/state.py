"""The state of a run: one value that holds everything that training changes. A checkpoint stores that value."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from tether.compiling import cached, host_device, numerics
from tether.envs.seeds import Stream, derive_seed
from tether.errors import TetherError
from tether.limits.limit import Limit
from tether.limits.objective import Objective
from tether.limits.overspending import Overspent, add_counts, overspent
from tether.policy.controller import Controller
from tether.policy.explorers import Explorer
from tether.policy.input_range import InputRange
from tether.rollout.collector import Position
from tether.training.candidates import Candidate
from tether.training.setup import Setup
from tether.training.warm_start import INITIAL_STD, MAX_STD_CAP, Imitation, WarmStart, end_of_freeze


class Learner(NamedTuple):
    """The arrays that an update changes."""

    algorithm_state: Any
    objective: Objective  # the cost estimates and the constraint method's state


class Progress(NamedTuple):
    """The counters of a run, as plain Python numbers."""

    updates: int = 0
    steps: int = 0  # of the environments
    seconds: float = 0.0
    recent: Any = ()  # the returns of the latest episodes, as a `metrics.RecentWindow`
    failures: int = 0  # simulators that failed and were replaced
    # The next two have a row for each limit: [episodes, those beyond the bound, their summed excess].
    spent: Any = ()  # over all the episodes that have ended
    unfinished_breaches: Any = ()  # over the episodes that are still going on
    seen: Any = ()  # two rows: the lowest and the highest value of each of the observation's real numbers

    def overspent(self, limits: Sequence[Limit]) -> dict[str, Overspent]:
        return overspent(limits, add_counts(self.spent, self.unfinished_breaches))


class State(NamedTuple):
    """The whole state of a run between two updates.

    An update writes over the arrays of `learner`, so the old state's learner cannot be read after it. The other fields
    stay valid. That is why `explorer` is kept here as well as inside the learner.
    """

    learner: Learner
    explorer: Explorer  # the newest behaviour policy
    position: Position | None  # the saved state of the environments; None before they have been reset
    candidates: list[Candidate]  # earlier policies, kept for the selection after training
    progress: Progress
    start: WarmStart | None = None
    lagging_explorer: Explorer | None = None  # from before the last update, if the algorithm learns while it collects

    @property
    def next_explorer(self) -> Explorer:
        """The behaviour policy that collects the next rollout."""
        return self.lagging_explorer or self.explorer

    @property
    def controller(self) -> Controller:
        """The newest policy whose weights are finite, as NumPy arrays."""
        return jax.device_get(self.explorer.controller)

    @property
    def learner_is_deleted(self) -> bool:
        return any(array.is_deleted() for array in jax.tree.leaves(self.learner))


def first_state(setup: Setup) -> State:
    """This process's part of the initial state, in NumPy, with fresh weights."""
    plan = setup.plan

    def initial_learner() -> Learner:
        rng = np.random.default_rng(derive_seed(plan.options.seed, Stream.WEIGHTS))
        algorithm_state = plan.algorithm.init(rng, setup.problem)
        deterministic = plan.enforces_deterministically(setup.environment)
        objective = Objective.create(plan.limits, plan.enforce, plan.options.steps, deterministic, plan.started)
        return Learner(algorithm_state=algorithm_state, objective=objective)

    with numerics(), jax.default_device(host_device()):
        learner = setup.placement.blank(cached(initial_learner))
    explorer = learner.algorithm_state.explorer
    return State(learner=learner, explorer=explorer, position=None, candidates=[], progress=Progress())


def input_range_of(setup: Setup, state: State) -> InputRange:
    """The range of inputs that the run's policies are trusted on."""
    network = setup.plan.network
    entries = network.entries(setup.environment.spaces)
    if len(state.progress.seen):
        return InputRange.around(state.progress.seen, entries, network.pairs)
    return InputRange.of_normaliser(state.controller.normaliser, entries, network.pairs)


def warm_start_state(setup: Setup, fresh: State, given: Controller, sample: bool, imitation: Imitation | None) -> State:
    """Turn the `fresh` state into a warm start from the actor and the normaliser of the `given` controller.

    Exploration begins with little noise. But if the given policy is meant to `sample` its actions, its noise is part of
    its behaviour, and is left alone.
    """
    given = _with_std_head_like(given, fresh.explorer.controller)
    max_std = MAX_STD_CAP if sample else INITIAL_STD
    with numerics(), jax.default_device(host_device()):
        capped = dataclasses.replace(given, actor=given.actor.with_std(max_std, jnp.minimum))
    learner = with_controller(fresh.learner, jax.tree.map(np.array, capped))
    start = WarmStart(
        controller=_with_arrays_of(fresh.controller, given),
        sample=sample,
        imitation=imitation,
        frozen_until=end_of_freeze(setup.plan.options.steps, imitation.steps if imitation else 0),
        max_std=max_std,
    )
    explorer = learner.algorithm_state.explorer
    return State(learner=learner, explorer=explorer, position=None, candidates=[], progress=fresh.progress, start=start)


def _with_std_head_like(given: Controller, fresh: Controller) -> Controller:
    """Add or remove the layer that makes the standard deviation depend on the observation.

    The algorithm decides whether an actor has that layer, so the `given` controller must match the `fresh` one.
    """
    if fresh.actor.std_head is None:
        std_head = None
    elif given.actor.std_head is None:
        std_head = fresh.actor.std_head
    else:
        std_head = given.actor.std_head
    return eqx.tree_at(lambda controller: controller.actor.std_head, given, std_head, is_leaf=lambda node: node is None)


def _with_arrays_of(controller: Controller, source: Controller) -> Controller:
    """The `controller` with its own static fields, and the arrays of `source`."""
    return jax.tree.unflatten(jax.tree.structure(controller), jax.tree.leaves(source))


def with_controller(learner: Learner, controller: Controller) -> Learner:
    """The learner with this controller's arrays in place of its own."""
    current = learner.algorithm_state.explorer.controller
    replacement = _with_arrays_of(current, controller)

    # Each algorithm keeps its controller in a different place, so it is found by identity.
    def is_current(node: Any) -> bool:
        return node is current

    return jax.tree.map(lambda node: replacement if is_current(node) else node, learner, is_leaf=is_current)


def with_budget(state: State, steps: int) -> State:
    """Give a saved state a new budget of steps.

    The training targets depend on the budget, because it determines how many episodes the final verdict can have.
    """
    if state.progress.steps > steps:
        raise TetherError(f"this run has made {state.progress.steps:,} steps already. Set steps to more.")
    learner = eqx.tree_at(lambda learner: learner.objective.estimator.budget, state.learner, np.float32(steps))
    return state._replace(learner=learner)
