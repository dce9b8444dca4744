"""Finds wrappers that take several inner steps for each of their own, and the costs that miss those steps.

A frame-skipping wrapper, for example, usually returns only the last inner step's info. A limit could then be broken
between two of its steps, and no cost would show it. `extreme_values` tests whether a cost sees every inner step.
"""

import collections
import contextlib
import re
import time
from collections.abc import Callable, Generator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, VectorEnv, VectorWrapper

from tether.envs.adapters.instance import Instance
from tether.envs.adapters.normalisers import without_normalisers
from tether.envs.adapters.serial import SerialSimulator
from tether.envs.batch import Batch
from tether.envs.calls import intercepted, layers
from tether.envs.checks.extreme_values import (
    RepeatingWrapper,
    costs_that_count_inner_steps,
    expression_reads_observation,
    repeatable_steps,
)
from tether.envs.costs import Cost, CostReader
from tether.envs.guarding import GuardRule
from tether.envs.gymnasium_spaces import describe
from tether.envs.seeds import restoring_global_generators
from tether.envs.step_buffer import StepBuffer
from tether.envs.watchdog import Watchdog
from tether.errors import RunFailed
from tether.expressions.expression import Expression
from tether.spaces import Spaces

# The search for a repeating wrapper stops at either maximum, but never before the minimum.
_MAX_STEPS = 200
_MAX_SECONDS = 1.0
_MIN_STEPS = 8
_ONE_STEP_WRAPPERS = ("Monitor", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "TimeLimit")


def uncounted(
    env: Any,
    spaces: Spaces,
    costs: Sequence[Cost],
    max_episode_steps: int | None,
    watchdog: Watchdog,
    guard: GuardRule | None = None,
) -> dict[str, str]:
    """Return the reason why each cost may miss inner steps, by the cost's name. Costs that miss none are left out.

    `env` is a single environment, or a vector whose environments are examined.
    """
    costs = [cost for cost in costs if _needs_every_step(cost)]
    if not costs:
        return {}
    # Test each cost as a plain sum of its values, even if its limit is on the peak or ignores negative values.
    plain_costs = [cost._replace(of="sum", only_positive=False) for cost in costs]
    # Averaging is acceptable only for a sum of `info[name]`. It would flatten a peak, or what a function compares.
    may_be_averaged = np.array([cost.function is None and cost.of == "sum" for cost in costs])

    def open_batch(instance: Any, batch_costs: Sequence[Cost]) -> Batch:
        own_spaces = describe(instance.observation_space, instance.action_space, has_mask=spaces.masked)
        step_buffer = StepBuffer(own_spaces, 1, 1 + len(batch_costs))
        simulator = SerialSimulator([instance], step_buffer, CostReader(batch_costs), max_episode_steps)
        return Batch(simulator, watchdog, guard=guard if own_spaces == spaces else None)

    reasons: dict[str, str] = {}
    with restoring_global_generators(), contextlib.closing(_one_instance_of_each_kind(env)) as instances:
        for instance in instances:
            stack = _all_layers(instance)
            user_layers = [layer for layer in stack if not isinstance(layer, Instance)]
            if len(user_layers) < 2:
                continue
            for repeating in _find_repeating_wrappers(stack, open_batch(instance, ())):
                try:
                    counted = costs_that_count_inner_steps(
                        repeating, open_batch(instance, plain_costs), may_be_averaged
                    )
                except RunFailed:
                    # A wrapper or a cost rejected the extreme values, so no cost is shown to count the inner steps.
                    counted = set()
                reasons |= {cost.name: _reason(repeating, cost) for cost in costs if cost.name not in counted}

    unreachable = _unreachable_wrapper_names(env)
    if unreachable:
        reason = (
            f"the wrapper {unreachable[0]} is in another process, where Tether cannot see whether it takes several "
            "steps for each of its own. Give a class or a function that makes one environment."
        )
        reasons |= {cost.name: reason for cost in costs}
    return reasons


def costs_missing_vector_steps(vector: Any, batch: Batch) -> dict[str, str]:
    """Do as `uncounted` does, for the wrappers around a whole vector environment.

    These are not tested with extreme values, so every cost is taken to miss the inner steps of one that repeats.
    """
    costs = [cost for cost in batch.simulator.costs.costs if _needs_every_step(cost)]
    if not costs:
        return {}
    stack = layers(vector)
    if not any(isinstance(layer, VectorWrapper) or "venv" in vars(layer) for layer in stack):
        return {}
    with restoring_global_generators():
        repeating_wrappers = _find_repeating_wrappers(stack, batch)
    return {cost.name: _reason(repeating, cost) for repeating in repeating_wrappers for cost in costs}


def _reason(repeating: RepeatingWrapper, cost: Cost) -> str:
    return (
        f"the wrapper {type(repeating.wrapper).__name__} takes {repeating.repeats} steps for each of its own, and the "
        f"cost ({cost}) is not shown to count them all. Compute the cost on every inner step, and have the wrapper "
        "give the sum or the maximum in its info."
    )


