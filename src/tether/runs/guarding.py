"""Puts a run's guard on its environment, and tests the fallback before training."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from tether.envs.batch import Batch, random_actions
from tether.envs.environment import Environment
from tether.envs.guarding import GuardRule
from tether.envs.gymnasium_spaces import require_match
from tether.envs.ranges import ranges_of
from tether.envs.seeds import Stream, restoring_global_generators
from tether.errors import TetherError
from tether.evaluation.external.controller import ExternalController
from tether.evaluation.external.fallback import ExternalFallback, NamedFallback
from tether.evaluation.external.onnx_model import OnnxModel
from tether.limits.limit import Limit
from tether.policy.guard import Watch
from tether.policy.input_range import InputRange, widened
from tether.policy.jaxprs import Unsupported
from tether.policy.lowering import lower
from tether.policy.networks import Network
from tether.policy.policy import Policy
from tether.policy.program import Program
from tether.runs import controllers
from tether.spaces import Entries, Observation, Spaces
from tether.storage import policy_file
from tether.training.plan import Plan

# The test of the fallback takes up to this many steps, or a tenth of the run's.
_MAX_TEST_STEPS = 3000
_TEST_SHARE = 0.1
# Its random actions are each held for up to this many steps, since independent ones seldom move a slow plant far.
_LONGEST_HOLD = 20


def environment_of(plan: Plan) -> Environment:
    """Make the plan's environment, with its guard and the cases to train on. The caller must close it."""

    def prepare(environment: Environment) -> None:
        install_guard(plan.network, plan.fallback, environment)
        if plan.options.search or plan.options.cases:
            ranges = ranges_of(environment)
            environment.cases = tuple(ranges.seed_of(code) for code in plan.options.cases)

    return plan.environment(prepare)


def install_guard(network: Network, fallback: Any, environment: Environment, spaces: Spaces | None = None) -> None:
    """From now on, every step of the environment goes through the network's guard, if it has one.

    `fallback` is the controller that the guard hands over to, unless the network has an expression for that.
    """
    if not network.guard:
        return
    if not network.fallback and fallback is None:
        raise TetherError("the guard has no fallback. Give a controller, a constant action or an expression.")
    spaces = spaces or environment.spaces
    hidden_keys = network.critic_only or environment.critic_only
    visible = tuple(index for index, leaf in enumerate(spaces.measured) if leaf.key not in hidden_keys)
    watch = Watch.create(spaces, visible, network.guard, network.guard_until, network.fallback)
    program = _program_of(watch, spaces)
    if network.fallback:
        environment.use_guard(GuardRule(program, visible, network.guard, network.fallback, None))
        return
    if environment.compiled:
        raise TetherError(f"{environment.name} runs in compiled code, so its fallback must be an expression.")
    opened = open_fallback(fallback, spaces, visible)
    environment.use_guard(GuardRule(program, visible, network.guard, opened.name, opened.another))


def install_guard_of(controller: Policy | ExternalController, environment: Environment) -> None:
    """Install a trained policy's guard, if it has one. Its conditions keep the names that they had in training."""
    if isinstance(controller, Policy) and controller.network.guard:
        own, spaces = controller.spaces, environment.spaces
        require_match(own, spaces, environment.name, controller.network.critic_only)
        install_guard(
            controller.network,
            controller.fallback,
            environment,
            own if len(own.measured) == len(spaces.measured) else spaces,
        )


def install_idle_guard(network: Network, environment: Environment) -> None:
    """Install the network's guard for a check that never lets it act, and so needs no fallback."""
    if network.guard:
        install_guard(dataclasses.replace(network, fallback="previous_action"), None, environment)


def _program_of(watch: Watch, spaces: Spaces) -> Program:
    def decide(_: Any, parts: tuple[Any, ...], memory: Any, action: Any) -> tuple[Any, Any]:
        observation = Observation(parts)
        return watch.acts(observation, memory), watch.fallback_action(observation, memory, action)

    shapes = spaces.blank((), jax.ShapeDtypeStruct).parts
    parts = tuple(part if leaf else None for leaf, part in zip(watch.leaves, shapes, strict=True))
    memory, action = (np.zeros(size, np.float32) for size in (watch.memory_size, watch.actions.size))
    try:
        return lower(decide, (), parts, memory, action).with_weights([])
    except Unsupported as error:
        raise TetherError(f"the guard uses {error}, which a deployed controller cannot compute.") from None


