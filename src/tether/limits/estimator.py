"""Where each cost stands against its limit, and where training aims it.

A floor is a ceiling on the negated cost. Nothing is measured from zero, or as a share of the limit, since a user's cost
may have any offset. It is measured from the lowest cost that was seen.

Some limits are on an *event*, which an episode has or has not: a chance, a limit that leaves no room (never), and a
cost whose sums are all 0 or 1. Those are steered by the share of episodes that have it, and the rest by their mean.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from tether.limits.estimate import Estimate, Extent
from tether.limits.limit import NEVER, Limit
from tether.maths.moments import Moments
from tether.rollout.record import Rollout

PerLimit = Float[Array, " limit"]

# Training aims this many standard errors inside a limit: those of a verdict on this share of the run's steps, and on
# a number of episodes in this range.
_MARGIN_ERRORS, _VERDICT_SHARE, _VERDICT_EPISODES = 4.0, 0.1, (50, 4000)
# On a mean, the margin is at least this share of the scale, and at most this share of the room.
_LEAST_MARGIN, _MOST_MARGIN = 0.02, 0.4
# The scale of a mean is its room, or this many deviations of an episode's cost if that is less, down to this share.
_SCALE_DEVIATIONS, _LEAST_SCALE = 3.0, 0.1
# A chance takes many episodes to show, so its verdict is counted on for this many steps. Its aim is at least this
# share of it, and the aim of never is this share of the chance that stands for it.
_CHANCE_STEPS, _LEAST_AIM, _NEVER_AIM = 50_000, 0.25, 0.1
# An event has stopped once no copy has had it for a share of the run: the smaller, if in that time this many would
# have come at the limit's own rate.
_QUIET_SHARES, _QUIET_EVENTS = (0.1, 0.3), 10
# A failure is charged at most this many of a cost's dearest steps, which is as far ahead as a critic looks.
_HORIZON, _CHARGE = 100, 0.4
_ROUNDING = 1e-6


class Terms(NamedTuple):
    """The limits as arrays."""

    signs: Any
    ceilings: Any
    per_step: Any
    by_chance: Any
    chances: Any  # 0 where none is stated
    on_any_cost: Any

    @staticmethod
    def of(limits: Sequence[Limit]) -> "Terms":
        limits = [limit.as_sum() for limit in limits]
        return Terms(
            np.array([limit.sign for limit in limits], np.float32),
            np.array([limit.sign * limit.bound for limit in limits], np.float32),
            np.array([limit.per == "step" for limit in limits], bool),
            np.array([limit.chance is not None for limit in limits], bool),
            np.array([limit.chance or 0 for limit in limits], np.float32),
            np.array([limit.on_any_cost for limit in limits], bool),
        )

    def oriented(self, rollout: Rollout) -> Rollout:
        signs = jnp.append(1.0, self.signs)
        return rollout._replace(rewards_and_costs=signs * rollout.rewards_and_costs, totals=signs * rollout.totals)


class CostStatus(NamedTuple):
    """A violation is how far a cost is over its aim, free of units: 1 is much."""

    violations: PerLimit  # never below 0 while the cost is unknown
    worst_violations: PerLimit  # by the worse of two estimates, and NaN while the cost is unknown
    margins: PerLimit  # a cautious step further inside the aim, in the same units
    excess: PerLimit  # by how much each learned signal's mean must fall; negative where it may rise
    costs: PerLimit  # this and `targets` are in the user's units and direction
    targets: PerLimit
    can_be_cut_short: Any = False  # see `_Shape`


class _Shape(NamedTuple):
    """What the run has shown of each limit. No policy avoids `step` on every step, or `end` more on the last."""

    step: PerLimit
    end: PerLimit
    room: PerLimit  # between those and the limit
    never: Bool[Array, " limit"]
    event: Bool[Array, " limit"]
    can_be_cut_short: Bool[Array, " limit"]  # a sum that an episode could cut short by ending in another limit's event
    span: PerLimit  # the steps that a limit is stated over; the one conversion between its units and a step's


class CostEstimator(eqx.Module):
    """With `deterministic`, the estimate is of the copies that act greedily, as the shipped policy will."""

    estimate: Estimate
    extent: Extent
    history: Moments  # of the signals that are learned, over the whole run
    quiet: PerLimit  # steps since any copy broke the bound
    budget: Array
    limits: tuple[Limit, ...] = eqx.field(static=True)
    deterministic: bool = eqx.field(static=True)

    @staticmethod
    def create(limits: Sequence[Limit], budget: int, deterministic: bool) -> "CostEstimator":
        count, stated = len(limits), tuple(dataclasses.replace(limit, cost=None) for limit in limits)
        nothing = Estimate.empty(1 + count), Extent.empty(count), Moments.empty((1 + count,))
        return CostEstimator(*nothing, jnp.zeros(count, jnp.float32), jnp.float32(budget), stated, deterministic)

    def updated(self, rollout: Rollout) -> "CostEstimator":
        terms = Terms.of(self.limits)
        seen, due = terms.oriented(rollout), terms.ceilings * terms.per_step
        allowed = jnp.where(terms.per_step, due * seen.episode_step[..., None], terms.ceilings)
        broken = seen.totals[..., 1:] > allowed + _ROUNDING * jnp.abs(allowed)
        counted = seen.deterministic if self.deterministic else jnp.ones_like(seen.deterministic)
        estimate, extent = self.estimate.updated(seen, counted, broken, jnp.append(0.0, due)), self.extent.updated(seen)
        costly = jnp.where(
            estimate.known, broken & seen.ended[..., None], seen.rewards_and_costs[..., 1:] > extent.lowest
        )
        quiet = jnp.where(costly.any((0, 1)), 0, self.quiet + seen.episode_step.size)
        estimator = dataclasses.replace(self, estimate=estimate, extent=extent, quiet=quiet)
        return (
            dataclasses.replace(estimator, history=self.history.updated(estimator.rewards_and_costs(rollout)))
            if self.limits
            else estimator
        )

    def _shape(self, terms: Terms) -> _Shape:
        """A policy that can end an episode early can avoid even the cheapest step."""
        extent, span = self.extent, jnp.where(terms.per_step, 1, self.estimate.length)
        step = jnp.where(jnp.isfinite(extent.lowest) & (terms.per_step | extent.even), extent.lowest, 0)
        end = jnp.maximum(extent.lowest_last - step, 0)
        end = jnp.where(~terms.per_step & (end < terms.ceilings - step * span), end, 0)
        room = jnp.abs(terms.ceilings - step * span - end)
        never = ~terms.by_chance & (room <= _ROUNDING * np.abs(terms.ceilings)) & (extent.lowest == step)
        binary = extent.binary & ~terms.per_step & (terms.ceilings > 0) & (terms.ceilings < 1)
        event = terms.by_chance | never | binary
        can_be_cut_short = event.any() & ~extent.even & ~event & ~terms.per_step & (terms.signs > 0)
        return _Shape(step, end, room, never, event, can_be_cut_short, span)

    @property
    def events(self) -> Bool[Array, " limit"]:
        return self._shape(Terms.of(self.limits)).event

    def rewards_and_costs(self, rollout: Rollout) -> Float[Array, "time copy signal"]:
        """What the critic learns: the reward, and for each limit a signal that is to be kept low.

        For a chance of any cost, it is 1 on each step that has some. For a chance on a sum, it is 1 on the step that
        breaks the bound and a little more as the sum goes on, so that an episode that is lost still shows the way.
        """
        if not self.limits:
            return rollout.rewards_and_costs
        terms = Terms.of(self.limits)
        seen = terms.oriented(rollout)
        costs, sums = seen.rewards_and_costs[..., 1:], seen.totals[..., 1:]

        def lost(sums: Array) -> Array:
            over = jnp.maximum(sums - terms.ceilings, 0) / np.where(terms.ceilings, np.abs(terms.ceilings), 1)
            return (over > _ROUNDING) * (1 + jnp.log1p(over))

        chances = jnp.where(terms.on_any_cost, costs > 0, lost(sums) - lost(sums - costs))
        shape = self._shape(terms)
        own = jnp.where(terms.by_chance, chances, costs - seen.ended[..., None] * shape.end)
        # To fail early is the cheapest way to keep a sum small. So a step that ends its episode with an event is also
        # charged the room under each limit on a sum.
        failed = seen.terminated & (shape.event & (own > shape.step)).any(-1)
        charge = _CHARGE * jnp.clip(_HORIZON * self.extent.highest, 0, shape.room) * shape.can_be_cut_short
        return jnp.concatenate([seen.rewards_and_costs[..., :1], own + failed[..., None] * charge], -1)

    @property
    def baseline(self) -> Float[Array, " signal"]:
        """What a rule takes from each step's signals. It may change, so it is not taken from those that are stored.

        Where episodes can end early under a limit per step, it is the limit: a step under it is a gain, which ending
        would forgo.
        """
        if not self.limits:
            return jnp.zeros(1)
        terms, extent = Terms.of(self.limits), self.extent
        limit = jnp.clip(terms.ceilings, extent.lowest, extent.highest)
        level = jnp.where(terms.per_step & ~extent.even, limit, self._shape(terms).step)
        return jnp.append(0.0, jnp.where(terms.by_chance, 0, level))

    @property
    def least_returns(self) -> Float[Array, " signal"]:
        """Zero where a signal less its baseline is never negative, and else minus infinity."""
        if not self.limits:
            return jnp.full(1, -jnp.inf)
        return jnp.append(-jnp.inf, jnp.where(self.extent.lowest >= self.baseline[1:], 0, -jnp.inf))

    def read(self) -> CostStatus:
        if not self.limits:
            return CostStatus(*[jnp.zeros(0)] * len(CostStatus._fields))
        terms, estimate = Terms.of(self.limits), self.estimate
        shape = self._shape(terms)
        on_mean, on_event = self._on_mean(terms, shape.span, shape.room), self._on_event(terms, shape.span, shape.never)
        reading = CostStatus(*(jnp.where(shape.event, *pair) for pair in zip(on_event, on_mean, strict=True)))
        known = estimate.known | (terms.per_step & (estimate.steps > 0))
        # Before then, a sum so far shows a violation only if it cannot fall again. Short of a floor, it shows nothing.
        telling = (estimate.steps > 0) & (self.extent.lowest >= 0)
        return reading._replace(
            violations=jnp.where(known, reading.violations, jnp.where(telling, jnp.maximum(reading.violations, 0), 0)),
            worst_violations=jnp.where(known, reading.worst_violations, jnp.nan),
            excess=jnp.where(known, reading.excess, jnp.where(telling, jnp.maximum(reading.excess, 0), 0)),
            costs=jnp.where(known, reading.costs, jnp.nan),
            can_be_cut_short=shape.can_be_cut_short,
        )

    def _means(self, terms: Terms, span: PerLimit) -> tuple[PerLimit, PerLimit]:
        """The newest estimate, and that of whole episodes, which lags but does not dip while late costs are to come."""
        estimate, newest = self.estimate, self.estimate.rate[1:] * span
        # The rate and the length lag differently, so their product is held to the most that an episode has cost.
        newest = jnp.where(terms.per_step | ~estimate.known, newest, jnp.minimum(newest, self.extent.highest_sum))
        finished = estimate.mean[1:] / jnp.where(terms.per_step, jnp.maximum(estimate.finished_length, 1), 1)
        return newest, jnp.where(estimate.known, finished, newest)

    def _on_mean(self, terms: Terms, span: PerLimit, room: PerLimit) -> CostStatus:
        estimate, (newest, finished) = self.estimate, self._means(terms, span)
        # Until an episode ends, its steps so far are taken to be independent.
        variance = jnp.where(estimate.known, estimate.variance[1:], estimate.step_variance[1:] * estimate.length)
        deviation = jnp.sqrt(variance) * span / estimate.length
        episodes = _VERDICT_SHARE * self.budget / estimate.length
        episodes = jnp.where(estimate.known, jnp.clip(episodes, *_VERDICT_EPISODES), episodes)
        scale = jnp.maximum(jnp.clip(_SCALE_DEVIATIONS * deviation, _LEAST_SCALE * room, room), 1e-30)
        margin = jnp.clip(_MARGIN_ERRORS * deviation / jnp.sqrt(episodes), _LEAST_MARGIN * scale, _MOST_MARGIN * room)
        aim = terms.ceilings - margin
        return CostStatus(
            violations=(newest - aim) / scale,
            worst_violations=(jnp.maximum(newest, finished) - aim) / scale,
            margins=margin / scale,
            excess=(newest - aim) / span,
            costs=terms.signs * newest,
            targets=terms.signs * aim,
        )

    def _on_event(self, terms: Terms, span: PerLimit, never: Bool[Array, " limit"]) -> CostStatus:
        estimate, extent, (newest, finished) = self.estimate, self.extent, self._means(terms, span)
        stated = jnp.where(terms.by_chance | never, terms.chances, terms.ceilings)
        chance = jnp.where(stated > 0, stated, NEVER)
        steps = jnp.maximum(_VERDICT_SHARE * self.budget, _CHANCE_STEPS)
        error = jnp.sqrt(chance * (1 - chance) / jnp.clip(steps / estimate.length, *_VERDICT_EPISODES))
        aim = jnp.where(
            stated > 0, jnp.maximum(chance - _MARGIN_ERRORS * error, _LEAST_AIM * chance), _NEVER_AIM * chance
        )
        # Until an episode ends, the share is guessed from how often steps are costly.
        costly = extent.highest - extent.lowest
        guess = jnp.clip((estimate.rate[1:] - extent.lowest) / jnp.maximum(costly, 1e-30) * estimate.length, 0, 1)
        share = jnp.where(estimate.known, estimate.broken, jnp.where(estimate.steps > 0, guess, 0))
        shown = self.quiet >= _QUIET_EVENTS / chance * estimate.length
        stopped = self.quiet >= jnp.where(shown, *_QUIET_SHARES) * self.budget
        violations = jnp.where(stopped, -1, (share - aim) / chance)
        # One event weighs about 1 in the signal of a chance, and under never as much as a costly step.
        over = jnp.where(never, (newest - terms.ceilings) / span, share / span)
        return CostStatus(
            violations=violations,
            worst_violations=violations,
            margins=_LEAST_AIM * aim / chance,
            excess=over - jnp.where(never, costly, 1) * aim / estimate.length,
            costs=jnp.where(terms.by_chance, share, terms.signs * finished),
            targets=jnp.where(never, terms.signs * terms.ceilings, jnp.minimum(aim, stated)),
        )
