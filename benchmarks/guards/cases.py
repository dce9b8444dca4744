"""The guarded plants, each with its own controller as the fallback, and the plants that are searched."""

from typing import Any, NamedTuple

import gymnasium as gym

import tether
from benchmarks import plants
from benchmarks.predictive.plants import CASES as PREDICTIVE_CASES
from benchmarks.predictive.plants import SPREAD
from examples import exchanger, heater, tank

SEEDS = range(10)


class Guarded(NamedTuple):
    plant: Any
    controller: Any
    breach: str  # an expression of the info, which must never hold
    when: str
    until: str
    steps: int
    other_limits: tuple = ()
    track: dict | None = None


GUARDED = {
    "reactor": Guarded(
        plants.Reactor,
        plants.Cascade,
        "T > 327",
        when="325 + 25 * obs[1] > 326.6",
        until="325 + 25 * obs[1] < 326.3",
        steps=20_000,
        other_limits=(tether.Limit("move", at_most=0.3, per="step"),),
    ),
    "motor": Guarded(
        plants.Motor,
        plants.CurrentLoop,
        "trip > 0",
        when="norm(obs[:2]) > 0.88",
        until="norm(obs[:2]) < 0.86",
        steps=50_000,
    ),
    "exchanger": Guarded(
        exchanger.Exchanger,
        exchanger.PID,
        "T > 74",
        when="obs[1] > 70.5",
        until="obs[1] < 70",
        steps=60_000,
        other_limits=(tether.Limit("travel", at_most=60),),
        track={"obs[1]": "obs[0]"},
    ),
}
# Each has the quantity whose peak is limited. The heater was used to tune the search.
SEARCHED = {
    "heater": (lambda: heater.Heater, "element"),
    "tank": (lambda: tank.plant, "level"),
    "four-tanks": (lambda: PREDICTIVE_CASES["four-tanks"].plant(SPREAD), "h3"),
    "drive": (lambda: PREDICTIVE_CASES["drive"].plant(SPREAD), "hypot(i_d, i_q)"),
}


class Counting(gym.Wrapper):
    """Counts the episodes with a breach, over all instances in this process and whatever they are played for."""

    breaches = 0

    def __init__(self, name):
        super().__init__(GUARDED[name].plant())
        self._breach = compile(GUARDED[name].breach, "breach", "eval")

    def reset(self, **options):
        self._is_counted = False
        return self.env.reset(**options)

    def step(self, action):
        *results, info = self.env.step(action)
        if not self._is_counted and eval(self._breach, {}, info):
            self._is_counted = True
            Counting.breaches += 1
        return *results, info
