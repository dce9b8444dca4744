"""Trust region policy optimisation (Schulman et al. 2015): a natural-gradient step, checked by a line search."""

from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tether.algorithms import contract
from tether.algorithms.parts import on_policy, optimisers, trust_region
from tether.algorithms.parts.on_policy import PreparedBatch, State
from tether.algorithms.parts.optimisers import Optimiser
from tether.algorithms.parts.samples import Model, Samples
from tether.limits.objective import Objective
from tether.policy.networks import Actor, Distribution, StateCritic
from tether.rollout.record import Rollout, take
from tether.settings import Setting, Sizes, record

# A natural-gradient step fills the trust region, however small the gradient is. If a batch shows no action to be better
# than another, the gradient is mostly the critic's error, and full steps would make a solved task fail again.
# So such a batch gets only this fraction of the trust region.
_UNINFORMATIVE_KL_FRACTION = 0.05


def _default_max_kl(sizes: Sizes, _settings: Any) -> float:
    """The KL divergence is summed over an action's dimensions, so a region that suits several is too wide for one."""
    actions = sizes.spaces.actions
    return 0.03 if actions.choices else min(0.03, 0.01 * actions.continuous)  # choices are discrete actions


_MAX_KL = Setting(
    "Size of the trust region: the mean KL divergence of one step, which NPG does not check; "
    "none means 0.01 for each continuous action dimension, up to 0.03, or 0.03 with discrete actions",
    above=0,
    high=10,
    tried=(0.003, 0.01, 0.03, 0.1),
    automatic=_default_max_kl,
)


class Report(contract.Report):
    step: trust_region.StepReport
    value_loss: Array
    entropy: Array
    spread: Array  # the mean standard deviation of continuous actions
    explained_variance: Array


def _is_uninformative(rollout: Rollout) -> Array:
    """Whether every step had the same reward and costs, and no episode terminated."""
    return (rollout.rewards_and_costs == rollout.rewards_and_costs[0, 0]).all() & ~rollout.terminated.any()


