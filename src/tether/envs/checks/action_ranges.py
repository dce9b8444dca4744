"""Finds an action whose declared range is far wider than the range that has any effect.

Exploration is a share of the declared range. If the plant clips its input to a small part of that, nearly every action
saturates, and training has no gradient to follow.

Each continuous entry is held at constant values while the others stay fixed, and the responses are compared.
"""

import contextlib
import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tether.envs.batch import Batch, random_actions
from tether.envs.checks import contents
from tether.envs.seeds import Stream, global_generators_kept, seed_global_generators

# A range is too wide where no more than this share of it has any effect.
_NARROW_SHARE = 1 / 8
# Two responses are the same if they differ by less than this share of the difference between the ends of the range.
_TOLERANCE = 0.01
# A response counts once it is this many standard errors large, and a difference once it is the second number.
_CLEAR_ERRORS, _DIFFERENT_ERRORS = 40, 6
# An action beyond an edge earns more if it does so by this share of what the actions within the edges can change.
_EARNINGS_TOLERANCE = 0.05
_REPEATS_WITH_NOISE = 16
# Longer trials are played only where shorter ones show no response, as with dead time.
_HORIZONS = 1, 16, 200
_BISECTIONS, _POINTS_BEYOND = 24, 6
# A response is graded if it changes this often between so many evenly spaced actions.
_FEWEST_CHANGES, _GRADED_POINTS = 4, 5
_SECONDS = 20.0
# The columns of `Batch.outcome` begin with the reward and whether the episode ended.
_FIRST_OBSERVATION = 2


class EffectiveRange(NamedTuple):
    """In the environment's own units."""

    entry: int
    low: float
    high: float


class _Response(NamedTuple):
    """The mean outcome of each step, and its standard error. Both are `[step, column]`."""

    mean: np.ndarray
    error: np.ndarray

    def first(self, steps: int) -> "_Response":
        return _Response(self.mean[:steps], self.error[:steps])


class _OutOfTime(Exception):
    pass


def too_wide(batch: Batch, env: Any, entries: list[int]) -> list[EffectiveRange]:
    """Those of the continuous entries of which only a small part has effect. `env` is what the batch steps."""
    found = []
    low, high = batch.spaces.actions.ranges
    with global_generators_kept(), contents.generators_kept(env) as restore, contextlib.suppress(_OutOfTime):
        plant = _Plant(batch, restore)
        for entry in entries:
            # Where the range depends on the starting state, the two together are what matters.
            first = _effective_edges(plant, entry, seed=0)
            second = first and _effective_edges(plant, entry, seed=1)
            if not (first and second):
                continue
            edges = np.array([min(first[0], second[0]), max(first[1], second[1])])
            if edges[1] - edges[0] <= 2 * _NARROW_SHARE:
                values = low[entry] + (edges + 1) / 2 * (high[entry] - low[entry])
                decimals = 2 - int(np.ceil(np.log10(values[1] - values[0])))
                found.append(EffectiveRange(entry, *(values.round(decimals) + 0.0).tolist()))
    return found


def _effective_edges(plant: "_Plant", entry: int, seed: int) -> tuple[float, float] | None:
    """The raw actions, from -1 to 1, beyond which nothing changes. None unless they lie close together."""
    first = _first_response(plant, entry, seed)
    if first is None:
        return None
    # A narrow range cannot hold both of these points.
    if not (first.same(first.play(-1 / 3), first.low) or first.same(first.play(1 / 3), first.high)):
        return None
    lower = _edge(first, -1.0, first.low)
    upper = _edge(first, 1.0, first.high)
    if not 0 < upper - lower <= 2 * _NARROW_SHARE:
        return None
    # A threshold that switches something on or off has only a few levels, and can be learned at any width.
    levels = [first.play(value) for value in np.linspace(lower, upper, _GRADED_POINTS)]
    if sum(not first.same(one, other) for one, other in itertools.pairwise(levels)) < _FEWEST_CHANGES:
        return None
    if not _stays_saturated(first, lower, upper):
        return None
    margin = _TOLERANCE * (upper - lower)
    return max(lower - margin, -1), min(upper + margin, 1)


class _Trial:
    """The responses to the two ends of one entry's range, which set the scale on which others are compared."""

    def __init__(self, plant: "_Plant", entry: int, steps: int, seed: int) -> None:
        self.plant = plant
        self.entry = entry
        self.seed = seed
        self.steps = steps
        plant.detect_noise(entry, steps, seed)
        self.low = self.play(-1.0)
        self.high = self.play(1.0)
        self.steps = min(len(self.low.mean), len(self.high.mean))
        self.low = self.low.first(self.steps)
        self.high = self.high.first(self.steps)
        # An observation may repeat the action as it was given, and a reward may charge for it.
        bounds = plant.bounds[:, entry]
        self._echoes = np.isclose(self.low.mean, bounds[0]) & np.isclose(self.high.mean, bounds[1])
        self._gap = np.abs(self.high.mean - self.low.mean) * ~self._echoes
        self.columns = plant.observation_columns

    def play(self, value: float) -> _Response:
        return self.plant.response(self.entry, value, self.steps, self.seed)

    def shorten_to_first_response(self) -> bool:
        """Returns False if there is no response."""
        clear = self._gap > _CLEAR_ERRORS * np.hypot(self.low.error, self.high.error)
        responding = np.flatnonzero(clear[:, self.columns].any(1))
        if len(responding):
            self.steps = int(responding[0]) + 1
        return bool(len(responding))

    def same(self, one: _Response, other: _Response) -> bool:
        steps = min(self.steps, len(one.mean), len(other.mean))
        one, other = one.first(steps), other.first(steps)
        scale = self._gap[: self.steps].max(0)
        allowed = np.maximum(_TOLERANCE * scale, _DIFFERENT_ERRORS * np.hypot(one.error, other.error))
        alike = (np.abs(one.mean - other.mean) <= allowed) | self._echoes[:steps]
        return bool(alike[:, self.columns].all())


