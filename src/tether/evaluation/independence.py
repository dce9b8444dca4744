"""Finds out whether episodes are separate draws from one distribution, as every verdict assumes.

Those of an environment that follows its seed are. One that does not may still be sound, as when it draws from NumPy's
global generator or from a new one. But its copies may all play the same episodes, or each may follow from the last.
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
from tether.envs.checks.concerns import failed_check
from tether.envs.checks.variation import Variation
from tether.envs.environment import Environment
from tether.envs.seeds import Stream, global_generators_kept, seed_global_generators
from tether.evaluation.episodes import Episodes
from tether.evaluation.verdict import INSIDE, Verdict
from tether.evaluation.withholding import withheld

_CURE = (
    "In reset, call super().reset(seed=seed), and draw all that is random, the day or case too, from self.np_random."
)
DUPLICATED = f"the environment ignores its seed, and its copies play duplicates of the same episodes. {_CURE}"
DRIFTING = f"the environment ignores its seed, and its episodes drift: each is like the one before it. {_CURE}"

# One episode is replayed at moments spread over more resets than a year has days, in about this many steps or seconds.
_RESETS, _PROBE_STEPS, _PROBE_SECONDS = 400, 4000, 5.0
# However long that takes, it is replayed a number of times in this range: once for so many episodes of a verdict.
_REPLAYS, _EPISODES_PER_REPLAY = (4, 24), 4
# A pattern is real if no shuffle of this many shows it as strongly. Where replays found nothing, it takes more.
_SHUFFLES, _MORE_SHUFFLES = 2000, 20_000
# So many instances include, 95% of the time, a kind that one in a hundred is of.
_FEWEST_COMPARED = 299


class _Probe(NamedTuple):
    """Which episode is replayed, for up to how many steps, and at least how often."""

    episode: int
    longest: int
    replays: int = _REPLAYS[0]


def doubt_before(environment: Environment, longest: int) -> str | None:
    """Why episodes of up to that many steps would not carry a verdict, as far as replays tell."""
    why = environment.entangled or _replayed(environment, environment.fixed_num_envs or 2, _Probe(0, longest))[0]
    return why or _variation(environment, 0).doubt


def across_instances(verdicts: dict[str, Verdict], environment: Environment, num_envs: int) -> dict[str, Verdict]:
    """Withholds a `met` or a `likely` if instances differ, and says when it covers only those that were played.

    It closes instances, so it comes after every other use of the environment.
    """
    inside = [verdict for verdict in verdicts.values() if verdict.status in INSIDE]
    if not inside:
        return verdicts
    variation = _variation(environment, inside[0].episodes)
    if variation.alike:
        return verdicts
    if variation.doubt:
        return verdicts | {verdict.name: withheld(verdict, variation.doubt) for verdict in inside}
    played = "the one instance" if num_envs == 1 or environment.compiled else f"the {num_envs:,} instances"
    scope = f"It holds for {played} of the environment on which it was judged."
    return verdicts | {
        verdict.name: dataclasses.replace(verdict, message=f"{verdict.message} {scope}") for verdict in inside
    }


def _variation(environment: Environment, episodes: int) -> Variation:
    """A rarer kind of instance matters to a verdict on more episodes, so more instances are compared."""
    try:
        return environment.compare_instances(max(episodes, _FEWEST_COMPARED))
    except Exception as error:
        return Variation(failed_check("whether its instances differ", error))


class Findings(NamedTuple):
    """`doubt` is why the episodes cannot carry a verdict. `repeatable` says that a seed repeats an episode."""

    doubt: str | None = None
    repeatable: bool = True


def check(environment: Environment, num_envs: int, episodes: Episodes) -> Findings:
    """Looks at episodes that were played on that many copies, and replays one if need be."""
    if environment.entangled:
        return Findings(environment.entangled)
    if _duplicated(episodes):
        return Findings(DUPLICATED)
    if environment.follows_seed:
        return Findings()
    replays = len(episodes.lengths) // _EPISODES_PER_REPLAY // (1 if environment.separate else num_envs)
    probe = _Probe(0, int(episodes.lengths.max()), int(np.clip(replays, *_REPLAYS)))
    why, varies = _replayed(environment, num_envs, probe)
    if not why and drifts(episodes, _SHUFFLES if varies else _MORE_SHUFFLES):
        why = DRIFTING
    return Findings(why, repeatable=not varies)


def drifts(episodes: Episodes, shuffles: int = _MORE_SHUFFLES) -> bool:
    orders = np.lexsort((episodes.env_indices, episodes.turns)), np.lexsort((episodes.turns, episodes.env_indices))
    return any(_follows(episodes.totals[order], shuffles) for order in orders)


def _replayed(environment: Environment, num_envs: int, probe: _Probe) -> tuple[str | None, bool]:
    """What replays of one episode show, and whether they may differ at all."""
    if environment.follows_seed:
        return None, False

    has_twins = environment.separate and num_envs > 1
    try:
        with global_generators_kept():
            if has_twins and _has_twin_generators(environment, probe):
                return DUPLICATED, True
            with contextlib.closing(environment.trial_batch()) as batch:
                traces = _replays(batch, probe)
            varying = ~_same(traces, traces[0]).all(0)
            if not varying.any():
                return None, False
            if _follows(traces[:, varying]):
                return DRIFTING, True
            if has_twins and _vary_alike(environment, probe):
                return DUPLICATED, True
    except Exception as error:
        return failed_check("whether they are independent", error), True
    return None, True


def _surprising(values: np.ndarray, strength: Callable[[np.ndarray], float], shuffles: int = _SHUFFLES) -> bool:
    rng, seen = np.random.default_rng(0), strength(values)
    return all(strength(rng.permutation(values)) < seen for _ in range(shuffles))


def _duplicated(episodes: Episodes) -> bool:
    """Whether episodes are alike at the same turn of two copies more often than by chance. Where one copy is some
    turns ahead of another, they are instead alike within a copy less often.
    """

    def pairs(groups: np.ndarray, sign: int, kinds: np.ndarray) -> float:
        return sign * (np.unique(groups * len(kinds) + kinds, return_counts=True)[1] ** 2).sum()

    return any(
        _surprising(np.unique(table, axis=0, return_inverse=True)[1], functools.partial(pairs, groups, sign))
        for table in (episodes.openings, np.column_stack([episodes.totals, episodes.lengths]))
        for groups, sign in ((episodes.turns, 1), (episodes.env_indices, -1))
    )


def _follows(table: np.ndarray, shuffles: int = _SHUFFLES) -> bool:
    """Whether neighbouring rows are more alike than rows at random, in the ranks of the column that shows it most."""
    ranks = np.column_stack([np.searchsorted(np.sort(column), column) for column in table.T]).astype(float)
    ranks = (ranks - ranks.mean(0)) / np.maximum(ranks.std(0), 1e-9)
    ranks = ranks[:, ranks.any(0)]
    return _surprising(ranks, lambda rows: -(np.diff(rows, axis=0) ** 2).sum(0).min(initial=np.inf), shuffles)


def _trace(batch: Batch, probe: _Probe) -> np.ndarray:
    """The sums of one episode's observations and signals, and its length, given the same seeds and actions."""
    rng, seen = np.random.default_rng(0), np.zeros(2)
    seed_global_generators()
    batch.reset(0, Stream.PROBE, probe.episode)
    first = sum(part[0].sum(dtype=float) for part in batch.step_buffer.current.parts)
    while not batch.ended[0] and batch.step_buffer.episode_step[0] < probe.longest:
        batch.step(random_actions(batch, rng))
        seen += sum(part[0].sum(dtype=float) for part in batch.step_buffer.next_observation.parts), 1
    return np.array([first, *seen, *batch.totals[0]])


