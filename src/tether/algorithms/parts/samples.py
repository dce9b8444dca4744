"""The samples that on-policy algorithms learn from, and how they are shuffled into minibatches."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from tether.policy.networks import Actor, Distribution, SequenceStart, StateCritic
from tether.rollout.record import take
from tether.spaces import Observation


class Model(NamedTuple):
    actor: Actor
    critic: StateCritic


def _permutation(key: Array, count: int) -> Int[Array, " count"]:
    """A random permutation of `range(count)`. On a CPU, `jax.random.permutation` is many times slower."""
    # Each index goes in the low bits of a word whose high bits are random, so sorting the words shuffles the indices.
    index_mask = np.uint32((1 << count.bit_length()) - 1)
    random_bits = jax.random.bits(key, (count,)) & ~index_mask
    words = random_bits | jnp.arange(count, dtype=np.uint32)
    return (jnp.sort(words, stable=False) & index_mask).astype(int)


class Samples(NamedTuple):
    """A rollout cut into short sequences, which are shuffled whole. Without memory, each sequence is one step long.

    Along the axis `column`, the reward comes first, and then the cost of each limit.
    """

    observation: Observation  # normalised
    starts: Bool[Array, "step sequence"]  # whether the step is the first of an episode
    actor_memory: Float[Array, "1 sequence size"]  # this and `critic_memory` are those at the sequence's start
    critic_memory: Float[Array, "1 sequence size"]
    action: Float[Array, "step sequence entry"]
    log_prob: Float[Array, "step sequence"]  # under the policy that chose the action
    value: Float[Array, "step sequence column"]  # the critic's output before the update, in its standardised units
    target: Float[Array, "step sequence column"]  # the value that the critic is fitted to, in the same units
    advantage: Float[Array, "step sequence column"]

    def distribution(self, actor: Actor) -> Distribution:
        return actor.unroll(self.observation, SequenceStart(self.actor_memory[0], self.starts))

    def values(self, model: Model) -> Float[Array, "step sequence column"]:
        start = SequenceStart(self.critic_memory[0], self.starts)
        values, _ = model.critic.unroll(model.actor, self.observation, start)
        return values

    def ratio(self, distribution: Distribution) -> Float[Array, "step sequence"]:
        """Each action's probability under `distribution`, divided by the probability with which it was chosen."""
        return jnp.exp(distribution.log_prob(self.action) - self.log_prob)

    def minibatches(self, key: Array, size: int) -> "Samples":
        """Shuffle the sequences into minibatches of about `size` steps, stacked on a new first axis.

        All the minibatches have the same size, so the few sequences that are left over are not used in this epoch.
        """
        length, num_sequences = self.starts.shape
        per_minibatch = min(max(1, size // length), num_sequences)
        num_used = num_sequences // per_minibatch * per_minibatch
        order = _permutation(key, num_sequences)[:num_used].reshape(-1, per_minibatch)
        return jax.tree.map(lambda array: array[:, order].swapaxes(0, 1), self)

    def as_one_minibatch(self) -> "Samples":
        return take(self, np.newaxis)
