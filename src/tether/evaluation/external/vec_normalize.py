"""Finds the observation normaliser behind which a Stable-Baselines3 model was trained.

A model's file does not hold the statistics of its `VecNormalize`. It does hold `_last_obs`, the last observation that
the model was shown, and `_last_original_obs`, which is never normalised:

| Algorithm  | `_last_original_obs` behind `VecNormalize` | Without it                 |
|------------|--------------------------------------------|----------------------------|
| On-policy  | The first observation of training          | None                       |
| Off-policy | The last one, before it was normalised     | The one before the last    |

So an off-policy model took raw observations if a step of the plant could lead from `_last_original_obs` to `_last_obs`.
"""

import contextlib
import time
from typing import Any, NamedTuple

import numpy as np

from tether.envs.adapters.normalisers import normalises_observations
from tether.envs.batch import Batch, random_actions
from tether.envs.environment import Environment
from tether.envs.seeds import Stream, restoring_global_generators
from tether.errors import TetherError, in_user_code
from tether.spaces import Leaf, Observation, nest

# To find out which steps are possible, the environment is run for this many resets and about this many steps.
_SAMPLED_STARTS = 2000
_SAMPLED_STEPS = 3000
# Sampling stops after this long, even if the sample is smaller than that.
_MAX_SECONDS = 10.0
_MAX_EPISODE_STEPS = 1000
# This share of the sampled steps takes a random action, and not the model's.
_RANDOM_SHARE = 0.2
# The local linear model of the plant is fitted to this many steps for each of its weights.
_NEIGHBOURS_PER_WEIGHT = 10
# A true step may miss that model's prediction by this many times the largest error of the fit.
_ERROR_MARGIN = 2
# A true step may miss by more than that in this share of the observation's entries.
_MAX_OUTLIER_SHARE = 0.25


def normalisers_for(model: Any, title: str, environment: Environment) -> tuple[Any, ...]:
    """The normalisers through which a controller is to see observations: its own, or else the environment's.

    Raises:
        TetherError: The controller needs statistics that are not at hand.
    """
    own_normaliser = model.get_vec_normalize_env() if _is_baselines_model(model) else None
    wrappers = environment.normalisers if own_normaliser is None else (own_normaliser,)
    normalisers = tuple(wrapper for wrapper in wrappers if normalises_observations(wrapper))
    for normaliser in normalisers:
        if _has_no_statistics(normaliser):
            raise TetherError(
                f"{title} would be shown observations through a {type(normaliser).__name__} that has no statistics "
                "yet. Load those that it was trained with, or remove the wrapper."
            )
    has_no_normaliser = own_normaliser is None and not normalisers
    if _is_baselines_model(model) and has_no_normaliser and _shows_signs_of_normalisation(model, environment):
        raise TetherError(
            f"{title} shows signs of having been trained behind VecNormalize, whose statistics are not in its file. "
            "Load it with them:\n"
            '  model = Algorithm.load("model.zip", env=VecNormalize.load("statistics.pkl", DummyVecEnv([make_env])))\n'
            "If it does take raw observations, give it as a function:\n"
            "  lambda observation: model.predict(observation, deterministic=True)[0]"
        )
    return normalisers


def is_normalisation_unknown(model: Any) -> bool:
    """Whether this is an off-policy model whose `_last_obs` was dropped by `load(path, env=...)`.

    Such a model shows no sign of whether it was trained behind `VecNormalize`.
    """
    if not _is_baselines_model(model) or model.get_vec_normalize_env() is not None:
        return False
    was_trained = getattr(model, "_last_original_obs", None) is not None
    return was_trained and _is_off_policy(model) and model._last_obs is None


def _is_baselines_model(model: Any) -> bool:
    return hasattr(type(model), "get_vec_normalize_env")


def _is_off_policy(model: Any) -> bool:
    return hasattr(model, "replay_buffer")


def _has_no_statistics(normaliser: Any) -> bool:
    """Whether the normaliser is still learning, and has seen no observation yet."""
    attributes = vars(normaliser)
    # Gymnasium's wrappers use the first name, and Stable-Baselines3's the second.
    is_learning = attributes.get("_update_running_mean", attributes.get("training"))
    statistics = normaliser.obs_rms
    parts = statistics.values() if isinstance(statistics, dict) else [statistics]
    return bool(is_learning) and all(part.count < 1 and not np.any(part.mean) for part in parts)


def _shows_signs_of_normalisation(model: Any, environment: Environment) -> bool:
    """Apply the table at the top of this file."""
    original = getattr(model, "_last_original_obs", None)
    shown = getattr(model, "_last_obs", None)
    if original is None:
        return False
    if shown is None:
        return not is_normalisation_unknown(model)

    leaves = [leaf for leaf in environment.spaces.observation if leaf.kind != "choice"]
    # Normalised observations are always float32, so an observation of any other type decides the question.
    if any(_rows_of(leaf, original).dtype != _rows_of(leaf, shown).dtype for leaf in leaves):
        return True
    leaves = [leaf for leaf in leaves if _rows_of(leaf, original).dtype == np.float32]
    if not leaves:
        return False
    if not _is_off_policy(model):
        return True
    if getattr(model, "env", None) is not None:
        # The model has been trained since it was made or loaded, in an environment that has no VecNormalize.
        return False

    before = np.hstack([_rows_of(leaf, original) for leaf in leaves])
    after = np.hstack([_rows_of(leaf, shown) for leaf in leaves])
    return not _are_steps_of_plant(before, after, model, leaves, environment)


def _rows_of(leaf: Leaf, observations: Any) -> np.ndarray:
    """One array of a nested observation, with a flat row for each environment in which the model was trained."""
    for key in leaf.path:
        observations = observations[key]
    return np.reshape(observations, (len(observations), -1))


