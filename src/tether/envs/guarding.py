"""Puts a guard between a batch's actions and its simulator, so that every step goes through it, whatever chose it.

A guarded policy has the same guard among its own stages. This one also covers the random actions of the checks, the
user's own controller, and a fallback that is a Python object. It does not import JAX, so a worker can hold one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from tether.envs.step_buffer import Simulator
from tether.errors import RunFailed
from tether.policy.program import NumpyFunction, Program
from tether.spaces import LAST_ACTION, Observation, Spaces


class Fallback(Protocol):
    """A fallback that is a controller outside the policy's file. It serves one episode at a time."""

    def action(self, observation: Observation, previous_action: np.ndarray | None, takes_over: bool) -> np.ndarray:
        """Both actions are raw. There is no previous one at an episode's first step."""


class GuardRule(NamedTuple):
    """A guard, in the form in which a batch runs it.

    Attributes:
        program: From the visible leaves, the guard's memory and a raw action, it gives whether the guard acts, and the
            fallback's raw action.
        visible: The indices of those leaves.
        when: The condition on which the guard acts.
        fallback_name: The fallback's expression, or the name of its controller.
        make_fallback: Makes another instance of that controller. It is None for an expression.
    """

    program: Program
    visible: tuple[int, ...]
    when: str
    fallback_name: str
    make_fallback: Callable[[], Fallback] | None

    def decide(self, function: NumpyFunction, parts: Any, memory: np.ndarray, action: np.ndarray) -> list[np.ndarray]:
        """`function` runs the program, for a batch of the size of `memory`."""
        vectors = [parts[index].reshape(len(memory), -1) for index in self.visible]
        with np.errstate(all="ignore"):
            return function(*vectors, memory, action)

    def acts_at_once(self, spaces: Spaces, observation: Any) -> bool:
        """Whether it acts on this first observation of an episode, which is as the environment gave it."""
        leaves = {index: spaces.observation[index] for index in self.visible}
        parts = {index: leaf.pick(observation).astype(leaf.stored) for index, leaf in leaves.items()}
        memory = np.zeros((1, LAST_ACTION + spaces.actions.size), np.float32)
        acts, _ = self.decide(NumpyFunction(self.program, (1,)), parts, memory, memory[:, LAST_ACTION:])
        return bool(acts.any())


class BatchGuard:
    """The guard of each environment of a batch.

    Attributes:
        is_on: If it is false, every action passes.
        applied: The raw action that each environment got at its last step.
        counts: In how many steps of each environment's episode the guard has acted.
    """

    def __init__(self, rule: GuardRule, simulator: Simulator) -> None:
        self.rule = rule
        self.is_on = True
        self._simulator = simulator
        num_envs = simulator.step_buffer.num_envs
        self._actions = simulator.step_buffer.spaces.actions
        self._function = NumpyFunction(rule.program, (num_envs,))
        self._memory = np.zeros((num_envs, LAST_ACTION + self._actions.size), np.float32)
        self._requested = np.zeros(num_envs, bool)
        self._fallbacks: dict[int, Fallback] = {}
        self.applied = np.zeros((num_envs, self._actions.size), np.float32)
        self.counts = np.zeros(num_envs, int)

    @property
    def is_acting(self) -> np.ndarray:
        """Whether the guard acted in each environment's last step."""
        return self._memory[:, 0] > 0

    @property
    def would_take_over(self) -> np.ndarray:
        """Whether the guard's condition holds for each environment's current observation."""
        blank = np.zeros_like(self._memory)
        acts, _ = self.rule.decide(self._function, self._simulator.step_buffer.current.parts, blank, self.applied)
        return acts[:, 0]

    def follow(self, controller_memory: np.ndarray) -> None:
        """Also act in the next step wherever a guarded controller's own stage does, as for an input out of range."""
        self._requested = controller_memory[:, 0] > 0

    def inform(self, controller_memory: np.ndarray) -> None:
        """Tell a guarded controller which action a fallback outside its file has applied."""
        if self.is_on and self.rule.make_fallback:
            controller_memory[:, LAST_ACTION : self._memory.shape[1]] = self._memory[:, LAST_ACTION:]

    def override(self, raw_actions: np.ndarray, is_idle: Any) -> None:
        """Replace the step buffer's actions where the guard acts. An environment `is_idle` if it will only reset."""
        step_buffer = self._simulator.step_buffer
        # A simulator that cannot replay an episode also steps its inactive environments.
        is_stepped = (step_buffer.active | (not self._simulator.replayable)) & ~is_idle
        is_first = is_stepped & (step_buffer.episode_step == 1)
        self._memory[is_first] = 0
        self.counts[is_first] = 0
        applied = self._actions.clipped(np.asarray(raw_actions, np.float32))
        acts, fallback_actions = self.rule.decide(self._function, step_buffer.current.parts, self._memory, applied)
        acts = (acts[:, 0] | self._requested) & is_stepped & self.is_on
        self._requested = np.zeros_like(acts)
        if acts.any():
            applied[acts] = fallback_actions[acts]
            if self.rule.make_fallback:
                applied[acts] = [self._external_action(row, is_first[row]) for row in np.flatnonzero(acts).tolist()]
            if not np.isfinite(applied[acts]).all():
                raise RunFailed(f"the fallback {self.rule.fallback_name!r:.60} gave NaN.")
            for destination, part in zip(step_buffer.actions, self._actions.for_environment(applied), strict=True):
                destination[acts] = part[acts]
        self.counts += acts
        self.applied[is_stepped] = applied[is_stepped]
        self._memory[is_stepped] = np.column_stack([acts, is_stepped, self._actions.in_units(applied)])[is_stepped]

    def _external_action(self, row: int, is_first: bool) -> np.ndarray:
        assert self.rule.make_fallback
        if row not in self._fallbacks:
            self._fallbacks[row] = self.rule.make_fallback()
        step_buffer = self._simulator.step_buffer
        current = step_buffer.current
        mask = None if current.mask is None else current.mask[row]
        observation = Observation(tuple(part[row] for part in current.parts), mask)
        previous_action = None if is_first else self.applied[row]
        return self._fallbacks[row].action(observation, previous_action, takes_over=not self._memory[row, 0])
