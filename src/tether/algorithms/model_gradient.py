"""ModelGradient: gradient ascent on the return, with the gradient taken through the plant's own equations.

An update simulates a window of steps in each of some episodes, and backpropagates through it. If an episode is longer
than the window, a critic gives the value of the state at the window's end, as in SHAC (Xu et al., arXiv 2204.07137).

A scale is the spread of a quantity in training. Everything is divided by its scale, so no unit matters.
Under a limit on a rare event, some rows of the batch replay the worst episodes that tests of the policy have found.
"""

import dataclasses
import math
import os
from typing import Annotated, Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from tether.algorithms import contract
from tether.errors import TetherError
from tether.limits.penalties import Penalties
from tether.limits.smooth import SmoothLimits, SmoothStep
from tether.linear.search_space import LawSpace
from tether.maths.moments import Moments
from tether.maths.returns import generalised_advantages
from tether.maths.soap import scale_by_soap
from tether.plants.compiled import Packing, double_precision
from tether.plants.episode import Draws
from tether.policy.controller import Controller
from tether.policy.explorers import Explorer
from tether.policy.networks import Actor, Dense, Stack
from tether.rollout.closed_loop import ClosedLoop, LoopState
from tether.settings import Setting, record
from tether.spaces import Observation


def K(name, default):
    return float(os.environ.get(name, default))


# Training integrates with this many times the tolerance of a verdict, so a step may be wrong by 1e-3 of a state's scale.
LOOSENESS = 1e4
# Exploration noise fades, and an unstable plant's episodes grow to their full length, over this share of the run.
EARLY_SHARE = K("EARLY", 0.3)
# An unstable plant's first episodes last until a small error has grown by this factor.
_FIRST_GROWTH = K("GROW", 20.0)
# The widths of the sigmoids and the hinges, in scales, at the start of the run and from its middle on.
_FIRST_WIDTH = K("W0", 0.3)
_LAST_WIDTH = K("W1", 0.03)
_CONDITION_WIDTHS = K("CW", 3)
# One episode's gradient is at most this many times the median, and one update's this many times the recent ones'.
_MAX_EPISODE_GRADIENT = K("CLIP", 10.0)
_MAX_UPDATE_GRADIENT = 3.0
_RECENT_RATE = 0.1
# Beyond this, the tanh passes under 1% of a gradient. So the network's output is drawn back to it.
_SATURATED = 3.0
_SATURATION_WEIGHT = K("SAT", 0.01)
# A linear law is charged this much for the square of each excess over its bounds, from this far inside them.
_LAW_WEIGHT = 3.0
_LAW_ROOM = 0.05
# Under a limit on a rare event, this share of the batch replays the worst episodes.
_REPLAYED_SHARE = K("HARD", 0.25)
_RARE_CHANCE = 0.005
_CRITIC_LAYERS = (64, 64)
_CRITIC_BATCH = 256
_CRITIC_LAMBDA = 0.95
_OPTIMISER = scale_by_soap(beta1=K("B1", 0.9), beta2=K("B2", 0.99), basis_period=int(K("BP", 16)), covariance_period=1)


class Critic(eqx.Module):
    """The value of the plant's true state, as a number of standard deviations from the mean value."""

    stack: Stack
    head: Dense

    def __call__(self, features: Array) -> Array:
        return self.head(self.stack(features))[..., 0]


class CriticState(NamedTuple):
    network: Critic
    optimiser: Any
    features: Moments
    values: Moments

    def standardised(self, features: Array) -> Array:
        return jnp.clip((features - self.features.mean) / self.features.std, -10, 10).astype(jnp.float32)

    def __call__(self, features: Array) -> Array:
        return self.values.mean + self.values.std * self.network(self.standardised(features))


class Weights(NamedTuple):
    """What the gradient changes. A policy has a network, a linear law, or both."""

    actor: Actor | None
    law_point: Array | None  # in the `LawSpace`


class State(NamedTuple):
    explorer: Explorer
    law_space: LawSpace | None
    law_point: Any
    optimiser: Any
    gradient_norm: Any  # its recent mean
    critic: CriticState | None
    penalties: Penalties
    survival_reward: Any  # what a good step earns, which an episode that ends early forgoes
    rows: Float[Any, "batch size"]  # the episodes under way, each a packed `_Row`
    worst_draws: Draws  # of the episodes that the first rows replay
    step_fraction: Any  # of the learning rate. It is halved after each collapse


