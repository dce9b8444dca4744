"""Finds out whether episodes are separate draws from one distribution, as every verdict assumes.

Those of an environment that follows its seed are. One that does not may still be sound, as when it draws from NumPy's
global generator or from a new one. But its copies may all play the same episodes, or each may follow from the last.
"""

import contextlib
import random
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tether.envs.batch import Batch
from tether.envs.copies import close
from tether.envs.environment import Environment, random_actions
from tether.envs.seeds import Stream
from tether.errors import RunFailed
from tether.judging.episodes import Episodes

_CURE = (
    "In reset, call super().reset(seed=seed), and draw all that is random, the day or case too, from self.np_random."
)
DUPLICATED = f"the environment ignores its seed, and its copies play duplicates of the same episodes. {_CURE}"
DRIFTING = f"the environment ignores its seed, and its episodes drift: each is like the one before it. {_CURE}"

# One episode is replayed, for up to this many steps, at moments spread over more resets than a year has days.
_TRACE_STEPS, _RESETS, _PROBE_STEPS, _PROBE_SECONDS, _FEWEST_TRACES = 100, 400, 4000, 5.0, 4
# A pattern is real if no shuffle of this many shows it as strongly.
_SHUFFLES = 2000
_DEEPEST_GENERATOR = 12


def doubt(environment: Environment, copies: int, episodes: Episodes | None, first_episode: int = 0) -> str | None:
    """Why episodes played on that many copies cannot carry a verdict, or None if nothing says so."""
    if episodes and _duplicated(episodes):
        return DUPLICATED
    if environment.kind in ("jax", "envpool"):
        return None
    if environment.kind == "plain":
        with contextlib.suppress(RunFailed), _global_generators_kept():
            several = copies > 1 and not environment.source.is_instance
            if several and _has_twin_generators(environment, first_episode):
                return DUPLICATED
            traces = _replays(environment.trial_batch(), first_episode)
            if not (varying := ~_same(traces, traces[0]).all(0)).any():
                return None
            if _follows(traces[:, varying], np.arange(len(traces))):
                return DRIFTING
            if several and _vary_alike(environment, first_episode):
                return DUPLICATED
    orders = (
        [np.lexsort((episodes.copies, episodes.turns)), np.lexsort((episodes.turns, episodes.copies))]
        if episodes
        else []
    )
    return DRIFTING if episodes and any(_follows(episodes.totals, order) for order in orders) else None


def _surprising(values: np.ndarray, strength: Callable[[np.ndarray], float]) -> bool:
    rng, seen = np.random.default_rng(0), strength(values)
    return all(strength(rng.permutation(values)) < seen for _ in range(_SHUFFLES))


def _duplicated(episodes: Episodes) -> bool:
    """Whether episodes are more often alike at the same turn of two copies than at different turns."""

    def pairs(kinds: np.ndarray) -> float:
        return (np.unique(episodes.turns * len(kinds) + kinds, return_counts=True)[1] ** 2).sum()

    outcomes = np.column_stack([episodes.totals, episodes.lengths])
    return any(_surprising(np.unique(x, axis=0, return_inverse=True)[1], pairs) for x in (episodes.openings, outcomes))


def _follows(table: np.ndarray, order: np.ndarray) -> bool:
    """Whether neighbouring rows are more alike than rows at random, in the ranks of the column that shows it most."""
    ranks = np.column_stack([np.searchsorted(np.sort(column), column) for column in table[order].T]).astype(float)
    ranks = (ranks - ranks.mean(0)) / np.maximum(ranks.std(0), 1e-9)
    return _surprising(ranks, lambda rows: -np.where(ranks.any(0), (np.diff(rows, axis=0) ** 2).mean(0), np.inf).min())


