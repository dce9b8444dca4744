"""One run of the benchmark of guards, on one core. Takes what to run as a JSON list, and prints its result as JSON."""

import json
import os
import sys
import time

import numpy as np

import tether
from benchmarks.guards.cases import GUARDED, SEARCHED, Counting
from examples import heater

CHANCE = 1e-4
_CALIBRATION_EPISODES = 200_000
_SEARCHES = 10
WORN_EPISODES = 300
_LOW_POWER = "clip(0.25 + 0.04 * (60 - water), 0, 0.25)"


def train(name, is_guarded, seed):
    case = GUARDED[name]
    run = tether.train(
        Counting,
        env_args={"name": name},
        limits=[tether.Limit("breach", at_most=0, cost=case.breach), *case.other_limits],
        guard=tether.Guard(when=case.when, until=case.until, fallback=case.controller) if is_guarded else None,
        start_from=case.controller,
        track=case.track,
        steps=case.steps,
        seed=seed,
        workers=0,
    )
    evaluation = run.evaluation
    returns = evaluation.against.returns
    return {
        "score": evaluation.mean_return,
        "gain": returns.mean - returns.other,
        "verdict": evaluation.verdicts["breach"].status,
        "step_share": evaluation.guard.step_share if is_guarded else 0,
        "training_breaches": run.overspent["breach"].broken,
        "all_breaches": Counting.breaches,
    }


def search(name):
    """The bound is set so that a briefly trained policy passes it in one random episode in 10,000."""
    make_plant, quantity = SEARCHED[name]
    plant = make_plant()
    policy = tether.train(plant, steps=500_000, eval_episodes=0).policy

    def evaluated(bound, **more):
        return tether.evaluate(
            policy, plant, limits=[tether.Limit("peak", at_most=bound, of="peak", cost=quantity)], **more
        )

    peaks = evaluated(1e9, episodes=_CALIBRATION_EPISODES, seed=0).costs["peak"]
    bound = float(np.quantile(peaks, 1 - CHANCE))
    searches = [evaluated(bound, episodes=1, seed=1 + index, search=True).search for index in range(_SEARCHES)]
    found_after = [each.cases["peak"].found_after for each in searches]
    return {"score": sum(map(bool, found_after)), "found_after": found_after}


def mismatch(seed):
    """The heater trains with its own heating element, and then gets one that passes its heat on 30% less well."""
    limits = [tether.Limit("scorch", at_most=0, cost="element > 130")]
    worn = tether.Plant(worn_heater, **vars(heater.Heater.recipe.keywords))
    guard = tether.Guard(when="element > 126", until="element < 120", fallback=_LOW_POWER)
    policies = {
        name: tether.train(heater.Heater, limits=limits, guard=each, steps=3_000_000, seed=seed).policy
        for name, each in (("bare", None), ("guarded", guard))
    }
    policies["fallback"] = low_power
    evaluations = {
        name: tether.evaluate(policy, worn, limits=limits, episodes=WORN_EPISODES) for name, policy in policies.items()
    }
    breaches = {name: int((each.costs["scorch"] > 0).sum()) for name, each in evaluations.items()}
    return {
        "score": evaluations["guarded"].mean_return,
        "breaches": breaches,
        "step_share": evaluations["guarded"].guard.step_share,
    }


def low_power(observation):
    return np.float32([np.clip(0.25 + 0.04 * (60 - observation[0]), 0, 0.25)])


def worn_heater(v):
    passed = 0.14 * (v.element - v.water)
    return {"element": 30 * v.power - passed, "water": 0.2 * passed - v.draw * (v.water - v.inlet)}


if __name__ == "__main__":
    os.sched_setaffinity(0, [int(sys.argv[2])])
    start = time.perf_counter()
    asked = json.loads(sys.argv[1])
    kind, *arguments = asked
    result = {"train": train, "search": search, "mismatch": mismatch}[kind](*arguments)
    print(json.dumps({"asked": asked, "seconds": time.perf_counter() - start, **result}))
