"""Follows each cost through an episode, for what its sum does not show."""

from typing import NamedTuple

import numpy as np

from tether.envs.batch import Batch, random_actions
from tether.envs.environment import Environment
from tether.envs.seeds import Stream
from tether.limits.limit import Limit

_PROBED_STEPS = 16


class CostTrace(NamedTuple):
    """Of the values that the user defined. The last axis has a column for the reward, unused, and one for each cost."""

    first: np.ndarray
    last: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray
    rises: np.ndarray  # how many steps took it further from zero, the first step included
    falls: np.ndarray  # how many took it nearer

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
        board = batch.board
        stepped = (board.active & board.real)[:, None]
        values = board.values
        size, size_before = np.abs(values), np.abs(self.last)
        np.add(self.rises, size > size_before, out=self.rises, where=stepped)
        np.add(self.falls, size < size_before, out=self.falls, where=stepped)
        np.minimum(self.lowest, values, out=self.lowest, where=stepped)
        np.maximum(self.highest, values, out=self.highest, where=stepped)
        np.copyto(self.first, values, where=stepped & (board.age == 1)[:, None])
        np.copyto(self.last, values, where=stepped)

    def looks_like_running_total(self, column: int) -> bool:
        """Whether, in every episode, the cost starts small and never falls back. A flag that rises once does not."""
        starts_small = np.abs(self.first[:, column]).sum() <= np.abs(self.last[:, column]).sum() / 2
        return bool(starts_small and not self.falls[:, column].any() and (self.rises[:, column] > 1).any())


def running_total_advice(limit: Limit) -> str:
    flag = f"{limit.name}{'=' if limit.sign > 0 else '>='}{limit.bound:.12g}"
    stated = f"{flag}/step" if limit.per == "step" else flag
    return (
        "it only grows during an episode, so it looks like a running total, and the limit adds up its value at every "
        f'step. To limit its final value, give of="final" (--limit "{flag}/final"). '
        f'If the sum is meant, give of="sum" (--limit "{stated}/sum").'
    )


def suspected_running_totals(environment: Environment, limits: tuple[Limit, ...]) -> list[str]:
    """Plays a few steps at random, so that the user hears of a running total before training and not only after it."""
    # An event counts the same whether it is given as it happens or as a total.
    columns = {column: limit for column, limit in enumerate(limits, 1) if limit.of is None and limit.bound != 0}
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
        if trace.looks_like_running_total(column) and trace.rises[:, column].max() > max(steps / 2, 3)
    ]
