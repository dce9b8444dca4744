"""Copies a controller, the teacher, as a linear law, by least squares on the moves that it made.

A PID controller is copied almost exactly. Its actions may follow from its observations in several ways, because the
plant ties the two together as well. So this fits laws of several lengths, and keeps the simplest that does the job.
"""

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np

from tether.linear.laws import Replayer, moves_die_out, with_lags
from tether.linear.recording import Recording, flat
from tether.linear.regression import robust_fit, root_mean_square, sizes
from tether.policy.linear_law import Affine, LinearLaw

# The numbers of lags of the signals and of the moves, from the simplest law to the richest. One pair is a PI loop,
# a filtered derivative takes a few of each or many of the signals, and a Smith predictor takes many of the moves.
_ORDERS = ((1, 0), (2, 0), (2, 1), (3, 2), (4, 3), (8, 0), (16, 0), (32, 0), (4, 16), (4, 32), (4, 64))
# A richer law is preferred only if the error of the simpler one is this many times as large,
_WORTHWHILE_RATIO = 1.5
# and is more than this, which rounding can cause.
_NEGLIGIBLE_ERROR = 1e-3
# A copy with this error explains 99.96% of the variance.
_SMALL_ERROR = 0.02
# Errors in the moves are summed over about this many steps, since it is the position that the plant responds to.
_ERROR_STEPS = 10
_SCHEDULE_FITS = 4
_MAX_SCHEDULE_WEIGHT = 1.0
# An action counts as being at a bound beyond this.
_SATURATED = 1 - 1e-6
# A teacher starts from the observed position if it is this near to it, in raw units, on average.
_SAME_POSITION = 1e-3


class Copy(NamedTuple):
    law: LinearLaw
    error: float  # the root mean square of the error in its recent moves, as a share of that of the teacher's
    starts_at_position: bool = False  # whether it starts from the position that it was given

    @property
    def explained(self) -> float:
        """The share of the variance in the teacher's recent moves that the copy reproduces."""
        return max(1 - self.error**2, 0.0)


def copy_teacher(recording: Recording, blank: LinearLaw, position: Affine | None, is_position_fixed: bool) -> Copy:
    """Fit the weights of `blank`, which has its signals and its operating range already.

    `position` gives the actuators' positions, if they are known. Unless it `is_position_fixed`, a teacher that starts
    from somewhere else is followed in that too.
    """
    replay = Replayer(recording)
    teacher_size = root_mean_square(recording.recent_sums(recording.moves, _ERROR_STEPS).ravel())

    def copies_of(signal_lags: int, move_lags: int, start_kick: float, scheduled: bool) -> list[Copy]:
        law = dataclasses.replace(blank, start_kick=np.full(blank.loops, start_kick))
        law = _fit_weights(recording, law, signal_lags, move_lags, scheduled)
        if not moves_die_out(law):
            return []
        start = position if position and is_position_fixed else _fit_start(recording, law, position)
        copies = []
        for carry in (0.0, 1.0):
            law = dataclasses.replace(law, start_position=start, carry=np.full(law.actuators, carry))
            move_errors = recording.changes(replay(law) - recording.action)
            error = root_mean_square(recording.recent_sums(move_errors, _ERROR_STEPS).ravel()) / (teacher_size or 1)
            copies.append(Copy(law, float(error), starts_at_position=start is position))
        return copies

    orders = dict.fromkeys((min(signals, blank.lags), min(moves, blank.lags)) for signals, moves in _ORDERS)
    copies: list[Copy] = []
    for scheduled, (signal_lags, move_lags) in itertools.product((False, True), orders):
        for start_kick in (0.0, 1.0):
            copies += copies_of(signal_lags, move_lags, start_kick, scheduled)
        if min(copy.error for copy in copies) < _NEGLIGIBLE_ERROR:
            break
    good_enough = max(_WORTHWHILE_RATIO * min(copy.error for copy in copies), _NEGLIGIBLE_ERROR)
    # A copy that starts from the known position is bumpless anywhere, so it is preferred unless it is clearly worse.
    bumpless = [copy for copy in copies if copy.starts_at_position]
    least_error = min((copy.error for copy in bumpless), default=np.inf)
    if least_error <= max(good_enough, _SMALL_ERROR):
        copies = bumpless
        good_enough = max(good_enough, least_error)
    return next(copy for copy in copies if copy.error <= good_enough)


