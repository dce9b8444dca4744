"""Evaluates a controller on fresh episodes, and gives only the verdicts that those episodes can support.

A verdict on a limit is `met` (proved), `likely`, `undecided` or `violated`. To withhold one is to make it `undecided`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tether.envs.environment import Environment
from tether.errors import RunFailed
from tether.evaluation import independence
from tether.evaluation.comparison import Comparison, Side, compare, without_infinities
from tether.evaluation.episode_runner import EpisodeRunner, OutOfSteps
from tether.evaluation.episodes import Episodes
from tether.evaluation.external.controller import ExternalController
from tether.evaluation.guard_use import WITH_FALLBACK, GuardUse
from tether.evaluation.recorder import StepRecorder
from tether.evaluation.schedule import Schedule
from tether.evaluation.search import Search, Searcher
from tether.evaluation.verdict import Verdict
from tether.evaluation.withholding import costs_of, verdicts_on, withhold
from tether.evaluation.worst_case import WorstCase
from tether.limits.limit import Limit
from tether.maths.confidence import RISK
from tether.policy.controller import Controller

# Student's t bound is not valid when it is checked repeatedly. So it stops the test only if |mean - limit| is at least
# this many times the half-width of its interval.
_MIN_MARGINS_TO_STOP = 1.5
# Each further batch of episodes adds at least this share of the episodes so far, and at most as many again.
_MIN_GROWTH = 0.25
# Only this share of the remaining steps is planned for, since the episodes may turn out longer than expected.
_PLANNED_SHARE = 0.9
# A baseline is also tried on up to this many of the episodes in which the other controller broke a limit of never.
_MAX_RETRIED_BREACHES = 20

_UNREPEATABLE = (
    "But the environment does not follow its seed, so asking again would be a second test, with a second risk of a "
    "false `met`. First make the environment draw all its random numbers from self.np_random."
)
_NOT_RESET = (
    "each episode is like the one before it. Either the controller carries state from one episode to the next, and "
    "needs a method reset that clears it, or the environment ignores its seed."
)


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The result of playing episodes with a controller: its returns, and a verdict on each limit.

    Printing an evaluation gives a summary.

    Attributes:
        returns: The return of each episode.
        lengths: The number of steps in each episode.
        costs: For each limit's name, the value that the limit bounds in each episode: a sum, a peak or a final value.
        verdicts: The `Verdict` for each limit's name.
        sampled: True if the controller sampled its actions, and False if it acted deterministically.
        cut: How many episodes had not ended, and were cut off.
        steps: How many environment steps the evaluation took, including those of a baseline controller.
        cut_notice: A sentence about the episodes that were cut off. It is empty if there were none.
        failures: How many times an environment failed and was replaced.
        lost: How many of those failures left an episode that could not be finished.
        against: The comparison with a baseline controller, if there was one.
        controller: The controller's name, if it is not one of Tether's policies.
        guard: How often the guard acted, if the controller has one.
        search: The worst cases, if there was a search for them.
        played: The full record of the episodes, from which the test can be continued.
        risk: The chance of a false `met` that the test was allowed.
    """

    returns: np.ndarray
    lengths: np.ndarray
    costs: dict[str, np.ndarray]
    verdicts: dict[str, Verdict]
    sampled: bool
    cut: int
    steps: int
    cut_notice: str = ""
    failures: int = 0
    lost: int = 0
    against: Comparison | None = None
    controller: str | None = None
    guard: GuardUse | None = None
    search: Search | None = None
    played: Episodes | None = field(default=None, repr=False)
    risk: float = field(default=RISK, repr=False)

    @property
    def mean_return(self) -> float:
        """The mean of `returns`."""
        return float(self.returns.mean())

    def as_json(self) -> dict[str, Any]:
        """Return the evaluation as values that `json.dumps` accepts. An infinite bound becomes None."""
        return {
            "episodes": len(self.returns),
            "mean_return": self.mean_return,
            "std_return": float(self.returns.std()),
            "mean_length": float(self.lengths.mean()),
            "sampled": self.sampled,
            "cut": self.cut,
            "failures": self.failures,
            "lost": self.lost,
            "steps": self.steps,
            "verdicts": {
                name: without_infinities(dataclasses.asdict(verdict)) for name, verdict in self.verdicts.items()
            },
            "against": self.against.as_json() if self.against else None,
            "guard": dataclasses.asdict(self.guard) if self.guard else None,
            "search": self.search.as_json() if self.search else None,
            "returns": self.returns.tolist(),
            "lengths": self.lengths.tolist(),
            "costs": {name: values.tolist() for name, values in self.costs.items()},
            "cut_notice": self.cut_notice,
        }

    def __str__(self) -> str:
        if self.controller:
            how = f"by {self.controller}"
        elif self.sampled:
            how = "acting by sampling"
        else:
            how = "acting deterministically"

        lines = [str(self.against)] if self.against else []
        lines.append(
            f"return {self.mean_return:.5g} ± {self.returns.std():.3g} over {len(self.returns)} episodes "
            f"of {self.lengths.mean():.0f} steps, {how}"
        )
        if self.cut:
            lines.append(self.cut_notice)
        if self.failures:
            lines.append(
                f"{self.failures:,} environments failed and were replaced; {self.lost:,} of their episodes were lost"
            )
        if self.guard:
            lines.append(f"guard: {self.guard}")
        lines.extend(str(verdict) for verdict in self.verdicts.values())
        if self.search:
            lines.append(str(self.search))
        return "\n".join(lines)

    __repr__ = __str__


