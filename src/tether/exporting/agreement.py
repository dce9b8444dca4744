"""Plays made-up episodes through a policy and through its exported form, and refuses one that acts otherwise."""

import copy
import dataclasses
import math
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

TOLERANCE = 1e-4
_BATCHES = (1, 3, 8)
# For each step, how far observations stray, in the normaliser's standard deviations. It clips at 10.
_STRAYS = (1, 1, 3, 10, 30, 1)

Arrays = dict[str, np.ndarray]


class _Step(NamedTuple):
    """One step of one episode: the model's inputs and outputs by name, without the batch axis."""

    fed: Arrays
    found: Arrays


def require_agreement(policy: Policy, interface: Interface, run: Callable[[Arrays], Arrays], what: str) -> None:
    policy, rng = copy.copy(policy), np.random.default_rng(0)
    for batch in _BATCHES:
        seeds = rng.integers(2**31, size=batch).tolist()
        for seed, episode in zip(seeds, _episodes(run, policy, interface, rng, seeds), strict=True):
            policy.reset(seed)
            for number, step in enumerate(episode, 1):
                if fault := _fault(policy, interface, step):
                    raise RunFailed(
                        f"{what} disagrees with policy.act, so it was not written: at step {number} in a batch "
                        f"of {batch}, {fault}. The policy file is sound: ship that, and report this as a bug."
                    )


def _episodes(
    run: Callable[[Arrays], Arrays], policy: Policy, interface: Interface, rng: np.random.Generator, seeds: list[int]
) -> list[list[_Step]]:
    """One episode for each seed, played as a batch by the model, which carries its own memory."""
    batch, streams = len(seeds), [np.random.default_rng(seed) for seed in seeds]
    memory = np.zeros((batch, *policy.memory.shape), np.float32)
    episodes: list[list[_Step]] = [[] for _ in seeds]
    for stray in _STRAYS:
        fed = {}
        for index, port in interface.observations.items():
            leaf, moments = policy.spaces.observation[index], policy.controller.normaliser.moments[index]
            fed[port.name] = _observations(rng, leaf, moments, batch, stray).astype(port.dtype)
        masks = _masks(rng, policy.spaces.actions, batch) if policy.spaces.actions.choices else np.zeros((batch, 0))
        if interface.mask:
            fed[interface.mask.name] = masks
        for port in filter(None, map(interface.observations.get, policy.spaces.mask_leaves)):
            own, masks = np.split(masks, [math.prod(port.shape)], 1)
            fed[port.name] = own.reshape(batch, *port.shape).astype(port.dtype)
        if interface.memory:
            fed[interface.memory.name] = memory
        if interface.noise:  # The numbers that the policy draws after `reset(seed)`.
            draws = [stream.standard_normal(interface.noise.shape, np.float32) for stream in streams]
            fed[interface.noise.name] = np.stack(draws)
        found = run(fed)
        for port in interface.outputs:
            if (shape := found[port.name].shape) != (batch, *port.shape):
                raise RunFailed(f"nothing was written: for a batch of {batch}, {port.name} is {shape}.")
        memory = found[interface.next_memory.name] if interface.next_memory else memory
        for row, episode in enumerate(episodes):
            episode.append(_Step(*({name: array[row] for name, array in side.items()} for side in (fed, found))))
    return episodes


def _observations(rng: np.random.Generator, leaf: Leaf, moments: Moments | None, batch: int, stray: int) -> np.ndarray:
    shape = (batch, *leaf.shape)
    if leaf.kind == "choice":
        low, high = (bound.astype(np.int64) for bound in leaf.bounds)
        return rng.integers(low, high, shape, endpoint=True)
    deviations = stray * rng.standard_normal(shape)
    if leaf.kind == "image":
        return leaf.low[0] + (leaf.high[0] - leaf.low[0]) * np.clip(0.5 + deviations / 4, 0, 1)
    return deviations if moments is None else np.asarray(moments.mean) + np.asarray(moments.std) * deviations


