"""Joins processes into one run, on JAX's distributed runtime."""

import contextlib
import dataclasses
import functools
import json
import os
import socket
import types
from collections.abc import Mapping
from typing import Annotated, Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from tether.errors import RunFailed, TetherError
from tether.machine import Claim, share_cores
from tether.settings import Setting, record
from tether.training import slurm

LOOPBACK = "127.0.0.1"
# A peer that is silent for this long is taken to be dead.
_HEARTBEAT_SECONDS = 20


@record
class Membership:
    """Where this command stands in a run that spans several. It is not stored with the run."""

    coordinator: Annotated[str | None, Setting("HOST:PORT of rank 0, across machines; off ignores SLURM")] = None
    rank: Annotated[int | None, Setting("This command's number among the processes, from 0", 0, 4095)] = None
    join_seconds: Annotated[int, Setting("How long to wait for the other processes", 1, 86_400)] = 300

    def __post_init__(self) -> None:
        if self.coordinator not in (None, "off"):
            host, _, port = str(self.coordinator).rpartition(":")
            if not host or not port.isdigit() or not 0 < int(port) < 65536:
                raise TetherError(f"coordinator must be HOST:PORT, as in node1:7000, not {self.coordinator!r:.60}.")
        if (self.rank is None) != (self.coordinator in (None, "off")):
            raise TetherError("a run across machines needs all of --coordinator HOST:PORT, --processes N and --rank R.")

    @property
    def slurm_tasks(self) -> int:
        """How many tasks `srun` started with this one; 0 if SLURM has no say."""
        return slurm.tasks() if self.coordinator is None else 0

    @property
    def own_rank(self) -> int:
        return slurm.rank() if self.slurm_tasks else self.rank or 0


def local_memberships(processes: int, like: Membership) -> list[Membership]:
    with socket.create_server((LOOPBACK, 0)) as server:
        address = f"{LOOPBACK}:{server.getsockname()[1]}"
    return [dataclasses.replace(like, coordinator=address, rank=rank) for rank in range(processes)]


def slurm_membership(like: Membership) -> Membership:
    """A step on one machine meets on loopback. For one on several, JAX finds the first in SLURM's list."""
    if not slurm.on_one_machine():
        return like
    return dataclasses.replace(like, coordinator=f"{LOOPBACK}:{slurm.port()}", rank=slurm.rank())


def require_free_port(membership: Membership) -> None:
    """The runtime shares a busy port without a word, so the port is tried first."""
    if membership.own_rank == 0 and (membership.slurm_tasks or membership.rank is not None):
        host, _, port = (membership.coordinator or f":{slurm.port()}").rpartition(":")
        try:
            socket.create_server((LOOPBACK if _is_loopback(host) else "", int(port))).close()
        except OSError as error:
            cure = "Set JAX_COORDINATOR_PORT to another." if slurm.tasks() else "Choose another."
            raise TetherError(f"cannot listen on port {port}: it is in use or not allowed ({error}). {cure}") from error


def _is_loopback(host: str) -> bool:
    return host in (LOOPBACK, "localhost")


class Cluster:
    """Joining changes JAX for the whole process, and the runtime aborts it on a fault. So it is for child processes."""

    def __init__(self, membership: Membership, processes: int, own_device: int | None = None) -> None:
        address, self.rank = membership.coordinator, membership.own_rank
        private = address is not None and _is_loopback(address.rpartition(":")[0])
        if not address:
            os.environ["JAX_COORDINATOR_PORT"] = str(slurm.port())
        # JAX would otherwise take SIGTERM for itself.
        jax.config.update("jax_enable_preemption_service", False)
        jax.distributed.initialize(
            address,
            processes,
            self.rank,
            local_device_ids=own_device,
            cluster_detection_method="deactivate" if address else "slurm",
            initialization_timeout=membership.join_seconds + _HEARTBEAT_SECONDS,
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
            coordinator_bind_address=address if private else None,
        )
        if private:
            _keep_exchanges_on_loopback()
        _cache_every_rank()
        claims = [Claim(*claim) for claim in self._share(Claim.own())]
        self.machines = len({claim.host for claim in claims})
        share_cores(claims)

    def agree(self, table: Mapping[str, Any]) -> None:
        tables = self._share(table)
        for rank, other in enumerate(tables):
            for name in sorted({*tables[0], *other}):
                if other.get(name) != tables[0].get(name):
                    raise TetherError(
                        f"the processes' settings differ: {name} is {tables[0].get(name)!r:.200} on rank 0 and "
                        f"{other.get(name)!r:.200} on rank {rank}. Start each with the same settings; "
                        "for separate runs under one srun, pass --coordinator off."
                    )

    def leave(self) -> None:
        """After training, so that rank 0 can evaluate for as long as it likes."""
        jax.distributed.shutdown()

    @staticmethod
    def _share(value: Any) -> list[Any]:
        own = json.dumps(value, default=str).encode()
        longest = int(multihost_utils.process_allgather(np.int32(len(own))).max())
        rows = multihost_utils.process_allgather(np.frombuffer(own.ljust(longest), np.uint8))
        return [json.loads(row.tobytes()) for row in rows]


def _cache_every_rank() -> None:
    """JAX lets only rank 0 write compiled code to the cache, though on a CPU each rank's has a key of its own. So its
    compiler is told that this process is alone. If that fails, starting is only slower.
    """
    with contextlib.suppress(ImportError, AttributeError, TypeError):
        from jax._src import compiler, distributed

        if jax.default_backend() == "cpu":
            compiler.distributed = types.SimpleNamespace(global_state=distributed.State())  # type: ignore[assignment]


def _keep_exchanges_on_loopback() -> None:
    """Gloo listens on the machine's own address, and JAX has no public option to say otherwise."""
    try:
        from jax._src import distributed, xla_bridge
        from jax._src.lib import _jax

        gloo = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=LOOPBACK)
        client = functools.partial(xla_bridge.make_cpu_client, collectives=gloo)
        xla_bridge.register_backend_factory("cpu", client, priority=0, fail_quietly=False)
    except (ImportError, AttributeError, TypeError) as error:
        raise RunFailed(
            f"with JAX {jax.__version__}, processes cannot be kept to loopback ({error}). "
            "Upgrade Tether, or use workers in place of processes."
        ) from error
