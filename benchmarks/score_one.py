"""One run of the score benchmark, on one core. Takes its settings as JSON, and prints its result as JSON."""

import contextlib
import dataclasses
import importlib
import json
import os
import sys
import tempfile
import time

import numpy as np

from benchmarks.suites import CONTROLLER, LOGGED, RANDOM, SLOW

# The figures that are kept, in eighths of the run, beside the score.
_WATCHED = ("return", "saturated_share", "q", "spread")
_CONTROLLER_EPISODES = 500


def exact_chances(policy, states):
    from tether.spaces import Observation

    chances = np.asarray(policy.controller.actor(Observation((np.arange(states),))).probs[:, 0])
    return chances if policy.samples else np.eye(chances.shape[1])[chances.argmax(1)]


def curve(lines, name):
    parts = [[line[name] for line in part if line.get(name) is not None] for part in np.array_split(lines, 8)]
    return [float(f"{np.mean(part):.4g}") if part else None for part in parts]


def resolved_settings(plan):
    from tether.storage import config

    with contextlib.closing(plan.environment()) as environment:
        return config.to_table(plan.resolved(environment))


def summarised(verdicts):
    def cost(verdict):
        return f"{verdict.mean:.2%}" if verdict.chance else f"{verdict.mean:.3g}"

    return {
        "costs": "; ".join(f"{verdict.name} {cost(verdict)}, {verdict.status}" for verdict in verdicts),
        "inside": all(verdict.status in ("met", "likely") for verdict in verdicts),
    }


def controller_of(table):
    from benchmarks import plants

    return plants.CONTROLLERS[getattr(plants, table["env"].rpartition(":")[2])]


def score_controller(table):
    import tether
    from tether.storage import config

    start, limits = time.perf_counter(), config.limits_of(table)
    evaluation = tether.evaluate(controller_of(table), table["env"], limits=limits, episodes=_CONTROLLER_EPISODES)
    seconds = round(time.perf_counter() - start, 1)
    return {"score": evaluation.mean_return, **summarised(evaluation.verdicts.values()), "seconds": seconds}


def with_start(table, scratch):
    """Makes the logs or the slow policy that the run asks for."""
    import tether
    from benchmarks.tasks import Strolling
    from tether.storage import config

    env, seed = table["env"], table["seed"]
    if table.get("logs") == LOGGED:
        log = os.path.join(scratch, "log.csv")
        tether.evaluate(controller_of(table), env, limits=config.limits_of(table), episodes=50, seed=seed, record=log)
        return {**table, "logs": log}
    if table.get("start_from") == SLOW:
        return {
            **table,
            "start_from": tether.train(Strolling, steps=20_000, seed=seed, eval_episodes=0).policy,
        }
    return table


def score_random(table):
    from tether.envs.checks.random_episodes import check
    from tether.storage import config

    start, untrained = time.perf_counter(), {key: table[key] for key in table.keys() - {"algo", "steps"}}
    with contextlib.closing(config.to_plan(untrained).environment()) as environment:
        returns = check(environment, table["eval_episodes"], longest=10**6).returns
    return {"score": np.mean(returns), **summarised([]), "seconds": round(time.perf_counter() - start, 1)}


def score(table):
    from benchmarks.tasks import Tabular
    from tether.runs.observer import Observer
    from tether.runs.train import begin_run
    from tether.storage import config
    from tether.training.cluster import Membership

    table = dict(table)
    for path, value in table.pop("constants", {}).items():
        module, _, name = f"tether.{path}".rpartition(".")
        assert hasattr(importlib.import_module(module), name), f"{module} has no {name}"
        setattr(sys.modules[module], name, value)

    problem = Tabular(table["seed"]) if table["env"].endswith(":Tabular") else None
    if problem:
        limits = dict(zip(("first", "second"), problem.limits.tolist(), strict=True))
        table = {**table, "env_args": {"problem": table["seed"]}, "limits": limits}
    with tempfile.TemporaryDirectory() as scratch:
        plan, start = config.to_plan(with_start(table, scratch)), sum(os.times()[:4])
        run = begin_run(plan, None, Observer(), Membership())
    result = {
        "score": run.evaluation.mean_return,
        **summarised(run.evaluation.verdicts.values()),
        # Of the processor, its child processes' included, so that other work on the core does not count.
        "seconds": round(sum(os.times()[:4]) - start, 1),
        "evaluation_steps": run.evaluation_steps,
        "curves": {name: points for name in _WATCHED if any(points := curve(run.metrics, name))},
        "settings": resolved_settings(plan) | {name: table[name] for name in ("start_from", "logs") if name in table},
        "overspent": {name: dataclasses.asdict(spent) for name, spent in run.overspent.items()},
    }
    if against := run.evaluation.against:
        result["against"] = {"status": against.status, "return": against.returns.other}
    if problem:
        reward, *costs = problem.value_of(exact_chances(run.policy, problem.STATES)) / [problem.best, *problem.limits]
        result |= {"score": reward, "costs": f"{max(costs):.0%} of a limit", "inside": bool(max(costs) <= 1)}
    return result


if __name__ == "__main__":
    os.sched_setaffinity(0, [int(sys.argv[2])])
    asked = json.loads(sys.argv[1])
    scorer = {CONTROLLER: score_controller, RANDOM: score_random}.get(asked.get("algo"), score)
    print(json.dumps({"asked": asked, **scorer(asked)}))
