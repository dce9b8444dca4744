"""The Q critics of SAC and ReplayTRPO: how their predictions are combined, and how they are fitted.

Along the axis `column`, the reward comes first, and then the cost of each limit.
"""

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
from tether.maths.moments import root_mean_square
from tether.policy.networks import Distribution, ReplayCritic
from tether.settings import Setting
from tether.spaces import Observation

Critics = tuple[ReplayCritic, ...]
Count = Annotated[
    int, Setting("Number of Q critics, which are combined to limit overestimation", low=1, high=16, sizes="weights")
]

# A floor is added to each predicted variance, so that no sample dominates. It is this fraction of the mean variance.
_FLOOR_OF_MEAN_VARIANCE = 0.1
# The floor is also at least a fraction of the batch's squared error, and never zero. While every reward has been the
# same there is no error at all, and the first different reward must not swamp the optimiser's moving averages.
_FLOOR_OF_MEAN_ERROR = 1e-4
_MIN_FLOOR = 1e-8
# The weight of the loss that trains the predicted variance, against that of the loss that trains Q.
_VARIANCE_LOSS_WEIGHT = 0.1
# In that loss, a squared error counts as at most this many predicted variances, which limits the pull of an outlier.
_MAX_ERROR_RATIO = 100
_MIN_LOG_VARIANCE = -25
_MAX_LOG_VARIANCE = 10


class Batch(NamedTuple):
    observation: Observation  # normalised
    action: Float[Array, "*batch entry"]  # before its tanh
    target: Float[Array, "*batch column"]  # the value that the critics are fitted to


class CriticMetrics(NamedTuple):
    """Means over the critics and the samples, in the critics' units."""

    squared_error: Array
    mean_q: Array  # of the reward


def is_continuous(distribution: Distribution) -> bool:
    """Whether the actions are continuous. If not, the algorithms that use these critics have one discrete action."""
    return distribution.mean.shape[-1] > 0


def create(
    algorithm_name: str, rng: np.random.Generator, problem: Problem, hidden: Any, count: int, optimiser: Any
) -> Critics:
    off_policy.refuse_unsupported_network(algorithm_name, problem)
    actions = problem.spaces.actions
    if (actions.choices and actions.size > 1) or not actions.bounded:
        raise TetherError(
            f"{algorithm_name}'s critic takes bounded Box actions or one Discrete action, not "
            f"{', '.join(map(str, actions.leaves))}. Use PPO, TRPO or ActorCritic."
        )
    # Dividing errors by a predicted variance changes the loss's scale as the critic learns.
    # Only an optimiser that normalises its steps is unaffected by that.
    predicts_variance = optimiser in ("adam", "rmsprop", "soap")
    critics = []
    for _ in range(count):
        encoder = problem.network.encoding(rng, problem.input_spaces, for_critic=True)
        critics.append(
            ReplayCritic(rng, encoder, hidden, problem.num_returns, actions, predicts_variance=predicts_variance)
        )
    return tuple(critics)


class Ensemble(NamedTuple):
    """Several critics, combined into one estimate of Q.

    An actor exploits whatever a critic overestimates, so the reward's Q is pessimistic. A cost's Q is the critics'
    mean, because bootstrapping from their maximum would compound into a predicted cost that is not there.
    """

    critics: Critics
    pessimism: float  # 0 takes the critics' mean for the reward, and 1 takes their minimum
    min_q: Float[Array, " column"] | float = -jnp.inf  # the lowest possible return; a lower prediction is only error

    def __call__(self, observation: Observation, action: Array | None = None) -> Float[Array, "*batch action column"]:
        """The Q of a given continuous action, on an `action` axis of length 1, or of every discrete action."""
        values = [critic(observation, action) for critic in self.critics]
        mean = functools.reduce(jnp.add, values) / len(values)
        if not self.pessimism:
            return mean
        is_reward = np.arange(mean.shape[-1]) == 0
        return mean + self.pessimism * is_reward * (functools.reduce(jnp.minimum, values) - mean)

    def expected_q(self, observation: Observation, policy: Distribution, noise: Array) -> Float[Array, "*batch column"]:
        """The expectation of Q under the policy: from one reparameterised sample, or exact for a discrete action."""
        if is_continuous(policy):
            q = self(observation, jnp.tanh(policy.sample(noise)))[..., 0, :]
        else:
            # `probs` has an axis of discrete actions, of which there is one here.
            q = (self(observation) * policy.probs[..., 0, :, None]).sum(-2)
        return jnp.maximum(q, self.min_q)

    def action_sensitivity(
        self, observation: Observation, policy: Distribution, noise: Array
    ) -> Float[Array, " column"]:
        """How much each Q depends on the action.

        This is the root mean square of Q's gradient by the mean action, or of the advantages of discrete actions.
        """
        if is_continuous(policy):

            def total_q(mean: Array) -> Float[Array, " column"]:
                return self.expected_q(observation, policy._replace(mean=mean), noise).sum(0)

            gradients = jax.jacrev(total_q)(policy.mean)
            return root_mean_square(jnp.moveaxis(gradients, 0, -1))
        advantages = self(observation) - self.expected_q(observation, policy, noise)[:, None]
        return root_mean_square(jnp.where(policy.legal[:, 0, :, None], advantages, 0))


