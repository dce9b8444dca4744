"""Times Tether and its peers, each with its defaults and one core, from launch to a stated return.

    python -m benchmarks.race [--again | --tables] [--minutes N] [CONTENDER ...] [--seeds N ...] [--tasks TASK ...]

Each result is kept as it ends. A run whose result is stored is skipped, unless `--again` is given.
"""

import argparse
import itertools
import sys

from benchmarks import headline, records
from benchmarks.cores import on_each_core
from benchmarks.race_one import COMPILED_PENDULUM, CONTENDERS, GOALS, venv_of
from benchmarks.speed import python_of

SEEDS = 0, 1, 2


def _outcome(result):
    if result["arrived"]:
        return f"**{result['seconds']:.{int(result['seconds'] < 10)}f} s**"
    seconds = result["seconds"]
    duration = f"{seconds:.0f} s" if seconds < 60 else f"{seconds / 60:.0f} min"
    return f"not in {duration} ({result['score']:.0f})"


def publish():
    results = sorted(records.read("race"), key=lambda result: result["run"])

    def cell(contender, task):
        return ", ".join(_outcome(result) for result in results if result["run"][:2] == [contender, task])

    measured = {result["run"][0] for result in results}
    rows = [[name, *(cell(key, task) for task in GOALS)] for key, name in CONTENDERS.items() if key in measured]
    header = ["Contender", *(f"{task} to {goal}" for task, goal in GOALS.items())]
    records.publish("race", records.table(header, rows), results, with_processor=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "contenders", nargs="*", metavar="CONTENDER", help=f"of {', '.join(CONTENDERS)}; all by default"
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--tasks", nargs="+", choices=GOALS, default=list(GOALS))
    parser.add_argument("--minutes", type=float, default=20, help="after which a run stops")
    parser.add_argument("--again", action="store_true", help="run those too whose results are stored")
    parser.add_argument("--tables", action="store_true", help="only write the table")
    given = parser.parse_args()
    if unknown := set(given.contenders) - set(CONTENDERS):
        parser.error(f"no such contender: {', '.join(unknown)}")
    done = [] if given.again else [result["run"] for result in records.read("race")]
    side_by_side, alone = [], []
    for seed, name, task in itertools.product(given.seeds, given.contenders or CONTENDERS, given.tasks):
        venv = venv_of(name)
        if given.tables or [name, task, seed] in done or (venv == "peers" and task == COMPILED_PENDULUM):
            continue
        python = python_of(venv) if venv else sys.executable
        command = [python, "-m", "benchmarks.race_one", name, task, str(seed), str(60 * given.minutes)]
        (alone if name == "two-cores" else side_by_side).append(command)
    on_each_core(side_by_side, "race", "run")
    for command in alone:
        on_each_core([command], "race", "run")
    publish()
    headline.publish()


if __name__ == "__main__":
    main()
