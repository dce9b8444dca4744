"""Checkpoints: the whole state of a run in a safetensors file, with its counters and a checksum in the metadata.

An array's name starts with its part of the state: "learner" (all that an update changes), "position" (the training
environments' state), "candidates" (earlier policies, kept for the final selection), "start" (a warm start's policy)
or "lagging" (the policy from before the last update, if that is to collect the next rollout).
"""

import contextlib
import dataclasses
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import optax
import safetensors.numpy

from tether.errors import TetherError
from tether.policy.controller import Controller
from tether.rollout.placement import Placement
from tether.rollout.replay import is_buffer
from tether.storage import array_migrations, schema, trees
from tether.storage.array_files import ArrayFile, Arrays, checksum, read_arrays
from tether.storage.files import atomic_write, remove, reporting_damage, writing
from tether.training.candidates import Candidate
from tether.training.state import Learner, Progress, State
from tether.training.warm_start import Imitation, WarmStart

FOLDER = "checkpoints"
VERSION = 4
# The newest checkpoint is kept, and the one before it in case the newest is damaged.
_NUM_KEPT = 2
# Older checkpoints have these entries of a warm start. They held the state of its reaction to breaches.
_RETIRED_START_ENTRIES = ("stride", "warned", "retreat", "debts")


class Damaged(TetherError):
    """A checkpoint is unreadable, or fails its checksum."""


def path_of(run: Path, update: int, rank: int) -> Path:
    """Each process (`rank`) has its own file, with its own environments and its own part of the replay buffer."""
    return run / FOLDER / f"{update:09d}-{rank}.safetensors"


def saved_updates(run: Path, rank: int) -> list[int]:
    """Return the updates for which this process has a checkpoint, the newest first."""
    matches = [re.fullmatch(rf"(\d+)-{rank}\.safetensors", path.name) for path in (run / FOLDER).glob("*")]
    return sorted((int(match[1]) for match in matches if match), reverse=True)


def save(state: State, placement: Placement, run: Path) -> None:
    arrays = {
        **trees.to_arrays(placement.get(state.learner), "learner"),
        **trees.to_arrays(placement.get(state.position), "position"),
        **trees.to_arrays([candidate.controller for candidate in state.candidates], "candidates"),
        **trees.to_arrays(placement.get(state.lagging_explorer), "lagging"),
    }
    if state.start:
        arrays |= trees.to_arrays(state.start.controller, "start")
    description = json.dumps(_describe(state))
    metadata = {"tether": description, "checksum": checksum(arrays, description)}

    path = path_of(run, state.progress.updates, placement.rank)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as scratch:
        safetensors.numpy.save_file(arrays, scratch, metadata)


def _describe(state: State) -> dict[str, Any]:
    """Return the parts of the state that are stored as JSON. Its controllers are stored as arrays."""
    description = {
        "version": VERSION,
        "optax": optax.__version__,
        "progress": schema.to_entries(state.progress),
        "candidates": [schema.to_entries(candidate) | {"controller": None} for candidate in state.candidates],
    }
    if state.start:
        imitation = dataclasses.asdict(state.start.imitation) if state.start.imitation else None
        description["start"] = schema.to_entries(state.start) | {"controller": None, "imitation": imitation}
    return description


def prune(run: Path, rank: int, current_update: int) -> None:
    """Remove all of this process's checkpoints but that of the `current_update` and the one before it."""
    updates = saved_updates(run, rank)
    # A later checkpoint belongs to training that was abandoned when the run resumed from an earlier one.
    for update in updates:
        if update > current_update:
            remove(path_of(run, update, rank))

    updates_so_far = [update for update in updates if update <= current_update]
    outdated = [path_of(run, update, rank) for update in updates_so_far[_NUM_KEPT:]]
    # No process is saving now, so any scratch file was left by a process that was killed.
    scratch_files = list((run / FOLDER).glob(".*"))
    for path in outdated + scratch_files:
        # On Windows, a file that another program has open stays until the next pruning.
        with contextlib.suppress(OSError):
            path.unlink()


