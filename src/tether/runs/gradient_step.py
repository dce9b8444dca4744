"""The training step of `ModelGradient`: a round of updates, and then a test of the policy on new, whole episodes.

The test gives the metrics, moves the back-offs of the limits, and finds the worst episodes for the updates to replay.
The first step only measures the scales, and tests the starting policy.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from tether.algorithms import model_gradient
from tether.algorithms.model_gradient import EARLY_SHARE, LOOSENESS, ModelGradient, Starts
from tether.algorithms.parts.windows import Chance
from tether.compiling import Compiled, compile_together
from tether.envs.seeds import Stream, derive_seed
from tether.errors import TetherError
from tether.evaluation.compiled_episodes import CompiledEpisodes, Played
from tether.evaluation.episode_runner import EpisodeRunner
from tether.evaluation.episodes import Episodes
from tether.evaluation.recorder import StepRecorder
from tether.evaluation.schedule import never_chance
from tether.evaluation.withholding import costs_of
from tether.evaluation.worst_episodes import WorstEpisodes
from tether.limits.penalties import Penalties, Tested
from tether.linear import laws
from tether.linear.recording import Recording
from tether.linear.search_space import LawSpace, nearest_allowed
from tether.plants.compiled import double_precision
from tether.plants.episode import Draws
from tether.policy.explorers import Explorer
from tether.runs.episode_step import EpisodeStep
from tether.training.metrics import RunningEstimates
from tether.training.setup import Setup
from tether.training.state import State

_ROUNDS = 40
# The tests take this share of the run's steps.
_TEST_SHARE = 0.1
# Under a limit on an event, that share rises through this range over these numbers of steps. A step of a test takes
# a tenth of the time that a step of an update does, but a short run needs its steps for the updates.
_EVENT_TEST_SHARES = (0.3, 0.65)
_EVENT_TEST_STEPS = (1e6, 1e7)
_MIN_TEST_EPISODES = 4
# Where the worst episodes are replayed, this share of a test searches near them.
_SEARCHED_SHARE = 0.25
# A linear law's directions are found from this share of the run's steps, and from no more episodes than these.
_RECORDING_SHARE = 0.02
_MAX_RECORDED_EPISODES = 24
# A projection onto the allowed laws moves by this factor at a time.
_LAW_SHRINK = 0.99
# The mean of a cost is held by the updates in about this share of the run, at its end.
_LATE_SHARE = 0.1
_EXTREME_SHARE = 0.01


class GradientStep(EpisodeStep):
    def __init__(self, setup: Setup, first: State) -> None:
        super().__init__(setup, first)
        plan = setup.plan
        episodes = CompiledEpisodes.of(setup.environment, plan.limits)
        assert episodes and isinstance(plan.algorithm, ModelGradient)
        self._algorithm = plan.algorithm
        self._episodes = episodes
        self._loop = loop = episodes.loop
        update = functools.partial(plan.algorithm.update, loop, episodes.smooth)
        self._update = Compiled(update, double_precision=True, compiles_quickly=True)

        budget = plan.options.steps
        test_share = _TEST_SHARE
        if any(limit.on_event for limit in plan.limits):
            test_share = float(np.interp(budget, _EVENT_TEST_STEPS, _EVENT_TEST_SHARES))
        tested = max(int(test_share * budget / _ROUNDS / loop.steps), _MIN_TEST_EPISODES)
        replayed = len(first.learner.algorithm_state.worst_draws.shares)
        self._searched_episodes = int(_SEARCHED_SHARE * tested) if replayed else 0
        self._new_episodes = tested - self._searched_episodes
        self._test_steps = (tested + replayed) * loop.steps
        self._update_steps = math.prod(plan.shape)
        self._round_updates = max(1, round(self._test_steps * (1 - test_share) / test_share / self._update_steps))
        self._late_episodes = _LATE_SHARE * (1 - test_share) * budget / loop.steps
        self._recorded_episodes = int(np.clip(_RECORDING_SHARE * budget / loop.steps, 1, _MAX_RECORDED_EPISODES))

        needed = first.progress.steps + self._test_steps + self._update_steps + self._recorded_episodes * loop.steps
        if not first.progress.updates and needed > budget:
            raise TetherError(f"ModelGradient takes {needed:,} steps to make its first update. Set steps to more.")
        own = jax.device_get(first.learner.algorithm_state)
        rng = np.random.default_rng(0)
        compile_together(
            lambda: self._updated(own, rng, update=0, progress=0, is_fresh=True),
            lambda: self._play(own, loop.random_draws(rng, 1, loop.steps)),
        )

    def __call__(self, state: State, should_stop: Callable[[], bool]) -> tuple[State, dict[str, Any] | None]:
        plan = self._plan
        affordable = (plan.options.steps - state.progress.steps - self._test_steps) // self._update_steps
        if affordable < 1 or should_stop():
            return state, None
        learner = jax.device_get(state.learner)
        own = learner.algorithm_state
        rng = np.random.default_rng(derive_seed(plan.options.seed, Stream.TRAINING, state.progress.updates))

        is_first = not state.progress.updates
        steps = 0
        if is_first and own.law_space:
            own, steps = self._with_law_space(state, own)
        count = 1 if is_first else min(self._round_updates, affordable)
        first_update = max(state.progress.updates - 1, 0) * self._round_updates
        updated = own
        all_starts = []
        for index in range(count):
            progress = (state.progress.steps + steps + self._test_steps * index / count) / plan.options.steps
            updated, starts, *samples = self._updated(updated, rng, first_update + index, progress, not state.start)
            all_starts.append(starts)
            steps += self._update_steps
            if should_stop():
                return state, None

        if not is_first:
            own = _with_costates(_with_law_at_point(jax.device_get(updated)), all_starts)
        if is_first or progress < EARLY_SHARE:
            window, inputs = jax.device_get(samples)
            inputs = inputs if self._learns_normaliser else None
            own = self._algorithm.rescaled(self._loop, self._episodes.smooth, own, window, inputs)
        own, episodes, estimates, seen = self._tested(own, rng, earlier_tests=state.progress.updates)
        if state.start:
            state, own = _after_watching_for_collapse(state, own, estimates)
        report = model_gradient.Report(gradient_norm=own.gradient_norm, back_offs=own.penalties.back_offs)
        learner = learner._replace(algorithm_state=own)
        return self._finish(state, learner, episodes, estimates, report, steps + self._test_steps, seen)

    def _updated(
        self, own: model_gradient.State, rng: np.random.Generator, update: int, progress: float, is_fresh: bool
    ) -> Any:
        window, batch = self._plan.shape
        schedule = self._algorithm.schedule(self._loop, batch, update, progress, is_fresh)
        with double_precision():
            return self._update(own, Chance.drawn(rng, self._loop, window, batch), schedule)

    def _play(self, own: model_gradient.State, draws: Draws) -> Played:
        return self._episodes.play(own.explorer.controller, draws, own.penalties.scales, LOOSENESS)

    def _with_law_space(self, state: State, own: model_gradient.State) -> tuple[model_gradient.State, int]:
        """Record the starting law, and find the directions in which to change it. Also give the steps that took."""
        plan = self._plan
        controller = own.explorer.controller
        assert controller.law
        recorder = StepRecorder()
        with contextlib.closing(self._environment.open(plan.shape[1])) as batch:
            runner = EpisodeRunner(batch, None)
            play = functools.partial(runner.play, sample=False, seed=plan.options.seed, stream=Stream.TRAINING)
            play(controller, self._recorded_episodes, step_recorder=recorder)
        recording = Recording.of(recorder.steps(), controller.law.entries, self._loop.actions)
        copy = state.start.controller.law if state.start and plan.started else None
        moves_start = plan.network.start_position is None
        space = LawSpace.around(controller.law, recording, copy, self._algorithm.max_chatter, moves_start)
        return own._replace(law_space=space), runner.steps

    def _tested(
        self, own: model_gradient.State, rng: np.random.Generator, earlier_tests: int
    ) -> tuple[model_gradient.State, Episodes, RunningEstimates, Any]:
        limits = self._plan.limits
        loop = self._loop
        draws = loop.random_draws(rng, self._new_episodes, loop.steps)
        played = self._play(own, draws)
        episodes = Episodes.of_played(played, np.arange(self._new_episodes), self._new_episodes)
        found_margins = played.scaled_margins
        if len(own.worst_draws.shares):
            worst = WorstEpisodes(loop, functools.partial(self._play, own), own.penalties.on_event)
            worst_draws, found_margins = worst.updated(own.worst_draws, draws, played, self._searched_episodes, rng)
            own = own._replace(worst_draws=worst_draws)
        tested = Tested(
            costs=episodes.totals[:, 1:] * [limit.sign for limit in limits],
            lengths=np.maximum(episodes.lengths, 1),
            margins=played.scaled_margins,
            found_margins=found_margins,
            count_so_far=self._new_episodes * (1 + earlier_tests if len(own.worst_draws.shares) else 1),
            was_negative=np.array([costs.signed for costs in costs_of(episodes, limits)], bool),
        )
        penalties, violations = own.penalties.adapted(limits, tested, never_chance(loop.steps), self._late_episodes)
        if not earlier_tests:
            penalties = penalties._replace(back_offs=own.penalties.back_offs)
        own = own._replace(penalties=penalties)

        # A policy whose episodes fail must not be taken for one that is inside the limits.
        violations = np.append(violations, played.has_failed.mean())
        # Only this test counts as seen, and not its extremes, since a diverged episode would make any input usual.
        lowest, highest = played.observation_range.swapaxes(0, 1)
        seen = [np.quantile(lowest, _EXTREME_SHARE, 0).tolist(), np.quantile(highest, 1 - _EXTREME_SHARE, 0).tolist()]
        return own, episodes, self._estimates(episodes, penalties, violations), seen

    def _estimates(self, episodes: Episodes, penalties: Penalties, violations: np.ndarray) -> RunningEstimates:
        levels = []
        targets = []
        for index, costs in enumerate(costs_of(episodes, self._plan.limits)):
            limit = costs.limit
            mean = costs.values.sum() / np.maximum(costs.denominators.sum(), 1)
            levels.append(mean if limit.chance is None else costs.broken.mean())
            steps = 1 if limit.per == "step" else episodes.lengths.mean()
            targets.append(limit.level if penalties.on_event[index] else limit.sign * penalties.targets[index] * steps)
        return RunningEstimates(
            reward=episodes.returns.mean(),
            return_std=episodes.returns.std(),
            costs=np.array(levels),
            targets=np.array(targets),
            violations=violations,
            multipliers=penalties.multipliers,
        )


def _with_law_at_point(own: model_gradient.State) -> model_gradient.State:
    if own.law_space is None:
        return own
    point = nearest_allowed(own.law_space, own.law_point, _LAW_SHRINK).astype(np.float32)
    controller = own.explorer.controller.with_law(laws.as_float32(own.law_space.law_at(point)))
    return own._replace(explorer=Explorer(controller), law_point=point)


def _with_costates(own: model_gradient.State, all_starts: list[Starts]) -> model_gradient.State:
    is_continued, features, gradients = (np.concatenate(arrays) for arrays in zip(*all_starts, strict=True))
    if not (own.costates and is_continued.any()):
        return own
    return own._replace(costates=own.costates.fitted(features[is_continued], gradients[is_continued].astype(float)))


def _after_watching_for_collapse(
    state: State, own: model_gradient.State, estimates: RunningEstimates
) -> tuple[State, model_gradient.State]:
    """The first test measures the start. After a collapse, training goes on from the start with half the step size."""
    start = state.start
    assert start
    if not state.progress.updates:
        start = start._replace(
            starting_return=float(estimates.reward),
            starting_std=float(estimates.return_std),
            within_limits=bool((estimates.costs <= estimates.targets).all() or (estimates.violations <= 0).all()),
        )
    if start.is_collapse(float(estimates.reward)):
        start = start._replace(collapses=start.collapses + 1)
        own = own._replace(
            explorer=Explorer(start.controller),
            law_point=jax.tree.map(np.zeros_like, own.law_point),
            step_fraction=np.float32(own.step_fraction / 2),
        )
        own = _with_law_at_point(own)
    return state._replace(start=start), own