class Report(contract.Report):
    gradient_norm: np.ndarray
    back_offs: np.ndarray


class Schedule(NamedTuple):
    """What changes over the run, for one update."""

    learning_rate: Any
    exploration: Any  # the standard deviation of the noise on the network's output
    width: Any
    horizon: Any  # episodes are cut off after this many steps
    restarts: Bool[Any, " batch"]  # the rows that begin a new episode, although theirs has not ended


class Chance(NamedTuple):
    """The random numbers of one update."""

    shares: Float[Any, "batch share"]  # for the rows that begin an episode
    sensor_noise: Float[Any, "time batch observed"]  # the first is for those rows' first observations
    action_noise: Float[Any, "time batch input"]


class Samples(NamedTuple):
    """The steps of a window, from which the scales are measured."""

    is_real: Bool[Any, "time batch"]
    unscaled: Float[Any, "time batch scale"]
    network_inputs: Observation


class _Row(NamedTuple):
    loop: LoopState
    memory: Array
    sums: Array  # of each limit's cost so far


class _Window(NamedTuple):
    """Each field is [time, batch, ...]."""

    observations: Array
    memories: Array
    steps: SmoothStep
    is_real: Array
    terminated: Array
    remaining: Array  # the steps that the episode has left
    features: Array | None  # for the critic, after each step


