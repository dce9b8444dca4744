"""Networks that predict returns, with one output for each signal."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tether.networks.actor import Actor
from tether.networks.encoders import Encoder
from tether.networks.layers import Dense, Stack
from tether.networks.network import Network
from tether.networks.torso import History, Torso
from tether.spaces import Observation, Spaces


class StateCritic(eqx.Module):
    """The on-policy critic. When networks are shared it has no torso, and its head reads the actor's."""

    torso: Torso | None
    head: Dense

    def __init__(self, rng: np.random.Generator, spaces: Spaces, network: Network, signals: int, actor: Actor) -> None:
        self.torso = None if network.shared else network.torso(rng, network.encoding(rng, spaces, for_critic=True))
        # It starts at zero, so the first advantages hold rewards alone, whatever their scale.
        self.head = Dense(rng, (self.torso or actor.torso).size, signals, 0.0)

    def step(self, actor: Actor, observation: Observation, memory: Array) -> Float[Array, "*batch signal"]:
        return self.head((self.torso or actor.torso).step(observation, memory)[0])

    def unroll(self, actor: Actor, observation: Observation, history: History) -> tuple[Array, Array]:
        """The values and the memory after each step."""
        features, memory = (self.torso or actor.torso).unroll(observation, history)
        return self.head(features), memory

    def memory(self, own: Array, actors: Array) -> Array:
        """Whichever of the two it goes on from."""
        return own if self.torso else actors


class ReplayCritic(eqx.Module):
    """A critic with layer norm, which keeps bootstrapped values from running away.

    It is V, or if it is `of_actions` Q. Q takes continuous actions beside the observation, and has a column for each
    discrete one.
    """

    encoder: Encoder
    stack: Stack
    head: Dense
    columns: int = eqx.field(static=True)

    def __init__(
        self,
        rng: np.random.Generator,
        spaces: Spaces,
        network: Network,
        hidden: tuple[int, ...],
        signals: int,
        of_actions: bool,
    ) -> None:
        action_inputs, columns = (
            (spaces.actions.continuous, max(spaces.actions.choices, default=1)) if of_actions else (0, 1)
        )
        self.encoder = network.encoding(rng, spaces, for_critic=True)
        self.stack = Stack(rng, (self.encoder.size + action_inputs, *hidden), "relu", layer_norm=True)
        self.head = Dense(rng, self.stack.size, columns * signals, 0.0)
        self.columns = columns

    def __call__(self, observation: Observation, action: Array | None = None) -> Float[Array, "*batch column signal"]:
        features = self.encoder(observation)
        features = features if action is None else jnp.concatenate([features, action], -1)
        return self.head(self.stack(features)).reshape(*features.shape[:-1], self.columns, -1)
