"""Checks that episodes are independent draws from one distribution, as every verdict assumes.

The episodes of an environment that follows its seed are independent. An environment that ignores its seed may still
be valid, as when it draws from NumPy's global generator or from a new one. But it can go wrong in two ways:

- duplicates: its parallel environments all play the same episodes;
- drift: each episode follows from the one before it.

Both are looked for in the episodes that were played, and in replays of one episode with the same seed and actions.
An instance is one environment object. An episode's turn is its index among those of its own parallel environment.
"""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tether.envs.batch import Batch, random_actions
from tether.envs.checks import contents
from tether.envs.checks.concerns import failed_check_reason
from tether.envs.checks.variation import Variation
from tether.envs.environment import Environment
from tether.envs.seeds import Stream, restoring_global_generators, seed_global_generators
from tether.evaluation.episodes import Episodes
from tether.evaluation.verdict import INSIDE, Verdict
from tether.evaluation.withholding import withhold
from tether.spaces import Observation

_ADVICE = (
    "In reset, call super().reset(seed=seed), and draw all that is random, the day or case too, from self.np_random."
)
DUPLICATED = (
    f"the environment ignores its seed, and its parallel environments play duplicates of the same episodes. {_ADVICE}"
)
DRIFTING = f"the environment ignores its seed, and its episodes drift: each is like the one before it. {_ADVICE}"

# The replays are spread over this many resets. That is more than a year has days, in case each reset starts a new day.
_RESETS = 400
# The replays take about this many steps in all.
_REPLAY_STEPS = 4000
# The replays take about this long in all.
_REPLAY_SECONDS = 5.0
# However long it takes, there is one replay for this many episodes of a verdict, within the range below.
_EPISODES_PER_REPLAY = 4
_MIN_REPLAYS = 4
_MAX_REPLAYS = 24
# A pattern is real if none of this many shuffles shows it as strongly.
_SHUFFLES = 2000
# Where the replays found nothing, a pattern must beat this many shuffles.
_STRICT_SHUFFLES = 20_000
# If one instance in a hundred is of a different kind, this many instances include one 95% of the time.
_MIN_INSTANCES_COMPARED = 299

# The number, in its stream, of the episode that is replayed.
_REPLAYED_EPISODE = 0


class Findings(NamedTuple):
    problem: str | None = None  # the reason why the episodes cannot support a verdict
    repeatable: bool = True  # whether the same seed gives the same episode again


class _ReplayPlan(NamedTuple):
    """For up to how many steps the episode is replayed, and at least how many times."""

    max_steps: int
    min_replays: int = _MIN_REPLAYS


def check(environment: Environment, num_envs: int, episodes: Episodes) -> Findings:
    """Check episodes that were played on `num_envs` parallel environments, and replay an episode if need be."""
    if environment.dependence_reason:
        return Findings(problem=environment.dependence_reason)
    if _has_duplicates(episodes):
        return Findings(problem=DUPLICATED)
    if environment.follows_seed:
        return Findings()

    num_replays = episodes.num_episodes // _EPISODES_PER_REPLAY
    if not environment.separate:
        # The parallel environments are one object, so each replay steps them all.
        num_replays //= num_envs
    plan = _ReplayPlan(
        max_steps=int(episodes.lengths.max()),
        min_replays=int(np.clip(num_replays, _MIN_REPLAYS, _MAX_REPLAYS)),
    )
    findings = _check_replays(environment, num_envs, plan)
    shuffles = _STRICT_SHUFFLES if findings.repeatable else _SHUFFLES
    if not findings.problem and drifts(episodes, shuffles):
        return findings._replace(problem=DRIFTING)
    return findings


def problem_before_evaluation(environment: Environment, max_steps: int) -> str | None:
    """Check before an evaluation. Return the reason why episodes of up to `max_steps` would not support a verdict."""
    if environment.dependence_reason:
        return environment.dependence_reason
    findings = _check_replays(environment, environment.fixed_num_envs or 2, _ReplayPlan(max_steps))
    return findings.problem or _compare_instances(environment, num_episodes=0).reason_to_withhold


