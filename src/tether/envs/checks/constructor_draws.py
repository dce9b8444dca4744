"""Finds out whether a call, such as an environment's constructor, draws random numbers that no seed controls.

A draw from a generator that already exists shows as a change in its state. A new generator may be gone by the time
the call returns, so a profiler hook counts the seeds that the call requests from the operating system.
"""

import gc
import os
import random
import sys
import types
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from tether.envs.checks import contents
from tether.envs.seeds import restoring_global_generators, seed_global_generators

# What these modules draw is a name, and not a parameter of the plant.
_NAMING_MODULES = ("tempfile", "uuid", "multiprocessing.util")
# The last item of a `random.Random`'s state is an index into its Mersenne Twister. It has this value until first use.
_UNUSED_TWISTER_POSITION = 624
# NumPy takes 128 bits from the operating system, so a smaller seed than this was chosen by the user.
_MIN_SYSTEM_ENTROPY = 2**64


class Construction(NamedTuple):
    """A new environment, and the random draws that were made while it was constructed."""

    env: Any
    drew_unseeded: bool  # from a source that the operating system seeded
    advanced_states: list[Any]  # the final state of each generator that already existed and was drawn from


def draws_differ(first: Construction, second: Construction) -> bool:
    """Whether two constructions drew different numbers. A constructor that seeds its generator draws the same ones."""
    if second.drew_unseeded:
        return True
    return bool(second.advanced_states) and first.advanced_states != second.advanced_states


def existing_generators() -> list[Any]:
    """Return every generator in this process: the global ones, and those that a module, class or closure keeps."""
    return [value for value in gc.get_objects() if issubclass(type(value), contents.GENERATOR_TYPES)]


def draws_at_all(call: Callable[[], Any]) -> bool:
    """Whether the call draws from any generator other than one that it creates and seeds itself."""
    draws = record_draws(call, existing_generators(), seed=0, ignored_functions=())
    return draws.drew_unseeded or bool(draws.advanced_states)


def _restore_profiler(profiler: Any) -> None:
    """cProfile's profiler is not a function, so `sys.setprofile` cannot install it."""
    if hasattr(profiler, "enable"):
        profiler.enable()
    else:
        sys.setprofile(profiler)


def record_draws(
    make_env: Callable[[], Any],
    generators: list[Any],
    seed: int,
    ignored_functions: Collection[str] = ("reset", "<module>"),
) -> Construction:
    """Call `make_env`, and record its random draws.

    Args:
        make_env: The call to watch.
        generators: The existing generators from which it might draw.
        seed: The seed of the global generators during the call.
        ignored_functions: The names of the functions whose draws do not count. By default these are `reset`, whose
            draws the next reset replaces, and a module's top level, which runs only once.
    """
    previous_profiler = sys.getprofile()
    with restoring_global_generators():
        seed_global_generators(seed)
        profiler = _DrawProfiler(generators, ignored_functions)
        sys.setprofile(profiler.on_event)
        try:
            env = make_env()
        finally:
            _restore_profiler(previous_profiler)
        profiler.record_advanced_generators()
    # Discount each generator that was created without a seed but never drawn from, since it has set no parameter.
    unused_count = sum(_is_unseeded_and_unused(generator) for generator in contents.generators(env).values())
    return Construction(
        env=env,
        drew_unseeded=profiler.entropy_requests > unused_count,
        advanced_states=profiler.advanced_states,
    )


class _DrawProfiler:
    """A hook for `sys.setprofile` that counts requests for system entropy, and records which generators advance."""

    def __init__(self, generators: list[Any], ignored_functions: Collection[str]) -> None:
        self.entropy_requests = 0
        self.advanced_states: list[Any] = []
        self._generators = generators
        self._ignored_functions = ignored_functions
        self._baseline_states = self._current_states()
        # The frame of the ignored function that is running, if one is.
        self._ignored_frame: types.FrameType | None = None

    def on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        if self._ignored_frame is not None:
            if event == "return" and frame is self._ignored_frame:
                self._ignored_frame = None
                self._baseline_states = self._current_states()
        elif event == "c_call":
            # NumPy seeds a new generator through `os.urandom`. PyTorch's samplers keep a generator of their own.
            is_torch_sampler = getattr(argument, "__module__", None) == "torch" and "rand" in argument.__name__
            if argument is os.urandom or is_torch_sampler:
                self.entropy_requests += 1
        elif event == "call":
            if frame.f_code is random.Random.seed.__code__:
                # The seed is the parameter `a` of `Random.seed`.
                if frame.f_locals["a"] is None:
                    self.entropy_requests += 1
            elif frame.f_code.co_name in self._ignored_functions or frame.f_globals.get("__name__") in _NAMING_MODULES:
                self.record_advanced_generators()
                self._ignored_frame = frame

    def record_advanced_generators(self) -> None:
        for before, now in zip(self._baseline_states, self._current_states(), strict=True):
            if now != before:
                self.advanced_states.append(now)

    def _current_states(self) -> list[Any]:
        return [contents.state_of(generator) for generator in self._generators]


def _is_unseeded_and_unused(generator: Any) -> bool:
    if isinstance(generator, random.SystemRandom):
        return False
    if isinstance(generator, random.Random):
        _, twister_state, _ = generator.getstate()
        return twister_state[-1] == _UNUSED_TWISTER_POSITION
    is_legacy = isinstance(generator, np.random.RandomState)
    bit_generator = generator._bit_generator if is_legacy else generator.bit_generator
    entropy = getattr(bit_generator.seed_seq, "entropy", None)
    if not isinstance(entropy, int) or entropy < _MIN_SYSTEM_ENTROPY:
        return False
    fresh_bit_generator = type(bit_generator)(bit_generator.seed_seq)
    fresh_generator = type(generator)(fresh_bit_generator)
    return contents.state_of(fresh_generator) == contents.state_of(generator)
