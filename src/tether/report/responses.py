"""Draws the recorded episodes of a run: each measurement with its set-point, and each actuator, beside the baseline."""

from typing import NamedTuple

import numpy as np

from tether.evaluation.traces import MAX_STEPS, Signal, Trace
from tether.report.charts import BLUE, GREY, ORANGE, Chart, Curve, Style, level
from tether.report.history import History
from tether.report.wording import number
from tether.storage import traces_file

_NOTES = {
    "measurement": "The measurement, with its set-point.",
    "observation": "An entry of the observation.",
    "action": "The action, as the plant received it at each step.",
    "reward": "The reward of each step.",
    "cost": "What a limit bounds, after each step.",
    "guard": "It is 1 while the guard's fallback has control.",
}
_TITLES = {"typical": "A typical episode", "searched": "The worst episode that a search found"}


class Response(NamedTuple):
    title: str
    note: str
    charts: list[Chart]


def responses(run: History) -> list[Response]:
    # The file may be left over from before the run was resumed.
    traces = traces_file.read(run.path) if run.evaluation else []
    baseline_name = str((run.evaluation.get("against") or {}).get("name", "the starting controller"))
    return [
        Response(
            title=_TITLES.get(trace.kind, "The worst episode"),
            note=_describe(trace, baseline_name),
            charts=charts_of(trace, baseline_name),
        )
        for trace in traces
    ]


def charts_of(trace: Trace, baseline_name: str = "") -> list[Chart]:
    return [_chart(signal, trace, baseline_name) for signal in trace.signals]


def _describe(trace: Trace, baseline_name: str) -> str:
    note = f"{trace.reason} The policy's return was {number(trace.episode_return)}"
    if trace.baseline_return is not None:
        note += f", and on the same seed that of {baseline_name} was {number(trace.baseline_return)}"
    if any(len(signal.values) == MAX_STEPS for signal in trace.signals):
        note += f". Its first {MAX_STEPS:,} steps are shown"
    return f"{note}."


def _chart(signal: Signal, trace: Trace, baseline_name: str) -> Chart:
    style: Style = "stairs" if signal.kind in ("action", "guard") else "line"
    series: list[tuple[str, list[float | None] | None, str, Style]] = [
        ("set-point", signal.set_points, GREY, "dashed"),
        (baseline_name, signal.baseline_values, ORANGE, style),
        ("the policy", signal.values, BLUE, style),
    ]
    first_step = signal.kind in ("cost", "reward")
    time_step = trace.time_step or 1.0
    curves = [
        Curve(label, time_step * (first_step + np.arange(len(values))), np.array(values, float), colour, line_style)
        for label, values, colour, line_style in series
        if values
    ]
    curves += [level(f"the limit on {name}", bound) for name, bound in (signal.bounds or {}).items()]
    across = _with_unit("time", trace.time_unit) if trace.time_step else "step"
    title = _with_unit(signal.name, signal.unit)
    return Chart(title, _NOTES.get(signal.kind, ""), curves, across=across, max_points=MAX_STEPS)


def _with_unit(name: str, unit: str) -> str:
    return f"{name} ({unit})" if unit else name
