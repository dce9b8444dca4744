"""`tether eval`."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tether import settings
from tether.cli.env_args import argument
from tether.cli.flags import Parser, merged
from tether.cli.main import NOT_MET
from tether.cli.outcome import say_comparison, say_evaluation
from tether.cli.streams import reserved_output
from tether.cli.studies import varied
from tether.envs.source import Source, located
from tether.errors import TetherError
from tether.judging.evaluation import Evaluation
from tether.networks import Policy
from tether.report import page
from tether.report.film import film
from tether.runs.controllers import opened
from tether.runs.evaluate import EvaluationOptions, measure
from tether.runs.screen import escaped, lines_of, say, tell, write
from tether.runs.train import announce_imports
from tether.storage import config, policy_file
from tether.storage.folder import require_run
from tether.studies import robustness


def main(arguments: Sequence[str]) -> int:
    parser = Parser("eval", "Play a policy or a controller on fresh episodes. Exits with 3 unless every limit is met.")
    parser.add_subject("run", "A run folder, or a policy file", required=False)
    parser.add_argument("--controller", metavar="X", help="Play this in the policy's place: file.py:Name or FILE.onnx")
    parser.add_argument("--against", metavar="X", help="Compare with a controller or another run, on the same seeds")
    parser.add_argument("--record", type=Path, metavar="FILE", help="Write the steps as a .csv or .npz, for --logs")
    parser.add_argument("--env", metavar="ENV", help="Play this environment, and not the run's own")
    parser.add_switch("--json", "Print the result as JSON")
    parser.add_argument("--video", type=Path, metavar="FILE", help="Also film one episode, as .mp4 or .gif")
    parser.add_argument("--vary", action="append", metavar="KEY=A,B", help="Judge it at each value of an --env-arg")
    parser.add_argument(
        "--out", type=Path, metavar="FILE.html", help=f"The picture of --vary (default {robustness.NAME})"
    )
    parser.add_environment_flags()
    parser.add_settings("the evaluation", EvaluationOptions)
    flags = parser.read(arguments, _explain)
    if flags.get("json"):
        with reserved_output() as output:
            result = _evaluate(flags)
            write(output, *lines_of(json.dumps(result.as_json(), indent=2, default=str)))
    elif isinstance(result := _evaluate(flags), Evaluation):
        say_evaluation(result)
        say_comparison(result)
    else:
        say(*lines_of(result, [text for row in result.rows for text, _ in row]))
    evaluations = [result] if isinstance(result, Evaluation) else [evaluation for _, evaluation in result.cells]
    return 0 if all(verdict.status == "met" for x in evaluations for verdict in x.verdicts.values()) else NOT_MET


def _explain(name: str) -> None:
    if name == "steps":
        raise TetherError(
            "eval plays whole episodes. Say how many with --episodes, or cap them with --max-episode-steps."
        )


def _evaluate(flags: dict[str, Any]) -> Evaluation | robustness.Grid:
    if not {"run", "controller"} & flags.keys():
        raise TetherError(
            "RUN is missing (a run folder, or a policy file). Or give --controller. See tether eval --help."
        )
    controller, path = opened(flags.get("controller") or flags["run"]), Path(flags.get("run", "")).expanduser()
    if "controller" in flags and "run" in flags:
        require_run(path)
    run = path if path.is_dir() else path.parent
    has_run = "run" in flags and (run / config.NAME).is_file() and (path.is_dir() or path.name == policy_file.NAME)
    stored = config.read(run / config.NAME) if has_run else {}
    # Another environment keeps the run's limits, but not its arguments or simulator. A window needs Gymnasium's.
    kept = ["limits", "max_episode_steps"] + ["env", "env_args"] * ("env" not in flags)
    kept += ["simulator"] * ("env" not in flags and not flags.get("render"))
    # A run of one copy may be of a simulator that can have no more.
    kept += ["replace_failed", *["envs"] * (stored.get("envs") == 1)] * ("env" not in flags)
    if "env" not in flags:
        announce_imports(stored.get("env"), tell)
    table = merged({name: stored[name] for name in kept if name in stored}, flags)
    config.refuse_objects(table, "Name them with --env file.py:Name and --cost NAME=EXPR, or use tether.evaluate.")
    if "env" not in table:
        what = "a policy file" if isinstance(controller, Policy) else "a controller"
        raise TetherError(f"{what} alone does not say where to play it. Name an environment with --env.")
    limits = config.limits_of(table)
    options = settings.picked(EvaluationOptions, table)

    if "vary" in flags:
        return _over_grid(flags, controller, table, options)
    if "out" in flags:
        raise TetherError("--out is for the picture of --vary. To keep a result, use --json or --record.")
    if "video" in flags:
        frames = film(controller, table["env"], config.arguments_of(table), options, flags["video"])
        tell(f"wrote {frames} frames to {escaped(flags['video'])}")
    extras = flags.get("against"), flags.get("record")
    evaluation = measure(controller, table["env"], limits, config.arguments_of(table), options, *extras)
    if "record" in flags:
        tell(f"wrote {len(evaluation.returns):,} episodes to {escaped(flags['record'])}")
    return evaluation


def _over_grid(
    flags: dict[str, Any], controller: Any, table: dict[str, Any], options: EvaluationOptions
) -> robustness.Grid:
    if {"video", "record"} & flags.keys():
        raise TetherError("--vary plays many environments, and a film or a log is of one. Pick it with --env-arg.")
    env = located(table["env"])
    out = flags.get("out", Path(robustness.NAME)).expanduser()
    page.destination("grid.html", out)
    target = out.absolute()
    texts = {re.sub(r"^env[-_]args?\.", "", key): values for key, values in varied(flags["vary"]).items()}
    vary = {key: [argument(key, text, env) for text in values] for key, values in texts.items()}
    against = opened(flags["against"]) if "against" in flags else None
    asked = config.limits_of(table), config.arguments_of(table), vary, options, against
    grid = robustness.Grid.judged(controller, env, *asked, lambda words: tell(escaped(words)))
    grid.write(target, f"{flags.get('controller') or flags['run']} on {Source(env).name}")
    tell(f"wrote the picture to {escaped(out)}")
    return grid
