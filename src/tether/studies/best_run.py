"""Ranks a study's runs, and evaluates the best one again on fresh episodes."""

import dataclasses
import enum
import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tether.errors import RunFailed
from tether.evaluation.evaluation import Evaluation
from tether.evaluation.verdict import Verdict
from tether.runs import stored
from tether.runs.observer import Run
from tether.storage import folder, identity, text_arguments
from tether.studies import reevaluation, risk, seed_results
from tether.studies.study import FinishedRun, OpenStudy
from tether.training.plan import Plan


class Tier(enum.IntEnum):
    """How a run did against its limits, from best to worst."""

    WITHIN_LIMITS = 0  # every verdict is `met` or `likely`
    UNDECIDED = 1  # some verdict is undecided, but no mean cost is past its limit
    OUTSIDE_LIMITS = 2
    STOPPED_EARLY = 3  # the run has no evaluation
    UNFINISHED = 4  # the run failed, or is still going


class Rank(NamedTuple):
    """A key by which runs are sorted. Lower is better."""

    tier: Tier
    # In the first two tiers, this is -return. Outside the limits, it is the sum of `_relative_excess` over the limits.
    loss: float = 0.0


def rank_of(evaluation: Evaluation | None) -> Rank:
    """Rank a run by its limits first, so that no return can make up for breaking one."""
    if evaluation is None:
        return Rank(Tier.STOPPED_EARLY)
    if seed_results.is_within_limits(evaluation):
        return Rank(Tier.WITHIN_LIMITS, -evaluation.mean_return)
    excess = sum(_relative_excess(verdict) for verdict in evaluation.verdicts.values())
    if excess or seed_results.is_violated(evaluation):
        return Rank(Tier.OUTSIDE_LIMITS, excess)
    return Rank(Tier.UNDECIDED, -evaluation.mean_return)


def _relative_excess(verdict: Verdict) -> float:
    """How far the measured mean is past the limit, as a fraction of the limit. It is 0 within the limit."""
    level = next(level for level in (verdict.chance, verdict.at_most, verdict.at_least) if level is not None)
    is_lower_bound = verdict.chance is None and verdict.at_least is not None
    excess = level - verdict.mean if is_lower_bound else verdict.mean - level
    return max(excess / (abs(level) or 1), 0)


def reevaluate_best(study: OpenStudy, finished: Sequence[FinishedRun]) -> Run | None:
    """Pick the best of the `finished` runs, and return it with an evaluation on fresh episodes.

    The best of many runs was picked partly for its luck, so its own evaluation is too favourable. The new evaluation is
    also stored in the run's policy file.
    """
    if not finished:
        return None
    best = min(finished, key=lambda candidate: rank_of(candidate.run.evaluation))
    run = best.run
    assert run.evaluation
    evaluation = _fresh_evaluation(study, best)
    evaluation = reevaluation.with_upheld_verdicts(
        evaluation, run.evaluation.verdicts, kept_statuses=("violated", "met")
    )
    evaluation = reevaluation.with_upheld_verdicts(evaluation, run.policy.verdicts, kept_statuses=("violated",))
    try:
        with folder.locked(best.job.folder):
            policy = reevaluation.store_in_policy_file(evaluation, run.policy, best.job.folder)
    except RunFailed:
        study.file.best = None
        study.save()
        raise
    return dataclasses.replace(run, policy=policy, evaluation=evaluation)


def _fresh_evaluation(study: OpenStudy, best: FinishedRun) -> Evaluation:
    """Evaluate the run again, or reuse the result in the study's file, which takes no new risk of a false `met`."""
    file = study.file
    job = best.job
    policy = best.run.policy
    assert best.run.evaluation
    # A kept result is out of date if its run has since been trained or evaluated anew.
    subject = {
        "run": job.folder.name,
        "weights": policy.digest(),
        "samples": policy.samples,
        "own": identity.hashed(json.dumps(best.run.evaluation.as_json()).encode()),
    }
    if not file.best or file.best.get("subject") != subject:
        # `file.looks` counts the earlier evaluations of a best run.
        risk_share = risk.share_of_best_run(file, len(job.plan.limits))
        study.scheduler.add(reevaluation.job_for(job.plan, job.folder, policy, risk_share, occasion=1 + file.looks))
        study.scheduler.wait()
        file.best = {"subject": subject, "evaluation": reevaluation.take_result(study, job.folder).as_json()}
        file.looks += 1
        study.save()
    return stored.evaluation_of(file.best["evaluation"], study.path)


def closing_findings(
    runs: Sequence[Run], best: Run | None, failures: Mapping[str, str], plans: Sequence[Plan]
) -> list[str]:
    """The findings that every study ends with: the runs that failed or were cut short, and the best run."""
    findings = []
    # A simulator's error may quote its arguments, and those may be passwords.
    secrets = {text for plan in plans for text in text_arguments.texts_in(plan.env_args)}
    for name, error in failures.items():
        first_line = text_arguments.redacted(error, secrets).splitlines()[0]
        findings.append(f"{name} failed: {first_line}")

    cut_short = [run.folder.name for run in runs if run.stopped == "callback" and run.folder]
    if cut_short:
        findings.append(f"A callback stopped these runs before they had made all their steps: {', '.join(cut_short)}.")

    if best and best.folder and best.evaluation:
        evaluation = best.evaluation
        findings.append(
            f"The best run is {best.folder.name}. Evaluated again on {len(evaluation.returns):,} fresh episodes, "
            f"it has a return of {evaluation.mean_return:.4g}."
        )
        findings += [str(verdict) for verdict in evaluation.verdicts.values()]
        if evaluation.against:
            findings.append(evaluation.against.message)
    return findings
