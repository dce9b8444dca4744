"""What a limit costs: return against the limit, as a chart and in words."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tether.judging.evaluation import Evaluation
from tether.limits.limit import Limit, percent
from tether.report.charts import NEUTRAL, Chart, Curve, judged_points
from tether.report.wording import number
from tether.studies import design, evidence
from tether.studies.evidence import Estimate


class Point(NamedTuple):
    """One variant of a sweep, with an evaluation for each seed that ended."""

    changes: design.Table
    limits: dict[str, Limit]
    evaluations: list[Evaluation]


def priced(key: str, points: Sequence[Point]) -> tuple[list[Chart], list[str]]:
    """A curve for each setting of whatever else was varied. Limits of different kinds lie on no one axis."""
    name, lines, curves = key.partition(".")[2], defaultdict[str, list[Point]](list), []
    limits = [point.limits[name] for point in points]
    by_chance = len({limit.bound for limit in limits}) == 1
    if len({(x.sign, x.per, x.chance is None if by_chance else x.chance) for x in limits}) > 1:
        return [], [f"The limits on {name} are of different kinds, so no curve joins them."]

    def level(point: Point) -> float:
        return point.limits[name].chance or 0 if by_chance else point.limits[name].bound

    def shown(point: Point) -> str:
        return percent(level(point)) if by_chance else f"{level(point):.12g}"

    for point in sorted(points, key=level, reverse=by_chance or limits[0].sign > 0):
        lines[design.label({k: x for k, x in point.changes.items() if k != key})].append(point)
    words = []
    for (others, line), colour in zip(lines.items(), itertools.cycle(NEUTRAL)):
        estimates = [Estimate.of(point.evaluations) for point in line]
        x, y = np.array(list(map(level, line))), np.array([estimate.mean for estimate in estimates])
        curves.append(Curve(others, x, y, colour, span=np.transpose([estimate.interval for estimate in estimates])))
        curves += judged_points(x, y, [evidence.worst_status(point.evaluations) for point in line])
        for loose, tight in itertools.pairwise(line):
            change = f"{f'With {others}, t' if others else 'T'}ightening {name} from {shown(loose)} to {shown(tight)}"
            words.append(f"{change} {_cost(loose, tight, shown(tight))}")
    alone = any(len(point.evaluations) == 1 for point in points)
    note = "Bars are 95% intervals over seeds" + (", or of a lone seed over its episodes" * alone)
    words += ["With one seed, an interval leaves out how much seeds differ."] * alone
    chart = Chart(f"Return against the limit on {name}", f"{note}. A dot is the worst seed's verdict.", curves, "limit")
    return [chart._replace(from_zero=False)], words


def _cost(loose: Point, tight: Point, level: str) -> str:
    loss = (before := Estimate.of(loose.evaluations)).less(Estimate.of(tight.evaluations))
    low, high = loss.interval
    words = f"costs {loss} of a return of {number(before.mean)}."
    if high < 0:
        words = f"earns {number(-loss.mean)} more, so training under the looser limit falls short of what it could."
    elif low <= 0:
        words = f"has no cost that these runs can show: it is {loss}, of a return of {number(before.mean)}."
    if short := len(tight.evaluations) - evidence.met(tight.evaluations):
        words += f" But at {level}, {short} of {len(tight.evaluations)} runs are not shown to meet their limits"
        words += ", so the price may be higher."
    return words
