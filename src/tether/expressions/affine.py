"""Reads a formula of the observation, such as `obs[1]` or `50 + 10 * obs[0]`, as a weight for each entry and a bias."""

from collections.abc import Sequence

import numpy as np

from tether.errors import TetherError, did_you_mean
from tether.expressions.expression import Expression
from tether.spaces import Entries, nest

# A formula is tried on this many random observations, of sizes up to this, to see whether it is affine.
_TRIALS = 8
_LARGEST_TRIAL = 1e4


def affine_form(formulas: Sequence[str], entries: Entries, setting: str) -> tuple[np.ndarray, np.ndarray]:
    """The weights, as [entry, formula], and the biases. `setting` names the formulas' origin in an error."""
    if not entries.size:
        raise TetherError(f"{setting} needs an observation that holds real numbers, and this one has none.")
    weights = np.zeros((entries.size, len(formulas)))
    biases = np.zeros(len(formulas))
    for column, formula in enumerate(formulas):
        try:
            weights[:, column], biases[column] = _affine_form(formula, entries)
        except TetherError as error:
            reason = str(error).removeprefix("cannot use this cost:")
            raise TetherError(f"{setting} cannot use {formula!r:.60}:{reason}") from None
    return weights, biases


def _affine_form(formula: str, entries: Entries) -> tuple[np.ndarray, float]:
    names = entries.names
    if formula in names:
        return np.eye(entries.size)[names.index(formula)], 0.0
    expression = Expression(formula)
    example = f"as in {names[-1]}"
    unknown = [key for key in expression.keys if key not in names]
    if unknown or expression.inputs - {"obs"}:
        hint = did_you_mean(unknown[0], names) if unknown else ""
        raise TetherError(f" a deployed controller sees only the observation. Name an entry of that, {example}.{hint}")

    def value_at(vector: np.ndarray) -> float:
        parts = entries.observation(vector).parts
        observation = nest(entries.leaves, [parts[index] for index in entries.indices])
        return float(expression(observation, None, dict(zip(names, vector, strict=True))))

    bias = value_at(np.zeros(entries.size))
    weights = np.array([value_at(unit) - bias for unit in np.eye(entries.size)])
    scales = np.geomspace(1, _LARGEST_TRIAL, _TRIALS)[:, None]
    trials = scales * np.random.default_rng(0).standard_normal((_TRIALS, entries.size))
    if not np.allclose([value_at(trial) for trial in trials], trials @ weights + bias, rtol=1e-6, atol=1e-6):
        raise TetherError(
            f" it is not linear in the observation. Let the environment observe it, and name that entry, {example}."
        )
    return weights, bias
