"""Keeps the few policies that looked best during training, as candidates for checkpoint selection.

The list of candidates has a fixed number of slots. Each slot holds the policy with the highest return among those
whose estimated costs were far enough below their training targets: `violation + depth * margin <= 0` for every limit,
where the depth is the slot's own. If there has been no such policy, the slot holds the one that came closest.

The violation is how far a cost is beyond its target. The margin is a safety distance in the same units, which for a
limit on a mean is the distance from the target to the limit.
"""

import math
from typing import NamedTuple

import numpy as np

from tether.policy.controller import Controller
from tether.training.metrics import RunningEstimates

# The policy that looks best at the target is often one whose costs were lucky, so the slots ask for several depths.
# The policy in the first slot is returned to the user if no candidate can be validated.
_SLOT_DEPTHS = (1.0, 0.0, 0.5, 1.5, 0.0, 3.0, 1.0)
# One lucky dip in the costs would fill every slot with the same policy. So all slots but the first take turns to accept
# a policy, and each turn lasts this fraction of the run.
_TURN_FRACTION = 0.015
# A policy that is driven to its target is seldom far below it, so the deep slots may go to early and poor policies.
# Training also sees too few episodes to tell which late policy is within its limits. So a run with limits has this many
# more slots, which hold the best policy of each of the latest periods.
_PERIOD_SLOTS = 5
# Each of those periods lasts this fraction of the run.
_PERIOD_FRACTION = 0.08
# A search keeps a policy from each of this many equal parts of the run.
_PARTS = 6


class Candidate(NamedTuple):
    """A policy from some point in training, with the running estimates of that time."""

    violation: float  # how far its costs were above what its slot asks for, summed over the limits
    reward: float  # its estimated return
    steps: int  # the training steps that had been made by then
    controller: Controller


def update_candidates(
    candidates: list[Candidate], controller: Controller, estimates: RunningEstimates, steps: int, budget: int
) -> list[Candidate]:
    """Offer a policy to the slots that are open once `steps` of the run's `budget` of steps have been made."""
    has_limits = len(estimates.violations) > 0
    depths = list(_SLOT_DEPTHS)
    if has_limits:
        depths += [_SLOT_DEPTHS[0]] * _PERIOD_SLOTS

    def candidate_for(slot: int) -> Candidate:
        excess = np.maximum(estimates.violations + depths[slot] * estimates.margins, 0)
        return Candidate(
            violation=float(excess.sum()), reward=float(estimates.reward), steps=steps, controller=controller
        )

    # A policy whose costs are still unknown must not be taken for a safe one.
    if not math.isfinite(candidate_for(0).violation):
        return candidates

    empty_slots = range(len(candidates), len(depths))
    candidates = candidates + [candidate_for(slot) for slot in empty_slots]

    turn = int(steps / budget / _TURN_FRACTION)
    open_slots = [0, 1 + turn % (len(_SLOT_DEPTHS) - 1)]
    if has_limits:
        period = _period_at(steps, budget)
        period_slot = len(_SLOT_DEPTHS) + period % _PERIOD_SLOTS
        if _period_at(candidates[period_slot].steps, budget) != period:
            # The slot still holds a policy of an earlier period, which is replaced however good it was.
            candidates[period_slot] = candidate_for(period_slot)
        open_slots.append(period_slot)

    for slot in open_slots:
        candidates[slot] = min(candidate_for(slot), candidates[slot], key=_rank)
    return candidates


def evenly_spaced(candidates: list[Candidate], newest: Candidate, budget: int) -> list[Candidate]:
    """The candidates of a search, whose returns are from different seeds and so cannot be compared.

    The first is the newest policy that looked inside the limits, or else the one that came closest. After it comes the
    newest policy of each part of the run, the latest part first.
    """
    if not candidates:
        return [newest, newest]
    fallback, *by_part = candidates
    if by_part[0].steps * _PARTS // budget == min(newest.steps * _PARTS // budget, _PARTS - 1):
        del by_part[0]
    return [newest if newest.violation <= fallback.violation else fallback, newest, *by_part[:_PARTS]]


def _period_at(steps: int, budget: int) -> int:
    return int(steps / budget / _PERIOD_FRACTION)


def _rank(candidate: Candidate) -> tuple[float, float]:
    return candidate.violation, -candidate.reward
