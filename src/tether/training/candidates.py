"""Keeps the few policies that looked best while they trained."""

import math
from typing import NamedTuple

import numpy as np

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


def consider(
    kept: list[Candidate], controller: Controller, standing: Standing, steps: int, budget: int
) -> list[Candidate]:
    """One for each depth: the highest reward among those inside it, or else the least violation."""

    def at(place: int) -> Candidate:
        over = float(np.maximum(standing.violations + _DEPTHS[place] * standing.margins, 0).sum())
        return Candidate(over, float(standing.reward), steps, controller)

    # An unknown cost is never safe.
    if not math.isfinite(at(0).violation):
        return kept
    kept = [*kept, *map(at, range(len(kept), len(_DEPTHS)))]
    for place in 0, 1 + int(steps / budget / _TURN) % (len(_DEPTHS) - 1):
        kept[place] = min(at(place), kept[place], key=lambda x: (x.violation, -x.reward))
    return kept
