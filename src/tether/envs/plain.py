"""Adapts a plain Gymnasium environment, whose copies are stepped one by one, here and in workers."""

import contextlib
import time
from typing import Any

import numpy as np

from tether.envs.batch import Batch
from tether.envs.board import Simulator
from tether.envs.copies import Copies, close, mask_method, require_distinct
from tether.envs.environment import Environment, random_actions
from tether.envs.pool import Pool, best_workers, pack
from tether.envs.seeds import Stream
from tether.envs.worker import Job
from tether.errors import TetherError

_TIMED_STEPS, _TIMED_SECONDS = 20, 0.05


class PlainEnvironment(Environment):
    separate = takes_workers = shows_attributes = True

    def _inspect(self) -> None:
        made = self.made
        if not all(hasattr(made, name) for name in ("reset", "step", "observation_space", "action_space")):
            raise TetherError(
                f"{made!r:.60} is not an environment: it needs reset, step, observation_space and action_space. "
                "Give a Gymnasium id, file.py:Class, a class, a function that makes one, or an instance."
            )
        self.fixed_copies = 1 if self.source.is_instance else None
        self.spaces = self._spaces_on_reset(made.observation_space, made.action_space, mask_method(made) is not None)

    def _simulator(self, copies: int, workers: int) -> Simulator:
        if workers:
            # A share of one copy could not notice a factory that always returns the same object.
            other = self.source.make()
            close(other)
            require_distinct([self.made, other])
            return Pool(self._job(copies), workers, self._render_mode)
        envs = [self.source.make(None if index else self._render_mode) for index in range(copies)]
        return Copies(envs, *self._board(copies), self.cap, owned=not self.source.is_instance)

    def trial_batch(self, env: Any = None) -> Batch:
        return Batch(Copies([self.made if env is None else env], *self._board(1), self.cap, owned=False))

    def _fastest_workers(self, copies: int, steps: int, cores: int) -> int:
        """Times a few steps of the spare copy."""
        if min(copies, cores) == 1 or not best_workers(0.01, copies, steps, cores):
            return 0
        try:
            pack(self._job(copies))
            with contextlib.closing(self.trial_batch()) as batch:
                batch.reset(0, Stream.PROBE)
                rng, seconds = np.random.default_rng(0), [0.0]
                while len(seconds) <= _TIMED_STEPS and sum(seconds) < _TIMED_SECONDS:
                    batch.post(random_actions(batch, rng))
                    start = time.perf_counter()
                    batch.simulator.step()
                    seconds.append(time.perf_counter() - start)
        except TetherError:
            # The run itself will meet the same fault, and can say where.
            return 0
        return best_workers(float(np.median(seconds[1:])), copies, steps, cores)

    def _job(self, copies: int) -> Job:
        return Job(self.source, self.spaces, self.costs, self.cap, copies)
