"""What the commands show of a run: its progress, its notices and its result."""

import dataclasses
from collections.abc import Sized

from tether.cli.flags import Parser
from tether.cli.main import INTERRUPTED, NOT_MET
from tether.errors import TetherError
from tether.evaluation.evaluation import Evaluation
from tether.runs.display import Display
from tether.runs.observer import Run
from tether.runs.panels import Lines, watched_panel
from tether.runs.terminal import escaped, lines_of, print_notice, print_output


class CommandDisplay(Display):
    """It shows progress even when piped, and its notices are lines like any other."""

    def __init__(self) -> None:
        super().__init__(watched_panel() or Lines())

    def notice(self, message: str) -> None:
        self.announce(f"note: {message}")


def say_evaluation(evaluation: Evaluation) -> None:
    print_output(*lines_of(dataclasses.replace(evaluation, verdicts={}, against=None)), *evaluation.verdicts.values())


def say_comparison(evaluation: Evaluation | None) -> None:
    if evaluation and evaluation.against:
        print_output(*lines_of(evaluation.against, [evaluation.against.name, *evaluation.against.costs]))


def add_gate(parser: Parser) -> None:
    parser.add_switch("--require-met", "Exit with 3 unless every limit is met, or if it is worse than its start")


def require_a_verdict(limits: Sized, episodes: int | None) -> None:
    """A gate that could never open is found out before the run."""
    if not limits or episodes == 0:
        lack = "eval_episodes is 0" if limits else "this run has no limit. State one with --limit"
        raise TetherError(f"--require-met needs a verdict, but {lack}.")


def conclude(run: Run, require_met: bool = False) -> int:
    """Prints the result, and gives the exit status."""
    reasons = {"target_return": ", stopping at the target return", "interrupted": ", until interrupted"}
    spent = f"; evaluation took {run.evaluation_steps:,} more" if run.evaluation_steps else ""
    say_comparison(run.evaluation)
    print_output(f"trained for {run.steps:,} steps{reasons.get(run.stopped, '')}{spent}")
    print_output(*(f"in training, {name}: {overspent}" for name, overspent in run.overspent.items()))
    if run.evaluation:
        say_evaluation(run.evaluation)
        if any(verdict.status == "violated" for verdict in run.evaluation.verdicts.values()):
            print_output("No policy that was found met the limits. This one came nearest.")
    if run.folder:
        onward = f"; carry on with: tether resume {run.folder}" * (run.stopped == "interrupted")
        print_output(f"saved in {run.folder}{onward}")
    if run.stopped == "interrupted":
        return INTERRUPTED
    verdicts = run.evaluation.verdicts if run.evaluation else {}
    if short := [f"{escaped(name)} is {x.status}" for name, x in verdicts.items() if x.status != "met"]:
        gate = "" if require_met else " To fail on that, add --require-met."
        print_notice(f"warning: this policy is not shown to keep its limits: {', '.join(short)}.{gate}")
    elif require_met and not verdicts:
        print_notice("warning: this run gave no verdict.")
    against = run.evaluation.against if run.evaluation else None
    worse = against is not None and against.status == "worse"
    if worse:
        print_notice(
            "warning: this policy is worse than the controller that it started from, so export will refuse it."
        )
    return NOT_MET if require_met and (short or worse or not verdicts) else 0