def _are_steps_of_plant(
    before: np.ndarray, after: np.ndarray, model: Any, leaves: list[Leaf], environment: Environment
) -> bool:
    """Whether the rows of `after` could be the raw observations that came next after the rows of `before`."""
    low, high = _declared_bounds(leaves, environment)
    was_inside = (low <= before) & (before <= high)
    is_outside = (after < low) | (after > high)
    if (was_inside & is_outside).any():
        return False

    sample = _sample_plant(model, leaves, environment)
    could_follow = [
        _could_be_next_step(row_before, row_after, sample) or _could_be_start(row_after, sample)
        for row_before, row_after in zip(before, after, strict=True)
    ]
    # The majority of the rows decides, so that one unusual step does not.
    return bool(np.mean(could_follow) >= 0.5)


def _declared_bounds(leaves: list[Leaf], environment: Environment) -> tuple[np.ndarray, np.ndarray]:
    bounds = [(environment.declared(leaf) or leaf).bounds for leaf in leaves]
    lows = np.hstack([low.ravel() for low, _ in bounds])
    highs = np.hstack([high.ravel() for _, high in bounds])
    return lows, highs


class _PlantSample(NamedTuple):
    """Raw observations of the plant, each as one row."""

    starts: np.ndarray  # the first observation of each episode
    before: np.ndarray  # the observation before each step
    after: np.ndarray  # the observation after each step

    @property
    def min_scale(self) -> np.ndarray:
        """For each entry of the observation, a size below which a difference is only rounding."""
        return 1e-6 * (1 + np.abs(self.after).max(axis=0))


def _sample_plant(model: Any, leaves: list[Leaf], environment: Environment) -> _PlantSample:
    """Let the model control the plant. If it takes raw observations, that is how its training ended too."""
    indices = [environment.spaces.observation.index(leaf) for leaf in leaves]

    def as_row(observation: Observation) -> np.ndarray:
        return np.hstack([observation.parts[index][0].ravel() for index in indices]).astype(float)

    rng = np.random.default_rng(0)
    deadline = time.monotonic() + _MAX_SECONDS
    starts: list[np.ndarray] = []
    before: list[np.ndarray] = []
    after: list[np.ndarray] = []
    with contextlib.closing(environment.trial_batch()) as batch, restoring_global_generators():
        while len(starts) < 2 or (len(starts) < _SAMPLED_STARTS and time.monotonic() < deadline):
            batch.reset(0, Stream.PROBE, len(starts))
            starts.append(as_row(batch.step_buffer.current))
            # Once there are enough steps, the remaining episodes are played only for their starts.
            max_steps = _MAX_EPISODE_STEPS if len(before) < _SAMPLED_STEPS else 1
            for _ in range(max_steps):
                actions = _exploring_actions(model, batch, environment, rng)
                before.append(as_row(batch.step_buffer.current))
                batch.step(actions)
                after.append(as_row(batch.step_buffer.next_observation))
                if batch.ended[0] or time.monotonic() > deadline:
                    break
    return _PlantSample(starts=np.array(starts), before=np.array(before), after=np.array(after))


def _exploring_actions(
    model: Any, batch: Batch, environment: Environment, rng: np.random.Generator
) -> tuple[np.ndarray, ...]:
    """Random actions, of which the first environment's is replaced by the model's on most steps."""
    spaces = environment.spaces
    actions = spaces.actions.for_environment(random_actions(batch, rng))
    if rng.random() > _RANDOM_SHARE:
        observation = nest(spaces.observation, [part[0] for part in batch.step_buffer.current.parts])
        with in_user_code("the model failed in predict"):
            actions[0][0] = model.predict(observation, deterministic=True)[0]  # `actions` is [leaf][environment]
    return actions


def _could_be_next_step(before: np.ndarray, after: np.ndarray, sample: _PlantSample) -> bool:
    """Whether `after` agrees with a linear model of the plant, fitted to the sampled steps nearest to `before`."""
    offsets = (sample.before - before) / np.maximum(sample.before.std(axis=0), sample.min_scale)
    num_neighbours = _NEIGHBOURS_PER_WEIGHT * (len(before) + 1)
    nearest = np.argsort(np.linalg.norm(offsets, axis=1))[:num_neighbours]
    features = np.column_stack([np.ones(len(nearest)), offsets[nearest]])
    changes = sample.after - sample.before
    weights = np.linalg.lstsq(features, changes[nearest], rcond=1e-3)[0]

    # The offset of `before` itself is zero, so the constant term is the prediction.
    predicted_change = weights[0]
    largest_error = np.abs(changes[nearest] - features @ weights).max(axis=0)
    typical_change = np.abs(changes).mean(axis=0)
    tolerance = _ERROR_MARGIN * largest_error + typical_change / 2 + sample.min_scale
    is_outlier = np.abs(after - before - predicted_change) > tolerance
    return bool(np.mean(is_outlier) <= _MAX_OUTLIER_SHARE)


def _could_be_start(observation: np.ndarray, sample: _PlantSample) -> bool:
    """Whether the observation is as near to a sampled start as the most isolated start is to its neighbour."""
    scale = np.maximum(sample.starts.std(axis=0), sample.min_scale)

    def distances_to_starts(row: np.ndarray) -> np.ndarray:
        """The two smallest distances come first, in order."""
        return np.partition(np.linalg.norm((sample.starts - row) / scale, axis=1), 1)

    # The start that is nearest to a start is itself, so its neighbour is the second nearest.
    largest_gap = max(distances_to_starts(start)[1] for start in sample.starts)
    return bool(distances_to_starts(observation)[0] <= largest_gap + 1 / len(sample.starts))
