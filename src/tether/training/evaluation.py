"""Plays whole episodes with a policy, and judges its limits on them."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tether.envs.batch import Batch
from tether.envs.seeds import Stream, derive
from tether.limits.limit import Limit
from tether.limits.verdict import Verdict, judge
from tether.networks.acting import Acting
from tether.networks.actor import Controller

# Where an environment sets no time limit and the user gives none, an episode is cut here, and the result says so.
LONGEST_EPISODE = 10_000


class Stopped(Exception):
    """The user asked to stop in the middle of an evaluation."""


class Episodes(NamedTuple):
    totals: np.ndarray  # [episode, signal]
    lengths: np.ndarray
    cut: int
    steps: int

    def joined(self, more: "Episodes") -> "Episodes":
        totals, lengths = np.concatenate([self.totals, more.totals]), np.concatenate([self.lengths, more.lengths])
        return Episodes(totals, lengths, self.cut + more.cut, self.steps + more.steps)


class Player:
    """Plays on one batch. Each call goes on in its stream of seeds from `first_episode`."""

    def __init__(self, batch: Batch, like: Controller, seed: int, cap: int | None, stop: Callable[[], bool]) -> None:
        self._batch, self._seed, self._stop, self.cap = batch, seed, stop, cap or LONGEST_EPISODE
        self._acting = Acting(dataclasses.replace(like, epsilon=None))
        self._limited = cap is not None
        # The actor's leaves, by path: the environment need not give those that only the critic saw.
        parts = {
            leaf.path: part for leaf, part in zip(batch.spaces.observation, batch.board.current.parts, strict=True)
        }
        encoder = like.actor.torso.encoder
        used = encoder.own_leaves + encoder.custom_leaves
        seen = tuple(parts[leaf.path] if index in used else None for index, leaf in enumerate(encoder.leaves))
        self._seen = batch.board.current._replace(parts=seen)
        self.steps = 0

    def play(
        self, controller: Controller, count: int, *, sample: bool, stream: Stream, first_episode: int = 0
    ) -> Episodes:
        """Each copy plays its share. Taking the first episodes to end would favour short ones."""
        batch, board, controller = self._batch, self._batch.board, dataclasses.replace(controller, epsilon=None)
        self._acting.use(controller)
        owed = (count + np.arange(batch.copies)[::-1]) // batch.copies
        rng = np.random.default_rng(derive(self._seed, stream, Stream.NOISE, first_episode))
        found: list[list[tuple[np.ndarray, int]]] = [[] for _ in owed]
        cut = steps = 0
        while owed.any():
            # A copy whose episode is cut waits for the rest. Then all who still owe episodes start new ones.
            batch.reset(self._seed, stream, first_episode + np.array([len(episodes) for episodes in found]))
            memory = np.zeros((batch.copies, controller.actor.torso.memory_size), np.float32)
            board.active[:] = owed > 0
            while board.active.any():
                if self._stop():
                    raise Stopped
                noise = rng.standard_normal((batch.copies, controller.noise_size), np.float32) if sample else None
                action, memory = self._acting(self._seen, memory, noise)
                batch.step(controller.squash(action))
                steps += batch.real_steps
                memory[batch.ended | ~board.real] = 0
                too_long = ~batch.ended & (board.age >= self.cap) & (not self._limited)
                for copy in np.flatnonzero((batch.ended | too_long) & board.active):
                    found[copy].append((batch.totals[copy].copy(), int(board.age[copy])))
                    owed[copy], cut = owed[copy] - 1, cut + int(too_long[copy])
                    board.active[copy] = owed[copy] > 0 and not too_long[copy]
        totals, lengths = zip(*(episode for episodes in found for episode in episodes), strict=True)
        self.steps += steps
        return Episodes(np.array(totals), np.array(lengths), cut, steps)


@dataclass(frozen=True, eq=False)
class Evaluation:
    """`costs` holds each episode's sum. `cut` counts the episodes that never ended and were stopped at a cap."""

    returns: np.ndarray
    lengths: np.ndarray
    costs: dict[str, np.ndarray]
    verdicts: dict[str, Verdict]
    sampled: bool
    cut: int
    steps: int

    @staticmethod
    def of(episodes: Episodes, limits: Sequence[Limit], sampled: bool) -> "Evaluation":
        costs = {limit.name: episodes.totals[:, 1 + index] for index, limit in enumerate(limits)}
        verdicts = {limit.name: judge(limit, costs[limit.name], episodes.lengths) for limit in limits}
        return Evaluation(
            episodes.totals[:, 0], episodes.lengths, costs, verdicts, sampled, episodes.cut, episodes.steps
        )

    @property
    def mean_return(self) -> float:
        return float(self.returns.mean())

    def as_json(self) -> dict[str, Any]:
        def finite(verdict: Verdict) -> dict[str, Any]:
            return {k: None if v in (np.inf, -np.inf) else v for k, v in dataclasses.asdict(verdict).items()}

        return {
            "episodes": len(self.returns),
            "mean_return": self.mean_return,
            "std_return": float(self.returns.std()),
            "mean_length": float(self.lengths.mean()),
            "sampled": self.sampled,
            "cut": self.cut,
            "steps": self.steps,
            "verdicts": {name: finite(verdict) for name, verdict in self.verdicts.items()},
            "returns": self.returns.tolist(),
        }

    def __str__(self) -> str:
        lines = [
            f"return {self.mean_return:.5g} ± {self.returns.std():.3g} over {len(self.returns)} episodes "
            f"of {self.lengths.mean():.0f} steps, acting {'by sampling' if self.sampled else 'greedily'}"
        ]
        if self.cut:
            lines.append(self.cut_notice)
        return "\n".join([*lines, *map(str, self.verdicts.values())])

    __repr__ = __str__

    @property
    def cut_notice(self) -> str:
        return (
            f"{self.cut} episodes had not ended after {LONGEST_EPISODE:,} steps, and were cut there. "
            "Set max_episode_steps to choose the cap."
        )
