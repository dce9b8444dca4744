"""Tests whether a cost sees every inner step of a wrapper that takes several steps for each of its own.

A high cost is too rare to wait for, so one inner step is made to report an extreme value. A wrapper that adds up
its inner steps, or keeps the worst of them, gives the same cost whichever inner step that was.
"""

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tether.envs.batch import Batch, random_actions
from tether.envs.calls import intercepted, split_step
from tether.envs.costs import Cost
from tether.envs.seeds import Stream, seed_global_generators
from tether.expressions.expression import Expression

# An extreme value is plus or minus this * (1 + the largest absolute true value).
_EXTREME_FACTOR = 1000.0
# A cost counts the inner steps evenly if its smallest rise is at least this fraction of its largest.
_MIN_RISE_RATIO = 0.9
# This takes the place of an info key where the extreme value goes into the observation.
_OBSERVATION = object()


class RepeatingWrapper(NamedTuple):
    """A wrapper that called the `step` of an inner layer several times within one step of its own."""

    wrapper: Any
    inner: Any
    repeats: int
    steps_before: int  # how many of `repeatable_steps` came before the one in which that first happened


class _Outcome(NamedTuple):
    """The result of the step in which a wrapper repeats."""

    costs: np.ndarray  # signed so that more is worse
    wrapper_info: dict


class _Reaction(NamedTuple):
    """How the costs reacted to one extreme value. Each field has a flag for each cost."""

    rose: np.ndarray  # when all the inner steps had the value
    rose_evenly: np.ndarray  # by about as much, whichever single inner step had the value


def repeatable_steps(batch: Batch) -> Iterator[None]:
    """Reset and step the batch with the same seed and random actions on every call, and yield after each step."""
    rng = np.random.default_rng(0)
    seed_global_generators()
    batch.reset(0, Stream.PROBE)
    while True:
        batch.step(random_actions(batch, rng))
        yield


def expression_reads_observation(cost: Cost) -> bool:
    return isinstance(cost.function, Expression) and bool(cost.fields & {"obs", "next_obs"})


def costs_that_count_inner_steps(repeating: RepeatingWrapper, batch: Batch, may_be_averaged: np.ndarray) -> set[str]:
    """Name the costs that rise with some extreme value, and always as much on one inner step as on another.

    Args:
        batch: A batch of the one environment that has this wrapper, with the costs to test.
        may_be_averaged: For each cost, whether it is acceptable for the wrapper to average it over the inner steps.
    """
    costs = batch.simulator.costs.costs
    true_results: list[Any] = []
    _play_with_inner_results(true_results, repeating, batch)
    if len(true_results) < repeating.repeats:
        return set()
    *_, first_info = split_step(true_results[0])
    keys = {key for key, value in first_info.items() if _is_numeric(value)}
    keys |= {key for cost in costs for key in cost.keys}

    ever_even = np.zeros(len(costs), bool)
    ever_uneven = np.zeros(len(costs), bool)
    even_in_observation = np.zeros(len(costs), bool)
    for key in [*sorted(keys, key=str), _OBSERVATION]:
        extreme = _EXTREME_FACTOR * (1 + _magnitude(true_results[0], key))
        # A background is a list of what each inner `step` returns, into which the extreme value is put.
        backgrounds = [true_results]
        if key is not _OBSERVATION and key in true_results[0][-1]:
            # Random actions may already break the limit on every inner step, so the value is also tried from zero.
            backgrounds.append(_with_value(true_results, range(repeating.repeats), key, 0.0))
        for background, value in itertools.product(backgrounds, (extreme, -extreme)):
            reaction = _reaction_to(key, value, background, repeating, batch, may_be_averaged)
            ever_even |= reaction.rose_evenly
            ever_uneven |= reaction.rose & ~reaction.rose_evenly
            if key is _OBSERVATION:
                even_in_observation |= reaction.rose_evenly

    counted = set()
    for column, cost in enumerate(costs):
        # An attribute of the environment cannot be given an extreme value, and nor can an observation of integers.
        observation_is_untested = expression_reads_observation(cost) and not even_in_observation[column]
        is_untested = "env" in cost.named or observation_is_untested
        if ever_even[column] and not ever_uneven[column] and not is_untested:
            counted.add(cost.name)
    return counted