def _first_response(plant: "_Plant", entry: int, seed: int) -> _Trial | None:
    """A trial that ends at the first step that the entry affects. Rewards and costs count only if nothing else does."""
    for steps in _HORIZONS:
        trial = _Trial(plant, entry, steps, seed)
        if trial.shorten_to_first_response():
            return trial
        if trial.steps < steps:
            break
    trial.columns = plant.signal_columns
    return trial if trial.shorten_to_first_response() else None


def _edge(trial: _Trial, end: float, at_end: _Response) -> float:
    """The value furthest from that end of the range that still has the same response."""
    saturated, unsaturated = end, -end
    for _ in range(_BISECTIONS):
        middle = (saturated + unsaturated) / 2
        if trial.same(trial.play(middle), at_end):
            saturated = middle
        else:
            unsaturated = middle
    return saturated


def _stays_saturated(first: _Trial, lower: float, upper: float) -> bool:
    """Whether actions beyond the edges still do nothing more over a long trial, and earn nothing more.

    A rate-limited actuator saturates in its first step too, but it goes on towards a distant command.
    """
    plant = first.plant
    long = _Trial(plant, first.entry, _HORIZONS[-1], first.seed)
    long.columns = first.columns
    needed = 3 * first.steps if plant.noisy else first.steps + 2
    if 1 < long.steps < needed:
        return False

    def earnings(response: _Response) -> tuple[np.ndarray, np.ndarray]:
        """The reward and the costs of a step, signed so that more is better, with their standard errors."""
        columns = plant.signal_columns
        return plant.signs * response.mean[:, columns].mean(0), response.error[:, columns].mean(0)

    inside = np.array([earnings(long.play(value))[0] for value in (lower, (lower + upper) / 2, upper)])
    slack = _EARNINGS_TOLERANCE * np.ptp(inside, axis=0)
    for edge, end, at_edge, at_end in (lower, -1.0, inside[0], long.low), (upper, 1.0, inside[-1], long.high):
        distances = np.geomspace((upper - lower) / 2, 2, _POINTS_BEYOND)
        for value in np.unique(np.clip(edge + end * distances, -1, 1)):
            response = long.play(value)
            earned, error = earnings(response)
            if not long.same(response, at_end) or (earned - at_edge > slack + _DIFFERENT_ERRORS * error).any():
                return False
    return True


class _Plant:
    """Plays constant actions from the same start, and with the same noise as far as that can be arranged."""

    def __init__(self, batch: Batch, restore_generators: Callable[[], None]) -> None:
        self._batch = batch
        self._deadline = time.monotonic() + _SECONDS
        self._restore_generators = restore_generators
        # The other entries are held away from zero, since one may switch off the effect of another.
        self._others = np.random.default_rng(0).uniform(0.2, 0.6, batch.spaces.actions.continuous)
        self.noisy = False
        self._steps_without_noise = 0
        self.bounds = batch.spaces.actions.ranges
        costs = batch.simulator.costs.costs
        self.signs = np.array([1, *(-cost.sign if cost.of == "sum" else -1 for cost in costs)])
        first_cost = _FIRST_OBSERVATION + sum(leaf.size for leaf in batch.spaces.observation)
        self.observation_columns = np.arange(_FIRST_OBSERVATION, first_cost)
        self.signal_columns = np.array([0, *range(first_cost, first_cost + len(costs))])

    def detect_noise(self, entry: int, steps: int, seed: int) -> None:
        if not self.noisy and steps > self._steps_without_noise:
            self.noisy = not np.array_equal(self._play(entry, 1.0, steps, seed), self._play(entry, 1.0, steps, seed))
            self._steps_without_noise = steps

    def response(self, entry: int, value: float, steps: int, seed: int) -> _Response:
        """It is shorter than `steps` if the episode ends first."""
        runs = [self._play(entry, value, steps, seed) for _ in range(_REPEATS_WITH_NOISE if self.noisy else 1)]
        length = min(map(len, runs))
        table = np.array([run[:length] for run in runs])
        return _Response(table.mean(0), table.std(0) / np.sqrt(len(runs)))

    def _play(self, entry: int, value: float, steps: int, seed: int) -> np.ndarray:
        batch, rng, rows = self._batch, np.random.default_rng(0), []
        self._restore_generators()
        seed_global_generators()
        batch.reset(seed, Stream.PROBE)
        for _ in range(steps):
            if time.monotonic() > self._deadline:
                raise _OutOfTime
            actions = random_actions(batch, rng)
            actions[:, : len(self._others)] = self._others
            actions[:, entry] = value
            batch.step(actions)
            rows.append(batch.outcome(0))
            if batch.ended[0]:
                break
        return np.array(rows)
