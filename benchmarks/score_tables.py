"""Writes the docs' tables of scores from the stored results."""

import statistics
import sys

from scipy.stats import trim_mean

from benchmarks import records
from benchmarks.suites import (
    ABLATIONS,
    COMPARED,
    CONTROLLER,
    PUBLISHED,
    RANDOM,
    ROBOT_TARGETS,
    ROBOTS,
    SUITES,
    WIDE,
)

# The most by which the default may trail SAC on a task that was set aside.
_MAX_BEHIND = 0.1


def so_far(row):
    stored = records.read("scores")
    return [x for run in row.runs for x in stored if x["asked"] == run]


def figure(value):
    return f"{value:.0f}" if abs(value) >= 50 else f"{value:.3g}"


def mean_of(found):
    return statistics.mean(x["score"] for x in found)


def _seeds(found):
    return ", ".join(figure(x["score"]) + (f" ({x['costs']})" if x["costs"] else "") for x in found)


def _cell(row):
    found = so_far(row)
    return f"**{figure(mean_of(found))}** ({_seeds(found)})" if found else "not run"


def _missed(*words):
    print("target missed:", *filter(None, words), file=sys.stderr)
    return False


def _by_row(rows):
    lines, passed = [], True
    for row in rows:
        if not (found := so_far(row)):
            continue
        scores = [x["score"] for x in found]
        each = round(row.of_median * statistics.median(scores)) if row.of_median else row.each
        targets = [("mean", row.mean, mean_of(found)), ("each", each, min(scores))]
        targets = [(what, target, got >= target) for what, target, got in targets if target is not None]
        good = all(met for *_, met in targets) and (row.algo == CONTROLLER or all(x["inside"] for x in found))
        passed &= good or _missed(row.env, row.algo, *(f"{what} ≥ {target}" for what, target, _ in targets))
        shown = {k: v for k, v in row.settings.items() if k not in ("eval_episodes", "limits", "workers")}
        algorithm = row.algo or f"default ({found[0]['settings']['algo']})"
        lines.append(
            [
                row.env.rpartition(":")[2],
                " ".join([algorithm, *(f"{name}={value}" for name, value in shown.items())]),
                f"{row.steps // 1000}k" if row.steps else "",
                _seeds(found),
                figure(mean_of(found)),
                f"{statistics.median(x['seconds'] for x in found):.0f}",
            ]
        )
    return ["Task", "Algorithm", "Steps", "Each seed", "Mean", "Seconds"], lines, passed


def _starts(rows):
    lines = []
    for row in rows:
        if not (found := so_far(row)):
            continue
        start = row.settings.get("logs") or row.settings.get("start_from", "nothing").rpartition(":")[2]
        against = ", ".join(
            f"{x['against']['status']} ({figure(x['against']['return'])})" for x in found if "against" in x
        )
        counted, spent = [x["overspent"] for x in found if "overspent" in x], []
        for name in counted[0] if counted else ():
            each = [x[name] for x in counted]
            spent.append(f"{name} {', '.join(str(x['broken']) for x in each)} of about {each[0]['episodes']}")
        cells = f"{row.steps // 1000}k", _seeds(found), against, "; ".join(spent)
        lines.append([row.env.rpartition(":")[2], start, *cells])
    header = ["Task", "From", "Steps", "Each seed", "Against the start", "Training episodes beyond a bound"]
    return header, lines, all(x["inside"] for row in rows for x in so_far(row))


def _ablations(_):
    def cell(row):
        found = so_far(row)
        breaches = [str(next(iter(x["overspent"].values()))["broken"]) for x in found]
        returns = ", ".join(figure(x["score"]) + "*" * (not x["inside"]) for x in found).replace("*", "\\*")
        return f"{returns} ({', '.join(breaches)})"

    lines = []
    for ablation in ABLATIONS:
        for row in ablation.rows:
            changed = ablation.changed(row)
            if so_far(changed):
                task = f"{row.env.rpartition(':')[2]}, {so_far(changed)[0]['settings']['algo']}"
                lines.append([ablation.ingredient, task, cell(row), cell(changed)])
    return ["Ingredient", "Task", "With it", "Without it"], lines, True


def scored(suite):
    """For each task that has been run: its random and best returns, and the scores of each algorithm's runs."""
    for task in WIDE[suite]:
        random, *found = (so_far(task.row(algo)) for algo in (RANDOM, *COMPARED))
        if random and found[0]:
            low, high = mean_of(random), max(task.best, *(x["score"] for each in found for x in each))
            yield task, low, high, [[(x["score"] - low) / (high - low) for x in each] for each in found]


def overall(suite):
    """For each algorithm that has run them all: the interquartile mean over its runs, and its worst task."""
    by_algorithm = zip(*(scores for *_, scores in scored(suite)), strict=True)
    return [
        (trim_mean([x for task in tasks for x in task], 0.25), min(map(statistics.mean, tasks))) if all(tasks) else None
        for tasks in by_algorithm
    ]


def _wide(suite):
    lines, passed = [], True
    for task, low, high, scores in scored(suite):
        cells = [
            f"**{statistics.mean(each):.2f}** ({_seeds(so_far(row))})" if each else "not run"
            for row, each in zip(map(task.row, COMPARED), scores, strict=True)
        ]
        lines.append(
            [task.env.rpartition(":")[2], task.kind, f"{task.steps // 1000}k", figure(low), figure(high), *cells]
        )
        if suite == "set-aside" and all(scores):
            ours, sacs = map(statistics.mean, scores)
            passed &= ours >= sacs - _MAX_BEHIND or _missed(task.env, f"at most {_MAX_BEHIND} behind SAC")
    for place, name in enumerate(("Interquartile mean", "Worst task") if lines else ()):
        lines.append([name, *[""] * 4, *(f"**{x[place]:.2f}**" if x else "" for x in overall(suite))])
    return ["Task", "Kind", "Steps", "Random", "Best known", "The default", "SAC"], lines, passed


def over_robots(algo):
    """The geometric mean, if each has been run."""
    found = [so_far(row) for row in SUITES["robots"] if row.algo == algo]
    return statistics.geometric_mean(map(mean_of, found)) if all(found) else None


def _robots(rows):
    lines, passed = [], True
    for algo, target in ROBOT_TARGETS.items():
        mean = over_robots(algo)
        passed &= not mean or mean >= target or _missed(algo, f"geometric mean ≥ {target}")
        cells = map(_cell, (row for row in rows if row.algo == algo))
        lines.append([algo, *cells, f"**{mean:.0f}**" if mean else "", PUBLISHED[algo]])
    return ["Algorithm", *ROBOTS, "Geometric mean", "Tianshou's"], lines, passed


def publish(suite):
    """Says whether the whole suite has been run, and met all its targets."""
    rows = SUITES[suite]
    tables = {"ablations": _ablations, "robots": _robots, "starts": _starts}
    header, lines, passed = _wide(suite) if suite in WIDE else tables.get(suite, _by_row)(rows)
    found = list(map(so_far, rows))
    records.publish(f"scores: {suite}", records.table(header, lines), [x for each in found for x in each])
    return passed and all(len(each) == len(row.seeds) for row, each in zip(rows, found, strict=True))
