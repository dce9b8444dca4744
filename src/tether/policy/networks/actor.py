"""The network that gives a distribution of actions."""

from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tether.policy.networks.distribution import Distribution
from tether.policy.networks.layers import Dense, weights
from tether.policy.networks.network import Network
from tether.policy.networks.torso import SequenceStart, Torso
from tether.settings import Sizes, with_automatic_values
from tether.spaces import Actions, Leaf, Observation, Spaces

# The standard deviation is bounded, so that an entropy bonus cannot raise it for ever, nor a precise task make it 0.
_MIN_STD = 1e-4
_MAX_STD = 2.0
# No legal logit is lower, so an illegal value is never chosen.
_LOWEST_LOGIT = np.finfo(np.float32).min


def _std_of(weight: Array) -> Array:
    """A scaled sigmoid. The weight is bounded so that the exponential does not overflow."""
    return _MIN_STD + _MAX_STD / (1 + jnp.exp(-jnp.maximum(weight, -30)))


def _weight_for(std: Array | float) -> Array:
    """The inverse of `_std_of`."""
    share = (std - _MIN_STD) / _MAX_STD
    return jnp.log(share / (1 - share))


class Actor(eqx.Module):
    """`visible_leaves` has the observation's leaves, with None for those that only a critic sees.

    Where the standard deviation depends on the state, `std_head` adds to its weight.
    The actor `takes_vectors` unless it has convolutions or a user's encoder.
    """

    torso: Torso
    head: Dense
    std_weight: Array
    std_head: Dense | None
    visible_leaves: tuple[Leaf | None, ...] = eqx.field(static=True)
    actions: Actions = eqx.field(static=True)
    longest_sequence: int = eqx.field(static=True)
    takes_vectors: bool = eqx.field(static=True)

    def __init__(
        self, rng: np.random.Generator, spaces: Spaces, network: Network, *, state_dependent_std: bool = False
    ) -> None:
        visible = network.actor_leaves(spaces)
        self.visible_leaves = tuple(leaf if index in visible else None for index, leaf in enumerate(spaces.observation))
        self.actions = spaces.actions
        self.longest_sequence = network.unroll if network.memory else 1
        sees_image = any(spaces.observation[index].kind == "image" for index in visible)
        self.takes_vectors = network.encoder is None and not sees_image
        self.torso = network.torso(rng, network.encoding(rng, spaces, for_critic=False))
        self.head = Dense(rng, self.torso.size, self.actions.noise_size, 0.01)
        initial_std = with_automatic_values(network, Sizes(spaces)).initial_spread
        assert initial_std
        self.std_weight = weights(np.ones(self.actions.continuous)) * _weight_for(initial_std)
        self.std_head = Dense(rng, self.torso.size, self.actions.continuous, 0.0) if state_dependent_std else None

    @property
    def std(self) -> Array:
        return _std_of(self.std_weight)

    def with_std(self, std: Array | float, combine: Callable[..., Array] = jnp.full_like) -> "Actor":
        """Set the standard deviation, or with `jnp.minimum` cap it."""
        return eqx.tree_at(lambda actor: actor.std_weight, self, combine(self.std_weight, _weight_for(std)))

    def with_output_shift(self, shift: np.ndarray) -> "Actor":
        """Add `shift` to its means, and the rest of `shift` to the logits of its choices."""
        return eqx.tree_at(lambda actor: actor.head.bias, self, self.head.bias + shift)

    def initial_memory(self, *batch: int) -> np.ndarray:
        return np.zeros((*batch, self.torso.memory_size), np.float32)

    def unnormalised_step(self, observation: Observation, memory: Array) -> tuple[Distribution, Array]:
        """The distribution, as far as is needed to choose an action, and the next memory. Takes any leading axes."""
        features, memory = self.torso.step(observation, memory)
        return self._distribution(features, observation.mask), memory

    def unroll(self, observation: Observation, start: SequenceStart) -> Distribution:
        """The distribution at each step of a `[time, batch]` sequence."""
        features, _ = self.torso.unroll(observation, start)
        return self._distribution(features, observation.mask).normalised()

    def step(self, observation: Observation, memory: Array) -> tuple[Distribution, Array]:
        distribution, memory = self.unnormalised_step(observation, memory)
        return distribution.normalised(), memory

    def __call__(self, observation: Observation) -> Distribution:
        """The distribution at the start of an episode, which without memory is that at any step."""
        distribution, _ = self.step(observation, jnp.zeros((*self.batch_shape(observation), self.torso.memory_size)))
        return distribution

    def batch_shape(self, observation: Observation) -> tuple[int, ...]:
        """The leading axes of an observation."""
        index, leaf = next((index, leaf) for index, leaf in enumerate(self.visible_leaves) if leaf)
        part = observation.parts[index]
        return part.shape[: part.ndim - len(leaf.shape)]

    def _distribution(self, features: Array, mask: Array | None) -> Distribution:
        actions = self.actions
        outputs = self.head(features)
        mean = outputs[..., : actions.continuous]
        logits_shape = (*mean.shape[:-1], len(actions.choices), max(actions.choices, default=0))
        logits = outputs[..., actions.continuous :].reshape(logits_shape)
        if actions.choices:
            logits = jnp.where(self._legal_values(mask, logits_shape), logits, _LOWEST_LOGIT)
        std = _std_of(self.std_weight + self.std_head(features)) if self.std_head else self.std
        return Distribution(mean, jnp.broadcast_to(jnp.log(std), mean.shape), logits)

    def _legal_values(self, mask: Array | None, shape: tuple[int, ...]) -> Array | np.ndarray:
        """A flat mask in the shape of the logits, in which the padding is illegal."""
        is_real = self.actions.is_real_value
        if mask is None:
            return is_real
        return mask.reshape(shape) if is_real.all() else mask[..., self.actions.mask_indices] & is_real
