"""What sweeps and searches share: their folder, their crew and their result."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tether.envs.source import Source
from tether.errors import TetherError
from tether.runs import controllers, stored
from tether.runs.observer import Callback, Observer, Run
from tether.runs.panels import Lines, watched_panel
from tether.runs.screen import escaped, tell
from tether.storage import folder, logs_files
from tether.storage.files import writing
from tether.storage.study_file import StudyFile
from tether.studies import design, jobs
from tether.studies.crew import Crew, one_core_each
from tether.studies.jobs import Training

PAGE = "study.html"


@dataclass(eq=False)
class Study:
    """`runs` are those that ended, and `failures` has the error of each that did not, by the name of its folder.

    `best` is one of them, but with an evaluation on fresh episodes. `findings` say in words what the study shows.
    """

    runs: list[Run]
    best: Run | None
    failures: dict[str, str]
    findings: list[str]
    folder: Path
    interrupted: bool = False

    def __str__(self) -> str:
        return "\n".join(self.findings)


class How(NamedTuple):
    """How a study is carried out and watched. None of it is stored."""

    out: str | os.PathLike | None = None
    executor: Any = None
    callback: Callback | None = None
    progress: bool | None = None


class Site(NamedTuple):
    path: Path
    file: StudyFile
    crew: Crew


def portable(table: design.Table) -> design.Table:
    """With paths that lead to the same place from any working folder."""
    anchors = {"start_from": controllers.anchored, "logs": logs_files.anchored, "env": _anchored_env}
    return table | {name: anchor(table[name]) for name, anchor in anchors.items() if name in table}


def identified(kind: str, table: design.Table, vary: Mapping[str, Any]) -> StudyFile:
    """Runs are only kept for the very plant, controller and logs that they were made with."""
    env = Source.of(table["env"]) if isinstance(table.get("env"), str) else None
    start, logs = table.get("start_from"), table.get("logs")
    files = {
        "env": env and env.file,
        "start_from": controllers.file_of(start),
        "logs": isinstance(logs, str) and Path(logs),
    }
    made = (
        {"registration": (env.spec.entry_point, env.spec.kwargs, env.spec.max_episode_steps)}
        if env and env.spec
        else {}
    )
    return StudyFile.of(
        kind, table | made, vary, {name: path for name, path in files.items() if isinstance(path, Path)}
    )


def _anchored_env(env: Any) -> Any:
    return Source.of(env).given if isinstance(env, str | Path) else env


def seeds_of(given: Any, first: int) -> list[int]:
    """So many from the `first`, or just those listed."""
    if type(given) is int and 0 < given <= design.MOST_RUNS:
        return list(range(first, first + given))
    if (
        isinstance(given, Sequence)
        and 0 < len(given) <= design.MOST_RUNS
        and all(type(x) is int and x >= 0 for x in given)
    ):
        return list(dict.fromkeys(given))
    raise TetherError(f"seeds must be a count from 1 to {design.MOST_RUNS:,}, or a list of seeds, not {given!r:.60}.")


@contextlib.contextmanager
def opened(file: StudyFile, table: design.Table, how: How, size: str, planned: int) -> Iterator[Site]:
    """With no `out`, the folder is named after what is studied, so that the same call finds it again."""
    executor = how.executor.get_executor() if hasattr(how.executor, "get_executor") else how.executor
    if executor is not None and not hasattr(executor, "submit"):
        raise TetherError(
            f"executor must be a concurrent.futures executor, or one of submitit's, not {executor!r:.60}."
        )
    name = re.sub(r"[^\w.-]+", "-", Source(table.get("env")).name.rpartition(":")[2])
    out = (
        Path(how.out).expanduser() if how.out is not None else Path(f"runs/{name}-{file.subject['kind']}-{file.digest}")
    )
    path, observer = out.absolute(), Observer(how.callback)
    file.require_place(path)
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        stack.enter_context(folder.locked(path))
        (file := file.carrying_on(path)).write(path)
        panel = None if how.progress is False else watched_panel() or (Lines() if how.progress else None)
        stack.callback(panel.close if panel else int)
        if kept := sum(jobs.has_ended(run) for run in path.iterdir() if run.is_dir()):
            size += f"; {kept} kept from before"
        if how.progress is not False:
            (panel.add if panel else tell)(escaped(f"{size}, in {out}"))
        executor = stack.enter_context(one_core_each()) if executor is None else executor
        crew = Crew(executor, panel, panel.add if panel else _warn, planned)

        def heard(run: Path, line: dict[str, Any]) -> None:
            if observer.reported({**line, "run": run.name}):
                crew.signal(run, jobs.ENOUGH)

        crew.heard = heard
        stack.callback(crew.dismiss)
        yield Site(path, file, crew)


def _warn(words: str) -> None:
    warnings.warn(words, stacklevel=1)


def ended(work: Sequence[Training]) -> list[tuple[Training, Run]]:
    return [(job, stored.run_in(job.run, job.plan.network.encoder)) for job in work if jobs.has_ended(job.run)]


def interrupted(site: Site, work: Sequence[Training]) -> Study:
    return Study([run for _, run in ended(work)], None, site.crew.failures, [], site.path, interrupted=True)
