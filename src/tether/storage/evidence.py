"""A policy's evidence: the limits that it was trained for, and what its evaluation showed.

The policy file and every exported file carry the evidence. A verdict on a limit is `met` (proved to hold), `likely`,
`undecided` or `violated`.
"""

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
from tether.envs.costs import Cost
from tether.envs.environment import Environment
from tether.evaluation import comparison
from tether.evaluation.comparison import without_infinities
from tether.evaluation.evaluation import Evaluation
from tether.evaluation.verdict import Status, Verdict
from tether.limits.limit import Limit
from tether.maths.confidence import RISK
from tether.storage import text_arguments
from tether.storage.validation import is_count, is_dict, is_number, is_string, optional, require_entries
from tether.training.plan import Plan


@dataclass(frozen=True)
class ComparisonWithStart:
    """How a policy compared with the controller that its run started from. `name` is that controller's name."""

    name: str
    status: str
    message: str

    @staticmethod
    def read(stored: Mapping[str, Any]) -> "ComparisonWithStart":
        statuses = typing.get_args(comparison.Status)
        require_entries(stored, name=is_string, message=is_string, status=lambda status: status in statuses)
        return ComparisonWithStart(name=stored["name"], status=stored["status"], message=stored["message"])

    def as_json(self) -> dict[str, str]:
        return {"name": self.name, "status": self.status, "message": self.message}


@dataclass(frozen=True)
class Evidence:
    """What is known about how well a policy keeps its limits.

    Attributes:
        limits: Describes each limit, by its name. The entry "demand" states the limit in words.
        environment: The environment's name, arguments, simulator and time limit. Text arguments are hidden, because
            they may be passwords.
        tether: The version of Tether that evaluated the policy.
        episodes: The number of episodes in the evaluation. With 0, the policy was not evaluated and has no verdicts.
        mean_return: The mean return of those episodes.
        verdicts: The verdict on each limit, by its name.
        comparison: How the policy compared with the controller that its run started from, if there was one.
        risk: The chance of a false `met` that the test was allowed. An evaluation that continues the test keeps to it.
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
        """Return the evidence of a policy that has not been evaluated yet."""
        return Evidence(
            limits={
                limit.name: _describe_limit(limit, cost)
                for limit, cost in zip(plan.limits, environment.costs, strict=True)
            },
            environment=_describe_environment(plan, environment),
        )

    def with_evaluation(self, evaluation: Evaluation | None) -> "Evidence":
        """Return the evidence with the results of this evaluation in place of its own. None removes the results."""
        if evaluation is None:
            return dataclasses.replace(self, episodes=0, mean_return=None, verdicts={}, comparison=None)
        with_start = None
        if evaluation.against:
            against = evaluation.against
            with_start = ComparisonWithStart(name=against.name, status=against.status, message=against.message)
        return Evidence(
            limits=self.limits,
            environment=self.environment,
            tether=tether.__version__,
            episodes=len(evaluation.returns),
            mean_return=evaluation.mean_return,
            verdicts=dict(evaluation.verdicts),
            comparison=with_start,
            risk=evaluation.risk,
        )

    def as_json(self) -> dict[str, Any]:
        entries = {
            "limits": self.limits,
            "environment": self.environment,
            "tether": self.tether,
            "episodes": self.episodes,
            "mean_return": self.mean_return,
            "verdicts": {name: dataclasses.asdict(verdict) for name, verdict in self.verdicts.items()},
            "risk": self.risk,
            "comparison": self.comparison.as_json() if self.comparison else None,
        }
        return without_infinities(entries)

    @staticmethod
    def read(stored: Mapping[str, Any]) -> "Evidence":
        """Invert `as_json`. Damaged data raises ValueError or the like, so call this under `reporting_damage`."""
        require_entries(stored, episodes=is_count, mean_return=optional(is_number))
        limits = {name: {**limit, "demand": str(limit["demand"])} for name, limit in stored["limits"].items()}
        verdicts = verdicts_of(stored["verdicts"])
        for name, verdict in verdicts.items():
            if verdict.status not in typing.get_args(Status) or name not in limits:
                raise ValueError(f"its verdict on {name!r:.60} is not one")
        require_entries(
            stored["environment"], arguments=is_dict, max_episode_steps=optional(is_count), guard=optional(is_dict)
        )
        require_entries(
            stored,
            mean_return=lambda mean: (mean is None) == (stored["episodes"] == 0),
            risk=optional(lambda risk: is_number(risk) and 0 < risk <= RISK),
        )
        # This raises ValueError if there is a NaN or an infinity anywhere, which could not be exported.
        json.dumps(stored, allow_nan=False)

        environment = dict(stored["environment"])
        # Evidence without this entry is from a policy file of version 2, which did not withhold text arguments.
        if "comparison" not in stored:
            environment["arguments"] = {
                name: text_arguments.shown_from_version_2(value, name)
                for name, value in environment["arguments"].items()
            }
        return Evidence(
            limits=limits,
            environment=environment,
            tether=str(stored["tether"]),
            episodes=stored["episodes"],
            mean_return=stored["mean_return"],
            verdicts=verdicts,
            comparison=ComparisonWithStart.read(stored["comparison"]) if stored.get("comparison") else None,
            risk=stored.get("risk") or RISK,
        )

    @property
    def claims(self) -> list[Any]:
        """What the evaluation tests: the time limit, and each limit with its cost.

        The user may edit a run's settings, so stored results are reused only if they have the same claims.
        """
        claims: list[Any] = [self.environment.get("max_episode_steps")]
        for name, limit in self.limits.items():
            # A function's name is left out, because `ledger.py` tells functions apart by their code.
            cost = re.sub(r"^your function .*", "a function", str(limit.get("cost")))
            cost_without_spaces = "".join(cost.split())
            claims.append([name, limit["demand"], cost_without_spaces])
        if "track" in self.environment:
            claims.append(self.environment["track"])
        if "guard" in self.environment:
            claims.append(self.environment["guard"])
        return claims

    @property
    def is_worse(self) -> bool:
        """Whether the policy was shown to be worse than the controller that its run started from."""
        return self.comparison is not None and self.comparison.status == "worse"

    @property
    def shortfalls(self) -> list[str]:
        """A line of text for each limit that is not shown to be met."""
        lines = [str(verdict) for verdict in self.verdicts.values() if verdict.status != "met"]
        for name, limit in self.limits.items():
            if name not in self.verdicts:
                lines.append(
                    f"{name}: no verdict belongs to these weights and this way of acting. "
                    f"The limit is {limit['demand']}."
                )
        return lines


def verdicts_of(stored: Mapping[str, Any]) -> dict[str, Verdict]:
    """Read stored verdicts of any version, by the name of their limit."""
    return {name: Verdict(**with_infinite_bounds(migrated_verdict(verdict))) for name, verdict in stored.items()}


def with_infinite_bounds(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Restore the infinite bounds of a confidence interval, which JSON stores as null."""
    entries = dict(stored)
    if entries["lower"] is None:
        entries["lower"] = -math.inf
    if entries["upper"] is None:
        entries["upper"] = math.inf
    return entries


