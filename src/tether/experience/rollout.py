"""The record of one batch of experience."""

from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Bool, Float, Int

from tether.spaces import Observation


class Rollout(NamedTuple):
    """Every transition is real, and carries the observation that it truly led to."""

    observation: Observation
    memory: Float[Array, "time copy size"]  # the actor's, before the step
    action: Float[Array, "time copy entry"]  # raw, as it was sampled
    signals: Float[Array, "time copy signal"]  # the reward, then each cost
    terminated: Bool[Array, "time copy"]
    truncated: Bool[Array, "time copy"]
    next_observation: Observation
    age: Int[Array, "time copy"]  # the step's number in its episode, from 1
    totals: Float[Array, "time copy signal"]  # the episode's undiscounted sums, this step included
    greedy: Bool[Array, "time copy"]  # the action was the policy's likeliest, and not a sample

    @property
    def ended(self) -> Bool[Array, "time copy"]:
        return self.terminated | self.truncated

    @property
    def starts(self) -> Bool[Array, "time copy"]:
        return self.age == 1


def acts_greedily(turn: Any) -> Any:
    """One turn in four shows what the greedy policy spends, and the rest explore. A copy's first turn is its number."""
    return turn % 4 == 1


class PerCopy(NamedTuple):
    """Marks state whose arrays have the copies on their second axis, as a rollout's do, and are divided likewise."""

    value: Any


def take(tree: Any, index: Any) -> Any:
    """Indexes every array of a record alike."""
    return jax.tree.map(lambda array: array[index], tree)
