"""What the replay rules share: some settings, their state, and taking a rollout into it."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from tether.algorithms.contract import Problem
from tether.errors import TetherError
from tether.maths.moments import Moments
from tether.policy.controller import Controller
from tether.policy.explorers import EpsilonExplorer
from tether.policy.networks import Distribution
from tether.rollout.record import Rollout
from tether.rollout.replay import Buffer, rows_for
from tether.settings import Setting

# Returns are predicted in units of this many typical signals, which keeps the critic's outputs within a few tens.
_STEPS_PER_UNIT = 10
# The log density of an action that was not sampled. It gives an importance ratio of zero.
_CERTAIN = 1e4
_SATURATED = 0.99
# Folding in a small number gives the same key as splitting does.
_NEXT_KEY = 2**16

BufferSize = Annotated[int, Setting("Steps that the replay buffer holds", 1, 2 * 10**9, sizes="state")]
RandomSteps = Annotated[int, Setting("First steps, in which actions are drawn uniformly", low=0, high=2 * 10**9)]
RandomStart = Annotated[
    int | None,
    Setting(
        "First steps, in which actions are drawn uniformly; "
        "none is a tenth of the run, up to 4,096, or 0 with start_from or logs",
        0,
        2 * 10**9,
        automatic=lambda sizes, _: 0 if sizes.started else min(4096, sizes.steps // 10),
    ),
]
CriticSteps = Annotated[int, Setting("Gradient steps of the critic in an update", 1, 10**4, sizes="update")]
CriticBatch = Annotated[int, Setting("Replayed samples in each step of the critic", 1, 10**6, sizes="update")]
CriticHidden = Annotated[tuple[int, ...] | list[int], Setting("Sizes of the critic's layers", 1, 8192, sizes="weights")]
ActorBatch = Annotated[int, Setting("Recent samples in each step of the actor", 1, 10**6, sizes="update")]


class State(NamedTuple):
    explorer: EpsilonExplorer
    critic: Any
    target: Any
    critic_optimiser: Any
    actor_state: Any  # whatever the rule needs to move its actor
    rewards_and_costs: Moments
    buffer: Buffer
    updates: Array

    @property
    def controller(self) -> Controller:
        return self.explorer.controller

    def acting(self, epsilon: Array, **parts: Any) -> "State":
        """With another epsilon, and other `parts` of its controller."""
        controller = dataclasses.replace(self.controller, **parts)
        return self._replace(explorer=dataclasses.replace(self.explorer, controller=controller, epsilon=epsilon))

    def unit(self, baseline: Array) -> Float[Array, " signal"]:
        """The return that an output of 1 stands for."""
        return _STEPS_PER_UNIT * self.rewards_and_costs._replace(mean=self.rewards_and_costs.mean - baseline).magnitude

    @property
    def steps(self) -> Array:
        return self.rewards_and_costs.total


def refuse_unsupported(name: str, problem: Problem) -> None:
    if problem.network.memory:
        raise TetherError(f"{name} learns from replay, which cannot be combined with memory. Use PPO or TRPO.")
    if problem.network.shared:
        raise TetherError(f"{name} has a critic of its own, so it cannot use shared networks. Turn shared off.")


def starting_at_random(controller: Controller, random_steps: int | None, correlation: float = 0) -> EpsilonExplorer:
    """A held action carries a vehicle to a far reward, but throws a jointed body onto its back. So the more entries an
    action has, the shorter a random one is held.
    """
    held_steps = int(min(32, max(1, 64 / controller.actor.actions.size**2)))
    return EpsilonExplorer(controller, jnp.float32(bool(random_steps)), held_steps, correlation)


def fresh_state(
    problem: Problem, capacity: int, explorer: EpsilonExplorer, critic: Any, critic_optimiser: Any, actor_state: Any
) -> State:
    rows = rows_for(capacity, problem.num_envs, problem.rollout)
    buffer = Buffer.create(problem.spaces, problem.num_returns, rows, problem.num_envs)
    rewards_and_costs = Moments.empty((problem.num_returns,))
    return State(explorer, critic, critic, critic_optimiser, actor_state, rewards_and_costs, buffer, jnp.int32(0))


def absorb(state: State, rollout: Rollout) -> State:
    """Stores a rollout with the probabilities that chose it, and only then lets the statistics move."""
    distribution = state.controller.actor(state.controller.normaliser(rollout.observation))
    log_prob = rollout.behaviour_log_prob(state.explorer.log_prob(distribution, rollout.action))
    log_prob = jnp.where(rollout.deterministic, _CERTAIN, log_prob)
    state = state.acting(state.explorer.epsilon, normaliser=state.controller.normaliser.updated(rollout.observation))
    rewards_and_costs, buffer = (
        state.rewards_and_costs.updated(rollout.rewards_and_costs),
        state.buffer.add(rollout, log_prob),
    )
    return state._replace(rewards_and_costs=rewards_and_costs, buffer=buffer, updates=state.updates + 1)


def repeated(
    once: Callable[[State, Array], tuple[State, Any]], state: State, key: Array, times: int
) -> tuple[State, Any]:
    """With each time's report. The buffer is only read, so it stays out of the loop's state, and is never copied."""

    def step(carry: tuple[Any, Array], _: None) -> tuple[tuple[Any, Array], Any]:
        after, report = once(carry[0]._replace(buffer=state.buffer), carry[1])
        return (after._replace(buffer=None), jax.random.fold_in(carry[1], _NEXT_KEY)), report  # type: ignore[arg-type]

    (last, _), reports = jax.lax.scan(step, (state._replace(buffer=None), key), length=times)  # type: ignore[arg-type]
    return last._replace(buffer=state.buffer), reports


def pace(left: Array) -> Array:
    """Learning rates fall with the schedule only to a fifth, since a critic's targets move to the end."""
    return 0.2 + 0.8 * left


def saturated_share(distribution: Distribution) -> Array:
    return (jnp.abs(jnp.tanh(distribution.mean)) > _SATURATED).mean()


def chosen(q: Float[Array, "*batch action signal"], action: Array) -> Float[Array, "*batch signal"]:
    """The values of the action taken. A V critic has one column, which serves every action."""
    return q[..., 0, :] if q.shape[-2] == 1 else jnp.take_along_axis(q, action.astype(int)[..., None], -2)[..., 0, :]
