"""Writes the tables of guards and searches from their stored results."""

import statistics

from benchmarks import records
from benchmarks.guards.cases import GUARDED
from benchmarks.guards.run_one import WORN_EPISODES
from benchmarks.score_tables import figure

STORE = "guards"


def _listed(results, value):
    return ", ".join(str(value(result)) for result in results)


def _training_rows():
    for name in GUARDED:
        for is_guarded in (False, True):
            if results := records.beginning_with(STORE, "train", name, is_guarded):
                yield [
                    f"{name}, guarded" if is_guarded else name,
                    _listed(results, lambda result: figure(result["gain"])),
                    f"{sum(result['verdict'] == 'met' for result in results)} of {len(results)}",
                    f"{max(result['step_share'] for result in results):.2%}" if is_guarded else "",
                    _listed(results, lambda result: result["training_breaches"]),
                    _listed(results, lambda result: result["all_breaches"]),
                ]


def _publish_training():
    header = [
        "Plant",
        "Each seed's gain",
        "`met`",
        "Guarded steps, at most",
        "Breaches in training",
        "In the whole run",
    ]
    records.publish(
        "guards: training", records.table(header, [*_training_rows()]), records.beginning_with(STORE, "train")
    )


def _publish_mismatch():
    results = records.beginning_with(STORE, "mismatch")
    controllers = {
        "bare": "The policy without a guard",
        "fallback": "The fallback alone",
        "guarded": "The guarded policy",
    }
    rows = [
        [words, _listed(results, lambda result, key=key: result["breaches"][key])] for key, words in controllers.items()
    ]
    records.publish("guards: mismatch", records.table(["Controller", f"Breaches in {WORN_EPISODES}"], rows), results)


def _publish_searches():
    results = records.beginning_with(STORE, "search")
    rows = []
    for result in results:
        found_after = [episodes for episodes in result["found_after"] if episodes]
        median = f"{statistics.median(found_after):.0f}" if found_after else ""
        rows.append([result["asked"][1], f"{len(found_after)} of {len(result['found_after'])}", median])
    header = ["Plant", "Searches that found a breach in 1,000 episodes", "Their median number of episodes"]
    records.publish("guards: search", records.table(header, rows), results)


def publish():
    _publish_training()
    _publish_mismatch()
    _publish_searches()
