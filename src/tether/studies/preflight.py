"""Checks every variant of a study before any run starts, so that a mistake costs no training."""

import contextlib
import copy
import itertools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import cloudpickle
from gymnasium.utils import EzPickle
from gymnasium.utils.env_checker import data_equivalence

from tether.envs import working_folder
from tether.envs.environment import Environment
from tether.errors import TetherError
from tether.runs import guarding, starts
from tether.runs.arguments import check_text_arguments
from tether.runs.structure import expected_structure
from tether.studies import design, labels
from tether.studies.design import Table
from tether.training.plan import Plan
from tether.training.setup import set_up, shapes_of

# An environment and its pickled copy are compared over this many steps.
_COMPARED_STEPS = 20


class _Variant(NamedTuple):
    shown_changes: Table
    plan: Plan


def resolve_plans(
    table: Table, variants: Sequence[Table], shown_variants: Sequence[Table] = (), runs_locally: bool = True
) -> list[Plan]:
    """Check each variant, and return its plan: its settings, with those that depend on the environment filled in.

    Args:
        table: The settings that all the variants share.
        variants: The changes that each variant makes to the table.
        shown_variants: The same changes as error messages should show them, if that is different.
        runs_locally: Whether the runs will be made on this machine, and so must suit its memory and devices.
    """
    shown_variants = shown_variants or variants
    requested = []
    for changes, shown_changes in zip(variants, shown_variants, strict=True):
        with labels.naming_variant_in_errors(shown_changes):
            requested.append(_Variant(shown_changes, design.plan_of(table, changes)))

    plans: list[Plan] = []
    with warnings.catch_warnings(action="ignore"):
        for _, group in itertools.groupby(requested, key=_environment_key):
            with working_folder.restoring():
                plans += _resolve_on_one_environment(list(group), runs_locally)
    _require_distinct(plans, shown_variants)
    return plans


def _environment_key(variant: _Variant) -> str:
    """Variants with the same key can be checked on the same instance of their environment."""
    plan = variant.plan
    costs = [(limit.name, limit.cost) for limit in plan.limits]
    guard = (plan.network.guard, plan.network.guard_until, plan.network.fallback, plan.fallback)
    return repr(
        (
            plan.env,
            plan.env_args,
            costs,
            plan.options.simulator,
            plan.options.max_episode_steps,
            guard,
            plan.options.cases,
        )
    )


def _resolve_on_one_environment(variants: list[_Variant], runs_locally: bool) -> list[Plan]:
    first = variants[0]
    plans = []
    with contextlib.ExitStack() as stack:
        with labels.naming_variant_in_errors(first.shown_changes):
            check_text_arguments(first.plan.env, first.plan.env_args)
            environment = stack.enter_context(contextlib.closing(guarding.environment_of(first.plan)))
            environment.check_costs()
            _require_faithful_pickle(first.plan.env)
        for variant in variants:
            with labels.naming_variant_in_errors(variant.shown_changes):
                plans.append(_resolve(variant.plan, environment, runs_locally))
    return plans


def _resolve(plan: Plan, environment: Environment, runs_locally: bool) -> Plan:
    if plan.options.eval_episodes == 0:
        raise TetherError("a study compares its runs' evaluations, so eval_episodes cannot be 0.")
    resolved = expected_structure(starts.with_starting_network(plan), environment).resolved(environment)
    # These two are called only for the errors that they raise.
    if runs_locally:
        set_up(resolved, environment)
    else:
        shapes_of(resolved, environment)
    return resolved


def _require_distinct(plans: Sequence[Plan], shown_variants: Sequence[Table]) -> None:
    seen: dict[str, Table] = {}
    for plan, shown_changes in zip(plans, shown_variants, strict=True):
        key = repr(design.table_of(plan))
        if key in seen:
            raise TetherError(
                f"{labels.of_variant(seen[key])} and {labels.of_variant(shown_changes)} are the same run. "
                "Give each value once."
            )
        seen[key] = shown_changes


def _require_faithful_pickle(env: Any) -> None:
    """Refuse an environment that would behave differently after being sent to another process.

    Gymnasium's MuJoCo and Box2D environments are pickled as their constructor's arguments, which loses later changes.
    """
    if not isinstance(getattr(env, "unwrapped", None), EzPickle):
        return
    with contextlib.closing(cloudpickle.loads(cloudpickle.dumps(env))) as unpickled:
        if not data_equivalence(_seeded_trajectory(env), _seeded_trajectory(unpickled)):
            raise TetherError(
                "this environment was changed after it was made, and a run in another process would get it "
                "unchanged. Give a function that makes it and changes it."
            )


def _seeded_trajectory(env: Any) -> list[tuple[Any, Any]]:
    """The first observations and rewards of an episode with a fixed seed and fixed random actions."""
    env.reset(seed=0)
    env.action_space.seed(0)
    trajectory = []
    for _ in range(_COMPARED_STEPS):
        observation, reward, terminated, truncated, _ = env.step(env.action_space.sample())
        if terminated or truncated:
            break
        trajectory.append(copy.deepcopy((observation, reward)))
    return trajectory