def _reaction_to(
    key: Any,
    value: float,
    background: list[Any],
    repeating: RepeatingWrapper,
    batch: Batch,
    may_be_averaged: np.ndarray,
) -> _Reaction:
    """Put the value in all the inner steps of `background`, and then in only the first, the middle or the last."""

    def play_with_value_at(positions: Sequence[int]) -> _Outcome:
        return _play_with_inner_results(_with_value(background, positions, key, value), repeating, batch)

    baseline = _play_with_inner_results(background, repeating, batch).costs
    on_all = play_with_value_at(range(repeating.repeats))
    rose = on_all.costs > baseline
    if not rose.any():
        return _Reaction(rose=rose, rose_evenly=np.zeros_like(rose))
    positions = sorted({0, repeating.repeats // 2, repeating.repeats - 1})
    on_one = [play_with_value_at([position]) for position in positions]
    rises = np.array([outcome.costs for outcome in on_one]) - baseline
    rose_evenly = (rises.min(0) > 0) & (rises.min(0) >= _MIN_RISE_RATIO * rises.max(0))
    is_averaged = _reports_value(on_all, key, value) and not _reports_value(on_one[0], key, value)
    if is_averaged:
        rose_evenly &= may_be_averaged
    return _Reaction(rose=rose, rose_evenly=rose_evenly)


def _play_with_inner_results(results: list[Any], repeating: RepeatingWrapper, batch: Batch) -> _Outcome:
    """Replay the step in which the wrapper repeats, with its inner steps returning `results`.

    Inner steps beyond the end of the list return their true results, which are appended to it.
    """
    positions = itertools.count()
    wrapper_infos: list[dict] = []

    def substitute_result(layer: Any, step: Callable[[], Any]) -> Any:
        true_result = step()
        position = next(positions)
        if position == len(results):
            results.append(copy.deepcopy(true_result))
        return copy.deepcopy(results[position])

    def record_info(layer: Any, step: Callable[[], Any]) -> Any:
        result = step()
        wrapper_infos.append(dict(result[-1]))
        return result

    steps = repeatable_steps(batch)
    for _ in range(repeating.steps_before):
        next(steps)
    with (
        intercepted([repeating.inner], "step", substitute_result),
        intercepted([repeating.wrapper], "step", record_info),
    ):
        next(steps)
        total_costs = batch.step_buffer.rewards_and_costs[0, 1:].copy()  # the only environment, without its reward
        # A cost that reads `obs` sees a state only in the step after it.
        if "obs" in batch.simulator.costs.needs and not batch.ended[0]:
            next(steps)
            total_costs += batch.step_buffer.rewards_and_costs[0, 1:]
    signs = [cost.sign for cost in batch.simulator.costs.costs]
    return _Outcome(costs=total_costs * signs, wrapper_info=wrapper_infos[0] if wrapper_infos else {})


def _reports_value(outcome: _Outcome, key: Any, value: float) -> bool:
    """Whether the wrapper's own info has about that value under that key."""
    reported: Any = outcome.wrapper_info.get(key)
    return _is_numeric(reported) and bool(np.allclose(reported, value, rtol=1 - _MIN_RISE_RATIO))


def _is_numeric(value: Any) -> bool:
    return isinstance(value, int | float | np.generic | np.ndarray) and np.asarray(value).dtype.kind in "biuf"


def _magnitude(result: Any, key: Any) -> float:
    """Return the largest absolute value in a step's observation, or under that key of its info."""
    observation, *_, info = result
    value = observation if key is _OBSERVATION else info.get(key)
    if not _is_numeric(value):
        return 0.0
    return float(np.abs(np.nan_to_num(value), dtype=float).max(initial=0))


def _with_value(results: list[Any], positions: Sequence[int], key: Any, value: float) -> list[Any]:
    """Put the value in the inner steps whose indices are `positions`: as the observation, or under `key` in info."""
    changed = list(results)
    for position in positions:
        observation, *reward_and_flags, info = results[position]
        if key is _OBSERVATION:
            observation = _filled_observation(observation, value)
        else:
            info = {**info, key: _filled_info_entry(info.get(key, 0.0), value)}
        changed[position] = (observation, *reward_and_flags, info)
    return changed


def _filled_info_entry(entry: Any, value: float) -> Any:
    """Return the value in the shape of `entry`. If the entry is Boolean, a positive value becomes True."""
    is_boolean = np.asarray(entry).dtype == bool
    fill = value > 0 if is_boolean else value
    return np.full(np.shape(entry), fill) if np.ndim(entry) else fill


def _filled_observation(observation: Any, value: float) -> Any:
    """Return the observation with that value in each of its floating-point entries."""
    if isinstance(observation, Mapping):
        return {key: _filled_observation(part, value) for key, part in observation.items()}
    if isinstance(observation, tuple):
        return tuple(_filled_observation(part, value) for part in observation)
    return np.full_like(observation, value) if np.asarray(observation).dtype.kind == "f" else observation
