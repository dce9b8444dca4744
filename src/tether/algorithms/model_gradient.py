"""ModelGradient: gradient ascent on the return, with the gradient taken through the plant's own equations.

An update simulates a window of steps in each of some episodes, and backpropagates through it. If an episode is longer
than the window, a learned terminal value stands for the rest of it, as in SHAC (Xu et al., arXiv 2204.07137).

A scale is the spread of a quantity in training. Everything is divided by its scale, so no unit matters.
"""

import dataclasses
import math
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from tether.algorithms import contract
from tether.algorithms.parts.windows import Chance, Row, begin_window, packed
from tether.errors import TetherError
from tether.limits.penalties import Penalties
from tether.limits.smooth import SmoothLimits, SmoothStep
from tether.linear.search_space import LawSpace, MaxChatter
from tether.maths.costates import Costates
from tether.maths.moments import Moments
from tether.maths.soap import scale_by_soap
from tether.maths.spreads import clipped_moments, spreads
from tether.plants.compiled import Packing
from tether.plants.episode import Draws
from tether.policy.controller import Controller
from tether.policy.explorers import Explorer
from tether.policy.guard import CHARGE
from tether.policy.networks import Actor
from tether.rollout.closed_loop import ClosedLoop
from tether.settings import Setting, record
from tether.spaces import Observation

# Training multiplies the solver's tolerance by this, so that a step may be wrong by 1e-3 of a state's scale.
LOOSENESS = 1e4
# Over this share of the run, the exploration noise fades, the scales are measured, and the episodes of an unstable
# plant grow to their full length.
EARLY_SHARE = 0.3
# The learning rate rises over this many updates, while the optimiser has no statistics yet.
_WARM_UP_UPDATES = 10

# A window has up to this many steps, or for an unstable plant as few as these.
_LONGEST_WINDOW = 100
_SHORTEST_WINDOW = 50
# A batch has as many episodes as leave the run about this many batches, within this range.
_TARGET_BATCHES = 1200
_BATCH_RANGE = (4, 256)

# An unstable plant's first episodes last until a small error has grown by this factor.
_FIRST_GROWTH = 20
# One is cut off where a state is this many times as far from its median as it gets in a usual episode.
_DIVERGED = 6

# The width of the hinges, in scales, at the start of the run and from its middle on.
_FIRST_WIDTH = 0.3
_LAST_WIDTH = 0.03
# A condition's sigmoid is this many times as wide, because its gradient vanishes on both sides.
_CONDITION_WIDTHS = 3
# A bound or a start is at most this many scales from where the plant usually is, however closely that is regulated.
_MAX_DISTANCE = 3
# For an unstable plant, or under a limit on an event this rare, this share of the batch replays the worst episodes.
_RARE_CHANCE = 0.005
_REPLAYED_SHARE = 0.25

# One episode's gradient is at most this many times the median, and one update's this many times the recent ones'.
_MAX_EPISODE_GRADIENT = 10
_MAX_UPDATE_GRADIENT = 3
_RECENT_RATE = 0.1
# Beyond this, the tanh passes under 1% of a gradient. So the network's output is drawn back to it, with this weight.
_SATURATED = 3
_SATURATION_WEIGHT = 0.01
# A linear law is charged this much for the square of each excess over its bounds, from this far inside them.
_LAW_WEIGHT = 3
_LAW_ROOM = 0.05

_OPTIMISER = scale_by_soap(basis_period=16, covariance_period=1)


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
    step_fraction: Any  # of the learning rate. It is halved after each collapse
    costates: Costates | None  # the terminal value, if an episode is longer than a window
    penalties: Penalties
    good_reward: Any  # what a good step earns, which an episode that ends early forgoes
    state_bounds: Float[Any, "2 state"]  # an episode is cut off outside these
    rows: Float[Any, "batch size"]  # each is a packed `Row`
    worst_draws: Draws  # of the episodes that the first rows replay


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


class Window(NamedTuple):
    """The steps of one update. Each field is [time, batch, ...]."""

    observations: Any
    memories: Any
    states: Any
    steps: SmoothStep
    is_real: Any
    remaining: Any  # the steps that the episode has left


class Starts(NamedTuple):
    """The rows before a window's first step, to which the costates are fitted."""

    is_continued: Bool[Any, " batch"]
    features: Float[Any, "batch feature"]
    gradients: Float[Any, "batch carried"]


