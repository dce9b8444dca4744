"""What the commands show of a run: its progress, its notices and its result."""

import dataclasses

from tether.cli.main import INTERRUPTED
from tether.judging.evaluation import Evaluation
from tether.runs.display import Display
from tether.runs.observer import Run
from tether.runs.panels import Lines, watched_panel
from tether.runs.screen import lines_of, say


class CommandDisplay(Display):
    """It shows progress even when piped, and its notices are lines like any other."""

    def __init__(self) -> None:
        super().__init__(watched_panel() or Lines())

    def notice(self, message: str) -> None:
        self.announce(f"note: {message}")


def say_evaluation(evaluation: Evaluation) -> None:
    say(*lines_of(dataclasses.replace(evaluation, verdicts={}, against=None)), *evaluation.verdicts.values())


def say_comparison(evaluation: Evaluation | None) -> None:
    if evaluation and evaluation.against:
        say(*lines_of(evaluation.against, [evaluation.against.name, *evaluation.against.costs]))


def conclude(run: Run) -> int:
    """Prints the result, and gives the exit status."""
    reasons = {"target_return": ", stopping at the target return", "interrupted": ", until interrupted"}
    spent = f"; evaluation took {run.evaluation_steps:,} more" if run.evaluation_steps else ""
    say_comparison(run.evaluation)
    say(f"trained for {run.steps:,} steps{reasons.get(run.stopped, '')}{spent}")
    say(*(f"in training, {name}: {overspent}" for name, overspent in run.overspent.items()))
    if run.evaluation:
        say_evaluation(run.evaluation)
        if any(verdict.status == "violated" for verdict in run.evaluation.verdicts.values()):
            say("No policy that was found met the limits. This one came nearest.")
    if run.folder:
        onward = f"; carry on with: tether resume {run.folder}" * (run.stopped == "interrupted")
        say(f"saved in {run.folder}{onward}")
    return INTERRUPTED if run.stopped == "interrupted" else 0
