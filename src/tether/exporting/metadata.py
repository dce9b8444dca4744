"""The evidence that an exported file carries: the policy's environment, its limits and its verdicts."""

from typing import Any, NamedTuple

import tether
from tether.policy.policy import Policy
from tether.storage.evidence import Evidence

LIMITS_NOT_SHOWN = "this policy is not shown to keep its limits"


class Metadata(NamedTuple):
    """The evidence about a policy, in one form for people and in another for programs."""

    lines: list[str]  # the opening comment of a C file, or the doc string of an ONNX model
    as_json: dict[str, Any]

    @staticmethod
    def of(policy: Policy, evidence: Evidence, plant_check: str | None = None) -> "Metadata":
        """`plant_check` is a sentence on whether the plant was still unchanged at the time of the export."""
        lines = [
            *_warning_lines(evidence),
            *_environment_lines(evidence),
            _evaluation_line(policy, evidence),
            *_limit_lines(evidence),
        ]
        if evidence.comparison:
            lines.append(f"Comparison: {evidence.comparison.status}. {evidence.comparison.message}")
        if plant_check:
            lines.append(plant_check)
        lines.append(f"Exported by Tether {tether.__version__}. Weights: {policy.digest()}")

        about_the_export = {
            "samples": bool(policy.samples),
            "time_step": policy.spaces.time_step,
            "time_unit": policy.spaces.time_unit,
            "weights": policy.digest(),
            "exported_by": tether.__version__,
            "plant_check": plant_check,
        }
        return Metadata(lines=lines, as_json=evidence.as_json() | about_the_export)


def _warning_lines(evidence: Evidence) -> list[str]:
    lines = []
    if evidence.shortfalls:
        lines.append(f"WARNING: {LIMITS_NOT_SHOWN}.")
    if evidence.is_worse:
        lines.append("WARNING: this policy is worse than the controller that it started from.")
    return lines


def _environment_lines(evidence: Evidence) -> list[str]:
    environment = evidence.environment
    if not environment:
        return []
    line = f"Environment: {environment.get('name')}"
    settings = {**environment.get("arguments", {}), "max_episode_steps": environment.get("max_episode_steps")}
    assignments = [f"{name}={value}" for name, value in settings.items() if value is not None]
    if assignments:
        line += f", with {', '.join(assignments)}"
    guard = environment.get("guard")
    if not guard:
        return [line]
    until = f", until {guard.get('until')}" if guard.get("until") else ""
    return [line, f"Guard: it hands over to {guard.get('fallback')} when {guard.get('when')}{until}."]


def _evaluation_line(policy: Policy, evidence: Evidence) -> str:
    manner = "by sampling" if policy.samples else "deterministically"
    if not evidence.episodes:
        return f"This policy acts {manner}. No evaluation belongs to these weights and that way of acting."
    return (
        f"Evaluated by Tether {evidence.tether} on {evidence.episodes:,} episodes, acting {manner}. "
        f"The mean return was {evidence.mean_return:.5g}."
    )


def _limit_lines(evidence: Evidence) -> list[str]:
    """A line that states each limit, and an indented line with its verdict."""
    lines = []
    for name, limit in evidence.limits.items():
        statement = f"Limit {name}: {limit['demand']}"
        if "cost" in limit:
            statement += f", of {limit['cost']}"
        lines.append(statement)
        verdict = evidence.verdicts.get(name)
        lines.append(f"  {verdict.status}. {verdict.message}" if verdict else "  no verdict.")
    return lines
