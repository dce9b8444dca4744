"""Shows a run's progress, for the command and for Python alike."""

import math
import time
from collections import deque
from datetime import timedelta
from typing import Any

from tether.limits.limit import Limit, percent
from tether.runs.observer import Callback, Observer
from tether.runs.panels import Lines, Picture
from tether.runs.terminal import escaped


class Display(Observer):
    def __init__(self, panel: Lines, callback: Callback | None = None) -> None:
        super().__init__(callback)
        self._panel, self._drawn_at = panel, -math.inf
        self._picture: Picture | None = None
        self._recent: deque[dict[str, Any]] = deque(maxlen=30)

    def started(self, budget: int, limits: tuple[Limit, ...], lines: list[str]) -> None:
        self._budget, self._limits = budget, limits
        for line in lines:
            self.announce(escaped(line))
        self._picture = Picture(budget=budget, compiling=True)
        self._panel.draw(self._picture)

    def reported(self, line: dict[str, Any]) -> bool:
        self._recent.append(line)
        self._draw("")
        return super().reported(line)

    def evaluating(self, progress: str) -> None:
        if self._picture and self._picture.phase.partition(":")[0] != progress.partition(":")[0]:
            self._drawn_at = -math.inf
        self._draw(progress)

    def announce(self, message: str) -> None:
        self._panel.add(message)

    def close(self) -> None:
        try:
            if self._picture:
                self._panel.draw(self._latest())
        finally:
            self._panel.close()

    def _draw(self, phase: str) -> None:
        if time.monotonic() - self._drawn_at >= self._panel.seconds:
            self._picture, self._drawn_at = self._latest()._replace(phase=phase), time.monotonic()
            self._panel.draw(self._picture)

    def _latest(self) -> Picture:
        if not self._recent:
            return Picture(budget=self._budget)
        first, line, budget = self._recent[0], self._recent[-1], self._budget
        elapsed = line["seconds"] - first["seconds"]
        speed = (line["steps"] - first["steps"]) / elapsed if elapsed > 0 else line["steps_per_second"]
        left = timedelta(seconds=round((budget - line["steps"]) / speed)) if elapsed > 0 else "?"
        status = f"{line['steps']:,}/{budget:,}  {speed:,.0f} steps/s  {left} left"
        status += f"  return {_figure(line['recent_return'])}"
        return Picture(line["steps"], budget, status, tuple(_standing(limit, line) for limit in self._limits))


def _standing(limit: Limit, line: dict[str, Any]) -> str:
    cost, multiplier = line[f"cost/{limit.name}"], line.get(f"multiplier/{limit.name}")
    if limit.chance is not None:
        text = f"{'-' if cost is None else percent(round(cost, 4))} of {percent(limit.chance)}"
    else:
        # A fading estimate never quite reaches 0.
        text = "-" if cost is None else limit.shown(cost if limit.bound else round(cost, 6))
        text += f"{' of' if limit.sign > 0 else ', floor'} {limit.bound:.12g}"
    return f"{limit.name} {text}" + ("" if multiplier is None else f" (multiplier {multiplier:.2f})")


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
