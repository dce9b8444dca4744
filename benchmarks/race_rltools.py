"""RLtools' side of the race, which runs in its own venv. The clock leaves out the compiling of its C++."""

import fcntl
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import rltools

# Its own pendulum is scored this often, in steps.
_SCORING_PERIOD = 500


class Reporting(gym.Wrapper):
    """Tells the race of each episode's return."""

    def __init__(self, task, race, seed):
        env = gym.make(task)
        # RLtools takes actions from -1 to 1.
        super().__init__(env if (env.action_space.high == 1).all() else gym.wrappers.RescaleAction(env, -1, 1))
        self.race = race
        self.reset(seed=seed)

    def reset(self, **keywords):
        self.total, self.steps = 0.0, 0
        return self.env.reset(**keywords)

    def step(self, action):
        result = _, reward, terminated, truncated, _ = self.env.step(action)
        self.total += reward
        self.steps += 1
        if terminated or truncated:
            self.race.note(self.race.steps + self.steps, [self.total])
        return result


def _compiled(algorithm, task, env, race):
    name = "".join(filter(str.isalnum, task))
    # The limit on steps also sizes the replay buffer.
    settings = {"STEP_LIMIT": 1_000_000}
    if algorithm == "PPO":
        settings["EPISODE_STEP_LIMIT"] = 200 if isinstance(env, dict) else gym.spec(task).max_episode_steps
    # Two runs may not compile into the same folder at once.
    with race.paused(), open(Path(tempfile.gettempdir()) / f"rltools-{algorithm}-{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return getattr(rltools, algorithm)(env, interface_name=name, enable_evaluation=False, **settings)


def on_gymnasium(algorithm, task, seed, race):
    seeds = iter(range(1000 * seed, 1000 * (seed + 1)))
    state = _compiled(algorithm, task, lambda: Reporting(task, race, next(seeds)), race).State(seed)
    while not (race.is_over or state.step()):
        pass


def on_own_pendulum(algorithm, task, seed, race):
    """Its episodes cannot be seen from Python. So the clock stops while its policy plays ten of Gymnasium's."""
    pendulum = {"path": str(Path(__file__).parent / "rltools_pendulum"), "action_dim": 1, "observation_dim": 3}
    state = _compiled(algorithm, task, pendulum, race).State(seed)
    with race.paused():
        env = gym.make("Pendulum-v1")
        env.reset(seed=seed)
    steps_per_call = 64 * 64 if algorithm == "PPO" else 1
    calls = max(1, _SCORING_PERIOD // steps_per_call)
    while not race.is_over and not any(state.step() for _ in range(calls)):
        with race.paused():
            returns = [_episode_return(env, state) for _ in range(10)]
        race.note(race.steps + calls * steps_per_call, returns)


def _episode_return(env, state):
    observation, _ = env.reset()
    total, truncated = 0.0, False
    while not truncated:
        observation, reward, _, truncated, _ = env.step(2 * np.clip(state.action(observation), -1, 1))
        total += reward
    return total
