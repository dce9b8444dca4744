"""Fingerprints a simulator's behaviour, by replaying a fixed seed and fixed random actions for a few steps."""

import contextlib

import numpy as np

from tether.envs.batch import Batch, random_actions
from tether.envs.environment import Environment
from tether.envs.seeds import Stream, restoring_global_generators, seed_global_generators
from tether.errors import TetherError
from tether.expressions.expression import Expression

# The replay is short, so that different rounding on another machine cannot grow past the tolerance.
_NUM_STEPS = 50
_RELATIVE_TOLERANCE = 1e-5
# A simulator counts as repeatable only if this many replays in a row agree.
_NUM_REPLAYS = 3

# For each quantity, such as "reward", the sum of its positive values and the sum of its negative values.
Replay = dict[str, list[float]]


def repeatable_replay(environment: Environment) -> Replay:
    """Replay the environment. The result is empty if the replays fail, or differ from each other."""
    # `separate` means that each parallel environment is an object of its own. Other kinds are costly to open again.
    if not environment.separate:
        return {}
    try:
        with restoring_global_generators(), contextlib.closing(environment.trial_batch()) as batch:
            first, *others = [_replay(batch, environment) for _ in range(_NUM_REPLAYS)]
    except TetherError:
        return {}
    if any(differing_quantities(first, other) for other in others):
        return {}
    return first


def differing_quantities(first: Replay, second: Replay) -> list[str]:
    shared = [name for name in first if name in second]
    return [name for name in shared if not np.allclose(first[name], second[name], rtol=_RELATIVE_TOLERANCE, atol=1e-9)]


def _replay(batch: Batch, environment: Environment) -> Replay:
    rng = np.random.default_rng(0)
    seed_global_generators()
    batch.reset(0, Stream.PROBE)
    observations = []
    rewards_and_costs = []
    episode_steps = []
    for step in range(_NUM_STEPS):
        # The fingerprint must not depend on a fallback, which may be code that a later check does not import.
        if batch.guard and batch.guard.would_take_over[0]:
            batch.reset(0, Stream.PROBE, episodes=1 + step)
            continue
        batch.step(random_actions(batch, rng))
        step_buffer = batch.step_buffer  # its arrays have a row for each environment, and there is only one
        measured_parts = step_buffer.next_observation.parts[: len(batch.spaces.measured)]
        observations += [part[0].astype(float).ravel() for part in measured_parts]
        rewards_and_costs.append(step_buffer.rewards_and_costs[0].astype(float))
        episode_steps.append(step_buffer.episode_step[0])

    if not observations:
        return {}
    rewards, *costs = np.transpose(rewards_and_costs)
    replay = {
        "observation": _signed_sums(np.concatenate(observations)),
        "reward": _signed_sums(rewards),
        "episode length": _signed_sums(np.array(episode_steps)),
    }
    for cost, values in zip(environment.costs, costs, strict=True):
        is_python_function = cost.function is not None and not isinstance(cost.function, Expression)
        if not is_python_function:
            replay[f"cost {cost.name}"] = _signed_sums(values)
    return replay


def _signed_sums(values: np.ndarray) -> list[float]:
    finite = values[np.isfinite(values)]
    return [float(finite[finite > 0].sum()), float(finite[finite < 0].sum())]
