"""The distribution of raw actions: independent Gaussians for continuous entries and categoricals for choices."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

# The logit of an illegal value. Its probability is exactly zero, and unlike -inf it breeds no NaN.
ILLEGAL = -1e9
_LOG_ROOT_TAU = 0.5 * math.log(2 * math.pi)


class Distribution(NamedTuple):
    """Either part may be empty. Choices with fewer values than the widest are padded with illegal ones."""

    mean: Float[Array, "*batch continuous"]
    log_std: Float[Array, "*batch continuous"]
    log_probs: Float[Array, "*batch choice value"]

    @property
    def chances(self) -> Array:
        return jnp.exp(self.log_probs)

    @property
    def legal(self) -> Array:
        return self.log_probs > ILLEGAL / 2

    def picked(self, action: Array) -> Array:
        """The action's choices, one-hot."""
        return action[..., self.mean.shape[-1] :, None] == np.arange(self.log_probs.shape[-1], dtype=np.float32)

    def log_prob(self, action: Float[Array, "*batch entries"]) -> Float[Array, "*batch"]:
        deviations = (action[..., : self.mean.shape[-1]] - self.mean) * jnp.exp(-self.log_std)
        gaussian = -0.5 * deviations**2 - self.log_std - _LOG_ROOT_TAU
        return gaussian.sum(-1) + jnp.where(self.picked(action), self.log_probs, 0).sum((-2, -1))

    def entropy(self) -> Float[Array, "*batch"]:
        return (self.log_std + 0.5 + _LOG_ROOT_TAU).sum(-1) + self.choice_entropy()

    def choice_entropy(self) -> Float[Array, "*batch"]:
        return -(self.chances * self.log_probs).sum((-2, -1))

    def kl(self, new: "Distribution") -> Float[Array, "*batch"]:
        """KL(self ‖ new), summed over the action's entries."""
        narrowing = self.log_std - new.log_std
        shift = (self.mean - new.mean) * jnp.exp(-new.log_std)
        gaussian = 0.5 * (jnp.expm1(2 * narrowing) + shift**2) - narrowing
        return gaussian.sum(-1) + (self.chances * (self.log_probs - new.log_probs)).sum((-2, -1))

    def fisher(self, change: "Distribution") -> "Distribution":
        """The Fisher matrix times a change of the fields that keeps the chances summing to one."""
        return Distribution(
            change.mean * jnp.exp(-2 * self.log_std), 2 * change.log_std, self.chances * change.log_probs
        )

    def mode(self) -> Array:
        return _action(self.mean, self.log_probs)

    def sample(self, noise: Float[Array, "*batch noise"]) -> Array:
        """Turns standard normal noise into an action."""
        normal, gumbel = self._split(noise)
        return _action(self.mean + jnp.exp(self.log_std) * normal, self.log_probs + gumbel)

    def sample_uniform(self, noise: Float[Array, "*batch noise"], *, squashed: bool) -> Array:
        """A legal action, each as likely as any other. Continuous entries, or their tanh, fall evenly in [-1, 1]."""
        normal, gumbel = self._split(noise)
        even = jax.lax.erf(normal / math.sqrt(2))
        continuous = jnp.arctanh(jnp.clip(even, -0.9999, 0.9999)) if squashed else even
        return _action(continuous, jnp.where(self.legal, gumbel, ILLEGAL))

    def log_prob_exploring(self, action: Array, epsilon: Array, *, squashed: bool) -> Float[Array, "*batch"]:
        """The log probability when a share `epsilon` of actions comes from `sample_uniform`."""
        continuous = action[..., : self.mean.shape[-1]]
        density = 0.5 * (jnp.cosh(continuous) ** -2 if squashed else jnp.abs(continuous) <= 1)
        uniform = jnp.log(density).sum(-1) - jnp.log(self.legal.sum(-1)).sum(-1)
        return jnp.logaddexp(jnp.log1p(-epsilon) + self.log_prob(action), jnp.log(epsilon) + uniform)

    def _split(self, noise: Array) -> tuple[Array, Array]:
        continuous = self.mean.shape[-1]
        uniform = 0.5 + 0.5 * jax.lax.erf(noise[..., continuous:] / math.sqrt(2))
        gumbel = -jnp.log(-jnp.log(jnp.clip(uniform, 1e-7, 1 - 1e-7)))
        return noise[..., :continuous], gumbel.reshape(self.log_probs.shape)


def _action(continuous: Array, scores: Array) -> Array:
    if not scores.shape[-2]:
        return continuous
    chosen = jnp.argmax(scores, -1).astype(jnp.float32)
    return jnp.concatenate([continuous, chosen], -1) if continuous.shape[-1] else chosen
