"""Plays whole episodes of a plant's equations in one compiled call, for a policy that acts deterministically.

An episode is the same as it would be step by step, apart from rounding.
"""

import functools
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tether.compiling import Compiled
from tether.envs.costs import Cost, tried_actions
from tether.envs.environment import Environment
from tether.evaluation.cost_traces import CostTrace
from tether.limits.limit import Limit
from tether.limits.smooth import SmoothLimits
from tether.machine import usable_cores
from tether.plants.compiled import double_precision
from tether.plants.episode import Draws
from tether.policy.controller import Controller
from tether.rollout.closed_loop import ClosedLoop, LoopState, Transition
from tether.rollout.compilable import closed_loop_of

# One call plays this many episodes, which still fit in the processor's cache,
_BATCH = 256
# or, if they are long, as many as have this many steps, and no fewer than these.
_BATCH_STEPS = 100_000
_MIN_BATCH = 16


class Played(NamedTuple):
    """The results of some episodes, with a row for each. The first five fields are as in `Episodes`."""

    totals: Any
    lengths: Any
    uncounted: Any
    traces: Any
    margins: Any
    scaled_margins: Any  # [episode, limit]: the largest of the margins that `SmoothLimits` gives
    first_observations: Any
    action_range: Any  # [episode, 2, input]: the lowest and the highest action
    observation_range: Any  # [episode, 2, observed name]
    interventions: Any
    has_failed: Any  # the other fields of such an episode cover only the steps before it failed

    @property
    def first_observation_hashes(self) -> np.ndarray:
        return np.array([zlib.crc32(row.tobytes()) for row in self.first_observations.astype(np.float32)])


class _Carry(NamedTuple):
    state: LoopState
    played: Played
    smooth_sums: Array
    last: Transition | None  # kept only for a cost that is tried again on the episode's last state


