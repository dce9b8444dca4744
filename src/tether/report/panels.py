"""Chooses the charts of one run from the figures that its update rule reported."""

from typing import Any, NamedTuple

import numpy as np

from tether.report.charts import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, Chart, Curve, level
from tether.report.history import HUGE, History

_ACCEPTANCE_WINDOW = 20


class _Panel(NamedTuple):
    figure: str
    title: str
    note: str
    scale: Any = "linear"
    floor: float | None = None


_POLICY = (
    _Panel("step_fraction", "Share of the full step", "What the line search kept of the step it proposed.", "share"),
    _Panel(
        "stride", "Stride", "The share of each update that is taken: none at first, and less near a limit.", "share"
    ),
    _Panel("clipped_share", "Samples clipped", "Their probability ratio left the clip range.", "share"),
    _Panel("importance_ratio", "Importance ratio", "Near 1 while replayed actions resemble the policy's."),
    _Panel("spread", "Spread", "Standard deviation of continuous actions, as a share of half their range."),
    _Panel("entropy", "Entropy", "How varied the actions are. It falls as the policy makes up its mind."),
    _Panel("temperature", "Temperature", "The price of entropy, in units of reward.", "log"),
    _Panel("epsilon", "Random actions", "The share of actions drawn uniformly.", "share"),
    _Panel("saturated_share", "Saturated actions", "Mean actions that are pressed against a bound.", "share"),
)
_CRITIC = (
    _Panel("explained_variance", "Explained variance", "1 is a perfect critic; 0 is no better than a guess.", floor=-1),
    _Panel("value_loss", "Critic's loss", "Its error on the newest batch.", "log"),
    _Panel("critic_loss", "Critic's loss", "Its error on replayed steps.", "log"),
    _Panel("q", "Mean Q", "The discounted return that the critic expects of replayed steps."),
    _Panel("buffer_fill", "Replay buffer", "How full it is.", "share"),
)
_SPEED = (_Panel("steps_per_second", "Speed", "Steps a second. The first update includes compiling."),)


def results(run: History) -> list[Chart]:
    """The return, each cost against its limit, and each multiplier."""
    returns = [
        *_curve(run, "recent_return", "recent episodes"),
        *_curve(run, "return", "each update", style="faint"),
        *_final(run, run.score),
    ]
    charts = [Chart("Return", "Of training episodes, in which the policy explores.", returns)]
    for name, limit in run.limits.items():
        summed = limit.per == "episode" and limit.chance is None
        curves = [
            *_curve(run, f"cost/{name}", "estimate", ORANGE),
            *(_curve(run, f"episode_cost/{name}", "each update", ORANGE, "faint") if summed else []),
            level("floor" if limit.sign < 0 and limit.chance is None else "limit", limit.level),
            *_curve(run, f"aim/{name}", "aim", GREY, "dashed"),
            *_final(run, run.verdicts.get(name, {}).get("mean")),
        ]
        unit = f"Per {limit.per}" if limit.chance is None else f"The share of episodes with {limit.breach}"
        charts.append(Chart(f"Cost: {name}", f"{unit}. Training aims a little inside the limit.", curves))
    for name in run.limits:
        curves = _curve(run, f"multiplier/{name}", "multiplier", PURPLE)
        cap = run.settings.get("max_multiplier")
        if curves and cap and np.nanmax(curves[0].y) > cap / 2:
            curves.append(level("cap", cap))
        charts.append(Chart(f"Multiplier: {name}", "The weight of this cost against the reward.", curves))
    charts += _plain(run, (_Panel("episode_length", "Episode length", "In steps."),))
    return _drawable(charts)


def health(run: History) -> list[Chart]:
    kl = [*_curve(run, "kl", "KL"), *_curve(run, "max_kl", "trust region", RED, "dashed")]
    charts = [Chart("KL divergence", "How far each update moved the policy.", kl)]
    if run.lines and "outcome" in run.lines[0]:
        accepted = np.array([line.get("outcome") == "accepted" for line in run.lines], float)
        sums = [np.convolve(x, np.ones(_ACCEPTANCE_WINDOW))[: len(x)] for x in (accepted, np.ones_like(accepted))]
        share = Curve("", run.series("steps"), sums[0] / sums[1])
        charts.append(Chart("Steps accepted", f"Of the last {_ACCEPTANCE_WINDOW} updates.", [share], scale="share"))
    return _drawable([*charts, *_plain(run, _POLICY), *_plain(run, _CRITIC, GREEN), *_plain(run, _SPEED, GREY)])


def _plain(run: History, panels: tuple[_Panel, ...], colour: str = BLUE) -> list[Chart]:
    return [Chart(p.title, p.note, _curve(run, p.figure, "", colour), scale=p.scale, floor=p.floor) for p in panels]


def _curve(run: History, figure: str, label: str, colour: str = BLUE, style: Any = "line") -> list[Curve]:
    """Nothing where the run never reported the figure."""
    values = run.series(figure)
    return [Curve(label, run.series("steps"), values, colour, style)] if np.isfinite(values).any() else []


def _final(run: History, value: float | None) -> list[Curve]:
    """The evaluation, at the step whose policy the run kept."""
    steps = run.summary.get("policy_steps")
    if value is None or steps is None or abs(value) > HUGE:
        return []
    return [Curve("final evaluation", np.array([steps], float), np.array([value], float), GREEN, "dot")]


def _drawable(charts: list[Chart]) -> list[Chart]:
    return [chart for chart in charts if any(curve.x is not None for curve in chart.curves)]