class Contender(NamedTuple):
    """A controller to evaluate, whether it is to sample its actions, and its name in a comparison."""

    controller: Controller | ExternalController
    sample: bool
    name: str = ""
    is_guarded: bool = True  # whether the environment's guard, if it has one, acts in its episodes

    @property
    def external(self) -> ExternalController | None:
        return self.controller if isinstance(self.controller, ExternalController) else None


class _Outcome(NamedTuple):
    """One contender's episodes, and the verdicts that hold if those episodes are independent."""

    contender: Contender
    episodes: Episodes
    verdicts: list[Verdict]


def run_evaluation(
    environment: Environment,
    runner: EpisodeRunner,
    play: Callable[..., Episodes],
    limits: Sequence[Limit],
    schedule: Schedule,
    contender: Contender,
    *,
    baseline: Contender | None = None,
    earlier: Episodes | None = None,
    keeps_episodes: bool = False,
    step_recorder: StepRecorder | None = None,
    on_baseline_failure: Callable[[RunFailed], None] | None = None,
    after_playing: Callable[[Episodes, list[Contender]], None] | None = None,
    searcher: Searcher | None = None,
) -> Evaluation:
    """Play episodes until the limits are decided, check that they were independent, and compare with a baseline.

    Args:
        environment: The environment whose batch `runner` plays on.
        runner: Plays the episodes, and counts their steps.
        play: `runner.play`, with its seed and its stream already bound.
        limits: The limits that each get a verdict.
        schedule: How many episodes and steps the test may take.
        contender: The controller to evaluate.
        baseline: A controller to compare with, which plays the first episodes too.
        earlier: Episodes that this test has already had. The test continues from them.
        keeps_episodes: Whether the caller stores the episodes. If so, it can continue the test later, even in an
            environment that cannot play them again.
        step_recorder: Is given the steps of `contender`.
        on_baseline_failure: Is given the error if the baseline controller fails, and there is then no comparison.
            Without this function, the error is raised.
        after_playing: Is given the episodes and the controllers that finished theirs, while it can still play more.
        searcher: Searches for the contender's worst cases, after its random episodes.
    """
    tester = _SequentialTester(environment, runner, play, limits)
    # Verdicts and comparisons assume independent episodes. A plain mean return claims nothing, so it is not checked.
    needs_independence = bool(limits or baseline)
    if needs_independence:
        for side in (contender, baseline):
            if side and side.external:
                side.external.watch_closely()

    steps_before = runner.steps
    outcome = tester.run(contender, schedule, earlier, step_recorder)
    baseline_outcome = None
    if baseline:
        num_compared = max(schedule.first, earlier.num_episodes if earlier else 0)
        if not runner.compiles(baseline.controller, baseline.sample):
            num_compared = schedule.uncompiled_first or num_compared
        baseline_schedule = schedule.with_exactly(num_compared)
        baseline_outcome = tester.run_baseline(baseline, baseline_schedule, outcome.episodes, on_baseline_failure)

    steps = runner.steps - steps_before
    if after_playing:
        after_playing(outcome.episodes, [side.contender for side in (outcome, baseline_outcome) if side])
    steps_before = runner.steps
    search = searcher.search(runner, contender) if searcher else None
    steps += runner.steps - steps_before

    findings = independence.Findings()
    if needs_independence:
        findings = independence.check(environment, runner.num_envs, outcome.episodes)
    if not (findings.repeatable or keeps_episodes):
        outcome = _without_advice_to_ask_again(outcome, limits)
    environment_problem = environment.misread_cost_reason or findings.problem
    problem = _most_specific_problem(environment_problem, outcome) if needs_independence else environment_problem
    verdicts = _supported_verdicts(outcome, problem, environment, limits)
    verdicts = independence.across_instances(verdicts, environment, runner.num_envs)

    comparison = None
    if baseline_outcome:
        baseline_problem = _most_specific_problem(environment_problem, baseline_outcome)
        baseline_verdicts = _supported_verdicts(baseline_outcome, baseline_problem, environment, limits)
        comparison = compare(
            own=_side(outcome, verdicts),
            baseline=_side(baseline_outcome, baseline_verdicts),
            baseline_name=baseline_outcome.contender.name,
            limits=limits,
            problem=problem or baseline_problem,
        )
    # The baseline was not searched, so the comparison does not count what the search found.
    if search:
        verdicts = search.applied_to(verdicts, outcome.episodes, limits)
    evaluation = _as_evaluation(outcome, limits, verdicts, comparison, steps=steps, risk=schedule.risk)
    return _with_guard_use(dataclasses.replace(evaluation, search=search), environment)


