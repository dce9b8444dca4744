"""Judges a policy's limits on fresh episodes, and gives no verdict that those episodes cannot carry."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tether.envs.environment import Environment
from tether.errors import RunFailed
from tether.evaluation import independence
from tether.evaluation.comparison import Comparison, compare, finite
from tether.evaluation.episodes import EpisodeRunner, Episodes, OutOfSteps
from tether.evaluation.external.controller import ExternalController
from tether.evaluation.recorder import StepRecorder
from tether.evaluation.schedule import Schedule
from tether.evaluation.verdict import Verdict
from tether.evaluation.withholding import costs_of, verdicts_on, withheld
from tether.evaluation.worst_case import WorstCase
from tether.limits.limit import Limit
from tether.maths.confidence import RISK
from tether.policy.controller import Controller

# Student's bound is not made for repeated looks. So play stops on it only if the limit is this many margins away.
_CLEAR_MARGINS = 1.5
# Each further batch of episodes is at least this share of those so far, and at most as many again.
_LEAST_GROWTH = 0.25
# This share of the steps that are left is planned for, since the episodes may turn out longer.
_PLANNED_SHARE = 0.9
_CUT = "{} episodes had not ended after {:,} steps, and were cut. Set max_episode_steps to choose the cap."
_UNREPEATABLE = (
    "But the environment does not follow its seed, so asking again would be a second test, with a second risk of a "
    "false `met`. Draw all that is random from self.np_random first."
)
_UNRESET = (
    "each is like the one before it. Either the controller carries state from one to the next, and needs a method "
    "reset that clears it, or the environment ignores its seed."
)


@dataclass(frozen=True, eq=False)
class Evaluation:
    """`costs` holds each episode's sum, peak or final value.

    `cut` counts the episodes that never ended and were stopped at a cap. `failures` counts the copies that failed and
    were replaced, and `lost` those whose episodes could not be finished.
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
    controller: str | None = None  # its name, if it is not one of Tether's policies
    played: Episodes | None = field(default=None, repr=False)  # all that is needed to continue the test
    risk: float = field(default=RISK, repr=False)  # the chance of a false `met` that the test was allowed

    @property
    def mean_return(self) -> float:
        return float(self.returns.mean())

    def as_json(self) -> dict[str, Any]:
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
            "verdicts": {name: finite(dataclasses.asdict(verdict)) for name, verdict in self.verdicts.items()},
            "against": self.against and self.against.as_json(),
            "returns": self.returns.tolist(),
            "lengths": self.lengths.tolist(),
            "costs": {name: sums.tolist() for name, sums in self.costs.items()},
            "cut_notice": self.cut_notice,
        }

    def __str__(self) -> str:
        how = "acting by sampling" if self.sampled else "acting greedily"
        lines = [
            f"return {self.mean_return:.5g} ± {self.returns.std():.3g} over {len(self.returns)} episodes "
            f"of {self.lengths.mean():.0f} steps, {f'by {self.controller}' if self.controller else how}"
        ]
        if self.cut:
            lines.append(self.cut_notice)
        if self.failures:
            lines.append(
                f"{self.failures:,} copies failed and were replaced; {self.lost:,} of their episodes were lost"
            )
        return "\n".join(map(str, [*filter(None, [self.against]), *lines, *self.verdicts.values()]))

    __repr__ = __str__


class Contender(NamedTuple):
    """A controller, and the way in which it is to act."""

    controller: Controller | ExternalController
    sample: bool
    name: str = ""


