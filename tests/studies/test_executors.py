"""A study's jobs on an executor: what is sent, how runs share a machine, and jobs that are refused or requeued."""

import io
import os
import signal
import site
import subprocess
import sys
import time
import types
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import pytest
import toys

import tether
from tether.envs.workers import child_process
from tether.errors import TetherError
from tether.storage import config
from tether.studies import cores, preflight, scheduler
from tether.studies.child import RunInChild
from tether.studies.jobs import Training
from tether.training import setup

PLAN = config.to_plan({"env": "toys:Bandit", "algo": "a2c", "steps": 64})


def test_a_child_keeps_its_own_libraries_and_gains_the_project(monkeypatch):
    libraries = [os.path.dirname(os.__file__), *site.getsitepackages()]
    monkeypatch.setattr(sys, "path", ["/project", *libraries, "/shared/code"])
    sent = child_process.pack_job(None)
    monkeypatch.setattr(sys, "path", ["/node/python", "/node/site-packages"])
    child_process.unpack_job(io.BytesIO(sent))
    assert sys.path == ["/project", "/node/python", "/node/site-packages", "/shared/code"]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="cores can be chosen only on Linux")
def test_runs_on_one_machine_get_different_cores_while_there_are_any(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {4, 5, 6})
    monkeypatch.setattr(cores, "usable_cores", lambda: 3)
    monkeypatch.setattr(cores.tempfile, "gettempdir", lambda: tmp_path)
    with cores.claimed_cores(2) as first, cores.claimed_cores(1) as second, cores.claimed_cores(1) as third:
        assert sorted(first + second) == [4, 5, 6]
        assert len(third) == 1


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="cores can be chosen only on Linux")
def test_an_executors_child_has_one_core_leaves_the_gpu_to_others_and_starts_in_the_studys_working_folder(
    tmp_path, monkeypatch
):
    def surroundings():
        return len(os.sched_getaffinity(0)), os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"], os.getcwd()

    monkeypatch.setattr(cores, "usable_cores", lambda: len(os.sched_getaffinity(0)))
    assert RunInChild(str(tmp_path), 1)(child_process.pack_job(surroundings)) == (1, "false", str(tmp_path))


class OneAtATime:
    """An executor that accepts one job at a time, and never a job that is `barred`. It does not run the jobs."""

    def __init__(self, barred=()):
        self.barred = barred
        self.taken = []
        self.free_at = 0

    def submit(self, _, sent):
        job = child_process.unpack_job(io.BytesIO(sent))
        if job.folder.name in self.barred or time.monotonic() < self.free_at:
            raise RuntimeError("QOSMaxSubmitJobPerUserLimit")
        self.taken.append(job.folder.name)
        self.free_at = time.monotonic() + 0.09
        future = Future()
        future.set_result([])
        return future


def test_a_refused_job_waits_for_room_and_stops_no_other(tmp_path, monkeypatch):
    executor = OneAtATime(barred=["b"])
    monkeypatch.setattr(scheduler.jobs, "has_finished", lambda run: run.name in executor.taken)
    job_scheduler = scheduler.Scheduler(executor, None, print, 1)
    for name in "abcd":
        job_scheduler.add(Training(PLAN, tmp_path / name))
    job_scheduler.wait()
    assert sorted(executor.taken) == ["a", "c", "d"]
    assert list(job_scheduler.failures) == ["b"]
    assert "QOSMaxSubmit" in job_scheduler.failures["b"]


def test_a_run_whose_folder_the_driver_cannot_see_is_a_failure(tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "_FILE_DELAY_SECONDS", 0)
    job_scheduler = scheduler.Scheduler(OneAtATime(), None, print, 1)
    job_scheduler.add(Training(PLAN, tmp_path / "seed0"))
    job_scheduler.wait()
    assert "sees no finished run" in job_scheduler.failures["seed0"]


def test_a_job_that_cannot_see_the_study_trains_nothing(tmp_path):
    with pytest.raises(TetherError, match="does not see the study"):
        Training(PLAN, tmp_path / "elsewhere" / "seed0")()
    assert not (tmp_path / "elsewhere").exists()


def test_runs_for_other_machines_need_not_suit_this_one(monkeypatch):
    monkeypatch.setattr(setup, "machine_bytes", lambda: 1000)
    table = {"env": toys.Bandit, "algo": "a2c"}
    with pytest.raises(TetherError, match="this machine has"):
        preflight.resolve_plans(table, [{}])
    assert preflight.resolve_plans(table | {"device": "gpu"}, [{}], runs_locally=False)


def test_an_update_on_a_gpu_is_measured_against_the_gpus_memory(monkeypatch):
    def update(gigabytes):
        gpu = types.SimpleNamespace(memory_stats=lambda: {"bytes_limit": 60e9})
        analysis = types.SimpleNamespace(temp_size_in_bytes=gigabytes * 1e9, argument_size_in_bytes=0)
        sharding = types.SimpleNamespace(addressable_devices=[gpu])
        return types.SimpleNamespace(memory_analysis=lambda: analysis, input_shardings=((sharding,), {}))

    monkeypatch.setattr(setup, "machine_bytes", lambda: 16e9)
    setup.require_update_memory(PLAN, update(40))
    with pytest.raises(TetherError, match=r"60\.0 GB of this GPU"):
        setup.require_update_memory(PLAN, update(70))


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """Puts shell scripts on the path in place of Slurm's commands."""
    pytest.importorskip("submitit")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    def install(**scripts):
        for name, script in ({"srun": 'while [[ $1 != /*python* ]]; do shift; done; exec "$@"'} | scripts).items():
            (tmp_path / name).write_text(f"#!/bin/bash\n{script}\n")
            (tmp_path / name).chmod(0o755)

    return install


