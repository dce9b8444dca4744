"""Writes the tables of the comparison with MPC from its stored results."""

import math
import statistics

from benchmarks import records
from benchmarks.predictive.plants import CASES, SET_ASIDE, SPREAD
from benchmarks.predictive.run_one import EPISODE_SEEDS, PCGYM_EPISODES
from benchmarks.score_tables import figure

STORE = "predictive"


def results_of(*asked):
    return records.beginning_with(STORE, *asked)


def is_met(result):
    return all(status == "met" for status in result["verdicts"].values())


def compared(spread):
    """For each plant that has both, MPC's result and those of the policies."""
    pairs = {name: (results_of("mpc", name, spread), results_of("default", name, spread)) for name in CASES}
    return {name: (baseline[0], policies) for name, (baseline, policies) in pairs.items() if baseline and policies}


def cost_ratio(mpc, policies):
    return statistics.mean(policy["score"] for policy in policies) / mpc["score"]


def _publish_costs(title, spread):
    rows = [
        [
            f"{name}, set aside" if name in SET_ASIDE else name,
            figure(mpc["score"]),
            f"{mpc['breaches']} of {len(EPISODE_SEEDS)}",
            ", ".join(figure(policy["score"]) for policy in policies),
            f"{cost_ratio(mpc, policies):.2f}",
            f"{sum(map(is_met, policies))} of {len(policies)}",
            f"{statistics.median(policy['seconds'] for policy in policies):.0f}",
        ]
        for name, (mpc, policies) in compared(spread).items()
    ]
    header = ["Plant", "MPC's return", "MPC's breaches", "Each seed's return", "Cost, over MPC's", "Every limit `met`"]
    used = [policy for _, policies in compared(spread).values() for policy in policies]
    records.publish(title, records.table([*header, "Seconds"], rows), used)


def step_times():
    """The microseconds of a step of the exported C and of MPC, by plant."""
    return {result["asked"][1]: result["microseconds"] for result in results_of("default") if "microseconds" in result}


def _publish_step_times():
    rows = [
        [name, f"{times['c']:.2g}", f"{times['mpc']:,.0f}", f"{round(times['mpc'] / times['c'], -2):,.0f}×"]
        for name, times in step_times().items()
    ]
    records.publish("predictive: steps", records.table(["Plant", "C, µs", "MPC, µs", "Ratio"], rows))


def _race_figures():
    """For each seed, ReplayTRPO's final return, its seconds, and the seconds in which ModelGradient got there."""
    for replay, gradient in zip(results_of("race", "replay-trpo"), results_of("race", "model-gradient"), strict=False):
        arrivals = [
            seconds for seconds, score, is_inside in gradient["curve"] if is_inside and score >= replay["score"]
        ]
        yield replay["score"], replay["curve"][-1][0], min(arrivals, default=math.inf)


def _publish_checks():
    on_pcgym = [result["pcgym"] for result in results_of("default", "reactor", 0)]
    linear = results_of("riccati")
    rows = [
        [
            f"The reactor's policies, in {PCGYM_EPISODES:,} episodes of PC-Gym's own simulator",
            "; ".join(f"{figure(each['score'])} ({', '.join(each['verdicts'].values())})" for each in on_pcgym),
        ],
        [
            "Two masses and a spring: the cost above that of the Riccati solution",
            "; ".join(f"{result['score'] / result['optimum'] - 1:.4%}" for result in linear),
        ],
        [
            "The reactor: seconds from launch to ReplayTRPO's final return, and ReplayTRPO's own",
            "; ".join(f"{own:.0f} of {theirs:.0f} (to {figure(score)})" for score, theirs, own in _race_figures()),
        ],
    ]
    records.publish("predictive: checks", records.table(["Measure", "Each seed"], rows), linear + results_of("race"))


def publish():
    _publish_costs("predictive: nominal", 0)
    _publish_costs("predictive: uncertain", SPREAD)
    _publish_step_times()
    _publish_checks()
