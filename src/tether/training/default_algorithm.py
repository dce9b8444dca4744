"""The rule of a run that names none: ReplayTRPO where that suits, and else PPO."""

from collections.abc import Mapping
from typing import Any

from tether import settings
from tether.algorithms.contract import Algorithm
from tether.algorithms.ppo import PPO
from tether.algorithms.replay_trpo import ReplayTRPO
from tether.envs.environment import Environment
from tether.errors import TetherError
from tether.limits.method import ConstraintMethod
from tether.policy.networks import Network

DEFAULT_RULES: tuple[type[Algorithm], ...] = ReplayTRPO, PPO
# A shorter run only tries the plumbing, and PPO compiles sooner.
_FEWEST_STEPS = 2000
# More copies say that steps are cheap, and then the critics would take all the time.
_MOST_COPIES = 32
# A full buffer of larger observations would pass 4 GB.
_MOST_OBSERVATION_BYTES = 2048


def suits_replay(
    environment: Environment, network: Network, enforce: ConstraintMethod | None, steps: int, num_envs: int
) -> bool:
    """Replay pays where steps are dear. A JAX environment's are so cheap that the critic would take all the time."""
    spaces = environment.spaces
    return (
        spaces.actions.bounded
        and not spaces.actions.choices
        and spaces.observation_bytes <= _MOST_OBSERVATION_BYTES
        and all(leaf.kind != "image" for leaf in spaces.observation)
        and not (network.memory or network.shared)
        and (enforce is None or enforce.acts_on in ReplayTRPO.enforceable)
        and not environment.compiled
        and steps >= _FEWEST_STEPS
        and num_envs <= _MOST_COPIES
    )


def default_algorithm(given: Mapping[str, Any], replay: bool | None) -> Algorithm:
    """With the `given` settings. One that ReplayTRPO lacks makes it PPO. Until `replay` is known, a stand-in."""
    only_replay, only_ppo = ([x for x in given if x not in settings.fields(rule)] for rule in (PPO, ReplayTRPO))
    if only_replay and (only_ppo or replay is False):
        why = f"{only_ppo[0]} is one of ppo" if only_ppo else "this run would use ppo"
        raise TetherError(f"{only_replay[0]} is a setting of replay-trpo, and {why}. Name a rule with --algo.")
    return ReplayTRPO(**given) if only_replay or (replay and not only_ppo) else PPO(**given)
