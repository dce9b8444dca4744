"""Gives each limit its verdict, and withholds one that the episodes cannot carry."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from tether.envs.costs import UNKNOWN
from tether.evaluation.cost_traces import running_total_advice
from tether.evaluation.episodes import Episodes
from tether.evaluation.verdict import INSIDE, Costs, Verdict, judge
from tether.evaluation.worst_case import WorstCase
from tether.limits.limit import NEVER, Limit, percent
from tether.maths.betting import BoundedSample
from tether.maths.confidence import student_margin

WITHHELD = "No verdict can rest on"
# An episode that was played again could have gone otherwise by chance that did not show. Up to this share may be.
_MOST_REPLAYED = 0.03
# An environment may compute in single precision, and so pass a worst case that it keeps exactly by this share.
_SINGLE_PRECISION = 1e-6


def costs_of(episodes: Episodes, limits: Sequence[Limit], worst_cases: Sequence[WorstCase] = ()) -> list[Costs]:
    trace = episodes.trace
    found = []
    for column, limit in enumerate(limits, 1):
        if limit.of == "peak":
            # An episode that never gave the cost has 0, or the bound itself if 0 would break it.
            absent = limit.sign * min(0.0, limit.sign * limit.bound)
            values = np.nan_to_num(_worst_steps(episodes, limit, column), posinf=absent, neginf=absent)
        else:
            values = (trace.last if limit.of == "final" else episodes.totals)[:, column]
        best_steps = (trace.lowest if limit.sign > 0 else trace.highest)[:, column]
        signed = bool((limit.sign * best_steps < 0).any())
        worst_case = worst_cases[column - 1] if worst_cases else WorstCase()
        found.append(Costs(limit, values, episodes.lengths, signed, worst_case))
    return found


def _worst_steps(episodes: Episodes, limit: Limit, column: int) -> np.ndarray:
    return (episodes.trace.highest if limit.sign > 0 else episodes.trace.lowest)[:, column]


def verdicts_on(
    episodes: Episodes,
    limits: Sequence[Limit],
    worst_cases: Sequence[WorstCase],
    risk: float,
    long_run: np.ndarray | None,
) -> list[Verdict]:
    """`long_run` is the player's: how one episode went on after the others were cut."""
    verdicts = []
    for column, costs in enumerate(costs_of(episodes, limits, worst_cases), 1):
        if why := _beyond_worst_case(costs, episodes, column):
            verdict = judge(costs._replace(worst_case=WorstCase()), risk)
            verdicts.append(_noted(verdict, f"Also, {why}") if verdict.status == "violated" else withheld(verdict, why))
            continue
        verdict = judge(costs, risk)
        if verdict.status in INSIDE and episodes.uncounted[:, column].any():
            verdict = _despite_unread_ends(verdict, costs, episodes.uncounted[:, column], risk)
        elif costs.limit.of == "final" and (episodes.uncounted[costs.broken, column] >= UNKNOWN).all():
            verdict = _without_final_values(verdict, costs)
        if verdict.status in INSIDE and episodes.failures.any():
            verdict = _despite_failures(verdict, costs, episodes.failures, risk)
        if episodes.cut.any():
            verdict = _on_cut_episodes(verdict, costs, episodes, None if long_run is None else long_run[:, column])
        if costs.limit.of is None and episodes.trace.looks_like_running_total(column, costs.limit):
            verdict = _on_running_total(verdict, costs._replace(values=episodes.trace.latest[:, column]), risk)
        verdicts.append(verdict)
    return verdicts


def withheld(verdict: Verdict, why: str) -> Verdict:
    message = f"{WITHHELD} these {verdict.episodes:,} episodes: {why}"
    return dataclasses.replace(verdict, status="undecided", more_episodes=None, message=message)


def _noted(verdict: Verdict, sentence: str) -> Verdict:
    return dataclasses.replace(verdict, message=f"{verdict.message} {sentence}")


def _beyond_worst_case(costs: Costs, episodes: Episodes, column: int) -> str | None:
    """Names the episode that shows the worst case to be wrong, if there is one."""
    limit, worst_case = costs.limit, costs.worst_case
    # What was derived matters only to the proof of a mean.
    proving = costs.on_mean and worst_case.suffices(limit)
    if not proving and limit.worst_case is None:
        return None
    if proving and limit.per == "step" and episodes.lengths.max() > worst_case.steps:
        row = episodes.lengths.argmax()
        return (
            f"episode {row + 1:,} lasted {episodes.lengths[row]:,} steps, which is beyond the time limit of "
            f"{worst_case.steps:,} that the proof rests on. Set max_episode_steps."
        )
    allowed = worst_case.cost if proving else limit.sign * (limit.worst_case or 0)
    seen = limit.sign * (_worst_steps(episodes, limit, column) if limit.per == "step" else costs.values)
    row = seen.argmax()
    if seen[row] <= allowed + _SINGLE_PRECISION * abs(allowed):
        return None
    where = f"a step of episode {row + 1:,}" if limit.per == "step" else f"episode {row + 1:,}"
    return (
        f"{where} gave {limit.sign * seen[row] + 0.0:.7g}, which is beyond the worst case of "
        f'{limit.sign * allowed + 0.0:.7g} for limit "{limit.name}". Give a worst_case that nothing can pass.'
    )


