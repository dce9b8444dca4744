"""Recognises common problems in a run, and says what to try.

Each check needs a clear and lasting symptom, because a warning on a healthy run teaches people to ignore the others.
The thresholds are rules of thumb. A figure that a run has too little data for is NaN, and every comparison with NaN is
false, so the check then finds nothing.

A run's `score` is the mean return of its final evaluation. The metric `spread` is the standard deviation of continuous
actions, and a multiplier is the Lagrange multiplier of a limit.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tether.errors import counted
from tether.evaluation.verdict import INSIDE
from tether.evaluation.withholding import WITHHELD
from tether.limits.limit import Limit
from tether.report.history import History
from tether.report.wording import cost, number
from tether.storage import metrics_log

# No trend is read from fewer updates than this.
_MIN_UPDATES = 20
# The returns of this many first updates stand for the untrained policy, whose actions are almost random.
_UNTRAINED_UPDATES = 5

_TRAIN_ON_OR_TIGHTEN = "Continue training with tether resume RUN --steps N, or train against a slightly tighter limit."


class Problem(NamedTuple):
    """Something that went wrong in a run, as the report shows it."""

    title: str
    symptom: str  # the figures that show the problem
    advice: str
    detail: str = ""  # shown verbatim, such as the text of an error


class _Rejection(NamedTuple):
    reason: str  # why a line search rejected a step
    advice: str  # what to do if that happens often


_REJECTIONS_BY_OUTCOME = {
    "kl_too_large": _Rejection(
        reason="the KL divergence was too large",
        advice="Lower --max-kl.",
    ),
    "no_gain": _Rejection(
        reason="no step size improved the objective",
        advice="Raise --rollout for larger batches, or lower --max-kl.",
    ),
    "not_finite": _Rejection(
        reason="the step was not finite",
        advice="Look for very large rewards or observations.",
    ),
    "cost_too_high": _Rejection(
        reason="the step would have raised a cost",
        advice="Raise --rollout for larger batches, or use --enforce pid.",
    ),
}


def diagnose(run: History) -> list[Problem]:
    """Find the run's problems, with the most serious first."""
    checks = (
        # Whether the policy is fit to deploy.
        _check_failure,
        _check_missing_metrics,
        _check_verdicts,
        _check_comparison_with_start,
        _check_collapse,
        _check_worse_than_untrained,
        _check_early_policy,
        _check_multipliers_of_broken_limits,
        _check_multipliers_of_kept_limits,
        _check_noisy_actions,
        # Whether the policy learned.
        _check_falling_return,
        _check_no_progress,
        _check_deterministic_return,
        _check_endless_episodes,
        # Whether the algorithm worked well.
        _check_rejected_steps,
        _check_large_steps,
        _check_exploration,
        _check_saturation,
        _check_critic_fit,
        _check_critic_divergence,
    )
    return [problem for check in checks for problem in check(run)]


def _late_median(run: History, metric: str, last_share: float) -> float:
    """The metric's median over the last share of the run, or NaN if too few updates reported it."""
    values = run.reported(metric)
    if len(values) < _MIN_UPDATES:
        return np.nan
    return float(np.median(values[-int(last_share * len(values)) :]))


def _is_solved(run: History) -> bool:
    """Whether the return rose to a ceiling and stayed there.

    The critic then has no variance to explain, and the policy has nothing to explore or to gain, so symptoms of those
    kinds are expected.
    """
    returns = run.reported("return")
    if not len(returns):
        return False
    shortfall = returns.max() - _late_median(run, "return", last_share=0.25)
    improvement = returns.max() - returns[:3].mean()
    return shortfall < 0.02 * improvement


def _is_outside(limit: Limit, estimates: Any) -> Any:
    """Whether each estimate of a cost is on the wrong side of its limit."""
    # `sign` is 1 for an upper bound and -1 for a lower one. A limit on a chance is always an upper bound, and its
    # `level` is that chance.
    sign = limit.sign if limit.chance is None else 1
    # A moving average decays towards zero without reaching it, so a limit of zero needs a tolerance.
    tolerance = 1e-4 if limit.level == 0 else 0
    return sign * (estimates - limit.level) > tolerance


def _score_standard_error(run: History) -> float:
    return run.evaluation["std_return"] / np.sqrt(run.evaluation["episodes"])


def _max_multiplier(run: History) -> float:
    return run.settings.get("max_multiplier", np.inf)


def _first_flag_of(run: History, *setting_names: str) -> str | None:
    """The flag of the first of these settings that the run's algorithm or constraint method has."""
    for name in setting_names:
        if name in run.settings:
            return "--" + name.replace("_", "-")
    return None


