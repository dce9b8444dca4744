"""Reads the file that `--config` names."""

import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tether import settings
from tether.algorithms.catalogue import ALGORITHMS
from tether.cli.flags import Parser
from tether.envs.source import Source
from tether.limits.catalogue import CONSTRAINT_METHODS
from tether.policy.networks import NETWORKS
from tether.runs.terminal import escaped
from tether.storage import config
from tether.training.plan import Options

_OF_THE_PLANT = ("env", "env_args", "limits", "max_episode_steps", "simulator", "replace_failed")


def add_flag(parser: Parser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE.toml", help="Read settings from a file; flags override it")


def read(given: Path) -> dict[str, Any]:
    """TOML reads `steps = 100.000` as 100.0, so a setting that is written so is passed on as its text."""
    path = given.expanduser()
    table = config.read(path, may_import=True)
    if path.is_file():
        for key, typed in tomllib.loads(path.read_text("utf-8-sig"), parse_float=str).items():
            name = key.strip().lower().replace("-", "_")
            if isinstance(table.get(name), float):
                table[name] = typed
    return table


def plant_of(table: dict[str, Any]) -> dict[str, Any]:
    """The settings that say what is simulated and what is asked of it, without those of training."""
    plant = {name: table[name] for name in _OF_THE_PLANT if name in table}
    # A run of one copy may be of a simulator that can have no more.
    if table.get("envs") == 1:
        plant["envs"] = 1
    return plant


def taken_from(flags: dict[str, Any], own: type, announce: Callable[[str], None]) -> dict[str, Any]:
    """For a command that does not train: the plant in its `--config`, and the settings that only its `own` record has.

    It removes that flag from `flags`.
    """
    if "config" not in flags:
        return {}
    path = flags.pop("config")
    table = read(path)
    records = (Options, *ALGORITHMS.values(), *CONSTRAINT_METHODS.values(), *NETWORKS.values())
    of_training = {name for record in records for name in settings.fields(record)}
    of_command = settings.fields(own).keys() - of_training
    settings.refuse_unknown(table, sorted({*config.STRUCTURAL, *of_training, *of_command}), str(path))
    env = table.get("env", "")
    if ":" in env and "env" not in flags:
        announce(escaped(f"importing {Source(env).file or env.rpartition(':')[0]}, as {path.name} asks"))
    return plant_of(table) | {name: table[name] for name in of_command if name in table}
