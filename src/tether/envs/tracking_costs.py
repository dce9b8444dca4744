"""The costs that `track` defines: overshoot, settling time, offset and travel. See docs/set-points.md.

An episode is divided into responses. One starts at the first step, and another whenever a set-point begins to change.
Each cost is the worst over the responses and over the loops, except travel, which is summed over the actuators.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tether.spaces import Entries

TRACKED_NAMES = ("overshoot", "settling_time", "offset", "travel")
# These are known only when the episode ends, and are 0 until then.
EPISODE_NAMES = ("settling_time", "offset")
# A response has settled once its error stays within this share of the episode's largest error.
_SETTLING_BAND = 0.05
# The size of the error is first taken as its median over this many steps, so that a noisy sample is not an excursion.
_MEDIAN_STEPS = 5
# The offset is the mean error over this share of a response, at its end.
_OFFSET_SHARE = 0.1


class Tracking(NamedTuple):
    """`entries @ weights + biases` gives the measurements, and then their set-points."""

    entries: Entries
    weights: np.ndarray
    biases: np.ndarray
    time_step: float = 1  # a settling time is counted in steps unless the environment declares this

    def measure(self, observation: Any) -> tuple[np.ndarray, np.ndarray]:
        """The measurements and the set-points in an observation, as the environment gave it."""
        vector = np.concatenate([leaf.pick(observation).ravel() for leaf in self.entries.leaves])
        # An entry that is not tracked may be NaN in a terminal observation.
        signals = np.where(self.weights.any(1), vector, 0) @ self.weights + self.biases
        loops = len(signals) // 2
        return signals[:loops], signals[loops:]


class Responses:
    """Follows one episode, from its first observation. Only the costs in `EPISODE_NAMES` need all its errors kept."""

    def __init__(self, tracking: Tracking, observation: Any, keeps_errors: bool) -> None:
        self._keeps_errors = keeps_errors
        self._tracking = tracking
        self._measured, self._set_points = tracking.measure(observation)
        self._errors = [self._set_points - self._measured]
        self._begins = [np.ones(len(self._measured), bool)]  # for each step and loop, whether a response begins
        self._is_changing = np.zeros(len(self._measured), bool)
        self._origins = self._measured  # the measurements when the responses began
        self._directions = np.sign(self._errors[0])
        self._largest_overshoot = 0.0
        self.overshoot_gain = 0.0  # how much the last step raised the largest overshoot so far

    @property
    def time_after_end(self) -> float:
        """A time that is one step longer than the episode so far."""
        return len(self._errors) * self._tracking.time_step

    def costs_after(self, step: Any) -> dict[str, float]:
        """The costs of the next step, which is a `costs.Step`. A response that never settles takes infinitely long."""
        is_last = step.terminated or step.truncated
        measured, set_points = self._tracking.measure(step.next_obs)
        # The measurement answers to the set-point under which the action was chosen.
        excursion = ((measured - self._set_points) * self._directions).max()
        overshoot = float(np.maximum(excursion, 0))
        self.overshoot_gain = float(np.maximum(overshoot - self._largest_overshoot, 0))
        self._largest_overshoot = max(self._largest_overshoot, overshoot)
        # No action is ever chosen under the set-point of the last observation.
        self._advance(measured, self._set_points if is_last else set_points)

        costs = {"overshoot": overshoot, "travel": _travel(step.action, step.previous_action)}
        return costs | (self._episode_costs() if is_last else dict.fromkeys(EPISODE_NAMES, 0.0))

    def _advance(self, measured: np.ndarray, set_points: np.ndarray) -> None:
        changes = set_points != self._set_points
        begins = changes & ~self._is_changing
        self._origins = np.where(begins, measured, self._origins)
        self._directions = np.where(changes, np.sign(set_points - self._origins), self._directions)
        self._is_changing = changes
        self._set_points = set_points
        if self._keeps_errors:
            self._errors.append(set_points - measured)
            self._begins.append(begins)

    def _episode_costs(self) -> dict[str, float]:
        settling_times = []
        offsets = []
        for errors, begins in zip(np.transpose(self._errors), np.transpose(self._begins), strict=True):
            band = _SETTLING_BAND * np.abs(errors).max()
            for response in np.split(errors, np.flatnonzero(begins)[1:]):
                settling_times.append(_settling_time(response, band))
                last_steps = max(1, round(_OFFSET_SHARE * len(response)))
                offsets.append(abs(response[-last_steps:].mean()))
        settling_time = float(np.max(settling_times)) * self._tracking.time_step
        return {"settling_time": settling_time, "offset": float(np.max(offsets))}


def _settling_time(errors: np.ndarray, band: float) -> float:
    """The number of steps before the error stays inside the band."""
    # The first error is repeated, so that a step which lasts only briefly is still seen.
    half = _MEDIAN_STEPS // 2
    padded = np.pad(np.pad(np.abs(errors), (half, 0), "edge"), (0, half), "symmetric")
    is_outside = ~(np.median(sliding_window_view(padded, _MEDIAN_STEPS), axis=1) <= band)
    if is_outside[-1]:
        return np.inf
    return 1 + np.flatnonzero(is_outside).max(initial=-1)


def _travel(action: Any, previous: Any) -> float:
    if isinstance(action, Mapping):
        return sum(_travel(action[key], previous[key]) for key in action)
    if isinstance(action, tuple):
        return sum(map(_travel, action, previous))
    return float(np.abs(np.subtract(action, previous, dtype=float)).sum())
