"""Sorts runs into groups that differ only by seed, and finds what tells the groups apart."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tether.report import wording
from tether.report.history import History
from tether.report.scores import Aggregate, aggregate
from tether.storage import config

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

    @cached_property
    def aggregate(self) -> Aggregate:
        return aggregate([run.evaluation["mean_return"] for run in self.scored])

    @property
    def verdicts(self) -> dict[str, dict[str, int]]:
        """For each limit, how many seeds had each status."""
        counts = {
            name: Counter(run.verdicts.get(name, {}).get("status") for run in self.scored)
            for name in self.runs[0].limits
        }
        return {name: {s: count[s] for s in ("met", "undecided", "violated")} for name, count in counts.items()}

    @property
    def cautions(self) -> list[str]:
        found = [self.aggregate.caution] if self.aggregate.caution else []
        for run in self.runs:
            if run not in self.scored:
                why = f"has no final evaluation ({run.state})" if run.score is None else "repeats a seed"
                found.append(f"{run.path} {why}, so it is not counted.")
        if len(self.runs) > 1 and config.OBJECT in self.runs[0].settings.values():
            found.append("These runs were given Python objects, which are taken to be the same in each.")
        return found


def grouped(runs: Sequence[History]) -> list[Group]:
    """In the order in which each first appears."""
    kinds: list[dict[str, Any]] = []
    members: list[list[History]] = []
    for run in runs:
        kind = _deciding(run)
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
    settings = {name: value for name, value in run.settings.items() if name not in _IGNORED}
    # The summary knows an object's name, where the settings do not.
    return settings | {"env": run.env} if settings.get("env") == config.OBJECT else settings


def _differs(name: str, kinds: list[dict[str, Any]]) -> bool:
    family = ("algo", "enforce")
    owners = [[kind.get(key) for key in family] for kind in kinds if name in kind]
    values = [
        kind.get(name)
        for kind in kinds
        if name in kind or name.startswith(_OPTIONAL) or [kind.get(key) for key in family] in owners
    ]
    return any(value != values[0] for value in values)
