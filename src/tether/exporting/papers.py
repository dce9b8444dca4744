"""The evidence that an exported file carries, as data and in words, and what is said where it falls short."""

import warnings
from typing import Any

import tether
from tether.errors import NotMet
from tether.networks import Policy
from tether.runs.screen import escaped
from tether.storage.evidence import Evidence

_NOT_SHOWN = "this policy is not shown to keep its limits"


def _evidence(policy: Policy) -> Evidence:
    return policy.evidence or Evidence()


def as_json(policy: Policy) -> dict[str, Any]:
    own = {"samples": bool(policy.samples), "weights": policy.digest(), "exported_by": tether.__version__}
    return _evidence(policy).as_json() | own


def in_words(policy: Policy) -> list[str]:
    evidence, how = _evidence(policy), "by sampling" if policy.samples else "greedily"
    lines = [f"WARNING: {_NOT_SHOWN}."] * bool(evidence.shortfalls)
    if plant := evidence.environment:
        settings = {**plant.get("arguments", {}), "max_episode_steps": plant.get("max_episode_steps")}
        given = ", ".join(f"{name}={value}" for name, value in settings.items() if value is not None)
        lines.append(f"Environment: {plant.get('name')}{f', with {given}' * bool(given)}")
    if evidence.episodes:
        judged = f"Judged by Tether {evidence.tether} on {evidence.episodes:,} episodes"
        lines.append(f"{judged}, acting {how}. The mean return was {evidence.mean_return:.5g}.")
    else:
        lines.append(f"It acts {how}. No evaluation belongs to these weights and that way of acting.")
    for name, limit in evidence.limits.items():
        verdict = evidence.verdicts.get(name)
        lines.append(f"Limit {name}: {limit['demand']}" + f", of {limit.get('cost')}" * ("cost" in limit))
        lines.append(f"  {verdict.status}. {verdict.message}" if verdict else "  no verdict.")
    return [*lines, f"Exported by Tether {tether.__version__}. Weights: {policy.digest()}"]


def vet(policy: Policy, require_met: bool) -> None:
    """Warns of each limit that is not shown to be met, or refuses."""
    evidence = _evidence(policy)
    details = "".join(f"\n{escaped(line)}" for line in evidence.shortfalls)
    if require_met and not evidence.limits:
        raise NotMet("nothing was written: this policy carries no limits, so none is shown to be met.")
    if require_met and details:
        raise NotMet(f"nothing was written: {_NOT_SHOWN}.{details}")
    if details:
        warnings.warn(f"{_NOT_SHOWN}, and is exported all the same.{details}", stacklevel=4)
