"""Opens a log as a table. A log is a CSV file, an .npz file or a Minari dataset."""

import json
import os
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tether.errors import TetherError, did_you_mean, import_extra
from tether.spaces import Spaces
from tether.storage.logs.csv_file import CsvTable
from tether.storage.logs.table import ArrayTable, Table, canonical_name

# A log is read into memory whole, so a larger one is refused.
MAX_CSV_BYTES = 256 * 10**6
MAX_ARRAY_BYTES = 10**9
_MINARI_ID = re.compile(r"[\w./-]+-v\d+")


def with_absolute_path(given: Any) -> Any:
    """Turn a path into absolute text, so that it works from any folder. A Minari id or a dataset stays as it is."""
    if not isinstance(given, str | os.PathLike):
        return given
    return str(given) if _is_minari_id(given) else str(Path(given).expanduser().absolute())


def open_table(given: Any, spaces: Spaces) -> Table:
    """Open the value of the setting `logs`, which is a path, a Minari id or a Minari dataset."""
    if hasattr(given, "iterate_episodes"):
        return _read_dataset(given, spaces)
    if not isinstance(given, str | os.PathLike):
        raise TetherError(f"logs must be the path of a .csv or .npz file, or a Minari dataset, not {given!r:.60}.")
    path = Path(given).expanduser()
    try:
        if path.is_dir() or _is_minari_id(given):
            return _read_dataset(_load_minari_dataset(path), spaces)
        if not path.is_file():
            neighbours = (file.name for file in path.parent.glob("*"))
            raise TetherError(f"there is no file {path}.{did_you_mean(path.name, neighbours)}")
        if path.suffix.lower() == ".npz":
            return _read_npz(path)
        if path.suffix.lower() in (".csv", ".tsv", ".txt"):
            return _read_csv(path, spaces)
    except OSError as error:
        raise TetherError(f"cannot read {path}: {error.strerror or error}.") from error
    raise TetherError(f"{path} is not a .csv or an .npz file. Save it as one of those.")


def _is_minari_id(given: str | os.PathLike) -> bool:
    return bool(_MINARI_ID.fullmatch(str(given))) and not Path(given).expanduser().exists()


def _require_size(title: object, size: int, max_size: int) -> None:
    if size > max_size:
        raise TetherError(
            f"{title} holds {size / 1e6:,.0f} MB, and the maximum is {max_size / 1e6:,.0f} MB. Give a part of it."
        )


def _read_csv(path: Path, spaces: Spaces) -> CsvTable:
    _require_size(path, path.stat().st_size, MAX_CSV_BYTES)
    # The header is a line that names an action, as `action`, `action.0` or, by its key or its name, `action.valve`
    # or `valve`. Names are compared in canonical form, without their case, punctuation or unit.
    patterns = [r"action(\.\d.*)?"]
    for leaf in spaces.actions.leaves:
        for name in filter(None, [leaf.key, *leaf.names]):
            patterns.append(rf"(action\.)?{re.escape(canonical_name(name))}(\..*)?")
    action_name = re.compile("|".join(patterns))

    def is_header(names: set[str]) -> bool:
        return len(names) > 1 and any(action_name.fullmatch(name) for name in names)

    names = [name for leaf in (*spaces.measured, *spaces.actions.leaves) for name in leaf.names]
    example = ", ".join(names) or "observation_0, observation_1, action_0, reward"
    example += " (a file from `tether eval --record` shows them all)"
    return CsvTable(path, is_header, example_header=example)


def _read_npz(path: Path) -> ArrayTable:
    try:
        with zipfile.ZipFile(path) as archive:
            _require_size(path, sum(entry.file_size for entry in archive.infolist()), MAX_ARRAY_BYTES)
        with np.load(path, allow_pickle=False) as arrays:
            return ArrayTable(str(path), {name: np.asarray(arrays[name]) for name in arrays})
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, MemoryError) as error:
        raise TetherError(
            f"{path} is not an .npz file of plain arrays ({error!s:.100}). Write it with numpy.savez, from numbers."
        ) from error


def _load_minari_dataset(path: Path) -> Any:
    """`path` is the dataset's folder, or the id of a dataset that is stored on this machine."""
    folder = next((folder for folder in (path / "data", path) if (folder / "metadata.json").is_file()), None)
    if path.is_dir() and not folder:
        raise TetherError(f"{path} is a folder, and not a Minari dataset. Name a .csv or an .npz file.")
    minari = import_extra("minari", "minari")
    try:
        folder = folder or minari.storage.get_dataset_path(path.as_posix()) / "data"
        metadata = json.loads((folder / "metadata.json").read_bytes())
        # If a space is missing, Minari makes the dataset's environment, which runs whatever code the dataset names.
        if not {"observation_space", "action_space"} <= set(metadata):
            raise TetherError(
                f"the Minari dataset {path} does not state its spaces, so opening it would run the code that it names. "
                "If you trust it, open it with minari.load_dataset, and pass the dataset as logs."
            )
        return minari.MinariDataset(folder)
    except (ValueError, OSError, ImportError) as error:
        raise TetherError(f"cannot open the Minari dataset {path}: {error}") from error


def _read_dataset(dataset: Any, spaces: Spaces) -> ArrayTable:
    title = f"the dataset {dataset.id}"
    # Each observation is held twice, because it is also the next observation of the step before.
    _require_size(title, 2 * dataset.total_steps * spaces.observation_bytes, MAX_ARRAY_BYTES)
    pieces_by_name = defaultdict[str, list[np.ndarray]](list)
    for number, episode in enumerate(dataset.iterate_episodes()):
        for name, array in _episode_arrays(episode, number).items():
            pieces_by_name[name].append(array)
    return ArrayTable(title, {name: np.concatenate(pieces) for name, pieces in pieces_by_name.items()})


def _episode_arrays(episode: Any, number: int) -> dict[str, np.ndarray]:
    """The arrays of a Minari episode, with one row for each step.

    Minari also stores what the reset returned, so its observations and infos have one row more than its actions.
    """
    step_count = len(episode.rewards)
    arrays = {}
    for name, array in _flatten(episode.observations, "observation").items():
        arrays[name] = array[:-1]
        arrays[f"next_{name}"] = array[1:]
    arrays["reward"] = episode.rewards
    arrays["terminated"] = episode.terminations
    arrays["truncated"] = episode.truncations
    arrays["episode"] = np.full(step_count, number)
    arrays |= _flatten(episode.actions, "action")
    for name, array in _flatten(episode.infos or {}, "info").items():
        if array.ndim == 0 or len(array) not in (step_count, step_count + 1):
            continue
        # A step's mask is the one from before its action. Any other info is the one from after.
        if name == "info.action_mask":
            arrays["mask"] = array[:step_count]
        else:
            arrays[name] = array[-step_count:]
    return arrays


def _flatten(value: Any, name: str) -> dict[str, np.ndarray]:
    """The arrays inside nested dicts and tuples, by dotted names."""
    if not isinstance(value, Mapping | tuple):
        return {name: np.asarray(value)}
    parts = value.items() if isinstance(value, Mapping) else enumerate(value)
    arrays: dict[str, np.ndarray] = {}
    for key, part in parts:
        arrays |= _flatten(part, f"{name}.{key}")
    return arrays
