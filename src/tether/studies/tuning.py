"""`tune`: a search for settings, whose winner must then beat the defaults on seeds that the search did not use."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tether.algorithms.contract import Algorithm
from tether.errors import TetherError
from tether.machine import usable_cores
from tether.maths.confidence import RISK
from tether.report import scores
from tether.report.comparison import Comparison
from tether.storage import config
from tether.storage.study_file import BEST_SETTINGS
from tether.studies import best_run, confirmation, design, preflight, python_calls, reevaluation, risk, seed_results
from tether.studies.confirmation import DEFAULT_SEEDS, Outcome
from tether.studies.controller_tuning import tune_controller
from tether.studies.executors import sharing_the_gpu
from tether.studies.jobs import Training
from tether.studies.scheduler import require_picklable
from tether.studies.search import DEFAULTS_TRIAL, Search
from tether.studies.space import Space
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

DEFAULT_TRIALS = 30
# An executor is given only this fraction of the trials at once, because each is chosen from earlier results.
_PARALLEL_FRACTION = 0.25


class _FreshRuns(NamedTuple):
    """The finished runs on the seeds that played no part in the search."""

    defaults: list[FinishedRun]
    tuned: list[FinishedRun]  # empty if the defaults won the search


def tune(
    env: Any,
    algorithm: Algorithm | None = None,
    *,
    controller: Any = None,
    trials: int | None = None,
    vary: Mapping[str, Iterable[Any]] | None = None,
    seeds: int = DEFAULT_SEEDS,
    executor: Any = None,
    **options: Any,
) -> Study:
    """Search for better settings, and test the winner against the defaults on fresh seeds.

    The study's folder gets the file best.toml, for `tether train --config`. It has the winner's settings if they are
    shown to be better, and otherwise the defaults. Repeating the call continues the study. docs/studies.md says more.

    With `controller`, this tunes your own controller instead, and trains no policy:

        study = tether.tune(Exchanger, controller=PID, vary={"kp": (0.5, 5), "ti": (20, 200)}, limits=limits)
        print(study.arguments, study.best.evaluation)

    Args:
        env: The environment, as for `train`.
        algorithm: The algorithm, as for `train`.
        controller: The class or the function of your own controller, or `"file.py:Name"`. The search then has `steps`
            steps in all, and its result gets a verdict and a comparison with the controller's defaults.
        trials: The most combinations of settings to try. The first is the defaults. The default is 30, or for a
            controller as many as its steps allow.
        vary: The settings to search, with their values, as in `{"gamma": [0.9, 0.999]}`. By default, the search covers
            the values that the algorithm, the network and the constraint method declare, and leaves alone any setting
            that the call gives. For a controller, it has the controller's arguments, and a tuple of two numbers is
            a range.
        seeds: The most fresh seeds on which the winner and the defaults are trained. It takes at least 5 to show a win.
        executor: What runs the jobs, as for `sweep`.
        **options: Any other argument of `train`, as for `sweep`.

    Returns:
        The study. Its first finding says whether the winner beat the defaults. Its `best` is the best of the fresh
        runs that have the settings in best.toml.

    Raises:
        TetherError: If an argument is invalid, if there is nothing to search, if `out` holds a different study, or if
            every trial fails.
        KeyboardInterrupt: After Ctrl-C, if `raise_on_interrupt` is set. The study is saved first.
    """
    table, execution = python_calls.read_arguments("tune", env, algorithm, executor, options)
    if controller is not None:
        return run_controller_search(table, controller, vary, trials, execution)
    study = run_search(table, design.read_vary(vary), DEFAULT_TRIALS if trials is None else trials, seeds, execution)
    python_calls.report_interruption(study, options)
    return study


def run_controller_search(
    table: design.Table, controller: Any, vary: Any, trials: int | None, how: ExecutionOptions
) -> Study:
    """Tune a controller from a table of settings. Both the function `tune` and the command call this."""
    if trials is not None:
        _require_count("trials", trials)
    if how.executor is not None:
        raise TetherError("a controller is tuned in this process. Leave the executor out.")
    return tune_controller(config.to_plan(table), controller, vary, trials, how.out)


@sharing_the_gpu()
def run_search(
    table: design.Table, vary: dict[str, list[Any]], trials: int, seeds: int, how: ExecutionOptions
) -> Study:
    """Run a search from a table of settings. Both the function `tune` and the command call this."""
    _require_count("trials", trials)
    _require_count("seeds", seeds)
    runs_locally = how.executor is None
    (plan,) = preflight.resolve_plans(table, [{}], runs_locally=runs_locally)
    table = design.with_absolute_paths(table) | {"algo": plan.algorithm.name}
    space = _checked_space(plan, table, vary, runs_locally)
    require_picklable(config.to_plan(table))
    search_seed = plan.options.seed
    fresh_seeds = range(search_seed + 1, search_seed + 1 + seeds)
    max_parallel = usable_cores() if runs_locally else max(2, int(_PARALLEL_FRACTION * trials))

    file = new_study_file("tune", table, space.values)
    with open_study(file, table, how, _workload(plan, space, trials, seeds)) as study:
        search = Search(study, table, space, search_seed)
        try:
            reevaluation.share_risk_of_old_runs(study, lambda _: config.to_plan(table))
            winner = search.run(trials, max_parallel)
            changes = search.changes_of(winner)
            fresh = _train_on_fresh_seeds(study, table, winner, changes, fresh_seeds)
            outcome = _test_winner(study, winner, seeds, fresh)
            best = best_run.reevaluate_best(study, fresh.tuned if outcome.better else fresh.defaults)
        except KeyboardInterrupt:
            return study.interrupted_result(search.trainings)
        _write_settings(study, (table | changes) if outcome.better else table)

        trial_runs = [finished.run for finished in load_finished(search.trainings)]
        findings = [outcome.message, search.describe_winner(winner), *_describe_fresh_runs(fresh, outcome)]
        findings += best_run.closing_findings(trial_runs, best, study.scheduler.failures, [plan])
        all_fresh = fresh.defaults + fresh.tuned
        result = study.finish(trial_runs + [finished.run for finished in all_fresh], best, findings)
        if all_fresh:
            comparison = Comparison.of(finished.job.folder for finished in all_fresh)
            comparison.write(study.path / PAGE, findings, notes=search.describe_trials())
        return result


def _require_count(name: str, count: Any) -> None:
    if type(count) is not int or not 2 <= count <= design.MAX_RUNS:
        raise TetherError(f"{name} must be a whole number from 2 to {design.MAX_RUNS:,}, not {count!r:.60}.")


def _checked_space(plan: Plan, table: design.Table, vary: dict[str, list[Any]], runs_locally: bool) -> Space:
    """Build the search space. A value in `vary` must work. A built-in one that does not only drops its setting."""
    space = Space(plan, table, vary)
    requested = [{name: value} for name in vary for value in space.non_default_values(name)]
    preflight.resolve_plans(table, requested, runs_locally=runs_locally)
    space.drop_conflicting_settings(table)
    if all(len(values) < 2 for values in space.values.values()):
        raise TetherError('there is nothing left to search. Name settings, as in vary={"gamma": [0.9, 0.999]}.')
    return space


def _workload(plan: Plan, space: Space, trials: int, seeds: int) -> Workload:
    runs = trials + 2 * seeds
    steps = runs * plan.options.steps
    headline = (
        f"up to {trials} trials of {plan.algorithm.name} over {', '.join(space.values)}, "
        f"then up to {2 * seeds} runs on fresh seeds; at most {steps:,} steps in all"
    )
    notes = []
    if seeds < confirmation.MIN_SEEDS:
        notes.append(
            f"It takes {confirmation.MIN_SEEDS} seeds to show a win, so {BEST_SETTINGS} will have the defaults."
        )
    return Workload(runs=runs, steps=steps, plans=[plan], headline=headline, notes=notes)


def _train_on_fresh_seeds(
    study: OpenStudy, table: design.Table, winner: int, winner_changes: design.Table, seeds: Sequence[int]
) -> _FreshRuns:
    """Train the defaults and the winner on a first round of the seeds, and on the rest if the winner is promising."""

    def training_job(name: str, changes: design.Table, seed: int) -> Training:
        return study.training_job(design.plan_of(table, changes | {"seed": seed}), f"{name}-seed{seed}")

    def train_round(round_seeds: Sequence[int]) -> _FreshRuns:
        defaults = [training_job("defaults", {}, seed) for seed in round_seeds]
        tuned = []
        if winner != DEFAULTS_TRIAL:
            tuned = [training_job(f"winner{winner + 1}", winner_changes, seed) for seed in round_seeds]
        study.run_all(sorted(defaults + tuned, key=lambda job: job.plan.options.seed))
        return _FreshRuns(defaults=load_finished(defaults), tuned=load_finished(tuned))

    first_round_size = confirmation.first_round_size(len(seeds))
    first = train_round(seeds[:first_round_size])
    if not first.tuned or not confirmation.is_promising(_by_seed(first.tuned), _by_seed(first.defaults)):
        return first
    rest = train_round(seeds[first_round_size:])
    return _FreshRuns(defaults=first.defaults + rest.defaults, tuned=first.tuned + rest.tuned)


def _by_seed(runs: Sequence[FinishedRun]) -> seed_results.BySeed:
    return {finished.job.plan.options.seed: finished.run.evaluation for finished in runs if finished.run.evaluation}


def _test_winner(study: OpenStudy, winner: int, seed_count: int, fresh: _FreshRuns) -> Outcome:
    """Test whether the winner beats the defaults.

    A later call with another winner or with more seeds is another chance of a false win. So the study records each
    test, and all of them share one risk.
    """
    if winner == DEFAULTS_TRIAL:
        return Outcome(better=False, message="Nothing beat the defaults.")
    tests = study.file.confirmations
    this_test = [winner, seed_count]
    if seed_count < confirmation.MIN_SEEDS:
        # This test cannot be won, so it is not recorded and uses up no share.
        test_index = len(tests)
    else:
        if this_test not in tests:
            tests.append(this_test)
            study.save()
        test_index = tests.index(this_test)
    return confirmation.compare(_by_seed(fresh.tuned), _by_seed(fresh.defaults), RISK * risk.share(test_index))


def _describe_fresh_runs(fresh: _FreshRuns, outcome: Outcome) -> list[str]:
    findings = []
    for name, runs in (("its settings", fresh.tuned), ("the defaults", fresh.defaults)):
        if runs:
            findings.append(f"On fresh seeds, the return of {name} has a {seed_results.describe(_by_seed(runs))}.")
    if outcome.better:
        findings.append(scores.caution(len(fresh.tuned)))
    findings.append(f"{BEST_SETTINGS} has the {'winner' if outcome.better else 'defaults'}, for --config.")
    return findings


def _write_settings(study: OpenStudy, table: design.Table) -> None:
    """Write best.toml, and record its hash, so that a later call can tell whether the user has edited it."""
    study.file.require_own_settings(study.path)
    config.write_chosen_settings(study.path / BEST_SETTINGS, table)
    study.file.settings_hash = study.file.hash_of_settings(study.path)
    study.save()
