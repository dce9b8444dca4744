"""The settings that shape the networks.

Another kind of network is a subclass with its own `name`, which overrides `torso`, `input_stages` or `output_stages`.
"""

import functools
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

import equinox as eqx
import jax
import numpy as np

from tether.errors import TetherError, did_you_mean
from tether.policy.guard import ShowGuard, Watch
from tether.policy.history import History
from tether.policy.linear_law import Correction, LinearLaw
from tether.policy.networks.encoders import Encoder
from tether.policy.networks.layered import Layered
from tether.policy.networks.layers import Recurrent, Stack
from tether.policy.networks.torso import Torso
from tether.policy.pipeline import Stage
from tether.settings import Formula, Pairs, Setting, Sizes, record
from tether.spaces import Entries, Spaces

MAX_HISTORY = 256
_DEFAULT_HIDDEN = (64, 64)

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
_HIDDEN = Setting(
    "Hidden layers' sizes; none means two layers of 64, or no hidden layer for cma-es", 1, 8192, sizes="weights"
)
_HISTORY = Setting(
    "Earlier observations and actions that the policy sees; none means enough for the plant's delay, or 0 without one",
    low=0,
    high=MAX_HISTORY,
    sizes="weights",
)
Track = Annotated[Pairs | Mapping[str, Any], Setting("A measurement and its set-point, such as obs[1]=obs[0]")]
_LINEAR = Setting(
    "Whether a linear law moves the actuators, and the network only corrects it; "
    "none means yes with track, or if it can copy a starting controller that has state"
)
_FEEDBACK = Setting("Further observations that the linear law reads, such as obs[4]; none means all that add anything")
_START_POSITION = Setting(
    "Where each actuator is when the linear law starts, as a number or an observation such as obs[3]; none finds it"
)
_GUARD = Setting("The condition on which a guard hands control to its fallback, such as obs[1]>326")
_GUARD_UNTIL = Setting("The condition on which the policy gets control back; none is as soon as the guard's is false")
_FALLBACK = Setting("The guard's fallback: a constant action, an expression, or a controller such as file.py:Name")


