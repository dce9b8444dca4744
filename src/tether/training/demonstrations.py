"""Lets a rule learn from steps that were played before, as if it had collected them. Its actor waits meanwhile."""

from collections.abc import Callable

import jax
import numpy as np

from tether.envs.seeds import Stream, derive
from tether.errors import RunFailed
from tether.rollout.record import NO_VERSION, Rollout, take
from tether.rollout.recorded_steps import RecordedSteps
from tether.rollout.replay import is_buffer
from tether.training.setup import Setup
from tether.training.state import State

# Before a tanh, a bound lies at infinity.
_FURTHEST = 0.9999


def as_rows(steps: RecordedSteps, usable: np.ndarray, setup: Setup, squashed: bool) -> Rollout:
    """The `usable` steps, with one axis. Where a step is left out, its episode is taken to be truncated before it."""
    action, episode_step = setup.problem.spaces.actions.encode(steps.action), steps.episode_step
    sums = np.nan_to_num(steps.rewards_and_costs).cumsum(0)
    totals = sums - (sums - np.nan_to_num(steps.rewards_and_costs))[np.arange(len(episode_step)) + 1 - episode_step]
    rows = Rollout(
        observation=steps.observation,
        memory=np.zeros((len(episode_step), setup.rollout.memory.shape[-1]), np.float32),  # type: ignore[arg-type]
        action=np.arctanh(np.clip(action, -_FURTHEST, _FURTHEST)) if squashed else action,  # type: ignore[arg-type]
        applied_action=action,  # type: ignore[arg-type]
        log_prob=np.zeros(len(episode_step), np.float32),  # type: ignore[arg-type]
        policy_version=np.full(len(episode_step), NO_VERSION, np.int32),  # type: ignore[arg-type]
        rewards_and_costs=steps.rewards_and_costs.astype(np.float32),  # type: ignore[arg-type]
        terminated=steps.terminated,  # type: ignore[arg-type]
        truncated=steps.truncated | (~np.roll(usable, -1) & ~steps.terminated),  # type: ignore[arg-type]
        next_observation=steps.next_observation,
        episode_step=episode_step.astype(np.int32),  # type: ignore[arg-type]
        totals=totals.astype(np.float32),
        deterministic=np.zeros(len(episode_step), bool),  # type: ignore[arg-type]
    )
    return take(rows, usable)


def learn_from(setup: Setup, update: Callable, state: State, rows: Rollout) -> State:
    """Each copy gets a stretch of the `rows`, which repeat to fill the last batch.

    How the limits stand is left as it was, since that is of the policy in training, on the simulator.
    """
    (length, num_envs), placement, count = setup.plan.shape, setup.placement, len(rows.episode_step)
    assert state.start
    batches, objective = (
        -(-count // (length * num_envs)),
        jax.tree.map(np.array, placement.get(state.learner.objective)),
    )
    own = np.split(np.arange(batches * length * num_envs).reshape(num_envs, -1).T % count, placement.processes, 1)
    learner = state.learner
    # A rule with no buffer would take them for samples of its own policy, which they may be very far from.
    rows = rows._replace(
        deterministic=rows.deterministic | (not any(map(is_buffer, jax.tree.leaves(learner, is_buffer))))
    )
    for number, places in enumerate(np.split(own[placement.rank], batches)):
        rollout, seed = (
            placement.put_rollout(take(rows, places)),
            derive(setup.plan.options.seed, Stream.LESSONS, number),
        )
        learner, _, (*_, sound) = update(learner, rollout, np.int32(seed), np.float32(0), state.start.move(0))
        if not placement.get(sound):
            raise RunFailed(
                "learning from the steps given made the weights NaN. Look for huge rewards or observations."
            )
    return state._replace(learner=learner._replace(objective=placement.put(objective)))
