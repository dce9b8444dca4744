"""A plant's equations under one of Tether's controllers, as pure functions from which whole episodes are compiled.

The plant is computed in double precision, so these must be traced with JAX's 64-bit types enabled.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tether.envs.costs import Cost, Step
from tether.envs.step_buffer import EPISODES_PER_CASE
from tether.envs.tracking_costs import Response, step_costs
from tether.plants import episode as episodes
from tether.plants.compiled import CompiledSimulator
from tether.plants.differentiable import advance_differentiably
from tether.plants.episode import Draws, Episode
from tether.plants.equations import EquationDynamics, Solved
from tether.policy.controller import Controller
from tether.policy.networks import Distribution
from tether.spaces import Actions, Observation

# A batch waits for its slowest episode. So one fails here once a control step takes the solver this many attempts,
_SPARE_ATTEMPTS = 100
# beyond this many times the usual number.
_ATTEMPTS_FACTOR = 10
# A controller computes in single precision, in which the square of a larger value would be infinite.
_MAX_VALUE = 1e18


class LoopState(NamedTuple):
    """One episode between two steps. Every field holds floats."""

    episode: Episode
    values: Array  # the true value of each of the plant's names
    observation: Array
    response: Response | None  # for the costs that `track` defines
    has_ended: Array


class Transition(NamedTuple):
    step: Step
    tracked_costs: dict[str, Array]
    is_real: Array  # false once the episode has ended, and on a step that fails
    has_failed: Array  # the equations could not be integrated, or a value is not finite


class ClosedLoop:
    """`begin` and `step` are for one episode, and their caller maps them over a batch.

    Attributes:
        steps: The length of an episode that does not end early.
        guard_condition: The condition on which the controller's guard acts, if it has one.
        cases: The seeds of the cases that training replays.
    """

    def __init__(
        self,
        simulator: CompiledSimulator,
        costs: Sequence[Cost],
        actions: Actions,
        steps: int,
        guard_condition: str | None,
    ) -> None:
        self.guard_condition = guard_condition
        self.simulator = simulator
        self.definition = simulator.definition
        self.costs = costs
        self.actions = actions
        self.steps = steps
        self._tracking = next((cost.tracking for cost in self.costs if cost.tracking), None)
        self._solver = self.simulator.solver
        self.cases: tuple[int, ...] = ()

    def draws(self, seeds: Sequence[int]) -> Draws:
        """The chance in a batch of episodes, each of which is the plant's own episode with that seed."""
        shares, noise = zip(*(episodes.draw_seeded(self.definition, seed) for seed in seeds), strict=True)
        return Draws(np.array(shares), np.array(noise)[:, : self.steps + 1])

    def random_draws(self, rng: np.random.Generator, count: int, steps: int) -> Draws:
        """The chance in the first steps of some episodes, all from one generator. This is far quicker than `draws`."""
        definition = self.definition
        noise = definition.noise * rng.standard_normal((count, steps + 1, len(definition.observe)), np.float32)
        return Draws(rng.random((count, definition.share_counts[-1])), noise)

    def training_shares(self, rng: np.random.Generator, shares: np.ndarray) -> np.ndarray:
        """Random shares, with those of the `cases` in place of some."""
        if not self.cases:
            return shares
        chosen = self.draws(self.cases).shares[rng.integers(len(self.cases), size=len(shares))]
        return np.where(rng.integers(EPISODES_PER_CASE, size=(len(shares), 1)) == 0, chosen, shares)

    def begin(self, shares: Array, noise: Array) -> LoopState:
        """`noise` is that of the first observation."""
        episode = episodes.episode_of(self.definition, shares, jnp)
        episode, outcome = episodes.begin(
            self.definition, self._dynamics(1), episode, Solved.starting_at(episode.state)
        )
        observation = _in_single_precision(outcome.observation + noise)
        response = Response.first(*self._tracking.measure(observation, jnp), jnp) if self._tracking else None
        return LoopState(episode, outcome.values, observation, response, jnp.zeros(()))

    def observation_for(self, controller: Controller, observation: Array) -> Observation:
        """A controller that another algorithm trained may have a further leaf, which only its critic saw."""
        return Observation(
            tuple(observation.astype(jnp.float32) if leaf else None for leaf in controller.visible_leaves)
        )

    def act(
        self,
        controller: Controller,
        observation: Array,
        memory: Array,
        choose: Callable[[Distribution], Array] = Distribution.mode,
    ) -> tuple[Array, Array, Array]:
        """The applied raw action, the next memory and the network's mean, for any leading axes."""
        shown = self.observation_for(controller, observation)
        # The controller is traced as it is everywhere else, so that no constant in it is promoted.
        with jax.enable_x64(False):
            step, memory = controller.step(shown, memory.astype(jnp.float32), choose)
        return step.applied_action, memory, step.distribution.mean

    def step(
        self, state: LoopState, raw_action: Array, noise: Array, looseness: Any = 1, differentiable: bool = False
    ) -> tuple[LoopState, Transition]:
        """Take a step, unless the episode has ended. The solver's tolerance is multiplied by `looseness`."""
        definition = self.definition
        action = self.actions.decode(raw_action)[0].astype(float)
        is_running = state.has_ended == 0
        # The solver takes no step in an episode that it is told has failed.
        start = Solved.starting_at(state.episode.state)._replace(failure_time=jnp.where(is_running, jnp.nan, 0.0))
        advance: Any = episodes.advance_model
        if differentiable:
            advance = functools.partial(advance_differentiably, self._solver.scales)
        dynamics = self._dynamics(looseness)
        episode, solved, outcome = episodes.transition(definition, dynamics, state.episode, start, action, advance)

        is_sound = (
            jnp.isnan(solved.failure_time) & (jnp.abs(jnp.append(outcome.values, outcome.reward)) < _MAX_VALUE).all()
        )
        is_real = is_running & is_sound
        # Whatever reads the step gets finite numbers even if it is not real, since a NaN would spread to the gradient.
        values = jnp.where(is_real, outcome.values, state.values)
        observation = jnp.where(is_real, _in_single_precision(outcome.observation + noise), state.observation)
        info = dict(zip(definition.names, values, strict=True))
        info |= {name: jnp.stack([info[key] for key in keys]) for name, keys in definition.arrays.items()}
        step = Step(
            obs=state.observation,
            action=action,
            info=info,
            next_obs=observation,
            previous_action=jnp.where(state.episode.step == 0, action, state.episode.action),
            reward=jnp.where(is_real, outcome.reward, 0),
            terminated=outcome.terminated,
            truncated=episode.step == self.steps,
            env=None,
        )

        response = state.response
        tracked_costs = {}
        if self._tracking and response:
            measured, set_points = self._tracking.measure(observation, jnp)
            tracked_costs = step_costs(response, measured, step, jnp)
            response = response.after(measured, set_points, jnp)

        moving = (solved.state, episode.step, episode.action, episode.positions, episode.samples)
        before = state.episode
        held = (before.state, before.step, before.action, before.positions, before.samples)
        kept: list[Any] = [jnp.where(is_real, new, old) for new, old in zip(moving, held, strict=True)]
        episode = before._replace(**dict(zip(("state", "step", "action", "positions", "samples"), kept, strict=True)))
        has_ended = (~is_real | step.terminated | step.truncated).astype(float)
        next_state = LoopState(episode, values, observation, response, has_ended)
        return next_state, Transition(step, tracked_costs, is_real, has_failed=is_running & ~is_sound)

    def _dynamics(self, looseness: Any) -> EquationDynamics:
        solver = self._solver
        max_attempts = int(_SPARE_ATTEMPTS + _ATTEMPTS_FACTOR * solver.usual_attempts)
        tolerances = looseness * solver.tolerance * solver.scales
        return EquationDynamics(self.definition, solver.methods[0], tolerances, max_attempts)


def _in_single_precision(observation: Array) -> Array:
    """Costs read an observation as the plant gives it."""
    return observation.astype(jnp.float32).astype(float)
