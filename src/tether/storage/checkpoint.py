"""Checkpoints: all of a run's state in safetensors, with its counters and a checksum in the metadata."""

import json
import re
import zlib
from pathlib import Path

import numpy as np
import optax
import safetensors.numpy

from tether.errors import TetherError
from tether.experience.placement import Placement
from tether.storage import migrations, trees
from tether.storage.files import read_arrays, replacing, trusting
from tether.training.candidates import Candidate
from tether.training.state import Progress, State

FOLDER = "checkpoints"
VERSION = 3


class Damaged(TetherError):
    """A checkpoint that cannot be trusted."""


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


def save(state: State, placement: Placement, run: Path) -> None:
    arrays = {
        **trees.named(placement.get(state.learner), "learner."),
        **trees.named(placement.get(state.position), "position."),
        **trees.named([candidate.controller for candidate in state.candidates], "candidates."),
    }
    kept = [{**candidate._asdict(), "controller": None} for candidate in state.candidates]
    counters = {"progress": state.progress._asdict(), "candidates": kept}
    record = json.dumps({"version": VERSION, "optax": optax.__version__, **counters})
    path = path_of(run, state.progress.updates, placement.rank)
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


def load(path: Path, like: State) -> State:
    """As `like`, which is a fresh state on the host."""
    with trusting(f"{path} is damaged ({{why}})", Damaged):
        arrays, record, metadata = read_arrays(path, VERSION)
        if _checksum(arrays, metadata["tether"]) != metadata["checksum"]:
            raise ValueError("its checksum is wrong")
    arrays = migrations.checkpoint_arrays(arrays, record["version"], like.learner)
    if record.get("optax") != optax.__version__:
        arrays = migrations.across_optax(arrays, like.learner)
    cure = "Resume with the environment and settings that it started with."
    with trusting(f"{path} does not fit this run: {{why}}. {cure}"):
        learner = trees.filled(like.learner, arrays, "learner.")
        controllers = trees.filled([like.controller] * len(record["candidates"]), arrays, "candidates.")
    pairs = zip(record["candidates"], controllers, strict=True)
    position = {name.removeprefix("position."): x for name, x in arrays.items() if name.startswith("position.")}
    candidates = [Candidate(**{**fields, "controller": controller}) for fields, controller in pairs]
    return State(learner, learner.rule.explorer, position, candidates, Progress(**record["progress"]))
