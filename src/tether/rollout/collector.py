"""Collects rollouts from a batch of environments, and brings that batch back to where it stood."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from tether.envs.batch import Batch
from tether.envs.seeds import Stream, derive
from tether.envs.workers.pool import WorkerPool
from tether.errors import RunFailed
from tether.policy.acting import Acting
from tether.policy.controller import Explorer
from tether.rollout.placement import Placement
from tether.rollout.record import Rollout, take
from tether.rollout.segment import Segment, SegmentResult, SegmentSteps

# Actions are kept, to replay the episodes in progress, for at most this many bytes. Older episodes restart instead.
_LONGEST_LOG_BYTES = 32 << 20

# Where the environments stand between rollouts: named arrays, which a checkpoint stores.
Position = dict[str, Any]


class CollectorOptions(NamedTuple):
    """What a collector is made for. With `deterministic`, some copies act greedily."""

    explorer: Explorer  # one of the form that it will be given
    shape: tuple[int, int]  # steps and copies, over all processes
    seed: int
    deterministic: bool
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

    def __init__(self, opened: Callable[[int], Batch], asked: CollectorOptions) -> None:
        """`opened` gives the batch, and is told for how many steps a worker could play alone."""
        self._acting = Acting(asked.placement.local(asked.explorer), asked.placement.acting_device)
        self._batch = opened(asked.shape[0] if self._acting.plain else 1)
        self.workers, self._asked = self._batch.workers, asked

    def collect(
        self, explorer: Explorer, position: Position, update: int, room: int, stop: Callable[[], bool]
    ) -> Collected:
        batch, step_buffer, asked, controller = self._batch, self._batch.step_buffer, self._asked, explorer.controller
        (length, _), placement, memory = asked.shape, asked.placement, position["memory"]
        self._acting.use(explorer := placement.local(explorer))
        rng = np.random.default_rng(derive(asked.seed, Stream.NOISE, placement.rank, update))
        plain, failed, rows = self._acting.plain, step_buffer.failures.sum(), range(batch.num_envs)
        dice, calm = plain.dice if plain else np.asarray, None
        if asked.deterministic and float(explorer.random_share) != 1:
            calm = dice(np.zeros(explorer.noise_size, np.float32))
        # Where a simulator spends steps on resets, a copy needs more than `length` of them to fill its rows. One that
        # is full goes on stepping with the rest, and what it does then is counted and not learned from.
        parts, steps, filled, noise = list[SegmentSteps](), 0, np.zeros(batch.num_envs, int), np.zeros(0)
        while (missing := length - filled.min()) > 0:
            if not len(noise):
                shape = missing, batch.num_envs, explorer.noise_size
                noise = dice(explorer.shaped(rng.standard_normal(shape, np.float32)))
            now, noise = np.split(noise, [(room - steps) // batch.num_envs])
            if not len(now):
                return Collected(None, steps, position)
            stretch = Segment(plain or self._acting, controller.squashed, memory, now, calm, rows, batch.num_envs)
            part, count, memory = self._play(stretch, stop)
            steps += count
            if part is None:
                return Collected(None, steps, position)
            parts.append(part)
            filled += part.real.sum(0)
        played = _joined(parts, 0)
        position = self._position(memory, [*position["actions"].parts, controller.squash(played.action)])
        failures = int(step_buffer.failures.sum() - failed)
        return Collected(placement.put_rollout(_transitions(played, length)), steps, position, failures)

    def _play(self, stretch: Segment, stop: Callable[[], bool]) -> SegmentResult:
        """Workers that can hold the actor play the whole stretch alone."""
        batch, pool = self._batch, self._batch.simulator
        if not (isinstance(pool, WorkerPool) and pool.plays_apart and self._acting.plain):
            return stretch.play(batch, stop)
        shares, counts, memories = zip(*pool.play(stretch, batch, stop), strict=True)
        return SegmentResult(_joined(shares, 1) if all(shares) else None, sum(counts), np.concatenate(memories))

    def go_to(self, position: Position | None) -> tuple[Position, bool]:
        if position and (reached := self._replay(position)):
            return reached, True
        batch, actor = self._batch, self._asked.explorer.controller.actor
        batch.reset(self._asked.seed, Stream.TRAINING, position["episode"] + 1 if position else 0)
        no_actions = np.zeros((0, batch.num_envs, actor.actions.size), np.float32)
        return self._position(actor.initial_memory(batch.num_envs), [no_actions]), not position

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
                batch.step_buffer.active[:] = ages >= ago
                batch.step(actions[-ago])
        except RunFailed:
            # Actions that suited the lost episodes may be illegal in these.
            return None
        batch.step_buffer.active[:] = True
        reached = self._position(position["memory"], [actions])
        return (
            reached
            if all(np.array_equal(reached[x], position.get(x, ())) for x in reached.keys() - {"actions"})
            else None
        )

    def _position(self, memory: np.ndarray, actions: list[np.ndarray]) -> Position:
        batch, going = self._batch, ~self._batch.ended
        ages, row_bytes = batch.step_buffer.episode_step * going, batch.num_envs * batch.spaces.actions.size * 4
        return {
            "episode": batch.step_buffer.episode.copy(),
            "age": ages,
            "totals": batch.totals * going[:, None],
            "memory": memory,
            "actions": _Log(actions, min(ages.max(), _LONGEST_LOG_BYTES // row_bytes) * batch.simulator.replayable),
            **{f"observation.{index}": array.copy() for index, array in enumerate(batch.step_buffer.current.arrays)},
        }


def _joined(parts: Sequence[SegmentSteps], axis: int) -> SegmentSteps:
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda *arrays: np.concatenate(arrays, axis), *parts)


def _transitions(steps: SegmentSteps, length: int) -> Rollout:
    """Each copy's first `length` real ones."""
    rollout = Rollout(*(getattr(steps, name) for name in Rollout._fields))
    if len(steps.real) == length:
        return rollout
    rows = np.argsort(~steps.real, axis=0, kind="stable")[:length]
    return take(rollout, (rows, np.arange(rows.shape[1])))
