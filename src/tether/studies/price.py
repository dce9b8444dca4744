"""What a limit costs: return against the limit, as a chart and in words."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tether.limits.limit import Limit, percent
from tether.report import scores
from tether.report.charts import NEUTRAL, Chart, Curve, judged_points
from tether.report.wording import number
from tether.studies import design, evidence

_NOTE = "The line joins the medians. Each dot is one seed, in the colour of its worst verdict."


class Point(NamedTuple):
    """One variant of a sweep, with an evaluation for each seed that ended."""

    changes: design.Table
    limits: dict[str, Limit]
    evaluations: evidence.BySeed


def priced(key: str, points: Sequence[Point]) -> tuple[list[Chart], list[str]]:
    """A curve for each setting of whatever else was varied. Limits of different kinds lie on no one axis."""
    name = key.partition(".")[2]
    limits = [point.limits[name] for point in points]
    by_chance = len({limit.bound for limit in limits}) == 1
    if len({(x.sign, x.per, x.of, x.chance is None if by_chance else x.chance) for x in limits}) > 1:
        return [], [f"The limits on {name} are of different kinds, so no curve joins them."]

    def level(point: Point) -> float:
        return point.limits[name].chance or 0 if by_chance else point.limits[name].bound

    def shown(point: Point) -> str:
        return percent(level(point)) if by_chance else f"{level(point):.12g}"

    lines = defaultdict[str, list[Point]](list)
    for point in sorted(points, key=level, reverse=by_chance or limits[0].sign > 0):
        lines[design.label({k: x for k, x in point.changes.items() if k != key})].append(point)
    curves = []
    words = []
    for (others, line), colour in zip(lines.items(), itertools.cycle(NEUTRAL)):
        medians = [np.median(evidence.returns(point.evaluations)) for point in line]
        curves.append(Curve(others, np.array([level(point) for point in line]), np.array(medians), colour))
        opening = f"With {others}, tightening" if others else "Tightening"
        for loose, tight in itertools.pairwise(line):
            words.append(f"{opening} {name} from {shown(loose)} to {shown(tight)} {_cost(loose, tight, shown(tight))}")
    runs = [(level(point), evaluation) for point in points for evaluation in point.evaluations.values()]
    curves += judged_points(
        np.array([limit for limit, _ in runs]),
        np.array([evaluation.mean_return for _, evaluation in runs]),
        [evidence.worst_status([evaluation]) for _, evaluation in runs],
    )
    return [Chart(f"Return against the limit on {name}", _NOTE, curves, "limit", from_zero=False)], words


def _cost(loose: Point, tight: Point, level: str) -> str:
    losses = evidence.gains(loose.evaluations, tight.evaluations)
    if not losses:
        return "cannot be priced, since no seed ended under both."
    before = float(np.median(evidence.returns(loose.evaluations)))
    words = f"cost a {scores.median_in_words(list(losses.values()))}, of a return of {number(before)}."
    words += f" On {evidence.each_seed(losses)}."
    interval = scores.median_interval(list(losses.values()))
    if interval and interval.high < 0:
        words += " Most seeds earn more, so training under the looser limit falls short of what it could."
    elif interval and interval.low <= 0:
        words += " These runs do not show that it costs anything."
    outside = sum(not evidence.is_inside(evaluation) for evaluation in tight.evaluations.values())
    if outside:
        words += f" But at {level}, {outside} of {len(tight.evaluations)} runs are not shown to keep their limits"
        words += ", so the price may be higher."
    return words
