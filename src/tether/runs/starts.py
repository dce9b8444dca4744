"""Makes the first state of a new run: with random weights, from a saved policy, or by imitation."""

import dataclasses
import time
from typing import NamedTuple

import jax
import numpy as np

from tether import settings
from tether.envs.gymnasium_spaces import require_match
from tether.errors import TetherError
from tether.evaluation.evaluation import Contender
from tether.evaluation.external.controller import ExternalController
from tether.limits import overspending
from tether.policy.controller import Controller
from tether.policy.networks import Network
from tether.policy.policy import Policy
from tether.rollout.record import Rollout, take
from tether.rollout.recorded_steps import concatenate
from tether.runs import controllers, dagger
from tether.runs.linear_start import with_law
from tether.runs.observer import Observer
from tether.runs.structure import Structure
from tether.runs.terminal import escaped
from tether.storage.logs import log_reader, sources
from tether.training import demonstrations
from tether.training.plan import Plan
from tether.training.setup import Setup
from tether.training.state import Progress, State, first_state, warm_start_state
from tether.training.warm_start import Imitation, end_of_freeze

# These settings of a network do not affect the shape of its actor, so they may differ from the starting policy's.
_CHANGEABLE_NETWORK_SETTINGS = ("shared", "unroll", "initial_spread")


class _FirstPolicy(NamedTuple):
    controller: Controller
    sample: bool = False
    imitation: Imitation | None = None
    simulated: dagger.SimulatedSteps | None = None  # the steps that imitating a controller took


class _Start(NamedTuple):
    """Everything that a run takes from `start_from` and `logs`."""

    controller: Controller
    sample: bool
    imitation: Imitation | None
    demonstrated_steps: Rollout | None  # the algorithm learns from these before it collects any steps of its own
    progress: Progress


def with_starting_network(plan: Plan) -> Plan:
    """Return the plan with absolute paths in `start_from` and `logs`, and with the network of its starting policy.

    If the user named no algorithm, a run that starts from a policy also gets the kind of algorithm that trained it.
    """
    policy = _open_start(plan)
    plan = dataclasses.replace(
        plan, start_from=controllers.with_absolute_path(plan.start_from), logs=sources.with_absolute_path(plan.logs)
    )
    if not isinstance(policy, Policy):
        return plan
    changeable = list(_CHANGEABLE_NETWORK_SETTINGS)
    if not policy.network.linear and plan.network.track:
        changeable.append("track")
    # A run's own guard takes the place of its starting policy's.
    if plan.network.guard:
        changeable += ["guard", "guard_until", "fallback"]
    is_law_alone = policy.network.linear and not policy.network.layers
    if is_law_alone and plan.network.hidden:
        # The run adds a network, to correct what the law leaves.
        changeable += ["hidden", "activation"]
    _require_same_shape(plan.network, policy.network, changeable)
    changes = {name: getattr(plan.network, name) for name in changeable}
    changes["linear"] = bool(policy.network.linear)
    fallback = plan.fallback if plan.network.guard else policy.fallback
    network = dataclasses.replace(policy.network, **changes)
    plan = dataclasses.replace(plan, network=network, fallback=fallback, keeps_actor=True)
    return plan if is_law_alone else dataclasses.replace(plan, replays=policy.controller.squashed)


def _open_start(plan: Plan) -> Policy | ExternalController | None:
    if plan.start_from is None:
        return None
    return controllers.open_controller(plan.start_from, plan.network.encoder)


def _require_same_shape(requested: Network, starting: Network, changeable: list[str]) -> None:
    """Refuse a setting that the user changed from its default, and that contradicts the starting policy."""
    if requested.name not in (starting.name, Network.name):
        raise TetherError(f"the policy to start from has a {starting.name} network. Leave network out.")
    for name, field in settings.fields(type(requested)).items():
        starting_value = getattr(starting, name)
        if starting_value is None and name in ("history", "linear"):
            # A policy of an earlier release has neither setting.
            starting_value = 0
        if name in changeable or field.python_only:
            continue
        if getattr(requested, name) not in (starting_value, field.default):
            raise TetherError(f"the policy to start from has {name} = {starting_value}. Leave {name} out.")


