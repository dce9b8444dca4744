"""`sweep`: trains a run for each seed and each combination of some settings, limits and environment arguments."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tether.algorithms.contract import Algorithm
from tether.errors import RunFailed, counted
from tether.report import scores
from tether.report.charts import Chart
from tether.report.comparison import Comparison
from tether.report.groups import Group
from tether.report.history import History
from tether.storage.argument_labels import needs_label
from tether.storage.files import remove, writing
from tether.studies import (
    best_run,
    design,
    jobs,
    labels,
    limit_price,
    preflight,
    python_calls,
    reevaluation,
    seed_results,
)
from tether.studies.executors import sharing_the_gpu
from tether.studies.jobs import Training
from tether.studies.limit_price import VariantResult
from tether.studies.scheduler import require_picklable
from tether.studies.study import (
    PAGE,
    ExecutionOptions,
    FinishedRun,
    OpenStudy,
    Study,
    Workload,
    load_finished,
    new_study_file,
    open_study,
)
from tether.training.plan import Plan

DEFAULT_SEEDS = 3


def sweep(
    env: Any,
    algorithm: Algorithm | None = None,
    *,
    vary: Mapping[str, Iterable[Any]] | None = None,
    seeds: int | Sequence[int] = DEFAULT_SEEDS,
    executor: Any = None,
    **options: Any,
) -> Study:
    """Train a run for each seed and each combination of the values in `vary`, and compare the runs on one page.

    Every combination is checked before any run starts. Repeating the call keeps the runs that have finished, and
    continues the others. docs/studies.md says more.

    Args:
        env: The environment, as for `train`.
        algorithm: The algorithm, as for `train`.
        vary: The values to try for each key. A key is the name of a setting, `limits.NAME` or `env_args.NAME`, as in
            `{"limits.fuel": [60, 80, 100]}`.
        seeds: A list of seeds, or the number of seeds to count from the setting `seed`.
        executor: What runs the jobs: a `concurrent.futures` executor, a Dask client or one of submitit's executors.
            By default, the runs share this machine's cores.
        **options: Any other argument of `train`, except `coordinator` and `rank`. `out` is the study's folder, and is
            by default a folder under runs/. The reports that `callback` gets also name their run, under the key "run".

    Returns:
        The study, with its runs, its best run and its findings. A run that fails is listed in `failures`, and does not
        stop the others.

    Raises:
        TetherError: If an argument or a combination is invalid, if `out` holds another study, or if every run fails.
        KeyboardInterrupt: After Ctrl-C, if `raise_on_interrupt` is set. The study is saved first.
    """
    table, execution = python_calls.read_arguments("sweep", env, algorithm, executor, options)
    study = run_sweep(table, design.read_vary(vary), seeds, execution)
    python_calls.report_interruption(study, options)
    return study


@sharing_the_gpu()
def run_sweep(table: design.Table, vary: dict[str, list[Any]], seeds: Any, how: ExecutionOptions) -> Study:
    """Run a sweep from a table of settings. Both the function `sweep` and the command call this."""
    variants = design.grid(vary, runs_per_variant=len(design.seed_list(seeds, first=0)))
    shown_variants = design.grid({key: labels.of_values(key, values) for key, values in vary.items()})
    resolved_plans = preflight.resolve_plans(table, variants, shown_variants, runs_locally=how.executor is None)
    table = design.with_absolute_paths(table)
    seeds = design.seed_list(seeds, first=resolved_plans[0].options.seed)
    # A variant is one combination of the varied values. plans[variant][seed] holds the settings of one run.
    plans = [{seed: design.plan_of(table, changes | {"seed": seed}) for seed in seeds} for changes in variants]
    require_picklable(plans[0][seeds[0]])

    # The seeds are no part of what identifies a sweep, so that a later call can add more.
    file = new_study_file("sweep", {name: value for name, value in table.items() if name != "seed"}, vary)
    with open_study(file, table, how, _workload(resolved_plans, vary, len(seeds))) as study:
        prefixes = _folder_prefixes(shown_variants)
        _rename_old_runs(study, prefixes)
        # The runs start seed by seed, but are listed variant by variant.
        trainings: dict[tuple[int, int], Training] = {}
        for seed in seeds:
            for variant, prefix in enumerate(prefixes):
                trainings[variant, seed] = study.training_job(plans[variant][seed], f"{prefix}seed{seed}")
        listed_trainings = [trainings[key] for key in sorted(trainings)]

        try:
            reevaluation.share_risk_of_old_runs(study, lambda name: plans[_variant_index(name)][seeds[0]])
            study.run_all(list(trainings.values()))
            finished = load_finished(listed_trainings)
            best = best_run.reevaluate_best(study, finished)
        except KeyboardInterrupt:
            return study.interrupted_result(listed_trainings)
        if not finished:
            raise RunFailed(f"every run failed. The first: {study.first_failure()}")

        trainings_by_variant = [[trainings[variant, seed] for seed in seeds] for variant in range(len(variants))]
        results, groups = _results_by_variant(shown_variants, trainings_by_variant, finished)
        runs = [each.run for each in finished]
        charts, findings = _charts_and_findings(results, vary)
        findings += best_run.closing_findings(runs, best, study.scheduler.failures, resolved_plans)
        result = study.finish(runs, best, findings)
        Comparison(groups).write(study.path / PAGE, findings, charts)
        return result


def _workload(plans: Sequence[Plan], vary: Mapping[str, list[Any]], seed_count: int) -> Workload:
    runs = seed_count * len(plans)
    steps = seed_count * sum(plan.options.steps for plan in plans)
    factors = [counted(seed_count, "seed")]
    factors += [f"{counted(len(values), 'value')} of {key}" for key, values in vary.items()]
    headline = f"{counted(runs, 'run')} ({' × '.join(factors)}), {steps:,} steps in all"
    return Workload(runs=runs, steps=steps, plans=plans, headline=headline)


def _folder_prefixes(shown_variants: Sequence[design.Table]) -> list[str]:
    """For each variant, how the names of its runs' folders begin, as in "2-gamma=0.9-". Without `vary`, it is empty."""
    digits = len(str(len(shown_variants)))
    return [
        f"{number:0{digits}d}-{labels.for_folder(changes)}-" if changes else ""
        for number, changes in enumerate(shown_variants, 1)
    ]


