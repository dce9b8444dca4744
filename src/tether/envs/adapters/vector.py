"""Adapts a ready vector environment, and hides its way of resetting."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from tether.envs.adapters.foreign_vectors import Baselines
from tether.envs.adapters.vector_members import LastObservations, Members
from tether.envs.calls import mask_method, named_layers, refuse_late_mask, split_reset, split_step
from tether.envs.checks.coexistence import tramples
from tether.envs.checks.concerns import Concern, failed_check
from tether.envs.costs import Attributes, CostReader, Step
from tether.envs.environment import Environment
from tether.envs.step_buffer import RawOutput, StepBuffer
from tether.errors import RunFailed, TetherError, user_code_error
from tether.spaces import Observation, nest

_ENTANGLED = (
    "the vector environment's copies share one simulator or generator, so that a step or a reset of one changes "
    "another, and what is learned may be wrong. Give a class or a function that makes one copy."
)
_OVERWRITTEN = (
    "the environment seems to use one {} for its steps and its reset. This vector resets it in another process "
    "before an episode's last step is sent, so that step is lost. Return a new one each time, or give a class or a "
    "function that makes one copy."
)
_CURE = (
    "\n\nIf it fails only now and then, give a class or a function that makes one copy, with --replace-failed. "
    "A run that has a folder carries on with: tether resume RUN"
)


class Batched(NamedTuple):
    """What one call of a vector gave. `num_envs` says to which copy each row belongs, or has -1 for none."""

    observation: Any
    info: Mapping
    num_envs: np.ndarray


class InfoRow(Mapping):
    """One copy's view of a vector's info, which holds an array for each key and says in `_key` who gave it."""

    def __init__(self, info: Mapping, index: int | np.integer) -> None:
        self._info, self._index = info, index

    def __getitem__(self, key: str) -> Any:
        given = self._info.get(f"_{key}")
        if given is not None and not given[self._index]:
            raise KeyError(key)
        value = self._info[key]
        if isinstance(value, Mapping):
            return InfoRow(value, self._index)
        return value[self._index] if isinstance(value, list | tuple) or np.ndim(value) else value

    def __iter__(self) -> Iterator[str]:
        return (key for key in self._info if not str(key).startswith("_") and key in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _plain(row: Mapping) -> dict:
    return {key: _plain(value) if isinstance(value, InfoRow) else value for key, value in row.items()}


def _mask_source(vector: Any) -> Callable[[np.ndarray], Sequence] | None:
    """What calls the environment's `action_masks` methods: for the copies that it is told, where it can choose."""
    layer = vector
    while not hasattr(layer, "action_masks") and layer is not layer.unwrapped:
        layer = layer.env
    if hasattr(layer, "action_masks"):
        return lambda wanted: layer.action_masks()
    if isinstance(layer, AsyncVectorEnv) and all(layer.call("has_wrapper_attr", "action_masks")):
        return lambda wanted: layer.call("action_masks")
    methods: list[Any] = [mask_method(env) for env in layer.envs] if isinstance(layer, SyncVectorEnv) else [None]
    if all(methods):
        return lambda wanted: [method() if want else None for method, want in zip(methods, wanted, strict=True)]
    return None


def _mode(vector: Any) -> AutoresetMode:
    own = getattr(vector.unwrapped, "autoreset_mode", None)
    return AutoresetMode(own or vector.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))


def _resets_singly(vector: Any) -> bool:
    """Resetting just the copies that ended avoids the filler step. Without shared memory, Gymnasium's asynchronous
    workers would still make one, and a wrapper or a native vector may not know the option.
    """
    plain = type(vector) is SyncVectorEnv or (type(vector) is AsyncVectorEnv and vector.shared_memory)
    return plain or _mode(vector) == AutoresetMode.DISABLED


def _drifts(vector: Any) -> bool:
    """Whether some copies spend steps on resetting while the others go on."""
    return _mode(vector) == AutoresetMode.NEXT_STEP and not _resets_singly(vector)


def _row(arrays: Sequence[np.ndarray], index: Any) -> list[Any]:
    return [array[index] for array in arrays]


