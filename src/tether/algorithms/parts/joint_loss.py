"""What A2C and PPO share: one loss and one optimiser for both the actor and the critic."""

from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tether.algorithms import contract
from tether.algorithms.parts import on_policy, optimisers
from tether.algorithms.parts.on_policy import PreparedBatch, State
from tether.policy.networks import Actor, Distribution
from tether.settings import Setting, record


class Losses(contract.Report):
    loss: Array  # the total that is minimised
    policy_loss: Array
    value_loss: Array

    def __add__(self, other: "Losses") -> "Losses":
        return jax.tree.map(jnp.add, self, other)


class Report(contract.Report):
    losses: Losses
    entropy: Array
    spread: Array  # the mean standard deviation of continuous actions
    kl: Array
    explained_variance: Array

    @staticmethod
    def of(losses: Losses, batch: PreparedBatch, actor: Actor) -> "Report":
        distribution = batch.samples.distribution(actor)
        return Report(
            losses=losses,
            entropy=distribution.entropy().mean(),
            spread=actor.std.mean(),
            kl=batch.old_distribution.kl(distribution).mean(),
            explained_variance=batch.explained_variance,
        )


@record
class JointLossAlgorithm(on_policy.Settings):
    """An on-policy algorithm that minimises a weighted sum of policy loss, value loss and negative entropy.

    A subclass adds `update`, and the defaults of `optimiser` and `learning_rate`.
    """

    value_weight: Annotated[float, Setting("Weight of the critic's loss", low=0)] = 0.5
    optimiser: optimisers.Choice | None
    learning_rate: optimisers.LearningRate | None
    max_grad_norm: optimisers.MaxGradNorm = 0.5

    def __post_init__(self) -> None:
        optimisers.refuse_unused_learning_rate(self)

    @property
    def joint_optimiser(self) -> optimisers.Optimiser:
        return optimisers.Optimiser.of(self, max_grad_norm=self.max_grad_norm)

    def init(self, rng: np.random.Generator, problem: contract.Problem) -> State:
        state = on_policy.initial_state(rng, problem)
        return state._replace(optimiser=self.joint_optimiser.init(state.model))

    def joint_loss(
        self, policy_loss: Array, value_loss: Array, distribution: Distribution, batch: PreparedBatch
    ) -> Losses:
        entropy_bonus = on_policy.entropy_bonus(distribution, self.entropy_weight, batch)
        loss = policy_loss + self.value_weight * value_loss - entropy_bonus
        return Losses(loss=loss, policy_loss=policy_loss, value_loss=value_loss)
