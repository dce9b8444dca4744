"""The errors that users see, and the phrases they share."""

import contextlib
import difflib
import traceback
from collections.abc import Iterable, Iterator
from importlib import import_module
from pathlib import Path
from types import ModuleType


class TetherError(Exception):
    """Something the user can mend. The message names the cause and the cure."""


class RunFailed(TetherError):
    """The input was acceptable, but the run could not go on."""


class NotMet(TetherError):
    """A limit is not shown to be met, and the caller required that it be."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """' Did you mean ...?', or nothing when no known name is close."""
    spelled = {word.lower(): word for word in known}
    close = difflib.get_close_matches(name.lower(), spelled, n=1)
    return f" Did you mean {spelled[close[0]]}?" if close else ""


def install_hint(extra: str) -> str:
    return f'Install it from Tether\'s folder with: pip install ".[{extra}]" (the extra is tether-rl[{extra}]).'


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise TetherError(f"this needs {module}, which cannot be imported ({error}). {install_hint(extra)}") from error


def is_tether_code(frame: traceback.FrameSummary) -> bool:
    return Path(__file__).parent in Path(frame.filename).parents


def user_code_error(where: str, error: BaseException, cure: str = "") -> TetherError:
    """An exception from the user's own code, with their frames and none of ours."""
    if isinstance(error, TetherError):
        return RunFailed(f"{where}: {error}")
    trace = traceback.TracebackException.from_exception(error)
    trace.stack[:] = [frame for frame in trace.stack if not is_tether_code(frame)]
    return RunFailed(f"{where}: {type(error).__name__}: {error}\n\n{''.join(trace.format()).rstrip()}{cure}")


@contextlib.contextmanager
def in_user_code(where: str) -> Iterator[None]:
    """Our own refusals pass as they are."""
    try:
        yield
    except TetherError:
        raise
    except Exception as error:
        raise user_code_error(where, error) from error
