"""Times Tether beside its peers on the same work, and writes the tables. Run nothing else meanwhile.

    python -m benchmarks.speed [GROUP ...]

The peers are installed in venvs of their own. Contenders take turns, and each figure is the median of three rounds.
"""

import argparse
import contextlib
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

import psutil

from benchmarks import records
from benchmarks.stopwatch import LAUNCHED

ROUNDS, SECONDS = 3, 3
# Each entry is one call of pip. PyTorch comes first, by its version, so that an index of CPU builds can serve it.
VENVS = {
    "peers": [["torch==2.13.0"], ["stable-baselines3", "sb3-contrib", "sbx-rl", "gymnasium[mujoco,box2d]", "psutil"]],
    # rejax expects the five-value step that gymnax had before 1.0.
    "rejax": [["rejax", "gymnax<1", "psutil"]],
    "rltools": [["rltools[mkl]", "gymnasium[mujoco,box2d]"]],
    "gymnax": [["-e", ".", "gymnax>=1.1"]],
}
PEERS = {
    "sb3-ppo": "Stable-Baselines3 PPO",
    "sbx-ppo": "SBX PPO",
    "sb3-trpo": "sb3-contrib TRPO",
    "sb3-memory": "sb3-contrib RecurrentPPO",
    "sb3-masks": "sb3-contrib MaskablePPO",
    "sbx-sac": "SBX SAC",
    "sb3-cartpole": "Stable-Baselines3 PPO, Gymnasium's CartPole",
    "rejax": "rejax PPO",
    "sb3-ppo-default": "Stable-Baselines3's default PPO",
    "sb3-trpo-default": "sb3-contrib's default TRPO",
    "sb3-cartpole-default": "Stable-Baselines3's default PPO, CartPole",
}
CONTROLLED = "heater", "reactor", "spring"
NAMES = {
    "ppo": "PPO",
    "ppo-envpool": "PPO with EnvPool",
    "ppo-one-core": "PPO, given one core",
    "ppo-beside": "PPO, beside a second run",
    "ppo-whole": "PPO, a whole run of 100k steps",
    "trpo": "TRPO",
    "trpo-limit": "TRPO with one limit",
    "bare-gymnasium": "Gymnasium alone, two processes",
    "bare-envpool": "EnvPool alone, two threads",
    "memory": "PPO with memory",
    "masks": "PPO with masks",
    "replay": "ReplayTRPO",
    "replay-full": "ReplayTRPO, full buffer",
    "replay-one-core": "ReplayTRPO, given one core",
    "ppo-default": "Default PPO",
    "trpo-default": "Default TRPO",
    "cartpole-default": "Default PPO, CartPole",
    "remote-16": "Waiting on a socket, 16 environments",
    "remote-1": "Waiting on a socket, 1 environment",
    "uneven": "Uneven steps",
    "even": "Even steps",
    "collecting-one-core": "Collecting from a fast plant",
    "bare-one-core": "A bare loop over it",
    "gymnax": "PPO, gymnax's CartPole",
    **{f"verdict-{name}": f"A verdict on a Python controller of the {name}" for name in CONTROLLED},
    **{f"bare-{name}-one-core": "A plain loop on one core" for name in CONTROLLED},
    **{
        f"waiting-{algorithm}-{n}": f"{algorithm.upper()}, {n} process{'es' * (n > 1)}"
        for algorithm in ("ppo", "trpo")
        for n in (1, 4)
    },
    **PEERS,
}


class Ratio(NamedTuple):
    """Of speeds. A start's speed is one over its time, and a `cold` one is the first round's."""

    case: str
    over: str
    target: float | None = None
    of: str = "steps"


_KINDS = {"steps": "Steps a second", "start": "Start-up", "cold": "Start-up, with no compiled code cached"}
# The peers that have only one way of running their environments.
_ONE_WAY = "rejax", "sbx-sac", *(case for case in PEERS if case.endswith("-default"))

GROUPS = {
    "cheetah": [
        Ratio("ppo", "sb3-ppo", 9),
        Ratio("ppo", "sbx-ppo", 5.5),
        Ratio("trpo", "sb3-trpo", 2.5),
        Ratio("ppo-envpool", "sb3-ppo", 8),
        Ratio("trpo-limit", "trpo", 0.9),
        Ratio("ppo", "bare-gymnasium", 0.6),
        Ratio("ppo-whole", "bare-gymnasium", 0.6),
        Ratio("ppo-envpool", "bare-envpool"),
        Ratio("ppo", "sb3-ppo", 1.2, "start"),
        Ratio("ppo", "sb3-ppo", 0.9, "cold"),
    ],
    "defaults": [Ratio(f"{case}-default", f"sb3-{case}-default") for case in ("ppo", "trpo", "cartpole")],
    "sharing": [Ratio("ppo-beside", "ppo-one-core", 0.9)],
    "plants": [
        Ratio("remote-16", "remote-1", 13),
        Ratio("uneven", "even", 0.8),
        Ratio("collecting-one-core", "bare-one-core", 0.75),
    ],
    "verdicts": [Ratio(f"verdict-{name}", f"bare-{name}-one-core", 1.6) for name in CONTROLLED],
    "spaces": [Ratio("memory", "sb3-memory", 3), Ratio("masks", "sb3-masks", 3)],
    "replay": [
        Ratio("replay", "sbx-sac", 15),
        Ratio("replay", "replay-one-core", 1.7),
        Ratio("replay-full", "replay", 0.85),
    ],
    "processes": [
        Ratio("waiting-trpo-4", "waiting-trpo-1", 3),
        Ratio("waiting-ppo-4", "waiting-ppo-1"),
        Ratio("waiting-ppo-4", "waiting-ppo-1", 0.5, "start"),
    ],
    "jax": [Ratio("gymnax", "rejax", 1.7), Ratio("gymnax", "sb3-cartpole", 15)],
}


