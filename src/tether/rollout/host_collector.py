"""Collects rollouts from a simulator outside JAX, by running the behaviour policy (the explorer) in it.

A position is what is saved of the environments between rollouts. It holds the actions of the episodes in progress,
which are replayed to restore the simulator. Variates are the random numbers from which an action is sampled.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from tether.envs.batch import Batch
from tether.envs.environment import Environment
from tether.envs.seeds import Stream, derive_seed
from tether.envs.workers.pool import WorkerPool
from tether.envs.workers.worker_count import Workload
from tether.errors import RunFailed
from tether.machine import own_cores
from tether.policy.acting import Acting
from tether.policy.explorers import Explorer
from tether.policy.program import Program
from tether.rollout.collector import Collected, CollectorOptions, Position
from tether.rollout.record import Rollout, take
from tether.rollout.segment import Segment, SegmentResult, SegmentSteps

# Past actions are kept, to replay the episodes in progress, up to this many bytes. Older episodes restart instead.
_MAX_ACTION_LOG_BYTES = 32 << 20


class _ActionLog:
    """Past actions. They are one array to whoever saves them, but are not joined until then."""

    def __init__(self, parts: list[np.ndarray], needed_rows: int) -> None:
        rows = sum(map(len, parts))
        while len(parts) > 1 and rows - len(parts[0]) >= needed_rows:
            rows -= len(parts.pop(0))
        self.parts = parts

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.concatenate(self.parts)


class HostCollector:
    def __init__(self, environment: Environment, options: CollectorOptions) -> None:
        self._options = options  # its `shape` is (steps, environments)
        self._spaces = environment.spaces
        placement = options.placement
        explorer = placement.local(options.explorer)
        self._acting = Acting(explorer, placement.acting_device)
        variates = self._acting.variates(explorer.deterministic_noise())
        self._example_inputs = self._spaces.blank(()), explorer.controller.initial_memory(), variates
        # If the controller has a NumPy program, workers collect a whole rollout alone. Otherwise they wait every step.
        # They also wait if a guard hands over to a Python object, which only this process has.
        self._calls_fallback = bool(environment.guard and environment.guard.make_fallback)
        is_portable = self._acting.program(*self._example_inputs) and not self._calls_fallback
        steps_alone = options.shape[0] if is_portable else 1
        cores = own_cores(placement.processes, placement.machines)
        workload = Workload(options.steps, cores, steps_alone, is_beside_updates=options.lag > 0)
        num_envs = options.shape[1] // placement.processes
        self._batch = environment.open(num_envs, options.workers, placement.rank * num_envs, workload)
        self.workers = self._batch.workers

    def collect(
        self, explorer: Explorer, position: Position, index: int, max_steps: int, stop: Callable[[], bool]
    ) -> Collected:
        batch = self._batch
        placement = self._options.placement
        length = self._options.shape[0]
        explorer = placement.local(explorer)
        self._acting.use(explorer)
        controller = self._acting.program(*self._example_inputs) or self._acting
        rng = np.random.default_rng(derive_seed(self._options.seed, Stream.NOISE, placement.rank, index))
        # Zero noise gives the deterministic action. No environment takes it while all actions are uniformly random.
        deterministic_variates = None
        if self._options.deterministic and float(explorer.random_share) != 1:
            deterministic_variates = self._acting.variates(explorer.deterministic_noise())
        failures_before = batch.step_buffer.failures.sum()

        # Where a simulator spends steps on resets, an environment needs more than `length` steps to fill its rows.
        # One that is full goes on stepping with the rest. Those steps are counted, but are not learned from.
        segments: list[SegmentSteps] = []
        memory = position["memory"]
        step_count = 0
        filled_rows = np.zeros(batch.num_envs, int)
        variates = np.zeros(0)
        while filled_rows.min() < length:
            if not len(variates):
                shape = (length - filled_rows.min(), batch.num_envs, explorer.noise_size)
                variates = self._acting.variates(explorer.correlated(rng.standard_normal(shape, np.float32)))
            # Take only as many rows of steps as `max_steps` still allows.
            affordable, variates = np.split(variates, [(max_steps - step_count) // batch.num_envs])
            if not len(affordable):
                return Collected(None, step_count, position)
            rows = range(batch.num_envs)
            result = self._play(Segment(controller, memory, affordable, deterministic_variates, rows, len(rows)), stop)
            step_count += result.real_step_count
            memory = result.memory
            if result.steps is None:
                return Collected(None, step_count, position)
            segments.append(result.steps)
            filled_rows += result.steps.real.sum(0)

        steps = _joined(segments, axis=0)
        position = self._position(memory, [*position["actions"].parts, steps.applied_action])
        failures = int(batch.step_buffer.failures.sum() - failures_before)
        rollout = self._rollout(steps, self._options.policy_version(index))
        return Collected(placement.put_rollout(rollout), step_count, position, failures)

    def go_to(self, position: Position | None) -> tuple[Position, bool]:
        reached = self._replay(position) if position else None
        if reached:
            return reached, True
        batch = self._batch
        batch.reset(self._options.seed, Stream.TRAINING, position["episode"] + 1 if position else 0)
        memory = self._options.explorer.controller.initial_memory(batch.num_envs)
        no_actions = np.zeros((0, batch.num_envs, self._spaces.actions.size), np.float32)
        return self._position(memory, [no_actions]), not position

    def batch(self) -> Batch:
        return self._batch

    def close(self) -> None:
        self._batch.close()

    def _play(self, segment: Segment, stop: Callable[[], bool]) -> SegmentResult:
        pool = self._batch.simulator
        is_portable = isinstance(segment.controller, Program) and not self._calls_fallback
        if not (isinstance(pool, WorkerPool) and pool.can_play_segments and is_portable):
            return segment.play(self._batch, stop)
        shares, step_counts, memories = zip(*pool.play(segment, self._batch, stop), strict=True)
        steps = _joined(shares, axis=1) if all(shares) else None
        return SegmentResult(steps, sum(step_counts), np.concatenate(memories))

    def _rollout(self, steps: SegmentSteps, policy_version: int) -> Rollout:
        """Keep the first `length` real steps of each environment. A step that was spent on a reset is not real."""
        length, _ = self._options.shape
        if len(steps.real) > length:
            rows = np.argsort(~steps.real, axis=0, kind="stable")[:length]
            steps = take(steps, (rows, np.arange(rows.shape[1])))
        recorded: dict[str, Any] = {name: value for name, value in steps._asdict().items() if name in Rollout._fields}
        recorded["applied_action"] = self._spaces.actions.clipped(steps.applied_action)
        recorded["log_prob"] = self._acting.log_prob(steps.distribution, steps.action)
        recorded["policy_version"] = np.full(steps.real.shape, policy_version, np.int32)
        return Rollout(**recorded)

    def _replay(self, position: Position) -> Position | None:
        """Reset each episode with its own seed and repeat its actions. Return None if that gives another position."""
        batch = self._batch
        episode_steps = position["age"]
        actions = np.asarray(position["actions"])
        if not batch.simulator.replayable or episode_steps.max() > len(actions):
            return None
        batch.reset(self._options.seed, Stream.TRAINING, position["episode"])
        try:
            for steps_ago in range(episode_steps.max(), 0, -1):
                batch.step_buffer.active[:] = episode_steps >= steps_ago
                batch.step(actions[-steps_ago])
        except RunFailed:
            # Actions that suited the lost episodes may be illegal in these.
            return None
        batch.step_buffer.active[:] = True
        reached = self._position(position["memory"], [actions])
        is_same = all(np.array_equal(reached[name], position.get(name, ())) for name in reached.keys() - {"actions"})
        return reached if is_same else None

    def _position(self, memory: np.ndarray, actions: list[np.ndarray]) -> Position:
        batch = self._batch
        in_progress = ~batch.ended
        episode_steps = batch.step_buffer.episode_step * in_progress
        row_bytes = batch.num_envs * self._spaces.actions.size * 4  # actions are float32
        needed_rows = min(episode_steps.max(), _MAX_ACTION_LOG_BYTES // row_bytes) if batch.simulator.replayable else 0
        return {
            "episode": batch.step_buffer.episode.copy(),
            "age": episode_steps,
            "totals": batch.totals * in_progress[:, None],
            "memory": memory,
            "actions": _ActionLog(actions, needed_rows),
            **{f"observation.{index}": array.copy() for index, array in enumerate(batch.step_buffer.current.arrays)},
        }


def _joined(parts: Sequence[SegmentSteps], axis: int) -> SegmentSteps:
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda *arrays: np.concatenate(arrays, axis), *parts)
