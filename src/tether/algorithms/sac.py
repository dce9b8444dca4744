"""Soft actor-critic (Haarnoja et al. 2018): maximise Q plus entropy, at a temperature that is tuned automatically.

Along the axis `column`, the reward is at 0 and each limit's cost follows. `state.target` holds the target networks,
whereas `targets` are the values that the critics are fitted to.
"""

import math
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from tether.algorithms import contract
from tether.algorithms.parts import off_policy, optimisers, q_critics
from tether.algorithms.parts.off_policy import State
from tether.algorithms.parts.optimisers import Optimiser
from tether.errors import TetherError
from tether.limits.objective import Objective
from tether.policy.controller import Controller
from tether.policy.networks import Actor, Distribution
from tether.rollout.record import Rollout, take
from tether.settings import Setting, Sizes, record
from tether.spaces import Observation

# The temperature is in the critic's units, in which a typical reward is 0.1.
_INITIAL_TEMPERATURE = 0.02
# If the target entropy cannot be reached, the temperature stops at one of these bounds.
_MIN_LOG_TEMPERATURE = math.log(1e-6)
_MAX_LOG_TEMPERATURE = math.log(10)


def _default_target_entropy(sizes: Sizes, _settings: Any) -> float:
    continuous_size = sizes.spaces.actions.continuous
    return -float(continuous_size) if continuous_size else 0.25


_TARGET_ENTROPY = Setting(
    "Entropy at which to hold the policy, or for a discrete action the fraction of the most that its legal actions "
    "allow; none means -1 for each continuous action dimension, or 0.25 for a discrete action",
    automatic=_default_target_entropy,
)
_TARGET_RATE = Setting(
    "Fraction of the way that the target networks move to the critics at each step of the actor",
    above=0,
    high=1,
    tried=(0.005, 0.05),
)


class Report(contract.Report):
    critic_loss: Array
    q: Array
    entropy: Array
    temperature: Array
    spread: Array  # the mean standard deviation of continuous actions, before the tanh
    saturated_share: Array  # the fraction of mean actions that are close to a bound
    buffer_fill: Array


class ActorState(NamedTuple):
    log_temperature: Array
    optimiser: Any  # the state of the one optimiser that trains `ActorAndTemperature`


class ActorAndTemperature(NamedTuple):
    actor: Actor
    log_temperature: Array


class _PolicyMetrics(NamedTuple):
    entropy: Array
    std: Array
    saturated_share: Array


def squashed_entropy(distribution: Distribution, noise: Float[Array, "*batch entry"]) -> Float[Array, "*batch"]:
    """The entropy of the action after its tanh. The tanh's term is estimated from one sample; the rest is exact."""
    raw_action = distribution.mean + jnp.exp(distribution.log_std) * noise
    # This is log(1 - tanh²), in a form that does not overflow.
    log_determinant = 2 * (math.log(2) - raw_action - jax.nn.softplus(-2 * raw_action)).sum(-1)
    return distribution.entropy() + log_determinant


def _minimum_of(critics: q_critics.Critics, objective: Objective) -> q_critics.Ensemble:
    return q_critics.Ensemble(critics, pessimism=1, min_q=objective.min_returns)