def open_fallback(given: Any, spaces: Spaces, visible: tuple[int, ...]) -> ExternalFallback:
    """Open a controller, in any form that the user may give, as a guard's fallback."""
    if isinstance(given, NamedFallback):
        raise TetherError(given.advice)
    if isinstance(given, ExternalFallback):
        return given
    if not isinstance(given, str):
        return ExternalFallback.of(given, spaces, visible)
    if controllers.python_file(given):
        return ExternalFallback.of(controllers.imported_object(given), spaces, visible, given.rpartition(":")[2])

    def make() -> ExternalController:
        opened = controllers.open_controller(given)
        if isinstance(opened, OnnxModel):
            opened.connect(spaces)
        return ExternalController(opened, os.path.basename(given)) if isinstance(opened, Policy) else opened

    return ExternalFallback(make, spaces, visible)


def with_fallback(policy: Policy, given: Any) -> Policy:
    """The policy with a controller, in any form that the user may give, as its fallback. None changes nothing."""
    fallback = (
        None if given is None else open_fallback(given, policy.spaces, policy.network.actor_leaves(policy.spaces))
    )
    return policy_file.with_fallback(policy, fallback)


class _RandomTrial(NamedTuple):
    """The result of driving the plant with random actions. The trial stops at the first breach of a limit of never."""

    observed: np.ndarray
    take_overs: int
    broken_limits: list[Limit]
    fallback_had_control: bool  # in the last step


def check_fallback(environment: Environment, plan: Plan) -> Iterator[str]:
    """Drive the plant at random, and give a message for each limit of never that the guard then fails to keep."""
    assert environment.guard
    steps = min(int(_TEST_SHARE * plan.options.steps), _MAX_TEST_STEPS)
    with restoring_global_generators(), contextlib.closing(environment.trial_batch()) as batch:
        trial = _drive_at_random(batch, plan.limits, steps)
    fallback = environment.new_fallback()
    if fallback and len(trial.observed):
        entries = Entries.of(environment.spaces, environment.guard.visible)
        fallback.require_separate_instances(InputRange.around(widened((), trial.observed), entries, ()))

    for limit in trial.broken_limits:
        if trial.fallback_had_control:
            yield (
                f'the fallback {environment.guard.fallback_name} does not keep the limit "{limit.name}" from where it '
                f"takes over. Under random actions, the limit was broken in take-over number {trial.take_overs:,}. "
                "Make the guard act earlier, or give a stronger fallback."
            )
        else:
            yield (
                f'the guard acts too late for the limit "{limit.name}". Under random actions, the limit was broken '
                f"while {environment.guard.when} did not hold. Make the guard act earlier."
            )


def _drive_at_random(batch: Batch, limits: tuple[Limit, ...], steps: int) -> _RandomTrial:
    guard = batch.guard
    assert guard
    step_buffer = batch.step_buffer
    is_never = np.array(
        [limit.on_event and not limit.chance and (limit.sign > 0 or not limit.on_sum) for limit in limits], bool
    )
    allowed_totals = [limit.bound if limit.on_sum else 0 for limit in limits]
    rng = np.random.default_rng(0)
    batch.reset(0, Stream.PROBE)
    entries = Entries.of(batch.spaces, guard.rule.visible)
    observed = []
    take_overs = 0
    was_acting = False
    steps_held = 0
    for _ in range(steps // batch.num_envs):
        if not steps_held or batch.spaces.actions.choices:
            action = random_actions(batch, rng)
            steps_held = int(rng.integers(1, _LONGEST_HOLD))
        steps_held -= 1
        if entries.size:
            observed.append(entries.vector(step_buffer.current)[0])
        batch.step(action)
        is_acting = bool(guard.is_acting[0])
        take_overs += is_acting and not was_acting
        costs = step_buffer.rewards_and_costs[0, 1:]
        is_broken = is_never & (costs > 0) & (batch.totals[0, 1:] > allowed_totals)
        if is_broken.any():
            broken_limits = list(itertools.compress(limits, is_broken))
            return _RandomTrial(np.array(observed), take_overs, broken_limits, is_acting)
        was_acting = is_acting and not batch.ended[0]
    return _RandomTrial(np.array(observed), take_overs, [], was_acting)
