"""Gives each run on a machine its own CPU cores, because executors do not. A lock file marks each claim on a core."""

import contextlib
import os
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

from tether.machine import usable_cores


@contextlib.contextmanager
def claimed_cores(count: int) -> Iterator[list[int]]:
    """Claim `count` of this process's cores until the context ends, preferring those with the fewest runs on them.

    The list is empty if there is no choice to make: the system cannot pin processes, or has no more than `count` cores.
    """
    if not hasattr(os, "sched_setaffinity") or usable_cores() <= count:
        yield []
        return
    cores = sorted(os.sched_getaffinity(0))
    # Containers on one machine cannot see each other's claims, so they must not all choose the first core.
    random.SystemRandom().shuffle(cores)
    lock_folder = Path(tempfile.gettempdir(), f"tether-cores-{os.getuid()}")
    chosen: list[int] = []
    with contextlib.ExitStack() as held_locks:
        # The first run on a core holds its lock 0, the second its lock 1, and so on.
        lock_number = 0
        while len(chosen) < count:
            for core in cores:
                if len(chosen) < count and core not in chosen:
                    with contextlib.suppress(filelock.Timeout):
                        held_locks.enter_context(filelock.FileLock(lock_folder / f"{core}.{lock_number}", timeout=0))
                        chosen.append(core)
            lock_number += 1
        yield sorted(chosen)
