"""SOAP (Vyas et al. 2024, arXiv 2409.11321): Adam, run in the eigenbasis of each weight matrix's gradients."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

# A longer axis is not rotated, because computing its eigenvectors would cost more than it gains.
_MAX_AXIS_LENGTH = 512


class AxisStatistics(NamedTuple):
    """The running covariance of a matrix's gradients along one axis, and its eigenvectors when last computed."""

    covariance: Float[Array, "n n"]
    basis: Float[Array, "n n"]


class MatrixState(NamedTuple):
    """The state of one array of weights. Adam's moments are in the eigenbasis. An axis that is not rotated has None."""

    first_moment: Float[Array, "*shape"]
    second_moment: Float[Array, "*shape"]
    rows: AxisStatistics | None
    columns: AxisStatistics | None


class SoapState(NamedTuple):
    steps: Int[Array, ""]
    matrices: list[MatrixState]  # one for each leaf of the model


def _initial_statistics(weights: Array, axis: int) -> AxisStatistics | None:
    if weights.ndim != 2 or not 1 < weights.shape[axis] <= _MAX_AXIS_LENGTH:
        return None
    length = weights.shape[axis]
    return AxisStatistics(covariance=jnp.zeros((length, length)), basis=jnp.eye(length))


def _initial_state(weights: Array) -> MatrixState:
    return MatrixState(
        first_moment=jnp.zeros_like(weights),
        second_moment=jnp.zeros_like(weights),
        rows=_initial_statistics(weights, axis=0),
        columns=_initial_statistics(weights, axis=1),
    )


def _to_eigenbasis(state: MatrixState, matrix: Array) -> Array:
    if state.rows:
        matrix = state.rows.basis.T @ matrix
    if state.columns:
        matrix = matrix @ state.columns.basis
    return matrix


def _from_eigenbasis(state: MatrixState, matrix: Array) -> Array:
    if state.rows:
        matrix = state.rows.basis @ matrix
    if state.columns:
        matrix = matrix @ state.columns.basis.T
    return matrix


def _update_covariances(state: MatrixState, gradient: Array, decay: float) -> MatrixState:
    if state.rows:
        covariance = decay * state.rows.covariance + gradient @ gradient.T
        state = state._replace(rows=state.rows._replace(covariance=covariance))
    if state.columns:
        covariance = decay * state.columns.covariance + gradient.T @ gradient
        state = state._replace(columns=state.columns._replace(covariance=covariance))
    return state


def _update_bases(state: MatrixState) -> MatrixState:
    """Recompute the eigenvectors, and rotate Adam's moments into the new basis."""
    if state.rows:
        basis = jnp.linalg.eigh(state.rows.covariance).eigenvectors
        rotation = basis.T @ state.rows.basis
        state = state._replace(
            first_moment=rotation @ state.first_moment,
            second_moment=rotation**2 @ state.second_moment,
            rows=state.rows._replace(basis=basis),
        )
    if state.columns:
        basis = jnp.linalg.eigh(state.columns.covariance).eigenvectors
        rotation = state.columns.basis.T @ basis
        state = state._replace(
            first_moment=state.first_moment @ rotation,
            second_moment=state.second_moment @ rotation**2,
            columns=state.columns._replace(basis=basis),
        )
    return state


def scale_by_soap(
    beta1: float = 0.9, beta2: float = 0.99, basis_period: int = 64, covariance_period: int = 4
) -> optax.GradientTransformation:
    """SOAP without its learning rate. The two periods are the steps between updates of the bases and covariances."""

    def init(model: Any) -> SoapState:
        matrices = [_initial_state(weights) for weights in jax.tree.leaves(model)]
        return SoapState(steps=jnp.int32(0), matrices=matrices)

    def adam_step(state: MatrixState, gradient: Array, steps: Array) -> tuple[Array, MatrixState]:
        rotated = _to_eigenbasis(state, gradient)
        first_moment = beta1 * state.first_moment + (1 - beta1) * rotated
        second_moment = beta2 * state.second_moment + (1 - beta2) * rotated**2
        direction = first_moment / (1 - beta1**steps) / (jnp.sqrt(second_moment / (1 - beta2**steps)) + 1e-8)
        state = state._replace(first_moment=first_moment, second_moment=second_moment)
        return _from_eigenbasis(state, direction), state

    def update(gradient_tree: Any, state: SoapState, model: Any = None) -> tuple[Any, SoapState]:
        gradients, structure = jax.tree.flatten(gradient_tree)
        steps = state.steps + 1

        def with_new_covariances(matrices: list[MatrixState]) -> list[MatrixState]:
            pairs = zip(matrices, gradients, strict=True)
            return [_update_covariances(matrix, gradient, beta2**covariance_period) for matrix, gradient in pairs]

        def with_new_bases(matrices: list[MatrixState]) -> list[MatrixState]:
            return [_update_bases(matrix) for matrix in matrices]

        matrices = jax.lax.cond(steps % covariance_period == 0, with_new_covariances, lambda same: same, state.matrices)
        matrices = jax.lax.cond(steps % basis_period == 0, with_new_bases, lambda same: same, matrices)

        directions = []
        next_matrices = []
        for matrix, gradient in zip(matrices, gradients, strict=True):
            direction, next_matrix = adam_step(matrix, gradient, steps)
            directions.append(direction)
            next_matrices.append(next_matrix)
        return jax.tree.unflatten(structure, directions), SoapState(steps=steps, matrices=next_matrices)

    return optax.GradientTransformation(init, update)


def split_state(state: Any, parts: Sequence[Any]) -> list[Any]:
    matrices = iter(state.matrices)
    return [SoapState(steps=state.steps, matrices=[next(matrices) for _ in jax.tree.leaves(part)]) for part in parts]


def join_states(states: Sequence[Any]) -> Any:
    """Undo `split_state`."""
    return SoapState(steps=states[0].steps, matrices=[matrix for state in states for matrix in state.matrices])
