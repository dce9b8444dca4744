"""The script of an `FmuProcess`: it drives instances of one FMU through FMPy, and imports nothing of Tether's.

Each request on standard input is a pickle of a method's name and its arguments. Each reply is a pickle of an error's
message, or None, and the result.
"""

import collections
import contextlib
import ctypes
import os
import pickle
import shutil
import sys
import threading
import time
import types
from collections.abc import Mapping, Sequence
from typing import Any

import fmpy
from fmpy import fmi2
from fmpy.fmi1 import FMICallException
from fmpy.simulation import instantiate_fmu

# For model exchange, the solver's relative tolerance. The absolute one is this times each state's nominal value.
_TOLERANCE = 1e-8
_MAX_SOLVER_STEPS = 100_000
# A step with more events than this would never end, as when a switch chatters.
_MAX_EVENTS = 10_000
_FLOAT_TYPES = ("Real", "Float32", "Float64")
# An error's message quotes this many of the FMU's latest log messages.
_QUOTED_MESSAGES = 3


class Instance:
    """The current instance of the FMU. Its variables are one flat list of numbers, which `references` describes."""

    def __init__(self) -> None:
        self.log: collections.deque[str] = collections.deque(maxlen=_QUOTED_MESSAGES)
        self._fmu: Any = None

    def open(
        self, path: str, references: Sequence[tuple[str, int, int]], starts: Sequence[float], model_exchange: bool
    ) -> None:
        self._description = fmpy.read_model_description(path, validate=False)
        self._folder = fmpy.extract(path, os.path.abspath("fmu"))
        self._model_exchange = model_exchange
        self._is_fmi2 = self._description.fmiVersion.startswith("2")
        self._starts = starts
        # For each number, its variable's type, its value reference, and the places of all that variable's numbers.
        self._owners: list[tuple[str, int, range]] = []
        self._references_by_type = collections.defaultdict(list)
        self._places_by_type: dict[str, list[int]] = collections.defaultdict(list)
        for kind, reference, size in references:
            if kind == "Enumeration":
                kind = "Integer" if self._is_fmi2 else "Int64"
            places = range(len(self._owners), len(self._owners) + size)
            self._owners += [(kind, reference, places)] * size
            self._references_by_type[kind].append(reference)
            self._places_by_type[kind] += places

    def start(self, settings: Mapping[int, float]) -> tuple[list[float], bool]:
        if self._fmu:
            self._fmu.terminate()
            self._fmu.freeInstance()
        self.log.clear()
        fmu = self._fmu = instantiate_fmu(
            self._folder,
            self._description,
            "ModelExchange" if self._model_exchange else "CoSimulation",
            logger=lambda *arguments: self.log.append(arguments[-1].decode(errors="replace")),
        )
        self._values = list(self._starts)
        self._has_ended = False
        self._set(settings)
        if self._is_fmi2:
            fmu.setupExperiment(startTime=0.0)
        fmu.enterInitializationMode()
        fmu.exitInitializationMode()
        if self._model_exchange:
            self._finish_event()
            self._solver = self._new_solver()
        return self._read()

    def advance(self, settings: Mapping[int, float], start: float, length: float) -> tuple[list[float], bool]:
        if self._model_exchange:
            self._integrate(settings, start, start + length)
            return self._read()
        self._set(settings)
        try:
            result = self._fmu.doStep(start, length)
        except FMICallException as error:
            # In FMI 2, this is how a model says that it has come to its end.
            is_discarded = self._is_fmi2 and error.status == fmi2.fmi2Discard
            with contextlib.suppress(FMICallException):
                self._has_ended = is_discarded and self._fmu.getBooleanStatus(fmi2.fmi2Terminated)
            if not self._has_ended:
                raise
        else:
            if not self._is_fmi2:
                _, self._has_ended, _, _ = result
        return self._read()

    def _set(self, settings: Mapping[int, float]) -> None:
        for place, value in settings.items():
            self._values[place] = value
        for kind, reference, places in dict.fromkeys(self._owners[place] for place in settings):
            values = [self._values[place] if kind in _FLOAT_TYPES else round(self._values[place]) for place in places]
            getattr(self._fmu, f"set{kind}")([reference], values)

    def _read(self) -> tuple[list[float], bool]:
        for kind, references in self._references_by_type.items():
            places = self._places_by_type[kind]
            get = getattr(self._fmu, f"get{kind}")
            values = get(references) if self._is_fmi2 else get(references, len(places))
            for place, value in zip(places, values, strict=True):
                self._values[place] = float(value)
        return self._values, bool(self._has_ended)

    def _new_solver(self) -> Any:
        from fmpy.sundials import CVodeSolver, libraries

        self._set_stop_time = libraries.sundials_cvode.CVodeSetStopTime
        fmu = self._fmu
        self._callback_error: Exception | None = None

        def get_derivatives(*arguments: Any) -> None:
            # The solver calls this from C, which would print an exception and carry on with stale numbers.
            try:
                (fmu.getDerivatives if self._is_fmi2 else fmu.getContinuousStateDerivatives)(*arguments)
            except FMICallException as error:
                self._callback_error = error

        return CVodeSolver(
            nx=self._description.numberOfContinuousStates,
            nz=self._description.numberOfEventIndicators,
            get_x=fmu.getContinuousStates,
            set_x=fmu.setContinuousStates,
            get_dx=get_derivatives,
            get_z=fmu.getEventIndicators,
            get_nominals=fmu.getNominalsOfContinuousStates,
            set_time=fmu.setTime,
            input=types.SimpleNamespace(apply=lambda time: None),
            startTime=0.0,
            relativeTolerance=_TOLERANCE,
            maxNumSteps=_MAX_SOLVER_STEPS,
        )

    def _integrate(self, settings: Mapping[int, float], now: float, end: float) -> None:
        """A change of the inputs is an event, and so is whatever the model itself signals."""
        fmu = self._fmu
        rounding = 1e-9 * (end - now) + 1e-14 * end
        for _ in range(_MAX_EVENTS):
            fmu.enterEventMode()
            self._set(settings)
            self._finish_event()
            if self._has_ended or end - now <= rounding:
                return
            self._solver.reset(now)
            stop = min(end, self._next_event_time)
            has_event = False
            if stop - now > rounding:
                # Otherwise the solver would try the model beyond this time, with inputs that no longer hold there.
                self._set_stop_time(ctypes.c_void_p(self._solver.cvode_mem), ctypes.c_double(stop))
                _, roots, stop = self._solver.step(now, stop)
                has_event = roots.any()
            if self._callback_error:
                raise self._callback_error
            now = stop
            fmu.setTime(now)
            wants_event, self._has_ended = fmu.completedIntegratorStep()
            if self._has_ended or not (has_event or wants_event or self._next_event_time <= now + rounding):
                return
        raise RuntimeError(f"it had over {_MAX_EVENTS:,} events")

    def _finish_event(self) -> None:
        update = self._fmu.newDiscreteStates if self._is_fmi2 else self._fmu.updateDiscreteStates
        needs_update = True
        while needs_update and not self._has_ended:
            needs_update, self._has_ended, _, _, has_next_event, next_event_time = update()
            self._next_event_time = next_event_time if has_next_event else float("inf")
        if not self._has_ended:
            self._fmu.enterContinuousTimeMode()


def _exit_with_parent(parent: int, folder: str) -> None:
    """A parent that was killed cannot end this process, and a step of the FMU may never return."""
    while os.getppid() == parent:
        time.sleep(0.5)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def main() -> None:
    # Whatever the FMU prints goes to standard error, so that it cannot corrupt the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    watcher = threading.Thread(target=_exit_with_parent, args=(os.getppid(), os.getcwd()))
    watcher.start()
    instance = Instance()
    # At the end of the input, the parent has died, and the watcher ends this process.
    with contextlib.suppress(EOFError):
        while True:
            method, *arguments = pickle.load(sys.stdin.buffer)
            reply: tuple[str | None, Any]
            try:
                reply = None, getattr(instance, method)(*arguments)
            except Exception as error:
                reply = " ".join([str(error), *instance.log]), None
            pickle.dump(reply, replies)
            replies.flush()


if __name__ == "__main__":
    main()