def _advice_to_explore_more(run: History) -> str:
    if "target_entropy" in run.settings:
        return "Raise --target-entropy"
    if "step_size" in run.settings:
        return "Raise --step-size"
    if run.last("spread") is None:
        return "Raise --entropy-weight (try 0.01)"
    return "Raise --initial-spread"


def _advice_to_take_smaller_steps(run: History) -> str:
    flag = _first_flag_of(run, "max_kl", "learning_rate", "actor_learning_rate", "step_size")
    return f"Lower {flag}" if flag else "Take smaller steps"


def _check_failure(run: History) -> Iterator[Problem]:
    if run.state == "failed":
        yield Problem(
            title="The run failed",
            symptom="Training stopped with the error below.",
            advice="Fix the cause, then continue from the last checkpoint with tether resume.",
            detail=run.summary.get("error") or "",
        )


def _check_missing_metrics(run: History) -> Iterator[Problem]:
    last_logged_update = run.updates[-1]["update"] if run.updates else 0
    update_count = max(run.summary.get("updates") or 0, last_logged_update)
    missing_updates = metrics_log.describe_gaps(run.updates, update_count)
    if missing_updates:
        yield Problem(
            title="Metrics are missing",
            symptom=f"{metrics_log.NAME} has no line for {missing_updates}, so the charts skip that part of the run.",
            advice="Restore the file from a backup. The policy is not affected.",
        )


def _check_verdicts(run: History) -> Iterator[Problem]:
    for name, verdict in run.verdicts.items():
        titles_by_status = {
            "violated": f"The policy breaks the limit “{name}”",
            "likely": f"The limit “{name}” is likely to hold, but that is not proved",
            "undecided": f"The limit “{name}” is not shown to be met",
        }
        if verdict["status"] in titles_by_status:
            title = titles_by_status[verdict["status"]]
            yield Problem(title=title, symptom=verdict["message"], advice=_advice_on_verdict(verdict))


def _advice_on_verdict(verdict: dict[str, Any]) -> str:
    """What to do about a verdict other than `met`."""
    if verdict["status"] == "violated":
        return (
            "Do not deploy this policy. Continue training with tether resume RUN --steps N, "
            "and check that the limit can be met."
        )
    if verdict.get("more_episodes"):
        episodes_needed = verdict["episodes"] + verdict["more_episodes"]
        return f"Evaluate on more episodes: tether resume RUN --eval-episodes {episodes_needed}."
    if verdict["status"] == "likely":
        return "The text above says what a proof needs. Without a proof, the policy does not pass --require-met."
    # A withheld verdict's message names the fault that prevents one.
    if verdict["message"].startswith(WITHHELD):
        return "Fix that cause, because more episodes would not help. Then evaluate the policy again with tether eval."
    return _TRAIN_ON_OR_TIGHTEN


def _check_comparison_with_start(run: History) -> Iterator[Problem]:
    comparison = run.evaluation.get("against") or {}
    if comparison.get("status") == "worse":
        yield Problem(
            title="The policy is worse than the controller that it started from",
            symptom=str(comparison.get("message")),
            advice=f"Do not deploy this policy. {_advice_on_structure(run)}",
        )
    elif comparison and run.summary.get("policy_steps") == 0:
        yield Problem(
            title="Training found nothing better than its start",
            symptom="No later policy had a clearly higher return inside the limits, so the starting policy is kept.",
            advice=f"The start may be as good as this plant allows. {_advice_on_structure(run)}",
        )


def _advice_on_structure(run: History) -> str:
    if run.settings.get("track"):
        return "To search further, continue with tether resume RUN --steps N."
    return "If the task is to hold a measurement at a set-point, say so with --track. Otherwise train for longer."


def _check_collapse(run: History) -> Iterator[Problem]:
    collapses = run.last("collapses")
    if collapses:
        first_step = run.series("steps")[np.argmax(run.series("collapses") > 0)]
        yield Problem(
            title="The return collapsed in training",
            symptom=f"It fell far below the starting policy's {counted(int(collapses), 'time')}, first near step "
            f"{first_step:,.0f}. Each time, training went back to the starting policy.",
            advice=f"The final evaluation is not affected. {_advice_to_take_smaller_steps(run)}, or say with --track "
            "which measurement follows which set-point.",
        )


