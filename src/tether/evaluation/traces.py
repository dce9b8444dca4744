"""Records a typical episode and the worst one step by step, for the policy and for its baseline, to be drawn."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tether.evaluation.episodes import Episodes
from tether.evaluation.evaluation import Contender
from tether.evaluation.recorder import StepRecorder
from tether.evaluation.withholding import costs_of, margins_of
from tether.expressions.affine import affine_form
from tether.limits.limit import Limit
from tether.rollout.recorded_steps import RecordedSteps
from tether.settings import Pairs
from tether.spaces import Entries, Spaces

# A longer episode is recorded only this far.
MAX_STEPS = 3000
# At most this many entries are recorded of the observation, and as many of the action.
_MAX_ENTRIES = 6


class Signal(NamedTuple):
    """One quantity through an episode. Its `kind` is "measurement", "observation", "action" or "reward"."""

    name: str
    kind: str
    values: list[float]
    baseline_values: list[float] | None = None
    set_points: list[float] | None = None


class Trace(NamedTuple):
    """One episode. Its `kind` is "typical" or "worst", and `reason` says why it was chosen."""

    kind: str
    reason: str
    episode_return: float
    baseline_return: float | None
    signals: list[Signal]


def record_traces(
    play: Callable[..., Episodes],
    episodes: Episodes,
    limits: Sequence[Limit],
    spaces: Spaces,
    track: Pairs,
    contenders: Sequence[Contender],
) -> list[Trace]:
    """Play two of the `episodes` again. The first contender played them, and any second is its baseline."""
    traces = []
    for kind, (row, reason) in (("typical", _typical(episodes)), ("worst", _worst(episodes, limits))):
        returns = []
        signals = []
        for contender in contenders:
            recorder = StepRecorder()
            number = int(episodes.numbers[row])
            replayed = play(
                contender.controller,
                1,
                sample=contender.sample,
                first_episode=number,
                allow_long_trial=False,
                step_recorder=recorder,
            )
            returns.append(float(replayed.returns[0]))
            signals.append(_signals_of(recorder.steps(), spaces, track))
        own, *others = signals
        if others:
            own = [signal._replace(baseline_values=other.values) for signal, other in zip(own, others[0], strict=True)]
        traces.append(Trace(kind, reason, returns[0], returns[1] if others else None, own))
    return traces


def _typical(episodes: Episodes) -> tuple[int, str]:
    return int(np.argsort(episodes.returns)[episodes.num_episodes // 2]), "It had the median return."


def _worst(episodes: Episodes, limits: Sequence[Limit]) -> tuple[int, str]:
    for costs, margins in zip(costs_of(episodes, limits), margins_of(episodes, limits).T, strict=True):
        if not costs.is_on_mean and costs.broken.any():
            return int(margins.argmax()), f"It went furthest beyond the limit on {costs.limit.name}."
    return int(episodes.returns.argmin()), "It had the lowest return."


def _signals_of(steps: RecordedSteps, spaces: Spaces, track: Pairs) -> list[Signal]:
    """With `track`, each measurement is shown with its set-point, in place of the observation's entries."""

    def listed(values: np.ndarray) -> list[float]:
        return [float(f"{value:.6g}") for value in values[:MAX_STEPS]]

    entries = Entries.of(spaces)
    signals = []
    if track:
        weights, biases = affine_form([formula for pair in track for formula in pair], entries, "track")
        tracked = (entries.vector(steps.observation) @ weights + biases).T
        for (name, _), measured, set_points in zip(track, tracked[::2], tracked[1::2], strict=True):
            signals.append(Signal(name, "measurement", listed(measured), set_points=listed(set_points)))
    elif entries.size:
        observed = entries.vector(steps.observation).T[:_MAX_ENTRIES]
        signals += [
            Signal(name, "observation", listed(values)) for name, values in zip(entries.names, observed, strict=False)
        ]

    actions = np.hstack([part.reshape(len(part), -1) for part in steps.action]).T[:_MAX_ENTRIES]
    signals += [
        Signal(name, "action", listed(values)) for name, values in zip(spaces.actions.names, actions, strict=False)
    ]
    if not track:
        signals.append(Signal("reward", "reward", listed(steps.rewards_and_costs[:, 0])))
    return signals
