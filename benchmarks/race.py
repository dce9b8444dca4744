"""Gives Tether and its peers, each with its defaults, the same ten minutes on one core, and draws return against time.

    python -m benchmarks.race [--tables] [CONTENDER:TASK ...]

Each result is kept as it ends, and a run that is already there is skipped.
"""

import argparse
import itertools
import sys

import matplotlib.pyplot as plt
import numpy as np

from benchmarks import records
from benchmarks.cores import on_each_core
from benchmarks.race_one import SECONDS
from benchmarks.speed import python_of

TASKS = ("HalfCheetah-v4", "Walker2d-v4")
CONTENDERS = {
    "replay-trpo": "Tether ReplayTRPO",
    "ppo": "Tether PPO",
    "sbx-sac": "SBX SAC",
    "sb3-ppo": "Stable-Baselines3 PPO",
}


def publish():
    results = records.read("race")
    tasks, rows = [task for task in TASKS if any(x["task"] == task for x in results)], []
    size = 2 + 4 * len(tasks), 3.8
    figure, panels = plt.subplots(1, len(tasks), figsize=size, squeeze=False, layout="constrained")
    for task, panel in zip(tasks, panels[0], strict=True):
        for number, (contender, name) in enumerate(CONTENDERS.items()):
            for x in [x for x in results if (x["contender"], x["task"]) == (contender, task)]:
                seconds, returns = np.transpose(x["curve"])
                panel.plot(seconds / 60, returns, color=f"C{number}", label=name)
                rows.append([task, name, f"{x['score']:.0f}", f"{x['steps']:,}", f"{x['seconds']:.0f}"])
        panel.set(title=task, xlabel="minutes on one core", ylabel="return while training", xlim=(0, SECONDS / 60))
        panel.grid(alpha=0.3)
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=len(CONTENDERS))
    figure.savefig(records.ROOT / "docs" / "race.png", dpi=110)
    records.publish("race", records.table(["Task", "Contender", "Final return", "Steps", "Seconds"], rows))


def main():
    known = [f"{contender}:{task}" for task, contender in itertools.product(TASKS, CONTENDERS)]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="*", metavar="CONTENDER:TASK", help=f"such as {known[0]}; all by default")
    parser.add_argument("--tables", action="store_true", help="only write the table and the plot")
    given = parser.parse_args()
    if unknown := set(given.runs) - set(known):
        parser.error(f"no such run: {', '.join(unknown)}")
    done = [f"{x['contender']}:{x['task']}" for x in records.read("race")]
    commands = [
        [python_of("peers") if run.startswith("sb") else sys.executable, "-m", "benchmarks.race_one", *run.split(":")]
        for run in given.runs or known
        if run not in done and not given.tables
    ]
    on_each_core(commands, "race")
    publish()


if __name__ == "__main__":
    main()
