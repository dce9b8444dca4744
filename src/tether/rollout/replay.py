"""A replay buffer of fixed size. Each copy has a ring of its own, so an episode's steps lie one after another."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tether.rollout.record import PerEnv, Rollout, take
from tether.spaces import Observation, Spaces


class Transitions(NamedTuple):
    observation: Observation
    action: Float[Array, "*batch entry"]
    log_prob: Float[Array, "*batch"]  # with which the action was really chosen, exploration included
    rewards_and_costs: Float[Array, "*batch signal"]
    terminated: Bool[Array, "*batch"]
    next_observation: Observation
    episode_step: Int[Array, "*batch"]

    @staticmethod
    def of(rollout: Rollout, log_prob: Any) -> "Transitions":
        kept = {name: array for name, array in rollout._asdict().items() if name in Transitions._fields}
        return Transitions(**kept | {"log_prob": log_prob})


class Indices(NamedTuple):
    row: Int[Array, "*batch"]
    copy: Int[Array, "*#batch"]


class Window(NamedTuple):
    """Runs of consecutive steps. `valid` ends at an episode's end, at a gap in it, and at the newest step."""

    places: Indices
    valid: Bool[Array, "step *batch"]


class Returns(NamedTuple):
    """An n-step target is `rewards_and_costs + discount * value(next_observation)`."""

    rewards_and_costs: Float[Array, "*batch signal"]
    discount: Float[Array, "*batch"]
    next_observation: Observation


def rows_for(capacity: int, num_envs: int, rollout: int) -> int:
    """A whole number of rollouts, so that none is split by the end of the ring."""
    return max(1, capacity // (num_envs * rollout)) * rollout


class Buffer(NamedTuple):
    """Inside a compiled update whose state is donated, `add` writes in place.

    Rows beyond the `filled` ones may hold anything, NaN included, so no `Indices` lie there.
    """

    store: PerEnv
    cursor: Array
    filled: Array

    @staticmethod
    def create(spaces: Spaces, rewards_and_costs: int, rows: int, num_envs: int) -> "Buffer":
        """The store is only described. Whoever places the state on devices allocates each one's share."""
        shape = rows, num_envs
        store = Transitions.of(
            Rollout.described(spaces, rewards_and_costs, 0, shape), jax.ShapeDtypeStruct(shape, jnp.float32)
        )
        return Buffer(PerEnv(store), jnp.int32(0), jnp.int32(0))

    @property
    def shape(self) -> tuple[int, int]:
        return self.store.value.episode_step.shape

    @property
    def size(self) -> Array:
        return self.filled * self.shape[1]

    @property
    def fill(self) -> Array:
        return self.filled / self.shape[0]

    def add(self, rollout: Rollout, log_prob: Array) -> "Buffer":
        new = Transitions.of(rollout, log_prob)
        store = jax.tree.map(
            lambda old, rows: jax.lax.dynamic_update_slice_in_dim(old, rows, self.cursor, 0), self.store.value, new
        )
        rows, added = self.shape[0], len(rollout.episode_step)
        return Buffer(PerEnv(store), (self.cursor + added) % rows, jnp.minimum(self.filled + added, rows))

    def uniform(self, key: Array, shape: tuple[int, ...]) -> Indices:
        return self._back(jax.random.randint(key, shape, 0, jnp.maximum(self.size, 1)))

    def favouring_new(self, key: Array, shape: tuple[int, ...], recency: Array | float) -> Indices:
        """Drawn from all steps, but half of them from the newest 2^-recency of the buffer. A `recency` of 1 is even."""
        ago = (jax.random.uniform(key, shape) ** recency * self.size).astype(int)
        return self._back(jnp.minimum(ago, self.size - 1))

    def recent(self, count: int) -> Indices:
        """The newest `count` steps. While there are fewer, they repeat."""
        return self._back(jnp.arange(count) % jnp.maximum(self.size, 1))

    def _back(self, ago: Array) -> Indices:
        rows, num_envs = self.shape
        return Indices((self.cursor - 1 - ago // num_envs) % rows, ago % num_envs)

    def at(self, places: Indices) -> Transitions:
        return take(self.store.value, tuple(places))

    def window(self, first: Indices, steps: int) -> Window:
        ahead = jnp.arange(steps).reshape(-1, *[1] * first.row.ndim)
        places = Indices(jnp.minimum((first.row + ahead) % self.shape[0], self.filled - 1), first.copy[None])
        episode_step = self.store.value.episode_step[tuple(places)]
        follows = (episode_step == episode_step[0] + ahead) & (ahead <= (self.cursor - 1 - first.row) % self.shape[0])
        return Window(places, jnp.cumsum(~follows, 0) == 0)

    def returns(
        self, first: Indices, steps: int, gamma: float, baseline: Array | float = 0.0, only: Array | float = jnp.inf
    ) -> Returns:
        """Of up to so many `steps`. `only` shortens them further, and may be decided within compiled code."""
        window, ahead = self.window(first, steps), jnp.arange(steps).reshape(-1, *[1] * first.row.ndim)
        summed = window.valid & (ahead < only)
        weights, length = jnp.where(summed, gamma**ahead, 0), summed.sum(0)
        last = self.at(Indices((first.row + length - 1) % self.shape[0], first.copy))
        rewards_and_costs = (
            weights[..., None] * (self.store.value.rewards_and_costs[tuple(window.places)] - baseline)
        ).sum(0)
        return Returns(rewards_and_costs, jnp.where(last.terminated, 0, gamma**length), last.next_observation)


def is_buffer(node: Any) -> bool:
    return isinstance(node, Buffer)
