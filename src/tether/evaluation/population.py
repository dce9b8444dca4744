"""Plays several controllers on the same seeds, so that what differs between their episodes is the controller alone."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from tether.compiling import Compiled, host_device
from tether.envs.batch import Batch
from tether.envs.environment import Environment
from tether.evaluation.batch_controllers import Noise
from tether.evaluation.episode_runner import DEFAULT_CUTOFF, EpisodeCutoff
from tether.evaluation.episodes import Episodes
from tether.evaluation.withholding import margins_of
from tether.limits.limit import Limit
from tether.limits.ranking import Outcomes
from tether.policy.controller import Controller
from tether.policy.input_range import widened
from tether.spaces import Entries, Observation

# An episode of a search is cut off once it has taken this share of the run's steps.
_LONGEST_SHARE = 0.1
# If episodes do not end by then, they are cut off at this share instead, but after no fewer steps than these.
_ENDLESS_SHARE = 1 / 300
_MIN_ENDLESS_LENGTH = 100


def search_cutoff(environment: Environment, steps: int, episodes_end: bool) -> EpisodeCutoff:
    """How far episodes are played in a search that has this many steps."""
    length = max(1, int(_LONGEST_SHARE * steps) // (environment.fixed_num_envs or 1))
    if not episodes_end:
        length = min(length, max(int(_ENDLESS_SHARE * steps), _MIN_ENDLESS_LENGTH), DEFAULT_CUTOFF)
    return EpisodeCutoff(length=length)


class Population:
    """A batch controller in which member `n % size` acts in episode `n`. Play it with `repeats=size`.

    The members must all have one architecture. They act deterministically.

    Attributes:
        seen: The lowest and the highest value of each of the `entries` so far, if those were given.
        travels: For each episode's number, the sum of the moves of its continuous raw actions.
    """

    plays_one_at_a_time = False

    def __init__(self, batch: Batch, entries: Entries | None = None) -> None:
        self._batch = batch
        self._entries = entries
        self.seen: Any = ()
        self._compiled: dict[Any, Compiled] = {}

    def of(self, members: Sequence[Controller]) -> "Population":
        """Let these members act from now on."""
        stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *members)
        weights, structure = jax.tree.flatten(stacked)

        def decide(weights: list[Array], chosen: Array, observation: Observation, memory: Array) -> Array:
            own = jax.tree.unflatten(structure, [array[chosen] for array in weights])
            step, next_memory = jax.vmap(Controller.step)(own, observation, memory)
            return jax.numpy.concatenate([step.applied_action, next_memory], -1)

        architecture = (structure, tuple(array.shape for array in weights))
        self._decide = self._compiled.setdefault(architecture, Compiled(decide))
        self._weights = jax.device_put(weights, host_device())
        self._memory = members[0].initial_memory(self._batch.num_envs)
        self._guard = self._batch.guard if members[0].guard else None
        self._last_actions = np.full((self._batch.num_envs, self._batch.spaces.actions.continuous), np.nan)
        self.size = len(members)
        self.travels: dict[int, float] = {}
        return self

    def begin(self, starting: Any, /) -> None:
        self._memory[starting] = 0
        self._last_actions[starting] = np.nan

    def act(self, noise: Noise) -> tuple[np.ndarray, ...]:
        step_buffer = self._batch.step_buffer
        actions = self._batch.spaces.actions
        numbers = step_buffer.episode_numbers()
        chosen = (numbers % self.size).astype(np.int32)
        if self._guard:
            self._guard.inform(self._memory)
        decided = np.array(self._decide(self._weights, chosen, step_buffer.current, self._memory))
        action = decided[:, : actions.size]
        self._memory = decided[:, actions.size :]

        if self._entries and self._entries.size:
            self.seen = widened(self.seen, self._entries.vector(step_buffer.current)[step_buffer.active])

        applied = actions.clipped(action)[:, : actions.continuous]
        moves = np.abs(applied - self._last_actions).sum(1)
        self._last_actions = applied
        for number, move in zip(numbers[step_buffer.active].tolist(), moves[step_buffer.active].tolist(), strict=True):
            # An episode's first move is NaN. It begins the sum again if the episode is being played a second time.
            self.travels[number] = 0.0 if np.isnan(move) else self.travels.get(number, 0.0) + move
        return actions.for_environment(action)

    def outcomes(self, episodes: Episodes, limits: Sequence[Limit]) -> Outcomes:
        travels = np.array([self.travels[number] for number in episodes.numbers.tolist()])
        return outcomes_of(episodes, limits, travels, self.size)


def outcomes_of(episodes: Episodes, limits: Sequence[Limit], travels: np.ndarray, members: int) -> Outcomes:
    """Arrange episodes, in which the members took turns on each seed, by seed and member.

    A return is charged for each step in which a guard acted.
    """
    margins = margins_of(episodes, limits)
    return Outcomes(
        returns=episodes.charged_returns.reshape(-1, members),
        margins=margins.reshape(episodes.num_episodes // members, members, len(limits)),
        travels=travels.reshape(-1, members),
    )
