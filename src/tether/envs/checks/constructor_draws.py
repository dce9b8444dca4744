"""Finds out whether a call, such as an environment's constructor, draws random numbers that no seed controls."""

import gc
import os
import random
import sys
import types
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from tether.envs.checks import contents
from tether.envs.seeds import global_generators_kept, seed_global_generators

# What these modules draw is a name, and not a parameter of the plant.
_NAMING_MODULES = "tempfile", "uuid", "multiprocessing.util"
# The Mersenne Twister of `random` stands at this position until it is first used.
_UNUSED_POSITION = 624


class Construction(NamedTuple):
    """`unseeded` is whether it drew from a source that the operating system seeded.

    `used` holds the final state of each generator that existed before and that it drew from.
    """

    env: Any
    unseeded: bool
    used: list[Any]


def draws_differ(first: Construction, second: Construction) -> bool:
    """A constructor that seeds a generator itself draws the same numbers each time, which does no harm."""
    return second.unseeded or (bool(second.used) and first.used != second.used)


def existing_generators() -> list[Any]:
    """Every generator in this process: the global ones, and those that a module, a class or a closure keeps."""
    return [value for value in gc.get_objects() if issubclass(type(value), contents.GENERATORS)]


def draws_at_all(call: Callable[[], Any]) -> bool:
    """Whether it draws from any generator but one that it seeds itself."""
    found = watched(call, existing_generators(), seed=0, ignored=())
    return found.unseeded or bool(found.used)


def watched(
    make: Callable[[], Any], generators: list[Any], seed: int, ignored: Collection[str] = ("reset", "<module>")
) -> Construction:
    """Calls `make`, with the global generators at that seed.

    Draws within the `ignored` functions do not count. The next reset repeats those of `reset`, and an import is run
    only once.
    """
    previous_profiler = sys.getprofile()
    with global_generators_kept():
        seed_global_generators(seed)
        profiler = _Profiler(generators, ignored)
        sys.setprofile(profiler.on_event)
        try:
            env = make()
        finally:
            sys.setprofile(previous_profiler)
        profiler.note_used_generators()
    unused = sum(map(_is_unseeded_and_unused, contents.generators(env).values()))
    return Construction(env, profiler.entropy_requests > unused, profiler.used)


class _Profiler:
    """Counts the seeds that are asked of the operating system, and notes which generators advance."""

    def __init__(self, generators: list[Any], ignored: Collection[str]) -> None:
        self._ignored = ignored
        self.entropy_requests = 0
        self.used: list[Any] = []
        self._generators = generators
        self._states = self._current_states()
        self._ignored_frame: types.FrameType | None = None

    def on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if self._ignored_frame is not None:
            if event == "return" and frame is self._ignored_frame:
                self._ignored_frame = None
                self._states = self._current_states()
        elif event == "c_call":
            # NumPy seeds a new generator through `os.urandom`. PyTorch's samplers keep a generator of their own.
            from_torch = getattr(argument, "__module__", None) == "torch" and "rand" in argument.__name__
            self.entropy_requests += argument is os.urandom or from_torch
        elif event == "call":
            if frame.f_code is random.Random.seed.__code__:
                self.entropy_requests += frame.f_locals["a"] is None
            elif frame.f_code.co_name in self._ignored or frame.f_globals.get("__name__") in _NAMING_MODULES:
                self.note_used_generators()
                self._ignored_frame = frame

    def note_used_generators(self) -> None:
        self.used += [now for before, now in zip(self._states, self._current_states(), strict=True) if now != before]

    def _current_states(self) -> list[Any]:
        return [contents.state_of(generator) for generator in self._generators]


def _is_unseeded_and_unused(generator: Any) -> bool:
    if isinstance(generator, random.Random):
        return not isinstance(generator, random.SystemRandom) and generator.getstate()[1][-1] == _UNUSED_POSITION
    bits: Any = generator.bit_generator if isinstance(generator, np.random.Generator) else generator._bit_generator
    entropy = getattr(bits.seed_seq, "entropy", None)
    if not isinstance(entropy, int) or entropy < 2**64:
        return False
    return contents.state_of(type(generator)(type(bits)(bits.seed_seq))) == contents.state_of(generator)
