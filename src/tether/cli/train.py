"""`tether train`."""

import contextlib
import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tether import settings
from tether.algorithms.catalogue import RULES
from tether.cli.flags import Parser, merged, respelled
from tether.cli.outcome import CommandDisplay, conclude
from tether.limits.catalogue import WAYS
from tether.networks import NETWORKS
from tether.runs.train import announce_imports, begin, take_membership
from tether.storage import config
from tether.training.cluster import Membership
from tether.training.default_rule import DEFAULT_RULES
from tether.training.plan import Plan

_TITLES = {"options": "the run", "network": "the network"}


def _choices(parser: Parser) -> Parser:
    """The flags that decide which other flags there are."""
    usual = "replay-trpo for most continuous control; ppo for the rest, or given a setting that only ppo has"
    parser.add_argument("--algo", metavar="RULE", help=f"One of {', '.join(RULES)} (default {usual})")
    parser.add_argument("--enforce", metavar="WAY", help=f"One of {', '.join(WAYS)} (default pid)")
    if len(NETWORKS) > 1:
        parser.add_argument("--network", metavar="KIND", help=f"One of {', '.join(NETWORKS)}")
    parser.add_argument("--config", type=Path, metavar="FILE.toml", help="Read settings from a file; flags override it")
    parser.add_environment_flags()
    return parser


def main(arguments: Sequence[str]) -> int:
    chosen = vars(_choices(Parser("train", "", add_help=False)).parse_known_args(respelled(arguments))[0])
    stored = config.read(chosen["config"]) if "config" in chosen else {}
    parser = Parser("train", "Train a policy. With --algo or --enforce, --help lists that one's settings.")
    parser.usage = "tether train ENV [--algo RULE] [--steps 1M] [--out DIR] [--limit NAME=MOST] [any setting below]"
    parser.add_argument("env", nargs="?", metavar="ENV", help="A Gymnasium id, module:Id or file.py:Name")
    parser.add_argument("--out", type=Path, metavar="DIR", help="A new folder for the run (default: one under runs/)")
    parser.add_argument("--start-from", metavar="RUN", help="Start from the policy of a run folder or a policy file")
    _choices(parser)
    for place, record in config.records_of(merged(stored, chosen)).items():
        parser.add_settings(_TITLES.get(place, record.__name__), record)
    if "algo" not in {**stored, **chosen}:
        both = set.intersection(*(set(settings.fields(rule)) for rule in DEFAULT_RULES))
        parser.add_settings("whichever rule is chosen", DEFAULT_RULES[-1], only=both, defaults=False)
        for rule in DEFAULT_RULES:
            parser.add_settings(f"{rule.__name__} alone", rule, only=settings.fields(rule).keys() - both)
    parser.add_settings("several machines", Membership)

    given, rest = parser.parse_known_args(respelled(arguments))
    flags: dict[str, Any] = vars(given)
    # The table's own check knows which rule an unknown setting belongs to, and what is spelled like it.
    unknown = {word[2:].partition("=")[0].replace("-", "_"): None for word in rest if word.startswith("--")}
    if rest and not unknown:
        parser.error(f"unknown argument {rest[0]}")
    flags.pop("config", None)
    out, membership = flags.pop("out", None), take_membership(flags)
    table = {**merged(stored, flags), **unknown}
    plan = config.to_plan(table, also_known=("out", "config", "limit", "cost", "env_arg"))
    with contextlib.closing(CommandDisplay()) as display:
        if "env" not in flags:
            announce_imports(plan.env, display.announce)
        run = begin(plan, out or _new_folder(plan, membership), display, membership)
    return conclude(run)


def _new_folder(plan: Plan, membership: Membership) -> Path:
    env = re.sub(r"[^\w.-]+", "-", re.split(r"[/\\:]", str(plan.env))[-1])
    stem = f"runs/{env}" if plan.open_rule is not None else f"runs/{env}-{plan.algorithm.name}"
    # Separate commands must all arrive at one name, whichever of them makes the folder first.
    if membership.slurm_tasks:
        return Path(f"{stem}-{os.environ['SLURM_JOB_ID']}.{os.environ.get('SLURM_STEP_ID', 0)}")
    if membership.rank is not None:
        return Path(f"{stem}-seed{plan.options.seed}")
    return next(path for n in itertools.count(1) if not (path := Path(f"{stem}-seed{plan.options.seed}-{n}")).exists())