def _needs_every_step(cost: Cost) -> bool:
    """False for a limit on the final value, and for a cost that reads only actions, the reward and the end flags."""
    if cost.of == "final":
        return False
    is_python_function = cost.function is not None and not isinstance(cost.function, Expression)
    if is_python_function:
        return cost.positional > 0 or bool({"obs", "info", "next_obs", "env"} & set(cost.named))
    return bool(cost.keys) or expression_reads_observation(cost) or "env" in cost.named


def _all_layers(env: Any) -> list[Any]:
    """Return the wrappers and the environment inside them, even where a wrapper does not call its inner one `env`."""
    stack = layers(env)
    # The loop also visits the layers that it appends.
    for layer in stack:
        for attribute in getattr(layer, "__dict__", {}).values():
            if isinstance(attribute, gym.Env) and not any(attribute is known for known in stack):
                stack += layers(attribute)
    return stack


def _one_instance_of_each_kind(env: Any) -> Generator[Any, None, None]:
    """Yield a single environment itself. For a vector, yield one environment for each different stack of wrappers."""
    if not isinstance(env, VectorEnv):
        yield env
        return
    vector = layers(env)[-1]
    if isinstance(getattr(vector, "envs", None), list):
        members_by_kind = {tuple(map(type, _all_layers(member))): member for member in vector.envs}
        for member in members_by_kind.values():
            stripped, _ = without_normalisers(member)
            yield stripped
    elif isinstance(vector, AsyncVectorEnv):
        # The members are in other processes, so new ones are made here. Their descriptions name their wrappers.
        factories_by_kind = dict(zip(vector.call("__str__"), vector.env_fns, strict=True))
        for make_env in factories_by_kind.values():
            with contextlib.closing(Instance(make_env())) as instance:
                yield instance


def _unreachable_wrapper_names(env: Any) -> list[str]:
    """Name the wrappers inside a Stable-Baselines3 `SubprocVecEnv` that are not known to take only one step.

    That vector cannot make another instance, so nothing but the names of its wrappers can be learned.
    """
    vector = layers(env)[-1]
    if not (hasattr(vector, "env_method") and hasattr(vector, "processes")):
        return []
    names = {name for description in vector.env_method("__str__") for name in _wrapper_names(description)}
    return sorted(name for name in names if not _is_known_to_take_one_step(name))


def _wrapper_names(description: str) -> list[str]:
    """Parse a description such as `<Monitor<Boiler instance>>` or `<TimeLimit<CartPoleEnv<CartPole-v1>>>`."""
    names = re.findall(r"<([^<>]+)", description)
    # The environment itself is the last name in the first form, and the last two in the second.
    if names and " " in names[-1]:
        return names[:-1]
    return names[:-2]


def _is_known_to_take_one_step(name: str) -> bool:
    wrapper_class = vars(gym.wrappers).get(name, object)
    only_transforms = issubclass(wrapper_class, gym.ObservationWrapper | gym.ActionWrapper | gym.RewardWrapper)
    return name in _ONE_STEP_WRAPPERS or only_transforms


def _find_repeating_wrappers(stack: Sequence[Any], batch: Batch) -> list[RepeatingWrapper]:
    """Play random actions, and count how often each layer's `step` calls the `step` of another."""
    layers_by_id = {id(layer): layer for layer in stack}
    found: dict[int, RepeatingWrapper] = {}
    # For each `step` that is running, the outermost first: how often it has called each layer, by the layer's `id`.
    call_counts: list[collections.Counter[int]] = []
    steps_played = 0

    def count_calls(layer: Any, step: Callable[[], Any]) -> Any:
        # A reset may take steps too, so only a step that is called from another layer's step counts.
        if call_counts:
            call_counts[-1][id(layer)] += 1
        call_counts.append(collections.Counter())
        try:
            return step()
        finally:
            for inner_id, count in call_counts.pop().items():
                if count > 1 and inner_id not in found:
                    found[inner_id] = RepeatingWrapper(
                        wrapper=layer, inner=layers_by_id[inner_id], repeats=count, steps_before=steps_played
                    )

    deadline = time.monotonic() + _MAX_SECONDS
    steps = repeatable_steps(batch)
    # Stable-Baselines3's wrappers call `step_wait` on the layer beneath them.
    with_step_wait = [layer for layer in stack if hasattr(type(layer), "step_wait")]
    others = [layer for layer in stack if not hasattr(type(layer), "step_wait")]
    with intercepted(others, "step", count_calls), intercepted(with_step_wait, "step_wait", count_calls):
        while steps_played < _MAX_STEPS:
            if steps_played >= _MIN_STEPS and (found or time.monotonic() >= deadline):
                break
            next(steps)
            steps_played += 1
    return list(found.values())
