"""SOAP (Vyas et al. 2024, arXiv 2409.11321): Adam, run in the eigenbasis of each weight matrix's gradients."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

# A side longer than this is left unrotated: its eigenvectors would cost more than they bring.
_LONGEST_SIDE = 512


class AxisStatistics(NamedTuple):
    covariance: Array
    basis: Array


class MatrixState(NamedTuple):
    first_moment: Array
    second_moment: Array
    rows: AxisStatistics | None
    columns: AxisStatistics | None


class SoapState(NamedTuple):
    steps: Array
    matrices: list[MatrixState]


def _rotate(slot: MatrixState, matrix: Array) -> Array:
    matrix = slot.rows.basis.T @ matrix if slot.rows else matrix
    return matrix @ slot.columns.basis if slot.columns else matrix


def _restore(slot: MatrixState, matrix: Array) -> Array:
    matrix = slot.rows.basis @ matrix if slot.rows else matrix
    return matrix @ slot.columns.basis.T if slot.columns else matrix


def _realign(slot: MatrixState) -> MatrixState:
    """Moves to the current eigenvectors, and carries Adam's two averages over to them."""
    momentum, power, rows, columns = slot
    if rows:
        basis = jnp.linalg.eigh(rows.covariance)[1]
        turn = basis.T @ rows.basis
        momentum, power, rows = turn @ momentum, turn**2 @ power, rows._replace(basis=basis)
    if columns:
        basis = jnp.linalg.eigh(columns.covariance)[1]
        turn = columns.basis.T @ basis
        momentum, power, columns = momentum @ turn, power @ turn**2, columns._replace(basis=basis)
    return MatrixState(momentum, power, rows, columns)


def scale_by_soap(
    momentum_decay: float = 0.9, power_decay: float = 0.99, realign_period: int = 64, sample_period: int = 4
) -> optax.GradientTransformation:
    def side(weights: Array, axis: int) -> AxisStatistics | None:
        if weights.ndim != 2 or not 1 < weights.shape[axis] <= _LONGEST_SIDE:
            return None
        return AxisStatistics(jnp.zeros((weights.shape[axis],) * 2), jnp.eye(weights.shape[axis]))

    def init(model: Any) -> SoapState:
        slots = [
            MatrixState(jnp.zeros_like(w), jnp.zeros_like(w), side(w, 0), side(w, 1)) for w in jax.tree.leaves(model)
        ]
        return SoapState(jnp.int32(0), slots)

    def sample(slot: MatrixState, gradient: Array) -> MatrixState:
        def blend(old: AxisStatistics, half: Array) -> AxisStatistics:
            return old._replace(covariance=power_decay**sample_period * old.covariance + half @ half.T)

        rows = blend(slot.rows, gradient) if slot.rows else None
        return slot._replace(rows=rows, columns=blend(slot.columns, gradient.T) if slot.columns else None)

    def update(gradients: Any, state: SoapState, model: Any = None) -> tuple[Any, SoapState]:
        leaves, structure = jax.tree.flatten(gradients)
        steps, moves, after = state.steps + 1, [], []
        slots = jax.lax.cond(
            steps % sample_period == 0, lambda old: list(map(sample, old, leaves)), lambda old: old, state.matrices
        )
        slots = jax.lax.cond(steps % realign_period == 0, lambda old: list(map(_realign, old)), lambda old: old, slots)
        for slot, gradient in zip(slots, leaves, strict=True):
            turned = _rotate(slot, gradient)
            momentum = momentum_decay * slot.first_moment + (1 - momentum_decay) * turned
            power = power_decay * slot.second_moment + (1 - power_decay) * turned**2
            move = momentum / (1 - momentum_decay**steps) / (jnp.sqrt(power / (1 - power_decay**steps)) + 1e-8)
            moves.append(_restore(slot, move))
            after.append(slot._replace(first_moment=momentum, second_moment=power))
        return jax.tree.unflatten(structure, moves), SoapState(steps, after)

    return optax.GradientTransformation(init, update)


def divided(state: Any, parts: Sequence[Any]) -> list[Any]:
    """The state of each of a model's `parts`."""
    slots = iter(state.matrices)
    return [SoapState(state.steps, [next(slots) for _ in jax.tree.leaves(part)]) for part in parts]


def joined(states: Sequence[Any]) -> Any:
    return SoapState(states[0].steps, [slot for state in states for slot in state.matrices])
