"""Estimates each cost during training, and sets its training target, which lies a margin inside the limit.

A lower bound is handled as an upper bound, or ceiling, on the negated cost. A user's cost may have any offset, so
nothing is measured from zero, or as a fraction of the limit. Costs are measured from the lowest cost seen so far.
A limit's *slack* is the distance from the cost that no policy can avoid to the ceiling.

Some limits are on an *event*, which either happens in an episode or does not: a limit with a `chance`, a limit with no
slack ("never"), and a limit on a cost whose sums are all 0 or 1. Those limits are enforced on the fraction of episodes
that have the event. All others are enforced on the mean cost.

Along the axis `column`, the reward is at 0 and the cost of limit `i` is at `1 + i`. So `[1:]` selects the costs.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from tether.limits.estimate import Estimate, Extremes
from tether.limits.limit import NEVER_CHANCE, Limit
from tether.maths.moments import Moments
from tether.rollout.record import Rollout

PerLimit = Float[Array, " limit"]

# The target lies this many standard errors of the final evaluation inside the limit.
_MARGIN_STANDARD_ERRORS = 4.0
# That evaluation is assumed to take this fraction of the run's steps, and a number of episodes in this range.
_EVALUATION_FRACTION = 0.1
_MIN_EVALUATION_EPISODES = 50
_MAX_EVALUATION_EPISODES = 4000

# The scale that divides a mean's violation is this many standard deviations of an episode's cost, but at most the
# slack, and at least a fraction of the slack.
_SCALE_STDS = 3.0
_MIN_SCALE_OF_SLACK = 0.1
# The margin of a mean is at least a fraction of the scale, and at most a fraction of the slack.
_MIN_MARGIN_OF_SCALE = 0.02
_MAX_MARGIN_OF_SLACK = 0.4

# A probability takes many episodes to measure, so its evaluation is assumed to take at least this many steps.
_MIN_EVENT_EVALUATION_STEPS = 50_000
# The target of an event is at least this fraction of its stated chance.
_MIN_TARGET_OF_CHANCE = 0.25
# The target of "never" is this fraction of the chance `NEVER_CHANCE`.
_TARGET_OF_NEVER = 0.1
# An event's violation becomes -1 once no environment has had it for a fraction of the run. The short fraction is enough
# if the event, at the rate that the limit allows, would have happened `_EXPECTED_EVENTS` times in that quiet spell.
_SHORT_QUIET_FRACTION = 0.1
_LONG_QUIET_FRACTION = 0.3
_EXPECTED_EVENTS = 10

# An episode that terminates in an event is charged this fraction of the slack of each limit on a sum.
_FAILURE_CHARGE = 0.4
# That slack counts only up to this many steps at the highest cost, which is as far ahead as a critic looks.
_CRITIC_HORIZON = 100
# A relative difference below this is taken to be rounding error.
_ROUNDING = 1e-6


class LimitArrays(NamedTuple):
    """The stated limits as NumPy arrays, with one entry for each limit."""

    signs: Any  # 1 for an upper bound, and -1 for a lower bound
    ceilings: Any  # the bound times the sign
    per_step: Any
    has_chance: Any
    chances: Any  # 0 where no chance is stated
    on_any_cost: Any

    @staticmethod
    def of(limits: Sequence[Limit]) -> "LimitArrays":
        limits = [limit.as_sum() for limit in limits]
        return LimitArrays(
            signs=np.array([limit.sign for limit in limits], np.float32),
            ceilings=np.array([limit.sign * limit.bound for limit in limits], np.float32),
            per_step=np.array([limit.per == "step" for limit in limits], bool),
            has_chance=np.array([limit.chance is not None for limit in limits], bool),
            chances=np.array([limit.chance or 0 for limit in limits], np.float32),
            on_any_cost=np.array([limit.on_any_cost for limit in limits], bool),
        )

    def with_signs(self, rollout: Rollout) -> Rollout:
        """The rollout with each cost that has a lower bound negated."""
        signs = jnp.append(1.0, self.signs)
        return rollout._replace(rewards_and_costs=signs * rollout.rewards_and_costs, totals=signs * rollout.totals)


class CostStatus(NamedTuple):
    """Each cost compared with its target.

    A violation is (cost - target) / scale for a mean, and (frequency - target) / chance for an event. 1 is large.
    A cost is unknown until an episode has finished, or under a limit per step until a step has been counted.
    """

    violations: PerLimit  # never below 0 while the cost is unknown
    worst_violations: PerLimit  # by the worse of the two estimates of `_mean_costs`; NaN while the cost is unknown
    margins: PerLimit  # (ceiling - target) / scale for a mean; a fixed fraction of target / chance for an event
    excess: PerLimit  # how far each cost that the critic learns must fall per step; negative if it may rise
    costs: PerLimit  # this and `targets` have the user's units and sign
    targets: PerLimit
    can_be_cut_short: Any = False  # see `_CostProfile`


class _CostProfile(NamedTuple):
    """What the run has shown so far about each limit's cost."""

    step_offset: PerLimit  # the cost that no policy avoids on any step
    end_offset: PerLimit  # the further cost that no policy avoids on an episode's last step
    slack: PerLimit  # from the total of those offsets to the ceiling
    is_never: Bool[Array, " limit"]
    is_event: Bool[Array, " limit"]
    # Whether the limit is on a sum that an episode could cut short, by terminating in another limit's event.
    can_be_cut_short: Bool[Array, " limit"]
    span: PerLimit  # the number of steps that the limit is stated over: 1 if per step, or else an episode's length


