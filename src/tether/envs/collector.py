"""Collects rollouts from a batch of environments, and brings that batch back to where it stood."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from tether.envs.batch import Batch
from tether.envs.board import Board, arrays
from tether.envs.seeds import Stream, derive
from tether.errors import RunFailed
from tether.experience.placement import Placement
from tether.experience.rollout import Rollout, acts_greedily, take
from tether.networks import Acting, Explorer

# Actions are kept, to replay the episodes in progress, for at most this many bytes. Older episodes restart instead.
_LONGEST_LOG_BYTES = 32 << 20
# A lone copy's episode may never end, so its turn does.
_LONGEST_TURN = 1024

# Where the environments stand between rollouts: named arrays, which a checkpoint stores.
Position = dict[str, Any]


class Collecting(NamedTuple):
    """What a collector is made for. With `greedy`, some copies act greedily."""

    explorer: Explorer  # one of the form that it will be given
    shape: tuple[int, int]  # steps and copies, over all processes
    seed: int
    greedy: bool
    placement: Placement
    workers: int | None  # None picks the number that should play `steps` in this process soonest
    steps: int


class Collected(NamedTuple):
    """`rollout` is on the devices, or None if it was abandoned. `steps` is how many real steps were made either way."""

    rollout: Rollout | None
    steps: int
    position: Position
    failures: int = 0


class Collector(Protocol):
    workers: int

    def go_to(self, position: Position | None) -> tuple[Position, bool]:
        """Starts, or returns to a position. False if that could not be reproduced, and episodes start afresh."""

    def collect(
        self, explorer: Explorer, position: Position, update: int, room: int, stop: Callable[[], bool]
    ) -> Collected:
        """One rollout from the position that it last gave, in at most `room` steps."""

    def batch(self) -> Batch:
        """This process's environments, to be judged on once training has ended."""

    def close(self) -> None: ...


class _Log:
    """Past actions. They are one array to whoever saves them, but are not joined until then."""

    def __init__(self, parts: list[np.ndarray], needed: int) -> None:
        rows = sum(map(len, parts))
        while len(parts) > 1 and rows - len(parts[0]) >= needed:
            rows -= len(parts.pop(0))
        self.parts = parts

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.concatenate(self.parts)


class HostCollector:
    """For simulators outside JAX. Every action of a rollout comes from the weights that `collect` was given."""

    def __init__(self, batch: Batch, asked: Collecting) -> None:
        self._batch, self.workers, self._asked, placement = batch, batch.workers, asked, asked.placement
        self._acting = Acting(placement.local(asked.explorer), placement.acting_device)

    def collect(
        self, explorer: Explorer, position: Position, update: int, room: int, stop: Callable[[], bool]
    ) -> Collected:
        batch, board, asked, squash = self._batch, self._batch.board, self._asked, explorer.controller.squash
        (length, _), placement, memory = asked.shape, asked.placement, position["memory"]
        self._acting.use(explorer := placement.local(explorer))
        rng = np.random.default_rng(derive(asked.seed, Stream.NOISE, placement.rank, update))
        records, actions, memories, steps = [board.raw.copy()], list[np.ndarray](), [], 0
        # Where a simulator spends steps on resets, a copy needs more than `length` of them to fill its rows. One that
        # is full goes on stepping with the rest, and what it does then is counted and not learned from.
        failed = board.failures.sum()
        fillers, greedy = np.zeros(batch.copies, int), np.zeros(batch.copies, bool)
        measuring, turns = asked.greedy and float(explorer.straying) != 1, []
        while (missing := length + fillers.max() - len(actions)) > 0:
            shape = missing, batch.copies, explorer.noise_size
            for noise in explorer.shaped(rng.standard_normal(shape, np.float32)):
                if stop() or steps + batch.copies > room:
                    return Collected(None, steps, position)
                if measuring:
                    greedy = self._greedy_copies()
                    noise[greedy] = 0
                memories.append(memory)
                action, memory = self._acting(board.current, memory, noise)
                batch.step(squash(action))
                records.append(board.raw.copy())
                actions.append(action)
                turns.append(greedy)
                steps += batch.real_steps
                if batch.real_steps < batch.copies:
                    fillers += ~board.real
                if memory.size:
                    memory = np.where((batch.ended | ~board.real)[:, None], np.float32(0), memory)
        taken = np.array(actions), np.array(memories), np.array(turns)
        rollout = _transitions(board.history(np.array(records)), *taken, length)
        position = self._position(memory, [*position["actions"].parts, squash(taken[0])])
        return Collected(placement.put_rollout(rollout), steps, position, int(board.failures.sum() - failed))

    def _greedy_copies(self) -> np.ndarray:
        batch, board = self._batch, self._batch.board
        if batch.copies > 1:
            return acts_greedily(np.arange(batch.copies) + board.episode)
        return acts_greedily(board.episode + board.age * ~batch.ended // _LONGEST_TURN)

    def go_to(self, position: Position | None) -> tuple[Position, bool]:
        if position and (reached := self._replay(position)):
            return reached, True
        batch, actor = self._batch, self._asked.explorer.controller.actor
        batch.reset(self._asked.seed, Stream.TRAINING, position["episode"] + 1 if position else 0)
        no_actions = np.zeros((0, batch.copies, actor.actions.size), np.float32)
        return self._position(actor.initial_memory(batch.copies), [no_actions]), not position

    def batch(self) -> Batch:
        return self._batch

    def close(self) -> None:
        self._batch.close()

    def _replay(self, position: Position) -> Position | None:
        """Simulators cannot be saved. Each episode has its own seed, so playing its actions again restores it."""
        batch, ages, actions = self._batch, position["age"], np.asarray(position["actions"])
        if not batch.simulator.replayable or ages.max() > len(actions):
            return None
        batch.reset(self._asked.seed, Stream.TRAINING, position["episode"])
        try:
            for ago in range(ages.max(), 0, -1):
                batch.board.active[:] = ages >= ago
                batch.step(actions[-ago])
        except RunFailed:
            # Actions that suited the lost episodes may be illegal in these.
            return None
        batch.board.active[:] = True
        reached = self._position(position["memory"], [actions])
        return (
            reached
            if all(np.array_equal(reached[x], position.get(x, ())) for x in reached.keys() - {"actions"})
            else None
        )

    def _position(self, memory: np.ndarray, actions: list[np.ndarray]) -> Position:
        batch, going = self._batch, ~self._batch.ended
        ages, row_bytes = batch.board.age * going, batch.copies * batch.spaces.actions.size * 4
        return {
            "episode": batch.board.episode.copy(),
            "age": ages,
            "totals": batch.totals * going[:, None],
            "memory": memory,
            "actions": _Log(actions, min(ages.max(), _LONGEST_LOG_BYTES // row_bytes) * batch.simulator.replayable),
            **{f"observation.{index}": array.copy() for index, array in enumerate(arrays(batch.board.current))},
        }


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
