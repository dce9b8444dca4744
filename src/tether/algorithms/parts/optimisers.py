"""Gradient descent on a model, by a named optimiser or by any Optax transformation."""

import functools
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from tether.algorithms.parts.transformations import Foreign, Loss, is_optax
from tether.errors import TetherError
from tether.maths import adam, soap
from tether.parallel_update import in_parallel
from tether.settings import Setting, fields

_NAMED = {
    "adam": adam.scale_by_adam(0.9, 0.999, 1e-6),
    "rmsprop": adam.scale_by_adam(0, 0.99, 1e-5),
    "sgd": optax.identity(),
    "soap": soap.scale_by_soap(),
}
# These treat every weight alike, so they can run on one flat array, which is much faster for small networks.
_ELEMENTWISE = ("adam", "rmsprop", "sgd")

Choice: TypeAlias = Literal["adam", "rmsprop", "sgd", "soap"] | optax.GradientTransformation | optax.MultiSteps

OptimiserChoice = Annotated[
    Choice, Setting("The optimiser; from Python, any Optax transformation too", accepts=is_optax)
]
RATES = 1e-4, 3e-4, 1e-3, 3e-3
LearningRate = Annotated[float, Setting("Learning rate at the start", low=0, high=100, tried=RATES)]
MaxGradNorm = Annotated[float | None, Setting("Cap on the gradient's norm", above=0)]


def remaining(schedule: str, progress: Array) -> Array:
    """The share of a starting value that is left."""
    if schedule == "constant":
        return jnp.ones_like(progress)
    return 1 - progress if schedule == "linear" else 0.5 + 0.5 * jnp.cos(jnp.pi * progress)


def refuse_unused_rate(settings: Any, prefix: str = "") -> None:
    given, rate = Optimiser.of(settings, prefix), f"{prefix}learning_rate"
    if is_optax(given.choice) and given.learning_rate != fields(type(settings))[rate].default:
        raise TetherError(f"an Optax transformation brings its own learning rate, so leave {rate} out.")


class Optimiser(NamedTuple):
    choice: Any
    learning_rate: float
    max_grad_norm: float | None
    prefix: str = ""

    @staticmethod
    def of(settings: Any, prefix: str = "", max_grad_norm: float | None = None) -> "Optimiser":
        """From a rule's settings `optimiser` and `learning_rate`, with the prefix."""
        choice, rate = (getattr(settings, prefix + name) for name in ("optimiser", "learning_rate"))
        return Optimiser(choice, rate, max_grad_norm, prefix)

    def _change(self, gradient: Any, state: Any, weights: Any, loss: Loss) -> tuple[Any, Any]:
        if self.max_grad_norm:
            gradient, _ = optax.clip_by_global_norm(self.max_grad_norm).update(gradient, optax.EmptyState())
        if is_optax(self.choice):
            return state.stepped(self.choice, gradient, weights, loss)
        change, state = _NAMED[self.choice].update(gradient, state, weights)
        return jax.tree.map(lambda array: -self.learning_rate * array, change), state

    def _pack(self, model: Any) -> tuple[Any, Callable[[Any], Any]]:
        return ravel_pytree(model) if self.choice in _ELEMENTWISE else (model, lambda same: same)

    def init(self, model: Any) -> optax.OptState:
        if is_optax(self.choice):
            return Foreign.start(self.choice, model, f"{self.prefix}optimiser", signed=self.prefix != "critic_")
        return _NAMED[self.choice].init(self._pack(model)[0])

    @property
    def divides(self) -> bool:
        """Whether each part of a model may descend alone. A user's transformation may tie them together."""
        return not is_optax(self.choice)

    def each_part(self, work: Callable[[int, Any, Any], tuple[Any, Any, Any]], parts: tuple, state: Any) -> tuple:
        """Like `descend`, for an optimiser that `divides`. `work` takes a part's place, the part and its share of the
        state, and gives what `descend` does. The parts go side by side, and their third results stay apart.
        """
        divide, join = (adam.divided, adam.joined) if self.choice in _ELEMENTWISE else (soap.divided, soap.joined)
        shares = zip(parts, divide(state, parts), strict=True)
        done = in_parallel([functools.partial(work, place, *share) for place, share in enumerate(shares)])
        moved, states, extras = zip(*done, strict=True)
        return moved, join(states), extras

    def descend(
        self, model: Any, state: Any, loss: Callable[[Any, Any], tuple[Array, Any]], batches: Any, pace: Any
    ) -> tuple[Any, Any, Any]:
        """One step on each row of `batches`. Also gives the mean of the loss's second result.

        `pace` scales the steps. It is one number, or a tuple like the model with one for each of its parts.
        """
        weights, unpack = self._pack(model)
        paces = jax.tree.map(lambda p, part: jax.tree.map(lambda w: jnp.full_like(w, p), part), pace, model)
        paces, _ = self._pack(paces)

        def step(carry: tuple[Any, Any], batch: Any) -> tuple[tuple[Any, Any], Any]:
            weights, state = carry
            (value, extra), gradient = jax.value_and_grad(lambda w: loss(unpack(w), batch), has_aux=True)(weights)
            seen = Loss(value, gradient, lambda w: loss(unpack(w), batch)[0])
            change, state = self._change(gradient, state, weights, seen)
            return (jax.tree.map(lambda w, p, c: w + p * c, weights, paces, change), state), extra

        (weights, state), extras = jax.lax.scan(step, (weights, state), batches)
        return unpack(weights), state, jax.tree.map(lambda extra: extra.mean(0), extras)
