"""Designs linear laws for a model of the plant, from gentle to aggressive, as linear-quadratic regulators.

The regulator's state is the errors with the model's latest changes and moves, and its input is the next move. So its
gains are the weights of a linear law. It has integral action, and predicts across the model's dead time.
"""

import dataclasses

import numpy as np
import scipy

from tether.linear.identification import Model, output_indices
from tether.linear.laws import moves_die_out, with_lags
from tether.linear.regression import sizes
from tether.policy.linear_law import LinearLaw

# The cost of a squared move, against that of the squared error that the move would cause within the model's lags.
_MOVE_COSTS = (50.0, 10.0, 2.0, 0.5, 0.125, 0.03, 0.008)
# The Riccati equation then has a solution even if there are more errors than the actuators can remove.
_DISCOUNT = 0.9999


def designs(model: Model, blank: LinearLaw, error_sizes: np.ndarray) -> list[LinearLaw]:
    """Laws with the signals and the start of `blank`, the gentlest first. Errors count in units of `error_sizes`."""
    loops = blank.loops
    lags = len(model.on_moves)
    effects = model.step_response(lags)[..., :loops] / error_sizes
    effect_sizes = np.linalg.norm(effects, axis=2).max(0)
    if not effect_sizes.any():
        return []
    # An actuator that seems to do little must not be cheap enough to be thrown about.
    effect_sizes = np.maximum(effect_sizes, 0.1 * effect_sizes.max())

    # The solver works in units in which the errors, the outputs and the effects of the moves are all near 1.
    output_sizes = sizes(model.step_response(lags).reshape(-1, model.on_moves.shape[2]) / effect_sizes.max())
    output_sizes[:loops] = error_sizes
    scaled = model._replace(
        on_changes=model.on_changes * output_sizes[:, None] / output_sizes,
        on_moves=model.on_moves / effect_sizes[:, None] / output_sizes,
    )
    laws = []
    for move_cost in _MOVE_COSTS:
        try:
            on_errors, on_changes, on_moves = _regulator(scaled, loops, move_cost)
        except (np.linalg.LinAlgError, ValueError):
            continue
        change_weights = np.zeros((len(on_changes), *blank.change_weights.shape[1:]))
        change_weights[:, output_indices(blank)] = on_changes / output_sizes[:, None] / effect_sizes
        law = dataclasses.replace(
            blank,
            integral=on_errors / error_sizes[:, None] / effect_sizes,
            change_weights=change_weights,
            move_weights=on_moves * effect_sizes[:, None] / effect_sizes,
            start_kick=np.ones(loops),
            carry=np.zeros(blank.actuators),
            schedule=-model.log_gains,
        )
        laws.append(with_lags(law, blank.lags))
    return [law for law in laws if moves_die_out(law)]


def _regulator(model: Model, loops: int, move_cost: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The optimal move's weights on the errors, on each lag of the changes, and on each of the earlier moves."""
    change_lags, outputs, _ = model.on_changes.shape
    move_lags, actuators, _ = model.on_moves.shape
    first_change = loops
    first_move = first_change + change_lags * outputs
    size = first_move + move_lags * actuators

    # The state is a row: next state = state @ transition + move @ control.
    transition = scipy.linalg.block_diag(
        np.eye(loops), np.eye(change_lags * outputs, k=outputs), np.eye(move_lags * actuators, k=actuators)
    )
    newest_change = np.s_[first_change : first_change + outputs]
    transition[first_change:first_move, newest_change] = model.on_changes.reshape(-1, outputs)
    transition[first_move : size - actuators, newest_change] = model.on_moves[1:].reshape(-1, outputs)
    control = np.eye(actuators, size, k=first_move)
    control[:, newest_change] = model.on_moves[0]
    # An error falls by as much as its measurement rises.
    transition[:, :loops] -= transition[:, first_change : first_change + loops]
    control[:, :loops] -= control[:, first_change : first_change + loops]

    a = np.sqrt(_DISCOUNT) * transition.T
    b = np.sqrt(_DISCOUNT) * control.T
    state_cost = np.diag(np.arange(size) < loops).astype(float)
    input_cost = move_cost * np.eye(actuators)
    value = scipy.linalg.solve_discrete_are(a, b, state_cost, input_cost)
    weights = -np.linalg.solve(input_cost + b.T @ value @ b, b.T @ value @ a).T
    on_errors, on_changes, on_moves = np.split(weights, [first_change, first_move])
    return on_errors, on_changes.reshape(change_lags, outputs, actuators), on_moves.reshape(move_lags, actuators, -1)
