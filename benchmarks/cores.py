"""Runs commands one per core, and keeps each one's result as it ends."""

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
