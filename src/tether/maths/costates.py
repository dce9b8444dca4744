"""A learned terminal value, in the form of its gradient (the costate), which is an affine function of the state.

It is fitted to the gradients that backpropagation finds at the start of a window. Those include its own estimate at
the window's end, so it looks one window further ahead with each fit. This is dual heuristic programming (Werbos 1992).
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from tether.spaces import has_varied

# This is added to the features' correlations. It is also raised where there are few samples for each feature.
_RIDGE = 0.01
# Each fit moves the estimate by this share of the way.
_RATE = 0.5
# A fit counts for nothing if it explains this share of the gradient's mean square, and in full from this share on.
_USELESS_FIT = 0.4
_GOOD_FIT = 0.8


class Costates(NamedTuple):
    centre: Float[Any, " feature"]
    weights: Float[Any, "feature state"]
    bias: Float[Any, " state"]

    @staticmethod
    def zero(features: int, states: int) -> "Costates":
        return Costates(*(np.zeros(shape, np.float32) for shape in (features, (features, states), states)))

    def __call__(self, features: Float[Any, "*batch feature"]) -> Float[Any, "*batch state"]:
        return (features - self.centre) @ self.weights + self.bias

    def fitted(self, features: Float[np.ndarray, "n feature"], gradients: Float[np.ndarray, "n state"]) -> "Costates":
        """Move towards the ridge regression of the gradients on the features."""
        count, size = features.shape
        centre = features.mean(0)
        varies = has_varied(centre, features.var(0))
        scales = np.where(varies, features.std(0), np.inf)
        inputs = (features - centre) / scales
        correlations = inputs.T @ inputs + (_RIDGE * count + varies.sum()) * np.eye(size)
        slopes = np.linalg.solve(correlations, inputs.T @ gradients)
        residuals = gradients - gradients.mean(0) - inputs @ slopes
        totals = (gradients**2).sum(0)
        explained = 1 - (residuals**2).sum(0) / np.where(totals > 0, totals, 1)
        # Where the gradient is far from affine, as in swinging a pendulum up, no estimate is better than a wrong one.
        trust = np.clip((explained - _USELESS_FIT) / (_GOOD_FIT - _USELESS_FIT), 0, 1)
        blended = Costates(
            centre=centre,
            weights=(1 - _RATE) * self.weights + _RATE * trust * slopes / scales[:, None],
            bias=(1 - _RATE) * self(centre) + _RATE * trust * gradients.mean(0),
        )
        return Costates._make(array.astype(np.float32) for array in blended)
