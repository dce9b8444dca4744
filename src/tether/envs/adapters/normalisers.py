"""Bypasses the wrappers that normalise an environment's observations or rewards.

Limits and returns are in the plant's units, and a saved policy must not depend on statistics that its file lacks. So
Tether steps the environment without those wrappers. The user's own objects are not changed.
"""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorWrapper

from tether.envs.calls import layers
from tether.errors import TetherError

# Classes are recognised by name, so that Stable-Baselines3 need not be imported.
_NORMALISERS = {"NormalizeObservation", "NormalizeReward", "VecNormalize"}
# These wrappers do the same whether or not the values that pass through them are normalised.
_UNAFFECTED_WRAPPERS = {
    "Wrapper",
    "ActionWrapper",
    "VectorWrapper",
    "VectorActionWrapper",
    "VecEnv",
    "VecEnvWrapper",
    "TimeLimit",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "DictInfoToList",
    "VecCheckNan",
    "RecordEpisodeStatistics",
    "Monitor",
    "VecMonitor",
    "RecordVideo",
    "VecVideoRecorder",
    "HumanRendering",
    "RenderCollection",
}
# These wrappers read observations, but not rewards.
_OBSERVATION_WRAPPERS = {
    "ObservationWrapper",
    "VectorObservationWrapper",
    "FrameStackObservation",
    "TimeAwareObservation",
    "VecFrameStack",
    "VecTransposeImage",
    "VecExtractDictObs",
}
# These wrappers read rewards, but not observations.
_REWARD_WRAPPERS = {"RewardWrapper", "VectorRewardWrapper"}
_OBSERVATION_SPACE_ATTRIBUTES = (
    "observation_space",
    "_observation_space",
    "single_observation_space",
    "_single_observation_space",
)


class Unnormalised(gym.Wrapper):
    """An environment without its normalisers. It keeps them for the controllers that expect normalised inputs."""

    def __init__(self, env: gym.Env, removed_normalisers: tuple[Any, ...]) -> None:
        super().__init__(env)
        self.removed_normalisers = removed_normalisers


class UnnormalisedVector(VectorWrapper):
    """A vector environment without its normalisers, which it keeps as `Unnormalised` does."""

    def __init__(self, env: Any, removed_normalisers: tuple[Any, ...]) -> None:
        super().__init__(env)
        self.removed_normalisers = removed_normalisers


def unnormalised(env: Any) -> Any:
    if not isinstance(env, gym.Env):
        return env
    stripped, normalisers = without_normalisers(env)
    return Unnormalised(stripped, normalisers) if normalisers else env


def without_normalisers(env: Any) -> tuple[Any, tuple[Any, ...]]:
    """Return a stack of wrappers rebuilt without its normalisers, and those normalisers, the innermost first.

    Raises:
        TetherError: A wrapper outside a normaliser may depend on the normalised values.
    """
    rebuilt, *wrappers = reversed(layers(env))
    removed: list[Any] = []
    for wrapper in wrappers:
        if normalises_observations(wrapper) or _normalises_rewards(wrapper):
            removed.append(wrapper)
            require_unaffected(wrapper, removed)
        elif removed:
            require_unaffected(wrapper, removed)
            rebuilt = _rewrap(wrapper, rebuilt, removed)
        else:
            rebuilt = wrapper
    return rebuilt, tuple(removed)


def normalises_observations(wrapper: Any) -> bool:
    attributes = vars(wrapper)
    return _is_normaliser(wrapper) and "obs_rms" in attributes and attributes.get("norm_obs", True)


def normalise(observation: Any, normalisers: Sequence[Any]) -> Any:
    """Return one observation as those wrappers would show it, without updating their statistics."""
    for wrapper in filter(normalises_observations, normalisers):
        is_from_stable_baselines = "venv" in vars(wrapper)
        if is_from_stable_baselines:
            observation = wrapper.normalize_obs(observation)
        else:
            frozen = _shallow_copy(wrapper)
            frozen.update_running_mean = False
            transform = frozen.observations if isinstance(wrapper, VectorWrapper) else frozen.observation
            observation = transform(observation)
    return observation


def _normalises_rewards(wrapper: Any) -> bool:
    attributes = vars(wrapper)
    has_statistics = "return_rms" in attributes or "ret_rms" in attributes
    return _is_normaliser(wrapper) and has_statistics and attributes.get("norm_reward", True)


def _is_normaliser(wrapper: Any) -> bool:
    return any(cls.__name__ in _NORMALISERS for cls in type(wrapper).__mro__)


def require_unaffected(wrapper: Any, removed: Sequence[Any]) -> None:
    """Raise `TetherError` if a wrapper may behave differently without the `removed` normalisers beneath it."""
    if type(wrapper).__module__.startswith("tether.envs."):
        return
    harmless = _UNAFFECTED_WRAPPERS | _NORMALISERS
    if not any(map(normalises_observations, removed)):
        harmless |= _OBSERVATION_WRAPPERS
    if not any(map(_normalises_rewards, removed)):
        harmless |= _REWARD_WRAPPERS
    for method in ("step", "step_wait", "reset"):
        class_name = _defining_class_name(wrapper, method)
        if class_name is not None and class_name not in harmless:
            normaliser = type(removed[0]).__name__
            raise TetherError(
                f"the wrapper {type(wrapper).__name__} works on what {normaliser} has normalised, so the true "
                f"observations and rewards, which limits and returns need, are not known. Remove {normaliser}: "
                "Tether standardises observations and rewards itself. Or make it the outermost wrapper."
            )


def _defining_class_name(wrapper: Any, method: str) -> str | None:
    """Name the class whose `method` the wrapper uses. A normaliser's class stands for all that it inherits, too."""
    for cls in type(wrapper).__mro__:
        if method in vars(cls) or cls.__name__ in _NORMALISERS:
            return cls.__name__
    return None


def _rewrap(wrapper: Any, inner: Any, removed: Sequence[Any]) -> Any:
    """Return a copy of `wrapper` that wraps `inner`, and has its observation space if a normaliser had changed that."""
    duplicate = _shallow_copy(wrapper)
    attributes = vars(duplicate)
    attributes["venv" if "venv" in attributes else "env"] = inner
    if any(map(normalises_observations, removed)):
        for name in _OBSERVATION_SPACE_ATTRIBUTES:
            if attributes.get(name) is not None:
                attributes[name] = getattr(inner, name.lstrip("_"))
    return duplicate


def _shallow_copy(wrapper: Any) -> Any:
    """Copy a wrapper directly, because `copy.copy` would use its own pickling and its forwarding of attributes."""
    duplicate = object.__new__(type(wrapper))
    vars(duplicate).update(vars(wrapper))
    return duplicate