def new_state(setup: Setup, structure: Structure, observer: Observer) -> tuple[State, Rollout | None]:
    """Return the first state of a run, and any demonstrated steps that its algorithm should learn from first."""
    state = first_state(setup)
    if structure.linear_start:
        # The processes must all begin with the same weights, even if the environment ignores its seed.
        return _with_linear_start(setup, state, setup.placement.from_first(lambda: structure)), None
    if not setup.plan.started:
        return state, None
    # Only the first process imitates. The others receive its result.
    start = setup.placement.from_first(lambda: _prepare_start(setup, state.controller, observer))
    state = warm_start_state(setup, state, start.controller, start.sample, start.imitation)
    progress = start.progress._replace(
        steps=start.progress.steps + structure.steps,
        spent=overspending.add_counts(start.progress.spent, structure.breaches),
    )
    return state._replace(progress=progress), start.demonstrated_steps


def _with_linear_start(setup: Setup, fresh: State, structure: Structure) -> State:
    """Training begins with the best law that was found. The copy of a teacher is what it must improve on."""
    found = structure.linear_start
    assert found
    state = warm_start_state(setup, fresh, with_law(fresh.controller, found.best), False, found.imitation)
    assert state.start
    start = state.start._replace(
        controller=with_law(fresh.controller, found.copy or found.best),
        frozen_until=end_of_freeze(setup.plan.options.steps, structure.steps),
    )
    return state._replace(start=start, progress=Progress(steps=structure.steps, spent=structure.breaches))


def _prepare_start(setup: Setup, untrained: Controller, observer: Observer) -> _Start:
    plan = setup.plan
    start_time = time.perf_counter()
    log = None
    if plan.logs is not None:
        log = log_reader.read(plan.logs, setup.environment, plan.options.steps)
        observer.announce(escaped(log.summary))

    first = _first_policy(setup, untrained, log)
    imitation = first.imitation
    if imitation and imitation.stateful and not (plan.network.memory or plan.network.history):
        observer.notice(
            f"{imitation.teacher} has state that the observation lacks, so a policy without state imitates it only in "
            "part. If it holds a measurement at a set-point, say which with track or --track. Otherwise give the "
            "policy a history, as in --history 8 or network=tether.Network(history=8)."
        )

    progress = Progress(steps=imitation.steps if imitation else 0)
    rollouts = []
    # Logged actions are not the corrections that the network beside a linear law learns about.
    if log and not untrained.law:
        rollouts.append(_rollout_from_log(setup, log, untrained, observer))
    if first.simulated:
        steps = first.simulated.steps
        all_usable = np.ones_like(steps.terminated)
        rollout = demonstrations.as_flat_rollout(steps, all_usable, setup, untrained)
        rollouts.append(rollout)
        progress = progress._replace(spent=_count_breaches(plan, rollout, first.simulated.completes_episode))
    demonstrated_steps = concatenate(rollouts) if rollouts else None
    if demonstrated_steps and len(demonstrated_steps.episode_step) == 0:
        demonstrated_steps = None
    return _Start(
        controller=first.controller,
        sample=first.sample,
        imitation=imitation,
        demonstrated_steps=demonstrated_steps,
        progress=progress._replace(seconds=time.perf_counter() - start_time),
    )


def _first_policy(setup: Setup, untrained: Controller, log: log_reader.Log | None) -> _FirstPolicy:
    """Reuse the weights of a starting policy where that is possible. Otherwise imitate the start, or else the log."""
    environment = setup.environment
    start = _open_start(setup.plan)
    if isinstance(start, Policy):
        require_match(dataclasses.replace(start.spaces, masked=False), environment.spaces, environment.name)
        controllers.require_raw_observations(start.path, environment)
        # Actions that are squashed by a tanh need other weights than actions that are clipped.
        if start.controller.squashed == untrained.squashed and start.network.layers == setup.plan.network.layers:
            controller = _with_guard_of(untrained, start.controller)
            if controller:
                return _FirstPolicy(controller=controller, sample=start.samples)
        if start.controller.law:
            return _FirstPolicy(controller=with_law(untrained, start.controller.law))
    if untrained.output_stages:
        raise TetherError(
            f"a {setup.plan.network.name} network has output stages, so it cannot learn from a controller or logs."
        )
    if start is not None:
        result = dagger.imitate_controller(setup, _open_teacher(setup), untrained)
    else:
        assert log
        result = dagger.imitate_log(setup, log.steps, untrained)
    return _FirstPolicy(controller=result.controller, imitation=result.imitation, simulated=result.simulated)


