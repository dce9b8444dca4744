"""`tether report`, which writes the HTML report of a run."""

from collections.abc import Sequence
from pathlib import Path

from tether.cli import exit_status
from tether.cli.parser import Parser
from tether.report.single import NAME, report
from tether.runs.terminal import print_output


def main(arguments: Sequence[str]) -> int:
    parser = Parser("report", "Write a run's report as one HTML file, and print its path. The run may be unfinished.")
    parser.add_subject("run", "The run folder")
    parser.add_argument("--out", type=Path, metavar="FILE.html", help=f"Where to write it (default RUN/{NAME})")
    flags = parser.read(arguments)
    print_output(report(flags["run"], flags.get("out")))
    return exit_status.SUCCESS
