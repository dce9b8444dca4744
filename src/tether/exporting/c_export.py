"""Builds a policy's C source and header, and checks them against the policy if this machine has a compiler."""

import dataclasses
import re
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

from tether.errors import TetherError
from tether.exporting import c_file, c_runner, c_text
from tether.exporting.agreement import require_agreement
from tether.exporting.interface import Interface
from tether.exporting.metadata import Metadata
from tether.policy.policy import Policy
from tether.storage.identity import hashed
from tether.storage.outputs import FileKind

NOT_CHECKED = "it was NOT checked against policy.act, because no C compiler was found whose programs run here"
_CHECKSUM_LINE = re.compile(rb" \* Checksum: (\w+)")


def _checksum(content: bytes) -> bytes:
    """A hash of the content without its white space, which version control and code formatters change."""
    return hashed(b"".join(content.split())).encode()


def _with_checksum(content: bytes) -> bytes:
    """Insert the checksum as the second line of the file's opening comment."""
    first_line, rest = content.split(b"\n", 1)
    return b"%s\n * Checksum: %s\n%s" % (first_line, _checksum(content), rest)


def _was_edited(content: bytes) -> bool:
    """Whether the file no longer matches its checksum. A file without a checksum counts as not edited."""
    stated = _CHECKSUM_LINE.search(content)
    if stated is None:
        return False
    return stated[1] != _checksum(_CHECKSUM_LINE.sub(b"", content, count=1))


# Both files start with the same marker. They are told apart by an `#include`, which only the source has.
_MARKER = re.escape(c_file.MARKER).encode()
_SOURCE_KIND = FileKind("a policy in C", _MARKER + rb"(?=.*\n#include <math.h>)", was_edited=_was_edited)
_HEADER_KIND = FileKind("a policy's C header", _MARKER + rb"(?!.*\n#include <math.h>)", was_edited=_was_edited)


class _PassedCheck(NamedTuple):
    """The result of compiling the C file and finding that it agrees with the policy."""

    compiler_name: str
    seconds_per_step: float


def file_kinds(source: Path) -> dict[Path, FileKind]:
    """The path and the kind of each file that an export to `source` writes."""
    if source.suffix.lower() != ".c":
        raise TetherError(f"{source} is not the name of a C file. End it in .c, and the header is written beside it.")
    return {source.with_suffix(".h"): _HEADER_KIND, source: _SOURCE_KIND}


def build_files(policy: Policy, metadata: Metadata, source: Path) -> tuple[Interface, dict[Path, bytes]]:
    """Returns the interface of the C function, and the content of the header and of the source by their paths."""
    interface = Interface.of(policy)
    program = c_file.CFile(policy, interface, c_text.identifier(source.stem))
    memory_note = f"It needs {program.memory_needs}."

    check = _compile_and_check(policy, interface, program)
    if check:
        check_note = "It agreed with policy.act when it was exported."
        resources_note = f"{memory_note} A step takes {check.seconds_per_step * 1e6:.2g} µs here."
    else:
        # This level passes over `write_files` and `export`, to reach the user's own line.
        warnings.warn(f"{NOT_CHECKED}. Install one, or name it in CC, and export again.", stacklevel=4)
        check_note = f"WARNING: {NOT_CHECKED}."
        resources_note = memory_note

    comment = opening_comment([*metadata.lines, "", check_note, memory_note])
    texts = {
        source.with_suffix(".h"): program.text("declarations.h", comment),
        source: program.text("policy.c", comment, metadata.as_json),
    }
    contents = {path: _with_checksum(text.encode("ascii")) for path, text in texts.items()}
    c_interface = dataclasses.replace(
        interface,
        checked_by=check.compiler_name if check else "",
        summary=(*_describe_function(program), resources_note),
    )
    return c_interface, contents


def _compile_and_check(policy: Policy, interface: Interface, program: c_file.CFile) -> _PassedCheck | None:
    """Returns None if there is no compiler, and raises RunFailed if the compiled program disagrees with the policy."""
    with tempfile.TemporaryDirectory() as scratch:
        command = c_runner.compiler(Path(scratch))
        if not command:
            return None
        runner = c_runner.Runner(program, command, Path(scratch))
        require_agreement(policy, interface, runner, "the C file")
        return _PassedCheck(compiler_name=Path(command[0]).name, seconds_per_step=runner.seconds_per_step())


def opening_comment(paragraphs: list[str]) -> list[str]:
    """Wrap the paragraphs into the lines of a C comment. A paragraph that starts with a space is indented."""
    lines = []
    for paragraph in paragraphs:
        indent = "  " if paragraph.startswith(" ") else ""
        lines += c_text.comment(paragraph.strip(), indent)
    return lines


def _describe_function(program: c_file.CFile) -> list[str]:
    """The declaration of the function that acts, and a line on what each part of its arrays holds."""
    lines = [f"int {program.name}_act({program.signature(with_noise=False)});"]
    for parameter in program.parameters:
        if parameter.name != "noise":
            lines += [f"  {line}" for line in parameter.layout]
    guard = program.interface.guard_acts
    if guard and guard.name == "fallback":
        lines.append(
            f"When it returns {program.name.upper()}_FALLBACK, apply your own controller's action, "
            f"and give that to {program.name}_applied."
        )
    return lines
