"""A linear control law with integral action, as stages of the deployed controller.

The law is in velocity form, which means that it computes a move of the actuators from where they are:

    move = gain * (errors @ integral + Σ changes[lag] @ change_weights[lag]) + Σ moves[lag] @ move_weights[lag]

The changes are those of its signals: the measurements, their set-points, and any further observations.
A PID controller is such a law, and so is a Smith predictor. The gain is positive, and varies with the operating point.

When nothing changes, only the first term is left. So the actuators move for as long as there is an error.
The network adds a bounded correction to the position, which that term removes as it would any other load.

Positions and moves are raw actions, in which -1 and 1 are an actuator's bounds.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tether.errors import TetherError
from tether.policy.history import shifted
from tether.policy.pipeline import ControlStep, Memory, Stage
from tether.spaces import Actions, Entries

# The correction moves this share of the way to the network's output in each step, so that it cannot chatter.
_CORRECTION_RATE = 0.3


class Affine(NamedTuple):
    """The function `x @ weight + bias`, for NumPy and JAX arrays alike."""

    weight: Any
    bias: Any

    def __call__(self, x: Any) -> Any:
        return x @ self.weight + self.bias


class _State(NamedTuple):
    """The parts of a law's memory, in order."""

    has_started: Array  # 1 after an episode's first step
    signals: Array  # at the last step
    changes: Array  # of the signals, the newest first
    moves: Array  # the newest first
    position: Array
    excess: Array  # how far the last step would have gone beyond each actuator's bound
    correction: Array  # the part of the position that came from the network


