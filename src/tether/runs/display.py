"""Turns a run's metrics into a `Picture` (a progress bar and its text), and draws that on a terminal, log or cell."""

import math
import time
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from tether.errors import counted
from tether.limits.limit import Limit, percent
from tether.runs.observer import Callback, Observer
from tether.runs.panels import LinePanel, Picture
from tether.runs.terminal import escaped, format_number

# The speed, and from it the time left, is averaged over this many updates.
_SPEED_WINDOW = 30


class Display(Observer):
    """An observer that shows progress. The commands and the Python functions both use it."""

    def __init__(self, panel: LinePanel, callback: Callback | None = None) -> None:
        super().__init__(callback)
        self._panel = panel
        self._picture: Picture | None = None
        self._last_draw_time = -math.inf
        self._recent_metrics: deque[dict[str, Any]] = deque(maxlen=_SPEED_WINDOW)

    def started(self, total_steps: int, limits: tuple[Limit, ...], lines: list[str]) -> None:
        self._total_steps = total_steps
        self._limits = limits
        for line in lines:
            self.announce(escaped(line))
        self._picture = Picture(total_steps=total_steps, compiling=True)
        self._panel.draw(self._picture)

    def reported(self, metrics: dict[str, Any]) -> bool:
        self._recent_metrics.append(metrics)
        self._draw_if_due(phase="")
        return super().reported(metrics)

    def evaluating(self, progress: str) -> None:
        # The text before the colon names the phase, and a new phase is drawn at once.
        if self._picture and self._picture.phase.partition(":")[0] != progress.partition(":")[0]:
            self._last_draw_time = -math.inf
        self._draw_if_due(phase=progress)

    def detail(self, message: str) -> None:
        self.announce(escaped(message))

    def announce(self, message: str) -> None:
        self._panel.add(message)

    def close(self) -> None:
        try:
            if self._picture:
                self._panel.draw(self._latest_picture())
        finally:
            self._panel.close()

    def _draw_if_due(self, phase: str) -> None:
        if time.monotonic() - self._last_draw_time >= self._panel.seconds:
            self._picture = self._latest_picture()._replace(phase=phase)
            self._last_draw_time = time.monotonic()
            self._panel.draw(self._picture)

    def _latest_picture(self) -> Picture:
        if not self._recent_metrics:
            return Picture(total_steps=self._total_steps)
        oldest = self._recent_metrics[0]
        latest = self._recent_metrics[-1]
        steps = latest["steps"]
        elapsed = latest["seconds"] - oldest["seconds"]
        if elapsed > 0:
            speed = (steps - oldest["steps"]) / elapsed
            time_left = str(timedelta(seconds=round((self._total_steps - steps) / speed)))
        else:
            speed = latest["steps_per_second"]
            time_left = "?"
        recent_return = "-" if latest["recent_return"] is None else format_number(latest["recent_return"])
        return Picture(
            steps=steps,
            total_steps=self._total_steps,
            status=f"{steps:,}/{self._total_steps:,}  {speed:,.0f} steps/s  {time_left} left  return {recent_return}",
            costs=tuple(_describe_cost(limit, self._recent_metrics) for limit in self._limits),
        )


def _describe_cost(limit: Limit, recent_metrics: Sequence[dict[str, Any]]) -> str:
    """Describe a cost's running estimate beside its bound, as in "heat 4.2 of 5 (multiplier 0.31)"."""
    metrics = recent_metrics[-1]
    estimate = _format_estimate(limit, metrics[f"cost/{limit.name}"])
    # A bound of 0 on a cost that can be negative is a bound on its mean.
    if limit.on_event and (metrics[f"cost/{limit.name}"] or 0) >= 0:
        # The estimate leaves out the episodes that explore, and so may hide that most episodes break the limit.
        broken = sum(line[f"broken/{limit.name}"] for line in recent_metrics)
        episodes = sum(line["episodes"] for line in recent_metrics)
        allowed = percent(limit.chance) if limit.chance else "never"
        text = f"{limit.name} in {broken:,} of the last {counted(episodes, 'episode')}, limit {allowed}"
    elif limit.sign > 0:
        text = f"{limit.name} {estimate} of {limit.bound:.12g}"
    else:
        text = f"{limit.name} {estimate}, floor {limit.bound:.12g}"
    multiplier = metrics.get(f"multiplier/{limit.name}")
    return text if multiplier is None else f"{text} (multiplier {multiplier:.2f})"


def _format_estimate(limit: Limit, estimate: float | None) -> str:
    if estimate is None:
        return "-"
    if limit.bound == 0:
        # The estimate decays exponentially, so without rounding it would never show 0.
        estimate = round(estimate, 6)
    return limit.format_cost(estimate)
