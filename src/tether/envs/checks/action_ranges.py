"""Finds an action whose declared range is far wider than the range that has any effect.

Exploration is a fraction of the declared range. If the plant clips its input to a small part of that, nearly every
action saturates, and training has no gradient to follow.

The check holds one continuous entry of the action at a constant value, with the others fixed, and records the step
response. Bisection then finds the edges: the values beyond which the response is the same as at the ends of the range.
Actions here are raw: rescaled so that the declared range is from -1 to 1, and its width is 2. The outcome of a step is
one vector, whose columns are the reward, whether the episode ended, the observation and the costs.
"""

import contextlib
import itertools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tether.envs.batch import Batch, random_actions
from tether.envs.checks import contents
from tether.envs.seeds import Stream, restoring_global_generators, seed_global_generators

# A range is too wide if no more than an eighth of it has any effect.
_MAX_NARROW_WIDTH = 2 / 8
# Two responses are the same if they differ by less than this fraction of the difference between the two ends.
_TOLERANCE = 0.01
# The plant has responded once the responses to the two ends differ by this many standard errors.
_MIN_RESPONSE_ERRORS = 40
# A smaller difference than this many standard errors is put down to noise.
_MIN_DIFFERENCE_ERRORS = 6
# An action beyond an edge is better if score - score_at_edge > this * (the range of the scores between the edges).
_IMPROVEMENT_TOLERANCE = 0.05
# A noisy plant's response is the mean of this many runs.
_REPEATS_WITH_NOISE = 16
# The lengths of the trials. A longer one is played only if the shorter ones show no response, as with dead time.
_HORIZONS = (1, 16, 200)
_BISECTION_STEPS = 24
# This many actions beyond each edge are tried over the longest horizon.
_POINTS_BEYOND_EDGE = 6
# A response is graded, unlike a switch's, if it differs between all neighbours among this many evenly spaced actions.
_GRADED_POINTS = 5
# The whole check stops after this long, with what it has found so far.
_MAX_SECONDS = 20.0
_FIRST_OBSERVATION_COLUMN = 2


class EffectiveRange(NamedTuple):
    """The values of one entry of the action that have an effect, in the environment's units."""

    entry: int
    low: float
    high: float


class _Edges(NamedTuple):
    """The raw actions beyond which the response no longer changes."""

    lower: float
    upper: float

    @property
    def width(self) -> float:
        return self.upper - self.lower


class _Response(NamedTuple):
    """The mean outcome of each step, and its standard error. Both have the shape `[step, column]`."""

    mean: np.ndarray
    error: np.ndarray

    def first_steps(self, steps: int) -> "_Response":
        return _Response(mean=self.mean[:steps], error=self.error[:steps])


class _OutOfTime(Exception):
    """The check has used up `_MAX_SECONDS`."""


def narrow_effective_ranges(batch: Batch, env: Any, entries: list[int]) -> list[EffectiveRange]:
    """Return each entry's effective range, if it is at most an eighth of the declared one. The batch steps `env`."""
    found = []
    low, high = batch.spaces.actions.ranges
    with restoring_global_generators(), contents.generators_kept(env) as restore, contextlib.suppress(_OutOfTime):
        plant = _Plant(batch, restore)
        for entry in entries:
            edges = _edges_from_two_starts(plant, entry)
            if edges is None or edges.width > _MAX_NARROW_WIDTH:
                continue
            values = low[entry] + (np.array(edges) + 1) / 2 * (high[entry] - low[entry])
            # Round to two significant digits of the width. Adding zero turns -0.0 into 0.0.
            decimals = 2 - int(np.ceil(np.log10(values[1] - values[0])))
            effective_low, effective_high = (values.round(decimals) + 0.0).tolist()
            found.append(EffectiveRange(entry=entry, low=effective_low, high=effective_high))
    return found


def _edges_from_two_starts(plant: "_Plant", entry: int) -> _Edges | None:
    """The effective range may depend on the starting state, so return the edges that cover two different starts."""
    first = _narrow_edges(plant, entry, seed=0)
    if first is None:
        return None
    second = _narrow_edges(plant, entry, seed=1)
    if second is None:
        return None
    return _Edges(lower=min(first.lower, second.lower), upper=max(first.upper, second.upper))


