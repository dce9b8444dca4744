"""Recognises common troubles in a run, and says what to try.

Each check wants a lasting and plain sign, since a warning on a healthy run teaches people to ignore the rest.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tether.evaluation.verdict import INSIDE
from tether.evaluation.withholding import WITHHELD
from tether.limits.limit import Limit
from tether.report.history import History
from tether.report.wording import cost, number
from tether.storage import metrics_log

# No trend is read from fewer updates than this.
_FEWEST_UPDATES = 20
_REJECTIONS = {
    "kl_too_large": ("the KL was too large", "Raise --damping or --search-trials, or lower --max-kl."),
    "no_gain": ("no trial improved the objective", "Raise --rollout for larger batches, or lower --max-kl."),
    "not_finite": ("the step was not finite", "Raise --damping, and look for huge rewards or observations."),
    "cost_too_high": ("the step would have raised a cost", "Raise --rollout for larger batches, or use --enforce pid."),
}


class Trouble(NamedTuple):
    title: str
    seen: str
    cure: str
    detail: str = ""


def diagnose(run: History) -> list[Trouble]:
    """The gravest come first."""
    shipping = _failure, _gaps, _verdicts, _worse_than_untrained, _early_policy, _multipliers, _idle_multipliers
    learning = _noisy_actuator, _return_fell, _no_progress, _weak_evaluation, _endless_episodes
    updating = _rejected_steps, _large_steps, _exploration, _saturation, _critic
    return [trouble for check in (*shipping, *learning, *updating) for trouble in check(run)]


def _late(run: History, figure: str, share: float = 0.25) -> float:
    """The median over the last share of the run. With too few updates it is NaN, which fails every comparison."""
    values = run.known(figure)
    return float(np.median(values[-int(share * len(values)) :])) if len(values) >= _FEWEST_UPDATES else np.nan


def _solved(run: History) -> bool:
    """The return rose to a ceiling and stays there. Nothing is then left to explain, explore or gain."""
    returns = run.known("return")
    return len(returns) > 0 and returns.max() - _late(run, "return") < 0.02 * (returns.max() - returns[:3].mean())


def _more_exploration(run: History) -> str:
    if "target_entropy" in run.settings:
        return "Raise --target-entropy"
    return "Raise --entropy-weight (try 0.01)" if run.last("spread") is None else "Raise --initial-spread"


def _smaller_steps(run: History) -> str:
    known = [name for name in ("max_kl", "learning_rate", "actor_learning_rate") if name in run.settings]
    return f"Lower --{known[0].replace('_', '-')}" if known else "Take smaller steps"


def _failure(run: History) -> Iterator[Trouble]:
    if run.state == "failed":
        cure = "Mend the cause, then carry on from the last checkpoint with tether resume."
        yield Trouble("The run failed", "It stopped with the error below.", cure, run.summary.get("error") or "")


def _gaps(run: History) -> Iterator[Trouble]:
    updates = max(run.summary.get("updates") or 0, run.lines[-1]["update"] if run.lines else 0)
    if gaps := metrics_log.gaps(run.lines, updates):
        seen = f"{metrics_log.NAME} has no line for {gaps}, so the charts pass over that part of the run."
        yield Trouble("Metrics are missing", seen, "Put the file back from a copy. The policy is not affected.")


def _verdicts(run: History) -> Iterator[Trouble]:
    for name, verdict in run.verdicts.items():
        seen = verdict["message"]
        if verdict["status"] == "violated":
            cure = "Do not ship it. Train on with tether resume RUN --steps N, and check that the limit can be met."
            yield Trouble(f"The policy breaks the limit “{name}”", seen, cure)
        elif verdict["status"] == "likely":
            more = verdict.get("more_episodes")
            cure = "The text above says what a proof needs. Until there is one, it does not pass --require-met."
            if more:
                cure = f"Play more episodes: tether resume RUN --eval-episodes {verdict['episodes'] + more}."
            yield Trouble(f"The limit “{name}” is likely to hold, but that is not proved", seen, cure)
        elif verdict["status"] == "undecided":
            more = verdict.get("more_episodes")
            cure = "Train on with tether resume RUN --steps N, or train against a slightly tighter limit."
            if more:
                cure = f"Play more episodes: tether resume RUN --eval-episodes {verdict['episodes'] + more}."
            elif verdict["message"].startswith(WITHHELD):
                cure = "Mend that cause, since more episodes would not help. Then judge it again with tether eval."
            yield Trouble(f"The limit “{name}” is not shown to be met", seen, cure)


def _outside(limit: Limit, costs: Any) -> Any:
    """A fading estimate never quite reaches 0."""
    return (limit.sign if limit.chance is None else 1) * (costs - limit.level) > (0 if limit.level else 1e-4)


def _worse_than_untrained(run: History) -> Iterator[Trouble]:
    """The first episodes are all but random. With no limits, the check of progress covers this."""
    first = run.known("return")[:5]
    if not run.limits or run.score is None or run.started or len(run.lines) < _FEWEST_UPDATES:
        return
    error = run.evaluation["std_return"] / np.sqrt(run.evaluation["episodes"])
    if len(first) and first.mean() - run.score > max(3 * np.hypot(first.std() / np.sqrt(len(first)), error), 1e-9):
        yield Trouble(
            "The policy earns less than random actions did",
            f"It scores {number(run.score)}, and the untrained policy earned {number(first.mean())}.",
            "That may be the price of a limit: train once without it to see. If it should not be, train for longer, "
            "or lower --max-multiplier.",
        )


def _early_policy(run: History) -> Iterator[Trouble]:
    kept, late = run.summary.get("policy_steps"), _late(run, "return", 0.1)
    if not run.limits or run.score is None or kept is None or np.isnan(late) or kept > run.summary["steps"] / 2:
        return
    error = run.evaluation["std_return"] / np.sqrt(run.evaluation["episodes"])
    if late - run.score > max(0.3 * np.ptp(run.known("return")), 0.1 * abs(late), 4 * error):
        yield Trouble(
            "An early policy was kept",
            f"It is that of step {kept:,}, and scores {number(run.score)}. Training ended near {number(late)}, but no "
            "later candidate was safely inside the limits.",
            "Train on with tether resume RUN --steps N, or train against a slightly tighter limit.",
        )


def _idle_multipliers(run: History) -> Iterator[Trouble]:
    for name, limit in run.limits.items():
        spent, late = run.known(f"cost/{name}"), _late(run, f"multiplier/{name}", 0.1)
        inside = len(spent) and not _outside(limit, spent[len(spent) // 2 :]).any()
        if inside and late >= 0.9 * run.settings.get("max_multiplier", np.inf):
            yield Trouble(
                f"The multiplier of “{name}” stays high, though the limit is kept",
                f"It is at {number(late)}, where the reward hardly counts, and the cost has been inside the limit for "
                "half of the run.",
                "The policy may be more timid than it need be. Train for longer, or lower --max-multiplier.",
            )


def _noisy_actuator(run: History) -> Iterator[Trouble]:
    if run.evaluation.get("sampled") and run.last("spread") is not None and run.settings.get("sample") is not True:
        yield Trouble(
            "The policy adds noise to its actions",
            "Sampling did clearly better than acting greedily, and the verdict is about the policy that samples.",
            "If an actuator cannot take that, train again with --no-sample.",
        )


def _multipliers(run: History) -> Iterator[Trouble]:
    for name, limit in run.limits.items():
        spent, late = _late(run, f"cost/{name}"), _late(run, f"multiplier/{name}")
        if np.isnan(late) or not _outside(limit, spent) or run.verdicts.get(name, {}).get("status") in INSIDE:
            continue
        over = f"the cost is still {cost(spent, limit)}, where the limit is {limit.demand}"
        quarters = [float(np.median(part)) for part in np.array_split(run.known(f"multiplier/{name}"), 4)]
        if late >= 0.98 * run.settings.get("max_multiplier", np.inf):
            yield Trouble(
                f"The multiplier of “{name}” sits at its cap",
                f"It is at {number(late)}, where the reward hardly counts, and {over}.",
                "Check that some policy can meet this limit. If one can, raise --max-multiplier or train for longer.",
            )
        elif late > 1 and quarters[3] > 1.1 * quarters[2] > 1.21 * quarters[1]:
            yield Trouble(
                f"The multiplier of “{name}” keeps climbing",
                f"It has risen from {number(quarters[1])} to {number(late)}, and {over}.",
                f"Train for longer, or raise {'--ki' if 'ki' in run.settings else '--multiplier-rate'}. "
                "If the cost does not follow, the limit may be out of reach.",
            )


def _return_fell(run: History) -> Iterator[Trouble]:
    returns, steps = run.series("return"), run.series("steps")
    rows = np.flatnonzero(np.isfinite(returns))
    if len(rows) < _FEWEST_UPDATES:
        return
    parts = np.array_split(rows, 10)
    means = np.array([returns[part].mean() for part in parts])
    # Giving up return that was won by breaking a limit is what training under limits is for.
    lawful = np.ones(len(parts), bool)
    for name, limit in run.limits.items():
        costs = run.series(f"cost/{name}")
        lawful &= [not _outside(limit, costs[part]).any() for part in parts]
    peak = int(np.where(lawful, means, -np.inf).argmax())
    end = means[-1] if run.score is None else max(means[-1], run.score)
    noise = np.diff(returns[rows]).std() / np.sqrt(len(parts[-1]))
    if lawful[peak] and means[peak] - end > max(0.3 * np.ptp(means), 0.1 * abs(means[peak]), 4 * noise):
        yield Trouble(
            "The return fell from its peak",
            f"It was {number(means[peak])} near step {np.median(steps[parts[peak]]):,.0f}, and is {number(means[-1])}.",
            f"{_smaller_steps(run)}, raise --rollout for larger batches, or stop at the peak with --target-return.",
        )


def _no_progress(run: History) -> Iterator[Trouble]:
    returns = run.known("return")
    # Under limits, or from a trained policy, a level return may be a success.
    if len(returns) < _FEWEST_UPDATES or run.limits or run.started or run.state != "finished":
        return
    first, late = returns[:5], returns[-(len(returns) // 4) :]
    margin = 2 * late.std() * np.sqrt(1 / len(first) + 1 / len(late))
    if max(late.mean(), -np.inf if run.score is None else run.score - 3 * late.std()) <= first.mean() + margin:
        yield Trouble(
            "The return did not improve",
            f"It began at {number(first.mean())} and ended at {number(late.mean())}.",
            "Try the environment with tether check. If rewards are rare, add some along the way. "
            f"{_more_exploration(run)}, or train for longer.",
        )


def _weak_evaluation(run: History) -> Iterator[Trouble]:
    if run.score is None or run.limits or run.evaluation.get("sampled") or np.isnan(late := _late(run, "return", 0.1)):
        return
    error = run.evaluation["std_return"] / np.sqrt(run.evaluation["episodes"])
    if late - run.score > max(0.5 * np.ptp(run.known("return")), 0.2 * abs(late), 4 * error):
        yield Trouble(
            "The policy does worse when it acts greedily",
            f"It scores {number(run.score)}, against {number(late)} while it sampled its actions in training.",
            "It may rely on chance to get unstuck. Compare with tether eval RUN --sample, and act with sample=True.",
        )


def _endless_episodes(run: History) -> Iterator[Trouble]:
    cure = "If episodes have no end of their own, set --max-episode-steps."
    if run.limits and all(limit.per == "step" for limit in run.limits.values()) and not len(run.known("return")):
        return
    if cut := run.evaluation.get("cut"):
        yield Trouble("Episodes were cut short", f"{cut} of the evaluation's episodes never ended.", cure)
    elif run.state == "finished" and run.lines and not len(run.known("return")):
        yield Trouble("No training episode ended", "So there is no return to plot.", f"Train for longer. {cure}")


def _rejected_steps(run: History) -> Iterator[Trouble]:
    outcomes = [str(line["outcome"]) for line in run.lines if line.get("outcome")]
    late = outcomes[len(outcomes) // 2 :]
    # A zero gradient is no rejection: the rule is warming up, or has nothing to learn from.
    rejected = Counter(outcome for outcome in late if outcome in _REJECTIONS)
    if len(outcomes) >= _FEWEST_UPDATES and rejected.total() > len(late) / 2:
        commonest = rejected.most_common(1)[0][0]
        if commonest != "no_gain" or not _solved(run):
            why, cure = _REJECTIONS[commonest]
            seen = f"{rejected.total():,} of the last {len(late):,} updates changed nothing, most often because {why}."
            yield Trouble("Most steps were rejected", seen, cure)


def _large_steps(run: History) -> Iterator[Trouble]:
    kl = _late(run, "kl", 0.5)
    if kl > np.fmax(0.3, 3 * _late(run, "max_kl", 0.5)):
        more = ", lower --epochs, or set --target-kl 0.03" if "target_kl" in run.settings else ""
        seen = f"A typical update has a KL of {number(kl)}; 0.01 to 0.05 is usual."
        yield Trouble("Updates move the policy too far", seen, f"{_smaller_steps(run)}{more}.")


def _exploration(run: History) -> Iterator[Trouble]:
    # With either of these, a rule explores as much as the user chose.
    if _solved(run) or run.settings.keys() & {"final_spread", "target_entropy"}:
        return
    spreads, spread = run.known("spread"), _late(run, "spread", 0.1)
    entropies, entropy = run.known("entropy"), _late(run, "entropy", 0.75)
    cure = f"{_smaller_steps(run)}, or raise --entropy-weight (try 0.01)."
    if len(spreads) and spread < min(0.02, spreads[0] / 10):
        seen = f"It fell from {number(spreads[0])} to {number(spread)}, so the policy has all but stopped exploring."
        yield Trouble("The spread collapsed", seen, cure)
    elif len(spreads) and spread > max(1.5, 1.2 * spreads[0]):
        seen = f"It rose from {number(spreads[0])} to {number(spread)}, so actions are mostly noise."
        yield Trouble("The spread keeps growing", seen, "Lower --entropy-weight.")
    elif len(entropies) and not len(spreads) and entropy < 0.005 * entropies[0]:
        seen = f"Its entropy fell from {number(entropies[0])} to {number(entropy)}, so it tries nothing new."
        yield Trouble("The policy stopped exploring early", seen, cure)


def _saturation(run: History) -> Iterator[Trouble]:
    if (share := _late(run, "saturated_share")) > 0.6 and not _solved(run):
        flag = "--target-entropy" if "target_entropy" in run.settings else "--saturation-penalty"
        yield Trouble(
            "Actions are stuck at their bounds",
            f"{share:.0%} of mean actions are at a bound, where the gradient cannot bring them back.",
            f"Unless the task wants all-or-nothing actions, raise {flag} or widen the action space.",
        )


def _critic(run: History) -> Iterator[Trouble]:
    if (fit := _late(run, "explained_variance", 0.5)) < 0.1 and not _solved(run):
        train = (
            "--critic-epochs"
            if "critic_epochs" in run.settings
            else "--epochs"
            if "epochs" in run.settings
            else "--critic-pace"
        )
        yield Trouble(
            "The critic predicts poorly",
            f"Its explained variance is {fit:.2f}, so the advantages are mostly noise.",
            f"Raise {train} or lower --gamma. If observations hide part of the state, add --memory 64.",
        )
    for figure in ("value_loss", "critic_loss"):
        losses, late = run.known(figure), _late(run, figure, 0.1)
        if late > 100 and late > 1000 * (early := np.median(losses[: len(losses) // 4])):
            rate = "--critic-learning-rate" if "critic_learning_rate" in run.settings else "--learning-rate"
            seen = f"Its loss grew from {number(early)} to {number(late)}."
            yield Trouble("The critic is diverging", seen, f"Lower {rate} or --gamma.")
