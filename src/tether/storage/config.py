"""A plan as a table of settings: what `config.toml` holds, and what flags amount to."""

import ast
import contextlib
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from tether import settings
from tether.algorithms.catalogue import RULES
from tether.errors import TetherError, nearest
from tether.limits import notation
from tether.limits.catalogue import WAYS
from tether.limits.limit import Limit, checked
from tether.networks import NETWORKS, Network
from tether.storage.files import require_version
from tether.training.default_rule import DEFAULT_RULES, default_rule
from tether.training.plan import Options, Plan

NAME = "config.toml"
VERSION = 1
LARGEST_BYTES = 1 << 20
# Stands for something that was a Python object, and must be passed again.
OBJECT = "<python object>"
_LITERAL = "python_literal"
_STRUCTURAL = ("version", "env", "algo", "network", "enforce", "env_args", "limits", "start_from")


def read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_BYTES + 1)
        if len(content) > LARGEST_BYTES:
            raise TetherError(f"{path} is larger than {LARGEST_BYTES:,} bytes, so it is not a settings file.")
        text = content.decode("utf-8-sig")
        table = tomllib.loads(text)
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
    return spelled


def choose(kinds: Mapping[str, Any], name: Any, what: str) -> Any:
    for known, kind in kinds.items():
        if settings.plain(known) == settings.plain(str(name)):
            return kind
    raise TetherError(f"{what} must be one of {', '.join(kinds)}, not {name!r:.60}.{nearest(str(name), kinds)}")


def records_of(table: Mapping[str, Any]) -> dict[str, Any]:
    """The kinds of record that a table's flat settings belong to, by their place in a plan. An open rule has none."""
    kinds = {"options": Options, "network": choose(NETWORKS, table.get("network", Network.name), "network")}
    if "algo" in table:
        kinds["algorithm"] = choose(RULES, table["algo"], "algo")
    if table.get("enforce") or table.get("limits"):
        kinds["enforce"] = choose(WAYS, table.get("enforce", "pid"), "enforce")
    return kinds


def to_plan(table: Mapping[str, Any], also_known: tuple[str, ...] = ()) -> Plan:
    """`also_known` are names that are no settings, but may be what a mistyped one was meant to be."""
    kinds = records_of(table)
    undecided = [name for rule in DEFAULT_RULES if "algo" not in table for name in settings.fields(rule)]
    known = [*_STRUCTURAL, *undecided, *(name for kind in kinds.values() for name in settings.fields(kind))]
    for name in [name for name in table if name not in known]:
        owners = [key for key, kind in (RULES | WAYS | NETWORKS).items() if name in settings.fields(kind)]
        used = (
            " with ".join(kinds[place].name for place in ("algorithm", "enforce") if place in kinds) or "none of those"
        )
        if owners and undecided and owners[0] in RULES:
            raise TetherError(f"{name} is a setting of {', '.join(owners)}. Name one, as in --algo {owners[-1]}.")
        if owners:
            raise TetherError(f"{name} is a setting of {', '.join(owners)}, but this run uses {used}.")
        raise TetherError(f"there is no setting {name!r:.80}.{nearest(name, [*known, *also_known])}")
    refuse_objects(table, "Pass them again from Python, as in tether.resume(folder, env=..., limits=[...]).")
    if "env" not in table:
        raise TetherError("name an environment, as in: tether train CartPole-v1")
    records = {place: settings.picked(kind, table) for place, kind in kinds.items()}
    given = {name: table[name] for name in undecided if name in table}
    if undecided:
        records |= {"algorithm": default_rule(given, None), "open_rule": given}
    records |= {"limits": limits_of(table), "env_args": arguments_of(table), "start_from": table.get("start_from")}
    return Plan(table["env"], **records)


def limit_entries(table: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    return {name: notation.entry_of(name, given) for name, given in subtable(table, "limits").items()}


def without_cost(name: str, entry: Mapping[str, Any]) -> Limit:
    """A stored limit, whose cost may have been a function."""
    return Limit(name, **{key: value for key, value in entry.items() if key != "cost"})


def limits_of(table: Mapping[str, Any]) -> tuple[Limit, ...]:
    limits = []
    for name, entry in limit_entries(table).items():
        if entry.keys() <= {"per", "cost"}:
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


def _python_objects(table: Mapping[str, Any], prefix: str = "") -> list[str]:
    """The dotted names of the entries that stand for Python objects."""
    found = []
    for name, value in table.items():
        if isinstance(value, Mapping):
            found += _python_objects(value, f"{prefix}{name}.")
        elif isinstance(value, str) and value == OBJECT:
            found.append(prefix + name)
    return found


def _storable(value: Any) -> Any:
    """The value if TOML gives it back as it is."""
    try:
        return value if tomllib.loads(tomli_w.dumps({"value": value}))["value"] == value else OBJECT
    except (TypeError, ValueError):
        return OBJECT


def storable_argument(value: Any) -> Any:
    """None, tuples and the like, which TOML lacks, are kept as the text of a Python literal."""
    if _storable(value) is OBJECT:
        with contextlib.suppress(ValueError, SyntaxError):
            if ast.literal_eval(repr(value)) == value:
                return {_LITERAL: repr(value)}
    return _storable(value)


def _argument(stored: Any) -> Any:
    if not (isinstance(stored, dict) and list(stored) == [_LITERAL]):
        return stored
    try:
        return ast.literal_eval(stored[_LITERAL])
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise TetherError(f"{stored[_LITERAL]!r:.60} in env_args is not a Python literal.") from None


def arguments_of(table: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _argument(value) for name, value in subtable(table, "env_args").items()}


def flat_settings(record: Any) -> dict[str, Any]:
    """TOML has no null, so None is the word "none"."""
    return {
        name: "none" if value is None else list(value) if type(value) is tuple else _storable(value)
        for name, value in settings.values(record).items()
    }


def to_table(plan: Plan) -> dict[str, Any]:
    table = {"version": VERSION, "env": _storable(plan.env), "algo": plan.algorithm.name}
    if plan.network.name != Network.name:
        table["network"] = plan.network.name
    if plan.start_from is not None:
        table["start_from"] = _storable(plan.start_from)
    for record in (plan.options, plan.algorithm, plan.network):
        table |= flat_settings(record)
    if plan.enforce:
        table |= {"enforce": plan.enforce.name, **flat_settings(plan.enforce)}
    limits = {
        limit.name: {key: _storable(getattr(limit, key)) for key in notation.KEYS if getattr(limit, key) is not None}
        for limit in plan.limits
    }
    arguments = {name: storable_argument(value) for name, value in plan.env_args.items()}
    return table | {name: value for name, value in (("env_args", arguments), ("limits", limits)) if value}


def to_text(plan: Plan) -> str:
    return tomli_w.dumps(to_table(plan))
