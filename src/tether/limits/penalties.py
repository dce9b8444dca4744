"""Keeps the limits of a compiled plant by penalties that have a gradient. See docs/algorithms/model-gradient.md.

A limit on a mean has a Lagrange multiplier, which a PI controller sets. A limit on an event has a smooth hinge on its
margin. The hinge begins some way inside the limit, and that distance is called the back-off.

A penalty is in units of the reward's scale. Under a floor, a cost and its target are negated.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from tether.limits.limit import Limit
from tether.limits.smooth import SmoothLimits, SmoothStep

# A step that is one width beyond a hinge loses about this many times the reward's scale.
_HINGE_SLOPE = 4.0
# The gains of the multipliers, for a violation of one scale in one update.
_PROPORTIONAL_GAIN = 1.0
_INTEGRAL_GAIN = 0.1
_MAX_MULTIPLIER = 1e3
# A back-off moves by this share of its error after each test, by no more than this many scales,
_BACK_OFF_GAIN = 0.4
_MAX_BACK_OFF_STEP = 0.1
# and stays within this many scales of the limit.
_MAX_BACK_OFF = 3.0
# Training aims at this share of the chance that a verdict must show. Under never, one breach fails the verdict.
_CHANCE_SHARE = 0.7
_NEVER_SHARE = 0.05
# A tail is fitted to this many episodes. With more, it would miss that a good policy holds a margin at a ceiling.
_TAIL_SIZE = 6
# A mean aims this many standard errors inside its limit, and at least this many standard deviations of an episode.
_SLACK_ERRORS = 4.0
_MIN_SLACK = 0.1
# A mean that is the same in every episode still aims this many scales a step inside its limit.
_CONSTANT_SLACK = 0.005


class Tested(NamedTuple):
    """Whole episodes of the current policy."""

    costs: Float[np.ndarray, "episode limit"]  # their sums, negated under a floor
    lengths: np.ndarray
    margins: Float[np.ndarray, "episode limit"]  # the largest in each episode
    found_margins: Float[np.ndarray, "found limit"]  # those, and the margins of the worst episodes that are known
    count_so_far: int  # how many episodes those were the worst of
    was_negative: Bool[np.ndarray, " limit"]  # whether any step's cost was


class Penalties(NamedTuple):
    scales: Float[Any, " scale"]  # see `SmoothLimits`
    on_event: Bool[Any, " limit"]
    back_offs: Float[Any, " limit"]
    multipliers: Float[Any, " limit"]
    targets: Float[Any, " limit"]  # for the mean cost of a step

    @staticmethod
    def create(smooth: SmoothLimits, steps: int) -> "Penalties":
        """For episodes of this many steps."""
        limits = smooth.limits
        return Penalties(
            scales=np.ones(len(smooth.is_distance), np.float32),
            on_event=np.array([limit.on_event for limit in limits], bool),
            back_offs=np.zeros(len(limits), np.float32),
            multipliers=np.zeros(len(limits), np.float32),
            targets=np.array([limit.sign * limit.bound / _steps_in(limit, steps) for limit in limits], np.float32),
        )

    def charged(
        self, steps: SmoothStep, is_typical: Bool[Array, "time batch"], width: Array
    ) -> tuple[Float[Array, "time batch"], "Penalties"]:
        """Each step's penalty, and the multipliers for the next update. Only typical steps estimate a mean."""
        cost_scales = self.scales[1 : 1 + len(self.targets)]
        means = (is_typical[..., None] * steps.costs).sum((0, 1)) / jnp.maximum(is_typical.sum(), 1)
        violations = jnp.clip((jax.lax.stop_gradient(means) - self.targets) / cost_scales, -1, 1)
        # The gains grow with the multiplier, since nothing says beforehand how large that must be.
        violations *= 1 + self.multipliers
        multipliers = jnp.maximum(self.multipliers + _PROPORTIONAL_GAIN * violations, 0)
        integrals = jnp.clip(self.multipliers + _INTEGRAL_GAIN * violations, 0, _MAX_MULTIPLIER)

        on_means = multipliers * steps.costs / cost_scales
        on_events = _HINGE_SLOPE * jax.nn.softplus((steps.margins + self.back_offs) / width)
        penalties = jnp.where(self.on_event, on_events, on_means).sum(-1)
        return penalties, self._replace(multipliers=jnp.where(self.on_event, 0, integrals))

    def adapted(
        self, limits: tuple[Limit, ...], tested: Tested, never_chance: float, late_episodes: float
    ) -> tuple["Penalties", np.ndarray]:
        """Move the back-offs and the targets. Also give each limit's violation, in scales, which is positive outside.

        Args:
            limits: The run's limits.
            tested: New episodes of the current policy.
            never_chance: The chance under which the verdict will show a limit of never to be.
            late_episodes: How many episodes the last updates see, which decides how closely they can hold a mean.
        """
        on_event = self.on_event & ~(tested.was_negative & np.array([limit.chance is None for limit in limits], bool))
        back_offs = np.array(self.back_offs)
        targets = np.array(self.targets)
        violations = np.zeros(len(limits))
        length = tested.lengths.mean()
        for index, limit in enumerate(limits):
            if on_event[index]:
                chance = _CHANCE_SHARE * limit.chance if limit.chance else _NEVER_SHARE * never_chance
                violations[index] = _margin_at(chance, tested, index)
                back_offs[index] += np.clip(_BACK_OFF_GAIN * violations[index], -_MAX_BACK_OFF_STEP, _MAX_BACK_OFF_STEP)
                continue
            scale = self.scales[1 + index]
            rate = tested.costs[:, index].sum() / tested.lengths.sum()
            counted_steps = tested.lengths if limit.per == "step" else length
            deviation = (tested.costs[:, index] - rate * counted_steps).std() / length
            slack = deviation * max(_SLACK_ERRORS / math.sqrt(late_episodes), _MIN_SLACK) + _CONSTANT_SLACK * scale
            bound = limit.sign * limit.bound / _steps_in(limit, length)
            targets[index] = bound - slack
            violations[index] = (rate - bound) / scale
        # Only a chance lets a hinge begin beyond the limit.
        lowest = [-_MAX_BACK_OFF if limit.chance else 0 for limit in limits]
        back_offs = np.clip(back_offs, lowest, _MAX_BACK_OFF).astype(np.float32)
        return self._replace(on_event=on_event, back_offs=back_offs, targets=targets), violations


def _steps_in(limit: Limit, episode_length: float) -> float:
    return 1 if limit.per == "step" else episode_length


def _margin_at(chance: float, tested: Tested, index: int) -> float:
    """The margin that an episode passes with this chance. Beyond the worst few episodes, the tail is exponential."""
    margins = tested.margins[:, index]
    tail_size = min(_TAIL_SIZE, len(margins) // 2)
    if chance * len(margins) >= tail_size:
        return float(np.quantile(margins, 1 - chance))
    count = len(margins)
    if chance * tested.count_so_far < tail_size:
        margins, count = tested.found_margins[:, index], tested.count_so_far
    threshold, *tail = np.sort(margins)[-tail_size - 1 :]
    return float(threshold + (np.mean(tail) - threshold) * math.log(tail_size / count / chance))
