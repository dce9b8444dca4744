"""Submits a study's jobs to an executor, and follows their progress through the files in their folders."""

import contextlib
import json
import os
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tether.envs.workers import child_process
from tether.errors import RunFailed, TetherError
from tether.runs.panels import LinePanel, Picture
from tether.runs.terminal import escaped
from tether.storage import metrics_log
from tether.storage.folder import read_summary
from tether.studies import jobs
from tether.studies.child import RunInChild
from tether.studies.jobs import Job, Training
from tether.training.plan import Plan

_POLL_SECONDS = 0.1
# After Ctrl-C, the runs have this long to save.
_SAVE_SECONDS = 20
# A shared file system may show a run's last files up to this long after its job has ended.
_FILE_DELAY_SECONDS = 10


def require_picklable(plan: Plan) -> None:
    """Refuse a plan that could not be sent to another process."""
    _pickle_job(Training(plan, Path()))


def _pickle_job(job: Job) -> bytes:
    try:
        return child_process.pack_job(job)
    except Exception as error:
        raise TetherError(
            f"the environment, a cost or a controller cannot be sent to another process ({error}). "
            "Give a class or a function that makes it, or name it as file.py:Name."
        ) from error


@dataclass
class _SubmittedJob:
    job: Job
    future: Any
    log_offset: int  # the bytes of its metrics log that have been read
    steps: int = 0
    done_at: float | None = None  # when its future was first seen to be done