def _with_guard_of(untrained: Controller, trained: Controller) -> Controller | None:
    """The trained controller with the run's guard, or None if its network cannot be given the guard's input."""
    if not untrained.guard:
        return trained
    if trained.guard:
        return dataclasses.replace(trained, input_stages=(untrained.guard, *trained.input_stages[1:]))
    if not trained.actor.takes_vectors or trained.actor.torso.memory_size:
        return None

    # The guard's input comes last, so it gets a last row of zeros in the first layer.
    def padded(old: np.ndarray, new: np.ndarray) -> np.ndarray:
        return np.pad(old, [(0, wanted - length) for length, wanted in zip(old.shape, new.shape, strict=True)])

    arrays = [jax.tree.leaves(controller.actor) for controller in (trained, untrained)]
    if len(arrays[0]) != len(arrays[1]):
        return None
    actor = jax.tree.unflatten(jax.tree.structure(untrained.actor), list(map(padded, *arrays)))
    old, new = trained.normaliser, untrained.normaliser
    normaliser = dataclasses.replace(new, moments=(*old.moments, new.moments[-1]), spans=(*old.spans, None))
    stages = (untrained.guard, *trained.input_stages, untrained.input_stages[-1])
    return dataclasses.replace(trained, actor=actor, normaliser=normaliser, input_stages=stages)


def _count_breaches(plan: Plan, rollout: Rollout, completes_episode: np.ndarray) -> list[list[float]]:
    """For each limit, count imitation's [episodes, episodes beyond the bound, total excess].

    The last argument of `count_breaches` says whether the episodes are complete, or were broken off early.
    """
    broken_off = rollout.ended & ~completes_episode
    return overspending.add_counts(
        overspending.count_breaches(plan.limits, rollout.totals, rollout.episode_step, completes_episode, True),
        overspending.count_breaches(plan.limits, rollout.totals, rollout.episode_step, broken_off, False),
    )


def _rollout_from_log(setup: Setup, log: log_reader.Log, controller: Controller, observer: Observer) -> Rollout:
    """Return the newest logged steps. There are no more than the run's own, so learning from them takes no longer."""
    is_known = np.isfinite(log.steps.rewards_and_costs)
    column_names = ["reward", *(f"cost.{limit.name}" for limit in setup.plan.limits)]
    missing = [name for name, column in zip(column_names, is_known.T, strict=True) if not column.any()]
    if missing:
        observer.notice(f"the logs lack {', '.join(missing)}, so no critic can learn from them.")
    is_usable = log.followed & is_known.all(1)  # `followed`: the next observation is known, or is not needed
    newest = np.s_[-setup.plan.options.steps :]
    return demonstrations.as_flat_rollout(take(log.steps, newest), is_usable[newest], setup, controller)


def _open_teacher(setup: Setup) -> Contender:
    start = controllers.open_controller(setup.plan.start_from, setup.plan.network.encoder)
    teacher = controllers.as_contender(start, setup.environment)
    return teacher._replace(name="the starting policy") if isinstance(start, Policy) else teacher


def baseline_controller(setup: Setup, state: State, observer: Observer) -> Contender | None:
    """Return what the run's result is compared with, or None if the run started from random weights.

    That is the controller that was imitated, if it can be opened. Otherwise it is the run's first policy.
    """
    start = state.start
    if not (start and setup.plan.started):
        return None
    # Imitating a log takes no steps on the simulator.
    imitated_controller = start.imitation and start.imitation.steps
    if imitated_controller:
        if setup.plan.start_from is None:
            reason = "it was a Python object, and was not passed again as start_from."
        else:
            try:
                return _open_teacher(setup)
            except TetherError as error:
                reason = str(error)
        observer.notice(f"the result is compared with {start.name}, because the original is not available: {reason}")
    return Contender(controller=start.controller, sample=start.sample, name=start.name)
