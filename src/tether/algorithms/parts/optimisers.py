"""Gradient descent on a model, by a named optimiser or by any Optax transformation."""

import functools
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from tether.algorithms.parts.transformations import LossArguments, OptaxState, is_optax
from tether.errors import TetherError
from tether.maths import adam, soap
from tether.parallel_update import in_parallel
from tether.settings import Setting, fields

_NAMED_OPTIMISERS = {
    "adam": adam.scale_by_adam(beta1=0.9, beta2=0.999, epsilon=1e-6),
    "rmsprop": adam.scale_by_adam(beta1=0, beta2=0.99, epsilon=1e-5),
    "sgd": optax.identity(),
    "soap": soap.scale_by_soap(),
}
# These treat every weight alike, so they can run on one flat array, which is much faster for small networks.
_ELEMENTWISE = ("adam", "rmsprop", "sgd")

# The learning rates that `tune` tries.
TUNED_LEARNING_RATES = (1e-4, 3e-4, 1e-3, 3e-3)

Choice: TypeAlias = Literal["adam", "rmsprop", "sgd", "soap"] | optax.GradientTransformation | optax.MultiSteps
OptimiserChoice = Annotated[
    Choice, Setting("The optimiser, which in Python may also be any Optax transformation", accepts=is_optax)
]
LearningRate = Annotated[float, Setting("Initial learning rate", low=0, high=100, tried=TUNED_LEARNING_RATES)]
MaxGradNorm = Annotated[float | None, Setting("Gradients are clipped to this norm", above=0)]

# Takes a model and its optimiser's state. Returns both after training, and some metrics.
Trainer = Callable[[Any, Any], tuple[Any, Any, Any]]


def decay_factor(schedule: str, progress: Array) -> Array:
    """The schedule's decay factor: the fraction of an initial value that remains at this point of the run."""
    if schedule == "constant":
        return jnp.ones_like(progress)
    if schedule == "linear":
        return 1 - progress
    return 0.5 + 0.5 * jnp.cos(jnp.pi * progress)


def refuse_unused_learning_rate(settings: Any, prefix: str = "") -> None:
    optimiser = Optimiser.of(settings, prefix)
    name = f"{prefix}learning_rate"
    default = fields(type(settings))[name].default
    if is_optax(optimiser.choice) and optimiser.learning_rate != default:
        raise TetherError(f"an Optax transformation brings its own learning rate, so leave {name} out.")


class Optimiser(NamedTuple):
    """An optimiser's settings, with pure methods that create its state and take gradient steps."""

    choice: Any  # the name of an optimiser, or an Optax transformation
    learning_rate: float
    max_grad_norm: float | None
    prefix: str = ""  # of the names of its settings, such as "critic_"

    @staticmethod
    def of(settings: Any, prefix: str = "", max_grad_norm: float | None = None) -> "Optimiser":
        return Optimiser(
            choice=getattr(settings, f"{prefix}optimiser"),
            learning_rate=getattr(settings, f"{prefix}learning_rate"),
            max_grad_norm=max_grad_norm,
            prefix=prefix,
        )

    def init(self, model: Any) -> optax.OptState:
        if is_optax(self.choice):
            setting = f"{self.prefix}optimiser"
            return OptaxState.create(self.choice, model, setting, loss_may_be_negative=self.prefix != "critic_")
        weights, _ = self._pack(model)
        return _NAMED_OPTIMISERS[self.choice].init(weights)

    def descend(
        self, model: Any, state: Any, loss: Callable[[Any, Any], tuple[Array, Any]], batches: Any, rate_scale: Any
    ) -> tuple[Any, Any, Any]:
        """Take one gradient step on each minibatch.

        Args:
            model: The tree of weights to train.
            state: The optimiser's state.
            loss: A function of the model and one minibatch, which returns the loss and some metrics.
            batches: The minibatches, stacked on their first axis.
            rate_scale: A factor on every step. It is one number, or a tuple like the model with a number for each part.

        Returns:
            The trained model, the optimiser's next state, and the mean of the metrics.
        """

        def for_each_weight(scale: Array, part: Any) -> Any:
            return jax.tree.map(lambda array: jnp.full_like(array, scale), part)

        weights, unpack = self._pack(model)
        scales, _ = self._pack(jax.tree.map(for_each_weight, rate_scale, model))

        def step(carry: tuple[Any, Any], minibatch: Any) -> tuple[tuple[Any, Any], Any]:
            weights, state = carry

            def loss_at(weights: Any) -> tuple[Array, Any]:
                return loss(unpack(weights), minibatch)

            (value, metrics), gradient = jax.value_and_grad(loss_at, has_aux=True)(weights)
            arguments = LossArguments(value=value, grad=gradient, value_fn=lambda weights: loss_at(weights)[0])
            changes, state = self._weight_changes(gradient, state, weights, arguments)
            weights = jax.tree.map(lambda weight, scale, change: weight + scale * change, weights, scales, changes)
            return (weights, state), metrics

        (weights, state), metrics = jax.lax.scan(step, (weights, state), batches)
        return unpack(weights), state, jax.tree.map(lambda metric: metric.mean(0), metrics)

    @property
    def is_separable(self) -> bool:
        """Whether the parts of a model can be trained separately. A user's transformation may couple them."""
        return not is_optax(self.choice)

    def train_in_parallel(self, trainers: Sequence[Trainer], parts: tuple, state: Any) -> tuple[tuple, Any, tuple]:
        """Train each part of a model with its own trainer, on its own core. The optimiser must be separable.

        Return the trained parts, the optimiser's next state for the whole model, and each trainer's metrics.
        """
        is_flat = self.choice in _ELEMENTWISE
        part_states = adam.split_state(state, parts) if is_flat else soap.split_state(state, parts)
        jobs = [
            functools.partial(trainer, part, part_state)
            for trainer, part, part_state in zip(trainers, parts, part_states, strict=True)
        ]
        trained_parts, next_states, metrics = zip(*in_parallel(jobs), strict=True)
        state = adam.join_states(next_states) if is_flat else soap.join_states(next_states)
        return trained_parts, state, metrics

    def _pack(self, model: Any) -> tuple[Any, Callable[[Any], Any]]:
        """Return the weights in the form that the optimiser works on, and a function that turns them back."""
        if self.choice in _ELEMENTWISE:
            return ravel_pytree(model)
        return model, lambda same: same

    def _weight_changes(self, gradient: Any, state: Any, weights: Any, arguments: LossArguments) -> tuple[Any, Any]:
        if self.max_grad_norm:
            gradient, _ = optax.clip_by_global_norm(self.max_grad_norm).update(gradient, optax.EmptyState())
        if is_optax(self.choice):
            return state.step(self.choice, gradient, weights, arguments)
        direction, state = _NAMED_OPTIMISERS[self.choice].update(gradient, state, weights)
        return jax.tree.map(lambda array: -self.learning_rate * array, direction), state
