"""One run of the score benchmark, on one core. Takes its settings as JSON, and prints its result as JSON."""

import contextlib
import json
import os
import sys
import time

import numpy as np

from benchmarks.suites import CONTROLLER, RANDOM

# The figures that are kept, in eighths of the run, beside the score.
_WATCHED = ("return", "saturated_share", "q", "spread")
_CONTROLLER_EPISODES = 500


def exact_chances(policy, states):
    from tether.spaces import Observation

    chances = np.asarray(policy.controller.actor(Observation((np.arange(states),))).chances[:, 0])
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
        "inside": all(verdict.status == "met" for verdict in verdicts),
    }


def score_controller(table):
    from benchmarks import plants
    from tether.envs.costs import Step
    from tether.judging.verdict import Costs, judge
    from tether.storage import config

    plant, limits, start = (
        getattr(plants, table["env"].rpartition(":")[2]),
        config.limits_of(table),
        time.perf_counter(),
    )
    env, costs, episodes = plant(), [limit.as_cost() for limit in limits], []
    for seed in range(_CONTROLLER_EPISODES):
        controller, observation, rows, ended = plants.CONTROLLERS[plant](), env.reset(seed=seed)[0], [], False
        while not ended:
            action = controller.act(observation)
            reached, reward, *ends, info = env.step(action)
            step = Step(observation, action, info, reached, None, reward, *ends, env)
            rows.append([1, reward, *(cost.at(step) for cost in costs)])
            observation, ended = reached, any(ends)
        episodes.append(np.sum(rows, 0))
    lengths, returns, *sums = np.transpose(episodes)
    verdicts = [judge(Costs(limit, each, lengths)) for limit, each in zip(limits, sums, strict=True)]
    return {"score": returns.mean(), **summarised(verdicts), "seconds": round(time.perf_counter() - start, 1)}


def score_random(table):
    from tether.envs.check import check
    from tether.storage import config

    start, untrained = time.perf_counter(), {key: table[key] for key in table.keys() - {"algo", "steps"}}
    with contextlib.closing(config.to_plan(untrained).environment()) as environment:
        returns = check(environment, table["eval_episodes"], longest=10**6).returns
    return {"score": np.mean(returns), **summarised([]), "seconds": round(time.perf_counter() - start, 1)}


def score(table):
    from benchmarks.tasks import Tabular
    from tether.runs.observer import Observer
    from tether.runs.train import begin
    from tether.storage import config
    from tether.training.cluster import Membership

    problem = Tabular(table["seed"]) if table["env"].endswith(":Tabular") else None
    if problem:
        limits = dict(zip(("first", "second"), problem.limits.tolist(), strict=True))
        table = {**table, "env_args": {"problem": table["seed"]}, "limits": limits}
    plan, start = config.to_plan(table), sum(os.times()[:4])
    run = begin(plan, None, Observer(), Membership())
    result = {
        "score": run.evaluation.mean_return,
        **summarised(run.evaluation.verdicts.values()),
        # Of the processor, its child processes' included, so that other work on the core does not count.
        "seconds": round(sum(os.times()[:4]) - start, 1),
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
    scorer = {CONTROLLER: score_controller, RANDOM: score_random}.get(asked.get("algo"), score)
    print(json.dumps({"asked": asked, **scorer(asked)}))
