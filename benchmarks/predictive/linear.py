"""A linear plant with a quadratic cost, and its optimal controller, which uses none of Tether's code."""

import numpy as np
import scipy.linalg
import scipy.signal

import tether

_DT = 0.1
_STATES = ("x[0]", "x[1]", "x[2]", "x[3]")
# Two masses that a spring joins. The force acts on the first (Wie and Bernstein 1992).
_SYSTEM = scipy.signal.StateSpace(
    [[0, 1, 0, 0], [-1, 0, 1, 0], [0, 0, 0, 1], [1, 0, -1, 0]], [[0], [1], [0], [0]], np.eye(4), np.zeros((4, 1))
)
_FORCE_WEIGHT = 0.1


def masses():
    """The force's bounds are wide enough that the optimal controller never meets them."""
    return tether.Plant.from_state_space(
        _SYSTEM,
        dt=_DT,
        duration=15,
        states=dict.fromkeys(_STATES, (-1, 1)),
        inputs={"u": (-15, 15)},
        observe=[*_STATES],
        reward=f"-({' + '.join(f'{name} ** 2' for name in _STATES)} + {_FORCE_WEIGHT} * u ** 2)",
    )


class Regulator:
    """The solution of the discrete Riccati equation. A step's cost is that of its force and of the state after it."""

    def __init__(self):
        discrete = _SYSTEM.to_discrete(_DT)
        a, b = discrete.A, discrete.B
        cost_to_go = scipy.linalg.solve_discrete_are(a, b, np.eye(4), [[_FORCE_WEIGHT]])
        self._gain = np.linalg.solve(_FORCE_WEIGHT + b.T @ cost_to_go @ b, b.T @ cost_to_go @ a)

    def reset(self):
        pass

    def act(self, observation):
        return -self._gain @ observation
