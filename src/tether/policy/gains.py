"""A linear law's gains, in the units of the plant and in the terms of a PID controller."""

from dataclasses import dataclass

import numpy as np

from tether.policy.linear_law import LinearLaw
from tether.spaces import Actions, Entries

# A coefficient under this share of a formula's largest is left out of its text.
_NEGLIGIBLE_SHARE = 1e-3


@dataclass(frozen=True, eq=False)
class Gains:
    """The gains of a policy's linear law, in the environment's units, with one step as the unit of time.

    `proportional`, `integral` and `derivative` are those of the PID controller that the law resembles when the
    measurements change slowly. Each is indexed as `[loop, actuator]`. Printing the gains shows these.

    Attributes:
        errors: Each loop's error, as a formula of the observation.
        signals: The measurements, then the set-points, and then any further observations, as formulas.
        actuators: The name of each actuator.
        error_weights: The law's exact weights on the errors, as `[loop, actuator]`.
        change_weights: Its exact weights on the signals' changes, as `[lag, signal, actuator]`, from lag 0.
        move_weights: Its exact weights on its own earlier moves, as `[lag, actuator, actuator]`, from lag 1.
        schedule_range: The least and the most by which the operating point can multiply each actuator's gains.
    """

    errors: list[str]
    signals: list[str]
    actuators: list[str]
    proportional: np.ndarray
    integral: np.ndarray
    derivative: np.ndarray
    error_weights: np.ndarray
    change_weights: np.ndarray
    move_weights: np.ndarray
    schedule_range: np.ndarray

    @staticmethod
    def of(law: LinearLaw, actions: Actions) -> "Gains":
        _, half_ranges = actions.centres_and_half_ranges
        error_weights = law.integral * half_ranges
        change_weights = law.change_weights * half_ranges
        move_weights = law.move_weights * half_ranges / half_ranges[:, None]
        integral, proportional, derivative = _pid_terms(error_weights, -change_weights[:, : law.loops], move_weights)

        # A level's term is between -1 and 1, and an error's is between 0 and 1.
        on_levels, on_errors = np.split(law.schedule, [-law.loops])
        reach = np.abs(on_levels).sum(0)
        log_range = [np.minimum(on_errors, 0).sum(0) - reach, np.maximum(on_errors, 0).sum(0) + reach]
        weight, bias = law.signals
        return Gains(
            errors=_formulas(law.errors(weight), law.errors(bias), law.entries),
            signals=_formulas(weight, bias, law.entries),
            actuators=actions.names,
            proportional=proportional,
            integral=integral,
            derivative=derivative,
            error_weights=error_weights,
            change_weights=change_weights,
            move_weights=move_weights,
            schedule_range=np.exp(log_range),
        )

    def __str__(self) -> str:
        loops = len(self.errors)
        amplification = np.linalg.pinv(np.eye(len(self.actuators)) - self.move_weights.sum(0))
        steady_gain = self.change_weights.sum(0) @ amplification
        lines = []
        for actuator, name in enumerate(self.actuators):
            for loop, error in enumerate(self.errors):
                kp, ki, kd = (gains[loop, actuator] for gains in (self.proportional, self.integral, self.derivative))
                if kp or ki or kd:
                    lines.append(f"{name} on {error}: Kp {kp:.3g}, Ki {ki:.3g} per step, Kd {kd:.3g} steps")
            for signal, gain in zip(self.signals[2 * loops :], steady_gain[2 * loops :, actuator], strict=True):
                lines.append(f"{name} on {signal}: gain {gain:.3g}")
            least, most = self.schedule_range[:, actuator]
            if most > 1.01 * least:
                lines.append(f"{name}: its gains are scheduled, from {least:.2g} to {most:.2g} times these")
        return "\n".join(lines)

    __repr__ = __str__


def _pid_terms(on_errors: np.ndarray, on_changes: np.ndarray, on_moves: np.ndarray) -> list[np.ndarray]:
    """The first three terms of the transfer function from errors to moves, as a series in the difference `s = 1 - z`.

    Here `z` delays by one step, so that `z^k = 1 - k s + k (k - 1) s² / 2 - ...`. The law is:

        moves @ (1 - Σ on_moves[k] z^(k+1)) = errors @ (on_errors + s Σ on_changes[k] z^k)
    """
    lags = np.arange(len(on_changes))[:, None, None]
    numerator = [on_errors, on_changes.sum(0), -(lags * on_changes).sum(0)]
    first = ((lags + 1) * on_moves).sum(0)
    second = -((lags + 1) * lags / 2 * on_moves).sum(0)
    inverse = np.linalg.pinv(np.eye(on_moves.shape[1]) - on_moves.sum(0))
    integral = numerator[0] @ inverse
    proportional = (numerator[1] - integral @ first) @ inverse
    derivative = (numerator[2] - proportional @ first - integral @ second) @ inverse
    return [integral, proportional, derivative]


def _formulas(weights: np.ndarray, biases: np.ndarray, entries: Entries) -> list[str]:
    """Each column of an affine function as text, such as `obs[0] - obs[1]`."""
    formulas = []
    for column, bias in zip(weights.T, biases, strict=True):
        smallest = _NEGLIGIBLE_SHARE * np.abs(column).max()
        terms = [(weight, name) for weight, name in zip(column, entries.names, strict=True) if abs(weight) > smallest]
        if abs(bias) > smallest or not terms:
            terms.append((bias, ""))
        text = ""
        for weight, name in sorted(terms, key=lambda term: term[0] < 0):
            size = f"{abs(weight):.4g}"
            text += " - " if weight < 0 else " + "
            text += f"{size} * {name}".removeprefix("1 * ") if name else size
        formulas.append(text.removeprefix(" + ").strip())
    return formulas
