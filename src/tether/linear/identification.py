"""Fits a linear model of the plant to a recording in which the actuators were moved at random.

The model predicts the next change of each output from the latest changes and moves (an ARIX model, as in generalised
predictive control; Clarke et al. 1987). Working with changes removes the operating point and any constant load.
The outputs are the law's measurements, and then its further signals.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from tether.linear.copying import operating_points
from tether.linear.recording import Recording, flat, windows
from tether.linear.regression import robust_fit, root_mean_square, sizes
from tether.policy.linear_law import Affine, LinearLaw

# The outputs' own changes are used up to this lag, in windows that grow by this factor.
_MAX_OUTPUT_LAGS = 32
_WINDOW_GROWTH = 1.3
# Noise of this share of an output's usual change is added to it. A model of a simulator without noise would otherwise
# rest on differences that are far too fine for a controller to rely on.
_ADDED_NOISE = 0.02
# A weight is significant if it is this many times the median weight, most of which are only noise.
_SIGNIFICANT_MEDIANS = 5
# A response has arrived once this share of the squares of its significant weights has.
_ARRIVED_SHARE = 0.9
# A pair of an actuator and a measurement is ignored if its largest weight is under this share of the measurement's.
_MINOR_SHARE = 0.2
_MIN_LAGS = 8
# The gains and the other weights are fitted in turn, this many times.
_GAIN_FITS = 3
_MAX_LOG_GAIN = 1.0
# The penalty on the squared weights of the gains, against the share of the changes' variance that is unexplained.
_GAIN_RIDGE = 1e-3


class Model(NamedTuple):
    """next change = sum of changes[lag] @ on_changes[lag] + sum of moves[lag] @ on_moves[lag], where lag 0 is now.

    Each move is first multiplied by its actuator's gain, which is `exp(law.operating_point(...) @ log_gains)`.
    """

    on_changes: Float[np.ndarray, "lag output output"]
    on_moves: Float[np.ndarray, "lag actuator output"]
    log_gains: Float[np.ndarray, "term actuator"]

    def step_response(self, steps: int) -> Float[np.ndarray, "step actuator output"]:
        """How far each output has moved, after each actuator alone has moved by 1."""
        changes = np.zeros((steps, *self.on_moves.shape[1:]))
        changes[: len(self.on_moves)] = self.on_moves[:steps]
        for step in range(1, steps):
            earlier = changes[step - 1 :: -1][: len(self.on_changes)]
            changes[step] += np.einsum("lai,lio->ao", earlier, self.on_changes[: len(earlier)])
        return changes.cumsum(0)

    def response_steps(self, loops: int) -> int:
        """After how many steps most of a move's direct effect on the measurements has arrived."""
        weights = np.abs(self.on_moves[..., :loops])
        significant = np.where(weights > _SIGNIFICANT_MEDIANS * np.median(weights, 0), weights, 0)
        matters = significant.max(0) > _MINOR_SHARE * significant.max((0, 1))
        arrived = (significant**2).cumsum(0)
        lags = (arrived >= _ARRIVED_SHARE * arrived[-1]).argmax(0)
        return 1 + int(lags[matters].max(initial=0))


def lags_for(response_steps: int) -> int:
    """How far back a controller should remember, to cover a plant's response with some room to spare."""
    return max(math.ceil(1.5 * response_steps) + 2, _MIN_LAGS)


def output_indices(law: LinearLaw) -> np.ndarray:
    """The law's signals that the plant gives, which are all but the set-points."""
    return np.delete(np.arange(len(law.signals.bias)), np.s_[law.loops : 2 * law.loops])


