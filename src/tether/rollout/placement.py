"""Places arrays on devices: each environment's data on one device, and the weights on all of them.

An update is written for the whole batch. Given these placements, the compiler adds the exchanges between devices.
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
    """The devices of all processes: as many as the environments can be divided among evenly.

    `wanted` is the setting `device`. `heavy` says that an update is large enough for a GPU to be faster.
    """
    host = host_device()
    has_gpu = jax.default_backend() == "gpu"
    if wanted == "cpu" and host.platform != "cpu":
        raise TetherError(
            'device is "cpu", but JAX_PLATFORMS leaves the CPU out. Add it, as in JAX_PLATFORMS=cuda,cpu.'
        )
    if wanted == "gpu" and not has_gpu:
        raise TetherError('device is "gpu", but JAX has none. With an NVIDIA card, install the extra tether-rl[cuda].')
    use_gpu = wanted == "gpu" or (wanted == "auto" and has_gpu and heavy)
    devices = jax.devices("gpu" if use_gpu else host.client)
    ranks = sorted({device.process_index for device in devices})
    by_process = [[device for device in devices if device.process_index == rank] for rank in ranks]
    possible_counts = range(1, min(map(len, by_process)) + 1)
    per_process = max(count for count in possible_counts if num_envs % (count * len(ranks)) == 0)
    return [device for own in by_process for device in own[:per_process]]


class Placement:
    """Moves trees of arrays between this process and the devices of a run.

    An array inside a `PerEnv` has the environments on its second axis, and is `divided` among the devices along it.
    Any other array is `whole` on each device.
    A `large` policy acts on its device, and any other on the CPU.
    """

    def __init__(self, devices: Sequence[Any], machines: int = 1, large: bool = False) -> None:
        self.devices = list(devices)
        self.machines = machines
        self.large = large
        self.processes = len({device.process_index for device in devices})
        self.rank = jax.process_index() if self.processes > 1 else 0
        self._own_devices = [device for device in devices if device.process_index == jax.process_index()]
        self.local_device = self._own_devices[0]
        self.acting_device = self.local_device if large else None
        self.whole: Any = jax.sharding.make_single_device_sharding(self.local_device)
        self.divided: Any = self.whole
        if len(devices) > 1:
            mesh = Mesh(np.array(devices), ("env",))
            self.whole = NamedSharding(mesh, PartitionSpec())
            self.divided = NamedSharding(mesh, PartitionSpec(None, "env"))

    def __str__(self) -> str:
        kind = self.local_device.device_kind
        return kind if len(self.devices) == 1 else f"{len(self.devices)} × {kind}"

    def shardings(self, tree: Any) -> Any:
        def sharding_of(node: Any) -> Any:
            if not isinstance(node, PerEnv):
                return self.whole
            return jax.tree.map(lambda array: self.divided if array.size else self.whole, node)

        return jax.tree.map(sharding_of, tree, is_leaf=lambda node: isinstance(node, PerEnv))

    def blank(self, tree: Any) -> Any:
        """This process's part of a fresh state, in NumPy. An array that is divided, or only a shape, becomes zeros."""

        def own_part(array: Any, sharding: Any) -> np.ndarray:
            if sharding is not self.whole:
                rows, num_envs, *rest = array.shape
                return np.zeros((rows, num_envs // self.processes, *rest), array.dtype)
            if isinstance(array, jax.ShapeDtypeStruct):
                return np.zeros(array.shape, array.dtype)
            return np.array(array)

        return jax.tree.map(own_part, tree, self.shardings(tree))

    def described(self, tree: Any) -> Any:
        """The shape, type and sharding of each array, which is enough to compile a function of it."""

        def describe(array: Any, sharding: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

        return jax.tree.map(describe, tree, self.shardings(tree))

    def put(self, tree: Any) -> Any:
        """Device arrays from this process's part of each."""

        def put_node(node: Any) -> Any:
            return self._put_buffer(node) if is_buffer(node) else self._put(node)

        return jax.tree.map(put_node, tree, is_leaf=is_buffer)

    def put_rollout(self, rollout: Any) -> Any:
        """On one device the compiled update takes NumPy arrays as they are, which is quicker."""
        if len(self.devices) == 1:
            return rollout
        if not rollout.memory.size:
            # An empty array is not divided, so it needs the shape of the whole batch.
            length, num_envs, _ = rollout.memory.shape
            rollout = rollout._replace(memory=np.zeros((length, num_envs * self.processes, 0), np.float32))
        return self._put(PerEnv(rollout)).value

    def get(self, tree: Any) -> Any:
        """This process's part of each array, in NumPy. Of a replay buffer, it has only the filled rows.

        On one CPU device these are views, which the next update writes over.
        """

        def own_rows(array: jax.Array, rows: int) -> np.ndarray:
            shards = sorted(array.addressable_shards, key=lambda shard: shard.index[1].start)
            parts = [partial_transfer.get(shard.data, rows) for shard in shards]
            return np.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]

        def own_part(node: Any) -> Any:
            if is_buffer(node):
                filled = own_part(node.filled)
                store = jax.tree.map(lambda array: own_rows(array, int(filled)), node.store)
                return Buffer(store, own_part(node.cursor), filled)
            if len(self.devices) == 1 or not isinstance(node, jax.Array):
                return np.asarray(node)
            return np.asarray(node.addressable_data(0)) if node.is_fully_replicated else own_rows(node, len(node))

        return jax.tree.map(own_part, tree, is_leaf=is_buffer)

    def local(self, tree: Any) -> Any:
        """Arrays that are whole on every device, as they lie on one of this process's devices. Nothing is moved."""
        return tree if len(self.devices) == 1 else jax.tree.map(lambda array: array.addressable_data(0), tree)

    def from_first(self, work: Callable[[], T]) -> T:
        """Do the work in the first process alone, and give its result to all."""
        if self.processes == 1:
            return work()
        pickled = np.frombuffer(cloudpickle.dumps(work()) if self.rank == 0 else b"", np.uint8)
        size = int(self.gather([len(pickled)])[0, 0])
        received = multihost_utils.broadcast_one_to_all(np.resize(pickled, size))
        return pickle.loads(np.asarray(received, np.uint8).tobytes())

    def gather(self, numbers: Sequence[int]) -> np.ndarray:
        """Every process's numbers, as `[process, number]`. It serves decisions that all processes must make alike."""
        own = np.array(numbers, np.int32)
        return own[None] if self.processes == 1 else np.asarray(multihost_utils.process_allgather(own))

    def _put(self, tree: Any) -> Any:
        if self.processes == 1:
            return jax.device_put(tree, self.shardings(tree))
        return jax.tree.map(jax.make_array_from_process_local_data, self.shardings(tree), tree)

    def _put_buffer(self, buffer: Buffer) -> Buffer:
        """Only the filled rows are copied, so that the rest take no memory yet."""

        def put_store(array: np.ndarray) -> jax.Array:
            shares = zip(np.split(array, len(self._own_devices), axis=1), self._own_devices, strict=True)
            parts = [partial_transfer.put(share, int(buffer.filled), device) for share, device in shares]
            rows, num_envs, *rest = array.shape
            return jax.make_array_from_single_device_arrays(
                (rows, num_envs * self.processes, *rest), self.divided, parts
            )

        cursor, filled = self._put((buffer.cursor, buffer.filled))
        return Buffer(jax.tree.map(put_store, buffer.store), cursor, filled)
