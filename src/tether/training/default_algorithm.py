"""Chooses the algorithm for a run that names none.

That is ModelGradient for a plant's equations, CMAES for a linear law, ReplayTRPO where it suits, or else PPO.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tether import settings
from tether.algorithms.contract import Algorithm
from tether.algorithms.ppo import PPO
from tether.algorithms.replay_trpo import ReplayTRPO
from tether.envs.environment import Environment
from tether.errors import TetherError
from tether.limits.limit import Limit
from tether.limits.method import ConstraintMethod
from tether.limits.multipliers import PID
from tether.limits.smooth import SmoothLimits
from tether.plants.jumps import first_with_jumps
from tether.policy.networks import Network
from tether.rollout.compilable import closed_loop_of, why_not_compiled

DEFAULT_ALGORITHMS: tuple[type[Algorithm], ...] = (ReplayTRPO, PPO)
# With fewer steps, the algorithms that reuse each step learn more than ModelGradient does.
_MIN_GRADIENT_STEPS = 100_000
# A shorter run is only a check that everything is connected, and PPO compiles sooner.
_MIN_REPLAY_STEPS = 2000
# More parallel environments suggest that steps are cheap, and then training the critics would take most of the time.
_MAX_REPLAY_ENVS = 32
# A full replay buffer of larger observations would take more than 4 GB.
_MAX_REPLAY_OBSERVATION_BYTES = 2048


class Obstacle(NamedTuple):
    """Why ModelGradient does not suit an environment and its limits."""

    reason: str
    is_fatal: bool = True  # otherwise it can run, but misses something


def obstacle_to_gradients(environment: Environment, limits: Sequence[Limit]) -> Obstacle | None:
    loop = closed_loop_of(environment)
    if loop is None:
        return Obstacle(str(why_not_compiled(environment)))
    definition = loop.definition
    jumping = first_with_jumps(loop.simulator, frozenset(SmoothLimits(definition, limits, loop.costs).keys))
    if jumping:
        advice = "" if "equations" in jumping else ", and only the conditions of an expression can be smoothed"
        return Obstacle(f"{jumping} changes by jumps{advice}")
    if definition.terminate and definition.terminate.function:
        return Obstacle("terminate is a Python function, and only an expression shows how near an ending is", False)
    return None


def suits_gradients(network: Network, enforce: ConstraintMethod | None, options: Any) -> bool:
    """Whether the run has enough steps for ModelGradient, and asks for nothing that it lacks."""
    return _is_plain_run(enforce, options) and not network.shared and options.steps >= _MIN_GRADIENT_STEPS


def _is_plain_run(enforce: ConstraintMethod | None, options: Any) -> bool:
    return enforce in (None, PID()) and options.processes == 1 and not options.sample


def suits_search(network: Network, enforce: ConstraintMethod | None, options: Any) -> bool:
    """Whether the policy is a linear law alone, and the run's `options` ask for nothing that CMAES lacks."""
    has_network = network.hidden or network.memory or network.shared or network.encoder is not None
    return bool(network.linear) and not has_network and _is_plain_run(enforce, options)


def suits_replay(
    environment: Environment, network: Network, enforce: ConstraintMethod | None, steps: int, num_envs: int
) -> bool:
    """Whether ReplayTRPO can solve this problem, and is likely to be the better choice for it.

    Replay is worth its extra computation only where environment steps are expensive.
    """
    spaces = environment.spaces
    return (
        spaces.actions.bounded
        and not spaces.actions.choices  # no discrete actions
        and spaces.observation_bytes <= _MAX_REPLAY_OBSERVATION_BYTES
        and all(leaf.kind != "image" for leaf in spaces.observation)
        and not (network.memory or network.shared)
        and (enforce is None or enforce.acts_on in ReplayTRPO.enforceable)
        and not environment.compiled  # not a JAX environment
        and steps >= _MIN_REPLAY_STEPS
        and num_envs <= _MAX_REPLAY_ENVS
    )


def default_algorithm(given: Mapping[str, Any], replay: bool | None) -> Algorithm:
    """Build the default algorithm with the `given` settings.

    `replay` says whether ReplayTRPO suits the run. It is None until the environment has been made, and the result is
    then only a placeholder. A setting that ReplayTRPO lacks selects PPO.
    """
    replay_only = [name for name in given if name not in settings.fields(PPO)]
    ppo_only = [name for name in given if name not in settings.fields(ReplayTRPO)]
    if replay_only and (ppo_only or replay is False):
        conflict = f"{ppo_only[0]} is one of ppo" if ppo_only else "this run would use ppo"
        raise TetherError(
            f"{replay_only[0]} is a setting of replay-trpo, and {conflict}. Name an algorithm with --algo."
        )
    if replay_only or (replay and not ppo_only):
        return ReplayTRPO(**given)
    return PPO(**given)
