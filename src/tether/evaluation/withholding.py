"""Gives each limit its verdict, and withholds or weakens a verdict that the episodes cannot support.

The statistics in `verdict.py` assume that each episode's cost is fully known. That can fail in five ways:

- an episode passes the worst case that the proof assumes;
- the state that ended an episode had a cost that was not counted;
- the simulator failed during an episode;
- an episode was cut off before it ended;
- the cost is a running total, so that adding up its steps overstates it.

To withhold a verdict is to make it `undecided`. `INSIDE` is the statuses `met` and `likely`. `limit.sign` is 1 for an
upper limit and -1 for a lower one. Arrays are [episode, column], with the reward in column 0 and limit i in 1 + i.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from tether.envs.costs import UNKNOWN_COST
from tether.evaluation.cost_traces import running_total_advice
from tether.evaluation.episodes import Episodes
from tether.evaluation.verdict import INSIDE, Costs, Verdict, verdict_for
from tether.evaluation.worst_case import WorstCase
from tether.limits.limit import NEVER_CHANCE, Limit, percent
from tether.maths.betting import BoundedSample
from tether.maths.confidence import student_margin

# The message of every withheld verdict starts with these words.
WITHHELD = "No verdict can rest on"
# An episode that was played again after a failure may have gone differently, through randomness that did not show.
# So at most this share of the episodes may have been played again.
_MAX_REPLAYED_SHARE = 0.03
# An environment that computes in single precision may pass a true worst case by this share of it.
_SINGLE_PRECISION = 1e-6


def costs_of(episodes: Episodes, limits: Sequence[Limit], worst_cases: Sequence[WorstCase] = ()) -> list[Costs]:
    """Extract each limit's costs from the episodes. Without `worst_cases`, none is taken to be known."""
    trace = episodes.trace
    all_costs = []
    for column, limit in enumerate(limits, 1):
        best_steps = trace.lowest[:, column] if limit.sign > 0 else trace.highest[:, column]
        costs = Costs(
            limit=limit,
            values=_bounded_values(episodes, limit, column),
            lengths=episodes.lengths,
            signed=bool((limit.sign * best_steps < 0).any()),
            worst_case=worst_cases[column - 1] if worst_cases else WorstCase(),
        )
        all_costs.append(costs)
    return all_costs


def margins_of(episodes: Episodes, limits: Sequence[Limit]) -> np.ndarray:
    """How far each episode is beyond each limit's bound, as [episode, limit]. It is negative inside the bound.

    Under a limit on whether a condition ever holds, this is the margin of the condition, since its cost shows nothing
    until it does hold.
    """
    margins = np.zeros((episodes.num_episodes, len(limits)))
    for index, costs in enumerate(costs_of(episodes, limits)):
        limit = costs.limit
        # Under a limit per step, a long episode counts for more.
        margins[:, index] = (costs.episode_costs - costs.ceiling) * costs.denominators / costs.denominators.mean()
        of_condition = episodes.margins[:, 1 + index]
        is_on_any_cost = limit.on_event and limit.sign > 0 and not limit.bound and limit.of != "final"
        if is_on_any_cost and np.isfinite(of_condition).all():
            margins[:, index] = of_condition
    return margins


def _bounded_values(episodes: Episodes, limit: Limit, column: int) -> np.ndarray:
    if limit.of == "peak":
        # An episode that never gave the cost has a peak of 0, or of the bound itself if 0 would break the bound.
        if_absent = limit.sign * min(0.0, limit.sign * limit.bound)
        return np.nan_to_num(_worst_steps(episodes, limit, column), posinf=if_absent, neginf=if_absent)
    if limit.of == "final":
        return episodes.trace.last[:, column]
    return episodes.totals[:, column]


def _worst_steps(episodes: Episodes, limit: Limit, column: int) -> np.ndarray:
    trace = episodes.trace
    return trace.highest[:, column] if limit.sign > 0 else trace.lowest[:, column]


