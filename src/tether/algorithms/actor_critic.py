"""Actor-critic with replay: a critic learns from uniform samples, and the actor from the most recent ones."""

from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from tether.algorithms import contract
from tether.algorithms.parts import off_policy, optimisers
from tether.algorithms.parts.off_policy import State
from tether.errors import TetherError
from tether.limits.objective import Objective
from tether.maths.moments import centre, typical_size
from tether.maths.returns import discounted_sums, surprises
from tether.policy.controller import Controller
from tether.policy.explorers import EpsilonExplorer
from tether.policy.networks import Actor, Distribution, ReplayCritic
from tether.rollout.record import Rollout, take
from tether.rollout.replay import Indices, Transitions
from tether.settings import Setting, record
from tether.spaces import Actions, Observation


class Report(contract.Report):
    """The losses and the ratio are NaN in an update where that network sat still."""

    actor_loss: Array
    critic_loss: Array
    importance_ratio: Array
    entropy: Array
    epsilon: Array
    buffer_fill: Array


class Lookahead(NamedTuple):
    """A first step, with the n-step estimate of its value. `errors` is that estimate less the critic's own."""

    first: Transitions
    targets: Float[Array, "*batch signal"]
    errors: Float[Array, "*batch signal"]
    ratio: Float[Array, "*batch"]


