"""Trains the rows of some suites, one run per core, and writes their tables. Exits with 1 if a target is missed.

    python -m benchmarks.scores [SUITE ...] [--again | --tables]

Each result is kept as it ends, and a run that is already there is skipped unless `--again` is given.
"""

import argparse
import json
import sys

from benchmarks import records, score_tables
from benchmarks.cores import on_each_core
from benchmarks.suites import SUITES


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; all by default")
    parser.add_argument("--again", action="store_true", help="forget these suites' results first")
    parser.add_argument("--tables", action="store_true", help="only write the tables, from the stored results")
    given = parser.parse_args()
    suites = given.suites or list(SUITES)
    if unknown := set(suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")
    runs = list({json.dumps(run): run for suite in suites for row in SUITES[suite] for run in row.runs}.values())
    if given.again:
        records.drop("scores", lambda result: result["asked"] in runs)
    done = [result["asked"] for result in records.read("scores")]
    wanted = [] if given.tables else [run for run in runs if run not in done]
    on_each_core([[sys.executable, "-m", "benchmarks.score_one", json.dumps(run)] for run in wanted], "scores")
    return 0 if all([score_tables.publish(suite) for suite in suites]) else 1


if __name__ == "__main__":
    sys.exit(main())
