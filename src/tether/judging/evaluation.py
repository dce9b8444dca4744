"""Judges a policy's limits on fresh episodes, and gives no verdict that those episodes cannot carry."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tether.envs.environment import Environment
from tether.errors import RunFailed
from tether.judging import independence
from tether.judging.comparison import Comparison, compare, finite
from tether.judging.episodes import Episodes, OutOfSteps, Player
from tether.judging.external import External
from tether.judging.schedule import Schedule
from tether.judging.tape import Tape
from tether.judging.verdict import Costs, Risk, Verdict, judge
from tether.limits.limit import NEVER, Limit, percent
from tether.maths.confidence import upper_bound, upper_share
from tether.networks import Controller

WITHHELD = "No verdict can rest on"
# An episode that was played again could have gone otherwise by chance that did not show. Up to this share may be.
_MOST_REPLAYED = 0.03
_CUT = "{} episodes had not ended after {:,} steps, and were cut. Set max_episode_steps to choose the cap."
_UNRESET = (
    "each is like the one before it. Either the controller carries state from one to the next, and needs a method "
    "reset that clears it, or the environment ignores its seed."
)


@dataclass(frozen=True, eq=False)
class Evaluation:
    """`costs` holds each episode's sum. `cut` counts the episodes that never ended and were stopped at a cap.

    `failures` counts the copies that failed and were replaced, and `lost` those whose episodes could not be finished.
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


def costs_of(episodes: Episodes, limits: Sequence[Limit]) -> list[Costs]:
    def signed(limit: Limit, column: int) -> bool:
        return bool((episodes.lowest if limit.sign > 0 else episodes.highest)[:, column].any())

    return [Costs(x, episodes.totals[:, i], episodes.lengths, signed(x, i)) for i, x in enumerate(limits, 1)]


class Entrant(NamedTuple):
    """A controller, and the way in which it is to act."""

    controller: Controller | External
    sample: bool
    name: str = ""


def examine(
    environment: Environment,
    player: Player,
    play: Callable[..., Episodes],
    limits: Sequence[Limit],
    schedule: Schedule,
    entrant: Entrant,
    *,
    rival: Entrant | None = None,
    first_episode: int = 0,
    tape: Tape | None = None,
    forgive: Callable[[RunFailed], None] | None = None,
) -> Evaluation:
    """`play` is the player's, for one stream. A `rival` plays the episodes of the first stage too.

    If it fails, and there is someone to `forgive` that, there is only no comparison.
    """

    def played(by: Entrant, schedule: Schedule, tape: Tape | None) -> tuple[Episodes, list[Verdict]]:
        own = functools.partial(play, by.controller, sample=by.sample, tape=tape)
        return _in_stages(player, own, limits, schedule, first_episode)

    def trusted(episodes: Episodes, verdicts: list[Verdict]) -> dict[str, Verdict]:
        # One episode that breaks never is proof enough, however it was drawn.
        proved = [not doubt or (costs.never and costs.broken.any()) for costs in costs_of(episodes, limits)]
        return {x.name: x if sure else _withheld(x, str(doubt)) for x, sure in zip(verdicts, proved, strict=True)}

    start, against = player.steps, None
    episodes, found = played(entrant, schedule, tape)
    others = None
    try:
        with player.lent():
            others = rival and played(rival, schedule._replace(stages=schedule.stages[:1]), None)
    except RunFailed as error:
        if not forgive:
            raise
        forgive(error)
    doubt = independence.doubt(environment, player.copies, episodes, first_episode) if limits or rival else None
    for by, own in (entrant, episodes), (rival, others and others[0]):
        external = by and isinstance(by.controller, External) and (limits or rival)
        if external and own and doubt in (None, independence.DRIFTING) and independence.drifts(own):
            doubt = _UNRESET
    verdicts, cut = trusted(episodes, found), episodes.lengths[episodes.cut]
    if rival and others:
        both = (episodes, others[0]), (verdicts, trusted(*others))
        against = compare(rival.name, limits, *both, schedule.risk.whole, doubt)
    return Evaluation(
        returns=episodes.totals[:, 0],
        lengths=episodes.lengths,
        costs={limit.name: episodes.totals[:, column] for column, limit in enumerate(limits, 1)},
        verdicts=verdicts,
        sampled=entrant.sample,
        cut=len(cut),
        steps=player.steps - start,
        cut_notice=_CUT.format(len(cut), cut.min()) if len(cut) else "",
        failures=int(episodes.failures.sum()),
        lost=int(episodes.failures[:, 1].sum()),
        against=against,
        controller=entrant.controller.name if isinstance(entrant.controller, External) else None,
    )


