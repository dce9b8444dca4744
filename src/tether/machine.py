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


class Claim(NamedTuple):
    """The cores that a process may run on, and the cores' worth of time that each of its cgroups allows."""

    host: str
    cores: list[int]
    quotas: dict[str, float]

    @staticmethod
    def own() -> "Claim":
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
        quotas = {}
        for group in _groups("cpu"):
            match _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"):
                case [quota, period]:
                    quotas[str(group)] = quota / period
        return Claim(socket.gethostname(), sorted(cores), quotas)

    def share(self, claims: Sequence["Claim"]) -> int:
        """Each core and quota is divided among those of `claims` that have it. This is one of them."""
        near = [claim for claim in claims if claim.host == self.host]
        cores = sum(1 / sum(core in claim.cores for claim in near) for core in self.cores)
        quotas = [math.ceil(size) / sum(name in claim.quotas for claim in near) for name, size in self.quotas.items()]
        return max(1, int(min([cores, *quotas]) + 1e-6))


# The share of a process that has joined others. It joins once, and for life.
_joined_share: int | None = None


def share_cores(claims: Sequence[Claim]) -> None:
    """Takes note of the claims of all the processes of this one's run."""
    global _joined_share
    _joined_share = Claim.own().share(claims)


def usable_cores() -> int:
    own = Claim.own()
    return own.share([own])


def own_cores(processes: int = 1, machines: int = 1) -> int:
    """This process's share, in a run of so many processes on so many machines. It is even, unless they have met."""
    return _joined_share or max(1, usable_cores() * machines // processes)


def machine_bytes() -> int:
    """The machine's memory, or its container's or job's share."""
    files = (group / name for group in _groups("memory") for name in _MEMORY_LIMITS)
    return min([psutil.virtual_memory().total, *(limit for file in files for limit in _numbers(file))])


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroups, of version 1 or 2, and of those above them, whose limits hold too."""
    places = {}
    for line in _text(_PROCESS / "cgroup").splitlines():
        _, controllers, place = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            places["cgroup" if controllers else "cgroup2"] = Path(place)
    for line in _text(_PROCESS / "mountinfo").splitlines():
        words = line.split()
        root, mount, kind, options = words[3], words[4], words[-3], words[-1].split(",")
        if kind in places and (kind == "cgroup2" or controller in options):
            # A container may have only its own part of the tree mounted.
            below = places[kind].relative_to(root) if places[kind].is_relative_to(root) else Path()
            yield from (mount / part for part in (below, *below.parents))


def _numbers(*files: Path) -> list[int]:
    """None where there is no limit, which is written as "max" or -1."""
    words = [word for file in files for word in _text(file).split()]
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""
