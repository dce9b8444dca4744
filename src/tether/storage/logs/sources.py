"""Opens a log as a table: a CSV file, an .npz file or a Minari dataset."""

import json
import os
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tether.errors import TetherError, did_you_mean, import_extra
from tether.spaces import Spaces
from tether.storage.logs.csv_file import Sheet
from tether.storage.logs.table import Arrays, Table, plain

LARGEST_CSV_BYTES, LARGEST_ARRAYS_BYTES = 256 * 10**6, 10**9
_DATASET_ID = re.compile(r"[\w./-]+-v\d+")


def anchored(given: Any) -> Any:
    """A path as text that leads to the same place from any working folder, and a Minari id as it is."""
    if not isinstance(given, str | os.PathLike):
        return given
    path = Path(given).expanduser()
    return str(given) if _DATASET_ID.fullmatch(str(given)) and not path.exists() else str(path.absolute())


def opened(given: Any, spaces: Spaces) -> Table:
    if hasattr(given, "iterate_episodes"):
        return _dataset(given, spaces)
    if not isinstance(given, str | os.PathLike):
        raise TetherError(f"logs must be the path of a .csv or .npz file, or a Minari dataset, not {given!r:.60}.")
    path = Path(given).expanduser()
    try:
        if path.is_dir() or (_DATASET_ID.fullmatch(str(given)) and not path.exists()):
            return _dataset(_stored_dataset(path), spaces)
        if not path.is_file():
            raise TetherError(
                f"there is no file {path}.{did_you_mean(path.name, (x.name for x in path.parent.glob('*')))}"
            )
        if path.suffix.lower() == ".npz":
            return _archive(path)
        if path.suffix.lower() not in (".csv", ".tsv", ".txt"):
            raise TetherError(f"{path} is not a .csv or an .npz file. Save it as one of those.")
        _require_size(path, path.stat().st_size, LARGEST_CSV_BYTES)
        return _sheet(path, spaces)
    except OSError as error:
        raise TetherError(f"cannot read {path}: {error.strerror or error}.") from error


def _require_size(what: Any, size: int, most: int) -> None:
    if size > most:
        raise TetherError(f"{what} holds {size / 1e6:,.0f} MB, and the most is {most / 1e6:,.0f}. Give a part of it.")


def _sheet(path: Path, spaces: Spaces) -> Sheet:
    keys = [plain(leaf.key) for leaf in spaces.actions.leaves if leaf.key]
    action = re.compile(rf"action(\.\d+)?|(action\.)?({'|'.join(map(re.escape, keys)) or '(?!)'})(\..*)?|action\.\d.*")
    return Sheet(
        path,
        lambda names: len(names) > 1 and any(map(action.fullmatch, names)),
        "observation_0, observation_1, action_0, reward (a file from `tether eval --record` shows them all)",
    )


def _archive(path: Path) -> Arrays:
    try:
        with zipfile.ZipFile(path) as archive:
            _require_size(path, sum(entry.file_size for entry in archive.infolist()), LARGEST_ARRAYS_BYTES)
        with np.load(path, allow_pickle=False) as arrays:
            return Arrays(str(path), {name: np.asarray(arrays[name]) for name in arrays})
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, MemoryError) as error:
        raise TetherError(
            f"{path} is not an .npz file of plain arrays ({error!s:.100}). Write it with numpy.savez, from numbers."
        ) from error


def _stored_dataset(path: Path) -> Any:
    """By its folder, or by the id of one that is on this machine."""
    folder = next((folder for folder in (path / "data", path) if (folder / "metadata.json").is_file()), None)
    if path.is_dir() and not folder:
        raise TetherError(f"{path} is a folder, and not a Minari dataset. Name a .csv or an .npz file.")
    minari = import_extra("minari", "minari")
    try:
        folder = folder or minari.storage.get_dataset_path(path.as_posix()) / "data"
        # Minari finds a missing space by making the dataset's environment, which runs whatever code that names.
        if not {"observation_space", "action_space"} <= set(json.loads((folder / "metadata.json").read_bytes())):
            raise TetherError(
                f"the Minari dataset {path} does not state its spaces, so opening it would run the code that it names. "
                "If you trust it, open it with minari.load_dataset, and pass the dataset as logs."
            )
        return minari.MinariDataset(folder)
    except (ValueError, OSError, ImportError) as error:
        raise TetherError(f"cannot open the Minari dataset {path}: {error}") from error


def _flat(value: Any, name: str) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(value, Mapping | tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flat(part, f"{name}.{key}")
    else:
        yield name, np.asarray(value)


def _dataset(dataset: Any, spaces: Spaces) -> Arrays:
    """An episode has one more observation than actions, and so has each entry of its infos: that of the reset."""
    title, columns = f"the dataset {dataset.id}", defaultdict[str, list[np.ndarray]](list)
    _require_size(title, 2 * dataset.total_steps * spaces.observation_bytes, LARGEST_ARRAYS_BYTES)
    for number, episode in enumerate(dataset.iterate_episodes()):
        steps = len(episode.rewards)
        for name, array in _flat(episode.observations, "observation"):
            columns[name].append(array[:-1])
            columns[f"next_{name}"].append(array[1:])
        arrays = {"reward": episode.rewards, "terminated": episode.terminations, "truncated": episode.truncations}
        arrays |= {"episode": np.full(steps, number), **dict(_flat(episode.actions, "action"))}
        for name, array in _flat(episode.infos or {}, "info"):
            if array.ndim and len(array) in (steps, steps + 1):
                arrays |= {"mask": array[:steps]} if name == "info.action_mask" else {name: array[-steps:]}
        for name, array in arrays.items():
            columns[name].append(array)
    return Arrays(title, {name: np.concatenate(parts) for name, parts in columns.items()})
