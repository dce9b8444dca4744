"""Times Tether and its peers, each with its defaults and one core, from launch to a stated return.

    python -m benchmarks.race [--again | --tables] [--seeds N ...] [CONTENDER ...]

Each result is kept as it ends. A run whose result is stored is skipped, unless `--again` is given.
"""

import argparse
import itertools
import sys

from benchmarks import headline, records
from benchmarks.cores import on_each_core
from benchmarks.race_one import CONTENDERS, GOALS
from benchmarks.speed import python_of

SEEDS = 0, 1, 2


def _outcome(result):
    if result["arrived"]:
        return f"**{result['seconds']:.0f} s**"
    return f"not in {result['seconds'] / 60:.0f} min ({result['score']:.0f})"


def publish():
    results = sorted(records.read("race"), key=lambda result: result["run"])

    def cell(contender, task):
        return ", ".join(_outcome(result) for result in results if result["run"][:2] == [contender, task])

    measured = {result["run"][0] for result in results}
    rows = [[name, *(cell(key, task) for task in GOALS)] for key, name in CONTENDERS.items() if key in measured]
    header = ["Contender", *(f"{task} to {goal}" for task, goal in GOALS.items())]
    records.publish("race", records.table(header, rows), results)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "contenders", nargs="*", metavar="CONTENDER", help=f"of {', '.join(CONTENDERS)}; all by default"
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--again", action="store_true", help="run those too whose results are stored")
    parser.add_argument("--tables", action="store_true", help="only write the table")
    given = parser.parse_args()
    if unknown := set(given.contenders) - set(CONTENDERS):
        parser.error(f"no such contender: {', '.join(unknown)}")
    done = [] if given.again else [result["run"] for result in records.read("race")]
    commands = [
        [
            python_of("peers") if name.startswith("sb") else sys.executable,
            "-m",
            "benchmarks.race_one",
            name,
            task,
            str(seed),
        ]
        for seed, name, task in itertools.product(given.seeds, given.contenders or CONTENDERS, GOALS)
        if [name, task, seed] not in done and not given.tables
    ]
    on_each_core(commands, "race", "run")
    publish()
    headline.publish()


if __name__ == "__main__":
    main()
