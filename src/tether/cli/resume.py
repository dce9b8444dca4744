"""`tether resume`, which continues or extends a run."""

import contextlib
from collections.abc import Sequence

from tether import settings
from tether.cli.flags import add_worst_case_flag, parse_pairs
from tether.cli.outcome import CommandDisplay, add_outcome_flags, check_verdict_is_possible, conclude
from tether.cli.parser import Parser
from tether.cli.settings_file import training_setting_names
from tether.errors import TetherError
from tether.runs.resume import RESUMABLE, continue_run
from tether.storage import config, folder
from tether.training.cluster import Membership
from tether.training.plan import Options

# The flags of `train` that are not declared settings. Like most settings, they are fixed once a run has begun.
_FIXED_FLAGS = ("env", "algo", "enforce", "limit", "limits", "cost", "env_arg", "env_args", "config", "out")


def main(arguments: Sequence[str]) -> int:
    parser = Parser("resume", "Continue a run from its newest checkpoint. A larger --steps extends it.")
    parser.add_subject("run", "The run folder")
    add_outcome_flags(parser)
    add_worst_case_flag(parser)
    parser.add_settings("what may change", Options, only=RESUMABLE, show_defaults=False)
    parser.add_settings("several machines", Membership)
    flags = parser.read(arguments, _refuse_fixed_setting)

    run_folder = folder.require_run(flags["run"])
    membership = settings.from_table(Membership, flags)
    worst_cases = parse_pairs("worst-case", flags.get("worst_case", ()))
    changes = {name: value for name, value in flags.items() if name in RESUMABLE}
    require_met = flags.get("require_met", False)
    verbose = flags.get("verbose", False)
    if require_met:
        table = config.read(run_folder / config.NAME) | changes
        check_verdict_is_possible(config.limit_entries(table), settings.from_table(Options, table).eval_episodes)
    with contextlib.closing(CommandDisplay(verbose)) as display:
        run = continue_run(run_folder, changes, display, membership, worst_cases=worst_cases)
    # Only rank 0 evaluates the policy, so only its exit status can depend on the verdicts.
    return conclude(run, require_met and membership.own_rank == 0, verbose)


def _refuse_fixed_setting(name: str) -> None:
    name = name.removeprefix("no_")
    if name in _FIXED_FLAGS or name in training_setting_names():
        raise TetherError(
            f"{name} cannot change in a run, and resume reads it from the run's folder. Leave it out, or begin a new "
            "run from this one's policy: tether train ENV --start-from RUN ..."
        )
