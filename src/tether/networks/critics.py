"""Networks that predict returns, with one output for each signal."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tether.networks.encoders import Encoder
from tether.networks.layers import Dense, Stack
from tether.networks.network import Network
from tether.networks.torso import Torso
from tether.spaces import Observation, Spaces


class StateCritic(eqx.Module):
    """The on-policy critic. When networks are shared it has no torso, and its head reads the actor's."""

    torso: Torso | None
    head: Dense

    def __init__(self, rng: np.random.Generator, spaces: Spaces, network: Network, signals: int, shared: Torso) -> None:
        self.torso = None if network.shared else Torso(rng, spaces, network, for_critic=True)
        # It starts at zero, so the first advantages hold rewards alone, whatever their scale.
        self.head = Dense(rng, (self.torso or shared).size, signals, 0.0)


class ReplayCritic(eqx.Module):
    """A critic with layer norm, which keeps bootstrapped values from running away.

    It takes `action_inputs` continuous actions beside the observation, and gives `columns` values of each signal:
    one for V or for Q of that action, or one for each discrete action.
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
        *,
        hidden: tuple[int, ...],
        signals: int,
        action_inputs: int = 0,
        columns: int = 1,
    ) -> None:
        self.encoder = Encoder(rng, spaces, network, for_critic=True)
        self.stack = Stack(rng, (self.encoder.size + action_inputs, *hidden), "relu", layer_norm=True)
        self.head = Dense(rng, self.stack.size, columns * signals, 0.0)
        self.columns = columns

    def __call__(self, observation: Observation, action: Array | None = None) -> Float[Array, "*batch column signal"]:
        features = self.encoder(observation)
        features = features if action is None else jnp.concatenate([features, action], -1)
        return self.head(self.stack(features)).reshape(*features.shape[:-1], self.columns, -1)
