"""Reads the settings file that `--config` names."""

import tomllib
from pathlib import Path
from typing import Any

from tether import settings
from tether.algorithms.catalogue import ALGORITHMS
from tether.cli.parser import Parser
from tether.limits.catalogue import CONSTRAINT_METHODS
from tether.policy.networks import NETWORKS
from tether.runs.import_notices import announce_imports
from tether.runs.terminal import print_notice
from tether.storage import config
from tether.training.plan import Options

_PLANT_SETTINGS = ("env", "env_args", "limits", "max_episode_steps", "simulator", "replace_failed", "track")


def add_flag(parser: Parser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE.toml", help="Read settings from a file; flags override it")


def read(given: Path) -> dict[str, Any]:
    """Read a settings file, and keep each top-level float as the text that was typed.

    TOML reads `steps = 100.000` as 100.0, though the user may mean 100,000. From the text, the setting can tell that
    the value is ambiguous.
    """
    path = given.expanduser()
    table = config.read(path, may_import=True)
    if path.is_file():
        for key, typed_value in tomllib.loads(path.read_text("utf-8-sig"), parse_float=str).items():
            name = key.strip().lower().replace("-", "_")
            if isinstance(table.get(name), float):
                table[name] = typed_value
    return table


def training_setting_names() -> set[str]:
    """Return the name of every setting of a run, an algorithm, a constraint method or a network."""
    records = (Options, *ALGORITHMS.values(), *CONSTRAINT_METHODS.values(), *NETWORKS.values())
    return {name for record in records for name in settings.fields(record)}


def plant_settings(table: dict[str, Any]) -> dict[str, Any]:
    """Return only the settings that say what is simulated, and under which limits."""
    plant = {name: table[name] for name in _PLANT_SETTINGS if name in table}
    # A run may have had a single environment because its simulator allows no more.
    if table.get("envs") == 1:
        plant["envs"] = 1
    return plant


def pop_config_flag(flags: dict[str, Any], command_options: type) -> dict[str, Any]:
    """Remove `--config` from the flags of a command that does not train, and return what its file sets for it.

    That is the plant, and the settings of `command_options` that training does not also have. The file may hold
    settings of training too, which are ignored.
    """
    if "config" not in flags:
        return {}
    path = flags.pop("config")
    table = read(path)
    training_names = training_setting_names()
    command_names = settings.fields(command_options).keys() - training_names
    settings.refuse_unknown(table, sorted({*config.STRUCTURAL_KEYS, *training_names, *command_names}), str(path))
    if "env" not in flags:
        announce_imports(table.get("env"), print_notice, settings_file=path.name)
    return plant_settings(table) | {name: table[name] for name in command_names if name in table}
