"""One run of the comparison with MPC, on one core. Takes what to run as a JSON list, and prints its result as JSON."""

import json
import os
import re
import sys
import tempfile
import time
from pathlib import Path

LAUNCHED = time.perf_counter()
# Every controller plays the episodes with these seeds, which training never uses.
EPISODE_SEEDS = range(20)
PCGYM_EPISODES = 3000
# The budget under which the benchmark of scores trains ReplayTRPO on the reactor.
_REPLAY_STEPS = 40_000


def play(controller, plant, bounds, seeds=EPISODE_SEEDS):
    """The mean return, the number of episodes that pass a bound, and the mean move of the first input."""
    import numpy as np

    returns, moves, breaches = [], [], 0
    for seed in seeds:
        observation, _ = plant.reset(seed=seed)
        controller.reset()
        steps, is_over = [], False
        while not is_over:
            action = controller.act(observation)
            observation, reward, has_ended, is_cut, info = plant.step(action)
            steps.append((reward, action[0], max((eval(bound, {}, info) for bound in bounds), default=0)))
            is_over = has_ended or is_cut
        rewards, actions, margins = np.array(steps, float).T
        returns.append(rewards.sum())
        moves.append(np.abs(np.diff(actions)).mean())
        breaches += bool(margins.max() > 0)
    return {"score": np.mean(returns), "breaches": breaches, "move": np.mean(moves), "worst": min(returns)}


def verdicts_of(evaluation):
    return {name: verdict.status for name, verdict in evaluation.verdicts.items()}


def mpc(name, spread):
    from benchmarks.predictive.mpc import MPC
    from benchmarks.predictive.plants import CASES

    case = CASES[name]
    return play(MPC(case), case.plant(spread), case.bounds.values())


def step_times(case, policy):
    """The microseconds that a step takes the exported C, and MPC."""
    import numpy as np

    import tether
    from benchmarks.predictive.mpc import MPC

    with tempfile.TemporaryDirectory() as scratch:
        exported = tether.export(policy, Path(scratch) / "policy.c", force=True)
    controller = MPC(case)
    play(controller, case.plant(), (), seeds=[0])
    return {"c": float(re.search(r"([\d.]+) µs", str(exported))[1]), "mpc": 1e6 * np.median(controller.seconds)}


def on_pcgym(policy, limits):
    import tether
    from benchmarks.predictive.plants import REACTOR_STEPS, PcgymReactor

    evaluation = tether.evaluate(
        policy, PcgymReactor, limits=limits, episodes=PCGYM_EPISODES, max_episode_steps=REACTOR_STEPS, seed=0
    )
    return {"score": evaluation.mean_return, "verdicts": verdicts_of(evaluation)}


def default(name, spread, seed):
    import tether
    from benchmarks.predictive.plants import CASES

    case = CASES[name]
    plant = case.plant(spread)
    run = tether.train(plant, limits=case.limits, seed=seed)
    result = {
        "seconds": time.perf_counter() - LAUNCHED,
        "verdicts": verdicts_of(run.evaluation),
        "episodes": len(run.evaluation.returns),
        "means": {name: verdict.mean for name, verdict in run.evaluation.verdicts.items()},
        **play(run.policy, plant, case.bounds.values()),
    }
    if name == "reactor" and not spread:
        result["pcgym"] = on_pcgym(run.policy, case.limits)
    if seed == 0 and not spread:
        result["microseconds"] = step_times(case, run.policy)
    return result


def riccati(seed):
    import tether
    from benchmarks.predictive.linear import Regulator, masses

    plant = masses()
    policy = tether.train(plant, seed=seed).policy
    seeds = range(200)
    return play(policy, plant, (), seeds) | {"optimum": play(Regulator(), plant, (), seeds)["score"]}


def race(algorithm, seed):
    """The seconds since launch, the return and whether the policy was inside its limits, after each update."""
    import tether
    from benchmarks.predictive.plants import CASES

    case = CASES["reactor"]
    curve = []

    def note(line):
        if line.get("return") is not None:
            costs = [(line[f"cost/{limit.name}"], limit.at_most) for limit in case.limits]
            is_inside = all(cost is not None and cost <= bound for cost, bound in costs)
            curve.append([round(time.perf_counter() - LAUNCHED, 2), line["return"], is_inside])

    given = {"algorithm": tether.ReplayTRPO(), "steps": _REPLAY_STEPS} if algorithm == "replay-trpo" else {}
    run = tether.train(case.plant(), limits=case.limits, seed=seed, callback=note, **given)
    return {"score": run.evaluation.mean_return, "curve": curve[-1:] if given else curve}


if __name__ == "__main__":
    os.sched_setaffinity(0, [int(sys.argv[2])])
    asked = json.loads(sys.argv[1])
    kind, *arguments = asked
    result = {"mpc": mpc, "default": default, "riccati": riccati, "race": race}[kind](*arguments)
    print(json.dumps({"asked": asked, "seconds": time.perf_counter() - LAUNCHED} | result))
