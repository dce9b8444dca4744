"""ReplayTRPO: Q critics fitted from replay, and a bounded natural step up them after each few dozen of their steps."""

import functools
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

_NO_BONUS = "entropy_weight does nothing for continuous actions in ReplayTRPO. Set final_spread, or name PPO."
# Of the targets; the actor climbs the mean. With the lowest critic for both, whatever is untried looks bad, and a
# lander may hover for ever.
_WARINESS = 0.5
# A critic can tell actions apart once they move Q by this share of its spread over the states.
_PLAIN_EFFECT = 0.1


def _usual_rounds(sizes: Sizes, _: Any) -> int:
    """A small budget means a slow simulator, so each of its steps is worth more work."""
    return max(1, round(sizes.batch / 128 * (1e6 / sizes.steps) ** (1 / 3)))


_ROUNDS = Setting(
    "Times in an update that the critics are fitted and the actor steps; "
    "none is one for every 128 steps in a run of 1M, and twice as many in a run an eighth as long",
    1,
    10**6,
    automatic=_usual_rounds,
)
_CRITIC_RATE = Setting(
    "Learning rate at the start; none is 0.001",
    0,
    100,
    automatic=lambda _, settings: 1e-3 if isinstance(settings.critic_optimiser, str) else None,
    tried=optimisers.RATES[1:],
)
_TARGET_RATE = Setting(
    "Share of the way the targets move in a round; none is 0.75", above=0, high=1, automatic=lambda *_: 0.75
)
_NOISE_CORRELATION = Setting(
    "Between the exploring noise of steps in one stretch of 8; "
    "none is 0.5, or 0 for a choice and where a policy that samples is steered to a limit",
    low=0,
    high=1,
    automatic=lambda sizes, _: 0.0 if sizes.spaces.actions.choices or sizes.enforces_while_sampling else 0.5,
    tried=(0, 0.8),
)
_RETURN_STEPS = Setting("Rewards summed in a target; none is 1", 1, 256, automatic=lambda *_: 1, tried=(3, 8))
_EARLY_RETURN_STEPS = Setting(
    "Most rewards summed at the start, where one action matters little; none is 8, or 1 if return_steps is given",
    1,
    256,
    automatic=lambda _, settings: 1 if settings.return_steps else 8,
)


class Report(contract.Report):
    step: trust_region.StepReport
    critic_loss: Array
    q: Array
    entropy: Array
    spread: Array
    saturated_share: Array
    buffer_fill: Array
    return_steps: Array


