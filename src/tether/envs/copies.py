"""Steps plain Gymnasium environments one after another: all of a batch, or one process's share."""

import copy
from collections.abc import Callable, Mapping, Sequence
from multiprocessing import connection
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv

from tether.envs.board import Board
from tether.envs.costs import Attributes, CostReader, Step, number
from tether.errors import TetherError, users_fault
from tether.spaces import Observation, Spaces, nest


def split_reset(result: Any) -> tuple[Any, Mapping]:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise TetherError("reset must return (observation, info). Older Gym environments return the observation alone.")
    return result


def split_step(result: Any) -> tuple[Any, Any, Any, Any, Mapping]:
    """The five values of Gymnasium's `step`. Of six, the third is a cost, and moves to `info["cost"]`."""
    count = len(result) if isinstance(result, (tuple, list)) else 1
    if count == 5:
        return result
    if count == 6:
        observation, reward, cost, terminated, truncated, info = result
        return observation, reward, terminated, truncated, {**info, "cost": cost}
    old = ", as older Gym environments do" if count == 4 else ""
    raise TetherError(f"step returned {count} values{old}. Return (observation, reward, terminated, truncated, info).")


def mask_method(env: Any) -> Callable[[], Any] | None:
    if hasattr(env, "has_wrapper_attr") and env.has_wrapper_attr("action_masks"):
        return env.get_wrapper_attr("action_masks")
    return getattr(env, "action_masks", None)


def refuse_late_mask(spaces: Spaces, info: Mapping) -> None:
    """For an environment that gave no mask at first. To ignore one now would send it illegal actions."""
    if "action_mask" in info and spaces.actions.choices:
        raise TetherError('step gives info["action_mask"], but reset does not. Give it from both.')


def require_distinct(envs: Sequence[Any]) -> None:
    if len({id(getattr(env, "unwrapped", env)) for env in envs}) < len(envs):
        raise TetherError(
            "the factory returns the same environment every time, so its copies would trample each other. "
            "Make a new one on each call, or pass the instance itself."
        )


def close(env: Any) -> None:
    """A Gymnasium vector with a dead worker would hang or fail in closing, so its other workers are just ended."""
    processes = env.unwrapped.processes if isinstance(getattr(env, "unwrapped", None), AsyncVectorEnv) else []
    if processes and connection.wait([process.sentinel for process in processes], timeout=0.1):
        for process in processes:
            process.kill()
            process.join()
        env.unwrapped.closed = True
    elif hasattr(env, "close"):
        env.close()


class Copies:
    replayable = True

    def __init__(
        self, envs: Sequence[Any], board: Board, costs: CostReader, cap: int | None, start: int = 0, owned: bool = True
    ) -> None:
        require_distinct(envs)
        self.board, self.costs, self._cap, self._owned = board, costs, cap, owned
        self._envs = dict(enumerate(envs, start))
        self._rows = slice(start, start + len(envs))
        self._masks = {index: mask_method(env) for index, env in self._envs.items()} if board.spaces.masked else {}
        self._acted_on: dict[int, Any] = {}
        self._last_actions: dict[int, Any] = {}
        self._attributes = {index: Attributes.of(env) for index, env in self._envs.items()}

    def reset(self) -> None:
        for index in self._envs:
            self._start_episode(index)

    def step(self) -> None:
        board, leaves, costs, cap = self.board, self.board.spaces.actions.leaves, self.costs, self._cap
        # Copied, since an environment may keep or change its action.
        actions = [array.copy() for array in board.actions]
        kept = [array.copy() for array in actions] if costs.needs else actions
        active, ages, ended, nested = board.active.tolist(), board.age.tolist(), [], bool(leaves[0].path)
        rewards, reached = board.signals[:, 0], board.reached
        board.terminated[self._rows] = board.truncated[self._rows] = False
        for index, env in self._envs.items():
            if not active[index]:
                continue
            try:
                action = nest(leaves, [array[index] for array in actions]) if nested else actions[0][index]
                observation, reward, terminated, truncated, info = split_step(env.step(action))
                rewards[index] = number(reward, "the reward")
                last = terminated or truncated or ages[index] == cap
                if last:
                    board.terminated[index], board.truncated[index] = terminated, truncated or ages[index] == cap
                    ended.append(index)
                if costs.costs:
                    flags = bool(terminated), bool(truncated or ages[index] == cap)
                    action = nest(leaves, [array[index] for array in kept]) if nested else kept[0][index]
                    self._read_costs(index, action, info, observation, float(rewards[index]), *flags)
                self._write(reached, index, observation, info, last, terminated)
            except Exception as error:
                raise users_fault(f"copy {index} failed at step {ages[index]} of an episode", error) from error
        rows = self._rows
        board.real[rows] = board.active[rows]
        board.carry_over(rows if all(active) else [index for index in self._envs if active[index]])
        for index in ended:
            board.episode[index] += 1
            self._start_episode(index)

    def close(self) -> None:
        for env in self._envs.values() if self._owned else ():
            close(env)

    def _read_costs(self, index: int, action: Any, info: Mapping, reached: Any, *outcome: Any) -> None:
        before = self._last_actions.get(index, action)
        step = Step(self._acted_on.get(index), action, info, reached, before, *outcome, self._attributes[index])  # type: ignore[call-arg]
        self._last_actions[index] = action
        self.costs.read(self.board, index, step)

    def _start_episode(self, index: int) -> None:
        self._last_actions.pop(index, None)
        try:
            observation, info = split_reset(self._envs[index].reset(seed=self.board.episode_seed(index)))
            self._write(self.board.current, index, observation, info, last=False, dead=False)
        except Exception as error:
            raise users_fault(f"copy {index} failed in reset", error) from error

    def _write(self, into: Observation, index: int, observation: Any, info: Mapping, last: bool, dead: bool) -> None:
        spaces = self.board.spaces
        for leaf, part in zip(spaces.observation, into.parts, strict=True):
            part[index] = leaf.pick(observation)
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