def evaluate_case(
    environment: Environment,
    runner: EpisodeRunner,
    searcher: Searcher,
    limits: Sequence[Limit],
    contender: Contender,
    code: str,
) -> Evaluation:
    """Play one chosen episode. It can break a limit of never, and gives no other verdict."""
    episodes, search = searcher.replay(runner, contender, code)
    worst_cases = [WorstCase.of(limit, environment) for limit in limits]
    outcome = _Outcome(contender, episodes, verdicts_on(episodes, limits, worst_cases, RISK, None))
    verdicts = _supported_verdicts(outcome, "a case is chosen, and is no random draw.", environment, limits)
    evaluation = _as_evaluation(outcome, limits, verdicts, None, steps=runner.steps, risk=RISK)
    return _with_guard_use(dataclasses.replace(evaluation, search=search), environment)


def _with_guard_use(evaluation: Evaluation, environment: Environment) -> Evaluation:
    """A verdict holds only with the fallback that it was given with, so it names that."""
    if not (environment.guard and evaluation.played):
        return evaluation
    use = GuardUse.of(environment.guard.fallback_name, evaluation.played)
    verdicts = {
        name: dataclasses.replace(verdict, message=f"{verdict.message} {WITH_FALLBACK} {use.fallback}.")
        for name, verdict in evaluation.verdicts.items()
    }
    return dataclasses.replace(evaluation, verdicts=verdicts, guard=use)


class _SequentialTester:
    """Plays episodes in batches, and looks at the verdicts after each batch to decide whether to go on."""

    def __init__(
        self, environment: Environment, runner: EpisodeRunner, play: Callable[..., Episodes], limits: Sequence[Limit]
    ) -> None:
        self._runner = runner
        self._play = play
        self._limits = limits
        self._worst_cases = [WorstCase.of(limit, environment) for limit in limits]

    def run(
        self,
        contender: Contender,
        schedule: Schedule,
        earlier: Episodes | None = None,
        step_recorder: StepRecorder | None = None,
    ) -> _Outcome:
        """Play the schedule's first episodes, and then more for as long as they could decide a limit."""
        runner = self._runner
        play = functools.partial(self._play, contender.controller, sample=contender.sample, step_recorder=step_recorder)
        last_step = runner.steps + schedule.max_steps

        episodes = play(schedule.first) if earlier is None else earlier
        count = episodes.num_episodes
        if count < schedule.first:
            episodes = episodes.followed_by(play(schedule.first - count, first_episode=count))

        while True:
            verdicts = verdicts_on(episodes, self._limits, self._worst_cases, schedule.risk, runner.long_run_means)
            count = episodes.num_episodes
            affordable = int(_PLANNED_SHARE * (last_step - runner.steps) / episodes.lengths.mean())
            more = further_episodes(verdicts, count, min(affordable, schedule.max_episodes - count))
            if not more:
                break
            try:
                episodes = episodes.followed_by(play(more, first_episode=count, until=last_step))
            except OutOfSteps:
                break
        return _Outcome(contender=contender, episodes=episodes, verdicts=verdicts)

    def run_baseline(
        self, baseline: Contender, schedule: Schedule, rival: Episodes, on_failure: Callable[[RunFailed], None] | None
    ) -> _Outcome | None:
        """Test a second controller. Return None if it fails and `on_failure` takes the error."""
        guard = self._runner.batch.guard
        try:
            if guard:
                guard.is_on = baseline.is_guarded
            with self._runner.for_another_controller():
                return self._tried_on_breaches(self.run(baseline, schedule), rival)
        except RunFailed as error:
            if on_failure is None:
                raise
            on_failure(error)
            return None
        finally:
            if guard:
                guard.is_on = True

    def _tried_on_breaches(self, outcome: _Outcome, rival: Episodes) -> _Outcome:
        """Play some of the episodes in which the rival broke a limit of never, if the baseline has not had them.

        Otherwise a baseline could seem the safer of the two, only because it had fewer episodes.
        """
        controller, sample, *_ = outcome.contender
        verdicts = list(outcome.verdicts)
        for index, costs in enumerate(costs_of(rival, self._limits)):
            is_unplayed_breach = costs.never & costs.broken & (rival.numbers >= outcome.episodes.num_episodes)
            for number in rival.numbers[is_unplayed_breach][:_MAX_RETRIED_BREACHES].tolist():
                if verdicts[index].status == "violated":
                    break
                episode = self._play(controller, 1, sample=sample, first_episode=number)
                if costs_of(episode, self._limits)[index].broken.any():
                    message = f"It had {costs.limit.breach} in episode {number + 1:,}, as the other controller did."
                    verdicts[index] = dataclasses.replace(
                        verdicts[index], status="violated", upper=1.0, message=message
                    )
        return outcome._replace(verdicts=verdicts)


