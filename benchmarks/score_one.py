"""One run of the score benchmark, on one core. Takes its settings as JSON, and prints its result as JSON."""

import contextlib
import json
import os
import sys
import time

import numpy as np

# The figures that are kept, in eighths of the run, beside the score.
_WATCHED = ("return", "saturated_share", "q", "spread")


def exact_chances(policy, states):
    from tether.spaces import Observation

    chances = np.asarray(policy.controller.actor(Observation((np.arange(states),))).chances[:, 0])
    return chances if policy.samples else np.eye(chances.shape[1])[chances.argmax(1)]


def curve(lines, name):
    parts = [[line[name] for line in part if line.get(name) is not None] for part in np.array_split(lines, 8)]
    return [float(f"{np.mean(part):.4g}") if part else None for part in parts]


def resolved_settings(plan):
    from tether.runs import config

    with contextlib.closing(plan.environment()) as environment:
        return config.to_table(plan.resolved(environment))


def score(table):
    from benchmarks.tasks import Tabular
    from tether.runs import config
    from tether.runs.observer import Observer
    from tether.runs.train import begin
    from tether.training.cluster import Membership

    problem = Tabular(table["seed"]) if table["env"].endswith(":Tabular") else None
    if problem:
        limits = dict(zip(("first", "second"), problem.limits.tolist(), strict=True))
        table = {**table, "env_args": {"problem": table["seed"]}, "limits": limits}
    plan, start = config.to_plan(table), time.perf_counter()
    run = begin(plan, None, Observer(), Membership())
    verdicts = run.evaluation.verdicts.values()
    result = {
        "score": run.evaluation.mean_return,
        "costs": ", ".join(f"cost {verdict.mean:.1f}, {verdict.status}" for verdict in verdicts),
        "inside": all(verdict.status == "met" for verdict in verdicts),
        "seconds": round(time.perf_counter() - start, 1),
        "evaluation_steps": run.evaluation_steps,
        "curves": {name: points for name in _WATCHED if any(points := curve(run.metrics, name))},
        "settings": resolved_settings(plan),
    }
    if problem:
        reward, *costs = problem.value_of(exact_chances(run.policy, problem.STATES)) / [problem.best, *problem.limits]
        result |= {"score": reward, "costs": f"{max(costs):.0%} of a limit", "inside": bool(max(costs) <= 1)}
    return result


if __name__ == "__main__":
    os.sched_setaffinity(0, [int(sys.argv[2])])
    asked = json.loads(sys.argv[1])
    print(json.dumps({"asked": asked, **score(asked)}))
