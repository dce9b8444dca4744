"""After training: settles which policy the run returns, and evaluates it."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from tether.envs.checks.concerns import Concern, of_actions_taken
from tether.envs.environment import LONGEST_EPISODE, Environment
from tether.envs.seeds import Stream, own_seed
from tether.errors import RunFailed
from tether.evaluation import schedule
from tether.evaluation.episodes import DEFAULT_CUTOFF, EpisodeCutoff, EpisodeRunner, Episodes
from tether.evaluation.evaluation import Contender, Evaluation, run_evaluation
from tether.evaluation.schedule import COMPARED_EPISODES, DEFAULT_EPISODES, Schedule, SelectionSteps
from tether.evaluation.selection import PolicyChoice, select
from tether.evaluation.worst_case import WorstCase
from tether.policy.controller import weights_digest
from tether.rollout.collector import Collector
from tether.training.metrics import recent_return
from tether.training.plan import Plan
from tether.training.setup import Setup
from tether.training.state import State
from tether.training.warm_start import WarmStart

# With no limits, the last policy is compared with earlier ones only if its return has fallen by this share of theirs.
_FALL = 0.03
# Where no episode has ended, a stretch is this share of the run's steps, and the scout plays as many as the run did.
# Each has at least this many.
_STRETCH_SHARE, _SHORTEST_STRETCH, _SHORTEST_SCOUT = 1 / 200, 100, 20_000
_REPORT_SECONDS = 0.2
# Where the first policy is a candidate, the race has about this many episodes however short the run was.
_FEWEST_RACED = 100


class SequentialTest(NamedTuple):
    """The test of one policy's limits: its risk of a false `met`, and the episodes that it has had."""

    weights: str
    sample: bool
    risk: float
    episodes: Episodes

    def is_of(self, choice: PolicyChoice) -> bool:
        return (self.weights, self.sample) == (weights_digest(choice.controller), choice.sample)


class VerdictHistory(NamedTuple):
    """What a run brings to its next verdict.

    `risk` is what a policy that has not been tested may take. `test` is the run's latest test. `choice` is the policy
    that the run has shipped, if it has learned nothing since, and `episodes` is how many that policy was judged on.
    """

    risk: float
    test: SequentialTest | None = None
    choice: PolicyChoice | None = None
    episodes: int = 0

    @property
    def next_risk(self) -> float:
        """The risk of the next verdict, as far as is known before a policy is chosen."""
        return self.test.risk if self.test and self.choice and self.test.is_of(self.choice) else self.risk


class FinalResult(NamedTuple):
    """`is_new_test` says that a policy was tested for the first time, which uses up some of the run's risk."""

    choice: PolicyChoice
    evaluation: Evaluation | None
    selection_steps: int = 0
    concerns: tuple[Concern, ...] = ()
    test: SequentialTest | None = None
    is_new_test: bool = False

    @property
    def steps(self) -> int:
        return self.selection_steps + (self.evaluation.steps if self.evaluation else 0)


def schedule_of(plan: Plan, risk: float, length: float | None = None) -> Schedule:
    steps = schedule.verdict_steps(plan.options.steps)
    episodes = plan.options.eval_episodes or (COMPARED_EPISODES if plan.started and not plan.limits else None)
    return Schedule.of(plan.limits, episodes, steps, length, risk)


def announcement(plan: Plan, environment: Environment, history: VerdictHistory) -> list[str]:
    """What the limits mean, and what judging them will take."""
    risk = history.next_risk
    planned = schedule_of(plan, risk)
    planned = planned._replace(first=max(planned.first, history.episodes), most=max(planned.most, history.episodes))
    lines = [schedule.described(limit, WorstCase.of(limit, environment), planned) for limit in plan.limits]
    if lines and plan.options.eval_episodes == 0:
        return [*lines, f"with eval_episodes=0 there will be no {'new ' if history.episodes else ''}verdict."]
    if lines and risk < schedule.risk_of(0):
        lines.append("this verdict is one of several. It is stricter, so that 95% holds over them all.")
    return [*lines, schedule.budget(plan.limits, planned, plan.options.steps)] if lines else []


def without_evaluation(setup: Setup, state: State) -> FinalResult:
    """The last policy, or the first if that earned more in training. Under limits, it is the best by its training
    costs, acting as it did when they were measured.
    """
    plan = setup.plan
    sample = not plan.enforces_deterministically(setup.environment) and bool(plan.limits)
    sample = sample if plan.options.sample is None else plan.options.sample
    if plan.limits and state.candidates:
        return FinalResult(PolicyChoice(state.candidates[0].controller, state.candidates[0].steps, sample), None)
    if state.start and state.start.earned_more_than(recent_return(state.progress.recent)):
        return FinalResult(_first(plan, state.start), None)
    return FinalResult(PolicyChoice(state.controller, state.progress.steps, sample), None)


def _first(plan: Plan, start: WarmStart) -> PolicyChoice:
    return PolicyChoice(start.controller, 0, start.sample if plan.options.sample is None else plan.options.sample)


