"""The size of exported C on a Cortex-M4, and its time a step on this machine. Needs gcc-arm-none-eabi."""

import re
import subprocess
import tempfile
from pathlib import Path

import tether
from benchmarks import records

_CORTEX_M4 = "-mcpu=cortex-m4", "-mthumb", "-mfpu=fpv4-sp-d16", "-mfloat-abi=hard"
_POLICIES = {
    "The heater: 3 inputs, 64×64, 1 action": ("examples/heater.py:Heater", tether.Network()),
    "The same, 16×16": ("examples/heater.py:Heater", tether.Network(hidden=(16, 16))),
    "HalfCheetah: 17 inputs, 64×64, 6 actions": ("HalfCheetah-v5", tether.Network()),
    "CartPole, with a memory of 32": ("CartPole-v1", tether.Network(memory=32)),
}


def measure(env, network, folder):
    policy = tether.train(env, tether.A2C(), network=network, steps=256, eval_episodes=0).policy
    microseconds = re.search(r"([\d.]+) µs", str(tether.export(policy, folder / "policy.c")))[1]
    flags = "-std=c99", "-Os", "-fstack-usage", "-c", "policy.c"
    subprocess.run(["arm-none-eabi-gcc", *_CORTEX_M4, *flags], cwd=folder, check=True)
    text, data, *_ = subprocess.check_output(["arm-none-eabi-size", folder / "policy.o"]).splitlines()[1].split()
    stack = sum(int(line.split("\t")[1]) for line in (folder / "policy.su").read_text().splitlines())
    return f"{int(text) + int(data):,}", f"{stack:,}", microseconds


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        rows = [[name, *measure(*policy, Path(scratch))] for name, policy in _POLICIES.items()]
    records.drop("shipping", lambda _: True)
    result = {"rows": rows, **records.circumstances()}
    records.append("shipping", result)
    records.publish("shipping", records.table(["Policy", "Flash, bytes", "Stack, bytes", "µs a step"], rows), [result])
