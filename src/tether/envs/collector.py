"""Collects rollouts from a batch of environments, and brings that batch back to where it stood."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from tether.envs.batch import Batch
from tether.envs.board import Board, arrays
from tether.envs.seeds import Stream, derive
from tether.errors import RunFailed
from tether.experience.rollout import Rollout, acts_greedily, take
from tether.networks.acting import Acting
from tether.networks.actor import Controller

# Actions are kept, to replay the episodes in progress, for at most this many bytes. Older episodes restart instead.
_LONGEST_LOG_BYTES = 32 << 20
# A lone copy's episode may never end, so its turn does.
_LONGEST_TURN = 1024


class Collected(NamedTuple):
    """`rollout` is None if the batch was abandoned. `steps` is how many real steps were made either way."""

    rollout: Rollout | None
    steps: int


class Collector(Protocol):
    def collect(self, controller: Controller, update: int, budget: int, stop: Callable[[], bool]) -> Collected: ...

    def commit(self) -> None:
        """The last rollout is to be learned from. Another process may have abandoned its part, and then it is not."""

    def position(self) -> dict[str, np.ndarray]:
        """Where the environments stood after the last committed rollout."""

    def start(self, position: dict[str, np.ndarray] | None) -> bool:
        """Starts, or returns to a position. False if that could not be reproduced, and episodes start afresh."""


class HostCollector:
    """For simulators outside JAX. Every action of a rollout comes from the weights that `collect` was given.

    With `greedy`, the copies take turns at playing an episode greedily.
    """

    def __init__(
        self, batch: Batch, controller: Controller, length: int, seed: int, rank: int, device: Any, greedy: bool
    ) -> None:
        self._batch, self._length, self._seed, self._rank, self._greedy = batch, length, seed, rank, greedy
        self._acting = Acting(controller, device)
        self._memory = np.zeros((batch.copies, controller.actor.torso.memory_size), np.float32)
        self._log: list[np.ndarray] = []

    def collect(self, controller: Controller, update: int, budget: int, stop: Callable[[], bool]) -> Collected:
        batch, board, length, squash = self._batch, self._batch.board, self._length, controller.squash
        self._acting.use(controller)
        rng = np.random.default_rng(derive(self._seed, Stream.NOISE, self._rank, update))
        records, actions, memories, steps = [board.raw.copy()], list[np.ndarray](), [], 0
        # Where a simulator spends steps on resets, a copy needs more than `length` of them to fill its rows. One that
        # is full goes on stepping with the rest, and what it does then is counted and not learned from.
        fillers, greedy = np.zeros(batch.copies, int), np.zeros(batch.copies, bool)
        measuring, turns = self._greedy and controller.epsilon != 1, []
        while (missing := length + fillers.max() - len(actions)) > 0:
            shape = missing, batch.copies, controller.noise_size
            for noise in controller.held(rng.standard_normal(shape, np.float32)):
                if stop() or steps + batch.copies > budget:
                    return Collected(None, steps)
                if measuring:
                    greedy = self._greedy_copies()
                    noise[greedy] = 0
                action, memory = self._acting(board.current, self._memory, noise)
                batch.step(squash(action))
                records.append(board.raw.copy())
                actions.append(action)
                turns.append(greedy)
                memories.append(self._memory)
                steps += batch.real_steps
                if batch.real_steps < batch.copies:
                    fillers += ~board.real
                if memory.size:
                    self._memory = np.where((batch.ended | ~board.real)[:, None], np.float32(0), memory)
        taken = np.array(actions), np.array(memories), np.array(turns)
        rollout = _transitions(board.history(np.array(records)), *taken, length)
        self._uncommitted = squash(rollout.action)
        return Collected(rollout, steps)

    def _greedy_copies(self) -> np.ndarray:
        batch, board = self._batch, self._batch.board
        if batch.copies > 1:
            return acts_greedily(np.arange(batch.copies) + board.episode)
        return acts_greedily(board.episode + board.age * ~batch.ended // _LONGEST_TURN)

    def commit(self) -> None:
        self._remember(self._uncommitted)

    def position(self) -> dict[str, np.ndarray]:
        return {**self._standing, "actions": np.concatenate([self._no_actions(), *self._log])}

    def start(self, position: dict[str, np.ndarray] | None) -> bool:
        exact = position is None or self._replay(position)
        if position is None or not exact:
            self._batch.reset(self._seed, Stream.TRAINING, 0 if position is None else position["episode"] + 1)
            self._remember(self._no_actions())
        return exact

    def _replay(self, position: dict[str, np.ndarray]) -> bool:
        """Simulators cannot be saved. Each episode has its own seed, so playing its actions again restores it."""
        batch, ages, actions = self._batch, position["age"], position["actions"]
        if not batch.simulator.replayable or ages.max() > len(actions):
            return False
        batch.reset(self._seed, Stream.TRAINING, position["episode"])
        try:
            for ago in range(ages.max(), 0, -1):
                batch.board.active[:] = ages >= ago
                batch.step(actions[-ago])
        except RunFailed:
            # Actions that suited the lost episodes may be illegal in these.
            return False
        batch.board.active[:] = True
        self._memory = position["memory"].copy()
        self._remember(actions)
        if all(np.array_equal(array, position[name]) for name, array in self._standing.items()):
            return True
        self._memory, self._log = np.zeros_like(self._memory), []
        return False

    def _remember(self, actions: np.ndarray) -> None:
        batch, going = self._batch, ~self._batch.ended
        self._standing = {
            "episode": batch.board.episode.copy(),
            "age": batch.board.age * going,
            "totals": batch.totals * going[:, None],
            "memory": self._memory.copy(),
            **{f"observation.{index}": array.copy() for index, array in enumerate(arrays(batch.board.current))},
        }
        row_bytes = batch.copies * batch.spaces.actions.size * 4
        needed = min(self._standing["age"].max(), _LONGEST_LOG_BYTES // row_bytes) if batch.simulator.replayable else 0
        self._log.append(actions)
        rows = sum(map(len, self._log))
        while self._log and rows - len(self._log[0]) >= needed:
            rows -= len(self._log.pop(0))

    def _no_actions(self) -> np.ndarray:
        return np.zeros((0, self._batch.copies, self._batch.spaces.actions.size), np.float32)


def _transitions(history: Board, actions: np.ndarray, memories: np.ndarray, greedy: np.ndarray, length: int) -> Rollout:
    """Each copy's first `length` real transitions. `history` starts with the board as it was before the first."""
    after = np.s_[1:]
    rollout = Rollout(
        observation=take(history.current, np.s_[:-1]),
        memory=memories,  # type: ignore[arg-type]
        action=actions,  # type: ignore[arg-type]
        signals=history.signals[after].astype(np.float32),
        terminated=history.terminated[after],
        truncated=history.truncated[after],
        next_observation=take(history.reached, after),
        age=history.age[after].astype(np.int32),
        totals=history.totals[after].astype(np.float32),
        greedy=greedy,  # type: ignore[arg-type]
    )
    if len(actions) == length:
        return rollout
    rows = np.argsort(~history.real[after], axis=0, kind="stable")[:length]
    return take(rollout, (rows, np.arange(history.copies)))
