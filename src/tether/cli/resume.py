"""`tether resume`."""

import contextlib
from collections.abc import Sequence

from tether import settings
from tether.algorithms.catalogue import ALGORITHMS
from tether.cli.flags import Parser, pairs
from tether.cli.outcome import CommandDisplay, add_gate, conclude, require_a_verdict
from tether.errors import TetherError
from tether.limits.catalogue import CONSTRAINT_METHODS
from tether.policy.networks import NETWORKS
from tether.runs.train import RESUMABLE, continue_run, take_membership
from tether.storage import config, folder
from tether.training.cluster import Membership
from tether.training.plan import Options

_FIXED = ("env", "algo", "enforce", "limit", "limits", "cost", "env_arg", "env_args", "config", "out")


def _explain(name: str) -> None:
    name, records = (
        name.removeprefix("no_"),
        (Options, *ALGORITHMS.values(), *CONSTRAINT_METHODS.values(), *NETWORKS.values()),
    )
    if name in _FIXED or any(name in settings.fields(record) for record in records):
        raise TetherError(
            f"{name} cannot change in a run, and resume reads it from the run's folder. Leave it out, or begin a new "
            "run from this one's policy: tether train ENV --start-from RUN ..."
        )


def main(arguments: Sequence[str]) -> int:
    parser = Parser("resume", "Carry on a run from its newest checkpoint. A larger --steps extends it.")
    parser.add_subject("run", "The run folder")
    add_gate(parser)
    parser.add_worst_case_flag()
    parser.add_settings("what may change", Options, only=RESUMABLE, defaults=False)
    parser.add_settings("several machines", Membership)
    flags = parser.read(arguments, _explain)
    run, membership = folder.require_run(flags.pop("run")), take_membership(flags)
    worst_cases = pairs("worst-case", flags.pop("worst_case", ()))
    if gated := flags.pop("require_met", False):
        table = config.read(run / config.NAME) | flags
        require_a_verdict(config.limit_entries(table), settings.from_table(Options, table).eval_episodes)
    with contextlib.closing(CommandDisplay()) as display:
        resumed = continue_run(run, flags, display, membership, worst_cases=worst_cases)
    return conclude(resumed, gated and not membership.own_rank)
