"""Records how a run's time divides among its phases."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Literal, get_args

Phase = Literal["preparation", "compiling", "training", "selection", "evaluation"]


class _Clock:
    def __init__(self) -> None:
        self.seconds: dict[Phase, float] = defaultdict(float)
        self.phase: Phase = "preparation"
        self._last_switch = time.perf_counter()

    def switch_to(self, phase: Phase) -> None:
        now = time.perf_counter()
        self.seconds[self.phase] += now - self._last_switch
        self.phase = phase
        self._last_switch = now


_clock: ContextVar[_Clock | None] = ContextVar("clock", default=None)


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """Record this thread's phases during the block. Time that is in no other phase counts as preparation."""
    token = _clock.set(_Clock())
    try:
        yield
    finally:
        _clock.reset(token)


@contextlib.contextmanager
def during(phase: Phase) -> Iterator[None]:
    """Count the block's time as this phase, and not as the one around it."""
    clock = _clock.get() or _Clock()
    outer_phase = clock.phase
    clock.switch_to(phase)
    try:
        yield
    finally:
        clock.switch_to(outer_phase)


def seconds_so_far() -> dict[Phase, float]:
    clock = _clock.get() or _Clock()
    clock.switch_to(clock.phase)
    return {phase: round(clock.seconds[phase], 2) for phase in get_args(Phase) if phase in clock.seconds}
