"""Runs the comparison with MPC, one run per core, and writes the tables.

    python -m benchmarks.predictive [PART ...] [--again]

A part is a plant's name, `riccati` or `race`. Each result is kept as it ends. A run whose result is stored is skipped,
unless `--again` is given.
"""

import argparse
import json
import sys

from benchmarks import headline, records
from benchmarks.cores import on_each_core
from benchmarks.predictive import tables
from benchmarks.predictive.plants import CASES, SEEDS, SPREAD

PARTS = (*CASES, "riccati", "race")
_RACE_SEEDS = range(3)


def runs_of(part):
    if part == "riccati":
        return [["riccati", seed] for seed in SEEDS]
    if part == "race":
        return [["race", algorithm, seed] for seed in _RACE_SEEDS for algorithm in ("replay-trpo", "model-gradient")]
    baselines = [["mpc", part, spread] for spread in (0, SPREAD)]
    return baselines + [["default", part, spread, seed] for spread in (0, SPREAD) for seed in SEEDS]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; all by default")
    parser.add_argument("--again", action="store_true", help="run those too whose results are stored")
    given = parser.parse_args()
    if unknown := set(given.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")

    stored = [] if given.again else [result["asked"] for result in records.read(tables.STORE)]
    runs = [run for part in given.parts or PARTS for run in runs_of(part) if run not in stored]
    command = [sys.executable, "-m", "benchmarks.predictive.run_one"]
    on_each_core([[*command, json.dumps(run)] for run in runs], tables.STORE, "asked")
    tables.publish()
    headline.publish()


if __name__ == "__main__":
    main()
