"""The network that gives a distribution of actions. Nothing outside `networks/` looks inside it."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tether.plain_actor import NARROWEST, WIDEST, PlainActor, std_of
from tether.policy.networks.distribution import ILLEGAL, Distribution
from tether.policy.networks.layers import Dense, weights
from tether.policy.networks.network import Network
from tether.policy.networks.normaliser import Normaliser
from tether.policy.networks.torso import SequenceStart, Torso
from tether.settings import Sizes, with_automatic_values
from tether.spaces import Actions, Leaf, Observation, Spaces


def _spread_weight(spread: Array | float) -> Array:
    """The value of `Actor.std_weight` that gives this standard deviation."""
    share = (spread - NARROWEST) / WIDEST
    return jnp.log(share / (1 - share))


class Actor(eqx.Module):
    """`sees` has the observation's leaves, with None for those that only a critic sees.

    Where the spread is `varying` with the observation, `std_head` adds to its weight.
    """

    torso: Torso
    head: Dense
    std_weight: Array
    std_head: Dense | None
    sees: tuple[Leaf | None, ...] = eqx.field(static=True)
    actions: Actions = eqx.field(static=True)
    longest_sequence: int = eqx.field(static=True)

    def __init__(self, rng: np.random.Generator, spaces: Spaces, network: Network, *, varying: bool = False) -> None:
        visible = network.actor_leaves(spaces)
        self.sees = tuple(leaf if index in visible else None for index, leaf in enumerate(spaces.observation))
        self.actions, self.longest_sequence = spaces.actions, network.unroll if network.memory else 1
        self.torso = network.torso(rng, network.encoding(rng, spaces, for_critic=False))
        self.head = Dense(rng, self.torso.size, self.actions.noise_size, 0.01)
        spread = with_automatic_values(network, Sizes(spaces)).initial_spread
        assert spread
        self.std_weight = weights(np.ones(self.actions.continuous)) * _spread_weight(spread)
        self.std_head = Dense(rng, self.torso.size, self.actions.continuous, 0.0) if varying else None

    @property
    def std(self) -> Array:
        return std_of(self.std_weight)

    def with_std(self, spread: Array | float, combine: Callable[..., Array] = jnp.full_like) -> "Actor":
        """Sets it, or with `jnp.minimum` caps it."""
        return eqx.tree_at(lambda x: x.std_weight, self, combine(self.std_weight, _spread_weight(spread)))

    def leaning(self, shift: np.ndarray) -> "Actor":
        """With `shift` added to its means, and then to the logits of its choices."""
        return eqx.tree_at(lambda x: x.head.bias, self, self.head.bias + shift)

    def initial_memory(self, *batch: int) -> np.ndarray:
        return np.zeros((*batch, self.torso.memory_size), np.float32)

    def step(self, observation: Observation, memory: Array | None) -> tuple[Distribution, Array]:
        """For any leading axes. A memory of None is that of an episode's start."""
        if memory is None:
            part, leaf = next((part, leaf) for part, leaf in zip(observation.parts, self.sees, strict=True) if leaf)
            memory = jnp.zeros((*part.shape[: part.ndim - len(leaf.shape)], self.torso.memory_size))
        features, memory = self.torso.step(observation, memory)
        return self._distribution(features, observation.mask), memory

    def unroll(self, observation: Observation, history: SequenceStart) -> Distribution:
        return self._distribution(self.torso.unroll(observation, history)[0], observation.mask)

    def __call__(self, observation: Observation) -> Distribution:
        return self.step(observation, None)[0]

    def plain(self, normaliser: Normaliser, squashed: bool) -> PlainActor | None:
        """From arrays on the host."""
        if not (torso := self.torso.plain()):
            return None
        inputs = tuple(normaliser.plain(place) for place, leaf in enumerate(self.sees) if leaf)
        varies = self.std_head.plain() if self.std_head else None
        varies = varies and varies._replace(bias=varies.bias + self.std_weight)
        spread = np.asarray(self.std, np.float32)
        return PlainActor(normaliser.spaces, inputs, torso, self.head.plain(), spread, varies, squashed)

    def _distribution(self, features: Array, mask: Array | None) -> Distribution:
        outputs, continuous, choices = self.head(features), self.actions.continuous, np.array(self.actions.choices, int)
        mean = outputs[..., :continuous]
        logits = outputs[..., continuous:].reshape(*mean.shape[:-1], len(choices), choices.max(initial=0))
        if len(choices):
            real = self.actions.real_values
            legal: Array | np.ndarray = real
            if mask is not None:
                legal = mask.reshape(logits.shape) if real.all() else mask[..., self.actions.mask_places] & real
            logits = jax.nn.log_softmax(jnp.where(legal, logits, ILLEGAL))
        spread = std_of(self.std_weight + self.std_head(features)) if self.std_head else self.std
        return Distribution(mean, jnp.broadcast_to(jnp.log(spread), mean.shape), logits)
