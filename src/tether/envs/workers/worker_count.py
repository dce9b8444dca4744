"""How many workers should step a batch's copies."""

import time
from typing import NamedTuple

import numpy as np
import psutil

from tether.envs.batch import Batch, random_actions
from tether.envs.seeds import Stream
from tether.machine import machine_bytes, usable_cores

_TIMED_STEPS, _TIMED_SECONDS = 40, 0.05
# A shorter wait may be only the coarseness of the processor's clock.
_LEAST_WAIT_SECONDS = 200e-6
# What a worker costs: a core's time to start it, to hand it one step, and to hand it a stretch.
_START_SECONDS, _STEP_HANDOVER_SECONDS, _STRETCH_HANDOVER_SECONDS = 1.0, 60e-6, 600e-6
_LEAST_WORKER_BYTES, _JAX_BYTES, _MOST_WAITING_WORKERS = 150e6, 300e6, 63


def _worker_bytes() -> float:
    """It holds what this process does, such as the simulator's libraries, but for JAX."""
    return max(_LEAST_WORKER_BYTES, psutil.Process().memory_info().rss - _JAX_BYTES)


class Pace(NamedTuple):
    """The seconds for which one copy's step keeps a core busy, and for which it waits on something else."""

    busy: float
    waiting: float = 0.0

    @staticmethod
    def of(batch: Batch) -> "Pace":
        """Times a few random steps of one copy."""
        batch.reset(0, Stream.PROBE)
        rng, timings, start = np.random.default_rng(0), list[tuple[float, float]](), time.perf_counter()
        while len(timings) < 3 or (len(timings) < _TIMED_STEPS and time.perf_counter() - start < _TIMED_SECONDS):
            batch.post(random_actions(batch, rng))
            wall, busy = time.perf_counter(), time.process_time()
            batch.watchdog.run(batch.simulator.step, batch.whereabouts)
            timings.append((time.perf_counter() - wall, time.process_time() - busy))
        # The first may warm something up. The median leaves out the steps in which another process had the core.
        walls, busies = np.transpose(timings[1:])
        waiting = float(min(np.median(walls - busies), (walls - busies).mean()))
        if waiting < _LEAST_WAIT_SECONDS:
            return Pace(float(np.minimum(walls, busies if busies.all() else walls).mean()))
        return Pace(float(busies.mean()), waiting)


class Workload(NamedTuple):
    """`steps` are to be played on `cores`, and a worker could play for `stretch` of them alone."""

    steps: int = 0
    cores: int = 1
    stretch: int = 1

    def best_workers(self, pace: Pace, num_envs: int) -> int:
        """The number that should finish soonest. Where steps wait, that may be more than there are cores."""
        handover = _STEP_HANDOVER_SECONDS if self.stretch == 1 else _STRETCH_HANDOVER_SECONDS / self.stretch

        def seconds(workers: int) -> float:
            slowest = -(-num_envs // (workers + 1)) * (pace.busy + pace.waiting)
            one_round = max(slowest, num_envs * pace.busy / self.cores) + workers * handover
            return self.steps / num_envs * one_round + -(-workers // self.cores) * _START_SECONDS

        room = machine_bytes() / 2 * min(1, self.cores / usable_cores())
        affordable = min(_MOST_WAITING_WORKERS, int(room / _worker_bytes())) if pace.waiting else 0
        return min(range(min(max(self.cores, 1 + affordable), num_envs)), key=seconds)
