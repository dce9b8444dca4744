"""Finds out whether the plant that a policy was judged on is still the same, before its verdicts are shipped."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from tether import settings
from tether.envs import working_folder
from tether.envs.catalogue import adapt
from tether.envs.environment import Environment
from tether.errors import TetherError
from tether.policy.policy import Policy
from tether.runs import stored_limits
from tether.runs.train import announce_imports
from tether.storage import config, ledger, policy_file
from tether.training.plan import Options


class Recheck(NamedTuple):
    """`changes` names what differs. `skipped` says why the plant itself could not be tried, if it could not."""

    changes: list[str]
    skipped: str | None = None


def recheck(policy: Policy, announce: Callable[[str], None]) -> Recheck:
    """Only a policy that came from a run's folder makes the environment that the run's settings name."""
    run = policy.path and policy_file.run_of(policy.path)
    stored = run and policy_file.evidence_in(run)
    if not run or not stored or stored.as_json() != policy.evidence.as_json():
        return Recheck([], "this policy is not in the folder of its run")
    record = ledger.plant_of(run)
    if record is None:
        return Recheck([], "the run is from a release that kept no record of it")
    if run != policy.path:
        return Recheck(record.changes(run, None), "a policy file imports nothing. Give the run's folder instead")
    try:
        with _environment_of(run, announce) as environment:
            return Recheck(record.changes(run, environment))
    except TetherError as error:
        return Recheck(record.changes(run, None), str(error).partition("\n")[0].removesuffix("."))


@contextlib.contextmanager
def _environment_of(run: Path, announce: Callable[[str], None]) -> Iterator[Environment]:
    """Without the costs that were Python functions."""
    table = config.read(run / config.NAME)
    arguments = config.arguments_of(table)
    if "env" not in table or any(map(config.is_object, [table["env"], *arguments.values()])):
        raise TetherError("it was given as a Python object.")
    entries = config.limit_entries(table)
    for name in stored_limits.on_functions(entries):
        del entries[name]
    costs = [limit.as_cost() for limit in config.limits_of({"limits": entries})]
    options = settings.from_table(Options, table)
    announce_imports(table["env"], announce)
    with working_folder.kept():
        environment = adapt(table["env"], arguments, costs, options.simulator, options.max_episode_steps)
        with contextlib.closing(environment):
            yield environment
