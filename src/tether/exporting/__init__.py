"""Writes a policy as an ONNX model or as C, once that has been seen to agree with it."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path

from tether.errors import TetherError, import_extra
from tether.exporting import c_export, gate
from tether.exporting.agreement import require_agreement
from tether.exporting.interface import Interface
from tether.exporting.metadata import Metadata
from tether.policy.policy import Policy
from tether.storage import outputs
from tether.storage.files import atomic_write, writing

# An ONNX file starts with its IR version and the name of its producer, as fields 1 and 2 of a protocol buffer.
_ONNX = outputs.FileKind("an ONNX model", rb"\x08.\x12\x06tether")


def export(policy: Policy, path: str | os.PathLike, *, require_met: bool = False, force: bool = False) -> Interface:
    """Writes C and its header to a path that ends in .c, and else an ONNX model.

    Nothing is written unless it agrees with `policy.act`. The policy's memory and random state are left alone.
    If the policy came from a run's folder, the environment that the run names is made again and checked for changes.

    Args:
        policy: A run's `policy`, or what `tether.load` returns.
        path: The file to write. One that exists is replaced only if Tether exported it, in the same format.
        require_met: Refuse unless every limit is `met`, the plant is unchanged, and the policy is not `worse` than the
            controller that it started from.
        force: Export a policy that is `violated` or `worse`. It overrides neither `require_met` nor a file in the way.

    Returns:
        The inputs and outputs of what was written.

    Raises:
        TetherError: If the policy or the path is refused.
    """
    if not isinstance(policy, Policy):
        raise TetherError(f"export takes a policy, not a {type(policy).__name__}. Pass run.policy or tether.load(RUN).")
    file = Path(path).expanduser()
    as_c = file.suffix.lower() in (".c", ".h", ".cc", ".cpp")
    return write_files(policy, {file: "c" if as_c else "onnx"}, require_met=require_met, force=force)[file]


def write_files(
    policy: Policy, formats: Mapping[Path, str], *, require_met: bool, force: bool
) -> dict[Path, Interface]:
    """Writes each file, or none if any is refused."""
    targets = _destinations(formats)
    export_metadata = gate.cleared(policy, require_met=require_met, force=force)
    made = {
        file: (c_export.as_c if kind == "c" else _as_onnx)(policy, export_metadata, file)
        for file, kind in formats.items()
    }
    # All are written out before any takes its place, and a header does so after its source.
    with contextlib.ExitStack() as stack:
        for file, content in (pair for _, contents in made.values() for pair in contents.items()):
            with writing(file):
                targets[file].parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(atomic_write(targets[file])).write_bytes(content)
    verdicts = {name: verdict["status"] for name, verdict in export_metadata.as_json["verdicts"].items()}
    return {file: dataclasses.replace(interface, verdicts=verdicts) for file, (interface, _) in made.items()}


def _destinations(formats: Mapping[Path, str]) -> dict[Path, Path]:
    """Where each file is to be written, headers among them. Refuses a path that holds something else."""
    targets: dict[Path, Path] = {}
    for file, format_name in formats.items():
        if os.path.isdir(file):
            raise TetherError(f"{file} is a folder. Name the file to write, such as {file / f'policy.{format_name}'}.")
        kinds = c_export.kinds_of(file) if format_name == "c" else {file: _ONNX}
        for path, kind in kinds.items():
            target = outputs.destination(path, kind)
            if target in targets.values():
                raise TetherError(f"two of the files to write are both {target}. Give each a name of its own.")
            targets[path] = target
    return targets


def _as_onnx(policy: Policy, export_metadata: Metadata, file: Path) -> tuple[Interface, dict[Path, bytes]]:
    for module in ("onnx", "onnxruntime"):
        import_extra(module, "onnx")
    from tether.exporting import onnx_file

    interface = Interface.of(policy)
    model = onnx_file.build(policy, interface, export_metadata)
    require_agreement(policy, interface, onnx_file.runner(model, interface), "the ONNX model")
    return dataclasses.replace(interface, checked_by="onnxruntime"), {file: model}
