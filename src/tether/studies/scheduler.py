"""Hands a study's runs to an executor, and watches their folders."""

import contextlib
import json
import os
import queue
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tether.envs.workers import child_process
from tether.errors import RunFailed, TetherError
from tether.machine import Claim, usable_cores
from tether.runs.panels import Lines, Picture
from tether.runs.terminal import escaped
from tether.storage import folder, metrics_log
from tether.studies import jobs
from tether.studies.child import Child, InChild, adopt
from tether.studies.jobs import Training

_POLL_SECONDS = 0.1
# After Ctrl-C, the runs have this long to save.
_GRACE_SECONDS = 20
# A shared file system may show a run's last files a little after its job has ended.
_SHOWING_SECONDS = 10


@contextlib.contextmanager
def one_core_each() -> Iterator[ThreadPoolExecutor]:
    """Under a quota there are more cores to run on than may be used at once, so each child gets its share of them."""
    count, cores = usable_cores(), Claim.own().cores * hasattr(os, "sched_setaffinity")
    own, spare = [Child(cores[index::count]) for index in range(count)], queue.Queue[Child]()
    for child in own:
        spare.put(child)
    executor = ThreadPoolExecutor(count, initializer=adopt, initargs=(spare,))
    try:
        yield executor
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
        for child in own:
            child.close()


def packed(job: Training) -> bytes:
    try:
        return child_process.packed(job)
    except Exception as error:
        raise TetherError(
            f"the environment, a cost or a controller cannot be sent to another process ({error}). "
            "Give a class or a function that makes it, or name it as file.py:Name."
        ) from error


@dataclass
class _Watched:
    job: Training
    future: Any
    read: int = 0  # bytes of its metrics
    steps: int = 0
    done_at: float | None = None


class Scheduler:
    """`heard` is told each new line of a run's metrics. `planned` is how many steps the whole study will take."""

    def __init__(self, executor: Any, panel: Lines | None, tell: Callable[[str], None], planned: int) -> None:
        self._executor, self._panel, self._tell, self.planned = executor, panel, tell, planned
        self.heard: Callable[[Path, dict[str, Any]], None] = lambda run, line: None
        self.failures: dict[str, str] = {}
        self.judgements: dict[Path, Any] = {}  # the evaluation of each run that was judged again, or the error
        self._watched: dict[Path, _Watched] = {}
        self._home = os.getcwd()
        self._waiting: deque[Training] = deque()  # for the executor to take them
        self._said: set[str] = set()
        self._steps = self._ended = 0
        self._drawn_at = 0.0

    def __len__(self) -> int:
        return len(self._watched) + len(self._waiting)

    def add(self, job: Training) -> None:
        """A run that has ended is only counted."""
        if type(job) is Training and jobs.has_ended(job.run):
            return self.count(job)
        jobs.beside(job.run, "lock").parent.mkdir(exist_ok=True)
        jobs.beside(job.run, jobs.INTERRUPT).unlink(missing_ok=True)
        self._waiting.append(job)
        if len(self._waiting) == 1:
            self._submit_waiting()

    def _submit_waiting(self) -> None:
        """A cluster may refuse a job only because so many are queued. So while others are under way, it waits."""
        while self._waiting:
            job = self._waiting.popleft()
            options = job.plan.options
            work = InChild(self._home, options.processes * (1 + (options.workers or 0)))
            sent = packed(job)
            log = job.run / metrics_log.NAME
            logged_bytes = log.stat().st_size if log.exists() else 0
            try:
                self._watched[job.run] = _Watched(job, self._executor.submit(work, sent), logged_bytes)
            except Exception as error:
                if self._watched:
                    self._waiting.append(job)
                    return
                self._record(job, RunFailed(f"the executor refused it: {error!s:.500}"))

    def count(self, job: Training) -> None:
        self._steps, self._ended = self._steps + job.plan.options.steps, self._ended + 1

    def signal(self, run: Path, word: str) -> None:
        jobs.beside(run, word).touch()

    def wait(self, most: int = 0) -> None:
        """Until at most so many jobs have not ended."""
        while len(self) > most:
            time.sleep(_POLL_SECONDS)
            for run, watched in list(self._watched.items()):
                if watched.done_at is None and watched.future.done():
                    watched.done_at = time.monotonic()
                self._listen(watched)
                if watched.done_at is not None and (result := self._result(watched, watched.done_at)) is not None:
                    del self._watched[run]
                    self._record(watched.job, result)
                    self._submit_waiting()
            self._draw()

    def _listen(self, watched: _Watched) -> None:
        """A run that resumes first drops the lines that it will write again."""
        try:
            with (watched.job.run / metrics_log.NAME).open("rb") as file:
                file.seek(min(watched.read, file.seek(0, os.SEEK_END)))
                start, text = file.tell(), file.read()
        except OSError:
            return
        *lines, rest = text.split(b"\n")
        watched.read = start + len(text) - len(rest)
        for written in lines:
            try:
                line = json.loads(written)
                watched.steps = line["steps"]
            except (ValueError, TypeError, KeyError):
                continue
            self.heard(watched.job.run, line)

    def _result(self, watched: _Watched, done_at: float) -> Any:
        """What the job gave, or its error. It is None while the run's files may yet appear."""
        try:
            result = watched.future.result()
        except Exception as error:
            return RunFailed(f"the executor lost it: {error!r:.500}")
        run = watched.job.run
        if type(watched.job) is not Training or isinstance(result, TetherError):
            return result
        # Listing a folder makes a network file system look again.
        with contextlib.suppress(OSError):
            os.listdir(run.parent)
            os.listdir(run)
        if jobs.has_ended(run) or jobs.beside(run, jobs.INTERRUPT).exists():
            return result
        if time.monotonic() - done_at < _SHOWING_SECONDS:
            return None
        return RunFailed(f"its job ended, but this process sees no finished run in {run}. {jobs.SHARE_THE_FOLDER}")

    def _record(self, job: Training, result: Any) -> None:
        run = job.run
        if type(job) is not Training:
            self.judgements[run] = result
            return
        self.count(job)
        if isinstance(result, TetherError):
            self.failures[run.name] = str(result)
            self._tell(f"{run.name} failed: {result}")
            return
        for words in [words for words in result if words not in self._said]:
            self._said.add(words)
            self._tell(f"{run.name}: {words}")
        if self._panel and (evaluation := (folder.read_summary(run) or {}).get("evaluation")):
            verdicts = "".join(f", {name} {verdict['status']}" for name, verdict in evaluation["verdicts"].items())
            self._panel.add(escaped(f"{run.name}: return {evaluation['mean_return']:.4g}{verdicts}"))

    def _draw(self) -> None:
        if self._panel and (time.monotonic() - self._drawn_at >= self._panel.seconds or not self._watched):
            self._drawn_at, going = time.monotonic(), [x.steps for x in self._watched.values() if x.steps]
            steps = min(self._steps + sum(going), self.planned)
            status = f"{steps / self.planned:.0%} of the study  {self._ended} runs over, {len(going)} under way"
            self._panel.draw(Picture(steps, self.planned, status))

    def dismiss(self) -> None:
        """Those that are under way save a checkpoint and stop."""
        for run, watched in self._watched.items():
            self.signal(run, jobs.INTERRUPT)
            if not watched.steps:
                with contextlib.suppress(Exception):
                    watched.future.cancel()
        give_up = time.monotonic() + _GRACE_SECONDS
        while time.monotonic() < give_up and not all(x.future.done() for x in self._watched.values() if x.steps):
            time.sleep(_POLL_SECONDS)
