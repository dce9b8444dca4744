"""Actor-critic with replay: the critic learns from uniform samples, and the actor from the most recent steps.

Along the axis `column`, the reward is at 0 and each limit's cost follows. `objective.weights` combines the columns.
`state.target` is the target network, whereas `targets` are the values that the critic is fitted to.
A distribution's `probs` and `legal` have an axis of discrete actions. A Q critic allows only one, hence `[..., 0, :]`.
"""

from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from tether.algorithms import contract
from tether.algorithms.parts import off_policy, optimisers
from tether.algorithms.parts.off_policy import State
from tether.algorithms.parts.optimisers import Optimiser
from tether.errors import TetherError
from tether.limits.objective import Objective
from tether.maths.moments import centre, root_mean_square
from tether.maths.returns import discounted_sums, td_errors
from tether.policy.controller import Controller
from tether.policy.explorers import EpsilonExplorer
from tether.policy.networks import Actor, Distribution, ReplayCritic
from tether.rollout.record import Rollout, take
from tether.rollout.replay import Indices, Transitions
from tether.settings import Setting, record
from tether.spaces import Actions


class Report(contract.Report):
    """In an update that skips the actor or the critic, the metrics of that network are NaN."""

    actor_loss: Array
    critic_loss: Array
    importance_ratio: Array
    entropy: Array
    epsilon: Array
    buffer_fill: Array


class NStepEstimate(NamedTuple):
    """Replayed transitions, each with an n-step estimate of its value."""

    transitions: Transitions  # their observations are normalised
    targets: Float[Array, "*batch column"]
    errors: Float[Array, "*batch column"]  # the targets less the critic's own values
    importance_ratio: Float[Array, "*batch"]  # of the action, under the current policy against the behaviour policy


