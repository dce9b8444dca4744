"""The price of a limit: how much return is lost as a sweep tightens it, as a chart and in sentences."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tether.limits.limit import Limit, percent
from tether.report import scores
from tether.report.charts import NEUTRAL, Chart, Curve, verdict_points
from tether.report.wording import number
from tether.studies import design, labels, seed_results
from tether.studies.seed_results import BySeed

_CHART_NOTE = "The line joins the medians. Each dot is one seed, in the colour of its worst verdict."


class VariantResult(NamedTuple):
    """One combination of a sweep's varied settings (`changes`), with an evaluation for each seed whose run finished."""

    changes: design.Table
    limits: dict[str, Limit]
    evaluations: BySeed


class _Point(NamedTuple):
    """A variant's place on the axis of the limit that is varied."""

    level: float  # the limit's bound, or its allowed chance if that is what varies
    level_text: str
    other_changes: str  # the label of whatever else was varied
    evaluations: BySeed


def chart_and_findings(key: str, variants: Sequence[VariantResult]) -> tuple[list[Chart], list[str]]:
    """Price the limit that `key`, as in "limits.fuel", varies.

    There is a curve for each combination of the other varied settings. There is no chart if the limits are of different
    kinds, because they then lie on no common axis.
    """
    name = key.removeprefix("limits.")
    limits = [variant.limits[name] for variant in variants]
    # If all the limits have the same bound, it is the allowed chance of passing that bound that varies.
    chance_varies = len({limit.bound for limit in limits}) == 1
    if len({_kind_of(limit, chance_varies) for limit in limits}) > 1:
        return [], [f"The limits on {name} are of different kinds, so no curve joins them."]

    points = [_point_of(variant, key, chance_varies) for variant in variants]
    higher_is_looser = chance_varies or limits[0].sign > 0
    loosest_first = defaultdict[str, list[_Point]](list)
    for point in sorted(points, key=lambda point: point.level, reverse=higher_is_looser):
        loosest_first[point.other_changes].append(point)

    curves = []
    findings = []
    for (other_changes, line), colour in zip(loosest_first.items(), itertools.cycle(NEUTRAL)):
        levels = np.array([point.level for point in line])
        medians = np.array([np.median(seed_results.returns(point.evaluations)) for point in line])
        curves.append(Curve(other_changes, levels, medians, colour))
        opening = f"With {other_changes}, tightening" if other_changes else "Tightening"
        for loose, tight in itertools.pairwise(line):
            price = _describe_price(loose, tight)
            findings.append(f"{opening} {name} from {loose.level_text} to {tight.level_text} {price}")
    curves += _dots_for_seeds(points)
    return [Chart(f"Return against the limit on {name}", _CHART_NOTE, curves, "limit", from_zero=False)], findings


def _kind_of(limit: Limit, chance_varies: bool) -> tuple:
    """Everything about a limit that must be the same along one axis."""
    chance = limit.chance is None if chance_varies else limit.chance
    return limit.sign, limit.per, limit.of, chance


def _point_of(variant: VariantResult, key: str, chance_varies: bool) -> _Point:
    limit = variant.limits[key.removeprefix("limits.")]
    if chance_varies:
        level = limit.chance or 0
        level_text = percent(level)
    else:
        level = limit.bound
        level_text = f"{level:.12g}"
    other_changes = labels.of_variant({other: value for other, value in variant.changes.items() if other != key})
    return _Point(level=level, level_text=level_text, other_changes=other_changes, evaluations=variant.evaluations)


def _dots_for_seeds(points: Sequence[_Point]) -> list[Curve]:
    levels = []
    returns = []
    statuses = []
    for point in points:
        for evaluation in point.evaluations.values():
            levels.append(point.level)
            returns.append(evaluation.mean_return)
            statuses.append(seed_results.worst_status(evaluation))
    return verdict_points(np.array(levels), np.array(returns), statuses)


def _describe_price(loose: _Point, tight: _Point) -> str:
    """The rest of a finding that begins as in "Tightening fuel from 80 to 60"."""
    losses = seed_results.gains(loose.evaluations, tight.evaluations)
    if not losses:
        return "cannot be priced, since no seed finished under both."
    loose_return = float(np.median(seed_results.returns(loose.evaluations)))
    sentences = [
        f"cost a {scores.median_in_words(list(losses.values()))}, of a return of {number(loose_return)}.",
        f"On {seed_results.list_by_seed(losses)}.",
    ]
    interval = scores.median_interval(list(losses.values()))
    if interval and interval.high < 0:
        sentences.append(
            "Most seeds have a higher return under the tighter limit, so training under the looser one falls short of "
            "what it could reach."
        )
    elif interval and interval.low <= 0:
        sentences.append("These runs do not show that it costs anything.")
    unproven = sum(not seed_results.is_within_limits(evaluation) for evaluation in tight.evaluations.values())
    if unproven:
        sentences.append(
            f"But at {tight.level_text}, {unproven} of {len(tight.evaluations)} runs are not shown to keep their "
            "limits, so the price may be higher."
        )
    return " ".join(sentences)
