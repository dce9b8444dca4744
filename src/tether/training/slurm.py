"""What SLURM's variables say of the step that this process is a task of."""

import os

import psutil

_STEP = ("SLURM_JOB_ID", "SLURM_STEP_NODELIST", "SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID")
# Above the ports that Linux hands out. The stride keeps the steps of neighbouring jobs apart.
_FIRST_PORT, _PORTS, _STRIDE = 61_440, 4096, 2531


def tasks() -> int:
    """How many tasks `srun` started with this one; 0 if it is alone."""
    if not all(name in os.environ for name in _STEP) or _typed_in_a_shell() or _in_a_batch_script():
        return 0
    # SLURM_NTASKS may count the whole allocation, as in the shell that `salloc` opens.
    count = int(os.environ.get("SLURM_STEP_NUM_TASKS", os.environ["SLURM_NTASKS"]))
    return count if count > 1 else 0


def _typed_in_a_shell() -> bool:
    """After `srun -n 4 --pty bash`, the step has four tasks, but only one hears what is typed.

    A step started from that shell inherits its variables, but not its terminal.
    """
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    # A shell that takes commands gives each a process group of its own.
    return os.getpgrp() != os.getsid(0)


def _in_a_batch_script() -> bool:
    """One that was submitted from inside a step inherits that step's variables."""
    try:
        return any(
            word.endswith("/slurm_script") for word in psutil.Process(int(os.environ["SLURM_TASK_PID"])).cmdline()
        )
    except (KeyError, psutil.Error):
        return False


def rank() -> int:
    return int(os.environ["SLURM_PROCID"])


def on_one_machine() -> bool:
    return os.environ.get("SLURM_STEP_NUM_NODES") == "1"


def port() -> int:
    """JAX's own choice depends on the job alone, so two steps of one job would meet each other's tasks."""
    if chosen := os.environ.get("JAX_COORDINATOR_PORT"):
        return int(chosen)
    job, step = int(os.environ["SLURM_JOB_ID"]), int(os.environ.get("SLURM_STEP_ID", 0))
    return _FIRST_PORT + (job * _STRIDE + step) % _PORTS


def device() -> int | None:
    """Which of the GPUs that it sees is this task's. Under --gpus-per-task=1, each task sees only a GPU 0."""
    if os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    own, seen = int(os.environ["SLURM_LOCALID"]), os.environ.get("CUDA_VISIBLE_DEVICES")
    seen = seen or os.environ.get("ROCR_VISIBLE_DEVICES")
    return own % len(seen.split(",")) if seen else own
