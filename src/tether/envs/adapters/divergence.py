"""Notices when MuJoCo's physics diverges. MuJoCo then resets the state and goes on, so the episode would look clean."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from tether.envs.object_graph import held_by
from tether.errors import RunFailed

_WARNINGS = ("mjWARN_BADQPOS", "mjWARN_BADQVEL", "mjWARN_BADQACC", "mjWARN_BADCTRL")
_DIVERGED = (
    "MuJoCo's physics diverged, and it went on from a reset state or with no control, so this is no real episode. "
    "Use a smaller timestep or an implicit integrator, or weaken the actuators."
)
_LOG_FILE = "MUJOCO_LOG.TXT"
_LOGGED_WORDS = b"The simulation is unstable"


class Diverged(FloatingPointError):
    """A failure of the simulator, like any exception from its step."""


class DivergenceCounters:
    """Reads the counts of warnings in each `MjData` that an environment in this process holds."""

    def __init__(self) -> None:
        self._counters: list[np.ndarray] = []
        self._depth: int | None = None

    def begin_episode(self, env: Any) -> None:
        """Comes after each reset, which may have made a new `MjData`, or left the old counts in place."""
        mujoco = sys.modules.get("mujoco")
        if mujoco is None or self._depth == 0:
            return
        kinds = [int(getattr(mujoco.mjtWarning, name)) for name in _WARNINGS]
        found: dict[int, tuple[int, Any]] = {}
        for path, value in held_by(env):
            if self._depth is not None and len(path) > self._depth:
                break
            if type(value) is mujoco.MjData:
                found.setdefault(id(value), (len(path), value))
        if self._depth is None:
            self._depth = max((depth for depth, _ in found.values()), default=0)
        self._counters = [data.warning.number[min(kinds) : max(kinds) + 1] for _, data in found.values()]
        self._clear()

    def check(self) -> None:
        """Comes after each step.

        Raises:
            Diverged: The physics diverged in that step.
        """
        for counter in self._counters:
            if np.count_nonzero(counter):
                self._clear()
                raise Diverged(_DIVERGED)

    def _clear(self) -> None:
        for counter in self._counters:
            counter[:] = 0


class DivergenceLog:
    """Watches the file to which MuJoCo writes its warnings, for simulators in other processes or in compiled code."""

    def __init__(self) -> None:
        self._path = os.path.abspath(_LOG_FILE)

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Goes around a step, and raises `RunFailed` if a divergence was logged during it."""
        start = self._size()
        yield
        if self._size() > start:
            with open(self._path, "rb") as log:
                log.seek(start)
                if _LOGGED_WORDS in log.read():
                    raise RunFailed(f"{_DIVERGED} The warning is in {self._path}.")

    def _size(self) -> int:
        try:
            return os.stat(self._path).st_size
        except OSError:
            return 0
