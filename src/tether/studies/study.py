"""What sweeps and searches share: opening a study in its folder, running its jobs, and its result."""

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
from tether.runs.panels import LinePanel, interactive_panel
from tether.runs.terminal import escaped, print_notice
from tether.storage import folder, ledger, study_file
from tether.storage.files import writing
from tether.storage.study_file import StudyFile
from tether.studies import design, executors, jobs, risk
from tether.studies.jobs import Job, Training
from tether.studies.scheduler import Scheduler
from tether.training.plan import Plan

PAGE = "study.html"


@dataclass(eq=False)
class Study:
    """The result of `sweep` or `tune`. Printing it shows its findings.

    Attributes:
        runs: The runs that finished.
        best: The best run, with an evaluation on fresh episodes in place of its own. Runs are ranked first by whether
            they keep their limits, and then by their return. It is None if the study was interrupted.
        failures: The error message of each run that failed, by the name of the run's folder.
        findings: What the study shows, in sentences.
        folder: The study's folder, which holds a folder for each run and the page `study.html`. Tuning a
            controller has a folder only if it was given `out`.
        interrupted: Whether Ctrl-C stopped the study. Repeating the call continues it.
        arguments: After tuning a controller, its best arguments. They are empty if nothing beat its defaults.
    """

    runs: list[Run]
    best: Run | None
    failures: dict[str, str]
    findings: list[str]
    folder: Path | None
    interrupted: bool = False
    arguments: dict[str, Any] | None = None

    def __str__(self) -> str:
        return "\n".join(self.findings)


class ExecutionOptions(NamedTuple):
    """Where a study runs and how it is watched. None of this is stored with the study."""

    out: str | os.PathLike | None = None
    executor: Any = None
    callback: Callback | None = None
    progress: bool | None = None


class Workload(NamedTuple):
    """The most work that one call of `sweep` or `tune` may do, and the lines that announce it."""

    runs: int
    steps: int
    plans: Sequence[Plan]  # the settings of a run, for each combination of the varied values
    headline: str
    notes: Sequence[str] = ()


class FinishedRun(NamedTuple):
    job: Training
    run: Run


class OpenStudy(NamedTuple):
    """A study whose folder this process has locked, and whose jobs it can run."""

    path: Path
    file: StudyFile
    scheduler: Scheduler

    def save(self) -> None:
        self.file.write(self.path)

    def training_job(self, plan: Plan, name: str) -> Training:
        """Make a run's job, with its share of the study's risk of a false `met`. Save the study before starting it."""
        run_folder = self.path / name
        risk_share = risk.share_of_run(self.file, self.file.index_of(run_folder), len(plan.limits))
        return Training(plan=plan, folder=run_folder, risk_share=risk_share)

    def run_all(self, new_jobs: Sequence[Job]) -> None:
        self.save()
        for job in new_jobs:
            self.scheduler.add(job)
        self.scheduler.wait()

    def finish(self, runs: list[Run], best: Run | None, findings: list[str]) -> Study:
        self.file.findings = findings
        self.save()
        return Study(runs=runs, best=best, failures=self.scheduler.failures, findings=findings, folder=self.path)

    def interrupted_result(self, trainings: Sequence[Training]) -> Study:
        """The result after Ctrl-C, which has only the runs that had finished."""
        runs = [finished.run for finished in load_finished(trainings)]
        failures = self.scheduler.failures
        return Study(runs=runs, best=None, failures=failures, findings=[], folder=self.path, interrupted=True)

    def first_failure(self) -> str:
        """The reason to report when no run has finished."""
        return next(iter(self.scheduler.failures.values()), "it was stopped.")


def load_finished(trainings: Sequence[Training]) -> list[FinishedRun]:
    return [
        FinishedRun(job=job, run=stored.read_run(job.folder, job.plan.network.encoder))
        for job in trainings
        if jobs.has_finished(job.folder)
    ]


def new_study_file(kind: str, table: design.Table, vary: Mapping[str, Any]) -> StudyFile:
    """Describe what a "sweep" or a "tune" is a study of.

    Earlier runs may be reused only with the very plant, controller and logs that they were made with. So the
    description covers the contents of those files, and the registration of a Gymnasium id.
    """
    subject = dict(table)
    files: dict[str, Any] = {}
    if isinstance(table.get("env"), str):
        source = Source.of(table["env"])
        files["env"] = source.file
        if source.spec:
            subject["registration"] = (source.spec.entry_point, source.spec.kwargs, source.spec.max_episode_steps)
    files["start_from"] = controllers.file_of(table.get("start_from"))
    if isinstance(table.get("logs"), str):
        files["logs"] = Path(table["logs"])
    return StudyFile.of(kind, subject, vary, {name: path for name, path in files.items() if isinstance(path, Path)})


