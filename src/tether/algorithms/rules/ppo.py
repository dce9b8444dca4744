"""Proximal policy optimisation (Schulman et al. 2017): several epochs on a clipped surrogate."""

import dataclasses
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from tether.algorithms import rule
from tether.algorithms.parts import descent, on_policy, optimisers
from tether.algorithms.parts.descent import Descent, Losses
from tether.algorithms.parts.on_policy import State
from tether.algorithms.parts.samples import Model, Samples
from tether.experience.rollout import Rollout
from tether.limits.objective import Objective
from tether.maths.surrogates import clipped_surrogate, value_error
from tether.settings import Setting, Sizes, record


def _usual_optimiser(sizes: Sizes, _: Any) -> str:
    """SOAP makes more of a batch. Where each state has weights of its own, it also commits to that state's luck."""
    vectors = all(leaf.kind == "box" for leaf in sizes.spaces.observation)
    return "soap" if vectors and not sizes.spaces.actions.continuous else "adam"


_OPTIMISER = Setting(
    "The optimiser; from Python, any Optax transformation too; "
    "none is soap where actions are discrete and observations are vectors, else adam",
    accepts=optimisers.is_optax,
    usual=_usual_optimiser,
)
_USUAL_RATE, _MOST_RATE, _UNHURRIED_STEPS = 3e-4, 1e-3, 200_000
_RATE = f"none is {_USUAL_RATE:g}, or up to {_MOST_RATE:g} in a short run that steers the greedy policy to a limit"
_LEARNING_RATE = Setting(
    f"Learning rate at the start; {_RATE}", low=0, high=100, usual=lambda *_: _USUAL_RATE, tried=optimisers.RATES
)


def _hastened(settings: "PPO", steps: int) -> "PPO":
    """Keeping a limit takes a sharp bend in the policy, which the usual rate does not make in a short run."""
    if settings.learning_rate is not None or optimisers.is_optax(settings.optimiser):
        return settings
    rate = _USUAL_RATE * max(1, _UNHURRIED_STEPS / steps) ** 0.5
    return dataclasses.replace(settings, learning_rate=min(round(rate, 5), _MOST_RATE))


class Report(rule.Report):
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
    usual: ClassVar[rule.Usual] = on_policy.USUAL._replace(steering_greedily=_hastened)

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

    def __post_init__(self) -> None:
        # Settled runs store the usual rate, even beside an Optax transformation.
        if self.learning_rate != _USUAL_RATE:
            super().__post_init__()

    def update(
        self, state: State, rollout: Rollout, key: Array, objective: Objective, progress: Array
    ) -> tuple[State, Report]:
        first = on_policy.study(state, rollout, self, objective)
        pace, weights, offer = optimisers.remaining(self.schedule, progress), objective.weights, objective.offer

        def kl_of(model: Model) -> Array:
            return first.old.kl(first.samples.distribution(model.actor)).mean()

        def unfinished(so_far: _Epochs) -> Array:
            return (so_far.done < self.epochs) & (so_far.kl <= (self.target_kl or jnp.inf))

        def epoch(so_far: _Epochs) -> _Epochs:
            studied = first
            if self.recompute_advantages:
                again = on_policy.study(state._replace(returns=first.returns), rollout, self, objective, so_far.model)
                again = again._replace(samples=again.samples._replace(value=first.samples.value))
                # Until the critic has been fitted to the new statistics, its values are in the old ones.
                studied = jax.tree.map(lambda new, old: jnp.where(so_far.done > 0, new, old), again, first)

            def loss(model: Model, batch: Samples) -> tuple[Array, Losses]:
                distribution = batch.distribution(model.actor)
                ratio = batch.ratio(distribution)
                advantage = (batch.advantage * weights).sum(-1)
                policy = -clipped_surrogate(ratio, advantage, self.clip, self.dual_clip).mean()
                if offer.penalty:
                    policy += offer.penalty(ratio, batch.advantage[..., 1:], offer.excess / studied.unit[1:], self.clip)
                value = value_error(batch.values(model), batch.value, batch.target, self.value_clip).sum(-1).mean()
                return self.joint_loss(policy, value, distribution, first)

            batches = studied.samples.minibatches(jax.random.fold_in(key, so_far.done), self.minibatch)
            model, optimiser, losses = self.descent.descend(so_far.model, so_far.optimiser, loss, batches, pace)
            losses = jax.tree.map(jnp.add, so_far.losses, losses)
            return _Epochs(so_far.done + 1, model, optimiser, losses, kl_of(model) if self.target_kl else so_far.kl)

        zero = jnp.float32(0)
        start = _Epochs(jnp.int32(0), state.model, state.optimiser, Losses(zero, zero, zero), zero)
        end = jax.lax.while_loop(unfinished, epoch, start)
        losses, actor = jax.tree.map(lambda total: total / end.done, end.losses), end.model.actor
        clipped = jnp.abs(first.samples.ratio(first.samples.distribution(actor)) - 1) > self.clip
        report = Report(descent.Report.of(losses, first, actor), clipped.mean(), end.done)
        return on_policy.advance(state, rollout, first, end.model, end.optimiser, objective, progress), report
