"""The record of one batch of experience."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from tether.spaces import Observation, Spaces


class Rollout(NamedTuple):
    """Every transition is real, and carries the observation that it truly led to."""

    observation: Observation
    memory: Float[Array, "time copy size"]  # the actor's, before the step
    action: Float[Array, "time copy entry"]  # raw, as it was sampled
    rewards_and_costs: Float[Array, "time copy signal"]  # the reward, then each cost
    terminated: Bool[Array, "time copy"]
    truncated: Bool[Array, "time copy"]
    next_observation: Observation
    episode_step: Int[Array, "time copy"]  # the step's number in its episode, from 1
    totals: Float[Array, "time copy signal"]  # the episode's undiscounted sums, this step included
    deterministic: Bool[Array, "time copy"]  # the action was the policy's likeliest, and not a sample

    @staticmethod
    def described(spaces: Spaces, rewards_and_costs: int, memory: int, shape: tuple[int, int]) -> "Rollout":
        """The shapes and types alone, of so many steps and copies."""

        def array(*more: int, dtype: Any = np.float32) -> Any:
            return jax.ShapeDtypeStruct(shape + more, dtype)

        seen, sums, flags = spaces.blank(shape, jax.ShapeDtypeStruct), array(rewards_and_costs), array(dtype=bool)
        action, episode_step = array(spaces.actions.size), array(dtype=np.int32)
        return Rollout(seen, array(memory), action, sums, flags, flags, seen, episode_step, sums, flags)

    @property
    def ended(self) -> Bool[Array, "time copy"]:
        return self.terminated | self.truncated

    @property
    def starts(self) -> Bool[Array, "time copy"]:
        return self.episode_step == 1


class PerEnv(NamedTuple):
    """Marks state whose arrays have the copies on their second axis, as a rollout's do, and are divided likewise."""

    value: Any


def shared_arrays(tree: Any) -> list[Any]:
    """Those that are in no `PerEnv`."""
    return [x for x in jax.tree.leaves(tree, lambda node: isinstance(node, PerEnv)) if not isinstance(x, PerEnv)]


def take(tree: Any, index: Any) -> Any:
    """Indexes every array of a record alike."""
    return jax.tree.map(lambda array: array[index], tree)
