"""Reinforcement learning that stays inside the limits you state. Only the names in `__all__` are public."""

from importlib import import_module
from typing import Any

from tether.envs import velocity as _velocity

__version__ = "0.1.0"

_velocity.register()

# Exported lazily, so that workers and `tether --help` never import JAX.
_HOMES = {
    "A2C": "algorithms.a2c",
    "ActorCritic": "algorithms.actor_critic",
    "CPO": "limits.steps",
    "Lagrangian": "limits.multipliers",
    "Limit": "limits.limit",
    "NPG": "algorithms.npg",
    "Network": "networks.network",
    "P3O": "limits.penalty",
    "PCPO": "limits.steps",
    "PID": "limits.multipliers",
    "PPO": "algorithms.ppo",
    "Playground": "envs.playground",
    "ReplayTRPO": "algorithms.replay_trpo",
    "TRPO": "algorithms.trpo",
    "TetherError": "errors",
    "evaluate": "runs.evaluate",
    "export": "runs.export",
    "load": "runs.policy_file",
    "resume": "runs.train",
    "train": "runs.train",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tether' has no attribute {name!r}")
    return getattr(import_module(f"tether.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
