"""Trains each case of the process-control benchmark on three seeds, one run per core, and writes the tables.

    python -m benchmarks.process_control [CASE ...] [--again]

Each result is kept as it ends. A run whose result is stored is skipped, unless `--again` is given.
"""

import argparse
import sys

from benchmarks import headline, records
from benchmarks.cores import on_each_core
from benchmarks.process_control import tables
from benchmarks.process_control.cases import CASES, SEEDS


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; all by default")
    parser.add_argument("--again", action="store_true", help="run those too whose results are stored")
    given = parser.parse_args()
    if unknown := set(given.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(unknown)}")

    stored = [result["asked"] for result in records.read(tables.STORE)]
    runs = [[name, seed] for seed in SEEDS for name in given.cases or CASES]
    command = [sys.executable, "-m", "benchmarks.process_control.run_one"]
    commands = [[*command, name, str(seed)] for name, seed in runs if given.again or [name, seed] not in stored]
    on_each_core(commands, tables.STORE, "asked")
    tables.publish()
    headline.publish()


if __name__ == "__main__":
    main()
