"""What A2C and PPO share: one optimiser and one loss for actor and critic."""

from typing import Annotated

import numpy as np
from jaxtyping import Array

from tether.algorithms import contract
from tether.algorithms.parts import on_policy, optimisers
from tether.algorithms.parts.on_policy import PreparedBatch, State
from tether.policy.networks import Actor, Distribution
from tether.settings import Setting, record


class Losses(contract.Report):
    loss: Array
    policy_loss: Array
    value_loss: Array


class Report(contract.Report):
    losses: Losses
    entropy: Array
    spread: Array
    kl: Array
    explained_variance: Array

    @staticmethod
    def of(losses: Losses, studied: PreparedBatch, actor: Actor) -> "Report":
        new = studied.samples.distribution(actor)
        kl = studied.old.kl(new).mean()
        return Report(losses, new.entropy().mean(), actor.std.mean(), kl, studied.explained_variance)


@record
class Descent(on_policy.Settings):
    """A2C and PPO each give the optimiser and its rate their own defaults."""

    value_weight: Annotated[float, Setting("Weight of the critic's loss", low=0)] = 0.5
    optimiser: optimisers.Choice | None
    learning_rate: optimisers.LearningRate | None
    max_grad_norm: optimisers.MaxGradNorm = 0.5

    def __post_init__(self) -> None:
        optimisers.refuse_unused_rate(self)

    @property
    def descent(self) -> optimisers.Optimiser:
        return optimisers.Optimiser.of(self, max_grad_norm=self.max_grad_norm)

    def init(self, rng: np.random.Generator, problem: contract.Problem) -> State:
        state = on_policy.fresh_state(rng, problem)
        return state._replace(optimiser=self.descent.init(state.model))

    def joint_loss(
        self, policy: Array, value: Array, new: Distribution, studied: PreparedBatch
    ) -> tuple[Array, Losses]:
        total = policy + self.value_weight * value - on_policy.entropy_bonus(new, self.entropy_weight, studied)
        return total, Losses(total, policy, value)
