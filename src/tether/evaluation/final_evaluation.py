"""The end of a run: selects the policy that the run returns, and evaluates it.

The selection is among the last policy, any starting policy, and the candidates: earlier policies that training kept.
"""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from tether import phases
from tether.envs.adapters.instance import raw_action_nearest_zero
from tether.envs.checks.concerns import Concern, unused_range_concerns
from tether.envs.environment import MAX_EPISODE_STEPS, Environment
from tether.envs.seeds import Stream, verdict_seed
from tether.errors import RunFailed
from tether.evaluation import side_by_side
from tether.evaluation.batch_controllers import ConstantBatchController
from tether.evaluation.comparison import START_IS_KEPT
from tether.evaluation.compiled_episodes import CompiledEpisodes
from tether.evaluation.episode_runner import DEFAULT_CUTOFF, EpisodeCutoff, EpisodeRunner
from tether.evaluation.episodes import Episodes
from tether.evaluation.evaluation import Contender, Evaluation, run_evaluation
from tether.evaluation.schedule import (
    COMPARED_EPISODES,
    DEFAULT_EPISODES,
    START_EPISODES,
    Schedule,
    SelectionSteps,
    describe_budget,
    describe_limit,
    never_chance,
    risk_of,
    verdict_steps,
)
from tether.evaluation.search import Searcher
from tether.evaluation.selection import PolicyChoice, select
from tether.evaluation.traces import Trace, record_traces
from tether.evaluation.worst_case import WorstCase
from tether.limits.limit import NEVER_CHANCE
from tether.linear import laws
from tether.policy.controller import weights_digest
from tether.policy.input_range import InputRange
from tether.rollout.collector import Collector
from tether.spaces import Spaces
from tether.training.metrics import recent_return
from tether.training.plan import Plan
from tether.training.setup import Setup
from tether.training.state import State, input_range_of
from tether.training.warm_start import WarmStart

# With no limits, the last policy is compared with earlier ones only if its return has fallen by this share of theirs.
_MIN_FALL = 0.03
# If no episode ended in training, the cut-off length is this share of the run's steps.
_CUTOFF_SHARE = 1 / 200
_MIN_CUTOFF = 100
# If no episode ended in training, one long trial episode tests whether any does. It may last at least this many steps.
_MIN_TRIAL_LENGTH = 20_000
# Selection often plays only a few episodes at once, and every step of a larger batch would be slower for them.
_MAX_ENVS = 128
_REPORT_SECONDS = 0.2


class SequentialTest(NamedTuple):
    """The test of one policy's limits, which a resumed run can continue with more episodes."""

    weights: str  # the digest of the policy's weights
    sample: bool
    risk: float  # the chance of a false `met` that the test is allowed
    episodes: Episodes

    def is_of(self, choice: PolicyChoice) -> bool:
        return self.weights == weights_digest(choice.controller) and self.sample == choice.sample


class VerdictHistory(NamedTuple):
    """What a run's earlier verdicts mean for its next one.

    Attributes:
        risk: The chance of a false `met` that is allowed to a policy which has not been tested yet.
        test: The run's latest test.
        choice: The policy that the run has already returned, if it has learned nothing since.
        episodes: How many episodes that policy was evaluated on.
    """

    risk: float
    test: SequentialTest | None = None
    choice: PolicyChoice | None = None
    episodes: int = 0

    def test_of(self, choice: PolicyChoice | None) -> SequentialTest | None:
        """The test to continue, if the latest test was of that policy."""
        if self.test and choice and self.test.is_of(choice):
            return self.test
        return None

    @property
    def next_risk(self) -> float:
        """The risk of the next verdict, as far as is known before a policy is selected."""
        test = self.test_of(self.choice)
        return test.risk if test else self.risk


class FinalResult(NamedTuple):
    """The policy that a run returns, and what is known about it."""

    choice: PolicyChoice
    evaluation: Evaluation | None = None
    selection_steps: int = 0
    concerns: tuple[Concern, ...] = ()
    test: SequentialTest | None = None
    is_new_test: bool = False  # a policy was tested for the first time, which uses up some of the run's risk
    traces: Sequence[Trace] = ()
    input_range: InputRange | None = None  # with which a guard was evaluated

    @property
    def steps(self) -> int:
        """All the environment steps that were taken after training."""
        return self.selection_steps + (self.evaluation.steps if self.evaluation else 0)


