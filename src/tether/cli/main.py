"""Picks the command, and turns errors into messages and exit statuses."""

import importlib
import sys
import warnings
from collections.abc import Sequence

import tether
from tether.errors import RunFailed, TetherError, nearest

FAILED, BAD_INPUT, NOT_MET, INTERRUPTED = 1, 2, 3, 130

_COMMANDS = {
    "train": "Train a policy on an environment",
    "eval": "Play a saved policy, and judge its limits",
    "resume": "Carry on a run from its checkpoint, or extend it",
    "check": "Try an environment, and report its faults",
    "report": "Write a run's report as one HTML file",
    "compare": "Compare runs, grouping seeds of the same settings",
    "export": "Write a policy as an ONNX model",
}
_HELP = f"""usage: tether COMMAND ...

{tether.__doc__.partition(". ")[0]}.

{chr(10).join(f"  {name:9}{job}" for name, job in _COMMANDS.items())}

  tether train CartPole-v1 --steps 100k --out runs/cartpole
  tether eval runs/cartpole

`tether COMMAND --help` lists a command's flags.
Exit status: 0 done, 1 the run failed, 2 bad input, 3 a limit is not shown to be met (eval), 130 interrupted."""


def main(arguments: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help", "help", "--version"):
        print(tether.__version__ if command == "--version" else _HELP)
        return 0
    try:
        if command not in _COMMANDS:
            raise TetherError(f"there is no command {command!r}.{nearest(command, _COMMANDS)} See tether --help.")
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            return importlib.import_module(f"tether.cli.{command}").main(rest)
    except TetherError as error:
        print(f"error: {error}", file=sys.stderr)
        return FAILED if isinstance(error, RunFailed) else BAD_INPUT
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return INTERRUPTED
