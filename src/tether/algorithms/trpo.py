"""Trust region policy optimisation (Schulman et al. 2015): a natural step, checked by a line search."""

from typing import ClassVar

import numpy as np
from jaxtyping import Array

from tether.algorithms import natural, optimisers, rule, trust_region
from tether.algorithms.on_policy import State
from tether.experience.rollout import Rollout
from tether.limits.objective import Objective
from tether.settings import record


@record
class TRPO:
    """Trust region policy optimisation."""

    name: ClassVar[str] = "trpo"
    enforceable: ClassVar[tuple[str, ...]] = ("advantages", "step")
    # Copies start together, so with many short rollouts a batch would see only one phase of the episode.
    usual: ClassVar[rule.Usual] = rule.Usual(copies=8, batch=2048)

    gamma: rule.Gamma = 0.99
    gae_lambda: rule.GaeLambda = None
    rollout: rule.RolloutSteps = None
    max_kl: natural.MaxKl = None
    damping: trust_region.Damping = 0.1
    cg_iterations: trust_region.CgIterations = 10
    cg_tolerance: trust_region.CgTolerance = 1e-10
    fisher_stride: trust_region.FisherStride = 1
    search_trials: trust_region.SearchTrials = 15
    search_shrink: trust_region.SearchShrink = 0.8
    search_gain: trust_region.SearchGain = 0.0
    entropy_weight: rule.EntropyWeight = 0.0
    critic_epochs: natural.CriticEpochs = 4
    critic_minibatch: natural.CriticMinibatch = 256
    critic_optimiser: optimisers.OptimiserChoice = "soap"
    critic_learning_rate: optimisers.LearningRate = 1e-3
    normalise_values: rule.NormaliseValues = True
    normalise_advantages: rule.NormaliseAdvantages = True
    schedule: rule.Schedule = "linear"

    def __post_init__(self) -> None:
        optimisers.refuse_unused_rate(self, "critic_")

    def init(self, rng: np.random.Generator, problem: rule.Problem) -> State:
        return natural.init(self, rng, problem)

    def update(
        self, state: State, rollout: Rollout, key: Array, objective: Objective, progress: Array
    ) -> tuple[State, natural.Report]:
        search = trust_region.LineSearch(self.search_trials, self.search_shrink, self.search_gain)
        return natural.update(self, search, state, rollout, key, objective, progress)
