"""Finds the normaliser behind which a Stable-Baselines3 model was trained.

A model's file does not hold the statistics of its `VecNormalize`. It does hold `_last_obs`, the last observation that
the model was shown, and `_last_original_obs`, which is never normalised:

| Algorithm  | `_last_original_obs` behind `VecNormalize` | Without it                 |
|------------|--------------------------------------------|----------------------------|
| On-policy  | The first observation of training          | None                       |
| Off-policy | The last one, before it was normalised     | The one before the last    |
"""

import contextlib
import time
from typing import Any, NamedTuple

import numpy as np

from tether.envs.adapters.normalisers import normalises_observations
from tether.envs.batch import random_actions
from tether.envs.environment import Environment
from tether.envs.seeds import Stream, global_generators_kept
from tether.errors import TetherError, in_user_code
from tether.spaces import Leaf, Observation, nest

# The plant is sampled for so many starts and steps, or for so long.
_STARTS = 2000
_STEPS = 3000
_SECONDS = 10.0
_LONGEST_EPISODE = 1000
_RANDOM_SHARE = 0.2
_NEIGHBOURS_PER_WEIGHT = 10
# A true step may miss its prediction by this many times the largest error, and by more in this share of its entries.
_MARGIN = 2
_ODD_SHARE = 0.25


def normalisers_for(model: Any, title: str, environment: Environment) -> tuple[Any, ...]:
    """Those through which a controller is to see the environment: its own, or else the environment's.

    Raises:
        TetherError: It needs statistics that are not at hand.
    """
    is_baselines = hasattr(type(model), "get_vec_normalize_env")
    own = model.get_vec_normalize_env() if is_baselines else None
    normalisers = environment.normalisers if own is None else (own,)
    normalisers = tuple(filter(normalises_observations, normalisers))
    for normaliser in filter(_has_no_statistics, normalisers):
        raise TetherError(
            f"{title} would be shown observations through a {type(normaliser).__name__} that has no statistics yet. "
            "Load those that it was trained with, or remove the wrapper."
        )
    if is_baselines and own is None and not normalisers and _may_be_normalised(model, environment):
        raise TetherError(
            f"{title} shows signs of having been trained behind VecNormalize, whose statistics are not in its file. "
            "Load it with them:\n"
            '  model = Algorithm.load("model.zip", env=VecNormalize.load("statistics.pkl", DummyVecEnv([make_env])))\n'
            "If it does take raw observations, give it as a function:\n"
            "  lambda observation: model.predict(observation, deterministic=True)[0]"
        )
    return normalisers


def training_is_unknown(model: Any) -> bool:
    """`load(path, env=...)` drops `_last_obs`, which leaves no sign either way in an off-policy model."""
    if not hasattr(type(model), "get_vec_normalize_env") or model.get_vec_normalize_env() is not None:
        return False
    was_trained = getattr(model, "_last_original_obs", None) is not None
    return was_trained and hasattr(model, "replay_buffer") and model._last_obs is None


def _has_no_statistics(normaliser: Any) -> bool:
    state = vars(normaliser)
    learning = state.get("_update_running_mean", state.get("training"))
    statistics = normaliser.obs_rms
    parts = statistics.values() if isinstance(statistics, dict) else [statistics]
    return bool(learning) and all(part.count < 1 and not np.any(part.mean) for part in parts)


def _may_be_normalised(model: Any, environment: Environment) -> bool:
    raw, shown = getattr(model, "_last_original_obs", None), getattr(model, "_last_obs", None)
    if raw is None:
        return False
    if shown is None:
        return not training_is_unknown(model)
    leaves = [leaf for leaf in environment.spaces.observation if leaf.kind != "choice"]
    pairs = {leaf: (_part(leaf, raw), _part(leaf, shown)) for leaf in leaves}
    # Normalised observations are always float32, so an observation of any other type settles the question.
    if any(before.dtype != after.dtype for before, after in pairs.values()):
        return True
    pairs = {leaf: pair for leaf, pair in pairs.items() if pair[0].dtype == np.float32}
    if not pairs:
        return False
    if not hasattr(model, "replay_buffer"):
        return True
    if getattr(model, "env", None) is not None:
        # It has been trained since it was made or loaded, in an environment that has no VecNormalize.
        return False
    before, after = (np.hstack([pair[side] for pair in pairs.values()]) for side in (0, 1))
    low, high = _declared_bounds(list(pairs), environment)
    was_inside = (low <= before) & (before <= high)
    if (was_inside & ((after < low) | (after > high))).any():
        return True
    sample = _sample(model, list(pairs), environment)
    # Most of the environments in which it was trained decide, so that one unusual step does not.
    return bool(np.mean([_could_follow(*rows, sample) for rows in zip(before, after, strict=True)]) < 0.5)


