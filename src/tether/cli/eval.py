"""`tether eval`, which evaluates a policy or a controller, on one environment or over a grid of its arguments."""

import json
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tether import settings
from tether.cli import exit_status, settings_file, summary
from tether.cli.env_args import parse_env_arg
from tether.cli.eval_settings import gather_settings, with_named_fallback
from tether.cli.flags import add_plant_flags
from tether.cli.parser import Parser
from tether.cli.streams import reserved_output
from tether.cli.vary import parse_vary
from tether.envs.source import Source, with_absolute_location
from tether.errors import TetherError
from tether.evaluation.evaluation import Evaluation
from tether.report import page
from tether.report.film import film
from tether.report.responses import charts_of
from tether.runs.controllers import open_controller
from tether.runs.evaluate import EvaluationOptions, evaluate_with_options
from tether.runs.terminal import escaped, print_notice, print_output, split_lines, write_lines
from tether.storage import config
from tether.studies import robustness

_SEARCH_PAGE = "search.html"
_REPLAYED_FLAGS = (
    "controller",
    "fallback",
    "env",
    "config",
    "env_arg",
    "randomise",
    "limit",
    "cost",
    "track",
    "max_episode_steps",
)


def main(arguments: Sequence[str]) -> int:
    flags = _make_parser().read(arguments, _refuse_steps)
    flags["replay_command"] = _replay_command(flags)
    if flags.get("json"):
        with reserved_output() as output:
            result = _evaluate(flags)
            write_lines(output, *split_lines(json.dumps(result.as_json(), indent=2, default=str)))
    else:
        result = _evaluate(flags)
        _print_result(result, flags.get("verbose", False), flags["replay_command"])

    evaluations = [result] if isinstance(result, Evaluation) else [evaluation for _, evaluation in result.cells]
    all_met = all(verdict.status == "met" for evaluation in evaluations for verdict in evaluation.verdicts.values())
    return exit_status.SUCCESS if all_met else exit_status.NOT_MET


def _make_parser() -> Parser:
    parser = Parser("eval", "Play a policy or a controller on fresh episodes. Exits with 3 unless every limit is met.")
    parser.add_subject("run", "A run folder, a policy file or an ONNX model", required=False)
    parser.add_argument("--controller", metavar="X", help="Play this in the policy's place: file.py:Name or FILE.onnx")
    parser.add_argument("--against", metavar="X", help="Compare with a controller or another run, on the same seeds")
    parser.add_argument("--fallback", metavar="X", help="The controller that a guard hands over to: file.py:Name")
    parser.add_argument("--record", type=Path, metavar="FILE", help="Write the steps as a .csv or .npz, for --logs")
    parser.add_argument("--env", metavar="ENV", help="Play this environment, and not the run's own")
    settings_file.add_flag(parser)
    parser.add_switch("--json", "Print the result as JSON")
    parser.add_switch("--verbose", "Print all the reasoning behind the result")
    parser.add_argument("--video", type=Path, metavar="FILE", help="Also film one episode, as .mp4 or .gif")
    parser.add_argument("--vary", action="append", metavar="KEY=A,B", help="Evaluate at each value of an --env-arg")
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE.html",
        help=f"Where to draw the result of --vary, --search or --case (default {robustness.NAME} or {_SEARCH_PAGE})",
    )
    add_plant_flags(parser)
    parser.add_settings("the evaluation", EvaluationOptions)
    return parser


def _replay_command(flags: dict[str, Any]) -> str:
    """The command with only those of its flags that say which controller runs which plant, under which limits."""
    words = ["tether", "eval", *([str(flags["run"])] if "run" in flags else [])]
    for name in _REPLAYED_FLAGS:
        given = flags.get(name, [])
        words += [f"--{name.replace('_', '-')}={value}" for value in (given if isinstance(given, list) else [given])]
    return shlex.join(words)


def _refuse_steps(name: str) -> None:
    if name == "steps":
        raise TetherError(
            "eval plays whole episodes. Say how many with --episodes, or limit their length with --max-episode-steps."
        )


