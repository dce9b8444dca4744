"""What `sweep` and `tune` share, and `eval` in part: reading `--vary` and `--executor`, and showing the result."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tether import parsing
from tether.cli import train
from tether.cli.env_args import argument
from tether.cli.flags import Parser, pairs
from tether.cli.main import FAILED, INTERRUPTED
from tether.errors import TetherError, import_extra
from tether.runs.terminal import print_notice, print_output
from tether.studies import design
from tether.studies.study import PAGE, ExecutionOptions, Study

# A comma inside brackets or quotes parts no values.
_VALUE = re.compile(r"""(?:\[[^]]*]|\([^)]*\)|\{[^}]*}|'[^']*'|"[^"]*"|[^,])+""")
_SLURM = {"timeout_min": 24 * 60, "cpus_per_task": 1}
# A job whose time is up is requeued so many times. The cap ends one that never gets as far as a checkpoint.
_MOST_REQUEUES = 20


def varied(given: Iterable[str]) -> dict[str, list[str]]:
    """Semicolons part the values where there are any, which lets numbers have commas."""
    found = {}
    for key, text in pairs("vary", given).items():
        text = parsing.unquoted(text)
        text = text[1:-1] if re.fullmatch(r"\[[^][]*]", text) else text
        found[key] = [
            value.strip() for value in (text.split(";") if ";" in text else _VALUE.findall(text)) if value.strip()
        ]
        if not found[key]:
            raise TetherError(f"--vary {key} is given no values.")
        numbers = [value for value in found[key] if re.fullmatch(r"-?\d+", value)]
        if ";" not in text and (any(re.match(r"0\d", x) for x in numbers) or len(set(numbers)) < len(numbers)):
            raise TetherError(
                f"--vary {key}={text:.60} is ambiguous. Give each value once, and write numbers as 0.5 and 1000, "
                "or part them by semicolons."
            )
    return found


def run(
    command: str, description: str, arguments: Sequence[str], counts: dict[str, str], work: Callable[..., Study]
) -> int:
    """`counts` are the command's own flags for whole numbers, with their help."""

    def own_flags(parser: Parser) -> None:
        parser.usage = f"tether {command} ENV [--vary NAME=A,B,C] [--seeds N] [--out DIR] [any setting of train]"
        parser.add_argument("--out", type=Path, metavar="DIR", help="The study's folder (default: one under runs/)")
        parser.add_argument("--vary", action="append", metavar="NAME=A,B", help="The values of a setting to try")
        for name, text in counts.items():
            parser.add_argument(f"--{name}", metavar="N", help=text)
        parser.add_argument(
            "--executor", metavar="X", help="dask:ADDRESS of a scheduler, or slurm (default: the cores)"
        )
        parser.add_argument("--slurm", action="append", metavar="KEY=VALUE", help="For each job, as partition=short")

    table, own = train.asked(
        Parser(command, description), arguments, own_flags, ("vary", *counts, "executor", "slurm"), print_notice
    )
    vary = design.listed(varied(own.get("vary", ())))
    for key in [key for key in vary if key.startswith("env_args.")]:
        vary[key] = [argument(key.partition(".")[2], text, table.get("env")) for text in vary[key]]
    numbers = {name: _count(name, own[name]) for name in counts if name in own}
    with _executor(own) as executor:
        study = work(table, vary, how=ExecutionOptions(own.get("out"), executor, progress=True), **numbers)
    if study.interrupted:
        print_output(f"interrupted; saved in {study.folder}. The same command carries it on.")
        return INTERRUPTED
    print_output(*study.findings, f"the page is {study.folder / PAGE}")
    return FAILED if study.failures else 0


def _count(name: str, text: str) -> int:
    try:
        if re.search(r"\d[, ]+\d", text):
            raise ValueError
        return parsing.count(text)
    except (ValueError, ArithmeticError):
        raise TetherError(f"--{name} takes how many, as in --{name} 5, not {text!r:.60}.") from None


@contextlib.contextmanager
def _executor(flags: dict[str, Any]) -> Iterator[Any]:
    given = flags.get("executor", "slurm" if "slurm" in flags else "")
    kind, _, address = given.partition(":")
    if not given:
        yield None
    elif given.lower() == "slurm":
        yield _slurm(flags)
    elif address and kind.lower() in ("dask", "tcp", "tls") and "slurm" not in flags:
        address = address if kind.lower() == "dask" else given
        try:
            client = import_extra("distributed", "dask").Client(address, set_as_default=False)
        except (OSError, ValueError) as error:
            raise TetherError(f"cannot reach a Dask scheduler at {address}: {error}") from error
        with client:
            yield client
    else:
        raise TetherError(f"--executor takes slurm, or dask:HOST:PORT without --slurm, not {given!r:.60}.")


def _slurm(flags: dict[str, Any]) -> Any:
    """Its logs lie beside the study, whose own folder must be new or its own."""
    submitit, out = import_extra("submitit", "slurm"), flags.get("out", Path("runs/study")).expanduser().absolute()
    given = {f"slurm_{key.replace('-', '_')}": x for key, x in pairs("slurm", flags.get("slurm", ())).items()}
    try:
        executor = submitit.AutoExecutor(
            out.with_name(f"{out.name}-slurm"), cluster="slurm", slurm_max_num_timeout=_MOST_REQUEUES
        )
        executor.update_parameters(**_SLURM | {key: int(x) if x.isdigit() else x for key, x in given.items()})
    except (RuntimeError, ValueError, NameError, AssertionError) as error:
        raise TetherError(f"Slurm cannot be used: {error!s:.600}") from error
    return executor
