"""Compiles a function once, with Tether's numerics and cache, and leaves JAX's global settings as they were."""

import contextlib
import functools
import os
import re
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

from tether import phases
from tether.errors import TetherError

_MAX_CACHE_BYTES = 2**30
# How JAX names an entry of its cache, and how it says that it cannot read one.
_ENTRY = re.compile(r"(.+)-[0-9a-f]{64}-cache")
_UNREADABLE = "Error reading persistent compilation cache entry for '(.*?)'"


@contextlib.contextmanager
def numerics(double_precision: bool = False) -> Iterator[None]:
    """Compute in full float32. A GPU's default products keep ten bits, too few for conjugate gradient or a small KL."""
    with jax.enable_x64(double_precision), jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        yield


def host_device() -> Any:
    """The CPU, or the default device where JAX_PLATFORMS leaves the CPU out."""
    try:
        default = jax.local_devices()[0]
    except (RuntimeError, AssertionError) as error:
        raise TetherError(
            f"JAX cannot start with JAX_PLATFORMS={jax.config.values['jax_platforms'] or ''} ({error!r:.300}). "
            "Set it to cpu, or with an NVIDIA card install the extra tether-rl[cuda]."
        ) from error
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return default


@phases.during("compiling")
def cached(build: Callable[[], Any]) -> Any:
    """Call `build` with JAX's persistent cache in Tether's folder, unless the user has given JAX a cache."""
    if jax.config.values["jax_compilation_cache_dir"]:
        return build()
    folder = Path(os.environ.get("TETHER_CACHE") or platformdirs.user_cache_dir("tether"))
    max_size = jax.config.values["jax_compilation_cache_max_size"]
    try:
        with _cache_in(folder), warnings.catch_warnings():
            warnings.filterwarnings("error", _UNREADABLE)
            return build()
    except UserWarning as warning:
        unreadable = re.match(_UNREADABLE, str(warning))
        if not unreadable:
            raise
        # Remove all that function's entries and retry. JAX neither replaces a damaged entry nor says which it was.
        _prune(folder, 0, unreadable[1])
        with _cache_in(folder):
            return build()
    finally:
        _prune(folder, _MAX_CACHE_BYTES if max_size < 0 else max_size)


def _prune(folder: Path, max_bytes: int, function: str = "") -> None:
    """Remove the least recently used entries, of one `function` if it is given, until the rest fit in `max_bytes`.

    JAX's own size limit is not used, because it fails on any entry that was written without a limit.
    """
    with contextlib.suppress(OSError):
        names = [name for name in os.listdir(folder) if name.startswith(function) and _ENTRY.fullmatch(name)]
        stats = {name: os.stat(os.path.join(folder, name)) for name in names}
        total_bytes = 0
        for name in sorted(names, key=lambda name: max(stats[name].st_atime, stats[name].st_mtime), reverse=True):
            total_bytes += max(1, stats[name].st_size)
            if total_bytes > max_bytes:
                (folder / name).unlink(missing_ok=True)


@contextlib.contextmanager
def _cache_in(folder: Path) -> Iterator[None]:
    ours = {
        "jax_compilation_cache_dir": str(folder),
        "jax_compilation_cache_max_size": -1,
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    theirs = {name: jax.config.values[name] for name in ours}

    def switch(options: dict[str, Any]) -> None:
        for name, value in options.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    switch(ours)
    try:
        yield
    finally:
        switch(theirs)


def compile_together(*calls: Callable[[], Any]) -> None:
    """Make the first call of each of some `Compiled` functions, on a thread for each."""
    with ThreadPoolExecutor(len(calls)) as threads:
        cached(lambda: list(threads.map(lambda call: call(), calls)))


@functools.cache
def _quick_options() -> dict[str, Any] | None:
    """XLA's older code generator, if this release still has it."""
    options: dict[str, Any] = {"xla_cpu_use_fusion_emitters": False}
    try:
        jax.jit(lambda: None).lower().compile(options)
    except jax.errors.JaxRuntimeError:
        return None
    return options


class Compiled:
    """A function that is compiled at its first call. Other shapes later are an error, not a recompilation."""

    def __init__(
        self,
        function: Callable[..., Any],
        double_precision: bool = False,
        compiles_quickly: bool = False,
        **jit_options: Any,
    ) -> None:
        """With `double_precision`, it must also be called with JAX's 64-bit types enabled.

        `compiles_quickly` suits a long function of small arrays on the CPU, which then compiles in half the time.
        """
        self._double_precision = double_precision
        self._compiler_options = _quick_options() if compiles_quickly else None
        self._jitted = jax.jit(function, **jit_options)
        self._executable: Any = None

    def prepare(self, *arguments: Any) -> Any:
        """Compile it now, and give JAX's executable. The arguments may be `jax.ShapeDtypeStruct`s."""
        with numerics(self._double_precision):
            self._executable = cached(lambda: self._jitted.lower(*arguments).compile(self._compiler_options))
        return self._executable

    def __call__(self, *arguments: Any) -> Any:
        return (self._executable or self.prepare(*arguments))(*arguments)
