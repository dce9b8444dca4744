"""Chooses the policy to ship and its way of acting, then gives that one choice its verdict on fresh episodes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tether.envs.seeds import Stream
from tether.limits.limit import Limit
from tether.limits.verdict import FEWEST_EPISODES, MOST_EPISODES, samples_of
from tether.networks.actor import Controller
from tether.training.candidates import violation
from tether.training.evaluation import Episodes, Player

# The share of the training budget that selection may spend on top, over this many rounds that each halve the field.
SELECTION_SHARE, _ROUNDS, _FEWEST_PER_ROUND = 0.15, 3, 4
# A choice counts as safely inside a limit when its verdict would still be `met` after this much bad luck.
_SAFETY_ERRORS = 2.0


class Choice(NamedTuple):
    controller: Controller
    steps: int
    sample: bool


@dataclass
class _Entry:
    choice: Choice
    episodes: Episodes | None = None

    def rank(self, limits: Sequence[Limit], verdict_episodes: int, caution: float) -> tuple[float, ...]:
        """The highest return among those safely inside the limits; failing that, the nearest to being so."""
        assert self.episodes
        totals, lengths, bounds = self.episodes.totals, self.episodes.lengths, np.array([x.at_most for x in limits])
        samples = np.array([samples_of(limit, totals[:, 1 + i], lengths) for i, limit in enumerate(limits)])
        mean, spread = samples.mean(1), samples.std(1, ddof=1)
        reach = spread * (_SAFETY_ERRORS / math.sqrt(verdict_episodes) + caution / math.sqrt(len(lengths)))
        return violation(mean, bounds, limits), violation(mean + reach, bounds, limits), -totals[:, 0].mean()


def verdict_episodes(steps: float, episode_length: float) -> int:
    return int(np.clip(steps / episode_length, FEWEST_EPISODES, MOST_EPISODES))


def select(
    player: Player, choices: Sequence[Choice], limits: Sequence[Limit], steps: float, length: float, verdict_count: int
) -> Choice:
    """All entries of a round play the same episodes. Early rounds give the benefit of the doubt; the last gives none."""
    entries, played = [_Entry(choice) for choice in choices], 0
    for round_ in range(_ROUNDS):
        count = int(np.clip(steps / _ROUNDS / len(entries) / length, _FEWEST_PER_ROUND, MOST_EPISODES))
        for entry in entries:
            controller, _, sample = entry.choice
            more = player.play(controller, count, sample=sample, stream=Stream.SELECTION, first_episode=played)
            entry.episodes = entry.episodes.joined(more) if entry.episodes else more
        played += count
        caution = 1.0 if round_ == _ROUNDS - 1 else 0.0
        entries.sort(key=lambda entry: entry.rank(limits, verdict_count, caution))
        # The most cautious entry stays in too, in case the bolder ones prove to be over the limit.
        safest = min(entries, key=lambda entry: entry.rank(limits, verdict_count, 3.0))
        best = entries[0]
        entries = entries[: max(2, len(entries) // 2 - 1)]
        entries += [] if any(entry is safest for entry in entries) else [safest]
    return best.choice
