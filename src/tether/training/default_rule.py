"""Says where a run that names no rule gets ReplayTRPO. Everywhere else it gets PPO."""

from tether.algorithms.rules.replay_trpo import ReplayTRPO
from tether.envs.environment import Environment
from tether.limits.objective import Way
from tether.networks.network import Network

# A shorter run would spend too much of its budget on the random start.
_FEWEST_STEPS = 20_000
# With more copies its batches grow, and each step gets less of the critic's work.
_MOST_COPIES = 32
# A full buffer of larger observations would pass 4 GB.
_MOST_OBSERVATION_BYTES = 2048


def suits_replay(environment: Environment, network: Network, enforce: Way | None, steps: int, copies: int) -> bool:
    """Replay pays where steps are dear. A JAX environment's are so cheap that the critic would take all the time."""
    spaces = environment.spaces
    return (
        spaces.actions.bounded
        and not spaces.actions.choices
        and spaces.observation_bytes <= _MOST_OBSERVATION_BYTES
        and all(leaf.kind != "image" for leaf in spaces.observation)
        and not (network.memory or network.shared)
        and (enforce is None or enforce.acts_on in ReplayTRPO.enforceable)
        and environment.kind != "jax"
        and steps >= _FEWEST_STEPS
        and copies <= _MOST_COPIES
    )
