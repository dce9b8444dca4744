"""Sets a run up from its shapes alone: chooses its devices, and refuses it if it would not fit in memory."""

from typing import Any, NamedTuple

import equinox as eqx
import jax

from tether import settings
from tether.algorithms.rule import Problem
from tether.compiling import numerics
from tether.envs.environment import Environment
from tether.errors import TetherError
from tether.experience.placement import Placement, choose_devices
from tether.experience.rollout import Rollout, shared_arrays
from tether.machine import machine_bytes
from tether.networks import ShapesOnly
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


def set_up(plan: Plan, environment: Environment, machines: int = 1) -> Setup:
    """For a resolved plan. The batch, and what the rule keeps of each copy, are spread over the `machines`."""
    rollout, copies = plan.shape
    problem = Problem(environment.spaces, plan.network, 1 + len(plan.limits), copies, rollout)
    with numerics():
        state = eqx.filter_eval_shape(lambda: plan.algorithm.init(ShapesOnly(), problem))
    weights, memory = _bytes(shared_arrays(state)), state.explorer.controller.actor.initial_memory().size
    like = Rollout.described(problem.spaces, problem.signals, memory, plan.shape)
    batch = _COPIES * _bytes(like) + copies * _BYTES_PER_ENVIRONMENT
    _require_room(
        (batch // machines, f"a batch of {copies:,} copies × {rollout:,} steps", "envs or rollout"),
        ((_bytes(state) - weights) // machines, "the steps that the rule keeps", _sizing(plan, "state")),
        (_COPIES * weights, "the networks", _sizing(plan, "weights")),
    )
    large = weights > _LARGE_BYTES or any(leaf.kind == "image" for leaf in problem.spaces.observation)
    devices = choose_devices(plan.options.device, large or environment.compiled, copies)
    return Setup(plan, environment, problem, like, Placement(devices, machines, large))


def require_working_room(plan: Plan, update: Any) -> None:
    """The compiler knows what an update needs, once it has compiled it."""
    if needs := update.memory_analysis():
        _require_room((needs.temp_size_in_bytes + needs.argument_size_in_bytes, "an update", _sizing(plan, "update")))


def _bytes(tree: Any) -> int:
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(tree))


def _sizing(plan: Plan, part: str) -> str:
    declared = settings.fields(type(plan.network)) | settings.fields(type(plan.algorithm))
    return " or ".join(name for name, field in declared.items() if field.setting.sizes == part) or "envs or rollout"


def _require_room(*needs: tuple[int, str, str]) -> None:
    """Each need is some bytes, what they are for, and the settings that lower them."""
    total, (size, what, cure) = sum(need[0] for need in needs), max(needs)
    if total > 0.9 * machine_bytes():
        raise TetherError(
            f"{what} would need about {size / 1e9:,.1f} GB of memory, and the whole run {total / 1e9:,.1f} GB; "
            f"this machine has {machine_bytes() / 1e9:,.1f} GB. Lower {cure}."
        )
