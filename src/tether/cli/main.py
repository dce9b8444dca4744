"""Runs the subcommand that the user named, and turns errors into messages and exit statuses."""

import functools
import importlib
import io
import re
import sys
import traceback
import warnings
from collections.abc import Sequence

import tether
from tether.cli import exit_status, streams
from tether.envs import working_folder
from tether.errors import NotMet, RunFailed, TetherError, did_you_mean
from tether.runs.terminal import print_notice, print_output, split_lines, without_colours

_COMMANDS = {
    "train": "Train a policy on an environment",
    "eval": "Play a policy or a controller, test its limits, and compare it with another",
    "resume": "Continue a run from its checkpoint, or extend it",
    "sweep": "Train over seeds and values of settings or limits, and compare them",
    "tune": "Search for better settings",
    "check": "Try an environment, and report its faults",
    "report": "Write a run's report as one HTML file",
    "compare": "Compare runs, grouping seeds of the same settings",
    "export": "Write a policy as C or as an ONNX model, with its evidence",
}
_COMMAND_ALIASES = {"evaluate": "eval", "continue": "resume"}
_COMMAND_LIST = "\n".join(f"  {name:9}{description}" for name, description in _COMMANDS.items())
_HELP = f"""usage: tether COMMAND ...

Reinforcement learning that stays inside the limits you state.

{_COMMAND_LIST}

  tether train CartPole-v1 --steps 100k --out runs/cartpole
  tether eval runs/cartpole

`tether COMMAND --help` lists a command's flags.
Exit status: 0 done, 1 the run failed, 2 bad input, 130 interrupted,
3 a limit is not shown to be met (from eval, or with --require-met),
or export refuses a policy that is violated or worse than its start."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Without `arguments`, this process is itself the `tether` command."""
    if arguments is None:
        arguments = _take_over_process()
    command, *rest = arguments or ["--help"]
    if command.lower() in ("-h", "--help", "help", "/?"):
        if not rest or rest[0] not in _COMMANDS:
            print_output(*split_lines(_HELP))
            return exit_status.SUCCESS
        # `tether help train` is `tether train --help`.
        command = rest.pop(0)
        rest.append("--help")
    if command in ("-V", "--version", "version"):
        print_output(tether.__version__)
        return exit_status.SUCCESS

    try:
        with warnings.catch_warnings(), working_folder.restoring():
            warnings.showwarning = functools.partial(_show_warning_once, set())
            # A command is imported only when it runs, so that `tether --help` does not import JAX.
            module = importlib.import_module(f"tether.cli.{_command_name(command, rest)}")
            return module.main(rest)
    except TetherError as error:
        print_notice(f"error: {error}")
        return _exit_status_of(error)
    except KeyboardInterrupt:
        print_notice("interrupted")
        return exit_status.INTERRUPTED


def _take_over_process() -> list[str]:
    """Make the process-wide settings that suit a command, and return the command line's arguments."""
    streams.process_is_command = True
    sys.excepthook = lambda _, error, __: print_notice("".join(traceback.format_exception(error)).rstrip())
    # What an environment prints must not fail on a narrow encoding either.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = sys.argv[1:]
    # The user's environment may parse the command line when it is imported, and must not find Tether's flags there.
    del sys.argv[1:]
    return arguments


def _command_name(word: str, rest: Sequence[str]) -> str:
    """Return the command that `word` names, or raise an error that guesses what the user meant."""
    command = _COMMAND_ALIASES.get(word.lower(), word.lower())
    if command in _COMMANDS:
        return command
    later_commands = [name for name in rest if name in _COMMANDS]
    looks_like_environment = re.search(r":|-v\d+$", word)
    if later_commands:
        hint = f" The command comes first: tether {later_commands[0]} {word} ..."
    elif looks_like_environment:
        hint = f" To train on it: tether train {word}."
    else:
        hint = did_you_mean(word, _COMMANDS)
    raise TetherError(f"there is no command {word!r}.{hint} See tether --help.")


def _exit_status_of(error: TetherError) -> int:
    if isinstance(error, NotMet):
        return exit_status.NOT_MET
    if isinstance(error, RunFailed):
        return exit_status.FAILED
    return exit_status.BAD_INPUT


def _show_warning_once(already_shown: set[str], message: Warning | str, *_: object, **__: object) -> None:
    """Print a warning only the first time, because each of the parallel environments may give the same one."""
    # Gymnasium colours its warnings.
    text = without_colours(str(message))
    if text not in already_shown:
        already_shown.add(text)
        print_notice(f"warning: {text}")
