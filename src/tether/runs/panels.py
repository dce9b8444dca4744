"""The three places where progress is drawn: plain lines, a bar on a terminal, and the output of a notebook's cell."""

import html
import sys
import threading
from typing import Any, NamedTuple

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from tether.runs.terminal import encodable, escaped, indented_lines, print_notice


class Picture(NamedTuple):
    """The progress of a run at one moment."""

    steps: int = 0
    total_steps: int = 1
    status: str = ""  # the text beside the bar, which is empty until the first update
    costs: tuple[str, ...] = ()  # one line for each limit
    phase: str = ""  # what the run is doing after training
    compiling: bool = False

    @property
    def lines_below_bar(self) -> list[str]:
        lines = list(self.costs)
        if self.phase:
            lines.append(self.phase)
        if self.compiling:
            lines.append("compiling...")
        return lines


class LinePanel:
    """A panel that prints a new line for each picture, which suits a log file. Its subclasses redraw in place."""

    # Callers leave this long between pictures.
    seconds = 5.0

    def __init__(self) -> None:
        self._last_status = ""

    def add(self, message: str) -> None:
        """Show a message that later pictures do not overwrite. Any thread may call this."""
        print_notice(message)

    def draw(self, picture: Picture) -> None:
        if picture.status != self._last_status:
            self._last_status = picture.status
            print_notice(escaped("  ".join([picture.status, *picture.costs])))
        if picture.phase:
            print_notice(picture.phase)

    def close(self) -> None:
        pass


class TerminalBar(LinePanel):
    """A panel that draws a progress bar on an interactive terminal."""

    seconds = 0.2

    def __init__(self, console: Console) -> None:
        self._console = console
        self._stream = sys.stderr
        # What the program prints appears above the bar, unless standard output goes to a file or a pipe.
        self._live = Live(console=console, auto_refresh=False, redirect_stdout=_is_terminal(sys.stdout))

    def _as_text(self, line: str) -> Text:
        return Text(encodable(line, self._stream), overflow="fold")

    def add(self, message: str) -> None:
        lines = [self._as_text(line) for line in indented_lines(message)]
        self._console.print(*lines, sep="\n", soft_wrap=True)

    def draw(self, picture: Picture) -> None:
        if not self._live.is_started:
            self._live.start()
            # Rich hides the cursor, and a process that is killed would leave it hidden.
            self._console.show_cursor()
        rows: list[RenderableType] = []
        if picture.status:
            free_width = self._console.width - len(picture.status) - 3
            bar = ProgressBar(total=picture.total_steps, completed=picture.steps, width=max(8, min(40, free_width)))
            bar_and_status = Table.grid(padding=(0, 2))
            bar_and_status.add_row(bar, self._as_text(picture.status))
            rows.append(bar_and_status)
        rows += [self._as_text(line) for line in picture.lines_below_bar]
        self._live.update(Group(*rows), refresh=True)

    def close(self) -> None:
        self._live.stop()


class NotebookCell(LinePanel):
    """A panel that updates one output of a cell. It needs no widgets, so any notebook shows it and saves it."""

    seconds = 0.5

    def __init__(self, ipython: Any) -> None:
        self._display = ipython.display.display
        self._output: Any = None
        self._messages: list[str] = []
        self._picture = Picture()

    def add(self, message: str) -> None:
        self._messages += indented_lines(message)
        self.draw(self._picture)

    def draw(self, picture: Picture) -> None:
        self._picture = picture
        above = "".join(f"{escaped(line)}\n" for line in self._messages)
        below = "\n".join(escaped(line) for line in [picture.status, *picture.lines_below_bar] if line)
        bar = f'<progress value="{picture.steps}" max="{picture.total_steps}"></progress> '
        page = f'<pre style="white-space: pre-wrap">{html.escape(above)}{bar}{html.escape(below)}</pre>'
        mime_bundle = {"text/plain": above + below, "text/html": page}
        if self._output:
            self._output.update(mime_bundle, raw=True)
        else:
            self._output = self._display(mime_bundle, raw=True, display_id=True)


def _is_terminal(stream: Any) -> bool:
    return hasattr(stream, "isatty") and stream.isatty()


def interactive_panel() -> LinePanel | None:
    """Return a panel for the user's notebook or terminal, or None if there is neither, as when output is piped."""
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        return NotebookCell(ipython)
    if not _is_terminal(sys.stderr):
        return None
    # What the program prints passes through this console, so text such as [/data] must not be read as markup.
    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    # Runs in several threads would draw over one another, so only the main thread gets a bar.
    in_main_thread = threading.current_thread() is threading.main_thread()
    return TerminalBar(console) if console.is_interactive and in_main_thread else LinePanel()
