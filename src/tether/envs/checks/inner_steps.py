"""Finds a wrapper that takes several steps for each of its own, and the costs that miss the steps in between.

A trip is too rare to wait for. So one inner step is made to report an extreme value. A wrapper that adds up its inner
steps, or keeps the worst of them, gives the same cost whichever inner step that was.
"""

import collections
import contextlib
import copy
import itertools
import re
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, VectorEnv, VectorWrapper

from tether.envs.adapters.instance import Instance
from tether.envs.adapters.normalisers import without_normalisers
from tether.envs.adapters.serial import SerialSimulator
from tether.envs.batch import Batch, random_actions
from tether.envs.calls import intercepted, layers, split_step
from tether.envs.costs import Cost, CostReader
from tether.envs.gymnasium_spaces import describe
from tether.envs.seeds import Stream, global_generators_kept, seed_global_generators
from tether.envs.step_buffer import StepBuffer
from tether.envs.watchdog import Watchdog
from tether.errors import RunFailed
from tether.expressions.expression import Expression
from tether.spaces import Spaces

# Inner steps are counted over this many steps. A slow simulator gets fewer, but at least the second number.
_MOST_STEPS, _FEWEST_STEPS, _SECONDS = 200, 8, 1.0
# An extreme value is this many times the size of the true one.
_EXTREME = 1000.0
# A cost counts an inner step if it rises by at least this share of what the same value on any other inner step adds.
_COUNTED_SHARE = 0.9
_OBSERVATION = object()
_ONE_STEP_WRAPPERS = "Monitor", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "TimeLimit"


class Repeater(NamedTuple):
    """A wrapper that called `step` on the layer `inner` `repeats` times, first in its step number `step`."""

    wrapper: Any
    inner: Any
    repeats: int
    step: int

    def reason(self, cost: Cost) -> str:
        return (
            f"the wrapper {type(self.wrapper).__name__} takes {self.repeats} steps for each of its own, and the cost "
            f"({cost}) is not shown to count them all. Compute the cost on every inner step, and have the wrapper "
            "give the sum or the maximum in its info."
        )


class _Outcome(NamedTuple):
    """The costs of one step, signed so that more is worse, and the info that the repeating wrapper gave."""

    costs: np.ndarray
    info: dict


def uncounted(made: Any, spaces: Spaces, costs: Sequence[Cost], cap: int | None, watchdog: Watchdog) -> dict[str, str]:
    """For each cost that may miss inner steps, by its name, the reason. `made` is a plain or a vector environment."""
    costs = [cost for cost in costs if _needs_every_step(cost)]
    # Each cost's own value is compared, whatever its limit makes of that.
    values = [cost._replace(of="sum", only_positive=False) for cost in costs]
    # An average of the inner steps keeps a sum in proportion, but it flattens a peak or whatever a cost compares.
    linear = np.array([cost.function is None and cost.of == "sum" for cost in costs])
    reasons: dict[str, str] = {}
    if not costs:
        return reasons

    def open_batch(env: Any, costs: Sequence[Cost]) -> Batch:
        own_spaces = describe(env.observation_space, env.action_space, has_mask=spaces.masked)
        return Batch(
            SerialSimulator([env], StepBuffer(own_spaces, 1, 1 + len(costs)), CostReader(costs), cap), watchdog
        )

    with global_generators_kept(), contextlib.closing(_instances(made)) as instances:
        for env in instances:
            stack = _stack(env)
            if len([layer for layer in stack if not isinstance(layer, Instance)]) < 2:
                continue
            for repeater in _repeaters(stack, open_batch(env, ())):
                counted: set[str] = set()
                # A wrapper or a cost may reject the extreme values, and then nothing is shown to be counted.
                with contextlib.suppress(RunFailed):
                    counted = _counted(repeater, open_batch(env, values), linear)
                reasons |= {cost.name: repeater.reason(cost) for cost in costs if cost.name not in counted}
    for name in _wrappers_out_of_reach(made)[:1]:
        words = (
            f"the wrapper {name} is in another process, where Tether cannot see whether it takes several steps for "
            "each of its own. Give a class or a function that makes one environment."
        )
        reasons |= {cost.name: words for cost in costs}
    return reasons


def uncounted_around_vector(made: Any, batch: Batch) -> dict[str, str]:
    """The same for the wrappers around a whole vector environment, whose results are not tested with extreme values."""
    costs = [cost for cost in batch.simulator.costs.costs if _needs_every_step(cost)]
    if not costs or not any(isinstance(layer, VectorWrapper) or "venv" in vars(layer) for layer in layers(made)):
        return {}
    with global_generators_kept():
        repeaters = _repeaters(layers(made), batch)
    return {cost.name: repeater.reason(cost) for repeater in repeaters for cost in costs}


