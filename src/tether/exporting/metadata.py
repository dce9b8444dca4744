"""The evidence that an exported file carries, as data and in words."""

from typing import Any, NamedTuple

import tether
from tether.policy.policy import Policy
from tether.storage.evidence import Evidence

NOT_SHOWN = "this policy is not shown to keep its limits"


class Metadata(NamedTuple):
    lines: list[str]
    as_json: dict[str, Any]

    @staticmethod
    def of(policy: Policy, evidence: Evidence, plant_check: str | None = None) -> "Metadata":
        """`plant_check` says whether the plant was found unchanged at the time of the export."""
        own = {
            "samples": bool(policy.samples),
            "weights": policy.digest(),
            "exported_by": tether.__version__,
            "plant_check": plant_check,
        }
        lines = _in_words(policy, evidence)
        if plant_check:
            lines.append(plant_check)
        lines.append(f"Exported by Tether {tether.__version__}. Weights: {policy.digest()}")
        return Metadata(lines, evidence.as_json() | own)


def _in_words(policy: Policy, evidence: Evidence) -> list[str]:
    lines = []
    if evidence.shortfalls:
        lines.append(f"WARNING: {NOT_SHOWN}.")
    if evidence.is_worse:
        lines.append("WARNING: this policy is worse than the controller that it started from.")
    plant = evidence.environment
    if plant:
        settings = {**plant.get("arguments", {}), "max_episode_steps": plant.get("max_episode_steps")}
        given = ", ".join(f"{name}={value}" for name, value in settings.items() if value is not None)
        lines.append(f"Environment: {plant.get('name')}" + (f", with {given}" if given else ""))
    how = "by sampling" if policy.samples else "greedily"
    if evidence.episodes:
        judged = f"Judged by Tether {evidence.tether} on {evidence.episodes:,} episodes"
        lines.append(f"{judged}, acting {how}. The mean return was {evidence.mean_return:.5g}.")
    else:
        lines.append(f"It acts {how}. No evaluation belongs to these weights and that way of acting.")
    for name, limit in evidence.limits.items():
        verdict = evidence.verdicts.get(name)
        lines.append(f"Limit {name}: {limit['demand']}" + (f", of {limit['cost']}" if "cost" in limit else ""))
        lines.append(f"  {verdict.status}. {verdict.message}" if verdict else "  no verdict.")
    if evidence.comparison:
        lines.append(f"Comparison: {evidence.comparison.status}. {evidence.comparison.message}")
    return lines
