"""What a policy was asked to keep to, and what its evaluation showed. Every file that is shipped carries it."""

import dataclasses
import json
import math
import re
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import gymnasium

import tether
from tether.envs.environment import Environment
from tether.evaluation import comparison
from tether.evaluation.comparison import finite
from tether.evaluation.evaluation import Evaluation
from tether.evaluation.verdict import Status, Verdict
from tether.limits.limit import Limit
from tether.maths.confidence import RISK
from tether.storage import text_arguments
from tether.storage.files import is_count, is_number, require_entries
from tether.training.plan import Plan


def bounded(entries: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has null for an infinite bound."""
    return {**entries, **{k: x for k, x in {"lower": -math.inf, "upper": math.inf}.items() if entries[k] is None}}


def migrated_verdict(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A verdict without a `worst_case` entry is from when `met` on a mean rested on a guess. That is `likely` now."""
    on_never = not (stored.get("at_most") or stored.get("at_least") or stored.get("mean") or stored.get("worst"))
    if "worst_case" in stored or stored["status"] != "met" or stored.get("chance") is not None or on_never:
        return dict(stored)
    message = f"{stored.get('message')} An earlier Tether called this met, but without a worst case it is no proof."
    return {**stored, "status": "likely", "message": message}


def verdicts_of(table: Mapping[str, Any]) -> dict[str, Verdict]:
    return {name: Verdict(**bounded(migrated_verdict(verdict))) for name, verdict in table.items()}


def stated(limit: Limit) -> dict[str, Any]:
    bounds = {key: getattr(limit, key) for key in ("at_most", "at_least", "chance", "per", "of", "worst_case")}
    return {"demand": limit.demand, **bounds, "cost": str(limit.as_cost())}


def _without_registered(arguments: dict[str, Any], name: str) -> dict[str, Any]:
    """Leaves out the texts that the environment's id supplies, since nobody needs to give those again."""
    registered = gymnasium.registry[name].kwargs if name in gymnasium.registry else {}
    return {key: value for key, value in arguments.items() if not (type(value) is str and registered.get(key) == value)}


def _plant(plan: Plan, environment: Environment) -> dict[str, Any]:
    """An object or a function says little by its own name, so it is known by what it made."""
    name, arguments, cap = environment.name, plan.env_args, environment.cap
    if not isinstance(plan.env, str):
        made = environment.made[0] if isinstance(environment.made, tuple) else environment.made
        spec = text_arguments.spec_of(environment)
        name = spec.id if spec else type(getattr(made, "unwrapped", made)).__name__
        cap = cap or (spec.max_episode_steps if spec else None)
        arguments = _without_registered(text_arguments.arguments_of(environment), name)
    return {
        "name": name,
        "arguments": {str(key): text_arguments.shown(value, key) for key, value in arguments.items()},
        "simulator": plan.options.simulator,
        "max_episode_steps": cap and int(cap),
    }


@dataclass(frozen=True)
class ComparisonWithStart:
    """How a policy did against the controller called `name`, which its run started from."""

    name: str
    status: str
    message: str

    @staticmethod
    def read(stored: Mapping[str, Any]) -> "ComparisonWithStart":
        statuses = typing.get_args(comparison.Status)
        require_entries(stored, name=_is_string, message=_is_string, status=lambda status: status in statuses)
        return ComparisonWithStart(stored["name"], stored["status"], stored["message"])


def _is_string(value: Any) -> bool:
    return isinstance(value, str)


@dataclass(frozen=True)
class Evidence:
    """With no `episodes` the policy has not been judged, and has no verdicts.

    `risk` is the chance of a false `met` that its test was allowed. An evaluation that continues the test keeps to it.
    """

    limits: dict[str, dict[str, Any]] = field(default_factory=dict)
    environment: dict[str, Any] = field(default_factory=dict)
    tether: str = tether.__version__
    episodes: int = 0
    mean_return: float | None = None
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    comparison: ComparisonWithStart | None = None
    risk: float = RISK

    @staticmethod
    def of(plan: Plan, environment: Environment) -> "Evidence":
        return Evidence({limit.name: stated(limit) for limit in plan.limits}, _plant(plan, environment))

    def judged(self, evaluation: Evaluation | None) -> "Evidence":
        """By that evaluation alone, or by none."""
        if evaluation is None:
            return dataclasses.replace(self, episodes=0, mean_return=None, verdicts={}, comparison=None)
        found = len(evaluation.returns), evaluation.mean_return, dict(evaluation.verdicts)
        against = evaluation.against
        compared = ComparisonWithStart(against.name, against.status, against.message) if against else None
        return Evidence(self.limits, self.environment, tether.__version__, *found, compared, evaluation.risk)

    def as_json(self) -> dict[str, Any]:
        compared = self.comparison
        entries = {
            "limits": self.limits,
            "environment": self.environment,
            "tether": self.tether,
            "episodes": self.episodes,
            "mean_return": self.mean_return,
            "verdicts": {name: dataclasses.asdict(verdict) for name, verdict in self.verdicts.items()},
            "risk": self.risk,
            "comparison": compared and {"name": compared.name, "status": compared.status, "message": compared.message},
        }
        return finite(entries)

    @staticmethod
    def read(stored: Mapping[str, Any]) -> "Evidence":
        """Raises ValueError and the like for what no run wrote."""
        require_entries(stored, episodes=is_count, mean_return=lambda x: x is None or is_number(x))
        limits = {name: {**limit, "demand": str(limit["demand"])} for name, limit in stored["limits"].items()}
        verdicts = verdicts_of(stored["verdicts"])
        for name, verdict in verdicts.items():
            if verdict.status not in typing.get_args(Status) or name not in limits:
                raise ValueError(f"its verdict on {name!r:.60} is not one")
        require_entries(stored["environment"], arguments=lambda x: isinstance(x, dict))
        require_entries(stored["environment"], max_episode_steps=lambda x: x is None or is_count(x))
        require_entries(stored, mean_return=lambda x: (x is None) == (stored["episodes"] == 0))
        require_entries(stored, risk=lambda x: x is None or (is_number(x) and 0 < x <= RISK))
        json.dumps(stored, allow_nan=False)
        environment = dict(stored["environment"])
        # Evidence without this entry is from a policy file of version 2, and holds the text of its arguments.
        if "comparison" not in stored:
            arguments = environment["arguments"].items()
            environment["arguments"] = {name: text_arguments.shown_again(value, name) for name, value in arguments}
        compared = ComparisonWithStart.read(stored["comparison"]) if stored.get("comparison") else None
        found = stored["episodes"], stored["mean_return"], verdicts, compared
        return Evidence(limits, environment, str(stored["tether"]), *found, stored.get("risk") or RISK)

    @property
    def claims(self) -> list[Any]:
        """What was to be tested: each limit with its cost, and the time limit. A run's settings file may be edited."""
        claims: list[Any] = [self.environment.get("max_episode_steps")]
        for name, limit in self.limits.items():
            # The ledger tells one function from another, whatever their names.
            cost = re.sub(r"^your function .*", "a function", str(limit.get("cost")))
            claims.append([name, limit["demand"], "".join(cost.split())])
        return claims

    @property
    def is_worse(self) -> bool:
        """Than the controller that it started from."""
        return self.comparison is not None and self.comparison.status == "worse"

    @property
    def shortfalls(self) -> list[str]:
        """A line for each limit that is not shown to be met."""
        lines = [str(verdict) for verdict in self.verdicts.values() if verdict.status != "met"]
        unjudged = [(name, limit) for name, limit in self.limits.items() if name not in self.verdicts]
        words = "no verdict belongs to these weights and this way of acting"
        return lines + [f"{name}: {words}. The limit is {limit['demand']}." for name, limit in unjudged]
