"""A running estimate of what the current policy earns and spends in an episode."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from tether.experience.rollout import Rollout

# How many finished episodes, and at least how many steps, the averages look back over.
_EPISODES, _STEPS = 16, 1024


class Estimate(NamedTuple):
    """Finished episodes are out of date, and long ones end rarely. So an episode's sum is taken to be the recent mean
    per step, which every batch refreshes, times the length of recent episodes.
    """

    steps: Array  # this and `episodes` are counts that fade
    rate: Float[Array, " signal"]
    episodes: Array
    finished_length: Array
    length: Array
    mean: Float[Array, " signal"]
    variance: Float[Array, " signal"]

    @staticmethod
    def of_nothing(signals: int) -> "Estimate":
        zero, zeros = jnp.float32(0), jnp.zeros(signals, jnp.float32)
        return Estimate(zero, zeros, zero, zero, zero + 1, zeros, zeros)

    @property
    def known(self) -> Array:
        """Until an episode has ended, `length` is only how long they have lasted so far."""
        return self.episodes > 0

    @property
    def per_episode(self) -> Float[Array, " signal"]:
        return self.rate * self.length

    def seeing(self, rollout: Rollout) -> "Estimate":
        ended, (time, copies) = rollout.ended, rollout.age.shape
        count = ended.sum()
        episodes = self.episodes * jnp.exp(-count / _EPISODES) + count
        share = ended / jnp.maximum(episodes, 1)
        kept = 1 - count / jnp.maximum(episodes, 1)
        finished_length = kept * self.finished_length + (share * rollout.age).sum()
        mean = kept * self.mean + (share[..., None] * rollout.totals).sum((0, 1))
        variance = kept * (self.variance + (self.mean - mean) ** 2)
        variance += (share[..., None] * (rollout.totals - mean) ** 2).sum((0, 1))
        length = jnp.maximum(finished_length, rollout.age[-1].mean())
        # Copies start together, so a short batch sees one phase of the episode. Look back over half of one.
        refreshed = jnp.minimum(2 * time / length, min(1, time * copies / _STEPS))
        steps = self.steps * (1 - refreshed) + time * copies
        rate = self.rate + time * copies / steps * (rollout.signals.mean((0, 1)) - self.rate)
        return Estimate(steps, rate, episodes, finished_length, length, mean, variance)
