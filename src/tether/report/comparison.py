"""The comparison of several runs: as text, as JSON and as a page."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tether.report import page
from tether.report.charts import MOST_POINTS, PALETTE, Chart, Curve, level, thinned
from tether.report.groups import Group, grouped
from tether.report.history import History
from tether.report.scores import interquartile_mean, median_in_words
from tether.report.wording import number, setting

NAME = "compare.html"


@dataclass(frozen=True)
class Comparison:
    groups: list[Group]

    @staticmethod
    def of(folders: Iterable[str | os.PathLike]) -> "Comparison":
        """A folder that is named twice counts once."""
        distinct = {Path(folder).expanduser().resolve(): folder for folder in folders}
        return Comparison(grouped([History.read(folder, scores_only=True) for folder in distinct.values()]))

    @property
    def caution(self) -> str | None:
        if "env" in self.groups[0].differences:
            return "The environments differ, so their returns may not be on one scale."
        return None

    def as_json(self) -> dict[str, Any]:
        def member(run: History, group: Group) -> dict[str, Any]:
            return {
                "path": str(run.path),
                "seed": run.settings.get("seed"),
                "stopped": run.summary.get("stopped"),
                "score": run.score,
                "counted": run in group.scored,
                "verdicts": {name: verdict["status"] for name, verdict in run.verdicts.items()},
            }

        groups = [
            {
                "label": group.label,
                "settings": group.differences,
                "seeds": len(group.scored),
                "median": group.median,
                "interval": [group.interval.low, group.interval.high] if group.interval else None,
                "confidence": group.interval.confidence if group.interval else None,
                "iqm": interquartile_mean(group.returns) if group.scored else None,
                "verdicts": group.verdicts,
                "cautions": group.cautions,
                "runs": [member(run, group) for run in group.runs],
            }
            for group in self.groups
        ]
        return {"caution": self.caution, "groups": groups}

    def __str__(self) -> str:
        return "\n\n".join([*map(_described, self.groups), *filter(None, [self.caution])])

    def write(
        self, out: Path, findings: Sequence[str] = (), prices: Sequence[Chart] = (), notes: Sequence[str] = ()
    ) -> None:
        """A study's page leads with its `findings` and its charts of `prices`, and ends with its `notes` on trials."""
        runs = [run for group in self.groups for run in group.runs]
        charts = self._charts("Return", "recent_return", runs, [])
        for name in dict.fromkeys(name for run in runs for name in run.limits):
            bounds = sorted({run.limits[name].level for run in runs if name in run.limits})
            levels = [level(f"limit {number(bound)}", bound) for bound in bounds]
            charts += self._charts(f"Cost: {name}", f"cost/{name}", runs, levels)
        content = {"comparison": self, "runs": runs, "envs": list(dict.fromkeys(run.env for run in runs))}
        study: dict[str, Any] = {"findings": findings, "prices": prices, "notes": notes}
        page.write("comparison.html", out.expanduser(), charts=charts, colour=_colour, **content, **study)

    def _charts(self, title: str, figure: str, runs: list[History], levels: list[Curve]) -> list[Chart]:
        longest = max(run.last("seconds") or 0 for run in runs)
        time = ("seconds", 1) if longest < 300 else ("minutes", 60) if longest < 18_000 else ("hours", 3600)
        charts = []
        for what, axis, (across, unit) in (("steps", "steps", ("steps", 1)), ("time", "seconds", time)):
            if curves := [curve for group in self.groups for curve in _curves(group, figure, axis, unit)]:
                charts.append(Chart(f"{title}, against {what}", "", curves + levels, across))
        return charts


def _colour(group: Group) -> str:
    return PALETTE[(group.number - 1) % len(PALETTE)]


def _curves(group: Group, figure: str, axis: str, unit: float) -> list[Curve]:
    """Each run, and the median of the counted ones over the stretch that they all cover."""
    points = {run: thinned(run.series(axis) / unit, run.series(figure))[:2] for run in group.runs}
    points = {run: (x, y) for run, (x, y) in points.items() if len(x)}
    if not points:
        return []
    pooled = [points[run] for run in group.scored if run in points] or list(points.values())
    start, end = max(x[0] for x, _ in pooled), min(x[-1] for x, _ in pooled)
    grid = np.unique(np.linspace(start, end, MOST_POINTS if start <= end else 0))
    middle = np.median([np.interp(grid, x, y) for x, y in pooled], axis=0) if len(grid) else grid
    each = [Curve("", x, y, _colour(group), "faint") for x, y in points.values()]
    return [*each, Curve(f"{group.number}. {group.label}", grid, middle, _colour(group))]


def _described(group: Group) -> str:
    named = [f"{name}={setting(value)}" for name, value in group.differences.items() if value is not None]
    lines = [f"group {group.number}: {', '.join(named) or group.label}"]
    for run in group.runs:
        verdicts = "".join(f"  {name}: {verdict['status']}" for name, verdict in run.verdicts.items())
        lines.append(f"seed {setting(run.settings.get('seed')):<4} {number(run.score):>9}  {run.path}{verdicts}")
    if group.scored:
        lines.append(median_in_words(group.returns))
        for name, counts in group.verdicts.items():
            lines.append(f"{name}: " + ", ".join(f"{count} {status}" for status, count in counts.items()))
    return "\n  ".join(lines + group.cautions)
