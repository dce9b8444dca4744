"""Runs the trials of a search for settings, and stops the poor ones early."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tether.errors import RunFailed, counted
from tether.runs import stored
from tether.storage import folder, metrics_log
from tether.studies import design, jobs, labels
from tether.studies.best_run import Rank, Tier, rank_of
from tether.studies.jobs import Training
from tether.studies.space import Space
from tether.studies.study import OpenStudy

# The first trial always has the default settings.
DEFAULTS_TRIAL = 0


class _Milestone(NamedTuple):
    """A point in training at which a trial may be pruned.

    A trial is pruned if its recent return is below the `quantile` of the returns that other trials had at that point.
    Only trials that finished without breaking their limits count.
    """

    run_fraction: float
    quantile: float


# A trial is pruned a third of the way if it is the worst, and two thirds of the way if it is below the median.
_MILESTONES = (_Milestone(run_fraction=1 / 3, quantile=0.0), _Milestone(run_fraction=2 / 3, quantile=0.5))
# No trial is pruned until there are this many to compare it with.
_MIN_TRIALS_TO_COMPARE = 4


class Search:
    """The trials of one search. They all have the same seed, so that less of their difference is luck.

    Trials are known by their index, from 0. The study's file records whether each was pruned (stopped early), and its
    point, under "places": the index of each setting's value. So a later call repeats those trials before any new ones.
    """

    def __init__(self, study: OpenStudy, table: design.Table, space: Space, seed: int) -> None:
        self.trainings: list[Training] = []  # the job of each trial that this call has reached
        self._study = study
        self._table = table
        self._space = space
        self._seed = seed
        self._records = study.file.trials
        self._finished_ranks: dict[int, Rank] = {}
        # For each trial, its recent return at each of the milestones that it has passed.
        self._milestone_returns: dict[int, list[float | None]] = {}

    def run(self, trial_count: int, max_parallel: int) -> int:
        """Run the trials, and return the index of the best."""
        scheduler = self._study.scheduler
        scheduler.metrics_listeners.append(self._prune_if_poor)
        while len(self.trainings) < max(trial_count, len(self._records)):
            scheduler.wait(max_unfinished=max_parallel - 1)
            if len(self.trainings) == len(self._records):
                tried = [record["places"] for record in self._records]
                point = self._space.next_point(tried, self._ranks(), trial_count, self._seed)
                if point is None:
                    break
                self._records.append({"places": point, "pruned": False})
            self._start_next_trial()
        scheduler.wait()
        scheduler.metrics_listeners.remove(self._prune_if_poor)

        best_rank, winner = self._best_first()[0]
        if best_rank.tier >= Tier.STOPPED_EARLY:
            raise RunFailed(f"every trial failed. The first: {self._study.first_failure()}")
        return winner

    def changes_of(self, trial: int) -> design.Table:
        """The settings in which a trial differs from the defaults."""
        return self._space.changes(self._records[trial]["places"])

    def describe_winner(self, winner: int) -> str:
        pruned_count = sum(rank.tier == Tier.STOPPED_EARLY for rank in self._ranks())
        trials = f"{counted(len(self.trainings), 'trial')} ({pruned_count} stopped early)"
        return f"The best of {trials} was number {winner + 1}, with {self._label(winner)}."

    def describe_trials(self) -> list[str]:
        """A sentence for each trial, best first."""
        return [f"Trial {trial + 1}, {self._label(trial)}: {_describe(rank)}." for rank, trial in self._best_first()]

    def _label(self, trial: int) -> str:
        return labels.of_variant(self.changes_of(trial)) or "the defaults"

    def _start_next_trial(self) -> None:
        trial = len(self.trainings)
        plan = design.plan_of(self._table, self.changes_of(trial))
        job = self._study.training_job(plan, f"trial{trial + 1:03d}")
        self._study.save()
        self.trainings.append(job)
        if self._records[trial]["pruned"]:
            self._study.scheduler.count_as_done(job)
        else:
            self._study.scheduler.add(job)

    def _best_first(self) -> list[tuple[Rank, int]]:
        return sorted((rank, trial) for trial, rank in enumerate(self._ranks()))

    def _ranks(self) -> list[Rank]:
        """The rank of each trial so far. A running trial ranks last, so that the next is not almost the same."""
        ranks = []
        for trial, job in enumerate(self.trainings):
            if trial not in self._finished_ranks and jobs.has_finished(job.folder):
                self._load_finished_trial(trial, job.folder)
            if trial in self._finished_ranks:
                ranks.append(self._finished_ranks[trial])
            elif self._records[trial]["pruned"]:
                ranks.append(Rank(Tier.STOPPED_EARLY))
            else:
                ranks.append(Rank(Tier.UNFINISHED))
        return ranks

    def _load_finished_trial(self, trial: int, run_folder: Path) -> None:
        summary = folder.read_summary(run_folder) or {}
        self._finished_ranks[trial] = rank_of(stored.evaluation_of(summary["evaluation"], run_folder))
        self._milestone_returns[trial] = []
        for line in metrics_log.read(run_folder):
            self._record_milestones(trial, line)

    def _record_milestones(self, trial: int, line: dict[str, Any]) -> bool:
        """Record the return at each milestone that this line of metrics newly passes. Return whether it passed one."""
        returns = self._milestone_returns.setdefault(trial, [])
        budget = self.trainings[trial].plan.options.steps
        passed_count = sum(line["steps"] >= milestone.run_fraction * budget for milestone in _MILESTONES)
        new_count = passed_count - len(returns)
        returns.extend([line["recent_return"]] * new_count)
        return new_count > 0

    def _prune_if_poor(self, run_folder: Path, line: dict[str, Any]) -> None:
        """Stop a trial that has just passed a milestone with a poor return. The defaults are never stopped."""
        trial = [job.folder for job in self.trainings].index(run_folder)
        if trial == DEFAULTS_TRIAL:
            return
        passed_a_milestone = self._record_milestones(trial, line)
        if not passed_a_milestone or line["recent_return"] is None:
            return
        milestone = len(self._milestone_returns[trial]) - 1
        other_returns = self._returns_to_compare(milestone)
        if len(other_returns) < _MIN_TRIALS_TO_COMPARE:
            return
        if line["recent_return"] < np.quantile(other_returns, _MILESTONES[milestone].quantile):
            self._records[trial]["pruned"] = True
            self._study.save()
            jobs.marker_path(run_folder, jobs.INTERRUPT).touch()

    def _returns_to_compare(self, milestone: int) -> list[float]:
        """The returns at a milestone of the trials that finished without breaking their limits."""
        returns = []
        for trial, rank in self._finished_ranks.items():
            passed = self._milestone_returns[trial]
            if rank.tier < Tier.OUTSIDE_LIMITS and milestone < len(passed):
                returns.append(passed[milestone])
        return [value for value in returns if value is not None]


def _describe(rank: Rank) -> str:
    descriptions = {
        Tier.WITHIN_LIMITS: f"return {-rank.loss:.4g}",
        Tier.UNDECIDED: f"return {-rank.loss:.4g}, a limit undecided",
        Tier.OUTSIDE_LIMITS: "outside its limits",
        Tier.STOPPED_EARLY: "stopped early",
        Tier.UNFINISHED: "failed",
    }
    return descriptions[rank.tier]
