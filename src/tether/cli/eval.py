"""`tether eval`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tether import settings
from tether.cli.flags import Parser, merged
from tether.cli.main import NOT_MET
from tether.cli.outcome import say_evaluation
from tether.cli.streams import reserved_output
from tether.errors import TetherError
from tether.judging.evaluation import Evaluation
from tether.report.film import film
from tether.runs.evaluate import EvaluationOptions, measure
from tether.runs.screen import escaped, tell
from tether.runs.train import announce_imports
from tether.storage import config, policy_file


def main(arguments: Sequence[str]) -> int:
    parser = Parser("eval", "Play a saved policy on fresh episodes. Exits with 3 unless every limit is met.")
    parser.add_subject("run", "A run folder, or a policy file")
    parser.add_argument("--env", metavar="ENV", help="Play this environment, and not the run's own")
    parser.add_switch("--json", "Print the result as JSON")
    parser.add_argument("--video", type=Path, metavar="FILE", help="Also film one episode, as .mp4 or .gif")
    parser.add_environment_flags()
    parser.add_settings("the evaluation", EvaluationOptions)
    flags = parser.read(arguments, _explain)
    if flags.get("json"):
        with reserved_output() as output:
            evaluation = _evaluate(flags)
            print(json.dumps(evaluation.as_json(), indent=2), file=output)
    else:
        evaluation = _evaluate(flags)
        say_evaluation(evaluation)
    return 0 if all(verdict.status == "met" for verdict in evaluation.verdicts.values()) else NOT_MET


def _explain(name: str) -> None:
    if name == "steps":
        raise TetherError(
            "eval plays whole episodes. Say how many with --episodes, or cap them with --max-episode-steps."
        )


def _evaluate(flags: dict[str, Any]) -> Evaluation:
    path = Path(flags["run"]).expanduser()
    policy = policy_file.load(path)
    run = path if path.is_dir() else path.parent
    has_run = (run / config.NAME).is_file() and (path.is_dir() or path.name == policy_file.NAME)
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
        raise TetherError("a policy file alone does not say where to play it. Name an environment with --env.")
    limits = config.limits_of(table)
    options = settings.picked(EvaluationOptions, table)

    if "video" in flags:
        frames = film(policy, table["env"], config.arguments_of(table), options, flags["video"])
        tell(f"wrote {frames} frames to {escaped(flags['video'])}")
    return measure(policy, table["env"], limits, config.arguments_of(table), options)