def announcement(plan: Plan, environment: Environment, history: VerdictHistory) -> list[str]:
    """The lines that tell the user, before training, what the limits mean and what evaluating them will take."""
    if not plan.limits:
        return []
    risk = history.next_risk
    schedule = _schedule_of(plan, environment, risk)
    schedule = schedule._replace(
        first=max(schedule.first, history.episodes),
        max_episodes=max(schedule.max_episodes, history.episodes),
    )
    lines = [
        describe_limit(limit, cost, WorstCase.of(limit, environment), schedule)
        for limit, cost in zip(plan.limits, environment.costs, strict=True)
    ]
    if plan.options.eval_episodes == 0:
        verdict = "new verdict" if history.episodes else "verdict"
        return [*lines, f"with eval_episodes=0 there will be no {verdict}."]
    if risk < risk_of(0):
        lines.append("this verdict is one of several. It is stricter, so that 95% holds over them all.")
    selection = _selection_steps_of(plan, environment, plan.options.steps)
    return [*lines, describe_budget(schedule, selection.total, plan.started or bool(plan.network.linear))]


def _compiled_episodes(plan: Plan, environment: Environment) -> CompiledEpisodes | None:
    return None if plan.options.sample else CompiledEpisodes.of(environment, plan.limits)


def _selection_steps_of(plan: Plan, environment: Environment, training_steps: int) -> SelectionSteps:
    compiled = _compiled_episodes(plan, environment)
    if compiled:
        return SelectionSteps.compiled(plan.limits, compiled.loop.steps)
    return SelectionSteps.of(plan.limits, training_steps)


def _schedule_of(plan: Plan, environment: Environment, risk: float, episode_length: float | None = None) -> Schedule:
    episodes = plan.options.eval_episodes
    if not episodes and plan.started and not plan.limits:
        # The result will be compared with the controller that the run started from.
        episodes = COMPARED_EPISODES
    schedule = Schedule.of(plan.limits, episodes, verdict_steps(plan.options.steps), episode_length, risk)
    compiled = _compiled_episodes(plan, environment)
    return schedule.compiled(plan.limits, compiled.loop.steps) if compiled else schedule


def without_evaluation(setup: Setup, state: State) -> FinalResult:
    """Choose a policy from the statistics of training alone.

    Under limits, this is the best checkpoint by its training costs, acting as it did when those were measured.
    Otherwise it is the last policy, or the starting policy if that had a higher return.
    """
    plan = setup.plan
    sample = plan.options.sample
    if sample is None:
        sample = bool(plan.limits) and not plan.enforces_deterministically(setup.environment)

    if (plan.limits or plan.plays_own_episodes) and state.candidates:
        best = state.candidates[0]  # training keeps the first as the fallback
        choice = PolicyChoice(controller=best.controller, steps=best.steps, sample=sample)
    elif state.start and state.start.had_higher_return_than(recent_return(state.progress.recent)):
        choice = _starting_policy(plan, state.start)
    else:
        choice = PolicyChoice(controller=state.controller, steps=state.progress.steps, sample=sample)
    return FinalResult(choice)


def _starting_policy(plan: Plan, start: WarmStart) -> PolicyChoice:
    sample = start.sample if plan.options.sample is None else plan.options.sample
    return PolicyChoice(controller=start.controller, steps=0, sample=sample)


