"""Draws a chart as an SVG image.

Matplotlib is given only numbers. Titles and legends are written in the HTML page, so that a name that the user chose is
shown as plain text, in any alphabet.
"""

import base64
import io
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

# A longer curve is averaged down to this many points, which keeps the page small.
MAX_POINTS = 300
# A logarithmic axis is used only if the largest value is more than this many times the smallest.
_MIN_RATIO_FOR_LOG_AXIS = 30

# These colours can be read on a light page and on a dark one.
BLUE = "#2f7ed8"
ORANGE = "#e08214"
GREEN = "#1b9e77"
PURPLE = "#9467d0"
RED = "#d6455d"
GREY = "#7d8590"
OLIVE = "#8fa31e"
PINK = "#d465b0"
CYAN = "#17a8c2"
BROWN = "#a6761d"
PALETTE = (BLUE, ORANGE, GREEN, PURPLE, PINK, CYAN, BROWN, OLIVE)
_VERDICT_COLOURS = {"met": GREEN, "likely": OLIVE, "undecided": ORANGE, "violated": RED}
# No verdict has one of these colours, so they suit a line whose points are coloured by their verdicts.
NEUTRAL = (BLUE, PURPLE, GREY, CYAN, PINK)

Style = Literal["line", "stairs", "faint", "dashed", "dot"]
Scale = Literal["linear", "log", "percent"]

_LINE_PROPERTIES: dict[Style, dict] = {
    "line": {"linewidth": 1.7},
    "stairs": {"linewidth": 1.3, "drawstyle": "steps-post"},
    "faint": {"linewidth": 0.9, "alpha": 0.35},
    "dashed": {"linewidth": 1.2, "linestyle": (0, (4, 3))},
    "dot": {"linewidth": 0, "marker": "o", "markersize": 6.5, "clip_on": False, "zorder": 5},
}


class Curve(NamedTuple):
    """One line, or one set of points, in a chart."""

    label: str  # a curve with an empty label is left out of the legend
    x: np.ndarray | None  # None for a horizontal line across the whole chart
    y: np.ndarray
    colour: str = BLUE
    style: Style = "line"
    span: np.ndarray | None = None  # [2, point]: the low and the high end of an error bar at each point


class Chart(NamedTuple):
    """Curves that share a pair of axes, with the text that the page shows above them."""

    title: str
    note: str
    curves: Sequence[Curve]
    across: str = "steps"  # the label of the x axis
    scale: Scale = "linear"  # of the y axis
    min_y: float | None = None  # the y axis goes no lower, even if a curve does
    from_zero: bool = True  # whether the x axis starts at zero
    max_points: int = MAX_POINTS


class DownsampledCurve(NamedTuple):
    """A curve in which each point stands for one or more neighbouring points of a longer curve."""

    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def level(label: str, value: float, colour: str = RED) -> Curve:
    """A dashed horizontal line, such as the one that marks a limit."""
    return Curve(label, x=None, y=np.array([value], float), colour=colour, style="dashed")


def verdict_points(x: np.ndarray, y: np.ndarray, statuses: Sequence[str]) -> list[Curve]:
    """The points as dots, in one curve for each status of a verdict, so that each status has its own colour."""
    curves = []
    for status, colour in _VERDICT_COLOURS.items():
        if status in statuses:
            has_status = np.array(statuses) == status
            curves.append(Curve(status, x[has_status], y[has_status], colour=colour, style="dot"))
    return curves


def downsample(x: np.ndarray, y: np.ndarray, max_points: int = MAX_POINTS) -> DownsampledCurve:
    """Drop the points that are not finite, and merge neighbouring points until at most `max_points` remain."""
    is_finite = np.isfinite(x) & np.isfinite(y)
    x = x[is_finite]
    y = y[is_finite]
    if len(x) <= max_points:
        return DownsampledCurve(x=x, mean=y, low=y, high=y)
    edges = np.linspace(0, len(x), max_points + 1).astype(int)
    starts = edges[:-1]
    counts = np.diff(edges)
    return DownsampledCurve(
        x=np.add.reduceat(x, starts) / counts,
        mean=np.add.reduceat(y, starts) / counts,
        low=np.minimum.reduceat(y, starts),
        high=np.maximum.reduceat(y, starts),
    )