def _check_worse_than_untrained(run: History) -> Iterator[Problem]:
    # Without limits, `_check_no_progress` covers this case.
    if not run.limits or run.score is None or run.is_warm_started or len(run.updates) < _MIN_UPDATES:
        return
    untrained = run.reported("return")[:_UNTRAINED_UPDATES]
    if not len(untrained):
        return
    standard_error = np.hypot(untrained.std() / np.sqrt(len(untrained)), _score_standard_error(run))
    if untrained.mean() - run.score > max(3 * standard_error, 1e-9):
        yield Problem(
            title="The policy has a lower return than random actions had",
            symptom=f"Its return is {number(run.score)}, and the untrained policy's was {number(untrained.mean())}.",
            advice="Keeping to a limit may cost this much return: train once without the limit to find out. "
            "If it should not, train for longer, or lower --max-multiplier.",
        )


def _check_early_policy(run: History) -> Iterator[Problem]:
    selected_step = run.summary.get("policy_steps")
    late_return = _late_median(run, "return", last_share=0.1)
    if not run.limits or run.score is None or selected_step is None or np.isnan(late_return):
        return
    if selected_step > run.summary["steps"] / 2:
        return
    threshold = max(0.3 * np.ptp(run.reported("return")), 0.1 * abs(late_return), 4 * _score_standard_error(run))
    if late_return - run.score > threshold:
        yield Problem(
            title="An early policy was selected",
            symptom=f"The selected policy is from step {selected_step:,}, and has a return of {number(run.score)}. "
            f"Training ended with a return near {number(late_return)}, but no later checkpoint was safely inside the "
            "limits.",
            advice=_TRAIN_ON_OR_TIGHTEN,
        )


def _check_multipliers_of_broken_limits(run: History) -> Iterator[Problem]:
    for name, limit in run.limits.items():
        late_cost = _late_median(run, f"cost/{name}", last_share=0.25)
        late_multiplier = _late_median(run, f"multiplier/{name}", last_share=0.25)
        is_inside_in_evaluation = run.verdicts.get(name, {}).get("status") in INSIDE  # `met` or `likely`
        # The verdict on an early policy says nothing about how training ended.
        is_inside_in_evaluation &= (run.summary.get("policy_steps") or 0) > (run.summary.get("steps") or 0) / 2
        if np.isnan(late_multiplier) or not _is_outside(limit, late_cost) or is_inside_in_evaluation:
            continue
        cost_is_outside = f"the cost is still {cost(late_cost, limit)}, where the limit is {limit.demand}"
        quarters = np.array_split(run.reported(f"multiplier/{name}"), 4)
        _, second, third, fourth = (float(np.median(quarter)) for quarter in quarters)
        rises_a_tenth_each_quarter = fourth > 1.1 * third > 1.21 * second

        if late_multiplier >= 0.98 * _max_multiplier(run):
            yield Problem(
                title=f"The multiplier of “{name}” is at its maximum",
                symptom=f"It is {number(late_multiplier)}, so the reward hardly counts, and {cost_is_outside}.",
                advice="Check that some policy can meet this limit. "
                "If one can, raise --max-multiplier or train for longer.",
            )
        elif late_multiplier > 1 and rises_a_tenth_each_quarter:
            rate_flag = _first_flag_of(run, "ki") or "--multiplier-rate"
            yield Problem(
                title=f"The multiplier of “{name}” keeps rising",
                symptom=f"It has risen from {number(second)} to {number(late_multiplier)}, and {cost_is_outside}.",
                advice=f"Train for longer, or raise {rate_flag}. "
                "If the cost does not respond, the limit may be impossible to meet.",
            )


