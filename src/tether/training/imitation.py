"""Behaviour cloning: fits an actor to the actions that a teacher chose.

A `Controller` is the actor network with the rest of its pipeline, such as the normaliser of its observations.
"""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tether.algorithms.parts.optimisers import Optimiser, decay_factor
from tether.compiling import Compiled, host_device, numerics
from tether.policy.controller import Controller
from tether.policy.networks import Actor, Distribution, Normaliser, SequenceStart
from tether.rollout.record import take
from tether.spaces import Observation

_OPTIMISER = Optimiser("adam", learning_rate=5e-3, max_grad_norm=1.0)
# A fit has this many stages. A recurrent actor's memory at each step is computed afresh for each stage.
_STAGES = 20
_GRADIENT_STEPS_PER_STAGE = 150
_BATCH_SIZE = 256
# A convolution costs far more, and needs fewer gradient steps and smaller batches.
_IMAGE_GRADIENT_STEPS_PER_STAGE = 20
_IMAGE_BATCH_SIZE = 32
_MIN_SEQUENCES_PER_BATCH = 4
# Errors are measured in standard deviations of the teacher's action. For an entry that hardly varies, they are measured
# in this unit instead. An action's whole range is 2.
_MIN_ACTION_SCALE = 0.02
# The loss is quadratic in errors below this size and linear in larger ones, because a network cannot follow a jump.
_HUBER_DELTA = 0.1
# This much probability is shared among all the legal discrete choices, so that training still tries each of them.
_LABEL_SMOOTHING = 0.03
# A mean beyond this magnitude is penalised, because the tanh after it would leave no gradient to learn from.
_MAX_UNSQUASHED_MEAN = 2.5


class Examples(NamedTuple):
    """What a teacher saw and did. There is a row for each step, and the episodes follow one another."""

    observation: Observation
    action: Float[np.ndarray, "step entry"]  # the continuous entries, with -1 and 1 as their bounds, then the discrete
    applied_action: Float[np.ndarray, "step entry"]  # what the plant received, which the student may have chosen
    starts: np.ndarray  # True at the first step of each episode


class Imitator:
    """Fits a controller to examples, and can continue the fit when there are more.

    Args:
        fresh: The untrained controller.
        capacity: The most examples in one fit. Fewer are repeated up to this number, so the fit compiles only once.
        weight: The least number of steps that the fitted normaliser counts for when training later updates it.
    """

    def __init__(self, fresh: Controller, capacity: int, weight: int) -> None:
        self._fresh = fresh
        self._capacity = capacity
        self._normaliser_weight = weight
        self._fit_actor = Compiled(_fit_actor)
        self.controller: Controller | None = None  # the result of the last fit

    def fit(self, examples: Examples, seed: int) -> Controller:
        """Fit the normaliser afresh, and the actor from where the last fit left it."""
        count = len(examples.action)
        continuous_actions = examples.action[:, : self._fresh.actor.actions.continuous]
        action_scale = np.maximum(continuous_actions.std(0), _MIN_ACTION_SCALE)
        with numerics(), jax.default_device(host_device()):
            examples = _as_network_inputs(self._fresh, examples)
            normaliser = Compiled(_updated_normaliser)(self._fresh.normaliser, examples.observation)
            actor = self.controller.actor if self.controller else self._centred_actor(continuous_actions)
            controller = dataclasses.replace(self._fresh, actor=actor, normaliser=normaliser)
            padded = take(examples, np.arange(self._capacity) % count)
            actor = self._fit_actor(controller, padded, np.int32(count), action_scale, np.int32(seed))
        controller = jax.device_get(dataclasses.replace(controller, actor=actor))
        self.controller = _with_normaliser_weight(controller, self._normaliser_weight)
        return self.controller

    def _centred_actor(self, continuous_actions: np.ndarray) -> Actor:
        """The untrained actor, with its output shifted to the teacher's mean action."""
        centre = np.zeros(self._fresh.actor.actions.noise_size, np.float32)  # the means, and then the logits
        centre[: continuous_actions.shape[1]] = continuous_actions.mean(0)
        return self._fresh.actor.with_output_shift(centre)


def explained_fraction(controller: Controller, examples: Examples) -> float:
    """Score from 0 to 1 how well the controller reproduces the examples, as a mean over the action's entries.

    A continuous entry scores the fraction of its variance that is explained. A discrete entry scores the fraction of
    steps on which the choices agree.
    """
    with jax.default_device(host_device()):
        examples = _as_network_inputs(controller, examples)
        errors, agreements = jax.device_get(Compiled(_errors_and_agreements)(controller, examples))
    continuous_actions = examples.action[:, : errors.shape[1]]
    variance = np.maximum(continuous_actions.var(0), _MIN_ACTION_SCALE**2)
    continuous_scores = np.maximum(1 - (errors**2).mean(0) / variance, 0)
    discrete_scores = agreements.mean(0)
    return float(np.mean([*continuous_scores, *discrete_scores]))


def _as_network_inputs(controller: Controller, examples: Examples) -> Examples:
    """The examples with their observations as they are after the controller's input stages."""

    def inputs_of(controller: Controller, examples: Examples) -> Observation:
        memories = controller.memories_before(examples.observation, examples.applied_action, examples.starts)
        return controller.network_input(examples.observation, memories)

    if not controller.input_stages:
        return examples
    return examples._replace(observation=jax.device_get(Compiled(inputs_of)(controller, examples)))


