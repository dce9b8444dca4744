"""`tether export`, which writes a policy as C, as an ONNX model or as an FMU."""

from collections.abc import Sequence
from pathlib import Path

from tether.cli import exit_status
from tether.cli.parser import Parser
from tether.exporting import write_files
from tether.runs.terminal import print_output, split_lines
from tether.storage import policy_file


def main(arguments: Sequence[str]) -> int:
    parser = Parser(
        "export", "Write a policy as C, ONNX or an FMU, from raw observations to actions, with its evidence."
    )
    parser.add_subject("run", "A run folder, or a policy file")
    parser.add_argument("--c", type=Path, metavar="FILE.c", help="The C file to write; its header goes beside it")
    parser.add_argument("--onnx", type=Path, metavar="FILE", help="The model file to write")
    parser.add_argument("--fmu", type=Path, metavar="FILE.fmu", help="The co-simulation FMU to write, for FMI 2.0")
    parser.add_switch("--require-met", "Write nothing, and exit with 3, unless every limit is shown to be met")
    parser.add_switch("--force", "Export the policy even if it breaks a limit, or is worse than where it started")
    flags = parser.read(arguments)

    requested_formats = [name for name in ("c", "onnx", "fmu") if name in flags]
    format_by_file = {flags[name].expanduser(): name for name in requested_formats}
    if not requested_formats or len(format_by_file) < len(requested_formats):
        parser.error("name a file of its own for each format to write, as in --c policy.c or --onnx policy.onnx")

    policy = policy_file.read(flags["run"])
    interfaces = write_files(
        policy, format_by_file, require_met=flags.get("require_met", False), force=flags.get("force", False)
    )
    acting = "sampled" if policy.samples else "deterministic"
    for file, interface in interfaces.items():
        line = f"wrote {file}"
        if interface.checked_by:
            line += f", which agrees with policy.act ({acting}) in {interface.checked_by}"
        if format_by_file[file] == "c":
            line += f", and its header {file.with_suffix('.h')}"
        print_output(line, *split_lines(interface))

    # Every file carries the same verdicts.
    statuses = next(iter(interfaces.values())).verdicts
    if statuses:
        listed = ", ".join(f"{name} {status}" for name, status in statuses.items())
        print_output(f"its evidence goes with it: {listed}")
    return exit_status.SUCCESS
