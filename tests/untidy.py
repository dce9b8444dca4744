"""Environments as people really write them. In `Cue` and its kin, chance earns 5 and the best is 10."""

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
    """Shows -1 or 1, and pays 1 for naming it, ten times. A miss costs 1."""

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
    def __init__(self):
        self.sim = SIMULATOR


class Locked(Cue):
    """Only `seats` can exist at once. Another fails, or with `waits` hangs."""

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


STEPS = [0]


class Flaky(Cue):
    """Fails on every `period`-th step of this process, or else in a share of episodes that their seeds decide."""

    def __init__(self, period=None, doomed=0.0, how="raise", spared=None):
        super().__init__()
        self.period, self.doomed, self.how, self.spared = period, doomed, how, spared

    def reset(self, *, seed=None, options=None):
        self.fails = np.random.default_rng(seed).random() < self.doomed
        return super().reset(seed=seed)

    def step(self, action):
        STEPS[0] += 1
        due = STEPS[0] % self.period == 0 if self.period else self.fails and self.sim["time"] == 4
        observation, reward, *rest, _ = super().step(action)
        if due and os.getpid() != self.spared:
            if self.how == "die":
                os._exit(7)
            if self.how == "raise":
                raise ArithmeticError("the solver diverged")
            if self.how == "exit":
                sys.exit(1)
            observation = observation * np.float64(np.nan if self.how == "nan" else 1e50)
        return observation, reward, *rest, {"cost": 0, "wear": 1 + 0.1 * observation[0]}


class Hanging(Cue):
    """Hangs once a file `hang` exists, and says so in another."""

    def __init__(self, how="sleep", in_worker=False):
        super().__init__()
        self.how, self.here = how, in_worker == ("tether.envs.workers.worker" in " ".join(sys.orig_argv))

    def step(self, action):
        if self.here and Path("hang").exists():
            child = subprocess.Popen(["sleep", "600"]).pid if self.how == "child" else ""
            Path("hung").write_text(f"{os.getpid()} {child}")
            if self.how in ("c", "gil"):
                libc, mutex = (ctypes.CDLL if self.how == "c" else ctypes.PyDLL)(None), ctypes.create_string_buffer(64)
                libc.pthread_mutex_lock(mutex)
                libc.pthread_mutex_lock(mutex)
            time.sleep(600)
        return super().step(action)
