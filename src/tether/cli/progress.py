"""Shows a run's progress on standard error: a bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections import deque
from datetime import timedelta
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tether.cli.main import INTERRUPTED
from tether.limits.limit import Limit, percent
from tether.runs.observer import Observer, Run

_BAR_SECONDS, _LINE_SECONDS = 0.2, 5.0


class Display(Observer):
    def __init__(self) -> None:
        super().__init__()
        self._live = Live(console=Console(stderr=True), auto_refresh=False) if sys.stderr.isatty() else None
        self._recent: deque[tuple[int, float]] = deque(maxlen=30)
        self._shown_at = self._announced_at = -float("inf")
        self._phase, self._rows = "", list[Any]()
        self._unshown: dict[str, Any] | None = None

    def started(self, budget: int, limits: tuple[Limit, ...], lines: list[str]) -> None:
        self._budget, self._limits = budget, limits
        for line in lines:
            self.announce(line)
        if self._live:
            self._live.start()
            self._live.update(Text("compiling..."), refresh=True)

    def reported(self, line: dict[str, Any]) -> bool:
        self._recent.append((line["steps"], line["seconds"]))
        self._unshown = line
        if time.monotonic() - self._shown_at >= (_BAR_SECONDS if self._live else _LINE_SECONDS):
            self._show()
        return False

    def evaluating(self, progress: str) -> None:
        self._show()
        phase = progress.partition(":")[0]
        if self._live:
            self._live.update(Group(*self._rows, Text(progress)), refresh=True)
        elif phase != self._phase or time.monotonic() - self._announced_at >= _LINE_SECONDS:
            self._phase, self._announced_at = phase, time.monotonic()
            self.announce(progress)

    def notice(self, message: str) -> None:
        self.announce(f"note: {message}")

    def close(self) -> None:
        self._show()
        if self._live:
            self._live.update(Group(*self._rows), refresh=True)
            self._live.stop()

    def _show(self) -> None:
        line, self._unshown, self._shown_at = self._unshown, None, time.monotonic()
        if line is None:
            return
        (steps, seconds), budget = self._recent[0], self._budget
        elapsed = line["seconds"] - seconds
        speed = (line["steps"] - steps) / elapsed if elapsed > 0 else line["steps_per_second"]
        left = timedelta(seconds=round((budget - line["steps"]) / speed)) if elapsed > 0 else "?"
        status = f"{line['steps']:,}/{budget:,}  {speed:,.0f} steps/s  {left} left"
        status += f"  return {_figure(line['recent_return'])}"
        costs = [_standing(limit, line) for limit in self._limits]
        if not self._live:
            self.announce("  ".join([status, *costs]))
            return
        row = Table.grid(padding=(0, 2))
        width = max(8, min(40, self._live.console.width - len(status) - 3))
        row.add_row(ProgressBar(budget, line["steps"], width=width), Text(status))
        self._rows = [row, *map(Text, costs)]
        self._live.update(Group(*self._rows), refresh=True)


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


def conclude(run: Run) -> int:
    """Prints the result, and gives the exit status."""
    reasons = {"target_return": ", stopping at the target return", "interrupted": ", until interrupted"}
    spent = f"; evaluation took {run.evaluation_steps:,} more" if run.evaluation_steps else ""
    print(f"trained for {run.steps:,} steps{reasons.get(run.stopped, '')}{spent}")
    if run.evaluation:
        print(run.evaluation)
        if any(verdict.status == "violated" for verdict in run.evaluation.verdicts.values()):
            print("No policy that was found met the limits. This one came nearest.")
    if run.folder:
        onward = f"; carry on with: tether resume {run.folder}" * (run.stopped == "interrupted")
        print(f"saved in {run.folder}{onward}")
    return INTERRUPTED if run.stopped == "interrupted" else 0