def _despite_unread_ends(verdict: Verdict, costs: Costs, uncounted: np.ndarray, risk: float) -> Verdict:
    """The verdict stands only as far as it would with all that the episodes' ends may have cost."""
    limit = costs.limit
    if limit.on_sum:
        values = costs.values + limit.sign * uncounted
    else:
        values = np.where(uncounted > 0, limit.bound + limit.sign * uncounted, costs.values)
    worsened = costs._replace(values=values)
    if (worsened.each > costs.worst_case.cost).any():
        worsened = worsened._replace(worst_case=WorstCase())
    status = judge(worsened, risk).status
    why = (
        f"in {np.count_nonzero(uncounted):,} of them, the state that ended the episode may have a cost that was not "
        f"counted. {limit.as_cost().blind_spots}"
    )
    if status == verdict.status:
        return verdict
    if status == "likely":
        return _noted(dataclasses.replace(verdict, status=status), f"But that is no proof: {why}")
    return withheld(verdict, why)


def _without_final_values(verdict: Verdict, costs: Costs) -> Verdict:
    """For episodes that seem to break the limit only because their final value is not known."""
    count = np.count_nonzero(costs.broken)
    why = f"in {count:,} of them, the final value is not known. {costs.limit.as_cost().blind_spots}"
    return withheld(verdict, why) if count else verdict


def _despite_failures(verdict: Verdict, costs: Costs, failures: np.ndarray, risk: float) -> Verdict:
    """A failure may hide just what a limit is about, so a proof counts each one as the worst case."""
    limit = costs.limit
    replayed = failures[:, 0] > 0
    lost = int(failures[:, 1].sum())
    count = len(failures)
    failed = f"the simulator failed in {replayed.sum() + lost:,} episodes"
    if not costs.on_mean:
        hits = int((costs.broken | replayed).sum()) + lost
        level = limit.chance or NEVER
        upper = BoundedSample.of_events(hits, count + lost).upper_bound(risk)
        # A lost episode may have broken never before it failed.
        provable = not (costs.never and lost)
        if provable and upper <= level:
            sentence = f"And {failed}; counting each as {limit.breach}, the chance is at most {percent(upper)}."
            return _noted(dataclasses.replace(verdict, upper=upper), sentence)
        verdict = withheld(verdict, f"{failed}, and each counts against the limit.")
        return dataclasses.replace(verdict, more_episodes=count if provable and hits < level * count else None)
    if sample := costs.bounded_sample:
        # The failed episodes become one more kind of sample, which is as bad and as long as any can be.
        counts = np.append(~replayed, replayed.sum() + lost)
        sums = np.append(sample.sums, sample.worst * sample.longest)
        lengths = np.append(sample.lengths, sample.longest)
        upper = sample._replace(sums=sums, lengths=lengths, counts=counts).upper_bound(risk)
        if verdict.status == "met" and upper <= costs.ceiling:
            bound = limit.sign * upper
            verdict = dataclasses.replace(verdict, **{"upper" if limit.sign > 0 else "lower": bound})  # type: ignore[arg-type]
            return _noted(verdict, f"And {failed}; counting each as the worst case, the bound is {limit.shown(bound)}.")
    if lost or replayed.sum() > _MOST_REPLAYED * count:
        how = f"{lost:,} could not be finished, so their costs are not known" if lost else "that is too many to trust"
        return withheld(verdict, f"{failed}, and {how}. Mend it, or state the limit as a chance.")
    sentence = f"And {failed}, which were played again to their ends."
    if verdict.status == "met":
        verdict = dataclasses.replace(verdict, status="likely", more_episodes=count)
        sentence += " Counting each as the worst case, there is no proof yet."
    return _noted(verdict, sentence)


def _on_cut_episodes(verdict: Verdict, costs: Costs, episodes: Episodes, long_run: np.ndarray | None) -> Verdict:
    """A sum or a peak can only have grown since the cut. A mean per step is likely if it holds in the long run too."""
    limit = costs.limit
    cut = int(episodes.cut.sum())
    cannot_recover = limit.of == "peak" or (limit.on_sum and limit.sign > 0 and not costs.signed)
    if verdict.status == "violated" and (limit.per == "step" or cannot_recover):
        return verdict
    if limit.per == "episode":
        what = "sums" if limit.on_sum else f"{limit.of} values"
        cure = "State the limit per step, or set" if limit.on_sum else "Set"
        return withheld(
            verdict,
            f"{cut:,} of them had not ended and were cut, so their {what} are not known. "
            f"{cure} max_episode_steps to say how long an episode is.",
        )
    if verdict.status not in INSIDE:
        return verdict
    if cut < len(episodes.cut) or long_run is None:
        why = f"{cut:,} of them never ended and were cut, so they count for too little. Set max_episode_steps."
        return withheld(verdict, why)
    blocks = limit.sign * long_run
    if blocks.mean() + student_margin(blocks) > costs.ceiling:
        return withheld(
            verdict,
            f"they were cut after {episodes.lengths.min():,} steps, and one that was played on does not show the limit "
            f"to hold: it went on at {long_run.mean():.4g} per step, and at worst {limit.sign * blocks.max():.4g}.",
        )
    likely = dataclasses.replace(verdict, status="likely", more_episodes=None)
    return _noted(likely, "No episode ended, so nothing proves that they go on as they were seen to.")


def _on_running_total(verdict: Verdict, final_values: Costs, risk: float) -> Verdict:
    """If the cost is a running total, its final value is the true sum, and adding up its steps overstates that."""
    limit = final_values.limit
    if limit.at_most == 0:
        return verdict
    advice = running_total_advice(limit)
    if final_values.each.sum() < 0:
        # It grows in the good direction, so the overstatement flatters the policy.
        if verdict.status not in INSIDE:
            return verdict
        holds_either_way = judge(final_values, risk).status in ("met", verdict.status)
        return _noted(verdict, f"But {advice}") if holds_either_way else withheld(verdict, advice)
    return verdict if verdict.status in INSIDE else _noted(verdict, f"But {advice}")
