"""Writes the tables of the process-control benchmark from its stored results."""

import statistics
from collections import Counter

from benchmarks import records
from benchmarks.process_control.cases import CASES, EXCHANGER_VARIANTS, SET_ASIDE, TUNED_ON
from benchmarks.score_tables import figure

STORE = "process_control"
_COLUMNS = [
    "Steps",
    "The PID's return",
    "Each seed's return",
    "Comparison",
    "Inside the limits",
    "Largest offset (the PID's)",
    "Steady travel, over the PID's",
    "Seconds",
]


def results_of(name):
    found = [result for result in records.read(STORE) if result["asked"][0] == name]
    return sorted(found, key=lambda result: result["asked"])


def is_inside(result):
    return all(status in ("met", "likely") for status in result["verdicts"].values())


def error_ratio(results):
    """The policies' mean absolute error, as a share of the PID's."""
    return statistics.mean(result["policy"]["return"] / result["pid"]["return"] for result in results)


def _cells(name):
    results = results_of(name)
    pid = results[0]["pid"]
    policies = [result["policy"] for result in results]
    comparisons = Counter(result["comparison"] for result in results if result["comparison"])
    return [
        f"{CASES[name].steps // 1000}k",
        figure(pid["return"]),
        ", ".join(figure(policy["return"]) for policy in policies),
        ", ".join(f"{count} {status}" for status, count in comparisons.items()),
        f"{sum(map(is_inside, results))} of {len(results)}" if CASES[name].limits else "",
        f"{max(policy['offset'] for policy in policies):.2%} ({pid['offset']:.2%})",
        ", ".join(f"{policy['steady_travel'] / pid['steady_travel']:.1f}" for policy in policies),
        f"{statistics.median(result['seconds'] for result in results):.0f}",
    ]


def _publish_suite():
    cases = {name: case for name, case in (TUNED_ON | SET_ASIDE).items() if results_of(name)}
    rows = [
        [f"{name}, set aside" if name in SET_ASIDE else name, case.description, *_cells(name)]
        for name, case in cases.items()
    ]
    used = [result for name in cases for result in results_of(name)]
    records.publish("process control: suite", records.table(["Plant", "Difficulty", *_COLUMNS], rows), used)


def _publish_variants():
    cases = {name: case for name, case in EXCHANGER_VARIANTS.items() if results_of(name)}
    rows = [[case.description, *_cells(name)] for name, case in cases.items()]
    used = [result for name in cases for result in results_of(name)]
    records.publish("process control: exchanger", records.table(["The exchanger", *_COLUMNS], rows), used)


def _publish_corners():
    results = results_of("randomised")
    rows = []
    for index, pid in enumerate(results[0]["pid"]["corners"] if results else ()):
        corners = [result["policy"]["corners"][index] for result in results]
        cells = [
            f"{', '.join(figure(corner[name]) for corner in corners)} ({figure(pid[name])})"
            for name in ("return", "overshoot", "travel")
        ]
        rows.append([pid["at"]["gain"], pid["at"]["delay"], *cells])
    header = ["Gain", "Delay", "Each seed's return (the PID's)", "Largest overshoot", "Mean travel"]
    records.publish("process control: corners", records.table(header, rows), results)


def publish():
    _publish_suite()
    _publish_variants()
    _publish_corners()
