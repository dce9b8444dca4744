"""Compiles an exported C policy with this machine's compiler, and runs it in a separate process."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np

from tether.errors import RunFailed
from tether.exporting.agreement import Arrays
from tether.exporting.c_file import CFile

# These are tried in order, after the compiler that the environment variable CC names.
_DEFAULT_COMPILERS = ("cc", "gcc", "clang")
_DTYPES_OF_C_INPUTS = {"float": np.float32, "unsigned char": np.uint8}
_TEMPLATES_BY_FILE = {"policy.c": "policy.c", "policy.h": "declarations.h", "harness.c": "harness.c"}
_EXECUTABLE = "program.exe"
_TRIVIAL_PROGRAM = "#include <math.h>\n#include <stdio.h>\n#include <time.h>\nint main(void) { return 0; }\n"


def compiler(folder: Path) -> list[str] | None:
    """The command of the first compiler whose programs run on this machine, or None if there is no such compiler.

    Each candidate builds a trivial program in `folder`. That passes over a cross-compiler that is named in CC.
    """
    (folder / "trivial.c").write_text(_TRIVIAL_PROGRAM)
    for command_line in (os.environ.get("CC", ""), *_DEFAULT_COMPILERS):
        try:
            command = _find_command(command_line)
            if command and _compile(command, folder, "trivial.c").returncode == 0:
                subprocess.run([folder / _EXECUTABLE], check=True, capture_output=True)
                return command
        except (OSError, ValueError, subprocess.CalledProcessError):
            continue
    return None


def _find_command(command_line: str) -> list[str] | None:
    """The absolute path of the program and then its flags, or None if the program is not installed."""
    if not command_line.strip():
        return None
    # The path of a program may itself contain spaces.
    program, *flags = [command_line] if shutil.which(command_line) else shlex.split(command_line)
    path = shutil.which(program)
    return [os.path.abspath(path), *flags] if path else None


def _compile(command: list[str], folder: Path, *sources: str) -> subprocess.CompletedProcess[str]:
    arguments = [*command, "-std=c99", "-O2", "-o", _EXECUTABLE, *sources, "-lm"]
    return subprocess.run(arguments, cwd=folder, capture_output=True, text=True, errors="replace")


class Runner:
    """A compiled C policy, which is called on a batch of inputs that are named as in the policy's `Interface`.

    A small test harness is compiled with the policy. It reads the inputs from the file `in`, and writes the outputs to
    the file `out`.
    """

    def __init__(self, program: CFile, command: list[str], folder: Path) -> None:
        self._parameters = program.parameters
        self._flags = program.interface.flags
        self._folder = folder
        for file_name, template in _TEMPLATES_BY_FILE.items():
            (folder / file_name).write_text(program.text(template), "ascii")
        result = _compile(command, folder, "harness.c", "policy.c")
        if result.returncode:
            message = result.stderr or "the compiler gave no message"
            raise RunFailed(f"the C file does not compile, so it was not written: {message:.1000}")

    def __call__(self, inputs: Arrays) -> Arrays:
        batch_size = len(next(iter(inputs.values())))
        self._write_inputs(inputs, batch_size)
        self._run_harness()
        return self._read_outputs(batch_size)

    def seconds_per_step(self) -> float:
        """Time the policy on the inputs of the latest call."""
        return float(self._run_harness("time"))

    def _write_inputs(self, inputs: Arrays, batch_size: int) -> None:
        """Write one row of the batch after another, each with its arrays in the order of the function's parameters."""
        arrays = []
        for parameter in self._parameters:
            if parameter.read:
                dtype = _DTYPES_OF_C_INPUTS[parameter.type]
                arrays += [inputs[port.name].astype(dtype) for port in parameter.ports]
        content = b"".join(array[row].tobytes() for row in range(batch_size) for array in arrays)
        (self._folder / "in").write_bytes(content)

    def _read_outputs(self, batch_size: int) -> Arrays:
        """The harness writes every output as a double."""
        rows = np.fromfile(self._folder / "out", np.float64).reshape(batch_size, -1)
        ports = [port for parameter in self._parameters if parameter.written for port in parameter.ports]
        ports += self._flags
        outputs = {}
        start = 0
        for port in ports:
            # The C function updates its memory in place, where the interface has a separate output.
            name = "next_memory" if port.name == "memory" else port.name
            outputs[name] = rows[:, start : start + port.size].reshape(batch_size, *port.shape)
            start += port.size
        return outputs

    def _run_harness(self, *arguments: str) -> bytes:
        """Returns what the harness printed."""
        command = [str(self._folder / _EXECUTABLE), "in", "out", *arguments]
        result = subprocess.run(command, cwd=self._folder, capture_output=True)
        if result.returncode:
            raise RunFailed(f"the C file does not run (status {result.returncode}), so it was not written.")
        return result.stdout