@contextlib.contextmanager
def open_study(
    file: StudyFile, table: design.Table, execution: ExecutionOptions, workload: Workload
) -> Iterator[OpenStudy]:
    """Create or continue the study's folder, and lock it. When the context ends, any running jobs save and stop."""
    executor = executors.adapt_executor(execution.executor)
    observer = Observer(execution.callback)
    shown_path = _default_folder(file, table) if execution.out is None else Path(execution.out).expanduser()
    path = shown_path.absolute()
    file.require_study_or_free(path)
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)

    def run_callback(run_folder: Path, line: dict[str, Any]) -> None:
        should_finish = observer.reported({**line, "run": run_folder.name})
        if should_finish:
            jobs.marker_path(run_folder, jobs.FINISH).touch()

    with contextlib.ExitStack() as stack:
        stack.enter_context(folder.locked(path))
        file = _continue_in_folder(file, path, workload)

        panel = _progress_panel(execution.progress)
        if panel:
            stack.callback(panel.close)
        if execution.progress is not False:
            show = panel.add if panel else print_notice
            for line in _announcement(file, workload, path, shown_path):
                show(escaped(line))

        if executor is None:
            executor = stack.enter_context(executors.local_executor())
        scheduler = Scheduler(executor, panel, notify=panel.add if panel else _warn, planned_steps=workload.steps)
        scheduler.metrics_listeners.append(run_callback)
        stack.callback(_record_evaluated_runs, file, path)
        stack.callback(scheduler.interrupt_all)
        yield OpenStudy(path=path, file=file, scheduler=scheduler)


def _default_folder(file: StudyFile, table: design.Table) -> Path:
    """The folder under runs/ that already holds this study, or else a new one. Its name reveals no settings."""
    env_name = Source(table.get("env")).name.rpartition(":")[2]
    safe_name = re.sub(r"[^\w.-]+", "-", env_name)
    prefix = f"{safe_name}-{file.subject['kind']}-"
    for stored_file in sorted(Path("runs").glob(f"{glob.escape(prefix)}*/{study_file.NAME}")):
        path = stored_file.parent
        # Both calls raise if the folder holds a different study.
        with contextlib.suppress(TetherError):
            _require_same_plant(path, file.continued(path))
            return path
    for number in itertools.count(1):
        path = Path("runs", f"{prefix}{number}")
        with writing(path):
            path.parent.mkdir(exist_ok=True)
            with contextlib.suppress(FileExistsError):
                path.mkdir()
                break
    return path


def _continue_in_folder(file: StudyFile, path: Path, workload: Workload) -> StudyFile:
    """Add what the folder already records to the `file`.

    This refuses a folder that holds another study, or in which the study would later overwrite a file of the user's.
    """
    file = file.continued(path)
    _require_same_plant(path, file)
    page.destination("comparison.html", path / PAGE)
    if file.subject["kind"] == "tune":
        file.require_own_settings(path)
    if not file.runs:
        file.planned_runs = workload.runs
    file.write(path)
    return file


def _require_same_plant(path: Path, file: StudyFile) -> None:
    """Refuse to mix new runs with runs from before an edit to a file that the plant imports or reads."""
    for name in file.runs:
        # A run that the user removed keeps its place in the list, with an empty name.
        plant = ledger.plant_of(path / name) if name else None
        changes = plant.changes(path / name, None) if plant else []
        if changes:
            raise TetherError(f"{path} holds a study of another plant: {'; '.join(changes)}. Choose another folder.")


def _progress_panel(progress: bool | None) -> LinePanel | None:
    """By default, progress is drawn only in a terminal or a notebook. With True, it is printed anywhere else too."""
    if progress is False:
        return None
    panel = interactive_panel()
    if panel is None and progress:
        return LinePanel()
    return panel


def _announcement(file: StudyFile, workload: Workload, path: Path, shown_path: Path) -> list[str]:
    headline = workload.headline
    finished_count = sum(jobs.has_finished(entry) for entry in path.iterdir() if entry.is_dir())
    if finished_count:
        headline += f"; {finished_count} kept from before"
    return [f"{headline}, in {shown_path}", *workload.notes, *risk.announcement(file, workload.runs, workload.plans)]


def _record_evaluated_runs(file: StudyFile, path: Path) -> None:
    """Note the runs that have used their share of the risk. If one is removed and made again, it needs a new share."""
    evaluated = [name for name in file.runs if name and (path / name / folder.SUMMARY).exists()]
    file.ended = list(dict.fromkeys([*file.ended, *evaluated]))
    file.write(path)


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)