def verdicts_on(
    episodes: Episodes,
    limits: Sequence[Limit],
    worst_cases: Sequence[WorstCase],
    risk: float,
    long_run_means: np.ndarray | None,
) -> list[Verdict]:
    """`long_run_means` is [block of steps, column]: the means per step of one long trial episode that never ended."""
    return [
        _verdict_on(costs, episodes, column, risk, long_run_means)
        for column, costs in enumerate(costs_of(episodes, limits, worst_cases), 1)
    ]


def _verdict_on(
    costs: Costs, episodes: Episodes, column: int, risk: float, long_run_means: np.ndarray | None
) -> Verdict:
    limit = costs.limit
    reason = _why_worst_case_is_wrong(costs, episodes, column)
    if reason:
        verdict = verdict_for(costs._replace(worst_case=WorstCase()), risk)
        if verdict.status == "violated":
            return _with_note(verdict, f"Also, {reason}")
        return withhold(verdict, reason)

    verdict = verdict_for(costs, risk)
    uncounted = episodes.uncounted[:, column]
    if verdict.status in INSIDE and uncounted.any():
        verdict = _allow_for_uncounted_ends(verdict, costs, uncounted, risk)
    elif limit.of == "final" and (uncounted[costs.broken] >= UNKNOWN_COST).all():
        verdict = _allow_for_unknown_final_values(verdict, costs)
    if verdict.status in INSIDE and episodes.failures.any():
        verdict = _allow_for_failures(verdict, costs, episodes, risk)
    if episodes.cut.any():
        long_run_costs = None if long_run_means is None else long_run_means[:, column]
        verdict = _allow_for_cut_episodes(verdict, costs, episodes, long_run_costs)
    if limit.of is None and episodes.trace.looks_like_running_total(column, limit):
        final_values = costs._replace(values=episodes.trace.last_nonzero[:, column])
        verdict = _allow_for_running_total(verdict, final_values, risk)
    return verdict


def withhold(verdict: Verdict, reason: str) -> Verdict:
    message = f"{WITHHELD} these {verdict.episodes:,} episodes: {reason}"
    return dataclasses.replace(verdict, status="undecided", more_episodes=None, message=message)


def _with_note(verdict: Verdict, sentence: str) -> Verdict:
    return dataclasses.replace(verdict, message=f"{verdict.message} {sentence}")


def _why_worst_case_is_wrong(costs: Costs, episodes: Episodes, column: int) -> str | None:
    """Name the episode that shows the worst case to be wrong, if there is one."""
    limit = costs.limit
    worst_case = costs.worst_case
    # A worst case that the user stated is always checked. A derived one matters only to the proof of a mean.
    is_used_in_proof = costs.is_on_mean and worst_case.allows_proof(limit)
    if is_used_in_proof:
        allowed = worst_case.cost
    elif limit.worst_case is not None:
        allowed = limit.sign * limit.worst_case
    else:
        return None

    if is_used_in_proof and limit.per == "step" and episodes.lengths.max() > worst_case.steps:
        row = episodes.lengths.argmax()
        return (
            f"episode {row + 1:,} lasted {episodes.lengths[row]:,} steps, which is beyond the time limit of "
            f"{worst_case.steps:,} that the proof rests on. Set max_episode_steps."
        )

    values = _worst_steps(episodes, limit, column) if limit.per == "step" else costs.values
    row = (limit.sign * values).argmax()
    if limit.sign * values[row] <= allowed + _SINGLE_PRECISION * abs(allowed):
        return None
    where = f"a step of episode {row + 1:,}" if limit.per == "step" else f"episode {row + 1:,}"
    # Adding 0.0 turns a negative zero into 0.
    return (
        f"{where} gave {values[row] + 0.0:.7g}, which is beyond the worst case of "
        f'{limit.sign * allowed + 0.0:.7g} for limit "{limit.name}". Give a worst_case that nothing can pass.'
    )


