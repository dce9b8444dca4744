"""`tether compare`."""

import json
from collections.abc import Sequence
from pathlib import Path

from tether.cli.flags import Parser
from tether.report.comparison import NAME, Comparison
from tether.runs.terminal import escaped, lines_of, print_notice, print_output


def main(arguments: Sequence[str]) -> int:
    parser = Parser("compare", "Group seeds of the same settings, print each group's score, and draw their curves.")
    parser.add_subject("run", "Run folders", several=True)
    parser.add_argument("--out", type=Path, metavar="FILE.html", help=f"Where to write the curves (default {NAME})")
    parser.add_switch("--json", "Print the result as JSON")
    flags = parser.read(arguments)
    comparison, out = Comparison.of(flags["run"]), flags.get("out", Path(NAME))
    if flags.get("json"):
        # An environment's argument may be a date, which TOML has and JSON has not.
        print_output(*lines_of(json.dumps(comparison.as_json(), indent=2, default=str)))
    else:
        runs = [run for group in comparison.groups for run in group.runs]
        names = [x for run in runs for x in (run.path, run.env, *run.verdicts, *run.settings, *run.settings.values())]
        print_output(*lines_of(comparison, names))
    comparison.write(out)
    print_notice(f"wrote the curves to {escaped(out)}")
    return 0
