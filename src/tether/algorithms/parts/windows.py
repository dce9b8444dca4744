"""The episodes that ModelGradient has under way, which it advances by a window of steps in each update.

Each row of a batch holds one episode. The first rows replay the worst episodes that tests of the policy have found.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from tether.plants.compiled import Packing, double_precision
from tether.plants.episode import Draws
from tether.policy.controller import Controller
from tether.rollout.closed_loop import ClosedLoop, LoopState


class Chance(NamedTuple):
    """The random numbers of one window."""

    shares: Float[Any, "batch share"]  # for the rows that begin an episode
    sensor_noise: Float[Any, "time batch observed"]  # the first is for those rows' first observations
    action_noise: Float[Any, "time batch input"]

    @staticmethod
    def drawn(rng: np.random.Generator, loop: ClosedLoop, window: int, batch: int) -> "Chance":
        shares, noise = loop.random_draws(rng, batch, window)
        action_noise = rng.standard_normal((window, batch, len(loop.definition.inputs)), np.float32)
        return Chance(loop.training_shares(rng, shares), noise.swapaxes(0, 1), action_noise)


class Row(NamedTuple):
    loop: LoopState
    memory: Any  # the controller's
    sums: Any  # of each limit's cost so far

    @staticmethod
    def ended(loop: ClosedLoop, controller: Controller) -> "Row":
        shares, noise = loop.random_draws(np.random.default_rng(0), 1, 0)
        with double_precision():
            shapes = jax.eval_shape(loop.begin, shares[0], noise[0, 0])
        state = jax.tree.map(lambda array: np.zeros(array.shape), shapes)._replace(has_ended=np.ones(()))
        return Row(state, controller.initial_memory(), np.zeros(len(loop.costs)))

    @property
    def features(self) -> tuple[Any, ...]:
        """What the value of its state is taken to depend on."""
        episode = self.loop.episode
        return self.loop.values, episode.positions[..., 1:, :], episode.input_delays, self.sums

    @property
    def carried(self) -> tuple[Any, ...]:
        """All through which an earlier action can affect a later reward."""
        episode = self.loop.episode
        of_plant = (episode.state, episode.action, episode.positions, episode.samples)
        return *of_plant, self.loop.observation, self.memory, self.sums

    def with_carried(self, carried: tuple[Any, ...]) -> "Row":
        state, action, positions, samples, observation, memory, sums = carried
        episode = self.loop.episode._replace(state=state, action=action, positions=positions, samples=samples)
        return Row(self.loop._replace(episode=episode, observation=observation), memory, sums)


def packed(rows: Any) -> Float[Array, "batch size"]:
    """A tree of arrays as one vector for each row."""
    return jax.vmap(lambda row: Packing.pack(row, jnp))(rows)


def begin_window(
    loop: ClosedLoop, rows: Row, worst: Draws, chance: Chance, restarts: Bool[Array, " batch"]
) -> tuple[Row, Float[Array, "time batch observed"]]:
    """Start a new episode where one has ended, or `restarts` is set. Also give the sensors' noise after each step."""
    replayed = len(worst.shares)
    restarts |= rows.loop.has_ended > 0
    first_steps = jnp.where(restarts, 0, rows.loop.episode.step).astype(int)[:replayed]
    times = jnp.minimum(first_steps + np.arange(len(chance.sensor_noise))[:, None], loop.steps)
    noise = jnp.concatenate([worst.noise[np.arange(replayed), times], chance.sensor_noise[:, replayed:]], 1)
    shares = jnp.concatenate([worst.shares, chance.shares[replayed:]])

    def begin(row: Row, restart: Array, shares: Array, noise: Array) -> Row:
        new_row = Row(loop.begin(shares, noise), jnp.zeros_like(row.memory), jnp.zeros_like(row.sums))
        return jax.tree.map(lambda new, old: jnp.where(restart, new, old), new_row, row)

    return jax.vmap(begin)(rows, restarts, shares, noise[0]), noise[1:]
