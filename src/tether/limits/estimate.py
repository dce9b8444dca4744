"""Running estimates of what the current policy earns and spends. Here every limit is a ceiling."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from tether.rollout.record import Rollout

# How many finished episodes, and at least how many steps, the averages look back over.
_EPISODES, _STEPS = 16, 1024


def _blend(old: Array, new: Float[Array, "time copy signal"], share: Float[Array, "time copy"]) -> Array:
    """Written so that rounding cannot make a variance negative."""
    return jnp.maximum(1 - share.sum(), 0) * old + (share[..., None] * new).sum((0, 1))


class Estimate(NamedTuple):
    """Finished episodes are out of date, and long ones end rarely. So an episode's sum is taken to be the recent mean
    per step, which every batch refreshes, times the length of recent episodes.
    """

    steps: Array  # this and `episodes` are counts that fade
    rate: Float[Array, " signal"]
    step_variance: Float[Array, " signal"]
    episodes: Array
    finished_length: Array
    length: Array
    mean: Float[Array, " signal"]
    variance: Float[Array, " signal"]
    broken: Float[Array, " limit"]  # the share of episodes

    @staticmethod
    def empty(rewards_and_costs: int) -> "Estimate":
        zero, zeros = jnp.float32(0), jnp.zeros(rewards_and_costs, jnp.float32)
        return Estimate(zero, zeros, zeros, zero, zero, zero + 1, zeros, zeros, zeros[1:])

    @property
    def known(self) -> Array:
        """Until an episode has ended, `length` is only how long they have lasted so far."""
        return self.episodes > 0

    def updated(
        self, rollout: Rollout, counted: Bool[Array, "time copy"], broken: Bool[Array, "time copy limit"], due: Array
    ) -> "Estimate":
        """`due` is what each step adds to an episode's allowance. `variance` is that of the sum less the allowance."""
        ended, (time, num_envs) = rollout.ended & counted, rollout.episode_step.shape
        episodes = self.episodes * jnp.exp(-ended.sum() / _EPISODES) + ended.sum()
        share = ended / jnp.maximum(episodes, 1)
        finished_length = self.finished_length + (share * (rollout.episode_step - self.finished_length)).sum()
        mean = _blend(self.mean, rollout.totals, share)
        moved = self.mean - mean - due * (self.finished_length - finished_length)
        apart = rollout.totals - mean - due * (rollout.episode_step[..., None] - finished_length)
        variance = _blend(self.variance + moved**2, apart**2, share)
        # Episodes in progress are the first to show that they have grown longer, unless they are not counted.
        episode_step, own_age = (
            rollout.episode_step[-1].mean(),
            (counted * rollout.episode_step)[-1].sum() / jnp.maximum(counted[-1].sum(), 1),
        )
        length = jnp.maximum(finished_length, jnp.where(episodes > 0, jnp.minimum(episode_step, own_age), episode_step))
        # Copies start together, so a short batch sees one phase of the episode. Look back over half of one.
        refreshed = jnp.minimum(jnp.where(episodes > 0, 2 * time / length, 1), min(1, time * num_envs / _STEPS))
        steps = self.steps * (1 - refreshed * counted.any()) + counted.sum()
        step_share = counted / jnp.maximum(steps, 1)
        rate = _blend(self.rate, rollout.rewards_and_costs, step_share)
        step_variance = _blend(
            self.step_variance + (self.rate - rate) ** 2, (rollout.rewards_and_costs - rate) ** 2, step_share
        )
        breaches = _blend(self.broken, broken, share)
        return Estimate(steps, rate, step_variance, episodes, finished_length, length, mean, variance, breaches)


class Extent(NamedTuple):
    """The extremes of all that a run has seen. They tell what kind of cost each is, and where its zero really lies."""

    lowest: Float[Array, " limit"]  # of any step
    highest: Float[Array, " limit"]
    lowest_last: Float[Array, " limit"]  # of an episode's last step
    highest_sum: Float[Array, " limit"]
    binary: Bool[Array, " limit"]  # every episode's sum was 0 or 1
    shortest: Array  # of the episodes that terminated
    longest: Array

    @staticmethod
    def empty(limits: int) -> "Extent":
        far = jnp.full(limits, jnp.inf, jnp.float32)
        return Extent(far, -far, far, -far, jnp.ones(limits, bool), jnp.float32(jnp.inf), jnp.float32(0))

    @property
    def even(self) -> Array:
        """Whether no policy seems able to end an episode early, so that a constant on every step changes nothing."""
        return self.shortest >= self.longest

    def updated(self, rollout: Rollout) -> "Extent":
        costs, sums, ended = rollout.rewards_and_costs[..., 1:], rollout.totals[..., 1:], rollout.ended[..., None]
        return Extent(
            jnp.minimum(self.lowest, costs.min((0, 1))),
            jnp.maximum(self.highest, costs.max((0, 1))),
            jnp.minimum(self.lowest_last, jnp.where(ended, costs, jnp.inf).min((0, 1))),
            jnp.maximum(self.highest_sum, jnp.where(ended, sums, -jnp.inf).max((0, 1))),
            self.binary & ((sums == 0) | (sums == 1)).all((0, 1)),
            jnp.minimum(self.shortest, jnp.where(rollout.terminated, rollout.episode_step, jnp.inf).min()),
            jnp.maximum(self.longest, rollout.episode_step.max()),
        )