def select_and_evaluate(
    setup: Setup,
    state: State,
    collector: Collector,
    rival: Contender | None,
    history: VerdictHistory,
    stop: Callable[[], bool],
    show: Callable[[str], None],
) -> FinalResult:
    """It is compared with a `rival`. `show` is told the progress."""
    plan, environment = setup.plan, setup.environment
    choice = history.choice or without_evaluation(setup, state).choice
    if plan.options.eval_episodes == 0:
        return FinalResult(choice, None)
    estimate = jax.device_get(state.learner.objective.estimator.estimate)
    ends = bool(estimate.known)
    reach = None if environment.cap else _reach(plan, ends)
    steps = SelectionSteps.of(plan.limits, plan.options.steps if plan.limits else state.progress.steps)
    length = float(estimate.length) if ends else float(reach.stretch if reach else environment.cap or 0)
    if state.start:
        steps = steps.at_least(int(_FEWEST_RACED * length), plan.options.steps)
    runner = EpisodeRunner(collector.batch(), reach)

    choosing = _watch(f"choosing a policy: {{:,}} of up to {sum(steps):,} steps", 0, stop, show)

    def play(choice: PolicyChoice, count: int, first: int, until: int) -> Episodes:
        how = {"stream": Stream.SELECTION, "first_episode": first, "until": until, "scouting": False, "watch": choosing}
        return runner.play(choice.controller, count, sample=choice.sample, seed=plan.options.seed, **how)  # type: ignore[arg-type]

    if plan.limits:
        worthwhile = ends or not reach or all(limit.per == "step" for limit in plan.limits)
    else:
        reward = float(estimate.rate[0] * estimate.length)
        fallen = any(x.reward - reward > _FALL * abs(x.reward) for x in state.candidates)
        worthwhile = bool(state.start) or (fallen and steps.race / length >= DEFAULT_EPISODES)
    if worthwhile and not history.choice:
        expected = schedule_of(plan, history.risk, length).expected_episodes(length)
        choice, seen = select(play, _choices(plan, state, choice), plan.limits, steps, expected)
        length = seen or length
    runner.actions.clear()
    spent = runner.steps
    watch = _watch(("judging its limits" if plan.limits else "evaluating") + ": {:,} steps", spent, stop, show)
    weights = weights_digest(choice.controller)
    judged = functools.partial(runner.play, seed=own_seed(weights), stream=Stream.VERDICT, watch=watch)
    test = history.test if history.test and history.test.is_of(choice) else None
    if plan.limits and reach and not ends:
        # How many episodes are paid for depends on whether they end, and when.
        length = float(judged(choice.controller, 1, sample=choice.sample, stream=Stream.PROBE).lengths[0])
    planned = schedule_of(plan, test.risk if test else history.risk, length)
    planned = planned._replace(first=max(planned.first, history.episodes))
    if runner.long_run is not None:
        # With no sum to judge, and stretches that share the scout's doubts, more of them would settle little.
        planned = planned._replace(most=planned.first)
    entrant, actions = Contender(choice.controller, choice.sample), environment.spaces.actions
    faults = list[RunFailed]()
    evaluation = run_evaluation(
        environment,
        runner,
        judged,
        plan.limits,
        planned,
        entrant,
        rival=rival,
        earlier=test.episodes if test else None,
        keeps_episodes=True,
        forgive=faults.append,
    )
    if evaluation.against and state.start and choice.controller is state.start.controller:
        words = f"{evaluation.against.message} Training found nothing better than {state.start.name}, so that is kept."
        evaluation = dataclasses.replace(evaluation, against=dataclasses.replace(evaluation.against, message=words))
    concerns: tuple[Concern, ...] = ()
    if runner.actions:
        taken = actions.encode([np.concatenate(part) for part in zip(*runner.actions, strict=True)])
        taken = taken[:, : actions.continuous]
        concerns += tuple(of_actions_taken(environment.spaces, taken.min(0), taken.max(0)))
    concerns += tuple(Concern("note", f"the result could not be compared with its start: {x}") for x in faults)
    shipped = FinalResult(choice, evaluation, runner.steps - evaluation.steps, concerns)
    if not plan.limits or evaluation.played is None:
        return shipped
    return shipped._replace(
        test=SequentialTest(weights, choice.sample, planned.risk, evaluation.played), is_new_test=not test
    )


def _reach(plan: Plan, ends: bool) -> EpisodeCutoff:
    steps = plan.options.steps
    if ends or not plan.limits:
        return EpisodeCutoff()
    stretch = min(max(int(_STRETCH_SHARE * steps), _SHORTEST_STRETCH), DEFAULT_CUTOFF)
    on_sums = any(limit.per == "episode" for limit in plan.limits)
    return EpisodeCutoff(stretch, LONGEST_EPISODE if on_sums else min(max(steps, _SHORTEST_SCOUT), LONGEST_EPISODE))


def _choices(plan: Plan, state: State, steered: PolicyChoice) -> list[PolicyChoice]:
    """The likeliest first. A policy that was steered as it samples is tried greedily too, unless the user chose."""
    policies = {state.progress.steps: state.controller} | {x.steps: x.controller for x in state.candidates}
    sample = steered.sample if plan.limits else bool(plan.options.sample)
    choices = [PolicyChoice(controller, steps, sample) for steps, controller in policies.items()]
    if sample and plan.options.sample is None:
        choices = [choice._replace(sample=sample) for choice in choices for sample in (True, False)]
    return [choices[0], _first(plan, state.start), *choices[1:]] if state.start else choices


def _watch(form: str, start: int, stop: Callable[[], bool], show: Callable[[str], None]) -> Callable[[int], bool]:
    due = 0.0

    def watch(steps: int) -> bool:
        nonlocal due
        if (now := time.monotonic()) >= due:
            show(form.format(steps - start))
            due = now + _REPORT_SECONDS
        return stop()

    return watch
