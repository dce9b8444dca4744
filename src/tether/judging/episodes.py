"""Plays whole episodes with any controller."""

import contextlib
import math
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tether.envs.batch import Batch
from tether.envs.environment import LONGEST_EPISODE
from tether.envs.seeds import Stream, derive
from tether.judging.external import External
from tether.judging.pilots import ExternalPilot, Networks, Pilot
from tether.judging.tape import Tape
from tether.networks import Controller

# Of an environment that never ends, each episode is a stretch of this many steps from a reset.
STRETCH = 10_000
_BLOCKS, _KEPT_STEPS, _APART = 20, 2000, 2**40


class Stopped(Exception):
    """The user asked to stop in the middle of an evaluation."""


class OutOfSteps(Exception):
    """The episodes that were asked for did not fit in the steps that were allowed."""


class Episodes(NamedTuple):
    """Each array has a row for each episode. A signal is the reward or a cost."""

    totals: np.ndarray  # [episode, signal]
    lengths: np.ndarray
    cut: np.ndarray  # it had not ended, and was stopped
    overlooked: np.ndarray  # [episode, signal]: by how much its last state was worse than any that a cost read
    lowest: np.ndarray  # [episode, signal]: of 0 and its steps
    highest: np.ndarray
    copies: np.ndarray  # which one played it
    turns: np.ndarray  # its number in that copy's stream
    openings: np.ndarray  # a hash of its first observation
    failures: np.ndarray  # [episode, 2]: those of its copy since its last episode, made good and not

    def joined(self, more: "Episodes") -> "Episodes":
        return Episodes(*map(np.concatenate, zip(self, more, strict=True)))


class Reach(NamedTuple):
    """How far episodes are played where the environment has no time limit.

    The first to last for `stretch` steps goes on alone, as a scout, for up to `longest`. If it ends, all are played
    to their ends. If not, the environment is taken never to end, and each episode is cut at `stretch`.
    """

    stretch: int = STRETCH
    longest: int = LONGEST_EPISODE


