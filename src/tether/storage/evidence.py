"""What a policy was asked to keep to, and what its evaluation showed. Every file that is shipped carries it."""

import dataclasses
import math
import reprlib
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import tether
from tether.judging.comparison import finite
from tether.judging.evaluation import Evaluation
from tether.judging.verdict import Status, Verdict
from tether.limits.limit import Limit
from tether.storage.files import is_count, is_number, require_entries
from tether.training.plan import Plan

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 200


def bounded(entries: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has null for an infinite bound."""
    return {**entries, **{k: x for k, x in {"lower": -math.inf, "upper": math.inf}.items() if entries[k] is None}}


def verdicts_of(table: Mapping[str, Any]) -> dict[str, Verdict]:
    return {name: Verdict(**bounded(verdict)) for name, verdict in table.items()}


def stated(limit: Limit) -> dict[str, Any]:
    bounds = {key: getattr(limit, key) for key in ("at_most", "at_least", "chance", "per")}
    return {"demand": limit.demand, **bounds, "cost": str(limit.as_cost())}


def _shown(value: Any) -> Any:
    """An object's own text may hold its address, which would differ from run to run."""
    if value is None or isinstance(value, bool) or is_number(value):
        return value
    named = getattr(value, "__name__", None) or type(value).__name__
    return f"<{named}>" if " at 0x" in (text := _SHORT.repr(value)) else text


@dataclass(frozen=True)
class Evidence:
    """With no `episodes` the policy has not been judged, and has no verdicts."""

    limits: dict[str, dict[str, Any]] = field(default_factory=dict)
    environment: dict[str, Any] = field(default_factory=dict)
    tether: str = tether.__version__
    episodes: int = 0
    mean_return: float | None = None
    verdicts: dict[str, Verdict] = field(default_factory=dict)

    @staticmethod
    def of(plan: Plan, name: str, evaluation: Evaluation | None) -> "Evidence":
        environment = {
            "name": name,
            "arguments": {key: _shown(value) for key, value in plan.env_args.items()},
            "simulator": plan.options.simulator,
            "max_episode_steps": plan.options.max_episode_steps,
        }
        return Evidence({limit.name: stated(limit) for limit in plan.limits}, environment).judged(evaluation)

    def judged(self, evaluation: Evaluation | None) -> "Evidence":
        """By that evaluation alone, or by none."""
        if evaluation is None:
            return dataclasses.replace(self, episodes=0, mean_return=None, verdicts={})
        found = len(evaluation.returns), evaluation.mean_return, dict(evaluation.verdicts)
        return Evidence(self.limits, self.environment, tether.__version__, *found)

    def as_json(self) -> dict[str, Any]:
        return finite(dataclasses.asdict(self))

    @staticmethod
    def read(stored: Mapping[str, Any]) -> "Evidence":
        """Raises ValueError and the like for what no run wrote."""
        require_entries(stored, episodes=is_count, mean_return=lambda x: x is None or is_number(x))
        limits = {name: {**limit, "demand": str(limit["demand"])} for name, limit in stored["limits"].items()}
        verdicts = verdicts_of(stored["verdicts"])
        for name, verdict in verdicts.items():
            if verdict.status not in typing.get_args(Status) or name not in limits:
                raise ValueError(f"its verdict on {name!r:.60} is not one")
        about = dict(stored["environment"]), str(stored["tether"])
        return Evidence(limits, *about, stored["episodes"], stored["mean_return"], verdicts)

    @property
    def shortfalls(self) -> list[str]:
        """A line for each limit that is not shown to be met."""
        lines = [str(verdict) for verdict in self.verdicts.values() if verdict.status != "met"]
        unjudged = [(name, limit) for name, limit in self.limits.items() if name not in self.verdicts]
        words = "no verdict belongs to these weights and this way of acting"
        return lines + [f"{name}: {words}. The limit is {limit['demand']}." for name, limit in unjudged]
