"""`tether tune`."""

import functools
from collections.abc import Sequence

from tether.cli import studies
from tether.studies.tuning import USUAL_SEEDS, USUAL_TRIALS, run_search


def main(arguments: Sequence[str]) -> int:
    description = "Search a rule's settings, or only those of --vary, and test the winner against the defaults."
    counts = {
        "trials": f"How many, the defaults first (default {USUAL_TRIALS})",
        "seeds": f"The most fresh ones on which the winner is tested (default {USUAL_SEEDS})",
    }
    search = functools.partial(run_search, trials=USUAL_TRIALS, seeds=USUAL_SEEDS)
    return studies.run("tune", description, arguments, counts, search)
