"""`tether eval`."""

import json
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tether import settings
from tether.cli import settings_file
from tether.cli.env_args import argument
from tether.cli.flags import Parser, merged
from tether.cli.main import NOT_MET
from tether.cli.outcome import say_comparison, say_evaluation
from tether.cli.streams import reserved_output
from tether.cli.studies import varied
from tether.envs.source import Source, located
from tether.errors import TetherError
from tether.evaluation.evaluation import Evaluation
from tether.policy.policy import Policy
from tether.report import page
from tether.report.film import film
from tether.runs import stored_limits
from tether.runs.controllers import open_controller
from tether.runs.evaluate import EvaluationOptions, evaluate_with_options
from tether.runs.terminal import escaped, lines_of, print_notice, print_output, write
from tether.runs.train import announce_imports
from tether.storage import config, policy_file, text_arguments
from tether.storage.evidence import Evidence
from tether.storage.folder import require_run
from tether.studies import robustness


def main(arguments: Sequence[str]) -> int:
    parser = Parser("eval", "Play a policy or a controller on fresh episodes. Exits with 3 unless every limit is met.")
    parser.add_subject("run", "A run folder, a policy file or an ONNX model", required=False)
    parser.add_argument("--controller", metavar="X", help="Play this in the policy's place: file.py:Name or FILE.onnx")
    parser.add_argument("--against", metavar="X", help="Compare with a controller or another run, on the same seeds")
    parser.add_argument("--record", type=Path, metavar="FILE", help="Write the steps as a .csv or .npz, for --logs")
    parser.add_argument("--env", metavar="ENV", help="Play this environment, and not the run's own")
    settings_file.add_flag(parser)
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
        print_output(*lines_of(result, [text for row in result.rows for text, _ in row]))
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
    controller = open_controller(flags.get("controller") or flags["run"])
    table = _settings(flags, controller)
    limits = config.limits_of(table)
    options = settings.from_table(EvaluationOptions, table)

    if "vary" in flags:
        return _over_grid(flags, controller, table, options)
    if "out" in flags:
        raise TetherError("--out is for the picture of --vary. To keep a result, use --json or --record.")
    if "video" in flags:
        frames = film(controller, table["env"], config.arguments_of(table), options, flags["video"])
        print_notice(f"wrote {frames} frames to {escaped(flags['video'])}")
    extras = flags.get("against"), flags.get("record")
    evaluation = evaluate_with_options(controller, table["env"], limits, config.arguments_of(table), options, *extras)
    if "record" in flags:
        print_notice(f"wrote {len(evaluation.returns):,} episodes to {escaped(flags['record'])}")
    return evaluation


def _settings(flags: dict[str, Any], controller: Any) -> dict[str, Any]:
    """Flags override the settings file, which overrides the run, which overrides what the controller's file says."""
    from_file = settings_file.taken_from(flags, EvaluationOptions, print_notice)
    run = _run_of(flags)
    from_run = _plant_of_run(run, flags, from_file) if run else {}
    carried = {} if run and "controller" not in flags else stored_limits.entries_of(controller)
    nested = {
        "limits": carried | config.limit_entries(from_run) | config.limit_entries(from_file),
        "env_args": {**config.subtable(from_run, "env_args"), **config.subtable(from_file, "env_args")},
    }
    table = from_run | from_file | nested
    if flags.get("render"):
        # A window needs Gymnasium's simulator.
        table.pop("simulator", None)
    table = merged(table, flags)
    if "env" not in table:
        what = "a policy file" if isinstance(controller, Policy) else "a controller"
        raise TetherError(f"{what} alone does not say where to play it. Name an environment with --env or --config.")
    carried = {name: entry for name, entry in table["limits"].items() if name in carried}
    stored_limits.refuse_functions(carried, 'Give it as an expression with --cost "NAME=EXPR", or use tether.evaluate.')
    config.refuse_objects(table, "Name them with --env file.py:Name and --cost NAME=EXPR, or use tether.evaluate.")
    return table if run else _as_in_training(table, stored_limits.evidence_of(controller))


def _run_of(flags: dict[str, Any]) -> Path | None:
    if "run" not in flags:
        return None
    if "controller" in flags:
        return require_run(flags["run"])
    return policy_file.run_of(Path(flags["run"]).expanduser())


def _plant_of_run(run: Path, flags: dict[str, Any], from_file: dict[str, Any]) -> dict[str, Any]:
    """Another environment keeps the run's limits and time limit, but not its arguments or simulator."""
    plant = settings_file.plant_of(config.read(run / config.NAME, may_import="env" not in flags))
    named = flags.get("env", from_file.get("env"))
    if named is None:
        announce_imports(plant.get("env"), print_notice)
        return plant
    if stored_limits.is_same_environment(Source(plant.get("env")).name, named):
        return plant
    if plant.get("env_args"):
        print_notice(
            escaped(f"this is another environment, so it is not given the run's {', '.join(plant['env_args'])}")
        )
    return {name: plant[name] for name in ("limits", "max_episode_steps") if name in plant}


def _as_in_training(table: dict[str, Any], evidence: Evidence) -> dict[str, Any]:
    """With the time limit that a policy's file states, and on the same environment its arguments too."""
    missing = stored_limits.arguments_not_given(evidence, table["env"], table["env_args"])
    withheld = {name: value for name, value in missing.items() if text_arguments.is_withheld(value)}
    taken = {name: value for name, value in missing.items() if name not in withheld}
    arguments = {name: config.storable_argument(text_arguments.restored(value)) for name, value in taken.items()}
    table = table | {"env_args": arguments | table["env_args"]}
    steps = stored_limits.time_limit_of(evidence)
    if steps and "max_episode_steps" not in {*table, *table["env_args"]}:
        table["max_episode_steps"] = taken["max_episode_steps"] = steps
    if taken:
        print_notice(escaped(f"as in the policy's training: {stored_limits.in_words(taken)}"))
    if withheld:
        lack = f"the policy was trained with a value for {', '.join(withheld)} that its file does not hold."
        cure = "To judge it on the same plant, give that with --env-arg or --config."
        if table["limits"]:
            raise TetherError(f"{lack} {cure}")
        warnings.warn(f"{lack} The environment's default is used. {cure}", stacklevel=1)
    return table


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
    against = open_controller(flags["against"]) if "against" in flags else None
    asked = config.limits_of(table), config.arguments_of(table), vary, options, against
    grid = robustness.Grid.judged(controller, env, *asked, lambda words: print_notice(escaped(words)))
    grid.write(target, f"{flags.get('controller') or flags['run']} on {Source(env).name}")
    print_notice(f"wrote the picture to {escaped(out)}")
    return grid
