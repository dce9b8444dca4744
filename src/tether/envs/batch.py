"""The one interface to any simulator: steps in, checked transitions out."""

from typing import Any

import numpy as np

from tether.envs.board import Simulator, whereabouts
from tether.envs.seeds import Stream, derive
from tether.envs.watchdog import Watchdog
from tether.errors import RunFailed
from tether.spaces import Observation

_LARGEST = float(np.finfo(np.float32).max)


class Batch:
    """Copies of an environment. After `step`, the board holds the transition, and `totals` each episode's sums.

    `first_copy` is the number of the board's first copy among those of all processes. With `rows`, it is the share
    of the board that its simulator steps. `steps` counts its calls of `step` since the last reset.
    """

    def __init__(
        self, simulator: Simulator, watchdog: Watchdog, first_copy: int = 0, workers: int = 0, rows: range | None = None
    ) -> None:
        self.simulator, self.watchdog, self.first_copy = simulator, watchdog, first_copy
        self.board, self._first_row = simulator.board.part(rows) if rows else simulator.board, rows.start if rows else 0
        self.spaces, self.copies, self.workers = self.board.spaces, self.board.copies, workers
        self.totals, self.ended = self.board.totals, self.board.ended
        self.real_steps, self.steps = 0, 0

    def reset(
        self, seed: int, stream: Stream, episodes: np.ndarray | int = 0, active: Any = True, shared: bool = False
    ) -> None:
        """Starts the given episode of each copy's stream. Separate copies that are not `active` are left alone.

        If the stream is `shared`, the copies take its seeds in turn, so their number does not change which are played.
        """
        board = self.board
        if shared:
            board.seeds[:] = derive(seed, stream, 0)
            board.stride[:] = self.copies
            board.offset[:] = np.arange(self.copies)
        else:
            board.seeds[:] = [derive(seed, stream, self.first_copy + copy) for copy in range(self.copies)]
            board.stride[:] = 1
            board.offset[:] = 0
        board.episode[:], board.age[:], board.attempt[:], board.active[:] = episodes, 0, 0, active
        self.totals[:], self.ended[:], self.steps = 0, False, 0
        self.watchdog.run(self.simulator.reset, self.whereabouts)
        board.lost[:] = False
        self._check(board.current, "the first observation")
        self._check_masks()

    def post(self, actions: np.ndarray | tuple) -> None:
        parts = actions if isinstance(actions, tuple) else self.spaces.actions.for_environment(actions)
        for shared, part in zip(self.board.actions, parts, strict=True):
            shared[...] = part

    def step(self, actions: np.ndarray | tuple) -> None:
        """Takes what `Actions.decode` takes or gives. Where `board.real` is then false, a copy made no transition."""
        board = self.board
        self.post(actions)
        # This runs between all steps, with caches left cold by the simulator, so each NumPy call that is saved shows.
        if np.count_nonzero(self.ended):
            board.age[self.ended], self.totals[self.ended] = 0, 0
        board.age += 1
        self.steps += 1
        self.watchdog.run(self.simulator.step, self.whereabouts)
        np.logical_or(board.terminated, board.truncated, self.ended)
        self.real_steps = int(np.count_nonzero(board.real))
        if self.real_steps < self.copies:
            board.age -= ~board.real
            board.signals[~board.real] = 0
            self.ended &= board.real
            board.age[board.lost], self.totals[board.lost], board.lost[:] = 0, 0, False
        self._check(board.reached, "observation")
        if not np.vdot(board.signals, board.signals) <= _LARGEST:
            for copy, column in np.argwhere(~(np.abs(board.signals) <= _LARGEST)):
                field = f"the cost {self.simulator.costs.costs[column - 1].name!r}" if column else "the reward"
                raise self._fault(copy, f"{field} is {board.signals[copy, column]}", " or the cost" * bool(column))
        if np.count_nonzero(self.ended):
            self._check(board.current, "after a reset, observation")
        self._check_masks()
        self.totals += board.signals

    def outcome(self, copy: int) -> np.ndarray:
        """Its last step as one row: the reward, whether the episode ended, the observation and the costs."""
        parts = [part[copy].ravel() for part in self.board.reached.parts]
        return np.concatenate([[self.board.signals[copy, 0], self.ended[copy]], *parts, self.board.signals[copy, 1:]])

    def whereabouts(self) -> str:
        return whereabouts(self.simulator, self.first_copy)

    def close(self) -> None:
        self.simulator.close()

    def _check(self, observation: Observation, root: str) -> None:
        for leaf, part in zip(self.spaces.observation, observation.parts, strict=True):
            faults = leaf.faults(part)
            if faults is not None:
                faults[~self.board.active] = False
                for copy, *entry in np.argwhere(faults)[:1].tolist():
                    outside = ", outside its space" if leaf.kind == "choice" else ""
                    raise self._fault(copy, f"{leaf.name(root)}{entry or ''} is {part[copy, *entry]}{outside}")

    def _check_masks(self) -> None:
        if (mask := self.spaces.legal(self.board.current)) is not None:
            # A copy that is about to spend a step on its reset still shows its last observation.
            due = self.board.active & ~(self.ended & self.simulator.lingers)
            for copy in np.flatnonzero(self.spaces.actions.stuck(mask) & due):
                raise self._fault(copy, "the action mask leaves no legal action, yet the episode has not ended")

    def _fault(self, copy: Any, what: str, also: str = "") -> RunFailed:
        return RunFailed(
            f"copy {self.first_copy + self._first_row + copy}, step {self.steps} "
            f"(step {self.board.age[copy]} of its episode): {what}. "
            f"Mend the environment{also}; `tether check` helps to find such faults."
        )


def random_actions(batch: Batch, rng: np.random.Generator) -> np.ndarray:
    """A legal raw action for each copy, drawn uniformly."""
    actions, mask = batch.spaces.actions, batch.spaces.legal(batch.board.current)
    scores = rng.random((batch.copies, sum(actions.choices))) + (0 if mask is None else mask)
    choices = np.split(scores, np.cumsum(actions.choices), axis=1)[:-1]
    columns = [rng.uniform(-1, 1, (batch.copies, actions.continuous)), *(c.argmax(1, keepdims=True) for c in choices)]
    return np.hstack(columns).astype(np.float32)
