"""`tether tune`, which searches for better settings than the defaults, of an algorithm or of a user's controller."""

import functools
from collections.abc import Sequence

from tether.cli.parser import Parser
from tether.cli.studies import run_study_command
from tether.studies.tuning import DEFAULT_SEEDS, DEFAULT_TRIALS, run_search


def main(arguments: Sequence[str]) -> int:
    description = "Search an algorithm's settings, or only those of --vary, and test the winner against the defaults."
    count_flags = {
        "trials": f"The number of trials, of which the first uses the defaults (default {DEFAULT_TRIALS})",
        "seeds": f"The most fresh seeds on which the winner is tested (default {DEFAULT_SEEDS})",
    }
    run_study = functools.partial(run_search, trials=DEFAULT_TRIALS, seeds=DEFAULT_SEEDS)
    parser = Parser("tune", description)
    parser.add_argument(
        "--controller", metavar="X", help="Tune the arguments of file.py:Name instead, each given as --vary kp=0.5..5"
    )
    return run_study_command(parser, arguments, count_flags, run_study)
