"""What a few seeds can say: a mean return and its interval, and the same for a difference."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from tether.judging.evaluation import Evaluation
from tether.report.wording import counted, number


class Estimate(NamedTuple):
    """A mean, the variance of its error, and that variance's degrees of freedom."""

    mean: float
    variance: float
    freedom: float

    @staticmethod
    def of(evaluations: Sequence[Evaluation]) -> "Estimate":
        """Over seeds. Of a lone seed it is over episodes, which leaves out how much seeds differ."""
        values = np.array([x.mean_return for x in evaluations]) if len(evaluations) > 1 else evaluations[0].returns
        variance = values.var(ddof=1) / len(values) if len(values) > 1 else math.inf
        return Estimate(float(values.mean()), float(variance), max(len(values) - 1, 1))

    def less(self, other: "Estimate") -> "Estimate":
        """By Welch (1947)."""
        variance, shares = self.variance + other.variance, sum(x.variance**2 / x.freedom for x in (self, other))
        return Estimate(self.mean - other.mean, variance, variance**2 / shares if 0 < shares < math.inf else 1)

    @property
    def interval(self) -> tuple[float, float]:
        """Student's, at 95%."""
        reach = float(special.stdtrit(self.freedom, 0.975)) * math.sqrt(self.variance)
        return self.mean - reach, self.mean + reach

    def __str__(self) -> str:
        return f"{number(self.mean)} (95% interval {' to '.join(map(number, self.interval))})"


def met(evaluations: Sequence[Evaluation]) -> int:
    """How many met every limit."""
    return sum(all(verdict.status == "met" for verdict in x.verdicts.values()) for x in evaluations)


def worst_status(evaluations: Sequence[Evaluation]) -> str:
    found = {verdict.status for evaluation in evaluations for verdict in evaluation.verdicts.values()}
    return next((status for status in ("violated", "undecided") if status in found), "met")


def described(evaluations: Sequence[Evaluation]) -> str:
    words = f"{Estimate.of(evaluations)} over {counted(len(evaluations), 'seed')}"
    for name in evaluations[0].verdicts:
        counts = Counter(x.verdicts[name].status for x in evaluations)
        words += f"; {name} " + ", ".join(f"{status} in {count}" for status, count in sorted(counts.items()))
    return words
