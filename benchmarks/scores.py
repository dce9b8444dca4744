"""Trains the rows of some suites, one run per core, and writes their tables. Exits with 1 if a target is missed.

    python -m benchmarks.scores [SUITE ...] [--again | --tables]

Each result is kept as it ends. A run whose result is stored is skipped, unless `--again` is given.
"""

import argparse
import json
import sys

from benchmarks import headline, records, score_tables
from benchmarks.cores import on_each_core
from benchmarks.suites import SUITES


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; all by default")
    parser.add_argument("--again", action="store_true", help="run those too whose results are stored")
    parser.add_argument("--tables", action="store_true", help="only write the tables, from the stored results")
    given = parser.parse_args()
    suites = given.suites or list(SUITES)
    if unknown := set(suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")
    runs = list({json.dumps(run): run for suite in suites for row in SUITES[suite] for run in row.runs}.values())
    stored = [result["asked"] for result in records.read("scores")]
    wanted = [] if given.tables else [run for run in runs if given.again or run not in stored]
    commands = [[sys.executable, "-m", "benchmarks.score_one", json.dumps(run)] for run in wanted]
    on_each_core(commands, "scores", "asked")
    passed = [score_tables.publish(suite) for suite in suites]
    headline.publish()
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
