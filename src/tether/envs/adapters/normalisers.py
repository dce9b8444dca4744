"""Reads an environment beneath the wrappers that normalise its observations or rewards.

Limits and returns are in the plant's units, and a saved policy must not depend on statistics that its file lacks. So
Tether steps the environment without those wrappers. The user's own objects are left as they are.
"""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorWrapper

from tether.envs.calls import layers
from tether.errors import TetherError

# Classes are known by name, so that Stable-Baselines3 need not be imported.
_NORMALISERS = {"NormalizeObservation", "NormalizeReward", "VecNormalize"}
# These wrappers do the same whether or not what passes through them is normalised.
_INDIFFERENT = {
    *("Wrapper", "ActionWrapper", "VectorWrapper", "VectorActionWrapper", "VecEnv", "VecEnvWrapper"),
    *("TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "DictInfoToList", "VecCheckNan"),
    *("RecordEpisodeStatistics", "Monitor", "VecMonitor"),
    *("RecordVideo", "VecVideoRecorder", "HumanRendering", "RenderCollection"),
}
_READ_ONLY_OBSERVATIONS = {
    *("ObservationWrapper", "VectorObservationWrapper", "FrameStackObservation", "TimeAwareObservation"),
    *("VecFrameStack", "VecTransposeImage", "VecExtractDictObs"),
}
_READ_ONLY_REWARDS = {"RewardWrapper", "VectorRewardWrapper"}
_SPACES = ("observation_space", "_observation_space", "single_observation_space", "_single_observation_space")


class Unnormalised(gym.Wrapper):
    """An environment without its normalisers, which it keeps for the controllers that were made for them."""

    def __init__(self, env: gym.Env, removed: tuple[Any, ...]) -> None:
        super().__init__(env)
        self.removed_normalisers = removed


class UnnormalisedVector(VectorWrapper):
    """The same for a vector environment."""

    def __init__(self, env: Any, removed: tuple[Any, ...]) -> None:
        super().__init__(env)
        self.removed_normalisers = removed


def unnormalised(made: Any) -> Any:
    """A plain environment without its normalisers. Anything else is given back as it is."""
    if not isinstance(made, gym.Env):
        return made
    env, removed = without_normalisers(made)
    return Unnormalised(env, removed) if removed else made


def without_normalisers(env: Any) -> tuple[Any, tuple[Any, ...]]:
    """A stack of wrappers without its normalisers, and those that were left out, the innermost first.

    Raises:
        TetherError: A wrapper outside a normaliser may depend on the normalised values.
    """
    inner, *wrappers = reversed(layers(env))
    removed: list[Any] = []
    for wrapper in wrappers:
        if normalises_observations(wrapper) or _normalises_rewards(wrapper):
            removed.append(wrapper)
        if not removed:
            inner = wrapper
            continue
        require_indifferent(wrapper, removed)
        if wrapper is not removed[-1]:
            inner = _moved_onto(wrapper, inner, removed)
    return inner, tuple(removed)


def normalises_observations(wrapper: Any) -> bool:
    state = vars(wrapper)
    return _is_normaliser(wrapper) and "obs_rms" in state and state.get("norm_obs", True)


def normalise(observation: Any, normalisers: Sequence[Any]) -> Any:
    """One observation as those wrappers would show it. Their statistics do not change."""
    for wrapper in filter(normalises_observations, normalisers):
        if "venv" in vars(wrapper):
            observation = wrapper.normalize_obs(observation)
        else:
            frozen = _shallow_copy(wrapper)
            frozen.update_running_mean = False
            apply = frozen.observations if isinstance(wrapper, VectorWrapper) else frozen.observation
            observation = apply(observation)
    return observation


def _normalises_rewards(wrapper: Any) -> bool:
    state = vars(wrapper)
    has_statistics = "return_rms" in state or "ret_rms" in state
    return _is_normaliser(wrapper) and has_statistics and state.get("norm_reward", True)


def _is_normaliser(wrapper: Any) -> bool:
    return any(kind.__name__ in _NORMALISERS for kind in type(wrapper).__mro__)


def require_indifferent(wrapper: Any, removed: Sequence[Any]) -> None:
    """Refuses a wrapper that may act otherwise once those normalisers beneath it are left out."""
    if type(wrapper).__module__.startswith("tether.envs."):
        return
    harmless = _INDIFFERENT | _NORMALISERS
    if not any(map(normalises_observations, removed)):
        harmless |= _READ_ONLY_OBSERVATIONS
    if not any(map(_normalises_rewards, removed)):
        harmless |= _READ_ONLY_REWARDS
    for method in ("step", "step_wait", "reset"):
        # A normaliser's class is left out whole, with whatever it inherits.
        kinds = type(wrapper).__mro__
        owners = [kind.__name__ for kind in kinds if method in vars(kind) or kind.__name__ in _NORMALISERS]
        if owners and owners[0] not in harmless:
            normaliser = type(removed[0]).__name__
            raise TetherError(
                f"the wrapper {type(wrapper).__name__} works on what {normaliser} has normalised, so the true "
                f"observations and rewards, which limits and returns need, are not known. Remove {normaliser}: "
                "Tether standardises observations and rewards itself. Or make it the outermost wrapper."
            )


def _moved_onto(wrapper: Any, inner: Any, removed: Sequence[Any]) -> Any:
    """A copy of a wrapper around another environment."""
    moved = _shallow_copy(wrapper)
    state = vars(moved)
    state["venv" if "venv" in state else "env"] = inner
    if any(map(normalises_observations, removed)):
        for name in _SPACES:
            if state.get(name) is not None:
                state[name] = getattr(inner, name.lstrip("_"))
    return moved


def _shallow_copy(wrapper: Any) -> Any:
    """`copy.copy` would go through a wrapper's own pickling and its forwarding of attributes."""
    twin = object.__new__(type(wrapper))
    vars(twin).update(vars(wrapper))
    return twin
