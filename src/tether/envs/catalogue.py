"""Decides, once, what kind of environment the user gave."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from gymnasium.vector import VectorEnv

from tether.envs.adapters.envpool import PooledEnvironment
from tether.envs.adapters.foreign_vectors import as_gymnasium
from tether.envs.adapters.jax_env import is_jax_env
from tether.envs.adapters.jax_simulator import JaxEnvironment
from tether.envs.adapters.plain import PlainEnvironment
from tether.envs.adapters.vector import VectorEnvironment
from tether.envs.calls import close
from tether.envs.costs import Cost
from tether.envs.environment import Environment, EnvironmentOptions
from tether.envs.source import Source


def adapt(
    given: Any,
    arguments: Mapping[str, Any] | None = None,
    costs: Sequence[Cost] = (),
    simulator: str = "gymnasium",
    max_episode_steps: int | None = None,
    render: bool = False,
    replace_failed: bool = False,
) -> Environment:
    asked = EnvironmentOptions(render, replace_failed)
    if simulator == "envpool":
        return PooledEnvironment(Source(given, dict(arguments or {})), None, costs, max_episode_steps, asked)
    source = Source.of(given, arguments, max_episode_steps)
    start = time.monotonic()
    cap, made = source.cap, as_gymnasium(source.make())
    kind = (
        JaxEnvironment if is_jax_env(made) else VectorEnvironment if isinstance(made, VectorEnv) else PlainEnvironment
    )
    try:
        return kind(source, made, costs, cap, asked._replace(making_seconds=time.monotonic() - start))
    except BaseException:
        if not source.is_instance:
            close(made)
        raise
