"""The two jobs that a study gives to a child process: to train one run to its end, and to evaluate one again."""

import abc
import contextlib
import dataclasses
import uuid
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tether import settings
from tether.errors import RunFailed
from tether.evaluation.evaluation import Evaluation
from tether.runs import controllers, guarding, launch, starts
from tether.runs.evaluate import EvaluationOptions, evaluate_with_options
from tether.runs.observer import Observer
from tether.runs.session import Task
from tether.storage import config, locks, metrics_log, policy_file, study_file
from tether.storage.folder import read_summary
from tether.training.cluster import Membership
from tether.training.plan import Plan

# A study and a run on another machine share only files. So they communicate through these marker files.
FINISH = "enough"  # asks the run to stop training, and to be evaluated and kept
INTERRUPT = "interrupt"  # asks the run to save a checkpoint and stop, so that it can be continued later
LOCK = "lock"  # held by the job that is working on the run

SHARED_FOLDER_ADVICE = "Put `out` on a file system that all the machines share at the same path."
# A run that stopped for any other reason can be continued.
_FINAL_STOP_REASONS = ("finished", "target_return", "callback")
# A job gives up waiting for a run's lock once the run has logged nothing for this long.
_MAX_SILENT_SECONDS = 600


def has_finished(folder: Path) -> bool:
    summary = read_summary(folder) or {}
    return summary.get("stopped") in _FINAL_STOP_REASONS


def marker_path(folder: Path, marker: str) -> Path:
    return folder.parent / ".signals" / f"{folder.name}.{marker}"


def logged_bytes(folder: Path) -> int:
    """The size of the run's metrics log, which grows as long as the run makes progress."""
    log = folder / metrics_log.NAME
    return log.stat().st_size if log.exists() else 0


@dataclass(frozen=True)
class Job(abc.ABC):
    """Work on the run in one folder. It is pickled, and called in a child process, perhaps on another machine."""

    plan: Plan
    folder: Path
    risk_share: float = 1.0  # the fraction of the study's risk of a false `met` that each verdict may take
    # This makes every job unique, so that an executor that caches results cannot answer with an earlier one.
    unique_id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __call__(self) -> Any:
        """Do the work. Return its evaluation if it makes one, and otherwise the messages of its warnings."""
        study_folder = self.folder.parent
        if not (study_folder / study_file.NAME).exists():
            raise RunFailed(f"its machine does not see the study in {study_folder}. {SHARED_FOLDER_ADVICE}")
        with _exclusive_access(self.folder), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("default", UserWarning)
            try:
                evaluation = self._work()
            except KeyboardInterrupt:
                return []
        if evaluation is not None:
            return evaluation
        return list(dict.fromkeys(str(warning.message) for warning in caught))

    @abc.abstractmethod
    def _work(self) -> Evaluation | None: ...


@dataclass(frozen=True)
class Training(Job):
    """Trains a run to its end, from its checkpoint if it has already begun."""

    def _work(self) -> None:
        if has_finished(self.folder) or marker_path(self.folder, INTERRUPT).exists():
            return
        resuming = (self.folder / config.NAME).exists()
        plan = starts.with_starting_network(self.plan)
        if resuming:
            # Which observations are hidden from the actor is decided when a run begins, so it is read from the run.
            critic_only = config.read(self.folder / config.NAME)["critic_only"]
            plan = dataclasses.replace(plan, network=dataclasses.replace(plan.network, critic_only=critic_only))
        else:
            # An earlier attempt may have been killed while it wrote its first files.
            for partial_file in self.folder.glob(".*.partial"):
                partial_file.unlink()
        task = Task(plan, self.folder, resuming, self.risk_share)
        launch.run(task, _MarkerObserver(self.folder), Membership(coordinator="off"))


@dataclass(frozen=True)
class Reevaluation(Job):
    """Evaluates a finished run on the episodes of `seed`, and compares it with its `start_from` if it has one."""

    seed: int = 0

    def _work(self) -> Evaluation:
        plan = self.plan
        encoder = plan.network.encoder
        overrides = {
            "episodes": plan.options.eval_episodes,
            "seed": self.seed,
            "envs": 1 if plan.options.envs == 1 else None,
            "sample": None,
            "render": False,
        }
        options = settings.from_table(EvaluationOptions, dataclasses.asdict(plan.options) | overrides)
        policy = guarding.with_fallback(policy_file.read(self.folder, encoder), plan.fallback)
        baseline = None if plan.start_from is None else controllers.open_controller(plan.start_from, encoder)
        return evaluate_with_options(
            policy, plan.env, plan.limits, plan.env_args, options, baseline, risk_share=self.risk_share
        )


class _MarkerObserver(Observer):
    """Shows nothing of a run, and stops it when one of its marker files appears."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def reported(self, line: dict[str, Any]) -> bool:
        self._raise_if_interrupted()
        return marker_path(self._folder, FINISH).exists()

    def evaluating(self, progress: str) -> None:
        self._raise_if_interrupted()

    def _raise_if_interrupted(self) -> None:
        if marker_path(self._folder, INTERRUPT).exists():
            raise KeyboardInterrupt


@contextlib.contextmanager
def _exclusive_access(folder: Path) -> Iterator[None]:
    """Hold the run's lock.

    After a study is killed, one of its jobs may still be running on a cluster. This waits for such a job for as long as
    that job makes progress.
    """
    with contextlib.ExitStack() as stack:
        while True:
            logged_before = logged_bytes(folder)
            try:
                stack.enter_context(locks.held(marker_path(folder, LOCK), folder, _MAX_SILENT_SECONDS))
                break
            except locks.Locked:
                if logged_bytes(folder) == logged_before:
                    raise
        yield
