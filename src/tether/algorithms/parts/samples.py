"""A rollout as the on-policy rules learn from it: short sequences, which a model scores and an epoch shuffles."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from tether.policy.networks import Actor, Distribution, SequenceStart, StateCritic
from tether.rollout.record import take
from tether.spaces import Observation


class Model(NamedTuple):
    actor: Actor
    critic: StateCritic


def _shuffled(key: Array, count: int) -> Array:
    """The numbers below `count`, sorted by random high bits. On a CPU `jax.random.permutation` is many times slower."""
    low = np.uint32((1 << count.bit_length()) - 1)
    tagged = jax.random.bits(key, (count,)) & ~low | jnp.arange(count, dtype=np.uint32)
    return (jnp.sort(tagged, stable=False) & low).astype(int)


class Samples(NamedTuple):
    """A rollout cut into short sequences, which are shuffled whole. Without memory each is one step long."""

    observation: Observation  # normalised
    starts: Bool[Array, "step sequence"]
    actor_memory: Float[Array, "1 sequence size"]
    critic_memory: Float[Array, "1 sequence size"]
    action: Float[Array, "step sequence entry"]
    log_prob: Float[Array, "step sequence"]
    value: Float[Array, "step sequence signal"]  # this and `target` are in the critic's own units
    target: Float[Array, "step sequence signal"]
    advantage: Float[Array, "step sequence signal"]

    def distribution(self, actor: Actor) -> Distribution:
        return actor.unroll(self.observation, SequenceStart(self.actor_memory[0], self.starts))

    def values(self, model: Model) -> Float[Array, "step sequence signal"]:
        return model.critic.unroll(model.actor, self.observation, SequenceStart(self.critic_memory[0], self.starts))[0]

    def ratio(self, distribution: Distribution) -> Float[Array, "step sequence"]:
        return jnp.exp(distribution.log_prob(self.action) - self.log_prob)

    def minibatches(self, key: Array, size: int) -> "Samples":
        """Shuffled, on a new first axis. All are the same size; the few samples left over sit this epoch out."""
        steps, sequences = self.starts.shape
        each = min(max(1, size // steps), sequences)
        order = _shuffled(key, sequences)[: sequences // each * each].reshape(-1, each)
        return jax.tree.map(lambda array: array[:, order].swapaxes(0, 1), self)

    def as_one_batch(self) -> "Samples":
        return take(self, None)
