"""What sweeps and searches share: their folder, their crew and their result."""

import contextlib
import glob
import itertools
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tether.envs.source import Source
from tether.errors import TetherError
from tether.report import page
from tether.runs import controllers, stored
from tether.runs.observer import Callback, Observer, Run
from tether.runs.panels import Lines, watched_panel
from tether.runs.terminal import escaped, print_notice
from tether.storage import folder, ledger, study_file
from tether.storage.files import writing
from tether.storage.study_file import StudyFile
from tether.studies import design, jobs, risk
from tether.studies.child import SHARED_GPU
from tether.studies.jobs import Training
from tether.studies.scheduler import Scheduler, one_core_each
from tether.training.plan import Plan

PAGE = "study.html"
# Runs that ended, each with its job.
Ended = list[tuple[Training, Run]]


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


class ExecutionOptions(NamedTuple):
    """How a study is carried out and watched. None of it is stored."""

    out: str | os.PathLike | None = None
    executor: Any = None
    callback: Callback | None = None
    progress: bool | None = None


class Size(NamedTuple):
    """The most that a call may do, and what is said of it first. `plans` has one of each kind of run."""

    runs: int
    steps: int
    plans: Sequence[Plan]
    words: str
    notes: Sequence[str] = ()


class OpenStudy(NamedTuple):
    path: Path
    file: StudyFile
    crew: Scheduler

    def job(self, plan: Plan, name: str) -> Training:
        """The training of a run, with its share of the risk. The file is to be written before the job is started."""
        run = self.path / name
        return Training(plan, run, risk.of_run(self.file, self.file.index_of(run), len(plan.limits)))

    def carry_out(self, work: Sequence[Training]) -> None:
        self.file.write(self.path)
        for job in work:
            self.crew.add(job)
        self.crew.wait()


def portable(table: design.Table) -> design.Table:
    """With paths that lead to the same place from any working folder."""
    table = design.anchored(table)
    return table | {"env": _anchored_env(table["env"])} if "env" in table else table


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
def sharing_the_gpu() -> Iterator[None]:
    """This process checks the runs and loads their policies, and must leave the card to them."""
    added = {name: value for name, value in SHARED_GPU.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def _executor_of(given: Any) -> Any:
    executor = given.get_executor() if hasattr(given, "get_executor") else given
    if executor is not None and not hasattr(executor, "submit"):
        raise TetherError(
            f"executor must be a concurrent.futures executor, or one of submitit's, not {executor!r:.60}."
        )
    if any(kind.__module__.startswith("submitit.") for kind in type(executor).__mro__):
        # Imported only here, since submitit is an extra.
        from tether.studies.slurm_jobs import SlurmExecutor

        return SlurmExecutor(executor)
    return executor


def _usual_folder(file: StudyFile, table: design.Table) -> Path:
    """The one under runs/ that holds this study, or else a new one. Its name says nothing of the settings."""
    name = re.sub(r"[^\w.-]+", "-", Source(table.get("env")).name.rpartition(":")[2])
    stem = f"{name}-{file.subject['kind']}-"
    for stored_file in sorted(Path("runs").glob(f"{glob.escape(stem)}*/{study_file.NAME}")):
        with contextlib.suppress(TetherError):
            _require_same_plant(stored_file.parent, file.continued(stored_file.parent))
            return stored_file.parent
    for number in itertools.count(1):
        path = Path("runs", f"{stem}{number}")
        with writing(path):
            path.parent.mkdir(exist_ok=True)
            with contextlib.suppress(FileExistsError):
                path.mkdir()
                break
    return path


@contextlib.contextmanager
def opened(file: StudyFile, table: design.Table, how: ExecutionOptions, size: Size) -> Iterator[OpenStudy]:
    executor = _executor_of(how.executor)
    observer = Observer(how.callback)
    out = Path(how.out).expanduser() if how.out is not None else _usual_folder(file, table)
    path = out.absolute()
    file.require_place(path)
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        stack.enter_context(folder.locked(path))
        file = file.continued(path)
        _require_same_plant(path, file)
        page.destination("comparison.html", path / PAGE)
        if file.subject["kind"] == "tune":
            file.require_own_settings(path)
        if not file.runs:
            file.planned_runs = size.runs
        file.write(path)
        panel = None if how.progress is False else watched_panel() or (Lines() if how.progress else None)
        stack.callback(panel.close if panel else int)
        headline = size.words
        if kept := sum(jobs.has_ended(run) for run in path.iterdir() if run.is_dir()):
            headline += f"; {kept} kept from before"
        if how.progress is not False:
            for line in (f"{headline}, in {out}", *size.notes, *risk.announcement(file, size.runs, size.plans)):
                (panel.add if panel else print_notice)(escaped(line))
        executor = stack.enter_context(one_core_each()) if executor is None else executor
        crew = Scheduler(executor, panel, panel.add if panel else _warn, size.steps)

        def heard(run: Path, line: dict[str, Any]) -> None:
            if observer.reported({**line, "run": run.name}):
                crew.signal(run, jobs.ENOUGH)

        crew.heard = heard
        stack.callback(_note_judged_runs, file, path)
        stack.callback(crew.dismiss)
        yield OpenStudy(path, file, crew)


def _require_same_plant(path: Path, file: StudyFile) -> None:
    """Refuses to mix new runs with those made before an edit to a file that the plant imports or reads."""
    for name in filter(None, file.runs):
        plant = ledger.plant_of(path / name)
        changes = plant.changes(path / name, None) if plant else []
        if changes:
            raise TetherError(f"{path} holds a study of another plant: {'; '.join(changes)}. Choose another folder.")


def _note_judged_runs(file: StudyFile, path: Path) -> None:
    judged = [name for name in file.runs if name and (path / name / folder.SUMMARY).exists()]
    file.ended = list(dict.fromkeys([*file.ended, *judged]))
    file.write(path)


def _warn(words: str) -> None:
    warnings.warn(words, stacklevel=1)


def ended(work: Sequence[Training]) -> Ended:
    return [(job, stored.run_in(job.run, job.plan.network.encoder)) for job in work if jobs.has_ended(job.run)]


def interrupted(site: OpenStudy, work: Sequence[Training]) -> Study:
    return Study([run for _, run in ended(work)], None, site.crew.failures, [], site.path, interrupted=True)
