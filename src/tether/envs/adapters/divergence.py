"""Detects that MuJoCo's physics has diverged.

MuJoCo does not raise an error when that happens. It resets the state and carries on, so the episode would look clean.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from tether.envs.object_graph import reachable_objects
from tether.errors import RunFailed

_DIVERGENCE_WARNINGS = ("mjWARN_BADQPOS", "mjWARN_BADQVEL", "mjWARN_BADQACC", "mjWARN_BADCTRL")
_MESSAGE = (
    "MuJoCo's physics diverged, and the simulation continued from a reset state or with no control, so this is not a "
    "real episode. Use a smaller timestep or an implicit integrator, or weaken the actuators."
)
# MuJoCo appends its warnings to this file, in the working folder.
_LOG_FILE = "MUJOCO_LOG.TXT"
_LOGGED_WARNING = b"The simulation is unstable"


class Diverged(FloatingPointError):
    """The physics diverged. This counts as a failure of the simulator, like any other exception from its step."""


class DivergenceCounters:
    """A detector for an environment in this process. It reads the warning counters of each `MjData` that it finds."""

    def __init__(self) -> None:
        self._counters: list[np.ndarray] = []
        # How deep in the environment the first search found an `MjData`, or 0 if it found none.
        self._search_depth: int | None = None

    def begin_episode(self, env: Any) -> None:
        """Find the counters and zero them. A reset may have made a new `MjData`, or left the old counts in place."""
        mujoco = sys.modules.get("mujoco")
        if mujoco is None or self._search_depth == 0:
            return
        indices = [int(getattr(mujoco.mjtWarning, name)) for name in _DIVERGENCE_WARNINGS]
        # A slice is a view, so it shows the counts as MuJoCo changes them.
        watched = slice(min(indices), max(indices) + 1)
        self._counters = [data.warning.number[watched] for data in self._find(env, mujoco.MjData)]
        self._clear()

    def check(self) -> None:
        """Raise `Diverged` if the physics has diverged since the last call."""
        for counter in self._counters:
            if any(counter.tolist()):
                self._clear()
                raise Diverged(_MESSAGE)

    def _find(self, env: Any, data_class: type) -> list[Any]:
        """Return each `data_class` object that `env` holds. Later searches go no deeper than the first one had to."""
        found: dict[int, Any] = {}
        deepest = 0
        for path, value in reachable_objects(env):
            if self._search_depth is not None and len(path) > self._search_depth:
                break
            if type(value) is data_class and id(value) not in found:
                found[id(value)] = value
                deepest = max(deepest, len(path))
        if self._search_depth is None:
            self._search_depth = deepest
        return list(found.values())

    def _clear(self) -> None:
        for counter in self._counters:
            counter[:] = 0


class DivergenceLog:
    """A detector for simulators in other processes or in compiled code. It reads MuJoCo's log file."""

    def __init__(self) -> None:
        self._path = os.path.abspath(_LOG_FILE)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Raise `RunFailed` if MuJoCo logs a divergence while the block runs."""
        size_before = self._size()
        yield
        if self._size() > size_before:
            with open(self._path, "rb") as log:
                log.seek(size_before)
                if _LOGGED_WARNING in log.read():
                    raise RunFailed(f"{_MESSAGE} The warning is in {self._path}.")

    def _size(self) -> int:
        try:
            return os.stat(self._path).st_size
        except OSError:
            return 0
