"""What the algorithms with a replay buffer share: some settings, their state, and storing a rollout in it.

Along the axis `column`, the reward comes first, and then the cost of each limit.
"""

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
from tether.policy.networks import Actor, Distribution
from tether.rollout.record import Rollout
from tether.rollout.replay import Buffer, rows_for
from tether.settings import Setting

# A critic's unit is this many times the root mean square of a step's reward or cost, which keeps its outputs small.
_STEPS_PER_UNIT = 10
# The log density that is stored for a deterministic action. It makes the importance ratio zero.
_DETERMINISTIC_LOG_PROB = 1e4
# An action counts as saturated beyond this fraction of its bound.
_SATURATION_THRESHOLD = 0.99
# Folded into one round's key to give the next. A small number would give a key that `jax.random.split` also gives.
_NEXT_ROUND_SALT = 2**16

BufferSize = Annotated[int, Setting("Steps that the replay buffer holds", low=1, high=2 * 10**9, sizes="state")]
RandomSteps = Annotated[int, Setting("Initial steps in which actions are uniformly random", low=0, high=2 * 10**9)]
AutomaticRandomSteps = Annotated[
    int | None,
    Setting(
        "Initial steps in which actions are uniformly random; "
        "none means a tenth of the run, up to 4,096, or 0 with start_from or logs",
        low=0,
        high=2 * 10**9,
        automatic=lambda sizes, _settings: 0 if sizes.started else min(4096, sizes.steps // 10),
    ),
]
CriticSteps = Annotated[int, Setting("Gradient steps of the critic in each update", low=1, high=10**4, sizes="update")]
CriticBatch = Annotated[
    int, Setting("Replayed samples in each gradient step of the critic", low=1, high=10**6, sizes="update")
]
CriticHidden = Annotated[
    tuple[int, ...] | list[int], Setting("Sizes of the critic's hidden layers", low=1, high=8192, sizes="weights")
]
ActorBatch = Annotated[int, Setting("Recent samples in each step of the actor", low=1, high=10**6, sizes="update")]


class State(NamedTuple):
    explorer: EpsilonExplorer  # the behaviour policy: the controller, with a chance `epsilon` of a uniform action
    critic: Any  # one critic, or a tuple of them
    target: Any  # the target network of each critic
    critic_optimiser: Any  # the optimiser's state
    actor_state: Any  # whatever else the algorithm needs to train its actor
    rewards_and_costs: Moments  # of every step so far
    buffer: Buffer
    updates: Array

    @property
    def controller(self) -> Controller:
        return self.explorer.controller

    @property
    def steps(self) -> Array:
        return self.rewards_and_costs.total

    def with_controller(self, controller: Controller) -> "State":
        return self._replace(explorer=dataclasses.replace(self.explorer, controller=controller))

    def with_actor(self, actor: Actor) -> "State":
        return self.with_controller(dataclasses.replace(self.controller, actor=actor))

    def with_epsilon(self, epsilon: Array) -> "State":
        return self._replace(explorer=dataclasses.replace(self.explorer, epsilon=epsilon))

    def return_unit(self, baseline: Float[Array, " column"]) -> Float[Array, " column"]:
        """The return that a critic's output of 1 stands for, when `baseline` is subtracted from every step."""
        less_baseline = self.rewards_and_costs._replace(mean=self.rewards_and_costs.mean - baseline)
        return _STEPS_PER_UNIT * less_baseline.root_mean_square


def refuse_unsupported_network(name: str, problem: Problem) -> None:
    if problem.network.memory:
        raise TetherError(f"{name} learns from replay, which cannot be combined with memory. Use PPO or TRPO.")
    if problem.network.shared:
        raise TetherError(f"{name} has a critic of its own, so it cannot use shared networks. Turn shared off.")


def initial_explorer(
    controller: Controller, random_steps: int | None, correlation: float = 0, widens_at_bounds: bool = False
) -> EpsilonExplorer:
    # Holding a random action for many steps takes a vehicle to a distant reward, but makes a legged robot fall over.
    # So the more dimensions an action has, the shorter the time for which it is held.
    held_steps = int(min(32, max(1, 64 / controller.actor.actions.size**2)))
    epsilon = jnp.float32(1 if random_steps else 0)
    return EpsilonExplorer(controller, epsilon, held_steps, correlation, widens_at_bounds)


def initial_state(
    problem: Problem,
    *,
    buffer_size: int,
    explorer: EpsilonExplorer,
    critic: Any,
    critic_optimiser: Any,
    actor_state: Any,
) -> State:
    rows = rows_for(buffer_size, problem.num_envs, problem.rollout)
    return State(
        explorer=explorer,
        critic=critic,
        target=critic,
        critic_optimiser=critic_optimiser,
        actor_state=actor_state,
        rewards_and_costs=Moments.empty((problem.num_returns,)),
        buffer=Buffer.create(problem.input_spaces, problem.num_returns, rows, problem.num_envs),
        updates=jnp.int32(0),
    )


def store_rollout(state: State, rollout: Rollout) -> State:
    """Add a rollout to the buffer, with the probability of each action, and update the running statistics."""
    controller = state.controller
    # The probabilities are computed first, with the normaliser that collected the rollout.
    distribution = controller.actor(controller.normaliser(rollout.observation))
    log_prob = rollout.behaviour_log_prob(state.explorer.log_prob(distribution, rollout.action))
    log_prob = jnp.where(rollout.deterministic, _DETERMINISTIC_LOG_PROB, log_prob)
    controller = dataclasses.replace(controller, normaliser=controller.normaliser.updated(rollout.observation))
    return state.with_controller(controller)._replace(
        rewards_and_costs=state.rewards_and_costs.updated(rollout.rewards_and_costs),
        buffer=state.buffer.add(rollout, log_prob),
        updates=state.updates + 1,
    )


def run_rounds(
    run_round: Callable[[State, Array], tuple[State, Any]], state: State, key: Array, rounds: int
) -> tuple[State, Any]:
    """Call `run_round` repeatedly, each time with a new key. Return the last state and the stacked reports.

    The rounds only read the buffer. It is therefore kept out of the loop's carry, so that it is never copied.
    """
    buffer = state.buffer

    def without_buffer(state: State) -> State:
        return state._replace(buffer=None)  # type: ignore[arg-type]

    def step(carry: tuple[State, Array], _: None) -> tuple[tuple[State, Array], Any]:
        state, key = carry
        state, report = run_round(state._replace(buffer=buffer), key)
        return (without_buffer(state), jax.random.fold_in(key, _NEXT_ROUND_SALT)), report

    (state, _), reports = jax.lax.scan(step, (without_buffer(state), key), length=rounds)
    return state._replace(buffer=buffer), reports


def learning_rate_scale(decay: Array) -> Array:
    """Learning rates decay only to a fifth of their initial value, because a critic's targets move until the end."""
    return 0.2 + 0.8 * decay


def saturated_share(distribution: Distribution) -> Float[Array, ""]:
    """The fraction of the mean action's entries that the tanh has pushed close to a bound."""
    return (jnp.abs(jnp.tanh(distribution.mean)) > _SATURATION_THRESHOLD).mean()


def at_action(
    q: Float[Array, "*batch action column"], action: Float[Array, "*batch entry"]
) -> Float[Array, "*batch column"]:
    """Select the values of the action taken. Only the Q critic of a discrete action has several to select from."""
    if q.shape[-2] == 1:
        return q[..., 0, :]
    return jnp.take_along_axis(q, action.astype(int)[..., None], -2)[..., 0, :]
