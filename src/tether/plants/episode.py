"""One episode of a plant: what it draws, and what happens in a control step around the model's own dynamics.

That is the same for every kind of model: rate limits, dead time, signals, outputs and the reward.
`begin` and `transition` are pure functions, which run in NumPy for an FMU and are compiled by JAX for equations.
Times are counted in steps here, and only the model is given them in its own unit.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from tether.errors import TetherError, in_user_code
from tether.plants.cases import Case
from tether.plants.definition import TIME, Definition
from tether.plants.formulas import Formula, Values
from tether.plants.quantities import Range
from tether.plants.signals import Piece, Table


class Episode(NamedTuple):
    """An episode's draws and its state. Every field holds floats."""

    parameters: Any
    input_delays: Any
    sensor_delays: Any  # for each observed name
    tables: tuple[Table, ...]  # of the signals that are drawn
    step: Any
    state: Any
    action: Any  # the last one
    positions: Any  # [lag, input]: where the actuators were, the newest first
    samples: Any  # [lag, observed name]: what the sensors read before their delay and noise, the newest first


class Outcome(NamedTuple):
    """The result of a step or a reset. In a batch, each field has a row for each episode."""

    values: Any  # the true value of each of `Definition.names`
    observation: Any
    reward: Any
    terminated: Any


class Dynamics(Protocol):
    """A model, as one step of one episode uses it. Its `state` is whatever it needs to carry through that step."""

    xp: Any  # `numpy` or `jax.numpy`
    follows_signals: bool  # otherwise it holds each signal at the value from the start of the step

    def advance(self, state: Any, given_at: Callable[[Any], dict[str, Any]], start: Any, end: Any) -> Any:
        """The state at the time `end`. `given_at(time)` has the time, the inputs, the parameters and the signals."""

    def read(self, state: Any) -> Mapping[str, Any]:
        """The values of the states, and of anything else that the model computes."""

    def has_ended(self, state: Any) -> Any:
        """Whether the model itself has ended the episode."""

    def repeat(self, condition: Callable[[Any], Any], body: Callable[[Any], Any], carry: Any) -> Any:
        """A `while` loop, in the form of `jax.lax.while_loop`."""


class Draws(NamedTuple):
    """All the chance in an episode. In a batch, each field has a row for each episode."""

    shares: Any  # for each thing that is drawn, where it lies in its range, from 0 to 1
    noise: Any  # [step, observed name]: what each sensor adds


def draw(definition: Definition, rng: np.random.Generator) -> Draws:
    """A fixed number takes a draw as a range does. So changing one parameter leaves the rest of an episode alone."""
    shares = rng.random(definition.share_counts[-1])
    shape = (definition.steps + 1, len(definition.observe))
    return Draws(shares, definition.noise * rng.standard_normal(shape) if definition.noise.any() else np.zeros(shape))


def draw_seeded(definition: Definition, seed: int) -> Draws:
    """The draws of the episode with this seed, which may be that of a `Case`."""
    case = Case.of_seed(seed, definition.share_counts[-1])
    if case:
        return draw(definition, np.random.default_rng(case.noise_seed))._replace(shares=case.shares)
    return draw(definition, np.random.default_rng(seed))


def episode_of(definition: Definition, shares: Any, xp: Any) -> Episode:
    """The episode with these draws, before its first step."""
    ends = definition.share_counts
    remaining = list(shares[: ends[0]])
    ranges = definition.parameters | definition.starts
    known = {name: given.at(remaining.pop()) for name, given in ranges.items() if isinstance(given, Range)}
    input_delays = [_drawn_delay(definition, name, remaining.pop(), xp) for name in definition.inputs]
    # The delay of an input that is observed lies between the actuator and the process, and not in its sensor.
    sensor_delays = [
        0.0 if name in definition.inputs else _drawn_delay(definition, name, remaining.pop(), xp)
        for name in definition.observe
    ]
    signals = zip(definition.drawn_signals, ends, ends[1:], strict=False)
    tables = tuple(signal.drawn(shares[start:end], definition.steps, xp) for signal, start, end in signals)
    if len(known) < len(ranges):
        known = _with_computed_starts(definition, known, tables, xp)

    position = xp.clip(_stacked(known, definition.inputs, xp), *definition.input_bounds)
    position = _as_applied(definition, position, xp)
    return Episode(
        parameters=_stacked(known, definition.parameters, xp),
        input_delays=xp.asarray(input_delays, float),
        sensor_delays=xp.asarray(sensor_delays, float),
        tables=tables,
        step=xp.zeros(())[()],
        state=_stacked(known, definition.states, xp),
        action=position,
        positions=xp.repeat(position[None], _lags(definition, of_inputs=True), 0),
        samples=xp.zeros((_lags(definition, of_inputs=False), len(definition.observe))),
    )


