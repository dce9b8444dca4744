"""`tether compare`, which prints the scores of several runs and draws their learning curves."""

import json
from collections.abc import Sequence
from pathlib import Path

from tether.cli import exit_status
from tether.cli.parser import Parser
from tether.report.comparison import NAME, Comparison
from tether.runs.terminal import escaped, print_notice, print_output, split_lines


def main(arguments: Sequence[str]) -> int:
    parser = Parser("compare", "Group seeds of the same settings, print each group's score, and draw their curves.")
    parser.add_subject("run", "Run folders", several=True)
    parser.add_argument("--out", type=Path, metavar="FILE.html", help=f"Where to write the curves (default {NAME})")
    parser.add_switch("--json", "Print the result as JSON")
    flags = parser.read(arguments)

    comparison = Comparison.of(flags["run"])
    if flags.get("json"):
        # An environment's argument may be a date, which TOML has and JSON lacks.
        print_output(*split_lines(json.dumps(comparison.as_json(), indent=2, default=str)))
    else:
        print_output(*split_lines(comparison, _names_from_runs(comparison)))
    out = flags.get("out", Path(NAME))
    comparison.write(out)
    print_notice(f"wrote the curves to {escaped(out)}")
    return exit_status.SUCCESS


def _names_from_runs(comparison: Comparison) -> list[object]:
    """Return all the text that comes from the runs' files. A line break in any of it must not start a new line."""
    names: list[object] = []
    for group in comparison.groups:
        for run in group.runs:
            names += [run.path, run.env, *run.verdicts, *run.settings, *run.settings.values()]
    return names
