"""Which of a study's runs is best, and what it is worth on fresh episodes."""

import dataclasses
import json
from collections.abc import Mapping, Sequence

from tether.envs.seeds import Stream, derive
from tether.errors import RunFailed
from tether.judging.evaluation import Evaluation
from tether.networks import Policy
from tether.runs import stored
from tether.runs.observer import Run
from tether.storage import folder, identity, policy_file
from tether.studies.jobs import Judging, Training
from tether.studies.study import Site


def standing(evaluation: Evaluation | None) -> tuple[int, float]:
    """Lower is better: all limits met, then none passed on average, then the rest. Only the first two go by return."""
    if evaluation is None:
        return 3, 0.0
    over = 0.0
    for verdict in evaluation.verdicts.values():
        floor = verdict.chance is None and verdict.at_least is not None
        level = next(x for x in (verdict.chance, verdict.at_most, verdict.at_least) if x is not None)
        over += max((level - verdict.mean if floor else verdict.mean - level) / (abs(level) or 1), 0)
    statuses = {verdict.status for verdict in evaluation.verdicts.values()}
    if statuses <= {"met"}:
        return 0, -evaluation.mean_return
    return (2, over) if over or "violated" in statuses else (1, -evaluation.mean_return)


def judged_again(site: Site, found: Sequence[tuple[Training, Run]]) -> Run | None:
    """The best of many was picked for its luck too, so its own verdict says too much. The new one is kept, as asking
    again until it is `met` would spoil it just the same. It takes the first one's place in the policy file.
    """
    if not found:
        return None
    (path, file, crew), (job, run) = site, min(found, key=lambda pair: standing(pair[1].evaluation))
    old, own = run.policy, run.evaluation and json.dumps(run.evaluation.as_json()).encode()
    # A run may since have been made or judged anew.
    subject = {
        "run": job.run.name,
        "weights": old.digest(),
        "samples": old.samples,
        "own": own and identity.hashed(own),
    }
    if not file.best or file.best.get("subject") != subject:
        crew.add(Judging(job.plan, job.run, seed=derive(Stream.VERDICT, job.plan.options.seed, file.looks)))
        if not isinstance(evaluation := crew.wait(), Evaluation):
            raise RunFailed(f"the best run, {job.run}, could not be judged again: {evaluation}")
        file.best, file.looks = {"subject": subject, "evaluation": evaluation.as_json()}, file.looks + 1
        file.write(path)
    evaluation = stored.evaluation_of(file.best["evaluation"], path)
    with folder.locked(job.run):
        now = policy_file.load(job.run, encoder=job.plan.network.encoder)
        if (now.digest(), now.samples) != (old.digest(), old.samples):
            file.best = None
            file.write(path)
            raise RunFailed(f"the best run, {job.run}, changed while it was judged. Run the study again.")
        evidence = now.evidence and now.evidence.judged(evaluation)
        policy_file.save(
            policy := Policy(now.controller, now.spaces, now.network, now.samples, evidence), job.run / policy_file.NAME
        )
    return dataclasses.replace(run, policy=policy, evaluation=evaluation)


def about(runs: Sequence[Run], best: Run | None, failures: Mapping[str, str]) -> list[str]:
    """The findings that every study ends with."""
    lines = [f"{name} failed: {error.splitlines()[0]}" for name, error in failures.items()]
    if short := [run.folder.name for run in runs if run.stopped == "callback" and run.folder]:
        lines.append(f"A callback stopped these before their steps were spent: {', '.join(short)}.")
    if best and best.folder and (evaluation := best.evaluation):
        lines.append(
            f"The best run is {best.folder.name}. Judged again on {len(evaluation.returns):,} fresh episodes, "
            f"it earns {evaluation.mean_return:.4g}."
        )
        lines += map(
            str, [*evaluation.verdicts.values(), *([evaluation.against.message] if evaluation.against else [])]
        )
    return lines
