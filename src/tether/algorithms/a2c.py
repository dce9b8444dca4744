"""Advantage actor-critic (Mnih et al. 2016): one gradient step on each whole batch."""

from typing import Annotated, ClassVar

from jaxtyping import Array

from tether.algorithms import contract
from tether.algorithms.parts import on_policy, optimisers
from tether.algorithms.parts.joint_loss import JointLossAlgorithm, Losses, Report
from tether.algorithms.parts.on_policy import State
from tether.algorithms.parts.samples import Model, Samples
from tether.limits.objective import Objective
from tether.rollout.record import Rollout
from tether.settings import Setting, record


@record
class A2C(JointLossAlgorithm):
    """Advantage actor-critic (Mnih et al. 2016, arXiv 1602.01783).

    Each update takes one gradient step on the whole batch, for both the actor and the critic. Use it as a simple
    on-policy baseline. It takes any spaces and memory, and enforces limits with PID or Lagrangian.

        tether.train("CartPole-v1", tether.A2C(learning_rate=1e-3))

    Args:
        **settings: Keywords such as `learning_rate`, `gae_lambda` and `entropy_weight`. docs/settings.md lists them
            all, under "A2C", and docs/algorithms/a2c.md describes the algorithm.

    Raises:
        TetherError: If a setting is unknown or out of range.
    """

    name: ClassVar[str] = "a2c"
    enforceable: ClassVar[tuple[str, ...]] = ("advantages",)
    defaults: ClassVar[contract.Defaults] = contract.Defaults(num_envs=16, batch=256)

    optimiser: optimisers.OptimiserChoice = "soap"
    learning_rate: optimisers.LearningRate = 4e-4
    critic_pace: Annotated[float, Setting("The critic's learning rate, as a multiple of the actor's", above=0)] = 10.0

    def update(
        self, state: State, rollout: Rollout, key: Array, objective: Objective, progress: Array
    ) -> tuple[State, Report]:
        batch = on_policy.prepare_batch(state, rollout, self, objective)

        def loss(model: Model, samples: Samples) -> tuple[Array, Losses]:
            distribution = samples.distribution(model.actor)
            # The last axis has the reward and then each cost. The weights combine them by the Lagrange multipliers.
            advantage = (samples.advantage * objective.weights).sum(-1)
            policy_loss = -(distribution.log_prob(samples.action) * advantage).mean()
            value_loss = ((samples.values(model) - samples.target) ** 2).sum(-1).mean()
            losses = self.joint_loss(policy_loss, value_loss, distribution, batch)
            return losses.loss, losses

        decay = optimisers.decay_factor(self.schedule, progress)
        rate_scales = Model(actor=decay, critic=self.critic_pace * decay)  # type: ignore[arg-type]
        model, optimiser_state, losses = self.joint_optimiser.descend(
            state.model, state.optimiser, loss, batch.samples.as_one_minibatch(), rate_scales
        )
        report = Report.of(losses, batch, model.actor)
        return on_policy.next_state(state, rollout, batch, model, optimiser_state, objective, progress), report
