"""Follows each cost through an episode, to find its peak and its final value, and whether it is a running total."""

import contextlib
from typing import Any, NamedTuple

import numpy as np

from tether.envs.batch import Batch, random_actions
from tether.envs.environment import Environment
from tether.envs.seeds import Stream
from tether.limits.limit import Limit, percent

# The check before training takes this many random steps.
_PROBED_STEPS = 16
# A running total gains at least this share of its final value after its first value.
_MIN_GROWTH = 0.25
# A running total that is measured with noise falls back by at most this share of what it gains.
_MAX_DECLINE = 0.1


class CostTrace(NamedTuple):
    """Running statistics of each cost's values, as the user defined them, over an episode.

    Each array is [episode, column]. Column 0 is for the reward, and is unused. Limit i has column 1 + i.
    The order of the fields is part of the format of a run's stored episodes.
    """

    last: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray
    # The remaining fields skip the steps whose value is 0, since a total may be given on some steps only.
    last_nonzero: np.ndarray
    rises: np.ndarray  # how many steps took the value further from zero
    growth: np.ndarray  # the sum of the rises in |value|, after its first value
    decline: np.ndarray  # the sum of the falls in |value|

    @staticmethod
    def blank(shape: tuple[int, ...]) -> "CostTrace":
        trace = CostTrace._make(np.zeros(shape) for _ in CostTrace._fields)
        trace.clear(np.s_[:])
        return trace

    def clear(self, rows: int | slice) -> None:
        for array in self:
            array[rows] = 0
        self.lowest[rows] = np.inf
        self.highest[rows] = -np.inf

    def after(self, values: Any, xp: Any) -> "CostTrace":
        """The trace after one more step. `xp` is `numpy` or `jax.numpy`."""
        is_nonzero = values != 0
        change = xp.where(is_nonzero, xp.abs(values) - xp.abs(self.last_nonzero), 0)
        return CostTrace(
            last=values,
            lowest=xp.minimum(self.lowest, values),
            highest=xp.maximum(self.highest, values),
            last_nonzero=xp.where(is_nonzero, values, self.last_nonzero),
            rises=self.rises + (change > 0),
            growth=self.growth + xp.where(self.last_nonzero != 0, xp.maximum(change, 0), 0),
            decline=self.decline + xp.maximum(-change, 0),
        )

    def add_step(self, batch: Batch) -> None:
        """Update the arrays in place, with the step that the batch's active environments have just taken."""
        step_buffer = batch.step_buffer
        stepped = (step_buffer.active & step_buffer.real)[:, None]
        # A step that lacks a cost has an infinite value under a limit on the peak.
        with np.errstate(invalid="ignore"):
            for array, updated in zip(self, self.after(step_buffer.values, np), strict=True):
                np.copyto(array, updated, where=stepped)

    def looks_like_running_total(self, column: int, limit: Limit) -> bool:
        """Whether the cost grows through each episode and hardly falls back. A flag that rises once does not count.

        A limit per step is often on a speed or a level, which rises and then holds. So under such a limit, a cost
        counts as a running total only if it never falls back at all.
        """
        growth = self.growth[:, column].sum()
        grows = growth > _MIN_GROWTH * np.abs(self.last_nonzero[:, column]).sum()
        allowed_decline = _MAX_DECLINE * growth if limit.per == "episode" else 0
        return bool(grows and self.decline[:, column].sum() <= allowed_decline)


def running_total_advice(limit: Limit) -> str:
    """Tell the user that a cost looks like a running total, and how to state either meaning of the limit."""
    relation = "=" if limit.sign > 0 else ">="
    flag = f"{limit.name}{relation}{limit.bound:.12g}"
    flag_with_units = f"{flag}/step" if limit.per == "step" else flag
    chance = "" if limit.chance is None else f"@{percent(limit.chance)}"
    return (
        "the cost grows during an episode, so it looks like a running total, and the limit adds up its value at every "
        f'step. To limit its final value, give of="final" (--limit "{flag}/final{chance}"). '
        f'If the sum is meant, give of="sum" (--limit "{flag_with_units}/sum{chance}").'
    )


def suspected_running_totals(environment: Environment, limits: tuple[Limit, ...]) -> list[str]:
    """Return a warning for each cost that looks like a running total over a few random steps.

    This lets the user hear of a running total before training, and not only after it.
    """
    # Skip a limit that says what it bounds (`of`). Skip `at_most=0` too, which any cost breaks, however it is summed.
    limits_by_column = {
        column: limit for column, limit in enumerate(limits, 1) if limit.of is None and limit.at_most != 0
    }
    if not limits_by_column:
        return []

    with contextlib.closing(environment.trial_batch()) as batch:
        trace = CostTrace.blank(batch.totals.shape)
        rng = np.random.default_rng(0)
        batch.reset(0, Stream.PROBE)
        for _ in range(_PROBED_STEPS):
            batch.step(random_actions(batch, rng))
            trace.add_step(batch)
            if batch.ended.any():
                break

    # A few steps show little, so here the cost must also have risen on most of them.
    rises_to_exceed = max(batch.steps / 2, 3)
    return [
        f'limit "{limit.name}": {running_total_advice(limit)}'
        for column, limit in limits_by_column.items()
        if trace.looks_like_running_total(column, limit) and trace.rises[:, column].max() > rises_to_exceed
    ]