@record
class Network:
    """The shape of the actor, and of the critic of an on-policy algorithm. Pass it as `train(..., network=)`.

    Args:
        hidden: The sizes of the hidden layers. The default is two layers of 64, or none for `CMAES`.
        activation: "tanh", "relu", "elu" or "silu".
        shared: Whether the critic reads the actor's hidden layers, and has none of its own.
        memory: The size of a recurrent layer, for an observation that does not show the whole state. None has none.
        unroll: The most steps that a gradient travels back through the memory.
        initial_spread: The initial standard deviation of continuous actions, as a share of half their range.
        normalise_observations: Whether to standardise observations by their running statistics.
        critic_only: The keys of a Dict observation that only the critic sees, such as values that no sensor measures.
        encoder: Your own Equinox module, which turns one observation into a vector.
        history: How many earlier observations and actions the policy sees. By default, that is enough for the plant's
            dead time or lag, and 0 if the observation hides neither.
        track: Each measurement with its set-point. This is usually given to `train` instead.
        linear: Whether a linear law with integral action moves the actuators, so that the network only corrects it. By
            default it does with `track`, or if it can copy a starting controller that has state.
        feedback: The observations that the linear law reads beside those of `track`, such as `["obs[4]"]`. By default
            it reads every entry that does not follow from the others.
        start_position: Where each actuator is when the linear law starts, as a number or an observation such as
            `"obs[3]"`. By default Tether finds it.
        guard: The `when` of a `tether.Guard`. This and the next two are usually given to `train` as `guard` instead.
        guard_until: Its `until`.
        fallback: Its fallback, if that is a constant action or an expression.

    Raises:
        TetherError: If a setting is unknown, or outside its range.
    """

    name: ClassVar[str] = "layered"

    hidden: Annotated[tuple[int, ...] | list[int] | None, _HIDDEN] = None
    activation: Annotated[Literal["tanh", "relu", "elu", "silu"], Setting("Activation of the hidden layers")] = "tanh"
    shared: Annotated[bool, Setting("The critic reads the actor's hidden layers and has none of its own")] = False
    memory: Annotated[int | None, Setting("Size of a recurrent layer", 1, 4096, sizes="weights")] = None
    unroll: Annotated[int, Setting("Most steps that a gradient travels back through memory", low=1, high=4096)] = 32
    initial_spread: Annotated[float | None, _INITIAL_STD] = None
    normalise_observations: Annotated[bool, Setting("Standardise observations by running statistics")] = True
    critic_only: Annotated[tuple[str, ...] | list[str], Setting("Observation keys that only the critic sees")] = ()
    encoder: Annotated[object | None, _ENCODER] = None
    history: Annotated[int | None, _HISTORY] = None
    track: Track = ()
    linear: Annotated[bool | None, _LINEAR] = None
    feedback: Annotated[tuple[Formula, ...] | list[str] | None, _FEEDBACK] = None
    start_position: Annotated[tuple[Formula, ...] | list[str | float] | str | float | None, _START_POSITION] = None
    guard: Annotated[Formula | str | None, _GUARD] = None
    guard_until: Annotated[Formula | str | None, _GUARD_UNTIL] = None
    fallback: Annotated[Formula | str | None, _FALLBACK] = None

    def __post_init__(self) -> None:
        if (self.guard_until or self.fallback) and not self.guard:
            raise TetherError('a guard needs the condition on which it acts, as in --guard "obs[1] > 326".')
        if self.shared and self.critic_only:
            raise TetherError("critic_only needs a critic with layers of its own. Turn shared off.")

    @property
    def layers(self) -> tuple[int, ...]:
        """The sizes of the hidden layers, even if `hidden` was left as None."""
        return _DEFAULT_HIDDEN if self.hidden is None else tuple(self.hidden)

    @property
    def pairs(self) -> Pairs:
        """`track`, as the pairs in which it is kept."""
        return tuple(dict(self.track).items())

    def torso(self, rng: np.random.Generator, encoder: Encoder) -> Torso:
        """The hidden part of the actor or of an on-policy critic. It has memory if, and only if, `memory` is set."""
        stack = Stack(rng, (encoder.size, *self.layers), self.activation, layer_norm=False)
        memory = self.memory or 0
        recurrent = Recurrent(rng, stack.size, memory) if memory else None
        return Layered(stack.size + memory, memory, encoder, stack, recurrent)

    def input_stages(self, spaces: Spaces) -> tuple[Stage, ...]:
        """The stages of the controller that come before normalisation."""
        stages: list[Stage] = []
        # A linear law has a history of its own, so beside one only a network with hidden layers needs this stage.
        if self.history and (self.layers or not self.linear):
            stages.append(History.create(spaces, self.actor_leaves(spaces), self.history))
        if self.linear:
            # Without `track`, the error of each actuator is whatever the starting controller was found to integrate.
            loops = len(self.track) or spaces.actions.size
            further_signals = len(self.feedback or ())
            stages.append(LinearLaw.blank(self.entries(spaces), spaces.actions, loops, further_signals, self.history))
        if self.guard:
            watch = Watch.create(spaces, self.actor_leaves(spaces), self.guard, self.guard_until, self.fallback)
            stages = [watch, *stages, ShowGuard()]
        return tuple(stages)

    def output_stages(self, spaces: Spaces) -> tuple[Stage, ...]:
        """The stages of the controller that come after the network, and before scaling."""
        return (Correction(),) if self.linear else ()

    def input_spaces(self, spaces: Spaces) -> Spaces:
        """The environment's spaces, with the leaves that the input stages add for the network."""
        # Only the stages' shapes are needed, so no array of theirs is made.
        for stage in jax.eval_shape(functools.partial(self.input_stages, spaces)):
            if stage.added_inputs:
                spaces = spaces.with_added_leaf(stage.added_inputs)
        return spaces

    def entries(self, spaces: Spaces) -> Entries:
        """The real numbers of the observation that the actor sees."""
        return Entries.of(spaces, self.actor_leaves(spaces))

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
