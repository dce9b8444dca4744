"""CMA-ES: a search over whole episodes, for a policy with few weights.

Each generation draws a population of policies from a normal distribution. They play the same seeds, and the
distribution moves towards those that did best. Nothing is learned from single steps, so no critic is needed, and the
observation need not show the plant's whole state.

A point of the search is a change to the policy that the search began with, which is called its origin.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Annotated, ClassVar, NamedTuple

import equinox as eqx
import jax
import numpy as np

from tether.algorithms import contract
from tether.errors import TetherError
from tether.limits.limit import Limit
from tether.limits.ranking import Outcomes, RecentSeeds
from tether.linear import laws
from tether.linear.recording import Recording
from tether.linear.search_space import LawSpace, MaxChatter, nearest_allowed
from tether.maths.cma import SearchDistribution, default_population
from tether.policy.controller import Controller
from tether.policy.explorers import Explorer
from tether.policy.linear_law import LinearLaw
from tether.policy.networks import Actor, Normaliser
from tether.settings import Setting, record

# The covariance matrix has the square of this many entries, and each generation decomposes it.
_MAX_DIMENSIONS = 1000
# By default, each member plays as many episodes as leave the run about this many generations for each dimension,
_GENERATIONS_PER_DIMENSION = 3
# but no more episodes than this.
_MAX_EPISODES = 16
# The policy is a moving average of the distribution's mean, which smooths out the luck of each generation's seeds.
_AVERAGING_RATE = 0.3
# A step of 1 changes each layer's outputs by about this much, for inputs of unit size.
_FRESH_NETWORK_STEP = 10.0
_TRAINED_NETWORK_STEP = 1.0
# A point that is not allowed is drawn again up to this many times. After that, it is moved towards the origin.
_MAX_DRAWS = 20
_SHRINK = 0.9


class Space(NamedTuple):
    """What the points of a search mean. It is fixed when the search begins."""

    origin: Controller
    laws: LawSpace | None  # if the policy has a linear law, whose coordinates come first in a point
    network_step: np.float32  # the size of a step of 1 in the network's weights

    def controller_at(self, point: np.ndarray, normaliser: Normaliser) -> Controller:
        for_law, for_network = np.split(point, [_law_dimensions(self.laws)])
        controller = dataclasses.replace(self.origin, normaliser=normaliser)
        if self.laws:
            controller = controller.with_law(laws.as_float32(self.laws.law_at(for_law)))
        if len(for_network):
            controller = dataclasses.replace(
                controller, actor=_moved(controller.actor, self.network_step * for_network)
            )
        return controller

    def allows(self, point: np.ndarray) -> bool:
        return self.laws is None or self.laws.allows(point[: _law_dimensions(self.laws)])


class State(NamedTuple):
    explorer: Explorer  # the policy at `average`
    space: Space
    distribution: SearchDistribution
    average: np.ndarray  # the moving average of the distribution's mean
    recent_seeds: RecentSeeds
    seeds_played: np.int32
    poor_generations: np.int32  # how many of the latest in a row were far worse than the starting policy


class Report(contract.Report):
    step_size: np.ndarray
    feasible_share: np.ndarray  # of the population, whose forecasts were inside the limits


@record
class CMAES:
    """The covariance matrix adaptation evolution strategy (Hansen, arXiv 1604.00772), on whole episodes.

    Choose it for a policy with up to a few hundred weights, above all where the observation hides part of the plant's
    state, or where a cost is known only when an episode ends. It is the default with `track`, where it tunes a linear
    law. It ranks policies by their limits first, so it takes no `enforce`.

        tether.train("CartPole-v1", tether.CMAES(), steps="100k")

    Args:
        **settings: Keywords such as `population` and `step_size`. docs/settings.md lists them all, under "CMAES", and
            docs/algorithms/cma-es.md describes the algorithm.

    Raises:
        TetherError: If a setting is unknown or out of range.
    """

    name: ClassVar[str] = "cma-es"
    enforceable: ClassVar[tuple[str, ...]] = ()
    defaults: ClassVar[contract.Defaults] = contract.Defaults(num_envs=16, batch=16)
    # It collects no rollouts. Its environments still take one step at a time.
    rollout: ClassVar[int] = 1

    population: Annotated[
        int | None, Setting("Policies in each generation; none means about 4 + 3 ln(weights searched)", 4, 10**4)
    ] = None
    member_episodes: Annotated[
        int | None,
        Setting("New episodes that each policy of a generation plays; none chooses from the budget", 1, 10**4),
    ] = None
    step_size: Annotated[
        float,
        Setting(
            "Initial standard deviation of the search; for a linear law, as a share of the actuators' usual moves",
            above=0,
            high=10,
            tried=(0.015, 0.1),
        ),
    ] = 0.04
    max_chatter: MaxChatter = 1.6

    def init(self, rng: np.random.Generator, problem: contract.Problem) -> State:
        if problem.network.shared:
            raise TetherError("CMAES has no critic, so it cannot use shared networks. Turn shared off.")
        controller = Controller.create(rng, problem.spaces, problem.network)
        law = controller.law
        law_space = LawSpace.blank(law) if law else None
        # Beside a linear law, a network without hidden layers would add nothing that the law lacks.
        searches_network = not law or problem.network.layers or problem.network.memory
        network_weights = sum(array.size for array in _searched_arrays(controller.actor)) if searches_network else 0
        dimensions = _law_dimensions(law_space) + network_weights
        if dimensions > _MAX_DIMENSIONS:
            raise TetherError(
                f"CMAES searches up to {_MAX_DIMENSIONS:,} weights, and this policy has {dimensions:,}. "
                "Lower hidden or history, or use another algorithm."
            )
        space = Space(origin=controller, laws=law_space, network_step=np.float32(0))
        # The state's two controllers must be different objects, because a warm start finds one by its identity.
        return State(
            explorer=Explorer(dataclasses.replace(controller)),
            space=space,
            distribution=SearchDistribution.around(np.zeros(dimensions), self.step_size),
            average=np.zeros(dimensions, np.float32),
            recent_seeds=RecentSeeds.empty(problem.num_returns - 1),
            seeds_played=np.int32(0),
            poor_generations=np.int32(0),
        )

    def begin(
        self, state: State, recording: Recording | None, copy: LinearLaw | None, is_trained: bool, moves_start: bool
    ) -> State:
        """Make the current policy the origin. A linear law needs a `recording` of its own episodes.

        `copy` is the law that copies the user's controller, if there is one. It decides how much chatter is allowed.
        """
        origin = state.explorer.controller
        network_step = np.float32(_TRAINED_NETWORK_STEP if is_trained else _FRESH_NETWORK_STEP)
        space = state.space._replace(origin=origin, network_step=network_step)
        if origin.law and recording:
            space = space._replace(laws=LawSpace.around(origin.law, recording, copy, self.max_chatter, moves_start))
        return state._replace(space=space)

    def sizes(self, state: State, affordable_episodes: float) -> tuple[int, int]:
        """The size of the population, and the new episodes of each member, for a run that can play so many in all."""
        dimensions = len(state.average)
        population = self.population or default_population(dimensions)
        generations = _GENERATIONS_PER_DIMENSION * dimensions
        episodes = int(np.clip(affordable_episodes / (population + 1) / generations, 1, _MAX_EPISODES))
        return population, self.member_episodes or episodes

    def ask(self, state: State, population: int, seed: int) -> np.ndarray:
        """Draw the points of a generation, in pairs on opposite sides of the mean (Brockhoff et al. 2010)."""
        draw = state.distribution.sampler(seed)
        points: list[np.ndarray] = []
        while len(points) < population:
            for _ in range(_MAX_DRAWS):
                point = draw()
                pair = [point, 2 * state.distribution.mean - point]
                allowed = [point for point in pair if state.space.allows(point)]
                if allowed:
                    break
            points += allowed or [nearest_allowed(state.space.laws, point, _SHRINK)]
        return np.array(points[:population])

    def tell(
        self, state: State, points: np.ndarray, limits: Sequence[Limit], outcomes: Outcomes, seeds: list[int]
    ) -> tuple[State, Report]:
        """Move the distribution. The outcomes are those of the points, and then that of the distribution's mean."""
        new_count = sum(seed >= int(state.seeds_played) for seed in seeds)
        recent_seeds, places, feasible_share = state.recent_seeds.ranked(limits, outcomes, seeds, new_count)
        distribution = state.distribution.updated(points, places)
        average = state.average + _AVERAGING_RATE * (distribution.mean - state.average)
        average = nearest_allowed(state.space.laws, average, _SHRINK).astype(np.float32)
        controller = state.space.controller_at(average, state.explorer.controller.normaliser)
        state = state._replace(
            explorer=Explorer(controller), distribution=distribution, average=average, recent_seeds=recent_seeds
        )
        return state, Report(step_size=distribution.step_size, feasible_share=np.array(feasible_share))

    def restart(self, state: State) -> tuple[State, Report]:
        """After a collapse, search from the origin again, with half the step size."""
        origin = np.zeros_like(state.average)
        distribution = SearchDistribution.around(origin, min(float(state.distribution.step_size), self.step_size) / 2)
        state = state._replace(
            explorer=Explorer(state.space.controller_at(origin, state.explorer.controller.normaliser)),
            distribution=distribution,
            average=origin,
            poor_generations=np.int32(0),
        )
        return state, Report(step_size=distribution.step_size, feasible_share=np.array(np.nan))


def _law_dimensions(space: LawSpace | None) -> int:
    return math.prod(space.shape) if space else 0


def _searched_arrays(actor: Actor) -> list[np.ndarray]:
    """All the actor's weights but those of its standard deviation, since the policies of a search do not sample."""
    return jax.tree.leaves((actor.torso, actor.head))


def _moved(actor: Actor, change: np.ndarray) -> Actor:
    arrays = _searched_arrays(actor)
    pieces = np.split(change, np.cumsum([array.size for array in arrays])[:-1])
    moved = []
    for array, piece in zip(arrays, pieces, strict=True):
        inputs = array.shape[0] if array.ndim > 1 else 4  # a bias changes by half as much as the weights' output
        moved.append((array + piece.reshape(array.shape) / np.sqrt(inputs)).astype(np.float32))
    parts = jax.tree.unflatten(jax.tree.structure((actor.torso, actor.head)), moved)
    return eqx.tree_at(lambda tree: (tree.torso, tree.head), actor, parts)