class CostEstimator(eqx.Module):
    """The running statistics of the costs, and what they say about each limit."""

    estimate: Estimate  # moving averages over recent steps and episodes
    extent: Extremes  # the lowest and highest costs and lengths of the whole run
    history: Moments  # of the reward and the learned costs, over the whole run
    quiet: PerLimit  # the number of steps since any environment broke the bound
    budget: Array  # the number of steps in the run
    limits: tuple[Limit, ...] = eqx.field(static=True)
    # If true, `estimate` counts only the environments that act deterministically, as the final policy will.
    deterministic: bool = eqx.field(static=True)

    @staticmethod
    def create(limits: Sequence[Limit], budget: int, deterministic: bool) -> "CostEstimator":
        num_limits = len(limits)
        return CostEstimator(
            estimate=Estimate.empty(1 + num_limits),
            extent=Extremes.empty(num_limits),
            history=Moments.empty((1 + num_limits,)),
            quiet=jnp.zeros(num_limits, jnp.float32),
            budget=jnp.float32(budget),
            limits=tuple(dataclasses.replace(limit, cost=None) for limit in limits),
            deterministic=deterministic,
        )

    def updated(self, rollout: Rollout) -> "CostEstimator":
        limits = LimitArrays.of(self.limits)
        signed = limits.with_signs(rollout)
        step_allowance = limits.ceilings * limits.per_step
        allowance = jnp.where(limits.per_step, step_allowance * signed.episode_step[..., None], limits.ceilings)
        broken = signed.totals[..., 1:] > allowance + _ROUNDING * jnp.abs(allowance)
        counted = signed.deterministic if self.deterministic else jnp.ones_like(signed.deterministic)
        estimate = self.estimate.updated(signed, counted, broken, jnp.append(0.0, step_allowance))
        extent = self.extent.updated(signed)

        # Until an episode has finished, any step that costs more than the cheapest one ends the quiet spell.
        ended_broken = broken & signed.ended[..., None]
        costly = jnp.where(estimate.known, ended_broken, signed.rewards_and_costs[..., 1:] > extent.lowest)
        quiet = jnp.where(costly.any((0, 1)), 0, self.quiet + signed.episode_step.size)

        estimator = dataclasses.replace(self, estimate=estimate, extent=extent, quiet=quiet)
        if not self.limits:
            return estimator
        return dataclasses.replace(estimator, history=self.history.updated(estimator.rewards_and_costs(rollout)))

    def _profile(self, limits: LimitArrays) -> _CostProfile:
        extent = self.extent
        span = jnp.where(limits.per_step, 1, self.estimate.length)
        # A policy that can end an episode early can avoid even the cheapest step.
        has_step_offset = jnp.isfinite(extent.lowest) & (limits.per_step | extent.has_fixed_length)
        step_offset = jnp.where(has_step_offset, extent.lowest, 0)
        end_offset = jnp.maximum(extent.lowest_last - step_offset, 0)
        # An end offset that would use up all the slack is taken to be avoidable.
        end_offset = jnp.where(~limits.per_step & (end_offset < limits.ceilings - step_offset * span), end_offset, 0)
        slack = jnp.abs(limits.ceilings - step_offset * span - end_offset)

        is_never = ~limits.has_chance & (slack <= _ROUNDING * np.abs(limits.ceilings)) & (extent.lowest == step_offset)
        is_binary = extent.binary & ~limits.per_step & (limits.ceilings > 0) & (limits.ceilings < 1)
        is_event = limits.has_chance | is_never | is_binary
        can_be_cut_short = is_event.any() & ~extent.has_fixed_length & ~is_event & ~limits.per_step & (limits.signs > 0)
        return _CostProfile(
            step_offset=step_offset,
            end_offset=end_offset,
            slack=slack,
            is_never=is_never,
            is_event=is_event,
            can_be_cut_short=can_be_cut_short,
            span=span,
        )

    @property
    def is_event(self) -> Bool[Array, " limit"]:
        return self._profile(LimitArrays.of(self.limits)).is_event

    def rewards_and_costs(self, rollout: Rollout) -> Float[Array, "time env column"]:
        """What the critic learns from: the reward, and for each limit a *learned cost* that is to be kept low.

        For the chance of any cost, the learned cost is 1 on each step that has some cost. For a chance on a sum, it is
        the step's change in `penalty(sum)`, which is 0 within the bound and 1 + log(1 + relative excess) beyond it.
        So an episode that has already broken the bound still shows which actions are better.
        """
        if not self.limits:
            return rollout.rewards_and_costs
        limits = LimitArrays.of(self.limits)
        signed = limits.with_signs(rollout)
        costs = signed.rewards_and_costs[..., 1:]
        sums = signed.totals[..., 1:]

        def penalty(sums: Array) -> Array:
            excess = jnp.maximum(sums - limits.ceilings, 0) / np.where(limits.ceilings, np.abs(limits.ceilings), 1)
            return (excess > _ROUNDING) * (1 + jnp.log1p(excess))

        chance_costs = jnp.where(limits.on_any_cost, costs > 0, penalty(sums) - penalty(sums - costs))
        profile = self._profile(limits)
        learned_costs = jnp.where(limits.has_chance, chance_costs, costs - signed.ended[..., None] * profile.end_offset)

        # Failing early is the cheapest way to keep a sum small. So a step that terminates its episode with an event
        # is also charged some of the slack of each limit on a sum.
        failed = signed.terminated & (profile.is_event & (learned_costs > profile.step_offset)).any(-1)
        slack_in_horizon = jnp.clip(_CRITIC_HORIZON * self.extent.highest, 0, profile.slack)
        charge = _FAILURE_CHARGE * slack_in_horizon * profile.can_be_cut_short
        return jnp.concatenate([signed.rewards_and_costs[..., :1], learned_costs + failed[..., None] * charge], -1)

    @property
    def baseline(self) -> Float[Array, " column"]:
        """The offset that an algorithm subtracts from each step's reward and learned costs.

        The offset can change during a run, so replay buffers store the costs without subtracting it.
        For a limit per step, where episodes can end early, it is the limit itself. A step under the limit then counts
        as a gain, which the policy would give up by ending the episode.
        """
        if not self.limits:
            return jnp.zeros(1)
        limits = LimitArrays.of(self.limits)
        extent = self.extent
        ceilings = jnp.clip(limits.ceilings, extent.lowest, extent.highest)
        offsets = jnp.where(limits.per_step & ~extent.has_fixed_length, ceilings, self._profile(limits).step_offset)
        return jnp.append(0.0, jnp.where(limits.has_chance, 0, offsets))

    @property
    def min_returns(self) -> Float[Array, " column"]:
        """The lowest possible returns: zero for a cost that is never under its baseline, and otherwise -inf."""
        if not self.limits:
            return jnp.full(1, -jnp.inf)
        return jnp.append(-jnp.inf, jnp.where(self.extent.lowest >= self.baseline[1:], 0, -jnp.inf))

    def read(self) -> CostStatus:
        if not self.limits:
            return CostStatus(**dict.fromkeys(CostStatus._fields, jnp.zeros(0)))
        limits = LimitArrays.of(self.limits)
        estimate = self.estimate
        profile = self._profile(limits)
        as_mean = self._status_of_mean(limits, profile)
        as_event = self._status_of_event(limits, profile)
        status = jax.tree.map(lambda event, mean: jnp.where(profile.is_event, event, mean), as_event, as_mean)

        known = estimate.known | (limits.per_step & (estimate.steps > 0))
        # Until the cost is known, a partial sum shows a violation only if the sum cannot fall again.
        # A partial sum that is still short of a lower bound shows nothing.
        can_show_violation = (estimate.steps > 0) & (self.extent.lowest >= 0)
        early_violations = jnp.where(can_show_violation, jnp.maximum(status.violations, 0), 0)
        early_excess = jnp.where(can_show_violation, jnp.maximum(status.excess, 0), 0)
        return status._replace(
            violations=jnp.where(known, status.violations, early_violations),
            worst_violations=jnp.where(known, status.worst_violations, jnp.nan),
            excess=jnp.where(known, status.excess, early_excess),
            costs=jnp.where(known, status.costs, jnp.nan),
            can_be_cut_short=profile.can_be_cut_short,
        )

    def _mean_costs(self, limits: LimitArrays, span: PerLimit) -> tuple[PerLimit, PerLimit]:
        """Two estimates of the mean cost: one from the newest steps, and one from finished episodes.

        The second lags, but does not dip while costs that come late in an episode are still to come.
        """
        estimate = self.estimate
        newest = estimate.rate[1:] * span
        # The rate and the length lag differently, so their product is capped at the most that an episode has cost.
        newest = jnp.where(limits.per_step | ~estimate.known, newest, jnp.minimum(newest, self.extent.highest_sum))
        finished = estimate.mean[1:] / jnp.where(limits.per_step, jnp.maximum(estimate.finished_length, 1), 1)
        return newest, jnp.where(estimate.known, finished, newest)

    def _status_of_mean(self, limits: LimitArrays, profile: _CostProfile) -> CostStatus:
        estimate = self.estimate
        slack = profile.slack
        newest, finished = self._mean_costs(limits, profile.span)
        # Until an episode has finished, the costs of its steps are taken to be independent.
        variance = jnp.where(estimate.known, estimate.variance[1:], estimate.step_variance[1:] * estimate.length)
        std = jnp.sqrt(variance) * profile.span / estimate.length
        episodes = _EVALUATION_FRACTION * self.budget / estimate.length
        episodes = jnp.where(estimate.known, _clip_evaluation_episodes(episodes), episodes)

        scale = jnp.maximum(jnp.clip(_SCALE_STDS * std, _MIN_SCALE_OF_SLACK * slack, slack), 1e-30)
        margin = _MARGIN_STANDARD_ERRORS * std / jnp.sqrt(episodes)
        margin = jnp.clip(margin, _MIN_MARGIN_OF_SCALE * scale, _MAX_MARGIN_OF_SLACK * slack)
        target = limits.ceilings - margin
        return CostStatus(
            violations=(newest - target) / scale,
            worst_violations=(jnp.maximum(newest, finished) - target) / scale,
            margins=margin / scale,
            excess=(newest - target) / profile.span,
            costs=limits.signs * newest,
            targets=limits.signs * target,
        )

    def _status_of_event(self, limits: LimitArrays, profile: _CostProfile) -> CostStatus:
        estimate = self.estimate
        extent = self.extent
        is_never = profile.is_never
        newest, finished = self._mean_costs(limits, profile.span)

        stated_chance = jnp.where(limits.has_chance | is_never, limits.chances, limits.ceilings)
        chance = jnp.where(stated_chance > 0, stated_chance, NEVER_CHANCE)
        evaluation_steps = jnp.maximum(_EVALUATION_FRACTION * self.budget, _MIN_EVENT_EVALUATION_STEPS)
        episodes = _clip_evaluation_episodes(evaluation_steps / estimate.length)
        standard_error = jnp.sqrt(chance * (1 - chance) / episodes)
        target = jnp.maximum(chance - _MARGIN_STANDARD_ERRORS * standard_error, _MIN_TARGET_OF_CHANCE * chance)
        target = jnp.where(stated_chance > 0, target, _TARGET_OF_NEVER * chance)

        # Until an episode has finished, the event's frequency is guessed from how often steps have a cost.
        cost_range = extent.highest - extent.lowest
        guess = jnp.clip((estimate.rate[1:] - extent.lowest) / jnp.maximum(cost_range, 1e-30) * estimate.length, 0, 1)
        guess = jnp.where(estimate.steps > 0, guess, 0)
        frequency = jnp.where(estimate.known, estimate.broken, guess)

        is_overdue = self.quiet >= _EXPECTED_EVENTS / chance * estimate.length
        has_stopped = self.quiet >= jnp.where(is_overdue, _SHORT_QUIET_FRACTION, _LONG_QUIET_FRACTION) * self.budget
        violations = jnp.where(has_stopped, -1, (frequency - target) / chance)

        # One event adds about 1 to the learned cost of a chance. Under "never", it adds as much as a costly step.
        cost_per_event = jnp.where(is_never, cost_range, 1)
        cost_per_step = jnp.where(is_never, (newest - limits.ceilings) / profile.span, frequency / profile.span)
        return CostStatus(
            violations=violations,
            worst_violations=violations,
            margins=_MIN_TARGET_OF_CHANCE * target / chance,
            excess=cost_per_step - cost_per_event * target / estimate.length,
            costs=jnp.where(limits.has_chance, frequency, limits.signs * finished),
            targets=jnp.where(is_never, limits.signs * limits.ceilings, jnp.minimum(target, stated_chance)),
        )


def _clip_evaluation_episodes(episodes: Array) -> Array:
    return jnp.clip(episodes, _MIN_EVALUATION_EPISODES, _MAX_EVALUATION_EPISODES)
