"""Runs an FMU in a child process, so that its crashes, its leaks and its global variables affect nothing else."""

import os
import pickle
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tether.errors import SimulationFailed

# Many FMUs leak memory with each instance, so the process is replaced after this many episodes.
_EPISODES_PER_PROCESS = 250
# It is run as a script, which spares the child the time and the memory of importing Tether.
_SCRIPT = Path(__file__).with_name("fmu_instance.py")


class FmuProcess:
    """Each method returns the values of all the FMU's variables, and whether the FMU has ended the simulation.

    `settings` has new values for some variables, by their places among those values.
    """

    def __init__(self, path: Path, references: Sequence[Any], starts: Sequence[float], model_exchange: bool) -> None:
        self._path = path
        self._job = (str(path), references, starts, model_exchange)
        self._process: subprocess.Popen | None = None
        self._episodes = 0

    def start(self, settings: Mapping[int, float]) -> tuple[list[float], bool]:
        """Make a new instance. Resetting the old one would be quicker, but many FMUs do that wrongly."""
        if self._episodes == _EPISODES_PER_PROCESS:
            self.close()
        if self._process is None:
            self._launch()
        self._episodes += 1
        return self._request("while it was initialised", "start", settings)

    def advance(self, settings: Mapping[int, float], time: float, length: float) -> tuple[list[float], bool]:
        return self._request(f"in the step from time {time:g}", "advance", settings, time, length)

    def close(self) -> None:
        if self._process:
            self._stop()
        self._process = None
        self._episodes = 0

    def _launch(self) -> None:
        folder = tempfile.TemporaryDirectory(prefix="tether-fmu-", ignore_cleanup_errors=True)
        self._process = subprocess.Popen(
            [sys.executable, "-P", _SCRIPT],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=folder.name,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # so that Ctrl-C reaches only the parent
        )
        self._stop = weakref.finalize(self, _stop, self._process, folder)
        self._request("while it was opened", "open", *self._job)

    def _request(self, when: str, *message: Any) -> Any:
        process = self._process
        assert process and process.stdin and process.stdout
        is_healthy = False
        try:
            pickle.dump(message, process.stdin)
            process.stdin.flush()
            error, result = pickle.load(process.stdout)
            is_healthy = error is None
        except (EOFError, OSError, pickle.UnpicklingError):
            status = process.wait()
            error = f"it crashed, with {f'signal {-status}' if status < 0 else f'exit status {status}'}"
        finally:
            # After an error, the FMU's memory may be corrupt. After an interrupt, its reply may still be on the way.
            if not is_healthy:
                self.close()
        if error is not None:
            raise SimulationFailed(f"{self._path.name} failed {when}: {error}")
        return result


def _stop(process: subprocess.Popen, folder: tempfile.TemporaryDirectory) -> None:
    process.kill()
    process.communicate()
    folder.cleanup()
