"""What the on-policy rules share: some settings, their state, and turning a rollout into samples with advantages."""

import dataclasses
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tether.algorithms import contract
from tether.algorithms.parts.samples import Model, Samples
from tether.limits.objective import Objective
from tether.maths.moments import Moments, explained_variance, typical_size
from tether.maths.returns import advantages
from tether.policy.controller import Controller
from tether.policy.explorers import Explorer
from tether.policy.networks import Distribution, SequenceStart, StateCritic, sequence_length
from tether.rollout.record import PerEnv, Rollout
from tether.settings import Setting, record

# Copies start together, so with many short rollouts a batch would see only one phase of the episode.
DEFAULTS = contract.Defaults(num_envs=8, batch=2048)
# Where the greedy policy is steered to a limit, the spread is held under a cap that falls from one to the other.
_FIRST_SPREAD, _LAST_SPREAD = 0.8, 0.05
# The bonus for mixing choices where nothing happens. It is gone by the time a few times this share of steps differ.
_RESTLESS_BONUS, _RESTLESS_SHARE = 2.0, 0.02


def lambda_setting(if_continuous: float) -> Setting:
    words = f"Lambda of the advantage estimates; none is {if_continuous} if any action is continuous, else 0.98"
    return Setting(
        words,
        0,
        1,
        automatic=lambda sizes, _: if_continuous if sizes.spaces.actions.continuous else 0.98,
        tried=(0.8, 0.9, 0.95, 0.98, 0.995),
    )


@record
class Settings(contract.Settings):
    """Those that every on-policy rule has. A rule's record adds its own to them."""

    gae_lambda: Annotated[float | None, lambda_setting(0.9)] = None
    entropy_weight: Annotated[float, Setting("Weight of the entropy bonus", low=0, tried=(0.003, 0.01, 0.03))] = 0.0
    normalise_values: Annotated[bool, Setting("Fit the critic to returns standardised by running statistics")] = True
    normalise_advantages: Annotated[bool, Setting("Standardise each batch's advantages")] = True


class State(NamedTuple):
    controller: Controller
    critic: StateCritic
    optimiser: Any
    returns: Moments
    critic_memory: PerEnv

    @property
    def explorer(self) -> Explorer:
        return Explorer(self.controller)

    @property
    def model(self) -> Model:
        return Model(self.controller.actor, self.critic)


def fresh_state(rng: np.random.Generator, problem: contract.Problem) -> State:
    """Without its optimiser, which each rule sets up over the weights that it descends on."""
    controller = Controller.create(rng, problem.spaces, problem.network)
    critic = StateCritic(rng, problem.spaces, problem.network, problem.num_returns, controller.actor)
    memory = controller.actor.initial_memory(1, problem.num_envs)
    return State(controller, critic, None, Moments.empty((problem.num_returns,)), PerEnv(memory))


class PreparedBatch(NamedTuple):
    """What was made of a rollout. `unit` is the size of one unit of `samples.advantage`, in each signal's own units."""

    samples: Samples
    unit: Float[Array, " signal"]
    old: Distribution
    returns: Moments
    critic_memory: PerEnv
    explained_variance: Array
    mixing: Array | float  # the weight of a bonus for the entropy of choices


