"""What `tether sweep` and `tether tune` share: reading a study's flags, running it, and printing its findings."""

import contextlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tether import parsing
from tether.cli import exit_status
from tether.cli.env_args import parse_env_arg
from tether.cli.executors import add_executor_flags, open_executor
from tether.cli.flags import parse_pairs, parse_range
from tether.cli.parser import Parser
from tether.cli.training_flags import read_training_flags
from tether.cli.vary import parse_vary
from tether.errors import TetherError
from tether.runs.terminal import print_output
from tether.studies import design
from tether.studies.study import PAGE, ExecutionOptions, Study
from tether.studies.tuning import run_controller_search


def run_study_command(
    parser: Parser, arguments: Sequence[str], count_flags: dict[str, str], run_study: Callable[..., Study]
) -> int:
    """Parse the command line, call `run_study`, and return the exit status.

    `count_flags` has the help of each of the command's own flags, by name. Each takes a whole number, which is passed
    to `run_study` as a keyword.
    """
    parser.usage = f"{parser.prog} ENV [--vary NAME=A,B,C] [--seeds N] [--out DIR] [any setting of train]"
    parser.add_argument("--out", type=Path, metavar="DIR", help="The study's folder (default: one under runs/)")
    parser.add_argument("--vary", action="append", metavar="NAME=A,B", help="The values of a setting to try")
    for name, help_text in count_flags.items():
        parser.add_argument(f"--{name}", metavar="N", help=help_text)
    add_executor_flags(parser)
    table, flags = read_training_flags(
        parser, arguments, ("out", "vary", *count_flags, "executor", "slurm", "controller")
    )
    counts = {name: _parse_count(name, flags[name]) for name in count_flags if name in flags}
    if "controller" in flags:
        return _tune_controller(table, flags, counts.get("trials"))

    vary = design.read_vary(parse_vary(flags.get("vary", ())))
    for key, texts in vary.items():
        if key.startswith("env_args."):
            vary[key] = [parse_env_arg(key.removeprefix("env_args."), text, table.get("env")) for text in texts]
    with open_executor(flags) as executor:
        study = run_study(table, vary, how=ExecutionOptions(flags.get("out"), executor, progress=True), **counts)

    if study.interrupted:
        print_output(f"interrupted; saved in {study.folder}. The same command continues the study.")
        return exit_status.INTERRUPTED
    assert study.folder
    print_output(*study.findings, f"the page is {study.folder / PAGE}")
    return exit_status.FAILED if study.failures else exit_status.SUCCESS


def _tune_controller(table: design.Table, flags: dict[str, Any], trials: int | None) -> int:
    """Only `tether tune` has the flag `--controller`. Each `--vary` is then a range."""
    texts = parse_pairs("vary", flags.get("vary", ()))
    vary = {name: parse_range("vary", name, text) for name, text in texts.items()}
    with open_executor(flags) as executor:
        study = run_controller_search(
            table, flags["controller"], vary, trials, ExecutionOptions(flags.get("out"), executor)
        )
    print_output(*study.findings)
    return exit_status.SUCCESS


def _parse_count(name: str, text: str) -> int:
    # A list such as `--seeds 1,2,3` must not be read as one number with marks of thousands.
    is_list = re.search(r"\d[, ]+\d", text)
    if not is_list:
        with contextlib.suppress(ValueError, ArithmeticError):
            return parsing.count(text)
    raise TetherError(f"--{name} takes how many, as in --{name} 5, not {text!r:.60}.")
