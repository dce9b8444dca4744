"""What a study asks of a child: to bring one run to its end, or to judge one again."""

import contextlib
import dataclasses
import os
import uuid
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock

from tether import settings
from tether.runs import controllers, launch, starts
from tether.runs.evaluate import EvaluationOptions, measure
from tether.runs.observer import Observer
from tether.runs.session import Task
from tether.storage import config, folder, policy_file
from tether.training.cluster import Membership
from tether.training.plan import Plan

ENDED = "finished", "target_return", "callback"
# In a file beside the run, these stop it: to be judged and kept, or to be carried on later.
ENOUGH, INTERRUPT = "enough", "interrupt"


def has_ended(run: Path) -> bool:
    return (folder.read_summary(run) or {}).get("stopped") in ENDED


def beside(run: Path, word: str) -> Path:
    """Files are all that a study shares with a run on another machine."""
    return run.parent / ".signals" / f"{run.name}.{word}"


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
    home: str = field(default_factory=os.getcwd)
    ticket: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __call__(self) -> Any:
        with contextlib.suppress(OSError):
            os.chdir(self.home)
        # A job of a study that was killed may still be at work on a cluster.
        with filelock.FileLock(beside(self.run, "lock")), warnings.catch_warnings(record=True) as warned:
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
            launch.run(Task(plan, self.run, resuming), _Quiet(self.run), Membership(coordinator="off"))


@dataclass(frozen=True)
class Judging(Training):
    """It gives an evaluation on the episodes of `seed`, against where the run started if it was given that."""

    seed: int = 0

    def _work(self) -> Any:
        plan, given = self.plan, dataclasses.asdict(self.plan.options)
        given |= {"episodes": given["eval_episodes"], "seed": self.seed, "envs": 1 if given["envs"] == 1 else None}
        options = settings.picked(EvaluationOptions, given | {"sample": None, "render": False})
        policy = policy_file.load(self.run, encoder=plan.network.encoder)
        start = None if plan.start_from is None else controllers.opened(plan.start_from, plan.network.encoder)
        return measure(policy, plan.env, plan.limits, plan.env_args, options, start)