def identify(recording: Recording, law: LinearLaw, lags: int) -> Model:
    """Fit a model with this many lags of the moves. Its gains vary only if the law has an operating range."""
    regression = _Regression.of(recording, law, lags)
    outputs = regression.next_changes.shape[1]
    terms = operating_points(recording, law)[regression.rows]
    # The plant's gain depends on the levels, and not on the errors.
    terms[:, -law.loops :] = 0
    log_gains = np.zeros(law.schedule.shape)
    for fits_left in reversed(range(_GAIN_FITS if terms.any() else 1)):
        gained_moves = regression.moves * np.exp(terms @ log_gains)[:, None]
        inputs = np.hstack([regression.changes, flat(gained_moves)])
        weights = np.column_stack([robust_fit(inputs, target) for target in regression.next_changes.T])
        on_windows, on_moves = np.split(weights, [regression.changes.shape[1]])
        on_moves = on_moves.reshape(lags, law.actuators, outputs)
        if fits_left:
            effects = np.einsum("rla,lao->roa", gained_moves, on_moves)
            residuals = regression.next_changes - inputs @ weights
            step = _gain_step(terms, effects[:, : law.loops], residuals[:, : law.loops])
            log_gains = np.clip(log_gains + step, -_MAX_LOG_GAIN, _MAX_LOG_GAIN)
    on_changes = np.tensordot(regression.windows, on_windows.reshape(-1, outputs, outputs), 1)
    return Model(on_changes=on_changes, on_moves=on_moves, log_gains=log_gains)


def _gain_step(
    terms: Float[np.ndarray, "row term"],
    effects: Float[np.ndarray, "row output actuator"],
    residuals: Float[np.ndarray, "row output"],
) -> Float[np.ndarray, "term actuator"]:
    """One Gauss-Newton step on the gains' weights. `effects` is each actuator's part of the predicted changes."""
    output_sizes = sizes(effects.sum(2) + residuals)
    sensitivities = np.einsum("rt,roa->rota", terms, effects / output_sizes[:, None]).reshape(residuals.size, -1)
    normal_matrix = sensitivities.T @ sensitivities + _GAIN_RIDGE * residuals.size * np.eye(sensitivities.shape[1])
    step = np.linalg.solve(normal_matrix, sensitivities.T @ (residuals / output_sizes).ravel())
    return step.reshape(terms.shape[1], -1)


def resting_position(recording: Recording, law: LinearLaw, lags: int) -> Affine:
    """The function that gives the positions at which the actuators would hold the measurements where they are.

    The levels are added to the model's inputs. At rest nothing changes, so the terms on the levels must sum to zero.
    """
    regression = _Regression.of(recording, law, lags)
    measurements = Affine(law.signals.weight[:, : law.loops], law.signals.bias[: law.loops])
    levels = np.hstack([measurements(recording.observed), recording.action])[regression.rows]
    centre = levels.mean(0)
    inputs = np.column_stack([levels - centre, np.ones(len(levels)), regression.changes, flat(regression.moves)])
    targets = regression.next_changes[:, : law.loops] / sizes(regression.next_changes[:, : law.loops])
    weights = np.column_stack([robust_fit(inputs, target) for target in targets.T])
    on_measurements, on_positions, constant = np.split(weights[: len(centre) + 1], [law.loops, len(centre)])

    inverse = np.linalg.pinv(on_positions, rcond=1e-3)
    slopes = -on_measurements @ inverse
    bias = centre[law.loops :] + (measurements.bias - centre[: law.loops]) @ slopes - constant[0] @ inverse
    return Affine(measurements.weight @ slopes, bias)


class _Regression(NamedTuple):
    rows: np.ndarray  # the steps that another follows in the same episode
    windows: np.ndarray
    changes: Float[np.ndarray, "row input"]  # summed over the windows
    moves: Float[np.ndarray, "row lag actuator"]
    next_changes: np.ndarray

    @staticmethod
    def of(recording: Recording, law: LinearLaw, lags: int) -> "_Regression":
        outputs = law.signals(recording.observed)[:, output_indices(law)]
        noise_size = _ADDED_NOISE * root_mean_square(recording.changes(outputs))
        changes = recording.changes(outputs + noise_size * np.random.default_rng(0).standard_normal(outputs.shape))
        output_windows = windows(min(lags, _MAX_OUTPUT_LAGS), _WINDOW_GROWTH)
        summed_changes = output_windows.T @ recording.lagged(changes, range(len(output_windows)))
        moves = recording.lagged(recording.moves, range(lags))
        rows = np.flatnonzero(~recording.starts[1:])
        return _Regression(rows, output_windows, flat(summed_changes)[rows], moves[rows], changes[rows + 1])