def _updated_normaliser(normaliser: Normaliser, observation: Observation) -> Normaliser:
    return normaliser.updated(observation)


def _with_normaliser_weight(controller: Controller, min_steps: int) -> Controller:
    def step_counts(tree: Controller) -> list[Array]:
        return [moments.total for moments in tree.normaliser.moments if moments]

    return eqx.tree_at(step_counts, controller, replace_fn=lambda total: np.maximum(total, np.float32(min_steps)))


def _fit_actor(controller: Controller, examples: Examples, count: Array, action_scale: Array, seed: Array) -> Actor:
    """Minimise the imitation loss on random sequences from the first `count` examples."""
    sequence_length = controller.actor.longest_sequence
    sees_images = any(leaf is not None and leaf.kind == "image" for leaf in controller.actor.visible_leaves)
    gradient_steps = _IMAGE_GRADIENT_STEPS_PER_STAGE if sees_images else _GRADIENT_STEPS_PER_STAGE
    batch_size = _IMAGE_BATCH_SIZE if sees_images else _BATCH_SIZE
    sequences_per_batch = max(batch_size // sequence_length, _MIN_SEQUENCES_PER_BATCH)
    examples = examples._replace(observation=controller.normaliser(examples.observation))

    def run_stage(carry: tuple[Actor, Any], stage: Array) -> tuple[tuple[Actor, Any], None]:
        actor, optimiser_state = carry
        memories = _memories_before_steps(actor, examples)

        def loss(trained: Actor, first_rows: Array) -> tuple[Array, tuple]:
            rows = (first_rows + jnp.arange(sequence_length)[:, None]) % count
            batch = take(examples, rows)
            distribution = trained.unroll(batch.observation, SequenceStart(memories[first_rows], batch.starts))
            return _imitation_loss(controller, distribution, batch.action, action_scale), ()

        key = jax.random.fold_in(jax.random.key(seed), stage)
        batches = jax.random.randint(key, (gradient_steps, sequences_per_batch), 0, count)
        learning_rate_scale = decay_factor("cosine", stage / _STAGES)
        actor, optimiser_state, _ = _OPTIMISER.descend(actor, optimiser_state, loss, batches, learning_rate_scale)
        return (actor, optimiser_state), None

    initial = (controller.actor, _OPTIMISER.init(controller.actor))
    (fitted, _), _ = jax.lax.scan(run_stage, initial, jnp.arange(_STAGES))
    return fitted


def _imitation_loss(controller: Controller, distribution: Distribution, action: Any, action_scale: Array) -> Array:
    """A pseudo-Huber loss on the continuous entries, plus the cross-entropy of the discrete ones."""
    scaled_errors = _continuous_errors(controller, distribution, action) / action_scale
    continuous_loss = jnp.hypot(scaled_errors, _HUBER_DELTA).sum(-1)
    if controller.squashed:
        saturation = jnp.maximum(jnp.abs(distribution.mean) - _MAX_UNSQUASHED_MEAN, 0)
        continuous_loss += (saturation**2).sum(-1)

    legal = distribution.legal  # its last two axes are the discrete entry and that entry's value
    chosen = distribution.one_hot(action)
    labels = (1 - _LABEL_SMOOTHING) * chosen + _LABEL_SMOOTHING * legal / legal.sum(-1, keepdims=True)
    log_likelihood = jnp.where(legal, labels * distribution.log_probs, 0).sum((-2, -1))
    return (continuous_loss - log_likelihood).mean()


def _continuous_errors(controller: Controller, distribution: Distribution, action: Any) -> Array:
    """The controller's deterministic action minus the teacher's `action`, for each continuous entry."""
    mean = distribution.mean
    target = action[..., : mean.shape[-1]]
    if controller.squashed:
        return jnp.tanh(mean) - target
    # Where actions are clipped and the teacher is at a bound, any mean beyond that bound gives the right action.
    clips_to_target = controller.actor.actions.bounded & (jnp.abs(target) >= 1) & (mean * target > 1)
    return jnp.where(clips_to_target, 0, mean - target)


def _memories_before_steps(actor: Actor, examples: Examples) -> Array:
    """The actor's memory before each step of the examples, whose observations must already be normalised."""
    initial_memory = actor.initial_memory()
    if not initial_memory.size:
        return jnp.zeros((len(examples.starts), 0))

    def advance(memory: Array, step: tuple[Observation, Any]) -> tuple[Array, Array]:
        observation, starts_episode = step
        memory = jnp.where(starts_episode, 0, memory)
        _, next_memory = actor.step(observation, memory)
        return next_memory, memory

    _, memories = jax.lax.scan(advance, jnp.asarray(initial_memory), (examples.observation, examples.starts))
    return memories


def _errors_and_agreements(controller: Controller, examples: Examples) -> tuple[Array, Array]:
    """At each step, the error of each continuous entry, and whether each discrete choice is the teacher's."""
    actor = controller.actor
    examples = examples._replace(observation=controller.normaliser(examples.observation))
    distribution, _ = actor.step(examples.observation, _memories_before_steps(actor, examples))
    agreements = (distribution.mode() == examples.action)[..., actor.actions.continuous :]
    return _continuous_errors(controller, distribution, examples.action), agreements
