"""SAC (Haarnoja et al. 2018): Adam on Q plus entropy, at a temperature that holds the entropy to a target."""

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
from tether.settings import Setting, record

# In the critic's units, in which a typical reward is 0.1.
_FIRST_TEMPERATURE = 0.02
# Where the target cannot be reached, the temperature stops at these.
_LOG_TEMPERATURE_RANGE = math.log(1e-6), math.log(10)
_TARGET_ENTROPY = Setting(
    "Entropy to hold the policy at, for a choice as a share of the most that the legal actions allow; "
    "none is -1 for each continuous entry, or 0.25",
    automatic=lambda sizes, _: -float(sizes.spaces.actions.continuous) or 0.25,
)


class Report(contract.Report):
    critic_loss: Array
    q: Array
    entropy: Array
    temperature: Array
    spread: Array
    saturated_share: Array
    buffer_fill: Array


class Tuned(NamedTuple):
    """What one optimiser moves."""

    actor: Actor
    log_temperature: Array


class ActorState(NamedTuple):
    log_temperature: Array
    optimiser: Any


def entropy(distribution: Distribution, noise: Array) -> Float[Array, "*batch"]:
    """Of the action after its tanh. The tanh's part is estimated from one sample, and the rest is exact."""
    raw = distribution.mean + jnp.exp(distribution.log_std) * noise
    return distribution.entropy() + 2 * (math.log(2) - raw - jax.nn.softplus(-2 * raw)).sum(-1)


def _lowest(critics: q_critics.Critics, objective: Objective) -> q_critics.Panel:
    return q_critics.Panel(critics, 1, objective.estimator.least_returns)


