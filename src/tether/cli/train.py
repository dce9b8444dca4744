"""`tether train`, which trains a policy in a new folder."""

import contextlib
import dataclasses
import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from tether import settings
from tether.cli.outcome import CommandDisplay, add_outcome_flags, check_verdict_is_possible, conclude
from tether.cli.parser import Parser
from tether.cli.training_flags import read_training_flags
from tether.runs.train import begin_run
from tether.storage import config
from tether.training.cluster import Membership
from tether.training.plan import Plan


def main(arguments: Sequence[str]) -> int:
    parser = Parser("train", "Train a policy. With --algo or --enforce, --help lists the settings of that choice.")
    parser.usage = "tether train ENV [--algo NAME] [--steps 1M] [--out DIR] [--limit NAME=MOST] [any setting below]"
    parser.add_argument("--out", type=Path, metavar="DIR", help="A new folder for the run (default: under runs/)")
    add_outcome_flags(parser)
    parser.add_settings("several machines", Membership)
    command_flag_names = ("out", "require_met", "verbose", *settings.fields(Membership))
    table, flags = read_training_flags(parser, arguments, command_flag_names)

    plan = dataclasses.replace(config.to_plan(table), has_default_steps="steps" not in table)
    membership = settings.from_table(Membership, flags)
    require_met = flags.get("require_met", False)
    verbose = flags.get("verbose", False)
    if require_met:
        check_verdict_is_possible(plan.limits, plan.options.eval_episodes)
    out = flags["out"].expanduser() if "out" in flags else _default_folder(plan, membership)
    with contextlib.closing(CommandDisplay(verbose)) as display:
        run = begin_run(plan, out, display, membership)
    # Only rank 0 evaluates the policy, so only its exit status can depend on the verdicts.
    return conclude(run, require_met and membership.own_rank == 0, verbose)


def _default_folder(plan: Plan, membership: Membership) -> Path:
    """Return a name such as `runs/CartPole-v1-ppo-seed0-1`. It includes the algorithm only if the user chose one."""
    env_name = re.split(r"[/\\:]", str(plan.env))[-1]
    stem = "runs/" + re.sub(r"[^\w.-]+", "-", env_name)
    if plan.default_algorithm_settings is None:
        stem += f"-{plan.algorithm.name}"
    # The commands of a run on several machines must all choose the same name, whichever of them makes the folder.
    if membership.slurm_tasks:
        return Path(f"{stem}-{os.environ['SLURM_JOB_ID']}.{os.environ.get('SLURM_STEP_ID', 0)}")
    stem += f"-seed{plan.options.seed}"
    if membership.rank is not None:
        return Path(stem)
    numbered_paths = (Path(f"{stem}-{number}") for number in itertools.count(1))
    return next(path for path in numbered_paths if not path.exists())
