"""Adapts EnvPool's compiled simulators. A pool is EnvPool's vector of environments."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from tether.envs import velocity
from tether.envs.adapters.divergence import DivergenceLog
from tether.envs.adapters.vector_simulator import VectorOutput, VectorSimulator
from tether.envs.costs import CostReader
from tether.envs.environment import Environment
from tether.envs.gymnasium_spaces import describe
from tether.envs.source import Source, episode_limit
from tether.envs.step_buffer import StepBuffer
from tether.errors import RunFailed, TetherError, did_you_mean, import_extra

# For each task, Gymnasium's info keys for the parts of the reward, and EnvPool's keys for the same values.
_ENVPOOL_INFO_KEYS = {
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
# The largest 32-bit integer, which stands for no time limit.
_NO_TIME_LIMIT = 2**31 - 1


def _task_and_arguments(source: Source) -> tuple[str, dict[str, Any]]:
    if not isinstance(source.given, str) or source.file:
        raise TetherError('EnvPool runs only its own tasks, by id. Use simulator="gymnasium" for this environment.')
    velocity_task = velocity.TASKS.get(source.given)
    task_id = velocity_task.robot if velocity_task else source.given
    known_ids = import_extra("envpool", "envpool").list_all_envs()
    if task_id not in known_ids:
        raise TetherError(f"EnvPool has no task {task_id!r}.{did_you_mean(task_id, known_ids)}")
    arguments = dict(source.arguments)
    if task_id == "Humanoid-v4":
        # Without this, the contact forces differ from Gymnasium's.
        arguments.setdefault("post_constraint", True)
    return task_id, arguments


class _PoolWithGymnasiumInfo:
    """A pool whose info also has Gymnasium's keys, and the `cost` of a velocity task."""

    def __init__(self, pool: Any, task_id: str, velocity_task: velocity.Task | None) -> None:
        self._pool = pool
        self._envpool_keys = _ENVPOOL_INFO_KEYS.get(task_id, {})
        self._velocity_task = velocity_task
        self.reset = pool.reset
        self.close = pool.close

    def step(self, actions: Any) -> tuple:
        observation, reward, terminated, truncated, info = self._pool.step(actions)
        for gymnasium_key, envpool_key in self._envpool_keys.items():
            if envpool_key in info:
                info[gymnasium_key] = info[envpool_key]
        if self._velocity_task:
            info = {**info, "cost": self._velocity_task.cost(info)}
        return observation, reward, terminated, truncated, info


class EnvPoolSimulator(VectorSimulator):
    """A simulator that steps a pool as a vector environment. It makes a new pool at each `reset`."""

    seeds_every_episode = False
    resets_on_next_step = False
    _resets_on_same_step = False

    def __init__(
        self, source: Source, step_buffer: StepBuffer, costs: CostReader, max_episode_steps: int | None, threads: int
    ) -> None:
        self.step_buffer = step_buffer
        self.costs = costs
        self._max_episode_steps = max_episode_steps
        self._source = source
        self._threads = threads
        self._vector = None
        self._awaiting_reset = np.zeros(step_buffer.num_envs, bool)
        self._watching = DivergenceLog().watching
        self._latest_outputs = []

    def lacks_key_of_a_cost(self) -> bool:
        if not self._latest_outputs:
            return False
        info = self._latest_outputs[0].info  # the step's own; later entries are from resets
        return any(key not in info for cost in self.costs.costs for key in cost.keys)

    def close(self) -> None:
        if self._vector is not None:
            self._vector.close()

    def _reset_all(self) -> tuple[Any, Mapping]:
        # A pool takes seeds only when it is made.
        self.close()
        task_id, arguments = _task_and_arguments(self._source)
        seeds = [self.step_buffer.episode_seed(env_index) for env_index in range(self.step_buffer.num_envs)]
        pool = import_extra("envpool", "envpool").make_gymnasium(
            task_id, num_envs=len(seeds), num_threads=self._threads, seed=seeds, **arguments
        )
        self._vector = _PoolWithGymnasiumInfo(pool, task_id, velocity.TASKS.get(self._source.given))
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return pool.reset()

    def _reset_some(self, reset_mask: np.ndarray) -> None:
        observation, info = self._vector.reset(np.flatnonzero(reset_mask).astype(np.int32))
        # The pool returns rows only for the environments that it has reset.
        env_indices = info["env_id"]
        self._latest_outputs.append(VectorOutput(observation=observation, info=info, env_indices=env_indices))
        for leaf, part in zip(self.step_buffer.spaces.observation, self.step_buffer.current.parts, strict=True):
            part[env_indices] = leaf.pick(observation, batch=(len(env_indices),))


class EnvPoolEnvironment(Environment):
    """The adapter for an EnvPool task. Its workers are the pool's threads."""

    takes_workers = True
    follows_seed = True
    _latest_simulator: EnvPoolSimulator | None = None

    def _inspect(self) -> None:
        self._take_over_time_limit()
        task_id, arguments = _task_and_arguments(self.source)
        try:
            spec = import_extra("envpool", "envpool").make_spec(task_id, **arguments)
        except (TypeError, ValueError) as error:
            raise TetherError(f"EnvPool's {task_id} does not take these arguments: {error}") from error
        self._pool_time_limit = spec.config.max_episode_steps
        # EnvPool gives its float32 boxes float64 bounds, and Gymnasium warns about each of them.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            self.spaces = describe(spec.gymnasium_observation_space, spec.gymnasium_action_space)

    def _take_over_time_limit(self) -> None:
        """If the user set a time limit, lift the pool's own, so that only `EnvPoolSimulator` truncates episodes."""
        arguments = dict(self.source.arguments)
        if arguments.get("max_episode_steps") is not None or self.step_limit:
            time_limits = [limit for limit in (self.step_limit, episode_limit(arguments, None)) if limit]
            self.step_limit = min(time_limits, default=None)
            arguments["max_episode_steps"] = _NO_TIME_LIMIT
        else:
            arguments.pop("max_episode_steps", None)
        self.source = dataclasses.replace(self.source, arguments=arguments)

    def _own_time_limit(self) -> int | None:
        return self._pool_time_limit if self._pool_time_limit < _NO_TIME_LIMIT else None

    def check_costs(self) -> None:
        """Also explain that EnvPool may be the reason why an info key is missing."""
        try:
            super().check_costs()
        except RunFailed:
            raise
        except TetherError as error:
            if self._latest_simulator is None or not self._latest_simulator.lacks_key_of_a_cost():
                raise
            raise TetherError(
                f"{error}\nEnvPool's info lacks some of the keys that Gymnasium's has. "
                'To use one of those keys, set simulator="gymnasium".'
            ) from error

    def _simulator(self, num_envs: int, workers: int) -> EnvPoolSimulator:
        step_buffer, cost_reader = self._step_buffer(num_envs)
        self._latest_simulator = EnvPoolSimulator(
            self.source, step_buffer, cost_reader, self.step_limit, threads=workers + 1
        )
        return self._latest_simulator
