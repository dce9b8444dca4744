"""Gives other libraries' vector environments the form of Gymnasium's."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList

from tether.envs.adapters.normalisers import UnnormalisedVector, without_normalisers
from tether.envs.calls import layers


def as_gymnasium(made: Any) -> Any:
    """A vector environment is also taken from beneath its normalisers. Anything else is given back as it is."""
    if not isinstance(made, VectorEnv):
        return Baselines(made) if all(hasattr(type(made), name) for name in ("step_wait", "env_method")) else made
    if type(made) is DictInfoToList:
        return as_gymnasium(made.env)
    vector, removed = without_normalisers(made)
    if any(isinstance(layer, DictInfoToList) for layer in layers(vector)):
        vector = _Listed(vector)
    return UnnormalisedVector(vector, removed) if removed else vector


def _gathered(vector: VectorEnv, infos: Sequence[dict]) -> dict:
    gathered: dict = {}
    for index, info in enumerate(infos):
        gathered = vector.unwrapped._add_info(gathered, info, index)
    return gathered


class _Listed(VectorWrapper):
    """For a vector that gives a list of infos, one for each copy."""

    def reset(self, **arguments: Any) -> Any:
        observation, infos = self.env.reset(**arguments)
        return observation, _gathered(self, infos)  # type: ignore[arg-type]

    def step(self, actions: Any) -> Any:
        *rest, infos = self.env.step(actions)
        return *rest, _gathered(self, infos)  # type: ignore[arg-type]


class Baselines(VectorEnv):
    """Stable-Baselines3's `VecEnv`, which resets a copy in the step that ends its episode."""

    reuses_info = False  # a reset was seen to return the same dictionary as the step before it

    def __init__(self, venv: Any) -> None:
        venv, self.removed_normalisers = without_normalisers(venv)
        self.venv, self.num_envs, self.metadata = venv, venv.num_envs, {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space, self.single_action_space = venv.observation_space, venv.action_space
        if getattr(venv, "has_attr", lambda name: False)("action_masks"):
            self.action_masks = lambda: venv.env_method("action_masks")

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        self.venv.seed(seed)
        return self.venv.reset(), _gathered(self, self._reset_infos())

    def step(self, actions: Any) -> Any:
        observation, rewards, dones, infos = self.venv.step(actions)
        truncated = np.array([bool(info.get("TimeLimit.truncated")) for info in infos]) & dones
        infos, firsts = [dict(info) for info in infos], self._reset_infos()
        for index in np.flatnonzero(dones).tolist():
            self.reuses_info |= "terminal_observation" in firsts[index] or "terminal_observation" not in infos[index]
            last = infos[index].pop("terminal_observation", None)
            infos[index] = {**firsts[index], "final_obs": last, "final_info": infos[index]}
        return observation, rewards, dones & ~truncated, truncated, _gathered(self, infos)

    def close_extras(self, **arguments: Any) -> None:
        self.venv.close()

    def _reset_infos(self) -> Sequence[dict]:
        """A wrapper has a list of its own, which stays empty."""
        return getattr(layers(self.venv)[-1], "reset_infos", [{}] * self.num_envs)
