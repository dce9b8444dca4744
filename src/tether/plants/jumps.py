"""Finds a Python function of a plant whose gradient would mislead, because it changes by jumps.

The conditions in an expression can be smoothed, but a function cannot be looked into. So it is sampled along lines
between random points near the plant's starts.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tether.compiling import Compiled
from tether.plants import episode as episodes
from tether.plants.compiled import CompiledSimulator, double_precision
from tether.plants.formulas import Values

_LINES = 32
_POINTS = 256
# A change between neighbouring points is a jump if it is this many times as large as those on both sides of it.
_JUMP_RATIO = 20
# Jumps make a reward's gradient useless once they are this share of all its changes. An output or an equation is
# tested only for being made of jumps, since one such as an angle may jump where nothing that reads it does.
_REWARD_SHARE = 0.1
_OTHER_SHARE = 0.99


@functools.lru_cache(maxsize=8)
def first_with_jumps(simulator: CompiledSimulator, read_names: frozenset[str]) -> str | None:
    """Name the reward, an output among the `read_names`, or the equations' answer to an input, if one has jumps."""
    definition = simulator.definition
    rng = np.random.default_rng(0)
    ends = [_random_point(simulator, rng) for _ in range(2 * _LINES)]
    shares = np.linspace(0, 1, _POINTS)
    starts = {name: np.repeat([point[name] for point in ends[:_LINES]], _POINTS) for name in ends[0]}
    lines = {
        name: starts[name]
        + np.outer([b[name] - a[name] for a, b in zip(ends, ends[_LINES:], strict=False)], shares).ravel()
        for name in starts
    }

    def values_of(known: dict[str, Any]) -> Values:
        action = jnp.stack([known[name] for name in definition.inputs])
        of_step = {"action": action, "previous_action": action, "terminated": jnp.zeros(())}
        return Values(known | of_step, definition.outputs, definition.arrays, jnp)

    def results(start: dict[str, Any], point: dict[str, Any]) -> dict[str, Any]:
        assert definition.equations
        formulas = [definition.reward, *(definition.outputs[name] for name in definition.outputs if name in read_names)]
        found = {formula.what: formula(values_of(point), jnp)[None] for formula in formulas if formula.function}
        for name in definition.inputs:
            rates = definition.equations(values_of(start | {name: point[name]}))
            found[f"the equations' answer to {name}"] = jnp.hstack([*rates.values()]).astype(float)
        return found

    with double_precision():
        sampled = jax.device_get(Compiled(jax.vmap(results), double_precision=True)(starts, lines))
    for what, samples in sampled.items():
        allowed = _REWARD_SHARE if what == definition.reward.what else _OTHER_SHARE
        if _share_of_jumps(samples.reshape(_LINES, _POINTS, -1)) > allowed:
            return what
    return None


def _random_point(simulator: CompiledSimulator, rng: np.random.Generator) -> dict[str, Any]:
    definition = simulator.definition
    episode = episodes.episode_of(definition, rng.random(definition.share_counts[-1]), np)
    states = episode.state + simulator.solver.scales * rng.standard_normal(len(episode.state))
    inputs = rng.uniform(*definition.input_bounds)
    given = episodes.given_values(definition, episode, inputs, rng.uniform(0, definition.steps), np)
    return given | dict(zip(definition.states, states, strict=True))


def _share_of_jumps(samples: np.ndarray) -> float:
    """`samples` is [line, point, entry]. The share is that of the smoothest entry which changes at all."""
    changes = np.nan_to_num(np.abs(np.diff(samples, axis=1)), posinf=0)
    inner = changes[:, 1:-1]
    is_jump = inner > _JUMP_RATIO * np.maximum(changes[:, :-2], changes[:, 2:])
    totals = inner.sum((0, 1))
    return float(min((is_jump * inner).sum((0, 1))[totals > 0] / totals[totals > 0], default=0))
