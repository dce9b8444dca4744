"""Starts a child process, and sends it a job with the parent's import path and registered Gymnasium environments."""

import contextlib
import pickle
import site
import socket
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import IO, Any

import cloudpickle
import gymnasium as gym

from tether.envs.source import sendable_spec


def start(module: str, shared_file: int, *numbers: int, env: Any = None) -> tuple[subprocess.Popen, socket.socket]:
    """Start a process that calls `main(socket_descriptor, shared_file, *numbers)` in the named module.

    The process is a fresh interpreter, because forking after JAX has run is unsafe, and `multiprocessing` would run the
    user's script again. It has a session of its own, so that Ctrl-C reaches only the parent.

    Args:
        module: The dotted name of the module.
        shared_file: The descriptor of an open file that the child inherits: a worker's shared memory, or the log of a
            training process.
        *numbers: Further arguments for `main`. A worker gets the start and the stop of its range of environments.
        env: The child's environment variables, if they differ from the parent's.

    Returns:
        The process, whose standard input is a pipe, and the parent's end of the socket.
    """
    parent_end, child_end = socket.socketpair()
    with child_end:
        descriptors = (child_end.fileno(), shared_file)
        arguments = ", ".join(str(number) for number in (*descriptors, *numbers))
        command = [sys.executable, "-P", "-c", f"from {module} import main; main({arguments})"]
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, pass_fds=descriptors, start_new_session=True, env=env
        )
    return process, parent_end


def describe_exit(returncode: int) -> str:
    return f"signal {-returncode}" if returncode < 0 else f"exit status {returncode}"


def pack_job(job: Any) -> bytes:
    """Pickle a job for a child. The import path and Gymnasium's registry come first, as unpickling needs them."""
    before_libraries, after_libraries = _project_path()
    return pickle.dumps((before_libraries, after_libraries, _pickled_env_specs())) + cloudpickle.dumps(job)


def unpack_job(stream: IO[bytes]) -> Any:
    """In the child, read what `pack_job` wrote: adopt the parent's import path and registry, and return the job."""
    before_libraries, after_libraries, pickled_specs = pickle.load(stream)
    sys.path[:] = dict.fromkeys([*before_libraries, *sys.path, *after_libraries])
    for pickled_spec in pickled_specs:
        with contextlib.suppress(Exception):
            spec = pickle.loads(pickled_spec)
            gym.registry[spec.id] = spec
    return pickle.load(stream)


def _project_path() -> tuple[list[str], list[str]]:
    """The entries of the import path that come before the first library folder, and those that come after it.

    The library folders are left out. A child on another machine has its own, which may be built for another Python.
    """
    before: list[str] = []
    after: list[str] = []
    library_folders = _library_folders()
    is_past_libraries = False
    for entry in sys.path:
        if Path(entry) in library_folders:
            is_past_libraries = True
        elif is_past_libraries:
            after.append(entry)
        else:
            before.append(entry)
    return before, after


def _library_folders() -> list[Path]:
    standard = Path(sysconfig.get_path("stdlib"))
    archive = standard.with_name(f"python{sys.version_info.major}{sys.version_info.minor}.zip")
    installed = [*site.getsitepackages(), site.getusersitepackages()]
    return [standard, archive, standard / "lib-dynload", *map(Path, installed)]


def _pickled_env_specs() -> list[bytes]:
    """Pickle each entry of Gymnasium's registry, except EnvPool's, Tether's own and any that cannot be pickled."""
    pickled_specs = []
    for spec in gym.registry.values():
        # The child registers Tether's environments itself, on import. Other libraries cannot be skipped like these
        # two, because a user may have registered one of their classes under a new name or with new arguments.
        if not str(spec.entry_point).startswith(("envpool.", "tether.")):
            with contextlib.suppress(Exception):
                pickled_specs.append(cloudpickle.dumps(sendable_spec(spec)))
    return pickled_specs