def _stack(env: Any) -> list[Any]:
    """Its layers. A wrapper need not subclass Gymnasium's, and may keep its environment under any name."""
    stack = layers(env)
    for layer in stack:
        for held in getattr(layer, "__dict__", {}).values():
            if isinstance(held, gym.Env) and not any(held is known for known in stack):
                stack += layers(held)
    return stack


def _instances(made: Any) -> Generator[Any, None, None]:
    """The environment itself, or one instance of each kind that a vector environment holds."""
    if not isinstance(made, VectorEnv):
        yield made
        return
    base = layers(made)[-1]
    if isinstance(getattr(base, "envs", None), list):
        kinds = {tuple(map(type, _stack(env))): env for env in base.envs}
        yield from (without_normalisers(env)[0] for env in kinds.values())
    elif isinstance(base, AsyncVectorEnv):
        for make in dict(zip(base.call("__str__"), base.env_fns, strict=True)).values():
            with contextlib.closing(Instance(make())) as env:
                yield env


def _wrappers_out_of_reach(made: Any) -> list[str]:
    """Stable-Baselines3's `SubprocVecEnv` cannot make another instance, so only the names of its wrappers are known."""
    base = layers(made)[-1]
    if not (hasattr(base, "env_method") and hasattr(base, "processes")):
        return []
    names = {name for text in base.env_method("__str__") for name in _wrapper_names(text)}
    return sorted(name for name in names if not _takes_one_step(name))


def _wrapper_names(text: str) -> list[str]:
    """From a description such as `<Monitor<Boiler instance>>` or `<TimeLimit<CartPoleEnv<CartPole-v1>>>`."""
    names = re.findall(r"<([^<>]+)", text)
    return names[:-1] if names and " " in names[-1] else names[:-2]


def _takes_one_step(name: str) -> bool:
    transforming = gym.ObservationWrapper, gym.ActionWrapper, gym.RewardWrapper
    return name in _ONE_STEP_WRAPPERS or issubclass(vars(gym.wrappers).get(name, object), transforming)


def _needs_every_step(cost: Cost) -> bool:
    """A final value does not, and nor does a cost of the actions, the reward and the end of the episode alone."""
    if cost.of == "final":
        return False
    if cost.function is not None and not isinstance(cost.function, Expression):
        return cost.positional > 0 or bool({"obs", "info", "next_obs", "env"} & set(cost.named))
    return bool(cost.keys) or _reads_state(cost) or "env" in cost.named


def _reads_state(cost: Cost) -> bool:
    return isinstance(cost.function, Expression) and (cost.function.reads_obs or "next_obs" in cost.named)


def _steps(batch: Batch) -> Iterator[None]:
    """Plays the same seed and actions each time, and pauses after each step."""
    rng = np.random.default_rng(0)
    seed_global_generators()
    batch.reset(0, Stream.PROBE)
    while True:
        batch.step(random_actions(batch, rng))
        yield


def _repeaters(stack: Sequence[Any], batch: Batch) -> list[Repeater]:
    found: dict[int, Repeater] = {}
    # A reset may take steps too, so only a step that is called from another layer's step counts.
    callers: list[tuple[Any, collections.Counter[int]]] = []
    by_id = {id(layer): layer for layer in stack}
    number = 0

    def counting(layer: Any, step: Callable[[], Any]) -> Any:
        if callers:
            callers[-1][1][id(layer)] += 1
        calls = collections.Counter[int]()
        callers.append((layer, calls))
        try:
            return step()
        finally:
            callers.pop()
            for inner, count in calls.items():
                if count > 1:
                    found.setdefault(inner, Repeater(layer, by_id[inner], count, number))

    deadline = time.monotonic() + _SECONDS
    steps = _steps(batch)
    # Stable-Baselines3's wrappers call `step_wait` on the layer beneath them.
    waiting = [layer for layer in stack if hasattr(type(layer), "step_wait")]
    others = [layer for layer in stack if not hasattr(type(layer), "step_wait")]
    with intercepted(others, "step", counting), intercepted(waiting, "step_wait", counting):
        while number < _FEWEST_STEPS or (number < _MOST_STEPS and time.monotonic() < deadline and not found):
            next(steps)
            number += 1
    return list(found.values())


