"""The cores and the memory that this process may really use."""

import os
from pathlib import Path

import psutil


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def own_cores(processes: int = 1, machines: int = 1) -> int:
    """This process's share, in a run of so many processes on so many machines."""
    return max(1, usable_cores() * machines // processes)


def machine_bytes() -> int:
    """The machine's memory, or its container's share."""
    group = Path("/sys/fs/cgroup/memory.max")
    allowed = group.read_text().strip() if group.exists() else ""
    return min(psutil.virtual_memory().total, int(allowed) if allowed.isdigit() else 2**63)
