"""The directions in which a search changes a linear law, scaled so that each changes the actions by about as much.

A law has a weight for every lag, which is too many to search. So neighbouring lags are changed together, in windows.
The terms that result are nearly collinear and have unrelated units. They are whitened on a recording of the law.
"""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float

from tether.linear.copying import feedback_moves, operating_points, signal_changes
from tether.linear.recording import Recording, flat, windows
from tether.linear.regression import root_mean_square, sizes
from tether.linear.signals import usual_excursion
from tether.policy.linear_law import Affine, LinearLaw

_WINDOW_GROWTH = 2.2
# Each actuator's search keeps at most this many directions: the principal components of its terms.
_MAX_DIRECTIONS = 24
# This is added to each eigenvalue of the terms' correlations, so that a direction which the recording hardly excites
# is not made large.
_RIDGE = 0.05
# The gain schedule changes by at most this for a step of 1 in any direction.
_MAX_GAIN_STEP = 1.5

Directions = Float[np.ndarray, "actuator direction term"]


def _term_counts(law: LinearLaw) -> list[int]:
    """The terms of one actuator: its gain, the schedule, the integral, the changes, the moves and the start."""
    window_count = windows(law.lags, _WINDOW_GROWTH).shape[1]
    signal_count = law.change_weights.shape[1]
    start_terms = 1 + 2 * law.loops
    return [1, len(law.schedule), law.loops, window_count * signal_count, window_count * law.actuators, start_terms]


def directions_shape(law: LinearLaw) -> tuple[int, int, int]:
    terms = sum(_term_counts(law))
    return law.actuators, min(terms, _MAX_DIRECTIONS), terms


def directions(law: LinearLaw, recording: Recording, moves_start: bool) -> Directions:
    """A step of 1 in any of the directions changes an actuator's recent moves by about as much as their usual size.

    The start position is changed only if `moves_start` is true.
    """
    lag_windows = windows(law.lags, _WINDOW_GROWTH)
    signals = law.signals(recording.observed)
    start_terms = _start_inputs(law)(recording.observed) * recording.starts[:, None] * moves_start
    shared_terms = [
        law.errors(signals),
        flat(lag_windows.T @ recording.lagged(signal_changes(recording, law), range(law.lags))),
        flat(lag_windows.T @ recording.lagged(recording.moves, range(1, 1 + law.lags))),
        start_terms,
    ]
    gain_terms = np.column_stack([np.ones(len(signals)), operating_points(recording, law)])
    feedback = np.add(*feedback_moves(recording, law))
    excursions = usual_excursion(recording, law.lags)

    _, count, _ = directions_shape(law)
    result = []
    for actuator in range(law.actuators):
        terms = np.hstack([gain_terms * feedback[:, [actuator]], *shared_terms])
        # Feedback undoes a change of the position in about as many steps as the law remembers.
        effects = recording.recent_sums(terms, law.lags)
        effect_sizes = sizes(effects)
        # A term that only noise excites, such as the error at the start of a plant at rest, must not get a huge weight.
        units = excursions[actuator] / effect_sizes * (root_mean_square(effects) > 0)
        units[: gain_terms.shape[1]] = np.minimum(units[: gain_terms.shape[1]], _MAX_GAIN_STEP)
        standardised = effects * units / (excursions[actuator] or 1)
        eigenvalues, eigenvectors = np.linalg.eigh(standardised.T @ standardised / len(effects))
        whitened = eigenvectors / np.sqrt(np.maximum(eigenvalues, 0) + _RIDGE)
        result.append(whitened.T[::-1][:count] * units)
    return np.array(result)


def moved(law: LinearLaw, along: Directions, point: Any) -> LinearLaw:
    """The law at a `point` of the search, which has a coordinate for each direction of each actuator."""
    xp = point.__array_namespace__()
    steps = xp.einsum("ad,adt->ta", point.reshape(along.shape[:2]), along)
    log_gain, schedule, integral, on_changes, on_moves, start = xp.split(steps, np.cumsum(_term_counts(law))[:-1])
    lag_windows = windows(law.lags, _WINDOW_GROWTH)

    def on_each_lag(on_windows: Any) -> Any:
        return xp.tensordot(lag_windows, on_windows.reshape(lag_windows.shape[1], -1, law.actuators), 1)

    gain = xp.exp(log_gain)
    start_inputs = _start_inputs(law)
    return dataclasses.replace(
        law,
        integral=gain * (law.integral + integral),
        change_weights=gain * (law.change_weights + on_each_lag(on_changes)),
        move_weights=law.move_weights + on_each_lag(on_moves),
        schedule=law.schedule + schedule,
        start_position=Affine(
            law.start_position.weight + start_inputs.weight @ start, law.start_position.bias + start_inputs.bias @ start
        ),
    )


def _start_inputs(law: LinearLaw) -> Affine:
    """Gives the constant 1, and the standardised set-points and errors, from an observation."""
    xp = law.integral.__array_namespace__()
    signals = law.signals
    scales = law.operating_range.weight[law.actuators :]
    shifts = law.operating_range.bias[law.actuators :]
    weight = xp.hstack([law.set_points(signals.weight), law.errors(signals.weight)]) * scales
    bias = xp.append(law.set_points(signals.bias), law.errors(signals.bias)) * scales + shifts
    return Affine(xp.column_stack([np.zeros(len(weight)), weight]), xp.append(1, bias))
