"""Judges a run that has ended on fresh episodes, and puts the result in its files."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from tether.envs.seeds import derive, own_seed
from tether.errors import RunFailed
from tether.evaluation.evaluation import Evaluation
from tether.evaluation.verdict import Verdict
from tether.policy.policy import Policy
from tether.runs import stored
from tether.storage import folder, policy_file, verdict_file
from tether.storage.files import remove, write_json
from tether.storage.ledger import Ledger
from tether.studies import jobs
from tether.studies.jobs import Judging
from tether.studies.study import OpenStudy
from tether.training.plan import Plan


def job_for(plan: Plan, run: Path, policy: Policy, risk_share: float, occasion: int) -> Judging:
    """Each policy has other episodes on each `occasion`, and none of them are those of its run's own verdict."""
    return Judging(plan, run, risk_share, seed=derive(own_seed(policy.digest()), occasion))


def result_for(site: OpenStudy, run: Path) -> Evaluation:
    result = site.crew.judgements.pop(run)
    if not isinstance(result, Evaluation):
        raise RunFailed(f"{run} could not be judged again: {result}")
    return result


def combined(earlier: Mapping[str, Verdict], evaluation: Evaluation, upheld: Sequence[str]) -> Evaluation:
    """An earlier verdict whose status is `upheld` stands, unless the new one is the same or is `violated`."""
    verdicts = dict(evaluation.verdicts)
    for name, verdict in earlier.items():
        if verdict.status in upheld and verdicts[name].status not in (verdict.status, "violated"):
            verdicts[name] = verdict
    return dataclasses.replace(evaluation, verdicts=verdicts)


def put_in_policy_file(evaluation: Evaluation, judged: Policy, run: Path) -> Policy:
    """The run's folder must be locked."""
    now = policy_file.load(run, encoder=judged.network.encoder)
    if (now.digest(), now.samples) != (judged.digest(), judged.samples):
        raise RunFailed(f"{run} changed while it was judged. Run the study again.")
    evidence = now.evidence and now.evidence.judged(evaluation)
    policy = Policy(now.controller, now.spaces, now.network, now.samples, evidence, now.path)
    policy_file.save(policy, run / policy_file.NAME)
    return policy


def share_risk_of_old_runs(site: OpenStudy, plan_of: Callable[[str], Plan]) -> None:
    """Each run of a study of version 1 took the whole risk. Those that are `met` are judged again, at their shares."""
    judging = []
    for name in site.file.unshared:
        job = site.job(plan_of(name), name)
        if not jobs.has_ended(job.run):
            continue
        with folder.locked(job.run):
            Ledger(0, {}, job.risk_share).continued(job.run).write(job.run)
        run = stored.run_in(job.run, job.plan.network.encoder)
        own_verdicts = run.evaluation.verdicts if run.evaluation else {}
        if any(verdict.status == "met" for verdict in [*own_verdicts.values(), *run.policy.verdicts.values()]):
            judging.append((job_for(job.plan, job.run, run.policy, job.risk_share, occasion=0), run, own_verdicts))
    site.file.write(site.path)
    for job, _, _ in judging:
        site.crew.add(job)
    site.crew.wait()
    for job, run, own_verdicts in judging:
        evaluation = result_for(site, job.run)
        for earlier in (own_verdicts, run.policy.verdicts):
            evaluation = combined(earlier, evaluation, upheld=("violated",))
        with folder.locked(job.run):
            put_in_policy_file(evaluation, run.policy, job.run)
            summary = folder.read_summary(job.run) or {}
            summary |= {"version": folder.SUMMARY_VERSION, "evaluation": evaluation.as_json()}
            write_json(job.run / folder.SUMMARY, summary)
            # Resuming would continue that test at the whole risk.
            remove(job.run / verdict_file.NAME)
    site.file.unshared = []
    site.file.write(site.path)