def load(path: Path, template: State) -> State:
    """Read a checkpoint of any version. The `template` is a fresh state of the same run, in CPU memory.

    Raises:
        Damaged: If the file is damaged. The caller may then try an earlier checkpoint.
        TetherError: If the file is whole, but its arrays do not fit the template.
    """
    with reporting_damage(f"{path} is damaged ({{why}})", Damaged):
        file = read_arrays(path, VERSION)
        _require_checksum(file)
        array_migrations.require_position_names(file.arrays, file.description["version"])
        progress = schema.from_entries(Progress, file.description["progress"])
        if not path.name.startswith(f"{progress.updates:09d}-"):
            raise ValueError(f"it is that of update {progress.updates}")

    advice = "Resume with the environment and settings that it started with."
    with reporting_damage(f"{path} does not fit this run: {{why}}. {advice}"):
        arrays = array_migrations.migrate_checkpoint(file.arrays, file.description["version"], template.learner)
        if file.description.get("optax") != optax.__version__:
            arrays = array_migrations.reset_unfit_optax_states(arrays, template.learner)
        _pad_replay_buffers(arrays, template.learner)
        learner = trees.from_arrays(template.learner, arrays, "learner")
        candidates = _read_candidates(file.description["candidates"], arrays, template.controller)
        start = _read_warm_start(file.description.get("start"), arrays, template.controller)
        has_lag = any(name.startswith("lagging.") for name in arrays)
        lagging_explorer = trees.from_arrays(template.explorer, arrays, "lagging") if has_lag else None

    position = {name.removeprefix("position."): array for name, array in arrays.items() if name.startswith("position.")}
    return State(
        learner=learner,
        explorer=learner.algorithm_state.explorer,
        position=position,
        candidates=candidates,
        progress=progress,
        start=start,
        lagging_explorer=lagging_explorer,
    )


def _require_checksum(file: ArrayFile) -> None:
    # Up to version 2, the checksum left out the arrays' names, types and shapes, so either form is accepted.
    for with_headers in (True, False):
        if checksum(file.arrays, file.metadata["tether"], with_headers) == file.metadata["checksum"]:
            return
    raise ValueError("its checksum is wrong")


def _read_candidates(stored: list[dict[str, Any]], arrays: Arrays, template: Controller) -> list[Candidate]:
    controllers = trees.from_arrays([template] * len(stored), arrays, "candidates")
    return [
        schema.from_entries(Candidate, entries | {"controller": controller})
        for entries, controller in zip(stored, controllers, strict=True)
    ]


def _read_warm_start(entries: dict[str, Any] | None, arrays: Arrays, template: Controller) -> WarmStart | None:
    if not entries:
        return None
    imitation = Imitation(**entries["imitation"]) if entries["imitation"] else None
    controller = trees.from_arrays(template, arrays, "start")
    entries = {name: value for name, value in entries.items() if name not in _RETIRED_START_ENTRIES}
    return schema.from_entries(WarmStart, entries | {"controller": controller, "imitation": imitation})


def _pad_replay_buffers(arrays: Arrays, template: Learner) -> None:
    """Pad each replay buffer's arrays, in place, to its capacity. A checkpoint holds only the filled rows.

    The zeros take no memory until something writes to them.
    """
    for prefix, buffer in trees.find_nodes(template, "learner", is_buffer):
        capacity = buffer.shape[0]
        filled = int(arrays[f"{prefix}.filled"])
        cursor = int(arrays[f"{prefix}.cursor"])
        # The cursor is the next row to write. It differs from the number of filled rows only in a full buffer.
        counters_fit = filled == capacity or (filled < capacity and cursor == filled)
        for name in trees.to_arrays(buffer.store, f"{prefix}.store"):
            stored = arrays[name]
            # Up to version 2, the empty rows were stored too.
            if not counters_fit or len(stored) not in (filled, capacity):
                raise ValueError(f"its buffer had another size than {capacity:,} rows")
            if filled < capacity:
                arrays[name] = np.zeros((capacity, *stored.shape[1:]), stored.dtype)
                arrays[name][:filled] = stored[:filled]
