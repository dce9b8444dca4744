"""Finds a run's environment again, after the project that holds both has been moved or copied.

The project is the folder of the environment's file or module. A run's `config.toml` has a `[project]` table, with the
path from the run to that folder. A run of an early release has no such table, so the folders above it are searched.
"""

import os
import re
from collections.abc import Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from tether.envs.importing import contains_module
from tether.envs.source import LocatedName, Source

# How many folders above a run are searched for its project.
_MAX_LEVELS_UP = 4


def describe_project(env: Any, run: Path) -> dict[str, str] | None:
    """Return the `[project]` table, or None if the environment has no folder of its own.

    The table repeats `env`, so that it is ignored if the user edits the file to name another environment.
    """
    file = Source(env).file
    if file:
        folder = file.parent
    elif isinstance(env, LocatedName) and env.folder:
        folder = env.folder
    else:
        return None
    try:
        relative_folder = Path(os.path.relpath(folder, run.resolve()))
    except ValueError:
        # On Windows, no relative path leads from one drive to another.
        return None
    return {"env": env, "folder": relative_folder.as_posix()}


def locate_environment(env: str, project: Mapping[str, Any], run: Path) -> str:
    """Return `env`, which may be `file.py:Name` or `module:Name`, changed to say where its code is now.

    The code is looked for where the `project` table says, then where it was, and then in the folders around the run.
    If it is not found, `env` is returned as it is.
    """
    location, _, name = env.rpartition(":")
    if not location:
        return env
    project_folder = _recorded_folder(env, project, run)
    if location.endswith(".py"):
        file = _find_file(location, project_folder, run)
        return f"{file}:{name}" if file else env
    folder = _find_module_folder(location, project_folder, run)
    return LocatedName.of(env, folder) if folder else env


def _recorded_folder(env: str, project: Mapping[str, Any], run: Path) -> Path | None:
    folder = project.get("folder")
    if project.get("env") != env or not isinstance(folder, str) or "\0" in folder:
        return None
    return Path(os.path.realpath(run / folder))


def _find_module_folder(module: str, project_folder: Path | None, run: Path) -> Path | None:
    """Return the folder from which to import the module. None leaves the search to Python's own import."""
    if project_folder and contains_module(project_folder, module):
        return project_folder
    # A module that is in the working folder, or is installed, comes before one that is only near the run.
    top_package = module.partition(".")[0]
    if contains_module(Path.cwd(), module) or PathFinder.find_spec(top_package):
        return None
    return next((folder for folder in _folders_around(run) if contains_module(folder, module)), None)


def _find_file(stored_path: str, project_folder: Path | None, run: Path) -> str | None:
    # The path may have been written on another operating system.
    parts = [part for part in re.split(r"[/\\]", stored_path) if part]

    # Try each ending of the stored path in each folder: for /a/b/plant.py, a/b/plant.py, b/plant.py and plant.py.
    nearby_files = []
    copied_files = []
    for folder in _folders_around(run):
        for start in range(len(parts)):
            file = folder.joinpath(*parts[start:])
            if not os.path.isfile(file):
                continue
            nearby_files.append(file)
            if project_folder is None and os.path.isabs(stored_path):
                original_folder = Path(Path(stored_path).anchor, *parts[:start])
                if _is_copy_of(folder, original_folder, run):
                    copied_files.append(file)

    recorded_files = [project_folder / parts[-1]] if project_folder else []
    # A project that was copied uses its own file, although the original file still exists.
    for candidate in [*recorded_files, *copied_files, stored_path, *nearby_files]:
        if os.path.isfile(os.path.expanduser(str(candidate))):
            return str(candidate)
    return None


def _is_copy_of(folder: Path, original_folder: Path, run: Path) -> bool:
    """A folder is taken for a copy if the original has a run in the same relative place as this folder has `run`."""
    original_run = original_folder / os.path.relpath(run.resolve(), folder)
    return os.path.isfile(original_run / "metrics.jsonl")


def _folders_around(run: Path) -> list[Path]:
    """Return the run's folder and those above it, first with symbolic links followed and then without."""
    folders = []
    for path in (run.resolve(), Path(os.path.abspath(run))):
        folders += [path, *path.parents[:_MAX_LEVELS_UP]]
    return folders
