"""`tether export`."""

import os
from collections.abc import Sequence
from pathlib import Path

from tether.cli.flags import Parser
from tether.errors import TetherError
from tether.exporting import export
from tether.runs.screen import lines_of, say
from tether.storage import policy_file


def main(arguments: Sequence[str]) -> int:
    parser = Parser("export", "Write a policy as an ONNX model, from raw observations to actions for the environment.")
    parser.add_subject("run", "A run folder, or a policy file")
    parser.add_argument("--onnx", type=Path, metavar="FILE", help="The model file to write")
    flags = parser.read(arguments)
    if "onnx" not in flags:
        parser.error("name the model file to write, as in --onnx policy.onnx")

    run, file = Path(flags["run"]).expanduser(), flags["onnx"].expanduser()
    policy = policy_file.load(run)
    if os.path.exists(file) and file.samefile(run / policy_file.NAME if run.is_dir() else run):
        raise TetherError(f"{file} is the policy itself, and would be lost. Give --onnx a name such as policy.onnx.")
    interface = export(policy, file)
    say(f"wrote {file}, which agrees with policy.act ({'sampled' if policy.samples else 'greedy'}) in onnxruntime")
    say(*lines_of(interface))
    return 0