@record
class SAC(contract.Settings):
    """Soft actor-critic (Haarnoja et al. 2018).

    Q critics learn from a replay buffer. The actor maximises their minimum plus an entropy bonus, whose temperature is
    tuned to hold the entropy at a target. The standard deviation of continuous actions depends on the observation.

    Choose it for continuous control where `ReplayTRPO` stalls; it is slower. It takes bounded Box actions or one
    Discrete action, and neither memory nor shared networks. It enforces limits with PID or Lagrangian.

        tether.train("Pendulum-v1", tether.SAC(replay_ratio=0.5))

    Args:
        **settings: Keywords such as `replay_ratio`, `target_entropy` and `buffer_size`. docs/settings.md lists them
            all, under "SAC", and docs/algorithms/sac.md describes the algorithm.

    Raises:
        TetherError: If a setting is unknown or out of range.
    """

    name: ClassVar[str] = "sac"
    enforceable: ClassVar[tuple[str, ...]] = ("advantages",)
    defaults: ClassVar[contract.Defaults] = contract.Defaults(
        num_envs=8, batch=128, smallest_batch=64, learns_while_collecting=True
    )

    buffer_size: off_policy.BufferSize = 1_000_000
    random_steps: off_policy.AutomaticRandomSteps = None
    replay_ratio: Annotated[
        float,
        Setting("Gradient steps of the critics for each step of the environment", above=0, high=100, tried=(0.5, 2)),
    ] = 1.0
    critics: q_critics.Count = 2
    critic_hidden: off_policy.CriticHidden = (128, 128)
    critic_batch: off_policy.CriticBatch = 128
    critic_optimiser: optimisers.OptimiserChoice = "adam"
    critic_learning_rate: optimisers.LearningRate = 1e-3
    target_rate: Annotated[float, _TARGET_RATE] = 0.02
    critic_steps: Annotated[
        int, Setting("Gradient steps of the critics for each step of the actor", low=1, high=10**4, sizes="update")
    ] = 2
    actor_optimiser: optimisers.OptimiserChoice = "adam"
    actor_learning_rate: optimisers.LearningRate = 1e-3
    target_entropy: Annotated[float | None, _TARGET_ENTROPY] = None

    def __post_init__(self) -> None:
        optimisers.refuse_unused_learning_rate(self, "critic_")
        optimisers.refuse_unused_learning_rate(self, "actor_")

    def init(self, rng: np.random.Generator, problem: contract.Problem) -> State:
        is_continuous = bool(problem.spaces.actions.continuous)
        critics = q_critics.create("SAC", rng, problem, self.critic_hidden, self.critics, self.critic_optimiser)
        if not is_continuous and not 0 < (self.target_entropy or 0) < 1:
            raise TetherError(
                f"for a discrete action, target_entropy is a fraction between 0 and 1, not {self.target_entropy}."
            )
        controller = Controller.create(
            rng, problem.spaces, problem.network, squashed=is_continuous, state_dependent_std=is_continuous
        )
        log_temperature = jnp.float32(math.log(_INITIAL_TEMPERATURE))
        parameters = ActorAndTemperature(actor=controller.actor, log_temperature=log_temperature)
        actor_optimiser = Optimiser.of(self, "actor_").init(parameters)
        return off_policy.initial_state(
            problem,
            buffer_size=self.buffer_size,
            explorer=off_policy.initial_explorer(controller, self.random_steps),
            critic=critics,
            critic_optimiser=Optimiser.of(self, "critic_").init(critics),
            actor_state=ActorState(log_temperature=log_temperature, optimiser=actor_optimiser),
        )

    def update(
        self, state: State, rollout: Rollout, key: Array, objective: Objective, progress: Array
    ) -> tuple[State, Report]:
        assert self.random_steps is not None
        state = off_policy.store_rollout(state, rollout)
        weights_key, rounds_key = jax.random.split(key)
        has_started = state.steps >= self.random_steps
        rate_scale = off_policy.learning_rate_scale(optimisers.decay_factor(self.schedule, progress))
        weights = self._q_weights(state, weights_key, objective)

        def run_round(state: State, key: Array) -> tuple[State, Report]:
            """Take `critic_steps` steps of the critics, then one of the actor, temperature and target networks."""
            index_key, target_key, actor_key = jax.random.split(key, 3)
            minibatches = self._critic_minibatches(state, index_key, target_key, objective)
            critics, critic_optimiser, critic_metrics = Optimiser.of(self, "critic_").descend(
                state.critic, state.critic_optimiser, q_critics.loss, minibatches, rate_scale
            )
            state = state._replace(critic=critics, critic_optimiser=critic_optimiser)
            state, policy_metrics = self._step_actor(
                state, minibatches.observation, actor_key, objective, weights, has_started * rate_scale
            )
            state = state._replace(target=optax.incremental_update(critics, state.target, self.target_rate))

            reward_unit = state.return_unit(objective.baseline)[0]
            return state, Report(
                critic_loss=critic_metrics.squared_error,
                q=critic_metrics.mean_q * reward_unit,
                entropy=policy_metrics.entropy,
                temperature=jnp.exp(state.actor_state.log_temperature) * reward_unit,
                spread=policy_metrics.std,
                saturated_share=policy_metrics.saturated_share,
                buffer_fill=state.buffer.fill,
            )

        rounds = max(1, round(self.replay_ratio * rollout.episode_step.size / self.critic_steps))
        state, reports = off_policy.run_rounds(run_round, state, rounds_key, rounds)
        # Epsilon, the chance of a uniformly random action, is 1 until `random_steps` have passed, and then 0.
        return state.with_epsilon(jnp.float32(~has_started)), jax.tree.map(jnp.mean, reports)

    def _q_weights(self, state: State, key: Array, objective: Objective) -> Float[Array, " column"]:
        """The weight of each Q in the actor's objective. The reward's is 1, because the temperature is in its units."""
        if not objective.has_limits:
            return jnp.ones(1)
        index_key, noise_key = jax.random.split(key)
        transitions = state.buffer.at(state.buffer.uniform(index_key, (self.critic_batch,)))
        observation = state.controller.normaliser(transitions.observation)
        distribution = state.controller.actor(observation)
        noise = jax.random.normal(noise_key, distribution.mean.shape)
        sensitivity = _minimum_of(state.critic, objective).action_sensitivity(observation, distribution, noise)
        weights = objective.weights / objective.q_scales(sensitivity, state.return_unit(objective.baseline))
        return weights / weights[0]

    def _critic_minibatches(
        self, state: State, index_key: Array, noise_key: Array, objective: Objective
    ) -> q_critics.Batch:
        """Sample a round's minibatches, with their soft Bellman targets."""
        transitions = state.buffer.at(state.buffer.uniform(index_key, (self.critic_steps, self.critic_batch)))
        observation = state.controller.normaliser(transitions.observation)
        next_observation = state.controller.normaliser(transitions.next_observation)

        next_distribution = state.controller.actor(next_observation)
        noise = jax.random.normal(noise_key, next_distribution.mean.shape)
        next_value = _minimum_of(state.target, objective).expected_q(next_observation, next_distribution, noise)
        # The entropy bonus is part of the reward's value, and not of the costs'.
        temperature = jnp.exp(state.actor_state.log_temperature)
        next_value = next_value.at[..., 0].add(temperature * squashed_entropy(next_distribution, noise))

        rewards_and_costs = (transitions.rewards_and_costs - objective.baseline) / state.return_unit(objective.baseline)
        discount = self.gamma * ~transitions.terminated
        targets = rewards_and_costs + discount[..., None] * next_value
        return q_critics.Batch(observation=observation, action=transitions.action, target=targets)

    def _step_actor(
        self,
        state: State,
        observations: Observation,
        key: Array,
        objective: Objective,
        weights: Float[Array, " column"],
        rate_scale: Array,
    ) -> tuple[State, _PolicyMetrics]:
        """Take one gradient step of the actor and the temperature, on the first minibatch of `observations`."""

        def loss(parameters: ActorAndTemperature, observation: Observation) -> tuple[Array, _PolicyMetrics]:
            distribution = parameters.actor(observation)
            noise = jax.random.normal(key, distribution.mean.shape)
            q = (_minimum_of(state.critic, objective).expected_q(observation, distribution, noise) @ weights).mean()
            entropy = squashed_entropy(distribution, noise).mean()
            target_entropy = jnp.float32(self.target_entropy)
            if not q_critics.is_continuous(distribution):
                max_entropy = jnp.log(distribution.legal.sum(-1)).mean()
                target_entropy = max_entropy * target_entropy
            temperature_loss = parameters.log_temperature * jax.lax.stop_gradient(entropy - target_entropy)
            temperature = jax.lax.stop_gradient(jnp.exp(parameters.log_temperature))
            metrics = _PolicyMetrics(
                entropy=entropy,
                std=jnp.exp(distribution.log_std).mean(),
                saturated_share=off_policy.saturated_share(distribution),
            )
            return temperature_loss - q - temperature * entropy, metrics

        parameters = ActorAndTemperature(
            actor=state.controller.actor, log_temperature=state.actor_state.log_temperature
        )
        parameters, optimiser_state, metrics = Optimiser.of(self, "actor_").descend(
            parameters, state.actor_state.optimiser, loss, take(observations, np.s_[:1]), rate_scale
        )
        log_temperature = jnp.clip(parameters.log_temperature, _MIN_LOG_TEMPERATURE, _MAX_LOG_TEMPERATURE)
        actor_state = ActorState(log_temperature=log_temperature, optimiser=optimiser_state)
        return state.with_actor(parameters.actor)._replace(actor_state=actor_state), metrics