def _variant_index(folder_name: str) -> int:
    """The index, from 0, of the variant whose number begins the name of a run's folder."""
    number = re.match(r"\d+", folder_name)
    return int(number[0]) - 1 if number else 0


def _rename_old_runs(study: OpenStudy, prefixes: Sequence[str]) -> None:
    """Rename the folders of a study of format version 1. Their names showed text arguments, which may be passwords."""
    # `unshared` lists the runs of that version.
    old_names = [name for name in study.file.unshared if 0 <= _variant_index(name) < len(prefixes)]
    study.file.unshared = old_names
    for position, old_name in enumerate(old_names):
        _, _, seed_suffix = old_name.rpartition("-")
        old_folder = study.path / old_name
        new_folder = study.path / (prefixes[_variant_index(old_name)] + seed_suffix)
        if old_folder.exists() and not new_folder.exists():
            with writing(new_folder):
                old_folder.rename(new_folder)
            for marker in (jobs.LOCK, jobs.FINISH, jobs.INTERRUPT):
                remove(jobs.marker_path(old_folder, marker))
        study.file.unshared[position] = new_folder.name


def _results_by_variant(
    shown_variants: Sequence[design.Table],
    trainings_by_variant: Sequence[Sequence[Training]],
    finished: Sequence[FinishedRun],
) -> tuple[list[VariantResult], list[Group]]:
    """The evaluations of each variant, and its learning curves for the page. Variants with none are left out."""
    evaluations = {each.job.folder: each.run.evaluation for each in finished if each.run.evaluation}
    results: list[VariantResult] = []
    groups: list[Group] = []
    for changes, trainings in zip(shown_variants, trainings_by_variant, strict=True):
        evaluated = [job for job in trainings if job.folder in evaluations]
        if not evaluated:
            continue
        limits = {limit.name: limit for limit in evaluated[0].plan.limits}
        by_seed = {job.plan.options.seed: evaluations[job.folder] for job in evaluated}
        results.append(VariantResult(changes=changes, limits=limits, evaluations=by_seed))
        groups.append(Group(len(groups) + 1, changes, [History.read(job.folder) for job in evaluated]))
    return results, groups


def _charts_and_findings(
    results: Sequence[VariantResult], vary: Mapping[str, list[Any]]
) -> tuple[list[Chart], list[str]]:
    findings = []
    for result in results:
        label = labels.of_variant(result.changes) or "Return"
        findings.append(f"{label}: {seed_results.describe(result.evaluations)}.")
    charts: list[Chart] = []
    for key, values in vary.items():
        if key.startswith("limits.") and len(values) > 1:
            price_charts, price_findings = limit_price.chart_and_findings(key, results)
            charts += price_charts
            findings += price_findings
        if key.startswith("env_args.") and any(needs_label(value) for value in values):
            findings.append(f"The values of {key} are numbered as they were given. Each run's config.toml has its own.")
    fewest_seeds = min(len(result.evaluations) for result in results)
    findings.append(scores.caution(fewest_seeds))
    return charts, findings