def _allow_for_uncounted_ends(verdict: Verdict, costs: Costs, uncounted: np.ndarray, risk: float) -> Verdict:
    """Test again with `uncounted`, the most that each episode's last state may have cost. Weaken the verdict to fit."""
    limit = costs.limit
    if limit.on_sum:
        values = costs.values + limit.sign * uncounted
    else:
        values = np.where(uncounted > 0, limit.bound + limit.sign * uncounted, costs.values)
    pessimistic = costs._replace(values=values)
    if (pessimistic.episode_costs > costs.worst_case.cost).any():
        pessimistic = pessimistic._replace(worst_case=WorstCase())

    status = verdict_for(pessimistic, risk).status
    if status == verdict.status:
        return verdict
    reason = (
        f"in {np.count_nonzero(uncounted):,} of them, the state that ended the episode may have a cost that was not "
        f"counted. {limit.as_cost().missed_ending_advice}"
    )
    if status == "likely":
        return _with_note(dataclasses.replace(verdict, status=status), f"But that is no proof: {reason}")
    return withhold(verdict, reason)


def _allow_for_unknown_final_values(verdict: Verdict, costs: Costs) -> Verdict:
    """Withhold a verdict whose episodes seem to break the limit only because their final values are not known."""
    count = np.count_nonzero(costs.broken)
    if not count:
        return verdict
    return withhold(
        verdict, f"in {count:,} of them, the final value is not known. {costs.limit.as_cost().missed_ending_advice}"
    )


def _allow_for_failures(verdict: Verdict, costs: Costs, episodes: Episodes, risk: float) -> Verdict:
    """Count each failure of the simulator as the worst case, because it may hide just what the limit is about.

    After a failure, the episode was either replayed to its end, or lost.
    """
    was_replayed = episodes.failures[:, 0] > 0  # column 0 counts the recovered failures, and column 1 the lost
    if costs.is_on_mean:
        return _mean_despite_failures(verdict, costs, was_replayed, episodes.num_lost, risk)
    return _chance_despite_failures(verdict, costs, was_replayed, episodes.num_lost, risk)


def _simulator_failed(was_replayed: np.ndarray, num_lost: int) -> str:
    return f"the simulator failed in {was_replayed.sum() + num_lost:,} episodes"


def _chance_despite_failures(
    verdict: Verdict, costs: Costs, was_replayed: np.ndarray, num_lost: int, risk: float
) -> Verdict:
    limit = costs.limit
    count = len(was_replayed)
    failed = _simulator_failed(was_replayed, num_lost)
    breaches = int((costs.broken | was_replayed).sum()) + num_lost
    allowed_chance = limit.chance or NEVER_CHANCE
    upper = BoundedSample.of_events(breaches, count + num_lost).upper_bound(risk)
    # A lost episode may have broken a limit of never before it failed.
    is_provable = not (costs.never and num_lost)
    if is_provable and upper <= allowed_chance:
        sentence = f"And {failed}; counting each as {limit.breach}, the chance is at most {percent(upper)}."
        return _with_note(dataclasses.replace(verdict, upper=upper), sentence)

    verdict = withhold(verdict, f"{failed}, and each counts against the limit.")
    more_could_prove_it = is_provable and breaches < allowed_chance * count
    return dataclasses.replace(verdict, more_episodes=count if more_could_prove_it else None)


