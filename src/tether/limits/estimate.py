"""Running statistics of the reward and costs in training.

Every limit here is an upper bound, because the caller negates a cost that has a lower bound.
Along the axis `column`, the reward is at 0 and the cost of limit `i` is at `1 + i`.
A rollout's `totals` are each episode's sums so far, and its `episode_step` is each episode's length so far.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from tether.rollout.record import Rollout

# The averages over episodes look back over about this many finished episodes.
_EPISODE_WINDOW = 16
# The averages over steps look back over at least this many steps.
_MIN_STEP_WINDOW = 1024


def _moving_average(
    average: Float[Array, " column"], samples: Float[Array, "time env column"], weights: Float[Array, "time env"]
) -> Float[Array, " column"]:
    """Mix weighted samples into an average. The old weight is clipped, so rounding cannot make a variance negative."""
    return jnp.maximum(1 - weights.sum(), 0) * average + (weights[..., None] * samples).sum((0, 1))


class Estimate(NamedTuple):
    """Moving averages that estimate the current policy's return and costs.

    Finished episodes are out of date, and long episodes finish rarely. So the newest estimate of an episode's sum is
    `rate * length`: the recent mean per step, which every batch refreshes, times the length of recent episodes.
    """

    steps: Float[Array, ""]  # a decaying count of steps
    rate: Float[Array, " column"]  # the mean per step
    step_variance: Float[Array, " column"]
    episodes: Float[Array, ""]  # a decaying count of finished episodes
    finished_length: Float[Array, ""]  # the mean length of finished episodes
    length: Float[Array, ""]  # the same, or the mean length so far of the episodes in progress if that is more
    truncated: Float[Array, ""]  # the fraction of finished episodes that did not terminate, but ran out of time
    mean: Float[Array, " column"]  # of a finished episode's sum
    variance: Float[Array, " column"]  # of that sum; under a limit per step, of `sum - bound * length`
    # The fraction of finished episodes that broke the bound. Until one has finished, those in progress count instead.
    broken: Float[Array, " limit"]

    @staticmethod
    def empty(num_returns: int) -> "Estimate":
        zero = jnp.float32(0)
        zeros = jnp.zeros(num_returns, jnp.float32)
        return Estimate(
            steps=zero,
            rate=zeros,
            step_variance=zeros,
            episodes=zero,
            finished_length=zero,
            length=zero + 1,
            truncated=zero,
            mean=zeros,
            variance=zeros,
            broken=zeros[1:],
        )

    @property
    def known(self) -> Bool[Array, ""]:
        """Whether an episode has finished. Until then, `length` is only how long the episodes have lasted so far."""
        return self.episodes > 0

    def updated(
        self,
        rollout: Rollout,
        counted: Bool[Array, "time env"],
        broken: Bool[Array, "time env limit"],
        step_allowance: Float[Array, " column"],
    ) -> "Estimate":
        """Take in the steps of a rollout that the mask `counted` selects.

        `broken` says whether an episode's sum so far is over its bound.
        `step_allowance` is the bound in the column of a limit that is per step, and zero in the other columns.
        """
        estimate = self._with_finished_episodes(rollout, counted, broken, step_allowance)
        estimate = estimate._with_length(rollout, counted)
        return estimate._with_steps(rollout, counted)

    def _with_finished_episodes(
        self, rollout: Rollout, counted: Array, broken: Array, step_allowance: Array
    ) -> "Estimate":
        ended = rollout.ended & counted
        episodes = self.episodes * jnp.exp(-ended.sum() / _EPISODE_WINDOW) + ended.sum()
        weights = ended / jnp.maximum(episodes, 1)
        finished_length = self.finished_length + (weights * (rollout.episode_step - self.finished_length)).sum()
        mean = _moving_average(self.mean, rollout.totals, weights)
        mean_shift = self.mean - mean - step_allowance * (self.finished_length - finished_length)
        deviations = rollout.totals - mean - step_allowance * (rollout.episode_step[..., None] - finished_length)
        broken_in_progress = (counted[-1, :, None] * broken[-1]).sum(0) / jnp.maximum(counted[-1].sum(), 1)
        return self._replace(
            episodes=episodes,
            finished_length=finished_length,
            truncated=self.truncated + (weights * (~rollout.terminated - self.truncated)).sum(),
            mean=mean,
            variance=_moving_average(self.variance + mean_shift**2, deviations**2, weights),
            broken=jnp.where(episodes > 0, _moving_average(self.broken, broken, weights), broken_in_progress),
        )

    def _with_length(self, rollout: Rollout, counted: Array) -> "Estimate":
        # The episodes in progress are the first to show that episodes have grown longer.
        # Their age is their mean length so far. Once an episode has finished, uncounted ones may not raise it.
        age_of_all = rollout.episode_step[-1].mean()
        age_of_counted = (counted * rollout.episode_step)[-1].sum() / jnp.maximum(counted[-1].sum(), 1)
        age = jnp.where(self.known, jnp.minimum(age_of_all, age_of_counted), age_of_all)
        return self._replace(length=jnp.maximum(self.finished_length, age))

    def _with_steps(self, rollout: Rollout, counted: Array) -> "Estimate":
        rollout_length, num_envs = rollout.episode_step.shape
        # Parallel environments start together, so a short batch sees only one phase of an episode.
        # The averages therefore look back over half an episode.
        forgetting = jnp.where(self.known, 2 * rollout_length / self.length, 1)
        forgetting = jnp.minimum(forgetting, min(1, rollout_length * num_envs / _MIN_STEP_WINDOW))
        steps = self.steps * (1 - forgetting * counted.any()) + counted.sum()
        weights = counted / jnp.maximum(steps, 1)
        rate = _moving_average(self.rate, rollout.rewards_and_costs, weights)
        old_variance = self.step_variance + (self.rate - rate) ** 2
        step_variance = _moving_average(old_variance, (rollout.rewards_and_costs - rate) ** 2, weights)
        return self._replace(steps=steps, rate=rate, step_variance=step_variance)


class Extremes(NamedTuple):
    """The extremes of the costs and episode lengths over a whole run.

    They show how much of a cost no policy can avoid, and whether episodes can end early.
    """

    lowest: Float[Array, " limit"]  # the lowest cost of any step
    highest: Float[Array, " limit"]  # the highest cost of any step
    highest_sum: Float[Array, " limit"]  # the highest cost of a finished episode
    highest_survived: Float[Array, " limit"]  # the highest cost of a step that did not terminate its episode
    shortest: Float[Array, ""]  # the length of the shortest episode that terminated
    longest: Float[Array, ""]  # the length of the longest episode

    @staticmethod
    def empty(num_limits: int) -> "Extremes":
        infinity = jnp.full(num_limits, jnp.inf, jnp.float32)
        return Extremes(
            lowest=infinity,
            highest=-infinity,
            highest_sum=-infinity,
            highest_survived=-infinity,
            shortest=jnp.float32(jnp.inf),
            longest=jnp.float32(0),
        )

    @property
    def has_fixed_length(self) -> Bool[Array, ""]:
        """Whether no episode has terminated early. If so, adding a constant to each step's cost favours no policy."""
        return self.shortest >= self.longest

    def updated(self, rollout: Rollout) -> "Extremes":
        costs = rollout.rewards_and_costs[..., 1:]
        sums = rollout.totals[..., 1:]
        ended = rollout.ended[..., None]
        survived_costs = jnp.where(rollout.terminated[..., None], -jnp.inf, costs)
        return Extremes(
            lowest=jnp.minimum(self.lowest, costs.min((0, 1))),
            highest=jnp.maximum(self.highest, costs.max((0, 1))),
            highest_sum=jnp.maximum(self.highest_sum, jnp.where(ended, sums, -jnp.inf).max((0, 1))),
            highest_survived=jnp.maximum(self.highest_survived, survived_costs.max((0, 1))),
            shortest=jnp.minimum(self.shortest, jnp.where(rollout.terminated, rollout.episode_step, jnp.inf).min()),
            longest=jnp.maximum(self.longest, rollout.episode_step.max()),
        )
