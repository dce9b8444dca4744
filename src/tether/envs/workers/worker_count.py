"""Chooses the number of workers for a batch, from the measured time of a step and a simple model of their overhead."""

import math
import time
from typing import NamedTuple

import numpy as np
import psutil

from tether.envs.batch import Batch, random_actions
from tether.envs.seeds import Stream
from tether.machine import machine_bytes, usable_cores

# Steps are timed until either maximum is reached, but never fewer than the minimum.
_MIN_TIMED_STEPS = 3
_MAX_TIMED_STEPS = 40
_MAX_TIMING_SECONDS = 0.05
# A shorter wait may be only an effect of the coarse resolution of the CPU clock.
_MIN_WAIT_SECONDS = 200e-6
# The CPU time that it takes to start a worker, to hand it one step, and to hand it one rollout segment.
_START_SECONDS = 1.0
_STEP_HANDOVER_SECONDS = 60e-6
_SEGMENT_HANDOVER_SECONDS = 600e-6
# The CPU time that a replay algorithm's update typically takes for each step of an environment.
_LEARNING_SECONDS = 200e-6
_MIN_WORKER_BYTES = 150e6
_JAX_BYTES = 300e6
# The most workers that are started for steps that wait, where the number of cores is not the limit.
_MAX_WAITING_WORKERS = 63


def _worker_bytes() -> float:
    """Estimate a worker's memory. It loads what this process has, such as the simulator's libraries, except JAX."""
    return max(_MIN_WORKER_BYTES, psutil.Process().memory_info().rss - _JAX_BYTES)


class StepTime(NamedTuple):
    """How long one step of one environment takes."""

    busy: float  # the seconds for which the step occupies a core
    waiting: float = 0.0  # the seconds for which it waits on something else, such as a socket

    @staticmethod
    def of(batch: Batch) -> "StepTime":
        """Measure a few random steps of a batch that has one environment."""
        wall_seconds, cpu_seconds = _time_steps(batch)
        off_core_seconds = wall_seconds - cpu_seconds
        # The median ignores the steps during which another process had the core.
        waiting = float(min(np.median(off_core_seconds), off_core_seconds.mean()))
        if waiting >= _MIN_WAIT_SECONDS:
            return StepTime(busy=float(cpu_seconds.mean()), waiting=waiting)
        # A CPU time of 0 shows that the CPU clock is too coarse to use.
        busy_seconds = np.minimum(wall_seconds, cpu_seconds) if cpu_seconds.all() else wall_seconds
        return StepTime(busy=float(busy_seconds.mean()))


def _time_steps(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """The wall-clock time and the CPU time of each of a few steps, except the first, which may include warming up."""
    batch.reset(0, Stream.PROBE)
    rng = np.random.default_rng(0)
    wall_seconds = []
    cpu_seconds = []
    deadline = time.perf_counter() + _MAX_TIMING_SECONDS
    for step in range(_MAX_TIMED_STEPS):
        if step >= _MIN_TIMED_STEPS and time.perf_counter() >= deadline:
            break
        batch.write_actions(random_actions(batch, rng))
        wall_start = time.perf_counter()
        cpu_start = time.process_time()
        batch.watchdog.run(batch.simulator.step, batch.describe_current_call)
        wall_seconds.append(time.perf_counter() - wall_start)
        cpu_seconds.append(time.process_time() - cpu_start)
    return np.array(wall_seconds[1:]), np.array(cpu_seconds[1:])


class Workload(NamedTuple):
    """The work that a batch has to do, and the cores that it may use."""

    steps: int = 0  # in total, over all environments
    cores: int = 1
    segment_length: int = 1  # how many steps a worker can take alone, or 1 if it needs each action sent
    is_beside_updates: bool = False  # whether the learner uses the cores at the same time
    fetches_raw_outputs: bool = False  # whether each observation is asked for, as a user's controller needs

    def best_workers(self, pace: StepTime, num_envs: int) -> int:
        """The number of workers that should finish soonest. If the steps wait, it may exceed the number of cores."""
        max_workers = self.cores - 1
        if pace.waiting:
            max_workers = max(max_workers, min(_MAX_WAITING_WORKERS, self._workers_that_fit_in_memory()))
        max_workers = min(max_workers, num_envs - 1)
        return min(range(max_workers + 1), key=lambda workers: self._estimated_seconds(pace, num_envs, workers))

    def _workers_that_fit_in_memory(self) -> int:
        available_bytes = machine_bytes() / 2 * min(1, self.cores / usable_cores())
        return int(available_bytes / _worker_bytes())

    def _estimated_seconds(self, pace: StepTime, num_envs: int, workers: int) -> float:
        largest_share = math.ceil(num_envs / (workers + 1))
        slowest_process_seconds = largest_share * (pace.busy + pace.waiting)
        cpu_bound_seconds = num_envs * (pace.busy + self.is_beside_updates * _LEARNING_SECONDS) / self.cores
        handover_seconds = (
            _STEP_HANDOVER_SECONDS if self.segment_length == 1 else _SEGMENT_HANDOVER_SECONDS / self.segment_length
        )
        if self.fetches_raw_outputs:
            handover_seconds += largest_share * _STEP_HANDOVER_SECONDS
        batch_step_seconds = max(slowest_process_seconds, cpu_bound_seconds) + workers * handover_seconds
        start_seconds = math.ceil(workers / self.cores) * _START_SECONDS
        return self.steps / num_envs * batch_step_seconds + start_seconds
