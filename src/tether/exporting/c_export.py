"""Makes the C file and its header, and checks them against the policy where there is a compiler."""

import dataclasses
import re
import tempfile
import warnings
from pathlib import Path

from tether.errors import TetherError
from tether.exporting import c_file, c_runner, c_text
from tether.exporting.agreement import require_agreement
from tether.exporting.interface import Interface
from tether.exporting.metadata import Metadata
from tether.policy.policy import Policy
from tether.storage.identity import hashed
from tether.storage.outputs import FileKind

_UNCHECKED = "it was NOT checked against policy.act, as no C compiler was found whose programs run here"
_CHECKSUM = re.compile(rb" \* Checksum: (\w+)")


def _checksum(content: bytes) -> bytes:
    """It ignores white space, which version control and formatters change."""
    return hashed(b"".join(content.split())).encode()


def _with_checksum(content: bytes) -> bytes:
    first_line, rest = content.split(b"\n", 1)
    return b"%s\n * Checksum: %s\n%s" % (first_line, _checksum(content), rest)


def _was_edited(content: bytes) -> bool:
    stated = _CHECKSUM.search(content)
    return stated is not None and stated[1] != _checksum(_CHECKSUM.sub(b"", content, count=1))


# Both files start with the marker, and only the source includes anything.
_MARKER = re.escape(c_file.MARKER).encode()
_SOURCE = FileKind("a policy in C", _MARKER + rb"(?=.*\n#include <math.h>)", was_edited=_was_edited)
_HEADER = FileKind("a policy's C header", _MARKER + rb"(?!.*\n#include <math.h>)", was_edited=_was_edited)


def kinds_of(file: Path) -> dict[Path, FileKind]:
    """The files that an export to this path writes."""
    if file.suffix.lower() != ".c":
        raise TetherError(f"{file} is no name for a C file. End it in .c, and its header is written beside it.")
    return {file.with_suffix(".h"): _HEADER, file: _SOURCE}


def as_c(policy: Policy, export_metadata: Metadata, file: Path) -> tuple[Interface, dict[Path, bytes]]:
    header = file.with_suffix(".h")
    interface = Interface.of(policy)
    program = c_file.CFile(policy, interface, c_text.identifier(file.stem))
    size, checked_by = f"It needs {program.memory_needs}.", ""
    with tempfile.TemporaryDirectory() as scratch:
        if command := c_runner.compiler(Path(scratch)):
            runner = c_runner.Runner(program, command, Path(scratch))
            require_agreement(policy, interface, runner, "the C file")
            checked_by, pace = Path(command[0]).name, f" A step takes {runner.seconds_a_step() * 1e6:.2g} µs here."
        else:
            pace = ""
            warnings.warn(f"{_UNCHECKED}. Install one, or name it in CC, and export again.", stacklevel=4)
    checked = "It agreed with policy.act when it was exported." if checked_by else f"WARNING: {_UNCHECKED}."
    words = [*export_metadata.lines, "", checked, size]
    about = [line for text in words for line in c_text.comment(text.strip(), "  " * text.startswith(" "))]
    texts = {
        header: program.text("declarations.h", about),
        file: program.text("policy.c", about, export_metadata.as_json),
    }
    lines = (
        f"int {program.name}_act({program.signature(with_noise=False)});",
        *(f"  {line}" for array in program.parameters if array.name != "noise" for line in array.layout),
    )
    described = dataclasses.replace(interface, checked_by=checked_by, summary=(*lines, size + pace))
    return described, {path: _with_checksum(text.encode("ascii")) for path, text in texts.items()}
