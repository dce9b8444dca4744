"""`tune`: a search for settings, whose winner must then beat the defaults on seeds that played no part in it."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tether.algorithms.rule import Rule
from tether.errors import RunFailed, TetherError
from tether.judging.evaluation import Evaluation
from tether.machine import usable_cores
from tether.report.comparison import Comparison
from tether.report.wording import counted
from tether.runs import stored
from tether.storage import config, folder, metrics_log
from tether.studies import best_run, calls, design, evidence, jobs, study
from tether.studies.crew import packed
from tether.studies.evidence import Estimate
from tether.studies.jobs import Training
from tether.studies.space import Space
from tether.studies.study import How, Site, Study

SETTINGS = "best.toml"
USUAL_TRIALS, USUAL_SEEDS = 30, 5
# At each of these shares of its steps, a trial stops if its recent return is under this quantile of those that ended
# inside their limits, once there are enough of those. A slow start is forgiven more than a slow middle.
_MARKS, _FEWEST_TO_PRUNE = {1 / 3: 0.0, 2 / 3: 0.5}, 4
# How many trials an executor is given at once is this share of them all, since each should learn from earlier ones.
_SHARE_AT_ONCE = 0.25
_PRUNED, _UNKNOWN = 3, 4


def tune(
    env: Any,
    algorithm: Rule | None = None,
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


def run_search(table: design.Table, vary: dict[str, list[Any]], trials: int, seeds: int, how: How) -> Study:
    for name, count in {"trials": trials, "seeds": seeds}.items():
        if type(count) is not int or not 2 <= count <= design.MOST_RUNS:
            raise TetherError(f"{name} must be a whole number from 2 to {design.MOST_RUNS:,}, not {count!r:.60}.")
    (plan,) = design.checked(table, [{}])
    table = study.portable(table) | {"algo": plan.algorithm.name}
    space = Space(plan, table, vary)
    design.checked(table, [{name: x} for name in vary for x in space.others(name)])
    space.drop_impossible(table)
    if all(len(values) < 2 for values in space.values.values()):
        raise TetherError('there is nothing left to search. Name settings, as in vary={"gamma": [0.9, 0.999]}.')
    packed(Training(config.to_plan(table), Path()))
    steps, first = plan.options.steps, plan.options.seed + 1
    size = f"up to {trials} trials of {plan.algorithm.name} over {', '.join(space.values)}, "
    size += f"then {2 * seeds} runs on fresh seeds; at most {(trials + 2 * seeds) * steps:,} steps in all"
    with study.opened(
        study.identified("tune", table, space.values), table, how, size, (trials + 2 * seeds) * steps
    ) as site:
        search, finals = _Search(site, table, space, plan.options.seed), dict[str, list[Training]]()
        try:
            winner = search.run(
                trials, usable_cores() if how.executor is None else max(2, int(_SHARE_AT_ONCE * trials))
            )
            changes = space.changes(site.file.trials[winner]["places"])
            sides: dict[str, design.Table] = {"defaults": {}, f"winner{winner + 1}": changes}
            for name, own in list(sides.items())[: 1 + bool(winner)]:
                plans = {
                    x: config.to_plan(design.changed(table, own | {"seed": x})) for x in range(first, first + seeds)
                }
                finals[name] = [Training(plan, site.path / f"{name}-seed{seed}") for seed, plan in plans.items()]
            for job in [job for pair in zip(*finals.values(), strict=True) for job in pair]:
                site.crew.add(job)
            site.crew.wait()
            usual, *tuned = map(study.ended, finals.values())
            better, findings = _outcome(
                search, winner, changes, *([x.evaluation for _, x in found] for found in (usual, *tuned))
            )
            best = best_run.judged_again(site, tuned[0] if better else usual)
        except KeyboardInterrupt:
            return study.interrupted(site, search.work)
        config.write_choice(site.path / SETTINGS, table | (changes if better else {}))
        findings.append(f"{SETTINGS} has the {'winner' if better else 'defaults'}, for --config.")
        site.file.findings = findings = findings + best_run.about(
            [run for _, run in study.ended(search.work)], best, site.crew.failures
        )
        site.file.write(site.path)
        confirmed = [pair for found in (usual, *tuned) for pair in found]
        if confirmed:
            Comparison.of(job.run for job, _ in confirmed).write(site.path / study.PAGE, findings, notes=search.lines())
        runs = [run for _, run in (*study.ended(search.work), *confirmed)]
        return Study(runs, best, site.crew.failures, findings, site.path)


class _Search:
    """Its trials share one seed, so they differ by less than luck would make them."""

    def __init__(self, site: Site, table: design.Table, space: Space, seed: int) -> None:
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
            self.work.append(job := Training(plan, self._site.path / name))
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


def _outcome(
    search: _Search, winner: int, changes: design.Table, usual: Sequence[Any], tuned: Sequence[Any] = ()
) -> tuple[bool, list[str]]:
    """Whether the winner is better, and why. It goes by the limits first."""
    stopped = sum(tier == _PRUNED for tier, _ in search.standings())
    trials = f"{counted(len(search.work), 'trial')} ({stopped} stopped early)"
    lines = [f"On fresh seeds {who} {evidence.described(x)}." for who, x in _sides(usual, tuned).items() if x]
    if not winner:
        return False, [f"Nothing beat the defaults: they were the best of {trials}.", *lines]
    lines.insert(0, f"The best of {trials} was number {winner + 1}, with {design.label(changes)}.")
    if len(usual) < 2 or len(tuned) < len(usual):
        return False, ["Nothing was shown to beat the defaults, as too many runs failed.", *lines]
    gain, shares = Estimate.of(tuned).less(Estimate.of(usual)), [evidence.met(x) / len(x) for x in (tuned, usual)]
    if shares == [1, 0] and all(evidence.worst_status([evaluation]) == "violated" for evaluation in usual):
        return True, [f"The tuned settings meet the limits, and the defaults break them. The gain is {gain}.", *lines]
    if shares[0] < shares[1] or evidence.worst_status(tuned) == "violated":
        return False, ["Nothing beat the defaults: on fresh seeds, the best trial did not keep to the limits.", *lines]
    if gain.interval[0] > 0:
        return True, [f"The tuned settings beat the defaults by {gain}.", *lines]
    return False, [f"Nothing was shown to beat the defaults: on fresh seeds, the best trial gains {gain}.", *lines]


def _sides(usual: Sequence[Evaluation], tuned: Sequence[Evaluation]) -> dict[str, Sequence[Evaluation]]:
    return {"its settings earn": tuned, "the defaults earn": usual}
