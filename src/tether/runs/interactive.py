"""Adds what a caller in Python sees around a run: progress, a warning about violated limits, and Ctrl-C."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Annotated, Any

from tether import settings
from tether.envs import working_folder
from tether.runs.display import Display
from tether.runs.observer import Callback, Observer, Run
from tether.runs.panels import LinePanel, interactive_panel
from tether.runs.terminal import escaped, print_notice
from tether.settings import Setting


@settings.record
class InteractiveOptions:
    """The settings of `train` and `resume` that concern the person watching. They are not stored with the run."""

    progress: Annotated[bool | None, Setting("Show progress; none shows it in a terminal or a notebook")] = None
    raise_on_interrupt: Annotated[bool, Setting("After Ctrl-C, save and then raise KeyboardInterrupt")] = False


def run_interactively(
    carry_out: Callable[[Observer], Run], callback: Callback | None, options: InteractiveOptions
) -> Run:
    """Call `carry_out` with an observer that suits the options. Report any violated limit, and an interruption."""
    if callable(callback):
        callback = _bound_to_working_folder(callback)
    panel = _choose_panel(options.progress)
    if panel:
        with contextlib.closing(Display(panel, callback)) as display:
            run = carry_out(display)
            for line in str(run.policy.gains or "").splitlines():
                display.announce(escaped(f"gains: {line}"))
    else:
        run = carry_out(Observer(callback))

    violated = [escaped(verdict) for verdict in run.policy.verdicts.values() if verdict.status == "violated"]
    if violated:
        warnings.warn("\n".join(["no policy that was found keeps its limits.", *violated]), stacklevel=3)
    if run.stopped == "interrupted":
        _report_interruption(run, options.raise_on_interrupt)
    return run


def _choose_panel(progress: bool | None) -> LinePanel | None:
    if progress is None:
        return interactive_panel()
    if progress:
        return interactive_panel() or LinePanel()
    return None


def _bound_to_working_folder(callback: Callback) -> Callback:
    """Make the callback run in the present working folder, even if the simulator later changes to another one."""
    original_folder = working_folder.current()

    def call(metrics: dict[str, Any]) -> Any:
        with working_folder.visiting(original_folder):
            return callback(metrics)

    return call


def _report_interruption(run: Run, raise_on_interrupt: bool) -> None:
    saved = f"saved in {escaped(run.folder)}, for tether.resume" if run.folder else "not saved, as it has no `out`"
    message = f"The run was interrupted after {run.steps:,} steps, and not evaluated. It is {saved}."
    if raise_on_interrupt:
        print_notice(message)
        raise KeyboardInterrupt
    print_notice(f"{message} The program continues with this run. To stop the program, pass raise_on_interrupt=True.")
