"""Advantage actor-critic (Mnih et al. 2016): one plain gradient step on each whole batch."""

from typing import Annotated, ClassVar

from jaxtyping import Array

from tether.algorithms import contract
from tether.algorithms.parts import on_policy, optimisers
from tether.algorithms.parts.descent import Descent, Losses, Report
from tether.algorithms.parts.on_policy import State
from tether.algorithms.parts.samples import Model, Samples
from tether.limits.objective import Objective
from tether.rollout.record import Rollout
from tether.settings import Setting, record


@record
class A2C(Descent):
    """Advantage actor-critic."""

    name: ClassVar[str] = "a2c"
    enforceable: ClassVar[tuple[str, ...]] = ("advantages",)
    defaults: ClassVar[contract.Defaults] = contract.Defaults(num_envs=16, batch=256)

    optimiser: optimisers.OptimiserChoice = "soap"
    learning_rate: optimisers.LearningRate = 4e-4
    critic_pace: Annotated[float, Setting("The critic's learning rate, as a multiple of the actor's", above=0)] = 10.0

    def update(
        self, state: State, rollout: Rollout, key: Array, objective: Objective, progress: Array
    ) -> tuple[State, Report]:
        studied = on_policy.prepare_batch(state, rollout, self, objective)

        def loss(model: Model, batch: Samples) -> tuple[Array, Losses]:
            distribution = batch.distribution(model.actor)
            policy = -(distribution.log_prob(batch.action) * (batch.advantage * objective.weights).sum(-1)).mean()
            value = ((batch.values(model) - batch.target) ** 2).sum(-1).mean()
            return self.joint_loss(policy, value, distribution, studied)

        batches, pace = studied.samples.as_one_batch(), optimisers.remaining(self.schedule, progress)
        paces = Model(pace, self.critic_pace * pace)  # type: ignore[arg-type]
        model, optimiser, losses = self.descent.descend(state.model, state.optimiser, loss, batches, paces)
        report = Report.of(losses, studied, model.actor)
        return on_policy.advance(state, rollout, studied, model, optimiser, objective, progress), report
