"""Sorts runs into groups that differ only by seed, and finds what tells the groups apart."""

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

# Besides the seed, these change how a run is carried out or watched, and not what it learns.
_IGNORED = ("seed", "workers", "checkpoint_seconds", "render", "device", "eval_episodes", "replace_failed")
# Any other setting is missing from a run only because its rule, or way of enforcing limits, has no such setting.
_OPTIONAL = ("env_args.", "limits.", "start_from", "logs", "enforce")
_SETTINGS_IN_LABEL = 3


@dataclass(frozen=True, eq=False)
class Group:
    """`differences` holds its value of each setting on which the groups disagree, or None where it has none."""

    number: int
    differences: dict[str, Any]
    runs: list[History]

    @property
    def label(self) -> str:
        named = [
            wording.setting(value) if name in ("env", "algo") else f"{name}={wording.setting(value)}"
            for name, value in self.differences.items()
            if value is not None
        ]
        more = ["…"] * (len(named) > _SETTINGS_IN_LABEL)
        return ", ".join(named[:_SETTINGS_IN_LABEL] + more) or str(self.runs[0].settings.get("algo"))

    @cached_property
    def scored(self) -> list[History]:
        """One evaluated run for each seed. A repeat is no new evidence, and would narrow the interval."""
        first: dict[Any, History] = {}
        for run in self.runs:
            if run.score is not None:
                first.setdefault(run.settings.get("seed"), run)
        return list(first.values())

    @property
    def returns(self) -> list[float]:
        return [run.evaluation["mean_return"] for run in self.scored]

    @property
    def median(self) -> float | None:
        return float(np.median(self.returns)) if self.scored else None

    @property
    def interval(self) -> scores.MedianInterval | None:
        return scores.median_interval(self.returns)

    @property
    def verdicts(self) -> dict[str, dict[str, int]]:
        """For each limit, how many seeds had each status."""
        counts = {
            name: Counter(run.verdicts.get(name, {}).get("status") for run in self.scored)
            for name in self.runs[0].limits
        }
        return {name: {status: count[status] for status in get_args(Status)} for name, count in counts.items()}

    @property
    def cautions(self) -> list[str]:
        found = [scores.caution(len(self.scored)) if self.scored else "No run has a final evaluation."]
        for run in self.runs:
            if run not in self.scored:
                why = f"has no final evaluation ({run.state})" if run.score is None else "repeats a seed"
                found.append(f"{run.path} {why}, so it is not counted.")
        if hidden := [name for name, value in self.differences.items() if _is_label(name, value)]:
            found.append(f"Look up {', '.join(hidden)} in {self.runs[0].path / config.NAME}.")
        if len(self.runs) > 1 and config.OBJECT in self.runs[0].settings.values():
            found.append("These runs were given Python objects, which are taken to be the same in each.")
        return found


def grouped(runs: Sequence[History]) -> list[Group]:
    """In the order in which each first appears."""
    kinds: list[dict[str, Any]] = []
    members: list[list[History]] = []
    texts: dict[str, list[Any]] = {}
    for run in runs:
        kind = _deciding(run) | _labelled_arguments(run, texts)
        if kind not in kinds:
            kinds.append(kind)
            members.append([])
        members[kinds.index(kind)].append(run)
    names = [name for name in dict.fromkeys(name for kind in kinds for name in kind) if _differs(name, kinds)]
    return [
        Group(number, {name: kind.get(name) for name in names}, sorted(group, key=_seed))
        for number, (kind, group) in enumerate(zip(kinds, members, strict=True), 1)
    ]


def _seed(run: History) -> int:
    return run.settings.get("seed", 0)


def _deciding(run: History) -> dict[str, Any]:
    """The settings that bear on what a run learns, apart from its environment's arguments."""
    settings = {
        name: value for name, value in run.settings.items() if name not in _IGNORED and not name.startswith("env_args.")
    }
    # The summary knows an object's name, where the settings do not.
    return settings | {"env": run.env} if settings.get("env") == config.OBJECT else settings


def _labelled_arguments(run: History, texts: dict[str, list[Any]]) -> dict[str, Any]:
    """The environment's arguments. One that holds text is numbered by its place in `texts`, which gains the new."""
    arguments: dict[str, Any] = {}
    for name, value in run.arguments.items():
        key = f"env_args.{name}"
        if needs_label(value) and not config.is_object(value):
            known = texts.setdefault(key, [])
            if value not in known:
                known.append(value)
            arguments[key] = f"value {known.index(value) + 1}"
        else:
            arguments |= {part: x for part, x in run.settings.items() if part == key or part.startswith(f"{key}.")}
    return arguments


def _is_label(name: str, value: Any) -> bool:
    return name.startswith("env_args.") and isinstance(value, str) and value.startswith("value ")


def _differs(name: str, kinds: list[dict[str, Any]]) -> bool:
    family = ("algo", "enforce")
    owners = [[kind.get(key) for key in family] for kind in kinds if name in kind]
    values = [
        kind.get(name)
        for kind in kinds
        if name in kind or name.startswith(_OPTIONAL) or [kind.get(key) for key in family] in owners
    ]
    return any(value != values[0] for value in values)