class Scheduler:
    """Runs jobs on an executor, and collects their progress, warnings and errors.

    Args:
        executor: Anything with a `submit` method that returns a future.
        panel: Where progress is drawn, or None to draw nothing.
        notify: Called with each failure and each new warning of a run.
        planned_steps: The number of steps in the whole study, for the progress bar.
    """

    def __init__(
        self, executor: Any, panel: LinePanel | None, notify: Callable[[str], None], planned_steps: int
    ) -> None:
        # Each listener is called with a run's folder and each new line of that run's metrics.
        self.metrics_listeners: list[Callable[[Path, dict[str, Any]], None]] = []
        self.failures: dict[str, str] = {}  # the error of each run that failed, by the name of its folder
        self.reevaluations: dict[Path, Any] = {}  # the result or the error of each `Reevaluation`, by its folder
        self._executor = executor
        self._panel = panel
        self._notify = notify
        self._planned_steps = planned_steps
        self._start_folder = os.getcwd()
        self._queued: deque[Job] = deque()  # the executor has not accepted these yet
        self._submitted: dict[Path, _SubmittedJob] = {}
        self._shown_warnings: set[str] = set()
        self._done_runs = 0
        self._done_steps = 0
        self._drawn_at = 0.0

    def add(self, job: Job) -> None:
        """Queue a job. The training of a run that has already finished is only counted as done."""
        if isinstance(job, Training) and jobs.has_finished(job.folder):
            self.count_as_done(job)
            return
        interrupt_marker = jobs.marker_path(job.folder, jobs.INTERRUPT)
        interrupt_marker.parent.mkdir(exist_ok=True)
        interrupt_marker.unlink(missing_ok=True)
        self._queued.append(job)
        # A longer queue means that the executor is refusing jobs. It is asked again when one ends.
        if len(self._queued) == 1:
            self._submit_queued()

    def count_as_done(self, job: Training) -> None:
        """Advance the progress bar by a whole run."""
        self._done_runs += 1
        self._done_steps += job.plan.options.steps

    def wait(self, max_unfinished: int = 0) -> None:
        """Follow the jobs until at most `max_unfinished` of them are still queued or running."""
        while len(self._submitted) + len(self._queued) > max_unfinished:
            time.sleep(_POLL_SECONDS)
            for submitted in list(self._submitted.values()):
                self._poll(submitted)
            self._draw()

    def interrupt_all(self) -> None:
        """Ask the running jobs to save a checkpoint and stop, and wait for them. Cancel those that have not begun."""
        running = []
        for folder, submitted in self._submitted.items():
            jobs.marker_path(folder, jobs.INTERRUPT).touch()
            if submitted.steps:
                running.append(submitted.future)
            else:
                with contextlib.suppress(Exception):
                    submitted.future.cancel()
        deadline = time.monotonic() + _SAVE_SECONDS
        while time.monotonic() < deadline and not all(future.done() for future in running):
            time.sleep(_POLL_SECONDS)

    def _submit_queued(self) -> None:
        while self._queued:
            job = self._queued.popleft()
            options = job.plan.options
            core_count = options.processes * (1 + (options.workers or 0))
            pickled_job = _pickle_job(job)
            log_offset = jobs.logged_bytes(job.folder)
            try:
                future = self._executor.submit(RunInChild(self._start_folder, core_count), pickled_job)
            except Exception as error:
                # A cluster may refuse a job only because too many are queued. So a refusal is final only when no other
                # job is under way.
                if self._submitted:
                    self._queued.append(job)
                    return
                self._record(job, RunFailed(f"the executor refused it: {error!s:.500}"))
            else:
                self._submitted[job.folder] = _SubmittedJob(job=job, future=future, log_offset=log_offset)

    def _poll(self, submitted: _SubmittedJob) -> None:
        # The future is checked before the log is read, so that a job's last lines are never missed.
        if submitted.done_at is None and submitted.future.done():
            submitted.done_at = time.monotonic()
        self._read_new_metrics(submitted)
        if submitted.done_at is None:
            return
        result = self._result_of(submitted, submitted.done_at)
        if result is not None:
            del self._submitted[submitted.job.folder]
            self._record(submitted.job, result)
            self._submit_queued()

    def _read_new_metrics(self, submitted: _SubmittedJob) -> None:
        folder = submitted.job.folder
        try:
            with (folder / metrics_log.NAME).open("rb") as log:
                # The log may have become shorter, because a resumed run drops the lines that it will write again.
                size = log.seek(0, os.SEEK_END)
                start = log.seek(min(submitted.log_offset, size))
                new_bytes = log.read()
        except OSError:
            return
        *whole_lines, partial_line = new_bytes.split(b"\n")
        submitted.log_offset = start + len(new_bytes) - len(partial_line)
        for text in whole_lines:
            try:
                line = json.loads(text)
                submitted.steps = line["steps"]
            except (ValueError, TypeError, KeyError):
                continue
            for listener in self.metrics_listeners:
                listener(folder, line)

    def _result_of(self, submitted: _SubmittedJob, done_at: float) -> Any:
        """The result or the error of a job that is done. It is None while the run's last files may still appear."""
        try:
            result = submitted.future.result()
        except Exception as error:
            return RunFailed(f"the executor lost it: {error!r:.500}")
        if not isinstance(submitted.job, Training) or isinstance(result, TetherError):
            return result

        folder = submitted.job.folder
        # Listing a folder makes a network file system refresh its cache of it.
        with contextlib.suppress(OSError):
            os.listdir(folder.parent)
            os.listdir(folder)
        if jobs.has_finished(folder) or jobs.marker_path(folder, jobs.INTERRUPT).exists():
            return result
        if time.monotonic() - done_at < _FILE_DELAY_SECONDS:
            return None
        return RunFailed(
            f"its job ended, but this process sees no finished run in {folder}. {jobs.SHARED_FOLDER_ADVICE}"
        )

    def _record(self, job: Job, result: Any) -> None:
        if not isinstance(job, Training):
            self.reevaluations[job.folder] = result
            return
        self.count_as_done(job)
        name = job.folder.name
        if isinstance(result, TetherError):
            self.failures[name] = str(result)
            self._notify(f"{name} failed: {result}")
            return
        for warning in result:
            if warning not in self._shown_warnings:
                self._shown_warnings.add(warning)
                self._notify(f"{name}: {warning}")
        self._show_evaluation(job.folder)

    def _show_evaluation(self, folder: Path) -> None:
        if not self._panel:
            return
        summary = read_summary(folder) or {}
        evaluation = summary.get("evaluation")
        if evaluation:
            verdicts = "".join(f", {name} {verdict['status']}" for name, verdict in evaluation["verdicts"].items())
            self._panel.add(escaped(f"{folder.name}: return {evaluation['mean_return']:.4g}{verdicts}"))

    def _draw(self) -> None:
        if not self._panel:
            return
        is_due = time.monotonic() - self._drawn_at >= self._panel.seconds
        if self._submitted and not is_due:
            return
        self._drawn_at = time.monotonic()
        running_steps = [submitted.steps for submitted in self._submitted.values() if submitted.steps]
        steps = min(self._done_steps + sum(running_steps), self._planned_steps)
        fraction = steps / self._planned_steps
        status = f"{fraction:.0%} of the study  {self._done_runs} runs over, {len(running_steps)} under way"
        self._panel.draw(Picture(steps, self._planned_steps, status))
