"""Trains one case on one core, and prints its result as JSON. It takes [case, seed] as JSON, and the core.

The policy and the PID are then measured in a plain loop over `act` and `step`, on seeds that training never used.
"""

import itertools
import json
import os
import sys

import numpy as np

from benchmarks.process_control import pids
from benchmarks.process_control.cases import CASES

_MEASURED_SEEDS = range(1000, 1100)
# The long episodes are this many times as long as those of training.
_LONGER = 10


def trained(case, seed):
    import tether

    limits = []
    if case.limits:
        limits = [
            tether.Limit("overshoot", at_most=case.limits["overshoot"], of="peak"),
            tether.Limit("travel", at_most=case.limits["travel"]),
        ]
    return tether.train(
        case.plant,
        steps=case.steps,
        seed=seed,
        limits=limits,
        track=case.track,
        start_from=case.pid if case.from_pid else None,
        randomise=case.randomise,
    )


def usual_episodes(case, controller, **arguments):
    returns, travels, overshoots = pids.scores(case.plant(**arguments), controller, _MEASURED_SEEDS).T
    return {"return": returns.mean(), "travel": travels.mean(), "overshoot": overshoots.max()}


def long_episode(case, controller, place, load):
    """The mean errors and travel in the second half of a long episode.

    It starts in the middle of the set-points' ranges. Soon the set-points step to `place`, where 0 and 1 are the ends
    of those ranges, and the load steps to `load`.
    """
    low, high = np.array(case.set_point_ranges).T

    def script(time):
        if time < 10:
            return case.conditions((low + high) / 2, 0.0)
        return case.conditions(low + place * (high - low), load)

    length = _LONGER * case.plant().length
    env = case.plant(length=length, script=script)
    observation, _ = env.reset(seed=0)
    controller.reset()
    infos = []
    for _ in range(length):
        observation, _, has_failed, _, info = env.step(controller.act(observation))
        if has_failed:
            return np.full(len(low), np.inf), np.inf
        infos.append(info)
    later = infos[length // 2 :]
    errors = np.mean([info["error"] for info in later], 0) / (high - low)
    return errors, np.mean([info["travel"] for info in later])


def measured(case, controller):
    offsets = [long_episode(case, controller, place, load=0.5)[0] for place in (-0.5, 0.5, 1.5)]
    _, steady_travel = long_episode(case, controller, place=0.5, load=0.0)
    corners = [dict(zip(case.randomise, ends, strict=True)) for ends in itertools.product(*case.randomise.values())]
    return usual_episodes(case, controller) | {
        "offset": np.abs(offsets).max(),
        "steady_travel": steady_travel,
        "corners": [{"at": corner, **usual_episodes(case, controller, **corner)} for corner in corners if corner],
    }


def result_of(name, seed):
    case = CASES[name]
    start = sum(os.times()[:4])
    run = trained(case, seed)
    # This is the processor's time, with that of child processes, so that other work on the core does not count.
    seconds = round(sum(os.times()[:4]) - start, 1)
    policy = measured(case, run.policy)
    against = run.evaluation.against
    return {
        "asked": [name, seed],
        "score": policy["return"],
        "seconds": seconds,
        "verdicts": {name: verdict.status for name, verdict in run.evaluation.verdicts.items()},
        "comparison": against.status if against else None,
        "policy": policy,
        "pid": measured(case, case.pid()),
    }


if __name__ == "__main__":
    os.sched_setaffinity(0, [int(sys.argv[2])])
    print(json.dumps(result_of(*json.loads(sys.argv[1])), default=float))
