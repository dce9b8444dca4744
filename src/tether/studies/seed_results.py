"""Summarises the evaluations of runs that differ only in their seeds, without assuming any distribution of returns."""

from collections import Counter
from collections.abc import Mapping

from tether.evaluation.evaluation import Evaluation
from tether.evaluation.verdict import INSIDE
from tether.report import scores
from tether.report.wording import number

# The evaluation of each finished run, by its seed.
BySeed = Mapping[int, Evaluation]


def is_within_limits(evaluation: Evaluation) -> bool:
    """Whether every verdict is `met` or `likely`."""
    return all(verdict.status in INSIDE for verdict in evaluation.verdicts.values())


def is_violated(evaluation: Evaluation) -> bool:
    return any(verdict.status == "violated" for verdict in evaluation.verdicts.values())


def worst_status(evaluation: Evaluation) -> str:
    statuses = {verdict.status for verdict in evaluation.verdicts.values()}
    for status in ("violated", "undecided", "likely"):
        if status in statuses:
            return status
    return "met"


def returns(runs: BySeed) -> list[float]:
    return [evaluation.mean_return for evaluation in runs.values()]


def gains(runs: BySeed, baseline: BySeed) -> dict[int, float]:
    """The return of the `runs` minus that of the `baseline`, on each seed that both have."""
    return {seed: runs[seed].mean_return - baseline[seed].mean_return for seed in runs if seed in baseline}


def list_by_seed(values: Mapping[int, float]) -> str:
    """Write the values as in "seed 0: 12; seed 1: 15"."""
    return "; ".join(f"seed {seed}: {number(value)}" for seed, value in values.items())


def describe(runs: BySeed) -> str:
    """Write the median return, how often each limit got each verdict, and the return on every seed."""
    parts = [scores.median_in_words(returns(runs))]
    any_evaluation = next(iter(runs.values()))
    for limit_name in any_evaluation.verdicts:
        status_counts = Counter(evaluation.verdicts[limit_name].status for evaluation in runs.values())
        counts = ", ".join(f"{status} in {count}" for status, count in sorted(status_counts.items()))
        parts.append(f"{limit_name} {counts}")
    return_by_seed = {seed: evaluation.mean_return for seed, evaluation in runs.items()}
    return f"{'; '.join(parts)}. On {list_by_seed(return_by_seed)}"
