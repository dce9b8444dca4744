"""The settings that shape the networks.

Another kind of network is a subclass with its own `name`, which overrides `torso`, `input_stages` or `output_stages`.
"""

from typing import Annotated, ClassVar, Literal

import equinox as eqx
import numpy as np

from tether.errors import TetherError, did_you_mean
from tether.policy.networks.encoders import Encoder
from tether.policy.networks.layered import Layered
from tether.policy.networks.layers import Recurrent, Stack
from tether.policy.networks.torso import Torso
from tether.policy.pipeline import Stage
from tether.settings import Setting, Sizes, record
from tether.spaces import Spaces

_ENCODER = Setting(
    "Your own Equinox module, which turns one observation into a vector",
    accepts=lambda value: isinstance(value, eqx.Module),
)


def _default_initial_std(sizes: Sizes, _: "Network") -> float:
    """The noise of all entries together has a length of at most 1, since a robot with many joints falls under more."""
    entries = max(1, sizes.spaces.actions.continuous)
    return round(min(0.6, max(0.1, entries**-0.5)), 2)


_INITIAL_STD = Setting(
    "Initial standard deviation of continuous actions, as a share of half their range; "
    "none is 1/sqrt(number of actions), kept between 0.1 and 0.6",
    low=0.01,
    high=1.5,
    automatic=_default_initial_std,
)


@record
class Network:
    """The shape of the actor, and of the critic of an on-policy algorithm. Pass it as `train(..., network=)`.

    Args:
        hidden: The sizes of the hidden layers.
        activation: "tanh", "relu", "elu" or "silu".
        shared: Whether the critic reads the actor's hidden layers, and has none of its own.
        memory: The size of a recurrent layer, for an observation that does not show the whole state. None has none.
        unroll: The most steps that a gradient travels back through the memory.
        initial_spread: The initial standard deviation of continuous actions, as a share of half their range.
        normalise_observations: Whether to standardise observations by their running statistics.
        critic_only: The keys of a Dict observation that only the critic sees, such as values that no sensor measures.
        encoder: Your own Equinox module, which turns one observation into a vector.

    Raises:
        TetherError: If a setting is unknown, or outside its range.
    """

    name: ClassVar[str] = "layered"

    hidden: Annotated[tuple[int, ...] | list[int], Setting("Hidden layers' sizes", 1, 8192, sizes="weights")] = (64, 64)
    activation: Annotated[Literal["tanh", "relu", "elu", "silu"], Setting("Activation of the hidden layers")] = "tanh"
    shared: Annotated[bool, Setting("The critic reads the actor's hidden layers and has none of its own")] = False
    memory: Annotated[int | None, Setting("Size of a recurrent layer", 1, 4096, sizes="weights")] = None
    unroll: Annotated[int, Setting("Most steps that a gradient travels back through memory", low=1, high=4096)] = 32
    initial_spread: Annotated[float | None, _INITIAL_STD] = None
    normalise_observations: Annotated[bool, Setting("Standardise observations by running statistics")] = True
    critic_only: Annotated[tuple[str, ...] | list[str], Setting("Observation keys that only the critic sees")] = ()
    encoder: Annotated[object | None, _ENCODER] = None

    def __post_init__(self) -> None:
        if self.shared and self.critic_only:
            raise TetherError("critic_only needs a critic with layers of its own. Turn shared off.")

    def torso(self, rng: np.random.Generator, encoder: Encoder) -> Torso:
        """The hidden part of the actor or of an on-policy critic. It has memory if, and only if, `memory` is set."""
        stack = Stack(rng, (encoder.size, *self.hidden), self.activation, layer_norm=False)
        memory = self.memory or 0
        recurrent = Recurrent(rng, stack.size, memory) if memory else None
        return Layered(stack.size + memory, memory, encoder, stack, recurrent)

    def input_stages(self, spaces: Spaces) -> tuple[Stage, ...]:
        """The stages of the controller that come before normalisation."""
        return ()

    def output_stages(self, spaces: Spaces) -> tuple[Stage, ...]:
        """The stages of the controller that come after the network, and before scaling."""
        return ()

    def encoding(self, rng: np.random.Generator, spaces: Spaces, *, for_critic: bool) -> Encoder:
        return Encoder(rng, spaces.observation, self.actor_leaves(spaces), self.encoder, for_critic)

    def actor_leaves(self, spaces: Spaces) -> tuple[int, ...]:
        """The indices of the observation's leaves that the actor sees."""
        keys = [leaf.key for leaf in spaces.observation]
        known = sorted({key for key in keys if key is not None})
        for key in self.critic_only:
            if key not in known:
                has = f"Its keys are: {', '.join(known)}." if known else "It is not a Dict."
                raise TetherError(
                    f"critic_only names {key!r}, which the observation lacks. {has}{did_you_mean(key, known)}"
                )
        seen = tuple(index for index, key in enumerate(keys) if key not in self.critic_only)
        if not seen:
            raise TetherError("critic_only names every key of the observation. Leave the actor something to see.")
        return seen


NETWORKS: dict[str, type[Network]] = {network.name: network for network in (Network,)}