def _part(leaf: Leaf, observations: Any) -> np.ndarray:
    """One row for each environment in which the model was trained."""
    for key in leaf.path:
        observations = observations[key]
    return np.reshape(observations, (len(observations), -1))


def _declared_bounds(leaves: list[Leaf], environment: Environment) -> tuple[np.ndarray, np.ndarray]:
    bounds = [(environment.declared(leaf) or leaf).bounds for leaf in leaves]
    return np.hstack([low.ravel() for low, _ in bounds]), np.hstack([high.ravel() for _, high in bounds])


class _Sample(NamedTuple):
    """Raw observations of the plant, each as one row."""

    starts: np.ndarray
    before: np.ndarray
    after: np.ndarray


def _sample(model: Any, leaves: list[Leaf], environment: Environment) -> _Sample:
    """The model drives, with some random actions. If it takes raw observations, that is how its training ended."""
    spaces = environment.spaces
    indices = [spaces.observation.index(leaf) for leaf in leaves]

    def row(observation: Observation) -> np.ndarray:
        return np.hstack([observation.parts[index][0].ravel() for index in indices]).astype(float)

    rng = np.random.default_rng(0)
    deadline = time.monotonic() + _SECONDS
    starts: list[np.ndarray] = []
    before: list[np.ndarray] = []
    after: list[np.ndarray] = []
    with contextlib.closing(environment.trial_batch()) as batch, global_generators_kept():
        while len(starts) < 2 or (len(starts) < _STARTS and time.monotonic() < deadline):
            batch.reset(0, Stream.PROBE, len(starts))
            starts.append(row(batch.step_buffer.current))
            # Once there are enough steps, the remaining episodes only add their starts.
            for _ in range(_LONGEST_EPISODE if len(before) < _STEPS else 1):
                actions = spaces.actions.for_environment(random_actions(batch, rng))
                if rng.random() > _RANDOM_SHARE:
                    observation = nest(spaces.observation, [part[0] for part in batch.step_buffer.current.parts])
                    with in_user_code("the model failed in predict"):
                        actions[0][0] = model.predict(observation, deterministic=True)[0]
                before.append(row(batch.step_buffer.current))
                batch.step(actions)
                after.append(row(batch.step_buffer.next_observation))
                if batch.ended[0] or time.monotonic() > deadline:
                    break
    return _Sample(np.array(starts), np.array(before), np.array(after))


def _could_follow(before: np.ndarray, after: np.ndarray, sample: _Sample) -> bool:
    """Whether `after` could be one step on from `before`, or else the start of a new episode."""
    floor = 1e-6 * (1 + np.abs(sample.after).max(axis=0))

    # The nearest steps of the sample give a linear model of the plant around `before`.
    offsets = (sample.before - before) / np.maximum(sample.before.std(axis=0), floor)
    nearest = np.argsort(np.linalg.norm(offsets, axis=1))[: _NEIGHBOURS_PER_WEIGHT * (len(before) + 1)]
    inputs = np.column_stack([np.ones(len(nearest)), offsets[nearest]])
    changes = (sample.after - sample.before)[nearest]
    weights = np.linalg.lstsq(inputs, changes, rcond=1e-3)[0]
    largest_error = np.abs(changes - inputs @ weights).max(axis=0)
    typical_change = np.abs(sample.after - sample.before).mean(axis=0)
    allowed = _MARGIN * largest_error + typical_change / 2 + floor
    if np.mean(np.abs(after - before - weights[0]) > allowed) <= _ODD_SHARE:
        return True

    scale = np.maximum(sample.starts.std(axis=0), floor)

    def distances(row: np.ndarray) -> np.ndarray:
        """To each start, the two nearest first."""
        return np.partition(np.linalg.norm((sample.starts - row) / scale, axis=1), 1)

    loneliest = max(distances(start)[1] for start in sample.starts)
    return bool(distances(after)[0] <= loneliest + 1 / len(sample.starts))