def _mean_despite_failures(
    verdict: Verdict, costs: Costs, was_replayed: np.ndarray, num_lost: int, risk: float
) -> Verdict:
    limit = costs.limit
    count = len(was_replayed)
    failed = _simulator_failed(was_replayed, num_lost)
    sample = costs.bounded_sample
    if sample and verdict.status == "met":
        # The failed episodes become one more kind of sample, which is as costly and as long as any can be.
        pessimistic = sample._replace(
            sums=np.append(sample.sums, sample.worst * sample.longest),
            lengths=np.append(sample.lengths, sample.longest),
            counts=np.append(~was_replayed, was_replayed.sum() + num_lost),
        )
        upper = pessimistic.upper_bound(risk)
        if upper <= costs.ceiling:
            bound = limit.sign * upper
            if limit.sign > 0:
                verdict = dataclasses.replace(verdict, upper=bound)
            else:
                verdict = dataclasses.replace(verdict, lower=bound)
            sentence = f"And {failed}; counting each as the worst case, the bound is {limit.format_cost(bound)}."
            return _with_note(verdict, sentence)

    advice = "Fix the simulator, or state the limit as a chance."
    if num_lost:
        reason = f"{failed}, and {num_lost:,} could not be finished, so their costs are not known. {advice}"
        return withhold(verdict, reason)
    if was_replayed.sum() > _MAX_REPLAYED_SHARE * count:
        return withhold(verdict, f"{failed}, and that is too many to trust. {advice}")

    sentence = f"And {failed}, which were played again to their ends."
    if verdict.status == "met":
        verdict = dataclasses.replace(verdict, status="likely", more_episodes=count)
        sentence += " Counting each as the worst case, there is no proof yet."
    return _with_note(verdict, sentence)


def _allow_for_cut_episodes(
    verdict: Verdict, costs: Costs, episodes: Episodes, long_run_costs: np.ndarray | None
) -> Verdict:
    """Keep only what episodes that were cut off can show.

    A violation stands if later steps could not have undone it. A mean per step is at best `likely`, and only if it
    also held in the long trial episode. `long_run_costs` has the mean cost per step in each block of that episode.
    """
    limit = costs.limit
    num_cut = int(episodes.cut.sum())
    can_only_get_worse = limit.of == "peak" or (limit.on_sum and limit.sign > 0 and not costs.signed)
    if verdict.status == "violated" and (limit.per == "step" or can_only_get_worse):
        return verdict
    if limit.per == "episode":
        unknown = "sums" if limit.on_sum else f"{limit.of} values"
        advice = "State the limit per step, or set" if limit.on_sum else "Set"
        return withhold(
            verdict,
            f"{num_cut:,} of them had not ended and were cut, so their {unknown} are not known. "
            f"{advice} max_episode_steps to say how long an episode is.",
        )

    if verdict.status not in INSIDE:
        return verdict
    if num_cut < episodes.num_episodes or long_run_costs is None:
        reason = f"{num_cut:,} of them never ended and were cut, so they count for too little. Set max_episode_steps."
        return withhold(verdict, reason)
    blocks = limit.sign * long_run_costs
    if blocks.mean() + student_margin(blocks) > costs.ceiling:
        return withhold(
            verdict,
            f"they were cut after {episodes.lengths.min():,} steps, and an episode that was played for longer does not "
            f"show the limit to hold: it went on at {long_run_costs.mean():.4g} per step, and at worst "
            f"{limit.sign * blocks.max():.4g}.",
        )
    likely = dataclasses.replace(verdict, status="likely", more_episodes=None)
    return _with_note(likely, "No episode ended, so nothing proves that they go on as they were seen to.")


def _allow_for_running_total(verdict: Verdict, final_values: Costs, risk: float) -> Verdict:
    """If the cost is a running total, its final value is the true sum, and adding up its steps overstates that."""
    limit = final_values.limit
    if limit.at_most == 0:
        return verdict
    advice = running_total_advice(limit)
    is_inside = verdict.status in INSIDE
    # If `limit.sign * total < 0`, the overstatement makes the policy look better than it is.
    favours_policy = final_values.episode_costs.sum() < 0
    if not favours_policy:
        return verdict if is_inside else _with_note(verdict, f"But {advice}")
    if not is_inside:
        return verdict
    holds_either_way = verdict_for(final_values, risk).status in ("met", verdict.status)
    return _with_note(verdict, f"But {advice}") if holds_either_way else withhold(verdict, advice)
