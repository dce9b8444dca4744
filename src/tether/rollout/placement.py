"""Where arrays live: each copy's data on one device of one process, and the weights on all of them.

The update is written for the whole batch. Given these placements, the compiler adds the exchanges between devices.
"""

import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import cloudpickle
import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tether.compiling import host_device
from tether.errors import TetherError
from tether.rollout import partial_transfer
from tether.rollout.record import PerEnv
from tether.rollout.replay import Buffer, is_buffer

T = TypeVar("T")


def choose_devices(wanted: str, heavy: bool, num_envs: int) -> list[Any]:
    """`heavy` says that the work is large enough for a GPU to win. Uses as many devices as the copies divide among."""
    host, has_gpu = host_device(), jax.default_backend() == "gpu"
    if wanted == "cpu" and host.platform != "cpu":
        raise TetherError(
            'device is "cpu", but JAX_PLATFORMS leaves the CPU out. Add it, as in JAX_PLATFORMS=cuda,cpu.'
        )
    if wanted == "gpu" and not has_gpu:
        raise TetherError('device is "gpu", but JAX has none. With an NVIDIA card, install the extra tether-rl[cuda].')
    devices = jax.devices("gpu" if wanted == "gpu" or (wanted == "auto" and has_gpu and heavy) else host.client)
    ranks = sorted({device.process_index for device in devices})
    local = [[device for device in devices if device.process_index == rank] for rank in ranks]
    each = max(n for n in range(1, min(map(len, local)) + 1) if num_envs % (n * len(ranks)) == 0)
    return [device for own in local for device in own[:each]]


class Placement:
    """The processes lie on so many `machines`. A `large` policy acts on its device, and others on the CPU."""

    def __init__(self, devices: Sequence[Any], machines: int = 1, large: bool = False) -> None:
        self.devices, self.machines, self.large = list(devices), machines, large
        self.processes = len({device.process_index for device in devices})
        self.rank = jax.process_index() if self.processes > 1 else 0
        self.local_device = next(d for d in devices if d.process_index == jax.process_index())
        self.acting_device = self.local_device if large else None
        self.whole: Any = jax.sharding.make_single_device_sharding(self.local_device)
        self.divided: Any = self.whole
        if len(devices) > 1:
            mesh = Mesh(np.array(devices), ("copy",))
            self.whole = NamedSharding(mesh, PartitionSpec())
            self.divided = NamedSharding(mesh, PartitionSpec(None, "copy"))

    def __str__(self) -> str:
        return f"{len(self.devices)} × {self.local_device.device_kind}".removeprefix("1 × ")

    def shardings(self, tree: Any) -> Any:
        def of(node: Any) -> Any:
            if not isinstance(node, PerEnv):
                return self.whole
            return jax.tree.map(lambda array: self.divided if array.size else self.whole, node)

        return jax.tree.map(of, tree, is_leaf=lambda node: isinstance(node, PerEnv))

    def blank(self, tree: Any) -> Any:
        """This process's part of a fresh state, in which per-copy arrays are zero and may be only described."""

        def local(array: Any, sharding: Any) -> np.ndarray:
            if sharding is self.whole and not isinstance(array, jax.ShapeDtypeStruct):
                return np.array(array)
            shape = array.shape
            shape = shape if sharding is self.whole else (shape[0], shape[1] // self.processes, *shape[2:])
            return np.zeros(shape, array.dtype)

        return jax.tree.map(local, tree, self.shardings(tree))

    def described(self, tree: Any) -> Any:
        shardings = self.shardings(tree)
        return jax.tree.map(lambda x, on: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on), tree, shardings)

    def put(self, tree: Any) -> Any:
        """Device arrays from this process's part of each."""
        return jax.tree.map(lambda x: (self._put_buffer if is_buffer(x) else self._put)(x), tree, is_leaf=is_buffer)

    def _put(self, tree: Any) -> Any:
        if self.processes == 1:
            return jax.device_put(tree, self.shardings(tree))
        return jax.tree.map(jax.make_array_from_process_local_data, self.shardings(tree), tree)

    def _put_buffer(self, buffer: Buffer) -> Buffer:
        own = [device for device in self.devices if device.process_index == jax.process_index()]

        def store(array: np.ndarray) -> jax.Array:
            shares = zip(np.split(array, len(own), axis=1), own, strict=True)
            parts = [partial_transfer.put(share, int(buffer.filled), device) for share, device in shares]
            shape = len(array), array.shape[1] * self.processes, *array.shape[2:]
            return jax.make_array_from_single_device_arrays(shape, self.divided, parts)

        return Buffer(jax.tree.map(store, buffer.store), *self._put((buffer.cursor, buffer.filled)))

    def put_rollout(self, rollout: Any) -> Any:
        """On one device the compiled call takes NumPy arrays as they are, which is quicker."""
        if len(self.devices) == 1:
            return rollout
        memory = rollout.memory
        if not memory.size:
            rollout = rollout._replace(memory=np.zeros((len(memory), memory.shape[1] * self.processes, 0), np.float32))
        return self._put(PerEnv(rollout)).value

    def get(self, tree: Any) -> Any:
        """This process's part of each array, and of a buffer only the filled rows.

        On one CPU device these are views, good until the next update.
        """

        def joined(array: jax.Array, rows: int) -> np.ndarray:
            shards = sorted(array.addressable_shards, key=lambda shard: shard.index[1].start)
            parts = [partial_transfer.get(shard.data, rows) for shard in shards]
            return np.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]

        def local(node: Any) -> Any:
            if is_buffer(node):
                cursor, filled = local(node.cursor), local(node.filled)
                return Buffer(jax.tree.map(lambda array: joined(array, int(filled)), node.store), cursor, filled)
            if len(self.devices) == 1 or not isinstance(node, jax.Array):
                return np.asarray(node)
            return np.asarray(node.addressable_data(0)) if node.is_fully_replicated else joined(node, len(node))

        return jax.tree.map(local, tree, is_leaf=is_buffer)

    def local(self, tree: Any) -> Any:
        """Arrays that every device has whole, as they lie on one of this process's. Nothing is moved."""
        return tree if len(self.devices) == 1 else jax.tree.map(lambda array: array.addressable_data(0), tree)

    def from_first(self, work: Callable[[], T]) -> T:
        """Only the first process does the work, and all get its result."""
        if self.processes == 1:
            return work()
        packed = np.frombuffer(cloudpickle.dumps(work()) if self.rank == 0 else b"", np.uint8)
        size = int(self.gather([len(packed)])[0, 0])
        return pickle.loads(
            np.asarray(multihost_utils.broadcast_one_to_all(np.resize(packed, size)), np.uint8).tobytes()
        )

    def gather(self, numbers: Sequence[int]) -> np.ndarray:
        """`[process, number]`, the same in every process. For decisions that all must make alike."""
        own = np.array(numbers, np.int32)
        return own[None] if self.processes == 1 else np.asarray(multihost_utils.process_allgather(own))
