"""Writes recorded steps as a CSV or an .npz log, in the form that `log_reader` reads."""

import csv
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tether.envs.costs import Cost
from tether.errors import TetherError
from tether.rollout.recorded_steps import RecordedSteps
from tether.spaces import Leaf, Spaces, port_names
from tether.storage.files import atomic_write, require_writable

# Rows are converted to text this many at a time, so that a long log is never held in memory as text.
_ROWS_PER_CHUNK = 4096


def new_log_path(given: str | os.PathLike) -> Path:
    path = Path(given).expanduser()
    if path.suffix.lower() not in (".csv", ".npz"):
        raise TetherError(f"cannot tell what kind of log {path} is. End its name in .csv or .npz.")
    require_writable(path)
    if os.path.lexists(path):
        raise TetherError(f"{path} exists already, and a log is never overwritten. Remove it, or choose another name.")
    return path


def write(path: Path, steps: RecordedSteps, spaces: Spaces, costs: Sequence[Cost]) -> None:
    arrays = _named_arrays(steps, spaces, costs)
    with atomic_write(path) as scratch:
        if path.suffix.lower() == ".npz":
            with scratch.open("wb") as archive:
                np.savez_compressed(archive, **arrays)
        else:
            _write_csv(scratch, arrays)


def _named_arrays(steps: RecordedSteps, spaces: Spaces, costs: Sequence[Cost]) -> dict[str, Any]:
    """Every name starts with a fixed word, so that a spreadsheet cannot take a user's key for a formula."""

    def by_name(root: str, leaves: Sequence[Leaf], parts: Sequence[Any]) -> dict[str, Any]:
        arrays: dict[str, Any] = {}
        for port, leaf, part in zip(port_names(root, leaves), leaves, parts, strict=True):
            arrays |= {f"{port}.{name}": part[:, entry] for entry, name in enumerate(leaf.names)} or {port: part}
        return arrays

    arrays: dict[str, Any] = {"episode": steps.starts.cumsum()}
    arrays |= by_name("observation", spaces.observation, steps.observation.parts)
    if spaces.masked:
        arrays["mask"] = steps.observation.mask
    arrays |= by_name("action", spaces.actions.leaves, steps.action)
    arrays["reward"] = steps.rewards_and_costs[:, 0]
    for cost, values in zip(costs, steps.rewards_and_costs[:, 1:].T, strict=True):
        # For a limit on a peak or a final value, what is recorded is how far that value is beyond its bound.
        prefix = "cost" if cost.of == "sum" else "excess"
        arrays[f"{prefix}.{cost.name}"] = values
    arrays["terminated"] = steps.terminated
    arrays["truncated"] = steps.truncated
    arrays |= by_name("next_observation", spaces.observation, steps.next_observation.parts)
    return arrays


def _write_csv(path: Path, arrays: dict[str, np.ndarray]) -> None:
    header = []
    for name, array in arrays.items():
        if array.ndim == 1:
            header.append(name)
        else:
            header += [f"{name}_{entry}" for entry in range(array[0].size)]
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        for start in range(0, len(arrays["reward"]), _ROWS_PER_CHUNK):
            cells = [_as_cells(array[start : start + _ROWS_PER_CHUNK]) for array in arrays.values()]
            writer.writerows(np.hstack(cells).tolist())


def _as_cells(array: np.ndarray) -> np.ndarray:
    """The array as text, with the shape `[row, entry]`. A Boolean is written as 0 or 1."""
    if array.dtype == bool:
        array = array.view(np.uint8)
    return array.reshape(len(array), -1).astype(str)
