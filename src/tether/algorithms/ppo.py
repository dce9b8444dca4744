"""Proximal policy optimisation (Schulman et al. 2017): several epochs on a clipped surrogate."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tether.algorithms import contract
from tether.algorithms.parts import descent, on_policy, optimisers
from tether.algorithms.parts.descent import Descent, Losses
from tether.algorithms.parts.on_policy import PreparedBatch, State
from tether.algorithms.parts.samples import Model, Samples
from tether.limits.objective import Objective
from tether.maths.surrogates import clipped_surrogate, value_error
from tether.policy.networks import Actor, StateCritic
from tether.rollout.record import Rollout
from tether.settings import Setting, Sizes, record


def _usual_optimiser(sizes: Sizes, _: Any) -> str:
    """SOAP makes more of a batch. Where each state has weights of its own, it also commits to that state's luck."""
    vectors = all(leaf.kind == "box" for leaf in sizes.spaces.observation)
    return "soap" if vectors and not sizes.spaces.actions.continuous else "adam"


_OPTIMISER = Setting(
    "The optimiser; from Python, any Optax transformation too; "
    "none is soap where actions are discrete and observations are vectors, else adam",
    accepts=optimisers.is_optax,
    automatic=_usual_optimiser,
)
_USUAL_RATE, _MOST_RATE, _UNHURRIED_STEPS = 3e-4, 1e-3, 200_000
_RATE = f"none is {_USUAL_RATE:g}, or up to {_MOST_RATE:g} in a short run that steers the greedy policy to a limit"
_LEARNING_RATE = Setting(
    f"Learning rate at the start; {_RATE}",
    low=0,
    high=100,
    automatic=lambda _, settings: None if optimisers.is_optax(settings.optimiser) else _USUAL_RATE,
    tried=optimisers.RATES,
)


def _hastened(settings: "PPO", steps: int) -> "PPO":
    """Keeping a limit takes a sharp bend in the policy, which the usual rate does not make in a short run."""
    if settings.learning_rate is not None or optimisers.is_optax(settings.optimiser):
        return settings
    rate = _USUAL_RATE * max(1, _UNHURRIED_STEPS / steps) ** 0.5
    return dataclasses.replace(settings, learning_rate=min(round(rate, 5), _MOST_RATE))


class Report(contract.Report):
    shared: descent.Report
    clipped_share: Array
    epochs: Array


class _Epochs(NamedTuple):
    done: Array
    model: Model
    optimiser: Any
    losses: Losses
    kl: Array


