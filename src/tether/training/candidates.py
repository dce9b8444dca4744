"""Keeps the few policies that looked best while they trained."""

import math
from typing import NamedTuple

import numpy as np

from tether.policy.controller import Controller
from tether.training.metrics import RunningEstimates

# The best-looking policy at the aim is often one whose costs were lucky. So one is kept for each of these depths
# inside the aim, in units of the aim's own distance from the limit. The first is shipped if none can be checked.
_DEPTHS = (1.0, 0.0, 0.5, 1.5, 0.0, 3.0, 1.0)
# One lucky dip would fill every place with the same policy. So all but the first take turns, each this share of a run.
_TURN = 0.015
# A policy that is steered to its aim is seldom deep inside it, so those places may go to early and poor ones. And
# training sees too few episodes to tell which late one is inside. So the best of each late stretch is kept too.
_STRETCHES, _STRETCH = 5, 0.08


class Candidate(NamedTuple):
    violation: float
    reward: float
    steps: int
    controller: Controller


def consider(
    kept: list[Candidate], controller: Controller, standing: RunningEstimates, steps: int, budget: int
) -> list[Candidate]:
    """One for each place: the highest reward among those inside its depth, or else the least violation."""
    limited = len(standing.violations) > 0
    depths = _DEPTHS + _DEPTHS[:1] * _STRETCHES * limited

    def at(place: int) -> Candidate:
        over = float(np.maximum(standing.violations + depths[place] * standing.margins, 0).sum())
        return Candidate(over, float(standing.reward), steps, controller)

    def stretch(steps: int) -> int:
        return int(steps / budget / _STRETCH)

    # An unknown cost is never safe.
    if not math.isfinite(at(0).violation):
        return kept
    kept = [*kept, *map(at, range(len(kept), len(depths)))]
    places = [0, 1 + int(steps / budget / _TURN) % (len(_DEPTHS) - 1)]
    if limited:
        places.append(place := len(_DEPTHS) + stretch(steps) % _STRETCHES)
        kept[place] = kept[place] if stretch(kept[place].steps) == stretch(steps) else at(place)
    for place in places:
        kept[place] = min(at(place), kept[place], key=lambda x: (x.violation, -x.reward))
    return kept
