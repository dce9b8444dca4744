"""Proximal policy optimisation (Schulman et al. 2017): several epochs on a clipped surrogate."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tether.algorithms import contract
from tether.algorithms.parts import joint_loss, on_policy, optimisers
from tether.algorithms.parts.joint_loss import JointLossAlgorithm, Losses
from tether.algorithms.parts.on_policy import PreparedBatch, State
from tether.algorithms.parts.samples import Model, Samples
from tether.limits.method import Enforcement
from tether.limits.objective import Objective
from tether.maths.surrogates import clipped_surrogate, value_error
from tether.policy.networks import Actor, StateCritic
from tether.rollout.record import Rollout
from tether.settings import Setting, Sizes, record

_DEFAULT_LEARNING_RATE = 3e-4
# A shorter run that enforces limits on the deterministic policy gets a higher learning rate, up to the maximum.
_SHORT_RUN_STEPS = 200_000
_MAX_SHORT_RUN_LEARNING_RATE = 1e-3


def _default_optimiser(sizes: Sizes, _settings: Any) -> str:
    """SOAP, which is Adam with a preconditioner, learns more from a batch.

    But where each state has its own weights, as with a discrete observation, it also fits that state's noise.
    """
    observes_vectors = all(leaf.kind == "box" for leaf in sizes.spaces.observation)
    return "soap" if observes_vectors and not sizes.spaces.actions.continuous else "adam"


def _default_learning_rate(_sizes: Sizes, settings: "PPO") -> float | None:
    return None if optimisers.is_optax(settings.optimiser) else _DEFAULT_LEARNING_RATE


def _with_short_run_learning_rate(settings: "PPO", steps: int) -> "PPO":
    """To keep a limit, a policy must change sharply near it. A short run does not learn that at the default rate."""
    if settings.learning_rate is not None or optimisers.is_optax(settings.optimiser):
        return settings
    rate = _DEFAULT_LEARNING_RATE * max(1, _SHORT_RUN_STEPS / steps) ** 0.5
    return dataclasses.replace(settings, learning_rate=min(round(rate, 5), _MAX_SHORT_RUN_LEARNING_RATE))


_OPTIMISER = Setting(
    "The optimiser, which in Python may also be any Optax transformation; "
    "none means soap for discrete actions with vector observations, and otherwise adam",
    accepts=optimisers.is_optax,
    automatic=_default_optimiser,
)
_LEARNING_RATE = Setting(
    f"Initial learning rate; none means {_DEFAULT_LEARNING_RATE:g}, or up to {_MAX_SHORT_RUN_LEARNING_RATE:g} "
    "in a short run that enforces limits on the deterministic policy",
    low=0,
    high=100,
    automatic=_default_learning_rate,
    tried=optimisers.TUNED_LEARNING_RATES,
)


class Report(contract.Report):
    joint: joint_loss.Report
    clipped_share: Array
    epochs: Array


class _EpochLoop(NamedTuple):
    epochs_done: Array
    model: Model
    optimiser_state: Any
    summed_losses: Losses
    kl: Array


@record
class PPO(JointLossAlgorithm):
    """Proximal policy optimisation (Schulman et al. 2017, arXiv 1707.06347).

    Each update makes several passes over a batch, in shuffled minibatches, and maximises the clipped surrogate
    objective. Choose it for discrete or mixed actions, images, memory, and very fast simulators. It is the default
    algorithm wherever `ReplayTRPO` is not. It enforces limits with PID, Lagrangian or P3O.

        tether.train("CartPole-v1", tether.PPO(epochs=4, clip=0.1))

    Args:
        **settings: Keywords such as `epochs`, `minibatch`, `clip` and `learning_rate`. docs/settings.md lists them all,
            under "PPO", and docs/algorithms/ppo.md describes the algorithm.

    Raises:
        TetherError: If a setting is unknown or out of range.
    """

    name: ClassVar[str] = "ppo"
    enforceable: ClassVar[tuple[str, ...]] = ("advantages", "loss")
    defaults: ClassVar[contract.Defaults] = on_policy.DEFAULTS._replace(
        for_deterministic_enforcement=_with_short_run_learning_rate
    )

    gae_lambda: Annotated[float | None, on_policy.gae_lambda_setting(if_continuous=0.95)] = None
    epochs: Annotated[int, Setting("Passes over each batch", low=1, high=1000, tried=(4, 20))] = 10
    minibatch: Annotated[int, Setting("Samples in each gradient step", low=1, tried=(64, 256))] = 128
    clip: Annotated[
        float, Setting("The surrogate clips the probability ratio to within this of 1", above=0, tried=(0.1, 0.3))
    ] = 0.2
    dual_clip: Annotated[
        float | None, Setting("Upper bound on the probability ratio where the advantage is negative", above=1)
    ] = None
    value_clip: Annotated[
        float | None, Setting("The value loss clips a value's change to this, in the critic's units", above=0)
    ] = None
    target_kl: Annotated[
        float | None, Setting("Skip the remaining epochs once the KL divergence exceeds this", above=0)
    ] = None
    recompute_advantages: Annotated[bool, Setting("Estimate the advantages again before each epoch")] = False
    optimiser: Annotated[optimisers.Choice | None, _OPTIMISER] = None
    learning_rate: Annotated[float | None, _LEARNING_RATE] = None

    def update(
        self, state: State, rollout: Rollout, key: Array, objective: Objective, progress: Array
    ) -> tuple[State, Report]:
        batch = on_policy.prepare_batch(state, rollout, self, objective)
        decay = optimisers.decay_factor(self.schedule, progress)
        # All the epochs run in one go, unless the KL or the advantages must be computed between them.
        epochs_at_once = 1 if self.target_kl or self.recompute_advantages else self.epochs

        def is_unfinished(loop: _EpochLoop) -> Array:
            return (loop.epochs_done < self.epochs) & (loop.kl <= (self.target_kl or jnp.inf))

        def run_next_epochs(loop: _EpochLoop) -> _EpochLoop:
            epoch_batch = batch
            if self.recompute_advantages:
                epoch_batch = self._with_recomputed_advantages(batch, state, rollout, objective, loop)
            epoch_indices = loop.epochs_done + np.arange(epochs_at_once)
            keys = jax.vmap(jax.random.fold_in, (None, 0))(key, epoch_indices)
            model, optimiser_state, losses = self._run_epochs(
                loop.model, loop.optimiser_state, epoch_batch, objective, keys, decay
            )
            kl = loop.kl
            if self.target_kl:
                kl = batch.old_distribution.kl(batch.samples.distribution(model.actor)).mean()
            return _EpochLoop(
                epochs_done=loop.epochs_done + epochs_at_once,
                model=model,
                optimiser_state=optimiser_state,
                summed_losses=loop.summed_losses + losses,
                kl=kl,
            )

        zero = jnp.float32(0)
        loop = _EpochLoop(
            epochs_done=jnp.int32(0),
            model=state.model,
            optimiser_state=state.optimiser,
            summed_losses=Losses(loss=zero, policy_loss=zero, value_loss=zero),
            kl=zero,
        )
        if epochs_at_once == self.epochs:
            loop = run_next_epochs(loop)
        else:
            loop = jax.lax.while_loop(is_unfinished, run_next_epochs, loop)

        mean_losses = jax.tree.map(lambda total: total / loop.epochs_done, loop.summed_losses)
        ratio = batch.samples.ratio(batch.samples.distribution(loop.model.actor))
        report = Report(
            joint=joint_loss.Report.of(mean_losses, batch, loop.model.actor),
            clipped_share=(jnp.abs(ratio - 1) > self.clip).mean(),
            epochs=loop.epochs_done,
        )
        state = on_policy.next_state(state, rollout, batch, loop.model, loop.optimiser_state, objective, progress)
        return state, report

    def _actor_losses(
        self, actor: Actor, samples: Samples, batch: PreparedBatch, weights: Array, enforcement: Enforcement
    ) -> Losses:
        distribution = samples.distribution(actor)
        ratio = samples.ratio(distribution)
        # On the last axis, the reward is at 0 and the costs follow. `weights` combines them by the multipliers.
        advantage = (samples.advantage * weights).sum(-1)
        policy_loss = -clipped_surrogate(ratio, advantage, self.clip, self.dual_clip).mean()
        if enforcement.penalty:  # as with P3O
            excess = enforcement.excess / batch.advantage_unit[1:]
            policy_loss += enforcement.penalty(ratio, samples.advantage[..., 1:], excess, self.clip)
        return self.joint_loss(policy_loss, jnp.float32(0), distribution, batch)  # the critic's loss is added later

    def _critic_losses(self, model: Model, samples: Samples) -> Losses:
        value_loss = value_error(samples.values(model), samples.value, samples.target, self.value_clip).sum(-1).mean()
        return Losses(loss=self.value_weight * value_loss, policy_loss=jnp.float32(0), value_loss=value_loss)

    def _with_recomputed_advantages(
        self, batch: PreparedBatch, state: State, rollout: Rollout, objective: Objective, loop: _EpochLoop
    ) -> PreparedBatch:
        recomputed = on_policy.prepare_batch(
            state._replace(returns=batch.returns), rollout, self, objective, loop.model
        )
        # The value clip is still measured from the values that the update began with.
        recomputed = recomputed._replace(samples=recomputed.samples._replace(value=batch.samples.value))
        # Before the first epoch, the critic's outputs are still standardised by the old statistics of the returns.
        # So that epoch uses the original batch.
        return jax.tree.map(lambda new, old: jnp.where(loop.epochs_done > 0, new, old), recomputed, batch)

    def _run_epochs(
        self, model: Model, optimiser_state: Any, batch: PreparedBatch, objective: Objective, keys: Array, decay: Array
    ) -> tuple[Model, Any, Losses]:
        """Run one epoch for each key. Return the model, the optimiser's state and the sum of the epochs' losses."""
        optimiser = self.joint_optimiser
        weights = objective.weights
        enforcement = objective.enforcement

        def actor_losses(actor: Actor, samples: Samples) -> Losses:
            return self._actor_losses(actor, samples, batch, weights, enforcement)

        def critic_losses(critic: StateCritic, samples: Samples) -> Losses:
            return self._critic_losses(Model(actor=model.actor, critic=critic), samples)

        def model_losses(model: Model, samples: Samples) -> Losses:
            return actor_losses(model.actor, samples) + self._critic_losses(model, samples)

        def train(losses_of: Callable[[Any, Samples], Losses], network: Any, state: Any) -> tuple[Any, Any, Losses]:
            def loss(network: Any, samples: Samples) -> tuple[Array, Losses]:
                losses = losses_of(network, samples)
                return losses.loss, losses

            def epoch(carry: tuple[Any, Any], key: Array) -> tuple[tuple[Any, Any], Losses]:
                network, state = carry
                minibatches = batch.samples.minibatches(key, self.minibatch)
                network, state, losses = optimiser.descend(network, state, loss, minibatches, decay)
                return (network, state), losses

            (network, state), losses = jax.lax.scan(epoch, (network, state), keys)
            return network, state, jax.tree.map(jnp.sum, losses)

        shares_layers = model.critic.torso is None
        if shares_layers or not optimiser.is_separable:
            return train(model_losses, model, optimiser_state)

        # The actor and the critic are independent, so they train on a core each.
        trainers = [functools.partial(train, actor_losses), functools.partial(train, critic_losses)]
        (actor, critic), optimiser_state, (actor_total, critic_total) = optimiser.train_in_parallel(
            trainers, model, optimiser_state
        )
        return Model(actor=actor, critic=critic), optimiser_state, actor_total + critic_total