def _drawn_delay(definition: Definition, name: str, share: Any, xp: Any) -> Any:
    low, high = definition.delays.get(name, (0.0, 0.0))
    if low == high:
        return low
    return xp.floor(low + share * (high - low + 1)) if definition.takes_whole_steps else low + share * (high - low)


def _lags(definition: Definition, of_inputs: bool) -> int:
    delays = [delay.high for name, delay in definition.delays.items() if (name in definition.inputs) == of_inputs]
    return 1 + math.ceil(max(delays, default=0))


def _with_computed_starts(
    definition: Definition, drawn: dict[str, Any], tables: tuple[Table, ...], xp: Any
) -> dict[str, Any]:
    signals = {name: piece.value for name, piece in _pieces(definition, tables, 0.0, xp).items()}
    known = {TIME: 0.0, **drawn, **signals}
    for name, start in definition.starts.items():
        if isinstance(start, Formula) and xp is np:
            with in_user_code(f"{start.what} failed"):
                known[name] = float(start(Values(known, {}, {}, np), np))
            if not math.isfinite(known[name]):
                raise TetherError(f"{start.what} is {known[name]}, at time 0.")
        elif isinstance(start, Formula):
            known[name] = start(Values(known, {}, {}, xp), xp)
    return known


def _pieces(definition: Definition, tables: tuple[Table, ...], now: Any, xp: Any) -> dict[str, Piece]:
    drawn = iter(tables)
    return {name: (signal.table or next(drawn)).piece_at(now, xp) for name, signal in definition.signals.items()}


def given_values(definition: Definition, episode: Episode, inputs: Any, now: Any, xp: Any) -> dict[str, Any]:
    """All that the model is given at one time."""
    given = {TIME: now * definition.dt}
    given |= zip(definition.inputs, inputs, strict=True)
    given |= zip(definition.parameters, episode.parameters, strict=True)
    given |= {name: piece.value for name, piece in _pieces(definition, episode.tables, now, xp).items()}
    return given | {name: xp.round(given[name]) for name in definition.whole_names.intersection(given)}


def _as_applied(definition: Definition, position: Any, xp: Any) -> Any:
    is_whole = np.array([name in definition.whole_names for name in definition.inputs], bool)
    return xp.where(is_whole, xp.round(position), position) if is_whole.any() else position


def _model_values(
    definition: Definition, dynamics: Dynamics, episode: Episode, state: Any, arriving: Any, now: Any
) -> dict[str, Any]:
    """Every value as the model has it, which for an input is after its dead time."""
    known = {**dynamics.read(state), **given_values(definition, episode, arriving, now, dynamics.xp)}
    values = Values(known, definition.outputs, definition.arrays, dynamics.xp)
    return known | {name: values[name] for name in definition.outputs}


def _stacked(values: Mapping[str, Any], names: Iterable[str], xp: Any) -> Any:
    return xp.asarray([values[name] for name in names], float)


def begin(definition: Definition, dynamics: Dynamics, episode: Episode, state: Any) -> tuple[Episode, Outcome]:
    """Read the first values. Before the episode, the sensors are taken to have read the same."""
    xp = dynamics.xp
    values = _model_values(definition, dynamics, episode, state, episode.positions[0], episode.step)
    sample = _stacked(values, definition.observe, xp)
    episode = episode._replace(samples=xp.broadcast_to(sample, episode.samples.shape))
    return episode, Outcome(_stacked(values, definition.names, xp), sample, xp.zeros(()), xp.zeros((), bool))


class _Progress(NamedTuple):
    """How far a control step has got."""

    now: Any
    state: Any
    arriving: Any  # the inputs, after their dead time
    sample: Any