@record
class ModelGradient:
    """Backpropagation through the equations of a `Plant`, for which it is the default.

    It takes far more steps than the other algorithms do, but each is compiled, so it finishes sooner and nearer to the
    optimum. It keeps limits by smooth penalties of its own, so it takes no `enforce`.

        tether.train(plant, tether.ModelGradient(), limits=limits)

    Args:
        **settings: Keywords such as `learning_rate`. docs/settings.md lists them all, under "ModelGradient", and
            docs/algorithms/model-gradient.md describes the algorithm.

    Raises:
        TetherError: If a setting is unknown or out of range.
    """

    name: ClassVar[str] = "model-gradient"
    enforceable: ClassVar[tuple[str, ...]] = ()
    defaults: ClassVar[contract.Defaults] = contract.Defaults(
        num_envs=int(K("ENVS", 32)), batch=32 * int(K("WIN", 100))
    )

    rollout: Annotated[
        int | None,
        Setting("Steps that a gradient travels back; none divides an episode into equal windows", 1, 10**4),
    ] = None
    learning_rate: Annotated[
        float, Setting("Initial step size, which falls to zero over the run", above=0, high=1, tried=(0.003, 0.03))
    ] = K("LR", 0.01)
    exploration: Annotated[
        float, Setting("Initial noise on a fresh policy's actions, as a share of half their range", 0, 2, tried=(0, 1))
    ] = K("EXPL", 0.3)
    max_chatter: Annotated[
        float | None,
        Setting(
            "The most that a linear law may move at steady state, as a multiple of what the starting controller does",
            low=1,
        ),
    ] = 1.6

    def init(self, rng: np.random.Generator, problem: contract.Problem) -> State:
        loop, smooth = problem.model
        network = problem.network
        if network.shared:
            raise TetherError("ModelGradient's critic reads the plant's true state, so it cannot be shared.")
        controller = Controller.create(rng, problem.spaces, network, squashed=True)
        law_space = LawSpace.blank(controller.law) if controller.law else None
        law_point = np.zeros(law_space.shape, np.float32) if law_space else None
        row = _blank_row(loop, controller)

        critic = None
        if problem.rollout < loop.steps and K("CRITIC", 1):
            inputs = len(_features(row, np))
            layers = Critic(
                Stack(rng, (inputs, *_CRITIC_LAYERS), "silu", False), Dense(rng, _CRITIC_LAYERS[-1], 1, 0.0)
            )
            critic = CriticState(layers, _OPTIMISER.init(layers), Moments.empty((inputs,)), Moments.empty(()))

        has_rare_event = any(limit.on_event and (limit.chance or 0) < _RARE_CHANCE for limit in smooth.limits)
        replayed = int(_REPLAYED_SHARE * problem.num_envs) if has_rare_event else 0
        example = loop.draws([np.random.default_rng(0)])
        return State(
            explorer=Explorer(controller),
            law_space=law_space,
            law_point=law_point,
            optimiser=_OPTIMISER.init(_weights_of(controller, law_point)),
            gradient_norm=np.float32(0),
            critic=critic,
            penalties=Penalties.create(smooth, loop.steps),
            survival_reward=np.float32(0),
            rows=np.tile(Packing.pack(row, np), (problem.num_envs, 1)).astype(np.float32),
            worst_draws=Draws._make(np.repeat(array, replayed, 0).astype(np.float32) for array in example),
            step_fraction=np.float32(1),
        )

    def schedule(self, loop: ClosedLoop, batch: int, update: int, progress: float, is_fresh: bool) -> Schedule:
        """`progress` is the share of the run that is over. A policy that `is_fresh` began with random weights."""
        assert self.rollout
        early = min(progress / EARLY_SHARE, 1) if is_fresh else 1
        growth = loop.simulator.growth
        first_horizon = min(math.log(_FIRST_GROWTH) / math.log(growth), loop.steps) if growth > 1 else loop.steps
        # Each row gives up its first episode at another time, so that every batch has all parts of an episode.
        windows = math.ceil(loop.steps / self.rollout)
        return Schedule(
            learning_rate=np.float32(self.learning_rate * max(1 - progress, 0) * min((1 + update) / 10, 1)),
            exploration=np.float32(self.exploration * (1 - early)),
            width=np.float32(_FIRST_WIDTH * (_LAST_WIDTH / _FIRST_WIDTH) ** min(2 * progress, 1)),
            horizon=np.float32(max(first_horizon, 2) ** (1 - early) * loop.steps**early),
            restarts=np.arange(batch) * windows // batch == update,
        )

    def update(
        self, loop: ClosedLoop, smooth: SmoothLimits, state: State, chance: Chance, schedule: Schedule
    ) -> tuple[State, Samples]:
        """Simulate one window, and take one step of the optimiser. Trace it with JAX's 64-bit types enabled."""
        base = state.explorer.controller
        weights = _weights_of(base, state.law_point)
        controller = _controller_with(base, state.law_space, weights)
        packing = Packing(_blank_row(loop, base))
        first_rows, sensor_noise = _begin_window(
            loop, state, packing.unpack(state.rows.astype(float)), chance, schedule
        )
        action_noise = schedule.exploration * chance.action_noise
        is_typical = np.arange(len(state.rows)) >= len(state.worst_draws.shares)

        def act(controller: Controller, observation: Array, memory: Array, noise: Array) -> tuple[Array, Array, Array]:
            return loop.act(controller, observation, memory, lambda distribution: distribution.mean + noise)

        def plant_step(row: _Row, action: Array, noise: Array) -> tuple[_Row, SmoothStep, Array, Array]:
            loop_state, transition = loop.step(row.loop, action, noise, LOOSENESS, differentiable=True)
            is_cut = loop_state.episode.step >= schedule.horizon
            loop_state = loop_state._replace(has_ended=jnp.maximum(loop_state.has_ended, is_cut))
            step = smooth(transition, row.sums, state.penalties.scales, _CONDITION_WIDTHS * schedule.width)
            terminated = transition.is_real & transition.step.terminated
            return row._replace(loop=loop_state, sums=row.sums + step.costs), step, transition.is_real, terminated

        def advance(rows: _Row, inputs: Any) -> tuple[_Row, _Window]:
            (action_nudge, memory_nudge), noise, own_noise = inputs
            action, memory, _ = act(controller, rows.loop.observation, rows.memory, own_noise)
            moved = rows._replace(memory=memory.astype(float) + memory_nudge)
            next_rows, steps, is_real, terminated = jax.vmap(plant_step)(moved, action + action_nudge, noise)
            features = jax.vmap(_features)(next_rows) if state.critic else None
            remaining = loop.steps - next_rows.loop.episode.step
            return next_rows, _Window(
                rows.loop.observation, rows.memory, steps, is_real, terminated, remaining, features
            )

        def objective(nudges: tuple[Array, Array]) -> tuple[Array, Any]:
            """The nudges are zeros that are added to each action and memory, to get the gradient for those."""
            rows, window = jax.lax.scan(advance, first_rows, (nudges, sensor_noise, action_noise))
            charges, penalties = state.penalties.charged(window.steps, window.is_real & is_typical, schedule.width)
            rewards = window.steps.reward / state.penalties.scales[0] - charges
            # An episode that ends forgoes its later rewards. Those are not simulated, so they have no gradient.
            forgone = state.survival_reward * window.remaining * window.steps.terminated
            total = rewards.sum() - forgone.sum()
            if state.critic:
                total += ((1 - rows.loop.has_ended) * state.critic(jax.vmap(_features)(rows))).sum()
            return total / rewards.size, (rows, window, rewards, penalties)

        nudges = (jnp.zeros_like(action_noise), jnp.zeros((len(action_noise), *first_rows.memory.shape), jnp.float32))
        output_gradients, (rows, window, rewards, penalties) = jax.grad(objective, has_aux=True)(nudges)
        action_gradients, memory_gradients = _clipped_by_episode(*output_gradients)

        def surrogate(weights: Weights) -> Array:
            """It has the objective's gradient, and finds that for all steps in one product for each layer."""
            own = _controller_with(base, state.law_space, weights)
            actions, memories, outputs = act(own, window.observations, window.memories, action_noise)
            total = (action_gradients * actions).sum() + (memory_gradients * memories).sum()
            saturation = window.is_real[..., None] * jnp.maximum(jnp.abs(outputs) - _SATURATED, 0) ** 2
            total -= _SATURATION_WEIGHT * jnp.abs(action_gradients).mean() * saturation.sum()
            if state.law_space and own.law:
                total -= _LAW_WEIGHT * (jnp.maximum(state.law_space.excesses(own.law) + _LAW_ROOM, 0) ** 2).sum()
            return total

        gradient, gradient_norm = _normalised(jax.grad(surrogate)(weights), state.gradient_norm)
        learning_rate = state.step_fraction * schedule.learning_rate
        weights, optimiser = _ascended(weights, state.optimiser, gradient, learning_rate)
        next_state = state._replace(
            explorer=Explorer(dataclasses.replace(base, actor=weights.actor or base.actor)),
            law_point=weights.law_point,
            optimiser=optimiser,
            gradient_norm=gradient_norm,
            critic=state.critic and _trained_critic(state.critic, window, rewards, self.learning_rate),
            penalties=penalties,
            rows=jax.vmap(lambda row: Packing.pack(row, jnp))(rows),
        )
        observations = loop.observation_for(base, window.observations)
        network_inputs = base.network_input(observations, window.memories.astype(jnp.float32))
        return _with_types_of(state, next_state), Samples(window.is_real, window.steps.unscaled, network_inputs)


