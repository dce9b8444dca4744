"""One run on several devices or processes, started by Tether, by hand or by SLURM."""

import contextlib
import json
import os
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import safetensors.numpy
import toys
from bench import quick

import tether
from tether.storage import checkpoint, metrics_log
from tether.training import slurm
from tether.training.cluster import Membership

TESTS = Path(toys.__file__).parent
DRIFT = f"{toys.__file__}:Drift"
FLAGS = [DRIFT, *shlex.split("--algo a2c --optimiser adam --hidden 8 --envs 4 --workers 0 --rollout 16")]
# The second task of `srun -n 2`, as SLURM 22.05 describes it.
TASK = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": "localhost",
    "SLURM_NTASKS": "2",
    "SLURM_STEP_NUM_TASKS": "2",
    "SLURM_PROCID": "1",
    "SLURM_LOCALID": "1",
}
# A shell command whose exit status is the number of tasks that Tether finds.
COUNT_TASKS = f"'{sys.executable}' -c 'from tether.training import slurm; exit(slurm.tasks())'; exit $?"


def start_command(*arguments, **environment):
    command_line = [sys.executable, "-m", "tether", *map(str, arguments)]
    return psutil.Popen(
        command_line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=os.environ | environment
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def saved_arrays_by_rank(run):
    update = checkpoint.saved_updates(run, 0)[0]
    return [safetensors.numpy.load_file(checkpoint.path_of(run, update, rank)) for rank in (0, 1)]


def assert_one_policy(run):
    first, second = saved_arrays_by_rank(run)
    shared = [name for name in first if name.startswith("learner.") and ".value" not in name]
    np.testing.assert_equal({name: first[name] for name in shared}, {name: second[name] for name in shared})
    assert (first["position.observation.0"] != second["position.observation.0"]).all()


@pytest.mark.slow
def test_an_update_on_1_2_and_4_devices_agrees():
    done = subprocess.run([sys.executable, TESTS / "sharded.py"], stdout=subprocess.PIPE, text=True, check=True)
    differences = json.loads(done.stdout)
    assert len(differences) == 8 and max(map(max, differences.values())) < 2e-3, differences


def test_two_processes_hold_one_policy_and_half_a_buffer_each(tmp_path):
    algorithm = tether.ReplayTRPO(rollout=16, buffer_size=512, critic_hidden=[8], critic_steps=2, random_steps=0)
    limits = [tether.Limit("push", 5, lambda obs, action, info: abs(action[0]))]
    options = {"processes": 2, "limits": limits, "out": tmp_path, "eval_episodes": 4}
    run = quick(toys.Drift, algorithm, callback=lambda report: report["update"] == 3, **options)
    assert (run.steps, run.stopped, len(run.evaluation.returns)) == (192, "callback", 4)
    assert_one_policy(tmp_path)
    assert saved_arrays_by_rank(tmp_path)[0]["learner.rule.buffer.store.value.age"].shape == (48, 2)


@pytest.mark.slow
def test_when_a_process_dies_the_rest_stop_and_the_run_resumes_exactly(tmp_path):
    flags = [*FLAGS, "--steps", 6400, "--processes", 2, "--checkpoint-seconds", 0]
    run = tmp_path / "killed"
    launcher = start_command("train", *flags, "--out", run)
    while len(checkpoint.saved_updates(run, 1)) < 2:
        assert launcher.poll() is None, launcher.stderr.read()
        time.sleep(0.01)
    members = launcher.children()
    connections = [connection for member in members for connection in member.net_connections()]
    listening = {connection.laddr.ip for connection in connections if connection.status == "LISTEN"}
    members[1].kill()
    error = launcher.communicate(timeout=30)[1]
    assert launcher.returncode == 1
    assert "died (signal 9)" in error
    assert not any(member.is_running() for member in members)
    assert listening
    assert listening <= {"127.0.0.1", "::ffff:127.0.0.1"}
    tether.resume(run, checkpoint_seconds=60)
    assert [line["update"] for line in metrics_log.read(run)] == list(range(1, 101))

    # The unbroken run is started by separate commands, as on two machines.
    whole = tmp_path / "whole"
    meeting = ["--coordinator", f"127.0.0.1:{free_port()}", "--checkpoint-seconds", 60]
    commands = [start_command("train", *flags, *meeting, "--rank", rank, "--out", whole) for rank in (0, 1)]
    for process in commands:
        _, error = process.communicate()
        assert process.returncode == 0, error
    assert_one_policy(whole)
    assert (whole / "policy.safetensors").read_bytes() == (run / "policy.safetensors").read_bytes()


@pytest.fixture
def as_task(monkeypatch):
    def enter(**changes):
        monkeypatch.setattr(os, "environ", TASK | {name: str(value) for name, value in changes.items()})

    return enter


def test_the_shell_of_an_allocation_runs_alone(as_task):
    as_task(SLURM_NTASKS=4)
    assert (Membership().slurm_tasks, Membership().own_rank) == (2, 1)
    as_task(SLURM_NTASKS=4, SLURM_STEP_NUM_TASKS=1, SLURM_STEP_ID=4294967290, SLURM_PROCID=0)
    assert Membership().slurm_tasks == 0


def test_a_batch_script_submitted_from_a_step_runs_alone(tmp_path):
    script = tmp_path / "slurm_script"
    script.write_text(f"SLURM_TASK_PID=$$ {COUNT_TASKS}")
    assert subprocess.run(["sh", script], env=os.environ | TASK).returncode == 0


@pytest.mark.parametrize(("typed", "tasks"), [(True, 0), (False, 2)])
def test_a_command_typed_into_a_steps_terminal_runs_alone(typed, tasks):
    login = "import os, sys; os.login_tty(0); os.execvp('sh', sys.argv[1:])"
    with contextlib.ExitStack() as stack:
        _, terminal = (stack.enter_context(open(end, "rb", 0)) for end in os.openpty())
        # With -m the shell has job control, as an interactive one does.
        shell = ["sh", "-m"] if typed else ["sh"]
        command_line = [sys.executable, "-c", login, *shell, "-c", COUNT_TASKS]
        finished = subprocess.run(command_line, stdin=terminal, env=os.environ | TASK | {"SLURM_PTY_PORT": "1"})
    assert finished.returncode == tasks


def test_the_steps_of_neighbouring_jobs_each_have_a_port(as_task):
    ports = set()
    for job in range(20):
        for step in range(100):
            as_task(SLURM_JOB_ID=job, SLURM_STEP_ID=step)
            ports.add(slurm.port())
    assert len(ports) == 2000
    assert max(ports) < 65536


@pytest.mark.parametrize(("seen", "device"), [("0", 0), ("3", 0), ("GPU-8a", 0), ("2,3", 1), ("", 1)])
def test_a_task_takes_one_of_the_gpus_that_it_sees(seen, device, as_task):
    as_task(CUDA_VISIBLE_DEVICES=seen)
    assert slurm.device() == device


@pytest.mark.parametrize("machines", [1, 2])
@pytest.mark.slow
def test_under_slurm_no_flags_are_needed_and_settings_that_differ_are_named(machines, tmp_path):
    port = free_port()
    flags = ["train", *FLAGS, "--out", tmp_path / "run"]
    step = TASK | {"SLURM_STEP_NUM_NODES": str(machines)}
    step |= {"JAX_COORDINATOR_PORT": str(port), "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}"}
    commands = [start_command(*flags, "--seed", n, **step | {"SLURM_PROCID": str(n)}) for n in (0, 1)]
    for each in commands:
        assert "seed is 0 on rank 0 and 1 on rank 1" in each.communicate()[1]
        assert each.returncode == 2
    assert not (tmp_path / "run").exists()


def test_a_port_in_use_a_missing_peer_and_an_uneven_split_are_named(tether_command, tmp_path):
    flags = ["train", *FLAGS, "--processes", 2, "--out", tmp_path / "run"]
    with contextlib.closing(socket.create_server(("127.0.0.1", 0))) as server:
        port = server.getsockname()[1]
        _, _, error = tether_command(*flags, "--coordinator", f"127.0.0.1:{port}", "--rank", 0)
    assert f"port {port}: it is in use" in error
    status, _, error = tether_command(*flags, "--coordinator", f"127.0.0.1:{port}", "--rank", 0, "--join-seconds", 3)
    assert status == 1
    assert "not all 2 processes arrived" in error
    with pytest.raises(tether.TetherError, match="5 environments do not divide among 2 processes"):
        quick(toys.Drift, envs=5, processes=2)
