"""Checks that an exported model acts as its policy does, by giving both the same random inputs."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tether.errors import RunFailed
from tether.exporting.interface import Interface, Port
from tether.maths.moments import Moments
from tether.policy.acting import Acting
from tether.policy.explorers import Explorer
from tether.policy.policy import Policy
from tether.spaces import Actions, Leaf, Observation, nest

# The largest relative difference that is put down to rounding.
TOLERANCE = 1e-4
_BATCH_SIZES = (1, 3, 8)
# The size of the observations at each step of an episode, in the normaliser's standard deviations. The normaliser clips
# at 10, so the largest sizes test its clipping.
_OBSERVATION_SCALES = (1, 1, 3, 10, 30, 1)
# An action whose half range is at least this is treated as unbounded.
_UNBOUNDED = 1e17

Arrays = dict[str, np.ndarray]
# Runs an exported model for one step of a batch. Its inputs and outputs are keyed by the names of their ports.
ModelRunner = Callable[[Arrays], Arrays]


class _ModelStep(NamedTuple):
    """The exported model's inputs and outputs at one step of one episode, without the batch axis."""

    inputs: Arrays
    outputs: Arrays


def require_agreement(policy: Policy, interface: Interface, run_model: ModelRunner, model_name: str) -> None:
    """Run the model on batches of short episodes, and then replay each episode through `policy.act`.

    Raises:
        RunFailed: If any output of the model differs from the policy's by more than rounding explains.
    """
    # Acting changes a policy's memory and random state, and the caller's policy must keep its own. A fallback that is
    # outside the file is left out, as it is from the model.
    policy = policy.replaced(fallback=None)
    rng = np.random.default_rng(0)
    for batch_size in _BATCH_SIZES:
        seeds = rng.integers(2**31, size=batch_size).tolist()
        episodes = _run_episodes(run_model, policy, interface, rng, seeds)
        for seed, episode in zip(seeds, episodes, strict=True):
            policy.reset(seed)
            for step_number, step in enumerate(episode, 1):
                disagreement = _act_and_compare(policy, interface, step)
                if disagreement:
                    raise RunFailed(
                        f"{model_name} disagrees with policy.act, so it was not written: at step {step_number} in a "
                        f"batch of {batch_size}, {disagreement}. The policy file is not affected: deploy that, and "
                        "report this as a bug."
                    )


def _run_episodes(
    run_model: ModelRunner, policy: Policy, interface: Interface, rng: np.random.Generator, seeds: list[int]
) -> list[list[_ModelStep]]:
    """Run one episode for each seed through the model, as a batch. The model's own memory is fed back to it."""
    batch_size = len(seeds)
    # Each of these draws the same numbers as the policy does after `reset(seed)`.
    noise_rngs = [np.random.default_rng(seed) for seed in seeds]
    memory = np.zeros((batch_size, *policy.memory.shape), np.float32)
    episodes: list[list[_ModelStep]] = [[] for _ in seeds]
    for scale in _OBSERVATION_SCALES:
        inputs = _random_observations(rng, policy, interface, batch_size, scale)
        # Masks come second, because they replace any part of the observation that holds a mask.
        inputs |= _random_mask_inputs(rng, policy, interface, batch_size)
        if interface.memory:
            inputs[interface.memory.name] = memory
        if interface.noise:
            noise = [noise_rng.standard_normal(interface.noise.shape, np.float32) for noise_rng in noise_rngs]
            inputs[interface.noise.name] = np.stack(noise)

        outputs = run_model(inputs)
        for port in interface.outputs:
            shape = outputs[port.name].shape
            if shape != (batch_size, *port.shape):
                raise RunFailed(f"nothing was written: for a batch of {batch_size}, {port.name} has the shape {shape}.")
        if interface.next_memory:
            memory = outputs[interface.next_memory.name]
        for row, episode in enumerate(episodes):
            episode.append(_ModelStep(inputs=_row_of(inputs, row), outputs=_row_of(outputs, row)))
    return episodes


def _row_of(batch: Arrays, row: int) -> Arrays:
    return {name: array[row] for name, array in batch.items()}


