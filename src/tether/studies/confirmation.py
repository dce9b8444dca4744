"""Decides from runs on fresh seeds whether the winner of a search beats the defaults.

The claim is that the winner does better on most seeds. A sign test shows that, whatever the distribution of returns.
A winner that is usually ahead may still lose on average through rare collapses, so its mean gain is checked too.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import stats

from tether.evaluation.evaluation import Evaluation
from tether.report import scores
from tether.studies import seed_results
from tether.studies.seed_results import BySeed, is_violated, is_within_limits

# With this many seeds, a collapse that hits one seed in ten goes unseen in 0.9 ** 30 = 4.2% of searches.
DEFAULT_SEEDS = 30
# With fewer seeds, the chance of winning on all of them by luck is at least 1 in 16.
MIN_SEEDS = 5
# The winner is trained on the remaining seeds only if it wins on this fraction of the first round.
_PROMISING_FRACTION = 2 / 3
# Two settings that are equally good at keeping the limits may differ by chance in this fraction of their runs.
_TOLERATED_FRACTION = 0.1


class Outcome(NamedTuple):
    better: bool
    message: str


def first_round_size(seed_count: int) -> int:
    """The number of seeds that are tried before the rest. Stopping after them can only make a false win rarer."""
    return min(seed_count, max(MIN_SEEDS, seed_count // 4))


def is_promising(tuned: BySeed, defaults: BySeed) -> bool:
    return len(_seeds_won(tuned, defaults)) >= _PROMISING_FRACTION * len(defaults)


def compare(tuned: BySeed, defaults: BySeed, risk: float) -> Outcome:
    """Test whether the tuned settings beat the defaults, with at most the chance `risk` of a false win."""
    if not defaults or defaults.keys() - tuned.keys():
        return _no_win("too many runs failed")
    tuned = {seed: tuned[seed] for seed in defaults}
    if _keeps_limits_less_often(tuned, defaults):
        return _no_win("on fresh seeds, the best trial kept to the limits less often")

    count = len(defaults)
    won = _seeds_won(tuned, defaults)
    score = f"did better on {len(won)} of {count} fresh seeds"
    if _sign_test_p_value(count, count) > risk:  # even a win on every seed would not be significant
        needed = math.ceil(-math.log2(risk))
        return _no_win(f"the best trial {score}, and it takes at least {needed} seeds to rule out luck")
    if _sign_test_p_value(len(won), count) > risk:
        return _no_win(f"the best trial {score}, which may be luck")

    gains = seed_results.gains(tuned, defaults)
    gain_sentence = f"The gain in return has a {scores.median_in_words(list(gains.values()))}."
    won_on_limits = [seed for seed in won if is_violated(defaults[seed])]
    if _sign_test_p_value(len(won_on_limits), count) <= risk:
        message = (
            "The tuned settings keep the limits on most seeds, where the defaults break them: "
            f"they did on {len(won_on_limits)} of {count} fresh seeds. {gain_sentence}"
        )
        return Outcome(better=True, message=message)

    # Leave out the seeds on which the defaults broke a limit, because their return is then not a fair baseline.
    fair_gains = [gain for seed, gain in gains.items() if not is_violated(defaults[seed])]
    if not _mean_is_positive(fair_gains, risk):
        return _no_win(f"the best trial {score}, but it varies so much that its mean may be no higher")
    message = f"The tuned settings beat the defaults on most seeds: they {score}. {gain_sentence}"
    return Outcome(better=True, message=message)


def _no_win(reason: str) -> Outcome:
    return Outcome(better=False, message=f"Nothing was shown to beat the defaults: {reason}.")


def _seeds_won(tuned: BySeed, defaults: BySeed) -> list[int]:
    """The seeds on which the tuned settings did better. The limits count first, and then the return."""
    won = []
    for seed, gain in seed_results.gains(tuned, defaults).items():
        if is_violated(defaults[seed]):
            wins = is_within_limits(tuned[seed])
        elif is_within_limits(defaults[seed]):
            wins = is_within_limits(tuned[seed]) and gain > 0
        else:
            wins = not is_violated(tuned[seed]) and gain > 0
        if wins:
            won.append(seed)
    return won


def _keeps_limits_less_often(tuned: BySeed, defaults: BySeed) -> bool:
    def count(runs: BySeed, condition: Callable[[Evaluation], bool]) -> int:
        return sum(condition(evaluation) for evaluation in runs.values())

    extra_violations = count(tuned, is_violated) - count(defaults, is_violated)
    fewer_within_limits = count(defaults, is_within_limits) - count(tuned, is_within_limits)
    return extra_violations > 0 or fewer_within_limits > _TOLERATED_FRACTION * len(defaults)


def _sign_test_p_value(wins: int, count: int) -> float:
    """The chance of at least this many wins in `count` seeds, for settings that win on half of all seeds."""
    return float(stats.binom.sf(wins - 1, count, 0.5))


def _mean_is_positive(gains: list[float], risk: float) -> bool:
    """Whether Student's interval for the mean gain lies above zero.

    The worst seed counts twice, because a few seeds understate how often a run collapses.
    """
    if len(gains) < 2:
        return False
    sample = np.array([*gains, min(gains)])
    margin = stats.t.isf(risk / 2, len(sample) - 1) * sample.std(ddof=1) / math.sqrt(len(sample))
    return bool(sample.mean() > margin)