def _weights_of(controller: Controller, law_point: Any) -> Weights:
    """Beside a linear law, a network without hidden layers or memory would add nothing that the law lacks."""
    has_network = not controller.law or len(jax.tree.leaves(controller.actor.torso)) > 0
    return Weights(controller.actor if has_network else None, law_point)


def _controller_with(base: Controller, law_space: LawSpace | None, weights: Weights) -> Controller:
    controller = dataclasses.replace(base, actor=weights.actor or base.actor)
    if law_space is None:
        return controller
    return controller.with_law(_with_types_of(law_space.origin, law_space.law_at(weights.law_point)))


def _with_types_of(example: Any, tree: Any) -> Any:
    return jax.tree.map(lambda old, new: new.astype(old.dtype), example, tree)


def _blank_row(loop: ClosedLoop, controller: Controller) -> _Row:
    """A row whose episode has ended."""
    shares, noise = loop.draws([np.random.default_rng(0)])
    with double_precision():
        shapes = jax.eval_shape(loop.begin, shares[0], noise[0, 0])
    state = jax.tree.map(lambda array: np.zeros(array.shape), shapes)._replace(has_ended=np.ones(()))
    return _Row(state, controller.initial_memory(), np.zeros(len(loop.costs)))


def _features(row: _Row, xp: Any = jnp) -> Any:
    """All that decides how the episode goes on, apart from the draws that are still to come."""
    episode = row.loop.episode
    parts = (row.loop.values, episode.positions[1:], episode.input_delays, episode.sensor_delays, row.sums)
    return Packing.pack(parts, xp)


def _begin_window(loop: ClosedLoop, state: State, rows: _Row, chance: Chance, schedule: Schedule) -> tuple[_Row, Array]:
    """Start a new episode in each row that needs one. Also give the sensors' noise after each of the window's steps."""
    worst = state.worst_draws
    replayed = len(worst.shares)
    restarts = (rows.loop.has_ended > 0) | schedule.restarts
    first_steps = jnp.where(restarts, 0, rows.loop.episode.step).astype(int)[:replayed]
    times = jnp.minimum(first_steps + np.arange(len(chance.sensor_noise))[:, None], loop.steps)
    noise = jnp.concatenate([worst.noise[np.arange(replayed), times], chance.sensor_noise[:, replayed:]], 1)
    shares = jnp.concatenate([worst.shares, chance.shares[replayed:]])

    def begin(row: _Row, restart: Array, shares: Array, noise: Array) -> _Row:
        new_row = _Row(loop.begin(shares, noise), jnp.zeros_like(row.memory), jnp.zeros_like(row.sums))
        return jax.tree.map(lambda new, old: jnp.where(restart, new, old), new_row, row)

    return jax.vmap(begin)(rows, restarts, shares, noise[0]), noise[1:]


