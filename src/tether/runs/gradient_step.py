"""The training step of `ModelGradient`: a round of updates, and then a test of the policy on new, whole episodes.

The test gives the metrics, moves the back-offs of the limits, and finds the worst episodes for the updates to replay.
The first step only measures the scales, and tests the starting policy.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from tether.algorithms import model_gradient
from tether.algorithms.model_gradient import EARLY_SHARE, LOOSENESS, Chance, K, ModelGradient, Samples
from tether.compiling import Compiled
from tether.envs.seeds import Stream, derive_seed
from tether.evaluation.compiled_episodes import CompiledEpisodes, Played
from tether.evaluation.episodes import EpisodeRunner, Episodes, OutOfSteps
from tether.evaluation.recorder import StepRecorder
from tether.evaluation.schedule import never_chance
from tether.evaluation.withholding import costs_of
from tether.limits.penalties import Tested
from tether.linear import laws
from tether.linear.recording import Recording
from tether.linear.search_space import LawSpace, nearest_allowed
from tether.maths.moments import Moments
from tether.plants.compiled import double_precision
from tether.plants.episode import Draws
from tether.policy.controller import Controller
from tether.policy.explorers import Explorer
from tether.runs.episode_step import EpisodeStep
from tether.training.metrics import RunningEstimates
from tether.training.setup import Setup
from tether.training.state import State

_ROUNDS = int(K("ROUNDS", 40))
# The tests take this share of the run's steps. The tail of a limit on an event needs more episodes than a mean does.
_TEST_SHARE = 0.1
_EVENT_TEST_SHARE = K("ETS", 0.4)
_MIN_TEST_EPISODES = 4
# A linear law's directions are found from this share of the run's steps, and from no more episodes than these.
_RECORDING_SHARE = 0.02
_MAX_RECORDED_EPISODES = 24
# The mean of a cost is held by the updates in about this share of the run, at its end.
_LATE_SHARE = 0.1
# The middle 90% of a normal distribution spans this many standard deviations.
_NORMAL_SPAN = 3.3
# The normaliser takes a value to be at most this many such spans from the median, in case an episode has diverged.
_MAX_SPANS = 5


class GradientStep(EpisodeStep):
    def __init__(self, setup: Setup, first: State) -> None:
        super().__init__(setup, first)
        plan = setup.plan
        episodes = CompiledEpisodes.of(setup.environment, plan.limits)
        assert episodes and isinstance(plan.algorithm, ModelGradient)
        self._algorithm = plan.algorithm
        self._episodes = episodes
        self._loop = episodes.loop
        self._update = Compiled(functools.partial(plan.algorithm.update, self._loop, episodes.smooth), True)

        window, batch = plan.shape
        round_steps = plan.options.steps / _ROUNDS
        test_share = _EVENT_TEST_SHARE if any(limit.on_event for limit in plan.limits) else _TEST_SHARE
        self._test_episodes = max(int(test_share * round_steps / self._loop.steps), _MIN_TEST_EPISODES)
        test_steps = (self._test_episodes + len(first.learner.algorithm_state.worst_draws.shares)) * self._loop.steps
        self._round_updates = max(1, round(test_steps * (1 - test_share) / test_share / (window * batch)))
        self._test_steps = test_steps
        self._late_episodes = _LATE_SHARE * (1 - test_share) * plan.options.steps / self._loop.steps

    def __call__(self, state: State, should_stop: Callable[[], bool]) -> tuple[State, dict[str, Any] | None]:
        plan = self._plan
        update_steps = int(np.prod(plan.shape))
        affordable = (plan.options.steps - state.progress.steps - self._test_steps) // update_steps
        if affordable < 1 or should_stop():
            return state, None
        learner = jax.device_get(state.learner)
        own = learner.algorithm_state
        rng = np.random.default_rng(derive_seed(plan.options.seed, Stream.TRAINING, state.progress.updates))

        is_first = not state.progress.updates
        steps = 0
        if is_first and own.law_space:
            own, steps = self._with_law_space(state, own, spare_steps=(affordable - 1) * update_steps)
        count = 1 if is_first else min(self._round_updates, affordable)
        updated = own
        for index in range(count):
            number = max(state.progress.updates - 1, 0) * self._round_updates + index
            progress = (state.progress.steps + self._test_steps * index / count + steps) / plan.options.steps
            schedule = self._algorithm.schedule(self._loop, plan.shape[1], number, progress, state.start is None)
            with double_precision():
                updated, samples = self._update(updated, self._chance(rng), schedule)
            steps += update_steps
            if should_stop():
                return state, None
        if not is_first:
            own = _with_law_at_point(jax.device_get(updated))
        if is_first or progress < EARLY_SHARE:
            own = self._with_scales(own, jax.device_get(samples))
        return self._test(state, learner._replace(algorithm_state=own), rng, steps)

    def _chance(self, rng: np.random.Generator) -> Chance:
        window, batch = self._plan.shape
        definition = self._loop.definition
        return Chance(
            shares=rng.random((batch, definition.share_counts[-1])),
            sensor_noise=definition.noise * rng.standard_normal((window + 1, batch, len(definition.observe))),
            action_noise=rng.standard_normal((window, batch, len(definition.inputs)), np.float32),
        )

    def _with_law_space(
        self, state: State, own: model_gradient.State, spare_steps: int
    ) -> tuple[model_gradient.State, int]:
        """Record the starting law, and find the directions in which to change it. Also give the steps that took."""
        plan = self._plan
        controller = own.explorer.controller
        assert controller.law
        count = int(np.clip(_RECORDING_SHARE * plan.options.steps / self._loop.steps, 1, _MAX_RECORDED_EPISODES))
        recorder = StepRecorder()
        with contextlib.closing(self._environment.open(plan.shape[1])) as batch, contextlib.suppress(OutOfSteps):
            runner = EpisodeRunner(batch, None)
            runner.play(
                controller, count, sample=False, seed=plan.options.seed, stream=Stream.TRAINING, step_recorder=recorder
            )
        recording = Recording.of(recorder.steps(), controller.law.entries, self._loop.actions)
        copy = state.start.controller.law if state.start and plan.started else None
        moves_start = plan.network.start_position is None
        space = LawSpace.around(controller.law, recording, copy, self._algorithm.max_chatter, moves_start)
        return own._replace(law_space=space), runner.steps

    def _with_scales(self, own: model_gradient.State, samples: Samples) -> model_gradient.State:
        """Measure the scales, and the normaliser of a fresh network, on the latest window."""
        if not samples.is_real.any():
            return own
        quantities = samples.unscaled[samples.is_real]
        scales = _spreads(quantities, own.penalties.scales).astype(np.float32)
        own = own._replace(
            penalties=own.penalties._replace(scales=scales),
            survival_reward=np.float32(np.quantile(quantities[:, 0], 0.75) / scales[0]),
        )
        if not self._learns_normaliser:
            return own
        controller = own.explorer.controller
        pairs = zip(controller.normaliser.moments, samples.network_inputs.parts, strict=True)
        moments = tuple(old and (old if part is None else _moments(part[samples.is_real])) for old, part in pairs)
        normaliser = dataclasses.replace(controller.normaliser, moments=moments)
        return own._replace(explorer=Explorer(dataclasses.replace(controller, normaliser=normaliser)))

    def _test(self, state: State, learner: Any, rng: np.random.Generator, steps: int) -> tuple[State, dict[str, Any]]:
        plan = self._plan
        own = learner.algorithm_state
        definition = self._loop.definition
        count = self._test_episodes
        new_draws = Draws(
            shares=rng.random((count, definition.share_counts[-1])),
            noise=definition.noise * rng.standard_normal((count, self._loop.steps + 1, len(definition.observe))),
        )
        draws = Draws._make(np.concatenate(pair) for pair in zip(new_draws, own.worst_draws, strict=True))
        played = self._play(own.explorer.controller, draws, own)
        episodes = Episodes.of_played(played, np.arange(len(draws.shares)), len(draws.shares)).take(np.arange(count))
        steps += self._test_steps

        all_costs = costs_of(episodes, plan.limits)
        signs = np.array([limit.sign for limit in plan.limits])
        tested = Tested(
            costs=signs * episodes.totals[:, 1:],
            lengths=np.maximum(episodes.lengths, 1),
            margins=played.scaled_margins[:count],
            was_negative=np.array([costs.signed for costs in all_costs], bool),
        )
        chance = never_chance(self._loop.steps)
        penalties, violations = own.penalties.adapted(plan.limits, tested, chance, self._late_episodes)
        if not state.progress.updates:
            # The starting policy's breaches are not yet the hinges' fault.
            penalties = penalties._replace(back_offs=own.penalties.back_offs)
        own = _with_worst_draws(own._replace(penalties=penalties), draws, played)

        measured = [
            costs.broken.mean() if costs.limit.chance is not None else costs.values.sum() / costs.denominators.sum()
            for costs in all_costs
        ]
        per_unit = [1 if limit.per == "step" else episodes.lengths.mean() for limit in plan.limits]
        estimates = RunningEstimates(
            reward=episodes.returns.mean(),
            return_std=episodes.returns.std(),
            costs=np.array(measured),
            targets=np.where(
                penalties.on_event, [limit.level for limit in plan.limits], signs * penalties.targets * per_unit
            ),
            violations=np.append(violations, played.has_failed.mean()),
            margins=np.zeros(len(plan.limits)),
            multipliers=penalties.multipliers,
        )
        report = model_gradient.Report(gradient_norm=own.gradient_norm, back_offs=penalties.back_offs)
        return self._finish(state, learner._replace(algorithm_state=own), episodes, estimates, report, steps)

    def _play(self, controller: Controller, draws: Draws, own: model_gradient.State) -> Played:
        return self._episodes.play(controller, draws, own.penalties.scales, LOOSENESS)


def _with_law_at_point(own: model_gradient.State) -> model_gradient.State:
    if own.law_space is None:
        return own
    point = nearest_allowed(own.law_space, own.law_point, shrink=0.99).astype(np.float32)
    controller = own.explorer.controller.with_law(laws.as_float32(own.law_space.law_at(point)))
    return own._replace(explorer=Explorer(controller), law_point=point)


def _with_worst_draws(own: model_gradient.State, draws: Draws, played: Played) -> model_gradient.State:
    """Keep the episodes that came nearest to a breach, taking the limits on events in turn."""
    count = len(own.worst_draws.shares)
    if not count or not own.penalties.on_event.any():
        return own
    ranks = (-played.scaled_margins[:, own.penalties.on_event]).argsort(0).argsort(0).min(1)
    worst = ranks.argsort(kind="stable")[:count]
    # An episode that is kept stays in its row, because that row may be in the middle of it.
    first_old = len(ranks) - count
    rows = first_old + np.arange(count)
    rows[~np.isin(rows, worst)] = worst[worst < first_old]
    return own._replace(worst_draws=Draws._make(array[rows].astype(np.float32) for array in draws))


def _spreads(samples: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
    """Each column's standard deviation, by its quantiles where those differ. A constant has its own size."""
    low, high = np.quantile(samples, [0.05, 0.95], axis=0)
    spreads = otherwise
    for candidate in (np.abs(low), samples.std(0), (high - low) / _NORMAL_SPAN):
        spreads = np.where(candidate > 1e-9 * np.abs(low), candidate, spreads)
    return spreads


def _moments(samples: np.ndarray) -> Moments:
    low, median, high = np.quantile(samples.astype(float), [0.05, 0.5, 0.95], axis=0)
    reach = np.where(high > low, _MAX_SPANS * (high - low), np.inf)
    offsets = np.clip(samples - median, -reach, reach)
    return Moments(*(np.float32(each) for each in (len(samples), median + offsets.mean(0), offsets.var(0))))
