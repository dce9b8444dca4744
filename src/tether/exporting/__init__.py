"""Exports a policy as C, as an ONNX model or as an FMU, after checking that it still acts as the policy does."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path

from tether.errors import TetherError, import_extra
from tether.exporting import c_export, fmu_export, gate
from tether.exporting.agreement import require_agreement
from tether.exporting.interface import Interface
from tether.exporting.metadata import Metadata
from tether.policy.policy import Policy
from tether.storage import outputs
from tether.storage.files import atomic_write, writing

# An ONNX file starts with its IR version and the name of its producer, as fields 1 and 2 of a protocol buffer.
_ONNX_KIND = outputs.FileKind("an ONNX model", rb"\x08.\x12\x06tether")
# Of the suffixes of C, only .c is accepted. The others are refused with advice, and not taken for ONNX models.
_FORMATS_BY_SUFFIX = {**dict.fromkeys((".c", ".h", ".cc", ".cpp"), "c"), ".fmu": "fmu"}


def export(policy: Policy, path: str | os.PathLike, *, require_met: bool = False, force: bool = False) -> Interface:
    """Export a policy for deployment: as C or as an FMU if the path ends in .c or .fmu, and otherwise as ONNX.

    The exported file maps raw observations to actions in the environment's units, and carries the policy's verdicts.
    A C file's header is written beside it. The exported form is first run beside `policy.act`, and nothing is written
    if the two disagree. Without a C compiler that check is impossible, and C is written with a warning.

    If the policy came from a run's folder, the run's environment is made again and checked for changes since training.
    Exporting does not change the policy's memory or its random state.

    Args:
        policy: A run's `policy`, or what `tether.load` returns.
        path: The file to write. An existing file is replaced only if Tether exported it, in the same format.
        require_met: Refuse to export unless every limit is `met`, the plant is unchanged, and the policy is not `worse`
            than the controller that it started from.
        force: Export a policy although a limit is `violated`, or it is `worse` than the controller that it started
            from. This does not override `require_met`, and does not allow any other file to be replaced.

    Returns:
        The inputs and outputs of the exported file.

    Raises:
        TetherError: If the policy's verdicts forbid the export, the format cannot express the policy, the exported
            form disagrees with the policy, or the path cannot be used.
    """
    if not isinstance(policy, Policy):
        raise TetherError(f"export takes a policy, not a {type(policy).__name__}. Pass run.policy or tether.load(RUN).")
    file = Path(path).expanduser()
    format_name = _FORMATS_BY_SUFFIX.get(file.suffix.lower(), "onnx")
    interfaces = write_files(policy, {file: format_name}, require_met=require_met, force=force)
    return interfaces[file]


def write_files(
    policy: Policy, formats: Mapping[Path, str], *, require_met: bool, force: bool
) -> dict[Path, Interface]:
    """Export the policy to each path in its format: `c`, `onnx` or `fmu`. If one is refused, none is written."""
    targets = _destinations(formats)
    metadata = gate.approve(policy, require_met=require_met, force=force)
    statuses = {name: verdict["status"] for name, verdict in metadata.as_json["verdicts"].items()}

    interfaces = {}
    contents: dict[Path, bytes] = {}
    for file, format_name in formats.items():
        build = {"c": c_export.build_files, "onnx": _build_onnx_file, "fmu": fmu_export.build_file}[format_name]
        interface, file_contents = build(policy, metadata, file)
        interfaces[file] = dataclasses.replace(interface, verdicts=statuses)
        contents |= file_contents

    # Every file is written under a temporary name first. The stack then renames them in reverse order, so a C header
    # takes its place only after its source has.
    with contextlib.ExitStack() as stack:
        for file, content in contents.items():
            with writing(file):
                targets[file].parent.mkdir(parents=True, exist_ok=True)
            scratch = stack.enter_context(atomic_write(targets[file]))
            scratch.write_bytes(content)
    return interfaces


def _destinations(formats: Mapping[Path, str]) -> dict[Path, Path]:
    """The absolute path of each file to write, including C headers. A path that holds anything else is refused."""
    targets: dict[Path, Path] = {}
    for file, format_name in formats.items():
        if os.path.isdir(file):
            raise TetherError(f"{file} is a folder. Name the file to write, such as {file / f'policy.{format_name}'}.")
        kinds = {file: fmu_export.KIND if format_name == "fmu" else _ONNX_KIND}
        if format_name == "c":
            kinds = c_export.file_kinds(file)
        for path, kind in kinds.items():
            target = outputs.destination(path, kind)
            if target in targets.values():
                raise TetherError(f"two of the files to write are both {target}. Give each a name of its own.")
            targets[path] = target
    return targets


def _build_onnx_file(policy: Policy, metadata: Metadata, file: Path) -> tuple[Interface, dict[Path, bytes]]:
    """Build the ONNX model and check it against the policy. Returns its interface, and its content by its path."""
    for module in ("onnx", "onnxruntime"):
        import_extra(module, "onnx")
    # This module imports the two optional packages.
    from tether.exporting import onnx_file

    interface = Interface.of(policy)
    model = onnx_file.build(policy, interface, metadata)
    require_agreement(policy, interface, onnx_file.runner(model, interface), "the ONNX model")
    return dataclasses.replace(interface, checked_by="onnxruntime"), {file: model}
