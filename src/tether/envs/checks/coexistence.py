"""Finds out whether two copies of an environment can exist at once, and whether they leave each other alone."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from tether.envs.batch import Batch, random_actions
from tether.envs.seeds import Stream, global_generators_kept, seed_global_generators

_STEPS = 16
# Chance gives a sign in every one of so many rounds about once in a million.
_ROUNDS, _COIN_ROUNDS = 10, 20


class Overdue(BaseException):
    """It is no `Exception`, so that a constructor's own retries do not swallow it."""


@contextlib.contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Breaks a wait on a lock, a file or a socket. Only a POSIX main thread can be given one."""
    if not hasattr(signal, "pthread_kill") or threading.current_thread() is not threading.main_thread():
        yield
        return

    def overdue(*_: Any) -> None:
        raise Overdue

    before = signal.signal(signal.SIGALRM, overdue)
    timer = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGALRM))
    try:
        timer.start()
        yield
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGALRM, before or signal.SIG_DFL)


def tramples(batch: Batch, in_step: bool = False) -> bool:
    """Whether what copy 0 does depends on what the last one does. To share only a global generator is harmless.

    The other is first left alone. Copies that can only move `in_step` are given other seeds and actions instead.
    """
    own = np.arange(batch.num_envs) == 0
    turns: list[Any] = [True] if in_step else [own, own[::-1]]

    def trace(company: bool) -> np.ndarray:
        (rng, other), rows, movers = map(np.random.default_rng, (0, 1 + company)), [], turns[: 1 + company]
        seed_global_generators()
        for who in movers:
            batch.reset(0, Stream.PROBE, company * ~own, active=who)
        for step in range(_STEPS):
            actions = np.where(own[:, None], random_actions(batch, rng), random_actions(batch, other))
            for who in reversed(movers):
                seed_global_generators(1 + step)
                batch.step_buffer.active[:] = who
                batch.step(actions)
            rows.append(batch.outcome(0))
            if batch.ended[0]:
                break
        return np.pad(rows, [(0, _STEPS - len(rows)), (0, 0)])

    def follows_the_other(episode: int) -> bool:
        for who in turns:
            batch.reset(0, Stream.PROBE, episode, active=who)
        starts = np.hstack([part[[0, -1]].reshape(2, -1) for part in batch.step_buffer.current.parts]).astype(float)
        batch.step_buffer.active[:] = turns[0]
        batch.step(random_actions(batch, np.random.default_rng(episode)))
        from_own, from_other = np.abs(starts - batch.outcome(0)[2 : 2 + starts.shape[1]]).sum(1)
        return from_other < from_own

    with global_generators_kept():
        alone = trace(False)
        differing = ~_same(trace(True), alone)
        if not differing.any():
            return False
        for _ in range(_ROUNDS):
            differing &= _same(trace(False), alone)
            if not differing.any() or not (differing := differing & ~_same(trace(True), alone)).any():
                # Chance that no seed repeats explains it, or hides it. A shared simulator still goes on from wherever
                # it was last put.
                return all(map(follows_the_other, range(_COIN_ROUNDS)))
    return True


def _same(trace: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.isclose(trace, other, rtol=1e-5, atol=1e-9)