def select_and_evaluate(
    setup: Setup,
    state: State,
    collector: Collector,
    baseline: Contender | None,
    history: VerdictHistory,
    stop: Callable[[], bool],
    show: Callable[[str], None],
    wants_traces: bool = False,
) -> FinalResult:
    """Select the policy that the run returns, and evaluate it on fresh episodes.

    Args:
        setup: The run's plan and environment.
        state: The state at the end of training.
        collector: Its batch of environments plays the episodes.
        baseline: A controller to compare the policy with.
        history: The run's earlier verdicts.
        stop: Returns True once the user has asked to stop.
        show: Is given a line of progress from time to time.
        wants_traces: Whether to play two of the episodes again, and record them for the report.

    Raises:
        Stopped: `stop` returned True.
    """
    choice = history.choice or without_evaluation(setup, state).choice
    if setup.plan.options.eval_episodes == 0:
        return FinalResult(choice)
    evaluator = _FinalEvaluator(setup, state, collector, stop, show)
    if not history.choice:
        choice = evaluator.select_policy(choice, history.risk)
    return evaluator.evaluate(choice, baseline, history, wants_traces)


class _FinalEvaluator:
    """Plays the episodes of selection and of the verdict, and keeps the best estimate of an episode's length."""

    def __init__(
        self, setup: Setup, state: State, collector: Collector, stop: Callable[[], bool], show: Callable[[str], None]
    ) -> None:
        self._plan = setup.plan
        self._environment = setup.environment
        self._state = state
        self._input_range = input_range_of(setup, state)
        self._stop = stop
        self._show = show
        self._training_estimate = jax.device_get(state.learner.objective.estimator.estimate)
        ended_in_training = bool(self._training_estimate.known)

        time_limit = setup.environment.step_limit
        cutoff = None if time_limit else _cutoff(setup.plan, ended_in_training)
        batch = collector.batch()
        compiled = _compiled_episodes(setup.plan, setup.environment)
        if not compiled and setup.environment.evaluation_envs > max(batch.num_envs, Environment.evaluation_envs):
            # A plant's compiled batch holds nothing that needs to be closed.
            batch = setup.environment.open(min(setup.environment.evaluation_envs, _MAX_ENVS))
        self._runner = EpisodeRunner(batch, cutoff, compiled)
        self._may_never_end = cutoff is not None and not ended_in_training
        if ended_in_training:
            self._episode_length = float(self._training_estimate.length)
        elif cutoff:
            self._episode_length = float(cutoff.length)
        else:
            self._episode_length = float(time_limit or 0)

    @phases.during("selection")
    def select_policy(self, default: PolicyChoice, risk: float) -> PolicyChoice:
        """Run checkpoint selection, or return `default` where selection is not worth its steps."""
        plan = self._plan
        steps = self._selection_steps()
        if not self._is_selection_worthwhile(steps):
            return default
        should_stop = self._progress_reporter(
            lambda used: f"choosing a policy: {used:,} of up to {steps.total:,} steps"
        )

        def play(choice: PolicyChoice, count: int, first_episode: int, until: int) -> Episodes:
            return self._runner.play(
                choice.controller,
                count,
                sample=choice.sample,
                seed=plan.options.seed,
                stream=Stream.SELECTION,
                first_episode=first_episode,
                until=until,
                allow_long_trial=False,
                should_stop=should_stop,
            )

        schedule = _schedule_of(plan, self._environment, risk, self._episode_length)
        verdict_episodes = schedule.expected_episodes(self._episode_length)
        compiled = self._runner.compiled
        chance = never_chance(compiled.loop.steps) if compiled else NEVER_CHANCE
        choices = _choices(plan, self._state, default)
        start = next((choice for choice in choices if plan.started and not choice.steps), None)
        choice, measured_length = select(play, choices, plan.limits, steps, verdict_episodes, start, chance)
        if measured_length:
            self._episode_length = measured_length
        return choice

    def _selection_steps(self) -> SelectionSteps:
        plan = self._plan
        training_steps = plan.options.steps if plan.limits else self._state.progress.steps
        steps = _selection_steps_of(plan, self._environment, training_steps)
        if self._state.start:
            return steps.with_start(int(START_EPISODES * self._episode_length), plan.options.steps)
        return steps

    def _is_selection_worthwhile(self, steps: SelectionSteps) -> bool:
        limits = self._plan.limits
        if limits:
            # Episodes that are cut off do not show their sums, so they can be ranked only under limits per step.
            return not self._may_never_end or all(limit.per == "step" for limit in limits)
        if self._state.start or self._plan.plays_own_episodes:
            return True
        # `rate[0]` is the mean reward per step, and a candidate's `reward` is its estimated return.
        last_return = float(self._training_estimate.rate[0] * self._training_estimate.length)
        has_fallen = any(
            candidate.reward - last_return > _MIN_FALL * abs(candidate.reward) for candidate in self._state.candidates
        )
        return has_fallen and steps.comparison / self._episode_length >= DEFAULT_EPISODES

    def evaluate(
        self, choice: PolicyChoice, baseline: Contender | None, history: VerdictHistory, wants_traces: bool
    ) -> FinalResult:
        """Evaluate the selected policy. If the run's latest test was of the same policy, that test is continued."""
        plan = self._plan
        runner = self._runner
        runner.recent_actions.clear()
        activity = "evaluating its limits" if plan.limits else "evaluating"
        should_stop = self._progress_reporter(lambda used: f"{activity}: {used:,} steps")
        weights = weights_digest(choice.controller)
        play = functools.partial(
            runner.play, seed=verdict_seed(weights), stream=Stream.VERDICT, should_stop=should_stop
        )
        if plan.limits and self._may_never_end:
            # Play one episode to measure its length, which decides how many episodes fit in the budget of steps.
            probe = play(choice.controller, 1, sample=choice.sample, stream=Stream.PROBE)
            self._episode_length = float(probe.lengths[0])

        earlier_test = history.test_of(choice)
        schedule = self._verdict_schedule(earlier_test.risk if earlier_test else history.risk, history.episodes)
        if baseline and baseline.external and runner.num_envs > 1:
            side_by_side.allow_if_quicker(baseline.external, self._environment, schedule.first)
        baseline_errors: list[RunFailed] = []
        traces: list[Trace] = []
        concerns: list[Concern] = []

        def look_closer(episodes: Episodes, contenders: list[Contender]) -> None:
            spaces = self._environment.spaces
            # A linear law scales its own moves, whatever range the actuator has.
            range_concerns = [] if plan.network.linear else _check_action_range(runner, spaces)
            # The verdicts do not depend on these episodes, so a simulator that fails now must not cost the run those.
            with runner.for_another_controller(), contextlib.suppress(RunFailed):
                if wants_traces:
                    track = plan.network.pairs
                    traces.extend(record_traces(play, episodes, plan.limits, self._environment, track, contenders))
                if range_concerns and _is_zero_action_better(runner, play, episodes):
                    range_concerns = []
            concerns.extend(range_concerns)

        evaluation = run_evaluation(
            self._environment,
            runner,
            play,
            plan.limits,
            schedule,
            Contender(controller=choice.controller.with_input_range(self._input_range), sample=choice.sample),
            baseline=baseline,
            earlier=earlier_test.episodes if earlier_test else None,
            keeps_episodes=True,
            on_baseline_failure=baseline_errors.append,
            after_playing=look_closer,
            searcher=Searcher(self._environment, plan.limits, plan.network.pairs, self._stop)
            if plan.options.search
            else None,
        )

        for error in baseline_errors:
            concerns.append(Concern("note", f"the result could not be compared with its start: {error}"))
        result = FinalResult(
            choice=choice,
            evaluation=_with_note_if_start_is_kept(evaluation, choice, self._state.start),
            selection_steps=runner.steps - evaluation.steps,
            concerns=tuple(concerns),
            traces=[*traces, *(evaluation.search.traces if evaluation.search else ())],
            input_range=self._input_range,
        )
        if not plan.limits or evaluation.played is None:
            return result
        test = SequentialTest(weights=weights, sample=choice.sample, risk=schedule.risk, episodes=evaluation.played)
        return result._replace(test=test, is_new_test=earlier_test is None)

    def _verdict_schedule(self, risk: float, min_episodes: int) -> Schedule:
        schedule = _schedule_of(self._plan, self._environment, risk, self._episode_length)
        schedule = schedule._replace(first=max(schedule.first, min_episodes))
        if self._runner.long_run_means is not None:
            # The long trial did not end. So no sum can be evaluated, and a mean per step stays as uncertain as that
            # one trial leaves it. More episodes would decide little.
            return schedule.with_exactly(schedule.first)
        return schedule

    def _progress_reporter(self, describe: Callable[[int], str]) -> Callable[[int], bool]:
        """Make a `should_stop` for the runner, which also shows how many steps have been taken from now on."""
        steps_before = self._runner.steps
        next_report = 0.0

        def should_stop(steps: int) -> bool:
            nonlocal next_report
            now = time.monotonic()
            if now >= next_report:
                self._show(describe(steps - steps_before))
                next_report = now + _REPORT_SECONDS
            return self._stop()

        return should_stop


