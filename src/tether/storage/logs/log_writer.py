"""Writes steps as a log, in the form that `logs` reads."""

import csv
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tether.envs.costs import Cost
from tether.errors import TetherError
from tether.rollout.recorded_steps import RecordedSteps
from tether.spaces import Spaces, port_names
from tether.storage.files import atomic_write, require_writable

_ROWS_AT_ONCE = 4096


def checked(given: str | os.PathLike) -> Path:
    path = Path(given).expanduser()
    if path.suffix.lower() not in (".csv", ".npz"):
        raise TetherError(f"cannot tell what kind of log {path} is. End its name in .csv or .npz.")
    require_writable(path)
    if os.path.lexists(path):
        raise TetherError(f"{path} exists already, and a log is never overwritten. Remove it, or choose another name.")
    return path


def write(path: Path, steps: RecordedSteps, spaces: Spaces, costs: Sequence[Cost]) -> None:
    """Each name starts with a word of ours, so no key of the user's can be taken for a spreadsheet's formula."""
    cost_names = [f"cost.{cost.name}" if cost.of == "sum" else f"excess.{cost.name}" for cost in costs]
    arrays = {
        "episode": steps.starts.cumsum(),
        **dict(zip(port_names("observation", spaces.observation), steps.observation.parts, strict=True)),
        **({"mask": steps.observation.mask} if spaces.masked else {}),
        **dict(zip(port_names("action", spaces.actions.leaves), steps.action, strict=True)),
        **dict(zip(["reward", *cost_names], steps.rewards_and_costs.T, strict=True)),
        "terminated": steps.terminated,
        "truncated": steps.truncated,
        **dict(zip(port_names("next_observation", spaces.observation), steps.next_observation.parts, strict=True)),
    }
    with atomic_write(path) as scratch:
        if path.suffix.lower() == ".npz":
            with scratch.open("wb") as archive:
                np.savez_compressed(archive, **arrays)
            return
        with scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(f"{k}_{i}" if x.ndim > 1 else k for k, x in arrays.items() for i in range(x[0].size))
            for start in range(0, len(steps.rewards_and_costs), _ROWS_AT_ONCE):
                rows = (array[start : start + _ROWS_AT_ONCE] for array in arrays.values())
                cells = [(x.view(np.uint8) if x.dtype == bool else x).reshape(len(x), -1).astype(str) for x in rows]
                writer.writerows(np.hstack(cells).tolist())
