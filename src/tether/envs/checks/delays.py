"""Finds out whether an observation hides a dead time or a lag, from its response to random actions.

If the observation shows the plant's whole state, earlier actions tell nothing more about the next observation. So each
entry's next change is regressed on the observation, the action and the earlier actions. In a nonlinear plant the
earlier actions always help that regression a little, so only a plain case counts.
"""

import contextlib
from typing import NamedTuple

import numpy as np

from tether.envs.batch import random_actions
from tether.envs.environment import Environment
from tether.envs.seeds import Stream, restoring_global_generators
from tether.linear.recording import Recording, flat
from tether.linear.regression import sizes, unexplained_share
from tether.spaces import Entries

_MAX_LAGS = 64
# The regression has at least this many steps for each of its weights.
_STEPS_PER_WEIGHT = 5
# A weight is significant beyond this many standard errors. Noise passes that about once in a million.
_SIGNIFICANT_ERRORS = 5.0
# An entry is plainly late if the earlier actions explain this share of the variance that is left without them.
# In Gymnasium's robots, which show their whole state, that share was up to 0.7.
_PLAIN_SHARE = 0.8
# A residual under this share of an entry's changes may be rounding.
_ROUNDING_SHARE = 0.01
# A response has arrived once this share of the squares of its significant weights has.
_ARRIVED_SHARE = 0.9


class Delay(NamedTuple):
    entry: str  # the name of the observation's entry that answers latest
    steps: int  # after this many steps, most of an action's effect on it has arrived


class _Response(NamedTuple):
    """How one entry answers to the actions, beyond what the observation itself predicts."""

    is_late: bool  # the earlier actions together have more effect than the newest
    late_share: float
    steps: int


def hidden_delay(environment: Environment, entries: Entries, steps: int) -> Delay | None:
    """Take about this many random steps. Return None unless the observation plainly hides a delay or a lag."""
    recording = _record_random_steps(environment, entries, steps)
    actuators = recording.action.shape[1]
    affordable_lags = (len(recording.starts) // _STEPS_PER_WEIGHT - entries.size) // actuators
    lags = min(_MAX_LAGS, recording.longest_episode // 2, affordable_lags)
    if lags < 2:
        return None
    rows = np.flatnonzero(~recording.starts[1:])
    observed = recording.observed - recording.observed.mean(0)
    actions = recording.lagged(recording.action - recording.action.mean(0), range(lags))[rows]
    state = np.column_stack([observed[rows], np.ones(len(rows))])
    regression = _Regression(state, actions)

    responses = {}
    for name, values in zip(entries.names, observed.T, strict=True):
        response = regression.response_of(values[rows + 1] - values[rows], values[rows])
        if response:
            responses[name] = response
    late = {name: response for name, response in responses.items() if response.is_late}
    if len(late) < len(responses):
        late = {name: response for name, response in late.items() if response.late_share > _PLAIN_SHARE}
    delays = [Delay(name, response.steps) for name, response in late.items()]
    return max(delays, key=lambda delay: delay.steps, default=None)


class _Regression:
    """Regresses the change in any entry on the observation (`state`) and on the latest `actions`."""

    def __init__(self, state: np.ndarray, actions: np.ndarray) -> None:
        self._state = state
        self._actions = actions
        # Removing what the observation explains also removes any earlier action that it repeats.
        basis, singular_values, _ = np.linalg.svd(state / sizes(state), full_matrices=False)
        self._basis = basis[:, singular_values > 1e-5 * singular_values[0]]
        inputs = self._unexplained_part(flat(actions) / sizes(flat(actions)))
        self._inputs = inputs
        self._covariance = np.linalg.inv(inputs.T @ inputs + 1e-3 * len(inputs) * np.eye(inputs.shape[1]))

    def _unexplained_part(self, values: np.ndarray) -> np.ndarray:
        return values - self._basis @ (self._basis.T @ values)

    def response_of(self, change: np.ndarray, value: np.ndarray) -> _Response | None:
        """None if the entry does not answer to the actions, or only repeats one of them."""
        _, lags, actuators = self._actions.shape
        newest_action = self._actions[:, 0]
        with_constant = np.column_stack([newest_action, np.ones(len(change))])
        if unexplained_share(with_constant, value + change) < _ROUNDING_SHARE:
            return None
        left_without = unexplained_share(np.hstack([self._state, newest_action]), change)
        if left_without < _ROUNDING_SHARE:
            answers = unexplained_share(self._state, change) > _ROUNDING_SHARE
            return _Response(is_late=False, late_share=0.0, steps=1) if answers else None

        target = self._unexplained_part(change)
        weights = self._covariance @ (self._inputs.T @ target)
        residual = target - self._inputs @ weights
        standard_errors = residual.std() * np.sqrt(np.diag(self._covariance))
        significant = np.where(np.abs(weights) > _SIGNIFICANT_ERRORS * standard_errors, weights, 0)
        effects = (significant.reshape(lags, actuators) ** 2).sum(1)
        if not effects.any():
            return None
        left_with = np.sqrt((residual**2).mean() / (change**2).mean())
        return _Response(
            is_late=bool(effects[1:].sum() > effects[0]),
            late_share=float(1 - (left_with / left_without) ** 2),
            steps=1 + int((effects.cumsum() >= _ARRIVED_SHARE * effects.sum()).argmax()),
        )


def _record_random_steps(environment: Environment, entries: Entries, steps: int) -> Recording:
    """Only the first environment of a batch is recorded. A discrete action counts as its index."""
    rng = np.random.default_rng(0)
    rows = []
    with restoring_global_generators(), contextlib.closing(environment.trial_batch()) as batch:
        step_buffer = batch.step_buffer
        batch.reset(0, Stream.PROBE)
        for _ in range(steps):
            observed = entries.vector(step_buffer.current)[0]
            action = random_actions(batch, rng)
            batch.step(action)
            if step_buffer.real[0]:
                applied = batch.guard.applied[0].copy() if batch.guard else action[0]
                rows.append((observed, applied, step_buffer.episode_step[0] == 1))
    observed_rows, action_rows, starts = zip(*rows, strict=True)
    return Recording(np.array(observed_rows, float), np.array(action_rows, float), np.array(starts))