class LinearLaw(Stage):
    """Computes the law's action. It also shows the network the errors and its own state.

    Its arrays are NumPy's while a law is fitted or searched, and JAX's while it is traced.

    Attributes:
        signals: Gives the measurements, then their set-points, and then the further signals, from the observation.
        start_position: Gives the actuators' positions before an episode's first step, from its first observation.
        start_kick: The share of an error at the first step that counts as a change of the set-point.
        carry: The share of a move beyond a bound that is remembered, while the integral term is held. A positional PID
            with conditional integration has 1, and a PID in velocity form has 0. Neither can wind up.
        schedule: The weights of `operating_point` in the logarithm of each actuator's gain.
        operating_range: Standardises the positions, the set-points and the errors, each entry by itself.
        correction_size: The largest correction that the network can make.
    """

    signals: Affine
    integral: Float[Any, "loop actuator"]
    change_weights: Float[Any, "lag signal actuator"]
    move_weights: Float[Any, "lag actuator actuator"]
    start_position: Affine
    start_kick: Float[Any, " loop"]
    carry: Float[Any, " actuator"]
    schedule: Float[Any, "term actuator"]
    operating_range: Affine
    correction_size: Float[Any, " actuator"]
    entries: Entries = eqx.field(static=True)

    @staticmethod
    def blank(entries: Entries, actions: Actions, loops: int, further_signals: int, history: int | None) -> "LinearLaw":
        """A law that holds each actuator in the middle of its range. It always sees the newest change and move."""
        if actions.choices or not actions.bounded:
            raise TetherError(
                "a linear law moves actuators that are continuous and have bounds, and this action space has others. "
                "To train a plain network, give tether.Network(linear=False) or --no-linear."
            )
        actuators = actions.size
        signals = 2 * loops + further_signals
        lags = history or 1

        def zeros(*shape: int) -> Any:
            return np.zeros(shape, np.float32)

        return LinearLaw(
            signals=Affine(zeros(entries.size, signals), zeros(signals)),
            integral=zeros(loops, actuators),
            change_weights=zeros(lags, signals, actuators),
            move_weights=zeros(lags, actuators, actuators),
            start_position=Affine(zeros(entries.size, actuators), zeros(actuators)),
            start_kick=zeros(loops),
            carry=zeros(actuators),
            schedule=zeros(actuators + 2 * loops, actuators),
            operating_range=Affine(zeros(actuators + 2 * loops), zeros(actuators + 2 * loops)),
            correction_size=zeros(actuators),
            entries=entries,
        )

    @property
    def loops(self) -> int:
        return self.integral.shape[0]

    @property
    def actuators(self) -> int:
        return self.integral.shape[1]

    @property
    def lags(self) -> int:
        return self.change_weights.shape[0]

    @property
    def added_inputs(self) -> int:
        return self.loops + 2 * self.actuators

    @property
    def memory_size(self) -> int:
        return sum(self._sizes)

    @property
    def _sizes(self) -> list[int]:
        """The length of each field of `_State`."""
        lags, signals, actuators = self.change_weights.shape
        return [1, signals, lags * signals, lags * actuators, actuators, actuators, actuators]

    def _state_in(self, memory: Memory) -> _State:
        return _State(*jnp.split(memory, np.cumsum(self._sizes)[:-1], -1))

    def errors(self, signals: Any) -> Any:
        """Each set-point minus its measurement."""
        return self.set_points(signals) - signals[..., : self.loops]

    def set_points(self, signals: Any) -> Any:
        return signals[..., self.loops : 2 * self.loops]

    def operating_point(self, position: Any, signals: Any) -> Any:
        """The terms of the gain schedule. Each is between -1 and 1, however far the plant is from where it trained."""
        xp = signals.__array_namespace__()
        values = xp.concatenate([position, self.set_points(signals), self.errors(signals)], -1)
        terms = xp.tanh(values * self.operating_range.weight + self.operating_range.bias)
        levels = terms[..., : -self.loops]
        errors = terms[..., -self.loops :]
        # A gain that depended on an error's sign would turn the measurement's noise into an offset.
        return xp.concatenate([levels, errors * errors], -1)

    def __call__(self, step: ControlStep, memory: Memory) -> tuple[ControlStep, Memory]:
        state = self._state_in(memory)
        observed = self.entries.vector(step.observation)
        signals = self.signals(observed)
        errors = self.errors(signals)

        is_first = state.has_started == 0
        position = jnp.where(is_first, jnp.clip(self.start_position(observed), -1, 1), state.position)
        first_change = jnp.concatenate([0 * errors, self.start_kick * errors, 0 * signals[..., 2 * self.loops :]], -1)
        changes = shifted(state.changes, jnp.where(is_first, first_change, signals - state.signals))

        integral_term = errors @ self.integral
        pushes_into_bound = integral_term * state.excess > 0
        integral_term = jnp.where(pushes_into_bound, (1 - self.carry) * integral_term, integral_term)
        gain = jnp.exp(self.operating_point(position, signals) @ self.schedule)
        move = gain * (integral_term + changes @ self.change_weights.reshape(-1, self.actuators))
        move += state.moves @ self.move_weights.reshape(-1, self.actuators)
        law_action = position + self.carry * state.excess + move

        fading = _CORRECTION_RATE * state.correction
        shown = jnp.concatenate([errors, move, state.correction], -1)
        step = step._replace(
            network_input=step.network_input.with_added_part(shown),
            base_action=law_action - fading,
            correction_scale=_CORRECTION_RATE * self.correction_size,
        )
        state = state._replace(
            has_started=jnp.ones_like(state.has_started),
            signals=signals,
            changes=changes,
            position=position,
            correction=state.correction - fading,
        )
        return step, jnp.concatenate(state, -1)

    def record(self, step: ControlStep, memory: Memory) -> Memory:
        state = self._state_in(memory)
        position = jnp.clip(step.applied_action, -1, 1)
        state = state._replace(
            moves=shifted(state.moves, position - state.position),
            position=position,
            excess=step.applied_action - position,
            correction=state.correction + (step.applied_action - step.base_action),
        )
        return jnp.concatenate(state, -1)

    def overridden(self, memory: Memory, applied_action: Array) -> Memory:
        """The next move starts from the fallback's position, with nothing left to catch up."""
        state = self._state_in(memory)
        newest_move = state.moves[..., : self.actuators] + applied_action - state.position
        state = state._replace(
            moves=jnp.concatenate([newest_move, state.moves[..., self.actuators :]], -1),
            position=applied_action,
            excess=jnp.zeros_like(state.excess),
            correction=jnp.zeros_like(state.correction),
        )
        return jnp.concatenate(state, -1)


class Correction(Stage):
    """Adds the network's output, which is between -1 and 1, to the law's action as a small correction."""

    def __call__(self, step: ControlStep, memory: Memory) -> tuple[ControlStep, Memory]:
        return step._replace(applied_action=step.base_action + step.correction_scale * step.applied_action), memory