def _clipped_by_episode(action_gradients: Array, memory_gradients: Array) -> tuple[Array, Array]:
    """An episode that diverges, or that passes near an unstable point, would otherwise drown out all the others."""
    norms = jnp.sqrt((action_gradients.astype(float) ** 2).sum((0, 2)))
    is_finite = jnp.isfinite(norms) & jnp.isfinite(memory_gradients).all((0, 2))
    median = jnp.nanmedian(jnp.where(is_finite & (norms > 0), norms, jnp.nan))
    factors = jnp.fmin(_MAX_EPISODE_GRADIENT * median / norms, 1)

    def clipped(gradients: Array) -> Array:
        return jnp.where(is_finite[:, None], factors[:, None] * gradients, 0).astype(jnp.float32)

    return clipped(action_gradients), clipped(memory_gradients)


def _normalised(gradient: Weights, recent_norm: Array) -> tuple[Weights, Array]:
    """Divide by the recent norm, which falls by many orders of magnitude as an unstable plant comes under control."""
    norm = jnp.sqrt(sum((array.astype(float) ** 2).sum() for array in jax.tree.leaves(gradient)))
    is_usable = jnp.isfinite(norm) & (norm > 0)
    recent_norm = jnp.where(recent_norm > 0, recent_norm, jnp.where(is_usable, norm, 0))
    divisor = jnp.maximum(recent_norm, norm / _MAX_UPDATE_GRADIENT)
    gradient = jax.tree.map(lambda array: jnp.where(is_usable, array / divisor, 0).astype(jnp.float32), gradient)
    ratio = jnp.where(is_usable, jnp.clip(norm / recent_norm, 1e-3, _MAX_UPDATE_GRADIENT), 1)
    return gradient, recent_norm * ratio**_RECENT_RATE


def _ascended(weights: Any, optimiser: Any, gradient: Any, learning_rate: Any) -> tuple[Any, Any]:
    with jax.enable_x64(False):
        direction, optimiser = _OPTIMISER.update(gradient, optimiser)
        return jax.tree.map(lambda array, step: array + learning_rate * step, weights, direction), optimiser


def _trained_critic(critic: CriticState, window: _Window, rewards: Array, learning_rate: float) -> CriticState:
    """One step towards the window's TD(λ) returns. They look ahead about two windows, and past a time limit."""
    assert window.features is not None
    values = critic(window.features)
    is_followed = window.is_real[1:]
    advantages = generalised_advantages(
        rewards[1:],
        values[:-1],
        values[1:],
        terminated=window.terminated[1:],
        truncated=~jnp.concatenate([is_followed[1:], jnp.zeros_like(is_followed[:1])]),
        gamma=1 - 0.5 / len(rewards),
        gae_lambda=_CRITIC_LAMBDA,
    )
    # The real steps of each row come first, so these indices spread evenly over them.
    counts = is_followed.sum(0)
    per_row = max(1, _CRITIC_BATCH // len(counts))
    columns = jnp.where(counts > 0, np.arange(len(counts)), counts.argmax())
    times = (
        (np.arange(per_row)[:, None] + np.linspace(0, 1, len(counts), endpoint=False)) / per_row * counts[columns]
    ).astype(int)
    features = window.features[times, columns]
    targets = (values[:-1] + advantages)[times, columns]

    def recent(moments: Moments, batch: Array) -> Moments:
        return moments._replace(total=jnp.minimum(moments.total, targets.size / 0.02)).updated(batch)

    critic = critic._replace(features=recent(critic.features, features), values=recent(critic.values, targets))
    inputs = critic.standardised(features)
    standardised_targets = ((targets - critic.values.mean) / critic.values.std).astype(jnp.float32)
    gradient = jax.grad(lambda network: -((network(inputs) - standardised_targets) ** 2).mean())(critic.network)
    network, optimiser = _ascended(critic.network, critic.optimiser, gradient, K("CLR", 0.003))
    return critic._replace(network=network, optimiser=optimiser)
