"""Checks, before a policy is exported with its verdicts, that the plant has not changed since it was evaluated."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from tether import settings
from tether.envs import working_folder
from tether.envs.catalogue import adapt
from tether.envs.environment import Environment
from tether.errors import TetherError
from tether.policy.networks import Network
from tether.policy.policy import Policy
from tether.runs import stored_limits
from tether.runs.guarding import install_idle_guard
from tether.runs.import_notices import announce_imports
from tether.storage import config, ledger, policy_file
from tether.training.plan import Options


class Recheck(NamedTuple):
    changes: list[str]  # a description of each difference that was found
    skipped: str | None = None  # the reason why the environment itself could not be run, if it could not


def recheck(policy: Policy, announce: Callable[[str], None]) -> Recheck:
    """Compare the policy's plant (its environment) with the record of its files and behaviour that the run kept.

    The environment is imported and run only if the policy was loaded from the run's folder. If it was loaded from the
    policy file inside that folder, only the plant's files are compared.
    """
    run = policy_file.run_of(policy.path) if policy.path else None
    run_evidence = policy_file.evidence_in(run) if run else None
    if not run or not run_evidence or run_evidence.as_json() != policy.evidence.as_json():
        return Recheck(changes=[], skipped="this policy is not in the folder of its run")
    record = ledger.plant_of(run)
    if record is None:
        return Recheck(changes=[], skipped="the run is from a release that kept no record of it")
    if run != policy.path:
        reason = "a policy file imports nothing. Give the run's folder instead"
        return Recheck(changes=record.changes(run, None), skipped=reason)
    try:
        with _open_environment(run, policy.network, announce) as environment:
            return Recheck(changes=record.changes(run, environment))
    except TetherError as error:
        first_line = str(error).partition("\n")[0]
        return Recheck(changes=record.changes(run, None), skipped=first_line.removesuffix("."))


@contextlib.contextmanager
def _open_environment(run: Path, network: Network, announce: Callable[[str], None]) -> Iterator[Environment]:
    """Make the environment that the run's settings name. Costs that were Python functions are left out."""
    table = config.read(run / config.NAME)
    env_args = config.arguments_of(table)
    if "env" not in table or any(config.is_object(value) for value in [table["env"], *env_args.values()]):
        raise TetherError("it was given as a Python object.")
    entries = config.limit_entries(table)
    for name in stored_limits.names_with_function_costs(entries):
        del entries[name]
    costs = [limit.as_cost() for limit in config.limits_of({"limits": entries})]
    options = settings.from_table(Options, table)
    track = Network(track=table.get("track", ())).track
    announce_imports(table["env"], announce)
    with working_folder.restoring():
        # The check starts again wherever a guard would act, so any action will do for its fallback.
        guard = functools.partial(install_idle_guard, network)
        environment = adapt(
            table["env"], env_args, costs, options.simulator, options.max_episode_steps, track=track, prepare=guard
        )
        with contextlib.closing(environment):
            yield environment
