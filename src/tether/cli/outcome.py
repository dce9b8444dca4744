"""What `train` and `resume` share: the display of progress, and the warnings and the exit status at the end."""

from collections.abc import Sized

from tether.cli import exit_status, summary
from tether.cli.parser import Parser
from tether.errors import TetherError
from tether.runs.display import Display
from tether.runs.observer import Run
from tether.runs.panels import LinePanel, interactive_panel
from tether.runs.terminal import escaped, print_notice


class CommandDisplay(Display):
    """The display of a command. It shows progress even when that is piped, and prints notices as ordinary lines."""

    def __init__(self, verbose: bool) -> None:
        super().__init__(interactive_panel() or LinePanel())
        self._verbose = verbose

    def detail(self, message: str) -> None:
        if self._verbose:
            super().detail(message)

    def notice(self, message: str) -> None:
        self.announce(f"note: {message}")


def add_outcome_flags(parser: Parser) -> None:
    parser.add_switch(
        "--require-met", "Exit with 3 unless every limit is met, or if the policy is worse than where it started"
    )
    parser.add_switch("--verbose", "Print the run's setup, and all the reasoning behind its result")


def check_verdict_is_possible(limits: Sized, eval_episodes: int | None) -> None:
    """Refuse `--require-met` before training if the run can give no verdict, since it would then always fail."""
    if not limits:
        raise TetherError("--require-met needs a verdict, but this run has no limit. State one with --limit.")
    if eval_episodes == 0:
        raise TetherError("--require-met needs a verdict, but eval_episodes is 0.")


def conclude(run: Run, require_met: bool, verbose: bool) -> int:
    """Print the run's result and any warnings about it, and return the exit status."""
    summary.print_run(run, verbose)
    if run.stopped == "interrupted":
        return exit_status.INTERRUPTED

    verdicts = run.evaluation.verdicts if run.evaluation else {}
    not_met = [f"{escaped(name)} is {verdict.status}" for name, verdict in verdicts.items() if verdict.status != "met"]
    if not_met:
        advice = "" if require_met else " To fail on that, add --require-met."
        print_notice(f"warning: this policy is not shown to keep its limits: {', '.join(not_met)}.{advice}")
    elif require_met and not verdicts:
        print_notice("warning: this run gave no verdict.")

    comparison = run.evaluation.against if run.evaluation else None
    is_worse = comparison is not None and comparison.status == "worse"
    if is_worse:
        print_notice(
            "warning: this policy is worse than the controller that it started from, so export will refuse it."
        )
    if require_met and (not_met or is_worse or not verdicts):
        return exit_status.NOT_MET
    return exit_status.SUCCESS
