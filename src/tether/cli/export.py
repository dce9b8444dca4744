"""`tether export`."""

from collections.abc import Sequence
from pathlib import Path

from tether.cli.flags import Parser
from tether.exporting import write_files
from tether.runs.terminal import lines_of, print_output
from tether.storage import policy_file


def main(arguments: Sequence[str]) -> int:
    parser = Parser("export", "Write a policy as C or ONNX, from raw observations to actions, with its evidence.")
    parser.add_subject("run", "A run folder, or a policy file")
    parser.add_argument("--c", type=Path, metavar="FILE.c", help="The C file to write; its header goes beside it")
    parser.add_argument("--onnx", type=Path, metavar="FILE", help="The model file to write")
    parser.add_switch("--require-met", "Write nothing, and exit with 3, unless every limit is shown to be met")
    parser.add_switch("--force", "Export it although it breaks a limit, or is worse than where it started")
    flags = parser.read(arguments)
    formats = {flags[kind].expanduser(): kind for kind in ("c", "onnx") if kind in flags}
    if not formats or len(formats) < len({"c", "onnx"} & flags.keys()):
        parser.error("name a file of its own for each format to write, as in --c policy.c or --onnx policy.onnx")

    policy = policy_file.load(flags["run"])
    interfaces = write_files(
        policy, formats, require_met=flags.get("require_met", False), force=flags.get("force", False)
    )
    how = "sampled" if policy.samples else "greedy"
    for file, interface in interfaces.items():
        header = f", and its header {file.with_suffix('.h')}" * (formats[file] == "c")
        agrees = f", which agrees with policy.act ({how}) in {interface.checked_by}" * bool(interface.checked_by)
        print_output(f"wrote {file}{agrees}{header}", *lines_of(interface))
    shipped = next(iter(interfaces.values())).verdicts
    if shipped:
        print_output(f"its evidence goes with it: {', '.join(f'{name} {status}' for name, status in shipped.items())}")
    return 0