def _masks(rng: np.random.Generator, actions: Actions, batch: int) -> np.ndarray:
    """From one legal value for each choice to nearly all."""
    draws = [rng.random((batch, count)) for count in actions.choices]
    return np.hstack([(x < rng.random((batch, 1))) | (x == x.min(1, keepdims=True)) for x in draws])


def _fault(policy: Policy, interface: Interface, step: _Step) -> str | None:
    """Steps the policy, and says how the model differed from it, if it did."""
    leaves, seen = policy.spaces.actions.leaves, _seen(policy, interface, step)
    action = policy.act(nest(policy.spaces.observation, seen.parts), mask=seen.mask)
    for index, (leaf, port) in enumerate(zip(leaves, interface.actions, strict=True)):
        expected, found = leaf.pick(action), step.found[port.name]
        low, high = leaf.bounds
        # A C float may hold no value between bounds that are very near.
        if np.any(((found < low) | (found > high)) & (high - low > 1e-6 * np.abs(found))):
            return f"{port.name} is out of bounds"
        if leaf.dtype.startswith("float"):
            # Rounding grows with an action's range, and a float16 is coarser than the tolerance to begin with.
            reach = np.where(high / 2 - low / 2 < 1e17, high / 2 - low / 2, 1)
            wrong = _apart(found, expected, reach, max(TOLERANCE, float(np.finfo(leaf.dtype).eps)))
        elif (wrong := found != expected).any():
            tipped = _tipped(policy, interface, step, action)[index]
            between = (np.minimum(expected, tipped) <= found) & (found <= np.maximum(expected, tipped))
            wrong &= ~between if leaf.kind == "box" else found != tipped
        if wrong.any():
            return _difference(port, found, expected, wrong)
    if memory := interface.next_memory:
        wrong = _apart(step.found[memory.name], policy.memory)
        return _difference(memory, step.found[memory.name], policy.memory, wrong) if wrong.any() else None
    return None


def _seen(policy: Policy, interface: Interface, step: _Step) -> Observation:
    parts: list[Any] = [None] * len(policy.spaces.observation)
    for index, port in interface.observations.items():
        parts[index] = np.asarray(step.fed[port.name], policy.spaces.observation[index].stored)
    return Observation(tuple(parts), step.fed[interface.mask.name] if interface.mask else None)


def _apart(found: np.ndarray, expected: np.ndarray, reach: Any = 1, tolerance: float = TOLERANCE) -> np.ndarray:
    """True for NaN as well."""
    scale = np.maximum(np.maximum(reach, 1), np.abs(expected))
    return ~(np.abs(np.asarray(found, float) - expected) <= tolerance * scale)


def _difference(port: Port, found: np.ndarray, expected: np.ndarray, wrong: np.ndarray) -> str:
    first = np.argmax(wrong)
    return f"{port.name} has {np.ravel(found)[first]} in place of {np.ravel(expected)[first]}"


def _tipped(policy: Policy, interface: Interface, step: _Step, action: Any) -> tuple[np.ndarray, ...]:
    """The policy's action once its last layer leans towards the model's by the tolerance.

    Rounding may settle a near tie between whole numbers either way, and only a near tie can be tipped like this.
    """
    actions, boxes, choices = policy.spaces.actions, [], []
    for leaf, port in zip(actions.leaves, interface.actions, strict=True):
        found = np.ravel(step.found[port.name]).astype(float)
        if leaf.kind == "box":
            boxes.append(np.sign(found - leaf.pick(action).ravel()))
        else:
            choices.append(((found - leaf.low)[:, None] == np.arange(max(actions.choices))).ravel())
    lean = (TOLERANCE * np.concatenate(boxes + choices)).astype(np.float32)
    controller = dataclasses.replace(policy.controller, actor=policy.controller.actor.with_output_shift(lean))
    memory = step.fed[interface.memory.name] if interface.memory else controller.initial_memory()
    acting = Acting(Explorer(controller))
    variates = acting.variates(step.fed[interface.noise.name]) if interface.noise else None
    decision = acting(_seen(policy, interface, step), memory, variates)
    return actions.for_environment(decision.applied_action)
