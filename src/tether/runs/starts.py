"""Where a run's weights come from: fresh, a policy, an imitation, or its own newest checkpoint."""

import dataclasses
import functools
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tether import settings
from tether.envs.gymnasium_spaces import require_match
from tether.errors import TetherError
from tether.evaluation.evaluation import Contender
from tether.limits import overspending
from tether.policy.controller import Controller
from tether.policy.networks import Network
from tether.policy.policy import Policy
from tether.rollout.record import Rollout, take
from tether.rollout.recorded_steps import concatenate
from tether.runs import controllers, dagger
from tether.runs.observer import Observer
from tether.runs.terminal import escaped
from tether.storage import checkpoint, folder, metrics_log
from tether.storage.logs import log_reader, sources
from tether.training import demonstrations
from tether.training.plan import Plan
from tether.training.setup import Setup
from tether.training.state import Progress, State, first_state, started, with_budget
from tether.training.warm_start import Imitation

# The network's settings that do not shape an actor.
_FREE = ("shared", "unroll", "initial_spread")


class _Beginning(NamedTuple):
    """`rows` are the steps that the rule learns from before it collects any."""

    controller: Controller
    sample: bool
    imitation: Imitation | None
    rows: Rollout | None
    progress: Progress


def with_starting_network(plan: Plan) -> Plan:
    """A run that starts from a policy takes that policy's shape, and its kind of rule, unless told otherwise."""
    given = None if plan.start_from is None else controllers.open_controller(plan.start_from, plan.network.encoder)
    plan = dataclasses.replace(plan, start_from=controllers.anchored(plan.start_from), logs=sources.anchored(plan.logs))
    if not isinstance(policy := given, Policy):
        return plan
    plan = plan.with_algorithm(replay=policy.controller.squashed)
    if plan.network.name not in (policy.network.name, Network.name):
        raise TetherError(f"the policy to start from has a {policy.network.name} network. Leave network out.")
    for name, field in settings.fields(type(plan.network)).items():
        had = getattr(policy.network, name)
        if name not in _FREE and not field.python_only and getattr(plan.network, name) not in (had, field.default):
            raise TetherError(f"the policy to start from has {name} = {had}. Leave {name} out.")
    network = dataclasses.replace(policy.network, **{name: getattr(plan.network, name) for name in _FREE})
    return dataclasses.replace(plan, network=network, keeps_actor=True)


def fresh_state(setup: Setup, observer: Observer) -> tuple[State, Rollout | None]:
    """Also gives the steps that its rule is to learn from first."""
    state = first_state(setup)
    if not setup.plan.started:
        return state, None
    beginning = setup.placement.from_first(lambda: _begin(setup, state.controller, observer))
    state = started(setup, state, beginning.controller, beginning.sample, beginning.imitation)
    return state._replace(progress=beginning.progress), beginning.rows


def _begin(setup: Setup, fresh: Controller, observer: Observer) -> _Beginning:
    (plan, environment, *_), clock, played, whole = setup, time.perf_counter(), None, None
    log = None if plan.logs is None else log_reader.read(plan.logs, environment, plan.options.steps)
    if log:
        observer.announce(escaped(log.summary))
    given = None if plan.start_from is None else controllers.open_controller(plan.start_from, plan.network.encoder)
    if isinstance(given, Policy):
        require_match(dataclasses.replace(given.spaces, masked=False), environment.spaces, environment.name)
        controllers.require_raw_observations(given.path, environment)
    # Squashed actions and clipped ones need other weights, so a policy of the other kind is imitated too.
    if isinstance(given, Policy) and given.controller.squashed == fresh.squashed:
        controller, sample, imitation = given.controller, given.samples, None
    elif given is not None:
        controller, imitation, played, whole = dagger.from_controller(setup, _teacher(setup), fresh)
        sample = False
    else:
        assert log
        (controller, imitation, *_), sample = dagger.from_log(setup, log.steps, fresh), False
    if (imitation or log) and (fresh.input_stages or fresh.output_stages):
        raise TetherError(
            f"a {plan.network.name} network has added stages, so it cannot learn from a controller or logs."
        )
    if imitation and imitation.stateful and not plan.network.memory:
        observer.notice(
            f"{imitation.teacher} has state that the observation lacks, such as an integral, so a policy without "
            "memory copies it only in part. If that matters, give the policy memory (--memory 32, or "
            "network=tether.Network(memory=32)), or put that state in the observation."
        )
    parts = [_logged_rows(setup, log, fresh.squashed, observer)] if log else []
    progress = Progress(steps=imitation.steps if imitation else 0)
    if played and whole is not None:
        parts.append(rows := demonstrations.as_rows(played, np.ones_like(played.terminated), setup, fresh.squashed))
        tally = functools.partial(overspending.count_breaches, plan.limits, rows.totals, rows.episode_step)
        progress = progress._replace(
            spent=overspending.add_counts(tally(whole, True), tally(rows.ended & ~whole, False))
        )
    studied = concatenate(parts) if parts else None
    progress = progress._replace(seconds=time.perf_counter() - clock)
    return _Beginning(
        controller, sample, imitation, studied if studied and len(studied.episode_step) else None, progress
    )


