"""Adapts EnvPool's compiled simulators."""

import dataclasses
import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from tether.envs import velocity
from tether.envs.adapters.divergence import DivergenceLog
from tether.envs.adapters.vector import Batched, Vector
from tether.envs.costs import CostReader
from tether.envs.environment import Environment
from tether.envs.gymnasium_spaces import describe
from tether.envs.source import Source, episode_limit
from tether.envs.step_buffer import StepBuffer
from tether.errors import RunFailed, TetherError, did_you_mean, import_extra

# Gymnasium's names for parts of the reward, and EnvPool's for the same.
_RENAMED = {
    "HalfCheetah-v5": {"reward_forward": "reward_run"},
    "Swimmer-v5": {"reward_forward": "reward_fwd"},
    "Humanoid-v5": {
        "reward_forward": "reward_linvel",
        "reward_ctrl": "reward_quadctrl",
        "reward_survive": "reward_alive",
        "reward_contact": "reward_impact",
    },
    "Ant-v4": {"forward_reward": "reward_forward"},
    "Swimmer-v4": {"forward_reward": "reward_fwd"},
    "Humanoid-v4": {"forward_reward": "reward_linvel"},
}
_NO_LIMIT = 2**31 - 1


def _task(source: Source) -> tuple[str, dict[str, Any]]:
    if not isinstance(source.given, str) or source.file:
        raise TetherError('EnvPool runs only its own tasks, by id. Use simulator="gymnasium" for this environment.')
    task = velocity.TASKS.get(source.given)
    name, known = task.robot if task else source.given, import_extra("envpool", "envpool").list_all_envs()
    if name not in known:
        raise TetherError(f"EnvPool has no task {name!r}.{did_you_mean(name, known)}")
    # Without this, Humanoid-v4's contact forces differ from Gymnasium's.
    return name, {**({"post_constraint": True} if name == "Humanoid-v4" else {}), **source.arguments}


class _WithGymnasiumsInfo:
    """A pool whose info also has Gymnasium's names, and a velocity task's `cost`."""

    def __init__(self, pool: Any, name: str, task: velocity.Task | None) -> None:
        self._pool, self._renamed, self._task = pool, _RENAMED.get(name, {}), task
        self.reset, self.close = pool.reset, pool.close

    def step(self, actions: Any) -> tuple:
        *rest, info = self._pool.step(actions)
        info |= {theirs: info[ours] for theirs, ours in self._renamed.items() if ours in info}
        return *rest, {**info, "cost": self._task.cost(info)} if self._task else info


class EnvPool(Vector):
    seeds_every_episode = resets_on_next_step = _same_step = False

    def __init__(
        self, source: Source, step_buffer: StepBuffer, costs: CostReader, cap: int | None, threads: int
    ) -> None:
        self.step_buffer, self.costs, self._cap = step_buffer, costs, cap
        self._source, self._threads, self._vector = source, threads, None
        self._resetting = np.zeros(step_buffer.num_envs, bool)
        self._watched = DivergenceLog().watched

    def close(self) -> None:
        if self._vector is not None:
            self._vector.close()

    def _reset_all(self) -> tuple[Any, Mapping]:
        # A pool takes seeds only when it is made.
        self.close()
        name, arguments = _task(self._source)
        seeds = [self.step_buffer.episode_seed(index) for index in range(self.step_buffer.num_envs)]
        pool = import_extra("envpool", "envpool").make_gymnasium(
            name, num_envs=len(seeds), num_threads=self._threads, seed=seeds, **arguments
        )
        self._vector = _WithGymnasiumsInfo(pool, name, velocity.TASKS.get(self._source.given))
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return pool.reset()

    def _restart(self, which: np.ndarray) -> None:
        observation, info = self._vector.reset(np.flatnonzero(which).astype(np.int32))
        self._latest.append(Batched(observation, info, info["env_id"]))
        for leaf, part in zip(self.step_buffer.spaces.observation, self.step_buffer.current.parts, strict=True):
            part[info["env_id"]] = leaf.pick(observation, batch=(int(which.sum()),))


class PooledEnvironment(Environment):
    takes_workers = follows_seed = True

    def _inspect(self) -> None:
        arguments = dict(self.source.arguments)
        if arguments.get("max_episode_steps") is not None or self.cap:
            # The pool's own limit gives way, and `cap` truncates.
            self.cap = min(filter(None, (self.cap, episode_limit(arguments, None))), default=None)
            arguments["max_episode_steps"] = _NO_LIMIT
        else:
            arguments.pop("max_episode_steps", None)
        self.source = dataclasses.replace(self.source, arguments=arguments)
        name, arguments = _task(self.source)
        try:
            spec = import_extra("envpool", "envpool").make_spec(name, **arguments)
        except (TypeError, ValueError) as error:
            raise TetherError(f"EnvPool's {name} does not take these arguments: {error}") from error
        self._pool_time_limit = spec.config.max_episode_steps
        # EnvPool gives its float32 boxes float64 bounds, and Gymnasium warns of each.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            self.spaces = describe(spec.gymnasium_observation_space, spec.gymnasium_action_space)

    def _own_time_limit(self) -> int | None:
        return self._pool_time_limit if self._pool_time_limit < _NO_LIMIT else None

    def check_costs(self) -> None:
        try:
            super().check_costs()
        except TetherError as error:
            if isinstance(error, RunFailed) or not re.search(r"needs info\[|There is no '", str(error)):
                raise
            raise TetherError(
                f"{error}\nEnvPool's info lacks some of the keys that Gymnasium's has. "
                'For one of those, use simulator="gymnasium".'
            ) from error

    def _simulator(self, num_envs: int, workers: int) -> EnvPool:
        return EnvPool(self.source, *self._step_buffer(num_envs), self.cap, threads=workers + 1)
