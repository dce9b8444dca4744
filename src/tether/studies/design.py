"""The design of a study: a table of settings that all its runs share, and the changes that make each variant.

A key of a change is the name of a setting, `limits.NAME` or `env_args.NAME`.
"""

import itertools
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tether import settings
from tether.envs.source import Source
from tether.errors import TetherError
from tether.limits import notation
from tether.limits.limit import Limit
from tether.runs import controllers
from tether.storage import config
from tether.storage.logs import sources
from tether.training.plan import Plan

MAX_RUNS = 10_000
# Settings by name, as in a run's config.toml.
Table = dict[str, Any]

_KEY_ALIASES = {"limit": "limits", "env_arg": "env_args", "algorithm": "algo"}
_ADVICE_FOR_UNVARIABLE_KEYS = {
    "seed": "Give seeds instead.",
    "limits": "Name one, as in limits.fuel.",
    "env_args": "Name one, as in env_args.mass.",
}


def table_of(plan: Plan) -> Table:
    """The plan as a table. Python objects stay as they are, and settings at their defaults are left out."""
    inputs = {"env": plan.env, "start_from": plan.start_from, "logs": plan.logs, "fallback": plan.fallback}
    table: Table = {name: value for name, value in inputs.items() if value is not None}
    if plan.default_algorithm_settings is None:
        table["algo"] = plan.algorithm.name
    else:
        table |= plan.default_algorithm_settings
    table["network"] = plan.network.name
    if plan.enforce:
        table["enforce"] = plan.enforce.name

    table |= _non_default_settings(plan.options)
    table |= _non_default_settings(plan.network)
    if plan.enforce:
        table |= _non_default_settings(plan.enforce)
    if plan.default_algorithm_settings is None:
        table |= _non_default_settings(plan.algorithm)

    table["limits"] = {limit.name: _limit_entry(limit) for limit in plan.limits}
    table["env_args"] = dict(plan.env_args)
    return table


def _non_default_settings(record: Any) -> Table:
    fields = settings.fields(type(record))
    return {name: value for name, value in settings.values(record).items() if value != fields[name].default}


def _limit_entry(limit: Limit) -> Table:
    return {key: getattr(limit, key) for key in notation.KEYS if getattr(limit, key) is not None}


def read_vary(vary: Any) -> dict[str, list[Any]]:
    """Check the user's `vary`, and return it with each key in its standard spelling and its values in a list."""
    vary = vary or {}
    if not isinstance(vary, Mapping) or not all(isinstance(key, str) for key in vary):
        raise TetherError('vary takes names and their values, as in vary={"limits.fuel": [60, 80, 100]}.')
    checked: dict[str, list[Any]] = {}
    for given_key, values in vary.items():
        key = _standard_key(given_key)
        if key in checked:
            raise TetherError(f"{key} is varied twice. Give all its values in one list.")
        if key in _ADVICE_FOR_UNVARIABLE_KEYS:
            raise TetherError(f"{key} cannot be varied. {_ADVICE_FOR_UNVARIABLE_KEYS[key]}")
        if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
            raise TetherError(f"the values of {key} must be a list, not {values!r:.60}.")
        # The iterable may be endless. One value too many is enough for `grid` to refuse it.
        checked[key] = [_python_value(value) for value in itertools.islice(values, MAX_RUNS + 1)]
        if not checked[key]:
            raise TetherError(f"{key} is given no values.")
    return checked


def _standard_key(key: str) -> str:
    """Accept a key that is spelled like a flag. The name of a limit or an argument, after the dot, is not changed."""
    prefix, dot, name = key.strip().partition(".")
    prefix = prefix.lower().lstrip("-").replace("-", "_")
    return _KEY_ALIASES.get(prefix, prefix) + dot + name


def _python_value(value: Any) -> Any:
    is_numpy_number = isinstance(value, numbers.Number) and hasattr(value, "item")
    return value.item() if is_numpy_number else value


def seed_list(seeds: Any, first: int) -> list[int]:
    """Read the user's `seeds`, which is either a list or the number of seeds to count from `first`."""
    if type(seeds) is int and 0 < seeds <= MAX_RUNS:
        return list(range(first, first + seeds))
    is_list = isinstance(seeds, Sequence) and 0 < len(seeds) <= MAX_RUNS
    if is_list and all(type(seed) is int and seed >= 0 for seed in seeds):
        return list(dict.fromkeys(seeds))
    raise TetherError(f"seeds must be a count from 1 to {MAX_RUNS:,}, or a list of seeds, not {seeds!r:.60}.")


def grid(vary: Mapping[str, list[Any]], runs_per_variant: int = 1) -> list[Table]:
    """The changes of each variant: one for every combination of the values in `vary`."""
    run_count = runs_per_variant * math.prod(len(values) for values in vary.values())
    if run_count > MAX_RUNS:
        raise TetherError(f"that is {run_count:,} or more in all, and the most is {MAX_RUNS:,}. Vary fewer values.")
    return [dict(zip(vary, values, strict=True)) for values in itertools.product(*vary.values())]


def plan_of(table: Table, changes: Table) -> Plan:
    """The plan (a run's settings) of one variant. The settings that depend on the environment are not yet filled in."""
    return config.to_plan(with_changes(table, changes))


def with_changes(table: Table, changes: Table) -> Table:
    limits = config.limit_entries(table)
    env_args = dict(config.subtable(table, "env_args"))
    table = table | {"limits": limits, "env_args": env_args}
    for key, value in changes.items():
        prefix, _, name = key.partition(".")
        if prefix == "limits":
            limits[name] = _changed_limit(name, limits.get(name, {}), value)
        elif prefix == "env_args":
            env_args[name] = value
        else:
            table[key] = value
    return _with_absolute_start_paths(table)


def _changed_limit(name: str, entry: Table, value: Any) -> Table:
    """Apply one of the values that a limit is varied over to the limit's `entry`.

    A plain number replaces the limit's bound, or its chance if it has no bound, so the limit keeps its kind.
    Any other value states the whole limit, and only the definition of the cost is kept.
    """
    stated = notation.parse_entry(name, value)
    is_plain_number = stated.keys() == {"at_most"} and not isinstance(value, Mapping) and "<=" not in str(value)
    if is_plain_number:
        replaced_key = next((key for key in ("at_least", "at_most", "chance") if key in entry), "at_most")
        return entry | {replaced_key: stated["at_most"]}
    if "cost" in entry:
        return {"cost": entry["cost"]} | stated
    return stated


def with_absolute_paths(table: Table) -> Table:
    """Make the table's paths lead to the same files from any working folder."""
    table = _with_absolute_start_paths(table)
    if isinstance(table.get("env"), str | Path):
        table["env"] = Source.of(table["env"]).given
    return table


def _with_absolute_start_paths(table: Table) -> Table:
    """Fix the paths of the starting controller and the logs, because a simulator may change the working folder."""
    table = dict(table)
    if "start_from" in table:
        table["start_from"] = controllers.with_absolute_path(table["start_from"])
    if "logs" in table:
        table["logs"] = sources.with_absolute_path(table["logs"])
    return table
