"""Checkpoints: all of a run's state in safetensors, with its counters and a checksum in the metadata."""

import dataclasses
import json
import re
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from tether.errors import TetherError
from tether.storage import trees
from tether.storage.files import replacing, require_version
from tether.training.candidates import Candidate
from tether.training.loop import Learner, Progress, Trainer

FOLDER = "checkpoints"
VERSION = 2


class Damaged(TetherError):
    """A checkpoint that cannot be trusted."""


class Saved(NamedTuple):
    learner: Learner
    position: dict[str, np.ndarray]
    progress: Progress
    candidates: list[Candidate]


def path_of(run: Path, update: int, rank: int) -> Path:
    """Each process saves its own environments and its own part of a buffer."""
    return run / FOLDER / f"{update:09d}-{rank}.safetensors"


def saved_updates(run: Path, rank: int) -> list[int]:
    """The newest first."""
    names = (re.fullmatch(rf"(\d+)-{rank}\.safetensors", path.name) for path in (run / FOLDER).glob("*"))
    return sorted((int(name[1]) for name in names if name), reverse=True)


def _checksum(arrays: dict[str, np.ndarray], record: str) -> str:
    total = zlib.crc32(record.encode())
    for name in sorted(arrays):
        total = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, total)
    return str(total)


def save(trainer: Trainer, run: Path) -> None:
    arrays = {
        **trees.named(trainer.placement.get(trainer.learner), "learner."),
        **trees.named(trainer.collector.position(), "position."),
        **trees.named([candidate.controller for candidate in trainer.candidates], "candidates."),
    }
    record = json.dumps(
        {
            "version": VERSION,
            "progress": dataclasses.asdict(trainer.progress),
            "candidates": [{**x._asdict(), "controller": None} for x in trainer.candidates],
        }
    )
    path = path_of(run, trainer.progress.updates, trainer.placement.rank)
    with replacing(path) as scratch:
        path.parent.mkdir(parents=True, exist_ok=True)
        safetensors.numpy.save_file(arrays, scratch, {"tether": record, "checksum": _checksum(arrays, record)})


def prune(run: Path, rank: int, newest: int) -> None:
    """Keeps `newest` and the one before, to fall back on. Any later ones are from a course since abandoned."""
    updates = saved_updates(run, rank)
    kept = [update for update in updates if update <= newest][:2]
    for update in set(updates) - set(kept):
        path_of(run, update, rank).unlink(missing_ok=True)
    # No process is saving now, so any scratch file is from one that was killed.
    for scratch in (run / FOLDER).glob(".*"):
        scratch.unlink(missing_ok=True)


def _from_version_1(arrays: dict[str, np.ndarray], like: Learner) -> dict[str, np.ndarray]:
    """The estimate has moved into the gauge, whose other parts start afresh."""
    moved = {name.replace(".objective.estimate.", ".objective.gauge.estimate."): x for name, x in arrays.items()}
    return trees.named(like.objective.gauge, "learner.objective.gauge.") | moved


def load(path: Path, like: Learner) -> Saved:
    try:
        with safe_open(path, "numpy") as opened:
            metadata = opened.metadata() or {}
            record: dict[str, Any] = json.loads(metadata["tether"])
            require_version(record["version"], VERSION, path)
            arrays = opened.get_tensors()
        if _checksum(arrays, metadata["tether"]) != metadata["checksum"]:
            raise ValueError("its checksum is wrong")
    except (SafetensorError, OSError, ValueError, LookupError, TypeError) as error:
        raise Damaged(f"{path} is damaged ({error})") from error
    if record["version"] == 1:
        arrays = _from_version_1(arrays, like)
    try:
        learner = trees.filled(like, arrays, "learner.")
        controllers = trees.filled([like.rule.controller] * len(record["candidates"]), arrays, "candidates.")
    except ValueError as error:
        raise TetherError(
            f"{path} does not fit this run: {error}. Resume with the environment and settings that it started with."
        ) from error
    pairs = zip(record["candidates"], controllers, strict=True)
    position = {name.removeprefix("position."): x for name, x in arrays.items() if name.startswith("position.")}
    candidates = [Candidate(**{**fields, "controller": controller}) for fields, controller in pairs]
    return Saved(learner, position, Progress(**record["progress"]), candidates)
