"""Joins processes into one run, on JAX's distributed runtime."""

import dataclasses
import json
import os
import socket
from collections.abc import Mapping
from typing import Annotated, Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from tether.errors import TetherError
from tether.settings import Setting, record

LOOPBACK = "127.0.0.1"
# A peer that is silent for this long is taken to be dead.
_HEARTBEAT_SECONDS = 20
_SLURM = ("SLURM_JOB_ID", "SLURM_STEP_NODELIST", "SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID")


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
        inside = self.coordinator is None and all(name in os.environ for name in _SLURM)
        return int(os.environ["SLURM_NTASKS"]) if inside and int(os.environ["SLURM_NTASKS"]) > 1 else 0

    @property
    def own_rank(self) -> int:
        return int(os.environ["SLURM_PROCID"]) if self.slurm_tasks else self.rank or 0


def local_memberships(processes: int, like: Membership) -> list[Membership]:
    with socket.create_server((LOOPBACK, 0)) as server:
        address = f"{LOOPBACK}:{server.getsockname()[1]}"
    return [dataclasses.replace(like, coordinator=address, rank=rank) for rank in range(processes)]


def require_free_port(membership: Membership) -> None:
    """The runtime shares a busy port without a word, so the port is tried first."""
    if membership.rank == 0 and membership.coordinator:
        host, _, port = membership.coordinator.rpartition(":")
        try:
            socket.create_server((LOOPBACK if _is_loopback(host) else "", int(port))).close()
        except OSError as error:
            raise TetherError(
                f"cannot listen on port {port}: it is in use or not allowed ({error}). Choose another."
            ) from error


def _is_loopback(host: str) -> bool:
    return host in (LOOPBACK, "localhost")


class Cluster:
    """Joining changes JAX for the whole process, and the runtime aborts it on a fault. So it is for child processes."""

    def __init__(self, membership: Membership, processes: int, own_device: int | None = None) -> None:
        address, self.rank = membership.coordinator, membership.own_rank
        private = address is not None and _is_loopback(address.rpartition(":")[0])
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
        self.machines = len(set(self._share(socket.gethostname())))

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


def _keep_exchanges_on_loopback() -> None:
    """Gloo listens on the machine's own address, and JAX has no public option to say otherwise."""
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    def client() -> Any:
        gloo = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=LOOPBACK)
        return xla_bridge.make_cpu_client(collectives=gloo)

    xla_bridge.register_backend_factory("cpu", client, priority=0, fail_quietly=False)
