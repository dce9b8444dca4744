"""Converts between a `Plan`, its table of settings, and the TOML file that holds the table.

A `Plan` is all that the user asked of a run, in records (dataclasses of settings) such as the algorithm's.
A table is a dict with one entry for each setting, and with the subtables `limits` and `env_args`. A run's
`config.toml` holds one, and so does a user's settings file. The flags of a command are gathered into one too.
"""

import math
import numbers
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from tether import parsing, settings
from tether.algorithms.catalogue import ALGORITHMS
from tether.envs.randomised import with_ranges
from tether.errors import TetherError, did_you_mean
from tether.limits import notation
from tether.limits.catalogue import CONSTRAINT_METHODS
from tether.limits.limit import Limit, checked_limits
from tether.policy.networks import NETWORKS, Network
from tether.storage import literals, projects, settings_migrations
from tether.storage.files import atomic_write
from tether.storage.literals import OBJECT
from tether.storage.validation import is_text, require_version
from tether.training.default_algorithm import DEFAULT_ALGORITHMS, default_algorithm
from tether.training.plan import Options, Plan

NAME = "config.toml"
VERSION = 3
# A larger file is not taken for a settings file, unless it starts with its version.
MAX_BYTES = 1 << 20
# A run's own file starts with its version. It may be much larger, because an environment's arguments may be data.
MAX_VERSIONED_BYTES = 1 << 30
# The entries of a table that are not settings of one of the plan's records.
STRUCTURAL_KEYS = ("version", "env", "algo", "network", "enforce", "env_args", "limits", "start_from", "logs")
_CONTROLLER_FILE = re.compile(r"\.(py|onnx|safetensors)(:\w*)?$")
_STARTS_WITH_VERSION = re.compile(rb"(\xef\xbb\xbf)?version *=")  # perhaps after a byte order mark


# From a file to a table.