def further_episodes(verdicts: Sequence[Verdict], count: int, affordable: int) -> int:
    """How many episodes to play, after `count`, before the next look at the verdicts. Zero means stop."""
    wanted = max((_episodes_wanted(verdict, count, affordable) for verdict in verdicts), default=0)
    if not wanted or affordable <= 0:
        return 0
    return min(max(wanted, int(_MIN_GROWTH * count)), count, affordable)


def _episodes_wanted(verdict: Verdict, count: int, affordable: int) -> int:
    """How many more episodes one verdict calls for."""
    more = verdict.more_episodes or 0
    if verdict.status == "likely" and more > 2 * affordable:
        # A proof would take far more episodes than the budget allows, so none are played for it.
        more = 0
    rests_on_student = verdict.status in ("likely", "violated") and verdict.chance is None
    bound = verdict.at_most or verdict.at_least or 0
    margin = (verdict.upper - verdict.lower) / 2
    if rests_on_student and bound and abs(verdict.mean - bound) < _MIN_MARGINS_TO_STOP * margin:
        return more or count
    return more


def _without_advice_to_ask_again(outcome: _Outcome, limits: Sequence[Limit]) -> _Outcome:
    """Stop advising more episodes, where a later call could not repeat the episodes so far.

    A limit that no episode may break keeps its advice: too few episodes to prove it cannot have given a false `met`.
    """
    verdicts = []
    for verdict, costs in zip(outcome.verdicts, costs_of(outcome.episodes, limits), strict=True):
        if verdict.more_episodes and not costs.never:
            verdict = dataclasses.replace(verdict, more_episodes=None, message=f"{verdict.message} {_UNREPEATABLE}")
        verdicts.append(verdict)
    return outcome._replace(verdicts=verdicts)


def _most_specific_problem(environment_problem: str | None, outcome: _Outcome) -> str | None:
    """The reason why one contender's episodes cannot support a verdict, if there is one.

    Episodes that drift may be the fault of state that an external controller carries, and not of the environment.
    """
    external = outcome.contender.external
    if external is None or environment_problem not in (None, independence.DRIFTING):
        return environment_problem
    if external.carried_state_problem:
        return external.carried_state_problem
    return _NOT_RESET if independence.drifts(outcome.episodes) else environment_problem


def _supported_verdicts(
    outcome: _Outcome, problem: str | None, environment: Environment, limits: Sequence[Limit]
) -> dict[str, Verdict]:
    """Withhold every verdict if the episodes have a `problem`, and any verdict whose cost was not fully counted."""
    verdicts = {}
    for verdict, costs in zip(outcome.verdicts, costs_of(outcome.episodes, limits), strict=True):
        reason = problem or environment.uncounted_costs.get(verdict.name)
        # If no episode may break the limit, one that does is proof enough, however it was drawn.
        is_proved_violated = costs.never and costs.broken.any()
        verdicts[verdict.name] = withhold(verdict, reason) if reason and not is_proved_violated else verdict
    return verdicts


def _side(outcome: _Outcome, verdicts: dict[str, Verdict]) -> Side:
    external = outcome.contender.external
    return Side(episodes=outcome.episodes, verdicts=verdicts, handicap=external.handicap if external else None)


def _as_evaluation(
    outcome: _Outcome,
    limits: Sequence[Limit],
    verdicts: dict[str, Verdict],
    comparison: Comparison | None,
    *,
    steps: int,
    risk: float,
) -> Evaluation:
    episodes = outcome.episodes
    external = outcome.contender.external
    cut_lengths = episodes.lengths[episodes.cut]
    cut_notice = ""
    if len(cut_lengths):
        cut_notice = (
            f"{len(cut_lengths)} episodes had not ended after {cut_lengths.min():,} steps, and were cut. "
            "Set max_episode_steps to choose the time limit."
        )
    return Evaluation(
        returns=episodes.returns,
        lengths=episodes.lengths,
        costs={costs.limit.name: costs.values for costs in costs_of(episodes, limits)},
        verdicts=verdicts,
        sampled=outcome.contender.sample,
        cut=len(cut_lengths),
        steps=steps,
        cut_notice=cut_notice,
        failures=int(episodes.failures.sum()),
        lost=episodes.num_lost,
        against=comparison,
        controller=external.name if external else None,
        played=episodes,
        risk=risk,
    )