def _narrow_edges(plant: "_Plant", entry: int, seed: int) -> _Edges | None:
    """Return the edges if they are close together and the plant really saturates beyond them. Otherwise None."""
    trial = _trial_until_first_response(plant, entry, seed)
    if trial is None:
        return None
    # A narrow range cannot contain both -1/3 and 1/3, so at least one of them must respond as its end does.
    if not (trial.is_same(trial.play(-1 / 3), trial.at_low) or trial.is_same(trial.play(1 / 3), trial.at_high)):
        return None
    edges = _Edges(lower=_find_edge(trial, -1.0, trial.at_low), upper=_find_edge(trial, 1.0, trial.at_high))
    if not 0 < edges.width <= _MAX_NARROW_WIDTH:
        return None
    # A threshold that switches something on or off has only a few levels, and can be learned at any width.
    levels = [trial.play(value) for value in np.linspace(edges.lower, edges.upper, _GRADED_POINTS)]
    if any(trial.is_same(one, other) for one, other in itertools.pairwise(levels)):
        return None
    if not _stays_saturated(trial, edges):
        return None
    margin = _TOLERANCE * edges.width
    return _Edges(lower=max(edges.lower - margin, -1), upper=min(edges.upper + margin, 1))


class _Trial:
    """Step responses of one entry of the action, from one start and over one horizon.

    Attributes:
        at_low: The response to the lower end of the range.
        at_high: The response to the upper end. Its difference from `at_low` sets the scale of all comparisons.
        columns: The columns of the outcome that are compared.
    """

    def __init__(self, plant: "_Plant", entry: int, steps: int, seed: int) -> None:
        self.plant = plant
        self.entry = entry
        self.seed = seed
        self.steps = steps
        self.columns = plant.observation_columns
        plant.detect_noise(entry, steps, seed)
        at_low = self.play(-1.0)
        at_high = self.play(1.0)
        self.steps = min(len(at_low.mean), len(at_high.mean))
        self.at_low = at_low.first_steps(self.steps)
        self.at_high = at_high.first_steps(self.steps)
        # A column that merely repeats the action as it was given is no response, so it is ignored.
        low, high = plant.bounds[:, entry]
        self._echoes_action = np.isclose(self.at_low.mean, low) & np.isclose(self.at_high.mean, high)
        self._end_difference = np.abs(self.at_high.mean - self.at_low.mean) * ~self._echoes_action

    def play(self, value: float) -> _Response:
        """Reset the plant, hold the entry at this value, and return the response."""
        return self.plant.response(self.entry, value, self.steps, self.seed)

    def shorten_to_first_response(self) -> bool:
        """End the trial at the first step at which the two ends clearly differ. Return False if they never do."""
        is_clear = self._end_difference > _MIN_RESPONSE_ERRORS * np.hypot(self.at_low.error, self.at_high.error)
        responding_steps = np.flatnonzero(is_clear[:, self.columns].any(1))
        if len(responding_steps) == 0:
            return False
        self.steps = int(responding_steps[0]) + 1
        return True

    def is_same(self, one: _Response, other: _Response) -> bool:
        steps = min(self.steps, len(one.mean), len(other.mean))
        one = one.first_steps(steps)
        other = other.first_steps(steps)
        scale = self._end_difference[: self.steps].max(0)
        allowed = np.maximum(_TOLERANCE * scale, _MIN_DIFFERENCE_ERRORS * np.hypot(one.error, other.error))
        agrees = (np.abs(one.mean - other.mean) <= allowed) | self._echoes_action[:steps]
        return bool(agrees[:, self.columns].all())


def _trial_until_first_response(plant: "_Plant", entry: int, seed: int) -> _Trial | None:
    """Return a trial that ends at the first step that the entry affects, or None if it affects nothing."""
    for steps in _HORIZONS:
        trial = _Trial(plant, entry, steps, seed)
        if trial.shorten_to_first_response():
            return trial
        episode_ended_early = trial.steps < steps
        if episode_ended_early:
            break
    # The reward and the costs are compared only if no observation responds.
    trial.columns = plant.reward_and_cost_columns
    return trial if trial.shorten_to_first_response() else None


def _find_edge(trial: _Trial, end: float, response_at_end: _Response) -> float:
    """Bisect for the value furthest from that end of the range that still gives the same response."""
    saturated = end
    unsaturated = -end
    for _ in range(_BISECTION_STEPS):
        middle = (saturated + unsaturated) / 2
        if trial.is_same(trial.play(middle), response_at_end):
            saturated = middle
        else:
            unsaturated = middle
    return saturated