def read(path: Path, may_import: bool = False) -> dict[str, Any]:
    """Read a settings file of any version into a table.

    A file of version 1 may need its environment's module to be imported, to find the registered time limit. A caller
    that will make the environment anyway allows that with `may_import`.
    """
    stored = _parse_toml(_read_text(path), path)
    require_version(stored.get("version", VERSION), VERSION, path)
    table = {name.strip().lower().replace("-", "_"): value for name, value in stored.items()}
    if len(table) < len(stored):
        raise TetherError(f"{path} gives one setting twice, spelled in two ways. Keep one.")

    for name in table.keys() & {"env", "start_from", "logs"}:
        table[name] = literals.from_toml(table[name])
        if not isinstance(table[name], str) or "\0" in table[name]:
            raise TetherError(f"{name} in {path} must be a name or a path in quotes, not {table[name]!r:.60}.")

    if "randomise" in table:
        table["env_args"] = with_ranges(subtable(table, "env_args"), subtable(table, "randomise"))
        del table["randomise"]
    project = {name: literals.from_toml(value) for name, value in subtable(table, "project").items()}
    table.pop("project", None)
    if "env" in table:
        table["env"] = projects.locate_environment(table["env"], project, path.parent)
    return settings_migrations.migrate(table, stored.get("version"), may_import)


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
            if len(content) > MAX_BYTES:
                if not _STARTS_WITH_VERSION.match(content) or path.stat().st_size > MAX_VERSIONED_BYTES:
                    raise TetherError(
                        f"{path} is larger than {MAX_BYTES:,} bytes, so it is not taken for a settings file. "
                        f"One of up to {MAX_VERSIONED_BYTES:,} must start with the line: version = {VERSION}"
                    )
                content += file.read(MAX_VERSIONED_BYTES)
        return content.decode("utf-8-sig")
    except OSError as error:
        raise TetherError(f"cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise TetherError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def _parse_toml(text: str, path: Path) -> dict[str, Any]:
    def parse_float(number: str) -> float:
        # Lists that hold NaN compare equal only if it is the same object in each.
        return math.nan if "nan" in number else float(number)

    try:
        return tomllib.loads(text, parse_float=parse_float)
    except RecursionError as error:
        raise TetherError(f"{path} is not valid TOML: it is nested too deeply.") from error
    except ValueError as error:
        problem = str(error)
        line_number = re.search(r"at line (\d+)", problem)
        if line_number:
            line = text.split("\n")[int(line_number[1]) - 1]
            # `repr` shows the characters that an editor hides.
            problem += f": {line[:80]!r}"
        raise TetherError(
            f'{path} is not valid TOML. {problem}. A line is name = value, with text in quotes: steps = "1M".'
        ) from error


# From a table to a plan.


def to_plan(table: Mapping[str, Any], also_known: tuple[str, ...] = ()) -> Plan:
    """Check a table and build its plan.

    `also_known` are names that are not settings, such as a command's other flags. They are offered as corrections of
    a mistyped name.
    """
    table = settings_migrations.without_removed_settings(table)
    classes = record_classes_of(table)
    _refuse_unknown_settings(table, classes, also_known)
    refuse_objects(table, "Pass them again from Python, as in tether.resume(folder, env=..., limits=[...]).")
    if "env" not in table:
        raise TetherError("name an environment, as in: tether train CartPole-v1")

    expression, fallback = split_fallback(table.get("fallback"))
    table = {**table, "fallback": expression}
    records = {field: settings.from_table(record_class, table) for field, record_class in classes.items()}
    if "algo" not in table:
        # The algorithm is chosen later, when the environment's spaces are known. Its settings are kept until then.
        algorithm_settings = {name: table[name] for name in _default_algorithm_settings() if name in table}
        records["algorithm"] = default_algorithm(algorithm_settings, None)
        records["default_algorithm_settings"] = algorithm_settings
    return Plan(
        env=table["env"],
        limits=limits_of(table),
        env_args=arguments_of(table),
        start_from=table.get("start_from"),
        logs=table.get("logs"),
        fallback=fallback,
        **records,
    )


def split_fallback(given: Any) -> tuple[str | None, Any]:
    """A fallback as an expression, or else as a controller. The other of the two is None."""
    if isinstance(given, str):
        text = parsing.unquoted(given)
        is_location = _CONTROLLER_FILE.search(text) or os.path.isfile(os.path.join(os.path.expanduser(text), NAME))
        return (None, text) if is_location else (text, None)
    if isinstance(given, numbers.Real | list | tuple | np.ndarray | np.generic):
        return ", ".join(map(str, np.asarray(given).ravel().tolist())), None
    if isinstance(given, Mapping):
        raise TetherError("give a constant fallback as a list of numbers, with the continuous entries first.")
    return None, given


def record_classes_of(table: Mapping[str, Any]) -> dict[str, Any]:
    """Return the classes to which the table's settings belong, keyed by their field in `Plan`.

    There is no "algorithm" if the table leaves that choice to Tether.
    """
    classes = {"options": Options, "network": _look_up(NETWORKS, table.get("network", Network.name), "network")}
    if "algo" in table:
        classes["algorithm"] = _look_up(ALGORITHMS, table["algo"], "algo")
    if table.get("enforce") or table.get("limits"):
        classes["enforce"] = _look_up(CONSTRAINT_METHODS, table.get("enforce", "pid"), "enforce")
    return classes


def _look_up(catalogue: Mapping[str, Any], name: Any, setting: str) -> Any:
    for known_name, record_class in catalogue.items():
        if settings.normalised_name(known_name) == settings.normalised_name(str(name)):
            return record_class
    suggestion = did_you_mean(str(name), catalogue)
    raise TetherError(f"{setting} must be one of {', '.join(catalogue)}, not {name!r:.60}.{suggestion}")


def _default_algorithm_settings() -> list[str]:
    return [name for algorithm in DEFAULT_ALGORITHMS for name in settings.fields(algorithm)]


def _refuse_unknown_settings(table: Mapping[str, Any], classes: Mapping[str, Any], also_known: tuple[str, ...]) -> None:
    known = list(STRUCTURAL_KEYS)
    if "algo" not in table:
        known += _default_algorithm_settings()
    for record_class in classes.values():
        known += settings.fields(record_class)
    unknown = [name for name in table if name not in known]
    if not unknown:
        return

    name = unknown[0]
    catalogue = ALGORITHMS | CONSTRAINT_METHODS | NETWORKS
    owners = [owner for owner, record_class in catalogue.items() if name in settings.fields(record_class)]
    if not owners:
        raise TetherError(f"there is no setting {name!r:.80}.{did_you_mean(name, [*known, *also_known])}")
    if "algo" not in table and owners[0] in ALGORITHMS:
        raise TetherError(f"{name} is a setting of {', '.join(owners)}. Name one, as in --algo {owners[-1]}.")
    in_use = " with ".join(classes[field].name for field in ("algorithm", "enforce") if field in classes)
    raise TetherError(f"{name} is a setting of {', '.join(owners)}, but this run uses {in_use or 'none of those'}.")


def subtable(table: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    entries = table.get(key, {})
    if not isinstance(entries, Mapping):
        raise TetherError(f"{key} must be a table, with a line [{key}] and then one name = value on each line.")
    return entries


def arguments_of(table: Mapping[str, Any]) -> dict[str, Any]:
    """Return the environment's arguments as Python values."""
    return {name: literals.from_toml(value) for name, value in subtable(table, "env_args").items()}


def limit_entries(table: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the keyword arguments of each `Limit`, by its name. A short form such as "1%" is expanded."""
    return {name: notation.parse_entry(name, given) for name, given in subtable(table, "limits").items()}


def limits_of(table: Mapping[str, Any]) -> tuple[Limit, ...]:
    limits = []
    for name, entry in limit_entries(table).items():
        if entry.keys() <= {"per", "of", "worst_case", "cost"}:
            raise TetherError(f'the cost "{name}" has no limit. Give one, as in --limit {name}=25.')
        limits.append(Limit(name, **entry))
    return checked_limits(limits)


def without_cost(name: str, entry: Mapping[str, Any]) -> Limit:
    """Build a stored limit without its cost, which may have been a function that the file could not hold."""
    return Limit(name, **{key: value for key, value in entry.items() if key != "cost"})


def is_object(value: Any) -> bool:
    """Whether the value is the placeholder that a file has in place of a Python object."""
    return isinstance(value, str) and value == OBJECT


def refuse_objects(table: Mapping[str, Any], advice: str) -> None:
    """Raise an error, which ends with the `advice`, if the table has a placeholder for any Python object."""
    entries = dict(table)
    for name, value in subtable(table, "env_args").items():
        entries[f"env_args.{name}"] = value
    for name, limit in subtable(table, "limits").items():
        if isinstance(limit, Mapping):
            entries[f"limits.{name}.cost"] = limit.get("cost")
    names = [name for name, value in entries.items() if is_object(value)]
    if names:
        raise TetherError(f"this run was given Python objects, which no file can hold: {', '.join(names)}. {advice}")


# From a plan to a table, and to a file.


def to_table(plan: Plan) -> dict[str, Any]:
    table = {"version": VERSION, "env": _storable_name(plan.env), "algo": plan.algorithm.name}
    if plan.network.name != Network.name:
        table["network"] = plan.network.name
    if plan.start_from is not None:
        table["start_from"] = _storable_name(plan.start_from)
    if plan.logs is not None:
        table["logs"] = _storable_name(plan.logs)
    table |= dict.fromkeys(plan.absent_starts, OBJECT)
    for record in (plan.options, plan.algorithm, plan.network):
        table |= flat_settings(record)
    if plan.fallback is not None:
        table["fallback"] = _storable_name(plan.fallback)
    if plan.enforce:
        table["enforce"] = plan.enforce.name
        table |= flat_settings(plan.enforce)
    # Even an empty table of limits is written for a warm start. Without it, the starting policy's limits would apply.
    if plan.limits or plan.start_from is not None:
        table["limits"] = {limit.name: _storable_limit(limit) for limit in plan.limits}
    if plan.env_args:
        table["env_args"] = {name: storable_argument(value) for name, value in plan.env_args.items()}
    return table


def flat_settings(record: Any) -> dict[str, Any]:
    """Return the settings of one record, such as an algorithm, in the form in which TOML stores them."""
    return {name: _storable_setting(value) for name, value in settings.values(record).items()}


def storable_argument(value: Any) -> Any:
    """Return an environment's argument in the form in which TOML stores it. Unlike a setting, it may be any literal."""
    return literals.to_toml(value)


def _storable_setting(value: Any) -> Any:
    # TOML has no null.
    if value is None:
        return "none"
    if type(value) is tuple:
        value = ["=".join(item) if type(item) is tuple else item for item in value]
    stored = literals.to_toml(value)
    # A dict would be a subtable or a Python literal, and a setting is never read as either.
    return OBJECT if isinstance(stored, dict) else stored


def _storable_name(given: Any) -> Any:
    """An environment, a controller or a log can be stored only if it was given by its name or its path."""
    return literals.to_toml(given) if isinstance(given, str) else OBJECT


def _storable_limit(limit: Limit) -> dict[str, Any]:
    values = {key: getattr(limit, key) for key in notation.KEYS}
    return {key: _storable_setting(value) for key, value in values.items() if value is not None}


def to_text(plan: Plan, run: Path | None = None) -> str:
    """Return the plan as TOML. Given the `run` folder, also record the path from there to the environment's code."""
    table = to_table(plan)
    for name in [*table.get("limits", ()), *table.get("env_args", ())]:
        if not is_text(name):
            raise TetherError(f"the name {name!r:.60} is not valid text, so {NAME} cannot hold it. Choose another.")
    project = projects.describe_project(plan.env, run) if run else None
    if project:
        table["project"] = {name: literals.to_toml(value) for name, value in project.items()}
    text = tomli_w.dumps(table)
    if len(text.encode()) > MAX_VERSIONED_BYTES:
        raise TetherError(
            f"env_args would make {NAME} larger than {MAX_VERSIONED_BYTES:,} bytes. "
            "Put the data in a file, and give the environment its path."
        )
    return text


def write_chosen_settings(path: Path, table: Mapping[str, Any]) -> None:
    """Write the settings that a search chose: only those in the `table`, and without the seed.

    A Python object is written as its placeholder, so that a run from this file cannot silently go without it.
    """
    stored: dict[str, Any] = {"version": VERSION}
    for name, value in table.items():
        if name not in ("limits", "env_args", "seed"):
            stored[name] = _storable_setting(value)

    limits = {}
    for name, entry in limit_entries(table).items():
        limits[name] = {key: _storable_setting(value) for key, value in entry.items()}
    if limits or "start_from" in table:
        stored["limits"] = limits

    arguments = {}
    for name, value in subtable(table, "env_args").items():
        arguments[name] = storable_argument(value.item() if isinstance(value, np.generic) else value)
    if arguments:
        stored["env_args"] = arguments

    with atomic_write(path) as scratch:
        scratch.write_bytes(tomli_w.dumps(stored).encode())
