"""Finds whether an environment's episodes can be compiled whole, and if so makes its `ClosedLoop`."""

from tether.envs.adapters.plant import PlantEnvironment
from tether.envs.environment import Environment
from tether.envs.tracking_costs import EPISODE_NAMES
from tether.expressions.expression import Expression
from tether.rollout.closed_loop import ClosedLoop


def why_not_compiled(environment: Environment) -> str | None:
    """The reason why the environment has no `ClosedLoop`, or None if it has one."""
    if not (isinstance(environment, PlantEnvironment) and environment.has_equations):
        return f"{environment.name} is not a tether.Plant with equations or a state-space model"
    for cost in environment.costs:
        if cost.function and not isinstance(cost.function, Expression):
            return f'the cost of limit "{cost.name}" is a Python function, and not an expression or an output'
        for name in {*cost.tracked_keys, *cost.named}.intersection([*EPISODE_NAMES, "env"]):
            return f'limit "{cost.name}" reads {name}'
    if environment.guard and environment.guard.make_fallback:
        return "the guard's fallback is a controller of your own, and not an expression"
    return None if environment.is_batched else "replace_failed is on"


def closed_loop_of(environment: Environment) -> ClosedLoop | None:
    if why_not_compiled(environment):
        return None
    assert environment.time_limit
    simulator = environment.made.recipe.simulator
    guard_condition = environment.guard.when if environment.guard else None
    loop = ClosedLoop(simulator, environment.costs, environment.spaces.actions, environment.time_limit, guard_condition)
    loop.cases = environment.cases
    return loop
