"""The settings that shape the networks. Another kind of network is a subclass with its own `name` and `torso`."""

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

_ENCODER = "Your own module, from one observation to a vector"
_SPREAD = (
    "First standard deviation of continuous actions, as a share of half their range; "
    "none is 1/sqrt(entries), from 0.1 to 0.6"
)


def _usual_spread(sizes: Sizes, _: "Network") -> float:
    """The noise of all entries together is at most 1 long: a robot with many joints cannot stand under more."""
    return round(min(0.6, max(0.1, max(1, sizes.spaces.actions.continuous) ** -0.5)), 2)


@record
class Network:
    """The shape of the actor and the critic."""

    name: ClassVar[str] = "layered"

    hidden: Annotated[tuple[int, ...] | list[int], Setting("Hidden layers' sizes", 1, 8192, sizes="weights")] = (64, 64)
    activation: Annotated[Literal["tanh", "relu", "elu", "silu"], Setting("Activation of the hidden layers")] = "tanh"
    shared: Annotated[bool, Setting("The critic reads the actor's hidden layers and has none of its own")] = False
    memory: Annotated[int | None, Setting("Size of a recurrent layer", 1, 4096, sizes="weights")] = None
    unroll: Annotated[int, Setting("Most steps that a gradient travels back through memory", low=1, high=4096)] = 32
    initial_spread: Annotated[float | None, Setting(_SPREAD, low=0.01, high=1.5, automatic=_usual_spread)] = None
    normalise_observations: Annotated[bool, Setting("Scale observations by what they have been so far")] = True
    critic_only: Annotated[tuple[str, ...] | list[str], Setting("Observation keys that only the critic sees")] = ()
    encoder: Annotated[object | None, Setting(_ENCODER, accepts=lambda x: isinstance(x, eqx.Module))] = None

    def __post_init__(self) -> None:
        if self.shared and self.critic_only:
            raise TetherError("critic_only needs a critic with layers of its own. Turn shared off.")

    def torso(self, rng: np.random.Generator, encoder: Encoder) -> Torso:
        """The hidden part of the actor or of an on-policy critic. It has memory if, and only if, `memory` is set."""
        stack, memory = Stack(rng, (encoder.size, *self.hidden), self.activation, layer_norm=False), self.memory or 0
        recurrent = Recurrent(rng, stack.size, memory) if memory else None
        return Layered(stack.size + memory, memory, encoder, stack, recurrent)

    def input_stages(self, spaces: Spaces) -> tuple[Stage, ...]:
        """The stages of the controller that come before normalisation."""
        return ()

    def output_stages(self, spaces: Spaces) -> tuple[Stage, ...]:
        """The stages of the controller that come after the network, and before scaling."""
        return ()

    def encoding(self, rng: np.random.Generator, spaces: Spaces, *, for_critic: bool) -> Encoder:
        return Encoder(rng, spaces.observation, self.actor_leaves(spaces), self.encoder, whole=for_critic)

    def actor_leaves(self, spaces: Spaces) -> tuple[int, ...]:
        """Which leaves of the observation the actor sees."""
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
