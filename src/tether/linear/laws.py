"""What follows from a linear law's weights alone: its stability, its response to noise, and its actions on a record."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tether.compiling import Compiled, host_device
from tether.linear.recording import Recording
from tether.policy.linear_law import LinearLaw
from tether.policy.pipeline import ControlStep
from tether.spaces import Observation

# A law's response to noise is averaged over this many frequencies for each of its lags.
_FREQUENCIES_PER_LAG = 8
# Chatter of 0.02% of an actuator's range, which is 2 in raw units, is allowed to any law.
NEGLIGIBLE_CHATTER = 4e-4
_CAUTIOUS_GAIN = 0.7


def as_float32(law: LinearLaw) -> LinearLaw:
    return jax.tree.map(lambda array: np.asarray(array, np.float32), law)


def with_lags(law: LinearLaw, lags: int) -> LinearLaw:
    """The law with this many lags. Weights are padded with zeros, or cut off."""

    def resized(weights: np.ndarray) -> np.ndarray:
        return np.pad(weights[:lags], [(0, max(lags - len(weights), 0)), (0, 0), (0, 0)])

    return dataclasses.replace(law, change_weights=resized(law.change_weights), move_weights=resized(law.move_weights))


def used_lags(law: LinearLaw) -> int:
    is_used = law.change_weights.any((1, 2)) | law.move_weights.any((1, 2))
    return 1 + int(np.flatnonzero(is_used).max(initial=0))


def with_integral_action(law: LinearLaw, longest_time: float) -> LinearLaw:
    """The law with an integral time of at most this many steps, in each loop that has a proportional term."""
    proportional = -law.change_weights[:, : law.loops].sum(0)
    is_too_slow = np.linalg.norm(law.integral, axis=1) < np.linalg.norm(proportional, axis=1) / longest_time
    return dataclasses.replace(law, integral=np.where(is_too_slow[:, None], proportional / longest_time, law.integral))


def more_cautious(law: LinearLaw, proven: LinearLaw | None) -> LinearLaw:
    """The law halfway to a `proven` one, such as the copy of the user's controller, or else with a lower gain."""
    if proven:
        halfway = jax.tree.map(lambda first, second: (first + second) / 2, law, proven)
        if moves_die_out(halfway):
            return halfway
    return dataclasses.replace(
        law, integral=_CAUTIOUS_GAIN * law.integral, change_weights=_CAUTIOUS_GAIN * law.change_weights
    )


def moves_die_out(law: LinearLaw) -> bool:
    """Whether the law's feedback from its own earlier moves is stable. If not, an error need not move the actuator."""
    if np.abs(law.move_weights).sum((0, 1)).max() < 1:
        return True
    weights = law.move_weights[: used_lags(law)].reshape(-1, law.actuators)
    companion = np.eye(len(weights), k=law.actuators)
    companion[:, : law.actuators] = weights
    return bool(np.abs(np.linalg.eigvals(companion)).max() < 1)


def chatter(law: LinearLaw, noise: np.ndarray) -> Any:
    """The standard deviation of a move at steady state, summed over the actuators, for signals with this white noise.

    The plant's response to such fast moves is small, and is left out. The law's arrays may be NumPy's or JAX's.
    """
    xp = law.integral.__array_namespace__()
    count = _FREQUENCIES_PER_LAG * max(law.lags, 4)
    # This is the delay of one step at each frequency, and `powers` has the delay of each lag.
    delay = np.exp(-1j * np.pi * (np.arange(count) + 0.5) / count)[:, None, None]
    powers = delay[..., 0] ** np.arange(law.lags)
    from_changes = (1 - delay) * xp.tensordot(powers, law.change_weights, 1)
    from_errors = law.errors(np.eye(len(noise))) @ law.integral
    feedback = np.eye(law.actuators) - delay * xp.tensordot(powers, law.move_weights, 1)
    responses = (from_changes + from_errors) @ xp.linalg.inv(feedback) * noise[:, None]
    # The small number keeps the gradient finite where there is no noise.
    deviations = xp.sqrt((responses.real**2 + responses.imag**2).mean(0).sum(0) + 1e-30)
    # At steady state the errors are small, but the levels may be anywhere in their range.
    level_weights = xp.abs(law.schedule[: -law.loops])
    return (deviations * xp.exp(level_weights.sum(0) / 2)).sum()


class Replayer:
    """Gives the actions that laws of one shape would take on the observations of a recording."""

    def __init__(self, recording: Recording) -> None:
        self._observed = recording.observed.astype(np.float32)
        self._starts = recording.starts
        self._replay = Compiled(_replay)

    def __call__(self, law: LinearLaw) -> np.ndarray:
        with jax.default_device(host_device()):
            return np.asarray(self._replay(as_float32(law), self._observed, self._starts), float)


def _replay(law: LinearLaw, observed: Array, starts: Array) -> Array:
    def advance(memory: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        vector, starts_episode = row
        observation = law.entries.observation(vector)
        step, memory = law(ControlStep(observation, Observation(())), jnp.where(starts_episode, 0, memory))
        step = step._replace(applied_action=step.base_action)
        return law.record(step, memory), jnp.clip(step.applied_action, -1, 1)

    _, actions = jax.lax.scan(advance, jnp.zeros(law.memory_size), (observed, starts))
    return actions
