"""Compiles a function once, with Tether's numerics and cache, and leaves JAX's global settings as they were."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache


@contextlib.contextmanager
def numerics() -> Iterator[None]:
    """Full float32. A GPU's default products keep ten bits, which spoils conjugate gradient and small KL values."""
    with jax.enable_x64(False), jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        yield


def host_device() -> Any:
    return jax.local_devices(backend="cpu")[0]


@contextlib.contextmanager
def _cache() -> Iterator[None]:
    if jax.config.values["jax_compilation_cache_dir"]:
        yield
        return
    ours = {
        "jax_compilation_cache_dir": os.environ.get("TETHER_CACHE") or platformdirs.user_cache_dir("tether"),
        "jax_persistent_cache_min_compile_time_secs": 0.1,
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


class Compiled:
    """A function compiled at its first call. Other shapes later are an error, never a silent recompilation."""

    def __init__(self, function: Callable[..., Any], **jit_options: Any) -> None:
        self._jitted = jax.jit(function, **jit_options)
        self._executable: Any = None

    def prepare(self, *arguments: Any) -> Any:
        """Compiles it now, for arguments that may be only described, and gives JAX's executable."""
        with numerics(), _cache():
            self._executable = self._jitted.lower(*arguments).compile()
        return self._executable

    def __call__(self, *arguments: Any) -> Any:
        return (self._executable or self.prepare(*arguments))(*arguments)
