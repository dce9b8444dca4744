"""Describes a run to the user just before training begins."""

from collections.abc import Sequence

from tether.algorithms.model_gradient import ModelGradient
from tether.envs.randomised import randomised_layers
from tether.errors import counted
from tether.evaluation import final_evaluation
from tether.policy.networks import Network
from tether.runs.observer import Observer
from tether.training.setup import Setup
from tether.training.state import State


def announce_start(
    observer: Observer,
    setup: Setup,
    state: State,
    structure: Sequence[str],
    history: final_evaluation.VerdictHistory,
    workers: int,
) -> None:
    """Say what is trained, and what each limit demands. The batch sizes and the evaluation's budget are details."""
    plan = setup.plan
    lines = [_headline(setup, state.progress.steps), *structure, *_describe_law(plan.network)]
    guard = setup.environment.guard
    if guard:
        until = f", until {plan.network.guard_until}" if plan.network.guard_until else ""
        lines.append(f"a guard hands over to {guard.fallback_name} when {guard.when}{until}.")
    lines += [layer.description for layer in randomised_layers(setup.environment.made)]
    lines += final_evaluation.announcement(plan, setup.environment, history)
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


def _describe_law(network: Network) -> list[str]:
    if not network.linear:
        return []
    loops = " and ".join(f"{measured} at {set_point}" for measured, set_point in network.pairs)
    line = (
        f"the policy is a linear law with integral action, which holds {loops}"
        if loops
        else "the policy is a linear law"
    )
    if network.layers or network.memory:
        line += ", and a network that corrects it"
    line += f". It has a history of {counted(network.history or 0, 'step')}"
    if network.feedback:
        line += f", also reads {', '.join(network.feedback)}"
    if isinstance(network.start_position, tuple):
        return [f"{line}, and starts from the position {', '.join(network.start_position)}."]
    return [
        f"{line}. The observation does not show where the actuators start, so that is estimated: see start_position."
    ]


def _describe_batches(setup: Setup, workers: int) -> str:
    rollout_length, num_envs = setup.plan.shape
    processes = setup.plan.options.processes
    process_count = "one process" if processes == 1 else f"{processes} processes"
    worker_count = "1 worker" if workers == 1 else f"{workers} workers"
    if isinstance(setup.plan.algorithm, ModelGradient):
        return f"gradients through windows of {rollout_length} steps, in {num_envs} episodes at once"
    if setup.plan.plays_own_episodes:
        return f"whole episodes in {num_envs} environments, {process_count} with {worker_count}"
    return (
        f"batches of {num_envs} environments × {rollout_length} steps, {process_count} with {worker_count}, "
        f"updates on {setup.placement}"
    )
