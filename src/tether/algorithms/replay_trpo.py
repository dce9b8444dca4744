"""ReplayTRPO: Q critics are fitted from replay, and the actor maximises them by TRPO's trust-region steps.

On the last axis of a Q, the reward is at 0 and each limit's cost follows. `state.target` holds the target networks,
whereas `targets` are the values that the critics are fitted to. `update_limits` are the restraints of a warm start.
"""

import warnings
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from tether.algorithms import contract
from tether.algorithms.parts import off_policy, optimisers, q_critics, trust_region
from tether.algorithms.parts.off_policy import State
from tether.algorithms.parts.optimisers import Optimiser
from tether.limits.objective import Objective, UpdateLimits
from tether.parallel_update import in_parallel
from tether.policy.controller import Controller
from tether.policy.networks import Actor, Distribution
from tether.rollout.record import Rollout, take
from tether.rollout.replay import Indices
from tether.settings import Setting, Sizes, record, with_automatic_values
from tether.spaces import Observation

# The targets use a Q half-way between the critics' mean and their minimum, and the actor maximises the mean.
# If both used the minimum, every untried action would look bad, and a lander might hover for ever.
_TARGET_PESSIMISM = 0.5
# A critic can tell actions apart once they change Q by this fraction of its standard deviation over states.
_MIN_DETECTABLE_EFFECT = 0.1
# While one action has less effect than that, a target sums up to this many rewards.
_MAX_RETURN_STEPS = 8
# The horizon, 1 / (1 - gamma), starts at the first of these numbers of steps, and never passes the second.
# It changes during the first half of the run.
_FIRST_HORIZON = 100
_MAX_HORIZON = 400
# Half of all samples come from the newest 2^-recency of the buffer.
_RECENCY = 3.0
# In each round, the target networks move this fraction of the way to the critics.
_TARGET_RATE = 0.75
# The weight of a penalty on the squared mean action before its tanh, whose gradient vanishes near the bounds.
_SATURATION_PENALTY = 0.02
_SOLVER = trust_region.SolverSettings()
_LINE_SEARCH = trust_region.LineSearch(trials=10, shrink=0.7, min_gain_fraction=0)


def _default_rounds(sizes: Sizes, _settings: Any) -> int:
    """A small budget suggests a slow simulator, so each of its steps is worth more computation."""
    return max(1, round(sizes.batch / 128 * (1e6 / sizes.steps) ** (1 / 3)))


_GAMMA = Setting(
    "Discount factor per step; none means 0.99, which moves to suit the length of episodes that can terminate",
    low=0,
    high=1,
    tried=(0.9, 0.97, 0.997, 0.999, 0.9999),
)
_ROUNDS = Setting(
    "Rounds in each update, of which each fits the critics and takes one step of the actor; "
    "none means one for every 128 steps in a run of 1M steps, and twice as many in a run an eighth as long",
    low=1,
    high=10**6,
    automatic=_default_rounds,
)
_RETURN_STEPS = Setting(
    "Rewards summed in a target before it bootstraps; none means 1, or early in the run up to 8 if a single action "
    "has little effect",
    low=1,
    high=256,
    tried=(1, 3, 8),
)
_CRITIC_LEARNING_RATE = Setting(
    "Initial learning rate; none means 0.001",
    low=0,
    high=100,
    automatic=lambda _sizes, settings: 1e-3 if isinstance(settings.critic_optimiser, str) else None,
    tried=optimisers.TUNED_LEARNING_RATES[1:],
)
_MAX_KL = Setting(
    "Size of the trust region: the maximum mean KL divergence of one round's step",
    above=0,
    high=10,
    tried=(0.005, 0.015, 0.1),
)
_NOISE_CORRELATION = Setting(
    "Correlation of the exploration noise within each block of 8 steps; "
    "none means 0.5, or 0 for discrete actions and where limits are enforced on a policy that samples",
    low=0,
    high=1,
    automatic=lambda sizes, _settings: 0.0 if sizes.spaces.actions.choices or sizes.enforces_while_sampling else 0.5,
    tried=(0, 0.8),
)


class Report(contract.Report):
    step: trust_region.StepReport
    critic_loss: Array
    q: Array
    entropy: Array
    spread: Array  # the mean standard deviation of continuous actions
    saturated_share: Array  # the fraction of mean actions that are close to a bound
    buffer_fill: Array
    return_steps: Array
    gamma: Array


