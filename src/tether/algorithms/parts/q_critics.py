"""The Q critics of SAC and ReplayTRPO: what they say together, and how they are fitted."""

import functools
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tether.algorithms.contract import Problem
from tether.algorithms.parts import off_policy
from tether.algorithms.parts.optimisers import Optimiser
from tether.errors import TetherError
from tether.maths.moments import typical_size
from tether.policy.networks import Distribution, ReplayCritic
from tether.settings import Setting
from tether.spaces import Observation

Critics = tuple[ReplayCritic, ...]
Count = Annotated[int, Setting("Q critics, each a check on the others' errors", 1, 16, sizes="weights")]

# Added to each variance, as a share of their mean, so that no sample takes over.
_LEAST_VARIANCE = 0.1
# While every reward has been the same there is no error at all. The first that differs must not swamp the optimiser's
# averages, so the floor is also at least this share of the batch's error, and never zero.
_SHOCK_SHARE, _LEAST_FLOOR = 1e-4, 1e-8
# How much predicting the variance counts against predicting the value, and how hard one surprise may pull on it.
_VARIANCE_WEIGHT, _MOST_SURPRISE = 0.1, 100
_LOG_VARIANCE_RANGE = -25, 10


class Batch(NamedTuple):
    """With observations that are normalised, and actions before their tanh."""

    observation: Observation
    action: Array
    target: Float[Array, "*batch signal"]


def create(name: str, rng: np.random.Generator, problem: Problem, hidden: Any, count: int, optimiser: Any) -> Critics:
    off_policy.refuse_unsupported(name, problem)
    spaces, actions = problem.spaces, problem.spaces.actions
    if (actions.choices and actions.size > 1) or not actions.bounded:
        raise TetherError(
            f"{name}'s critic takes bounded Box actions or one Discrete action, not "
            f"{', '.join(map(str, actions.leaves))}. Use PPO, TRPO or ActorCritic."
        )
    encoders = (problem.network.encoding(rng, spaces, for_critic=True) for _ in range(count))
    # The size of weighted errors changes as a critic learns, which only an optimiser that scales its steps ignores.
    weighted = optimiser in ("adam", "rmsprop", "soap")
    return tuple(
        ReplayCritic(rng, x, hidden, problem.num_returns, actions, predicts_variance=weighted) for x in encoders
    )


class Panel(NamedTuple):
    """Critics that answer together. An actor seeks out what is overrated, so their reward lies `wariness` of the way
    from their mean to their lowest.

    A cost is their mean. The highest would compound into a danger that is not there.
    """

    critics: Critics
    wariness: float
    least: Float[Array, " signal"] | float = -jnp.inf  # below what is possible, a Q is all error

    def __call__(self, observation: Observation, action: Array | None = None) -> Float[Array, "*batch column signal"]:
        values = [critic(observation, action) for critic in self.critics]
        mean = functools.reduce(jnp.add, values) / len(values)
        wariness = self.wariness * (np.arange(mean.shape[-1]) == 0)
        return mean + wariness * (functools.reduce(jnp.minimum, values) - mean) if self.wariness else mean

    def expected(self, observation: Observation, policy: Distribution, noise: Array) -> Float[Array, "*batch signal"]:
        """Through a sampled action if actions are continuous, and summed exactly if not."""
        if policy.mean.shape[-1]:
            q = self(observation, jnp.tanh(policy.sample(noise)))[..., 0, :]
        else:
            q = (self(observation) * policy.probs[..., 0, :, None]).sum(-2)
        return jnp.maximum(q, self.least)

    def leverage(self, observation: Observation, policy: Distribution, noise: Array) -> Float[Array, " signal"]:
        """How much the action matters to each Q: the size of its gradient, or of its gaps between actions."""
        if policy.mean.shape[-1]:
            slopes = jax.jacrev(lambda x: self.expected(observation, policy._replace(mean=x), noise).sum(0))(
                policy.mean
            )
            return typical_size(jnp.moveaxis(slopes, 0, -1))
        gaps = self(observation) - self.expected(observation, policy, noise)[:, None]
        return typical_size(jnp.where(policy.legal[:, 0, :, None], gaps, 0))


def fit(optimiser: Optimiser, critics: Critics, state: Any, batches: Batch, pace: Array) -> tuple[Critics, Any, Any]:
    """One step on each row of `batches`. Also gives the optimiser's state, and the mean of what `loss` reports."""
    if len(critics) == 1 or not optimiser.divides:
        return optimiser.descend(critics, state, loss, batches, pace)

    def loss_of_one(critic: ReplayCritic, batch: Batch) -> tuple[Array, tuple[Array, Array]]:
        return loss((critic,), batch)

    critics, state, figures = optimiser.each_part(
        lambda _, critic, share: optimiser.descend(critic, share, loss_of_one, batches, pace), critics, state
    )
    return critics, state, jax.tree.map(lambda *each: jnp.stack(each).mean(), *figures)


def loss(critics: Critics, batch: Batch) -> tuple[Array, tuple[Array, Array]]:
    """Also gives the squared error and the mean prediction of the reward."""

    def of(critic: ReplayCritic) -> tuple[Array, Array, Array]:
        outputs = critic.with_log_variance(batch.observation, jnp.tanh(batch.action) if critic.takes_action else None)
        q, log_variance = jax.tree.map(lambda output: off_policy.chosen(output, batch.action), outputs)
        errors = (q - batch.target) ** 2
        each = errors if log_variance is None else weighed(errors, log_variance)
        return each.sum(-1).mean(), errors.sum(-1).mean(), q[..., 0].mean()

    losses, errors, qs = map(jnp.stack, zip(*map(of, critics), strict=True))
    return losses.sum(), (errors.mean(), qs.mean())


def weighed(errors: Float[Array, "batch signal"], log_variance: Float[Array, "batch signal"]) -> Array:
    """Each squared error over the variance that the critic predicted, and a term that trains that prediction.

    A few steps, such as those before a fall, have errors far above the rest, and would take all of a small
    network. Short of a shock, a weight does not depend on the outcome, so the best Q is still the mean.
    """
    fixed = jax.lax.stop_gradient
    variance = fixed(jnp.exp(jnp.clip(log_variance, *_LOG_VARIANCE_RANGE)))
    floor = jnp.maximum(_LEAST_VARIANCE * variance.mean(0), _SHOCK_SHARE * fixed(errors).mean(0)) + _LEAST_FLOOR
    # A cost that has become rare has almost no error, which must not be blown up to the size of the reward's.
    floor = floor.at[1:].add(variance[:, 0].mean())
    # The slope of a Gaussian's negative log likelihood by its log variance. Below the floor there is nothing to learn.
    slope = 1 - jnp.minimum((fixed(errors) + 0.01 * floor) / variance, _MOST_SURPRISE)
    return errors / (variance + floor) + _VARIANCE_WEIGHT * slope * (log_variance - fixed(log_variance))
