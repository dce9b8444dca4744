"""Builds an exported C policy with this machine's compiler, and runs it in a process of its own."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np

from tether.errors import RunFailed
from tether.exporting.agreement import Arrays
from tether.exporting.c_file import CFile

_COMPILERS = "cc", "gcc", "clang"
_TYPES = {"float": np.float32, "unsigned char": np.uint8}
_TRIVIAL = "#include <math.h>\n#include <stdio.h>\n#include <time.h>\nint main(void) { return 0; }\n"


def _build(command: list[str], folder: Path, *sources: str) -> str:
    """What went wrong, if anything did."""
    flags = "-std=c99", "-O2", "-o", "program.exe", *sources, "-lm"
    built = subprocess.run([*command, *flags], cwd=folder, capture_output=True, text=True, errors="replace")
    return (built.stderr or "it failed") if built.returncode else ""


def compiler(folder: Path) -> list[str] | None:
    """The first whose programs run here, which those of a cross-compiler in `CC` do not."""
    (folder / "trivial.c").write_text(_TRIVIAL)
    for line in filter(str.strip, (os.environ.get("CC", ""), *_COMPILERS)):
        try:
            program, *flags = [line] if shutil.which(line) else shlex.split(line)
            command = [os.path.abspath(found), *flags] if (found := shutil.which(program)) else None
            if command and not _build(command, folder, "trivial.c"):
                subprocess.run([folder / "program.exe"], check=True, capture_output=True)
                return command
        except (OSError, ValueError, subprocess.CalledProcessError):
            continue
    return None


class Runner:
    """It takes and gives a batch, by the names of the policy's `Interface`."""

    def __init__(self, program: CFile, command: list[str], folder: Path) -> None:
        self._arrays, self._folder = program.parameters, folder
        for name, template in ("policy.c", "policy.c"), ("policy.h", "declarations.h"), ("harness.c", "harness.c"):
            (folder / name).write_text(program.text(template), "ascii")
        if fault := _build(command, folder, "harness.c", "policy.c"):
            raise RunFailed(f"the C file does not compile, so it was not written: {fault:.1000}")

    def __call__(self, fed: Arrays) -> Arrays:
        batch = len(next(iter(fed.values())))
        parts = [fed[x.name].astype(_TYPES[array.type]) for array in self._arrays if array.read for x in array.ports]
        (self._folder / "in").write_bytes(b"".join(part[row].tobytes() for row in range(batch) for part in parts))
        self._run()
        rows, found = np.fromfile(self._folder / "out").reshape(batch, -1), {}
        for port in (port for array in self._arrays if array.written for port in array.ports):
            own, rows = np.split(rows, [port.size], 1)
            found["next_memory" if port.name == "memory" else port.name] = own.reshape(batch, *port.shape)
        return found

    def seconds_a_step(self) -> float:
        """On what it was last given."""
        return float(self._run("time"))

    def _run(self, *words: str) -> bytes:
        command = [self._folder / "program.exe", "in", "out", *words]
        done = subprocess.run(list(map(str, command)), cwd=self._folder, capture_output=True)
        if done.returncode:
            raise RunFailed(f"the C file does not run (status {done.returncode}), so it was not written.")
        return done.stdout
