"""Sets a run up from its shapes alone: chooses its devices, and refuses it if it would not fit in memory."""

from typing import Any, NamedTuple

import equinox as eqx
import jax

from tether import settings
from tether.algorithms.contract import Problem
from tether.compiling import numerics
from tether.envs.environment import Environment
from tether.errors import TetherError
from tether.machine import machine_bytes
from tether.parallel_update import ParallelUpdate
from tether.policy.networks import ShapesOnly
from tether.rollout.placement import Placement, choose_devices
from tether.rollout.record import Rollout, shared_arrays
from tether.training.plan import Plan

# A rollout is held on the host and on the device, and so are the weights, which also have gradients.
_COPIES, _BYTES_PER_ENVIRONMENT = 3, 20_000
# From about this many bytes of weights and optimisers, or with images, a GPU repays its transfers.
_LARGE_BYTES = 8_000_000


class Setup(NamedTuple):
    """All that is fixed while a run goes on. `rollout` has only shapes."""

    plan: Plan
    environment: Environment
    problem: Problem
    rollout: Rollout
    placement: Placement


class Shapes(NamedTuple):
    """`state` is the algorithm's. Like `rollout`, it has only shapes."""

    problem: Problem
    state: Any
    rollout: Rollout


class _Need(NamedTuple):
    """Some bytes of memory, what they are for, and the settings that lower them."""

    size: int
    purpose: str
    settings: str


def shapes_of(plan: Plan, environment: Environment) -> Shapes:
    """Refuses an algorithm that does not suit the environment. It asks nothing of this machine."""
    rollout, num_envs = plan.shape
    problem = Problem(environment.spaces, plan.network, 1 + len(plan.limits), num_envs, rollout)
    with numerics():
        state = eqx.filter_eval_shape(lambda: plan.algorithm.init(ShapesOnly(), problem))
    memory = state.explorer.controller.initial_memory().size
    return Shapes(problem, state, Rollout.described(problem.spaces, problem.num_returns, memory, plan.shape))


def set_up(plan: Plan, environment: Environment, machines: int = 1) -> Setup:
    """For a resolved plan. The batch, and what the rule keeps of each copy, are spread over the `machines`."""
    steps, num_envs = plan.shape
    problem, state, rollout = shapes_of(plan, environment)
    weights = _bytes(shared_arrays(state))
    kept = _bytes(state) - weights
    large = weights > _LARGE_BYTES or any(leaf.kind == "image" for leaf in problem.spaces.observation)
    devices = choose_devices(plan.options.device, large or environment.compiled, num_envs)

    def needs(batch_bytes: int, weight_bytes: int, shares: int) -> list[_Need]:
        return [
            _Need(batch_bytes // shares, f"a batch of {num_envs:,} copies × {steps:,} steps", "envs or rollout"),
            _Need(kept // shares, "the steps that the rule keeps", _sizing(plan, "state")),
            _Need(weight_bytes, "the networks", _sizing(plan, "weights")),
        ]

    simulators = num_envs * _BYTES_PER_ENVIRONMENT
    placement = Placement(devices, machines, large)
    if placement.local_device.platform == "cpu":
        _require_room(needs(_COPIES * _bytes(rollout) + simulators, _COPIES * weights, machines))
    else:
        _require_room(needs(_bytes(rollout), weights, len(devices)), placement.local_device)
        # A checkpoint passes through the host. A compiled environment and its rollouts never leave the GPU.
        host_batch = 0 if environment.compiled else _bytes(rollout) + simulators
        _require_room(needs(host_batch, weights, machines))
    return Setup(plan, environment, problem, rollout, placement)


def require_working_room(plan: Plan, update: Any) -> None:
    """The compiler knows what an update needs on each device, once it has compiled it."""
    if analysis := update.memory_analysis():
        size = analysis.temp_size_in_bytes + analysis.argument_size_in_bytes
        _require_room([_Need(size, "an update", _sizing(plan, "update"))], _device_of(update))


def _device_of(update: Any) -> Any:
    """One of this process's that runs the update. An update that is compiled in stages runs on the CPU."""
    if isinstance(update, ParallelUpdate):
        return None
    return next(iter(jax.tree.leaves(update.input_shardings)[0].addressable_devices))


def _bytes(tree: Any) -> int:
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(tree))


def _sizing(plan: Plan, part: str) -> str:
    declared = settings.fields(type(plan.network)) | settings.fields(type(plan.algorithm))
    return " or ".join(name for name, field in declared.items() if field.setting.sizes == part) or "envs or rollout"


def _require_room(needs: list[_Need], device: Any = None) -> None:
    """In the memory of the `device` if it has its own, and otherwise in the machine's."""
    # JAX gives no statistics for a CPU.
    device_statistics = device.memory_stats() if device else None
    if device_statistics and "bytes_limit" in device_statistics:
        room = device_statistics["bytes_limit"]
        available = f"JAX may use {room / 1e9:,.1f} GB of this GPU"
    else:
        room = 0.9 * machine_bytes()
        available = f"this machine has {machine_bytes() / 1e9:,.1f} GB"
    total = sum(need.size for need in needs)
    largest = max(needs)
    if total > room:
        raise TetherError(
            f"{largest.purpose} would need about {largest.size / 1e9:,.1f} GB of memory, and the whole run "
            f"{total / 1e9:,.1f} GB; {available}. Lower {largest.settings}."
        )