def _check_multipliers_of_kept_limits(run: History) -> Iterator[Problem]:
    for name, limit in run.limits.items():
        costs = run.reported(f"cost/{name}")
        if not len(costs) or _is_outside(limit, costs[len(costs) // 2 :]).any():
            continue
        late_multiplier = _late_median(run, f"multiplier/{name}", last_share=0.1)
        if late_multiplier >= 0.9 * _max_multiplier(run):
            yield Problem(
                title=f"The multiplier of “{name}” stays high, although the limit is kept",
                symptom=f"It is {number(late_multiplier)}, so the reward hardly counts, but the cost has been inside "
                "the limit for the second half of the run.",
                advice="The policy may be more conservative than it needs to be. "
                "Train for longer, or lower --max-multiplier.",
            )


def _check_noisy_actions(run: History) -> Iterator[Problem]:
    has_continuous_actions = run.last("spread") is not None
    sampling_was_requested = run.settings.get("sample") is True
    if run.evaluation.get("sampled") and has_continuous_actions and not sampling_was_requested:
        yield Problem(
            title="The policy adds noise to its actions",
            symptom="Sampling the actions did clearly better than acting deterministically, so the verdicts are about "
            "the policy that samples.",
            advice="If an actuator cannot tolerate that noise, train again with --no-sample.",
        )


def _check_falling_return(run: History) -> Iterator[Problem]:
    returns = run.series("return")
    updates_with_return = np.flatnonzero(np.isfinite(returns))
    if len(updates_with_return) < _MIN_UPDATES:
        return
    tenths = np.array_split(updates_with_return, 10)
    mean_returns = np.array([returns[tenth].mean() for tenth in tenths])

    # Training is meant to give up any return that came from breaking a limit, so such a peak does not count.
    is_inside_limits = np.ones(len(tenths), bool)
    for name, limit in run.limits.items():
        costs = run.series(f"cost/{name}")
        is_inside_limits &= [not _is_outside(limit, costs[tenth]).any() for tenth in tenths]
    if not is_inside_limits.any():
        return
    peak = int(np.where(is_inside_limits, mean_returns, -np.inf).argmax())
    peak_return = mean_returns[peak]

    final_return = mean_returns[-1] if run.score is None else max(mean_returns[-1], run.score)
    noise = np.diff(returns[updates_with_return]).std() / np.sqrt(len(tenths[-1]))
    if peak_return - final_return > max(0.3 * np.ptp(mean_returns), 0.1 * abs(peak_return), 4 * noise):
        peak_step = np.median(run.series("steps")[tenths[peak]])
        yield Problem(
            title="The return fell from its peak",
            symptom=f"It was {number(peak_return)} near step {peak_step:,.0f}, and is now {number(mean_returns[-1])}.",
            advice=f"{_advice_to_take_smaller_steps(run)}, raise --rollout for larger batches, "
            "or stop at the peak with --target-return.",
        )


def _check_no_progress(run: History) -> Iterator[Problem]:
    returns = run.reported("return")
    # Under limits, or after a warm start, a return that stays level may be a success.
    if len(returns) < _MIN_UPDATES or run.limits or run.is_warm_started or run.state != "finished":
        return
    untrained = returns[:_UNTRAINED_UPDATES]
    last_quarter = returns[-(len(returns) // 4) :]
    final_return = last_quarter.mean()
    if run.score is not None:
        # The evaluation may show progress that exploration noise hides in training.
        final_return = max(final_return, run.score - 3 * last_quarter.std())
    standard_error = last_quarter.std() * np.sqrt(1 / len(untrained) + 1 / len(last_quarter))
    if final_return <= untrained.mean() + 2 * standard_error:
        yield Problem(
            title="The return did not improve",
            symptom=f"It began at {number(untrained.mean())} and ended at {number(last_quarter.mean())}.",
            advice="Test the environment with tether check. If rewards are sparse, add rewards for partial progress. "
            f"{_advice_to_explore_more(run)}, or train for longer.",
        )


def _check_deterministic_return(run: History) -> Iterator[Problem]:
    late_return = _late_median(run, "return", last_share=0.1)
    if run.score is None or run.limits or run.evaluation.get("sampled") or np.isnan(late_return):
        return
    threshold = max(0.5 * np.ptp(run.reported("return")), 0.2 * abs(late_return), 4 * _score_standard_error(run))
    if late_return - run.score > threshold:
        yield Problem(
            title="The policy does worse when it acts deterministically",
            symptom=f"Its return is {number(run.score)}, against {number(late_return)} in training, where it sampled "
            "its actions.",
            advice="The policy may rely on noise to leave states in which it gets stuck. "
            "Compare with tether eval RUN --sample, and act with sample=True.",
        )


def _check_endless_episodes(run: History) -> Iterator[Problem]:
    no_episode_ended = not len(run.reported("return"))
    # Limits on the cost per step suit a plant that runs for ever.
    if no_episode_ended and run.limits and all(limit.per == "step" for limit in run.limits.values()):
        return
    advice = "If episodes have no end of their own, set --max-episode-steps."
    if run.evaluation.get("cut"):
        yield Problem(
            title="Episodes were cut short",
            symptom=f"{run.evaluation['cut']} of the evaluation's episodes never ended.",
            advice=advice,
        )
    elif no_episode_ended and run.state == "finished" and run.updates:
        yield Problem(
            title="No training episode ended",
            symptom="A return is known only when an episode ends, so there is none to plot.",
            advice=f"Train for longer. {advice}",
        )


def _check_rejected_steps(run: History) -> Iterator[Problem]:
    outcomes = [str(update["outcome"]) for update in run.updates if update.get("outcome")]
    second_half = outcomes[len(outcomes) // 2 :]
    # An outcome is the result of an update's line search. A zero gradient is not a rejection: the algorithm is warming
    # up, or has nothing to learn from.
    rejections = Counter(outcome for outcome in second_half if outcome in _REJECTIONS_BY_OUTCOME)
    if len(outcomes) < _MIN_UPDATES or rejections.total() <= len(second_half) / 2:
        return
    commonest, _ = rejections.most_common(1)[0]
    if commonest == "no_gain" and _is_solved(run):
        return
    rejection = _REJECTIONS_BY_OUTCOME[commonest]
    yield Problem(
        title="Most steps were rejected",
        symptom=f"{rejections.total():,} of the last {len(second_half):,} updates left the policy unchanged, "
        f"most often because {rejection.reason}.",
        advice=rejection.advice,
    )


def _check_large_steps(run: History) -> Iterator[Problem]:
    kl = _late_median(run, "kl", last_share=0.5)
    # An algorithm without a trust region reports no `max_kl`, and `fmax` ignores that NaN.
    threshold = np.fmax(0.3, 3 * _late_median(run, "max_kl", last_share=0.5))
    if kl > threshold:
        advice = _advice_to_take_smaller_steps(run)
        if "target_kl" in run.settings:
            advice += ", lower --epochs, or set --target-kl 0.03"
        yield Problem(
            title="Updates move the policy too far",
            symptom=f"The median KL divergence of an update is {number(kl)}. It is normally from 0.01 to 0.05.",
            advice=f"{advice}.",
        )


def _check_exploration(run: History) -> Iterator[Problem]:
    # With either of these settings, the user has chosen how much the algorithm explores.
    if _is_solved(run) or "final_spread" in run.settings or "target_entropy" in run.settings:
        return
    advice_on_collapse = f"{_advice_to_take_smaller_steps(run)}, or raise --entropy-weight (try 0.01)."
    stds = run.reported("spread")
    entropies = run.reported("entropy")
    if len(stds):
        late_std = _late_median(run, "spread", last_share=0.1)
        change = f"from {number(stds[0])} to {number(late_std)}"
        if late_std < min(0.02, stds[0] / 10):
            yield Problem(
                title="The exploration noise collapsed",
                symptom=f"The actions' standard deviation fell {change}, so the policy has almost stopped exploring.",
                advice=advice_on_collapse,
            )
        elif late_std > max(1.5, 1.2 * stds[0]):
            yield Problem(
                title="The exploration noise keeps growing",
                symptom=f"The actions' standard deviation rose {change}, so the actions are mostly noise.",
                advice="Lower --entropy-weight.",
            )
    elif len(entropies):
        late_entropy = _late_median(run, "entropy", last_share=0.75)
        if late_entropy < 0.005 * entropies[0]:
            yield Problem(
                title="The policy stopped exploring early",
                symptom=f"Its entropy fell from {number(entropies[0])} to {number(late_entropy)}, "
                "so it no longer tries other actions.",
                advice=advice_on_collapse,
            )


def _check_saturation(run: History) -> Iterator[Problem]:
    saturated_share = _late_median(run, "saturated_share", last_share=0.25)
    if saturated_share > 0.6 and not _is_solved(run):
        flag = _first_flag_of(run, "target_entropy", "final_spread")
        yield Problem(
            title="Actions are saturated at their bounds",
            symptom=f"{saturated_share:.0%} of the mean actions are at a bound, where the gradient cannot move them.",
            advice=f"Unless the task calls for bang-bang control, widen the action space or raise {flag}.",
        )


def _check_critic_fit(run: History) -> Iterator[Problem]:
    explained_variance = _late_median(run, "explained_variance", last_share=0.5)
    if explained_variance < 0.1 and not _is_solved(run):
        flag = _first_flag_of(run, "critic_epochs", "epochs") or "--critic-pace"
        yield Problem(
            title="The critic predicts poorly",
            symptom=f"Its explained variance is {explained_variance:.2f}, so the advantage estimates are mostly noise.",
            advice=f"Raise {flag} or lower --gamma. If the observation hides part of the state, add --history 8.",
        )


def _check_critic_divergence(run: History) -> Iterator[Problem]:
    for metric in ("value_loss", "critic_loss"):
        losses = run.reported(metric)
        if len(losses) < _MIN_UPDATES:
            continue
        early_loss = np.median(losses[: len(losses) // 4])
        late_loss = _late_median(run, metric, last_share=0.1)
        if late_loss > max(100, 1000 * early_loss):
            flag = _first_flag_of(run, "critic_learning_rate") or "--learning-rate"
            yield Problem(
                title="The critic is diverging",
                symptom=f"Its loss grew from {number(early_loss)} to {number(late_loss)}.",
                advice=f"Lower {flag} or --gamma.",
            )
