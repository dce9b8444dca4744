"""Reads SLURM's environment variables, to find this process's place in a job step that `srun` started."""

import os

import psutil

_STEP_VARIABLES = ("SLURM_JOB_ID", "SLURM_STEP_NODELIST", "SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID")
# The coordinator's port comes from a range above the ports that Linux hands out by itself.
_FIRST_PORT = 61_440
_PORT_COUNT = 4096
# Consecutive jobs start this many ports apart, so that their steps do not get the same port.
_PORTS_BETWEEN_JOBS = 2531


def tasks() -> int:
    """The number of tasks that `srun` started, including this one. It is 0 if this process runs alone."""
    if not all(name in os.environ for name in _STEP_VARIABLES):
        return 0
    if _was_typed_in_a_shell() or _is_in_a_batch_script():
        return 0
    # SLURM_NTASKS may count the whole allocation, as it does in the shell that `salloc` opens.
    count = int(os.environ.get("SLURM_STEP_NUM_TASKS", os.environ["SLURM_NTASKS"]))
    return count if count > 1 else 0


def _was_typed_in_a_shell() -> bool:
    """Whether this command was typed in a shell that `srun --pty` opened.

    After `srun -n 4 --pty bash`, the step has four tasks, but only one of them runs the commands that are typed.
    A new step that is started from that shell inherits the shell's variables, but not its terminal.
    """
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    # An interactive shell gives each command a process group of its own.
    return os.getpgrp() != os.getsid(0)


def _is_in_a_batch_script() -> bool:
    """A batch script that was submitted from inside a step inherits that step's variables, but is not its task."""
    try:
        command_line = psutil.Process(int(os.environ["SLURM_TASK_PID"])).cmdline()
    except (KeyError, psutil.Error):
        return False
    return any(argument.endswith("/slurm_script") for argument in command_line)


def rank() -> int:
    return int(os.environ["SLURM_PROCID"])


def is_on_one_machine() -> bool:
    return os.environ.get("SLURM_STEP_NUM_NODES") == "1"


def port() -> int:
    """The port on which rank 0, the coordinator, listens in this job step.

    JAX's own choice depends on the job alone, so the tasks of two steps of one job would connect to each other.
    """
    chosen = os.environ.get("JAX_COORDINATOR_PORT")
    if chosen:
        return int(chosen)
    job = int(os.environ["SLURM_JOB_ID"])
    step = int(os.environ.get("SLURM_STEP_ID", 0))
    return _FIRST_PORT + (job * _PORTS_BETWEEN_JOBS + step) % _PORT_COUNT


def device() -> int | None:
    """The index of this task's GPU among those that it can see, or None if the user has told JAX which to use.

    Under --gpus-per-task=1, each task sees a single GPU, whose index is 0.
    """
    if os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    local_rank = int(os.environ["SLURM_LOCALID"])
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("ROCR_VISIBLE_DEVICES")
    if not visible:
        return local_rank
    return local_rank % len(visible.split(","))