class Player:
    """Plays on one batch.

    `actions` are its latest. `long_run` is set once a scout has not ended: the mean signals of a step, in
    each of some equal blocks of its run.
    """

    def __init__(self, batch: Batch, seed: int, reach: Reach | None) -> None:
        self._batch, self._seed, self._networks = batch, seed, Networks(batch)
        self.reach, self.copies, self.steps = reach, batch.copies, 0
        self._scouted = self._ends = False
        self.actions: deque[list[np.ndarray]] = deque(maxlen=_KEPT_STEPS)
        self.long_run: np.ndarray | None = None
        batch.board.judging[0] = True

    @property
    def cut_at(self) -> float:
        if self.reach is None:
            return math.inf
        return self.reach.longest if self._ends else self.reach.stretch

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """To another controller, whose episodes may end where these did not, or go on otherwise."""
        own = self._scouted, self._ends, self.long_run, self.actions
        self._scouted, self._ends, self.long_run, self.actions = False, False, None, deque(maxlen=0)
        try:
            yield
        finally:
            self._scouted, self._ends, self.long_run, self.actions = own

    def pilot(self, controller: Controller | External | Pilot) -> Pilot:
        if isinstance(controller, Controller):
            return self._networks.pilot(controller)
        return ExternalPilot(self._batch, controller) if isinstance(controller, External) else controller

    def play(
        self,
        controller: Controller | External | Pilot,
        count: int,
        *,
        sample: bool,
        stream: Stream,
        first_episode: int = 0,
        until: float = math.inf,
        scouting: bool = True,
        watch: Callable[[int], bool] = lambda _: False,
        tape: Tape | None = None,
    ) -> Episodes:
        """Each copy plays its share, from `first_episode` in its stream of seeds, since taking the first episodes to
        end would favour short ones. Raises `OutOfSteps` rather than let `steps` pass `until`. `watch` is told
        `steps`, and stops the play by returning True.
        """
        batch, board = self._batch, self._batch.board
        pilot = self.pilot(controller)
        owed = (count + np.arange(batch.copies)[::-1]) // batch.copies
        rng = np.random.default_rng(derive(self._seed, stream, Stream.NOISE, first_episode))
        found: list[list[tuple]] = [[] for _ in owed]
        (lowest, highest), counted = np.zeros((2, *batch.totals.shape)), board.failures.copy()

        def step() -> None:
            if watch(self.steps):
                raise Stopped
            if self.steps + batch.copies > until:
                raise OutOfSteps
            if tape is not None:
                tape.before(batch)
            batch.step(actions := pilot.act(rng if sample else None))
            if tape is not None:
                tape.after(batch)
            self.actions.append([part[board.active & board.real] for part in actions])
            self.steps += batch.real_steps
            pilot.begin(batch.ended | ~board.real)
            np.minimum(lowest, board.signals, out=lowest)
            np.maximum(highest, board.signals, out=highest)

        def episode(copy: int) -> tuple:
            ended, turn = batch.ended[copy], first_episode + len(found[copy])
            arrays = board.overlooked[copy] * ended, lowest[copy].copy(), highest[copy].copy()
            return batch.totals[copy].copy(), int(board.age[copy]), not ended, *arrays, copy, turn, openings[copy]

        while owed.any():
            # A copy whose episode is cut waits for the rest. Then all who still owe episodes start new ones.
            due, turns = owed > 0, first_episode + np.array([len(episodes) for episodes in found])
            if pilot.alone:
                due, turns = np.arange(batch.copies) == due.argmax(), turns[due.argmax()]
                # Copies that draw from one generator would be dealt the same episodes in each one's turn.
                turns = turns + _APART * due.argmax() * getattr(batch.simulator, "one_generator", False)
            batch.reset(self._seed, stream, turns, due if pilot.alone else True)
            lowest[:], highest[:], board.active[:] = 0, 0, due
            pilot.begin(np.s_[:])
            openings = [self._opening(copy) for copy in range(batch.copies)]
            while board.active.any():
                step()
                over = (batch.ended | (board.age >= self.cut_at)) & board.active
                done = {copy: episode(copy) for copy in np.flatnonzero(over).tolist()}
                long = [copy for copy in done if not batch.ended[copy]]
                if long and scouting and not self._scouted:
                    self._scout(long[0], step)
                    if self._ends:
                        done = {copy: row for copy, row in done.items() if copy not in long}
                        done[long[0]] = episode(long[0])
                for copy, row in done.items():
                    found[copy].append((*row, board.failures[copy] - counted[copy]))
                    owed[copy], counted[copy] = owed[copy] - 1, board.failures[copy]
                    board.active[copy] &= owed[copy] > 0 and copy not in long
                    lowest[copy], highest[copy], openings[copy] = 0, 0, self._opening(copy)
                # Once one has run to the longest without an end, no sum can be judged, and the rest need not.
                self._ends &= not any(board.age[copy] >= self.cut_at and not batch.ended[copy] for copy in long)
        return Episodes(*map(np.array, zip(*(row for rows in found for row in rows), strict=True)))

    def _scout(self, copy: int, step: Callable[[], None]) -> None:
        """Leaves every copy inactive."""
        batch, board = self._batch, self._batch.board
        assert self.reach
        board.active[:] = np.arange(batch.copies) == copy
        marks = [(self.reach.stretch, batch.totals[copy].copy())]
        block = max(1, (self.reach.longest - self.reach.stretch) // _BLOCKS)
        while not batch.ended[copy] and board.age[copy] < self.reach.longest:
            step()
            if board.age[copy] == marks[-1][0] + block:
                marks.append((marks[-1][0] + block, batch.totals[copy].copy()))
        self._scouted, self._ends, board.active[:] = True, bool(batch.ended[copy]), False
        if not self._ends:
            self.long_run = np.diff([totals for _, totals in marks], axis=0) / block

    def _opening(self, copy: int) -> Any:
        return zlib.crc32(b"".join(part[copy].tobytes() for part in self._batch.board.current.parts))
