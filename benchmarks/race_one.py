"""One run of the race: `python -m benchmarks.race_one CONTENDER TASK SEED CORE`. Its clock starts before any import."""

import importlib.metadata
import json
import os
import statistics
import sys
import tempfile
import time

# The return to reach, as the mean of the last so many episodes of training.
GOALS, EPISODES = {"HalfCheetah-v5": 5000, "Walker2d-v5": 3000, "LunarLanderContinuous-v3": 200}, 10
MOST_SECONDS = 1200
CONTENDERS = {
    "default": "Tether",
    "ppo": "Tether's PPO",
    "sb3-ppo": "Stable-Baselines3 PPO",
    "sbx-sac": "SBX SAC",
    "sbx-crossq": "SBX CrossQ",
}


def tether_run(contender, task, seed, note):
    import tether

    def callback(line):
        return note(line["steps"], [line["return"]] * line["episodes"])

    # The peers keep no compiled code either.
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TETHER_CACHE"] = cache
        tether.train(task, tether.PPO() if contender == "ppo" else None, seed=seed, eval_episodes=0, callback=callback)


def peer_run(contender, task, seed, note):
    if contender == "sb3-ppo":
        from stable_baselines3 import PPO as Rule
    else:
        import sbx

        Rule = sbx.SAC if contender == "sbx-sac" else sbx.CrossQ
    model = Rule("MlpPolicy", task, seed=seed)

    def callback(names, _):
        return not note(model.num_timesteps, [x["episode"]["r"] for x in names["infos"] if "episode" in x])

    model.learn(10**9, callback=callback)


def race(contender, task, seed):
    start, returns, peer = time.perf_counter(), [], contender.startswith("sb")
    result = {"run": [contender, task, seed], "peer": peer, "arrived": False}

    def note(steps, more):
        """True once it has arrived, or the time is up."""
        returns.extend(map(float, more))
        result.update(steps=steps, seconds=time.perf_counter() - start)
        if more:
            result["score"] = statistics.mean(returns[-EPISODES:])
            result["arrived"] = len(returns) >= EPISODES and result["score"] >= GOALS[task]
        return result["arrived"] or result["seconds"] >= MOST_SECONDS

    (peer_run if peer else tether_run)(contender, task, seed, note)
    if peer:
        result["peers"] = {name: importlib.metadata.version(name) for name in ("stable-baselines3", "sbx-rl", "torch")}
    return result


if __name__ == "__main__":
    os.sched_setaffinity(0, [int(sys.argv[4])])
    print(json.dumps(race(*sys.argv[1:3], int(sys.argv[3]))))
