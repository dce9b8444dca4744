"""What watches a run, and what a run returns."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tether.errors import TetherError
from tether.evaluation.evaluation import Evaluation
from tether.limits.limit import Limit
from tether.limits.overspending import Overspent
from tether.policy.policy import Policy
from tether.runs.terminal import escaped, hanging, print_notice
from tether.training.warm_start import Imitation

Callback = Callable[[dict[str, Any]], Any]


class Observer:
    """Passes reports to a callback and notices to `warnings`, and draws nothing."""

    def __init__(self, callback: Callback | None = None) -> None:
        if callback is not None and not callable(callback):
            raise TetherError("callback must be a function that takes each report, and returns True to stop the run.")
        self._callback = callback

    def started(self, budget: int, limits: tuple[Limit, ...], lines: list[str]) -> None:
        """Training is about to begin. The `lines` say how it was set up, and the limits come without their costs."""

    def reported(self, line: dict[str, Any]) -> bool:
        """True stops the run."""
        answer = self._callback and self._callback(dict(line))
        return isinstance(answer, bool | np.bool_) and bool(answer)

    def evaluating(self, progress: str) -> None:
        """Training has ended, and what follows it has got this far."""

    def announce(self, message: str) -> None:
        print_notice(message)

    def notice(self, message: str) -> None:
        warnings.warn("\n".join(map(escaped, hanging(message))), stacklevel=2)


@dataclass(eq=False)
class Run:
    """`stopped` is "finished", "target_return", "callback" or "interrupted". An interrupted run is not evaluated."""

    policy: Policy
    steps: int
    evaluation: Evaluation | None
    evaluation_steps: int
    stopped: str
    folder: Path | None
    metrics: list[dict[str, Any]] = field(repr=False)
    overspent: dict[str, Overspent] = field(default_factory=dict)
    imitation: Imitation | None = None