def _logged_rows(setup: Setup, log: log_reader.Log, squashed: bool, observer: Observer) -> Rollout:
    """The newest, up to as many as the run has steps, so that they take no longer than it does."""
    known, budget = np.isfinite(log.steps.rewards_and_costs), setup.plan.options.steps
    names = ["reward", *(f"cost.{limit.name}" for limit in setup.plan.limits)]
    if lacking := [name for name, column in zip(names, known.T, strict=True) if not column.any()]:
        observer.notice(f"the logs lack {', '.join(lacking)}, so no critic can learn from them.")
    rows = np.s_[-budget:]
    return demonstrations.as_rows(take(log.steps, rows), (log.followed & known.all(1))[rows], setup, squashed)


def _teacher(setup: Setup) -> Contender:
    given = controllers.open_controller(setup.plan.start_from, setup.plan.network.encoder)
    teacher = controllers.as_contender(given, setup.environment)
    return teacher._replace(name="the starting policy") if isinstance(given, Policy) else teacher


def rival(setup: Setup, state: State, observer: Observer) -> Contender | None:
    """What the result is compared with: the user's own controller where that is at hand, and else the first policy."""
    if not (start := state.start):
        return None
    if start.imitation and start.imitation.steps:
        try:
            if setup.plan.start_from is None:
                raise TetherError("it was a Python object, and was not passed again as start_from.")
            return _teacher(setup)
        except TetherError as error:
            observer.notice(f"the result is compared with {start.name}, since that itself is not at hand: {error}")
    return Contender(start.controller, start.sample, start.name)


def saved_state(setup: Setup, run: Path, observer: Observer) -> State | None:
    """The newest that every process can read. None if the run was cut short before its first."""
    gather, rank, damage, like = setup.placement.gather, setup.placement.rank, [], first_state(setup)
    controllers.require_raw_observations(run, setup.environment)
    updates = checkpoint.saved_updates(run, rank)
    while (update := int(gather(updates[:1] or [-1]).min())) >= 0:
        saved = None
        try:
            saved = checkpoint.load(checkpoint.path_of(run, update, rank), like)
        except checkpoint.Damaged as error:
            damage.append(str(error))
        if gather([saved is not None]).all() and saved:
            if damage:
                observer.notice(f"{'; '.join(damage)}. Going on from the checkpoint before, at update {update}.")
            if rank == 0 and (gaps := metrics_log.gaps(metrics_log.read(run), update)):
                observer.notice(
                    f"{run / metrics_log.NAME} is cut short or lacks lines: the metrics of {gaps} are missing. "
                    "The checkpoint is whole, so the run goes on, with that gap in its metrics and its report."
                )
            return with_budget(saved, setup.plan.options.steps)
        updates = [older for older in updates if older < update]
    summary = folder.read_summary(run)
    if gather([len(damage)]).any() or (summary and summary["stopped"] not in ("failed", "interrupted")):
        raise TetherError(
            f"{'; '.join(damage) or f'{run} has lost its checkpoints'}, and there is none to fall back on. "
            f"A new run can start from its policy: --start-from {run}"
        )
    return None
