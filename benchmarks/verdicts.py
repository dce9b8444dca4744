"""How often a verdict says `met` when the true mean cost is just over the limit."""

import numpy as np
from tether.limits.verdict import judge

import tether
from benchmarks import records

# Each has a mean of 1.
COSTS = {
    "Normal": lambda rng, n: rng.normal(1, 0.3, n),
    "Exponential": lambda rng, n: rng.exponential(1, n),
    "Lognormal, σ = 1": lambda rng, n: rng.lognormal(-0.5, 1, n),
    "Zero in 90% of episodes, else constant": lambda rng, n: 10.0 * (rng.random(n) < 0.1),
    "Zero in 90%, else exponential": lambda rng, n: rng.exponential(10, n) * (rng.random(n) < 0.1),
    "Zero in 99%, else constant": lambda rng, n: 100.0 * (rng.random(n) < 0.01),
    "Lognormal, σ = 2": lambda rng, n: rng.lognormal(-2, 2, n),
}
EPISODES = (20, 50, 200, 1000)


def share_met(draw, episodes, trials):
    rng, limit = np.random.default_rng(0), tether.Limit("cost", 0.999)
    return np.mean([judge(limit, draw(rng, episodes), np.ones(episodes)).status == "met" for _ in range(trials)])


if __name__ == "__main__":
    rows = [[name, *(f"{share_met(draw, n, 4000):.1%}" for n in EPISODES)] for name, draw in COSTS.items()]
    records.publish("verdicts", records.table(["Cost", *(f"{n} episodes" for n in EPISODES)], rows))
