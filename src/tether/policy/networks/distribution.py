"""The distribution of raw actions: independent Gaussians for continuous entries, and categoricals for choices."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tether.spaces import Actions

# The normalised logit of an illegal value. Its probability is exactly zero, and unlike -inf it causes no NaN.
ILLEGAL = -1e9
_LOG_SQRT_2_PI = 0.5 * math.log(2 * math.pi)
# Uniform numbers stay this far from 0 and 1, where Gumbel noise is infinite.
_UNIFORM_MARGIN = 1e-7


def standard_uniform(noise: Array) -> Array:
    """Turn standard normal numbers into uniform ones between 0 and 1."""
    return 0.5 + 0.5 * jax.lax.erf(noise / math.sqrt(2))


def perturbation_of(noise: Float[Array, "*batch noise"], continuous: int) -> Float[Array, "*batch noise"]:
    """Keep the first `continuous` standard normal numbers, and turn the rest into Gumbel noise for the choices."""
    uniform = jnp.clip(standard_uniform(noise[..., continuous:]), _UNIFORM_MARGIN, 1 - _UNIFORM_MARGIN)
    gumbel = -jnp.log(-jnp.log(uniform))
    return jnp.concatenate([noise[..., :continuous], gumbel], -1)


class Distribution(NamedTuple):
    """Either part may be empty. Choices with fewer values than the widest are padded with illegal ones.

    Choosing an action needs `log_probs` only up to a constant for each choice. All else needs them `normalised`.
    """

    mean: Float[Array, "*batch continuous"]
    log_std: Float[Array, "*batch continuous"]
    log_probs: Float[Array, "*batch choice value"]

    def normalised(self) -> "Distribution":
        if not self.log_probs.size:
            return self
        return self._replace(log_probs=jax.nn.log_softmax(jnp.maximum(self.log_probs, ILLEGAL)))

    def flattened(self) -> Float[Array, "*batch parameter"]:
        """Its fields as one vector."""
        logits = self.log_probs.reshape(*self.mean.shape[:-1], math.prod(self.log_probs.shape[-2:]))
        return jnp.concatenate([self.mean, self.log_std, logits], -1)

    @staticmethod
    def unflattened(vector: Float[Array, "*batch parameter"], actions: Actions) -> "Distribution":
        mean, log_std, logits = jnp.split(vector, [actions.continuous, 2 * actions.continuous], -1)
        shape = (*vector.shape[:-1], len(actions.choices), max(actions.choices, default=0))
        return Distribution(mean, log_std, logits.reshape(shape))

    @property
    def probs(self) -> Array:
        return jnp.exp(self.log_probs)

    @property
    def legal(self) -> Array:
        return self.log_probs > ILLEGAL / 2

    def one_hot(self, action: Array) -> Array:
        """The action's choices, in the shape of `log_probs`."""
        values = np.arange(self.log_probs.shape[-1], dtype=np.float32)
        return action[..., self.mean.shape[-1] :, None] == values

    def log_prob(self, action: Float[Array, "*batch entries"]) -> Float[Array, "*batch"]:
        deviations = (action[..., : self.mean.shape[-1]] - self.mean) * jnp.exp(-self.log_std)
        gaussian = -0.5 * deviations**2 - self.log_std - _LOG_SQRT_2_PI
        categorical = jnp.where(self.one_hot(action), self.log_probs, 0)
        return gaussian.sum(-1) + categorical.sum((-2, -1))

    def entropy(self) -> Float[Array, "*batch"]:
        return (self.log_std + 0.5 + _LOG_SQRT_2_PI).sum(-1) + self.choice_entropy()

    def choice_entropy(self) -> Float[Array, "*batch"]:
        return -(self.probs * self.log_probs).sum((-2, -1))

    def kl(self, new: "Distribution") -> Float[Array, "*batch"]:
        """KL(self ‖ new), summed over the action's entries."""
        log_std_ratio = self.log_std - new.log_std
        mean_shift = (self.mean - new.mean) * jnp.exp(-new.log_std)
        gaussian = 0.5 * (jnp.expm1(2 * log_std_ratio) + mean_shift**2) - log_std_ratio
        categorical = self.probs * (self.log_probs - new.log_probs)
        return gaussian.sum(-1) + categorical.sum((-2, -1))

    def fisher(self, change: "Distribution") -> "Distribution":
        """The Fisher matrix times a change of the fields that keeps the probabilities summing to one."""
        return Distribution(change.mean * jnp.exp(-2 * self.log_std), 2 * change.log_std, self.probs * change.log_probs)

    def mode(self) -> Array:
        return _action(self.mean, self.log_probs)

    def sample(self, noise: Float[Array, "*batch noise"]) -> Array:
        """Turn standard normal noise into an action."""
        return self.perturbed_mode(perturbation_of(noise, self.mean.shape[-1]))

    def perturbed_mode(self, perturbation: Float[Array, "*batch noise"]) -> Array:
        """A sample, by reparameterisation for the Gaussians and by the Gumbel-max trick for the choices."""
        normal = perturbation[..., : self.mean.shape[-1]]
        return _action(self.mean + jnp.exp(self.log_std) * normal, self.log_probs + self._gumbel(perturbation))

    def with_uniform_choices(self, continuous: Array, perturbation: Float[Array, "*batch noise"]) -> Array:
        """An action with these `continuous` entries, in which each legal value of a choice is equally likely."""
        return _action(continuous, jnp.where(self.legal, self._gumbel(perturbation), ILLEGAL))

    def log_prob_exploring(self, action: Array, epsilon: Array, *, squashed: bool) -> Float[Array, "*batch"]:
        """The log probability when a share `epsilon` of actions is uniform, after the tanh if they are `squashed`."""
        continuous = action[..., : self.mean.shape[-1]]
        density = 0.5 * (jnp.cosh(continuous) ** -2 if squashed else jnp.abs(continuous) <= 1)
        uniform = jnp.log(density).sum(-1) - jnp.log(self.legal.sum(-1)).sum(-1)
        return jnp.logaddexp(jnp.log1p(-epsilon) + self.log_prob(action), jnp.log(epsilon) + uniform)

    def _gumbel(self, perturbation: Array) -> Array:
        return perturbation[..., self.mean.shape[-1] :].reshape(self.log_probs.shape)


def _action(continuous: Array, scores: Array) -> Array:
    if not scores.shape[-2]:
        return continuous
    chosen = jnp.argmax(scores, -1).astype(jnp.float32)
    return jnp.concatenate([continuous, chosen], -1) if continuous.shape[-1] else chosen
