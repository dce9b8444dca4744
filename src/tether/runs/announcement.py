"""Describes a run to the user just before training begins."""

from tether.evaluation import final_evaluation
from tether.runs.observer import Observer
from tether.training.setup import Setup
from tether.training.state import State


def announce_start(
    observer: Observer, setup: Setup, state: State, history: final_evaluation.VerdictHistory, workers: int
) -> None:
    """Say what is trained, and what each limit demands. The batch sizes and the evaluation's budget are details."""
    plan = setup.plan
    lines = [_headline(setup, state.progress.steps), *final_evaluation.announcement(plan, setup.environment, history)]
    details = [_describe_batches(setup, workers)]
    if plan.limits and plan.options.eval_episodes != 0:
        # The last line about the limits says how many steps checkpoint selection and the verdicts may take.
        details.append(lines.pop())
    if state.start and state.start.imitation:
        lines.append(str(state.start.imitation))

    observer.started(plan.options.steps, state.learner.objective.estimator.limits, lines)
    for detail in details:
        observer.detail(detail)


def _headline(setup: Setup, steps_done: int) -> str:
    plan = setup.plan
    headline = f"{plan.algorithm.name} on {setup.environment.name}: {plan.options.steps:,} steps"
    return f"{headline}, from step {steps_done:,}" if steps_done else headline


def _describe_batches(setup: Setup, workers: int) -> str:
    rollout_length, num_envs = setup.plan.shape
    processes = setup.plan.options.processes
    process_count = "one process" if processes == 1 else f"{processes} processes"
    worker_count = "1 worker" if workers == 1 else f"{workers} workers"
    return (
        f"batches of {num_envs} environments × {rollout_length} steps, {process_count} with {worker_count}, "
        f"updates on {setup.placement}"
    )