@pytest.mark.parametrize(
    ("text", "minutes"),
    [("90", 90), ("5:30", 6), ("01:00:00", 60), ("2-0", 2880), ("1-2:30", 1590), ("1-00:00:01", 1441)],
)
def test_a_time_limit_is_read_as_sbatch_reads_it(text, minutes):
    assert pytest.importorskip("tether.studies.slurm_jobs").parse_minutes(text) == minutes


def test_a_suspended_job_is_waited_for_and_slurm_is_seldom_asked(slurm, tmp_path, monkeypatch):
    import submitit

    from tether.studies import slurm_jobs

    slurm(sbatch="echo Submitted batch job 7", sacct=f"echo >> {tmp_path}/calls; cat {tmp_path}/state")
    clock = types.SimpleNamespace(now=0)
    monkeypatch.setattr(slurm_jobs, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    executor = slurm_jobs.SlurmExecutor(submitit.AutoExecutor(tmp_path / "logs", cluster="slurm"))
    job = executor.submit(RunInChild(".", 1), b"hunter2")
    (tmp_path / "state").write_text("JobID|State\n7|SUSPENDED\n")
    for second in range(60):
        clock.now = second
        assert not job.done()
    assert len((tmp_path / "calls").read_text()) == 2
    (tmp_path / "state").write_text("JobID|State\n7|CANCELLED by 1000\n")
    clock.now = 100
    assert job.done()
    assert not any(b"hunter2" in file.read_bytes() for file in (tmp_path / "logs").iterdir())


@pytest.mark.slow
def test_a_job_whose_time_is_up_saves_and_is_requeued(slurm, tmp_path):
    start = f"SLURM_JOB_ID=$job bash {tmp_path}/$job.sh &>> {tmp_path}/log"
    slurm(
        srun=f'while [[ $1 != /*python* ]]; do shift; done; echo $$ > {tmp_path}/pid; exec "$@"',
        sbatch=f'job=$$; cp "$1" {tmp_path}/$job.sh; {start} & echo Submitted batch job $job',
        scontrol=f"job=$2; touch {tmp_path}/requeued; (sleep 2; {start}) &> /dev/null &",
        sacct="",
    )
    arguments = "sweep toys:Drift --algo a2c --rollout 16 --hidden 8 --envs 4 --workers 0 "
    arguments += "--optimiser adam --eval-episodes 30 --steps 40000 --seeds 1 --slurm time=00:05:00"
    command = [sys.executable, "-m", "tether", *arguments.split(), "--out", str(tmp_path / "study")]
    metrics = tmp_path / "study/seed0/metrics.jsonl"
    with subprocess.Popen(command, cwd=Path(toys.__file__).parent) as driver:
        while driver.poll() is None and not (metrics.exists() and metrics.stat().st_size):
            time.sleep(0.02)
        first_line = metrics.read_text().splitlines()[0]
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGUSR2)
    assert driver.returncode == 0
    assert (tmp_path / "requeued").exists()
    assert metrics.read_text().splitlines()[0] == first_line


def test_a_controller_is_found_though_making_the_simulator_changes_folder(tmp_path, monkeypatch):
    def make():
        os.chdir(tmp_path / "build")
        return toys.Drift()

    (tmp_path / "build").mkdir()
    (tmp_path / "steering.py").write_text("def steer(obs):\n    return -obs")
    monkeypatch.chdir(tmp_path)
    (plan,) = preflight.resolve_plans({"env": make, "algo": "a2c"}, [{"start_from": "steering.py:steer"}])
    assert plan.start_from == f"{tmp_path / 'steering.py'}:steer"
    assert Path.cwd() == tmp_path


@pytest.mark.slow
def test_paths_mean_what_they_did_though_the_simulator_changes_folder(tmp_path, monkeypatch):
    (tmp_path / "moving.py").write_text(
        "import os, toys\n"
        "os.chdir('build')\n"
        "class Plant(toys.Bandit):\n"
        "    def __init__(self, length):\n"
        "        open('model').close()\n"
        "        super().__init__(length)\n"
    )
    (tmp_path / "build").mkdir()
    (tmp_path / "build/model").touch()
    monkeypatch.chdir(tmp_path)
    options = {"steps": 64, "envs": 4, "workers": 0, "seeds": 1, "vary": {"env_args.length": [1, 2]}}
    with ThreadPoolExecutor(1) as executor:
        study = tether.sweep("moving.py:Plant", tether.A2C(rollout=16), out="study", executor=executor, **options)
    assert len(study.runs) == 2
    assert (tmp_path / "study/study.html").exists()
    assert Path.cwd() == tmp_path
    assert os.listdir("build") == ["model"]