def _in_stages(
    player: Player, play: Callable[..., Episodes], limits: Sequence[Limit], schedule: Schedule, first_episode: int
) -> tuple[Episodes, list[Verdict]]:
    """It goes on while more episodes could settle a limit."""
    start, (first, *later) = player.steps, schedule.stages
    episodes = play(first, first_episode=first_episode)
    verdicts = verdicts_on(episodes, limits, schedule.risk, player.long_run)
    for stage in later:
        pairs, count = zip(costs_of(episodes, limits), verdicts, strict=True), len(episodes.lengths)
        unsettled = [costs for costs, verdict in pairs if verdict.more_episodes]
        until = start + schedule.most_steps(any(costs.constant for costs in unsettled))
        if not unsettled or player.steps + (stage - count) * episodes.lengths.mean() > until:
            break
        try:
            episodes = episodes.joined(play(stage - count, first_episode=first_episode + count, until=until))
        except OutOfSteps:
            break
        verdicts = verdicts_on(episodes, limits, schedule.risk, player.long_run)
    return episodes, verdicts


def verdicts_on(episodes: Episodes, limits: Sequence[Limit], risk: Risk, long_run: np.ndarray | None) -> list[Verdict]:
    verdicts = []
    for column, costs in enumerate(costs_of(episodes, limits), 1):
        verdict = judge(costs, risk)
        if verdict.status == "met" and (why := _unread(costs, episodes.overlooked[:, column], risk)):
            verdict = _withheld(verdict, why)
        if verdict.status == "met" and episodes.failures.any():
            verdict = _despite_failures(verdict, costs, episodes.failures, risk)
        if episodes.cut.any():
            verdict = _on_cut_episodes(
                verdict, costs, episodes, risk, None if long_run is None else long_run[:, column]
            )
        verdicts.append(verdict)
    return verdicts


def _unread(costs: Costs, overlooked: np.ndarray, risk: Risk) -> str | None:
    """What the sums leave out, where that could undo a `met`."""
    extra = costs.limit.sign * overlooked
    if extra.any() and judge(costs._replace(sums=costs.sums + extra), risk).status != "met":
        return (
            f"in {np.count_nonzero(extra):,} of them, the state that ended the episode has a cost that was not "
            f"counted. {costs.limit.as_cost().blind_spots}"
        )
    return None


def _despite_failures(verdict: Verdict, costs: Costs, failures: np.ndarray, risk: Risk) -> Verdict:
    """A failure may hide just what a limit is about. Under a chance, each is taken to have broken the limit. A mean
    has no worst case, so it needs every episode, and those that had to be played again must be few.
    """
    again, lost, count = np.count_nonzero(failures[:, 0]), int(failures[:, 1].sum()), len(failures)
    failed = f"the simulator failed in {again + lost:,} episodes"
    if costs.limit.chance or costs.never:
        hits, level = int((costs.broken | (failures[:, 0] > 0)).sum()) + lost, costs.limit.chance or NEVER
        upper, worst = upper_share(hits, count + lost, risk.each), f"counting each as {costs.limit.breach}"
        # A lost episode may have broken never before it failed.
        if upper <= level and not (costs.never and lost):
            words = f"{verdict.message} And {failed}; {worst}, the chance is at most {percent(upper)}."
            return dataclasses.replace(verdict, upper=upper, message=words)
        more = count if hits < level * count and not (costs.never and lost) else None
        return dataclasses.replace(
            _withheld(verdict, f"{failed}, and each counts against the limit."), more_episodes=more
        )
    if lost or again > _MOST_REPLAYED * count:
        how = f"{lost:,} could not be finished, so their costs are not known" if lost else "that is too many to trust"
        return _withheld(verdict, f"{failed}, and {how}. Mend it, or state the limit as a chance.")
    words = f"{verdict.message} And {failed}, which were played again to their ends."
    return dataclasses.replace(verdict, message=words)


def _on_cut_episodes(verdict: Verdict, costs: Costs, episodes: Episodes, risk: Risk, blocks: Any) -> Verdict:
    """A sum can only have grown since the cut. A mean per step can be judged, if it holds in the long run too."""
    limit, cut = costs.limit, int(episodes.cut.sum())
    if verdict.status == "violated" and (limit.per == "step" or not (costs.signed or limit.sign < 0)):
        return verdict
    if limit.per == "episode":
        return _withheld(
            verdict,
            f"{cut:,} of them had not ended and were cut, so their sums are not known. "
            "State the limit per step, or set max_episode_steps to say how long an episode is.",
        )
    if verdict.status != "met":
        return verdict
    if cut < len(episodes.cut) or blocks is None:
        return _withheld(
            verdict,
            f"{cut:,} of them never ended and were cut, so they count for too little. Set max_episode_steps.",
        )
    worst = limit.sign * (limit.sign * blocks).max()
    if upper_bound(limit.sign * blocks, risk.each) > costs.ceiling:
        return _withheld(
            verdict,
            f"they were cut after {episodes.lengths.min():,} steps, and one that was played on does not show the limit "
            f"to hold: it went on at {blocks.mean():.4g} per step, and at worst {worst:.4g}.",
        )
    return dataclasses.replace(
        verdict, message=f"{verdict.message} No episode ended, so it also assumes that they go on as they were seen to."
    )


def _withheld(verdict: Verdict, why: str) -> Verdict:
    message = f"{WITHHELD} these {verdict.episodes:,} episodes: {why}"
    return dataclasses.replace(verdict, status="undecided", more_episodes=None, message=message)
