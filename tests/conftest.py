"""Settings for the whole suite, made before JAX is imported."""

import gc
import os
import tempfile
from importlib.metadata import version
from pathlib import Path

import pytest

# Tests compile much and run little, so the compiler need not optimise.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
if version("jaxlib").startswith("0.10."):
    # Its older emitters compile three times as fast. Later versions have only the new.
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("TETHER_CACHE", os.path.join(tempfile.gettempdir(), f"tether-tests-{os.getuid()}"))
os.environ.update(SDL_VIDEODRIVER="dummy", SDL_AUDIODRIVER="dummy", OPENBLAS_NUM_THREADS="1")
# Setting up its logging closes every other handler's stream, and one of those is pytest's.
os.environ["SUBMITIT_LOG_LEVEL"] = "NOCONFIG"


@pytest.fixture
def tether_command(capsys):
    """Runs the command in this process, and gives its status, output and error output."""
    from tether.cli.main import main

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture(autouse=True, scope="module")
def release_compiled_code():
    """JAX keeps each program that it compiles mapped in memory, and Linux aborts a process at 65,530 mappings."""
    yield
    mappings = Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > 25_000:
        import jax

        jax.clear_caches()
        gc.collect()