def _stays_saturated(short_trial: _Trial, edges: _Edges) -> bool:
    """Whether, over a long trial too, actions beyond the edges do nothing more and give no better reward or cost.

    A rate-limited actuator also saturates in its first step, but it keeps moving towards a distant command.
    """
    plant = short_trial.plant
    trial = _Trial(plant, short_trial.entry, _HORIZONS[-1], short_trial.seed)
    trial.columns = short_trial.columns
    steps_needed = 3 * short_trial.steps if plant.is_noisy else short_trial.steps + 2
    if 1 < trial.steps < steps_needed:
        return False

    middle = (edges.lower + edges.upper) / 2
    scores = np.array([plant.scores(trial.play(value)) for value in (edges.lower, middle, edges.upper)])
    tolerance = _IMPROVEMENT_TOLERANCE * np.ptp(scores, axis=0)
    distances = np.geomspace(edges.width / 2, 2, _POINTS_BEYOND_EDGE)

    def saturates_beyond(edge: float, end: float, scores_at_edge: np.ndarray, response_at_end: _Response) -> bool:
        for value in np.unique(np.clip(edge + end * distances, -1, 1)):
            response = trial.play(value)
            improvement = plant.scores(response) - scores_at_edge
            error = response.error[:, plant.reward_and_cost_columns].mean(0)
            is_better = (improvement > tolerance + _MIN_DIFFERENCE_ERRORS * error).any()
            if is_better or not trial.is_same(response, response_at_end):
                return False
        return True

    if not saturates_beyond(edges.lower, -1.0, scores[0], trial.at_low):
        return False
    return saturates_beyond(edges.upper, 1.0, scores[-1], trial.at_high)


class _Plant:
    """A batch that plays constant actions from the same start, and with the same noise as far as that is possible."""

    def __init__(self, batch: Batch, restore_generators: Callable[[], None]) -> None:
        self._batch = batch
        self._deadline = time.monotonic() + _MAX_SECONDS
        self._restore_generators = restore_generators
        # The other entries are held away from zero, since one may switch off the effect of another.
        self._other_entries = np.random.default_rng(0).uniform(0.2, 0.6, batch.spaces.actions.continuous)
        self.is_noisy = False
        self._steps_tested_for_noise = 0
        self.bounds = batch.spaces.actions.ranges
        costs = batch.simulator.costs.costs
        cost_signs = [-cost.sign if cost.of == "sum" else -1 for cost in costs]
        self._score_signs = np.array([1, *cost_signs])
        first_cost_column = _FIRST_OBSERVATION_COLUMN + sum(leaf.size for leaf in batch.spaces.observation)
        self.observation_columns = np.arange(_FIRST_OBSERVATION_COLUMN, first_cost_column)
        self.reward_and_cost_columns = np.array([0, *range(first_cost_column, first_cost_column + len(costs))])

    def detect_noise(self, entry: int, steps: int, seed: int) -> None:
        """Set `is_noisy` if two identical runs of that length differ."""
        if self.is_noisy or steps <= self._steps_tested_for_noise:
            return
        first = self._run(entry, 1.0, steps, seed)
        second = self._run(entry, 1.0, steps, seed)
        self.is_noisy = not np.array_equal(first, second)
        self._steps_tested_for_noise = steps

    def response(self, entry: int, value: float, steps: int, seed: int) -> _Response:
        """Return the response to a constant value. It is shorter than `steps` if the episode ends first."""
        repeats = _REPEATS_WITH_NOISE if self.is_noisy else 1
        runs = [self._run(entry, value, steps, seed) for _ in range(repeats)]
        length = min(len(run) for run in runs)
        outcomes = np.array([run[:length] for run in runs])
        return _Response(mean=outcomes.mean(0), error=outcomes.std(0) / np.sqrt(repeats))

    def scores(self, response: _Response) -> np.ndarray:
        """Return the mean reward and costs of a step, signed so that more is better."""
        return self._score_signs * response.mean[:, self.reward_and_cost_columns].mean(0)

    def _run(self, entry: int, value: float, steps: int, seed: int) -> np.ndarray:
        batch = self._batch
        rng = np.random.default_rng(0)
        self._restore_generators()
        seed_global_generators()
        batch.reset(seed, Stream.PROBE)
        outcomes = []
        for _ in range(steps):
            if time.monotonic() > self._deadline:
                raise _OutOfTime
            actions = random_actions(batch, rng)
            actions[:, : len(self._other_entries)] = self._other_entries
            actions[:, entry] = value
            batch.step(actions)
            outcomes.append(batch.outcome(0))
            if batch.ended[0]:
                break
        return np.array(outcomes)
