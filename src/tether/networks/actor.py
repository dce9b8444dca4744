"""The network that gives a distribution of actions, and the controller that acts with it."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tether.networks.distribution import ILLEGAL, Distribution
from tether.networks.layers import Dense, weights
from tether.networks.network import Network
from tether.networks.normaliser import Normaliser
from tether.networks.torso import History, Torso
from tether.settings import settled
from tether.spaces import Actions, Observation, Spaces

# The spread stays between these, so an entropy bonus cannot inflate it for ever, nor a precise task bring it to zero.
_NARROWEST, _WIDEST = 1e-4, 2.0
_HELD_STEPS = 32


def spread_weight(spread: Array | float) -> Array:
    """The value of `Actor.spread_weight` that gives this standard deviation."""
    share = (spread - _NARROWEST) / _WIDEST
    return jnp.log(share / (1 - share))


class Actor(eqx.Module):
    torso: Torso
    head: Dense
    spread_weight: Array
    actions: Actions = eqx.field(static=True)

    def __init__(self, rng: np.random.Generator, spaces: Spaces, network: Network) -> None:
        self.actions = spaces.actions
        self.torso = Torso(rng, spaces, network, for_critic=False)
        self.head = Dense(rng, self.torso.size, self.actions.noise_size, 0.01)
        spread = settled(network, spaces).initial_spread
        assert spread
        self.spread_weight = weights(np.ones(self.actions.continuous)) * spread_weight(spread)

    @property
    def spread(self) -> Array:
        xp = self.spread_weight.__array_namespace__()
        return _NARROWEST + _WIDEST / (1 + xp.exp(-xp.maximum(self.spread_weight, -30)))

    def __call__(self, observation: Observation, history: History | None = None) -> Distribution:
        return self.distribution(self.torso(observation, history), observation.mask)

    def distribution(self, features: Array, mask: Array | None) -> Distribution:
        outputs, continuous, choices = self.head(features), self.actions.continuous, np.array(self.actions.choices, int)
        mean = outputs[..., :continuous]
        logits = outputs[..., continuous:].reshape(*mean.shape[:-1], len(choices), choices.max(initial=0))
        if len(choices):
            real = np.arange(choices.max()) < choices[:, None]
            legal: Array | np.ndarray = real
            if mask is not None:
                places = (real.cumsum() - 1).reshape(real.shape)
                legal = mask.reshape(logits.shape) if real.all() else mask[..., places] & real
            logits = jax.nn.log_softmax(jnp.where(legal, logits, ILLEGAL))
        return Distribution(mean, jnp.broadcast_to(jnp.log(self.spread), mean.shape), logits)


class Controller(eqx.Module):
    """All that acting takes.

    With `squashed`, continuous entries reach the environment through a tanh; without, they are clipped.
    `epsilon`, where a rule has one, is the share of sampled actions that are drawn uniformly. While all of them are, a
    `persistent` controller holds some for a while.
    """

    actor: Actor
    normaliser: Normaliser
    epsilon: Array | None = None
    squashed: bool = eqx.field(static=True, default=False)
    persistent: bool = eqx.field(static=True, default=False)

    @staticmethod
    def create(rng: np.random.Generator, spaces: Spaces, network: Network, *, squashed: bool = False) -> "Controller":
        normaliser = Normaliser.create(spaces, network.normalise_observations)
        return Controller(Actor(rng, spaces, network), normaliser, squashed=squashed)

    @property
    def noise_size(self) -> int:
        return self.actor.actions.noise_size + (self.epsilon is not None)

    def held(self, noise: Float[Any, "time copy noise"]) -> Any:
        """A rollout's noise, in NumPy or JAX. Fresh random actions cancel out, and never reach a far reward. So where
        the controller is persistent, every other copy keeps each of them for some steps.
        """
        if not self.persistent:
            return noise
        time, copies = np.indices(noise.shape[:2])
        kept = noise[time - np.where(copies % 2, 0, time % _HELD_STEPS), copies]
        return noise.__array_namespace__().where(self.epsilon == 1, kept, noise)

    def act(self, observation: Observation, memory: Array, noise: Array | None) -> tuple[Array, Array]:
        """The raw action and the next memory. Samples with standard normal `noise`, and is greedy without."""
        features = self.actor.torso.step(self.normaliser(observation), memory)
        distribution = self.actor.distribution(features, observation.mask)
        if noise is None:
            action = distribution.mode()
        elif self.epsilon is None:
            action = distribution.sample(noise)
        else:
            coin, noise = 0.5 + 0.5 * jax.lax.erf(noise[..., :1] / math.sqrt(2)), noise[..., 1:]
            uniform = distribution.sample_uniform(noise, squashed=self.squashed)
            action = jnp.where((coin < self.epsilon) | (self.epsilon == 1), uniform, distribution.sample(noise))
        return action, self.actor.torso.memory_of(features)

    @property
    def squash(self) -> Callable[[Any], Any]:
        """From raw actions to what `Actions.decode` takes, in NumPy or JAX.

        It is a plain function because looking up a module's method costs more than acting does.
        """
        return (lambda action: action.__array_namespace__().tanh(action)) if self.squashed else lambda action: action
