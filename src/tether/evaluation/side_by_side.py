"""Plays several episodes of a user's controller at once, each with a copy of it.

Only a controller that keeps all its state in its own attributes is copied. The controller itself is then shown each
episode in turn, and the episode counts only if it takes every action that the copy took. After any difference it
plays alone, and gets no verdict.
"""

import contextlib
import copy
import time
from collections.abc import Sequence
from typing import NamedTuple

import cloudpickle
import numpy as np

from tether.envs.batch import Batch
from tether.envs.environment import Environment
from tether.envs.seeds import Stream, restoring_global_generators
from tether.errors import RunFailed
from tether.evaluation.batch_controllers import Noise, inputs_of
from tether.evaluation.external.controller import ExternalController, Inputs
from tether.spaces import Spaces

# Fewer episodes than this would not repay the trial.
_MIN_EPISODES = 32
_TRIAL_STEPS = 100
# The time that Tether's own checks and counts take in a step. Episodes that are played side by side share it.
_SHARED_SECONDS = 200e-6


class RecordedStep(NamedTuple):
    inputs: Inputs
    action: list[np.ndarray] | None  # None if the controller failed


class RecordingCopies:
    """Gives each environment a copy of the controller, and records the steps of each episode by its number."""

    plays_one_at_a_time = False

    def __init__(self, batch: Batch, copies: list[ExternalController]) -> None:
        self.episodes: dict[int, list[RecordedStep]] = {}
        self._batch = batch
        self._copies = copies
        self._steps: list[list[RecordedStep]] = [[] for _ in copies]  # of the episode in each environment
        self._actions = batch.spaces.actions.for_environment(
            np.zeros((batch.num_envs, batch.spaces.actions.size), np.float32)
        )

    def begin(self, starting: object, /) -> None:
        """Do nothing. A copy is reset at its first step, since its `reset` may take the first observation."""

    def act(self, noise: Noise) -> tuple[np.ndarray, ...]:
        batch = self._batch
        episode_steps = (1 + batch.step_buffer.episode_step * ~batch.ended).tolist()
        for env_index in np.flatnonzero(batch.step_buffer.active).tolist():
            controller = self._copies[env_index]
            episode_step = episode_steps[env_index]
            if episode_step == 1:
                self._steps[env_index] = self.episodes[int(batch.step_buffer.episode_numbers(env_index))] = []
            steps = self._steps[env_index]
            seed = steps[0].inputs.seed if steps else None
            inputs = inputs_of(batch, env_index, controller.takes_info, seed).copied()
            action = _action_of(controller, batch.spaces, inputs, episode_step)
            steps.append(RecordedStep(inputs, action))
            for array, part in zip(self._actions, action or (), strict=False):
                array[env_index] = part
        return self._actions

    def episodes_with_failure(self) -> list[int]:
        return [number for number, steps in self.episodes.items() if any(step.action is None for step in steps)]

    def count_confirmed_by(self, controller: ExternalController, numbers: Sequence[int]) -> int:
        """Show the controller these episodes in turn. Return how many it confirms before it acts differently."""
        for count, number in enumerate(numbers):
            for episode_step, step in enumerate(self.episodes[number], 1):
                action = controller.act(self._batch.spaces, step.inputs, None, episode_step)
                if not _is_same_action(action, step.action):
                    return count
        return len(numbers)


def _action_of(
    controller: ExternalController, spaces: Spaces, inputs: Inputs, episode_step: int
) -> list[np.ndarray] | None:
    """A copy's failure is not reported. If the controller itself fails at that step too, its error is."""
    with contextlib.suppress(RunFailed):
        if episode_step == 1:
            controller.restart(spaces, inputs)
        return controller.checked_action(spaces, inputs, episode_step, sample=False)
    return None


def _is_same_action(action: list[np.ndarray] | None, other: list[np.ndarray] | None) -> bool:
    if action is None or other is None:
        return False
    return [part.tobytes() for part in action] == [part.tobytes() for part in other]


def allow_if_quicker(controller: ExternalController, environment: Environment, episodes: int) -> None:
    """Give the controller a `spare`, if its copies are independent, and a short trial shows that they save time."""
    has_instances = environment.separate and not (environment.fixed_num_envs or environment.guard)
    if episodes >= _MIN_EPISODES and has_instances:
        # Some controllers cannot be copied. Any other fault is reported later, when the controller plays alone.
        with contextlib.suppress(Exception), restoring_global_generators():
            if not controller.could_share_state_with_copies() and _passes_trial(controller, environment):
                controller.spare = copy.deepcopy(controller)


def _passes_trial(controller: ExternalController, environment: Environment) -> bool:
    spaces = environment.spaces
    snapshots = controller.snapshots()
    first, second = copy.deepcopy(controller), copy.deepcopy(controller)
    with contextlib.closing(environment.trial_batch()) as batch:
        recorder = RecordingCopies(batch, [first])
        batch.reset(0, Stream.PROBE)
        acting_seconds = stepping_seconds = 0.0
        while batch.steps < _TRIAL_STEPS and not batch.ended[0]:
            start = time.perf_counter()
            actions = recorder.act(None)
            acted = time.perf_counter()
            if recorder.episodes[0][-1].action is None:
                return False
            batch.step(actions)
            acting_seconds += acted - start
            stepping_seconds += time.perf_counter() - acted
    steps = recorder.episodes[0]
    # Each action is computed twice, which a slow controller would not repay. Workers halve the time of stepping.
    if acting_seconds > stepping_seconds / 2 + len(steps) * _SHARED_SECONDS:
        return False
    # This raises if a worker could not send the inputs.
    cloudpickle.dumps(steps)

    # One copy must repeat the episode, while another is shown its steps backwards.
    # This finds state that a reset does not clear, random actions, and state that a library shares.
    for episode_step, (step, other) in enumerate(zip(steps, [steps[0], *steps[:0:-1]], strict=True), 1):
        _action_of(second, spaces, other.inputs, episode_step)
        if not _is_same_action(_action_of(first, spaces, step.inputs, episode_step), step.action):
            return False
    # The controller itself was idle. If it has changed, the environment writes to it, and would not write to a copy.
    return controller.snapshots() == snapshots