def across_instances(verdicts: dict[str, Verdict], environment: Environment, num_envs: int) -> dict[str, Verdict]:
    """Withhold a `met` or a `likely` if instances of the environment differ from one another.

    Where the instances are not shown to be alike or to differ, the message says that the verdict covers only those
    that were played. This closes instances, so it must come after every other use of the environment.
    """
    inside = [verdict for verdict in verdicts.values() if verdict.status in INSIDE]
    if not inside:
        return verdicts
    variation = _compare_instances(environment, inside[0].episodes)
    if variation.alike:
        return verdicts
    if variation.reason_to_withhold:
        return verdicts | {verdict.name: withhold(verdict, variation.reason_to_withhold) for verdict in inside}
    instances = "the one instance" if num_envs == 1 or environment.compiled else f"the {num_envs:,} instances"
    scope = f"It holds for {instances} of the environment on which it was evaluated."
    return verdicts | {
        verdict.name: dataclasses.replace(verdict, message=f"{verdict.message} {scope}") for verdict in inside
    }


def _compare_instances(environment: Environment, num_episodes: int) -> Variation:
    """A verdict on more episodes compares more instances, because a rarer kind of instance then matters."""
    try:
        return environment.compare_instances(max(num_episodes, _MIN_INSTANCES_COMPARED))
    except Exception as error:
        return Variation(failed_check_reason("whether its instances differ", error))


# Permutation tests on the episodes that were played


def drifts(episodes: Episodes, shuffles: int = _STRICT_SHUFFLES) -> bool:
    """Whether consecutive episodes are alike, either in the order of play or within each environment."""
    by_turn = np.lexsort((episodes.env_indices, episodes.turns))
    by_environment = np.lexsort((episodes.turns, episodes.env_indices))
    return any(_neighbours_are_alike(episodes.totals[order], shuffles) for order in (by_turn, by_environment))


def _has_duplicates(episodes: Episodes) -> bool:
    """Whether different environments play the same episodes, going by their first observations or their results."""
    results = np.column_stack([episodes.totals, episodes.lengths])
    for table in (episodes.first_observation_hashes, results):
        # Episodes with equal rows get the same label.
        _, labels = np.unique(table, axis=0, return_inverse=True)
        # Duplicates make episodes equal at the same turn more often than by chance.
        if _beats_every_shuffle(labels, functools.partial(_count_equal_pairs, episodes.turns)):
            return True
        # If one environment is some turns ahead of another, equal episodes share an environment less often than chance.
        if _beats_every_shuffle(labels, lambda labels: -_count_equal_pairs(episodes.env_indices, labels)):
            return True
    return False


def _count_equal_pairs(groups: np.ndarray, labels: np.ndarray) -> float:
    """How many ordered pairs of episodes have both the same group and the same label."""
    _, counts = np.unique(groups * len(labels) + labels, return_counts=True)
    return (counts**2).sum()


def _neighbours_are_alike(table: np.ndarray, shuffles: int = _SHUFFLES) -> bool:
    """Whether neighbouring rows are alike: min over columns of sum((rank[i+1] - rank[i])²) is below every shuffle's."""
    ranks = np.column_stack([np.searchsorted(np.sort(column), column) for column in table.T]).astype(float)
    ranks = (ranks - ranks.mean(0)) / np.maximum(ranks.std(0), 1e-9)
    varying_ranks = ranks[:, ranks.any(0)]

    def smoothness(rows: np.ndarray) -> float:
        squared_jumps = (np.diff(rows, axis=0) ** 2).sum(0)
        return -squared_jumps.min(initial=np.inf)

    return _beats_every_shuffle(varying_ranks, smoothness, shuffles)


def _beats_every_shuffle(rows: np.ndarray, statistic: Callable[[np.ndarray], float], shuffles: int = _SHUFFLES) -> bool:
    """Whether the statistic is higher for the rows in their own order than in each of many random orders."""
    rng = np.random.default_rng(0)
    observed = statistic(rows)
    return all(statistic(rng.permutation(rows)) < observed for _ in range(shuffles))


# Replays of one episode


def _check_replays(environment: Environment, num_envs: int, plan: _ReplayPlan) -> Findings:
    """Replay one episode many times. If the replays differ, find out whether they drift or are duplicated."""
    if environment.follows_seed:
        return Findings()

    has_several_instances = environment.separate and num_envs > 1
    try:
        with restoring_global_generators():
            if has_several_instances and _has_duplicated_generator(environment, plan):
                return Findings(problem=DUPLICATED, repeatable=False)
            with contextlib.closing(environment.trial_batch()) as batch:
                summaries = _replay_many_times(batch, plan)
            column_varies = ~_is_close(summaries, summaries[0]).all(0)
            if not column_varies.any():
                return Findings()
            if _neighbours_are_alike(summaries[:, column_varies]):
                return Findings(problem=DRIFTING, repeatable=False)
            if has_several_instances and _instances_vary_identically(environment, plan):
                return Findings(problem=DUPLICATED, repeatable=False)
    except Exception as error:
        return Findings(problem=failed_check_reason("whether they are independent", error), repeatable=False)
    return Findings(repeatable=False)


