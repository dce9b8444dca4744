"""`tether sweep`."""

import functools
from collections.abc import Sequence

from tether.cli import studies
from tether.studies.sweeping import USUAL_SEEDS, run_sweep


def main(arguments: Sequence[str]) -> int:
    description = "Train each seed with each value of settings, limits.NAME or env_args.NAME, and compare them."
    counts = {"seeds": f"How many, from --seed on (default {USUAL_SEEDS})"}
    return studies.run("sweep", description, arguments, counts, functools.partial(run_sweep, seeds=USUAL_SEEDS))
