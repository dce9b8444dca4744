"""Detects instances of an environment that share one simulator, so that a step or a reset of one changes another.

Environment 0 runs the same seed and actions twice: once undisturbed, and once while the others do something else.
If the instances are independent, its results are the same both times.
"""

from typing import Any

import numpy as np

from tether.envs.batch import Batch, random_actions
from tether.envs.seeds import Stream, restoring_global_generators, seed_global_generators

_TRACE_STEPS = 16
# Each round has two tests that noise alone passes about half the time, so a false alarm has a chance of about 2**-20.
_COMPARISON_ROUNDS = 10
# Each of these rounds has one such test, so twice as many give the same odds.
_NEAREST_START_ROUNDS = 20
# The columns of `Batch.outcome` begin with the reward and whether the episode ended.
_FIRST_OBSERVATION_COLUMN = 2


def share_simulator(batch: Batch, in_lockstep: bool = False) -> bool:
    """Whether the results of environment 0 depend on what the last environment does.

    Sharing only a global random generator is harmless, and does not count.

    Args:
        batch: At least two environments.
        in_lockstep: Whether they can only be stepped together, as in a vector environment. The others then cannot be
            left idle, so they disturb environment 0 by playing different seeds and actions.
    """
    experiment = _Experiment(batch, in_lockstep)
    with restoring_global_generators():
        undisturbed = experiment.trace(disturbed=False)
        # The entries that have changed in every disturbed trace, and in no undisturbed one.
        affected = ~_is_close(experiment.trace(disturbed=True), undisturbed)
        if not affected.any():
            return False
        for _ in range(_COMPARISON_ROUNDS):
            affected &= _is_close(experiment.trace(disturbed=False), undisturbed)
            if affected.any():
                affected &= ~_is_close(experiment.trace(disturbed=True), undisturbed)
            if not affected.any():
                # The environment has noise that no seed repeats, which may explain the difference or hide sharing.
                # A shared simulator still continues from the state to which it was last reset.
                return all(experiment.continues_from_other_start(episode) for episode in range(_NEAREST_START_ROUNDS))
    return True


class _Experiment:
    def __init__(self, batch: Batch, in_lockstep: bool) -> None:
        self._batch = batch
        self._is_first = np.arange(batch.num_envs) == 0
        is_last = self._is_first[::-1]
        # The masks of the environments that move together, where True means all. The first group has environment 0.
        self._groups: list[Any] = [True] if in_lockstep else [self._is_first, is_last]

    def trace(self, disturbed: bool) -> np.ndarray:
        """Return a row for each step of environment 0: reward, end flag, observation, costs. Zeros follow the end."""
        batch = self._batch
        own_rng = np.random.default_rng(0)
        others_rng = np.random.default_rng(2 if disturbed else 1)
        episodes = np.where(self._is_first, 0, int(disturbed))
        groups = self._groups if disturbed else self._groups[:1]
        seed_global_generators()
        for group in groups:
            batch.reset(0, Stream.PROBE, episodes, active=group)
        outcomes = []
        for step in range(_TRACE_STEPS):
            own_actions = random_actions(batch, own_rng)
            others_actions = random_actions(batch, others_rng)
            actions = np.where(self._is_first[:, None], own_actions, others_actions)
            for group in reversed(groups):
                seed_global_generators(1 + step)
                batch.step_buffer.active[:] = group
                batch.step(actions)
            outcomes.append(batch.outcome(0))
            if batch.ended[0]:
                break
        return np.pad(outcomes, [(0, _TRACE_STEPS - len(outcomes)), (0, 0)])

    def continues_from_other_start(self, episode: int) -> bool:
        """Whether environment 0's first step ends nearer to the last environment's start than to its own."""
        batch = self._batch
        for group in self._groups:
            batch.reset(0, Stream.PROBE, episode, active=group)
        starts = np.hstack([part[[0, -1]].reshape(2, -1) for part in batch.step_buffer.current.parts]).astype(float)
        batch.step_buffer.active[:] = self._groups[0]
        batch.step(random_actions(batch, np.random.default_rng(episode)))
        reached = batch.outcome(0)[_FIRST_OBSERVATION_COLUMN : _FIRST_OBSERVATION_COLUMN + starts.shape[1]]
        distance_to_own, distance_to_other = np.abs(starts - reached).sum(1)
        return distance_to_other < distance_to_own


def _is_close(trace: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.isclose(trace, other, rtol=1e-5, atol=1e-9)
