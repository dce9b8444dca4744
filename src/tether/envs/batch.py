"""The one interface to any simulator: steps in, checked transitions out."""

from typing import Any

import numpy as np

from tether.envs.board import Simulator
from tether.envs.seeds import Stream, derive
from tether.errors import RunFailed
from tether.spaces import Observation

_LARGEST = float(np.finfo(np.float32).max)


class Batch:
    """Copies of an environment. After `step`, the board holds the transition, and `totals` each episode's sums.

    `first_copy` is the number of its first copy among those of all processes.
    """

    def __init__(self, simulator: Simulator, first_copy: int = 0, workers: int = 0) -> None:
        self.simulator, self.board, self._first_copy = simulator, simulator.board, first_copy
        self.spaces, self.copies, self.workers = self.board.spaces, self.board.copies, workers
        self.totals, self.ended = self.board.totals, np.zeros(self.copies, bool)
        self.real_steps, self._steps, self._any_ended = 0, 0, False

    def reset(self, seed: int, stream: Stream, episodes: np.ndarray | int = 0) -> None:
        """Starts the given episode of each copy's stream."""
        board = self.board
        board.seeds[:] = [derive(seed, stream, self._first_copy + copy) for copy in range(self.copies)]
        board.episode[:], board.age[:], board.active[:] = episodes, 0, True
        self.totals[:], self.ended[:], self._steps = 0, False, 0
        self.simulator.reset()
        self._check(board.current, "the first observation")
        self._check_masks()

    def post(self, actions: np.ndarray) -> None:
        for shared, part in zip(self.board.actions, self.spaces.actions.for_environment(actions), strict=True):
            shared[...] = part

    def step(self, actions: np.ndarray) -> None:
        """Takes what `Actions.decode` does. Where `board.real` is then false, that copy made no transition."""
        board = self.board
        self.post(actions)
        # This runs between all steps, with caches left cold by the simulator, so each NumPy call that is saved shows.
        if self._any_ended:
            board.age[self.ended], self.totals[self.ended] = 0, 0
        board.age += 1
        self._steps += 1
        self.simulator.step()
        self.ended, self.real_steps = board.terminated | board.truncated, int(np.count_nonzero(board.real))
        if self.real_steps < self.copies:
            board.age -= ~board.real
            board.signals[~board.real] = 0
            self.ended &= board.real
        self._any_ended = bool(np.count_nonzero(self.ended))
        self._check(board.reached, "observation")
        if not np.vdot(board.signals, board.signals) <= _LARGEST:
            for copy, column in np.argwhere(~(np.abs(board.signals) <= _LARGEST)):
                field = f"the cost {self.simulator.costs.costs[column - 1].name!r}" if column else "the reward"
                raise self._fault(copy, f"{field} is {board.signals[copy, column]}", " or the cost" * bool(column))
        if self._any_ended:
            self._check(board.current, "after a reset, observation")
        self._check_masks()
        self.totals += board.signals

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
        if self.spaces.masked:
            for copy in np.flatnonzero(self.spaces.actions.stuck(self.board.current.mask) & self.board.active):
                raise self._fault(copy, "the action mask leaves no legal action, yet the episode has not ended")

    def _fault(self, copy: Any, what: str, also: str = "") -> RunFailed:
        return RunFailed(
            f"copy {self._first_copy + copy}, step {self._steps} (step {self.board.age[copy]} of its episode): "
            f"{what}. Mend the environment{also}; `tether check` helps to find such faults."
        )
