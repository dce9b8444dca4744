"""Chooses the charts for one run's report, from the metrics that its algorithm reported."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tether.limits.limit import Limit
from tether.report.charts import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, Chart, Curve, Scale, Style, level
from tether.report.history import History, is_plottable

# The share of accepted steps is a moving average over this many updates.
_ACCEPTANCE_WINDOW = 20


class _Panel(NamedTuple):
    """A chart that shows a single metric against steps."""

    metric: str
    title: str
    note: str
    scale: Scale = "linear"
    min_y: float | None = None


_EPISODE_LENGTH_PANEL = _Panel("episode_length", "Episode length", "The number of steps in a training episode.")
_POLICY_PANELS = (
    _Panel(
        metric="step_size",
        title="Search step size",
        note="The standard deviation with which each generation's policies are drawn.",
        scale="log",
    ),
    _Panel(
        metric="feasible_share",
        title="Policies inside the limits",
        note="The share of each generation that was forecast to keep every limit.",
        scale="percent",
    ),
    _Panel(
        metric="step_fraction",
        title="Line-search step size",
        note="The share of the proposed step that the line search accepted.",
        scale="percent",
    ),
    _Panel(
        metric="stride",
        title="Warm-start step fraction",
        note="The share of each update that is applied. It is zero at first, and smaller near a limit.",
        scale="percent",
    ),
    _Panel(
        metric="clipped_share",
        title="Samples clipped",
        note="The share of samples whose probability ratio was outside the clip range.",
        scale="percent",
    ),
    _Panel(
        metric="importance_ratio",
        title="Importance ratio",
        note="It is near 1 while the replayed actions resemble those of the current policy.",
    ),
    _Panel(
        metric="spread",
        title="Action standard deviation",
        note="The exploration noise on continuous actions, as a share of half their range.",
    ),
    _Panel(
        metric="entropy",
        title="Entropy",
        note="How random the actions are. It falls as the policy becomes more deterministic.",
    ),
    _Panel(
        metric="temperature",
        title="Temperature",
        note="The weight of the entropy bonus, in units of reward.",
        scale="log",
    ),
    _Panel(
        metric="epsilon",
        title="Random actions",
        note="The share of actions that are drawn uniformly, in order to explore.",
        scale="percent",
    ),
    _Panel(
        metric="saturated_share",
        title="Saturated actions",
        note="The share of the policy's mean actions that are at a bound of the actuator.",
        scale="percent",
    ),
)
_CRITIC_PANELS = (
    _Panel(
        metric="explained_variance",
        title="Explained variance",
        note="How well the critic predicts returns: 1 is perfect, and 0 is no better than a constant.",
        min_y=-1,
    ),
    _Panel(
        metric="value_loss",
        title="Critic's loss",
        note="The critic's prediction error on the newest batch of steps.",
        scale="log",
    ),
    _Panel(
        metric="critic_loss",
        title="Critic's loss",
        note="The critic's prediction error on steps from the replay buffer.",
        scale="log",
    ),
    _Panel(
        metric="q",
        title="Mean Q value",
        note="The discounted return that the critic predicts for steps from the replay buffer.",
    ),
    _Panel(
        metric="buffer_fill",
        title="Replay buffer",
        note="The share of the buffer that has been filled.",
        scale="percent",
    ),
)
_SPEED_PANEL = _Panel("steps_per_second", "Speed", "Steps per second. The first update includes the time to compile.")


def result_charts(run: History) -> list[Chart]:
    charts = [
        _return_chart(run),
        *(_cost_chart(run, name, limit) for name, limit in run.limits.items()),
        *(_multiplier_chart(run, name) for name in run.limits),
        _panel_chart(run, _EPISODE_LENGTH_PANEL, BLUE),
    ]
    return _charts_with_data(charts)


def algorithm_charts(run: History) -> list[Chart]:
    charts = [_kl_chart(run)]
    # Only an algorithm with a line search reports an outcome.
    if run.updates and "outcome" in run.updates[0]:
        charts.append(_acceptance_chart(run))
    charts += [_panel_chart(run, panel, BLUE) for panel in _POLICY_PANELS]
    charts += [_panel_chart(run, panel, GREEN) for panel in _CRITIC_PANELS]
    charts.append(_panel_chart(run, _SPEED_PANEL, GREY))
    return _charts_with_data(charts)


def _return_chart(run: History) -> Chart:
    curves = [
        *_metric_curve(run, "recent_return", label="recent episodes"),
        *_metric_curve(run, "return", label="each update", style="faint"),
        *_evaluation_dot(run, run.score),
    ]
    return Chart("Return", "The total reward of training episodes, which include exploration noise.", curves)


def _cost_chart(run: History, name: str, limit: Limit) -> Chart:
    # A limit bounds either the mean cost or the chance that an episode breaks a bound. Its `level` is the number to
    # stay within in either case, and its `sign` is -1 for a lower bound.
    limits_the_mean = limit.chance is None
    curves = _metric_curve(run, f"cost/{name}", label="estimate", colour=ORANGE)
    if limits_the_mean and limit.per == "episode":
        curves += _metric_curve(run, f"episode_cost/{name}", label="each update", colour=ORANGE, style="faint")
    curves.append(level("lower limit" if limits_the_mean and limit.sign < 0 else "limit", limit.level))
    curves += _metric_curve(run, f"aim/{name}", label="training target", colour=GREY, style="dashed")
    curves += _evaluation_dot(run, run.verdicts.get(name, {}).get("mean"))

    quantity = f"The mean per {limit.per}" if limits_the_mean else f"The share of episodes with {limit.breach}"
    return Chart(f"Cost: {name}", f"{quantity}. The training target is a little inside the limit.", curves)


def _multiplier_chart(run: History, name: str) -> Chart:
    curves = _metric_curve(run, f"multiplier/{name}", label="multiplier", colour=PURPLE)
    maximum = run.settings.get("max_multiplier")
    # A line far above the curve would flatten the curve, so the maximum is drawn only when it is near.
    if curves and maximum and np.nanmax(curves[0].y) > maximum / 2:
        curves.append(level("maximum", maximum))
    return Chart(f"Multiplier: {name}", "The Lagrange multiplier: the weight of this cost against the reward.", curves)


def _kl_chart(run: History) -> Chart:
    curves = [
        *_metric_curve(run, "kl", label="KL"),
        *_metric_curve(run, "max_kl", label="trust region", colour=RED, style="dashed"),
    ]
    return Chart("KL divergence", "How much each update changed the policy.", curves)


def _acceptance_chart(run: History) -> Chart:
    accepted = np.array([update.get("outcome") == "accepted" for update in run.updates], float)
    accepted_in_window = np.convolve(accepted, np.ones(_ACCEPTANCE_WINDOW))[: len(accepted)]
    updates_in_window = np.minimum(np.arange(1, len(accepted) + 1), _ACCEPTANCE_WINDOW)
    curve = Curve("", run.series("steps"), accepted_in_window / updates_in_window)
    note = f"The share of the last {_ACCEPTANCE_WINDOW} updates in which the line search accepted a step."
    return Chart("Steps accepted", note, [curve], scale="percent")


def _panel_chart(run: History, panel: _Panel, colour: str) -> Chart:
    curves = _metric_curve(run, panel.metric, label="", colour=colour)
    return Chart(panel.title, panel.note, curves, scale=panel.scale, min_y=panel.min_y)


def _metric_curve(run: History, metric: str, label: str, colour: str = BLUE, style: Style = "line") -> list[Curve]:
    values = run.series(metric)
    if not np.isfinite(values).any():
        return []
    return [Curve(label, run.series("steps"), values, colour, style)]


def _evaluation_dot(run: History, value: float | None) -> list[Curve]:
    """A list with a dot for the final evaluation at the step of the selected policy, or an empty list without one."""
    steps = run.summary.get("policy_steps")
    if steps is None or not is_plottable(value):
        return []
    return [Curve("final evaluation", np.array([steps], float), np.array([value], float), GREEN, "dot")]


def _charts_with_data(charts: Sequence[Chart]) -> list[Chart]:
    """Drop each chart that is empty, or has only horizontal lines."""
    return [chart for chart in charts if any(curve.x is not None for curve in chart.curves)]
