"""Writes a policy as an ONNX model, once onnxruntime has been seen to agree with it."""

import os
from pathlib import Path

from tether.errors import TetherError, import_extra
from tether.exporting.interface import Interface
from tether.networks import Policy
from tether.storage.files import replacing, writing


def export(policy: Policy, path: str | os.PathLike) -> Interface:
    """Writes an ONNX model that turns a batch of raw observations into actions, and returns its inputs and outputs.

    Nothing is written unless the model agrees with `policy.act`. The policy's memory and random state are left alone.
    """
    if not isinstance(policy, Policy):
        raise TetherError(f"export takes a policy, not a {type(policy).__name__}. Pass run.policy or tether.load(RUN).")
    file = Path(path).expanduser()
    if os.path.isdir(file):
        raise TetherError(f"{file} is a folder. Name the file to write, such as {file / 'policy.onnx'}.")
    for module in ("onnx", "onnxruntime"):
        import_extra(module, "onnx")
    from tether.exporting.agreement import require_agreement
    from tether.exporting.model import build

    interface = Interface.of(policy)
    model = build(policy, interface)
    require_agreement(policy, interface, model)
    with writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
    with replacing(file) as scratch:
        scratch.write_bytes(model)
    return interface
