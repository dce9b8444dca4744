"""How a controller's actions are sampled, in training and by a policy that samples."""

import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tether.policy.controller import Controller
from tether.policy.networks import Distribution, perturbation_of, standard_uniform
from tether.policy.numpy_controller import Decision
from tether.policy.pipeline import ControlStep, Memory
from tether.spaces import Observation

# Exploration noise is correlated within blocks of this many steps.
_BLOCK_STEPS = 8
# Before a tanh, the bounds lie at infinity. Uniform actions stop this near to them.
_LARGEST_SQUASHED = 0.9999


class Explorer(eqx.Module):
    """Samples from the controller's own distribution.

    A sample is a function of `noise_size` standard normal numbers, which is why an exported model can take its noise
    as an input. `variates` does the part that needs no observation, so it can be done for a whole rollout at once.
    """

    controller: Controller

    @property
    def noise_size(self) -> int:
        return self.controller.actor.actions.noise_size

    @property
    def random_share(self) -> Any:
        """The share of its actions that do not come from the controller's distribution."""
        return 0

    def correlated(self, noise: Float[Any, "time env noise"]) -> Any:
        """A rollout's noise, from independent standard normal numbers in NumPy or JAX."""
        return noise

    def deterministic_noise(self) -> np.ndarray:
        """The noise whose sample is the likeliest action."""
        return np.zeros(self.noise_size, np.float32)

    def variates(self, noise: Float[Array, "*batch noise"]) -> Float[Array, "*batch variate"]:
        """Turn standard normal noise into the random numbers that `draw` takes."""
        return perturbation_of(noise, self.controller.actor.actions.continuous)

    def draw(self, distribution: Distribution, variates: Array) -> Array:
        return distribution.perturbed_mode(variates)

    def log_prob(self, distribution: Distribution, action: Array) -> Float[Array, "*batch"]:
        """The log probability with which `draw` gives this action."""
        return distribution.log_prob(action)

    def step(self, observation: Observation, memory: Memory, variates: Array | None) -> tuple[ControlStep, Memory]:
        """The controller's step with a sampled action, or without `variates` its deterministic one."""
        if variates is None:
            return self.controller.step(observation, memory)
        return self.controller.step(observation, memory, functools.partial(self.draw, variates=variates))

    def decide(self, observation: Observation, memory: Memory, variates: Array | None) -> Decision:
        """The part of `step` that a rollout records."""
        step, next_memory = self.step(observation, memory, variates)
        return Decision(step.action, step.applied_action, next_memory, step.distribution.flattened())

    def decision_log_prob(self, flat_distribution: Array, action: Array) -> Float[Array, "*batch"]:
        """`log_prob` from the fields of a `Decision`."""
        distribution = Distribution.unflattened(flat_distribution, self.controller.actor.actions)
        return self.log_prob(distribution.normalised(), action)


class EpsilonExplorer(Explorer):
    """Draws a share `epsilon` of actions uniformly. The first number of its noise decides which."""

    epsilon: Array
    held_steps: int = eqx.field(static=True, default=1)
    correlation: float = eqx.field(static=True, default=0)
    widens_at_bounds: bool = eqx.field(static=True, default=False)

    @property
    def noise_size(self) -> int:
        return 1 + super().noise_size

    @property
    def random_share(self) -> Any:
        return self.epsilon

    def correlated(self, noise: Float[Any, "time env noise"]) -> Any:
        """Independent noise averages out over a few steps, and so never reaches a distant reward.

        The noise therefore has a `correlation` within each block of steps.
        While all actions are random, every second environment instead holds each action for `held_steps`.
        """
        if self.held_steps == 1 and not self.correlation:
            return noise
        time, env_index = np.indices(noise.shape[:2])
        steps_held = np.where(env_index % 2, 0, time % self.held_steps)
        held = noise[time - steps_held, env_index]
        xp = noise.__array_namespace__()
        return xp.where(xp.asarray(self.epsilon) == 1, held, _correlated_in_blocks(noise, self.correlation))

    def deterministic_noise(self) -> np.ndarray:
        noise = super().deterministic_noise()
        # This makes the coin 1, which is under no epsilon.
        noise[0] = np.inf
        return noise

    def variates(self, noise: Float[Array, "*batch noise"]) -> Float[Array, "*batch variate"]:
        """The usual variates, then a uniform continuous action, then a flag that says to act uniformly."""
        coin = standard_uniform(noise[..., :1])
        acts_uniformly = (coin < self.epsilon) | (self.epsilon == 1)
        own_noise = noise[..., 1:]
        uniform = jax.lax.erf(own_noise[..., : self.controller.actor.actions.continuous] / math.sqrt(2))
        if self.controller.squashed:
            uniform = jnp.arctanh(jnp.clip(uniform, -_LARGEST_SQUASHED, _LARGEST_SQUASHED))
        return jnp.concatenate([super().variates(own_noise), uniform, acts_uniformly.astype(jnp.float32)], -1)

    def draw(self, distribution: Distribution, variates: Array) -> Array:
        size = self.controller.actor.actions.noise_size
        perturbation = variates[..., :size]
        uniform_action = distribution.with_uniform_choices(variates[..., size:-1], perturbation)
        return jnp.where(
            variates[..., -1:] > 0, uniform_action, self._widened(distribution).perturbed_mode(perturbation)
        )

    def log_prob(self, distribution: Distribution, action: Array) -> Float[Array, "*batch"]:
        return self._widened(distribution).log_prob_exploring(action, self.epsilon, squashed=self.controller.squashed)

    def _widened(self, distribution: Distribution) -> Distribution:
        """Multiply the standard deviation by the size of the mean, where that is over 1.

        Near a bound, the tanh would otherwise squash the noise to nothing. The critic would see no other action there,
        so it could never correct a wrong belief that the bound is best, and the actor would stay there for good.
        """
        if not self.widens_at_bounds:
            return distribution
        factor = jnp.maximum(jnp.abs(distribution.mean), 1)
        return distribution._replace(log_std=distribution.log_std + jnp.log(factor))


def _correlated_in_blocks(noise: Float[Any, "time env noise"], correlation: float) -> Any:
    """Enlarge each block's mean and shrink the rest, so that every number is still standard normal."""
    time = np.arange(len(noise))
    block_rows = (time - time % _BLOCK_STEPS)[:, None] + np.arange(_BLOCK_STEPS)
    exists = (block_rows < len(noise)).astype(np.float32)[..., None, None]
    count = exists.sum(1)
    mean = (noise[np.minimum(block_rows, len(noise) - 1)] * exists).sum(1) / count
    return math.sqrt(1 - correlation) * (noise - mean) + np.sqrt(1 + (count - 1) * correlation) * mean
