"""The checks before training: that the environment is usable, and that all processes have the same settings (plan)."""

import contextlib
import dataclasses

from tether.algorithms.model_gradient import ModelGradient
from tether.envs.checks.concerns import Concern
from tether.envs.environment import Environment
from tether.errors import RunFailed, TetherError
from tether.evaluation.cost_traces import suspected_running_totals
from tether.runs import guarding
from tether.runs.observer import Observer
from tether.spaces import MASK_KEYS
from tether.storage import config
from tether.training.cluster import Cluster
from tether.training.default_algorithm import obstacle_to_gradients
from tether.training.plan import Plan

# A run with fewer steps than this, and with no evaluation, is too small to be worth spending steps on checks.
_MIN_STEPS_FOR_TRIAL = 1000


def check_environment(environment: Environment, plan: Plan, observer: Observer, *, resuming: bool) -> None:
    """Look for problems with the environment and its costs, and report each to the observer.

    Raises:
        TetherError: If a problem is too serious for a new run to begin. A run that is resumed only gets a notice.
    """
    environment.check_costs()
    options = plan.options
    may_take_steps = options.steps >= _MIN_STEPS_FOR_TRIAL or options.eval_episodes != 0
    plays_trial = may_take_steps and not resuming
    envs_per_process = options.envs // options.processes if options.envs else None

    findings = [
        *environment.resolve_num_envs(envs_per_process, may_take_steps),
        *_find_hidden_mask(environment, plan),
        *environment.concerns(plays_trial),
    ]
    for finding in findings:
        if finding.severity == "refusal" and not resuming:
            raise TetherError(finding.message)
        observer.notice(finding.message)

    if environment.guard and plays_trial:
        for message in guarding.check_fallback(environment, plan):
            observer.notice(message)
    if plays_trial and not environment.compiled:
        # If the simulator fails here, it will fail in training too, and that error can say where.
        with contextlib.suppress(RunFailed):
            for message in suspected_running_totals(environment, plan.limits):
                observer.notice(message)


def _find_hidden_mask(environment: Environment, plan: Plan) -> list[Concern]:
    """Return a refusal if the action mask is in the observation, and `critic_only` hides it from the policy."""
    spaces = environment.spaces
    hidden_keys = set(MASK_KEYS) & set(plan.network.critic_only)
    if hidden_keys and not spaces.masked and spaces.mask_leaves:
        return [Concern("refusal", f"critic_only hides {hidden_keys.pop()} from the policy, which needs it as a mask.")]
    return []


def resolve_plan(plan: Plan, environment: Environment) -> Plan:
    """Return the plan with a value for every automatic setting, and with the environment named as it was found."""
    plan = plan.resolved(environment)
    if isinstance(plan.env, str):
        plan = dataclasses.replace(plan, env=environment.source.given)
    return plan


def explain_default_algorithm(asked: Plan, resolved: Plan, environment: Environment, observer: Observer) -> None:
    """Say so if the plant or the shape of the network has changed the algorithm, which the user could not know."""
    uses_gradients = isinstance(resolved.algorithm, ModelGradient)
    if environment.has_equations and (asked.could_use_gradients or uses_gradients):
        obstacle = obstacle_to_gradients(environment, asked.limits)
        if obstacle and uses_gradients:
            observer.notice(f"{obstacle.reason}. If episodes keep ending early, use ReplayTRPO.")
        elif obstacle:
            observer.notice(f"the algorithm is {resolved.algorithm.name}, and not model-gradient: {obstacle.reason}.")
    setting = "memory" if asked.network.memory else "shared" if asked.network.shared else None
    if setting and asked.default_algorithm_settings == {}:
        plain = dataclasses.replace(asked, network=dataclasses.replace(asked.network, memory=None, shared=False))
        otherwise = plain.resolved(environment).algorithm.name
        if otherwise != resolved.algorithm.name:
            observer.notice(
                f"with {setting}, the algorithm is {resolved.algorithm.name} in place of {otherwise}, and needs many "
                "more steps. For a plant with dead time or a lag, history works with every algorithm."
            )


def require_agreement(cluster: Cluster, plan: Plan, environment: Environment, *, saved: bool, resuming: bool) -> None:
    """Refuse to train unless every process of the cluster has the same settings."""
    # Paths may differ between machines, and so may `workers` and `render`. Each is replaced by the part that must
    # agree. For the environment, that is its observation and action spaces.
    machine_independent = {
        "env": repr(environment.spaces),
        "workers": 0,
        "render": 0,
        "start_from": plan.start_from is None,
        "logs": plan.logs is None,
        "out": saved,
        "resume": resuming,
    }
    cluster.require_same_settings({**config.to_table(plan), **machine_independent})