def image(chart: Chart, large: bool = False) -> str:
    """The chart as a `data:` URL. The page scales the image to fit, so `large` only makes its lettering smaller."""
    width, height = (4.8, 2.7) if large else (4.0, 2.25)
    figure = Figure(figsize=(width, height))
    # The margins for the tick labels are the same number of inches at either size.
    axes = figure.add_axes((0.62 / width, 0.46 / height, 1 - 0.8 / width, 1 - 0.55 / height))
    for curve in chart.curves:
        _draw_curve(axes, curve, chart)
    _set_up_y_axis(axes, chart)
    _set_up_x_axis(axes, chart)
    axes.tick_params(length=0, labelsize=10, labelcolor=GREY, pad=4)
    axes.grid(color=GREY, alpha=0.2, linewidth=0.6)
    axes.spines[:].set_visible(False)

    svg = io.BytesIO()
    no_metadata = {"Creator": None, "Date": None, "Format": None, "Type": None}
    figure.savefig(svg, format="svg", transparent=True, metadata=no_metadata)
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _draw_curve(axes: Axes, curve: Curve, chart: Chart) -> None:
    if curve.x is None:
        axes.axhline(curve.y[0], color=curve.colour, **_LINE_PROPERTIES[curve.style])
        return
    if curve.span is not None:
        has_bar = np.isfinite(curve.span).all(0)
        low, high = curve.span[:, has_bar]
        axes.vlines(curve.x[has_bar], low, high, color=curve.colour, linewidth=1.2)
    points = downsample(curve.x, curve.y, chart.max_points)
    # A line through a single point would be invisible.
    style: Style = "dot" if len(points.x) == 1 else curve.style
    axes.plot(points.x, points.mean, color=curve.colour, **_LINE_PROPERTIES[style])
    if curve.style == "line" and chart.scale != "percent" and (points.low < points.high).any():
        # A band shows the range of the merged points, so that averaging does not hide a spike.
        axes.fill_between(points.x, points.low, points.high, color=curve.colour, alpha=0.15, linewidth=0)


def _set_up_y_axis(axes: Axes, chart: Chart) -> None:
    low, high = axes.dataLim.intervaly
    if chart.scale == "log" and low > 0 and high > _MIN_RATIO_FOR_LOG_AXIS * low:
        axes.set_yscale("log")
        axes.yaxis.set(major_locator=LogLocator(numticks=6), minor_locator=NullLocator())
    else:
        axes.yaxis.set_major_locator(_round_ticks())
    if chart.scale == "percent":
        axes.set_ylim(-0.04, 1.04)
        axes.yaxis.set_major_formatter("{x:.0%}")
        return
    if chart.min_y is not None and low < chart.min_y < high:
        axes.set_ylim(chart.min_y, high + 0.05 * (high - chart.min_y))
    axes.yaxis.set_major_formatter(FuncFormatter(_tick_label))


def _set_up_x_axis(axes: Axes, chart: Chart) -> None:
    axes.set_xlim(left=0 if chart.from_zero else None)
    axes.xaxis.set(major_locator=_round_ticks(), major_formatter=FuncFormatter(_tick_label))
    axes.set_xlabel(chart.across, color=GREY, fontsize=10, labelpad=2, parse_math=False)


def _round_ticks() -> MaxNLocator:
    return MaxNLocator(5, steps=[1, 2, 2.5, 5, 10])


def _tick_label(value: float, _position: int) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e12:
            return f"{value / size:.5g}{suffix}"
    # Adding zero turns -0.0 into 0.0.
    return f"{value + 0.0:.5g}"
