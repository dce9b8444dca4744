"""Decides from fresh seeds whether the winner of a search beats the defaults.

The claim is that the winner does better on most seeds. A sign test shows that, whatever the distribution of returns.
A winner that is usually ahead may still lose on average through rare collapses, so its mean gain is checked too.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import stats

from tether.report import scores
from tether.studies import evidence
from tether.studies.evidence import BySeed

# A collapse that hits one seed in ten is missing from this many in 0.9 ** 30 = 4.2% of searches.
USUAL_SEEDS = 30
# With fewer, winning on every seed is no rarer than 1 in 16 by luck.
FEWEST_SEEDS = 5
# The winner goes on to the other seeds only if it wins this share of the first quarter.
_PROMISING_SHARE = 2 / 3
# Two settings that are as good at keeping the limits may differ by chance in this share of their runs.
_TOLERATED_SHARE = 0.1


class Outcome(NamedTuple):
    better: bool
    words: str


def first_round(seeds: int) -> int:
    """How many seeds are tried before the rest. Stopping after them can only make a false win rarer."""
    return min(seeds, max(FEWEST_SEEDS, seeds // 4))


def is_promising(tuned: BySeed, defaults: BySeed) -> bool:
    return len(_seeds_won(tuned, defaults)) >= _PROMISING_SHARE * len(defaults)


def outcome(tuned: BySeed, defaults: BySeed, risk: float) -> Outcome:
    """`risk` is the chance of a false win that this test may take."""
    if not defaults or defaults.keys() - tuned.keys():
        return _no_win("too many runs failed")
    tuned = {seed: tuned[seed] for seed in defaults}
    count = len(defaults)
    won = _seeds_won(tuned, defaults)
    gains = evidence.gains(tuned, defaults)
    record = f"did better on {len(won)} of {count} fresh seeds"
    if _keeps_limits_less(tuned, defaults):
        return _no_win("on fresh seeds, the best trial kept to the limits less often")
    if _chance_by_luck(count, count) > risk:
        needed = math.ceil(-math.log2(risk))
        return _no_win(f"the best trial {record}, and it takes at least {needed} seeds to rule out luck")
    if _chance_by_luck(len(won), count) > risk:
        return _no_win(f"the best trial {record}, which may be luck")

    gain = f"The gain in return has a {scores.median_in_words(list(gains.values()))}."
    rescued = [seed for seed in won if evidence.is_violated(defaults[seed])]
    if _chance_by_luck(len(rescued), count) <= risk:
        words = "The tuned settings keep the limits on most seeds, where the defaults break them"
        return Outcome(True, f"{words}: they did on {len(rescued)} of {count} fresh seeds. {gain}")
    # A return that was earned by breaking a limit is nothing to compare with.
    fair_gains = [gains[seed] for seed in gains if not evidence.is_violated(defaults[seed])]
    if not _mean_is_positive(fair_gains, risk):
        return _no_win(f"the best trial {record}, but it varies so much that its mean may be no higher")
    return Outcome(True, f"The tuned settings beat the defaults on most seeds: they {record}. {gain}")


def _no_win(reason: str) -> Outcome:
    return Outcome(False, f"Nothing was shown to beat the defaults: {reason}.")


def _seeds_won(tuned: BySeed, defaults: BySeed) -> list[int]:
    """The limits come first, and then the return."""
    won = []
    for seed, gain in evidence.gains(tuned, defaults).items():
        if evidence.is_violated(defaults[seed]):
            wins = evidence.is_inside(tuned[seed])
        elif evidence.is_inside(defaults[seed]):
            wins = evidence.is_inside(tuned[seed]) and gain > 0
        else:
            wins = not evidence.is_violated(tuned[seed]) and gain > 0
        if wins:
            won.append(seed)
    return won


def _keeps_limits_less(tuned: BySeed, defaults: BySeed) -> bool:
    more_violated = sum(map(evidence.is_violated, tuned.values())) - sum(map(evidence.is_violated, defaults.values()))
    fewer_inside = sum(map(evidence.is_inside, defaults.values())) - sum(map(evidence.is_inside, tuned.values()))
    return more_violated > 0 or fewer_inside > _TOLERATED_SHARE * len(defaults)


def _chance_by_luck(wins: int, count: int) -> float:
    """Of so many wins or more, for settings that win on half of all seeds."""
    return float(stats.binom.sf(wins - 1, count, 0.5))


def _mean_is_positive(gains: list[float], risk: float) -> bool:
    """By Student's interval. The worst seed counts twice, since a few seeds understate how often a run collapses."""
    if len(gains) < 2:
        return False
    stressed = np.array([*gains, min(gains)])
    margin = stats.t.isf(risk / 2, len(stressed) - 1) * stressed.std(ddof=1) / math.sqrt(len(stressed))
    return bool(stressed.mean() > margin)
