"""Gives other kinds of vector environment the interface of Gymnasium's, with one dictionary of arrays as the info."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList

from tether.envs.adapters.normalisers import UnnormalisedVector, without_normalisers
from tether.envs.calls import layers


def as_gymnasium(env: Any) -> Any:
    """Return a vector environment with Gymnasium's interface and no normalisers. Return anything else unchanged."""
    if not isinstance(env, VectorEnv):
        return StableBaselinesVector(env) if _is_stable_baselines_vector(env) else env
    if type(env) is DictInfoToList:
        return as_gymnasium(env.env)
    vector, normalisers = without_normalisers(env)
    if any(isinstance(layer, DictInfoToList) for layer in layers(vector)):
        vector = _ListInfoToDict(vector)
    return UnnormalisedVector(vector, normalisers) if normalisers else vector


def _is_stable_baselines_vector(env: Any) -> bool:
    return hasattr(type(env), "step_wait") and hasattr(type(env), "env_method")


def _merge_infos(vector: VectorEnv, infos: Sequence[dict]) -> dict:
    """Turn a list with one info for each environment into Gymnasium's dictionary of arrays."""
    merged: dict = {}
    for env_index, info in enumerate(infos):
        merged = vector.unwrapped._add_info(merged, info, env_index)
    return merged


class _ListInfoToDict(VectorWrapper):
    """A wrapper that undoes a `DictInfoToList` which lies beneath other wrappers."""

    def reset(self, **arguments: Any) -> Any:
        observation, infos = self.env.reset(**arguments)
        return observation, _merge_infos(self, infos)  # type: ignore[arg-type]

    def step(self, actions: Any) -> Any:
        *transition, infos = self.env.step(actions)
        return *transition, _merge_infos(self, infos)  # type: ignore[arg-type]


class StableBaselinesVector(VectorEnv):
    """Stable-Baselines3's `VecEnv` as a Gymnasium vector. It resets an environment in the step that ends its episode.

    Attributes:
        reuses_info: Whether a reset has reused the info dictionary of the step before it, and so may have changed it.
    """

    reuses_info = False

    def __init__(self, venv: Any) -> None:
        venv, self.removed_normalisers = without_normalisers(venv)
        self.venv = venv
        self.num_envs = venv.num_envs
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space = venv.observation_space
        self.single_action_space = venv.action_space
        if hasattr(venv, "has_attr") and venv.has_attr("action_masks"):
            self.action_masks = lambda: venv.env_method("action_masks")

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        self.venv.seed(seed)
        observation = self.venv.reset()
        return observation, _merge_infos(self, self._reset_infos())

    def step(self, actions: Any) -> Any:
        observation, rewards, dones, infos = self.venv.step(actions)
        truncated = np.array([bool(info.get("TimeLimit.truncated")) for info in infos]) & dones
        terminated = dones & ~truncated
        infos = [dict(info) for info in infos]
        reset_infos = self._reset_infos()
        for env_index in np.flatnonzero(dones).tolist():
            final_info = infos[env_index]
            reset_info = reset_infos[env_index]
            # The `VecEnv` adds this key to the last step's info before `reset`, so only reuse can move or remove it.
            if "terminal_observation" in reset_info or "terminal_observation" not in final_info:
                self.reuses_info = True
            final_observation = final_info.pop("terminal_observation", None)
            infos[env_index] = {**reset_info, "final_obs": final_observation, "final_info": final_info}
        return observation, rewards, terminated, truncated, _merge_infos(self, infos)

    def close_extras(self, **arguments: Any) -> None:
        self.venv.close()

    def _reset_infos(self) -> Sequence[dict]:
        """Read the innermost layer's list, because each wrapper has a list of its own that stays empty."""
        return getattr(layers(self.venv)[-1], "reset_infos", [{}] * self.num_envs)