def _cutoff(plan: Plan, ended_in_training: bool) -> EpisodeCutoff:
    """How far to play the episodes of an environment that has no time limit."""
    if ended_in_training or not plan.limits:
        return EpisodeCutoff()
    steps = plan.options.steps
    length = min(max(int(_CUTOFF_SHARE * steps), _MIN_CUTOFF), DEFAULT_CUTOFF)
    if any(limit.per == "episode" for limit in plan.limits):
        return EpisodeCutoff(length=length, trial_length=MAX_EPISODE_STEPS)
    return EpisodeCutoff(length=length, trial_length=min(max(steps, _MIN_TRIAL_LENGTH), MAX_EPISODE_STEPS))


def _choices(plan: Plan, state: State, default: PolicyChoice) -> list[PolicyChoice]:
    """The candidates for selection, the most promising first.

    If the limits were enforced on the sampling policy, each checkpoint is also tried deterministically, unless the
    user has set `sample`.
    """
    controllers_by_steps = {state.progress.steps: state.controller}
    for candidate in state.candidates:
        controllers_by_steps[candidate.steps] = candidate.controller

    samples = default.sample if plan.limits else bool(plan.options.sample)
    sample_options = [True, False] if samples and plan.options.sample is None else [samples]
    choices = [
        PolicyChoice(controller=controller, steps=steps, sample=sample)
        for steps, controller in controllers_by_steps.items()
        for sample in sample_options
    ]
    if state.start:
        choices.insert(1, _starting_policy(plan, state.start))
    if plan.plays_own_episodes and state.start and state.controller.law and state.progress.updates > 1:
        # A more cautious law may keep a limit that the last one just breaks.
        copy = state.start.controller.law if plan.started else None
        cautious = state.controller.with_law(laws.more_cautious(state.controller.law, copy))
        choices.insert(2, choices[0]._replace(controller=cautious))
    return choices


