"""Lets a rule learn from steps that were played before, as if it had collected them. Its actor waits meanwhile."""

from collections.abc import Callable

import jax
import numpy as np

from tether.envs.seeds import Stream, derive
from tether.errors import RunFailed
from tether.experience.replay import is_buffer
from tether.experience.rollout import Rollout, take
from tether.experience.steps import Steps
from tether.training.setup import Setup
from tether.training.state import State

# Before a tanh, a bound lies at infinity.
_FURTHEST = 0.9999


def as_rows(steps: Steps, usable: np.ndarray, setup: Setup, squashed: bool) -> Rollout:
    """The `usable` steps, with one axis. Where a step is left out, its episode is taken to be truncated before it."""
    action, age = setup.problem.spaces.actions.encode(steps.action), steps.age
    sums = np.nan_to_num(steps.signals).cumsum(0)
    totals = sums - (sums - np.nan_to_num(steps.signals))[np.arange(len(age)) + 1 - age]
    rows = Rollout(
        observation=steps.observation,
        memory=np.zeros((len(age), setup.rollout.memory.shape[-1]), np.float32),  # type: ignore[arg-type]
        action=np.arctanh(np.clip(action, -_FURTHEST, _FURTHEST)) if squashed else action,  # type: ignore[arg-type]
        signals=steps.signals.astype(np.float32),  # type: ignore[arg-type]
        terminated=steps.terminated,  # type: ignore[arg-type]
        truncated=steps.truncated | (~np.roll(usable, -1) & ~steps.terminated),  # type: ignore[arg-type]
        next_observation=steps.next_observation,
        age=age.astype(np.int32),  # type: ignore[arg-type]
        totals=totals.astype(np.float32),
        greedy=np.zeros(len(age), bool),  # type: ignore[arg-type]
    )
    return take(rows, usable)


def study(setup: Setup, update: Callable, state: State, rows: Rollout) -> State:
    """Each copy gets a stretch of the `rows`, which repeat to fill the last batch.

    How the limits stand is left as it was, since that is of the policy in training, on the simulator.
    """
    (length, copies), placement, count = setup.plan.shape, setup.placement, len(rows.age)
    assert state.start
    batches, objective = -(-count // (length * copies)), jax.tree.map(np.array, placement.get(state.learner.objective))
    own = np.split(np.arange(batches * length * copies).reshape(copies, -1).T % count, placement.processes, 1)
    learner = state.learner
    # A rule with no buffer would take them for samples of its own policy, which they may be very far from.
    rows = rows._replace(greedy=rows.greedy | (not any(map(is_buffer, jax.tree.leaves(learner, is_buffer)))))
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
