"""`tune`: a search for settings, whose winner must then beat the defaults on seeds that played no part in it."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tether.algorithms.contract import Algorithm
from tether.errors import RunFailed, TetherError
from tether.machine import usable_cores
from tether.maths.confidence import RISK
from tether.report import scores
from tether.report.comparison import Comparison
from tether.report.wording import counted
from tether.runs import stored
from tether.storage import config, folder, metrics_log
from tether.storage.study_file import SETTINGS
from tether.studies import best_run, calls, confirmation, design, evidence, jobs, rejudging, risk, study
from tether.studies.confirmation import USUAL_SEEDS, Outcome
from tether.studies.jobs import Training
from tether.studies.scheduler import packed
from tether.studies.space import Space
from tether.studies.study import Ended, ExecutionOptions, OpenStudy, Size, Study
from tether.training.plan import Plan

USUAL_TRIALS = 30
# At each of these shares of its steps, a trial stops if its recent return is under this quantile of those that ended
# inside their limits, once there are enough of those. A slow start is forgiven more than a slow middle.
_MARKS, _FEWEST_TO_PRUNE = {1 / 3: 0.0, 2 / 3: 0.5}, 4
# How many trials an executor is given at once is this share of them all, since each should learn from earlier ones.
_SHARE_AT_ONCE = 0.25
_PRUNED, _UNKNOWN = 3, 4


def tune(
    env: Any,
    algorithm: Algorithm | None = None,
    *,
    trials: int = USUAL_TRIALS,
    vary: Mapping[str, Iterable[Any]] | None = None,
    seeds: int = USUAL_SEEDS,
    executor: Any = None,
    **options: Any,
) -> Study:
    """Searches the rule's settings in so many `trials`, and trains the winner and the defaults on fresh `seeds`.

    `vary` narrows the search to those settings and values. The study's folder gets best.toml, for `--config`: it has
    the winner's settings if they are shown to be better, and else the defaults. All else is as in `sweep`.
    """
    table, how = calls.taken("tune", env, algorithm, executor, options)
    return calls.returned(run_search(table, design.listed(vary), trials, seeds, how), options)


@study.sharing_the_gpu()
def run_search(
    table: design.Table, vary: dict[str, list[Any]], trials: int, seeds: int, how: ExecutionOptions
) -> Study:
    for name, count in {"trials": trials, "seeds": seeds}.items():
        if type(count) is not int or not 2 <= count <= design.MOST_RUNS:
            raise TetherError(f"{name} must be a whole number from 2 to {design.MOST_RUNS:,}, not {count!r:.60}.")
    here = how.executor is None
    (plan,) = design.checked(table, [{}], here=here)
    table = study.portable(table) | {"algo": plan.algorithm.name}
    space = Space(plan, table, vary)
    design.checked(table, [{name: x} for name in vary for x in space.others(name)], here=here)
    space.drop_impossible(table)
    if all(len(values) < 2 for values in space.values.values()):
        raise TetherError('there is nothing left to search. Name settings, as in vary={"gamma": [0.9, 0.999]}.')
    packed(Training(config.to_plan(table), Path()))
    fresh_seeds = range(plan.options.seed + 1, plan.options.seed + 1 + seeds)
    file = study.identified("tune", table, space.values)
    with study.opened(file, table, how, _size(plan, space, trials, seeds)) as site:
        search = _Search(site, table, space, plan.options.seed)
        try:
            rejudging.share_risk_of_old_runs(site, lambda _: config.to_plan(table))
            winner = search.run(trials, usable_cores() if here else max(2, int(_SHARE_AT_ONCE * trials)))
            changes = space.changes(site.file.trials[winner]["places"])
            defaults, tuned = _train_on_fresh_seeds(site, table, winner, changes, fresh_seeds)
            outcome = _outcome(site, winner, seeds, _by_seed(tuned), _by_seed(defaults))
            best = best_run.judged_again(site, tuned if outcome.better else defaults)
        except KeyboardInterrupt:
            return study.interrupted(site, search.work)
        _write_settings(site, table | changes if outcome.better else table)

        trial_runs = [run for _, run in study.ended(search.work)]
        findings = [outcome.words, search.summary(winner)]
        for who, runs in (("its settings", tuned), ("the defaults", defaults)):
            if runs:
                findings.append(f"On fresh seeds {who} earn a {evidence.described(_by_seed(runs))}.")
        if outcome.better:
            findings.append(scores.caution(len(tuned)))
        findings.append(f"{SETTINGS} has the {'winner' if outcome.better else 'defaults'}, for --config.")
        findings += best_run.about(trial_runs, best, site.crew.failures, [plan])
        site.file.findings = findings
        site.file.write(site.path)
        fresh = [*defaults, *tuned]
        if fresh:
            Comparison.of(job.run for job, _ in fresh).write(site.path / study.PAGE, findings, notes=search.lines())
        return Study(trial_runs + [run for _, run in fresh], best, site.crew.failures, findings, site.path)


def _size(plan: Plan, space: Space, trials: int, seeds: int) -> Size:
    runs = trials + 2 * seeds
    steps = runs * plan.options.steps
    words = f"up to {trials} trials of {plan.algorithm.name} over {', '.join(space.values)}, "
    words += f"then up to {2 * seeds} runs on fresh seeds; at most {steps:,} steps in all"
    notes = []
    if seeds < confirmation.FEWEST_SEEDS:
        notes.append(f"It takes {confirmation.FEWEST_SEEDS} seeds to show a win, so {SETTINGS} will have the defaults.")
    return Size(runs, steps, [plan], words, notes)


def _train_on_fresh_seeds(
    site: OpenStudy, table: design.Table, winner: int, changes: design.Table, seeds: Sequence[int]
) -> tuple[Ended, Ended]:
    """The runs of the defaults, and those of the winner. It has none if it is the defaults."""

    def jobs_of(name: str, own: design.Table, some_seeds: Sequence[int]) -> list[Training]:
        plans = {seed: config.to_plan(design.changed(table, own | {"seed": seed})) for seed in some_seeds}
        return [site.job(plan, f"{name}-seed{seed}") for seed, plan in plans.items()]

    def trained(some_seeds: Sequence[int]) -> tuple[Ended, Ended]:
        defaults = jobs_of("defaults", {}, some_seeds)
        tuned = jobs_of(f"winner{winner + 1}", changes, some_seeds) if winner else []
        site.carry_out(sorted([*defaults, *tuned], key=lambda job: job.plan.options.seed))
        return study.ended(defaults), study.ended(tuned)

    first_count = confirmation.first_round(len(seeds))
    defaults, tuned = trained(seeds[:first_count])
    if tuned and confirmation.is_promising(_by_seed(tuned), _by_seed(defaults)):
        more_defaults, more_tuned = trained(seeds[first_count:])
        return defaults + more_defaults, tuned + more_tuned
    return defaults, tuned


def _by_seed(runs: Ended) -> evidence.BySeed:
    return {job.plan.options.seed: run.evaluation for job, run in runs if run.evaluation}


def _outcome(site: OpenStudy, winner: int, seeds: int, tuned: evidence.BySeed, defaults: evidence.BySeed) -> Outcome:
    """Another winner, or more seeds, is another chance of a false win. So all such tests share the risk."""
    if not winner:
        return Outcome(False, "Nothing beat the defaults.")
    tests = site.file.confirmations
    if seeds < confirmation.FEWEST_SEEDS:
        # This test cannot be won, so it uses up no share.
        return confirmation.outcome(tuned, defaults, RISK * risk.share(len(tests)))
    if [winner, seeds] not in tests:
        tests.append([winner, seeds])
        site.file.write(site.path)
    return confirmation.outcome(tuned, defaults, RISK * risk.share(tests.index([winner, seeds])))


def _write_settings(site: OpenStudy, table: design.Table) -> None:
    site.file.require_own_settings(site.path)
    config.write_choice(site.path / SETTINGS, table)
    site.file.settings_hash = site.file.hash_of_settings(site.path)
    site.file.write(site.path)


class _Search:
    """Its trials share one seed, so they differ by less than luck would make them."""

    def __init__(self, site: OpenStudy, table: design.Table, space: Space, seed: int) -> None:
        self._site, self._table, self._space, self._seed = site, table, space, seed
        self.trials, self.work = site.file.trials, list[Training]()
        self._standings: dict[int, tuple[int, float]] = {}
        self._marks: dict[int, list[float | None]] = {}  # each trial's recent return at the marks that it has passed

    def run(self, count: int, at_once: int) -> int:
        """Gives the number of the winner, from 0."""
        crew, told = self._site.crew, self._site.crew.heard

        def heard(run: Path, line: dict[str, Any]) -> None:
            told(run, line)
            self._consider([job.run for job in self.work].index(run), line)

        crew.heard = heard
        while len(self.work) < max(count, len(self.trials)):
            crew.wait(at_once - 1)
            if len(self.work) == len(self.trials) and not self._drawn(count):
                break
            trial, name = self.trials[len(self.work)], f"trial{len(self.work) + 1:03d}"
            plan = config.to_plan(design.changed(self._table, self._space.changes(trial["places"])))
            job = self._site.job(plan, name)
            self._site.file.write(self._site.path)
            self.work.append(job)
            (crew.count if trial["pruned"] else crew.add)(job)
        crew.wait()
        crew.heard = told
        standing, winner = min((standing, number) for number, standing in enumerate(self.standings()))
        if standing[0] >= _PRUNED:
            raise RunFailed(f"every trial failed. The first: {next(iter(crew.failures.values()), 'it was stopped.')}")
        return winner

    def _drawn(self, count: int) -> bool:
        places = self._space.next([trial["places"] for trial in self.trials], self.standings(), count, self._seed)
        if places is not None:
            self.trials.append({"places": places, "pruned": False})
            self._site.file.write(self._site.path)
        return places is not None

    def standings(self) -> list[tuple[int, float]]:
        """One that is under way counts as poor, which keeps the next from being its twin."""
        for number, job in enumerate(self.work):
            if number not in self._standings and jobs.has_ended(job.run):
                summary = folder.read_summary(job.run) or {}
                self._standings[number] = best_run.standing(stored.evaluation_of(summary["evaluation"], job.run))
                self._marks[number] = []
                for line in metrics_log.read(job.run):
                    self._passed(number, line)
        unended = [(_PRUNED if trial["pruned"] else _UNKNOWN, 0.0) for trial in self.trials[: len(self.work)]]
        return [self._standings.get(number, standing) for number, standing in enumerate(unended)]

    def _passed(self, number: int, line: dict[str, Any]) -> bool:
        marks = self._marks.setdefault(number, [])
        due = sum(line["steps"] >= share * self.work[number].plan.options.steps for share in _MARKS) - len(marks)
        marks += [line["recent_return"]] * due
        return due > 0

    def _consider(self, number: int, line: dict[str, Any]) -> None:
        """The defaults are never stopped."""
        if not (number and self._passed(number, line)) or line["recent_return"] is None:
            return
        mark = len(self._marks[number]) - 1
        inside = [self._marks[other][mark:] for other, (tier, _) in self._standings.items() if tier < 2]
        returns = [marks[0] for marks in inside if marks and marks[0] is not None]
        if len(returns) >= _FEWEST_TO_PRUNE and line["recent_return"] < np.quantile(returns, [*_MARKS.values()][mark]):
            self.trials[number]["pruned"] = True
            self._site.file.write(self._site.path)
            self._site.crew.signal(self.work[number].run, jobs.INTERRUPT)

    def lines(self) -> list[str]:
        """The trials, best first."""
        lines = []
        for (tier, value), number in sorted((standing, number) for number, standing in enumerate(self.standings())):
            earned = f"return {-value:.4g}"
            words = [earned, f"{earned}, a limit undecided", "outside its limits", "stopped early", "failed"][tier]
            changes = design.label(self._space.changes(self.trials[number]["places"])) or "the defaults"
            lines.append(f"Trial {number + 1}, {changes}: {words}.")
        return lines

    def summary(self, winner: int) -> str:
        stopped = sum(tier == _PRUNED for tier, _ in self.standings())
        trials = f"{counted(len(self.work), 'trial')} ({stopped} stopped early)"
        changes = design.label(self._space.changes(self.trials[winner]["places"])) or "the defaults"
        return f"The best of {trials} was number {winner + 1}, with {changes}."
