"""One run of the race: `python -m benchmarks.race_one CONTENDER TASK SEED SECONDS CORE`.

Its clock starts before any library is imported.
"""

import contextlib
import importlib.metadata
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

# Tether has it as a `Plant`, and RLtools in C++. Both have compiled it before.
COMPILED_PENDULUM = "Pendulum, compiled"
# The return to reach, as the mean of the last so many episodes of training.
GOALS = {
    "Pendulum-v1": -200,
    "HalfCheetah-v5": 5000,
    "Walker2d-v5": 3000,
    "LunarLanderContinuous-v3": 200,
    COMPILED_PENDULUM: -200,
}
EPISODES = 10
CONTENDERS = {
    "default": "Tether",
    "two-cores": "Tether, on two cores",
    "ppo": "Tether's PPO",
    "rltools-sac": "RLtools SAC",
    "rltools-td3": "RLtools TD3",
    "rltools-ppo": "RLtools PPO",
    "sb3-ppo": "Stable-Baselines3 PPO",
    "sbx-sac": "SBX SAC",
    "sbx-crossq": "SBX CrossQ",
}


def venv_of(contender):
    """The name of a peer's venv, or None for Tether."""
    return "rltools" if contender.startswith("rltools") else "peers" if contender.startswith("sb") else None


class Race:
    def __init__(self, goal, most_seconds):
        self.steps, self.seconds, self.score, self.arrived, self.is_over = 0, 0.0, None, False, False
        self._goal, self._most_seconds, self._returns = goal, most_seconds, []
        self._start = time.perf_counter()

    def note(self, steps, returns):
        """Take the steps so far, and the returns of any new episodes. True once it has arrived, or the time is up."""
        if not self.is_over:
            self._returns.extend(map(float, returns))
            self.steps, self.seconds = steps, time.perf_counter() - self._start
            if returns:
                self.score = statistics.mean(self._returns[-EPISODES:])
                self.arrived = len(self._returns) >= EPISODES and self.score >= self._goal
            self.is_over = self.arrived or self.seconds >= self._most_seconds
        return self.is_over

    @contextlib.contextmanager
    def paused(self):
        start = time.perf_counter()
        yield
        self._start += time.perf_counter() - start


def pendulum_plant():
    """Gymnasium's pendulum, but integrated accurately, and with no bound on its speed."""
    import jax.numpy as jnp

    import tether

    return tether.Plant(
        lambda v: {"angle": v.speed, "speed": 15 * jnp.sin(v.angle) + 3 * v.torque},
        dt=0.05,
        duration=10,
        states={"angle": (-jnp.pi, jnp.pi), "speed": (-1, 1)},
        inputs={"torque": (-2, 2)},
        outputs={"x": lambda v: jnp.cos(v.angle), "y": lambda v: jnp.sin(v.angle)},
        observe=["x", "y", "speed"],
        reward=lambda v: -(jnp.arctan2(v.y, v.x) ** 2) - 0.1 * v.speed**2 - 0.001 * v.torque**2,
    )


def train(contender, task, seed, callback):
    import tether

    env = pendulum_plant() if task == COMPILED_PENDULUM else task
    tether.train(env, tether.PPO() if contender == "ppo" else None, seed=seed, eval_episodes=0, callback=callback)


def tether_run(contender, task, seed, race):
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TETHER_CACHE"] = cache
        if task == COMPILED_PENDULUM:
            first_update = f"train({contender!r}, {task!r}, {seed}, lambda line: True)"
            with race.paused():
                subprocess.run([sys.executable, "-c", f"from benchmarks.race_one import *; {first_update}"], check=True)
        train(contender, task, seed, lambda line: race.note(line["steps"], [line["return"]] * line["episodes"]))


def rltools_run(contender, task, seed, race):
    from benchmarks import race_rltools

    run = race_rltools.on_own_pendulum if task == COMPILED_PENDULUM else race_rltools.on_gymnasium
    run(contender.removeprefix("rltools-").upper(), task, seed, race)
    return ["rltools", "mkl"]


def baselines_run(contender, task, seed, race):
    if contender == "sb3-ppo":
        from stable_baselines3 import PPO as Rule
    else:
        import sbx

        Rule = sbx.SAC if contender == "sbx-sac" else sbx.CrossQ
    model = Rule("MlpPolicy", task, seed=seed)

    def callback(names, _):
        return not race.note(model.num_timesteps, [x["episode"]["r"] for x in names["infos"] if "episode" in x])

    model.learn(10**9, callback=callback)
    return ["stable-baselines3", "sbx-rl", "torch"]


def run(contender, task, seed, most_seconds):
    race, venv = Race(GOALS[task], most_seconds), venv_of(contender)
    packages = {None: tether_run, "rltools": rltools_run, "peers": baselines_run}[venv](contender, task, seed, race)
    result = {"run": [contender, task, seed], "peer": bool(venv)}
    result |= {name: getattr(race, name) for name in ("arrived", "steps", "seconds", "score")}
    return result | ({"peers": {name: importlib.metadata.version(name) for name in packages}} if venv else {})


if __name__ == "__main__":
    contender, task, seed, seconds, core = sys.argv[1:]
    if contender != "two-cores":
        os.sched_setaffinity(0, [int(core)])
    print(json.dumps(run(contender, task, int(seed), float(seconds))))
