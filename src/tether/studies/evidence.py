"""What the runs of several seeds show, in words that hold whatever the distribution of their returns."""

from collections import Counter
from collections.abc import Iterable, Mapping

from tether.evaluation.evaluation import Evaluation
from tether.evaluation.verdict import INSIDE
from tether.report import scores
from tether.report.wording import number

# The evaluation of each run that ended, by its seed.
BySeed = Mapping[int, Evaluation]


def is_inside(evaluation: Evaluation) -> bool:
    return all(verdict.status in INSIDE for verdict in evaluation.verdicts.values())


def is_violated(evaluation: Evaluation) -> bool:
    return any(verdict.status == "violated" for verdict in evaluation.verdicts.values())


def worst_status(evaluations: Iterable[Evaluation]) -> str:
    found = {verdict.status for evaluation in evaluations for verdict in evaluation.verdicts.values()}
    return next((status for status in ("violated", "undecided", "likely") if status in found), "met")


def returns(runs: BySeed) -> list[float]:
    return [evaluation.mean_return for evaluation in runs.values()]


def gains(runs: BySeed, others: BySeed) -> dict[int, float]:
    """How much more the `runs` earn than the `others`, on each seed that both have."""
    return {seed: runs[seed].mean_return - others[seed].mean_return for seed in runs if seed in others}


def each_seed(values: Mapping[int, float]) -> str:
    return "; ".join(f"seed {seed}: {number(value)}" for seed, value in values.items())


def described(runs: BySeed) -> str:
    """The median return, the counts of each limit's verdicts, and every seed's return."""
    words = scores.median_in_words(returns(runs))
    for name in next(iter(runs.values())).verdicts:
        counts = Counter(evaluation.verdicts[name].status for evaluation in runs.values())
        words += f"; {name} " + ", ".join(f"{status} in {count}" for status, count in sorted(counts.items()))
    return f"{words}. On {each_seed(dict(zip(runs, returns(runs), strict=True)))}"