def _with_note_if_start_is_kept(evaluation: Evaluation, choice: PolicyChoice, start: WarmStart | None) -> Evaluation:
    comparison = evaluation.against
    if not (comparison and start and choice.controller is start.controller):
        return evaluation
    message = f"{START_IS_KEPT} {start.name}, so that is kept. {comparison.message}"
    return dataclasses.replace(evaluation, against=dataclasses.replace(comparison, message=message))


def _check_action_range(runner: EpisodeRunner, spaces: Spaces) -> list[Concern]:
    """Return a warning if the policy's latest continuous actions left much of their range unused."""
    if not runner.recent_actions:
        return []
    parts = [np.concatenate(steps) for steps in zip(*runner.recent_actions, strict=True)]
    continuous = spaces.actions.encode(parts)[:, : spaces.actions.continuous]
    return list(unused_range_concerns(spaces, continuous.min(0), continuous.max(0)))


def _is_zero_action_better(runner: EpisodeRunner, play: Callable[..., Episodes], episodes: Episodes) -> bool:
    """Whether doing nothing beats the policy. A policy near zero is then right, and a narrower range is no remedy."""
    actions = runner.batch.spaces.actions
    if actions.choices:
        return False
    count = min(episodes.num_episodes, DEFAULT_EPISODES)
    idle = ConstantBatchController(runner.batch, raw_action_nearest_zero(actions))
    idle_returns = play(idle, count, sample=False, allow_long_trial=False).returns
    return idle_returns.mean() > episodes.returns[:count].mean()
