"""Fits an actor to the actions that someone else chose."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tether.algorithms.parts.optimisers import Optimiser, remaining
from tether.compiling import Compiled, host_device, numerics
from tether.policy.controller import Controller
from tether.policy.networks import Actor, Distribution, SequenceStart
from tether.rollout.record import take
from tether.spaces import Observation

_ADAM = Optimiser("adam", 5e-3, 1.0)
# A fit has this many stages, each of so many steps on so many samples. Memory is worked out afresh for each stage.
_STAGES, _STEPS, _BATCH = 20, 150, 256
# A convolution costs far more, and needs fewer.
_IMAGE_STEPS, _IMAGE_BATCH = 20, 32
# An entry that hardly varies is measured against this, and not against its own spread. The range is 2.
_LEAST_SCALE = 0.02
# Errors beyond this share of an entry's spread count as their size, not their square: a jump cannot be followed.
_KINK = 0.1
# The other choices keep this share, so that training still tries them.
_DOUBT = 0.03
# Before the tanh, a mean beyond this would leave no gradient to learn from.
_DEEPEST = 2.5


class Examples(NamedTuple):
    """A row for each step, episode after episode. Actions are raw, as `Actions.encode` gives them."""

    observation: Observation
    action: Float[np.ndarray, "step entry"]
    starts: np.ndarray


def _errors(controller: Controller, distribution: Distribution, action: Array) -> Array:
    """Of continuous entries. Where actions are clipped, any mean beyond a bound is that bound."""
    mean, wanted = distribution.mean, action[..., : distribution.mean.shape[-1]]
    if controller.squashed:
        return jnp.tanh(mean) - wanted
    clipped = controller.actor.actions.bounded & (jnp.abs(wanted) >= 1) & (mean * wanted > 1)
    return jnp.where(clipped, 0, mean - wanted)


def _memories(actor: Actor, observation: Observation, starts: Array) -> Array:
    """Before each step."""
    if not (first := actor.initial_memory()).size:
        return jnp.zeros((len(starts), 0))

    def advance(memory: Array, row: tuple[Observation, Array]) -> tuple[Array, Array]:
        memory = jnp.where(row[1], 0, memory)
        return actor.step(row[0], memory)[1], memory

    return jax.lax.scan(advance, jnp.asarray(first), (observation, starts))[1]


def _fit(controller: Controller, examples: Examples, count: Array, scale: Array, seed: Array) -> Actor:
    length, images = (
        controller.actor.longest_sequence,
        any(x and x.kind == "image" for x in controller.actor.visible_leaves),
    )
    steps, batch = (_IMAGE_STEPS, _IMAGE_BATCH) if images else (_STEPS, _BATCH)
    examples = examples._replace(observation=controller.normaliser(examples.observation))

    def stage(carry: tuple, index: Array) -> tuple[tuple, None]:
        memories = _memories(carry[0], examples.observation, examples.starts)  # type: ignore[arg-type]

        def loss(actor: Actor, first: Array) -> tuple[Array, tuple]:
            rows = (first + jnp.arange(length)[:, None]) % count
            observation, action, starts = take(examples, rows)
            distribution = actor.unroll(observation, SequenceStart(memories[first], starts))
            total = jnp.hypot(_errors(controller, distribution, action) / scale, _KINK).sum(-1)
            total += controller.squashed * (jnp.maximum(jnp.abs(distribution.mean) - _DEEPEST, 0) ** 2).sum(-1)
            legal = distribution.legal
            wanted = (1 - _DOUBT) * distribution.one_hot(action) + _DOUBT * legal / legal.sum(-1, keepdims=True)
            return (total - jnp.where(legal, wanted * distribution.log_probs, 0).sum((-2, -1))).mean(), ()

        key = jax.random.fold_in(jax.random.key(seed), index)
        firsts = jax.random.randint(key, (steps, max(batch // length, 4)), 0, count)
        return _ADAM.descend(*carry, loss, firsts, remaining("cosine", index / _STAGES))[:2], None  # type: ignore[call-arg]

    return jax.lax.scan(stage, (controller.actor, _ADAM.init(controller.actor)), jnp.arange(_STAGES))[0][0]


def _acted(controller: Controller, examples: Examples) -> tuple[Array, Array]:
    """The errors of continuous entries, and whether each choice agrees."""
    observation, actor = controller.normaliser(examples.observation), controller.actor
    distribution = actor.step(observation, _memories(actor, observation, examples.starts))[0]  # type: ignore[arg-type]
    agrees = (distribution.mode() == examples.action)[..., actor.actions.continuous :]
    return _errors(controller, distribution, examples.action), agrees  # type: ignore[arg-type]


class Imitator:
    """For up to `capacity` examples at a time, so that it compiles once. Its normaliser counts for `weight` steps."""

    def __init__(self, fresh: Controller, capacity: int, weight: int) -> None:
        self._fresh, self._capacity, self._weight, self._fit = fresh, capacity, weight, Compiled(_fit)
        self.controller: Controller | None = None

    def fit(self, examples: Examples, seed: int) -> Controller:
        """Goes on from the last fit."""
        count, continuous = len(examples.action), examples.action[:, : self._fresh.actor.actions.continuous]
        with numerics(), jax.default_device(host_device()):
            normaliser = Compiled(lambda x, seen: x.updated(seen))(self._fresh.normaliser, examples.observation)
            if self.controller:
                actor = self.controller.actor
            else:
                centre = np.zeros(self._fresh.actor.actions.noise_size, np.float32)
                centre[: continuous.shape[1]] = continuous.mean(0)
                actor = self._fresh.actor.with_output_shift(centre)
            controller = dataclasses.replace(self._fresh, actor=actor, normaliser=normaliser)
            padded = take(examples, np.arange(self._capacity) % count)
            scale = np.maximum(continuous.std(0), _LEAST_SCALE)
            actor = self._fit(controller, padded, np.int32(count), scale, np.int32(seed))
        controller = jax.device_get(dataclasses.replace(controller, actor=actor))
        self.controller = eqx.tree_at(
            lambda x: [moments.total for moments in x.normaliser.moments if moments],
            controller,
            replace_fn=lambda total: np.maximum(total, np.float32(self._weight)),
        )
        return self.controller


def explained(controller: Controller, examples: Examples) -> float:
    """A mean over entries: of a continuous one 1 less its relative squared error, and of a choice its agreement."""
    with jax.default_device(host_device()):
        errors, agrees = jax.device_get(Compiled(_acted)(controller, examples))
    variance = np.maximum(examples.action[:, : errors.shape[1]].var(0), _LEAST_SCALE**2)
    return float(np.mean([*np.maximum(1 - (errors**2).mean(0) / variance, 0), *agrees.mean(0)]))
