"""Keeps evenly spaced policies from a run, as candidates for checkpoint selection.

The one that looked best in training is kept too. It is not trusted alone, because near a limit it is often just the one
whose costs were luckiest.
"""

from typing import NamedTuple

import numpy as np

from tether.policy.controller import Controller
from tether.training.metrics import RunningEstimates

# The run is divided into this many equal periods. The last policy of each of the latest periods is kept.
_PERIODS = 20
_KEPT_PERIODS = 10


class Candidate(NamedTuple):
    """A policy from some point in training, with the running estimates of that time."""

    violation: float  # how far its costs were beyond their training targets, summed over the limits
    reward: float  # its estimated return
    steps: int  # the training steps that had been made by then
    controller: Controller

    @staticmethod
    def of(controller: Controller, estimates: RunningEstimates, steps: int) -> "Candidate":
        violation = float(np.maximum(estimates.violations, 0).sum())
        return Candidate(violation=violation, reward=float(estimates.reward), steps=steps, controller=controller)


def with_candidate(candidates: list[Candidate], newest: Candidate, budget: int, *, by_return: bool) -> list[Candidate]:
    """Add the newest policy of a run that has a `budget` of steps.

    The first candidate is the best by the estimates of training, and is returned to the user if there is no selection.
    It is the nearest to its training targets. A tie goes to the higher return if `by_return`, and else to the newer.
    The candidates after it are the evenly spaced ones, the newest first.
    """

    def rank(candidate: Candidate) -> tuple[float, float]:
        return candidate.violation, -candidate.reward if by_return else 0

    def period_of(candidate: Candidate) -> int:
        return min(candidate.steps * _PERIODS // budget, _PERIODS - 1)

    best = min([newest, *candidates[:1]], key=rank)
    earlier = [candidate for candidate in candidates[1:] if period_of(candidate) != period_of(newest)]
    return [best, newest, *earlier[: _KEPT_PERIODS - 1]]