def _random_observations(
    rng: np.random.Generator, policy: Policy, interface: Interface, batch_size: int, scale: int
) -> Arrays:
    inputs = {}
    for index, port in interface.observations.items():
        leaf = policy.spaces.observation[index]
        moments = policy.controller.normaliser.moments[index]
        inputs[port.name] = _random_leaf(rng, leaf, moments, batch_size, scale).astype(port.dtype)
    if policy.network.guard and policy.entries.size and scale == 1:
        # A linear law's normaliser knows nothing of the plant, and on such inputs its guard would always act.
        vectors = policy.input_range.usual_values(rng.random((batch_size, policy.entries.size)))
        for row, vector in enumerate(vectors):
            for index in policy.entries.indices:
                inputs[interface.observations[index].name][row] = policy.entries.observation(vector).parts[index]
    return inputs


def _random_leaf(
    rng: np.random.Generator, leaf: Leaf, moments: Moments | None, batch_size: int, scale: int
) -> np.ndarray:
    """Random values for one array of the observation. `moments` are the normaliser's statistics for it, if any."""
    shape = (batch_size, *leaf.shape)
    if leaf.kind == "choice":
        low, high = (bound.astype(np.int64) for bound in leaf.bounds)
        return rng.integers(low, high, shape, endpoint=True)
    deviations = scale * rng.standard_normal(shape)
    if leaf.kind == "image":
        brightness = np.clip(0.5 + deviations / 4, 0, 1)
        return leaf.low[0] + (leaf.high[0] - leaf.low[0]) * brightness
    if moments is None:
        return deviations
    return np.asarray(moments.mean) + np.asarray(moments.std) * deviations


def _random_mask_inputs(rng: np.random.Generator, policy: Policy, interface: Interface, batch_size: int) -> Arrays:
    """Random action masks, for the model's mask input and for each part of the observation that holds a mask."""
    if not policy.spaces.actions.choices:
        return {}
    masks = _random_masks(rng, policy.spaces.actions, batch_size)
    inputs = {interface.mask.name: masks} if interface.mask else {}
    start = 0
    for index in policy.spaces.mask_leaves:
        port = interface.observations.get(index)
        if port:
            stop = start + port.size
            inputs[port.name] = masks[:, start:stop].reshape(batch_size, *port.shape).astype(port.dtype)
            start = stop
    return inputs


def _random_masks(rng: np.random.Generator, actions: Actions, batch_size: int) -> np.ndarray:
    """Masks that allow anything from one value of each discrete action to all of them."""
    draws_by_action = [rng.random((batch_size, value_count)) for value_count in actions.choices]
    masks = []
    for draws in draws_by_action:
        legal_share = rng.random((batch_size, 1))
        # The value with the lowest draw is always legal, so that no mask is empty.
        is_lowest = draws == draws.min(1, keepdims=True)
        masks.append((draws < legal_share) | is_lowest)
    return np.hstack(masks)


def _act_and_compare(policy: Policy, interface: Interface, step: _ModelStep) -> str | None:
    """Advance the policy by one step on the model's inputs. Returns how the model's outputs differ, if they do."""
    observation = _observation_of(policy, interface, step)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* far outside all that training saw")
        action = policy.act(nest(policy.spaces.observation, observation.parts), mask=observation.mask)
    if interface.outside_training:
        is_outside = policy.input_range.is_outside(policy.entries.vector(observation)).any()
        if step.outputs[interface.outside_training.name] != is_outside:
            return f"{interface.outside_training.name} is wrong"
    if interface.guard_acts and step.outputs[interface.guard_acts.name] != policy.guard_acted:
        return f"{interface.guard_acts.name} is wrong"
    for index, (leaf, port) in enumerate(zip(policy.spaces.actions.leaves, interface.actions, strict=True)):
        expected = leaf.pick(action)
        actual = step.outputs[port.name]
        if _is_out_of_bounds(leaf, actual):
            return f"{port.name} is out of bounds"
        if leaf.dtype.startswith("float"):
            is_wrong = _continuous_action_differs(leaf, actual, expected)
        else:
            is_wrong = actual != expected
            if is_wrong.any():
                nudged = _nudged_action(policy, interface, step, action)[index]
                is_wrong &= ~_is_near_tie(leaf, actual, expected, nudged)
        if is_wrong.any():
            return _describe_difference(port, actual, expected, is_wrong)

    if interface.next_memory:
        actual = step.outputs[interface.next_memory.name]
        is_wrong = _differs(actual, policy.memory)
        if is_wrong.any():
            return _describe_difference(interface.next_memory, actual, policy.memory, is_wrong)
    return None