@record
class ReplayTRPO(contract.Settings):
    """Off-policy Q critics, with an actor that moves by TRPO's trust-region step.

    Each update adds a short rollout to a replay buffer, and then runs some rounds. A round fits the critics for a few
    dozen gradient steps, and takes one natural-gradient step that raises the expected Q of the policy's actions.

    Choose it for continuous control, with or without limits. It is the default algorithm there, because it needs far
    fewer environment steps than `PPO`. It takes bounded Box actions or one Discrete action, and neither memory nor
    shared networks. It enforces limits with PID or Lagrangian.

        tether.train("Pendulum-v1", tether.ReplayTRPO(max_kl=0.02))

    Args:
        **settings: Keywords such as `max_kl`, `rounds`, `final_spread` and `buffer_size`. docs/settings.md lists them
            all, under "ReplayTRPO", and docs/algorithms/replay-trpo.md describes the algorithm.

    Raises:
        TetherError: If a setting is unknown or out of range.
    """

    name: ClassVar[str] = "replay-trpo"
    enforceable: ClassVar[tuple[str, ...]] = ("advantages",)
    defaults: ClassVar[contract.Defaults] = contract.Defaults(
        num_envs=8, batch=256, smallest_batch=64, learns_while_collecting=True
    )

    gamma: Annotated[float | None, _GAMMA] = None  # type: ignore[assignment]
    buffer_size: off_policy.BufferSize = 1_000_000
    random_steps: off_policy.AutomaticRandomSteps = None
    rounds: Annotated[int | None, _ROUNDS] = None
    return_steps: Annotated[int | None, _RETURN_STEPS] = None
    critics: q_critics.Count = 2
    critic_hidden: off_policy.CriticHidden = (128, 128)
    critic_steps: Annotated[
        int, Setting("Gradient steps of the critics in each round", low=1, high=10**4, sizes="update")
    ] = 32
    critic_batch: off_policy.CriticBatch = 128
    critic_optimiser: optimisers.OptimiserChoice = "adam"
    critic_learning_rate: Annotated[float | None, _CRITIC_LEARNING_RATE] = None
    actor_batch: off_policy.ActorBatch = 512
    max_kl: Annotated[float, _MAX_KL] = 0.05
    final_spread: Annotated[
        float, Setting("Final standard deviation of continuous actions", low=0.01, high=1.5, tried=(0.03, 0.25))
    ] = 0.1
    noise_correlation: Annotated[float | None, _NOISE_CORRELATION] = None
    entropy_weight: Annotated[float, Setting("Weight of the entropy bonus for discrete actions", low=0)] = 0.2

    def __post_init__(self) -> None:
        optimisers.refuse_unused_learning_rate(self, "critic_")

    def init(self, rng: np.random.Generator, problem: contract.Problem) -> State:
        is_continuous = bool(problem.spaces.actions.continuous)
        critics = q_critics.create("ReplayTRPO", rng, problem, self.critic_hidden, self.critics, self.critic_optimiser)
        if is_continuous and self.entropy_weight != ReplayTRPO.entropy_weight:
            warnings.warn(
                "entropy_weight does nothing for continuous actions in ReplayTRPO. Set final_spread, or use PPO.",
                stacklevel=1,
            )
        controller = Controller.create(rng, problem.spaces, problem.network, squashed=is_continuous)
        initial_std = with_automatic_values(problem.network, Sizes(problem.spaces)).initial_spread
        # Limits on a policy that samples must be measured with the very noise that it is shipped with.
        explorer = off_policy.initial_explorer(
            controller,
            self.random_steps,
            self.noise_correlation or 0,
            widens_at_bounds=is_continuous and not problem.enforces_while_sampling,
        )
        return off_policy.initial_state(
            problem,
            buffer_size=self.buffer_size,
            explorer=explorer,
            critic=critics,
            critic_optimiser=Optimiser.of(self, "critic_").init(critics),
            # The actor has no optimiser. Its only state is where the schedule of its standard deviation starts.
            actor_state=jnp.float32(initial_std),
        )

    def update(
        self, state: State, rollout: Rollout, key: Array, objective: Objective, progress: Array
    ) -> tuple[State, Report]:
        assert self.rounds and self.random_steps is not None
        state = off_policy.store_rollout(state, rollout)
        decay = optimisers.decay_factor(self.schedule, progress)
        has_started = state.steps >= self.random_steps
        initial_std = state.actor_state
        update_limits = objective.update_limits or UpdateLimits()

        def run_round(state: State, key: Array) -> tuple[State, Report]:
            critic_key, actor_key = jax.random.split(key)
            actor_may_move = has_started & (update_limits.step_fraction > 0)
            # The actor maximises the previous round's critics, so it can step while the targets are being computed.
            (actor, step_report, old_distribution), (minibatches, return_steps) = in_parallel(
                [
                    lambda: self._step_actor(state, actor_key, objective, decay, actor_may_move),
                    lambda: self._critic_minibatches(state, critic_key, objective, progress),
                ]
            )
            fitted, critic_metrics = self._fit_critics(state, minibatches, decay)
            std = self.final_spread + decay * (initial_std - self.final_spread)
            actor = actor.with_std(jnp.minimum(std, update_limits.max_std))
            report = Report(
                step=step_report,
                critic_loss=critic_metrics.squared_error,
                q=critic_metrics.mean_q * state.return_unit(objective.baseline)[0],
                entropy=old_distribution.entropy().mean(),
                spread=actor.std.mean(),
                saturated_share=off_policy.saturated_share(old_distribution),
                buffer_fill=state.buffer.fill,
                return_steps=return_steps,
                gamma=jnp.float32(self.discount(objective, progress)),
            )
            # Epsilon, the chance of a uniformly random action, is 1 until `random_steps` have passed, and then 0.
            return fitted.with_actor(actor).with_epsilon(jnp.float32(~has_started)), report

        state, reports = off_policy.run_rounds(run_round, state, key, self.rounds)
        return state, take(reports, -1)  # the last round's report

    def _sample_indices(self, state: State, key: Array, shape: tuple[int, ...], objective: Objective) -> Indices:
        """Sample the buffer with a preference for recent steps.

        The recency is lowered until the newest 2^-recency of the buffer holds a whole episode of each environment.
        Parallel environments start together, so the newest steps show only one phase of a long episode. A policy that
        learns from those alone forgets how to start, and a robot that has fallen learns only how to act lying down.
        """
        episodes_per_env = state.buffer.filled / objective.estimator.estimate.length
        recency = jnp.clip(jnp.log2(episodes_per_env), 1, _RECENCY)
        return state.buffer.favouring_new(key, shape, recency)

    def _critic_minibatches(
        self, state: State, key: Array, objective: Objective, progress: Array
    ) -> tuple[q_critics.Batch, Array]:
        """Sample a round's minibatches, with their n-step targets. Return them and n.

        The targets of all the minibatches are computed at once, which is much faster than one minibatch at a time.
        """
        index_key, noise_key = jax.random.split(key)
        baseline = objective.baseline
        indices = self._sample_indices(state, index_key, (self.critic_steps, self.critic_batch), objective)
        transitions = state.buffer.at(indices)
        observation = state.controller.normaliser(transitions.observation)
        return_steps, max_return_steps = self._choose_return_steps(state, take(observation, 0), noise_key, progress)
        gamma = self.discount(objective, progress)
        returns = state.buffer.returns(indices, max_return_steps, gamma, baseline, only=return_steps)

        next_observation = state.controller.normaliser(returns.next_observation)
        next_distribution = state.controller.actor(next_observation)
        noise = jax.random.normal(noise_key, next_distribution.mean.shape)
        ensemble = q_critics.Ensemble(state.target, _TARGET_PESSIMISM, objective.min_returns)
        next_value = ensemble.expected_q(next_observation, next_distribution, noise)
        targets = returns.rewards_and_costs / state.return_unit(baseline) + returns.discount[..., None] * next_value
        return q_critics.Batch(observation=observation, action=transitions.action, target=targets), return_steps

    def discount(self, objective: Objective, progress: Array) -> Array | float:
        """The discount factor at this point of the run.

        A short horizon is quicker to learn. But a policy that fails after several horizons hardly sees that failure,
        and keeps the habit that leads to it. So where episodes can terminate, the horizon grows towards their length.

        A target bootstraps past a time limit. With a longer horizon than that limit, terminating would seem to lose
        rewards that no episode ever pays, and the policy would be too timid. So the horizon shrinks towards the limit.
        """
        if self.gamma is not None:
            return self.gamma
        estimator = objective.estimator
        estimate = estimator.estimate
        steps_per_truncation = estimate.length / estimate.truncated
        needed = jnp.minimum(jnp.clip(estimate.length, _FIRST_HORIZON, _MAX_HORIZON), steps_per_truncation)
        growth = jnp.where(estimator.extremes.has_fixed_length, 1, needed / _FIRST_HORIZON)
        horizon = _FIRST_HORIZON * growth ** jnp.minimum(2 * progress, 1)
        return 1 - 1 / horizon

    def _choose_return_steps(
        self, state: State, observation: Observation, key: Array, progress: Array
    ) -> tuple[Array, int]:
        """Return the number of rewards that a target sums now, and the static upper bound on that number.

        In a plant that is sampled fast, the effect of one action is smaller than the critic's errors. The exploration
        noise is correlated in time, so a longer return shows the effect of holding that action. Such a return is
        biased, so it is shortened as the run goes on.
        """
        if self.return_steps:
            return jnp.int32(self.return_steps), self.return_steps
        distribution = state.controller.actor(observation)
        ensemble = q_critics.Ensemble(state.target, pessimism=0)
        noise = jax.random.normal(key, distribution.mean.shape)
        action_size = max(distribution.mean.shape[-1], 1)
        action_effect = ensemble.action_sensitivity(observation, distribution, noise)[0] * action_size**0.5
        q_std = ensemble.expected_q(observation, distribution, noise)[:, 0].std()
        steps_needed = _MIN_DETECTABLE_EFFECT * q_std / action_effect
        exponent = (1 - progress) ** 2
        steps = jnp.round(jnp.clip(steps_needed, 1, _MAX_RETURN_STEPS) ** exponent)
        return jnp.maximum(steps.astype(int), 1), _MAX_RETURN_STEPS

    def _fit_critics(
        self, state: State, minibatches: q_critics.Batch, decay: Array
    ) -> tuple[State, q_critics.CriticMetrics]:
        optimiser = Optimiser.of(self, "critic_")
        critics, optimiser_state, metrics = q_critics.fit_in_parallel(
            optimiser, state.critic, state.critic_optimiser, minibatches, off_policy.learning_rate_scale(decay)
        )
        target = optax.incremental_update(critics, state.target, _TARGET_RATE)
        return state._replace(critic=critics, target=target, critic_optimiser=optimiser_state), metrics

    def _step_actor(
        self, state: State, key: Array, objective: Objective, decay: Array, may_move: Array
    ) -> tuple[Actor, trust_region.StepReport, Distribution]:
        """Take one trust-region step. Return the new actor, a report, and the old actor's distribution."""
        index_key, noise_key = jax.random.split(key)
        indices = self._sample_indices(state, index_key, (self.actor_batch,), objective)
        ensemble = q_critics.Ensemble(state.critic, pessimism=0, min_q=objective.min_returns)
        observation = state.controller.normaliser(state.buffer.at(indices).observation)

        def distribution_of(actor: Actor, stride: int) -> Distribution:
            distribution = actor(take(observation, np.s_[::stride]))
            # The standard deviation follows a schedule, and is not learned.
            return distribution._replace(log_std=jax.lax.stop_gradient(distribution.log_std))

        old_distribution = distribution_of(state.controller.actor, 1)
        noise = jax.random.normal(noise_key, old_distribution.mean.shape)
        old_q = ensemble.expected_q(observation, old_distribution, noise)
        # Each Q is divided by its sensitivity to the action. So the saturation penalty, the entropy bonus and the
        # multipliers mean the same on every task, and do not lose their effect as the returns grow.
        sensitivity = ensemble.action_sensitivity(observation, old_distribution, noise)
        weights = objective.weights / objective.q_scales(sensitivity, state.return_unit(objective.baseline))

        def surrogates_of(distribution: Distribution) -> Array:
            surrogate = ((ensemble.expected_q(observation, distribution, noise) - old_q) @ weights).mean()
            if q_critics.is_continuous(distribution):
                surrogate -= _SATURATION_PENALTY * (distribution.mean**2).sum(-1).mean()
            else:
                surrogate += self.entropy_weight * decay * distribution.entropy().mean()
            return (may_move * surrogate)[None]

        update_limits = objective.update_limits or UpdateLimits()
        max_kl = self.max_kl * decay * update_limits.trust
        actor, report = trust_region.step(
            state.controller.actor, distribution_of, surrogates_of, _SOLVER, max_kl, _LINE_SEARCH
        )
        return actor, report, old_distribution
