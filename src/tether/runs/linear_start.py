"""Finds the linear law that a run begins with, from episodes on the simulator.

1. If the run starts from a controller or from logs, the teacher, a law is fitted to what that did.
2. The actuators are moved at random, on top of the best law so far, and a model of the plant is fitted to the result.
3. With `track`, laws are designed for that model. They play the same seeds as the best law so far, and the best stays.

Without a teacher, steps 2 and 3 are done twice, because the first round has no feedback to keep the plant in range.
"""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from tether import settings
from tether.envs.environment import Environment
from tether.envs.seeds import Stream, derive_seed
from tether.errors import TetherError, counted
from tether.evaluation.batch_controllers import BatchController, Noise
from tether.evaluation.episode_runner import AnyController, EpisodeRunner
from tether.evaluation.episodes import Episodes
from tether.evaluation.evaluation import Contender
from tether.evaluation.population import Population, search_cutoff
from tether.evaluation.recorder import StepRecorder
from tether.evaluation.withholding import margins_of
from tether.expressions.affine import affine_form
from tether.limits.overspending import add_counts
from tether.limits.ranking import levels_of
from tether.linear import copying, identification, laws, signals
from tether.linear.design import designs
from tether.linear.recording import Recording
from tether.linear.regression import sizes
from tether.policy.controller import Controller
from tether.policy.linear_law import Affine, LinearLaw
from tether.policy.networks import Network
from tether.rollout.recorded_steps import RecordedSteps
from tether.spaces import Actions, Entries
from tether.training.plan import Plan
from tether.training.warm_start import Imitation, describe_paired_returns

# The teacher, and each round of random moves, get this share of the run's steps,
_RECORDING_SHARE = 0.04
# but no more episodes than this.
_MAX_RECORDED_EPISODES = 40
# Each comparison of laws gets up to this share of the run's steps, and up to this many seeds.
_COMPARISON_SHARE = 0.06
_MAX_COMPARED_SEEDS = 8
# No dead time is looked for beyond this many steps, nor beyond this share of an episode.
_MAX_LAGS = 96
_MAX_LAGS_OF_EPISODE = 0.3
# Without feedback, the random moves are this large, in raw units.
_OPEN_LOOP_DITHER = 0.3
# With feedback, they are this share of how far the law usually moves, and at least this large.
_CLOSED_LOOP_DITHER = 0.7
_MIN_DITHER = 0.02
# The random moves change direction about this many times in an episode.
_DITHER_SWITCHES = 30
# Laws are compared by error × travel to this power. So twice the travel must buy 16% less error.
_TRAVEL_EXPONENT = 0.25
# A design may chatter this many times as much as the copy of the teacher does.
_MAX_CHATTER_RATIO = 1.0
# Of the designs that are smooth enough, only this many of the most aggressive are compared with the copy.
_MAX_RIVALS = 3
# Without `track`, a linear law is used only if it explains this share of the variance in the teacher's moves.
_MIN_EXPLAINED = 0.9


class LinearStart(NamedTuple):
    """The laws that a run begins with.

    Attributes:
        network: The run's network, with the settings that the law's shape depends on.
        copy: The copy of the teacher, if there is one.
        best: The law that training begins with.
        imitation: How well `copy` does.
    """

    network: Network
    copy: LinearLaw | None
    best: LinearLaw
    imitation: Imitation | None


def with_law(controller: Controller, law: LinearLaw) -> Controller:
    """The controller with this law, and with a network that does not correct it yet."""
    silent_head = jax.tree.map(np.zeros_like, controller.actor.head)
    return eqx.tree_at(lambda tree: tree.actor.head, controller, silent_head).with_law(laws.as_float32(law))


