"""Sorts runs into groups whose members differ only by their seed, and finds the settings that tell the groups apart."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, get_args

import numpy as np

from tether.evaluation.verdict import Status
from tether.report import scores, wording
from tether.report.history import History
from tether.storage import config
from tether.storage.argument_labels import needs_label

# Apart from the seed, these settings change how a run is carried out or watched, and not what it learns.
_IGNORED_SETTINGS = ("seed", "workers", "checkpoint_seconds", "render", "device", "eval_episodes", "replace_failed")
# The user may give or omit settings whose names start like this. Any other setting is missing from a run only because
# the run's algorithm or constraint method has no such setting.
_OPTIONAL_PREFIXES = ("env_args.", "limits.", "start_from", "logs", "enforce")
_MAX_SETTINGS_IN_LABEL = 3


@dataclass(frozen=True, eq=False)
class Group:
    number: int  # counted from 1
    differences: dict[str, Any]  # this group's value of each setting on which the groups disagree; None if it has none
    runs: list[History]

    @property
    def label(self) -> str:
        """A short name, made of the first few settings that tell this group apart."""
        parts = []
        for name, value in self.differences.items():
            if value is not None:
                text = wording.setting(value)
                parts.append(text if name in ("env", "algo") else f"{name}={text}")
        if len(parts) > _MAX_SETTINGS_IN_LABEL:
            parts = [*parts[:_MAX_SETTINGS_IN_LABEL], "…"]
        return ", ".join(parts) or str(self.runs[0].settings.get("algo"))

    @cached_property
    def counted_runs(self) -> list[History]:
        """One evaluated run for each seed. A repeat of a seed is no new evidence, but would narrow the interval."""
        first_run_by_seed: dict[Any, History] = {}
        for run in self.runs:
            if run.score is not None:
                first_run_by_seed.setdefault(run.settings.get("seed"), run)
        return list(first_run_by_seed.values())

    @property
    def returns(self) -> list[float]:
        """The mean return in each counted run's final evaluation."""
        return [run.evaluation["mean_return"] for run in self.counted_runs]

    @property
    def median(self) -> float | None:
        return float(np.median(self.returns)) if self.counted_runs else None

    @property
    def interval(self) -> scores.MedianInterval | None:
        return scores.median_interval(self.returns)

    @property
    def verdicts(self) -> dict[str, dict[str, int]]:
        """For each limit, how many seeds had each verdict: `met`, `likely`, `undecided` or `violated`."""
        counts_by_limit = {}
        for name in self.runs[0].limits:
            counts = Counter(run.verdicts.get(name, {}).get("status") for run in self.counted_runs)
            counts_by_limit[name] = {status: counts[status] for status in get_args(Status)}
        return counts_by_limit

    @property
    def cautions(self) -> list[str]:
        """Sentences on what the group's median return does not show."""
        cautions = [scores.caution(len(self.counted_runs)) if self.counted_runs else "No run has a final evaluation."]
        for run in self.runs:
            if run not in self.counted_runs:
                reason = f"has no final evaluation ({run.state})" if run.score is None else "repeats a seed"
                cautions.append(f"{run.path} {reason}, so it is not counted.")
        hidden_arguments = [name for name, value in self.differences.items() if _is_placeholder(name, value)]
        if hidden_arguments:
            cautions.append(f"Look up {', '.join(hidden_arguments)} in {self.runs[0].path / config.NAME}.")
        if len(self.runs) > 1 and config.OBJECT in self.runs[0].settings.values():
            cautions.append("These runs were given Python objects, which are assumed to be the same in every run.")
        return cautions


def group_runs(runs: Sequence[History]) -> list[Group]:
    """Sort the runs into groups. The groups are in the order in which their first runs were given."""
    settings_by_group: list[dict[str, Any]] = []
    runs_by_group: list[list[History]] = []
    texts_seen: dict[str, list[Any]] = {}
    for run in runs:
        settings = _learning_settings(run) | _arguments_with_placeholders(run, texts_seen)
        if settings not in settings_by_group:
            settings_by_group.append(settings)
            runs_by_group.append([])
        runs_by_group[settings_by_group.index(settings)].append(run)

    all_names = dict.fromkeys(name for settings in settings_by_group for name in settings)
    differing_names = [name for name in all_names if _groups_disagree_on(name, settings_by_group)]
    groups = []
    for index, settings in enumerate(settings_by_group):
        differences = {name: settings.get(name) for name in differing_names}
        runs_by_seed = sorted(runs_by_group[index], key=lambda run: run.settings.get("seed", 0))
        groups.append(Group(number=index + 1, differences=differences, runs=runs_by_seed))
    return groups


def _learning_settings(run: History) -> dict[str, Any]:
    """The settings that affect what a run learns, apart from its environment's arguments."""
    settings = {
        name: value
        for name, value in run.settings.items()
        if name not in _IGNORED_SETTINGS and not name.startswith("env_args.")
    }
    if settings.get("env") == config.OBJECT:
        # The settings file does not name an environment that was given as an object, but the summary does.
        settings["env"] = run.env
    return settings


def _arguments_with_placeholders(run: History, texts_seen: dict[str, list[Any]]) -> dict[str, Any]:
    """The environment's arguments, with `value 1`, `value 2` and so on in place of text, which may be a password.

    `texts_seen` lists the values that each argument had in earlier runs, and gains this run's. Equal values therefore
    get the same placeholder.
    """
    arguments: dict[str, Any] = {}
    for name, value in run.env_args.items():
        key = f"env_args.{name}"
        if needs_label(value) and not config.is_object(value):
            seen = texts_seen.setdefault(key, [])
            if value not in seen:
                seen.append(value)
            arguments[key] = f"value {seen.index(value) + 1}"
        else:
            # An argument that is a table has a flattened setting for each of its entries.
            for flat_name, flat_value in run.settings.items():
                if flat_name == key or flat_name.startswith(f"{key}."):
                    arguments[flat_name] = flat_value
    return arguments


def _is_placeholder(name: str, value: Any) -> bool:
    return name.startswith("env_args.") and isinstance(value, str) and value.startswith("value ")


def _groups_disagree_on(name: str, settings_by_group: list[dict[str, Any]]) -> bool:
    """Whether a setting differs between the groups that could have it.

    For example, PPO's `clip` is no difference between a PPO group and a TRPO group, because TRPO has no such setting.
    """

    def method_of(settings: dict[str, Any]) -> tuple[Any, Any]:
        return settings.get("algo"), settings.get("enforce")

    methods_with_setting = [method_of(settings) for settings in settings_by_group if name in settings]
    values = [
        settings.get(name)
        for settings in settings_by_group
        if name in settings or name.startswith(_OPTIONAL_PREFIXES) or method_of(settings) in methods_with_setting
    ]
    return any(value != values[0] for value in values)