def integrated_errors(recording: Recording, entries: list[int]) -> Affine:
    """For a run without `track`: what the teacher integrates, as a measurement and a set-point of 0 for each actuator.

    That is the part of its move which depends on the level of these entries of the observation, and not on changes.
    """
    observed = recording.observed[:, entries]
    levels = np.column_stack([observed - observed.mean(0), np.ones(len(observed))])
    lags = min(4, recording.longest_episode)
    changes = flat(recording.lagged(recording.changes(observed), range(lags)))
    moves = recording.moves
    inputs = np.hstack([levels, changes, flat(recording.lagged(moves, range(1, lags)))])
    has_all_lags = recording.lagged(np.ones((len(moves), 1)), range(lags, lags + 1))[:, 0, 0] > 0

    actuators = moves.shape[1]
    weight = np.zeros((recording.observed.shape[1], 2 * actuators))
    bias = np.zeros(2 * actuators)
    for actuator in range(actuators):
        rows = _is_free(recording, actuator) & has_all_lags
        level_weights = robust_fit(inputs[rows], moves[rows, actuator])[: levels.shape[1]]
        # With the largest weight as its unit, the error is in the units of the measurement.
        size = np.abs(level_weights[:-1]).max(initial=0)
        integral_size = root_mean_square(levels @ level_weights)
        if size and integral_size > _NEGLIGIBLE_ERROR * root_mean_square(moves[:, actuator]):
            weight[entries, actuator] = -level_weights[:-1] / size
            bias[actuator] = -(level_weights[-1] - observed.mean(0) @ level_weights[:-1]) / size
    return Affine(weight, bias)


def signal_changes(recording: Recording, law: LinearLaw) -> np.ndarray:
    """The change of each of the law's signals at each step, as the law computes it."""
    signals = law.signals(recording.observed)
    changes = recording.changes(signals)
    changes[recording.starts, law.loops : 2 * law.loops] = law.start_kick * law.errors(signals[recording.starts])
    return changes


def feedback_moves(recording: Recording, law: LinearLaw) -> tuple[np.ndarray, np.ndarray]:
    """The integral term and the sum of the terms on the changes, at each step and before the scheduled gain."""
    changes = recording.lagged(signal_changes(recording, law), range(law.lags))
    errors = law.errors(law.signals(recording.observed))
    return errors @ law.integral, np.tensordot(changes, law.change_weights, 2)


def operating_points(recording: Recording, law: LinearLaw) -> np.ndarray:
    return law.operating_point(recording.action - recording.moves, law.signals(recording.observed))


def _is_free(recording: Recording, actuator: int) -> np.ndarray:
    """The steps whose move is known, and neither began nor ended at a bound."""
    is_inside = np.abs(recording.action[:, actuator]) < _SATURATED
    return is_inside & np.roll(is_inside, 1) & ~recording.starts