@record
class ModelGradient:
    """Backpropagation through the equations of a `Plant`, for which it is the default.

    It takes far more steps than the other algorithms do, but they are compiled, so it finishes sooner and nearer to the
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
    defaults: ClassVar[contract.Defaults] = contract.Defaults(num_envs=_BATCH_RANGE[1], batch=2000)

    rollout: Annotated[
        int | None,
        Setting("Steps that a gradient travels back; none is up to 100, and fewer for an unstable plant", 1, 10**4),
    ] = None
    learning_rate: Annotated[
        float, Setting("Initial step size, which falls to zero over the run", above=0, high=1, tried=(0.0015, 0.015))
    ] = 0.005
    exploration: Annotated[
        float, Setting("Initial noise on a fresh policy's actions, as a share of half their range", 0, 2, tried=(0, 1))
    ] = 0.3
    max_chatter: MaxChatter = 1.6

    def shape(self, loop: ClosedLoop, steps: int) -> tuple[int, int]:
        """The length of a window and the usual size of a batch, for a run of this many steps."""
        longest = np.clip(2 * _first_horizon(loop), _SHORTEST_WINDOW, _LONGEST_WINDOW)
        window = min(self.rollout or math.ceil(loop.steps / math.ceil(loop.steps / longest)), loop.steps)
        batch_steps = min(steps / _TARGET_BATCHES, self.defaults.batch)
        return window, int(np.clip(batch_steps / window, *_BATCH_RANGE))

    def init(self, rng: np.random.Generator, problem: contract.Problem) -> State:
        loop, smooth = problem.model
        if problem.network.shared:
            raise TetherError("ModelGradient has no critic network, so it cannot use shared networks. Turn shared off.")
        controller = Controller.create(rng, problem.spaces, problem.network, squashed=True)
        law_space = LawSpace.blank(controller.law) if controller.law else None
        law_point = np.zeros(law_space.shape, np.float32) if law_space else None
        row = Row.ended(loop, controller)
        costates = None
        if problem.rollout < loop.steps:
            costates = Costates.zero(len(Packing.pack(row.features, np)), len(Packing.pack(row.carried, np)))

        has_rare_event = any(limit.on_event and (limit.chance or 0) < _RARE_CHANCE for limit in smooth.limits)
        replayed = int(_REPLAYED_SHARE * problem.num_envs) if has_rare_event or is_unstable(loop) else 0
        first_draws = loop.random_draws(np.random.default_rng(0), replayed, loop.steps)
        return State(
            explorer=Explorer(controller),
            law_space=law_space,
            law_point=law_point,
            optimiser=_OPTIMISER.init(_weights_of(controller, law_point)),
            gradient_norm=np.float32(0),
            step_fraction=np.float32(1),
            costates=costates,
            penalties=Penalties.create(smooth, loop.steps),
            good_reward=np.float32(0),
            state_bounds=np.array([[-np.inf], [np.inf]], np.float32).repeat(len(loop.definition.states), 1),
            rows=np.tile(Packing.pack(row, np), (problem.num_envs, 1)).astype(np.float32),
            worst_draws=Draws._make(array.astype(np.float32) for array in first_draws),
        )

    def schedule(self, loop: ClosedLoop, batch: int, update: int, progress: float, is_fresh: bool) -> Schedule:
        """`progress` is the share of the run that is over. A policy that `is_fresh` began with random weights."""
        assert self.rollout
        early = min(progress / EARLY_SHARE, 1) if is_fresh else 1
        # Each row gives up its first episode at another time, so that every batch has all parts of an episode.
        windows = math.ceil(loop.steps / self.rollout)
        return Schedule(
            learning_rate=np.float32(self.learning_rate * (1 - progress) * min((1 + update) / _WARM_UP_UPDATES, 1)),
            exploration=np.float32(self.exploration * (1 - early)),
            width=np.float32(_FIRST_WIDTH * (_LAST_WIDTH / _FIRST_WIDTH) ** min(2 * progress, 1)),
            horizon=np.float32(_first_horizon(loop) ** (1 - early) * loop.steps**early),
            restarts=np.arange(batch) * windows // batch == update,
        )

    def update(
        self, loop: ClosedLoop, smooth: SmoothLimits, state: State, chance: Chance, schedule: Schedule
    ) -> tuple[State, Starts, Window, Observation]:
        """Simulate one window, and take one step of the optimiser. Trace it with JAX's 64-bit types enabled.

        The last result is the network's input at each step of the window.
        """
        base = state.explorer.controller
        weights = _weights_of(base, state.law_point)
        controller = _controller_with(base, state.law_space, weights)
        stored_rows = Packing(Row.ended(loop, base)).unpack(state.rows.astype(float))
        first_rows, sensor_noise = begin_window(loop, stored_rows, state.worst_draws, chance, schedule.restarts)
        action_noise = schedule.exploration * chance.action_noise
        is_typical = np.arange(len(state.rows)) >= len(state.worst_draws.shares)
        condition_width = _CONDITION_WIDTHS * schedule.width

        def act(controller: Controller, observation: Array, memory: Array, noise: Array) -> tuple[Array, Array, Array]:
            return loop.act(controller, observation, memory, lambda distribution: distribution.mean + noise)

        def plant_step(row: Row, action: Array, noise: Array) -> tuple[Row, SmoothStep, Array]:
            loop_state, transition = loop.step(row.loop, action, noise, LOOSENESS, differentiable=True)
            episode = loop_state.episode
            low, high = state.state_bounds
            is_cut = (episode.step >= schedule.horizon) | ((episode.state < low) | (episode.state > high)).any()
            loop_state = loop_state._replace(has_ended=jnp.maximum(loop_state.has_ended, is_cut))
            step = smooth(transition, row.sums, state.penalties.scales, condition_width)
            return row._replace(loop=loop_state, sums=row.sums + step.costs), step, transition.is_real

        def advance(rows: Row, inputs: tuple[Array, ...]) -> tuple[Row, Window]:
            action_nudge, memory_nudge, noise, own_noise = inputs
            action, memory, _ = act(controller, rows.loop.observation, rows.memory, own_noise)
            moved = rows._replace(memory=memory.astype(float) + memory_nudge)
            next_rows, steps, is_real = jax.vmap(plant_step)(moved, action + action_nudge, noise)
            episode = next_rows.loop.episode
            remaining = loop.steps - episode.step
            return next_rows, Window(rows.loop.observation, rows.memory, episode.state, steps, is_real, remaining)

        def objective(action_nudges: Array, memory_nudges: Array, carried: Any) -> tuple[Array, Any]:
            """The nudges are zeros that are added to each action and memory, to get the gradient for those."""
            inputs = (action_nudges, memory_nudges, sensor_noise, action_noise)
            rows, window = jax.lax.scan(advance, first_rows.with_carried(carried), inputs)
            steps = window.steps
            charges, penalties = state.penalties.charged(steps, window.is_real & is_typical, schedule.width)
            # An episode that ends forgoes its later rewards. The hinge gives the gradient of the chance that it does.
            ending_gains = steps.ending_reward - state.good_reward * window.remaining
            endings = ending_gains * jax.nn.softplus(steps.ending_margin / condition_width)
            # The guard's own switch has no gradient, so a step is charged for its nearness to that.
            charges += CHARGE * jax.nn.softplus(steps.guard_margin / schedule.width)
            total = ((steps.reward + endings) / state.penalties.scales[0] - charges).sum()
            if state.costates:
                costates = (1 - rows.loop.has_ended[:, None]) * state.costates(packed(rows.features))
                total += (jax.lax.stop_gradient(costates) * packed(rows.carried)).sum()
            return total, (rows, window, penalties)

        action_nudges = jnp.zeros_like(action_noise)
        memory_nudges = jnp.zeros((len(action_noise), *first_rows.memory.shape), jnp.float32)
        differentiate = jax.grad(objective, argnums=(0, 1, 2), has_aux=True)
        gradients, (rows, window, penalties) = differentiate(action_nudges, memory_nudges, first_rows.carried)
        of_actions, of_memories, of_starts = _clipped_by_episode(gradients[0], gradients[1], packed(gradients[2]))

        def surrogate(weights: Weights) -> Array:
            """It has the objective's gradient, and finds that for all steps in one product for each layer."""
            own = _controller_with(base, state.law_space, weights)
            actions, memories, outputs = act(own, window.observations, window.memories, action_noise)
            total = (of_actions * actions).sum() + (of_memories * memories).sum()
            saturation = window.is_real[..., None] * jnp.maximum(jnp.abs(outputs) - _SATURATED, 0) ** 2
            total -= _SATURATION_WEIGHT * jnp.abs(of_actions).mean() * saturation.sum()
            total /= window.is_real.size
            if state.law_space and own.law:
                total -= _LAW_WEIGHT * (jnp.maximum(state.law_space.excesses(own.law) + _LAW_ROOM, 0) ** 2).sum()
            return total

        gradient, gradient_norm = _normalised(jax.grad(surrogate)(weights), state.gradient_norm)
        with jax.enable_x64(False):
            direction, optimiser = _OPTIMISER.update(gradient, state.optimiser)
        learning_rate = state.step_fraction * schedule.learning_rate
        weights = jax.tree.map(lambda array, step: array + learning_rate * step, weights, direction)

        next_state = state._replace(
            explorer=Explorer(dataclasses.replace(base, actor=weights.actor or base.actor)),
            law_point=weights.law_point,
            optimiser=optimiser,
            gradient_norm=gradient_norm,
            penalties=penalties,
            rows=packed(rows),
        )
        starts = Starts(first_rows.loop.episode.step > 0, packed(first_rows.features), of_starts)
        observations = loop.observation_for(base, window.observations)
        network_inputs = base.network_input(observations, window.memories.astype(jnp.float32))
        return _with_types_of(state, next_state), starts, window, network_inputs

    def rescaled(
        self, loop: ClosedLoop, smooth: SmoothLimits, state: State, window: Window, inputs: Observation | None
    ) -> State:
        """Measure the scales on a window, in NumPy. If the network's `inputs` are given, fit its normaliser to them."""
        is_real = window.is_real
        if not is_real.any():
            return state
        quantities = np.asarray(window.steps.unscaled[is_real])
        distances = smooth.is_distance * np.abs(np.median(quantities, 0))
        scales = np.maximum(spreads(quantities, state.penalties.scales), distances / _MAX_DISTANCE)
        state = state._replace(
            penalties=state.penalties._replace(scales=scales.astype(np.float32)),
            good_reward=np.float32(np.quantile(quantities[:, 0], 0.75)),
        )
        if is_unstable(loop):
            centre = np.median(window.states[is_real], 0)
            peaks = (is_real[..., None] * np.abs(window.states - centre)).max(0)[is_real[0]]
            reach = _DIVERGED * np.maximum(np.median(peaks, 0), loop.simulator.solver.scales)
            state = state._replace(state_bounds=np.array([centre - reach, centre + reach], np.float32))
        if inputs is None:
            return state
        controller = state.explorer.controller
        pairs = zip(controller.normaliser.moments, inputs.parts, strict=True)
        is_start = is_real & (window.remaining == loop.steps - 1)
        moments = tuple(_moments(part, is_real, is_start) if old and part is not None else old for old, part in pairs)
        normaliser = dataclasses.replace(controller.normaliser, moments=moments)
        return state._replace(explorer=Explorer(dataclasses.replace(controller, normaliser=normaliser)))


