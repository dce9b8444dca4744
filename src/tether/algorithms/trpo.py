"""Trust region policy optimisation (Schulman et al. 2015): a checked natural step, then epochs for the critic."""

from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tether.algorithms import contract
from tether.algorithms.parts import on_policy, optimisers, trust_region
from tether.algorithms.parts.on_policy import State
from tether.algorithms.parts.optimisers import Optimiser
from tether.algorithms.parts.samples import Model, Samples
from tether.limits.objective import Objective
from tether.policy.networks import Actor, Distribution, StateCritic
from tether.rollout.record import Rollout, take
from tether.settings import Setting, record

# A natural step fills the trust region however weak its gradient. Where a batch shows no action to be better than
# another, that gradient is mostly the critic's error, and full steps would walk a solved task back into failure.
_UNEVENTFUL_SHARE = 0.05

_MAX_KL = Setting(
    "The trust region: mean KL of a step, unchecked in NPG; none is 0.01 per continuous entry, up to 0.03",
    above=0,
    high=10,
    tried=(0.003, 0.01, 0.03, 0.1),
    # KL is summed over an action's entries, so a region that suits several is too wide for one.
    automatic=lambda x, _: 0.03 if x.spaces.actions.choices else min(0.03, 0.01 * x.spaces.actions.continuous),
)


class Report(contract.Report):
    step: trust_region.StepReport
    value_loss: Array
    entropy: Array
    spread: Array
    explained_variance: Array


def _uneventful(rollout: Rollout) -> Array:
    return (rollout.rewards_and_costs == rollout.rewards_and_costs[0, 0]).all() & ~rollout.terminated.any()


@record
class Natural(trust_region.Solver, on_policy.Settings):
    """All of TRPO but its line search."""

    enforceable: ClassVar[tuple[str, ...]] = ("advantages", "step")
    defaults: ClassVar[contract.Defaults] = on_policy.DEFAULTS

    max_kl: Annotated[float | None, _MAX_KL] = None
    critic_epochs: Annotated[int, Setting("Passes of the critic over each batch", low=1, high=1000)] = 4
    critic_minibatch: Annotated[
        int | None, Setting("Samples in each step of the critic; none is the whole batch", low=1)
    ] = 256
    critic_optimiser: optimisers.OptimiserChoice = "soap"
    critic_learning_rate: optimisers.LearningRate = 1e-3

    def __post_init__(self) -> None:
        optimisers.refuse_unused_rate(self, "critic_")

    @property
    def search(self) -> trust_region.LineSearch | None:
        return None

    def init(self, rng: np.random.Generator, problem: contract.Problem) -> State:
        state = on_policy.fresh_state(rng, problem)
        return state._replace(optimiser=Optimiser.of(self, "critic_").init(state.critic))

    def update(
        self, state: State, rollout: Rollout, key: Array, objective: Objective, progress: Array
    ) -> tuple[State, Report]:
        studied = on_policy.prepare_batch(state, rollout, self, objective)
        samples, pace = studied.samples, optimisers.remaining(self.schedule, progress)
        constraints, advantage = None, (samples.advantage * objective.weights).sum(-1, keepdims=True)
        if (enforcement := objective.enforcement).correct_step:
            constraints = trust_region.Constraints(enforcement.correct_step, enforcement.excess / studied.unit[1:])
            advantage = samples.advantage

        def distribution_of(actor: Actor, stride: int) -> Distribution:
            return take(samples, np.s_[:, ::stride]).distribution(actor)

        def surrogates_of(distribution: Distribution) -> Array:
            surrogates = (samples.ratio(distribution)[..., None] * advantage).mean((0, 1))
            return surrogates.at[0].add(on_policy.entropy_bonus(distribution, self.entropy_weight, studied))

        assert self.max_kl
        max_kl = self.max_kl * (pace * jnp.where(_uneventful(rollout), _UNEVENTFUL_SHARE, 1))
        actor, step = trust_region.step(
            state.controller.actor, distribution_of, surrogates_of, self, max_kl, self.search, constraints
        )

        # Only the critic's own weights descend. With shared layers, anything more would leave the trust region.
        def value_loss(critic: StateCritic, batch: Samples) -> tuple[Array, Array]:
            loss = ((batch.values(Model(actor, critic)) - batch.target) ** 2).sum(-1).mean()
            return loss, loss

        def epoch(carry: tuple[StateCritic, Any], key: Array) -> tuple[tuple[StateCritic, Any], Array]:
            size = self.critic_minibatch
            batches = samples.minibatches(key, size) if size else samples.as_one_batch()
            critic, optimiser, loss = Optimiser.of(self, "critic_").descend(*carry, value_loss, batches, pace)
            return (critic, optimiser), loss

        keys = jax.random.split(key, self.critic_epochs)
        (critic, optimiser), losses = jax.lax.scan(epoch, (state.critic, state.optimiser), keys)
        entropy = studied.old.entropy().mean()
        report = Report(step, jnp.mean(losses), entropy, actor.std.mean(), studied.explained_variance)
        return on_policy.advance(state, rollout, studied, Model(actor, critic), optimiser, objective, progress), report


@record
class TRPO(Natural):
    """Trust region policy optimisation."""

    name: ClassVar[str] = "trpo"

    search_trials: trust_region.SearchTrials = 15
    search_shrink: trust_region.SearchShrink = 0.8
    search_gain: trust_region.SearchGain = 0.0

    @property
    def search(self) -> trust_region.LineSearch:
        return trust_region.LineSearch(self.search_trials, self.search_shrink, self.search_gain)
