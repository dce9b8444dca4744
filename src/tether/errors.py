"""The exceptions that users see, and functions that build the common parts of their messages."""

import contextlib
import difflib
import traceback
from collections.abc import Iterable, Iterator
from importlib import import_module
from pathlib import Path
from types import ModuleType


class TetherError(Exception):
    """A problem that the user can fix, such as an invalid setting, a faulty environment or a damaged file.

    The message names the cause and says what to do. If an environment or a controller raised an exception of its own,
    the message includes that traceback. The `tether` command prints the message after "error:".
    """


class RunFailed(TetherError):
    """The input was valid, but the run could not continue."""


class SimulationFailed(RunFailed):
    """A plant's simulation could not finish its episode."""


class NotMet(TetherError):
    """The caller required every limit to be met, and at least one is not shown to be."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean X?" for the known name that is closest to `name`, or "" if none is close."""
    by_lower_case = {known_name.lower(): known_name for known_name in known}
    matches = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[matches[0]]}?" if matches else ""


def counted(count: int, noun: str) -> str:
    """A count with its noun, as in `1 seed` or `1,200 episodes`."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def install_hint(extra: str) -> str:
    return f'Install it from Tether\'s folder with: pip install ".[{extra}]" (the extra is tether-rl[{extra}]).'


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise an error that names the package extra that provides it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise TetherError(f"this needs {module}, which cannot be imported ({error}). {install_hint(extra)}") from error


def is_tether_code(frame: traceback.FrameSummary) -> bool:
    return Path(__file__).parent in Path(frame.filename).parents


def user_code_error(where: str, error: BaseException, advice: str = "") -> TetherError:
    """Wrap an exception from the user's code. The message has its traceback, without Tether's own frames."""
    if isinstance(error, TetherError):
        return RunFailed(f"{where}: {error}")
    trace = traceback.TracebackException.from_exception(error)
    trace.stack[:] = [frame for frame in trace.stack if not is_tether_code(frame)]
    traceback_text = "".join(trace.format()).rstrip()
    return RunFailed(f"{where}: {type(error).__name__}: {error}\n\n{traceback_text}{advice}")


@contextlib.contextmanager
def in_user_code(where: str) -> Iterator[None]:
    try:
        yield
    except TetherError:
        raise
    except Exception as error:
        raise user_code_error(where, error) from error
