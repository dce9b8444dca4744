"""Sets each limit's training target, and measures how far the estimated cost is beyond that target.

A verdict rests on a sample of episodes, and cannot prove a cost that lies exactly on its limit. So the target is the
limit less some standard errors. A limit on an event is treated as one on the mean of a number that is 1 in an episode
with the event, and otherwise 0. A limit's *slack* is the distance from the cost that no policy avoids to the limit.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tether.limits.estimator import CostEstimator, PerLimit
from tether.limits.limit import NEVER_CHANCE
from tether.rollout.segment import DETERMINISTIC_PERIOD

# The target lies this many standard errors inside the limit: about 2.5 for the verdict's upper bound, and the rest for
# the error with which training holds a cost at its target.
_MARGIN_STANDARD_ERRORS = 4.0
# The margin takes at most this fraction of the slack.
_MAX_MARGIN_OF_SLACK = 0.75
# A verdict on a mean plays a number of episodes in this range.
_VERDICT_EPISODES = (50, 10_000)
# One event fails a verdict on never, so its target is this fraction of the chance that the verdict must show.
_TARGET_OF_NEVER = 0.1
# A violation of 1 is this many standard errors of the running estimate, but at least as much as with a few episodes.
_SCALE_STANDARD_ERRORS = 1.5
_FEW_EPISODES = 4
# It is at most the slack. Where the estimate is too noisy to resolve the slack, it is at most this many slacks.
_MAX_SCALE_SLACKS = 3
# A cost that never varies is taken to have this fraction of the slack as its standard deviation.
_MIN_STD_OF_SLACK = 1 / 30


class CostStatus(NamedTuple):
    """Each cost compared with its target. A cost is unknown until an episode has ended, unless it is per step."""

    violations: PerLimit  # (cost - target) / scale, which has no units; never below 0 while the cost is unknown
    excess: PerLimit  # how far each learned cost must fall per step; negative if it may rise
    costs: PerLimit  # in the user's units and sign; NaN while it is unknown
    targets: PerLimit  # in the same units
    noisiness: PerLimit  # from 0 for a mean that is the same in every episode, to 1 if episodes differ by the slack


def cost_status(estimator: CostEstimator) -> CostStatus:
    estimate = estimator.estimate
    status = jax.tree.map(
        lambda of_event, of_mean: jnp.where(estimator.is_event, of_event, of_mean),
        _status_of_event(estimator),
        _status_of_mean(estimator),
    )
    is_known = estimate.known | (estimator.arrays.per_step & (estimate.steps > 0))
    # Part of an episode can show a violation, but only if its sum cannot fall again.
    shows_violation = (estimate.steps > 0) & (estimator.extremes.lowest >= 0) & (status.violations > 0)
    return status._replace(
        violations=jnp.where(is_known | shows_violation, status.violations, 0),
        excess=jnp.where(is_known | shows_violation, status.excess, 0),
        costs=jnp.where(is_known, status.costs, jnp.nan),
    )


def _margin(estimator: CostEstimator, std: Array, slack: Array) -> PerLimit:
    """The standard error is that of a mean over the episodes in a quarter of the run, within a verdict's range."""
    episodes = estimator.budget / DETERMINISTIC_PERIOD / estimator.estimate.length
    # Episodes that never end are measured over a number of steps, and so have no least number.
    episodes = jnp.where(estimator.estimate.known, jnp.clip(episodes, *_VERDICT_EPISODES), episodes)
    standard_error = std / jnp.sqrt(episodes)
    return jnp.minimum(_MARGIN_STANDARD_ERRORS * standard_error, _MAX_MARGIN_OF_SLACK * slack)


def _scale_of_mean(std: Array, slack: Array, episodes: Array) -> PerLimit:
    """The excess cost that counts as a violation of 1, given the number of episodes in the running estimate.

    A multiplier must close a small excess within a short run. But an estimate from one or two episodes swings widely,
    and a multiplier that followed those swings would wreck the policy.
    """
    noise = _SCALE_STANDARD_ERRORS * std / jnp.sqrt(jnp.maximum(episodes, 1))
    scale = jnp.maximum(noise, _SCALE_STANDARD_ERRORS * std / _FEW_EPISODES**0.5)
    return jnp.minimum(scale, jnp.clip(noise, slack, _MAX_SCALE_SLACKS * slack)) + 1e-30


def _status_of_mean(estimator: CostEstimator) -> CostStatus:
    limits = estimator.arrays
    estimate = estimator.estimate
    span = jnp.where(limits.per_step, 1, estimate.length)  # the number of steps that the limit is stated over
    cost = estimate.rate[1:] * span
    # The rate and the length lag differently, so their product is capped at the most that an episode has cost.
    cost = jnp.where(limits.per_step | ~estimate.known, cost, jnp.minimum(cost, estimator.extremes.highest_sum))

    slack = jnp.abs(limits.ceilings - estimator.unavoidable_cost * span)
    # Negative costs leave room under any limit, even one of 0.
    slack = jnp.maximum(slack, limits.ceilings - estimator.extremes.lowest * span)
    # Until an episode has ended, the costs of its steps are taken to be independent.
    variance = jnp.where(estimate.known, estimate.variance[1:], estimate.step_variance[1:] * estimate.length)
    std = jnp.maximum(jnp.sqrt(variance) * span / estimate.length, _MIN_STD_OF_SLACK * slack)
    target = limits.ceilings - _margin(estimator, std, slack)
    return CostStatus(
        violations=(cost - target) / _scale_of_mean(std, slack, episodes=estimate.steps / estimate.length),
        excess=(cost - target) / span,
        costs=limits.signs * cost,
        targets=limits.signs * target,
        noisiness=jnp.minimum(_SCALE_STANDARD_ERRORS * std / (slack + 1e-30), 1) ** 2,
    )


def _status_of_event(estimator: CostEstimator) -> CostStatus:
    limits = estimator.arrays
    estimate = estimator.estimate
    frequency = estimate.broken
    is_never = limits.chances == 0
    chance = jnp.where(is_never, NEVER_CHANCE, limits.chances)
    std = jnp.sqrt(chance * (1 - chance))
    target = jnp.where(is_never, _TARGET_OF_NEVER * chance, chance - _margin(estimator, std, slack=chance))
    # One event adds about 1 to the learned cost of a chance. Under `at_most=0`, it adds as much as a costly step.
    cost_per_event = jnp.where(limits.has_chance, 1, estimator.extremes.highest)
    return CostStatus(
        violations=(frequency - target) / chance,
        excess=cost_per_event * (frequency - target) / estimate.length,
        costs=jnp.where(limits.has_chance, frequency, estimate.mean[1:]),
        targets=jnp.minimum(target, limits.chances),
        noisiness=jnp.zeros_like(chance),
    )
