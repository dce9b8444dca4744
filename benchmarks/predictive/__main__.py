"""Runs the comparison with MPC, one run per core, and writes the tables.

    python -m benchmarks.predictive [PART ...] [--again]

A part is a plant's name, `riccati` or `race`. Each result is kept as it ends. A run whose result is stored is skipped,
unless `--again` is given.
"""

from benchmarks import cores, headline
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


if __name__ == "__main__":
    cores.run_parts(__doc__, {part: runs_of(part) for part in PARTS}, "benchmarks.predictive.run_one", tables.STORE)
    tables.publish()
    headline.publish()
