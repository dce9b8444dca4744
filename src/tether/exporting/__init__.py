"""Writes a policy as an ONNX model or as C, once that has been seen to agree with it."""

import contextlib
import dataclasses
import os
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path

from tether.errors import TetherError, import_extra
from tether.exporting import c_file, c_runner, c_text, papers
from tether.exporting.agreement import require_agreement
from tether.exporting.interface import Interface
from tether.networks import Policy
from tether.storage.files import replacing, writing

UNCHECKED = "it was NOT checked against policy.act, as no C compiler was found whose programs run here"


def export(policy: Policy, path: str | os.PathLike, *, require_met: bool = False) -> Interface:
    """Writes C and its header to a path that ends in .c, and else an ONNX model. Returns its inputs and outputs.

    Nothing is written unless it agrees with `policy.act`. A limit that is not shown to be met gives a warning, or with
    `require_met` an error. The policy's memory and random state are left alone.
    """
    if not isinstance(policy, Policy):
        raise TetherError(f"export takes a policy, not a {type(policy).__name__}. Pass run.policy or tether.load(RUN).")
    file = Path(path).expanduser()
    as_c = file.suffix.lower() in (".c", ".h", ".cc", ".cpp")
    return written(policy, {file: "c" if as_c else "onnx"}, require_met)[file]


def written(policy: Policy, formats: Mapping[Path, str], require_met: bool) -> dict[Path, Interface]:
    """Writes each file, or none if any is refused."""
    for file, kind in formats.items():
        if os.path.isdir(file):
            raise TetherError(f"{file} is a folder. Name the file to write, such as {file / f'policy.{kind}'}.")
    papers.vet(policy, require_met)
    made = {file: (_as_c if kind == "c" else _as_onnx)(policy, file) for file, kind in formats.items()}
    # All are written out before any takes its place, and a header does so after its source.
    with contextlib.ExitStack() as stack:
        for file, content in (pair for _, contents in made.values() for pair in contents.items()):
            with writing(file):
                file.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(replacing(file)).write_bytes(content)
    return {file: interface for file, (interface, _) in made.items()}


def _as_onnx(policy: Policy, file: Path) -> tuple[Interface, dict[Path, bytes]]:
    for module in ("onnx", "onnxruntime"):
        import_extra(module, "onnx")
    from tether.exporting import onnx_file

    interface = Interface.of(policy)
    model = onnx_file.build(policy, interface)
    require_agreement(policy, interface, onnx_file.runner(model, interface), "the ONNX model")
    return dataclasses.replace(interface, checked_by="onnxruntime"), {file: model}


def _as_c(policy: Policy, file: Path) -> tuple[Interface, dict[Path, bytes]]:
    if file.suffix.lower() != ".c":
        raise TetherError(f"{file} is no name for a C file. End it in .c, and its header is written beside it.")
    header = file.with_suffix(".h")
    for path in filter(os.path.exists, (file, header)):
        with writing(path):
            if (had := path.read_bytes()).strip() and c_file.MARKER.encode() not in had:
                raise TetherError(f"{path} was not written by Tether, and would be lost. Choose another name.")
    interface = Interface.of(policy)
    program = c_file.Program(policy, interface, c_text.identifier(file.stem))
    size, checked_by = f"It needs {program.size}.", ""
    with tempfile.TemporaryDirectory() as scratch:
        if command := c_runner.compiler(Path(scratch)):
            runner = c_runner.Runner(program, command, Path(scratch))
            require_agreement(policy, interface, runner, "the C file")
            checked_by, pace = Path(command[0]).name, f" A step takes {runner.seconds_a_step() * 1e6:.2g} µs here."
        else:
            pace = ""
            warnings.warn(f"{UNCHECKED}. Install one, or name it in CC, and export again.", stacklevel=4)
    checked = "It agreed with policy.act when it was exported." if checked_by else f"WARNING: {UNCHECKED}."
    words = [*papers.in_words(policy), "", checked, size]
    about = [line for text in words for line in c_text.comment(text.strip(), "  " * text.startswith(" "))]
    texts = {
        header: program.text("declarations.h", about),
        file: program.text("policy.c", about, papers.as_json(policy)),
    }
    lines = (
        f"int {program.name}_act({program.parameters(False)});",
        *(f"  {line}" for array in program.arrays if array.name != "noise" for line in array.layout),
    )
    described = dataclasses.replace(interface, checked_by=checked_by, summary=(*lines, size + pace))
    return described, {path: text.encode("ascii") for path, text in texts.items()}
