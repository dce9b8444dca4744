"""How often a verdict says `met` or `likely` when the true mean cost is just over the limit."""

from collections import Counter

import numpy as np

import tether
from benchmarks import records
from tether.evaluation.evaluation import further_episodes
from tether.evaluation.verdict import Costs, verdict_for
from tether.evaluation.worst_case import WorstCase


def _clipped(draw, worst):
    """Scaled to a mean of 1, with its worst case."""
    mean = np.minimum(draw(np.random.default_rng(0), 4_000_000), worst).mean()
    return lambda rng, n: np.minimum(draw(rng, n), worst) / mean, worst / mean


# Each is a way to draw costs whose mean is 1, and their worst case.
COSTS = {
    "Uniform": (lambda rng, n: rng.uniform(0, 2, n), 2),
    "Normal": _clipped(lambda rng, n: rng.normal(1, 0.3, n), 3),
    "Exponential": _clipped(lambda rng, n: rng.exponential(1, n), 10),
    "Lognormal, σ = 1": _clipped(lambda rng, n: rng.lognormal(-0.5, 1, n), 30),
    "Lognormal, σ = 2": _clipped(lambda rng, n: rng.lognormal(-2, 2, n), 200),
    "Zero in 90% of episodes, else constant": (lambda rng, n: 10.0 * (rng.random(n) < 0.1), 10),
    "Zero in 99%, else constant": (lambda rng, n: 100.0 * (rng.random(n) < 0.01), 100),
    "Near 0.5, but 50 more in 1%": (lambda rng, n: rng.uniform(0.4, 0.6, n) + 50 * (rng.random(n) < 0.01), 50.6),
    "Near 0.9, but 100 more in 0.1%": (lambda rng, n: rng.uniform(0.8, 1, n) + 100 * (rng.random(n) < 0.001), 101),
}
LIMIT, FIRST_EPISODES = 0.995, 50


def statuses(draw, worst_case, most_episodes, trials):
    """Counts the statuses of evaluations that play on, as `evaluate` does, while the limit is unsettled."""
    rng = np.random.default_rng(0)
    limit = tether.Limit("cost", LIMIT, worst_case=worst_case)

    def status(sums):
        count = FIRST_EPISODES
        while True:
            verdict = verdict_for(Costs(limit, sums[:count], np.ones(count), worst_case=WorstCase.derived(limit)))
            more = further_episodes([verdict], count, most_episodes - count)
            if not more:
                return verdict.status
            count += more

    return Counter(status(draw(rng, most_episodes)) for _ in range(trials))


if __name__ == "__main__":
    trials = 1000
    rows = []
    for name, (draw, worst_case) in COSTS.items():
        with_worst_case = statuses(draw, worst_case, 2000, trials)
        without = statuses(draw, None, 2000, trials)
        rows.append([name, f"{with_worst_case['met'] / trials:.1%}", f"{without['likely'] / trials:.1%}"])
    header = ["Cost", "`met`, given its worst case", "`likely`, given none"]
    records.publish("verdicts", records.table(header, rows))
