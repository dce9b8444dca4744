"""Follows each cost through an episode, for what its sum does not show."""

from typing import NamedTuple

import numpy as np

from tether.envs.batch import Batch, random_actions
from tether.envs.environment import Environment
from tether.envs.seeds import Stream
from tether.limits.limit import Limit, percent

_PROBED_STEPS = 16
# A running total gains at least this share of its final value after its first.
_LEAST_GROWTH = 0.25
# A noisy meter falls back by at most this share of what it gains.
_MOST_DECLINE = 0.1


class CostTrace(NamedTuple):
    """Of the values that the user defined. The last axis has a column for the reward, unused, and one for each cost."""

    last: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray
    # The rest pass over the steps whose value is 0, since a total may be given on some steps only.
    latest: np.ndarray
    rises: np.ndarray  # how many steps took it further from zero
    growth: np.ndarray  # by how much it rose in all, after its first value
    decline: np.ndarray  # by how much it fell in all

    @staticmethod
    def blank(shape: tuple[int, ...]) -> "CostTrace":
        trace = CostTrace(*np.zeros((len(CostTrace._fields), *shape)))
        trace.clear(np.s_[:])
        return trace

    def clear(self, rows: int | slice) -> None:
        for array in self:
            array[rows] = 0
        self.lowest[rows] = np.inf
        self.highest[rows] = -np.inf

    def add(self, batch: Batch) -> None:
        """Takes in the step that the batch's active copies have just made."""
        step_buffer = batch.step_buffer
        stepped = (step_buffer.active & step_buffer.real)[:, None]
        values = step_buffer.values
        given = stepped & (values != 0)
        change = np.abs(values) - np.abs(self.latest)
        np.add(self.rises, change > 0, out=self.rises, where=given)
        np.add(self.growth, np.maximum(change, 0), out=self.growth, where=given & (self.latest != 0))
        np.add(self.decline, np.maximum(-change, 0), out=self.decline, where=given)
        np.copyto(self.latest, values, where=given)
        np.minimum(self.lowest, values, out=self.lowest, where=stepped)
        np.maximum(self.highest, values, out=self.highest, where=stepped)
        np.copyto(self.last, values, where=stepped)

    def looks_like_running_total(self, column: int, limit: Limit) -> bool:
        """Whether the cost grows through each episode and hardly falls back. A flag that rises once does not.

        A limit per step is often on a speed or a level, which rises and settles. That must never fall back at all.
        """
        growth = self.growth[:, column].sum()
        grows = growth > _LEAST_GROWTH * np.abs(self.latest[:, column]).sum()
        allowed_decline = _MOST_DECLINE * growth if limit.per == "episode" else 0
        return bool(grows and self.decline[:, column].sum() <= allowed_decline)


def running_total_advice(limit: Limit) -> str:
    flag = f"{limit.name}{'=' if limit.sign > 0 else '>='}{limit.bound:.12g}"
    stated = f"{flag}/step" if limit.per == "step" else flag
    chance = "" if limit.chance is None else f"@{percent(limit.chance)}"
    return (
        "it grows during an episode, so it looks like a running total, and the limit adds up its value at every "
        f'step. To limit its final value, give of="final" (--limit "{flag}/final{chance}"). '
        f'If the sum is meant, give of="sum" (--limit "{stated}/sum{chance}").'
    )


def suspected_running_totals(environment: Environment, limits: tuple[Limit, ...]) -> list[str]:
    """Plays a few steps at random, so that the user hears of a running total before training and not only after it."""
    # An event counts the same whether it is given as it happens or as a total.
    columns = {column: limit for column, limit in enumerate(limits, 1) if limit.of is None and limit.at_most != 0}
    if not columns:
        return []
    batch = environment.trial_batch()
    try:
        trace = CostTrace.blank(batch.totals.shape)
        rng = np.random.default_rng(0)
        batch.reset(0, Stream.PROBE)
        for _ in range(_PROBED_STEPS):
            batch.step(random_actions(batch, rng))
            trace.add(batch)
            if batch.ended.any():
                break
    finally:
        batch.close()
    # A few steps show little, so here the cost must also have risen on most of them.
    steps = batch.steps
    return [
        f'the cost of limit "{limit.name}": {running_total_advice(limit)}'
        for column, limit in columns.items()
        if trace.looks_like_running_total(column, limit) and trace.rises[:, column].max() > max(steps / 2, 3)
    ]