class LawFinder:
    """Plays the episodes that find a run's first law.

    Attributes:
        breaches: For each limit, the counts of `count_breaches` over all those episodes.
    """

    def __init__(self, plan: Plan, environment: Environment, runner: EpisodeRunner) -> None:
        self._plan = plan
        self._environment = environment
        self._runner = runner
        self._population = Population(runner.batch)
        self._actions = environment.spaces.actions
        self._entries = plan.network.entries(environment.spaces)
        self._rounds = 0
        self._episode_length = 0.0
        self.breaches: list[list[float]] = []
        runner.cutoff = search_cutoff(environment, plan.options.steps, episodes_end=True)

        # The user's formulas are read now, so that a mistake in them costs no steps.
        network = plan.network
        LinearLaw.blank(self._entries, self._actions, loops=1, further_signals=0, history=0)
        self._tracked = None
        if network.track:
            measurements, set_points = zip(*dict(network.track).items(), strict=True)
            self._tracked = Affine(*affine_form([*measurements, *set_points], self._entries, "track"))
        self._feedback = Affine(*affine_form(network.feedback or (), self._entries, "feedback"))
        self._position = _named_position(network, self._entries, self._actions)

    def find(self, teacher: Contender | None, logged: RecordedSteps | None) -> LinearStart | None:
        """Return None if a linear law is neither asked for nor a good copy of the teacher."""
        if teacher:
            recording, episodes = self.record(teacher.controller)
            return self._from_teacher(teacher.name, recording, episodes)
        if logged:
            return self._from_teacher("the logs", Recording.of(logged, self._entries, self._actions), None)
        if self._tracked is None:
            raise TetherError(
                "a linear law needs track, or a controller or logs to copy. Give one, or turn linear off."
            )
        return self._from_scratch(self._tracked)

    def _from_teacher(self, name: str, recording: Recording, episodes: Episodes | None) -> LinearStart | None:
        blank, position = self._blank_law(recording)
        blank = signals.with_operating_range(blank, recording)
        copy = copying.copy_teacher(recording, blank, position, is_position_fixed=self._position is not None)
        is_required = self._plan.network.linear or self._tracked
        if not is_required and copy.explained < _MIN_EXPLAINED:
            return None
        imitation = self._describe_copy(name, copy, recording, episodes)

        excursions = signals.usual_excursion(recording, identification.lags_for(1))
        dithered = self._record_dithered(copy.law, np.maximum(_CLOSED_LOOP_DITHER * excursions, _MIN_DITHER))
        lags = self._lags_for(dithered, blank)
        best = copy.law
        if self._tracked:
            best = laws.with_integral_action(best, self._episode_length)
            noise = signals.measurement_noise(recording, best.signals(recording.observed))
            allowed_chatter = max(_MAX_CHATTER_RATIO * laws.chatter(best, noise), laws.NEGLIGIBLE_CHATTER)
            error_sizes = sizes(best.errors(best.signals(recording.observed)))
            rivals = designs(identification.identify(dithered, best, lags), best, error_sizes)
            rivals = [law for law in rivals if laws.chatter(law, noise) <= allowed_chatter][-_MAX_RIVALS:]
            winner = self._best_of([best, *rivals], by_return=True) if episodes else best
            if winner is not best and episodes and self._is_safe_gain(winner, episodes):
                best = winner

        lags = self._plan.network.history or max(lags, laws.used_lags(copy.law))
        best = signals.with_operating_range(laws.with_lags(best, lags), recording)
        network = self._network_for(best, position if copy.starts_at_position else None)
        copied = signals.with_operating_range(laws.with_lags(copy.law, lags), recording)
        return LinearStart(network=network, copy=copied, best=best, imitation=imitation)

    def _from_scratch(self, tracked: Affine) -> LinearStart:
        holding = self._law_with(tracked, lags=1)
        if self._position:
            holding = dataclasses.replace(holding, start_position=self._position)
        recording = self._record_dithered(holding, np.full(holding.actuators, _OPEN_LOOP_DITHER))
        blank, position = self._blank_law(recording)

        best: list[LinearLaw] = []
        for is_last_round in (False, True):
            lags = self._lags_for(recording, blank)
            start = position or identification.resting_position(recording, blank, lags)
            blank = dataclasses.replace(blank, start_position=start)
            error_sizes = sizes(blank.errors(blank.signals(recording.observed)))
            rivals = designs(identification.identify(recording, blank, lags), blank, error_sizes)
            if not best + rivals:
                raise TetherError(
                    "the tracked measurements did not answer to random moves of the actuators. Check that track names "
                    "each measurement first and its set-point second, or set steps to more."
                )
            best = [self._best_of(best + rivals, by_return=False)]
            if not is_last_round:
                recording = self._record_dithered(best[0], np.full(blank.actuators, _OPEN_LOOP_DITHER / 3))
                blank = signals.with_operating_range(blank, recording)
                best = [signals.with_operating_range(best[0], recording)]

        law = laws.with_lags(best[0], self._plan.network.history or max(lags, laws.used_lags(best[0])))
        return LinearStart(network=self._network_for(law, position), copy=None, best=law, imitation=None)

    def _blank_law(self, recording: Recording) -> tuple[LinearLaw, Affine | None]:
        """A law with its signals but no weights yet, and the actuators' positions if they are known."""
        tracked = self._tracked or Affine(np.zeros((self._entries.size, 0)), np.zeros(0))
        position = self._position or signals.observed_positions(recording, tracked)
        if self._tracked is None:
            all_entries = signals.informative_entries(recording, tracked(recording.observed), self._entries.size)
            tracked = copying.integrated_errors(recording, all_entries + signals.episode_constants(recording))

        feedback = self._feedback
        self._feedback_names = self._plan.network.feedback
        if self._feedback_names is None:
            further = signals.informative_entries(recording, tracked(recording.observed), settings.MAX_ITEMS)
            self._feedback_names = [self._entries.names[entry] for entry in further]
            feedback = Affine(np.eye(self._entries.size)[:, further], np.zeros(len(further)))
        lags = self._plan.network.history
        if lags is None:
            lags = min(int(_MAX_LAGS_OF_EPISODE * recording.longest_episode), _MAX_LAGS)
        return self._law_with(tracked, max(lags, 1), feedback), position

    def _law_with(self, tracked: Affine, lags: int, feedback: Affine | None = None) -> LinearLaw:
        feedback = feedback or self._feedback
        law = LinearLaw.blank(self._entries, self._actions, len(tracked.bias) // 2, len(feedback.bias), lags)
        all_signals = Affine(np.hstack([tracked.weight, feedback.weight]), np.append(tracked.bias, feedback.bias))
        return dataclasses.replace(law, signals=all_signals)

    def _lags_for(self, dithered: Recording, blank: LinearLaw) -> int:
        if self._plan.network.history is not None:
            return blank.lags
        response_steps = identification.identify(dithered, blank, blank.lags).response_steps(blank.loops)
        return min(identification.lags_for(response_steps), blank.lags)

    def _network_for(self, law: LinearLaw, position: Affine | None) -> Network:
        network = self._plan.network
        start_position: Any = network.start_position
        if start_position is None and position:
            start_position = _formulas_of(position, self._entries.names, self._actions)
        return dataclasses.replace(
            network,
            linear=True,
            history=law.lags if network.history is None else network.history,
            feedback=self._feedback_names,
            start_position=start_position,
        )

    def _describe_copy(self, name: str, copy: copying.Copy, recording: Recording, taught: Episodes | None) -> Imitation:
        message = (
            f"copied {name} as a linear law, from {len(recording.starts):,} steps. "
            f"The copy explains {copy.explained:.1%} of the variance in its moves"
        )
        if taught:
            count = max(1, taught.num_episodes // 3)
            copied = self._play(self._population.of([self._controller_with(copy.law)]), count, round_index=0)
            message += f"; {describe_paired_returns(copied.returns, taught.returns[:count], name)}"
        steps = self._runner.steps if taught else 0
        return Imitation(teacher=name, steps=steps, explained=copy.explained, stateful=True, message=f"{message}.")

    def _is_safe_gain(self, law: LinearLaw, taught: Episodes) -> bool:
        """Whether a law has a higher return than the teacher on the teacher's seeds, and keeps the limits as well.

        A design is made for one operating point, and the few episodes that chose it may all have been near that.
        """
        limits = self._plan.limits
        episodes = self._play(self._population.of([self._controller_with(law)]), taught.num_episodes, round_index=0)
        own_levels, teacher_levels = (levels_of(margins_of(side, limits), limits) for side in (episodes, taught))
        return episodes.returns.mean() > taught.returns.mean() and (own_levels <= np.maximum(teacher_levels, 0)).all()

    def _best_of(self, rivals: list[LinearLaw], by_return: bool) -> LinearLaw:
        """Play the laws on the same seeds. The limits count first, and then the return or else error and travel."""
        affordable = _COMPARISON_SHARE * self._plan.options.steps / self._episode_length
        seeds = min(int(affordable / len(rivals)), _MAX_COMPARED_SEEDS)
        if len(rivals) == 1 or (by_return and not seeds):
            return rivals[0]
        if affordable < len(rivals) / 2:
            return rivals[len(rivals) // 3]
        seeds = max(seeds, 1)

        recorder = StepRecorder()
        self._rounds += 1
        population = self._population.of([self._controller_with(law) for law in rivals])
        episodes = self._play(population, seeds * len(rivals), self._rounds, recorder=recorder, repeats=len(rivals))
        outcomes = population.outcomes(episodes, self._plan.limits)
        if by_return:
            losses = -outcomes.returns.mean(0)
        else:
            recording = Recording.of(recorder.steps(), self._entries, self._actions)
            errors = rivals[0].errors(rivals[0].signals(recording.observed))
            error_sizes = np.abs(errors / sizes(errors)).sum(1)
            mean_errors = np.array([error_sizes[rows].mean() for rows in recording.episodes])
            losses = mean_errors.reshape(seeds, -1).mean(0) * outcomes.travels.mean(0) ** _TRAVEL_EXPONENT
        # A law that lets the plant fail has short episodes, and so has had no time to gather error or cost.
        lengths = episodes.lengths.reshape(seeds, -1).mean(0)
        fails = (lengths < 0.9 * lengths.max()) & (
            outcomes.returns.mean(0) < outcomes.returns.mean(0)[lengths.argmax()]
        )
        is_event = np.array([limit.on_event for limit in self._plan.limits], bool)
        margins = np.where(is_event, outcomes.margins.max(0), outcomes.margins.mean(0))
        broken_limits = (margins > 0).sum(1)
        return rivals[np.lexsort((losses, broken_limits, fails))[0]]

    def record(self, controller: AnyController, share: float = _RECORDING_SHARE) -> tuple[Recording, Episodes]:
        """Play whole episodes on a new sequence of seeds, until about this share of the run's steps is used."""
        if isinstance(controller, Controller):
            controller = self._population.of([controller])
        round_index = self._rounds
        self._rounds += 1
        recorder = StepRecorder()
        last_step = self._runner.steps + share * self._plan.options.steps
        episodes = self._play(controller, 1, round_index, recorder=recorder)
        if episodes.cut.all():
            self._runner.cutoff = search_cutoff(self._environment, self._plan.options.steps, episodes_end=False)
        while True:
            length = min(episodes.lengths.mean(), self._runner.cutoff_length)
            # An unstable plant without feedback has short episodes, and needs more of them.
            wanted = _MAX_RECORDED_EPISODES * max(1, _MAX_LAGS // length) - episodes.num_episodes
            count = int(min((last_step - self._runner.steps) / length, wanted, episodes.num_episodes))
            if count < 1:
                break
            more = self._play(controller, count, round_index, episodes.num_episodes, recorder)
            episodes = episodes.followed_by(more)
        self._episode_length = max(self._episode_length, length)
        return Recording.of(recorder.steps(), self._entries, self._actions), episodes

    def _record_dithered(self, law: LinearLaw, amplitudes: np.ndarray) -> Recording:
        hold_steps = max(2, (self._episode_length or self._environment.time_limit or 200) / _DITHER_SWITCHES)
        rng = np.random.default_rng(derive_seed(self._plan.options.seed, Stream.NOISE, Stream.IMITATION, self._rounds))
        population = self._population.of([self._controller_with(law)])
        recording, _ = self.record(_Dithered(population, self._actions, amplitudes, hold_steps, rng))
        return recording

    def _controller_with(self, law: LinearLaw) -> Controller:
        further_signals = len(law.signals.bias) - 2 * law.loops
        network = Network(
            hidden=(),
            linear=True,
            track=self._plan.network.track,
            feedback=["0"] * further_signals,
            critic_only=self._plan.network.critic_only,
            guard=self._plan.network.guard,
            guard_until=self._plan.network.guard_until,
            fallback=self._plan.network.fallback,
        )
        return with_law(Controller.create(np.random.default_rng(0), self._environment.spaces, network), law)

    def _play(
        self,
        controller: AnyController,
        count: int,
        round_index: int,
        first_episode: int = 0,
        recorder: StepRecorder | None = None,
        repeats: int = 1,
    ) -> Episodes:
        plan = self._plan
        episodes = self._runner.play(
            controller,
            count,
            sample=False,
            seed=derive_seed(plan.options.seed, round_index),
            stream=Stream.IMITATION,
            first_episode=first_episode,
            until=plan.options.steps,
            allow_long_trial=False,
            step_recorder=recorder,
            repeats=repeats,
        )
        self.breaches = add_counts(self.breaches, episodes.breaches(plan.limits))
        return episodes


class _Dithered:
    """A batch controller that adds a random binary signal to another's actions, as an unmeasured load would."""

    plays_one_at_a_time = False

    def __init__(
        self,
        inner: BatchController,
        actions: Actions,
        amplitudes: np.ndarray,
        hold_steps: float,
        rng: np.random.Generator,
    ) -> None:
        self._inner = inner
        self._actions = actions
        self._dither = amplitudes
        self._switch_chance = 1 / hold_steps
        self._rng = rng

    def begin(self, starting: Any, /) -> None:
        self._inner.begin(starting)

    def act(self, noise: Noise) -> tuple[np.ndarray, ...]:
        action = self._actions.encode(self._inner.act(noise))
        self._dither = np.where(self._rng.random(action.shape) < self._switch_chance, -self._dither, self._dither)
        return self._actions.for_environment((action + self._dither).astype(np.float32))


def _named_position(network: Network, entries: Entries, actions: Actions) -> Affine | None:
    """The setting `start_position` as a function of the observation, in raw units."""
    formulas = network.start_position
    if formulas is None:
        return None
    assert isinstance(formulas, tuple)
    if len(formulas) != actions.size:
        raise TetherError(
            f"start_position has {counted(len(formulas), 'value')}, and there must be {actions.size}: "
            "one for each actuator."
        )
    weight, bias = affine_form(formulas, entries, "start_position")
    low, high = actions.ranges
    is_outside = ~weight.any(0) & ((bias < low) | (bias > high))
    if is_outside.any():
        index = is_outside.argmax()
        raise TetherError(
            f"start_position is {bias[index]:g}, but the actuator goes from {low[index]:g} to {high[index]:g}."
        )
    centre, half_range = actions.centres_and_half_ranges
    return Affine(weight / half_range, (bias - centre) / half_range)


def _formulas_of(position: Affine, names: list[str], actions: Actions) -> list[str]:
    """A position that is one entry of the observation for each actuator, as the setting `start_position`."""
    centre, half_range = actions.centres_and_half_ranges
    formulas = []
    for actuator, weights in enumerate(position.weight.T):
        entry = int(np.abs(weights).argmax())
        slope = weights[entry] * half_range[actuator]
        offset = position.bias[actuator] * half_range[actuator] + centre[actuator]
        is_as_given = abs(slope - 1) < 1e-4 and abs(offset) < 1e-4 * half_range[actuator]
        formulas.append(names[entry] if is_as_given else f"{slope:.6g} * {names[entry]} + {offset:.6g}")
    return formulas
