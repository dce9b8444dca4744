"""Records a typical episode and the worst one step by step, for the policy and for its baseline, to be drawn."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tether.envs.batch import Batch
from tether.envs.environment import Environment
from tether.evaluation.episodes import Episodes
from tether.evaluation.recorder import StepRecorder
from tether.evaluation.withholding import costs_of, margins_of
from tether.expressions.affine import affine_form
from tether.expressions.expression import Expression
from tether.expressions.margins import threshold_of
from tether.limits.limit import Limit
from tether.rollout.recorded_steps import RecordedSteps
from tether.settings import Pairs
from tether.spaces import Entries, Spaces

# A longer episode is recorded only this far.
MAX_STEPS = 3000
# At most this many entries are recorded of the observation, and as many of the action.
_MAX_ENTRIES = 6


class Signal(NamedTuple):
    """One quantity through an episode.

    Its `kind` is "measurement", "observation", "action", "reward", "cost" or "guard".
    `bounds` has the value of each limit that applies to it, by the limit's name.
    """

    name: str
    kind: str
    values: list[float | None]
    baseline_values: list[float | None] | None = None
    set_points: list[float | None] | None = None
    unit: str = ""
    bounds: dict[str, float] | None = None


class Trace(NamedTuple):
    """One episode. Its `kind` is "typical", "worst" or "searched", and `reason` says why it was chosen."""

    kind: str
    reason: str
    episode_return: float
    baseline_return: float | None
    signals: list[Signal]
    time_step: float | None = None
    time_unit: str = ""


class _CostRecorder(StepRecorder):
    """Also keeps each cost's own value and its margin, at each step of the one active environment."""

    def __init__(self) -> None:
        super().__init__()
        self.values: list[np.ndarray] = []
        self.margins: list[np.ndarray] = []
        self.guard_acts: list[bool] = []

    def after_step(self, batch: Batch) -> None:
        super().after_step(batch)
        step_buffer = batch.step_buffer
        for row in np.flatnonzero(step_buffer.active & step_buffer.real):
            self.values.append(step_buffer.values[row, 1:].copy())
            self.margins.append(step_buffer.step_margins[row, 1:].copy())
            self.guard_acts.append(bool(batch.guard and batch.guard.is_acting[row]))


def record_traces(
    play: Callable[..., Episodes],
    episodes: Episodes,
    limits: Sequence[Limit],
    environment: Environment,
    track: Pairs,
    contenders: Sequence[Any],
) -> list[Trace]:
    """Play two of the `episodes` again. The first contender played them, and any second is its baseline."""
    traces = []
    for kind, (row, reason) in (("typical", _typical(episodes)), ("worst", _worst(episodes, limits))):
        number = int(episodes.numbers[row])
        replays = [
            functools.partial(
                play, each.controller, 1, sample=each.sample, first_episode=number, allow_long_trial=False
            )
            for each in contenders
        ]
        traces.append(record_trace(replays, limits, environment, track, kind, reason)[1])
    return traces


def record_trace(
    replays: Sequence[Callable[..., Episodes]],
    limits: Sequence[Limit],
    environment: Environment,
    track: Pairs,
    kind: str,
    reason: str,
) -> tuple[Episodes, Trace]:
    """The first of the `replays` plays the episode, which is given too. Any second plays it with the baseline."""
    spaces = environment.spaces
    episodes = []
    signals = []
    for replay in replays:
        recorder = _CostRecorder()
        episodes.append(replay(step_recorder=recorder))
        signals.append(_with_limits(_signals_of(recorder.steps(), spaces, track), recorder, limits, environment))
        if environment.guard:
            signals[-1].append(Signal("the guard acts", "guard", _listed(np.array(recorder.guard_acts, float))))
    own, *others = signals
    if others:
        own = [signal._replace(baseline_values=other.values) for signal, other in zip(own, others[0], strict=True)]
    own_return, *baseline_returns = (float(episode.returns[0]) for episode in episodes)
    baseline_return = baseline_returns[0] if others else None
    return episodes[0], Trace(kind, reason, own_return, baseline_return, own, spaces.time_step, spaces.time_unit)


def _typical(episodes: Episodes) -> tuple[int, str]:
    return int(np.argsort(episodes.returns)[episodes.num_episodes // 2]), "It had the median return."


def _worst(episodes: Episodes, limits: Sequence[Limit]) -> tuple[int, str]:
    for costs, margins in zip(costs_of(episodes, limits), margins_of(episodes, limits).T, strict=True):
        if not costs.is_on_mean and costs.broken.any():
            return int(margins.argmax()), f"It went furthest beyond the limit on {costs.limit.name}."
    return int(episodes.returns.argmin()), "It had the lowest return."


def _signals_of(steps: RecordedSteps, spaces: Spaces, track: Pairs) -> list[Signal]:
    """With `track`, each measurement is shown with its set-point, in place of the observation's entries."""

    entries = Entries.of(spaces)
    signals = []
    if track:
        weights, biases = affine_form([formula for pair in track for formula in pair], entries, "track")
        tracked = (entries.vector(steps.observation) @ weights + biases).T
        for (name, _), measured, set_points in zip(track, tracked[::2], tracked[1::2], strict=True):
            signals.append(Signal(name, "measurement", _listed(measured), set_points=_listed(set_points)))
    elif entries.size:
        observed = entries.vector(steps.observation).T[:_MAX_ENTRIES]
        signals += [
            Signal(name, "observation", _listed(values)) for name, values in zip(entries.names, observed, strict=False)
        ]

    actions = np.hstack([part.reshape(len(part), -1) for part in steps.action]).T[:_MAX_ENTRIES]
    signals += [
        Signal(name, "action", _listed(values)) for name, values in zip(spaces.actions.names, actions, strict=False)
    ]
    if not track:
        signals.append(Signal("reward", "reward", _listed(steps.rewards_and_costs[:, 0])))
    return signals


def _with_limits(
    signals: list[Signal], recorder: _CostRecorder, limits: Sequence[Limit], environment: Environment
) -> list[Signal]:
    """Put each limit on the signal that it bounds, and add that signal if it is not shown yet. Add the units too."""
    by_name = {signal.name: signal for signal in signals}
    columns = zip(limits, np.transpose(recorder.values), np.transpose(recorder.margins), strict=True)
    for limit, values, margins in list(columns)[:_MAX_ENTRIES]:
        name, bounded, bound = _bounded_quantity(limit, values, margins, environment.compiled)
        signal = by_name.get(name) or Signal(name, "cost", _listed(bounded))
        by_name[name] = signal._replace(bounds=(signal.bounds or {}) | {limit.name: bound})
    return [signal._replace(unit=environment.units.get(name, "")) for name, signal in by_name.items()]


def _bounded_quantity(
    limit: Limit, values: np.ndarray, margins: np.ndarray, lacks_margins: bool
) -> tuple[str, np.ndarray, float]:
    """The name of what a limit bounds, its value after each step, and the bound."""
    cost = limit.as_cost()
    name = cost.function.text if isinstance(cost.function, Expression) else limit.name
    threshold = threshold_of(cost.function) if isinstance(cost.function, Expression) else None
    if threshold and not lacks_margins:
        return threshold.quantity, threshold.value + threshold.sign * margins, threshold.value
    if cost.of != "sum" or cost.per_step:
        return name, values, limit.bound
    return f"{limit.name}, summed so far", np.cumsum(values), limit.bound


def _listed(values: np.ndarray) -> list[float | None]:
    """A cost has no value on a step whose info lacks its key."""
    return [float(f"{value:.6g}") if np.isfinite(value) else None for value in values[:MAX_STEPS]]
