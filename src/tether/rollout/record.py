"""The record of one batch of experience."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from tether.spaces import Observation, Spaces

# The `policy_version` of a step that no policy of this run chose, such as one from a log.
NO_VERSION = -1


class Rollout(NamedTuple):
    """Transitions from parallel environments. At an episode's end, `next_observation` is its last, and not a reset's.

    An action is one vector: its continuous entries, with -1 and 1 as their bounds, and then its discrete indices.
    """

    observation: Observation
    memory: Float[Array, "time env size"]  # the controller's recurrent state, before the step
    action: Float[Array, "time env entry"]  # as it was sampled
    applied_action: Float[Array, "time env entry"]  # as the environment received it, after any tanh, rate limit or clip
    log_prob: Float[Array, "time env"]  # of `action` under the behaviour policy, exploration included
    policy_version: Int[Array, "time env"]  # how many updates the behaviour policy had had
    rewards_and_costs: Float[Array, "time env column"]  # the reward, then each cost
    terminated: Bool[Array, "time env"]
    truncated: Bool[Array, "time env"]
    next_observation: Observation
    episode_step: Int[Array, "time env"]  # the step's number in its episode, from 1
    totals: Float[Array, "time env column"]  # the episode's undiscounted sums, this step included
    deterministic: Bool[Array, "time env"]  # the action was the policy's likeliest, and not a sample

    @staticmethod
    def described(spaces: Spaces, num_returns: int, memory_size: int, shape: tuple[int, int]) -> "Rollout":
        """The shapes and types alone. `shape` is (time, env), and `num_returns` is the length of `column`."""

        def array(*entry_shape: int, dtype: Any = np.float32) -> Any:
            return jax.ShapeDtypeStruct(shape + entry_shape, dtype)

        return Rollout(
            observation=spaces.blank(shape, jax.ShapeDtypeStruct),
            memory=array(memory_size),
            action=array(spaces.actions.size),
            applied_action=array(spaces.actions.size),
            log_prob=array(),
            policy_version=array(dtype=np.int32),
            rewards_and_costs=array(num_returns),
            terminated=array(dtype=bool),
            truncated=array(dtype=bool),
            next_observation=spaces.blank(shape, jax.ShapeDtypeStruct),
            episode_step=array(dtype=np.int32),
            totals=array(num_returns),
            deterministic=array(dtype=bool),
        )

    @property
    def ended(self) -> Bool[Array, "time env"]:
        return self.terminated | self.truncated

    @property
    def starts(self) -> Bool[Array, "time env"]:
        return self.episode_step == 1

    def behaviour_log_prob(self, current_log_prob: Float[Array, "time env"]) -> Float[Array, "time env"]:
        """The recorded log probabilities. A step that has none is taken to come from the current policy."""
        return jnp.where(self.policy_version == NO_VERSION, current_log_prob, self.log_prob)


class PerEnv(NamedTuple):
    """Marks state whose arrays have the environments on their second axis, and are divided among devices along it."""

    value: Any


def shared_arrays(tree: Any) -> list[Any]:
    """The arrays that are in no `PerEnv`."""
    nodes = jax.tree.leaves(tree, lambda node: isinstance(node, PerEnv))
    return [node for node in nodes if not isinstance(node, PerEnv)]


def take(tree: Any, index: Any) -> Any:
    """Index every array of a record alike."""
    return jax.tree.map(lambda array: array[index], tree)
