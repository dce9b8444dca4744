"""Steps a Gymnasium vector environment, and gives the same transitions in each of its three autoreset modes.

- `SAME_STEP`: the step that ends an episode also resets, and puts the last observation and info inside its own info.
- `NEXT_STEP`: the step after the end only resets. This filler step is not a transition, and is marked as not `real`.
- `DISABLED`: the caller resets. Tether does that in `NEXT_STEP` mode too, where it can, to avoid the filler step.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from tether.envs.adapters.vector_info import InfoRow, patch_info_merging, restore_info_merging
from tether.envs.adapters.vector_members import Members, OverwriteDetector
from tether.envs.calls import mask_method, refuse_late_mask, split_reset, split_step
from tether.envs.costs import CostReader, Step, WrapperAttributes
from tether.envs.step_buffer import RawOutput, StepBuffer
from tether.errors import TetherError, user_code_error
from tether.spaces import Observation, nest

_FAILURE_ADVICE = (
    "\n\nIf it fails only now and then, give a class or a function that makes one environment, with --replace-failed. "
    "A run that has a folder carries on with: tether resume RUN"
)


class VectorOutput(NamedTuple):
    observation: Any
    info: Mapping
    env_indices: np.ndarray  # the environment to which each row belongs, or -1 for a row to ignore


def autoreset_mode(vector: Any) -> AutoresetMode:
    declared = getattr(vector.unwrapped, "autoreset_mode", None)
    return AutoresetMode(declared or vector.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))


def takes_filler_steps(vector: Any) -> bool:
    """Whether some environments spend a step on their reset while the others continue."""
    return autoreset_mode(vector) == AutoresetMode.NEXT_STEP and not _can_reset_some(vector)


def _can_reset_some(vector: Any) -> bool:
    """Whether the `reset_mask` option can reset only the environments that ended, and so avoid the filler step.

    Without shared memory, Gymnasium's asynchronous workers would still take a filler step. A wrapper or a natively
    vectorised environment may not know the option.
    """
    if type(vector) is SyncVectorEnv:
        return True
    if type(vector) is AsyncVectorEnv and vector.shared_memory:
        return True
    return autoreset_mode(vector) == AutoresetMode.DISABLED


def mask_reader(vector: Any) -> Callable[[np.ndarray], Sequence] | None:
    """Return a function that calls the environments' `action_masks` methods, or None if they have none.

    The function takes a flag for each environment, which says whether its mask is needed. It skips the others if the
    vector allows that.
    """
    layer = vector
    while not hasattr(layer, "action_masks") and layer is not layer.unwrapped:
        layer = layer.env
    if hasattr(layer, "action_masks"):
        return lambda needed: layer.action_masks()
    if isinstance(layer, AsyncVectorEnv) and all(layer.call("has_wrapper_attr", "action_masks")):
        return lambda needed: layer.call("action_masks")
    if isinstance(layer, SyncVectorEnv):
        methods: list[Any] = [mask_method(env) for env in layer.envs]
        if all(methods):
            return lambda needed: [method() if flag else None for method, flag in zip(methods, needed, strict=True)]
    return None


class VectorSimulator:
    """A `Simulator` that steps a vector environment which the user made."""

    replayable = False
    busy: str | int = "the vector environment"
    # The output of the latest full step or reset, followed by that of any partial reset since.
    _latest_outputs: list[VectorOutput]
    _previous_actions: Sequence[np.ndarray] = ()
    _overwrite_detector: OverwriteDetector | None = None

    def __init__(
        self,
        vector: Any,
        step_buffer: StepBuffer,
        costs: CostReader,
        max_episode_steps: int | None,
        members: Members,
        overwrite_detector: OverwriteDetector | None,
    ) -> None:
        if max_episode_steps and not _can_reset_some(vector):
            raise TetherError(
                "this vector environment cannot reset one environment alone, so set the time limit where you make it."
            )
        self.step_buffer = step_buffer
        self.costs = costs
        self._vector = vector
        self._max_episode_steps = max_episode_steps
        self._watching: Callable[[], contextlib.AbstractContextManager] = members.watching
        self._overwrite_detector = overwrite_detector
        self._may_stack_frames = members.observation_space != vector.single_observation_space
        self._read_masks = mask_reader(vector)
        self._resets_on_same_step = autoreset_mode(vector) == AutoresetMode.SAME_STEP
        self.resets_on_next_step = takes_filler_steps(vector)
        # The environments whose next step will be a filler step.
        self._awaiting_reset = np.zeros(step_buffer.num_envs, bool)
        self._takes_one_seed = not isinstance(vector.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        self.seeds_every_episode = not (self._takes_one_seed or self._resets_on_same_step or self.resets_on_next_step)
        patch_info_merging(vector.unwrapped)

    def returned(self, env_index: int, with_info: bool) -> RawOutput:
        output = next(output for output in reversed(self._latest_outputs) if env_index in output.env_indices)
        row = output.env_indices.tolist().index(env_index)
        leaves = self.step_buffer.spaces.observation
        parts = [leaf.pick(output.observation, batch=(len(output.env_indices),))[row] for leaf in leaves]
        info = InfoRow(output.info, row).to_dict() if with_info else {}
        info.pop("final_obs", None)
        info.pop("final_info", None)
        return RawOutput(nest(leaves, parts), info)

    def reset(self) -> None:
        num_envs = self.step_buffer.num_envs
        try:
            self._awaiting_reset[:] = False
            with self._watching():
                observation, info = self._reset_all()
            self._latest_outputs = [VectorOutput(observation=observation, info=info, env_indices=np.arange(num_envs))]
            self._write(self.step_buffer.current, np.ones(num_envs, bool), observation, info)
        except Exception as error:
            raise user_code_error("the vector environment failed in reset", error) from error

    def step(self) -> None:
        try:
            with self._watching():
                self._step()
        except (EOFError, ConnectionError) as error:
            raise user_code_error("the vector environment failed", TetherError("one of its workers died.")) from error
        except Exception as error:
            raise user_code_error("the vector environment failed in step", error, _FAILURE_ADVICE) from error

    def close(self) -> None:
        restore_info_merging(self._vector.unwrapped)

    def _step(self) -> None:
        step_buffer = self.step_buffer
        actions = nest(step_buffer.spaces.actions.leaves, [array.copy() for array in step_buffer.actions])
        observation, reward, terminated, truncated, info = split_step(self._vector.step(actions))
        self._latest_outputs = [VectorOutput(observation, info, env_indices=np.arange(step_buffer.num_envs))]
        step_buffer.real[:] = ~self._awaiting_reset
        step_buffer.rewards_and_costs[:, 0] = reward
        step_buffer.terminated[:] = terminated
        step_buffer.truncated[:] = truncated
        already_reset = (step_buffer.terminated | step_buffer.truncated) & self._resets_on_same_step
        if self._max_episode_steps:
            step_buffer.truncated |= step_buffer.episode_step == self._max_episode_steps
        ended = step_buffer.terminated | step_buffer.truncated
        is_terminal = step_buffer.terminated & ~already_reset
        self._write(step_buffer.next_observation, slice(None), observation, info, is_terminal)
        if self._overwrite_detector:
            self._overwrite_detector.record_step(step_buffer.current.parts, step_buffer.next_observation.parts)
        if self.costs.costs:
            self._read_costs(info, already_reset)
        if np.count_nonzero(ended):
            self._end_episodes(ended, already_reset, info)
        else:
            step_buffer.carry_over(slice(None))
            self._awaiting_reset[:] = False

    def _end_episodes(self, ended: np.ndarray, already_reset: np.ndarray, info: Mapping) -> None:
        step_buffer = self.step_buffer
        needs_reset = ended & ~already_reset
        step_buffer.drop_placeholders(needs_reset)
        step_buffer.carry_over(slice(None))
        for env_index in np.flatnonzero(already_reset):
            self._write_final_observation(env_index, info)
        step_buffer.drop_placeholders(already_reset)
        step_buffer.episode += ended
        if self.resets_on_next_step:
            self._awaiting_reset = needs_reset
            if step_buffer.spaces.masked:
                # Allow every action, because the controller still has to choose one for the filler step.
                step_buffer.current.mask[needs_reset] = True
        elif needs_reset.any():
            self._reset_some(needs_reset)

    def _write_final_observation(self, env_index: Any, info: Mapping) -> None:
        """After a same-step reset, take `next_observation` from the info, since the vector returned the new start."""
        step_buffer = self.step_buffer
        next_observation = step_buffer.next_observation
        for leaf, part in zip(step_buffer.spaces.observation, next_observation.parts, strict=True):
            part[env_index] = leaf.pick_last(info["final_obs"][env_index], step_buffer.terminated[env_index])
        if self._overwrite_detector:
            self._overwrite_detector.record_episode_end(
                last=_row(next_observation.parts, env_index),
                next_first=_row(step_buffer.current.parts, env_index),
                may_stack_frames=self._may_stack_frames,
            )
        if step_buffer.spaces.masked:
            final_info = InfoRow(info["final_info"], env_index)
            next_observation.mask[env_index] = self._flat_mask(final_info.get("action_mask"))

    def _read_costs(self, info: Mapping, already_reset: np.ndarray) -> None:
        step_buffer = self.step_buffer
        spaces = step_buffer.spaces
        actions = [array.copy() for array in step_buffer.actions]
        previous_actions = self._previous_actions
        self._previous_actions = actions
        # One call fetches an attribute from all the environments, so it is made only once in a step.
        get_attribute = functools.cache(lambda name: self._vector.unwrapped.get_attr(name))
        for env_index in np.flatnonzero(step_buffer.real):
            obs = action = next_obs = previous_action = None
            if self.costs.needs:
                obs = nest(spaces.observation, _row(step_buffer.current.parts, env_index))
                action = nest(spaces.actions.leaves, _row(actions, env_index))
                if already_reset[env_index]:
                    next_obs = info["final_obs"][env_index]
                else:
                    next_obs = nest(spaces.observation, _row(step_buffer.next_observation.parts, env_index))
                if step_buffer.episode_step[env_index] > 1:
                    previous_action = nest(spaces.actions.leaves, _row(previous_actions, env_index))
                else:
                    previous_action = action
            step_info = InfoRow(info["final_info"] if already_reset[env_index] else info, env_index)
            reward = step_buffer.rewards_and_costs[env_index, 0]
            terminated = bool(step_buffer.terminated[env_index])
            truncated = bool(step_buffer.truncated[env_index])
            env = WrapperAttributes(lambda name, row=env_index: get_attribute(name)[row])  # type: ignore[misc]
            # The fields are given by position, because keywords are slower, and this runs at every step.
            step = Step(obs, action, step_info, next_obs, previous_action, reward, terminated, truncated, env)
            self.costs.read(step_buffer, env_index, step)

    def _reset_all(self) -> tuple[Any, Mapping]:
        seeds = [self.step_buffer.episode_seed(env_index) for env_index in range(self.step_buffer.num_envs)]
        return split_reset(self._vector.reset(seed=seeds[0] if self._takes_one_seed else seeds))

    def _reset_some(self, reset_mask: np.ndarray) -> None:
        step_buffer = self.step_buffer
        seeds = None
        if not self._takes_one_seed:
            seeds = [step_buffer.episode_seed(env_index) if flag else None for env_index, flag in enumerate(reset_mask)]
        observation, info = self._vector.reset(seed=seeds, options={"reset_mask": reset_mask.copy()})
        env_indices = np.where(reset_mask, np.arange(step_buffer.num_envs), -1)
        self._latest_outputs.append(VectorOutput(observation=observation, info=info, env_indices=env_indices))
        self._write(step_buffer.current, reset_mask, observation, info)

    def _write(self, into: Observation, rows: Any, observation: Any, info: Mapping, is_terminal: Any = False) -> None:
        """Write some rows of the vector's observation, and their action masks, to the step buffer."""
        spaces = self.step_buffer.spaces
        num_envs = self.step_buffer.num_envs
        for leaf, part in zip(spaces.observation, into.parts, strict=True):
            part[rows] = leaf.pick(observation, batch=(num_envs,))[rows]
        if not spaces.masked:
            refuse_late_mask(spaces, info)
            return
        masks = None
        if self._read_masks and "action_mask" not in info:
            # An environment may be unable to give a mask in a terminal state.
            masks = self._read_masks(~np.broadcast_to(is_terminal, num_envs))
        for env_index in np.arange(num_envs)[rows]:
            mask = InfoRow(info, env_index).get("action_mask") if masks is None else masks[env_index]
            into.mask[env_index] = self._flat_mask(mask)

    def _flat_mask(self, mask: Any) -> Any:
        """Return the mask as one row, or True, which allows every action, if there is none."""
        return True if mask is None else self.step_buffer.spaces.actions.flatten_mask(mask)


def _row(arrays: Sequence[np.ndarray], env_index: Any) -> list[Any]:
    return [array[env_index] for array in arrays]
