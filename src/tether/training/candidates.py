"""Keeps the few policies from a run under limits that looked best while they trained."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tether.limits.limit import Limit
from tether.networks.actor import Controller
from tether.training.metrics import Standing

KEPT = 4
# Neighbours in time are nearly the same policy, so each such share of the run gets one place at most.
_STRETCHES = 25


class Candidate(NamedTuple):
    violation: float
    reward: float
    stretch: int
    steps: int
    controller: Controller

    @property
    def rank(self) -> tuple[float, float]:
        return self.violation, -self.reward


def violation(costs: Any, bounds: Any, limits: Sequence[Limit]) -> float:
    """The sum of the excesses, each as a share of its limit. An unknown cost is never safe."""
    total = float((np.maximum(np.asarray(costs) - bounds, 0) / [limit.scale for limit in limits]).sum())
    return math.inf if math.isnan(total) else total


def consider(
    kept: list[Candidate], controller: Controller, standing: Standing, limits: Sequence[Limit], steps: int, budget: int
) -> list[Candidate]:
    """The best first."""
    over = violation(standing.costs, standing.aims, limits)
    if math.isinf(over):
        return kept
    new = Candidate(over, float(standing.reward), steps * _STRETCHES // budget, steps, controller)
    best: dict[int, Candidate] = {}
    for candidate in sorted([new, *kept], key=lambda candidate: candidate.rank):
        best.setdefault(candidate.stretch, candidate)
    return list(best.values())[:KEPT]
