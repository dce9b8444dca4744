"""Runs the benchmark of guards and searches, one run per core, and writes the tables.

    python -m benchmarks.guards [PART ...] [--again]

A part is a guarded plant's name, `mismatch` or `search`. Each result is kept as it ends. A run whose result is stored
is skipped, unless `--again` is given.
"""

from benchmarks import cores
from benchmarks.guards import tables
from benchmarks.guards.cases import GUARDED, SEARCHED, SEEDS

RUNS = {
    **{name: [["train", name, is_guarded, seed] for seed in SEEDS for is_guarded in (True, False)] for name in GUARDED},
    "mismatch": [["mismatch", seed] for seed in SEEDS],
    "search": [["search", name] for name in SEARCHED],
}

if __name__ == "__main__":
    cores.run_parts(__doc__, RUNS, "benchmarks.guards.run_one", tables.STORE)
    tables.publish()
