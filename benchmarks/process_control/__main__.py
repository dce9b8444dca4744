"""Trains each case of the process-control benchmark on three seeds, one run per core, and writes the tables.

    python -m benchmarks.process_control [PART ...] [--again]

A part is a case's name. Each result is kept as it ends. A run whose result is stored is skipped, unless `--again` is
given.
"""

from benchmarks import cores, headline
from benchmarks.process_control import tables
from benchmarks.process_control.cases import CASES, SEEDS

RUNS = {name: [[name, seed] for seed in SEEDS] for name in CASES}

if __name__ == "__main__":
    cores.run_parts(__doc__, RUNS, "benchmarks.process_control.run_one", tables.STORE)
    tables.publish()
    headline.publish()
