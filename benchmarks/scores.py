"""Trains the rows of some suites, one run per core, and writes their tables. Exits with 1 if a target is missed.

    python -m benchmarks.scores [SUITE ...] [--again]

Each result is kept as it ends, and a run that is already there is skipped unless `--again` is given.
"""

import argparse
import json
import os
import queue
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from benchmarks import records
from benchmarks.suites import SUITES


def asked(row, seed):
    return {"env": row.env, "algo": row.algo, "steps": row.steps, "seed": seed, **row.settings}


def train(suite, table, cores):
    core = cores.get()
    try:
        command = [sys.executable, "-m", "benchmarks.score_one", json.dumps(table), str(core)]
        done = subprocess.run(command, cwd=records.ROOT, stdout=subprocess.PIPE, check=True, text=True)
    finally:
        cores.put(core)
    result = {"suite": suite, "asked": table, **json.loads(done.stdout.splitlines()[-1]), **records.circumstances()}
    records.append("scores", result)
    print(f"{json.dumps(table)}: {result['score']:.4g} in {result['seconds']:.0f} s", file=sys.stderr)


def _figure(value):
    return f"{value:.0f}" if abs(value) >= 50 else f"{value:.3g}"


def summarise(suite):
    """Publishes the suite's table, and says whether all its targets are met."""
    results, lines, passed = [x for x in records.read("scores") if x["suite"] == suite], [], True
    for row in SUITES[suite]:
        found = [x for seed in row.seeds for x in results if x["asked"] == asked(row, seed)]
        if len(found) < len(row.seeds):
            passed = False
            continue
        scores, mean = [x["score"] for x in found], statistics.mean(x["score"] for x in found)
        targets = [("mean", row.mean, mean), ("each", row.each, min(scores))]
        targets = [(what, target, got >= target) for what, target, got in targets if target is not None]
        good = all(met for *_, met in targets) and all(x["inside"] for x in found)
        passed &= good
        shown = {k: v for k, v in row.settings.items() if k not in ("simulator", "eval_episodes", "limits")}
        lines.append(
            [
                row.env.rpartition(":")[2],
                " ".join([row.algo, *(f"{name}={value}" for name, value in shown.items())]),
                f"{row.steps // 1000}k",
                ", ".join(_figure(x["score"]) + (f" ({x['costs']})" if x["costs"] else "") for x in found),
                _figure(mean),
                ", ".join(f"{what} ≥ {target}" for what, target, _ in targets) + ("" if good else " **missed**"),
                f"{statistics.median(x['seconds'] for x in found):.0f}",
            ]
        )
    header = ["Task", "Rule", "Steps", "Each seed", "Mean", "Target", "Seconds"]
    records.publish(f"scores: {suite}", records.table(header, lines))
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; all by default")
    parser.add_argument("--again", action="store_true", help="forget these suites' results first")
    given = parser.parse_args()
    suites = given.suites or list(SUITES)
    if unknown := set(suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")
    if given.again:
        records.drop("scores", lambda result: result["suite"] in suites)
    done = [(result["suite"], result["asked"]) for result in records.read("scores")]
    runs = [(suite, asked(row, seed)) for suite in suites for row in SUITES[suite] for seed in row.seeds]
    cores = queue.Queue()
    for core in os.sched_getaffinity(0):
        cores.put(core)
    with ThreadPoolExecutor(cores.qsize()) as pool:
        list(pool.map(lambda run: train(*run, cores), [run for run in runs if run not in done]))
    return 0 if all([summarise(suite) for suite in suites]) else 1


if __name__ == "__main__":
    sys.exit(main())