def prepare_batch(
    state: State, rollout: Rollout, settings: Settings, objective: Objective, model: Model | None = None
) -> PreparedBatch:
    """Scores a rollout with the weights and statistics that collected it, or its values with a later `model`."""
    actor, critic = model or state.model
    observation = state.controller.normaliser(rollout.observation)
    first_memory = critic.memory(state.critic_memory.value, rollout.memory[:1])
    output, memory = critic.unroll(actor, observation, SequenceStart(first_memory[0], rollout.starts))
    next_output = critic.step(actor, state.controller.normaliser(rollout.next_observation), memory)
    value, next_value = (state.returns.mean + state.returns.std * x for x in (output, next_output))
    assert settings.gae_lambda is not None
    # An episode that was lost with its simulator has no last step, so it shows only by the next one's start.
    cut_short = rollout.truncated | jnp.roll(rollout.starts, -1, 0)
    rewards_and_costs, ends = (
        rollout.rewards_and_costs - objective.baseline,
        (rollout.terminated[..., None], cut_short[..., None]),
    )
    advantage = advantages(
        rewards_and_costs, value, next_value, *ends, gamma=settings.gamma, trace_decay=settings.gae_lambda
    )
    target = value + advantage
    returns = state.returns.updated(target) if settings.normalise_values and model is None else state.returns
    unit = returns.std
    # An action that was not sampled says nothing of the policy's gradient. The rest stand in for it in every mean.
    sampled = ~rollout.deterministic[..., None]
    share = jnp.maximum(sampled.mean(), 1 / sampled.size)
    advantage *= sampled
    if settings.normalise_advantages:
        advantage = sampled * (advantage - advantage.mean((0, 1)) / share)
        if objective.limited:
            advantage = _less_common_part(advantage, sampled)
        unit *= objective.sampled_sizes(typical_size(advantage / unit) / jnp.sqrt(share), unit)

    length = sequence_length(len(value), actor.longest_sequence)

    def cut(array: Array) -> Array:
        # Copy by copy, so that sequences stay on the device that holds their copy.
        time, num_envs, *rest = array.shape
        return array.swapaxes(0, 1).reshape(num_envs * time // length, length, *rest).swapaxes(0, 1)

    samples = Samples(
        observation=jax.tree.map(cut, observation),
        starts=cut(rollout.starts),
        actor_memory=cut(rollout.memory)[:1],
        critic_memory=cut(jnp.concatenate([first_memory, memory[:-1]]))[:1],
        action=cut(rollout.action),
        log_prob=jnp.zeros(()),
        value=cut(output),
        target=cut((target - returns.mean) / returns.std),
        advantage=cut(advantage / unit / share),
    )
    old = samples.distribution(state.controller.actor)
    fit = explained_variance(value[..., 0], target[..., 0])
    samples = samples._replace(log_prob=jax.tree.map(cut, rollout).behaviour_log_prob(old.log_prob(samples.action)))
    mixing = objective.enforcement.entropy_bonus if objective.limited else _restlessness(rollout)
    return PreparedBatch(samples, unit, old, returns, PerEnv(memory[-1:]), fit, mixing)


def _restlessness(rollout: Rollout) -> Array:
    """A policy that has learned to avoid every penalty, and still earns nothing and arrives nowhere, has only the
    critic's errors left to climb. They would fix it in one corner for good.
    """
    reward = rollout.rewards_and_costs[..., 0]
    stuck = (reward.max() <= 0) & ~rollout.terminated.any()
    return stuck * _RESTLESS_BONUS * jnp.exp(-(reward < reward.max()).mean() / _RESTLESS_SHARE)


def _less_common_part(advantage: Float[Array, "time copy signal"], sampled: Array) -> Array:
    """Takes out what the copies have in common at each step, as far as that is more than chance would give.

    Where they keep time, much of an advantage only says how near an end is that the critic cannot see. No action caused
    that, and it would swell one signal's size against another's.
    """
    count = sampled.sum(1, keepdims=True)
    common = advantage.sum(1, keepdims=True) / jnp.maximum(count, 1)
    within = (sampled * (advantage - common) ** 2).sum((0, 1)) / jnp.maximum(jnp.maximum(count - 1, 0).sum(), 1)
    between = (count * common**2).mean((0, 1))
    real = jnp.where((count > 1).all(), jnp.maximum(1 - within / (between + 1e-30), 0), 0)
    return sampled * (advantage - real * common)


def advance(
    state: State,
    rollout: Rollout,
    studied: PreparedBatch,
    model: Model,
    optimiser: Any,
    objective: Objective,
    progress: Array,
) -> State:
    """The next state. Only now does the normaliser see the rollout, so the first ratio of an update is 1."""
    actor, normaliser = model.actor, state.controller.normaliser.updated(rollout.observation)
    if objective.estimator.deterministic:
        # The gradient is that of the policy that explores. Where the greedy one must keep a limit, the two have to
        # meet, and a spread that is learned shrinks too slowly for that in a short run.
        actor = actor.with_std(_LAST_SPREAD + (1 - progress) ** 2 * (_FIRST_SPREAD - _LAST_SPREAD), jnp.minimum)
    controller = dataclasses.replace(state.controller, actor=actor, normaliser=normaliser)
    return State(controller, model.critic, optimiser, studied.returns, studied.critic_memory)


def entropy_bonus(distribution: Distribution, weight: float, studied: PreparedBatch) -> Array | float:
    bonus = weight * distribution.entropy().mean() if weight else 0.0
    return bonus + studied.mixing * distribution.choice_entropy().mean() if distribution.legal.size else bonus
