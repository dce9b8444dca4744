"""`tether train`."""

import contextlib
import itertools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tether import settings
from tether.algorithms.catalogue import ALGORITHMS
from tether.cli import settings_file
from tether.cli.flags import Parser, merged, pairs
from tether.cli.outcome import CommandDisplay, add_gate, conclude, require_a_verdict
from tether.cli.words import ENV_NAME
from tether.errors import TetherError
from tether.limits.catalogue import CONSTRAINT_METHODS
from tether.policy.networks import NETWORKS
from tether.runs import controllers, stored_limits
from tether.runs.terminal import escaped
from tether.runs.train import announce_imports, begin, take_membership
from tether.storage import config
from tether.training.cluster import Membership
from tether.training.default_algorithm import DEFAULT_RULES
from tether.training.plan import Plan

_TITLES = {"options": "the run", "network": "the network"}
_NO_SETTINGS = ("out", "config", "limit", "cost", "env_arg")


def _choices(parser: Parser) -> Parser:
    """The flags that decide which other flags there are."""
    usual = "replay-trpo for most continuous control; ppo for the rest, or given a setting that only ppo has"
    parser.add_argument("--algo", metavar="RULE", help=f"One of {', '.join(ALGORITHMS)} (default {usual})")
    parser.add_argument("--enforce", metavar="WAY", help=f"One of {', '.join(CONSTRAINT_METHODS)} (default pid)")
    if len(NETWORKS) > 1:
        parser.add_argument("--network", metavar="KIND", help=f"One of {', '.join(NETWORKS)}")
    settings_file.add_flag(parser)
    parser.add_environment_flags()
    return parser


def main(arguments: Sequence[str]) -> int:
    def own_flags(parser: Parser) -> None:
        parser.usage = "tether train ENV [--algo RULE] [--steps 1M] [--out DIR] [--limit NAME=MOST] [any setting below]"
        parser.add_argument("--out", type=Path, metavar="DIR", help="A new folder for the run (default: under runs/)")
        add_gate(parser)
        parser.add_settings("several machines", Membership)

    parser = Parser("train", "Train a policy. With --algo or --enforce, --help lists that one's settings.")
    with contextlib.closing(CommandDisplay()) as display:
        table, own = asked(
            parser, arguments, own_flags, ("require_met", *settings.fields(Membership)), display.announce
        )
        plan, membership = config.to_plan(table), take_membership(own)
        if gated := own.get("require_met", False):
            require_a_verdict(plan.limits, plan.options.eval_episodes)
        run = begin(
            plan, own["out"].expanduser() if "out" in own else _new_folder(plan, membership), display, membership
        )
    return conclude(run, gated and not membership.own_rank)


