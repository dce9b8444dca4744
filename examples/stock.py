"""Stock control with masks: a learned ordering policy against the best reorder rule.

python examples/stock.py [STEPS]
tether check examples/stock.py:Shop
"""

import itertools
import sys

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import tether

CASE, SHELF, DAYS = 5, 60, 56
DEMAND = (4, 4, 5, 6, 10, 16, 8)  # the mean on each day of the week
MARGIN, HOLDING, DELIVERY = 1.0, 0.06, 6.0


class Shop(gym.Env):
    """Each morning, order 0 to 10 cases, which arrive the next morning. Demand that finds no stock is lost.

    An order that might not fit on the shelf is illegal, and so is any order on the seventh day.
    """

    observation_space = spaces.Dict({"stock": spaces.Box(0, SHELF, (1,)), "weekday": spaces.Discrete(7)})
    action_space = spaces.Discrete(11)

    def _observe(self):
        return {"stock": np.array([self.stock], np.float32), "weekday": self.day % 7}

    def action_masks(self):
        room = 0 if self.day % 7 == 6 else SHELF - self.stock
        return np.arange(11) * CASE <= room

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day, self.stock = 0, 20
        return self._observe(), {}

    def step(self, action):
        demand = self.np_random.poisson(DEMAND[self.day % 7])
        sold = min(demand, self.stock)
        profit = MARGIN * sold - HOLDING * (self.stock - sold) - DELIVERY * (action > 0)
        self.day, self.stock = self.day + 1, self.stock - sold + CASE * action
        return self._observe(), profit, False, self.day == DAYS, {"lost": demand - sold}


def reorder_rule(low, high):
    """The textbook (s, S) rule: at or below `low`, order up to `high`."""

    def act(observation, mask):
        stock = observation["stock"][0]
        return min(int(high - stock) // CASE, np.flatnonzero(mask)[-1]) if stock <= low else 0

    return act


def mean_profit(act, seeds):
    shop, total = Shop(), 0.0
    for seed in seeds:
        observation, _ = shop.reset(seed=seed)
        for _ in range(DAYS):
            observation, profit, *_ = shop.step(act(observation, mask=shop.action_masks()))
            total += profit
    return total / len(seeds)


def main(steps):
    levels = itertools.product(range(5, 30, 5), range(30, 65, 5))
    low, high = max(levels, key=lambda pair: mean_profit(reorder_rule(*pair), range(20)))
    policy = tether.train(Shop, tether.PPO(gamma=0.95, gae_lambda=0.8, entropy_weight=0.02), steps=steps).policy
    fresh = range(1000, 1200)
    print(f"the best reorder rule ({low}, {high}): {mean_profit(reorder_rule(low, high), fresh):.1f}")
    print(f"the learned policy: {mean_profit(policy.act, fresh):.1f}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "200k")
