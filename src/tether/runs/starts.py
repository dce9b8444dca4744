"""Where a run's weights come from: fresh, a saved policy, or its own newest checkpoint."""

import dataclasses
import os
from pathlib import Path

from tether import settings
from tether.envs.describe import require_match
from tether.errors import TetherError
from tether.networks import Network, Policy
from tether.runs.observer import Observer
from tether.storage import checkpoint, folder, metrics_log, policy_file
from tether.training.plan import Plan
from tether.training.setup import Setup
from tether.training.state import State, first_state, with_budget

# The network's settings that do not shape an actor.
_FREE = ("shared", "unroll", "initial_spread")


def _starting_policy(plan: Plan) -> Policy:
    given = plan.start_from
    if not isinstance(given, Policy | str | os.PathLike):
        raise TetherError(f"start_from must be a policy, or the path of a run or a policy file, not {given!r:.60}.")
    return given if isinstance(given, Policy) else policy_file.load(given, encoder=plan.network.encoder)


def with_starting_network(plan: Plan) -> Plan:
    """A run that starts from a policy takes that policy's shape, and its kind of rule, unless told otherwise."""
    if plan.start_from is None:
        return plan
    policy = _starting_policy(plan)
    plan = plan.with_rule(replay=policy.controller.squashed)
    if plan.network.name not in (policy.network.name, Network.name):
        raise TetherError(f"the policy to start from has a {policy.network.name} network. Leave network out.")
    for name, field in settings.fields(type(plan.network)).items():
        had = getattr(policy.network, name)
        if name not in _FREE and not field.python_only and getattr(plan.network, name) not in (had, field.default):
            raise TetherError(f"the policy to start from has {name} = {had}. Leave {name} out.")
    network = dataclasses.replace(policy.network, **{name: getattr(plan.network, name) for name in _FREE})
    given = policy if policy is plan.start_from else str(Path(plan.start_from).expanduser().absolute())
    return dataclasses.replace(plan, network=network, start_from=given)


def fresh_state(setup: Setup) -> State:
    if setup.plan.start_from is None:
        return first_state(setup)
    policy, environment = _starting_policy(setup.plan), setup.environment
    require_match(dataclasses.replace(policy.spaces, masked=False), environment.spaces, environment.name)
    return first_state(setup, policy.controller)


def saved_state(setup: Setup, run: Path, observer: Observer) -> State | None:
    """The newest that every process can read. None if the run was cut short before its first."""
    gather, rank, damage, like = setup.placement.gather, setup.placement.rank, [], first_state(setup)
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
