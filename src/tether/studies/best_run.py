"""Which of a study's runs is best, and what it is worth on fresh episodes."""

import dataclasses
import json
from collections.abc import Mapping, Sequence

from tether.errors import RunFailed
from tether.evaluation.evaluation import Evaluation
from tether.runs import stored
from tether.runs.observer import Run
from tether.storage import folder, identity, text_arguments
from tether.studies import evidence, rejudging, risk
from tether.studies.study import Ended, OpenStudy
from tether.training.plan import Plan


def standing(evaluation: Evaluation | None) -> tuple[int, float]:
    """Lower is better: inside all limits, then none passed on average, then the rest. The first two go by return."""
    if evaluation is None:
        return 3, 0.0
    if evidence.is_inside(evaluation):
        return 0, -evaluation.mean_return
    over = 0.0
    for verdict in evaluation.verdicts.values():
        floor = verdict.chance is None and verdict.at_least is not None
        level = next(x for x in (verdict.chance, verdict.at_most, verdict.at_least) if x is not None)
        over += max((level - verdict.mean if floor else verdict.mean - level) / (abs(level) or 1), 0)
    return (2, over) if over or evidence.is_violated(evaluation) else (1, -evaluation.mean_return)


def judged_again(site: OpenStudy, found: Ended) -> Run | None:
    """The best of many was picked for its luck too, so it is judged on episodes that played no part in the choice.

    The result is kept, so that asking again takes no further risk.
    """
    if not found:
        return None
    file = site.file
    job, run = min(found, key=lambda pair: standing(pair[1].evaluation))
    assert run.evaluation
    # A run may since have been made or judged anew.
    subject = {
        "run": job.run.name,
        "weights": run.policy.digest(),
        "samples": run.policy.samples,
        "own": identity.hashed(json.dumps(run.evaluation.as_json()).encode()),
    }
    if not file.best or file.best.get("subject") != subject:
        share = risk.of_best_run(file, len(job.plan.limits))
        site.crew.add(rejudging.job_for(job.plan, job.run, run.policy, share, occasion=1 + file.looks))
        site.crew.wait()
        file.best = {"subject": subject, "evaluation": rejudging.result_for(site, job.run).as_json()}
        file.looks += 1
        file.write(site.path)
    second = stored.evaluation_of(file.best["evaluation"], site.path)
    evaluation = rejudging.combined(run.evaluation.verdicts, second, upheld=("violated", "met"))
    evaluation = rejudging.combined(run.policy.verdicts, evaluation, upheld=("violated",))
    try:
        with folder.locked(job.run):
            policy = rejudging.put_in_policy_file(evaluation, run.policy, job.run)
    except RunFailed:
        file.best = None
        file.write(site.path)
        raise
    return dataclasses.replace(run, policy=policy, evaluation=evaluation)


def about(runs: Sequence[Run], best: Run | None, failures: Mapping[str, str], plans: Sequence[Plan]) -> list[str]:
    """The findings that every study ends with."""
    # A simulator's error may quote its arguments.
    texts = {text for plan in plans for text in text_arguments.texts_in(plan.env_args)}
    lines = [
        f"{name} failed: {text_arguments.redacted(error, texts).splitlines()[0]}" for name, error in failures.items()
    ]
    if short := [run.folder.name for run in runs if run.stopped == "callback" and run.folder]:
        lines.append(f"A callback stopped these before their steps were spent: {', '.join(short)}.")
    if best and best.folder and best.evaluation:
        evaluation = best.evaluation
        lines.append(
            f"The best run is {best.folder.name}. Judged again on {len(evaluation.returns):,} fresh episodes, "
            f"it earns {evaluation.mean_return:.4g}."
        )
        lines += [str(verdict) for verdict in evaluation.verdicts.values()]
        if evaluation.against:
            lines.append(evaluation.against.message)
    return lines
