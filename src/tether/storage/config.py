"""A plan as a table of settings: what `config.toml` holds, and what flags amount to."""

import math
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from tether import settings
from tether.algorithms.catalogue import ALGORITHMS
from tether.errors import TetherError, did_you_mean
from tether.limits import notation
from tether.limits.catalogue import CONSTRAINT_METHODS
from tether.limits.limit import Limit, checked
from tether.policy.networks import NETWORKS, Network
from tether.storage import literals, migrations, projects
from tether.storage.files import atomic_write, is_text, require_version
from tether.storage.literals import OBJECT
from tether.training.default_algorithm import DEFAULT_RULES, default_algorithm
from tether.training.plan import Options, Plan

NAME = "config.toml"
VERSION = 3
# A file that opens with its version, as a run's own does, may be the larger: an environment's arguments may be data.
LARGEST_BYTES, LARGEST_VERSIONED_BYTES = 1 << 20, 1 << 30
STRUCTURAL = ("version", "env", "algo", "network", "enforce", "env_args", "limits", "start_from", "logs")


def read(path: Path, may_import: bool = False) -> dict[str, Any]:
    """A caller that will make the file's environment says that it `may_import` it. Only version 1 can need that."""
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_BYTES + 1)
            if len(content) > LARGEST_BYTES:
                if (
                    not re.match(rb"(\xef\xbb\xbf)?version *=", content)
                    or path.stat().st_size > LARGEST_VERSIONED_BYTES
                ):
                    raise TetherError(
                        f"{path} is larger than {LARGEST_BYTES:,} bytes, so it is not taken for a settings file. "
                        f"One of up to {LARGEST_VERSIONED_BYTES:,} must start with the line: version = {VERSION}"
                    )
                content += file.read(LARGEST_VERSIONED_BYTES)
        text = content.decode("utf-8-sig")
        # Lists that hold NaN are equal only if it is the same object in each.
        table = tomllib.loads(text, parse_float=lambda number: math.nan if "nan" in number else float(number))
    except OSError as error:
        raise TetherError(f"cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise TetherError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except RecursionError as error:
        raise TetherError(f"{path} is not valid TOML: it is nested too deeply.") from error
    except ValueError as error:
        # As a Python literal, the line shows the characters that an editor hides.
        at = re.search(r"at line (\d+)", str(error))
        line = ": " + repr(text.split("\n")[int(at[1]) - 1][:80]) if at else ""
        raise TetherError(
            f'{path} is not valid TOML. {error}{line}. A line is name = value, with text in quotes: steps = "1M".'
        ) from error
    require_version(table.get("version", VERSION), VERSION, path)
    spelled = {key.strip().lower().replace("-", "_"): value for key, value in table.items()}
    if len(spelled) < len(table):
        raise TetherError(f"{path} gives one setting twice, spelled in two ways. Keep one.")
    for name in spelled.keys() & {"env", "start_from", "logs"}:
        spelled[name] = literals.restored(spelled[name])
        if not isinstance(spelled[name], str) or "\0" in spelled[name]:
            raise TetherError(f"{name} in {path} must be a name or a path in quotes, not {spelled[name]!r:.60}.")
    project = {name: literals.restored(value) for name, value in subtable(spelled, "project").items()}
    spelled.pop("project", None)
    if "env" in spelled:
        spelled["env"] = projects.found(spelled["env"], project, path.parent)
    return migrations.settings(spelled, table.get("version"), may_import)


def choose(kinds: Mapping[str, Any], name: Any, what: str) -> Any:
    for known, kind in kinds.items():
        if settings.plain(known) == settings.plain(str(name)):
            return kind
    raise TetherError(f"{what} must be one of {', '.join(kinds)}, not {name!r:.60}.{did_you_mean(str(name), kinds)}")


def records_of(table: Mapping[str, Any]) -> dict[str, Any]:
    """The kinds of record that a table's flat settings belong to, by their place in a plan. An open rule has none."""
    kinds = {"options": Options, "network": choose(NETWORKS, table.get("network", Network.name), "network")}
    if "algo" in table:
        kinds["algorithm"] = choose(ALGORITHMS, table["algo"], "algo")
    if table.get("enforce") or table.get("limits"):
        kinds["enforce"] = choose(CONSTRAINT_METHODS, table.get("enforce", "pid"), "enforce")
    return kinds


def to_plan(table: Mapping[str, Any], also_known: tuple[str, ...] = ()) -> Plan:
    """`also_known` are names that are no settings, but may be what a mistyped one was meant to be."""
    table = migrations.without_removed_settings(table)
    kinds = records_of(table)
    undecided = [name for rule in DEFAULT_RULES if "algo" not in table for name in settings.fields(rule)]
    known = [*STRUCTURAL, *undecided, *(name for kind in kinds.values() for name in settings.fields(kind))]
    for name in [name for name in table if name not in known]:
        owners = [
            key for key, kind in (ALGORITHMS | CONSTRAINT_METHODS | NETWORKS).items() if name in settings.fields(kind)
        ]
        used = (
            " with ".join(kinds[place].name for place in ("algorithm", "enforce") if place in kinds) or "none of those"
        )
        if owners and undecided and owners[0] in ALGORITHMS:
            raise TetherError(f"{name} is a setting of {', '.join(owners)}. Name one, as in --algo {owners[-1]}.")
        if owners:
            raise TetherError(f"{name} is a setting of {', '.join(owners)}, but this run uses {used}.")
        raise TetherError(f"there is no setting {name!r:.80}.{did_you_mean(name, [*known, *also_known])}")
    refuse_objects(table, "Pass them again from Python, as in tether.resume(folder, env=..., limits=[...]).")
    if "env" not in table:
        raise TetherError("name an environment, as in: tether train CartPole-v1")
    records = {place: settings.from_table(kind, table) for place, kind in kinds.items()}
    given = {name: table[name] for name in undecided if name in table}
    if undecided:
        records |= {"algorithm": default_algorithm(given, None), "open_algorithm": given}
    records |= {"limits": limits_of(table), "env_args": arguments_of(table), "start_from": table.get("start_from")}
    return Plan(table["env"], **records, logs=table.get("logs"))


def limit_entries(table: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    return {name: notation.entry_of(name, given) for name, given in subtable(table, "limits").items()}


def without_cost(name: str, entry: Mapping[str, Any]) -> Limit:
    """A stored limit, whose cost may have been a function."""
    return Limit(name, **{key: value for key, value in entry.items() if key != "cost"})


def limits_of(table: Mapping[str, Any]) -> tuple[Limit, ...]:
    limits = []
    for name, entry in limit_entries(table).items():
        if entry.keys() <= {"per", "of", "worst_case", "cost"}:
            raise TetherError(f'the cost "{name}" has no limit. Give one, as in --limit {name}=25.')
        limits.append(Limit(name, **entry))
    return checked(limits)


def subtable(table: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    if not isinstance(table.get(key, {}), Mapping):
        raise TetherError(f"{key} must be a table, with a line [{key}] and then one name = value on each line.")
    return table.get(key, {})


def refuse_objects(table: Mapping[str, Any], cure: str) -> None:
    if objects := _python_objects(table):
        raise TetherError(f"this run was given Python objects, which no file can hold: {', '.join(objects)}. {cure}")


def _python_objects(table: Mapping[str, Any]) -> list[str]:
    """The dotted names of the entries that stand for Python objects."""
    entries = {**table, **{f"env_args.{name}": value for name, value in subtable(table, "env_args").items()}}
    for name, limit in subtable(table, "limits").items():
        entries[f"limits.{name}.cost"] = limit.get("cost") if isinstance(limit, Mapping) else None
    return [name for name, value in entries.items() if is_object(value)]


def is_object(value: Any) -> bool:
    return isinstance(value, str) and value == OBJECT


def _storable(value: Any) -> Any:
    """The value if TOML gives it back as it is."""
    return stored if not isinstance(stored := literals.stored(value), dict) else OBJECT


def storable_argument(value: Any) -> Any:
    return literals.stored(value)


def arguments_of(table: Mapping[str, Any]) -> dict[str, Any]:
    return {name: literals.restored(value) for name, value in subtable(table, "env_args").items()}


def flat_settings(record: Any) -> dict[str, Any]:
    """TOML has no null, so None is the word "none"."""
    return {
        name: "none" if value is None else list(value) if type(value) is tuple else _storable(value)
        for name, value in settings.values(record).items()
    }


def to_table(plan: Plan) -> dict[str, Any]:
    def text(given: Any) -> Any:
        return literals.stored(given) if isinstance(given, str) else OBJECT

    table = {"version": VERSION, "env": text(plan.env), "algo": plan.algorithm.name}
    if plan.network.name != Network.name:
        table["network"] = plan.network.name
    table |= {name: text(given) for name in ("start_from", "logs") if (given := getattr(plan, name)) is not None}
    for record in (plan.options, plan.algorithm, plan.network):
        table |= flat_settings(record)
    if plan.enforce:
        table |= {"enforce": plan.enforce.name, **flat_settings(plan.enforce)}
    limits = {
        limit.name: {key: _storable(getattr(limit, key)) for key in notation.KEYS if getattr(limit, key) is not None}
        for limit in plan.limits
    }
    arguments = {name: storable_argument(value) for name, value in plan.env_args.items()}
    # Settings that say nothing of limits would take those of the policy that they start from.
    if limits or plan.start_from is not None:
        table["limits"] = limits
    if arguments:
        table["env_args"] = arguments
    return table


def write_choice(path: Path, table: Mapping[str, Any]) -> None:
    """A settings file of just these, but for the seed. A Python object keeps its mark, so no run can go without it."""

    def plain(value: Any) -> Any:
        return "none" if value is None else _storable(list(value) if type(value) is tuple else value)

    def argument(value: Any) -> Any:
        return storable_argument(value.item() if isinstance(value, np.generic) else value)

    flat = {name: plain(value) for name, value in table.items() if name not in ("limits", "env_args", "seed")}
    limits = {name: {key: plain(x) for key, x in entry.items()} for name, entry in limit_entries(table).items()}
    nested = {"limits": limits, "env_args": {name: argument(x) for name, x in subtable(table, "env_args").items()}}
    with atomic_write(path) as scratch:
        kept = {name: x for name, x in nested.items() if x or (name == "limits" and "start_from" in table)}
        text = tomli_w.dumps({"version": VERSION, **flat, **kept})
        scratch.write_bytes(text.encode())


def to_text(plan: Plan, run: Path | None = None) -> str:
    """Given the `run` folder, it also says where the environment's project is from there."""
    table = to_table(plan)
    for name in [*table.get("limits", ()), *table.get("env_args", ())]:
        if not is_text(name):
            raise TetherError(f"the name {name!r:.60} is not valid text, so {NAME} cannot hold it. Choose another.")
    if run and (project := projects.described(plan.env, run)):
        table["project"] = {name: literals.stored(value) for name, value in project.items()}
    text = tomli_w.dumps(table)
    if len(text.encode()) > LARGEST_VERSIONED_BYTES:
        raise TetherError(
            f"env_args would make {NAME} larger than {LARGEST_VERSIONED_BYTES:,} bytes. "
            "Put the data in a file, and give the environment its path."
        )
    return text