def _print_result(result: Evaluation | robustness.Grid, verbose: bool, replay_command: str) -> None:
    if isinstance(result, Evaluation):
        summary.print_evaluation(result, verbose, replay_command)
    else:
        labels = [label for row in result.rows for label, _ in row]
        print_output(*split_lines(result, labels))


def _evaluate(flags: dict[str, Any]) -> Evaluation | robustness.Grid:
    if "run" not in flags and "controller" not in flags:
        raise TetherError(
            "RUN is missing (a run folder, or a policy file). Or give --controller. See tether eval --help."
        )
    controller = open_controller(flags.get("controller") or flags["run"])
    table = gather_settings(flags, controller)
    controller = with_named_fallback(controller, flags)
    if "vary" in flags:
        return _evaluate_grid(flags, controller, table)
    return _evaluate_once(flags, controller, table)


def _evaluate_once(flags: dict[str, Any], controller: Any, table: dict[str, Any]) -> Evaluation:
    limits = config.limits_of(table)
    options = settings.from_table(EvaluationOptions, table)
    out = flags.get("out", Path(_SEARCH_PAGE)).expanduser().absolute()
    if options.search or options.case:
        # An output file that cannot be written is refused now, before any episode is played.
        page.destination("search.html", out)
    elif "out" in flags:
        raise TetherError("--out is for the picture of --vary or --search. To keep a result, use --json or --record.")
    if "video" in flags:
        frame_count = film(controller, table["env"], config.arguments_of(table), options, flags["video"])
        print_notice(f"wrote {frame_count} frames to {escaped(flags['video'])}")
    evaluation = evaluate_with_options(
        controller,
        table["env"],
        limits,
        config.arguments_of(table),
        options,
        against=flags.get("against"),
        record=flags.get("record"),
    )
    if "record" in flags:
        print_notice(f"wrote {len(evaluation.returns):,} episodes to {escaped(flags['record'])}")
    if evaluation.search:
        cases = evaluation.search.cases
        page.write(
            "search.html",
            out,
            name=f"{flags.get('controller') or flags['run']} on {Source(table['env']).name}",
            search=evaluation.search,
            charts={name: charts_of(case.trace) for name, case in cases.items() if case.trace},
            commands={name: f"{flags['replay_command']} --case {case.code}" for name, case in cases.items()},
        )
        print_notice(f"wrote the picture to {escaped(flags.get('out', _SEARCH_PAGE))}")
    return evaluation


def _evaluate_grid(flags: dict[str, Any], controller: Any, table: dict[str, Any]) -> robustness.Grid:
    """Evaluate at every combination of the `--vary` values, and draw the result."""
    limits = config.limits_of(table)
    options = settings.from_table(EvaluationOptions, table)
    if "video" in flags or "record" in flags:
        raise TetherError("--vary plays many environments, but a film or a log is of one. Pick that with --env-arg.")
    if options.search or options.case:
        raise TetherError("--vary tries fixed values. To search between them, give each a range with --randomise.")
    env = with_absolute_location(table["env"])
    out = flags.get("out", Path(robustness.NAME)).expanduser()
    # An output file that cannot be written is refused now, before any episode is played.
    page.destination("grid.html", out)
    # The simulator may change the working folder.
    absolute_out = out.absolute()

    texts_by_name = {re.sub(r"^env[-_]args?\.", "", key): texts for key, texts in parse_vary(flags["vary"]).items()}
    vary = {name: [parse_env_arg(name, text, env) for text in texts] for name, texts in texts_by_name.items()}
    baseline = open_controller(flags["against"]) if "against" in flags else None

    def show_progress(message: str) -> None:
        print_notice(escaped(message))

    env_args = config.arguments_of(table)
    grid = robustness.Grid.evaluate(controller, env, limits, env_args, vary, options, baseline, show_progress)
    grid.write(absolute_out, f"{flags.get('controller') or flags['run']} on {Source(env).name}")
    print_notice(f"wrote the picture to {escaped(out)}")
    return grid
