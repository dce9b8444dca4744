"""What the on-policy algorithms share: some settings, their state, and turning a rollout into samples with advantages.

Along the axis `column`, the reward comes first, and then the cost of each limit. The `Controller` is the actor with its
observation normaliser, and the `Explorer` samples its actions. `PerEnv` marks arrays that have an axis of environments.
"""

import dataclasses
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from tether.algorithms import contract
from tether.algorithms.parts.samples import Model, Samples
from tether.limits.objective import Objective
from tether.maths.moments import Moments, explained_variance, root_mean_square
from tether.maths.returns import generalised_advantages
from tether.policy.controller import Controller
from tether.policy.explorers import Explorer
from tether.policy.networks import Distribution, SequenceStart, StateCritic, sequence_length
from tether.rollout.record import PerEnv, Rollout
from tether.settings import Setting, record

# Parallel environments start together, so a batch of many short rollouts would see only one phase of the episode.
DEFAULTS = contract.Defaults(num_envs=8, batch=2048)

# Where limits are enforced on the deterministic policy, a falling cap holds down the actions' standard deviation.
_INITIAL_STD_CAP = 0.8
_FINAL_STD_CAP = 0.05
# See `_entropy_weight_if_stuck`. The weight decays with the fraction of steps that have less than the best reward.
_STUCK_ENTROPY_WEIGHT = 2.0
_STUCK_DECAY_FRACTION = 0.02


def gae_lambda_setting(if_continuous: float) -> Setting:
    return Setting(
        "Lambda of generalised advantage estimation; "
        f"none means {if_continuous} if any action is continuous, and otherwise 0.98",
        low=0,
        high=1,
        automatic=lambda sizes, _settings: if_continuous if sizes.spaces.actions.continuous else 0.98,
        tried=(0.8, 0.9, 0.95, 0.98, 0.995),
    )


@record
class Settings(contract.Settings):
    gae_lambda: Annotated[float | None, gae_lambda_setting(if_continuous=0.9)] = None
    entropy_weight: Annotated[float, Setting("Weight of the entropy bonus", low=0, tried=(0.003, 0.01, 0.03))] = 0.0
    normalise_values: Annotated[bool, Setting("Fit the critic to returns standardised by running statistics")] = True
    normalise_advantages: Annotated[bool, Setting("Standardise each batch's advantages")] = True


class State(NamedTuple):
    controller: Controller
    critic: StateCritic
    optimiser: Any  # the optimiser's state
    returns: Moments  # the statistics that standardise the critic's targets
    critic_memory: PerEnv  # a recurrent critic's memory at the end of the last rollout

    @property
    def explorer(self) -> Explorer:
        return Explorer(self.controller)

    @property
    def model(self) -> Model:
        return Model(actor=self.controller.actor, critic=self.critic)


def initial_state(rng: np.random.Generator, problem: contract.Problem) -> State:
    """Create a state with no optimiser. Each algorithm adds one, for the weights that it trains by gradient descent."""
    controller = Controller.create(rng, problem.spaces, problem.network)
    return State(
        controller=controller,
        critic=StateCritic(rng, problem.input_spaces, problem.network, problem.num_returns, controller.actor),
        optimiser=None,
        returns=Moments.empty((problem.num_returns,)),
        critic_memory=PerEnv(controller.actor.initial_memory(1, problem.num_envs)),
    )


class PreparedBatch(NamedTuple):
    samples: Samples
    advantage_unit: Float[Array, " column"]  # the reward or cost that 1 in `samples.advantage` stands for
    old_distribution: Distribution  # of the policy that collected the samples
    returns: Moments  # this and `critic_memory` go into the next state
    critic_memory: PerEnv
    explained_variance: Array
    discrete_entropy_weight: Array | float  # of a further bonus, for the entropy of discrete actions


