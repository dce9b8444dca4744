"""The stage that shows the network its earlier observations and actions."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tether.errors import TetherError
from tether.policy.pipeline import ControlStep, Memory, Stage
from tether.spaces import Actions, Leaf, Observation, Spaces


def shifted(line: Array, newest: Array) -> Array:
    """A delay line with `newest` at its front, and without as many of its oldest numbers."""
    return jnp.concatenate([newest, line], -1)[..., : line.shape[-1]]


class History(Stage):
    """Adds the observation's latest `length` changes, and the latest `length` applied actions, to the network's input.

    With the observation itself, its changes give the earlier observations. They are shown in place of those because
    neighbouring observations are nearly equal, and a network is slow to learn from their small differences.
    Before an episode's first step, the observation counts as unchanging and the actions as zero.

    The memory holds a flag that is 1 after the first step, then the last observation, the changes and the actions.
    """

    leaves: tuple[Leaf | None, ...] = eqx.field(static=True)  # with None for those that only a critic sees
    actions: Actions = eqx.field(static=True)
    length: int = eqx.field(static=True)

    @staticmethod
    def create(spaces: Spaces, visible: tuple[int, ...], length: int) -> "History":
        leaves = tuple(leaf if index in visible else None for index, leaf in enumerate(spaces.observation))
        if any(leaf and leaf.kind == "image" for leaf in leaves):
            raise TetherError("history does not take images. Stack their frames in the environment, or use memory.")
        return History(leaves, spaces.actions, length)

    @property
    def _observation_size(self) -> int:
        return sum(sum(leaf.choices) if leaf.kind == "choice" else leaf.size for leaf in self.leaves if leaf)

    @property
    def _actions_size(self) -> int:
        return self.length * (self.actions.continuous + sum(self.actions.choices))

    @property
    def added_inputs(self) -> int:
        return self.length * self._observation_size + self._actions_size

    @property
    def memory_size(self) -> int:
        return 1 + self._observation_size + self.added_inputs

    def __call__(self, step: ControlStep, memory: Memory) -> tuple[ControlStep, Memory]:
        ends = [1, 1 + self._observation_size, self.memory_size - self._actions_size]
        has_started, last_observation, changes, actions = jnp.split(memory, ends, -1)
        observation = self._encoded_observation(step.observation)
        changes = shifted(changes, has_started * (observation - last_observation))
        network_input = step.network_input.with_added_part(jnp.concatenate([changes, actions], -1))
        next_memory = jnp.concatenate([jnp.ones_like(has_started), observation, changes, actions], -1)
        return step._replace(network_input=network_input), next_memory

    def record(self, step: ControlStep, memory: Memory) -> Memory:
        rest, actions = jnp.split(memory, [self.memory_size - self._actions_size], -1)
        applied = self._encoded_action(self.actions.clipped(step.applied_action))
        return jnp.concatenate([rest, shifted(actions, applied)], -1)

    def overridden(self, memory: Memory, applied_action: Array) -> Memory:
        start = self.memory_size - self._actions_size
        applied = self._encoded_action(applied_action)
        return jnp.concatenate([memory[..., :start], applied, memory[..., start + applied.shape[-1] :]], -1)

    def _encoded_observation(self, observation: Observation) -> Array:
        """One vector, in which a discrete value is a one-hot code."""
        pieces = []
        for leaf, part in zip(self.leaves, observation.parts, strict=True):
            if leaf is None:
                continue
            flat = part.reshape(*part.shape[: part.ndim - len(leaf.shape)], leaf.size)
            pieces.append(_one_hot(flat, leaf.choices, leaf.codes) if leaf.kind == "choice" else flat)
        return jnp.concatenate(pieces, -1)

    def _encoded_action(self, action: Array) -> Array:
        continuous, chosen = jnp.split(action, [self.actions.continuous], -1)
        if not self.actions.choices:
            return continuous
        codes = np.concatenate([np.arange(count, dtype=np.float32) for count in self.actions.choices])
        return jnp.concatenate([continuous, _one_hot(chosen, self.actions.choices, codes)], -1)


def _one_hot(values: Array, counts: tuple[int, ...], codes: np.ndarray) -> Array:
    """`counts` has the number of possible values of each entry, and `codes` has all those values in a row."""
    repeated = values[..., np.repeat(np.arange(len(counts)), counts)]
    return (repeated == codes).astype(jnp.float32)
