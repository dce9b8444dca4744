"""Steps plain Gymnasium environments one after another: all of a batch, or one process's share."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tether.envs.adapters.recovery import Lost, Recovering
from tether.envs.calls import close, mask_method, refuse_late_mask, require_distinct, split_reset, split_step
from tether.envs.costs import Attributes, CostReader, Step, number
from tether.envs.step_buffer import RawOutput, StepBuffer
from tether.errors import TetherError, user_code_error
from tether.spaces import Observation, nest

CURE = (
    "\n\nIf the simulator fails only now and then, --replace-failed (replace_failed=True) replaces a copy that fails, "
    "and goes on. A run that has a folder carries on with: tether resume RUN --replace-failed"
)


class SerialSimulator:
    """They are numbered from `start`. The first `borrowed` of them are someone else's to close."""

    replayable = seeds_every_episode = True
    resets_on_next_step = False

    def __init__(
        self,
        envs: Sequence[Any],
        step_buffer: StepBuffer,
        costs: CostReader,
        cap: int | None,
        start: int = 0,
        borrowed: int = 1,
    ) -> None:
        require_distinct(envs)
        self.step_buffer, self.costs, self._cap, self._owned = step_buffer, costs, cap, envs[borrowed:]
        self.busy: str | int = start
        self._envs = dict(enumerate(envs, start))
        self._rows = slice(start, start + len(envs))
        self._recovering = {index: env for index, env in self._envs.items() if isinstance(env, Recovering)}
        self._masks = (
            {index: mask_method(env) for index, env in self._envs.items()} if step_buffer.spaces.masked else {}
        )
        self._acted_on: dict[int, Any] = {}
        self._last_actions: dict[int, Any] = {}
        self._returned: dict[int, tuple[Any, Mapping]] = {}
        self._attributes = {index: Attributes.of(env) for index, env in self._envs.items()}
        # Most observations are one array of floats, which needs nothing but to be copied.
        (leaf, *others), needs = step_buffer.spaces.observation, costs.needs
        plain = leaf.kind == "box" and not (others or leaf.path or step_buffer.spaces.masked or "obs" in needs)
        self._plain_shape = leaf.shape if plain else None

    def returned(self, copy: int, with_info: bool) -> RawOutput:
        observation, info = self._returned[copy]
        return RawOutput(observation, dict(info) if with_info else {})

    def reset(self) -> None:
        for index in self._envs:
            if self.step_buffer.active[index]:
                self._start_episode(index)
        self._count_recoveries()

    def step(self) -> None:
        step_buffer, leaves, costs, cap = (
            self.step_buffer,
            self.step_buffer.spaces.actions.leaves,
            self.costs,
            self._cap,
        )
        # Copied, since an environment may keep or change its action.
        actions = [array.copy() for array in step_buffer.actions]
        kept = [array.copy() for array in actions] if costs.needs else actions
        active, ages, ended, nested = (
            step_buffer.active.tolist(),
            step_buffer.episode_step.tolist(),
            [],
            bool(leaves[0].path),
        )
        rewards, reached, shape = step_buffer.rewards_and_costs[:, 0], step_buffer.next_observation, self._plain_shape
        first, vectors = actions[0], reached.parts[0]
        step_buffer.terminated[self._rows] = step_buffer.truncated[self._rows] = False
        step_buffer.real[self._rows] = step_buffer.active[self._rows]
        for index, env in self._envs.items():
            if not active[index]:
                continue
            self.busy, result = index, None
            try:
                result = env.step(nest(leaves, [array[index] for array in actions]) if nested else first[index])
                observation, reward, terminated, truncated, info = split_step(result)
                self._returned[index] = observation, info
                rewards[index] = number(reward, "the reward")
                last = terminated or truncated or ages[index] == cap
                if last:
                    step_buffer.terminated[index], step_buffer.truncated[index] = (
                        terminated,
                        truncated or ages[index] == cap,
                    )
                    ended.append(index)
                if costs.costs:
                    flags = bool(terminated), bool(truncated or ages[index] == cap)
                    action = nest(leaves, [array[index] for array in kept]) if nested else kept[0][index]
                    self._read_costs(index, action, info, observation, float(rewards[index]), *flags)
                plain = type(observation) is np.ndarray and observation.shape == shape
                if plain and observation.dtype.kind == "f" and "action_mask" not in info:
                    vectors[index] = observation
                else:
                    self._write(reached, index, observation, info, last, terminated)
            except Lost:
                step_buffer.lose(index)
                ended.append(index)
            except (Exception, SystemExit) as error:
                where = f"copy {index} failed at step {ages[index]} of an episode"
                raise user_code_error(where, error, CURE * (result is None)) from error
        if ended:
            step_buffer.drop_placeholders(ended)
        step_buffer.carry_over(self._rows if all(active) else [index for index in self._envs if active[index]])
        for index in ended:
            if not step_buffer.lost[index]:
                step_buffer.episode[index], step_buffer.attempt[index] = step_buffer.episode[index] + 1, 0
            self._start_episode(index)
        self._count_recoveries()

    def close(self) -> None:
        for env in self._owned:
            close(env)

    def _count_recoveries(self) -> None:
        for index, env in self._recovering.items():
            self.step_buffer.failures[index, 0] += env.recoveries
            env.recoveries = 0

    def _read_costs(self, index: int, action: Any, info: Mapping, reached: Any, *outcome: Any) -> None:
        before = self._last_actions.get(index, action)
        step = Step(self._acted_on.get(index), action, info, reached, before, *outcome, self._attributes[index])  # type: ignore[call-arg]
        self._last_actions[index] = action
        self.costs.read(self.step_buffer, index, step)

    def _start_episode(self, index: int) -> None:
        self._last_actions.pop(index, None)
        self.busy, step_buffer = index, self.step_buffer
        try:
            observation, info = split_reset(self._envs[index].reset(seed=step_buffer.episode_seed(index)))
            self._returned[index] = observation, info
            self._write(step_buffer.current, index, observation, info, last=False, dead=False)
        except Lost:
            step_buffer.count_loss(index)
            self._start_episode(index)
        except (Exception, SystemExit) as error:
            raise user_code_error(f"copy {index} failed in reset", error, CURE) from error

    def _write(self, into: Observation, index: int, observation: Any, info: Mapping, last: bool, dead: bool) -> None:
        spaces = self.step_buffer.spaces
        for leaf, part in zip(spaces.observation, into.parts, strict=True):
            part[index] = leaf.pick_last(observation, dead) if last else leaf.pick(observation)
        if "obs" in self.costs.needs:
            self._acted_on[index] = (np.copy if type(observation) is np.ndarray else copy.deepcopy)(observation)
        if spaces.masked:
            mask, method = info.get("action_mask"), self._masks[index]
            if mask is None and method and not dead:
                mask = method()
            if mask is None and not last:
                raise TetherError('info["action_mask"] is missing. Give it at every reset and step.')
            into.mask[index] = True if mask is None or dead else spaces.actions.flatten_mask(mask)
        elif "action_mask" in info:
            refuse_late_mask(spaces, info)