def _fit_weights(recording: Recording, law: LinearLaw, signal_lags: int, move_lags: int, scheduled: bool) -> LinearLaw:
    """Fit the moves. With a gain schedule, that and the weights are fitted in turn."""
    loops = law.loops
    # The regression takes the errors in place of the measurements. If a set-point never changed in the recording, its
    # own weights then stay 0, and the law answers a change of it as it would answer any other error.
    basis = np.eye(law.change_weights.shape[1])
    basis[loops : 2 * loops, :loops] = -np.eye(loops)
    changes = flat(recording.lagged(signal_changes(recording, law) @ basis, range(signal_lags)))
    feedback = np.hstack([law.errors(law.signals(recording.observed)), changes])
    moves = recording.moves
    earlier_moves = flat(recording.lagged(moves, range(1, 1 + move_lags)))
    terms = operating_points(recording, law)

    all_weights = []
    schedule = np.zeros(law.schedule.shape)
    for actuator in range(law.actuators):
        rows = _is_free(recording, actuator)
        for fits_left in reversed(range(_SCHEDULE_FITS if scheduled else 1)):
            gained = feedback * np.exp(terms @ schedule[:, [actuator]])
            inputs = np.hstack([gained, earlier_moves])
            weights = robust_fit(inputs[rows], moves[rows, actuator])
            if fits_left:
                sensitivity = terms * (gained @ weights[: gained.shape[1]])[:, None]
                residual = moves[:, actuator] - inputs @ weights
                step = robust_fit(np.hstack([sensitivity, inputs])[rows], residual[rows])[: terms.shape[1]]
                schedule[:, actuator] = np.clip(
                    schedule[:, actuator] + step, -_MAX_SCHEDULE_WEIGHT, _MAX_SCHEDULE_WEIGHT
                )
        all_weights.append(weights)

    integral, on_changes, on_moves = np.split(np.transpose(all_weights), [loops, feedback.shape[1]])
    fitted = dataclasses.replace(
        law,
        integral=integral,
        change_weights=basis @ on_changes.reshape(signal_lags, len(basis), law.actuators),
        move_weights=on_moves.reshape(move_lags, law.actuators, law.actuators),
        schedule=schedule,
    )
    return with_lags(fitted, law.lags)


def _fit_start(recording: Recording, law: LinearLaw, position: Affine | None) -> Affine:
    """Find where the teacher starts: at the known `position`, or else at the simplest function of its observation."""
    first_observed = recording.observed[recording.starts]
    implied = _implied_starts(recording, law)
    if position and np.abs(np.clip(position(first_observed), -1, 1) - implied).mean() < _SAME_POSITION:
        return position

    signals = law.signals
    errors = Affine(law.errors(signals.weight), law.errors(signals.bias))
    entries = Affine(np.eye(len(signals.weight)), np.zeros(len(signals.weight)))
    tracked = Affine(signals.weight[:, : 2 * law.loops], signals.bias[: 2 * law.loops])
    nothing = Affine(signals.weight[:, :0], signals.bias[:0])
    candidates = [nothing, *([position] if position else []), errors, tracked, entries]
    fits = [_fit_line(inputs, first_observed, implied) for inputs in candidates]
    good_enough = max(_WORTHWHILE_RATIO * min(error for _, error in fits), _SAME_POSITION / 10)
    return next(line for line, error in fits if error <= good_enough)


def _implied_starts(recording: Recording, law: LinearLaw) -> np.ndarray:
    """For each episode, the position from which the law reaches the teacher's first unsaturated action."""
    gain = np.exp(operating_points(recording, law) @ law.schedule)
    integral_terms, change_terms = (gain * terms for terms in feedback_moves(recording, law))
    implied = []
    for rows in recording.episodes:
        first_inside = (np.abs(recording.action[rows]) < _SATURATED).argmax(0)
        # While the actuator is at a bound, the integral is held.
        starts = recording.action[rows] - integral_terms[rows] - change_terms[rows].cumsum(0)
        implied.append(starts[first_inside, np.arange(law.actuators)])
    return np.array(implied)


def _fit_line(inputs: Affine, observed: np.ndarray, target: np.ndarray) -> tuple[Affine, float]:
    """Regress on `inputs(observed)`. Return a function of the observation, and its leave-one-out error."""
    values = inputs(observed)
    centre = values.mean(0)
    spread = sizes(values - centre)
    design = np.column_stack([(values - centre) / spread, np.ones(len(values))])
    inverse = np.linalg.pinv(design, rcond=1e-4)
    weights = inverse @ target
    leverage = np.einsum("ij,ji->i", design, inverse)
    if leverage.max() < 0.99:
        error = float(np.abs((target - design @ weights) / (1 - leverage[:, None])).mean())
    else:
        # Some episode decides a weight by itself, so the fit cannot be tested.
        error = np.inf
    slopes = weights[:-1] / spread[:, None]
    return Affine(inputs.weight @ slopes, (inputs.bias - centre) @ slopes + weights[-1]), error
