"""Cores and memory under containers and schedulers, and JAX's cache and platforms."""

import os
import subprocess
import sys
import textwrap
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

from tether import machine
from tether.compiling import Compiled
from tether.machine import CpuAllowance

V2 = "30 24 0:26 / {}/all rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = (
    "31 24 0:27 {root} {{0}}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "32 24 0:28 {root} {{0}}/memory rw - cgroup cgroup rw,memory"
)
QUOTA_V1 = {"cpu/cpu.cfs_quota_us": 150_000, "cpu/cpu.cfs_period_us": 50_000}
TREES = {
    "a container": ("0::/", V2, {"all/cpu.max": "250000 100000", "all/memory.max": 10**8}, 3, 10**8),
    "a throttled service": ("0::/a", V2, {"all/a/memory.high": 10**8, "all/a/memory.max": 10**9}, 64, 10**8),
    "no limits": ("0::/a", V2, {"all/a/cpu.max": "max 100000", "all/a/memory.max": "max"}, 64, None),
    "a job above its task": (
        "0::/job/step/task",
        V2,
        {"all/job/memory.max": 10**8, "all/job/step/memory.max": 10**9, "all/job/step/task/memory.max": "max"}
        | {"all/job/cpu.max": "50000 100000", "all/other/memory.max": 1},
        1,
        10**8,
    ),
    "a container on version 1": (
        "4:memory:/docker/a\n3:cpuset:/x\n2:cpu,cpuacct:/docker/a\n0::/",
        V1.format(root="/docker/a"),
        {**QUOTA_V1, "memory/memory.limit_in_bytes": 10**8},
        3,
        10**8,
    ),
    "a job on version 1": (
        "4:memory:/job/step\n2:cpu,cpuacct:/",
        V1.format(root="/"),
        {**QUOTA_V1, "cpu/cpu.cfs_quota_us": -1, "memory/job/memory.limit_in_bytes": 10**8}
        | {"memory/job/step/memory.limit_in_bytes": 2**63 - 4096},
        64,
        10**8,
    ),
    "no cgroups": ("", "", {}, 64, None),
}


@pytest.mark.parametrize("tree", TREES)
def test_the_tightest_limit_of_any_cgroup_above_the_process_holds(tree, tmp_path, monkeypatch):
    groups, mounts, files, cores, memory = TREES[tree]
    for name, content in {"cgroup": groups, "mountinfo": mounts.format(tmp_path), **files}.items():
        if content:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(machine, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    assert (machine.usable_cores(), machine.machine_bytes()) == (cores, memory or psutil.virtual_memory().total)


def test_only_what_processes_have_in_common_is_divided():
    def shares(*claims):
        claims = [CpuAllowance(host, list(cores), quotas) for host, cores, quotas in claims]
        return [claim.share(claims) for claim in claims]

    assert shares(("a", range(4), {}), ("a", range(4, 8), {})) == [4, 4]
    assert shares(*[("a", range(9), {})] * 3, ("b", range(9), {})) == [3, 3, 3, 9]
    assert shares(*[("a", range(64), {"job": 6})] * 2) == [3, 3]
    assert shares(("a", range(64), {"one": 6}), ("a", range(64), {"two": 4})) == [6, 4]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache that takes everything, however quickly it compiles."""
    update = jax.config.update
    monkeypatch.setattr(jax.config, "update", lambda name, x: update(name, 0 if x == 0.1 and "secs" in name else x))
    monkeypatch.setenv("TETHER_CACHE", str(tmp_path))
    return tmp_path


def tripled():
    return Compiled(lambda x: 3 * jnp.abs(x))(np.float32(2))


@pytest.mark.parametrize("kept", [0, 100])
def test_a_cut_entry_of_the_cache_is_replaced_without_a_word(kept, cache):
    tripled()
    (entry,) = cache.iterdir()
    entry.write_bytes(entry.read_bytes()[:kept])
    with warnings.catch_warnings(action="error"):
        assert tripled() == 6
    assert entry.stat().st_size > 100


def test_the_cache_sheds_its_oldest_entries_and_nothing_else(cache):
    old, recent, notes = cache / f"jit_a-{'0' * 64}-cache", cache / f"jit_b-{'1' * 64}-cache", cache / "notes-cache"
    for file, time in (notes, 1), (old, 2), (recent, 3):
        with file.open("wb") as sparse:
            sparse.truncate(600_000_000)
        os.utime(file, (time, time))
    tripled()
    assert (old.exists(), recent.exists(), notes.exists(), len(list(cache.iterdir()))) == (False, True, True, 3)


@pytest.mark.slow
def test_with_no_cpu_backend_a_policy_still_trains_loads_and_acts(tmp_path):
    # As under JAX_PLATFORMS=cuda, JAX then has one backend, and it is not called cpu.
    program = """
        import jax, pytest, tether, toys
        from bench import quick
        from jax._src import xla_bridge

        xla_bridge.register_backend_factory("card", xla_bridge.make_cpu_client)
        with pytest.raises(RuntimeError):
            jax.devices("cpu")
        quick(toys.Drift, steps=64, out="run")
        tether.load("run").act(toys.Drift().reset(seed=0)[0])
    """
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    env = os.environ | {"JAX_PLATFORMS": "card", "PYTHONPATH": path}
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], env=env, cwd=tmp_path, check=True)
