"""Judges a model of Stable-Baselines3's for LunarLander as that library does, and improves it under a limit on crashes.

    python -m benchmarks.adopted

It needs stable-baselines3 and gymnasium[box2d] beside Tether.
"""

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

import tether
from benchmarks import records

ENV, MODELS_STEPS, STEPS, EPISODES = "LunarLander-v3", 400_000, 400_000, 100
CRASH = tether.Limit("crash", chance=0.01, cost="terminated and reward == -100")
# The settings of the library's own zoo for this task.
ZOO = {"n_steps": 1024, "batch_size": 64, "n_epochs": 4, "gamma": 0.999, "gae_lambda": 0.98, "ent_coef": 0.01}


class Noting(gym.Wrapper):
    """Notes the seed of each episode that ends."""

    def __init__(self, seeds):
        super().__init__(gym.make(ENV))
        self.seeds = seeds

    def reset(self, *, seed=None, options=None):
        self.last = seed
        return self.env.reset(seed=seed)

    def step(self, action):
        result = self.env.step(action)
        self.seeds += [self.last] * (result[2] or result[3])
        return result


class Repeating(gym.Wrapper):
    """Plays those seeds again."""

    def __init__(self, seeds):
        super().__init__(gym.make(ENV))
        self.seeds = iter(seeds)

    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=next(self.seeds, 0))


def main():
    torch.set_num_threads(1)
    model, seeds = PPO("MlpPolicy", make_vec_env(ENV, 16, seed=0), seed=0, **ZOO).learn(MODELS_STEPS), []
    ours = tether.evaluate(model, lambda: Noting(seeds), episodes=EPISODES).returns
    theirs, _ = evaluate_policy(model, Monitor(Repeating(seeds[-EPISODES:])), EPISODES, return_episode_rewards=True)
    run = tether.train(ENV, start_from=model, limits=[CRASH], steps=STEPS, eval_episodes=300, progress=True)
    against = run.evaluation.against
    result = {
        "ours": ours.mean(),
        "theirs": np.mean(theirs),
        "largest_gap": np.abs(ours - theirs).max(),
        "imitation": run.imitation.explained,
        "before": [against.returns.other, against.verdicts["crash"].mean, against.verdicts["crash"].status],
        "after": [run.evaluation.mean_return, (verdict := run.evaluation.verdicts["crash"]).mean, verdict.status],
        "against": against.status,
    }
    records.drop("adopted", lambda _: True)
    result |= records.circumstances()
    records.append("adopted", result)
    rows = [
        [who, f"{earned:.0f}", f"{crashes:.2%}", status]
        for who, (earned, crashes, status) in {"The model": result["before"], "Improved": result["after"]}.items()
    ]
    words = (
        f"On the same {EPISODES} seeds Tether gives the model {result['ours']:.2f} and `evaluate_policy` "
        f"{result['theirs']:.2f}; no episode differs by more than {result['largest_gap']:.1g}. "
        f"The run's own comparison says `{against.status}`."
    )
    records.publish("adopted", f"{words}\n\n{records.table(['', 'Return', 'Crashes', 'Verdict'], rows)}", [result])


if __name__ == "__main__":
    main()
