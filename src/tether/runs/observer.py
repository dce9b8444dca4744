"""How a run reports to its caller: an `Observer` receives events while it runs, and a `Run` is its result."""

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
from tether.runs.terminal import escaped, indented_lines, print_notice
from tether.training.warm_start import Imitation

# A callback takes the metrics of an update, and returns True to stop the run.
Callback = Callable[[dict[str, Any]], Any]


class Observer:
    """Shows no progress itself. It passes metrics to the user's callback, and turns notices into warnings."""

    def __init__(self, callback: Callback | None = None) -> None:
        if callback is not None and not callable(callback):
            raise TetherError("callback must be a function that takes each report, and returns True to stop the run.")
        self._callback = callback

    def started(self, total_steps: int, limits: tuple[Limit, ...], lines: list[str]) -> None:
        """Called just before training, with `lines` that describe the run. The limits come without their costs."""

    def reported(self, metrics: dict[str, Any]) -> bool:
        """Called after each update. Returning True stops the run."""
        if not self._callback:
            return False
        answer = self._callback(dict(metrics))
        return isinstance(answer, bool | np.bool_) and bool(answer)

    def evaluating(self, progress: str) -> None:
        """Called repeatedly after training, with a line on the progress of checkpoint selection or evaluation."""

    def detail(self, message: str) -> None:
        """Called with a fact about the run's setup that a brief display may leave out."""

    def announce(self, message: str) -> None:
        """Called with information that the user must see, even if no progress is shown."""
        print_notice(message)

    def notice(self, message: str) -> None:
        """Called with a problem that does not stop the run."""
        lines = [escaped(line) for line in indented_lines(message)]
        warnings.warn("\n".join(lines), stacklevel=2)


@dataclass(eq=False)
class Run:
    """The result of `train` or `resume`.

    Attributes:
        policy: The policy that the run selected. It may be from an earlier update than the last.
        steps: The number of environment steps that training took.
        evaluation: The policy's returns and verdicts on fresh episodes. It is None if the run was interrupted, or had
            `eval_episodes=0`.
        evaluation_steps: The number of further steps that selecting and evaluating the policy took.
        stopped: Why training ended: `"finished"`, `"target_return"`, `"callback"` or `"interrupted"`.
        folder: Where the run is saved, or None if it had no `out`.
        metrics: One dict of metrics for each update.
        overspent: For each limit, by name, how many training episodes went beyond its bound, and by how much.
        imitation: How closely the first policy imitated the controller or the logs that the run started from. It is
            None if nothing was imitated.
    """

    policy: Policy
    steps: int
    evaluation: Evaluation | None
    evaluation_steps: int
    stopped: str
    folder: Path | None
    metrics: list[dict[str, Any]] = field(repr=False)
    overspent: dict[str, Overspent] = field(default_factory=dict)
    imitation: Imitation | None = None
