"""Steps plain Gymnasium environments one after another: a whole batch, or one process's share of it."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tether.envs.adapters.recovery import EpisodeLost, RecoveringInstance
from tether.envs.calls import close, mask_method, refuse_late_mask, require_distinct, split_reset, split_step
from tether.envs.costs import CostReader, Step, WrapperAttributes, to_float
from tether.envs.randomised import randomised_layers
from tether.envs.step_buffer import RawOutput, StepBuffer
from tether.errors import TetherError, user_code_error
from tether.spaces import TRUE_STATE, Observation, nest

# The advice that ends the message of an exception from the simulator.
REPLACE_FAILED_ADVICE = (
    "\n\nIf the simulator fails only now and then, --replace-failed (replace_failed=True) replaces an environment "
    "that fails, and continues. A run that has a folder carries on with: tether resume RUN --replace-failed"
)


class SerialSimulator:
    """A `Simulator` that steps its environments in a Python loop.

    Args:
        step_buffer: The arrays of actions and results, with a row for each environment of the whole batch.
        start: The row of the step buffer that belongs to the first of `envs`.
        borrowed: How many of `envs`, from the first, belong to the caller. `close` leaves those open.
    """

    replayable = True
    seeds_every_episode = True
    resets_on_next_step = False

    def __init__(
        self,
        envs: Sequence[Any],
        step_buffer: StepBuffer,
        costs: CostReader,
        max_episode_steps: int | None,
        start: int = 0,
        borrowed: int = 1,
    ) -> None:
        require_distinct(envs)
        self.step_buffer = step_buffer
        self.costs = costs
        self.busy: str | int = start  # the row being stepped, for the warning about a stuck call
        self._max_episode_steps = max_episode_steps
        self._owned_envs = envs[borrowed:]
        self._rows = slice(start, start + len(envs))
        self._simple_shape = self._simple_observation_shape()
        # Each of these dictionaries is keyed by the environment's row in the step buffer.
        self._envs = dict(enumerate(envs, start))
        self._recovering = {
            env_index: env for env_index, env in self._envs.items() if isinstance(env, RecoveringInstance)
        }
        self._attributes = {env_index: WrapperAttributes.of(env) for env_index, env in self._envs.items()}
        self._mask_methods = {}
        if step_buffer.spaces.masked:
            self._mask_methods = {env_index: mask_method(env) for env_index, env in self._envs.items()}
        self._previous_observations: dict[int, Any] = {}  # kept only if a cost reads `obs`
        self._previous_actions: dict[int, Any] = {}
        self._latest_outputs: dict[int, tuple[Any, Mapping]] = {}

    def _simple_observation_shape(self) -> tuple[int, ...] | None:
        """Return the observation's shape if it is one array that only needs copying, as most are. Otherwise None."""
        spaces = self.step_buffer.spaces
        leaf = spaces.observation[0]
        is_one_box = len(spaces.observation) == 1 and leaf.kind == "box" and not leaf.path
        if is_one_box and not spaces.masked and "obs" not in self.costs.needs:
            return leaf.shape
        return None

    def returned(self, env_index: int, with_info: bool) -> RawOutput:
        observation, info = self._latest_outputs[env_index]
        return RawOutput(observation, dict(info) if with_info else {})

    def reset(self) -> None:
        for env_index in self._envs:
            if self.step_buffer.active[env_index]:
                self._start_episode(env_index)
        self._count_recoveries()

    def step(self) -> None:
        step_buffer = self.step_buffer
        step_buffer.terminated[self._rows] = False
        step_buffer.truncated[self._rows] = False
        step_buffer.real[self._rows] = step_buffer.active[self._rows]
        active = step_buffer.active.tolist()
        ended = self._step_active_envs(active)
        if ended:
            step_buffer.drop_placeholders(ended)
        stepped = self._rows if all(active) else [env_index for env_index in self._envs if active[env_index]]
        step_buffer.carry_over(stepped)
        for env_index in ended:
            if not step_buffer.lost[env_index]:
                step_buffer.episode[env_index] += 1
                step_buffer.attempt[env_index] = 0
            self._start_episode(env_index)
        self._count_recoveries()

    def _step_active_envs(self, active: list[bool]) -> list[int]:
        """Step each active environment, write its transition, and return the rows whose episode ended or failed.

        This is the innermost loop of training, so it looks up attributes beforehand and makes few calls.
        """
        step_buffer = self.step_buffer
        action_leaves = step_buffer.spaces.actions.leaves
        is_nested = bool(action_leaves[0].path)
        # An environment may keep or change its action, so it gets one copy and the costs get another.
        actions = [array.copy() for array in step_buffer.actions]
        cost_actions = [array.copy() for array in actions] if self.costs.needs else actions
        flat_actions = actions[0]
        has_costs = bool(self.costs.costs)
        max_episode_steps = self._max_episode_steps
        episode_steps = step_buffer.episode_step.tolist()
        rewards = step_buffer.rewards_and_costs[:, 0]
        simple_shape = self._simple_shape
        simple_observations = step_buffer.next_observation.parts[0]

        ended = []
        for env_index, env in self._envs.items():
            if not active[env_index]:
                continue
            self.busy = env_index
            result = None
            try:
                action = _nested_row(action_leaves, actions, env_index) if is_nested else flat_actions[env_index]
                result = env.step(action)
                observation, reward, terminated, truncated, info = split_step(result)
                self._latest_outputs[env_index] = observation, info
                rewards[env_index] = to_float(reward, "the reward")
                truncated = truncated or episode_steps[env_index] == max_episode_steps
                is_last = terminated or truncated
                if is_last:
                    step_buffer.terminated[env_index] = terminated
                    step_buffer.truncated[env_index] = truncated
                    ended.append(env_index)
                if has_costs:
                    action = (
                        _nested_row(action_leaves, cost_actions, env_index) if is_nested else cost_actions[0][env_index]
                    )
                    self._read_costs(env_index, action, info, observation, rewards[env_index], terminated, truncated)
                is_simple = type(observation) is np.ndarray and observation.shape == simple_shape
                if is_simple and observation.dtype.kind == "f" and "action_mask" not in info:
                    simple_observations[env_index] = observation
                else:
                    self._write(step_buffer.next_observation, env_index, observation, info, is_last, terminated)
            except EpisodeLost:
                step_buffer.lose(env_index)
                ended.append(env_index)
            except (Exception, SystemExit) as error:
                where = f"environment {env_index} failed at step {episode_steps[env_index]} of an episode"
                # Replacing the environment helps only if the error came from its own step.
                advice = REPLACE_FAILED_ADVICE if result is None else ""
                raise user_code_error(where, error, advice) from error
        return ended

    def close(self) -> None:
        for env in self._owned_envs:
            close(env)

    def _count_recoveries(self) -> None:
        for env_index, env in self._recovering.items():
            self.step_buffer.failures[env_index, 0] += env.recoveries  # column 1 counts the episodes that were lost
            env.recoveries = 0

    def _read_costs(
        self, env_index: int, action: Any, info: Mapping, next_obs: Any, reward: Any, terminated: Any, truncated: Any
    ) -> None:
        obs = self._previous_observations.get(env_index)
        previous_action = self._previous_actions.get(env_index, action)
        self._previous_actions[env_index] = action
        env = self._attributes[env_index]
        # The fields are given by position, because keywords are slower, and this runs at every step.
        step = Step(obs, action, info, next_obs, previous_action, float(reward), bool(terminated), bool(truncated), env)
        self.costs.read(self.step_buffer, env_index, step)

    def _start_episode(self, env_index: int) -> None:
        step_buffer = self.step_buffer
        self._previous_actions.pop(env_index, None)
        self.busy = env_index
        for layer in randomised_layers(self._envs[env_index]):
            layer.favours_ends = bool(step_buffer.is_training[0])
        try:
            observation, info = split_reset(self._envs[env_index].reset(seed=step_buffer.episode_seed(env_index)))
            self._latest_outputs[env_index] = observation, info
            self._write(step_buffer.current, env_index, observation, info, is_last=False, terminated=False)
        except EpisodeLost:
            # The reset failed twice, so try again with another seed. `count_loss` raises after too many attempts.
            step_buffer.count_loss(env_index)
            self._start_episode(env_index)
        except (Exception, SystemExit) as error:
            raise user_code_error(f"environment {env_index} failed in reset", error, REPLACE_FAILED_ADVICE) from error

    def _write(
        self, into: Observation, env_index: int, observation: Any, info: Mapping, is_last: bool, terminated: bool
    ) -> None:
        """Write an observation of any space, and its action mask, to one row of the step buffer."""
        spaces = self.step_buffer.spaces
        for leaf, part in zip(spaces.observation, into.parts, strict=True):
            if leaf.key == TRUE_STATE:
                part[env_index] = [info[name] for name in leaf.names]
            else:
                part[env_index] = leaf.pick_last(observation, terminated) if is_last else leaf.pick(observation)
        if "obs" in self.costs.needs:
            # The environment may write over its observation in the next step, before the cost reads it.
            is_array = type(observation) is np.ndarray
            self._previous_observations[env_index] = np.copy(observation) if is_array else copy.deepcopy(observation)
        if spaces.masked:
            into.mask[env_index] = self._flat_mask(env_index, info, is_last, terminated)
        elif "action_mask" in info:
            refuse_late_mask(spaces, info)

    def _flat_mask(self, env_index: int, info: Mapping, is_last: bool, terminated: bool) -> Any:
        """Return the action mask, or True, which allows every action, if the episode has ended without one."""
        if terminated:
            return True
        mask = info.get("action_mask")
        method = self._mask_methods[env_index]
        if mask is None and method:
            mask = method()
        if mask is not None:
            return self.step_buffer.spaces.actions.flatten_mask(mask)
        if not is_last:
            raise TetherError('info["action_mask"] is missing. Give it at every reset and step.')
        return True


def _nested_row(leaves: Any, arrays: Sequence[np.ndarray], env_index: int) -> Any:
    return nest(leaves, [array[env_index] for array in arrays])
