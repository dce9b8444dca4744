"""Advantage actor-critic (Mnih et al. 2016): one unclipped gradient step on each whole batch."""

from typing import Annotated, ClassVar, NamedTuple

import numpy as np
from jaxtyping import Array

from tether.algorithms import on_policy, optimisers, rule
from tether.algorithms.on_policy import Model, Samples, State
from tether.algorithms.ppo import Losses
from tether.experience.rollout import Rollout
from tether.limits.objective import Objective
from tether.settings import Setting, record


class Report(NamedTuple):
    losses: Losses
    entropy: Array
    spread: Array
    kl: Array
    explained_variance: Array


@record
class A2C:
    """Advantage actor-critic."""

    name: ClassVar[str] = "a2c"
    enforceable: ClassVar[tuple[str, ...]] = ("advantages",)
    usual: ClassVar[rule.Usual] = rule.Usual(copies=16, batch=256)

    gamma: rule.Gamma = 0.99
    gae_lambda: rule.GaeLambda = None
    rollout: rule.RolloutSteps = None
    value_weight: rule.ValueWeight = 0.5
    entropy_weight: rule.EntropyWeight = 0.0
    normalise_values: rule.NormaliseValues = True
    normalise_advantages: rule.NormaliseAdvantages = True
    optimiser: optimisers.OptimiserChoice = "soap"
    learning_rate: optimisers.LearningRate = 4e-4
    critic_pace: Annotated[float, Setting("The critic's learning rate, as a multiple of the actor's", above=0)] = 10.0
    max_grad_norm: optimisers.MaxGradNorm = 0.5
    schedule: rule.Schedule = "linear"

    def __post_init__(self) -> None:
        optimisers.refuse_unused_rate(self)

    @property
    def _optimiser(self) -> optimisers.Optimiser:
        return optimisers.Optimiser(self.optimiser, self.learning_rate, self.max_grad_norm)

    def init(self, rng: np.random.Generator, problem: rule.Problem) -> State:
        state = on_policy.fresh_state(rng, problem)
        return state._replace(optimiser=self._optimiser.init(state.model))

    def update(
        self, state: State, rollout: Rollout, key: Array, objective: Objective, progress: Array
    ) -> tuple[State, Report]:
        studied = on_policy.study(state, rollout, self)

        def loss(model: Model, batch: Samples) -> tuple[Array, Losses]:
            distribution = batch.distribution(model.actor)
            policy = -(distribution.log_prob(batch.action) * (batch.advantage * objective.weights).sum(-1)).mean()
            value = ((batch.values(model) - batch.target) ** 2).sum(-1).mean()
            total = (
                policy
                + self.value_weight * value
                - on_policy.entropy_bonus(distribution, self.entropy_weight, objective)
            )
            return total, Losses(total, policy, value)

        batches, pace = on_policy.as_one_batch(studied.samples), optimisers.remaining(self.schedule, progress)
        paces = Model(pace, self.critic_pace * pace)  # type: ignore[arg-type]
        model, optimiser, losses = self._optimiser.descend(state.model, state.optimiser, loss, batches, paces)
        new = studied.samples.distribution(model.actor)
        report = Report(
            losses=losses,
            entropy=new.entropy().mean(),
            spread=on_policy.mean_spread(model.actor),
            kl=studied.old.kl(new).mean(),
            explained_variance=studied.explained_variance,
        )
        return on_policy.advance(state, rollout, studied, model, optimiser), report
