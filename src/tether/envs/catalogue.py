"""Chooses the adapter for the kind of environment that the user gave."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gymnasium.vector import VectorEnv

from tether.envs.adapters.envpool import EnvPoolEnvironment
from tether.envs.adapters.foreign_vectors import as_gymnasium
from tether.envs.adapters.jax_env import is_jax_env
from tether.envs.adapters.jax_simulator import JaxEnvironment
from tether.envs.adapters.plain import PlainEnvironment
from tether.envs.adapters.plant import PlantEnvironment
from tether.envs.adapters.vector import VectorEnvironment
from tether.envs.calls import close
from tether.envs.costs import Cost
from tether.envs.environment import Environment, EnvironmentOptions
from tether.envs.source import Source
from tether.plants.plant import Plant
from tether.settings import Pairs


def adapt(
    given: Any,
    arguments: Mapping[str, Any] | None = None,
    costs: Sequence[Cost] = (),
    simulator: str = "gymnasium",
    max_episode_steps: int | None = None,
    render: bool = False,
    replace_failed: bool = False,
    track: Pairs | Mapping[str, Any] = (),
    prepare: Callable[[Environment], None] = lambda _: None,
) -> Environment:
    """Make one instance of the `given` environment, and wrap it in the adapter for its kind.

    `prepare` is given the result before it takes any step.
    """
    options = EnvironmentOptions(render=render, replace_failed=replace_failed)
    environment = _adapted(given, arguments, costs, simulator, max_episode_steps, options)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(environment.close)
        prepare(environment)
        if track:
            environment.define_tracked_costs(tuple(dict(track).items()))
        on_failure.pop_all()
    return environment


def _adapted(
    given: Any,
    arguments: Mapping[str, Any] | None,
    costs: Sequence[Cost],
    simulator: str,
    max_episode_steps: int | None,
    options: EnvironmentOptions,
) -> Environment:
    if simulator == "envpool":
        return EnvPoolEnvironment(Source(given, dict(arguments or {})), None, costs, max_episode_steps, options)

    source = Source.of(given, arguments, max_episode_steps)
    step_limit = source.step_limit
    start = time.monotonic()
    env = as_gymnasium(source.make())
    options = options._replace(making_seconds=time.monotonic() - start)
    adapter = _adapter_for(env)
    try:
        return adapter(source, env, costs, step_limit, options)
    except BaseException:
        if not source.is_instance:
            close(env)
        raise


def _adapter_for(env: Any) -> type[Environment]:
    if is_jax_env(env):
        return JaxEnvironment
    # A compiled batch would bypass the methods of a subclass.
    if isinstance(env, Plant) and (type(env).reset, type(env).step) == (Plant.reset, Plant.step):
        return PlantEnvironment
    if isinstance(env, VectorEnv):
        return VectorEnvironment
    return PlainEnvironment
