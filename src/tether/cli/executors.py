"""Opens the Dask or Slurm executor that a study's `--executor` and `--slurm` flags ask for."""

import contextlib
from pathlib import Path
from typing import Any

from tether.cli.flags import parse_pairs
from tether.cli.parser import Parser
from tether.errors import TetherError, import_extra

_DEFAULT_SLURM_PARAMETERS = {"timeout_min": 24 * 60, "cpus_per_task": 1}
# A job whose time is up is requeued at most this many times, so that a job that never reaches a checkpoint still ends.
_MAX_REQUEUES = 20


def add_executor_flags(parser: Parser) -> None:
    parser.add_argument(
        "--executor", metavar="X", help="dask:ADDRESS of a scheduler, or slurm (default: this machine's cores)"
    )
    parser.add_argument(
        "--slurm", action="append", metavar="KEY=VALUE", help="A Slurm option for each job, as in partition=short"
    )


def open_executor(flags: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
    """Return a context manager that yields the executor. It yields None if the study is to use this machine's cores."""
    choice = flags.get("executor", "slurm" if "slurm" in flags else "")
    if not choice:
        return contextlib.nullcontext()
    if choice.lower() == "slurm":
        return contextlib.nullcontext(_slurm_executor(flags))
    scheme, _, address = choice.partition(":")
    if address and "slurm" not in flags:
        if scheme.lower() == "dask":
            return _dask_client(address)
        if scheme.lower() in ("tcp", "tls"):
            return _dask_client(choice)
    raise TetherError(f"--executor takes slurm, or dask:HOST:PORT without --slurm, not {choice!r:.60}.")


def _dask_client(address: str) -> Any:
    try:
        return import_extra("distributed", "dask").Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise TetherError(f"cannot reach a Dask scheduler at {address}: {error}") from error


def _slurm_executor(flags: dict[str, Any]) -> Any:
    submitit = import_extra("submitit", "slurm")
    # Slurm's logs go beside the study's folder, because that folder must be new or hold only the study.
    study_folder = flags.get("out", Path("runs/study")).expanduser().absolute()
    log_folder = study_folder.with_name(f"{study_folder.name}-slurm")
    given = parse_pairs("slurm", flags.get("slurm", ()))
    try:
        parameters: dict[str, Any] = dict(_DEFAULT_SLURM_PARAMETERS)
        for key, value in given.items():
            parameters[f"slurm_{key.replace('-', '_')}"] = int(value) if value.isdigit() else value
        executor = submitit.AutoExecutor(log_folder, cluster="slurm", slurm_max_num_timeout=_MAX_REQUEUES)
        executor.update_parameters(**parameters)
    except (RuntimeError, ValueError, NameError, AssertionError) as error:
        raise TetherError(f"Slurm cannot be used: {error!s:.600}") from error
    return executor
