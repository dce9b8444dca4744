"""Joins several processes into one run, through JAX's distributed runtime."""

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
from tether.machine import CpuAllowance, share_cores
from tether.settings import Setting, record
from tether.training import slurm

LOOPBACK = "127.0.0.1"
# A peer that is silent for this long is taken to be dead.
_HEARTBEAT_SECONDS = 20


@record
class Membership:
    """The settings by which this process finds the others of its run. They are not stored with the run."""

    coordinator: Annotated[
        str | None, Setting("The HOST:PORT of rank 0, for a run across machines; off ignores SLURM")
    ] = None
    rank: Annotated[int | None, Setting("This process's number among the run's processes, from 0", 0, 4095)] = None
    join_seconds: Annotated[int, Setting("How long to wait for the other processes, in seconds", 1, 86_400)] = 300

    def __post_init__(self) -> None:
        has_address = self.coordinator not in (None, "off")
        if has_address:
            host, _, port = str(self.coordinator).rpartition(":")
            if not host or not port.isdigit() or not 0 < int(port) < 65536:
                raise TetherError(f"coordinator must be HOST:PORT, as in node1:7000, not {self.coordinator!r:.60}.")
        has_rank = self.rank is not None
        if has_address != has_rank:
            raise TetherError("a run across machines needs all of --coordinator HOST:PORT, --processes N and --rank R.")

    @property
    def slurm_tasks(self) -> int:
        """The number of tasks that `srun` started. It is 0 outside SLURM, or if `coordinator` overrides SLURM."""
        return slurm.tasks() if self.coordinator is None else 0

    @property
    def own_rank(self) -> int:
        if self.slurm_tasks:
            return slurm.rank()
        return self.rank or 0


def local_memberships(processes: int, template: Membership) -> list[Membership]:
    """A membership for each process of a run on this machine. They meet on a free loopback port."""
    with socket.create_server((LOOPBACK, 0)) as server:
        _, port = server.getsockname()
    return [dataclasses.replace(template, coordinator=f"{LOOPBACK}:{port}", rank=rank) for rank in range(processes)]


def slurm_membership(template: Membership) -> Membership:
    """This SLURM task's membership.

    Tasks on one machine meet on loopback. On several machines, JAX finds the coordinator in SLURM's list of nodes.
    """
    if not slurm.is_on_one_machine():
        return template
    return dataclasses.replace(template, coordinator=f"{LOOPBACK}:{slurm.port()}", rank=slurm.rank())


def require_free_port(membership: Membership) -> None:
    """On rank 0, refuse a coordinator's port that is in use. JAX's runtime would share it without any error."""
    is_distributed = membership.slurm_tasks > 0 or membership.rank is not None
    if not is_distributed or membership.own_rank != 0:
        return
    address = membership.coordinator or f":{slurm.port()}"
    _, _, port = address.rpartition(":")
    interface = LOOPBACK if _is_loopback(address) else ""
    try:
        socket.create_server((interface, int(port))).close()
    except OSError as error:
        advice = "Set JAX_COORDINATOR_PORT to another." if slurm.tasks() else "Choose another."
        raise TetherError(f"cannot listen on port {port}: it is in use or not allowed ({error}). {advice}") from error


def _is_loopback(address: str) -> bool:
    host, _, _ = address.rpartition(":")
    return host in (LOOPBACK, "localhost")


class Cluster:
    """This process's connection to the other processes of its run. Creating it waits until all have joined.

    Joining changes JAX for the whole process, and the runtime aborts the process on a fault. So only a child process
    should create one.
    """

    def __init__(self, membership: Membership, processes: int, own_device: int | None = None) -> None:
        self.rank = membership.own_rank
        address = membership.coordinator
        on_loopback = address is not None and _is_loopback(address)
        if not address:
            os.environ["JAX_COORDINATOR_PORT"] = str(slurm.port())
        # JAX would otherwise install its own handler for SIGTERM.
        jax.config.update("jax_enable_preemption_service", False)
        jax.distributed.initialize(
            address,
            processes,
            self.rank,
            local_device_ids=own_device,
            cluster_detection_method="deactivate" if address else "slurm",
            initialization_timeout=membership.join_seconds + _HEARTBEAT_SECONDS,
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
            coordinator_bind_address=address if on_loopback else None,
        )
        if on_loopback:
            _keep_collectives_on_loopback()
        _let_every_rank_cache_compiled_code()
        # Processes on the same machine divide its cores among them.
        claims = [CpuAllowance(**fields) for fields in _gather_json(CpuAllowance.own()._asdict())]
        self.machines = len({claim.host for claim in claims})
        share_cores(claims)

    def require_same_settings(self, table: Mapping[str, Any]) -> None:
        tables = _gather_json(table)
        first = tables[0]
        for rank, other in enumerate(tables):
            for name in sorted(first.keys() | other.keys()):
                if other.get(name) != first.get(name):
                    raise TetherError(
                        f"the processes' settings differ: {name} is {first.get(name)!r:.200} on rank 0 and "
                        f"{other.get(name)!r:.200} on rank {rank}. Start each with the same settings; "
                        "for separate runs under one srun, pass --coordinator off."
                    )

    def leave(self) -> None:
        """Disconnect after training, so that no timeout limits how long rank 0 spends on the evaluation."""
        jax.distributed.shutdown()


def _gather_json(value: Any) -> list[Any]:
    """Every process's `value`, in order of rank. Each is sent as JSON, padded with spaces to one length."""
    encoded = json.dumps(value, default=str).encode()
    lengths = multihost_utils.process_allgather(np.int32(len(encoded)))
    padded = encoded.ljust(int(lengths.max()))
    rows = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    return [json.loads(row.tobytes()) for row in rows]


def _let_every_rank_cache_compiled_code() -> None:
    """Tell JAX's compiler that this process runs alone. If that fails, the only harm is a slower start.

    JAX lets only rank 0 write to the compilation cache, although on a CPU each rank's code has its own key.
    """
    with contextlib.suppress(ImportError, AttributeError, TypeError):
        from jax._src import compiler, distributed

        if jax.default_backend() == "cpu":
            compiler.distributed = types.SimpleNamespace(global_state=distributed.State())  # type: ignore[assignment]


def _keep_collectives_on_loopback() -> None:
    """Make Gloo, which carries arrays between CPU processes, listen only on loopback.

    By default it listens on the machine's network address, and JAX has no public option to change that.
    """
    try:
        from jax._src import distributed, xla_bridge
        from jax._src.lib import _jax

        gloo = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=LOOPBACK)
        make_client = functools.partial(xla_bridge.make_cpu_client, collectives=gloo)
        xla_bridge.register_backend_factory("cpu", make_client, priority=0, fail_quietly=False)
    except (ImportError, AttributeError, TypeError) as error:
        raise RunFailed(
            f"with JAX {jax.__version__}, processes cannot be kept to loopback ({error}). "
            "Upgrade Tether, or use workers in place of processes."
        ) from error
