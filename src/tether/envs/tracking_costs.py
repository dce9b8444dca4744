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
# Beside the costs, a step gives how much it raised the largest overshoot, and a time that is longer than the episode.
OVERSHOOT_GAIN = "overshoot gain"
TIME_AFTER_END = "time after the end"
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

    def measure(self, observation: Any, xp: Any = np) -> tuple[Any, Any]:
        """The measurements and the set-points in an observation, as the environment gave it."""
        parts = [leaf.pick(observation) for leaf in self.entries.leaves] if xp is np else [observation]
        vector = xp.concatenate([part.ravel() for part in parts])
        # An entry that is not tracked may be NaN in a terminal observation.
        signals = xp.where(self.weights.any(1), vector, 0) @ self.weights + self.biases
        loops = len(signals) // 2
        return signals[:loops], signals[loops:]


class Response(NamedTuple):
    """The response that is under way in each loop. Its methods are pure, and take `numpy` or `jax.numpy` as `xp`."""

    set_points: Any
    is_changing: Any  # whether the set-point changed at the last step
    origins: Any  # the measurements when the responses began
    directions: Any
    largest_overshoot: Any  # in the episode so far

    @staticmethod
    def first(measured: Any, set_points: Any, xp: Any) -> "Response":
        return Response(set_points, 0 * measured, measured, xp.sign(set_points - measured), xp.zeros(()))

    def overshoot(self, measured: Any, xp: Any) -> Any:
        """The measurement answers to the set-point under which the action was chosen."""
        return xp.maximum(((measured - self.set_points) * self.directions).max(), 0)

    def begins(self, set_points: Any) -> Any:
        return (set_points != self.set_points) & (self.is_changing == 0)

    def after(self, measured: Any, set_points: Any, xp: Any) -> "Response":
        changes = set_points != self.set_points
        origins = xp.where(self.begins(set_points), measured, self.origins)
        return Response(
            set_points=set_points,
            is_changing=changes.astype(float),
            origins=origins,
            directions=xp.where(changes, xp.sign(set_points - origins), self.directions),
            largest_overshoot=xp.maximum(self.largest_overshoot, self.overshoot(measured, xp)),
        )


class Responses:
    """Follows one episode, from its first observation. Only the costs in `EPISODE_NAMES` need all its errors kept."""

    def __init__(self, tracking: Tracking, observation: Any, keeps_errors: bool) -> None:
        self._keeps_errors = keeps_errors
        self._tracking = tracking
        measured, set_points = tracking.measure(observation)
        self._response = Response.first(measured, set_points, np)
        self._errors = [set_points - measured]
        self._begins = [np.ones(len(measured), bool)]  # for each step and loop, whether a response begins

    def costs_after(self, step: Any) -> dict[str, float]:
        """The costs of the next step, which is a `costs.Step`. A response that never settles takes infinitely long."""
        is_last = step.terminated or step.truncated
        before = self._response
        measured, set_points = self._tracking.measure(step.next_obs)
        if is_last:
            # No action is ever chosen under the set-point of the last observation.
            set_points = before.set_points
        self._response = before.after(measured, set_points, np)
        if self._keeps_errors:
            self._errors.append(set_points - measured)
            self._begins.append(before.begins(set_points))

        costs = {name: float(cost) for name, cost in step_costs(before, measured, step, np).items()}
        costs[TIME_AFTER_END] = len(self._errors) * self._tracking.time_step
        return costs | (self._episode_costs() if is_last else dict.fromkeys(EPISODE_NAMES, 0.0))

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


def step_costs(before: Response, measured: Any, step: Any, xp: Any) -> dict[str, Any]:
    """The costs that are known after each step."""
    overshoot = before.overshoot(measured, xp)
    return {
        "overshoot": overshoot,
        OVERSHOOT_GAIN: xp.maximum(overshoot - before.largest_overshoot, 0),
        "travel": _travel(step.action, step.previous_action, xp),
    }


def _travel(action: Any, previous: Any, xp: Any) -> Any:
    if isinstance(action, Mapping):
        return sum(_travel(action[key], previous[key], xp) for key in action)
    if isinstance(action, tuple):
        return sum(_travel(*pair, xp) for pair in zip(action, previous, strict=True))
    return xp.abs(xp.asarray(action, float) - xp.asarray(previous, float)).sum()