def is_unstable(loop: ClosedLoop) -> bool:
    return _first_horizon(loop) < loop.steps


def _first_horizon(loop: ClosedLoop) -> float:
    growth = loop.simulator.growth
    steps_to_grow = math.log(_FIRST_GROWTH) / math.log(growth) if growth > 1 else math.inf
    return min(max(steps_to_grow, 2) + loop.definition.dead_time, loop.steps)


def _moments(inputs: np.ndarray, is_real: np.ndarray, is_start: np.ndarray) -> Moments:
    """A plant that is regulated well hardly varies, but the network must still tell its starts apart."""
    moments = clipped_moments(inputs[is_real])
    start_distances = np.abs(inputs[is_start] - moments.mean).max(0, initial=0)
    return moments._replace(variance=np.maximum(moments.variance, (start_distances / _MAX_DISTANCE) ** 2))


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


def _clipped_by_episode(of_actions: Array, of_memories: Array, of_starts: Array) -> tuple[Array, ...]:
    """An episode that diverges, or that passes near an unstable point, would otherwise drown out all the others."""
    norms = jnp.sqrt((of_actions.astype(float) ** 2).sum((0, 2)))
    is_finite = jnp.isfinite(norms) & jnp.isfinite(of_memories).all((0, 2)) & jnp.isfinite(of_starts).all(1)
    median = jnp.nanmedian(jnp.where(is_finite & (norms > 0), norms, jnp.nan))
    factors = jnp.fmin(_MAX_EPISODE_GRADIENT * median / norms, 1)
    return tuple(
        jnp.where(is_finite[:, None], factors[:, None] * gradients, 0).astype(jnp.float32)
        for gradients in (of_actions, of_memories, of_starts)
    )


def _normalised(gradient: Weights, recent_norm: Array) -> tuple[Weights, Array]:
    """Divide by the recent norm, which falls by many orders of magnitude as an unstable plant comes under control."""
    norm = jnp.sqrt(sum((array.astype(float) ** 2).sum() for array in jax.tree.leaves(gradient)))
    is_usable = jnp.isfinite(norm) & (norm > 0)
    recent_norm = jnp.where(recent_norm > 0, recent_norm, jnp.where(is_usable, norm, 0))
    divisor = jnp.maximum(recent_norm, norm / _MAX_UPDATE_GRADIENT)
    gradient = jax.tree.map(lambda array: jnp.where(is_usable, array / divisor, 0).astype(jnp.float32), gradient)
    ratio = jnp.where(is_usable, jnp.clip(norm / recent_norm, 1e-3, _MAX_UPDATE_GRADIENT), 1)
    return gradient, recent_norm * ratio**_RECENT_RATE
