"""Divides one risk of a false claim among all the claims of a study, which may be extended any number of times.

A share is a fraction of that risk. A claim is a `met` verdict, or a finding that tuned settings beat the defaults.
"""

import math
from collections.abc import Sequence

from tether.evaluation.schedule import risk_of
from tether.evaluation.verdict import fewest_episodes
from tether.limits.limit import Limit
from tether.maths.confidence import RISK
from tether.storage.study_file import StudyFile
from tether.training.plan import Plan

# The claims that were planned at the start get this part of the risk. The rest is kept for claims that are added later.
_PLANNED_PART = 0.8
# The verdicts on the best run get this part, because that run is the one to be shipped. The other runs share the rest.
_BEST_RUN_PART = 0.5


def share(index: int, planned: int = 1) -> float:
    """The share of the claim with this index, from 0. However many claims there are, the shares sum to at most 1."""
    if index < planned:
        return _PLANNED_PART / planned
    # Summed over every index from `planned` on, 1 / (index * (index + 1)) is 1 / planned.
    return (1 - _PLANNED_PART) * planned / (index * (index + 1))


def share_of_run(file: StudyFile, index: int, limit_count: int) -> float:
    """The share of each verdict of the run with this index."""
    return (1 - _BEST_RUN_PART) * share(index, file.planned_runs) / max(limit_count, 1)


def share_of_best_run(file: StudyFile, limit_count: int) -> float:
    """The share of each verdict in the best run's next evaluation on fresh episodes. `looks` counts earlier ones."""
    return _BEST_RUN_PART * share(file.looks) / max(limit_count, 1)


def announcement(file: StudyFile, run_count: int, plans: Sequence[Plan]) -> list[str]:
    """Lines that tell the user how many more episodes each verdict needs in a study of `run_count` runs."""
    if not any(plan.limits for plan in plans):
        return []
    lines = [
        "the study's verdicts share one 5% risk of a false `met`, so each takes more episodes than in a run alone."
    ]
    for plan in plans:
        run_risk = share_of_run(file, run_count - 1, len(plan.limits)) * risk_of(0)
        best_run_risk = share_of_best_run(file, len(plan.limits)) * RISK
        for limit in plan.limits:
            lines.append(_describe_episodes_needed(limit, run_risk, best_run_risk, plan.options.eval_episodes))
    return list(dict.fromkeys(lines))


def _describe_episodes_needed(limit: Limit, run_risk: float, best_run_risk: float, requested: int | None) -> str:
    if not limit.on_event:
        # The betting test of a mean needs episodes roughly in proportion to the logarithm of 1 / risk.
        factor = math.log(run_risk) / math.log(RISK)
        return f'limit "{limit.name}": a proof takes about {factor:.1f} times the episodes, and `likely` no more.'
    needed = fewest_episodes(limit, run_risk)
    message = (
        f'limit "{limit.name}": `met` takes {needed:,} episodes or more in place of {fewest_episodes(limit, RISK):,}, '
        f"and {fewest_episodes(limit, best_run_risk):,} when the best run is evaluated again."
    )
    if requested and requested < needed:
        message += f" The {requested:,} that were asked for are too few for a run's own verdict."
    return message
