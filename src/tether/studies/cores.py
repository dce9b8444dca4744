"""Gives each run that an executor starts on a machine cores of its own, since executors do not."""

import contextlib
import itertools
import os
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

from tether.machine import usable_cores


@contextlib.contextmanager
def claimed_cores(count: int) -> Iterator[list[int]]:
    """So many of this process's cores, those with the fewest runs first. It is empty if there are no more to be had."""
    if not hasattr(os, "sched_setaffinity") or usable_cores() <= count:
        yield []
        return
    free = sorted(os.sched_getaffinity(0))
    # Containers on one machine do not see each other's claims, and must not all choose the first core.
    random.SystemRandom().shuffle(free)
    claims = Path(tempfile.gettempdir(), f"tether-cores-{os.getuid()}")
    chosen: list[int] = []
    with contextlib.ExitStack() as held:
        for runs_before in itertools.count():
            for core in free:
                if len(chosen) < count and core not in chosen:
                    with contextlib.suppress(filelock.Timeout):
                        held.enter_context(filelock.FileLock(claims / f"{core}.{runs_before}", timeout=0))
                        chosen.append(core)
            if len(chosen) == count:
                break
        yield sorted(chosen)
