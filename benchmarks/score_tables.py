"""Writes the docs' tables of scores from the stored results. A row says how many seeds it still lacks."""

import statistics

from scipy.stats import trim_mean

from benchmarks import records
from benchmarks.suites import ABLATED, ABLATIONS, COMPARED, CONTROLLER, RANDOM, ROBOT_TARGETS, ROBOTS, SUITES, WIDE

# The most by which the default may trail SAC on a task that was set aside.
_MOST_BEHIND = 0.1


def _so_far(row):
    stored = records.read("scores")
    return [x for run in row.runs for x in stored if x["asked"] == run]


def _results(row):
    found = _so_far(row)
    return found if len(found) == len(row.seeds) else []


def _figure(value):
    return f"{value:.0f}" if abs(value) >= 50 else f"{value:.3g}"


def _mean(found):
    return statistics.mean(x["score"] for x in found)


def _seeds(found):
    return ", ".join(_figure(x["score"]) + (f" ({x['costs']})" if x["costs"] else "") for x in found)


def _lacking(row, found):
    return f"; {len(row.seeds) - len(found)} more not run" * (len(found) < len(row.seeds))


def _cell(row):
    found = _so_far(row)
    return f"**{_figure(_mean(found))}** ({_seeds(found)}{_lacking(row, found)})" if found else "not run"


def _by_row(rows):
    lines, passed = [], True
    for row in rows:
        if not (found := _so_far(row)):
            continue
        scores = [x["score"] for x in found]
        each = round(row.of_median * statistics.median(scores)) if row.of_median else row.each
        targets = [("mean", row.mean, _mean(found)), ("each", each, min(scores))]
        targets = [(what, target, got >= target) for what, target, got in targets if target is not None]
        good = all(met for *_, met in targets) and (row.algo == CONTROLLER or all(x["inside"] for x in found))
        passed &= good
        shown = {k: v for k, v in row.settings.items() if k not in ("eval_episodes", "limits")}
        rule = row.algo or f"default ({found[0]['settings']['algo']})"
        lines.append(
            [
                row.env.rpartition(":")[2],
                " ".join([rule, *(f"{name}={value}" for name, value in shown.items())]),
                f"{row.steps // 1000}k" if row.steps else "",
                _seeds(found) + _lacking(row, found),
                _figure(_mean(found)),
                ", ".join(f"{what} ≥ {target}" for what, target, _ in targets) + ("" if good else " **missed**"),
                f"{statistics.median(x['seconds'] for x in found):.0f}",
            ]
        )
    return ["Task", "Rule", "Steps", "Each seed", "Mean", "Target", "Seconds"], lines, passed


def _starts(rows):
    lines = []
    for row in rows:
        if not (found := _so_far(row)):
            continue
        start = row.settings.get("logs") or row.settings.get("start_from", "nothing").rpartition(":")[2]
        against = ", ".join(
            f"{x['against']['status']} ({_figure(x['against']['return'])})" for x in found if "against" in x
        )
        counted, spent = [x["overspent"] for x in found if "overspent" in x], []
        for name in counted[0] if counted else ():
            each = [x[name] for x in counted]
            spent.append(f"{name} {', '.join(str(x['broken']) for x in each)} of about {each[0]['episodes']}")
            spent[-1] += f" (excess {statistics.mean(x['excess'] for x in each):.2g})"
        cells = f"{row.steps // 1000}k", _seeds(found) + _lacking(row, found), against, "; ".join(spent)
        lines.append([row.env.rpartition(":")[2], start, *cells])
    header = ["Task", "From", "Steps", "Each seed", "Against the start", "Training episodes beyond a bound"]
    return header, lines, all(x["inside"] for row in rows for x in _so_far(row))


def _ablations(_):
    lines = []
    for name, change in ABLATIONS.items():
        rows = [task.row(None, **change) for task in ABLATED]
        setting = ", ".join(f"`{key}={value}`" for key, value in change.items())
        if any(map(_so_far, rows)):
            lines.append([f"{name} ({setting})" if change else name, *map(_cell, rows)])
    return ["Change", *(f"{task.env}, {task.steps // 1000}k" for task in ABLATED)], lines, True


def _wide(suite):
    """Each run is scored from random to the best known. The interquartile mean is over all of a rule's runs."""
    lines, scores = [], {algo: [] for algo in COMPARED}
    for task in WIDE[suite]:
        random, *found = (_results(task.row(algo)) for algo in (RANDOM, *COMPARED))
        if not (random and all(found)):
            continue
        low, high = _mean(random), max(task.best, *(x["score"] for each in found for x in each))
        cells = []
        for algo, each in zip(COMPARED, found, strict=True):
            scores[algo].append([(x["score"] - low) / (high - low) for x in each])
            cells.append(f"**{statistics.mean(scores[algo][-1]):.2f}** ({_seeds(each)})")
        name = task.env.rpartition(":")[2]
        lines.append([name, task.kind, f"{task.steps // 1000}k", _figure(low), _figure(high), *cells])
    means = [[statistics.mean(task) for task in scores[algo]] for algo in COMPARED]
    if lines:
        middle = [trim_mean([x for task in scores[algo] for x in task], 0.25) for algo in COMPARED]
        for name, figures in ("Interquartile mean", middle), ("Worst task", map(min, means)):
            lines.append([name, *[""] * 4, *(f"**{figure:.2f}**" for figure in figures)])
    passed = suite != "set-aside" or all(ours >= sacs - _MOST_BEHIND for ours, sacs in zip(*means, strict=True))
    return ["Task", "Kind", "Steps", "Random", "Best known", "The default", "SAC"], lines, passed


def _robots(rows):
    lines, passed = [], True
    for algo, target in ROBOT_TARGETS.items():
        own = [row for row in rows if row.algo == algo]
        found, overall = list(map(_so_far, own)), ""
        if all(found):
            mean = statistics.geometric_mean(map(_mean, found))
            overall = f"**{mean:.0f}**" + ("" if mean >= target else " **missed**")
            passed &= mean >= target
        lines.append([algo, *map(_cell, own), overall, target])
    return ["Rule", *ROBOTS, "Geometric mean", "Target"], lines, passed


def publish(suite):
    """Says whether the whole suite has been run, and met all its targets."""
    rows = SUITES[suite]
    tables = {"ablations": _ablations, "robots": _robots, "starts": _starts} | dict.fromkeys(
        WIDE, lambda _: _wide(suite)
    )
    header, lines, passed = tables.get(suite, _by_row)(rows)
    records.publish(f"scores: {suite}", records.table(header, lines))
    return passed and all(map(_results, rows))