@record
class NaturalGradient(trust_region.SolverSettings, on_policy.Settings):
    """What NPG and TRPO share, which is everything but the line search."""

    enforceable: ClassVar[tuple[str, ...]] = ("advantages", "step")
    defaults: ClassVar[contract.Defaults] = on_policy.DEFAULTS

    max_kl: Annotated[float | None, _MAX_KL] = None
    critic_epochs: Annotated[int, Setting("Passes of the critic over each batch", low=1, high=1000)] = 4
    critic_minibatch: Annotated[
        int | None, Setting("Samples in each gradient step of the critic; none means the whole batch", low=1)
    ] = 256
    critic_optimiser: optimisers.OptimiserChoice = "soap"
    critic_learning_rate: optimisers.LearningRate = 1e-3

    def __post_init__(self) -> None:
        optimisers.refuse_unused_learning_rate(self, "critic_")

    @property
    def line_search(self) -> trust_region.LineSearch | None:
        return None

    def init(self, rng: np.random.Generator, problem: contract.Problem) -> State:
        state = on_policy.initial_state(rng, problem)
        return state._replace(optimiser=Optimiser.of(self, "critic_").init(state.critic))

    def update(
        self, state: State, rollout: Rollout, key: Array, objective: Objective, progress: Array
    ) -> tuple[State, Report]:
        batch = on_policy.prepare_batch(state, rollout, self, objective)
        decay = optimisers.decay_factor(self.schedule, progress)
        assert self.max_kl
        max_kl = self.max_kl * (decay * jnp.where(_is_uninformative(rollout), _UNINFORMATIVE_KL_FRACTION, 1))

        actor, step_report = self._step_actor(state.controller.actor, batch, objective, max_kl)
        critic, optimiser_state, value_loss = self._fit_critic(state, actor, batch.samples, key, decay)

        report = Report(
            step=step_report,
            value_loss=value_loss,
            entropy=batch.old_distribution.entropy().mean(),
            spread=actor.std.mean(),
            explained_variance=batch.explained_variance,
        )
        model = Model(actor=actor, critic=critic)
        return on_policy.next_state(state, rollout, batch, model, optimiser_state, objective, progress), report

    def _step_actor(
        self, actor: Actor, batch: PreparedBatch, objective: Objective, max_kl: Array
    ) -> tuple[Actor, trust_region.StepReport]:
        # On the last axis of the advantages and the surrogates, the reward is at 0 and each limit's cost follows.
        samples = batch.samples
        enforcement = objective.enforcement
        if enforcement.correct_step:
            # CPO and PCPO need one surrogate for the reward, and one for each cost.
            advantage = samples.advantage
            excess = enforcement.excess / batch.advantage_unit[1:]
            constraints = trust_region.Constraints(correct_step=enforcement.correct_step, excess=excess)
        else:
            advantage = (samples.advantage * objective.weights).sum(-1, keepdims=True)
            constraints = None

        def distribution_of(actor: Actor, stride: int) -> Distribution:
            return take(samples, np.s_[:, ::stride]).distribution(actor)

        def surrogates_of(distribution: Distribution) -> Array:
            surrogates = (samples.ratio(distribution)[..., None] * advantage).mean((0, 1))
            return surrogates.at[0].add(on_policy.entropy_bonus(distribution, self.entropy_weight, batch))

        return trust_region.step(actor, distribution_of, surrogates_of, self, max_kl, self.line_search, constraints)

    def _fit_critic(
        self, state: State, actor: Actor, samples: Samples, key: Array, decay: Array
    ) -> tuple[StateCritic, Any, Array]:
        """Return the fitted critic, the optimiser's state and the mean loss.

        Only the critic's own weights change. Training shared layers would move the policy out of the trust region.
        """
        optimiser = Optimiser.of(self, "critic_")

        def loss(critic: StateCritic, minibatch: Samples) -> tuple[Array, Array]:
            values = minibatch.values(Model(actor=actor, critic=critic))
            value_loss = ((values - minibatch.target) ** 2).sum(-1).mean()
            return value_loss, value_loss

        def epoch(carry: tuple[StateCritic, Any], key: Array) -> tuple[tuple[StateCritic, Any], Array]:
            critic, optimiser_state = carry
            if self.critic_minibatch:
                minibatches = samples.minibatches(key, self.critic_minibatch)
            else:
                minibatches = samples.as_one_minibatch()
            critic, optimiser_state, value_loss = optimiser.descend(critic, optimiser_state, loss, minibatches, decay)
            return (critic, optimiser_state), value_loss

        keys = jax.random.split(key, self.critic_epochs)
        (critic, optimiser_state), losses = jax.lax.scan(epoch, (state.critic, state.optimiser), keys)
        return critic, optimiser_state, jnp.mean(losses)


@record
class TRPO(NaturalGradient):
    """Trust region policy optimisation (Schulman et al. 2015, arXiv 1502.05477).

    Each update takes one natural-gradient step, and then fits the critic. A line search shrinks the step until it
    improves the surrogate objective with a KL divergence of at most `max_kl`. Like `PPO`, it takes any spaces and
    memory. Choose it to have each step checked, or to enforce limits with CPO or PCPO. PID and Lagrangian work too.

        tether.train("CartPole-v1", tether.TRPO(max_kl=0.01))

    Args:
        **settings: Keywords such as `max_kl`, `damping` and `search_trials`. docs/settings.md lists them all, under
            "TRPO", and docs/algorithms/trpo.md describes the algorithm.

    Raises:
        TetherError: If a setting is unknown or out of range.
    """

    name: ClassVar[str] = "trpo"

    search_trials: trust_region.SearchTrials = 15
    search_shrink: trust_region.SearchShrink = 0.8
    search_gain: trust_region.SearchGain = 0.0

    @property
    def line_search(self) -> trust_region.LineSearch:
        return trust_region.LineSearch(
            trials=self.search_trials, shrink=self.search_shrink, min_gain_fraction=self.search_gain
        )
