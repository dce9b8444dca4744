"""Finds a run's environment again, after the project that holds both has been moved or copied."""

import os
import re
from collections.abc import Iterable, Mapping
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from tether.envs.importing import holds
from tether.envs.source import Source, Stored

# A project is no further above its runs than this.
_FURTHEST = 4


def described(env: Any, run: Path) -> dict[str, str] | None:
    """The folder of its file or module, as seen from the run's. It holds only while the run has this `env`."""
    file = Source(env).file
    folder = file.parent if file else env.folder if isinstance(env, Stored) else None
    try:
        return {"env": env, "folder": Path(os.path.relpath(folder, run.resolve())).as_posix()} if folder else None
    except ValueError:
        # On Windows, no path leads from one drive to another.
        return None


def found(env: str, project: Mapping[str, Any], run: Path) -> str:
    """Where the `project` says, or else where it was. If it is gone from there, it is looked for around the run."""
    home, _, name = env.rpartition(":")
    if not home:
        return env
    known = project.get("env") == env and isinstance(project.get("folder"), str) and "\0" not in project["folder"]
    own = [Path(os.path.realpath(run / project["folder"]))] if known else []
    around = [*_upwards(run.resolve()), *_upwards(Path(os.path.abspath(run)))]
    if not home.endswith(".py"):
        # With no word of its project, a module in the working folder or an installed one comes first.
        at_hand = holds(Path.cwd(), home) or PathFinder.find_spec(home.partition(".")[0])
        folder = next((folder for folder in own + ([] if at_hand else around) if holds(folder, home)), None)
        return Stored.of(env, folder) if folder else env
    parts = [part for part in re.split(r"[/\\]", home) if part]
    tails = [(folder, start) for folder in around for start in range(len(parts))]
    tails = [(folder, start) for folder, start in tails if os.path.isfile(folder.joinpath(*parts[start:]))]

    def is_copy(folder: Path, start: int) -> bool:
        """The project in which the file was has this same run, at the same place."""
        original = Path(Path(home).anchor, *parts[:start], os.path.relpath(run.resolve(), folder))
        return not known and os.path.isabs(home) and os.path.isfile(original / "metrics.jsonl")

    def files(chosen: Iterable[tuple[Path, int]]) -> list[Path]:
        return [folder.joinpath(*parts[start:]) for folder, start in chosen]

    copied = files(tail for tail in tails if is_copy(*tail))
    choices = map(str, [*(folder / parts[-1] for folder in own), *copied, home, *files(tails)])
    return next((f"{file}:{name}" for file in choices if os.path.isfile(os.path.expanduser(file))), env)


def _upwards(run: Path) -> list[Path]:
    return [run, *run.parents][: _FURTHEST + 1]
