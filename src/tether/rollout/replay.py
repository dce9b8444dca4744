"""A replay buffer of fixed size. Each environment has its own ring, so an episode's steps are consecutive."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from tether.rollout.record import PerEnv, Rollout, take
from tether.spaces import Observation, Spaces


class Transitions(NamedTuple):
    """The fields of a `Rollout` that replay needs."""

    observation: Observation
    action: Float[Array, "*batch entry"]
    log_prob: Float[Array, "*batch"]
    rewards_and_costs: Float[Array, "*batch column"]  # the reward, then each limit's cost
    terminated: Bool[Array, "*batch"]
    next_observation: Observation
    episode_step: Int[Array, "*batch"]

    @staticmethod
    def of(rollout: Rollout, log_prob: Any) -> "Transitions":
        fields = {name: getattr(rollout, name) for name in Transitions._fields}
        return Transitions(**fields)._replace(log_prob=log_prob)


class Indices(NamedTuple):
    row: Int[Array, "*batch"]
    env: Int[Array, "*#batch"]


class Window(NamedTuple):
    """Sequences of consecutive steps. Each stops being `valid` at its episode's end, a gap, or the newest step."""

    indices: Indices
    valid: Bool[Array, "step *batch"]


class Returns(NamedTuple):
    """The parts of an n-step target, which is `rewards_and_costs + discount * value(next_observation)`."""

    rewards_and_costs: Float[Array, "*batch column"]
    discount: Float[Array, "*batch"]
    next_observation: Observation


def rows_for(capacity: int, num_envs: int, rollout: int) -> int:
    """The rows that hold about `capacity` steps. They are whole rollouts, so that the ring's end splits none."""
    return max(1, capacity // (num_envs * rollout)) * rollout


class Buffer(NamedTuple):
    """Transitions with the axes `[row, env]`. The next rollout is written at the row `cursor`.

    Inside a compiled update whose state is donated, `add` writes in place.
    Rows beyond the `filled` ones may hold anything, even NaN, so no method gives indices there.
    """

    store: PerEnv  # its `value` is the `Transitions`
    cursor: Array
    filled: Array  # the number of rows in use

    @staticmethod
    def create(spaces: Spaces, num_returns: int, rows: int, num_envs: int) -> "Buffer":
        """An empty buffer, whose store has shapes alone. `Placement` allocates each device's share."""
        shapes = Rollout.described(spaces, num_returns, memory_size=0, shape=(rows, num_envs))
        return Buffer(PerEnv(Transitions.of(shapes, shapes.log_prob)), cursor=jnp.int32(0), filled=jnp.int32(0))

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
        def write(stored: Array, new: Array) -> Array:
            return jax.lax.dynamic_update_slice_in_dim(stored, new, self.cursor, 0)

        store = jax.tree.map(write, self.store.value, Transitions.of(rollout, log_prob))
        rows = self.shape[0]
        added = len(rollout.episode_step)
        return Buffer(PerEnv(store), cursor=(self.cursor + added) % rows, filled=jnp.minimum(self.filled + added, rows))

    def uniform(self, key: Array, shape: tuple[int, ...]) -> Indices:
        return self._by_age(jax.random.randint(key, shape, 0, jnp.maximum(self.size, 1)))

    def favouring_new(self, key: Array, shape: tuple[int, ...], recency: Array | float) -> Indices:
        """Draw half of the indices from the newest 2^-recency of the buffer. A `recency` of 1 is uniform."""
        age = (jax.random.uniform(key, shape) ** recency * self.size).astype(int)
        return self._by_age(jnp.minimum(age, self.size - 1))

    def recent(self, count: int) -> Indices:
        """The newest `count` steps. While the buffer has fewer, they repeat."""
        return self._by_age(jnp.arange(count) % jnp.maximum(self.size, 1))

    def at(self, indices: Indices) -> Transitions:
        return take(self.store.value, tuple(indices))

    def window(self, first: Indices, steps: int) -> Window:
        """The sequences of this many steps that begin at `first`."""
        rows = self.shape[0]
        offset = _offsets(first, steps)
        indices = Indices(jnp.minimum((first.row + offset) % rows, self.filled - 1), first.env[None])
        episode_step = self.store.value.episode_step[tuple(indices)]
        newer_rows = (self.cursor - 1 - first.row) % rows
        follows = (episode_step == episode_step[0] + offset) & (offset <= newer_rows)
        return Window(indices, valid=jnp.cumsum(~follows, 0) == 0)

    def returns(
        self,
        first: Indices,
        steps: int,
        gamma: Array | float,
        baseline: Array | float = 0.0,
        only: Array | float = jnp.inf,
    ) -> Returns:
        """The n-step returns of up to `steps` steps, less a `baseline` on each step.

        `only` is a further cap on the number of steps, which unlike `steps` may be computed within compiled code.
        """
        window = self.window(first, steps)
        offset = _offsets(first, steps)
        is_summed = window.valid & (offset < only)
        discounts = jnp.where(is_summed, gamma**offset, 0)
        length = is_summed.sum(0)
        last = self.at(Indices((first.row + length - 1) % self.shape[0], first.env))
        rewards_and_costs = self.store.value.rewards_and_costs[tuple(window.indices)] - baseline
        return Returns(
            rewards_and_costs=(discounts[..., None] * rewards_and_costs).sum(0),
            discount=jnp.where(last.terminated, 0, gamma**length),
            next_observation=last.next_observation,
        )

    def _by_age(self, age: Array) -> Indices:
        """The steps that have `age` newer steps in the buffer."""
        rows, num_envs = self.shape
        return Indices((self.cursor - 1 - age // num_envs) % rows, age % num_envs)


def _offsets(first: Indices, steps: int) -> Array:
    """0 to `steps - 1` on a new first axis."""
    return jnp.arange(steps).reshape(-1, *[1] * first.row.ndim)


def is_buffer(node: Any) -> bool:
    return isinstance(node, Buffer)
