"""Runs commands one per core, and keeps each one's result as it ends."""

import argparse
import json
import os
import queue
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from benchmarks import records


def on_each_core(commands, store, key):
    """A command gets its core as a last argument, and prints its result as a last line of JSON.

    That takes the place of any stored result with the same `key`.
    """
    cores, storing = queue.Queue(), threading.Lock()
    for core in os.sched_getaffinity(0):
        cores.put(core)

    def run(command):
        core, circumstances = cores.get(), records.circumstances()
        try:
            done = subprocess.run([*command, str(core)], cwd=records.ROOT, stdout=subprocess.PIPE, check=True)
        finally:
            cores.put(core)
        result = json.loads(done.stdout.splitlines()[-1])
        with storing:
            records.drop(store, lambda stored: stored[key] == result[key])
            records.append(store, {**result, **circumstances})
        print(*command[3:], f"scored {result['score']:.4g} in {result['seconds']:.0f} s", file=sys.stderr)

    with ThreadPoolExecutor(cores.qsize()) as pool:
        list(pool.map(run, commands))


def run_parts(usage, runs_by_part, module, store):
    """Make the runs of the parts that the command line names. `module` makes one, which it is given as a JSON list."""
    parser = argparse.ArgumentParser(description=usage, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(runs_by_part)}; all by default")
    parser.add_argument("--again", action="store_true", help="run those too whose results are stored")
    given = parser.parse_args()
    if unknown := set(given.parts) - set(runs_by_part):
        parser.error(f"no such part: {', '.join(unknown)}")

    stored = [] if given.again else [result["asked"] for result in records.read(store)]
    runs = [run for part in given.parts or runs_by_part for run in runs_by_part[part] if run not in stored]
    on_each_core([[sys.executable, "-m", module, json.dumps(run)] for run in runs], store, "asked")
