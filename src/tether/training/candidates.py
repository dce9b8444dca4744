"""Keeps the few policies that looked best while they trained."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tether.limits.limit import Limit
from tether.networks.actor import Controller
from tether.training.metrics import Standing

# The best-looking policy at the aim is often one whose costs were lucky. So one is kept for each of these depths
# inside the aim, in units of the aim's own distance from the limit. The first is shipped if none can be checked.
_DEPTHS = (1.0, 0.0, 0.5, 1.5, 0.0, 3.0, 1.0)
# One lucky dip would fill every place with the same policy. So all but the first take turns, each this share of a run.
_TURN = 0.015


class Candidate(NamedTuple):
    violation: float
    reward: float
    steps: int
    controller: Controller


def violation(costs: Any, bounds: Any, limits: Sequence[Limit]) -> float:
    """The sum of the excesses, each as a share of its limit. An unknown cost is never safe."""
    total = float((np.maximum(np.asarray(costs) - bounds, 0) / [limit.scale for limit in limits]).sum())
    return math.inf if math.isnan(total) else total


def consider(
    kept: list[Candidate], controller: Controller, standing: Standing, limits: Sequence[Limit], steps: int, budget: int
) -> list[Candidate]:
    """One for each depth: the highest reward among those inside it, or else the least violation."""
    margins = np.array([limit.at_most for limit in limits]) - standing.aims

    def at(place: int) -> Candidate:
        over = violation(standing.wary_costs, standing.aims - _DEPTHS[place] * margins, limits)
        return Candidate(over, float(standing.reward), steps, controller)

    if math.isinf(at(0).violation):
        return kept
    kept = [*kept, *map(at, range(len(kept), len(_DEPTHS)))]
    for place in 0, 1 + int(steps / budget / _TURN) % (len(_DEPTHS) - 1):
        kept[place] = min(at(place), kept[place], key=lambda x: (x.violation, -x.reward))
    return kept
