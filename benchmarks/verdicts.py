"""How often a verdict says `met` when the true mean cost is just over the limit."""

import numpy as np

import tether
from benchmarks import records
from tether.judging.schedule import USUAL_STEPS, Schedule
from tether.judging.verdict import Costs, judge

# Each has a mean of 1.
COSTS = {
    "Normal": lambda rng, n: rng.normal(1, 0.3, n),
    "Exponential": lambda rng, n: rng.exponential(1, n),
    "Lognormal, σ = 1": lambda rng, n: rng.lognormal(-0.5, 1, n),
    "Zero in 90% of episodes, else constant": lambda rng, n: 10.0 * (rng.random(n) < 0.1),
    "Zero in 90%, else exponential": lambda rng, n: rng.exponential(10, n) * (rng.random(n) < 0.1),
    "Zero in 99%, else constant": lambda rng, n: 100.0 * (rng.random(n) < 0.01),
    "Lognormal, σ = 2": lambda rng, n: rng.lognormal(-2, 2, n),
    "Near 0.5, but 50 more in 1%": lambda rng, n: rng.normal(0.5, 0.1, n) + 50 * (rng.random(n) < 0.01),
}
EPISODES = (20, 50, 200, 1000, None)


def share_met(draw, episodes, trials):
    """With no number of episodes, in the stages that `evaluate` plays, as far as any would say `met`."""
    rng, limit = np.random.default_rng(0), tether.Limit("cost", 0.999)
    stages, _, risk = Schedule.of([limit], episodes, USUAL_STEPS)

    def met(sums):
        return any(judge(Costs(limit, sums[:n], np.ones(n)), risk).status == "met" for n in stages)

    return np.mean([met(draw(rng, stages[-1])) for _ in range(trials)])


if __name__ == "__main__":
    rows = [[name, *(f"{share_met(draw, n, 4000):.1%}" for n in EPISODES)] for name, draw in COSTS.items()]
    header = ["Cost", *(f"{n} episodes" if n else "In stages" for n in EPISODES)]
    records.publish("verdicts", records.table(header, rows))
