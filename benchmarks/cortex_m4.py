"""Runs exported C on an emulated Cortex-M4. Needs gcc-arm-none-eabi, newlib and qemu-system-arm."""

import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np

COMPILER = "arm-none-eabi-gcc", "-mcpu=cortex-m4", "-mthumb", "-mfpu=fpv4-sp-d16", "-mfloat-abi=hard"
# With -icount, each instruction takes the same time, so the processor's timer counts instructions.
_EMULATOR = "qemu-system-arm", "-M", "mps2-an386", "-display", "none", "-semihosting", "-icount", "shift=6"
_KNOWN_INSTRUCTIONS = 1_000_000
IS_INSTALLED = bool(shutil.which(COMPILER[0]) and shutil.which(_EMULATOR[0]))


class Steps(NamedTuple):
    statuses: np.ndarray
    instructions: np.ndarray
    actions: np.ndarray


def emulate(folder, observations, action_type="float"):
    """Give one episode's observations to the `policy.c` in the folder."""
    np.asarray(observations, "<f4").tofile(folder / "observations")
    definitions = f"-DACTION_TYPE={action_type}", f"-DKNOWN_INSTRUCTIONS={_KNOWN_INSTRUCTIONS}"
    linking = "--specs=rdimon.specs", "-Wl,--section-start=.vectors=0", "-lm"
    sources = Path(__file__).with_suffix(".c"), "policy.c"
    subprocess.run(
        [*COMPILER, "-Os", "-I.", *definitions, *sources, *linking, "-o", "firmware"], cwd=folder, check=True
    )
    printed = subprocess.check_output([*_EMULATOR, "-kernel", "firmware"], cwd=folder, text=True, timeout=120)
    known_ticks, *lines = printed.splitlines()
    rows = np.loadtxt(lines, ndmin=2)
    return Steps(rows[:, 0], rows[:, 1] * _KNOWN_INSTRUCTIONS / int(known_ticks), rows[:, 2:])