def migrated_verdict(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Lower an old `met` on a mean cost to `likely`.

    Before verdicts had a `worst_case` entry, such a `met` rested on a guess of how large a cost can be. A limit on the
    chance of a breach needed no guess. Nor did a limit of zero, for which no cost was ever seen.
    """
    is_old_met = "worst_case" not in stored and stored["status"] == "met"
    is_on_chance = stored.get("chance") is not None
    is_all_zero = not any(stored.get(key) for key in ("at_most", "at_least", "mean", "worst"))
    if not is_old_met or is_on_chance or is_all_zero:
        return dict(stored)
    message = f"{stored.get('message')} An earlier Tether called this met, but without a worst case it is no proof."
    return {**stored, "status": "likely", "message": message}


def _describe_limit(limit: Limit, cost: Cost) -> dict[str, Any]:
    bounds = {key: getattr(limit, key) for key in ("at_most", "at_least", "chance", "per", "of", "worst_case")}
    return {"demand": limit.demand, **bounds, "cost": str(cost)}


def _describe_environment(plan: Plan, environment: Environment) -> dict[str, Any]:
    name = environment.name
    arguments = plan.env_args
    max_episode_steps = environment.step_limit
    if not isinstance(plan.env, str):
        # The name of an object or a function says little, so describe the environment that it made.
        instance = text_arguments.first_instance(environment)
        spec = text_arguments.spec_of(environment)
        if spec:
            name = spec.id
            max_episode_steps = max_episode_steps or spec.max_episode_steps
        else:
            name = type(getattr(instance, "unwrapped", instance)).__name__
        arguments = _without_registered_texts(text_arguments.arguments_of(environment), name)
    description = {
        "name": name,
        "arguments": {str(key): text_arguments.shown(value, key) for key, value in arguments.items()},
        "simulator": plan.options.simulator,
        "max_episode_steps": None if max_episode_steps is None else int(max_episode_steps),
    }
    if environment.guard:
        conditions = {"when": plan.network.guard, "until": plan.network.guard_until}
        description["guard"] = conditions | {"fallback": environment.guard.fallback_name}
    return description | {"track": dict(plan.network.track)} if plan.network.track else description


def _without_registered_texts(arguments: dict[str, Any], env_id: str) -> dict[str, Any]:
    """Leave out the text arguments that the environment's registration supplies. Nobody needs to give those again."""
    registered = gymnasium.registry[env_id].kwargs if env_id in gymnasium.registry else {}
    return {key: value for key, value in arguments.items() if not (type(value) is str and registered.get(key) == value)}