def run_evaluation(
    environment: Environment,
    runner: EpisodeRunner,
    play: Callable[..., Episodes],
    limits: Sequence[Limit],
    schedule: Schedule,
    entrant: Contender,
    *,
    rival: Contender | None = None,
    earlier: Episodes | None = None,
    keeps_episodes: bool = False,
    step_recorder: StepRecorder | None = None,
    forgive: Callable[[RunFailed], None] | None = None,
) -> Evaluation:
    """`play` is the player's, for one stream. The test continues from its `earlier` episodes, if it has any.
    A caller that `keeps_episodes` can continue it later, even if the environment cannot play them again.

    A `rival` plays the first episodes too. If it fails and `forgive` takes the error, there is no comparison.
    """

    worst_cases = [WorstCase.of(limit, environment) for limit in limits]

    def judged(episodes: Episodes) -> list[Verdict]:
        return verdicts_on(episodes, limits, worst_cases, schedule.risk, runner.long_run)

    def played(
        by: Contender, schedule: Schedule, earlier: Episodes | None = None, step_recorder: StepRecorder | None = None
    ) -> tuple[Episodes, list[Verdict]]:
        own = functools.partial(play, by.controller, sample=by.sample, step_recorder=step_recorder)
        return _until_settled(runner, own, judged, schedule, earlier)

    def trusted(episodes: Episodes, verdicts: list[Verdict], doubt: str | None) -> dict[str, Verdict]:
        kept = {}
        for verdict, costs in zip(verdicts, costs_of(episodes, limits), strict=True):
            why = doubt or environment.uncounted_costs.get(verdict.name)
            # One episode that breaks never is proof enough, however it was drawn.
            proved = costs.never and costs.broken.any()
            kept[verdict.name] = withheld(verdict, why) if why and not proved else verdict
        return kept

    own_external, other_external = _external(entrant), _external(rival)
    if limits or rival:
        for external in filter(None, (own_external, other_external)):
            external.watch_closely()
    start, against = runner.steps, None
    episodes, found = played(entrant, schedule, earlier, step_recorder)
    others = None
    compared = max(schedule.first, len(earlier.lengths) if earlier else 0)
    try:
        with runner.lent():
            others = rival and played(rival, schedule._replace(first=compared, most=compared))
    except RunFailed as error:
        if not forgive:
            raise
        forgive(error)
    findings = (
        independence.check(environment, runner.num_envs, episodes) if limits or rival else independence.Findings()
    )
    doubt = environment.misread or findings.doubt
    if not (findings.repeatable or keeps_episodes):
        found = [_without_advice(x, costs.never) for x, costs in zip(found, costs_of(episodes, limits), strict=True)]
    own_doubt = _with_controller(doubt, own_external, episodes) if limits or rival else doubt
    verdicts, cut = trusted(episodes, found, own_doubt), episodes.lengths[episodes.cut]
    verdicts = independence.across_instances(verdicts, environment, runner.num_envs)
    if rival and others:
        other_doubt = _with_controller(doubt, other_external, others[0])
        both = (episodes, others[0]), (verdicts, trusted(*others, other_doubt))
        handicaps = (
            own_external.handicap if own_external else None,
            other_external.handicap if other_external else None,
        )
        against = compare(rival.name, limits, *both, own_doubt or other_doubt, handicaps)
    return Evaluation(
        returns=episodes.totals[:, 0],
        lengths=episodes.lengths,
        costs={costs.limit.name: costs.values for costs in costs_of(episodes, limits)},
        verdicts=verdicts,
        sampled=entrant.sample,
        cut=len(cut),
        steps=runner.steps - start,
        cut_notice=_CUT.format(len(cut), cut.min()) if len(cut) else "",
        failures=int(episodes.failures.sum()),
        lost=int(episodes.failures[:, 1].sum()),
        against=against,
        controller=entrant.controller.name if isinstance(entrant.controller, ExternalController) else None,
        played=episodes,
        risk=schedule.risk,
    )


def _without_advice(verdict: Verdict, never: bool) -> Verdict:
    """For episodes that a later call cannot repeat. Under never, too few episodes have used none of the risk."""
    if not verdict.more_episodes or never:
        return verdict
    return dataclasses.replace(verdict, more_episodes=None, message=f"{verdict.message} {_UNREPEATABLE}")


def _external(entrant: Contender | None) -> ExternalController | None:
    return entrant.controller if entrant and isinstance(entrant.controller, ExternalController) else None


def _with_controller(doubt: str | None, external: ExternalController | None, episodes: Episodes) -> str | None:
    """The environment's `doubt`, unless one side's own state is a better reason why its episodes are not separate."""
    if external is None or doubt not in (None, independence.DRIFTING):
        return doubt
    return external.dependence or (_UNRESET if independence.drifts(episodes) else doubt)


def _until_settled(
    runner: EpisodeRunner,
    play: Callable[..., Episodes],
    judged: Callable[[Episodes], list[Verdict]],
    schedule: Schedule,
    earlier: Episodes | None,
) -> tuple[Episodes, list[Verdict]]:
    """Plays the schedule's first episodes, and then more for as long as they could settle a limit."""
    until = runner.steps + schedule.steps
    episodes = earlier or play(schedule.first)
    if (count := len(episodes.lengths)) < schedule.first:
        episodes = episodes.joined(play(schedule.first - count, first_episode=count))
    while True:
        verdicts = judged(episodes)
        count = len(episodes.lengths)
        affordable = int(_PLANNED_SHARE * (until - runner.steps) / episodes.lengths.mean())
        more = further_episodes(verdicts, count, min(affordable, schedule.most - count))
        if not more:
            return episodes, verdicts
        try:
            episodes = episodes.joined(play(more, first_episode=count, until=until))
        except OutOfSteps:
            return episodes, verdicts


def further_episodes(verdicts: Sequence[Verdict], count: int, affordable: int) -> int:
    """How many episodes to play after `count` before the next look, or 0 to stop."""

    def wanted(verdict: Verdict) -> int:
        more = verdict.more_episodes or 0
        if verdict.status == "likely" and more > 2 * affordable:
            # The proof is out of reach.
            more = 0
        on_student = verdict.status in ("likely", "violated") and verdict.chance is None
        bound = verdict.at_most or verdict.at_least or 0
        margin = (verdict.upper - verdict.lower) / 2
        if on_student and bound and abs(verdict.mean - bound) < _CLEAR_MARGINS * margin:
            return more or count
        return more

    most_wanted = max(map(wanted, verdicts), default=0)
    if not most_wanted or affordable <= 0:
        return 0
    return min(max(most_wanted, int(_LEAST_GROWTH * count)), count, affordable)
