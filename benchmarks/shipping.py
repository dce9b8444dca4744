"""The size of exported C on a Cortex-M4, its instructions a step there, and its time a step on this machine."""

import re
import subprocess
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np

import tether
from benchmarks import cortex_m4, records
from examples.exchanger import PID, Exchanger
from examples.heater import Heater

_BRIEFLY = {"algorithm": tether.A2C(), "steps": 256}
_POLICIES = {
    "The exchanger: a linear law, with a guard": (
        Exchanger(),
        {
            "track": {"obs[1]": "obs[0]"},
            "start_from": PID,
            "guard": tether.Guard(when="obs[1] > 72", fallback=0),
            "steps": 10_000,
        },
    ),
    "The heater: 3 inputs, 64×64, 1 action": (Heater, _BRIEFLY),
    "The same, 16×16": (Heater, _BRIEFLY | {"network": tether.Network(hidden=(16, 16))}),
    "HalfCheetah: 17 inputs, 64×64, 6 actions": (gym.make("HalfCheetah-v5"), _BRIEFLY),
    "CartPole, with a memory of 32": (gym.make("CartPole-v1"), _BRIEFLY | {"network": tether.Network(memory=32)}),
}
_HEADER = ["Policy", "Flash, bytes", "Stack, bytes", "Instructions a step", "µs a step on a PC"]


def observations_under(policy, env):
    observation, _ = env.reset(seed=0)
    is_over = False
    while not is_over:
        yield observation
        observation, _, has_ended, is_cut, _ = env.step(policy.act(observation))
        is_over = has_ended or is_cut


def measure(env, arguments, folder):
    policy = tether.train(env, eval_episodes=0, **arguments).policy
    microseconds = re.search(r"([\d.]+) µs", str(tether.export(policy, folder / "policy.c")))[1]
    subprocess.run([*cortex_m4.COMPILER, "-std=c99", "-Os", "-fstack-usage", "-c", "policy.c"], cwd=folder, check=True)
    text, data, *_ = subprocess.check_output(["arm-none-eabi-size", folder / "policy.o"]).splitlines()[1].split()
    stack = sum(int(line.split("\t")[1]) for line in (folder / "policy.su").read_text().splitlines())
    action_type = "int" if isinstance(env.action_space, gym.spaces.Discrete) else "float"
    steps = cortex_m4.emulate(folder, np.array([*observations_under(policy, env)]), action_type)
    return f"{int(text) + int(data):,}", f"{stack:,}", f"{steps.instructions.max():,.0f}", microseconds


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        rows = [[name, *measure(*policy, Path(scratch))] for name, policy in _POLICIES.items()]
    records.drop("shipping", lambda _: True)
    result = {"rows": rows, **records.circumstances()}
    records.append("shipping", result)
    records.publish("shipping", records.table(_HEADER, rows), [result])
