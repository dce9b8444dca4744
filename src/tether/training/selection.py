"""Chooses the policy to ship, and its way of acting, on episodes that play no part in its verdict."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from tether.envs.seeds import Stream
from tether.limits.limit import Limit
from tether.limits.verdict import FEWEST_EPISODES, MOST_EPISODES, samples_of
from tether.networks.actor import Controller
from tether.training.candidates import violation
from tether.training.evaluation import Episodes, Player

# The share of the training budget that selection may spend on top, over this many rounds that each halve the field.
SELECTION_SHARE, _ROUNDS, _FEWEST_PER_ROUND = 0.15, 3, 2
# A verdict's upper bound lies about this many standard errors above its mean.
_BOUND_ERRORS = 2.5


class Choice(NamedTuple):
    controller: Controller
    steps: int
    sample: bool


@dataclass(eq=False)
class _Entry:
    choice: Choice
    episodes: Episodes

    @property
    def reward(self) -> float:
        return float(self.episodes.totals[:, 0].mean())

    def outlook(self, limits: Sequence[Limit], verdict_count: int, hope: float) -> tuple[float, float]:
        """Its violation, and the chance that every verdict would be `met`, with costs `hope` standard errors lower."""
        totals, lengths, bounds = self.episodes.totals, self.episodes.lengths, np.array([x.at_most for x in limits])
        samples = np.array([samples_of(limit, totals[:, 1 + i], lengths) for i, limit in enumerate(limits)])
        samples = samples.reshape(len(limits), len(lengths))
        spread = samples.std(1, ddof=1)
        own_error, verdict_error = spread / np.sqrt(len(lengths)), spread / np.sqrt(verdict_count)
        mean = samples.mean(1) - hope * own_error
        room = bounds - mean - _BOUND_ERRORS * verdict_error
        chances = special.ndtr(room / np.maximum(np.hypot(own_error, verdict_error), 1e-30))
        return violation(mean, bounds, limits), float(np.where(spread > 0, chances, 1).prod())


def _ranked(entries: list[_Entry], limits: Sequence[Limit], verdict_count: int, hope: float) -> list[_Entry]:
    """Those inside the limits by return, then the rest by violation.

    Near a limit, the highest return is often the luckiest costs. So a return is weighed by the chance of a verdict of
    `met`, and one that is not is taken to forfeit as much as the whole return.
    """
    rewards = [entry.reward for entry in entries]
    forfeit = min(rewards) - max(map(abs, rewards)) - 1e-12

    def rank(entry: _Entry) -> tuple[float, float]:
        over, chance = entry.outlook(limits, verdict_count, hope)
        return over, -chance * (entry.reward - forfeit)

    return sorted(entries, key=rank)


def verdict_episodes(steps: float, episode_length: float) -> int:
    return int(np.clip(steps / episode_length, FEWEST_EPISODES, MOST_EPISODES))


def select(
    player: Player, choices: Sequence[Choice], limits: Sequence[Limit], episodes: float, verdict_count: int
) -> Choice:
    """Spends about `episodes` on the `choices`, or on as many of the first as that pays for."""
    each_round, played = episodes / _ROUNDS, 0

    def play(choice: Choice, count: int) -> Episodes:
        return player.play(
            choice.controller, count, sample=choice.sample, stream=Stream.SELECTION, first_episode=played
        )

    def share(field: int) -> int:
        return int(np.clip(each_round / field, _FEWEST_PER_ROUND, MOST_EPISODES))

    choices = choices[: max(4, int(each_round / _FEWEST_PER_ROUND))]
    count = share(len(choices))
    entries = [_Entry(choice, play(choice, count)) for choice in choices]
    for _ in range(_ROUNDS - 1):
        # Few episodes say little. So those go on who would be best with good luck, with none, and with bad.
        hopeful, plain, wary = (_ranked(entries, limits, verdict_count, hope) for hope in (1.5, 0, -1.5))
        kept = [plain[0], wary[0], *itertools.chain(*zip(hopeful, plain, strict=True))]
        entries = list(dict.fromkeys(kept))[: max(3, len(entries) // 2)]
        played, count = played + count, share(len(entries))
        entries = [_Entry(x.choice, x.episodes.joined(play(x.choice, count))) for x in entries]
    return _ranked(entries, limits, verdict_count, hope=0)[0].choice