def prepare_batch(
    state: State, rollout: Rollout, settings: Settings, objective: Objective, model: Model | None = None
) -> PreparedBatch:
    """Compute a rollout's values, advantages and log-probabilities, with the weights and statistics that collected it.

    If a later `model` is given, the values come from that model, and the statistics of the returns are not updated.
    """
    is_first_pass = model is None
    model = model or state.model

    observation = state.controller.normaliser(rollout.observation)
    first_memory = model.critic.memory(state.critic_memory.value, rollout.memory[:1])
    output, memory = model.critic.unroll(model.actor, observation, SequenceStart(first_memory[0], rollout.starts))
    next_output = model.critic.step(model.actor, state.controller.normaliser(rollout.next_observation), memory)
    value = state.returns.mean + state.returns.std * output
    next_value = state.returns.mean + state.returns.std * next_output

    # A step also counts as truncated if the next one starts an episode. A failed simulator leaves no other sign.
    truncated = rollout.truncated | jnp.roll(rollout.starts, -1, 0)
    assert settings.gae_lambda is not None
    advantage = generalised_advantages(
        rollout.rewards_and_costs - objective.baseline,
        value,
        next_value,
        rollout.terminated[..., None],
        truncated[..., None],
        gamma=settings.gamma,
        gae_lambda=settings.gae_lambda,
    )
    target = value + advantage
    returns = state.returns.updated(target) if settings.normalise_values and is_first_pass else state.returns
    advantage, advantage_unit = _scale_advantages(advantage, returns.std, rollout, settings, objective)

    length = sequence_length(len(value), model.actor.longest_sequence)

    def to_sequences(array: Array) -> Array:
        # The axes [time, env] become [step, sequence].
        # Each environment's sequences stay together, so that they stay on the device that holds that environment.
        time, num_envs, *entry_shape = array.shape
        return array.swapaxes(0, 1).reshape(num_envs * time // length, length, *entry_shape).swapaxes(0, 1)

    samples = Samples(
        observation=jax.tree.map(to_sequences, observation),
        starts=to_sequences(rollout.starts),
        actor_memory=to_sequences(rollout.memory)[:1],
        critic_memory=to_sequences(jnp.concatenate([first_memory, memory[:-1]]))[:1],
        action=to_sequences(rollout.action),
        log_prob=jnp.zeros(()),  # filled in below, from the other fields
        value=to_sequences(output),
        target=to_sequences((target - returns.mean) / returns.std),
        advantage=to_sequences(advantage),
    )
    old_distribution = samples.distribution(state.controller.actor)
    log_prob = jax.tree.map(to_sequences, rollout).behaviour_log_prob(old_distribution.log_prob(samples.action))
    entropy_weight = objective.enforcement.entropy_bonus if objective.has_limits else _entropy_weight_if_stuck(rollout)
    return PreparedBatch(
        samples=samples._replace(log_prob=log_prob),
        advantage_unit=advantage_unit,
        old_distribution=old_distribution,
        returns=returns,
        critic_memory=PerEnv(memory[-1:]),
        explained_variance=explained_variance(value[..., 0], target[..., 0]),
        discrete_entropy_weight=entropy_weight,
    )


def _scale_advantages(
    advantage: Float[Array, "time env column"],
    return_std: Float[Array, " column"],
    rollout: Rollout,
    settings: Settings,
    objective: Objective,
) -> tuple[Float[Array, "time env column"], Float[Array, " column"]]:
    """Return the advantages that the policy learns from, and the unit that they are measured in."""
    # A deterministic action says nothing about the policy gradient, so its advantage is set to zero.
    # Dividing by `sampled_fraction` then turns a mean over all steps into a mean over the sampled steps.
    sampled = ~rollout.deterministic[..., None]
    sampled_fraction = jnp.maximum(sampled.mean(), 1 / sampled.size)
    advantage *= sampled
    unit = return_std
    if settings.normalise_advantages:
        advantage = sampled * (advantage - advantage.mean((0, 1)) / sampled_fraction)
        if objective.has_limits:
            advantage = _subtract_time_baseline(advantage, sampled)
        measured = root_mean_square(advantage / unit) / jnp.sqrt(sampled_fraction)
        unit *= objective.sampled_advantage_scales(measured, unit)
    return advantage / unit / sampled_fraction, unit


def _subtract_time_baseline(
    advantage: Float[Array, "time env column"], sampled: Bool[Array, "time env 1"]
) -> Float[Array, "time env column"]:
    """Subtract the mean over the environments at each time, times max(0, 1 - variance within / variance between).

    If the environments' episodes are synchronised, much of an advantage only says how near the episode's end is, which
    the critic cannot see. No action caused that part, and it would inflate one column's scale against another's.
    """
    count = sampled.sum(1, keepdims=True)
    mean_at_time = advantage.sum(1, keepdims=True) / jnp.maximum(count, 1)
    # This is a one-way analysis of variance, with one group for each time.
    degrees_of_freedom = jnp.maximum(jnp.maximum(count - 1, 0).sum(), 1)
    variance_within = (sampled * (advantage - mean_at_time) ** 2).sum((0, 1)) / degrees_of_freedom
    variance_between = (count * mean_at_time**2).mean((0, 1))
    systematic_fraction = jnp.maximum(1 - variance_within / (variance_between + 1e-30), 0)
    systematic_fraction = jnp.where((count > 1).all(), systematic_fraction, 0)
    return sampled * (advantage - systematic_fraction * mean_at_time)


def _entropy_weight_if_stuck(rollout: Rollout) -> Float[Array, ""]:
    """The weight of an entropy bonus that keeps a stuck policy exploring.

    A policy is stuck if it avoids every penalty, but gets no positive reward and terminates no episode. Its advantages
    are then only the critic's errors, and following those would trap it in one part of the state space for good.
    """
    reward = rollout.rewards_and_costs[..., 0]
    is_stuck = (reward.max() <= 0) & ~rollout.terminated.any()
    penalised_fraction = (reward < reward.max()).mean()
    return is_stuck * _STUCK_ENTROPY_WEIGHT * jnp.exp(-penalised_fraction / _STUCK_DECAY_FRACTION)


def entropy_bonus(distribution: Distribution, weight: float, batch: PreparedBatch) -> Array | float:
    """The user's bonus for the whole action's entropy, plus the batch's bonus for that of its discrete part."""
    bonus = weight * distribution.entropy().mean() if weight else 0.0
    has_discrete_actions = distribution.legal.size > 0
    if not has_discrete_actions:
        return bonus
    return bonus + batch.discrete_entropy_weight * distribution.choice_entropy().mean()


def next_state(
    state: State,
    rollout: Rollout,
    batch: PreparedBatch,
    model: Model,
    optimiser_state: Any,
    objective: Objective,
    progress: Array,
) -> State:
    # The normaliser sees the rollout only now, so that the first probability ratio of an update is 1.
    normaliser = state.controller.normaliser.updated(rollout.observation)
    actor = model.actor
    if objective.estimator.deterministic:
        # The gradient is that of the sampling policy, but the deterministic policy must keep the limits. So the two
        # must converge, and a learned standard deviation shrinks too slowly for that in a short run.
        std_cap = _FINAL_STD_CAP + (1 - progress) ** 2 * (_INITIAL_STD_CAP - _FINAL_STD_CAP)
        actor = actor.with_std(std_cap, jnp.minimum)
    return State(
        controller=dataclasses.replace(state.controller, actor=actor, normaliser=normaliser),
        critic=model.critic,
        optimiser=optimiser_state,
        returns=batch.returns,
        critic_memory=batch.critic_memory,
    )