def _replay(batch: Batch, plan: _ReplayPlan) -> np.ndarray:
    """Play the episode in environment 0 with fixed seeds and actions. Return its summary: its length and some sums."""

    def sum_of(observation: Observation) -> float:
        return sum(part[0].sum(dtype=float) for part in observation.parts)

    rng = np.random.default_rng(0)
    seed_global_generators()
    batch.reset(0, Stream.PROBE, _REPLAYED_EPISODE)
    first_observation_sum = sum_of(batch.step_buffer.current)
    later_observations_sum = 0.0
    length = 0
    while not batch.ended[0] and batch.step_buffer.episode_step[0] < plan.max_steps:
        batch.step(random_actions(batch, rng))
        later_observations_sum += sum_of(batch.step_buffer.next_observation)
        length += 1
    return np.array([first_observation_sum, later_observations_sum, length, *batch.totals[0]])


def _replay_many_times(batch: Batch, plan: _ReplayPlan) -> np.ndarray:
    """Return a row from `_replay` for each replay. Extra resets between the replays let any slow drift show."""
    rng = np.random.default_rng(0)
    start = time.monotonic()
    # The first replay is dropped, so that each of the others comes after the same episode.
    _replay(batch, plan)
    seconds_per_replay = time.monotonic() - start
    deadline = start + max(_REPLAY_SECONDS, 2 * plan.min_replays * seconds_per_replay)

    summaries: list[np.ndarray] = []
    num_resets = 0
    while len(summaries) < plan.min_replays or (num_resets < _RESETS and time.monotonic() < deadline):
        summaries.append(_replay(batch, plan))
        steps_per_replay = int(batch.step_buffer.episode_step[0]) * batch.num_envs
        spacing = min(steps_per_replay * _RESETS // _REPLAY_STEPS, _RESETS // plan.min_replays)
        extra_resets = spacing + int(rng.integers(2))
        num_resets += 1 + extra_resets
        if time.monotonic() < deadline:
            for _ in range(extra_resets):
                batch.reset(0, Stream.PROBE, _REPLAYED_EPISODE)
    return np.array(summaries)


def _is_close(summaries: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.isclose(summaries, others, rtol=1e-6, atol=0)


@contextlib.contextmanager
def _new_instance(environment: Environment) -> Iterator[tuple[Any, Batch]]:
    with environment.another() as env:
        yield env, environment.trial_batch(env)


def _instances_vary_identically(environment: Environment, plan: _ReplayPlan) -> bool:
    """Whether two new instances depart from their seed in the very same way."""
    with _new_instance(environment) as (_, batch):
        first = _replay_many_times(batch, plan)
    with _new_instance(environment) as (_, batch):
        second = _replay_many_times(batch, plan)
    count = min(len(first), len(second))
    are_identical = _is_close(first[:count], second[:count]).all()
    is_constant = _is_close(first[:count], first[0]).all()
    return bool(are_identical and not is_constant)


def _has_duplicated_generator(environment: Environment, plan: _ReplayPlan) -> bool:
    """Whether each instance has its own random generator that starts in the same state, and that no reset reseeds.

    Replays can miss such a generator, because it may decide nothing but a rare event.
    """
    with _new_instance(environment) as (env, batch):
        batch.reset(0, Stream.PROBE, _REPLAYED_EPISODE + 1)
        other_generators = contents.generators(env)
        other_states = _generator_states(env)
    with _new_instance(environment) as (env, batch):
        batch.reset(0, Stream.PROBE, _REPLAYED_EPISODE)
        generators = contents.generators(env)
        first_states = _generator_states(env)
        _replay(batch, plan)
        batch.reset(0, Stream.PROBE, _REPLAYED_EPISODE)
        later_states = _generator_states(env)

    for path in generators.keys() & other_generators.keys() & later_states.keys():
        if generators[path] is other_generators[path]:
            # Instances that share one generator get different draws from it.
            continue
        if first_states[path] == other_states[path] and first_states[path] != later_states[path]:
            return True
    return False


def _generator_states(env: Any) -> dict[str, Any]:
    return {path: contents.state_of(generator) for path, generator in contents.generators(env).items()}
