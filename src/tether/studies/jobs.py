"""What a study asks of a child: to bring one run to its end, or to judge one again."""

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
from tether.runs import controllers, launch, starts
from tether.runs.evaluate import EvaluationOptions, evaluate_with_options
from tether.runs.observer import Observer
from tether.runs.session import Task
from tether.storage import config, folder, locks, metrics_log, policy_file, study_file
from tether.training.cluster import Membership
from tether.training.plan import Plan

ENDED = "finished", "target_return", "callback"
# In a file beside the run, these stop it: to be judged and kept, or to be carried on later.
ENOUGH, INTERRUPT = "enough", "interrupt"
SHARE_THE_FOLDER = "Put `out` on a file system that all the machines share at the same path."
# A job waits for a run's lock until the run has been silent for this long.
_SILENT_SECONDS = 600


def has_ended(run: Path) -> bool:
    return (folder.read_summary(run) or {}).get("stopped") in ENDED


def beside(run: Path, word: str) -> Path:
    """Files are all that a study shares with a run on another machine."""
    return run.parent / ".signals" / f"{run.name}.{word}"


@contextlib.contextmanager
def _turn_at(run: Path) -> Iterator[None]:
    """A job of a study that was killed may still be at work on a cluster. It is waited for while it makes progress."""

    def logged_bytes() -> int:
        log = run / metrics_log.NAME
        return log.stat().st_size if log.exists() else 0

    with contextlib.ExitStack() as stack:
        while True:
            before = logged_bytes()
            try:
                stack.enter_context(locks.held(beside(run, "lock"), run, _SILENT_SECONDS))
                break
            except locks.Locked:
                if logged_bytes() == before:
                    raise
        yield


class _Quiet(Observer):
    def __init__(self, run: Path) -> None:
        self._run = run

    def reported(self, line: dict[str, Any]) -> bool:
        self.evaluating("")
        return beside(self._run, ENOUGH).exists()

    def evaluating(self, progress: str) -> None:
        if beside(self._run, INTERRUPT).exists():
            raise KeyboardInterrupt


@dataclass(frozen=True)
class Training:
    """It gives the run's warnings. `ticket` keeps an engine from answering with an earlier result."""

    plan: Plan
    run: Path
    risk_share: float = 1.0
    ticket: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __call__(self) -> Any:
        if not (self.run.parent / study_file.NAME).exists():
            raise RunFailed(f"its machine does not see the study in {self.run.parent}. {SHARE_THE_FOLDER}")
        with _turn_at(self.run), warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("default", UserWarning)
            with contextlib.suppress(KeyboardInterrupt):
                return self._work() or list(dict.fromkeys(str(warning.message) for warning in warned))
        return []

    def _work(self) -> Any:
        if not (has_ended(self.run) or beside(self.run, INTERRUPT).exists()):
            if not (resuming := (self.run / config.NAME).exists()):
                for scratch in self.run.glob(".*.partial"):
                    scratch.unlink()
            plan = starts.with_starting_network(self.plan)
            if resuming:
                # What the actor may not see is settled only as a run begins.
                hidden = config.read(self.run / config.NAME)["critic_only"]
                plan = dataclasses.replace(plan, network=dataclasses.replace(plan.network, critic_only=hidden))
            launch.run(Task(plan, self.run, resuming, self.risk_share), _Quiet(self.run), Membership(coordinator="off"))


@dataclass(frozen=True)
class Judging(Training):
    """It gives an evaluation on the episodes of `seed`, against where the run started if it was given that."""

    seed: int = 0

    def _work(self) -> Any:
        plan, given = self.plan, dataclasses.asdict(self.plan.options)
        given |= {"episodes": given["eval_episodes"], "seed": self.seed, "envs": 1 if given["envs"] == 1 else None}
        options = settings.from_table(EvaluationOptions, given | {"sample": None, "render": False})
        policy = policy_file.load(self.run, encoder=plan.network.encoder)
        start = None if plan.start_from is None else controllers.open_controller(plan.start_from, plan.network.encoder)
        return evaluate_with_options(
            policy, plan.env, plan.limits, plan.env_args, options, start, risk_share=self.risk_share
        )