def _counted(repeater: Repeater, batch: Batch, linear: np.ndarray) -> set[str]:
    """The costs that respond to some inner value, and as much on one inner step as on another.

    Only the costs that are marked `linear` may read an average of the inner steps.
    """
    costs = batch.simulator.costs.costs
    recorded: list[Any] = []
    _outcome_of(recorded, repeater, batch)
    if len(recorded) < repeater.repeats:
        return set()
    keys = {key for key, value in split_step(recorded[0])[-1].items() if _is_numeric(value)}
    keys |= {key for cost in costs for key in cost.keys}
    everywhere = range(repeater.repeats)
    places = sorted({0, repeater.repeats // 2, repeater.repeats - 1})
    counted, reads_observation, dropped = np.zeros((3, len(costs)), bool)
    for key in [*sorted(keys, key=str), _OBSERVATION]:
        size = _EXTREME * (1 + _magnitude(recorded[0], key))
        # Random actions may already break the limit on every inner step, so the value is also tried from zero.
        present = key is not _OBSERVATION and key in recorded[0][-1]
        backgrounds = [recorded, _changed(recorded, everywhere, key, 0.0)] if present else [recorded]
        for background, value in itertools.product(backgrounds, (size, -size)):
            usual = _outcome_of(background, repeater, batch).costs
            on_all = _outcome_of(_changed(background, everywhere, key, value), repeater, batch)
            responding = on_all.costs > usual
            if not responding.any():
                continue
            on_one = [_outcome_of(_changed(background, [place], key, value), repeater, batch) for place in places]
            rises = np.array([outcome.costs for outcome in on_one]) - usual
            evenly = (rises.min(0) > 0) & (rises.min(0) >= _COUNTED_SHARE * rises.max(0))
            is_averaged = _shows(on_all, key, value) and not _shows(on_one[0], key, value)
            if is_averaged:
                evenly &= linear
            counted |= evenly
            dropped |= responding & ~evenly
            reads_observation |= evenly & (key is _OBSERVATION)
    # An attribute of the environment cannot be given an extreme value, and an observation may be of whole numbers.
    untested = [
        "env" in cost.named or (_reads_state(cost) and not tested)
        for cost, tested in zip(costs, reads_observation, strict=True)
    ]
    shown = counted & ~dropped & ~np.array(untested)
    return {cost.name for cost in itertools.compress(costs, shown)}


def _outcome_of(results: list[Any], repeater: Repeater, batch: Batch) -> _Outcome:
    """What the repeating step gives when its inner steps give these results.

    Inner steps beyond the end of the list give their true results, which are appended to it.
    """
    calls = itertools.count()
    infos: list[dict] = []

    def substituted(layer: Any, step: Callable[[], Any]) -> Any:
        result = step()
        call = next(calls)
        if call == len(results):
            results.append(copy.deepcopy(result))
        return copy.deepcopy(results[call])

    def noted(layer: Any, step: Callable[[], Any]) -> Any:
        result = step()
        infos.append(dict(result[-1]))
        return result

    steps = _steps(batch)
    for _ in range(repeater.step):
        next(steps)
    with intercepted([repeater.inner], "step", substituted), intercepted([repeater.wrapper], "step", noted):
        next(steps)
        total = batch.step_buffer.rewards_and_costs[0, 1:].copy()
        # A cost of `obs` sees a state only in the step after it.
        if "obs" in batch.simulator.costs.needs and not batch.ended[0]:
            next(steps)
            total += batch.step_buffer.rewards_and_costs[0, 1:]
    return _Outcome(total * [cost.sign for cost in batch.simulator.costs.costs], infos[0] if infos else {})


def _shows(outcome: _Outcome, key: Any, value: float) -> bool:
    """Whether the wrapper's own info has that extreme value."""
    shown: Any = outcome.info.get(key)
    return _is_numeric(shown) and bool(np.allclose(shown, value, rtol=1 - _COUNTED_SHARE))


def _is_numeric(value: Any) -> bool:
    return isinstance(value, int | float | np.generic | np.ndarray) and np.asarray(value).dtype.kind in "biuf"


def _magnitude(result: Any, key: Any) -> float:
    value = result[0] if key is _OBSERVATION else result[-1].get(key)
    return float(np.abs(np.nan_to_num(value), dtype=float).max(initial=0)) if _is_numeric(value) else 0.0


def _changed(results: list[Any], places: Sequence[int], key: Any, value: float) -> list[Any]:
    """The results, with that value at these places: as the observation, or under that key of the info."""
    changed = list(results)
    for place in places:
        observation, *rest, info = results[place]
        if key is _OBSERVATION:
            observation = _filled(observation, value)
        elif np.asarray(info.get(key, 0.0)).dtype == bool:
            info = {**info, key: np.full_like(info[key], value > 0) if np.ndim(info[key]) else value > 0}
        else:
            info = {**info, key: np.full(np.shape(info[key]), value) if np.ndim(info.get(key)) else value}
        changed[place] = observation, *rest, info
    return changed


def _filled(observation: Any, value: float) -> Any:
    if isinstance(observation, Mapping):
        return {key: _filled(part, value) for key, part in observation.items()}
    if isinstance(observation, tuple):
        return tuple(_filled(part, value) for part in observation)
    return np.full_like(observation, value) if np.asarray(observation).dtype.kind == "f" else observation
