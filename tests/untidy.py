"""Environments with the flaws of real simulators: shared state, licences, crashes and hangs.

All are variants of `Cue`, in which a random policy has a return of 5 and the best policy has 10.
"""

import ctypes
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Cue(gym.Env):
    """Shows -1 or 1 on each of ten steps. The matching action has a reward of 1, and the other has a cost of 1."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self):
        self.sim = {}

    def show(self):
        self.sim["cue"] = int(self.np_random.integers(2))
        return np.float32([2 * self.sim["cue"] - 1])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sim["time"] = 0
        return self.show(), {}

    def step(self, action):
        self.sim["time"] += 1
        reward = float(action == self.sim["cue"])
        return self.show(), reward, self.sim["time"] >= 10, False, {"cost": 1 - reward}


SIMULATOR = {}


class Shared(Cue):
    """Keeps its state in a global, which all the instances in a process share."""

    def __init__(self):
        self.sim = SIMULATOR


class Locked(Cue):
    """Has a licence for `seats` instances at once. Making one more raises an error, or hangs if it `waits`."""

    taken = 0

    def __init__(self, waits=False, seats=1):
        if Locked.taken == seats:
            if waits:
                threading.Event().wait()
            raise OSError("the licence is in use")
        Locked.taken += 1
        super().__init__()

    def close(self):
        Locked.taken -= 1


class Strict(Cue):
    """Cannot be reset twice without a step. It counts the attempts, in case its error is swallowed."""

    second_resets = 0
    just_reset = False

    def reset(self, *, seed=None, options=None):
        if self.just_reset:
            Strict.second_resets += 1
            raise RuntimeError("reset twice without a step")
        self.just_reset = True
        return super().reset(seed=seed)

    def step(self, action):
        self.just_reset = False
        return super().step(action)


# How many steps all the instances of `Flaky` in this process have taken. It is a list so that tests can change it.
STEPS = [0]


class Flaky(Cue):
    """Fails now and then.

    Args:
        period: If given, it fails once in this many steps of the process, so a replay of the episode succeeds.
        doomed: Otherwise, the fraction of seeds whose episode fails at its fifth step, every time that it is played.
        how: "raise", "exit", "die" (the process ends), "nan" or "huge" (the observation is NaN or overflows float32).
        spared: The id of a process in which it never fails.
    """

    def __init__(self, period=None, doomed=0.0, how="raise", spared=None):
        super().__init__()
        self.period = period
        self.doomed = doomed
        self.how = how
        self.spared = spared

    def reset(self, *, seed=None, options=None):
        self.fails = np.random.default_rng(seed).random() < self.doomed
        return super().reset(seed=seed)

    def is_failure_due(self):
        if os.getpid() == self.spared:
            return False
        if self.period:
            return STEPS[0] % self.period == 0
        return self.fails and self.sim["time"] == 4

    def step(self, action):
        STEPS[0] += 1
        fails_now = self.is_failure_due()
        observation, reward, terminated, truncated, _ = super().step(action)
        if fails_now:
            if self.how == "die":
                os._exit(7)
            if self.how == "raise":
                raise ArithmeticError("the solver diverged")
            if self.how == "exit":
                sys.exit(1)
            observation = observation * np.float64(np.nan if self.how == "nan" else 1e50)
        return observation, reward, terminated, truncated, {"cost": 0, "wear": 1 + 0.1 * observation[0]}


class Hanging(Cue):
    """Hangs in `step` once a file `hang` exists, after writing its process's id to a file `hung`.

    Args:
        how: "sleep" hangs in Python, and "child" starts a child process first. "c" hangs in C code that has released
            the interpreter lock, and "gil" in C code that holds it.
        in_worker: Whether the instances in worker processes hang, or those in the main process.
    """

    def __init__(self, how="sleep", in_worker=False):
        super().__init__()
        self.how = how
        is_in_worker = "tether.envs.workers.worker" in " ".join(sys.orig_argv)
        self.hangs_here = in_worker == is_in_worker

    def step(self, action):
        if self.hangs_here and Path("hang").exists():
            child_id = subprocess.Popen(["sleep", "600"]).pid if self.how == "child" else ""
            Path("hung").write_text(f"{os.getpid()} {child_id}")
            if self.how in ("c", "gil"):
                libc = ctypes.CDLL(None) if self.how == "c" else ctypes.PyDLL(None)
                mutex = ctypes.create_string_buffer(64)
                # Locking a mutex twice never returns.
                libc.pthread_mutex_lock(mutex)
                libc.pthread_mutex_lock(mutex)
            time.sleep(600)
        return super().step(action)
