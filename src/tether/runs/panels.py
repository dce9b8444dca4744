"""Where progress is drawn: as plain lines, as a bar on a terminal, or as one output of a notebook's cell."""

import html
import sys
import threading
from typing import Any, NamedTuple

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tether.runs.terminal import escaped, fitted, hanging, print_notice


class Picture(NamedTuple):
    """`status` is empty until the first update. `phase` is what goes on after training."""

    steps: int = 0
    budget: int = 1
    status: str = ""
    costs: tuple[str, ...] = ()
    phase: str = ""
    compiling: bool = False

    @property
    def below(self) -> list[str]:
        return [line for line in (*self.costs, self.phase, "compiling..." * self.compiling) if line]


class Lines:
    """Adds a line now and then. The other panels draw in place."""

    seconds = 5.0

    def __init__(self) -> None:
        self._status = ""

    def add(self, message: str) -> None:
        """Something that stays. It may come from any thread."""
        print_notice(message)

    def draw(self, picture: Picture) -> None:
        if picture.status != self._status:
            self._status = picture.status
            print_notice(escaped("  ".join([picture.status, *picture.costs])))
        if picture.phase:
            print_notice(picture.phase)

    def close(self) -> None:
        pass


class Bar(Lines):
    seconds = 0.2

    def __init__(self, console: Console) -> None:
        # What a program prints goes above the bar, unless it is bound for a file.
        self._live = Live(console=console, auto_refresh=False, redirect_stdout=_is_terminal(sys.stdout))
        self._console, self._stream = console, sys.stderr

    def _text(self, line: str) -> Text:
        return Text(fitted(line, self._stream), overflow="fold")

    def add(self, message: str) -> None:
        self._console.print(*map(self._text, hanging(message)), sep="\n", soft_wrap=True)

    def draw(self, picture: Picture) -> None:
        if not self._live.is_started:
            self._live.start()
            # A process that is killed could not bring it back.
            self._console.show_cursor()
        row = Table.grid(padding=(0, 2))
        width = max(8, min(40, self._console.width - len(picture.status) - 3))
        row.add_row(ProgressBar(picture.budget, picture.steps, width=width), self._text(picture.status))
        rest = map(self._text, picture.below)
        self._live.update(Group(*[row] * bool(picture.status), *rest), refresh=True)

    def close(self) -> None:
        self._live.stop()


class Cell(Lines):
    """Needs no widgets, so it shows wherever a notebook does, and is saved with it."""

    seconds = 0.5

    def __init__(self, ipython: Any) -> None:
        self._display, self._output = ipython.display.display, None
        self._added: list[str] = []
        self._picture = Picture()

    def add(self, message: str) -> None:
        self._added += hanging(message)
        self.draw(self._picture)

    def draw(self, picture: Picture) -> None:
        self._picture = picture
        above = "".join(f"{escaped(line)}\n" for line in self._added)
        below = "\n".join(map(escaped, filter(None, [picture.status, *picture.below])))
        bar = f'<progress value="{picture.steps}" max="{picture.budget}"></progress> '
        page = f'<pre style="white-space: pre-wrap">{html.escape(above)}{bar}{html.escape(below)}</pre>'
        forms = {"text/plain": above + below, "text/html": page}
        if self._output:
            self._output.update(forms, raw=True)
        else:
            self._output = self._display(forms, raw=True, display_id=True)


def _is_terminal(stream: Any) -> bool:
    return hasattr(stream, "isatty") and stream.isatty()


def watched_panel() -> Lines | None:
    """None where nobody is looking, as when standard error is piped."""
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        return Cell(ipython)
    if not _is_terminal(sys.stderr):
        return None
    # A program's own prints pass through it, and one such as [/data] is no markup.
    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    # Runs in several threads would draw over one another.
    alone = threading.current_thread() is threading.main_thread()
    return Bar(console) if console.is_interactive and alone else Lines()