class CompiledEpisodes:
    def __init__(self, loop: ClosedLoop, limits: Sequence[Limit]) -> None:
        self.loop = loop
        self.smooth = SmoothLimits(loop.definition, limits, loop.costs, loop.guard_condition)
        self.batch = max(_MIN_BATCH, min(_BATCH, _BATCH_STEPS // loop.steps))
        self._compiled: dict[Any, Compiled] = {}

    @staticmethod
    def of(environment: Environment, limits: Sequence[Limit]) -> "CompiledEpisodes | None":
        """There is one for each environment, so that training and evaluation share its compiled code."""
        if environment.compiled_episodes is None:
            loop = closed_loop_of(environment)
            environment.compiled_episodes = loop and CompiledEpisodes(loop, limits)
        return environment.compiled_episodes

    def play(self, controller: Controller, draws: Draws, scales: Any = 1.0, looseness: float = 1.0) -> Played:
        """Play an episode for each row of the draws. `scales` are for `SmoothLimits`, and `looseness` the solver."""
        weights, structure = jax.tree.flatten(jax.device_get(controller))
        settings = (np.full(len(self.smooth.is_distance), scales, float), np.float64(looseness))
        count = len(draws.shares)

        def arguments(start: int) -> tuple[Any, ...]:
            # The last batch is filled up with repeats.
            rows = np.minimum(start + np.arange(self.batch), count - 1)
            return weights, Draws(draws.shares[rows].astype(float), draws.noise[rows].astype(float)), *settings

        architecture = (structure, tuple(array.shape for array in weights))
        if architecture not in self._compiled:
            compiled = Compiled(functools.partial(self._play_batch, structure), double_precision=True)
            with double_precision():
                compiled.prepare(*arguments(0))
            self._compiled[architecture] = compiled

        def play_from(start: int) -> Played:
            with double_precision():
                return jax.device_get(self._compiled[architecture](*arguments(start)))

        with ThreadPoolExecutor(usable_cores()) as threads:
            batches = list(threads.map(play_from, range(0, count, self.batch)))
        return Played._make(np.concatenate(arrays)[:count] for arrays in zip(*batches, strict=True))

    def _play_batch(
        self, structure: Any, weights: list[Array], draws: Draws, scales: Array, looseness: Array
    ) -> Played:
        controller = jax.tree.unflatten(structure, weights)
        advance_all = jax.vmap(functools.partial(self._advance, scales=scales, looseness=looseness))

        def advance(loop: tuple[Array, _Carry, Array]) -> tuple[Array, _Carry, Array]:
            time, carry, memory = loop
            action, memory, _ = self.loop.act(controller, carry.state.observation, memory)
            guard_acts = memory[:, 0] > 0 if controller.guard else jnp.zeros(self.batch, bool)
            return time + 1, advance_all(carry, action, guard_acts, draws.noise[:, time + 1]), memory

        first = jax.vmap(self._begin)(draws.shares, draws.noise[:, 0])
        start = (jnp.zeros((), int), first, jnp.asarray(controller.initial_memory(self.batch)))
        _, carry, _ = jax.lax.while_loop(lambda loop: (loop[1].state.has_ended == 0).any(), advance, start)
        if carry.last:
            return carry.played._replace(uncounted=jax.vmap(self._uncounted)(carry.last))
        return carry.played

    def _begin(self, shares: Array, noise: Array) -> _Carry:
        loop = self.loop
        state = loop.begin(shares, noise)
        columns = 1 + len(loop.costs)
        inputs = len(loop.definition.inputs)
        played = Played(
            totals=jnp.zeros(columns),
            lengths=jnp.zeros((), int),
            uncounted=jnp.zeros(columns),
            traces=jnp.array(CostTrace.blank((columns,))),
            margins=jnp.full(columns, -np.inf, float),
            scaled_margins=jnp.full(columns - 1, -np.inf, float),
            first_observations=state.observation,
            action_range=jnp.array([[np.inf] * inputs, [-np.inf] * inputs]),
            observation_range=jnp.array([state.observation] * 2),
            interventions=jnp.zeros((), int),
            has_failed=~jnp.isfinite(state.values).all(),
        )
        last = None
        if any(cost.misses_last_state for cost in loop.costs):
            _, shapes = jax.eval_shape(loop.step, state, jnp.zeros(inputs, jnp.float32), noise)
            last = jax.tree.map(jnp.zeros_like, shapes)
        return _Carry(state, played, jnp.zeros(columns - 1), last)

    def _advance(
        self, carry: _Carry, action: Array, guard_acts: Array, noise: Array, scales: Array, looseness: Array
    ) -> _Carry:
        state, transition = self.loop.step(carry.state, action, noise, looseness)
        step = transition.step
        # The reward's column has no value of its own to trace, and no margin.
        columns = [(0.0, step.reward, jnp.nan), *(_read(cost, transition) for cost in self.loop.costs)]
        values, summands, margins = jnp.array(columns, float).T
        smooth = self.smooth(transition, carry.smooth_sums, scales, width=1)

        before = carry.played
        after = before._replace(
            totals=before.totals + summands,
            lengths=before.lengths + 1,
            traces=jnp.array(CostTrace(*before.traces).after(values, jnp)),
            margins=jnp.maximum(before.margins, margins),
            scaled_margins=jnp.maximum(before.scaled_margins, smooth.margins),
            action_range=_widened(before.action_range, step.action),
            observation_range=_widened(before.observation_range, step.obs),
            interventions=before.interventions + guard_acts,
        )
        played, last = jax.tree.map(
            functools.partial(jnp.where, transition.is_real), (after, carry.last and transition), (before, carry.last)
        )
        has_failed = before.has_failed | transition.has_failed | ~jnp.isfinite(played.totals).all()
        return _Carry(state, played._replace(has_failed=has_failed), carry.smooth_sums + smooth.costs, last)

    def _uncounted(self, last: Transition) -> Array:
        actions = tried_actions(self.loop.actions)
        amounts = [0.0]
        for cost in self.loop.costs:
            step = cost.with_tracked_keys(last.step, last.tracked_costs)
            amounts.append(cost.uncounted(step, cost.at(step, jnp), actions, jnp))
        return jnp.array(amounts, float)


def _widened(bounds: Array, values: Array) -> Array:
    return jnp.array([jnp.minimum(bounds[0], values), jnp.maximum(bounds[1], values)])


def _read(cost: Cost, transition: Transition) -> tuple[Any, Any, Any]:
    """A cost's value, its summand, and its margin if it is a condition."""
    step = cost.with_tracked_keys(transition.step, transition.tracked_costs)
    value = cost.value(step, jnp)
    margin = cost.margin()
    return value, cost.summand(value, step, jnp), cost._replace(function=margin).value(step, jnp) if margin else jnp.nan
