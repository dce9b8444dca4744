"""`sweep`: seeds, times any values of settings, limits and environment arguments."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tether.algorithms.rule import Rule
from tether.errors import RunFailed
from tether.report.charts import Chart
from tether.report.comparison import Comparison
from tether.report.groups import Group
from tether.report.history import History
from tether.report.wording import counted
from tether.storage import config
from tether.studies import best_run, calls, design, evidence, price, study
from tether.studies.crew import packed
from tether.studies.jobs import Training
from tether.studies.study import How, Study

USUAL_SEEDS = 3


def sweep(
    env: Any,
    algorithm: Rule | None = None,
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


def run_sweep(table: design.Table, vary: dict[str, list[Any]], seeds: Any, how: How) -> Study:
    variants = design.grid(vary, len(study.seeds_of(seeds, 0)))
    plans, named = design.checked(table, variants), design.grid({key: design.names(x) for key, x in vary.items()})
    table, seeds = study.portable(table), study.seeds_of(seeds, plans[0].options.seed)
    asked = {
        (number, seed): config.to_plan(design.changed(table, {**changes, "seed": seed}))
        for seed in seeds
        for number, changes in enumerate(variants)
    }
    packed(Training(asked[0, seeds[0]], Path()))
    steps = sum(plan.options.steps for plan in asked.values())
    factors = [counted(len(seeds), "seed"), *(f"{counted(len(x), 'value')} of {key}" for key, x in vary.items())]
    size = f"{counted(len(asked), 'run')} ({' × '.join(factors)}), {steps:,} steps in all"
    file = study.identified("sweep", {name: x for name, x in table.items() if name != "seed"}, vary)
    with study.opened(file, table, how, size, steps) as site:
        work = {}
        for (number, seed), plan in asked.items():
            stem = f"{number + 1:0{len(str(len(variants)))}d}-{design.slug(named[number])}-" * bool(vary)
            work[number, seed] = Training(plan, site.path / f"{stem}seed{seed}")
        in_order = [work[key] for key in sorted(work)]
        try:
            for job in work.values():
                site.crew.add(job)
            site.crew.wait()
            best = best_run.judged_again(site, found := study.ended(in_order))
        except KeyboardInterrupt:
            return study.interrupted(site, in_order)
        if not found:
            raise RunFailed(
                f"every run failed. The first: {next(iter(site.crew.failures.values()), 'it was stopped.')}"
            )
        evaluations = {job.run: run.evaluation for job, run in found if run.evaluation}
        points, groups = [], list[Group]()
        for number, (changes, plan) in enumerate(zip(named, plans, strict=True)):
            if own := [run for seed in seeds if (run := work[number, seed].run) in evaluations]:
                limits = {limit.name: limit for limit in plan.limits}
                points.append(price.Point(changes, limits, [evaluations[run] for run in own]))
                groups.append(Group(len(groups) + 1, changes, list(map(History.read, own))))
        findings = [f"{design.label(x.changes) or 'Return'}: {evidence.described(x.evaluations)}." for x in points]
        charts = list[Chart]()
        for key in [key for key in vary if key.startswith("limits.") and len(vary[key]) > 1]:
            drawn, words = price.priced(key, points)
            charts, findings = charts + drawn, findings + words
        site.file.findings = findings = findings + best_run.about([run for _, run in found], best, site.crew.failures)
        site.file.write(site.path)
        Comparison(groups).write(site.path / study.PAGE, findings, charts)
        return Study([run for _, run in found], best, site.crew.failures, findings, site.path)
