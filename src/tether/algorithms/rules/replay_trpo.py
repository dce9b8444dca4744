"""ReplayTRPO: a Q critic fitted from replay, and one bounded natural step up it for each short batch."""

import warnings
from typing import Annotated, Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from tether.algorithms import rule
from tether.algorithms.parts import off_policy, optimisers, trust_region
from tether.algorithms.parts import replay_trpo_defaults as defaults
from tether.algorithms.parts.off_policy import State
from tether.algorithms.parts.optimisers import Optimiser
from tether.errors import TetherError
from tether.experience.rollout import Rollout, take
from tether.limits.objective import Objective
from tether.maths.moments import typical_size
from tether.networks import Actor, Controller, Distribution, EpsilonExplorer, ReplayCritic
from tether.settings import Setting, record, settled
from tether.spaces import Observation

_SATURATED = 0.99
_NO_BONUS = "entropy_weight does nothing for continuous actions in ReplayTRPO. Set final_spread, or name PPO."
_WEIGHING_BATCHES, _LEAST_WEIGHT = 4, 1e-3


class Report(rule.Report):
    step: trust_region.StepReport
    critic_loss: Array
    q: Array
    entropy: Array
    spread: Array
    saturated_share: Array
    buffer_fill: Array


def _continuous_q(critic: ReplayCritic, observation: Observation, action: Array) -> Float[Array, "*batch signal"]:
    return critic(observation, jnp.tanh(action))[..., 0, :]


def _expected_q(
    critic: ReplayCritic, observation: Observation, distribution: Distribution, noise: Array
) -> Float[Array, "*batch signal"]:
    """Through a sampled action if actions are continuous, and summed exactly if not."""
    if distribution.mean.shape[-1]:
        return _continuous_q(critic, observation, distribution.sample(noise))
    return (critic(observation) * distribution.chances[..., 0, :, None]).sum(-2)


