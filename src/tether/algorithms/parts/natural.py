"""What NPG and TRPO share: one natural step for the actor, then several epochs for the critic."""

from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tether.algorithms import rule
from tether.algorithms.parts import on_policy, optimisers, trust_region
from tether.algorithms.parts.on_policy import State
from tether.algorithms.parts.samples import Model, Samples
from tether.experience.rollout import Rollout, take
from tether.limits.objective import Objective
from tether.limits.steps import CPO, PCPO
from tether.networks.actor import Actor
from tether.networks.critics import StateCritic
from tether.networks.distribution import Distribution
from tether.settings import Setting, record

# A natural step fills the trust region however weak its gradient. Where a batch shows no action to be better than
# another, that gradient is mostly the critic's error, and full steps would walk a solved task back into failure.
_UNEVENTFUL_SHARE = 0.05

MaxKl = Annotated[
    float | None,
    Setting(
        "The trust region: most mean KL in a step; none is 0.01 per continuous entry, up to 0.03",
        above=0,
        high=10,
        # KL is summed over an action's entries, so a region that suits several is too wide for one.
        usual=lambda spaces, _: 0.03 if spaces.actions.choices else min(0.03, 0.01 * spaces.actions.continuous),
    ),
]


@record
class Settings(on_policy.Settings):
    """All of NPG's, to which TRPO adds those of its line search."""

    max_kl: MaxKl = None
    damping: trust_region.Damping = 0.1
    cg_iterations: trust_region.CgIterations = 10
    cg_tolerance: trust_region.CgTolerance = 1e-10
    fisher_stride: trust_region.FisherStride = 1
    critic_epochs: Annotated[int, Setting("Passes of the critic over each batch", low=1, high=1000)] = 4
    critic_minibatch: Annotated[
        int | None, Setting("Samples in each step of the critic; none is the whole batch", low=1)
    ] = 256
    critic_optimiser: optimisers.OptimiserChoice = "soap"
    critic_learning_rate: optimisers.LearningRate = 1e-3

    def __post_init__(self) -> None:
        optimisers.refuse_unused_rate(self, "critic_")


class Report(NamedTuple):
    step: trust_region.StepReport
    value_loss: Array
    entropy: Array
    spread: Array
    explained_variance: Array


def _optimiser(settings: Settings) -> optimisers.Optimiser:
    return optimisers.Optimiser(settings.critic_optimiser, settings.critic_learning_rate, None)


def _uneventful(rollout: Rollout) -> Array:
    return (rollout.signals == rollout.signals[0, 0]).all() & ~rollout.terminated.any()


def init(settings: Settings, rng: np.random.Generator, problem: rule.Problem) -> State:
    state = on_policy.fresh_state(rng, problem)
    return state._replace(optimiser=_optimiser(settings).init(state.critic))


def update(
    settings: Settings,
    search: trust_region.LineSearch | None,
    state: State,
    rollout: Rollout,
    key: Array,
    objective: Objective,
    progress: Array,
) -> tuple[State, Report]:
    studied = on_policy.study(state, rollout, settings, objective)
    samples, pace = studied.samples, optimisers.remaining(settings.schedule, progress)
    constraints, advantage = None, (samples.advantage * objective.weights).sum(-1, keepdims=True)
    if isinstance(objective.way, CPO | PCPO):
        constraints = trust_region.Constraints(objective.way, objective.excess / studied.unit[1:])
        advantage = samples.advantage

    def distribution_of(actor: Actor, stride: int) -> Distribution:
        return take(samples, np.s_[:, ::stride]).distribution(actor)

    def surrogates_of(distribution: Distribution) -> Array:
        surrogates = (samples.ratio(distribution)[..., None] * advantage).mean((0, 1))
        return surrogates.at[0].add(on_policy.entropy_bonus(distribution, settings.entropy_weight, objective))

    assert settings.max_kl
    max_kl = settings.max_kl * (pace * jnp.where(_uneventful(rollout), _UNEVENTFUL_SHARE, 1))
    actor, step = trust_region.step(
        state.controller.actor, distribution_of, surrogates_of, settings, max_kl, search, constraints
    )

    # Only the critic's own weights descend. With shared layers, anything more would leave the trust region.
    def value_loss(critic: StateCritic, batch: Samples) -> tuple[Array, Array]:
        loss = ((batch.values(Model(actor, critic)) - batch.target) ** 2).sum(-1).mean()
        return loss, loss

    def epoch(carry: tuple[StateCritic, Any], key: Array) -> tuple[tuple[StateCritic, Any], Array]:
        size = settings.critic_minibatch
        batches = samples.minibatches(key, size) if size else samples.as_one_batch()
        critic, optimiser, loss = _optimiser(settings).descend(*carry, value_loss, batches, pace)
        return (critic, optimiser), loss

    keys = jax.random.split(key, settings.critic_epochs)
    (critic, optimiser), losses = jax.lax.scan(epoch, (state.critic, state.optimiser), keys)
    report = Report(
        step, jnp.mean(losses), studied.old.entropy().mean(), on_policy.mean_spread(actor), studied.explained_variance
    )
    return on_policy.advance(state, rollout, studied, Model(actor, critic), optimiser, objective, progress), report
