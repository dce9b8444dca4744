"""The cores and the memory that this process may really use."""

import math
import os
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

_PROCESS = Path("/proc/self")
# Above memory.high a process is not killed, but it is throttled until it nearly stops.
_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")


class CpuAllowance(NamedTuple):
    """The CPU that a process may use: the cores that it may run on, and each cgroup's quota as a number of cores."""

    host: str  # the machine's name
    cores: list[int]
    quotas: dict[str, float]

    @staticmethod
    def own() -> "CpuAllowance":
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
        quotas = {}
        for group in _cgroups("cpu"):
            match _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"):
                case [quota, period]:
                    quotas[str(group)] = quota / period
        return CpuAllowance(socket.gethostname(), sorted(cores), quotas)

    def share(self, claims: Sequence["CpuAllowance"]) -> int:
        """This process's cores, when they are shared with `claims`: the allowances of all processes, itself too."""
        on_this_host = [claim for claim in claims if claim.host == self.host]
        limits = [sum(1 / sum(core in claim.cores for claim in on_this_host) for core in self.cores)]
        for group, quota in self.quotas.items():
            limits.append(math.ceil(quota) / sum(group in claim.quotas for claim in on_this_host))
        # The small term keeps a sum of fractions from being rounded down.
        return max(1, int(min(limits) + 1e-6))


# This process's share of the cores, once it has joined a run of several processes. A process joins only one such run.
_joined_share: int | None = None


def share_cores(claims: Sequence[CpuAllowance]) -> None:
    """Record this process's share, given the claims of all the processes of its run."""
    global _joined_share
    _joined_share = CpuAllowance.own().share(claims)


def usable_cores() -> int:
    own = CpuAllowance.own()
    return own.share([own])


def own_cores(processes: int = 1, machines: int = 1) -> int:
    """This process's share of the cores. Until `share_cores` has been called, an even division is assumed."""
    return _joined_share or max(1, usable_cores() * machines // processes)


def machine_bytes() -> int:
    """The machine's memory, or its container's or job's share."""
    files = (group / name for group in _cgroups("memory") for name in _MEMORY_LIMITS)
    return min([psutil.virtual_memory().total, *(limit for file in files for limit in _numbers(file))])


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroups, of version 1 or 2, and of their parents, whose limits hold too."""
    path_by_file_system = {}
    for line in _text(_PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            path_by_file_system["cgroup2"] = Path(path)
        elif controller in controllers.split(","):
            path_by_file_system["cgroup"] = Path(path)
    for line in _text(_PROCESS / "mountinfo").splitlines():
        _, _, _, root, mount_point, *_, file_system, _, options = line.split()
        has_controller = file_system == "cgroup2" or controller in options.split(",")
        if file_system in path_by_file_system and has_controller:
            group = path_by_file_system[file_system]
            # A container may have only its own part of the tree mounted.
            below_mount = group.relative_to(root) if group.is_relative_to(root) else Path()
            yield from (mount_point / part for part in (below_mount, *below_mount.parents))


def _numbers(*files: Path) -> list[int]:
    """The numbers in these files. The list is empty where there is no limit, which is written as "max" or -1."""
    words = [word for file in files for word in _text(file).split()]
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""
