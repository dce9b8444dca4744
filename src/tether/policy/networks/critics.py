"""Networks that predict returns. They have one output for the reward, and one for each cost."""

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
    """The value function of an on-policy algorithm. With a shared network it has no torso, and reads the actor's."""

    torso: Torso | None
    head: Dense

    def __init__(
        self, rng: np.random.Generator, spaces: Spaces, network: Network, num_returns: int, actor: Actor
    ) -> None:
        self.torso = None if network.shared else network.torso(rng, network.encoding(rng, spaces, for_critic=True))
        # The head starts at zero, so that the first advantages hold rewards alone, whatever their scale.
        self.head = Dense(rng, self._torso(actor).size, num_returns, gain=0.0)

    def step(self, actor: Actor, observation: Observation, memory: Array) -> Float[Array, "*batch column"]:
        features, _ = self._torso(actor).step(observation, memory)
        return self.head(features)

    def unroll(self, actor: Actor, observation: Observation, start: SequenceStart) -> tuple[Array, Array]:
        """The values, and the memory after each step, for a `[time, batch]` sequence."""
        features, memory = self._torso(actor).unroll(observation, start)
        return self.head(features), memory

    def memory(self, critic_memory: Array, actor_memory: Array) -> Array:
        """The memory of the torso that this critic reads."""
        return critic_memory if self.torso else actor_memory

    def _torso(self, actor: Actor) -> Torso:
        return self.torso or actor.torso


class ReplayCritic(eqx.Module):
    """The critic of an off-policy algorithm. Its layer normalisation keeps bootstrapped values from diverging.

    A continuous action is an input beside the observation, and each value of a discrete action has an output.
    With an empty action space it is a state-value function.
    If it `predicts_variance`, it also gives the logarithm of its own expected squared error.
    """

    encoder: Encoder
    stack: Stack
    head: Dense
    variance_head: Dense | None
    columns: int = eqx.field(static=True)  # the number of discrete actions, or 1
    takes_action: bool = eqx.field(static=True)

    def __init__(
        self,
        rng: np.random.Generator,
        encoder: Encoder,
        hidden: Sequence[int],
        num_returns: int,
        actions: Actions,
        *,
        predicts_variance: bool = False,
    ) -> None:
        self.encoder = encoder
        self.columns = max(actions.choices, default=1)
        self.takes_action = actions.continuous > 0
        self.stack = Stack(rng, (encoder.size + actions.continuous, *hidden), "relu", layer_norm=True)
        outputs = self.columns * num_returns
        self.head = Dense(rng, self.stack.size, outputs, gain=0.0)
        self.variance_head = Dense(rng, self.stack.size, outputs, gain=0.0) if predicts_variance else None

    def __call__(self, observation: Observation, action: Array | None = None) -> Float[Array, "*batch action column"]:
        values, _ = self.with_log_variance(observation, action)
        return values

    def with_log_variance(self, observation: Observation, action: Array | None) -> tuple[Array, Array | None]:
        inputs = self.encoder(observation)
        if action is not None:
            inputs = jnp.concatenate([inputs, action], -1)
        features = self.stack(inputs)
        shape = (*features.shape[:-1], self.columns, -1)
        log_variance = self.variance_head(features).reshape(shape) if self.variance_head else None
        return self.head(features).reshape(shape), log_variance
