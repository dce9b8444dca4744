"""Picks the command, and turns errors into messages and exit statuses."""

import functools
import importlib
import io
import re
import sys
import traceback
import warnings
from collections.abc import Sequence

import tether
from tether.cli import streams
from tether.envs import working_folder
from tether.errors import NotMet, RunFailed, TetherError, did_you_mean
from tether.runs.terminal import lines_of, print_notice, print_output

FAILED, BAD_INPUT, NOT_MET, INTERRUPTED = 1, 2, 3, 130

_COMMANDS = {
    "train": "Train a policy on an environment",
    "eval": "Play a policy or a controller, judge its limits, and compare it with another",
    "resume": "Carry on a run from its checkpoint, or extend it",
    "sweep": "Train over seeds and values of settings or limits, and compare them",
    "tune": "Search for better settings",
    "check": "Try an environment, and report its faults",
    "report": "Write a run's report as one HTML file",
    "compare": "Compare runs, grouping seeds of the same settings",
    "export": "Write a policy as C or as an ONNX model, with its evidence",
}
_OTHER_NAMES = {"evaluate": "eval", "continue": "resume"}
_HELP = f"""usage: tether COMMAND ...

{tether.__doc__.partition(". ")[0]}.

{chr(10).join(f"  {name:9}{job}" for name, job in _COMMANDS.items())}

  tether train CartPole-v1 --steps 100k --out runs/cartpole
  tether eval runs/cartpole

`tether COMMAND --help` lists a command's flags.
Exit status: 0 done, 1 the run failed, 2 bad input, 130 interrupted,
3 a limit is not shown to be met (from eval, or with --require-met),
or export refuses a policy that is violated or worse than its start."""


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:
        _take_over_process()
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if arguments is None:
        # A module of the user's that reads the command line must not find ours there.
        del sys.argv[1:]
    if command.lower() in ("-h", "--help", "help", "/?"):
        if not (rest and rest[0] in _COMMANDS):
            print_output(*lines_of(_HELP))
            return 0
        command, rest = rest[0], [*rest[1:], "--help"]
    if command in ("-V", "--version", "version"):
        print_output(tether.__version__)
        return 0
    try:
        with warnings.catch_warnings(), working_folder.kept():
            warnings.showwarning = functools.partial(_show_warning, set())
            return importlib.import_module(f"tether.cli.{_named(command, rest)}").main(rest)
    except TetherError as error:
        print_notice(f"error: {error}")
        return NOT_MET if isinstance(error, NotMet) else FAILED if isinstance(error, RunFailed) else BAD_INPUT
    except KeyboardInterrupt:
        print_notice("interrupted")
        return INTERRUPTED


def _named(word: str, rest: Sequence[str]) -> str:
    if (command := _OTHER_NAMES.get(word.lower(), word.lower())) in _COMMANDS:
        return command
    hint = did_you_mean(word, _COMMANDS)
    if later := [name for name in rest if name in _COMMANDS]:
        hint = f" The command comes first: tether {later[0]} {word} ..."
    elif re.search(r":|-v\d+$", word):
        hint = f" To train on it: tether train {word}."
    raise TetherError(f"there is no command {word!r}.{hint} See tether --help.")


def _show_warning(shown: set[str], message: Warning | str, *_: object, **__: object) -> None:
    """Once, though each copy of an environment may give it. Gymnasium colours its own."""
    if (text := re.sub(r"\x1b\[[\d;]*m", "", str(message))) not in shown:
        shown.add(text)
        print_notice(f"warning: {text}")


def _take_over_process() -> None:
    streams.whole_process = True
    sys.excepthook = lambda _, error, __: print_notice("".join(traceback.format_exception(error)).rstrip())
    # An environment's own prints must not fail on a narrow encoding either.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