class Advanced(NamedTuple):
    """The model at the end of a control step. An input has its value from after the dead time."""

    state: Any
    values: dict[str, Any]
    samples: dict[str, Any]  # the values at the moment within the step at which each sensor read


def advance_model(definition: Definition, dynamics: Dynamics, episode: Episode, state: Any) -> Advanced:
    """Advance the model in parts, each of which ends where a delayed move arrives, a sensor reads or a signal bends."""
    xp = dynamics.xp
    step_end = episode.step + 1
    arrival_times = episode.step + episode.input_delays % 1
    sampling_times = step_end - episode.sensor_delays % 1
    varying_signals = [name for name, signal in definition.signals.items() if not signal.is_held]
    if not dynamics.follows_signals:
        varying_signals = []

    def advance(progress: _Progress) -> _Progress:
        now = progress.now
        lags = (xp.floor(episode.input_delays) + (now < arrival_times)).astype(int)
        arriving = episode.positions[lags, xp.arange(len(lags))]
        pieces = _pieces(definition, episode.tables, now, xp)
        events = xp.concatenate(
            [arrival_times, sampling_times, xp.asarray([pieces[name].end for name in varying_signals])]
        )
        end = xp.min(xp.where(events > now, events, step_end), initial=step_end)
        held = given_values(definition, episode, arriving, now if dynamics.follows_signals else episode.step, xp)

        def given_at(time: Any) -> dict[str, Any]:
            varied = {name: pieces[name].value + pieces[name].slope * (time - now) for name in varying_signals}
            return held | varied | {TIME: time * definition.dt}

        state = dynamics.advance(progress.state, given_at, now, end)
        sample = progress.sample
        if definition.has_fractional_delay:
            values = _model_values(definition, dynamics, episode, state, arriving, end)
            sample = xp.where(sampling_times == end, _stacked(values, definition.observe, xp), sample)
        return _Progress(end, state, arriving, sample)

    progress = _Progress(episode.step, state, episode.positions[0], episode.samples[0])
    if definition.has_fractional_delay or varying_signals:
        progress = dynamics.repeat(lambda progress: progress.now < step_end, advance, progress)
    else:
        progress = advance(progress)
    values = _model_values(definition, dynamics, episode, progress.state, progress.arriving, progress.now)
    samples = dict(zip(definition.observe, progress.sample, strict=True)) if definition.has_fractional_delay else values
    return Advanced(progress.state, values, samples)


def transition(
    definition: Definition,
    dynamics: Dynamics,
    episode: Episode,
    state: Any,
    action: Any,
    advance: Callable[[Definition, Any, Episode, Any], Advanced] = advance_model,
) -> tuple[Episode, Any, Outcome]:
    """Take one control step. Return the episode, the model's next state, and the outcome before the sensors' noise."""
    xp = dynamics.xp
    action = xp.clip(action, *definition.input_bounds)
    previous_action = xp.where(episode.step == 0, action, episode.action)
    last_position = episode.positions[0]
    position = xp.clip(action, last_position - definition.rate_limits, last_position + definition.rate_limits)
    position = _as_applied(definition, position, xp)
    episode = episode._replace(action=action, positions=xp.concatenate([position[None], episode.positions[:-1]]))

    advanced = advance(definition, dynamics, episode, state)
    # Outside the model, an input's name means its actuator's own position.
    own_positions = dict(zip(definition.inputs, position, strict=True))
    values = advanced.values | own_positions
    sample = _stacked(advanced.samples | own_positions, definition.observe, xp)
    samples = xp.concatenate([sample[None], episode.samples[:-1]])
    observation = samples[xp.floor(episode.sensor_delays).astype(int), xp.arange(len(sample))]

    terminated = xp.asarray(dynamics.has_ended(advanced.state), bool)
    if definition.terminate:
        terminated = terminated | (definition.terminate(Values(values, {}, definition.arrays, xp), xp) != 0)
    of_step = {"action": action, "previous_action": previous_action, "terminated": terminated.astype(float)}
    reward = definition.reward(Values(values | of_step, {}, definition.arrays, xp), xp)
    outcome = Outcome(_stacked(values, definition.names, xp), observation, reward, terminated)
    return episode._replace(step=episode.step + 1, samples=samples), advanced.state, outcome
