"""Writes the README's figures from the stored results."""

import math
import statistics
from collections import Counter

from benchmarks import records, score_tables, speed
from benchmarks.predictive import tables as predictive
from benchmarks.predictive.plants import SPREAD
from benchmarks.process_control import cases, tables
from benchmarks.race_one import COMPILED_PENDULUM, CONTENDERS, GOALS
from benchmarks.score_tables import figure, mean_of, so_far
from benchmarks.suites import COMPARED, CONTROLLER, PUBLISHED, SET_ASIDE, SUITES

_LIMITS = {
    "Motor": "A motor that must never trip",
    "Reactor": "A reactor that must never overheat",
    "Lander": "A lander that may crash in 1% of runs, on a fuel budget",
}
_SPEEDS = {
    ("cheetah", "ppo", "sb3-ppo"): "PPO on HalfCheetah",
    ("replay", "replay", "sbx-sac"): "The default algorithm on HalfCheetah",
}


def median_time(runs):
    """One that never arrived counts as slower than any that did, and of two in the middle it is the slower."""
    return statistics.median_high(x["seconds"] if x["arrived"] else math.inf for x in runs)


def _seeds(count):
    return f"on {count} seed{'s' * (count > 1)}"


def _race(used):
    def timed(runs):
        return f"{seconds:.0f} s" if (seconds := median_time(runs)) < math.inf else "Not reached"

    for task, goal in GOALS.items():
        runs = {name: [x for x in records.read("race") if x["run"][:2] == [name, task]] for name in CONTENDERS}
        ours, peers = runs["default"], [name for name, each in runs.items() if each and each[0]["peer"]]
        if not (ours and peers) or task == COMPILED_PENDULUM:
            continue
        used += ours
        first = min(peers, key=lambda name: (median_time(runs[name]), -sum(x["arrived"] for x in runs[name])))
        beside = f"The fastest of {len(peers)} peers, {CONTENDERS[first]}: "
        if median_time(runs[first]) < math.inf:
            beside += f"{timed(runs[first])}, {_seeds(len(runs[first]))}"
        else:
            minutes = max(x["seconds"] for x in runs[first]) // 60
            arrivals = sum(x["arrived"] for x in runs[first])
            beside += f"{arrivals} of {len(runs[first])} seeds arrived in {minutes:.0f} minutes"
        machines = {x["processor"] for name in ("default", first) for x in runs[name]}
        yield (
            f"{task.rpartition('-')[0]}: from launch to a return of {goal}, on one core",
            f"{timed(ours)}, the median {_seeds(len(ours))}",
            beside + "; machines differ" * (len(machines) > 1),
        )


def _process_control(used):
    for plants, words in ((cases.TUNED_ON, "that were tuned on"), (cases.SET_ASIDE, "set aside from tuning")):
        results = [result for name in plants for result in tables.results_of(name)]
        if not results:
            continue
        used += results
        comparisons = Counter(result["comparison"] for result in results)
        yield (
            f"{len(plants)} process plants {words}: error, as a share of a tuned PID's",
            f"{tables.error_ratio(results):.2f}; `better` in {comparisons['better']} of {len(results)} runs, "
            f"and `worse` in {comparisons['worse']}",
            "The PID: 1",
        )


def _predictive(used):
    for spread, words in ((0, ""), (SPREAD, f", with parameters within ±{SPREAD:.0%}")):
        pairs = predictive.compared(spread).values()
        policies = [policy for _, each in pairs for policy in each]
        if not policies:
            continue
        used += policies
        ratios = [predictive.cost_ratio(*pair) for pair in pairs]
        broken = sum(mpc["breaches"] > 0 for mpc, _ in pairs)
        yield (
            f"{len(pairs)} plants from equations{words}: cost, as a share of nonlinear MPC's",
            f"{min(ratios):.2f} to {max(ratios):.2f}; every limit `met` in {sum(map(predictive.is_met, policies))} of "
            f"{len(policies)} runs",
            f"do-mpc{', on the nominal model' if spread else ''}: 1; it breaks a limit on {broken} of the plants",
        )
    ratios = [times["mpc"] / times["c"] for times in predictive.step_times().values()]
    if ratios:
        speeds = f"{round(min(ratios), -2):,.0f}× to {round(max(ratios), -2):,.0f}×"
        yield "The same plants: speed of a step of the exported C", speeds, "do-mpc: 1×"


def _plants(used):
    for plant, words in _LIMITS.items():
        rows = {row.algo: row for row in SUITES["plants"] if row.env.endswith(plant)}
        ours, theirs = so_far(rows[None]), so_far(rows[CONTROLLER])
        used += ours
        met = f"inside its limits on {sum(x['inside'] for x in ours)} of {len(ours)} seeds"
        yield (
            f"{words}: return after {rows[None].steps // 1000}k steps",
            f"{figure(mean_of(ours))}, {met}",
            f"Its controller: {figure(mean_of(theirs))}",
        )


def _scores(used):
    ours, sacs = score_tables.overall("set-aside")
    used += [x for task in SET_ASIDE for algo in COMPARED for x in so_far(task.row(algo))]
    words = f"{len(SET_ASIDE)} tasks set aside from tuning, from random (0) to the best known (1)"
    yield words, "{:.2f}; worst {:.2f}".format(*ours), "Tether's SAC: {:.2f}; worst {:.2f}".format(*sacs)
    robots = [so_far(row) for row in SUITES["robots"] if row.algo == "replay-trpo"]
    used += [x for each in robots for x in each]
    mean = f"{score_tables.over_robots('replay-trpo'):.0f}, {_seeds(min(map(len, robots)))}"
    yield (
        "Four robots that were tuned on: geometric mean return after 1M steps",
        mean,
        f"Tianshou: {PUBLISHED['replay-trpo']}",
    )


def _speeds(used):
    groups = {result["group"]: result for result in records.read("speed")}
    for (group, case, peer), words in _SPEEDS.items():
        used.append(groups[group])
        ratio = speed.speed_of(groups[group], case) / speed.speed_of(groups[group], peer)
        yield f"{words}: steps a second on two cores", f"{ratio:.1f}×", f"{speed.PEERS[peer]}: 1×"


def publish():
    used = []
    rows = [*_race(used), *_process_control(used), *_predictive(used), *_plants(used), *_scores(used), *_speeds(used)]
    records.publish("headline", records.table(["Measure", "Tether", "For comparison"], rows), used)