class Vector:
    replayable = False
    busy: str | int = "the vector environment"
    _last_actions: Sequence[np.ndarray] = ()
    _last_observations: LastObservations | None = None

    def __init__(
        self,
        vector: Any,
        step_buffer: StepBuffer,
        costs: CostReader,
        cap: int | None,
        members: Members,
        last_observations: LastObservations | None,
    ) -> None:
        self.step_buffer, self.costs, self._vector, self._cap = step_buffer, costs, vector, cap
        self._watched: Callable[[], contextlib.AbstractContextManager] = members.watched
        self._last_observations = last_observations
        self._stacked = members.observation_space != vector.single_observation_space
        self._same_step, self.resets_on_next_step = _mode(vector) == AutoresetMode.SAME_STEP, _drifts(vector)
        if cap and not _resets_singly(vector):
            raise TetherError("this vector environment cannot reset one copy, so set the time limit where you make it.")
        self._resetting, self._masks = np.zeros(step_buffer.num_envs, bool), _mask_source(vector)
        self.one_generator = not isinstance(vector.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        self.seeds_every_episode = not (self.one_generator or self._same_step or self.resets_on_next_step)
        self._keep_infos_whole(vector.unwrapped)

    def returned(self, copy: int, with_info: bool) -> RawOutput:
        observation, info, num_envs = next(batched for batched in reversed(self._latest) if copy in batched.num_envs)
        row = num_envs.tolist().index(copy)
        leaves = self.step_buffer.spaces.observation
        parts = [leaf.pick(observation, batch=(len(num_envs),))[row] for leaf in leaves]
        own = _plain(InfoRow(info, row)) if with_info else {}
        return RawOutput(nest(leaves, parts), {key: own[key] for key in own if key not in ("final_obs", "final_info")})

    def reset(self) -> None:
        try:
            self._resetting[:] = False
            with self._watched():
                observation, info = self._reset_all()
            self._latest = [Batched(observation, info, np.arange(self.step_buffer.num_envs))]
            self._write(self.step_buffer.current, np.ones(self.step_buffer.num_envs, bool), observation, info)
        except Exception as error:
            raise user_code_error("the vector environment failed in reset", error) from error

    def step(self) -> None:
        try:
            with self._watched():
                self._step()
        except (EOFError, ConnectionError) as error:
            raise user_code_error("the vector environment failed", TetherError("one of its workers died.")) from error
        except Exception as error:
            raise user_code_error("the vector environment failed in step", error, _CURE) from error

    def close(self) -> None:
        vars(self._vector.unwrapped).pop("_add_info", None)

    def _step(self) -> None:
        step_buffer, spaces = self.step_buffer, self.step_buffer.spaces
        actions = [array.copy() for array in step_buffer.actions]
        observation, reward, terminated, truncated, info = split_step(
            self._vector.step(nest(spaces.actions.leaves, actions))
        )
        self._latest = [Batched(observation, info, np.arange(step_buffer.num_envs))]
        step_buffer.real[:] = ~self._resetting
        step_buffer.rewards_and_costs[:, 0], step_buffer.terminated[:], step_buffer.truncated[:] = (
            reward,
            terminated,
            truncated,
        )
        reset_already = (step_buffer.terminated | step_buffer.truncated) & self._same_step
        if self._cap:
            step_buffer.truncated |= step_buffer.episode_step == self._cap
        ended = step_buffer.terminated | step_buffer.truncated
        self._write(
            step_buffer.next_observation, slice(None), observation, info, dead=step_buffer.terminated & ~reset_already
        )
        if self._last_observations:
            self._last_observations.note_step(step_buffer.current.parts, step_buffer.next_observation.parts)
        if self.costs.costs:
            self._read_costs([array.copy() for array in step_buffer.actions], info, reset_already)
        if not np.count_nonzero(ended):
            step_buffer.carry_over(slice(None))
            self._resetting[:] = False
            return
        step_buffer.drop_placeholders(ended & ~reset_already)
        step_buffer.carry_over(slice(None))
        for index in np.flatnonzero(reset_already):
            for leaf, part in zip(spaces.observation, step_buffer.next_observation.parts, strict=True):
                part[index] = leaf.pick_last(info["final_obs"][index], step_buffer.terminated[index])
            if self._last_observations:
                last, first = _row(step_buffer.next_observation.parts, index), _row(step_buffer.current.parts, index)
                self._last_observations.note_end(last, first, self._stacked)
            if spaces.masked:
                step_buffer.next_observation.mask[index] = self._flat_mask(
                    InfoRow(info["final_info"], index).get("action_mask")
                )
        step_buffer.drop_placeholders(reset_already)
        step_buffer.episode += ended
        waiting = ended & ~reset_already
        if self.resets_on_next_step:
            self._resetting = waiting
            if spaces.masked:
                step_buffer.current.mask[waiting] = True
        elif waiting.any():
            self._restart(waiting)

    def _read_costs(self, actions: list[np.ndarray], info: Mapping, reset_already: np.ndarray) -> None:
        step_buffer, spaces, before, self._last_actions = (
            self.step_buffer,
            self.step_buffer.spaces,
            self._last_actions,
            actions,
        )
        attribute = functools.cache(lambda name: self._vector.unwrapped.get_attr(name))
        for index in np.flatnonzero(step_buffer.real):
            obs = action = reached = previous = None
            if self.costs.needs:
                obs = nest(spaces.observation, _row(step_buffer.current.parts, index))
                action = nest(spaces.actions.leaves, _row(actions, index))
                reached = nest(spaces.observation, _row(step_buffer.next_observation.parts, index))
                reached = info["final_obs"][index] if reset_already[index] else reached
                previous = (
                    nest(spaces.actions.leaves, _row(before, index)) if step_buffer.episode_step[index] > 1 else action
                )
            row = InfoRow(info["final_info"] if reset_already[index] else info, index)
            env = Attributes(lambda name, index=index: attribute(name)[index])  # type: ignore[misc]
            flags = bool(step_buffer.terminated[index]), bool(step_buffer.truncated[index])
            self.costs.read(
                step_buffer,
                index,
                Step(obs, action, row, reached, previous, step_buffer.rewards_and_costs[index, 0], *flags, env),
            )

    def _reset_all(self) -> tuple[Any, Mapping]:
        seeds = [self.step_buffer.episode_seed(index) for index in range(self.step_buffer.num_envs)]
        return split_reset(self._vector.reset(seed=seeds[0] if self.one_generator else seeds))

    def _restart(self, which: np.ndarray) -> None:
        each = [self.step_buffer.episode_seed(index) if ended else None for index, ended in enumerate(which)]
        seeds = None if self.one_generator else each
        observation, info = self._vector.reset(seed=seeds, options={"reset_mask": which.copy()})
        self._latest.append(Batched(observation, info, np.where(which, np.arange(len(which)), -1)))
        self._write(self.step_buffer.current, which, observation, info)

    def _write(self, into: Observation, rows: Any, observation: Any, info: Mapping, dead: Any = False) -> None:
        spaces, num_envs = self.step_buffer.spaces, self.step_buffer.num_envs
        for leaf, part in zip(spaces.observation, into.parts, strict=True):
            part[rows] = leaf.pick(observation, batch=(num_envs,))[rows]
        if not spaces.masked:
            return refuse_late_mask(spaces, info)
        called = self._masks(~np.broadcast_to(dead, num_envs)) if self._masks and "action_mask" not in info else None
        for index in np.arange(num_envs)[rows]:
            into.mask[index] = self._flat_mask(
                InfoRow(info, index).get("action_mask") if called is None else called[index]
            )

    def _flat_mask(self, mask: Any) -> Any:
        return True if mask is None else self.step_buffer.spaces.actions.flatten_mask(mask)

    @staticmethod
    def _keep_infos_whole(base: Any) -> None:
        """Gymnasium gives an info array the type of the first copy's value, so costs 0 and 0.7 would become 0 and 0.
        And it keeps a final observation uncopied, though the reset that follows may write over it.
        """
        add_info = base._add_info

        def add_whole(infos: dict, info: dict, index: int) -> dict:
            for key, value in info.items():
                held = infos.get(key)
                if isinstance(held, np.ndarray) and held.dtype.kind in "biuf" and np.asarray(value).dtype.kind in "iuf":
                    infos[key] = held.astype(np.result_type(held, np.asarray(value)), copy=False)
            return add_info(infos, {k: copy.deepcopy(v) if k == "final_obs" else v for k, v in info.items()}, index)

        base._add_info = add_whole


class VectorEnvironment(Environment):
    def _inspect(self) -> None:
        made, masks = self.made, _mask_source(self.made) is not None
        self.fixed_num_envs, self.drifts = made.num_envs, _drifts(made)
        self.shows_attributes = hasattr(made.unwrapped, "get_attr") and _mode(made) != AutoresetMode.SAME_STEP
        self._members = Members(made)
        self.normalisers = self._members.normalisers + self.normalisers
        with self._members.watched():
            self.spaces = self._spaces_on_reset(made.single_observation_space, made.single_action_space, masks)
        reads_observations = bool(CostReader(self.costs).needs & {"obs", "next_obs"})
        may_lose_them = self._members.in_subprocesses and _mode(made) == AutoresetMode.SAME_STEP
        self._last_observations = None
        if reads_observations and may_lose_them:
            self._last_observations = LastObservations(self.spaces.observation)

    @property
    def misread(self) -> str:
        if self._last_observations and self._last_observations.overwritten:
            return _OVERWRITTEN.format("array of observations")
        if self.costs and isinstance(self.made, Baselines) and self.made.reuses_info:
            return _OVERWRITTEN.format("info dictionary")
        return ""

    def _simulator(self, num_envs: int, workers: int) -> Vector:
        return Vector(self.made, *self._step_buffer(num_envs), self.cap, self._members, self._last_observations)

    def settle_num_envs(self, wanted: int | None, playing: bool = True) -> list[Concern]:
        """Its copies are as the user made them, so if they share a simulator nothing can be done here."""
        ours = isinstance(self.made.unwrapped, SyncVectorEnv | Baselines)
        try:
            with contextlib.closing(self.trial_batch()) as batch:
                if playing and ours and batch.num_envs > 1 and tramples(batch, in_step=True):
                    self.entangled = _ENTANGLED
        except RunFailed as error:
            self.entangled = failed_check("whether copies share one simulator", error)
            return []
        return [Concern("fault", _ENTANGLED)] * bool(self.entangled)

    def _layers(self) -> list[tuple[str, Any]]:
        """With those of one copy, where that is in this process."""
        inner = [layer for member in self._members.in_process[:1] for layer in named_layers(member.env)]
        return named_layers(self.made) + inner
