"""`sweep`: seeds, times any values of settings, limits and environment arguments."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tether.algorithms.contract import Algorithm
from tether.errors import RunFailed
from tether.report import scores
from tether.report.charts import Chart
from tether.report.comparison import Comparison
from tether.report.groups import Group
from tether.report.history import History
from tether.report.wording import counted
from tether.storage import config
from tether.storage.argument_labels import needs_label
from tether.storage.files import remove, writing
from tether.studies import best_run, calls, design, evidence, jobs, price, rejudging, study
from tether.studies.jobs import Training
from tether.studies.scheduler import packed
from tether.studies.study import ExecutionOptions, OpenStudy, Size, Study

USUAL_SEEDS = 3


def sweep(
    env: Any,
    algorithm: Algorithm | None = None,
    *,
    vary: Mapping[str, Iterable[Any]] | None = None,
    seeds: int | Sequence[int] = USUAL_SEEDS,
    executor: Any = None,
    **options: Any,
) -> Study:
    """Trains a run for each seed and each combination of the values in `vary`, and compares them on one page.

    A key of `vary` is a setting's name, `limits.NAME` or `env_args.NAME`. All else is as in `train`, but `out` is the
    study's folder: the same call again keeps the runs that ended there, and carries on the rest. The runs share this
    machine's cores, unless they are given an `executor`. docs/studies.md says more.
    """
    table, how = calls.taken("sweep", env, algorithm, executor, options)
    return calls.returned(run_sweep(table, design.listed(vary), seeds, how), options)


@study.sharing_the_gpu()
def run_sweep(table: design.Table, vary: dict[str, list[Any]], seeds: Any, how: ExecutionOptions) -> Study:
    variants = design.grid(vary, len(study.seeds_of(seeds, 0)))
    named = design.grid({key: design.names(key, values) for key, values in vary.items()})
    plans = design.checked(table, variants, named, here=how.executor is None)
    table = study.portable(table)
    seeds = study.seeds_of(seeds, plans[0].options.seed)
    asked = {
        (number, seed): config.to_plan(design.changed(table, {**changes, "seed": seed}))
        for seed in seeds
        for number, changes in enumerate(variants)
    }
    packed(Training(asked[0, seeds[0]], Path()))
    steps = sum(plan.options.steps for plan in asked.values())
    factors = [counted(len(seeds), "seed"), *(f"{counted(len(x), 'value')} of {key}" for key, x in vary.items())]
    words = f"{counted(len(asked), 'run')} ({' × '.join(factors)}), {steps:,} steps in all"
    file = study.identified("sweep", {name: x for name, x in table.items() if name != "seed"}, vary)
    with study.opened(file, table, how, Size(len(asked), steps, plans, words)) as site:
        stems = [_stem(number, named) for number in range(len(named))]
        _rename_old_runs(site, stems)
        work = {(number, seed): site.job(plan, f"{stems[number]}seed{seed}") for (number, seed), plan in asked.items()}
        in_order = [work[key] for key in sorted(work)]
        try:
            rejudging.share_risk_of_old_runs(site, lambda name: asked[_variant_of(name), seeds[0]])
            site.carry_out(list(work.values()))
            found = study.ended(in_order)
            best = best_run.judged_again(site, found)
        except KeyboardInterrupt:
            return study.interrupted(site, in_order)
        if not found:
            first_error = next(iter(site.crew.failures.values()), "it was stopped.")
            raise RunFailed(f"every run failed. The first: {first_error}")

        evaluations = {job.run: run.evaluation for job, run in found if run.evaluation}
        points: list[price.Point] = []
        groups: list[Group] = []
        for number, (changes, plan) in enumerate(zip(named, plans, strict=True)):
            folders = {seed: work[number, seed].run for seed in seeds if work[number, seed].run in evaluations}
            if folders:
                limits = {limit.name: limit for limit in plan.limits}
                points.append(price.Point(changes, limits, {seed: evaluations[run] for seed, run in folders.items()}))
                groups.append(Group(len(groups) + 1, changes, [History.read(run) for run in folders.values()]))
        runs = [run for _, run in found]
        charts, findings = _findings(points, vary)
        findings += best_run.about(runs, best, site.crew.failures, plans)
        site.file.findings = findings
        site.file.write(site.path)
        Comparison(groups).write(site.path / study.PAGE, findings, charts)
        return Study(runs, best, site.crew.failures, findings, site.path)


def _stem(number: int, named: Sequence[design.Table]) -> str:
    """How the folders of one variant's runs begin."""
    if not named[number]:
        return ""
    return f"{number + 1:0{len(str(len(named)))}d}-{design.slug(named[number])}-"


def _variant_of(name: str) -> int:
    """The number, from 0, of the variant that a run's folder is named after."""
    number = re.match(r"\d+", name)
    return int(number[0]) - 1 if number else 0


def _rename_old_runs(site: OpenStudy, stems: Sequence[str]) -> None:
    """The folders of a study of version 1 were named after its text arguments."""
    site.file.unshared = [name for name in site.file.unshared if 0 <= _variant_of(name) < len(stems)]
    for place, name in enumerate(site.file.unshared):
        new_name = stems[_variant_of(name)] + name.rpartition("-")[2]
        if (site.path / name).exists() and not (site.path / new_name).exists():
            with writing(site.path / new_name):
                (site.path / name).rename(site.path / new_name)
            for word in ("lock", jobs.ENOUGH, jobs.INTERRUPT):
                remove(jobs.beside(site.path / name, word))
        site.file.unshared[place] = new_name


def _findings(points: Sequence[price.Point], vary: Mapping[str, list[Any]]) -> tuple[list[Chart], list[str]]:
    findings = [f"{design.label(x.changes) or 'Return'}: {evidence.described(x.evaluations)}." for x in points]
    charts: list[Chart] = []
    for key, values in vary.items():
        if key.startswith("limits.") and len(values) > 1:
            drawn, words = price.priced(key, points)
            charts += drawn
            findings += words
        if key.startswith("env_args.") and any(map(needs_label, values)):
            findings.append(f"The values of {key} are numbered as they were given. Each run's config.toml has its own.")
    findings.append(scores.caution(min(len(point.evaluations) for point in points)))
    return charts, findings
