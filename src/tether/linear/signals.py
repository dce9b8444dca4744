"""Finds what the entries of an observation are: an actuator's position, a repeat of the others, or news."""

import dataclasses

import numpy as np

from tether.linear.recording import Recording, flat
from tether.linear.regression import root_mean_square, sizes, unexplained_share
from tether.policy.linear_law import Affine, LinearLaw

# An entry is an actuator's position if the actuator's moves leave no more than this share of its changes unexplained.
_POSITION_TOLERANCE = 0.1
# An entry adds nothing if the other signals leave no more than this share of its changes unexplained.
_REPEAT_TOLERANCE = 0.01
# An observation may hold a few earlier actions. The law remembers those by itself.
_REPEATED_MOVES = 8


def observed_positions(recording: Recording, tracked: Affine) -> Affine | None:
    """The function that gives the actuators' positions from the observation, or None unless it shows all of them.

    The entries that `tracked` reads are measurements and set-points, however closely they follow an actuator.
    """
    is_untracked = ~tracked.weight.any(1)
    # The observation of a step shows the action of the step before, and its change shows that step's move.
    rows = np.flatnonzero(~recording.starts[1:] & ~recording.starts[:-1]) + 1
    changes = recording.changes(recording.observed)[rows]
    moves = recording.moves[rows - 1]
    weight = np.zeros((recording.observed.shape[1], moves.shape[1]))
    bias = np.zeros(moves.shape[1])
    for actuator, move in enumerate(moves.T):
        shares = {entry: unexplained_share(changes[:, [entry]], move) for entry in np.flatnonzero(is_untracked)}
        entry = min(shares, key=shares.__getitem__, default=None)
        if entry is None or not move.any() or shares[entry] > _POSITION_TOLERANCE:
            return None
        line = np.polyfit(recording.observed[rows, entry], recording.action[rows - 1, actuator], 1)
        weight[entry, actuator], bias[actuator] = line
    return Affine(weight, bias)


def informative_entries(recording: Recording, known_signals: np.ndarray, limit: int) -> list[int]:
    """Up to `limit` entries whose changes do not follow from those of the `known_signals`, the moves or a clock."""
    rows = ~recording.starts
    moves = flat(recording.lagged(recording.moves, range(1, 1 + _REPEATED_MOVES)))
    known = np.hstack([recording.changes(known_signals), moves, np.ones((len(rows), 1))])
    # The first move of an episode is not recorded, so the step after it cannot be explained.
    rows[1:] &= ~recording.starts[:-1]
    chosen: list[int] = []
    for entry, change in enumerate(recording.changes(recording.observed).T):
        if len(chosen) < limit and unexplained_share(known[rows], change[rows]) > _REPEAT_TOLERANCE:
            chosen.append(entry)
            known = np.column_stack([known, change])
    return chosen


def episode_constants(recording: Recording) -> list[int]:
    """The entries that differ only between episodes, as a set-point may."""
    never_changes = ~recording.changes(recording.observed).any(0)
    return np.flatnonzero(never_changes & (np.ptp(recording.observed, axis=0) > 0)).tolist()


def measurement_noise(recording: Recording, signals: np.ndarray) -> np.ndarray:
    """The standard deviation of each signal's white noise.

    A third difference leaves little of a smooth response, and multiplies the variance of white noise by 20.
    Its upper quartile, 1.15 standard deviations, is untouched by a few steps, and is not 0 for a quantised sensor.
    """
    differences = np.concatenate([np.diff(signals[rows], 3, axis=0) for rows in recording.episodes])
    if not len(differences):
        return np.zeros(signals.shape[1])
    return np.quantile(np.abs(differences), 0.75, axis=0) / (1.15 * np.sqrt(20))


def with_operating_range(law: LinearLaw, recording: Recording) -> LinearLaw:
    """The law with the scales of its gain schedule, and of the network's correction, taken from a recording."""
    signals = law.signals(recording.observed)
    levels = np.hstack([recording.action, law.set_points(signals)])
    spreads = levels.std(0)
    # A level that never varied gets no weight. The margin allows for the rounding of its mean.
    level_weights = np.where(spreads > 1e-6 * sizes(levels), 1 / sizes(levels - levels.mean(0)), 0)
    operating_range = Affine(
        weight=np.append(level_weights, 1 / sizes(law.errors(signals))),
        bias=np.append(-level_weights * levels.mean(0), np.zeros(law.loops)),
    )
    correction_size = 2 * usual_excursion(recording, law.lags)
    return dataclasses.replace(law, operating_range=operating_range, correction_size=correction_size)


def usual_excursion(recording: Recording, steps: float) -> np.ndarray:
    """The root mean square of how far each actuator has lately moved, over about this many steps."""
    return root_mean_square(recording.recent_sums(recording.moves, steps))
