"""Evaluates a finished run again on fresh episodes, and stores the result in the run's files."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from tether.envs.seeds import derive_seed, verdict_seed
from tether.errors import RunFailed
from tether.evaluation.evaluation import Evaluation
from tether.evaluation.verdict import Verdict
from tether.policy.policy import Policy
from tether.runs import stored
from tether.runs.observer import Run
from tether.storage import folder, policy_file, verdict_file
from tether.storage.files import remove, write_json
from tether.storage.ledger import Ledger
from tether.studies import jobs
from tether.studies.jobs import Reevaluation
from tether.studies.study import OpenStudy
from tether.training.plan import Plan


def job_for(plan: Plan, run_folder: Path, policy: Policy, risk_share: float, occasion: int) -> Reevaluation:
    """Make the job. Its episodes differ for each policy and `occasion` (a counter), and from the run's own."""
    seed = derive_seed(verdict_seed(policy.digest()), occasion)
    return Reevaluation(plan=plan, folder=run_folder, risk_share=risk_share, seed=seed)


def take_result(study: OpenStudy, run_folder: Path) -> Evaluation:
    """Take the result of a job that the scheduler has waited for, and raise its error if it failed."""
    result = study.scheduler.reevaluations.pop(run_folder)
    if not isinstance(result, Evaluation):
        raise RunFailed(f"{run_folder} could not be evaluated again: {result}")
    return result


def with_upheld_verdicts(
    evaluation: Evaluation, earlier: Mapping[str, Verdict], kept_statuses: Sequence[str]
) -> Evaluation:
    """Keep each `earlier` verdict whose status is in `kept_statuses`, unless the new one agrees or is `violated`."""
    verdicts = dict(evaluation.verdicts)
    for name, verdict in earlier.items():
        if verdict.status in kept_statuses and verdicts[name].status not in (verdict.status, "violated"):
            verdicts[name] = verdict
    return dataclasses.replace(evaluation, verdicts=verdicts)


def store_in_policy_file(evaluation: Evaluation, evaluated: Policy, run_folder: Path) -> Policy:
    """Make the evaluation the evidence in the run's policy file. The caller must hold the folder's lock."""
    current = policy_file.read(run_folder, evaluated.network.encoder)
    if current.digest() != evaluated.digest() or current.samples != evaluated.samples:
        raise RunFailed(f"{run_folder} changed while it was being evaluated. Run the study again.")
    evidence = current.evidence.with_evaluation(evaluation) if current.evidence else None
    policy = current.replaced(evidence=evidence)
    policy_file.save(policy, run_folder / policy_file.NAME)
    return policy


def share_risk_of_old_runs(study: OpenStudy, plan_of: Callable[[str], Plan]) -> None:
    """Bring the runs of a study of format version 1 under the study's shared risk of a false `met`.

    In that version, each run took the whole risk. So a run with a `met` verdict is evaluated again, at its share.
    `plan_of` gives a run's plan from the name of its folder.
    """
    pending: list[tuple[Reevaluation, Run]] = []
    for name in study.file.unshared:
        training = study.training_job(plan_of(name), name)
        if not jobs.has_finished(training.folder):
            continue
        with folder.locked(training.folder):
            # Write the run's share of the risk into its ledger.json.
            Ledger(0, {}, training.risk_share).continued(training.folder).write(training.folder)
        run = stored.read_run(training.folder, training.plan.network.encoder)
        verdicts = [*_own_verdicts(run).values(), *run.policy.verdicts.values()]
        if any(verdict.status == "met" for verdict in verdicts):
            job = job_for(training.plan, training.folder, run.policy, training.risk_share, occasion=0)
            pending.append((job, run))

    study.run_all([job for job, _ in pending])
    for job, run in pending:
        _replace_evaluation(run, job.folder, take_result(study, job.folder))
    study.file.unshared = []
    study.save()


def _own_verdicts(run: Run) -> Mapping[str, Verdict]:
    return run.evaluation.verdicts if run.evaluation else {}


def _replace_evaluation(run: Run, run_folder: Path, evaluation: Evaluation) -> None:
    """Store a new evaluation as the run's own. A violation that was seen earlier still stands."""
    evaluation = with_upheld_verdicts(evaluation, _own_verdicts(run), kept_statuses=("violated",))
    evaluation = with_upheld_verdicts(evaluation, run.policy.verdicts, kept_statuses=("violated",))
    with folder.locked(run_folder):
        store_in_policy_file(evaluation, run.policy, run_folder)
        summary = folder.read_summary(run_folder) or {}
        summary |= {"version": folder.SUMMARY_VERSION, "evaluation": evaluation.as_json()}
        write_json(run_folder / folder.SUMMARY, summary)
        # If this file stayed, resuming the run would continue its old test, at the whole risk.
        remove(run_folder / verdict_file.NAME)
