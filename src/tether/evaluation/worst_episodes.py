"""Keeps the few episodes of a compiled plant that have come nearest to a breach, so that training can replay them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tether.algorithms.model_gradient import is_unstable
from tether.evaluation.compiled_episodes import Played
from tether.plants.episode import Draws
from tether.rollout.closed_loop import ClosedLoop

# An episode near another has this share of its draws made afresh.
_REDRAWN_SHARE = 0.25


class WorstEpisodes(NamedTuple):
    loop: ClosedLoop
    play: Callable[[Draws], Played]
    on_event: np.ndarray  # for each limit

    def updated(
        self, kept: Draws, new: Draws, played: Played, searched: int, rng: np.random.Generator
    ) -> tuple[Draws, np.ndarray]:
        """The worst among those `kept`, the `new` ones that were `played`, `searched` more near those, and any cases.

        A breach that needs several unlucky draws at once is far likelier near an episode that has most of them.
        The second result has the scaled margins of all these episodes.
        """
        count = len(kept.shares)
        new_dangers = self._dangers(played)
        if not new_dangers.size:
            return kept, played.scaled_margins
        parents = np.resize(_worst_rows(new_dangers, count), searched)
        fresh = self.loop.random_draws(rng, searched, self.loop.steps)
        # A breach is likeliest near the ends of the ranges, which the arcsine distribution favours.
        fresh_shares = np.sin(np.pi / 2 * fresh.shares) ** 2
        near = Draws(
            shares=np.where(rng.random(fresh.shares.shape) < _REDRAWN_SHARE, fresh_shares, new.shares[parents]),
            noise=np.where(rng.random((searched, 1, 1)) < _REDRAWN_SHARE, fresh.noise, new.noise[parents]),
        )
        others = _joined(kept, near)
        if self.loop.cases:
            others = _joined(others, self.loop.draws(self.loop.cases))
        others_played = self.play(others)
        worst = _worst_rows(np.concatenate([self._dangers(others_played), new_dangers]), count)
        # An episode that is kept stays in its row, because training may be in the middle of it.
        rows = np.arange(count)
        rows[~np.isin(rows, worst)] = worst[worst >= count]
        worst_draws = Draws._make(array[rows].astype(np.float32) for array in _joined(others, new))
        return worst_draws, np.concatenate([others_played.scaled_margins, played.scaled_margins])

    def _dangers(self, played: Played) -> np.ndarray:
        """A column for each limit on an event. An unstable plant has one more, for the episodes that get away."""
        margins = played.scaled_margins[:, self.on_event]
        if not is_unstable(self.loop):
            return margins
        return np.column_stack([margins, np.where(played.has_failed, np.inf, -played.totals[:, 0])])


def _worst_rows(dangers: np.ndarray, count: int) -> np.ndarray:
    """The columns take turns to name their worst row."""
    ranks = (-dangers).argsort(0).argsort(0).min(1)
    return ranks.argsort(kind="stable")[:count]


def _joined(first: Draws, second: Draws) -> Draws:
    return Draws._make(np.concatenate(pair) for pair in zip(first, second, strict=True))