def fit_in_parallel(
    optimiser: Optimiser, critics: Critics, state: Any, minibatches: Batch, rate_scale: Array
) -> tuple[Critics, Any, CriticMetrics]:
    """Like `optimiser.descend` on `loss`, but with each critic on its own core if the optimiser allows that."""
    if len(critics) == 1 or not optimiser.is_separable:
        return optimiser.descend(critics, state, loss, minibatches, rate_scale)

    def loss_of_one(critic: ReplayCritic, batch: Batch) -> tuple[Array, CriticMetrics]:
        return loss((critic,), batch)

    def fit_one(critic: ReplayCritic, state: Any) -> tuple[ReplayCritic, Any, CriticMetrics]:
        return optimiser.descend(critic, state, loss_of_one, minibatches, rate_scale)

    critics, state, metrics = optimiser.train_in_parallel([fit_one] * len(critics), critics, state)
    return critics, state, jax.tree.map(lambda *values: jnp.stack(values).mean(), *metrics)


def loss(critics: Critics, batch: Batch) -> tuple[Array, CriticMetrics]:
    """The sum of the critics' losses on one minibatch."""
    losses = []
    mean_errors = []
    mean_qs = []
    for critic in critics:
        action_input = jnp.tanh(batch.action) if critic.takes_action else None
        outputs = critic.with_log_variance(batch.observation, action_input)
        q, log_variance = jax.tree.map(lambda output: off_policy.at_action(output, batch.action), outputs)
        squared_errors = (q - batch.target) ** 2
        sample_losses = squared_errors if log_variance is None else variance_weighted_loss(squared_errors, log_variance)
        losses.append(sample_losses.sum(-1).mean())
        mean_errors.append(squared_errors.sum(-1).mean())
        mean_qs.append(q[..., 0].mean())
    metrics = CriticMetrics(squared_error=jnp.stack(mean_errors).mean(), mean_q=jnp.stack(mean_qs).mean())
    return jnp.stack(losses).sum(), metrics


def variance_weighted_loss(
    squared_errors: Float[Array, "batch column"], log_variance: Float[Array, "batch column"]
) -> Float[Array, "batch column"]:
    """Divide each squared error by the variance that the critic predicted, and add a term that trains that prediction.

    A few steps, such as those before a fall, have far larger errors than the rest. Unweighted, they would use all the
    capacity of a small network. A sample's weight does not depend on its outcome, unless the batch's error is large
    enough to raise the floor, so the best Q is still the mean.
    """
    stop_gradient = jax.lax.stop_gradient
    variance = stop_gradient(jnp.exp(jnp.clip(log_variance, _MIN_LOG_VARIANCE, _MAX_LOG_VARIANCE)))
    fixed_errors = stop_gradient(squared_errors)
    floor = jnp.maximum(_FLOOR_OF_MEAN_VARIANCE * variance.mean(0), _FLOOR_OF_MEAN_ERROR * fixed_errors.mean(0))
    floor += _MIN_FLOOR
    # Add the reward's mean variance to each cost's floor, so that the tiny errors of a rare cost are not amplified.
    floor = floor.at[1:].add(variance[:, 0].mean())

    # This is the gradient of a Gaussian's negative log-likelihood by its log variance.
    # A little of the floor is added to the error, because a variance far below the floor has no effect.
    gradient = 1 - jnp.minimum((fixed_errors + 0.01 * floor) / variance, _MAX_ERROR_RATIO)
    # This term has the value zero, and that gradient.
    variance_loss = _VARIANCE_LOSS_WEIGHT * gradient * (log_variance - stop_gradient(log_variance))
    return squared_errors / (variance + floor) + variance_loss