def asked(
    parser: Parser,
    arguments: Sequence[str],
    own_flags: Callable[[Parser], None],
    own: tuple[str, ...],
    announce: Callable[[str], None],
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings of a run, and apart from them `out` and the command's `own` flags."""
    chosen = _choices(Parser(parser.prog.split()[-1], "", add_help=False)).known(arguments)[0]
    # Reading these may import the environment, which is not to happen before that is announced.
    chosen.pop("env_arg", None)
    stored = settings_file.read(chosen.pop("config")) if "config" in chosen else {}
    parser.add_subject("env", "A Gymnasium id, module:Id or file.py:Name", required=False)
    own_flags(parser)
    parser.add_argument("--start-from", metavar="X", help="Start from a run, a policy, file.py:Name or FILE.onnx")
    parser.add_switch("--no-limits", "Train without the limits that --start-from or --config would bring")
    parser.add_argument("--logs", metavar="FILE", help="Learn from logged steps: .csv, .npz or a Minari dataset")
    _choices(parser)
    for place, record in config.records_of(merged(stored, chosen)).items():
        parser.add_settings(_TITLES.get(place, record.__name__), record)
    if "algo" not in {**stored, **chosen}:
        both = set.intersection(*(set(settings.fields(rule)) for rule in DEFAULT_RULES))
        parser.add_settings("whichever rule is chosen", DEFAULT_RULES[-1], only=both, defaults=False)
        for rule in DEFAULT_RULES:
            parser.add_settings(f"{rule.__name__} alone", rule, only=settings.fields(rule).keys() - both)

    def explain(name: str) -> None:
        # The table's own check knows which rule an unknown setting belongs to, and what is spelled like it.
        if name not in ("version", "network"):
            config.to_plan({**merged(stored, chosen), "env": "", name: None}, also_known=(*_NO_SETTINGS, *own))

    flags = parser.read(arguments, explain)
    flags.pop("config", None)
    apart = {name: flags.pop(name) for name in ("out", *own) if name in flags}
    if "env" in flags:
        _refuse_files(flags["env"])
    unnamed = {name: stored.get(name) for name in ("env", "start_from") if name not in flags}
    announce_imports(unnamed.get("env"), announce, unnamed.get("start_from"))
    table = _with_limits_of_start(stored, flags, announce)
    # A study opens its start only after it has made a simulator, which may change the working folder.
    if "start_from" in table and not config.is_object(table["start_from"]):
        table["start_from"] = controllers.anchored(table["start_from"])
    return table, apart


def _with_limits_of_start(stored: dict[str, Any], flags: dict[str, Any], announce: Callable[[str], None]) -> dict:
    """The merged settings. A run that states no limits keeps those of the policy that it starts from."""
    no_limits = flags.pop("no_limits", False)
    if no_limits and flags.keys() & {"limit", "cost"}:
        raise TetherError("--no-limits contradicts --limit and --cost. Leave one of them out.")
    if no_limits:
        return merged(stored | {"limits": {}}, flags)
    start_from = flags.get("start_from", stored.get("start_from"))
    if start_from is None or config.is_object(start_from) or "limits" in stored:
        return merged(stored, flags)
    entries = stored_limits.of_start(start_from)
    # A limit that is stated again keeps its cost.
    restated = pairs("limit", flags.get("limit", ()))
    kept = {name: entry for name, entry in entries.items() if name in restated or not restated}
    table = merged(stored | {"limits": kept}, flags)
    cure = 'Give it as an expression with --cost "NAME=EXPR", state others with --limit, or add --no-limits.'
    stored_limits.refuse_functions(table["limits"], cure)
    dropped = [name for name in entries if name not in kept]
    if dropped:
        announce(escaped(f"--limit replaces the limits of {start_from}, so none is kept on {', '.join(dropped)}."))
    elif entries and not restated:
        announce(f"{stored_limits.keeping(config.limits_of(table))} To train without them, add --no-limits.")
    return table


def _refuse_files(env: str) -> None:
    if env.endswith(".toml"):
        raise TetherError(f"{env} is a settings file, not an environment. Write --config {env}.")
    if os.path.isfile(os.path.join(env, config.NAME)) and not ENV_NAME.fullmatch(env):
        raise TetherError(f"{env} is a run, not an environment. Use tether resume {env}, or --start-from {env}.")


def _new_folder(plan: Plan, membership: Membership) -> Path:
    env = re.sub(r"[^\w.-]+", "-", re.split(r"[/\\:]", str(plan.env))[-1])
    stem = f"runs/{env}" if plan.open_algorithm is not None else f"runs/{env}-{plan.algorithm.name}"
    # Separate commands must all arrive at one name, whichever of them makes the folder first.
    if membership.slurm_tasks:
        return Path(f"{stem}-{os.environ['SLURM_JOB_ID']}.{os.environ.get('SLURM_STEP_ID', 0)}")
    if membership.rank is not None:
        return Path(f"{stem}-seed{plan.options.seed}")
    return next(path for n in itertools.count(1) if not (path := Path(f"{stem}-seed{plan.options.seed}-{n}")).exists())