@record
class ReplayTRPO(trust_region.Solver, contract.Settings):
    """A replayed critic, moved by the bounded step of TRPO."""

    name: ClassVar[str] = "replay-trpo"
    enforceable: ClassVar[tuple[str, ...]] = ("advantages",)
    defaults: ClassVar[contract.Defaults] = contract.Defaults(num_envs=8, batch=256, smallest_batch=64)

    buffer_size: off_policy.BufferSize = 1_000_000
    random_steps: off_policy.RandomStart = None
    rounds: Annotated[int | None, _ROUNDS] = None
    recency: Annotated[
        float,
        Setting("Half of all samples come from the newest 2^-recency of the buffer; 1 is uniform", 1, 20, tried=(1, 2)),
    ] = 3.0
    return_steps: Annotated[int | None, _RETURN_STEPS] = None
    early_return_steps: Annotated[int | None, _EARLY_RETURN_STEPS] = None
    critics: q_critics.Count = 2
    critic_hidden: off_policy.CriticHidden = (128, 128)
    critic_steps: Annotated[int, Setting("Gradient steps of the critics in a round", 1, 10**4, sizes="update")] = 32
    critic_batch: off_policy.CriticBatch = 128
    critic_optimiser: optimisers.OptimiserChoice = "adam"
    critic_learning_rate: Annotated[float | None, _CRITIC_RATE] = None
    target_rate: Annotated[float | None, _TARGET_RATE] = None
    actor_batch: off_policy.ActorBatch = 512
    max_kl: Annotated[
        float, Setting("The trust region: most mean KL in a round's step", above=0, high=10, tried=(0.005, 0.015, 0.1))
    ] = 0.05
    search_trials: trust_region.SearchTrials = 10
    search_shrink: trust_region.SearchShrink = 0.7
    search_gain: trust_region.SearchGain = 0.0
    final_spread: Annotated[
        float, Setting("Standard deviation of continuous actions at the end", 0.01, 1.5, tried=(0.03, 0.25))
    ] = 0.1
    noise_correlation: Annotated[float | None, _NOISE_CORRELATION] = None
    saturation_penalty: Annotated[
        float, Setting("Weight of the squared action before its tanh", low=0, tried=(0.002,))
    ] = 0.02
    entropy_weight: Annotated[float, Setting("Weight of the entropy bonus for discrete actions", low=0)] = 0.2

    def __post_init__(self) -> None:
        optimisers.refuse_unused_rate(self, "critic_")

    def init(self, rng: np.random.Generator, problem: contract.Problem) -> State:
        spaces, network = problem.spaces, problem.network
        critics = q_critics.create("ReplayTRPO", rng, problem, self.critic_hidden, self.critics, self.critic_optimiser)
        if spaces.actions.continuous and self.entropy_weight != ReplayTRPO.entropy_weight:
            warnings.warn(_NO_BONUS, stacklevel=1)
        controller = Controller.create(rng, spaces, network, squashed=bool(spaces.actions.continuous))
        explorer = off_policy.starting_at_random(controller, self.random_steps, self.noise_correlation or 0)
        first_spread = jnp.float32(with_automatic_values(network, Sizes(spaces)).initial_spread)
        optimiser = Optimiser.of(self, "critic_").init(critics)
        return off_policy.fresh_state(problem, self.buffer_size, explorer, critics, optimiser, first_spread)

    def update(
        self, state: State, rollout: Rollout, key: Array, objective: Objective, progress: Array
    ) -> tuple[State, Report]:
        state, left = off_policy.absorb(state, rollout), optimisers.remaining(self.schedule, progress)
        assert self.rounds and self.random_steps is not None
        started, first_spread = state.steps >= self.random_steps, state.actor_state

        update_limits = objective.update_limits or UpdateLimits()

        def once(state: State, key: Array) -> tuple[State, Report]:
            (critic_key, actor_key), moving = jax.random.split(key), started & (update_limits.stride > 0)
            improve = functools.partial(self._improve, key=actor_key, objective=objective, left=left, started=moving)
            aim = functools.partial(self._targets, state, critic_key, objective, progress)
            # The actor climbs the critics of the round before, so that it can step while the targets are computed.
            (actor, step, old), (batches, return_steps) = in_parallel([functools.partial(improve, state), aim])
            state, critic_loss, q = self._fit_critics(state, batches, left)
            actor = actor.with_std(
                jnp.minimum(self.final_spread + left * (first_spread - self.final_spread), update_limits.max_std)
            )
            report = Report(
                step=step,
                critic_loss=critic_loss,
                q=q * state.unit(objective.baseline)[0],
                entropy=old.entropy().mean(),
                spread=actor.std.mean(),
                saturated_share=off_policy.saturated_share(old),
                buffer_fill=state.buffer.fill,
                return_steps=return_steps,
            )
            return state.acting(jnp.float32(~started), actor=actor), report

        state, reports = off_policy.repeated(once, state, key, self.rounds)
        return state, take(reports, -1)

    def _drawn(self, state: State, key: Array, shape: tuple[int, ...], objective: Objective) -> Indices:
        """Copies start together, so the newest few steps show one phase of a long episode. A policy that learns from
        those alone forgets how to start, and one that has toppled learns to live on its back.
        """
        episodes = state.buffer.filled / objective.estimator.estimate.length
        recency = jnp.clip(jnp.log2(episodes), 1, self.recency)
        return state.buffer.favouring_new(key, shape, recency)

    def _targets(
        self, state: State, key: Array, objective: Objective, progress: Array
    ) -> tuple[q_critics.Batch, Array]:
        """Those of all this round's steps are computed at once, which is much faster than one by one."""
        (place_key, noise_key), baseline = jax.random.split(key), objective.baseline
        buffer, normalise, actor = state.buffer, state.controller.normaliser, state.controller.actor
        places = self._drawn(state, place_key, (self.critic_steps, self.critic_batch), objective)
        first = buffer.at(places)
        observation = normalise(first.observation)
        steps, most = self._return_steps(state, take(observation, 0), noise_key, progress)
        returns = buffer.returns(places, most, self.gamma, baseline, only=steps)
        later = normalise(returns.next_observation)
        distribution = actor(later)
        noise = jax.random.normal(noise_key, distribution.mean.shape)
        panel = q_critics.Panel(state.target, _WARINESS, objective.estimator.least_returns)
        future = panel.expected(later, distribution, noise)
        targets = returns.rewards_and_costs / state.unit(baseline) + returns.discount[..., None] * future
        return q_critics.Batch(observation, first.action, targets), steps

    def _return_steps(self, state: State, observation: Observation, key: Array, progress: Array) -> tuple[Array, int]:
        """How many rewards a target sums now, and the most that it ever does.

        In a plant that is sampled fast, what one action does is lost among the critic's errors. Noise is correlated,
        so a longer return shows what it does to keep that action up. Such a return is biased, so it shortens with time.
        """
        least, most = self.return_steps, self.early_return_steps
        assert least and most
        if most <= least:
            return jnp.int32(least), least
        policy, panel = state.controller.actor(observation), q_critics.Panel(state.target, 0)
        noise = jax.random.normal(key, policy.mean.shape)
        effect = panel.leverage(observation, policy, noise)[0] * max(policy.mean.shape[-1], 1) ** 0.5
        needed = _PLAIN_EFFECT * panel.expected(observation, policy, noise)[:, 0].std() / effect
        steps = jnp.round(jnp.clip(needed, 1, most) ** (1 - progress) ** 2)
        return jnp.maximum(steps.astype(int), least), most

    def _fit_critics(self, state: State, batches: q_critics.Batch, left: Array) -> tuple[State, Array, Array]:
        descent, pace = Optimiser.of(self, "critic_"), off_policy.pace(left)
        critics, optimiser, (error, q) = q_critics.fit(descent, state.critic, state.critic_optimiser, batches, pace)
        target = optax.incremental_update(critics, state.target, self.target_rate)
        return state._replace(critic=critics, target=target, critic_optimiser=optimiser), error, q

    def _improve(
        self, state: State, key: Array, objective: Objective, left: Array, started: Array
    ) -> tuple[Actor, trust_region.StepReport, Distribution]:
        place_key, noise_key = jax.random.split(key)
        places = self._drawn(state, place_key, (self.actor_batch,), objective)
        panel = q_critics.Panel(state.critic, 0, objective.estimator.least_returns)
        observation = state.controller.normaliser(state.buffer.at(places).observation)

        def distribution_of(actor: Actor, stride: int) -> Distribution:
            distribution = actor(take(observation, np.s_[::stride]))
            return distribution._replace(log_std=jax.lax.stop_gradient(distribution.log_std))

        old = distribution_of(state.controller.actor, 1)
        noise = jax.random.normal(noise_key, old.mean.shape)
        centre = panel.expected(observation, old, noise)
        # Each Q is measured by how much the action matters to it. So the weights of the penalty, the bonus and the
        # multipliers mean the same on every task, and do not fade as the returns grow.
        leverage = panel.leverage(observation, old, noise)
        weights = objective.weights / objective.sizes(leverage, state.unit(objective.baseline))

        def surrogate_of(distribution: Distribution) -> Array:
            gain = ((panel.expected(observation, distribution, noise) - centre) @ weights).mean()
            if distribution.mean.shape[-1]:
                gain -= self.saturation_penalty * (distribution.mean**2).sum(-1).mean()
            else:
                gain += self.entropy_weight * left * distribution.entropy().mean()
            return (started * gain)[None]

        search = trust_region.LineSearch(self.search_trials, self.search_shrink, self.search_gain)
        actor, max_kl = state.controller.actor, self.max_kl * left * (objective.update_limits or UpdateLimits()).trust
        return *trust_region.step(actor, distribution_of, surrogate_of, self, max_kl, search), old
