"""`tether sweep`, which trains every combination of some values over several seeds."""

import functools
from collections.abc import Sequence

from tether.cli.parser import Parser
from tether.cli.studies import run_study_command
from tether.studies.sweeping import DEFAULT_SEEDS, run_sweep


def main(arguments: Sequence[str]) -> int:
    description = "Train each seed with each value of settings, limits.NAME or env_args.NAME, and compare them."
    count_flags = {"seeds": f"The number of seeds, counting up from --seed (default {DEFAULT_SEEDS})"}
    run_study = functools.partial(run_sweep, seeds=DEFAULT_SEEDS)
    return run_study_command(Parser("sweep", description), arguments, count_flags, run_study)
