"""Searches an environment's stated ranges for the episode that goes furthest towards a breach, with CMA-ES.

Searched episodes are not random draws, so they can show that a limit of never is broken, and nothing else.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tether.envs.environment import Environment
from tether.envs.ranges import ranges_of
from tether.envs.seeds import Stream
from tether.errors import RunFailed
from tether.evaluation.episode_runner import EpisodeRunner, Stopped
from tether.evaluation.episodes import Episodes
from tether.evaluation.traces import Trace, record_trace
from tether.evaluation.verdict import INSIDE, Verdict
from tether.evaluation.withholding import costs_of, margins_of, withhold
from tether.limits.limit import Limit
from tether.plants.cases import Case
from tether.settings import Pairs

# The search for each limit plays this many episodes, in generations of this size.
EPISODES = 1000
_POPULATION = 25
# The first generations are random episodes.
_RANDOM_GENERATIONS = 4
# CMA-ES starts with this step size, where a random episode has 1. It starts again, from the next worst of the random
# episodes, after this many generations without a worse episode.
_STEP_SIZE = 0.8
_PATIENCE = 8
# With more dimensions than this, there are too few episodes to learn how they covary.
_MAX_FULL_DIMENSIONS = 30
# This share of a generation has the sensor noise of the worst episode so far, and the rest has new noise.
_KEPT_NOISE_SHARE = 0.75
RETURN = "return"


@dataclass(frozen=True)
class FoundCase:
    """The worst episode that a search found for one limit.

    Attributes:
        code: Give this as `case` to `evaluate` to play the episode again, or among `cases` to `train`.
        values: What the episode drew from each range. A signal that changes has a list of `[time, level]`.
        is_breach: Whether the episode is beyond the limit's bound.
        margin: How far it is beyond the bound. It is negative inside the bound.
        episode_return: The episode's return.
        found_after: How many episodes the search had played when it first found a breach, or None.
        trace: The episode step by step, for a plot.
    """

    code: str
    values: dict[str, Any]
    is_breach: bool
    margin: float
    episode_return: float
    found_after: int | None = None
    trace: Trace | None = field(default=None, repr=False)

    @property
    def outcome(self) -> str:
        return f"{'beyond' if self.is_breach else 'inside'} the bound by {abs(self.margin):.3g}"

    @property
    def value_lines(self) -> list[str]:
        def shown(value: Any) -> str:
            if isinstance(value, list):
                return ", ".join(f"{level:.4g} from time {time:.4g}" for time, level in value)
            return f"{value:.6g}"

        return [f"{name}: {shown(value)}" for name, value in self.values.items()]


@dataclass(frozen=True)
class Search:
    """The result of a search.

    Attributes:
        episodes: How many episodes it played.
        cases: The `FoundCase` for each limit that was searched, by its name. With no limits, it has one for "return".
        failure: The simulator's error, if it failed in an episode of the search.
    """

    episodes: int
    cases: dict[str, FoundCase]
    failure: str = ""

    @property
    def traces(self) -> list[Trace]:
        return [case.trace for case in self.cases.values() if case.trace]

    def headline(self, name: str) -> str:
        case = self.cases[name]
        outcome = f"has the return {case.episode_return:.5g}" if name == RETURN else f"is {case.outcome}"
        return f"the worst case {outcome}"

    def as_json(self) -> dict[str, Any]:
        cases = {name: {**vars(case), "trace": None} for name, case in self.cases.items()}
        return {"episodes": self.episodes, "cases": cases, "failure": self.failure}

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "Search":
        cases = {name: FoundCase(**case) for name, case in stored["cases"].items()}
        return Search(stored["episodes"], cases, stored["failure"])

    def __str__(self) -> str:
        lines = [f"the search stopped, because {self.failure}"] if self.failure else []
        for name, case in self.cases.items():
            lines.append(f"search for {name}: {self.headline(name)}")
            lines += [f"  {line}" for line in (*case.value_lines, f'To play it again, give case="{case.code}"')]
        return "\n".join(lines)

    def applied_to(
        self, verdicts: dict[str, Verdict], episodes: Episodes, limits: Sequence[Limit]
    ) -> dict[str, Verdict]:
        """Make each limit of never `violated` if it was broken. A failure of the simulator leaves it `undecided`."""
        verdicts = dict(verdicts)
        for costs in costs_of(episodes, limits):
            name = costs.limit.name
            verdict = verdicts[name]
            if not costs.never or verdict.status == "violated":
                continue
            if name in self.cases and self.cases[name].is_breach:
                message = (
                    f"A search found an episode inside the stated ranges that has {costs.limit.breach}, and the limit "
                    f"is never. None of {verdict.episodes:,} random episodes had that."
                )
                verdicts[name] = dataclasses.replace(verdict, status="violated", more_episodes=None, message=message)
            elif self.failure and verdict.status in INSIDE:
                verdicts[name] = withhold(verdict, f"a search inside the stated ranges stopped, because {self.failure}")
        return verdicts


class Searcher:
    """Finds the worst case for each limit on an event. With none of those it takes the others, or else the return."""

    def __init__(
        self,
        environment: Environment,
        limits: Sequence[Limit],
        track: Pairs,
        should_stop: Callable[[], bool] = lambda: False,
        seed: int = 0,
    ) -> None:
        self._environment = environment
        self._limits = limits
        self._track = track
        self._should_stop = should_stop
        self._seed = seed
        self._ranges = ranges_of(environment)
        events = [index for index, limit in enumerate(limits) if limit.on_event]
        self._targets: list[int | None] = [*(events or range(len(limits)))] or [None]

    def search(self, runner: EpisodeRunner, contender: Any) -> Search:
        """`runner` has played the `contender`'s verdict, and its steps include those of the search afterwards."""
        cases = {}
        self._episodes = 0
        with self._own_runner(runner, contender):
            try:
                for target in self._targets:
                    cases[self._name_of(target)] = self._replayed(target, *self._worst_for(target))
            except RunFailed as error:
                return Search(self._episodes, cases, failure=str(error).partition("\n")[0])
        return Search(self._episodes, cases)

    def replay(self, runner: EpisodeRunner, contender: Any, code: str) -> tuple[Episodes, Search]:
        """Play one case, and give its episode too."""
        case = Case.of_code(code, self._ranges.size)
        with self._own_runner(runner, contender):
            cases = {self._name_of(target): self._replayed(target, case, None) for target in self._targets}
            return self._play([case]), Search(1, cases)

    @contextlib.contextmanager
    def _own_runner(self, runner: EpisodeRunner, contender: Any) -> Iterator[None]:
        """The verdict's batch may have workers, which cannot be told to play cases."""
        is_batched = self._environment.has_equations and not contender.external
        with contextlib.closing(self._environment.open(_POPULATION if is_batched else 1)) as batch:
            self._runner = EpisodeRunner(batch, runner.cutoff, runner.compiled)
            self._contender = contender
            try:
                yield
            finally:
                runner.steps += self._runner.steps

    def _name_of(self, target: int | None) -> str:
        return RETURN if target is None else self._limits[target].name

    def _play(self, cases: Sequence[Case], **more: Any) -> Episodes:
        controller, sample, *_ = self._contender
        seeds = [case.seed for case in cases]
        episodes = self._runner.play(
            controller,
            len(seeds),
            sample=sample,
            seed=0,
            stream=Stream.PROBE,
            allow_long_trial=False,
            cases=seeds,
            **more,
        )
        if episodes.num_lost:
            raise RunFailed(f"the simulator failed in the case {cases[int(episodes.failures[:, 1].argmax())].code}")
        return episodes

    def _dangers(self, target: int | None, cases: Sequence[Case]) -> tuple[list[tuple[float, float]], np.ndarray]:
        """Each case's margin and how low its return is, which decides where margins are equal. Also the breaches."""
        if self._should_stop():
            raise Stopped
        episodes = self._play(cases)
        self._episodes += len(cases)
        margins = np.zeros(len(cases))
        is_breach = np.zeros(len(cases), bool)
        if target is not None:
            margins = margins_of(episodes, self._limits)[:, target]
            is_breach = costs_of(episodes, self._limits)[target].broken
            compiled = self._runner.compiled
            if compiled and not np.ptp(margins) and self._runner.compiles(*self._contender[:2]):
                # This margin also sees the conditions inside the plant's outputs and its `terminate`.
                draws = compiled.loop.draws([case.seed for case in cases])
                margins = compiled.play(self._contender.controller, draws).scaled_margins[:, target]
        return list(zip(margins.tolist(), (-episodes.returns).tolist(), strict=True)), is_breach

    def _worst_for(self, target: int | None) -> tuple[Case, int | None]:
        """The worst case, and how many episodes the first breach took. A point has a normal variate for each range."""
        # The packages take a while to import, and most evaluations never search.
        from cmaes import CMA, SepCMA
        from scipy.special import ndtr

        rng = np.random.default_rng(self._seed)
        varied = self._ranges.varied
        # The optimiser needs two dimensions.
        dimensions = max(len(varied), 2)
        tried: list[tuple[tuple[Any, ...], Case, np.ndarray]] = []
        breaches: list[bool] = []

        def tried_at(points: Sequence[np.ndarray], noise_seeds: np.ndarray) -> list[tuple[Any, ...]]:
            shares = np.full((len(points), self._ranges.size), 0.5)
            shares[:, varied] = ndtr(points)[:, : len(varied)]
            cases = list(map(Case, shares, noise_seeds.tolist()))
            dangers, is_breach = self._dangers(target, cases)
            keys = [(breach, *danger) for breach, danger in zip(is_breach.tolist(), dangers, strict=True)]
            tried.extend(zip(keys, cases, points, strict=True))
            breaches.extend(is_breach.tolist())
            return keys

        def by_danger(entry: tuple[Any, ...]) -> Any:
            return entry[0]

        count = _RANDOM_GENERATIONS * _POPULATION
        tried_at([*rng.standard_normal((count, dimensions))], rng.integers(2**31, size=count))
        kind = CMA if dimensions <= _MAX_FULL_DIMENSIONS else SepCMA
        for best in sorted(tried, key=by_danger, reverse=True):
            optimiser = kind(best[2], _STEP_SIZE, population_size=_POPULATION, seed=int(rng.integers(2**31)))
            idle_generations = 0
            while idle_generations < _PATIENCE and len(tried) < EPISODES:
                points = [optimiser.ask() for _ in range(_POPULATION)]
                keeps_noise = rng.random(_POPULATION) < _KEPT_NOISE_SHARE
                keys = tried_at(
                    points, np.where(keeps_noise, best[1].noise_seed, rng.integers(2**31, size=_POPULATION))
                )
                order = sorted(range(_POPULATION), key=keys.__getitem__, reverse=True)
                optimiser.tell([(points[member], float(rank)) for rank, member in enumerate(order)])
                newest = max(tried[-_POPULATION:], key=by_danger)
                idle_generations = 0 if newest[0] > best[0] else idle_generations + 1
                best = max(best, newest, key=by_danger)
        return max(tried, key=by_danger)[1], 1 + breaches.index(True) if any(breaches) else None

    def _replayed(self, target: int | None, case: Case, found_after: int | None) -> FoundCase:
        """Play a case step by step, so that what is reported is what a replay gives."""
        name = self._name_of(target)
        play = functools.partial(self._play, [case])
        reason = f"A search found it to be the worst for {name}."
        episode, trace = record_trace([play], self._limits, self._environment, self._track, "searched", reason)
        is_breach = target is not None and bool(costs_of(episode, self._limits)[target].broken[0])
        return FoundCase(
            code=case.code,
            values=self._ranges.values(Case.of_code(case.code, self._ranges.size).shares),
            is_breach=is_breach,
            margin=0.0 if target is None else float(margins_of(episode, self._limits)[0, target]),
            episode_return=float(episode.returns[0]),
            found_after=found_after if is_breach else None,
            trace=trace,
        )