def _trace(batch: Batch, episode: int) -> np.ndarray:
    """The sums of one episode's observations and signals, and its length, given the same seeds and actions."""
    rng, seen = np.random.default_rng(0), np.zeros(2)
    np.random.seed(0)
    random.seed(0)
    batch.reset(0, Stream.PROBE, episode)
    first = sum(part.sum(dtype=float) for part in batch.board.current.parts)
    while not batch.ended[0] and batch.board.age[0] < _TRACE_STEPS:
        batch.step(random_actions(batch, rng))
        seen += sum(part.sum(dtype=float) for part in batch.board.reached.parts), 1
    return np.array([first, *seen, *batch.totals[0]])


def _replays(batch: Batch, episode: int) -> np.ndarray:
    """The first is dropped, so that what one episode leaves behind for the next is the same for all."""
    rng = np.random.default_rng(0)
    deadline, resets, traces = time.monotonic() + _PROBE_SECONDS, 0, list[np.ndarray]()
    _trace(batch, episode)
    while len(traces) < _FEWEST_TRACES or (resets < _RESETS and time.monotonic() < deadline):
        traces.append(_trace(batch, episode))
        skipped = int(rng.integers(2)) + int(batch.board.age[0]) * _RESETS // _PROBE_STEPS
        resets += 1 + skipped
        for _ in range(skipped if time.monotonic() < deadline else 0):
            batch.reset(0, Stream.PROBE, episode)
    return np.array(traces)


def _same(traces: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.isclose(traces, others, rtol=1e-6, atol=0)


@contextlib.contextmanager
def _fresh(environment: Environment) -> Iterator[tuple[Any, Batch]]:
    env = environment.source.make()
    try:
        yield env, environment.trial_batch(env)
    finally:
        close(env)


def _vary_alike(environment: Environment, episode: int) -> bool:
    """Whether two new copies depart from their seed in the very same way."""
    with _fresh(environment) as (_, batch), _fresh(environment) as (_, other_batch):
        one, other = _replays(batch, episode), _replays(other_batch, episode)
    count = min(len(one), len(other))
    return bool(_same(one[:count], other[:count]).all() and not _same(one[:count], one[0]).all())


def _has_twin_generators(environment: Environment, episode: int) -> bool:
    """A generator that starts alike in every copy, and that no reset brings back. Replays can miss it, as it may
    decide nothing but a rare event.
    """
    with _fresh(environment) as (one, batch), _fresh(environment) as (other, other_batch):
        batch.reset(0, Stream.PROBE, episode)
        other_batch.reset(0, Stream.PROBE, episode + 1)
        first, twins = _generators(one), _generators(other)
        _trace(batch, episode)
        batch.reset(0, Stream.PROBE, episode)
        later = _generators(one)
    return any(
        twins[path][0] != identity and twins[path][1] == state != later[path][1]
        for path, (identity, state) in first.items()
        if path in twins and path in later
    )


def _generators(env: Any) -> dict[tuple[str, ...], tuple[int, str]]:
    """The identity and state of each random generator among an environment's attributes, and theirs."""
    found: dict[tuple[str, ...], tuple[int, str]] = {}
    level: list[tuple[tuple[str, ...], Any]] = [((), env)]
    visited = {id(env)}
    for _ in range(_DEEPEST_GENERATOR):
        deeper: list[tuple[tuple[str, ...], Any]] = []
        for path, value in level:
            if isinstance(value, np.random.Generator):
                found[path] = id(value), repr(value.bit_generator.state)
            elif isinstance(value, np.random.RandomState | random.Random):
                found[path] = id(value), repr(value.__getstate__())
            elif not callable(value) and type(value).__name__ != "module":
                children = {k: v for k, v in getattr(value, "__dict__", {}).items() if id(v) not in visited}
                visited.update(map(id, children.values()))
                deeper += [((*path, name), child) for name, child in children.items()]
        level = deeper
    return found


@contextlib.contextmanager
def _global_generators_kept() -> Iterator[None]:
    states = np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        np.random.set_state(states[0])
        random.setstate(states[1])
