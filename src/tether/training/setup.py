"""Sets a run up without allocating its arrays: chooses its devices, and refuses it if it would not fit in memory."""

from typing import Any, NamedTuple

import equinox as eqx
import jax

from tether import settings
from tether.algorithms.contract import Problem
from tether.algorithms.model_gradient import ModelGradient
from tether.compiling import numerics
from tether.envs.environment import Environment
from tether.errors import TetherError
from tether.limits.smooth import SmoothLimits
from tether.machine import machine_bytes
from tether.parallel_update import ParallelUpdate
from tether.policy.networks import ShapesOnly
from tether.rollout.closed_loop import ClosedLoop
from tether.rollout.compilable import closed_loop_of
from tether.rollout.placement import Placement, choose_devices
from tether.rollout.record import Rollout, shared_arrays
from tether.training.plan import Plan

# On a CPU, memory holds an array up to this many times: the host's, the device's and, for weights, the gradient.
_COPIES_ON_CPU = 3
# The memory that is allowed for the simulator of each parallel environment.
_BYTES_PER_SIMULATOR = 20_000
# From about this many bytes of weights and optimiser state, or with images, a GPU is worth the cost of its transfers.
_LARGE_MODEL_BYTES = 8_000_000
_USABLE_MEMORY_FRACTION = 0.9


class Setup(NamedTuple):
    """Everything that stays fixed during a run."""

    plan: Plan
    environment: Environment
    problem: Problem
    rollout: Rollout  # shapes and types only
    placement: Placement  # the devices, and how arrays are divided among them


class Shapes(NamedTuple):
    """The sizes of a run. `algorithm_state` and `rollout` hold shapes and types in place of arrays."""

    problem: Problem
    algorithm_state: Any
    rollout: Rollout


class _MemoryNeed(NamedTuple):
    size: int  # in bytes
    purpose: str
    settings_to_lower: str


def shapes_of(plan: Plan, environment: Environment) -> Shapes:
    """Work out the sizes of a resolved plan, and refuse an algorithm that does not suit the environment.

    The result does not depend on this machine's devices or memory.
    """
    rollout_length, num_envs = plan.shape
    problem = Problem(
        spaces=environment.spaces,
        network=plan.network,
        num_returns=1 + len(plan.limits),
        num_envs=num_envs,
        rollout=rollout_length,
        model=_model_of(plan, environment),
        enforces_while_sampling=plan.enforces_while_sampling(environment),
    )
    with numerics():
        algorithm_state = eqx.filter_eval_shape(lambda: plan.algorithm.init(ShapesOnly(), problem))
    memory_size = algorithm_state.explorer.controller.initial_memory().size
    rollout = Rollout.described(problem.spaces, problem.num_returns, memory_size, plan.shape)
    return Shapes(problem=problem, algorithm_state=algorithm_state, rollout=rollout)


def _model_of(plan: Plan, environment: Environment) -> tuple[ClosedLoop, SmoothLimits] | None:
    if not isinstance(plan.algorithm, ModelGradient):
        return None
    loop = closed_loop_of(environment)
    assert loop
    return loop, SmoothLimits(loop.definition, plan.limits, loop.costs, loop.guard_condition)


def set_up(plan: Plan, environment: Environment, machines: int = 1) -> Setup:
    """Choose the devices for a resolved plan, and check that the run fits in their memory.

    "Host" memory is the machine's own, as against a GPU's.
    The batch and the algorithm's per-environment state, such as a replay buffer, are divided among the `machines`.
    """
    rollout_length, num_envs = plan.shape
    shapes = shapes_of(plan, environment)
    weight_bytes = _bytes_of(shared_arrays(shapes.algorithm_state))  # all that is not kept per environment
    per_env_bytes = _bytes_of(shapes.algorithm_state) - weight_bytes
    rollout_bytes = _bytes_of(shapes.rollout)
    simulator_bytes = num_envs * _BYTES_PER_SIMULATOR

    has_images = any(leaf.kind == "image" for leaf in environment.spaces.observation)
    is_large = weight_bytes > _LARGE_MODEL_BYTES or has_images
    devices = choose_devices(plan.options.device, is_large or environment.compiled, num_envs)
    placement = Placement(devices, machines, is_large)

    def needs(batch: int, weights: int, shards: int) -> list[_MemoryNeed]:
        batch_purpose = f"a batch of {num_envs:,} environments × {rollout_length:,} steps"
        return [
            _MemoryNeed(batch // shards, batch_purpose, "envs or rollout"),
            _MemoryNeed(per_env_bytes // shards, "the steps that the algorithm keeps", _settings_sizing(plan, "state")),
            _MemoryNeed(weights, "the networks", _settings_sizing(plan, "weights")),
        ]

    if placement.local_device.platform == "cpu":
        batch_bytes = _COPIES_ON_CPU * rollout_bytes + simulator_bytes
        _require_memory(needs(batch_bytes, _COPIES_ON_CPU * weight_bytes, shards=machines))
    else:
        _require_memory(needs(rollout_bytes, weight_bytes, shards=len(devices)), placement.local_device)
        # A checkpoint passes through the host. A JAX environment and its rollouts never leave the GPU.
        host_batch_bytes = 0 if environment.compiled else rollout_bytes + simulator_bytes
        _require_memory(needs(host_batch_bytes, weight_bytes, shards=machines))
    return Setup(
        plan=plan, environment=environment, problem=shapes.problem, rollout=shapes.rollout, placement=placement
    )


def require_update_memory(plan: Plan, update: Any) -> None:
    """Refuse a compiled update whose working memory, as the compiler reports it, would not fit on its device."""
    analysis = update.memory_analysis()
    if analysis:
        size = analysis.temp_size_in_bytes + analysis.argument_size_in_bytes
        _require_memory([_MemoryNeed(size, "an update", _settings_sizing(plan, "update"))], _device_of(update))


def _device_of(update: Any) -> Any:
    """One of this process's devices that runs the update. It is None for a `ParallelUpdate`, which runs on the CPU."""
    if isinstance(update, ParallelUpdate):
        return None
    first_sharding = jax.tree.leaves(update.input_shardings)[0]
    return next(iter(first_sharding.addressable_devices))


def _bytes_of(tree: Any) -> int:
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(tree))


def _settings_sizing(plan: Plan, part: str) -> str:
    """Name the settings that increase this `part` of the run's memory: "weights", "state" or "update"."""
    fields = settings.fields(type(plan.network)) | settings.fields(type(plan.algorithm))
    names = [name for name, field in fields.items() if field.setting.sizes == part]
    return " or ".join(names) if names else "envs or rollout"


def _require_memory(needs: list[_MemoryNeed], device: Any = None) -> None:
    """Check the needs against the memory of the `device`. JAX reports none for a CPU, so that gets the machine's."""
    device_statistics = device.memory_stats() if device else None
    if device_statistics and "bytes_limit" in device_statistics:
        usable_bytes = device_statistics["bytes_limit"]
        available = f"JAX may use {usable_bytes / 1e9:,.1f} GB of this GPU"
    else:
        usable_bytes = _USABLE_MEMORY_FRACTION * machine_bytes()
        available = f"this machine has {machine_bytes() / 1e9:,.1f} GB"
    total = sum(need.size for need in needs)
    if total > usable_bytes:
        largest = max(needs, key=lambda need: need.size)
        raise TetherError(
            f"{largest.purpose} would need about {largest.size / 1e9:,.1f} GB of memory, and the whole run "
            f"{total / 1e9:,.1f} GB; {available}. Lower {largest.settings_to_lower}."
        )