@record
class ActorCritic(contract.Settings):
    """Actor-critic with a replay buffer.

    A V or Q critic learns by temporal differences from uniform samples of the buffer, corrected by truncated importance
    ratios (Espeholt et al. 2018, arXiv 1802.01561). The actor follows the policy gradient on the most recent steps.
    Use it as a simple off-policy baseline. The V critic takes any actions, and the Q critic one Discrete action.
    It takes neither memory nor shared networks, and enforces limits with PID or Lagrangian.

        tether.train("CartPole-v1", tether.ActorCritic(critic="q"))

    Args:
        **settings: Keywords such as `critic`, `target`, `epsilon` and `buffer_size`. docs/settings.md lists them all,
            under "ActorCritic", and docs/algorithms/actor-critic.md describes the algorithm.

    Raises:
        TetherError: If a setting is unknown, is out of range, or contradicts another.
    """

    name: ClassVar[str] = "actor-critic"
    enforceable: ClassVar[tuple[str, ...]] = ("advantages",)
    defaults: ClassVar[contract.Defaults] = contract.Defaults(num_envs=16, batch=128, learns_while_collecting=True)

    critic: Annotated[
        Literal["v", "q"], Setting("Whether the critic learns state values, or the value of each Discrete action")
    ] = "v"
    bootstrap: Annotated[
        Literal["expected", "max"],
        Setting("Whether a Q critic bootstraps from the policy's expected value or from the best action's"),
    ] = "expected"
    return_steps: Annotated[
        int, Setting("Rewards summed in a target before it bootstraps", low=1, high=256, tried=(1, 3, 10))
    ] = 5
    target: Annotated[Literal["soft", "copy", "none"], Setting("How the target network follows the critic")] = "soft"
    target_rate: Annotated[
        float, Setting("Fraction of the way that a soft target moves to the critic in each update", above=0, high=1)
    ] = 0.2
    target_period: Annotated[
        int, Setting("Updates between copies of the critic to the target network, if target is copy", low=1, high=10**9)
    ] = 10
    buffer_size: off_policy.BufferSize = 50_000
    learning_starts: Annotated[int, Setting("Steps in the buffer before learning starts", low=0, high=2 * 10**9)] = 1000
    random_steps: off_policy.RandomSteps = 0
    epsilon: Annotated[float, Setting("Initial probability of a uniformly random action", low=0, high=1)] = 0.05
    final_epsilon: Annotated[float, Setting("Final probability of a uniformly random action", low=0, high=1)] = 0.0
    epsilon_span: Annotated[
        float, Setting("Fraction of the run over which epsilon moves to final_epsilon", above=0, high=1)
    ] = 0.5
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
    entropy_weight: Annotated[float, Setting("Initial weight of the entropy bonus", low=0, tried=(0.01, 0.2))] = 0.05
    max_grad_norm: optimisers.MaxGradNorm = 1.0

    def __post_init__(self) -> None:
        optimisers.refuse_unused_learning_rate(self, "critic_")
        optimisers.refuse_unused_learning_rate(self, "actor_")
        if self.critic == "v" and self.bootstrap == "max":
            raise TetherError('bootstrap="max" needs a value for each action. Use critic="q".')
        if self.learning_starts > self.buffer_size:
            raise TetherError("learning_starts is more than buffer_size, so learning would never start.")

    def init(self, rng: np.random.Generator, problem: contract.Problem) -> State:
        off_policy.refuse_unsupported_network("ActorCritic", problem)
        actions = problem.spaces.actions
        if self.critic == "q" and (actions.continuous or actions.size > 1):
            raise TetherError(
                f"ActorCritic's Q critic takes one Discrete action, not {', '.join(map(str, actions.leaves))}. "
                'Use critic="v".'
            )
        controller = Controller.create(rng, problem.spaces, problem.network)
        encoder = problem.network.encoding(rng, problem.input_spaces, for_critic=True)
        critic_actions = actions if self.critic == "q" else Actions(())
        critic = ReplayCritic(rng, encoder, self.critic_hidden, problem.num_returns, critic_actions)
        return off_policy.initial_state(
            problem,
            buffer_size=self.buffer_size,
            explorer=EpsilonExplorer(controller, self._epsilon_at(steps=jnp.zeros(()), progress=jnp.zeros(()))),
            critic=critic,
            critic_optimiser=self._optimiser("critic_").init(critic),
            actor_state=self._optimiser("actor_").init(controller.actor),
        )

    def update(
        self, state: State, rollout: Rollout, key: Array, objective: Objective, progress: Array
    ) -> tuple[State, Report]:
        decay = optimisers.decay_factor(self.schedule, progress)
        state = off_policy.store_rollout(state, rollout)
        has_started = state.steps >= self.learning_starts
        nan = jnp.float32(jnp.nan)

        critic, critic_optimiser, (critic_loss, importance_ratio) = jax.lax.cond(
            has_started & (state.updates % self.critic_period == 0),
            lambda: self._fit_critic(state, key, objective, decay),
            lambda: (state.critic, state.critic_optimiser, (nan, nan)),
        )
        target = optax.incremental_update(critic, state.target, self._target_rate_at(state.updates))
        state = state._replace(critic=critic, target=target, critic_optimiser=critic_optimiser)

        actor, actor_optimiser, (actor_loss, entropy) = jax.lax.cond(
            has_started & (state.updates % self.actor_period == 0),
            lambda: self._step_actor(state, objective, decay),
            lambda: (state.controller.actor, state.actor_state, (nan, nan)),
        )
        state = state.with_actor(actor)._replace(actor_state=actor_optimiser)

        report = Report(
            actor_loss=actor_loss,
            critic_loss=critic_loss,
            importance_ratio=importance_ratio,
            entropy=entropy,
            epsilon=state.explorer.epsilon,
            buffer_fill=state.buffer.fill,
        )
        return state.with_epsilon(self._epsilon_at(state.steps, progress)), report

    def _optimiser(self, prefix: str) -> Optimiser:
        return Optimiser.of(self, prefix, self.max_grad_norm)

    def _epsilon_at(self, steps: Array, progress: Array) -> Array:
        fraction = jnp.minimum(progress / self.epsilon_span, 1)
        return jnp.where(steps < self.random_steps, 1, self.epsilon + fraction * (self.final_epsilon - self.epsilon))

    def _target_rate_at(self, updates: Array) -> Array:
        if self.target == "soft":
            return jnp.float32(self.target_rate)
        if self.target == "copy":
            return jnp.float32(updates % self.target_period == 0)
        return jnp.float32(1)

    def _target_policy(
        self, q: Float[Array, "*batch action column"], distribution: Distribution, objective: Objective
    ) -> Float[Array, "*batch action"]:
        """The probability of each action under the policy that the critic evaluates. A V critic has one "action"."""
        if self.critic == "v":
            return jnp.ones(q.shape[:-1])
        if self.bootstrap == "expected":
            return distribution.probs[..., 0, :]
        # The reward and every cost bootstrap from the same action: the legal one with the best weighted Q.
        best = jnp.argmax(jnp.where(distribution.legal[..., 0, :], q @ objective.weights, -jnp.inf), -1)
        return jax.nn.one_hot(best, q.shape[-2])

    def n_step_estimate(
        self, state: State, critic: ReplayCritic, indices: Indices, objective: Objective
    ) -> NStepEstimate:
        """Sum the TD errors that follow each index, weighted by truncated importance ratios (V-trace and Retrace).

        The window adds a first axis of consecutive steps, on which row 0 is the sampled step itself.
        """
        window = state.buffer.window(indices, self.return_steps)
        steps = state.buffer.at(window.indices)
        actor = state.controller.actor
        observation = state.controller.normaliser(steps.observation)
        next_observation = state.controller.normaliser(steps.next_observation)

        q = critic(observation)
        next_q = critic(next_observation)
        next_policy = self._target_policy(next_q, actor(next_observation), objective)
        next_value = (next_policy[..., None] * next_q).sum(-2)
        value = off_policy.at_action(q, steps.action)
        rewards_and_costs = (steps.rewards_and_costs - objective.baseline) / state.return_unit(objective.baseline)
        errors = td_errors(rewards_and_costs, value, next_value, steps.terminated[..., None], self.gamma)

        distribution = actor(observation)
        importance_ratio = jnp.exp(distribution.log_prob(steps.action) - steps.log_prob)
        if self.bootstrap == "max":
            # The trace is 1 where the best action was taken, and 0 elsewhere.
            policy = self._target_policy(q, distribution, objective)
            trace = off_policy.at_action(policy[..., None], steps.action)[..., 0]
        else:
            trace = jnp.minimum(importance_ratio, 1)
        # The sum carries on from row t to row t + 1 with the trace of the action in row t + 1.
        next_trace = jnp.roll(jnp.where(window.valid, trace, 0).at[0].set(0), -1, 0)
        discounts = self.gamma * next_trace
        n_step_error = discounted_sums(jnp.where(window.valid[..., None], errors, 0), discounts[..., None])[0]
        return NStepEstimate(
            transitions=take(steps, 0)._replace(observation=take(observation, 0)),
            targets=value[0] + n_step_error,
            errors=n_step_error,
            importance_ratio=importance_ratio[0],
        )

    def _fit_critic(self, state: State, key: Array, objective: Objective, decay: Array) -> tuple[Any, Any, Any]:
        """Return the critic, its optimiser's state, and the pair of its loss and the mean importance ratio."""

        def loss(critic: ReplayCritic, indices: Indices) -> tuple[Array, tuple[Array, Array]]:
            target_critic = jax.lax.stop_gradient(critic) if self.target == "none" else state.target
            estimate = self.n_step_estimate(state, target_critic, indices, objective)
            transitions = estimate.transitions
            errors = off_policy.at_action(critic(transitions.observation), transitions.action) - estimate.targets
            # Q is conditioned on the first action. V is not, so that action needs an importance ratio too.
            weight = jnp.minimum(estimate.importance_ratio, 1) if self.critic == "v" else 1
            critic_loss = (weight * (errors**2).sum(-1)).mean()
            return critic_loss, (critic_loss, estimate.importance_ratio.mean())

        indices = state.buffer.uniform(key, (self.critic_steps, self.critic_batch))
        return self._optimiser("critic_").descend(state.critic, state.critic_optimiser, loss, indices, decay)

    def _step_actor(self, state: State, objective: Objective, decay: Array) -> tuple[Any, Any, Any]:
        """Return the actor, its optimiser's state, and the pair of its loss and its entropy."""
        estimate = self.n_step_estimate(state, state.critic, state.buffer.recent(self.actor_batch), objective)
        observation = estimate.transitions.observation
        if self.critic == "v":
            advantages = centre(estimate.errors)
        else:
            q = state.critic(observation)
            old_distribution = state.controller.actor(observation)
            advantages = jnp.where(old_distribution.legal[:, 0, :, None], q - old_distribution.probs @ q, 0)
        advantage = (advantages / root_mean_square(advantages)) @ objective.weights

        def loss(actor: Actor, _: Any) -> tuple[Array, tuple[Array, Array]]:
            distribution = actor(observation)
            if self.critic == "v":
                log_prob = distribution.log_prob(estimate.transitions.action)
                surrogate = jnp.minimum(estimate.importance_ratio, 1) * advantage * log_prob
            else:
                # A sum over all actions does not depend on which one was taken, so it needs no importance ratio.
                surrogate = (distribution.probs[:, 0] * advantage).sum(-1)
            entropy = distribution.entropy().mean()
            actor_loss = -surrogate.mean() - self.entropy_weight * decay * entropy
            return actor_loss, (actor_loss, entropy)

        # The loss already holds its data, so one placeholder minibatch asks for one step.
        one_step = jnp.zeros(1)
        return self._optimiser("actor_").descend(state.controller.actor, state.actor_state, loss, one_step, decay)
