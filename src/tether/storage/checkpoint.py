"""Checkpoints: all of a run's state in safetensors, with its counters and a checksum in the metadata."""

import contextlib
import dataclasses
import json
import re
from pathlib import Path

import numpy as np
import optax
import safetensors.numpy

from tether.errors import TetherError
from tether.rollout.placement import Placement
from tether.rollout.replay import is_buffer
from tether.storage import migrations, schema, trees
from tether.storage.files import atomic_write, checksum, read_arrays, remove, reporting_damage, writing
from tether.training.candidates import Candidate
from tether.training.state import Learner, Progress, State
from tether.training.warm_start import Imitation, WarmStart

FOLDER = "checkpoints"
VERSION = 4


class Damaged(TetherError):
    """A checkpoint that cannot be trusted."""


def path_of(run: Path, update: int, rank: int) -> Path:
    """Each process saves its own environments and its own part of a buffer."""
    return run / FOLDER / f"{update:09d}-{rank}.safetensors"


def saved_updates(run: Path, rank: int) -> list[int]:
    """The newest first."""
    names = (re.fullmatch(rf"(\d+)-{rank}\.safetensors", path.name) for path in (run / FOLDER).glob("*"))
    return sorted((int(name[1]) for name in names if name), reverse=True)


def save(state: State, placement: Placement, run: Path) -> None:
    arrays = {
        **trees.named(placement.get(state.learner), "learner"),
        **trees.named(placement.get(state.position), "position"),
        **trees.named([candidate.controller for candidate in state.candidates], "candidates"),
        **trees.named(state.start and state.start.controller, "start"),
    }
    kept = [schema.to_entries(candidate) | {"controller": None} for candidate in state.candidates]
    counters = {"progress": schema.to_entries(state.progress), "candidates": kept}
    if start := state.start:
        imitation = start.imitation and dataclasses.asdict(start.imitation)
        counters["start"] = schema.to_entries(start) | {"controller": None, "imitation": imitation}
    record = json.dumps({"version": VERSION, "optax": optax.__version__, **counters})
    path = path_of(run, state.progress.updates, placement.rank)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as scratch:
        safetensors.numpy.save_file(arrays, scratch, {"tether": record, "checksum": checksum(arrays, record)})


def prune(run: Path, rank: int, newest: int) -> None:
    """Keeps `newest` and the one before, to fall back on. Any later ones are from a course since abandoned."""
    updates = saved_updates(run, rank)
    older = [update for update in updates if update <= newest][2:]
    for update in updates:
        if update > newest:
            remove(path_of(run, update, rank))
    # No process is saving now, so any scratch file is from one that was killed.
    for path in [*(path_of(run, update, rank) for update in older), *(run / FOLDER).glob(".*")]:
        # On Windows, one that another program has open stays until the next time.
        with contextlib.suppress(OSError):
            path.unlink()


def load(path: Path, like: State) -> State:
    """As `like`, which is a fresh state on the host."""
    with reporting_damage(f"{path} is damaged ({{why}})", Damaged):
        arrays, record, metadata = read_arrays(path, VERSION)
        # An older one's checksum is without the arrays' forms.
        if not any(checksum(arrays, metadata["tether"], forms) == metadata["checksum"] for forms in (True, False)):
            raise ValueError("its checksum is wrong")
        migrations.require_position(arrays, record["version"])
        progress = schema.from_entries(Progress, record["progress"])
        if not path.name.startswith(f"{progress.updates:09d}-"):
            raise ValueError(f"it is that of update {progress.updates}")
    cure = "Resume with the environment and settings that it started with."
    with reporting_damage(f"{path} does not fit this run: {{why}}. {cure}"):
        arrays = migrations.checkpoint_arrays(arrays, record["version"], like.learner)
        if record.get("optax") != optax.__version__:
            arrays = migrations.across_optax(arrays, like.learner)
        _pad_buffers(arrays, like.learner)
        learner = trees.filled(like.learner, arrays, "learner")
        controllers = trees.filled([like.controller] * len(record["candidates"]), arrays, "candidates")
        pairs = zip(record["candidates"], controllers, strict=True)
        candidates = [
            schema.from_entries(Candidate, entries | {"controller": controller}) for entries, controller in pairs
        ]
        position = {name.removeprefix("position."): x for name, x in arrays.items() if name.startswith("position.")}
        if start := record.get("start"):
            imitation = start["imitation"] and Imitation(**start["imitation"])
            controller = trees.filled(like.controller, arrays, "start")
            start = schema.from_entries(WarmStart, start | {"controller": controller, "imitation": imitation})
    return State(learner, learner.algorithm_state.explorer, position, candidates, progress, start)


def _pad_buffers(arrays: dict[str, np.ndarray], like: Learner) -> None:
    """Gives each buffer's arrays their full length. The zeros take no memory while nothing writes them."""
    for prefix, buffer in trees.nodes(like, "learner", is_buffer):
        if not is_buffer(buffer):
            continue
        rows = buffer.shape[0]
        filled, cursor = int(arrays[f"{prefix}.filled"]), int(arrays[f"{prefix}.cursor"])
        # Up to version 2 the empty rows were stored too.
        for name in trees.named(buffer.store, f"{prefix}.store"):
            stored = arrays[name]
            if filled > rows or len(stored) not in (filled, rows) or (filled < rows and cursor != filled):
                raise ValueError(f"its buffer had another size than {rows:,} rows")
            if filled < rows:
                arrays[name] = np.zeros((rows, *stored.shape[1:]), stored.dtype)
                arrays[name][:filled] = stored[:filled]
