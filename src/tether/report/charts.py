"""Draws a chart as an SVG image.

Only numbers reach matplotlib. Titles and legends are set in the page, so users' names are text, in any script.
"""

import base64
import io
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

MOST_POINTS = 300
# These read on a light page and on a dark one.
BLUE, ORANGE, GREEN, PURPLE, RED, GREY = "#2f7ed8", "#e08214", "#1b9e77", "#9467d0", "#d6455d", "#7d8590"
OLIVE = "#8fa31e"
PALETTE = (BLUE, ORANGE, GREEN, PURPLE, "#d465b0", "#17a8c2", "#a6761d", OLIVE)
# For lines whose points are coloured by their verdicts.
NEUTRAL = (BLUE, PURPLE, GREY, "#17a8c2", "#d465b0")
_STYLES: dict[str, dict] = {
    "line": {"linewidth": 1.7},
    "faint": {"linewidth": 0.9, "alpha": 0.35},
    "dashed": {"linewidth": 1.2, "linestyle": (0, (4, 3))},
    "dot": {"linewidth": 0, "marker": "o", "markersize": 6.5, "clip_on": False, "zorder": 5},
}


class Curve(NamedTuple):
    """One without a label stays out of the legend. One without `x` is a level across the whole chart."""

    label: str
    x: np.ndarray | None
    y: np.ndarray
    colour: str = BLUE
    style: Literal["line", "faint", "dashed", "dot"] = "line"
    span: np.ndarray | None = None  # the low and the high end of a bar at each point


class Chart(NamedTuple):
    """`floor` is the lowest value worth room: a curve may leave the chart below it."""

    title: str
    note: str
    curves: Sequence[Curve]
    across: str = "steps"
    scale: Literal["linear", "log", "share"] = "linear"
    floor: float | None = None
    from_zero: bool = True


def level(label: str, value: float, colour: str = RED) -> Curve:
    return Curve(label, None, np.array([value], float), colour, "dashed")


def judged_points(x: np.ndarray, y: np.ndarray, statuses: Sequence[str]) -> list[Curve]:
    colours = {"met": GREEN, "likely": OLIVE, "undecided": ORANGE, "violated": RED}
    found = np.array(statuses)
    return [
        Curve(name, x[found == name], y[found == name], c, "dot") for name, c in colours.items() if name in statuses
    ]


def thinned(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The known points, merged with their neighbours into at most `MOST_POINTS`: x, and the mean, least and most y."""
    known = np.isfinite(x) & np.isfinite(y)
    x, y = x[known], y[known]
    if len(x) <= MOST_POINTS:
        return x, y, y, y
    edges = np.linspace(0, len(x), MOST_POINTS + 1).astype(int)
    starts, counts = edges[:-1], np.diff(edges)
    x_mean, y_mean = (np.add.reduceat(values, starts) / counts for values in (x, y))
    return x_mean, y_mean, np.minimum.reduceat(y, starts), np.maximum.reduceat(y, starts)


def image(chart: Chart, large: bool = False) -> str:
    """The chart as a `data:` address. The page scales it, so `large` only makes its lettering smaller."""
    width, height = (4.8, 2.7) if large else (4.0, 2.25)
    figure = Figure(figsize=(width, height))
    axes = figure.add_axes((0.62 / width, 0.46 / height, 1 - 0.8 / width, 1 - 0.55 / height))
    for curve in chart.curves:
        if curve.x is None:
            axes.axhline(curve.y[0], color=curve.colour, **_STYLES[curve.style])
            continue
        if curve.span is not None:
            known = np.isfinite(curve.span).all(0)
            axes.vlines(curve.x[known], *curve.span[:, known], color=curve.colour, linewidth=1.2)
        x, y, least, most = thinned(curve.x, curve.y)
        axes.plot(x, y, color=curve.colour, **_STYLES["dot" if len(x) == 1 else curve.style])
        if curve.style == "line" and chart.scale != "share" and (least < most).any():
            # Averaging must not hide a spike.
            axes.fill_between(x, least, most, color=curve.colour, alpha=0.15, linewidth=0)

    low, high = axes.dataLim.intervaly
    if chart.scale == "log" and low > 0 and high > 30 * low:
        axes.set_yscale("log")
        axes.yaxis.set(major_locator=LogLocator(numticks=6), minor_locator=NullLocator())
    else:
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    if chart.scale == "share":
        axes.set_ylim(-0.04, 1.04)
    elif chart.floor is not None and low < chart.floor < high:
        axes.set_ylim(chart.floor, high + 0.05 * (high - chart.floor))
    axes.set_xlim(left=0 if chart.from_zero else None)
    axes.xaxis.set(major_locator=MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]), major_formatter=FuncFormatter(_tick))
    axes.yaxis.set_major_formatter("{x:.0%}" if chart.scale == "share" else FuncFormatter(_tick))
    axes.set_xlabel(chart.across, color=GREY, fontsize=10, labelpad=2)
    axes.tick_params(length=0, labelsize=10, labelcolor=GREY, pad=4)
    axes.grid(color=GREY, alpha=0.2, linewidth=0.6)
    axes.spines[:].set_visible(False)

    drawn = io.BytesIO()
    figure.savefig(drawn, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return "data:image/svg+xml;base64," + base64.b64encode(drawn.getvalue()).decode()


def _tick(value: float, _: int) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e12:
            return f"{value / size:.5g}{suffix}"
    return f"{value + 0.0:.5g}"
