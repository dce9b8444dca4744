"""Trust region policy optimisation (Schulman et al. 2015): a natural step, checked by a line search."""

from typing import ClassVar

import numpy as np
from jaxtyping import Array

from tether.algorithms import rule
from tether.algorithms.parts import natural, on_policy, trust_region
from tether.algorithms.parts.on_policy import State
from tether.experience.rollout import Rollout
from tether.limits.objective import Objective
from tether.settings import record


@record
class TRPO(natural.Settings):
    """Trust region policy optimisation."""

    name: ClassVar[str] = "trpo"
    enforceable: ClassVar[tuple[str, ...]] = ("advantages", "step")
    usual: ClassVar[rule.Usual] = on_policy.USUAL

    search_trials: trust_region.SearchTrials = 15
    search_shrink: trust_region.SearchShrink = 0.8
    search_gain: trust_region.SearchGain = 0.0

    def init(self, rng: np.random.Generator, problem: rule.Problem) -> State:
        return natural.init(self, rng, problem)

    def update(
        self, state: State, rollout: Rollout, key: Array, objective: Objective, progress: Array
    ) -> tuple[State, natural.Report]:
        search = trust_region.LineSearch(self.search_trials, self.search_shrink, self.search_gain)
        return natural.update(self, search, state, rollout, key, objective, progress)