@record
class SAC(contract.Settings):
    """Soft actor-critic, with a spread that depends on the observation."""

    name: ClassVar[str] = "sac"
    enforceable: ClassVar[tuple[str, ...]] = ("advantages",)
    defaults: ClassVar[contract.Defaults] = contract.Defaults(num_envs=8, batch=128, smallest_batch=64)

    buffer_size: off_policy.BufferSize = 1_000_000
    random_steps: off_policy.RandomStart = None
    replay_ratio: Annotated[
        float,
        Setting("Gradient steps of the critics for each step of the environment", above=0, high=100, tried=(0.5, 2)),
    ] = 1.0
    critics: q_critics.Count = 2
    critic_hidden: off_policy.CriticHidden = (128, 128)
    critic_batch: off_policy.CriticBatch = 128
    critic_optimiser: optimisers.OptimiserChoice = "adam"
    critic_learning_rate: optimisers.LearningRate = 1e-3
    target_rate: Annotated[
        float,
        Setting("Share of the way the targets move with each step of the actor", above=0, high=1, tried=(0.005, 0.05)),
    ] = 0.02
    critic_steps: Annotated[int, Setting("Steps of the critics to one of the actor", 1, 10**4, sizes="update")] = 2
    actor_optimiser: optimisers.OptimiserChoice = "adam"
    actor_learning_rate: optimisers.LearningRate = 1e-3
    target_entropy: Annotated[float | None, _TARGET_ENTROPY] = None

    def __post_init__(self) -> None:
        for prefix in ("critic_", "actor_"):
            optimisers.refuse_unused_rate(self, prefix)

    def init(self, rng: np.random.Generator, problem: contract.Problem) -> State:
        continuous = bool(problem.spaces.actions.continuous)
        critics = q_critics.create("SAC", rng, problem, self.critic_hidden, self.critics, self.critic_optimiser)
        if not continuous and not 0 < (self.target_entropy or 0) < 1:
            raise TetherError(f"for a choice, target_entropy is a share between 0 and 1, not {self.target_entropy}.")
        controller = Controller.create(
            rng, problem.spaces, problem.network, squashed=continuous, state_dependent_std=continuous
        )
        tuned = Tuned(controller.actor, jnp.float32(math.log(_FIRST_TEMPERATURE)))
        actor_state = ActorState(tuned.log_temperature, Optimiser.of(self, "actor_").init(tuned))
        explorer = off_policy.starting_at_random(controller, self.random_steps)
        optimiser = Optimiser.of(self, "critic_").init(critics)
        return off_policy.fresh_state(problem, self.buffer_size, explorer, critics, optimiser, actor_state)

    def update(
        self, state: State, rollout: Rollout, key: Array, objective: Objective, progress: Array
    ) -> tuple[State, Report]:
        state, (first_key, key) = off_policy.absorb(state, rollout), jax.random.split(key)
        assert self.random_steps is not None
        started, pace = state.steps >= self.random_steps, off_policy.pace(optimisers.remaining(self.schedule, progress))
        weights = self._weights(state, first_key, objective)

        def once(state: State, key: Array) -> tuple[State, Report]:
            return self._round(state, key, objective, weights, pace, started)

        rounds = max(1, round(self.replay_ratio * rollout.episode_step.size / self.critic_steps))
        state, reports = off_policy.repeated(once, state, key, rounds)
        return state.acting(jnp.float32(~started)), jax.tree.map(jnp.mean, reports)

    def _weights(self, state: State, key: Array, objective: Objective) -> Float[Array, " signal"]:
        """The price of each Q in the reward's units, which are the temperature's too."""
        if not objective.limited:
            return jnp.ones(1)
        place_key, noise_key = jax.random.split(key)
        seen = state.buffer.at(state.buffer.uniform(place_key, (self.critic_batch,))).observation
        observation = state.controller.normaliser(seen)
        distribution = state.controller.actor(observation)
        noise = jax.random.normal(noise_key, distribution.mean.shape)
        leverage = _lowest(state.critic, objective).leverage(observation, distribution, noise)
        weights = objective.weights / objective.sizes(leverage, state.unit(objective.baseline))
        return weights / weights[0]

    def _round(
        self, state: State, key: Array, objective: Objective, weights: Array, pace: Array, started: Array
    ) -> tuple[State, Report]:
        """Some steps of the critics, and then one each of the actor, the temperature and the targets."""
        place_key, later_key, noise_key = jax.random.split(key, 3)
        steps = state.buffer.at(state.buffer.uniform(place_key, (self.critic_steps, self.critic_batch)))
        normalise, unit = state.controller.normaliser, state.unit(objective.baseline)
        tuned = Tuned(state.controller.actor, state.actor_state.log_temperature)
        observation, later = normalise(steps.observation), normalise(steps.next_observation)

        following = tuned.actor(later)
        noise = jax.random.normal(later_key, following.mean.shape)
        future = _lowest(state.target, objective).expected(later, following, noise)
        future = future.at[..., 0].add(jnp.exp(tuned.log_temperature) * entropy(following, noise))
        targets = (steps.rewards_and_costs - objective.baseline) / unit + (self.gamma * ~steps.terminated)[
            ..., None
        ] * future
        batches = q_critics.Batch(observation, steps.action, targets)
        critics, critic_optimiser, (error, q) = Optimiser.of(self, "critic_").descend(
            state.critic, state.critic_optimiser, q_critics.loss, batches, pace
        )

        def loss(tuned: Tuned, observation: Any) -> tuple[Array, tuple[Array, Array, Array]]:
            distribution = tuned.actor(observation)
            noise = jax.random.normal(noise_key, distribution.mean.shape)
            gain = (_lowest(critics, objective).expected(observation, distribution, noise) @ weights).mean()
            found, fixed = entropy(distribution, noise).mean(), jax.lax.stop_gradient
            most = 1 if distribution.mean.shape[-1] else jnp.log(distribution.legal.sum(-1)).mean()
            excess = tuned.log_temperature * fixed(found - most * jnp.float32(self.target_entropy))
            figures = found, jnp.exp(distribution.log_std).mean(), off_policy.saturated_share(distribution)
            return excess - gain - fixed(jnp.exp(tuned.log_temperature)) * found, figures

        tuned, optimiser, (found, spread, saturated) = Optimiser.of(self, "actor_").descend(
            tuned, state.actor_state.optimiser, loss, take(observation, np.s_[:1]), started * pace
        )
        actor_state = ActorState(jnp.clip(tuned.log_temperature, *_LOG_TEMPERATURE_RANGE), optimiser)
        target = optax.incremental_update(critics, state.target, self.target_rate)
        state = state._replace(
            critic=critics, target=target, critic_optimiser=critic_optimiser, actor_state=actor_state
        )
        temperature = jnp.exp(actor_state.log_temperature) * unit[0]
        report = Report(error, q * unit[0], found, temperature, spread, saturated, state.buffer.fill)
        return state.acting(state.explorer.epsilon, actor=tuned.actor), report
