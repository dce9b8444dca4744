"""Feeds recorded steps to an algorithm as if it had collected them, while its actor is frozen."""

import math

import jax
import numpy as np

from tether.compiling import Compiled, host_device
from tether.envs.seeds import Stream, derive_seed
from tether.errors import RunFailed
from tether.policy.controller import Controller
from tether.rollout.record import NO_VERSION, Rollout, take
from tether.rollout.recorded_steps import RecordedSteps
from tether.rollout.replay import is_buffer
from tether.training.setup import Setup
from tether.training.state import State
from tether.training.update import CompiledUpdate

# The inverse of tanh is infinite at an action's bound, so actions are first clipped to this magnitude.
_MAX_SQUASHED_ACTION = 0.9999


def as_flat_rollout(steps: RecordedSteps, usable: np.ndarray, setup: Setup, controller: Controller) -> Rollout:
    """Convert the steps that the mask `usable` selects to a rollout with a single axis.

    Where a step is left out, its episode counts as truncated at the step before. The actions and the memory are those
    with which the `controller` would have taken these steps.
    """
    count = len(steps.episode_step)
    applied_action = setup.problem.spaces.actions.encode(steps.action)
    action = applied_action
    if controller.squashed:
        action = np.arctanh(np.clip(applied_action, -_MAX_SQUASHED_ACTION, _MAX_SQUASHED_ACTION))
    memory = np.zeros((count, setup.rollout.memory.shape[-1]), np.float32)
    if controller.input_stages:
        with jax.default_device(host_device()):
            memories = Compiled(Controller.memories_before)(controller, steps.observation, applied_action, steps.starts)
        memory = np.asarray(memories)
    next_is_left_out = ~np.roll(usable, -1)
    rows = Rollout(
        observation=steps.observation,
        memory=memory,  # type: ignore[arg-type]
        action=action,  # type: ignore[arg-type]
        applied_action=applied_action,  # type: ignore[arg-type]
        log_prob=np.zeros(count, np.float32),  # type: ignore[arg-type]
        policy_version=np.full(count, NO_VERSION, np.int32),  # type: ignore[arg-type]
        rewards_and_costs=steps.rewards_and_costs.astype(np.float32),  # type: ignore[arg-type]
        terminated=steps.terminated,  # type: ignore[arg-type]
        truncated=steps.truncated | (next_is_left_out & ~steps.terminated),  # type: ignore[arg-type]
        next_observation=steps.next_observation,
        episode_step=steps.episode_step.astype(np.int32),  # type: ignore[arg-type]
        totals=_episode_totals(steps).astype(np.float32),  # type: ignore[arg-type]
        deterministic=np.zeros(count, bool),  # type: ignore[arg-type]
    )
    return take(rows, usable)


def _episode_totals(steps: RecordedSteps) -> np.ndarray:
    """For each step, the sums of the reward and the costs from the start of its episode. A missing value adds 0."""
    rewards_and_costs = np.nan_to_num(steps.rewards_and_costs)
    sums_after = rewards_and_costs.cumsum(0)
    sums_before = sums_after - rewards_and_costs
    episode_starts = np.arange(len(steps.episode_step)) + 1 - steps.episode_step
    return sums_after - sums_before[episode_starts]


def learn_from(setup: Setup, update: CompiledUpdate, state: State, rows: Rollout) -> State:
    """Run the update over all the `rows`, one batch at a time.

    The objective, which holds the cost estimates and the multipliers, is put back afterwards. It must describe the
    policy that is being trained, on the simulator.
    """
    assert state.start  # only a run with a warm start comes here
    placement = setup.placement
    learner = state.learner
    objective_before = jax.tree.map(np.array, placement.get(learner.objective))

    has_replay_buffer = any(is_buffer(node) for node in jax.tree.leaves(learner, is_buffer))
    if not has_replay_buffer:
        # Mark every step as deterministic, which leaves it out of the policy gradient. An on-policy algorithm would
        # otherwise take the rows for samples of its own policy, which may be very far from them.
        rows = rows._replace(deterministic=np.ones_like(rows.deterministic))  # type: ignore[arg-type]

    frozen_actor = state.start.adjustment_at(steps=0)
    for batch_index, row_indices in enumerate(_batch_indices(setup, len(rows.episode_step))):
        rollout = placement.put_rollout(take(rows, row_indices))
        seed = np.int32(derive_seed(setup.plan.options.seed, Stream.DEMONSTRATIONS, batch_index))
        # The 0 is the fraction of the run that is done, so no learning rate has decayed yet.
        learner, _, summary = update(learner, rollout, seed, np.float32(0), frozen_actor)
        if not placement.get(summary.is_finite):
            raise RunFailed(
                "learning from the steps given made the weights NaN. Look for huge rewards or observations."
            )
    return state._replace(learner=learner._replace(objective=placement.put(objective_before)))


def _batch_indices(setup: Setup, row_count: int) -> list[np.ndarray]:
    """The row indices of this process's part of each batch, shaped (time, environment).

    Each parallel environment gets consecutive rows. The rows repeat from the start to fill the last batch.
    """
    length, num_envs = setup.plan.shape
    batch_count = math.ceil(row_count / (length * num_envs))
    indices = np.arange(batch_count * length * num_envs).reshape(num_envs, -1).T % row_count
    own_indices = np.split(indices, setup.placement.processes, axis=1)[setup.placement.rank]
    return np.split(own_indices, batch_count)