@record
class PPO(Descent):
    """Proximal policy optimisation."""

    name: ClassVar[str] = "ppo"
    enforceable: ClassVar[tuple[str, ...]] = ("advantages", "loss")
    defaults: ClassVar[contract.Defaults] = on_policy.DEFAULTS._replace(for_deterministic_enforcement=_hastened)

    gae_lambda: Annotated[float | None, on_policy.lambda_setting(0.95)] = None
    epochs: Annotated[int, Setting("Passes over each batch", low=1, high=1000, tried=(4, 20))] = 10
    minibatch: Annotated[int, Setting("Samples in each gradient step", low=1, tried=(64, 256))] = 128
    clip: Annotated[
        float, Setting("How far the probability ratio may move from 1 and still gain", above=0, tried=(0.1, 0.3))
    ] = 0.2
    dual_clip: Annotated[float | None, Setting("Ratio beyond which a negative advantage costs no more", above=1)] = None
    value_clip: Annotated[
        float | None, Setting("How far a value may move and still gain, in the critic's units", above=0)
    ] = None
    target_kl: Annotated[float | None, Setting("Skip the remaining epochs once the KL passes this", above=0)] = None
    recompute_advantages: Annotated[bool, Setting("Estimate the advantages afresh before each epoch")] = False
    optimiser: Annotated[optimisers.Choice | None, _OPTIMISER] = None
    learning_rate: Annotated[float | None, _LEARNING_RATE] = None

    def update(
        self, state: State, rollout: Rollout, key: Array, objective: Objective, progress: Array
    ) -> tuple[State, Report]:
        first, pace = (
            on_policy.prepare_batch(state, rollout, self, objective),
            optimisers.remaining(self.schedule, progress),
        )
        # Epochs follow each other unbroken, unless something is to be looked at between them.
        stride = 1 if self.target_kl or self.recompute_advantages else self.epochs

        def unfinished(so_far: _Epochs) -> Array:
            return (so_far.done < self.epochs) & (so_far.kl <= (self.target_kl or jnp.inf))

        def further(so_far: _Epochs) -> _Epochs:
            studied = first
            if self.recompute_advantages:
                again = on_policy.prepare_batch(
                    state._replace(returns=first.returns), rollout, self, objective, so_far.model
                )
                again = again._replace(samples=again.samples._replace(value=first.samples.value))
                # Until the critic has been fitted to the new statistics, its values are in the old ones.
                studied = jax.tree.map(lambda new, old: jnp.where(so_far.done > 0, new, old), again, first)
            keys = jax.vmap(jax.random.fold_in, (None, 0))(key, so_far.done + np.arange(stride))
            model, optimiser, losses = self._epochs(so_far.model, so_far.optimiser, studied, objective, keys, pace)
            kl = first.old.kl(first.samples.distribution(model.actor)).mean() if self.target_kl else so_far.kl
            return _Epochs(so_far.done + stride, model, optimiser, jax.tree.map(jnp.add, so_far.losses, losses), kl)

        zero = jnp.float32(0)
        start = _Epochs(jnp.int32(0), state.model, state.optimiser, Losses(zero, zero, zero), zero)
        end = further(start) if stride == self.epochs else jax.lax.while_loop(unfinished, further, start)
        losses, actor = jax.tree.map(lambda total: total / end.done, end.losses), end.model.actor
        clipped = jnp.abs(first.samples.ratio(first.samples.distribution(actor)) - 1) > self.clip
        report = Report(descent.Report.of(losses, first, actor), clipped.mean(), end.done)
        return on_policy.advance(state, rollout, first, end.model, end.optimiser, objective, progress), report

    def _epochs(
        self, model: Model, optimiser: Any, studied: PreparedBatch, objective: Objective, keys: Array, pace: Array
    ) -> tuple[Model, Any, Losses]:
        """One for each key, and the sum of their losses. Shared layers cannot descend apart."""
        weights, enforcement, zero = objective.weights, objective.enforcement, jnp.float32(0)

        def of_actor(actor: Actor, batch: Samples) -> Losses:
            distribution = batch.distribution(actor)
            ratio, advantage = batch.ratio(distribution), (batch.advantage * weights).sum(-1)
            policy = -clipped_surrogate(ratio, advantage, self.clip, self.dual_clip).mean()
            if enforcement.penalty:
                policy += enforcement.penalty(
                    ratio, batch.advantage[..., 1:], enforcement.excess / studied.unit[1:], self.clip
                )
            return self.joint_loss(policy, zero, distribution, studied)[1]

        def of_critic(critic: StateCritic, batch: Samples, actor: Actor = model.actor) -> Losses:
            values = batch.values(Model(actor, critic))
            value = value_error(values, batch.value, batch.target, self.value_clip).sum(-1).mean()
            return Losses(self.value_weight * value, zero, value)

        def of_both(model: Model, batch: Samples) -> Losses:
            return jax.tree.map(jnp.add, of_actor(model.actor, batch), of_critic(model.critic, batch, model.actor))

        def descend(losses_of: Callable[[Any, Samples], Losses], part: Any, optimiser: Any) -> tuple[Any, Any, Losses]:
            def loss(part: Any, batch: Samples) -> tuple[Array, Losses]:
                return (losses := losses_of(part, batch)).loss, losses

            def epoch(carry: tuple[Any, Any], key: Array) -> tuple[tuple[Any, Any], Losses]:
                batches = studied.samples.minibatches(key, self.minibatch)
                part, optimiser, losses = self.descent.descend(*carry, loss, batches, pace)
                return (part, optimiser), losses

            (part, optimiser), losses = jax.lax.scan(epoch, (part, optimiser), keys)
            return part, optimiser, jax.tree.map(jnp.sum, losses)

        if not (model.critic.torso and self.descent.divides):
            return descend(of_both, model, optimiser)
        of_part: Any = of_actor, of_critic
        parts, optimiser, losses = self.descent.each_part(lambda i, *own: descend(of_part[i], *own), model, optimiser)
        return Model(*parts), optimiser, jax.tree.map(jnp.add, *losses)