def _observation_of(policy: Policy, interface: Interface, step: _ModelStep) -> Observation:
    """The model's inputs as an observation. A part that only the critic sees is None."""
    parts: list[Any] = [None] * len(policy.spaces.observation)
    for index, port in interface.observations.items():
        parts[index] = np.asarray(step.inputs[port.name], policy.spaces.observation[index].stored)
    mask = step.inputs[interface.mask.name] if interface.mask else None
    return Observation(parts=tuple(parts), mask=mask)


def _is_out_of_bounds(leaf: Leaf, action: np.ndarray) -> bool:
    low, high = leaf.bounds
    is_outside = (action < low) | (action > high)
    # If two bounds are very close together, no value of a C float may lie between them.
    has_room_for_a_float = high - low > 1e-6 * np.abs(action)
    return bool(np.any(is_outside & has_room_for_a_float))


def _continuous_action_differs(leaf: Leaf, actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    low, high = leaf.bounds
    # Rounding errors grow with the action's range. Each bound is halved first, so that the range cannot overflow.
    half_range = high / 2 - low / 2
    scale = np.where(half_range < _UNBOUNDED, half_range, 1)
    # The precision of a float16 is coarser than the tolerance.
    tolerance = max(TOLERANCE, float(np.finfo(leaf.dtype).eps))
    return _differs(actual, expected, scale, tolerance)


def _differs(actual: np.ndarray, expected: np.ndarray, scale: Any = 1, tolerance: float = TOLERANCE) -> np.ndarray:
    """Marks the entries that are NaN, or differ by more than `tolerance * max(1, scale, abs(expected))`."""
    allowed = tolerance * np.maximum(np.maximum(scale, 1), np.abs(expected))
    is_close = np.abs(np.asarray(actual, float) - expected) <= allowed
    return ~is_close


def _nudged_action(policy: Policy, interface: Interface, step: _ModelStep, action: Any) -> tuple[np.ndarray, ...]:
    """The policy's action after its network's outputs are shifted by `TOLERANCE` towards the model's action.

    Rounding may decide a near tie between two integer actions either way. So small a shift changes the action only at
    such a tie.
    """
    actions = policy.spaces.actions
    mean_directions = []
    logit_directions = []
    for leaf, port in zip(actions.leaves, interface.actions, strict=True):
        actual = np.ravel(step.outputs[port.name]).astype(float)
        if leaf.kind == "box":
            mean_directions.append(np.sign(actual - leaf.pick(action).ravel()))
        else:
            one_hot = (actual - leaf.low)[:, None] == np.arange(max(actions.choices))
            logit_directions.append(one_hot.ravel())
    shift = (TOLERANCE * np.concatenate(mean_directions + logit_directions)).astype(np.float32)
    controller = dataclasses.replace(policy.controller, actor=policy.controller.actor.with_output_shift(shift))

    acting = Acting(Explorer(controller))
    memory = step.inputs[interface.memory.name] if interface.memory else controller.initial_memory()
    variates = acting.variates(step.inputs[interface.noise.name]) if interface.noise else None
    decision = acting(_observation_of(policy, interface, step), memory, variates)
    return actions.for_environment(decision.applied_action)


def _is_near_tie(leaf: Leaf, actual: np.ndarray, expected: np.ndarray, nudged: np.ndarray) -> np.ndarray:
    """Marks the entries of an integer action at which the nudge moved the policy's action as far as the model's."""
    if leaf.kind == "box":
        return (np.minimum(expected, nudged) <= actual) & (actual <= np.maximum(expected, nudged))
    return actual == nudged


def _describe_difference(port: Port, actual: np.ndarray, expected: np.ndarray, is_wrong: np.ndarray) -> str:
    first_wrong = np.argmax(is_wrong)
    return f"{port.name} has {np.ravel(actual)[first_wrong]} in place of {np.ravel(expected)[first_wrong]}"
