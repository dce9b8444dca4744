"""Networks that predict returns, with one output for each signal."""

from collections.abc import Sequence

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tether.policy.networks.actor import Actor
from tether.policy.networks.encoders import Encoder
from tether.policy.networks.layers import Dense, Stack
from tether.policy.networks.network import Network
from tether.policy.networks.torso import SequenceStart, Torso
from tether.spaces import Actions, Observation, Spaces


class StateCritic(eqx.Module):
    """The on-policy critic. When networks are shared it has no torso, and its head reads the actor's."""

    torso: Torso | None
    head: Dense

    def __init__(
        self, rng: np.random.Generator, spaces: Spaces, network: Network, rewards_and_costs: int, actor: Actor
    ) -> None:
        self.torso = None if network.shared else network.torso(rng, network.encoding(rng, spaces, for_critic=True))
        # It starts at zero, so the first advantages hold rewards alone, whatever their scale.
        self.head = Dense(rng, (self.torso or actor.torso).size, rewards_and_costs, 0.0)

    def step(self, actor: Actor, observation: Observation, memory: Array) -> Float[Array, "*batch signal"]:
        return self.head((self.torso or actor.torso).step(observation, memory)[0])

    def unroll(self, actor: Actor, observation: Observation, history: SequenceStart) -> tuple[Array, Array]:
        """The values and the memory after each step."""
        features, memory = (self.torso or actor.torso).unroll(observation, history)
        return self.head(features), memory

    def memory(self, own: Array, actors: Array) -> Array:
        """Whichever of the two it goes on from."""
        return own if self.torso else actors


class ReplayCritic(eqx.Module):
    """A critic with layer norm, which keeps bootstrapped values from running away.

    It takes continuous `actions` beside the observation, and has a column for each discrete one. With none it is V.
    One that `predicts_variance` also gives the logarithm of its own expected squared error.
    """

    encoder: Encoder
    stack: Stack
    head: Dense
    variance_head: Dense | None
    columns: int = eqx.field(static=True)
    takes_action: bool = eqx.field(static=True)

    def __init__(
        self,
        rng: np.random.Generator,
        encoder: Encoder,
        hidden: Sequence[int],
        rewards_and_costs: int,
        actions: Actions,
        *,
        predicts_variance: bool = False,
    ) -> None:
        self.encoder, self.columns, self.takes_action = encoder, max(actions.choices, default=1), actions.continuous > 0
        self.stack = Stack(rng, (encoder.size + actions.continuous, *hidden), "relu", layer_norm=True)
        self.head = Dense(rng, self.stack.size, self.columns * rewards_and_costs, 0.0)
        self.variance_head = (
            Dense(rng, self.stack.size, self.columns * rewards_and_costs, 0.0) if predicts_variance else None
        )

    def __call__(self, observation: Observation, action: Array | None = None) -> Float[Array, "*batch column signal"]:
        return self.with_log_variance(observation, action)[0]

    def with_log_variance(self, observation: Observation, action: Array | None) -> tuple[Array, Array | None]:
        features = self.encoder(observation)
        features = self.stack(features if action is None else jnp.concatenate([features, action], -1))
        shape = *features.shape[:-1], self.columns, -1
        log_variance = self.variance_head(features).reshape(shape) if self.variance_head else None
        return self.head(features).reshape(shape), log_variance
