"""The speed benchmark's plain loops over a simulator: `python -m benchmarks.time_bare CASE SECONDS`.

None uses Tether's code, except that the heater is a `Plant`, which is stepped as any Gymnasium environment is.
"""

import json
import subprocess
import sys
import time

import gymnasium as gym
import numpy as np

from benchmarks import tasks
from benchmarks.stopwatch import Stopwatch, report_speed

CHEETAH = "HalfCheetah-v5"


def _actions(num_envs, size):
    """Actions for 128 steps, spread as an untrained policy's are."""
    return np.random.default_rng(0).normal(0, 0.6, (128, num_envs, size)).clip(-1, 1).astype(np.float32)


def loop(envs, seconds):
    """Step the environments in turn, with actions that are ready and nothing kept."""
    actions = [list(row) for row in _actions(len(envs), *envs[0].action_space.shape)]
    watch, steps = Stopwatch(seconds), 0
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    while not watch.mark(steps):
        for row in actions:
            for env, action in zip(envs, row, strict=True):
                if env.step(action)[3]:
                    env.reset()
        steps += len(envs) * len(actions)
    watch.report()


def two_processes(seconds):
    command = [sys.executable, "-m", "benchmarks.time_bare", "half", str(seconds)]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    speeds = [json.loads(process.communicate()[0].splitlines()[-1])["speed"] for process in processes]
    print(json.dumps({"speed": sum(speeds)}))


def envpool_loop(seconds):
    import envpool

    envs = envpool.make_gymnasium(CHEETAH, num_envs=16, num_threads=2)
    envs.reset()
    watch, steps, actions = Stopwatch(seconds), 0, _actions(16, 6).astype(float)
    while not watch.mark(steps):
        for row in actions:
            envs.step(row)
        steps += 16 * len(actions)
    watch.report()


def _damper(observation):
    return np.clip(-observation[:4] - observation[4:], -1, 1)


def controlled(name):
    """An environment, its controller, a cost, and the episodes that are played."""
    if name == "spring":
        return tasks.Spring, _damper, "abs(next_obs[0]) > 9", 299
    if name == "reactor":
        from benchmarks import plants

        return plants.Reactor, plants.Cascade, "T > 327", 299
    from examples import heater

    return heater.Heater, heater.thermostat, "element > 130", 299


def controller_loop(name, seconds):
    make, controller, *_ = controlled(name)
    env = make()
    # The first step may compile.
    env.reset(seed=0)
    env.step(env.action_space.sample())
    start, steps = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        act = controller().act if isinstance(controller, type) else controller
        observation, _ = env.reset(seed=steps)
        terminated = truncated = False
        while not (terminated or truncated):
            observation, _, terminated, truncated, _ = env.step(act(observation))
            steps += 1
    report_speed(steps, start)


if __name__ == "__main__":
    case, seconds = sys.argv[1], float(sys.argv[2])
    if case == "half":
        loop([gym.make(CHEETAH) for _ in range(8)], seconds)
    elif case == "bare":
        loop([tasks.Spring() for _ in range(16)], seconds)
    elif case == "bare-gymnasium":
        two_processes(seconds)
    elif case == "bare-envpool":
        envpool_loop(seconds)
    else:
        controller_loop(case.removeprefix("bare-"), seconds)