@record
class ActorCritic(contract.Settings):
    """Actor-critic with a replay buffer."""

    name: ClassVar[str] = "actor-critic"
    enforceable: ClassVar[tuple[str, ...]] = ("advantages",)
    defaults: ClassVar[contract.Defaults] = contract.Defaults(num_envs=16, batch=128)

    critic: Annotated[Literal["v", "q"], Setting("Value of states, or of each Discrete action in them")] = "v"
    bootstrap: Annotated[
        Literal["expected", "max"], Setting("Whether a Q critic looks ahead by the policy or by the best action")
    ] = "expected"
    return_steps: Annotated[
        int, Setting("Rewards summed in a target before it bootstraps", 1, 256, tried=(1, 3, 10))
    ] = 5
    target: Annotated[Literal["soft", "copy", "none"], Setting("How the target network follows the critic")] = "soft"
    target_rate: Annotated[
        float, Setting("Share of the way the target moves to the critic in an update", above=0, high=1)
    ] = 0.2
    target_period: Annotated[int, Setting("Updates from one copy of the critic to the next", low=1, high=10**9)] = 10
    buffer_size: off_policy.BufferSize = 50_000
    learning_starts: Annotated[int, Setting("Steps in the buffer before learning starts", 0, 2 * 10**9)] = 1000
    random_steps: off_policy.RandomSteps = 0
    epsilon: Annotated[float, Setting("Share of actions drawn uniformly, at the start", low=0, high=1)] = 0.05
    final_epsilon: Annotated[float, Setting("That share at the end of its fall", low=0, high=1)] = 0.0
    epsilon_span: Annotated[float, Setting("Share of the run over which epsilon falls", above=0, high=1)] = 0.5
    critic_hidden: off_policy.CriticHidden = (64, 64)
    critic_period: Annotated[int, Setting("The critic learns in every n-th update", low=1, high=10**9)] = 1
    critic_steps: off_policy.CriticSteps = 4
    critic_batch: off_policy.CriticBatch = 128
    critic_optimiser: optimisers.OptimiserChoice = "adam"
    critic_learning_rate: optimisers.LearningRate = 1e-3
    actor_period: Annotated[int, Setting("The actor learns in every n-th update", low=1, high=10**9)] = 1
    actor_batch: off_policy.ActorBatch = 256
    actor_optimiser: optimisers.OptimiserChoice = "adam"
    actor_learning_rate: optimisers.LearningRate = 1e-3
    entropy_weight: Annotated[float, Setting("Weight of the entropy bonus, at the start", low=0, tried=(0.01, 0.2))] = (
        0.05
    )
    max_grad_norm: optimisers.MaxGradNorm = 1.0

    def __post_init__(self) -> None:
        optimisers.refuse_unused_rate(self, "critic_")
        optimisers.refuse_unused_rate(self, "actor_")
        if self.critic == "v" and self.bootstrap == "max":
            raise TetherError('bootstrap="max" needs a value for each action. Use critic="q".')
        if self.learning_starts > self.buffer_size:
            raise TetherError("learning_starts is more than buffer_size, so learning would never start.")

    def _optimiser(self, whose: str) -> optimisers.Optimiser:
        return optimisers.Optimiser.of(self, f"{whose}_", self.max_grad_norm)

    def init(self, rng: np.random.Generator, problem: contract.Problem) -> State:
        off_policy.refuse_unsupported("ActorCritic", problem)
        spaces, network, actions = problem.spaces, problem.network, problem.spaces.actions
        if self.critic == "q" and (actions.continuous or actions.size > 1):
            raise TetherError(
                f"ActorCritic's Q critic takes one Discrete action, not {', '.join(map(str, actions.leaves))}. "
                'Use critic="v".'
            )
        explorer = EpsilonExplorer(Controller.create(rng, spaces, network), self._epsilon(*jnp.zeros(2)))
        encoder, valued = network.encoding(rng, spaces, for_critic=True), actions if self.critic == "q" else Actions(())
        critic = ReplayCritic(rng, encoder, self.critic_hidden, problem.num_returns, valued)
        states = self._optimiser("critic").init(critic), self._optimiser("actor").init(explorer.controller.actor)
        return off_policy.fresh_state(problem, self.buffer_size, explorer, critic, *states)

    def update(
        self, state: State, rollout: Rollout, key: Array, objective: Objective, progress: Array
    ) -> tuple[State, Report]:
        epsilon, pace = state.explorer.epsilon, optimisers.remaining(self.schedule, progress)
        state = off_policy.absorb(state, rollout)
        ready, idle = state.steps >= self.learning_starts, jnp.float32(jnp.nan)
        critic, critic_optimiser, (critic_loss, ratio) = jax.lax.cond(
            ready & (state.updates % self.critic_period == 0),
            lambda: self._fit_critic(state, key, objective, pace),
            lambda: (state.critic, state.critic_optimiser, (idle, idle)),
        )
        rate = {"soft": self.target_rate, "copy": state.updates % self.target_period == 0, "none": 1}[self.target]
        target = optax.incremental_update(critic, state.target, jnp.float32(rate))
        state = state._replace(critic=critic, target=target, critic_optimiser=critic_optimiser)
        actor, actor_optimiser, (actor_loss, entropy) = jax.lax.cond(
            ready & (state.updates % self.actor_period == 0),
            lambda: self._improve(state, objective, pace),
            lambda: (state.controller.actor, state.actor_state, (idle, idle)),
        )
        report = Report(actor_loss, critic_loss, ratio, entropy, epsilon, state.buffer.fill)
        return state.acting(self._epsilon(state.steps, progress), actor=actor)._replace(
            actor_state=actor_optimiser
        ), report

    def _epsilon(self, steps: Array, progress: Array) -> Array:
        fallen = jnp.minimum(progress / self.epsilon_span, 1)
        return jnp.where(steps < self.random_steps, 1, self.epsilon + fallen * (self.final_epsilon - self.epsilon))

    def _followed(self, q: Array, distribution: Distribution, objective: Objective) -> Float[Array, "*batch column"]:
        """The chance of each column under the policy that the critic evaluates."""
        if self.critic == "v":
            return jnp.ones(q.shape[:-1])
        if self.bootstrap == "expected":
            return distribution.probs[..., 0, :]
        # One legal action is best by the mix of all signals, and every signal follows that one.
        best = jnp.argmax(jnp.where(distribution.legal[..., 0, :], q @ objective.weights, -jnp.inf), -1)
        return jax.nn.one_hot(best, q.shape[-2])

    def look_ahead(self, state: State, critic: ReplayCritic, places: Indices, objective: Objective) -> Lookahead:
        """Sums later surprises, each cut by the truncated ratios before it (V-trace and Retrace)."""
        window = state.buffer.window(places, self.return_steps)
        steps, normalise, actor = state.buffer.at(window.places), state.controller.normaliser, state.controller.actor
        here, there = normalise(steps.observation), normalise(steps.next_observation)
        q, next_q, distribution = critic(here), critic(there), actor(here)
        next_value = (self._followed(next_q, actor(there), objective)[..., None] * next_q).sum(-2)
        value = off_policy.chosen(q, steps.action)
        rewards_and_costs = (steps.rewards_and_costs - objective.baseline) / state.unit(objective.baseline)
        errors = surprises(rewards_and_costs, value, next_value, steps.terminated[..., None], self.gamma)
        chance = jnp.exp(distribution.log_prob(steps.action) - steps.log_prob)
        trace = jnp.minimum(chance, 1)
        if self.bootstrap == "max":
            trace = off_policy.chosen(self._followed(q, distribution, objective)[..., None], steps.action)[..., 0]
        # Row t is followed into row t + 1 as far as the policy would have taken the action there.
        carried = self.gamma * jnp.roll(jnp.where(window.valid, trace, 0).at[0].set(0), -1, 0)
        total = discounted_sums(jnp.where(window.valid[..., None], errors, 0), carried[..., None])[0]
        first = take(steps, 0)._replace(observation=take(here, 0))
        return Lookahead(first, value[0] + total, total, chance[0])

    def _fit_critic(self, state: State, key: Array, objective: Objective, pace: Array) -> tuple[Any, Any, Any]:
        def loss(critic: ReplayCritic, places: Indices) -> tuple[Array, tuple[Array, Array]]:
            teacher = jax.lax.stop_gradient(critic) if self.target == "none" else state.target
            ahead = self.look_ahead(state, teacher, places, objective)
            errors = off_policy.chosen(critic(ahead.first.observation), ahead.first.action) - ahead.targets
            # Q is told which action was taken. V is not, so its first action needs a ratio too.
            weight = jnp.minimum(ahead.ratio, 1) if self.critic == "v" else 1
            error = (weight * (errors**2).sum(-1)).mean()
            return error, (error, ahead.ratio.mean())

        places = state.buffer.uniform(key, (self.critic_steps, self.critic_batch))
        return self._optimiser("critic").descend(state.critic, state.critic_optimiser, loss, places, pace)

    def _improve(self, state: State, objective: Objective, pace: Array) -> tuple[Any, Any, Any]:
        ahead = self.look_ahead(state, state.critic, state.buffer.recent(self.actor_batch), objective)
        observation: Observation = ahead.first.observation
        if self.critic == "v":
            advantage = centre(ahead.errors)
        else:
            q, old = state.critic(observation), state.controller.actor(observation)
            advantage = jnp.where(old.legal[:, 0, :, None], q - old.probs @ q, 0)
        mixed = advantage / typical_size(advantage) @ objective.weights

        def loss(actor: Actor, _: Any) -> tuple[Array, tuple[Array, Array]]:
            distribution = actor(observation)
            if self.critic == "v":
                gain = jnp.minimum(ahead.ratio, 1) * mixed * distribution.log_prob(ahead.first.action)
            else:
                # Summed over all actions, the gradient does not depend on which was taken, and needs no ratio.
                gain = (distribution.probs[:, 0] * mixed).sum(-1)
            entropy = distribution.entropy().mean()
            total = -gain.mean() - self.entropy_weight * pace * entropy
            return total, (total, entropy)

        return self._optimiser("actor").descend(state.controller.actor, state.actor_state, loss, jnp.zeros(1), pace)