def _replays(batch: Batch, probe: _Probe) -> np.ndarray:
    """The first is dropped, so that what one episode leaves behind for the next is the same for all."""
    rng = np.random.default_rng(0)
    start, resets, traces = time.monotonic(), 0, list[np.ndarray]()
    _trace(batch, probe)
    deadline = start + max(_PROBE_SECONDS, 2 * probe.replays * (time.monotonic() - start))
    while len(traces) < probe.replays or (resets < _RESETS and time.monotonic() < deadline):
        traces.append(_trace(batch, probe))
        stride = min(
            int(batch.step_buffer.episode_step[0]) * batch.num_envs * _RESETS // _PROBE_STEPS, _RESETS // probe.replays
        )
        skipped = int(rng.integers(2)) + stride
        resets += 1 + skipped
        for _ in range(skipped if time.monotonic() < deadline else 0):
            batch.reset(0, Stream.PROBE, probe.episode)
    return np.array(traces)


def _same(traces: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.isclose(traces, others, rtol=1e-6, atol=0)


@contextlib.contextmanager
def _fresh(environment: Environment) -> Iterator[tuple[Any, Batch]]:
    with environment.another() as env:
        yield env, environment.trial_batch(env)


def _vary_alike(environment: Environment, probe: _Probe) -> bool:
    """Whether two new copies depart from their seed in the very same way."""
    with _fresh(environment) as (_, batch):
        one = _replays(batch, probe)
    with _fresh(environment) as (_, batch):
        other = _replays(batch, probe)
    count = min(len(one), len(other))
    return bool(_same(one[:count], other[:count]).all() and not _same(one[:count], one[0]).all())


def _has_twin_generators(environment: Environment, probe: _Probe) -> bool:
    """A generator that starts alike in every copy, and that no reset brings back. Replays can miss it, as it may
    decide nothing but a rare event.
    """
    with _fresh(environment) as (env, batch):
        batch.reset(0, Stream.PROBE, probe.episode + 1)
        twins = contents.generators(env)
        twin_states = _generator_states(env)
    with _fresh(environment) as (env, batch):
        batch.reset(0, Stream.PROBE, probe.episode)
        own = contents.generators(env)
        first_states = _generator_states(env)
        _trace(batch, probe)
        batch.reset(0, Stream.PROBE, probe.episode)
        later_states = _generator_states(env)
    return any(
        twins[path] is not own[path] and twin_states[path] == first_states[path] != later_states[path]
        for path in own.keys() & twins.keys() & later_states.keys()
    )


def _generator_states(env: Any) -> dict[str, Any]:
    return {path: contents.state_of(generator) for path, generator in contents.generators(env).items()}
