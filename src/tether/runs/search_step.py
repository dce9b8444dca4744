"""The training step of a search over whole episodes: play one generation, and move the search's distribution.

It takes the place of `training.step` for `CMAES`, and has the same state, checkpoints and metrics.
Seeds are known by their numbers, from 0. The first step also plays the starting policy alone, to measure it.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from tether.algorithms import cma_es
from tether.algorithms.contract import Report
from tether.compiling import Compiled
from tether.envs.seeds import Stream, derive_seed
from tether.evaluation.episode_runner import EpisodeRunner, OutOfSteps, Stopped
from tether.evaluation.episodes import Episodes
from tether.evaluation.population import Population, search_cutoff
from tether.evaluation.recorder import StepRecorder
from tether.evaluation.withholding import margins_of
from tether.limits.ranking import Outcomes
from tether.linear.recording import Recording
from tether.policy.controller import Controller
from tether.policy.explorers import Explorer
from tether.policy.networks import Normaliser
from tether.rollout.collector import Collector
from tether.rollout.record import take
from tether.runs.episode_step import EpisodeStep
from tether.spaces import Observation
from tether.training.metrics import RunningEstimates
from tether.training.plan import Plan
from tether.training.setup import Setup
from tether.training.state import Learner, State
from tether.training.warm_start import is_worse_by

# The starting policy is measured on this share of the run's steps, but on no more episodes than these.
_MEASURING_SHARE = 0.02
_MAX_MEASURED_EPISODES = 24
# The search has collapsed once the policy at its mean is this many times worse than the start, on the same seeds,
_POOR_FACTOR = 1.5
# in this many generations in a row.
_COLLAPSED_GENERATIONS = 3
# A network's normaliser is updated with this many steps of each generation.
_NORMALISED_STEPS = 1024


class SearchStep(EpisodeStep):
    def __init__(self, setup: Setup, collector: Collector, first: State) -> None:
        super().__init__(setup, first)
        assert isinstance(setup.plan.algorithm, cma_es.CMAES)
        self._algorithm = setup.plan.algorithm
        batch = collector.batch()
        self._runner = EpisodeRunner(batch, None)
        self._population = Population(batch, setup.plan.network.entries(setup.environment.spaces))
        self._normalise = Compiled(_updated_normaliser)

    def __call__(self, state: State, should_stop: Callable[[], bool]) -> tuple[State, dict[str, Any] | None]:
        self._should_stop = should_stop
        self._runner.steps = state.progress.steps
        self._population.seen = state.progress.seen
        self._failures_before = self._runner.batch.step_buffer.failures.sum()
        learner = jax.device_get(state.learner)
        estimate = learner.objective.estimator.estimate
        # Until the first episodes have been played, they are taken to end.
        episodes_end = bool(estimate.known) or not state.progress.updates
        self._runner.cutoff = search_cutoff(self._environment, self._plan.options.steps, episodes_end)
        try:
            if not state.progress.updates:
                return self._measure_start(state, learner)
            return self._play_generation(state, learner, min(float(estimate.length), self._runner.cutoff.length))
        except Stopped:
            return state, None
        except OutOfSteps:
            return state._replace(progress=state.progress._replace(steps=self._runner.steps)), None

    def _measure_start(self, state: State, learner: Learner) -> tuple[State, dict[str, Any]]:
        plan = self._plan
        search = learner.algorithm_state
        controller = search.explorer.controller
        recorder = StepRecorder()
        episodes = self._play([controller], range(1), recorder)
        count = min(int(_MEASURING_SHARE * plan.options.steps / episodes.lengths[0]), _MAX_MEASURED_EPISODES)
        if count > 1:
            episodes = episodes.followed_by(self._play([controller], range(1, count), recorder))

        law = controller.law
        recording = Recording.of(recorder.steps(), law.entries, self._environment.spaces.actions) if law else None
        search = self._with_observations(search, recorder)
        copy = state.start.controller.law if state.start and plan.started else None
        search = self._algorithm.begin(
            search,
            recording,
            copy,
            is_trained=plan.started and not law,
            moves_start=plan.network.start_position is None,
        )
        margins = margins_of(episodes, plan.limits)
        search = search._replace(
            recent_seeds=search.recent_seeds.with_seeds(range(len(margins)), margins),
            seeds_played=np.int32(len(margins)),
        )
        if state.start:
            start = state.start._replace(
                starting_return=float(episodes.returns.mean()),
                within_limits=bool((margins.mean(0) <= 0).all()),
            )
            state = state._replace(start=start)
        report = cma_es.Report(step_size=search.distribution.step_size, feasible_share=np.array(np.nan))
        return self._finish_generation(state, learner._replace(algorithm_state=search), episodes, report)

    def _play_generation(
        self, state: State, learner: Learner, episode_length: float
    ) -> tuple[State, dict[str, Any] | None]:
        plan = self._plan
        search = learner.algorithm_state
        size, new_count = self._algorithm.sizes(search, plan.options.steps / episode_length)
        hardest_seeds = search.recent_seeds.hardest_seeds(plan.limits)
        if self._runner.steps + (size + 1) * (new_count + len(hardest_seeds)) * episode_length > plan.options.steps:
            return state, None

        points = self._algorithm.ask(search, size, derive_seed(plan.options.seed, Stream.NOISE, state.progress.updates))
        normaliser = search.explorer.controller.normaliser
        members = [search.space.controller_at(point, normaliser) for point in (*points, search.distribution.mean)]
        new_seeds = range(search.seeds_played, search.seeds_played + new_count)
        recorder = StepRecorder() if self._learns_normaliser else None
        episodes = self._play(members, new_seeds, recorder)
        new = self._population.outcomes(episodes, plan.limits)
        played = [new]
        for seed in hardest_seeds:
            repeated = self._play(members, range(seed, seed + 1))
            played.append(self._population.outcomes(repeated, plan.limits))
            episodes = episodes.followed_by(repeated)

        is_poor = self._is_far_worse_than_origin(state, search, float(new.returns[:, -1].mean()), new_seeds)
        poor_generations = np.int32(search.poor_generations + 1 if is_poor else 0)
        search = search._replace(poor_generations=poor_generations)
        has_collapsed = bool(poor_generations == _COLLAPSED_GENERATIONS)
        if state.start:
            state = state._replace(start=state.start.with_collapse(has_collapsed))
        if has_collapsed:
            search, report = self._algorithm.restart(search)
        else:
            all_outcomes = Outcomes._make(np.concatenate(arrays) for arrays in zip(*played, strict=True))
            search = self._with_observations(search, recorder)
            search, report = self._algorithm.tell(
                search, points, plan.limits, all_outcomes, seeds=[*new_seeds, *hardest_seeds]
            )
        search = search._replace(seeds_played=np.int32(new_seeds.stop))
        return self._finish_generation(state, learner._replace(algorithm_state=search), episodes, report)

    def _is_far_worse_than_origin(self, state: State, search: cma_es.State, mean_return: float, seeds: range) -> bool:
        """Hard seeds lower any policy's return. So where the return looks poor, the origin plays the same seeds."""
        start = state.start
        if start is None or start.starting_return is None or not start.within_limits:
            return False
        if not is_worse_by(_POOR_FACTOR, mean_return, start.starting_return):
            return False
        origin_return = self._play([search.space.origin], seeds).returns.mean()
        return is_worse_by(_POOR_FACTOR, mean_return, origin_return)

    def _play(self, members: list[Controller], seeds: range, recorder: StepRecorder | None = None) -> Episodes:
        return self._runner.play(
            self._population.of(members),
            len(seeds) * len(members),
            sample=False,
            seed=self._plan.options.seed,
            stream=Stream.TRAINING,
            first_episode=seeds.start * len(members),
            until=self._plan.options.steps,
            allow_long_trial=False,
            should_stop=lambda _: self._should_stop(),
            step_recorder=recorder,
            repeats=len(members),
        )

    def _with_observations(self, search: cma_es.State, recorder: StepRecorder | None) -> cma_es.State:
        if not (recorder and self._learns_normaliser):
            return search
        steps = recorder.steps()
        rows = np.arange(_NORMALISED_STEPS) % len(steps.starts)
        controller = search.explorer.controller
        applied = self._environment.spaces.actions.encode(steps.action)[rows]
        normaliser = self._normalise(controller, take(steps.observation, rows), applied, steps.starts[rows])
        controller = eqx.tree_at(lambda tree: tree.normaliser, controller, jax.device_get(normaliser))
        return search._replace(explorer=Explorer(controller))

    def _finish_generation(
        self, state: State, learner: Learner, episodes: Episodes, report: Report
    ) -> tuple[State, dict[str, Any]]:
        estimates = _estimates_of(learner.algorithm_state, self._plan, episodes)
        failures = int(self._runner.batch.step_buffer.failures.sum() - self._failures_before)
        steps = self._runner.steps - state.progress.steps
        return self._finish(state, learner, episodes, estimates, report, steps, self._population.seen, failures)


def _updated_normaliser(controller: Controller, observations: Observation, applied: Any, starts: Any) -> Normaliser:
    memories = controller.memories_before(observations, applied, starts)
    return controller.normaliser.updated(controller.network_input(observations, memories))


def _estimates_of(search: cma_es.State, plan: Plan, episodes: Episodes) -> RunningEstimates:
    """The estimates for the middle of the population, from the seeds that it has lately played."""
    recent = search.recent_seeds
    costs, targets = recent.costs_and_targets(plan.limits)
    spreads = recent.known_margins.std(0)
    return RunningEstimates(
        reward=np.median(episodes.returns),
        return_std=episodes.returns.std(),
        costs=costs,
        targets=targets,
        violations=recent.levels(plan.limits) / np.where(spreads > 0, spreads, 1),
        multipliers=None,
    )