@record
class ReplayTRPO(trust_region.Solver, rule.Settings):
    """A replayed critic, moved by the bounded step of TRPO."""

    name: ClassVar[str] = "replay-trpo"
    enforceable: ClassVar[tuple[str, ...]] = ("advantages",)
    usual: ClassVar[rule.Usual] = rule.Usual(copies=8, batch=256, spread=defaults.first_spread)

    buffer_size: off_policy.BufferSize = 1_000_000
    random_steps: off_policy.RandomSteps = 4096
    recency: Annotated[
        float, Setting("Half of all samples come from the newest 2^-recency of the buffer; 1 is uniform", 1, 20)
    ] = 3.0
    return_steps: Annotated[int | None, defaults.RETURN_STEPS] = None
    critic_hidden: off_policy.CriticHidden = (128, 128)
    critic_steps: off_policy.CriticSteps = 32
    critic_batch: off_policy.CriticBatch = 256
    critic_optimiser: optimisers.OptimiserChoice = "soap"
    critic_learning_rate: Annotated[float | None, defaults.CRITIC_RATE] = None
    target_rate: Annotated[float | None, defaults.TARGET_RATE] = None
    actor_batch: off_policy.ActorBatch = 512
    actor_follows: Annotated[Literal["target", "critic"] | None, defaults.ACTOR_FOLLOWS] = None
    max_kl: Annotated[float, Setting("The trust region: most mean KL in one step", above=0, high=10)] = 0.05
    search_trials: trust_region.SearchTrials = 10
    search_shrink: trust_region.SearchShrink = 0.7
    search_gain: trust_region.SearchGain = 0.0
    final_spread: Annotated[float, Setting("Standard deviation of continuous actions at the end", 0.01, 1.5)] = 0.08
    saturation_penalty: Annotated[float, Setting("Weight of the squared action before its tanh", low=0)] = 0.02
    entropy_weight: Annotated[float, Setting("Weight of the entropy bonus for discrete actions", low=0)] = 0.2

    def __post_init__(self) -> None:
        optimisers.refuse_unused_rate(self, "critic_")

    def init(self, rng: np.random.Generator, problem: rule.Problem) -> State:
        off_policy.refuse_unsupported("ReplayTRPO", problem)
        spaces, network, actions = problem.spaces, problem.network, problem.spaces.actions
        if (actions.choices and actions.size > 1) or not actions.bounded:
            raise TetherError(
                "ReplayTRPO's critic takes bounded Box actions or one Discrete action, not "
                f"{', '.join(map(str, actions.leaves))}. Use PPO, TRPO or ActorCritic."
            )
        if actions.continuous and self.entropy_weight != ReplayTRPO.entropy_weight:
            warnings.warn(_NO_BONUS, stacklevel=1)
        controller = Controller.create(rng, spaces, network, squashed=bool(actions.continuous))
        epsilon = jnp.float32(self.random_steps > 0)
        explorer = EpsilonExplorer(controller, epsilon, defaults.holds_random_actions(actions))
        encoder = network.encoding(rng, spaces, for_critic=True)
        critic = ReplayCritic(rng, encoder, self.critic_hidden, problem.signals, actions)
        first_spread = jnp.float32(settled(network, spaces).initial_spread)
        optimiser = Optimiser.of(self, "critic_").init(critic)
        return off_policy.fresh_state(problem, self.buffer_size, explorer, critic, optimiser, first_spread)

    def update(
        self, state: State, rollout: Rollout, key: Array, objective: Objective, progress: Array
    ) -> tuple[State, Report]:
        critic_key, actor_key = jax.random.split(key)
        left = optimisers.remaining(self.schedule, progress)
        state = off_policy.absorb(state, rollout)
        state, critic_loss, q = self._fit_critic(state, critic_key, objective, left)
        started = state.steps >= self.random_steps
        actor, step, old = self._improve(state, actor_key, objective, left, started)
        first_spread = state.actor_state
        actor = actor.with_spread(self.final_spread + left * (first_spread - self.final_spread))
        report = Report(
            step=step,
            critic_loss=critic_loss,
            q=q * state.unit(objective.baseline)[0],
            entropy=old.entropy().mean(),
            spread=actor.spread.mean(),
            saturated_share=(jnp.abs(jnp.tanh(old.mean)) > _SATURATED).mean(),
            buffer_fill=state.buffer.fill,
        )
        return state.acting(jnp.float32(~started), actor=actor), report

    def _fit_critic(self, state: State, key: Array, objective: Objective, left: Array) -> tuple[State, Array, Array]:
        """The targets of all this update's steps are computed at once, which is much faster than one by one."""
        (place_key, noise_key), baseline = jax.random.split(key), objective.baseline
        buffer, normalise, actor = state.buffer, state.controller.normaliser, state.controller.actor
        places = buffer.favouring_new(place_key, (self.critic_steps, self.critic_batch), self.recency)
        assert self.return_steps
        first, returns = buffer.at(places), buffer.returns(places, self.return_steps, self.gamma, baseline)
        later = normalise(returns.next_observation)
        distribution = actor(later)
        future = _expected_q(state.target, later, distribution, jax.random.normal(noise_key, distribution.mean.shape))
        future = jnp.maximum(future, objective.gauge.least_returns)
        targets = returns.signals / state.unit(baseline) + returns.discount[..., None] * future
        batches = normalise(first.observation), first.action, targets

        def errors_of(critic: ReplayCritic, batch: tuple[Observation, Array, Array]) -> tuple[Array, Array]:
            observation, action, target = batch
            if actor.actions.continuous:
                q = _continuous_q(critic, observation, action)
            else:
                q = off_policy.chosen(critic(observation), action)
            return (q - target) ** 2, q

        # The signals share the critic's layers. A rare cost cannot be predicted well, and its error would crowd out the
        # reward's. So none weighs more than the reward's does.
        weights: Array | float = 1.0
        if objective.limited:
            sizes = errors_of(state.critic, take(batches, np.s_[:_WEIGHING_BATCHES]))[0].mean((0, 1)) + 1e-12
            weights = jnp.clip(sizes[0] / sizes, _LEAST_WEIGHT, 1)

        def loss(critic: ReplayCritic, batch: tuple[Observation, Array, Array]) -> tuple[Array, Any]:
            errors, q = errors_of(critic, batch)
            return (weights * errors).sum(-1).mean(), (errors.sum(-1).mean(), q[..., 0].mean())

        descend, pace = Optimiser.of(self, "critic_").descend, 0.2 + 0.8 * left
        critic, optimiser, (error, q) = descend(state.critic, state.critic_optimiser, loss, batches, pace)
        target = optax.incremental_update(critic, state.target, self.target_rate)
        return state._replace(critic=critic, target=target, critic_optimiser=optimiser), error, q

    def _improve(
        self, state: State, key: Array, objective: Objective, left: Array, started: Array
    ) -> tuple[Actor, trust_region.StepReport, Distribution]:
        place_key, noise_key = jax.random.split(key)
        places = state.buffer.favouring_new(place_key, (self.actor_batch,), self.recency)
        critic = state.target if self.actor_follows == "target" else state.critic
        observation = state.controller.normaliser(state.buffer.at(places).observation)

        def distribution_of(actor: Actor, stride: int) -> Distribution:
            distribution = actor(take(observation, np.s_[::stride]))
            return distribution._replace(log_spread=jax.lax.stop_gradient(distribution.log_spread))

        old = distribution_of(state.controller.actor, 1)
        noise = jax.random.normal(noise_key, old.mean.shape)

        def expected(distribution: Distribution) -> Float[Array, "batch signal"]:
            # Where a cost's Q falls below what is possible, it is all error, and there is nothing to gain.
            return jnp.maximum(_expected_q(critic, observation, distribution, noise), objective.gauge.least_returns)

        # Each Q is measured by how much the action matters to it. So the weights of the penalty, the bonus and the
        # multipliers mean the same on every task, and do not fade as the returns grow.
        centre = expected(old)
        if old.mean.shape[-1]:
            slopes = jax.jacrev(lambda mean: expected(old._replace(mean=mean)).sum(0))(old.mean)
            sizes = typical_size(jnp.moveaxis(slopes, 0, -1))
        else:
            gaps = critic(observation) - centre[:, None]
            sizes = typical_size(jnp.where(old.legal[:, 0, :, None], gaps, 0))
        weights = objective.weights / objective.sizes(sizes, state.unit(objective.baseline))

        def surrogate_of(distribution: Distribution) -> Array:
            gain = ((expected(distribution) - centre) @ weights).mean()
            if distribution.mean.shape[-1]:
                gain -= self.saturation_penalty * (distribution.mean**2).sum(-1).mean()
            else:
                gain += self.entropy_weight * left * distribution.entropy().mean()
            return (started * gain)[None]

        search = trust_region.LineSearch(self.search_trials, self.search_shrink, self.search_gain)
        actor, max_kl = state.controller.actor, self.max_kl * left
        return *trust_region.step(actor, distribution_of, surrogate_of, self, max_kl, search), old
