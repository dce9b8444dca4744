"""The comparison of several runs: as text, as JSON and as a page."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tether.report import page
from tether.report.charts import MAX_POINTS, PALETTE, Chart, Curve, DownsampledCurve, downsample, level
from tether.report.groups import Group, group_runs
from tether.report.history import History
from tether.report.scores import interquartile_mean, median_in_words
from tether.report.wording import number, setting

NAME = "compare.html"


@dataclass(frozen=True)
class Comparison:
    groups: list[Group]  # the runs in a group differ only by their seed

    @staticmethod
    def of(folders: Iterable[str | os.PathLike]) -> "Comparison":
        """Read the runs in these folders. A folder that is named twice counts once."""
        distinct_folders = {Path(folder).expanduser().resolve(): folder for folder in folders}
        runs = [History.read(folder, scores_only=True) for folder in distinct_folders.values()]
        return Comparison(group_runs(runs))

    @property
    def runs(self) -> list[History]:
        return [run for group in self.groups for run in group.runs]

    @property
    def caution(self) -> str | None:
        if "env" in self.groups[0].differences:
            return "The environments differ, so their returns may not be on one scale."
        return None

    def as_json(self) -> dict[str, Any]:
        return {"caution": self.caution, "groups": [_group_as_json(group) for group in self.groups]}

    def __str__(self) -> str:
        paragraphs = [_group_as_text(group) for group in self.groups]
        if self.caution:
            paragraphs.append(self.caution)
        return "\n\n".join(paragraphs)

    def write(
        self, out: Path, findings: Sequence[str] = (), prices: Sequence[Chart] = (), notes: Sequence[str] = ()
    ) -> None:
        """Write the page. Only a study (a sweep or a search over settings) gives the last three arguments.

        Args:
            out: The HTML file to write.
            findings: The study's conclusions, which the page shows first.
            prices: Charts of how much return a tighter limit gives up. They follow the findings.
            notes: A line for each trial of a search over settings. They end the page.
        """
        page.write(
            "comparison.html",
            out.expanduser(),
            comparison=self,
            env_names=list(dict.fromkeys(run.env for run in self.runs)),
            charts=self._training_charts(),
            colour_of=_colour_of,
            findings=findings,
            trade_off_charts=prices,
            trial_lines=notes,
        )

    def _training_charts(self) -> list[Chart]:
        charts = self._charts_of_metric("Return", "recent_return", limit_lines=[])
        limit_names = dict.fromkeys(name for run in self.runs for name in run.limits)
        for name in limit_names:
            bounds = sorted({run.limits[name].level for run in self.runs if name in run.limits})
            limit_lines = [level(f"limit {number(bound)}", bound) for bound in bounds]
            charts += self._charts_of_metric(f"Cost: {name}", f"cost/{name}", limit_lines)
        return charts

    def _charts_of_metric(self, title: str, metric: str, limit_lines: list[Curve]) -> list[Chart]:
        """One chart of the metric against steps, and one against training time."""
        longest_seconds = max(run.last("seconds") or 0 for run in self.runs)
        charts = []
        for x_axis in (_STEPS_AXIS, _time_axis(longest_seconds)):
            curves = [curve for group in self.groups for curve in _group_curves(group, metric, x_axis)]
            if curves:
                charts.append(Chart(f"{title}, against {x_axis.quantity}", "", curves + limit_lines, x_axis.unit))
        return charts


class _XAxis(NamedTuple):
    quantity: str  # as a chart's title names it
    metric: str
    unit: str
    unit_size: float  # in the metric's own unit


_STEPS_AXIS = _XAxis(quantity="steps", metric="steps", unit="steps", unit_size=1)


def _time_axis(longest_seconds: float) -> _XAxis:
    if longest_seconds < 5 * 60:
        return _XAxis(quantity="time", metric="seconds", unit="seconds", unit_size=1)
    if longest_seconds < 5 * 3600:
        return _XAxis(quantity="time", metric="seconds", unit="minutes", unit_size=60)
    return _XAxis(quantity="time", metric="seconds", unit="hours", unit_size=3600)


def _colour_of(group: Group) -> str:
    return PALETTE[(group.number - 1) % len(PALETTE)]


def _group_curves(group: Group, metric: str, x_axis: _XAxis) -> list[Curve]:
    """A faint curve for each run, and a bold one for the median of the counted runs: one evaluated run per seed."""
    points_by_run = {}
    for run in group.runs:
        points = downsample(run.series(x_axis.metric) / x_axis.unit_size, run.series(metric))
        if len(points.x):
            points_by_run[run] = points
    if not points_by_run:
        return []
    colour = _colour_of(group)
    faint_curves = [Curve("", points.x, points.mean, colour, "faint") for points in points_by_run.values()]
    counted = [points_by_run[run] for run in group.counted_runs if run in points_by_run]
    x, median = _pointwise_median(counted or list(points_by_run.values()))
    return [*faint_curves, Curve(f"{group.number}. {group.label}", x, median, colour)]


def _pointwise_median(curves: Sequence[DownsampledCurve]) -> tuple[np.ndarray, np.ndarray]:
    """The x and y of the curves' median, over the range of x that every curve covers."""
    start = max(curve.x[0] for curve in curves)
    end = min(curve.x[-1] for curve in curves)
    if start > end:
        return np.zeros(0), np.zeros(0)
    x = np.unique(np.linspace(start, end, MAX_POINTS))
    return x, np.median([np.interp(x, curve.x, curve.mean) for curve in curves], axis=0)


def _group_as_json(group: Group) -> dict[str, Any]:
    interval = group.interval
    return {
        "label": group.label,
        "settings": group.differences,
        "seeds": len(group.counted_runs),
        "median": group.median,
        "interval": [interval.low, interval.high] if interval else None,
        "confidence": interval.confidence if interval else None,
        "iqm": interquartile_mean(group.returns) if group.counted_runs else None,
        "verdicts": group.verdicts,
        "cautions": group.cautions,
        "runs": [_run_as_json(run, is_counted=run in group.counted_runs) for run in group.runs],
    }


def _run_as_json(run: History, is_counted: bool) -> dict[str, Any]:
    return {
        "path": str(run.path),
        "seed": run.settings.get("seed"),
        "stopped": run.summary.get("stopped"),
        "score": run.score,
        "counted": is_counted,
        "verdicts": {name: verdict["status"] for name, verdict in run.verdicts.items()},
    }


def _group_as_text(group: Group) -> str:
    differences = [f"{name}={setting(value)}" for name, value in group.differences.items() if value is not None]
    lines = [f"group {group.number}: {', '.join(differences) or group.label}"]
    for run in group.runs:
        seed = setting(run.settings.get("seed"))
        verdicts = "".join(f"  {name}: {verdict['status']}" for name, verdict in run.verdicts.items())
        lines.append(f"seed {seed:<4} {number(run.score):>9}  {run.path}{verdicts}")
    if group.counted_runs:
        lines.append(median_in_words(group.returns))
        for name, counts in group.verdicts.items():
            lines.append(f"{name}: " + ", ".join(f"{count} {status}" for status, count in counts.items()))
    return "\n  ".join(lines + group.cautions)
