"""Provides the executor that runs a study's jobs: the user's own, or by default one child process for each core."""

import contextlib
import os
import queue
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tether.errors import TetherError
from tether.machine import CpuAllowance, usable_cores
from tether.studies.child import SHARED_GPU_VARIABLES, Child, assign_child_to_thread


def adapt_executor(given: Any) -> Any:
    """Turn the user's executor into an object whose `submit` returns a future. None stays None."""
    # A Dask client makes such an executor on request.
    executor = given.get_executor() if hasattr(given, "get_executor") else given
    if executor is not None and not hasattr(executor, "submit"):
        raise TetherError(
            f"executor must be a concurrent.futures executor, or one of submitit's, not {executor!r:.60}."
        )
    if any(kind.__module__.startswith("submitit.") for kind in type(executor).__mro__):
        # This import needs submitit, which is an optional dependency.
        from tether.studies.slurm_jobs import SlurmExecutor

        return SlurmExecutor(executor)
    return executor


@contextlib.contextmanager
def local_executor() -> Iterator[ThreadPoolExecutor]:
    """An executor with a thread for each usable core. Each thread passes its jobs to a child process of its own."""
    child_count = usable_cores()
    cores = CpuAllowance.own().cores if hasattr(os, "sched_setaffinity") else []
    # Under a CPU quota there are more cores to run on than may be used at once, so a child may get several.
    children = [Child(cores[index::child_count]) for index in range(child_count)]
    unassigned = queue.Queue[Child]()
    for child in children:
        unassigned.put(child)
    executor = ThreadPoolExecutor(child_count, initializer=assign_child_to_thread, initargs=(unassigned,))
    try:
        yield executor
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
        for child in children:
            child.close()


@contextlib.contextmanager
def sharing_the_gpu() -> Iterator[None]:
    """Stop JAX from reserving the GPU's memory in this process, which only checks the runs and loads their policies."""
    added = {name: value for name, value in SHARED_GPU_VARIABLES.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
