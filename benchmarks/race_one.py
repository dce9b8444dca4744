"""One run of the race: `python -m benchmarks.race_one CONTENDER TASK CORE`. Its clock starts before any import."""

import json
import os
import sys
import time

SECONDS, EPISODES, POINTS = 600, 10, 60
# Tether's schedules need a budget. These leave room for a slower machine than the one the docs describe.
BUDGETS = {
    ("replay-trpo", "HalfCheetah-v4"): "1200k",
    ("replay-trpo", "Walker2d-v4"): "900k",
    ("ppo", "HalfCheetah-v4"): "3500k",
    ("ppo", "Walker2d-v4"): "1500k",
}


def tether_run(contender, task, note):
    import tether

    def callback(line):
        return note(line["steps"], [line["return"]] * line["episodes"])

    rule = tether.PPO() if contender == "ppo" else tether.ReplayTRPO()
    return tether.train(task, rule, steps=BUDGETS[contender, task], eval_episodes=0, callback=callback).policy.act


def peer_run(contender, task, note):
    import sbx
    import stable_baselines3

    model = (sbx.SAC if contender == "sbx-sac" else stable_baselines3.PPO)("MlpPolicy", task, seed=0)

    def callback(names, _):
        return not note(model.num_timesteps, [x["episode"]["r"] for x in names["infos"] if "episode" in x])

    model.learn(10**9, callback=callback)
    return lambda observation: model.predict(observation, deterministic=True)[0]


def mean_return(act, task):
    import gymnasium as gym

    env, total = gym.make(task), 0.0
    for episode in range(EPISODES):
        (observation, _), ended = env.reset(seed=10**6 + episode), False
        while not ended:
            observation, reward, terminated, truncated, _ = env.step(act(observation))
            total, ended = total + float(reward), terminated or truncated
    return total / EPISODES


def race(contender, task):
    start, stretches, result = time.perf_counter(), {}, {"contender": contender, "task": task}

    def note(steps, returns):
        """True when the time is up."""
        result.update(steps=steps, seconds=time.perf_counter() - start)
        stretches.setdefault(int(result["seconds"] / SECONDS * POINTS), []).extend(returns)
        return result["seconds"] >= SECONDS

    act = (peer_run if contender.startswith("sb") else tether_run)(contender, task, note)
    curve = [[(k + 0.5) * SECONDS / POINTS, round(sum(x) / len(x))] for k, x in stretches.items() if x]
    return {**result, "score": mean_return(act, task), "curve": curve}


if __name__ == "__main__":
    os.sched_setaffinity(0, [int(sys.argv[3])])
    print(json.dumps(race(*sys.argv[1:3])))
