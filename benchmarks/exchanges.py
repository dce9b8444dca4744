"""Counts what an update exchanges between machines, from the program compiled for that many virtual devices."""

import contextlib
import functools
import math
import re

import jax
import numpy as np

import tether
from benchmarks import records
from tether.rollout.placement import Placement
from tether.rollout.record import PerEnv
from tether.training.plan import Options, Plan
from tether.training.setup import set_up
from tether.training.state import first_state
from tether.training.step import update

MACHINES = (2, 8, 64)
LATENCY_SECONDS, BYTES_PER_SECOND = 1e-4, 10e9 / 8
_SIZES = {"pred": 1, "s32": 4, "u32": 4, "f32": 4}
_EXCHANGE = re.compile(r"= (.*?) (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)\(")


def count(computations, name):
    """`[exchanges, bytes, passes round a ring, bytes times passes]` for one run of a computation."""
    total = np.zeros(4)
    for line in computations[name].splitlines()[1:]:
        if found := _EXCHANGE.search(line):
            shapes = re.findall(r"(\w+)\[([\d,]*)\]", found[1])
            size = sum(_SIZES[kind] * math.prod(map(int, filter(None, sides.split(",")))) for kind, sides in shapes)
            passes = 2 if found[2] == "all-reduce" else 1
            total += 1, size, passes, passes * size
        elif body := re.search(r"body=%([\w.-]+)", line):
            inner, trips = count(computations, body[1]), re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            # Of the open-ended loops, epochs and conjugate gradient run 10 times. The line search, which exchanges
            # only a few numbers, usually runs once.
            total += inner * (int(trips[1]) if trips else 10 if inner[1] > 1000 else 1)
    return total


def exchanges(rule, machines):
    plan = Plan("HalfCheetah-v5", rule, Options(envs=16 * machines, steps="1B", device="cpu"))
    environment = plan.environment()
    with contextlib.closing(environment):
        setup = set_up(plan.resolved(environment), environment)
    placement = Placement(jax.devices("cpu")[:machines])
    learner, rollout = placement.put(first_state(setup).learner), placement.described(PerEnv(setup.rollout)).value
    shardings = placement.shardings(learner), placement.whole, placement.whole
    jitted = jax.jit(functools.partial(update, setup.plan.algorithm), out_shardings=shardings)
    text = jitted.lower(learner, rollout, np.int32(0), np.float32(0)).compile().as_text()
    blocks = {found[2]: found[0] for found in re.finditer(r"^(ENTRY )?%([\w.-]+) .*?^\}", text, re.M | re.S)}
    return count(blocks, re.search(r"^ENTRY %([\w.-]+)", text, re.M)[1])


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", max(MACHINES))
    rows = []
    for rule in (tether.PPO(rollout=128), tether.TRPO(rollout=128), tether.ReplayTRPO(rollout=128, buffer_size="200k")):
        for machines in MACHINES:
            number, size, passes, moved = exchanges(rule, machines)
            seconds = (machines - 1) * (passes * LATENCY_SECONDS + moved / machines / BYTES_PER_SECOND)
            rows.append([type(rule).__name__, machines, int(number), f"{size / 1e6:.2f}", f"{seconds * 1e3:.0f}"])
    header = ["Rule", "Machines", "Exchanges per update", "MB per update", "Estimated ms"]
    records.drop("exchanges", lambda _: True)
    result = {"rows": rows, **records.circumstances()}
    records.append("exchanges", result)
    records.publish("exchanges", records.table(header, rows), [result])
