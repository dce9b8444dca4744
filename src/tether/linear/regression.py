"""Least squares that a few odd steps cannot spoil, such as those at which a load changes or a rate limit acts."""

import numpy as np
from jaxtyping import Float

_REWEIGHTINGS = 5
# A residual of more than this many times the median counts only linearly (Huber 1964).
_HUBER_MEDIANS = 3.0
# The penalty on the weights of inputs of unit size. It only settles the weights of inputs that are collinear.
_RIDGE = 1e-9


def root_mean_square(values: np.ndarray) -> np.ndarray:
    """Of each column."""
    return np.sqrt((values**2).sum(0) / max(len(values), 1))


def sizes(values: np.ndarray) -> np.ndarray:
    """Each column's root mean square, or 1 if the column is all zeros, so that it is safe to divide by."""
    size = root_mean_square(values)
    return np.where(size > 0, size, 1)


def robust_fit(
    inputs: Float[np.ndarray, "row input"], target: Float[np.ndarray, " row"]
) -> Float[np.ndarray, " input"]:
    """The weights with which `inputs @ weights` is nearest to the target, by iteratively reweighted least squares."""
    input_sizes = sizes(inputs)
    scaled = inputs / input_sizes
    row_weights = np.ones(len(target))
    weights = np.zeros(inputs.shape[1])
    for _ in range(_REWEIGHTINGS if len(target) else 0):
        weighted = scaled.T * row_weights
        normal_matrix = weighted @ scaled + _RIDGE * row_weights.sum() * np.eye(len(weights))
        weights = np.linalg.solve(normal_matrix, weighted @ target)
        residuals = np.abs(target - scaled @ weights)
        # Where most steps are at rest, the median is zero, and the steps that carry information must still count.
        threshold = max(_HUBER_MEDIANS * np.median(residuals), residuals.mean())
        if not threshold:
            break
        row_weights = threshold / np.maximum(residuals, threshold)
    return weights / input_sizes


def unexplained_share(inputs: Float[np.ndarray, "row input"], target: Float[np.ndarray, " row"]) -> float:
    """The root mean square of the residual of least squares, as a share of the target's. It is 0 for a zero target."""
    scaled = inputs / sizes(inputs)
    weights, *_ = np.linalg.lstsq(scaled, target, rcond=1e-6)
    return float(root_mean_square(target - scaled @ weights) / sizes(target))