def python_of(venv):
    folder = records.ROOT / f".venv-{venv}"
    if not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for packages in VENVS[venv]:
            subprocess.run([folder / "bin/pip", "install", "-q", *packages], cwd=records.ROOT, check=True)
        (folder / "ready").touch()
    return folder / "bin/python"


def measure(case, cache, method=None, seconds=SECONDS):
    """One timing, with the peak memory of the process and its children. Shared pages count once."""
    if case in PEERS:
        command = [
            python_of("rejax" if case == "rejax" else "peers"),
            "-m",
            "benchmarks.time_peer",
            case,
            seconds,
            method,
        ]
    else:
        python = python_of("gymnax") if case == "gymnax" else sys.executable
        module = "benchmarks.time_bare" if case.startswith("bare") else "benchmarks.time_tether"
        command = [python, "-m", module, case.removesuffix("-one-core"), seconds]
    cores = sorted(os.sched_getaffinity(0))[: 1 if case.endswith("-one-core") else None]
    process = psutil.Popen(
        list(map(str, command)),
        cwd=records.ROOT,
        stdout=subprocess.PIPE,
        env={**os.environ, "TETHER_CACHE": cache, LAUNCHED: str(time.time())},
        preexec_fn=lambda: os.sched_setaffinity(0, cores),
    )
    peak = 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(each.memory_full_info().pss for each in (process, *process.children(recursive=True))))
        time.sleep(1)
    if process.returncode:
        sys.exit(f"{case} failed")
    result = {**json.loads(process.stdout.read().splitlines()[-1]), "megabytes": peak / 1e6}
    print(case, method or "", json.dumps(result), file=sys.stderr)
    return result


def fastest_way(case, cache):
    """A short trial of each way for a peer to run its environments, then of a second PyTorch thread."""
    if case not in PEERS or case in _ONE_WAY:
        return "dummy-1" if case in PEERS else None
    speeds = {method: measure(case, cache, method, 0)["speed"] for method in ("dummy-1", "subproc-1")}
    if case != "sbx-ppo":
        threaded = max(speeds, key=speeds.get).replace("1", "2")
        speeds[threaded] = measure(case, cache, threaded, 0)["speed"]
    return max(speeds, key=speeds.get)


def run(group):
    cases = list(dict.fromkeys(case for ratio in GROUPS[group] for case in ratio[:2]))
    # The first round starts with no compiled code, and the others with what it left.
    with tempfile.TemporaryDirectory() as cache:
        ways = {case: fastest_way(case, cache) for case in cases}
        rounds = [{case: measure(case, cache, ways[case]) for case in cases} for _ in range(ROUNDS)]
    records.drop("speed", lambda result: result["group"] == group)
    records.append("speed", {"group": group, "ways": ways, "rounds": rounds, **records.circumstances()})


def speed_of(result, case, of="steps"):
    rounds = [figures[case] for figures in result["rounds"]][: 1 if of == "cold" else None]
    return statistics.median(x["speed"] if of == "steps" else 1 / x["startup"] for x in rounds)


def publish(result):
    rows = []
    for case, over, target, of in GROUPS[result["group"]]:
        if case not in result["ways"] or over not in result["ways"]:
            continue
        speeds = speed_of(result, case, of), speed_of(result, over, of)
        figures = [f"{speed:,.0f}" if of == "steps" else f"{1 / speed:.1f} s" for speed in speeds]
        ratio = speeds[0] / speeds[1]
        rows.append([NAMES[case], NAMES[over], _KINDS[of], " against ".join(figures), f"{ratio:.2f}×"])
        if target and ratio < target:
            print("target missed:", *rows[-1], f"is under {target}×", file=sys.stderr)
    table = records.table(["Tether", "Against", "Measure", "Medians", "Ratio of speeds"], rows)
    records.publish(f"speed: {result['group']}", table, [result], with_processor=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"of {', '.join(GROUPS)}; all by default")
    parser.add_argument("--tables", action="store_true", help="only write the tables, from the stored results")
    given = parser.parse_args()
    for group in [] if given.tables else given.groups or GROUPS:
        run(group) if group in GROUPS else parser.error(f"no such group: {group}")
    for result in records.read("speed"):
        publish(result)
    # It reads this module, so it cannot be imported before.
    importlib.import_module("benchmarks.headline").publish()
