"""Brings older settings to today's meanings, and the arrays of older checkpoints and policies to today's names."""

import re
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from tether.algorithms.parts.optimisers import Foreign
from tether.algorithms.rules.ppo import PPO
from tether.algorithms.rules.replay_trpo import ReplayTRPO
from tether.envs.source import Stored, registered_limit, shortened
from tether.networks import Controller, Span
from tether.settings import fields
from tether.spaces import has_varied
from tether.storage import trees
from tether.training.state import Learner

Arrays = dict[str, np.ndarray]

# Up to version 2, an optimiser's arrays were named by their place in a chain of Optax's, and by its fields.
_CHAINED = re.compile(r"(learner\.rule\.(?:optimiser|critic_optimiser|actor_state)\.)[01]\.(.*)")
_OPTAX_FIELDS = {"count": "steps", "mu": "momentum", "nu": "power"}
# The settings that each rule has gained since version 1, with the values that it then behaved by.
_AS_AT_FIRST: dict[type, dict[str, Any]] = {
    ReplayTRPO: {
        "rounds": 1,
        "critics": 1,
        "weigh_errors": False,
        "noise_correlation": 0,
        "lag": False,
        "span_episodes": False,
        "early_return_steps": 1,
    },
    PPO: {"apart": False},
}


def settings(table: dict[str, Any], version: Any) -> dict[str, Any]:
    """A table with a version that gives all else of a rule is that of a run, and gets the learner that it had."""
    for rule, gained in _AS_AT_FIRST.items():
        if version and fields(rule).keys() - gained.keys() <= table.keys():
            table = gained | table
    return _with_cap(table) if version == 1 else table


def _with_cap(table: dict[str, Any]) -> dict[str, Any]:
    """In version 1, `max_episode_steps` could only shorten a registered time limit. As an argument of a registered
    environment, None lifted that limit, and -1 lifted the setting's too.
    """
    env, cap, arguments = table.get("env"), table.get("max_episode_steps"), table.get("env_args", {})
    if not isinstance(env, str) or not isinstance(arguments, dict):
        return table
    if (argument := arguments.get("max_episode_steps")) == {"python_literal": "None"}:
        # To any other environment it is an argument like the rest.
        if registered_limit(env):
            return table | {"env_args": arguments | {"max_episode_steps": -1}}
    elif argument == -1 and registered_limit(env):
        return table | {"max_episode_steps": "none"}
    elif argument is None and type(cap) is int:
        if ":" not in env:
            return table | {"max_episode_steps": shortened(cap, registered_limit(env))}
        # Its limit is not known until it is imported.
        return table | {"env": Stored.of(env, getattr(env, "folder", None), cap)}
    return table


def checkpoint_arrays(arrays: Arrays, version: int, like: Learner) -> Arrays:
    for migrate in (_from_version_1, _from_version_2)[version - 1 :]:
        arrays = migrate(arrays, like)
    return arrays


def require_position(arrays: Arrays, version: int) -> None:
    """Up to version 2 the checksum left out the arrays' names. Only the position's are not checked by filling."""
    names = {name.removeprefix("position.") for name in arrays if not name.startswith(("learner.", "candidates."))}
    fixed = {"episode", "age", "totals", "memory", "actions"}
    on_host = fixed | {f"observation.{index}" for index in range(max(1, len(names) - len(fixed)))}
    if version < 3 and names not in (on_host, set(map(str, range(len(names))))):
        raise ValueError("its arrays' names are wrong")


def _from_version_1(arrays: Arrays, like: Learner) -> Arrays:
    """The estimate has moved into the gauge, whose other parts start afresh."""
    moved = {name.replace(".objective.estimate.", ".objective.gauge.estimate."): x for name, x in arrays.items()}
    return trees.named(like.objective.gauge, "learner.objective.gauge.") | moved


def _from_version_2(arrays: Arrays, like: Learner) -> Arrays:
    """Optimisers have names of our own, a replay rule's controller is in its explorer, and policies changed."""
    places = {
        prefix + name: f"{prefix}arrays.{place}"
        for prefix, foreign in _foreign(like)
        for place, name in enumerate(trees.named(foreign.value))
    }
    explores = "learner.rule.controller.epsilon" in arrays

    def renamed(name: str) -> str:
        if chained := _CHAINED.fullmatch(name):
            prefix, rest = chained.groups()
            return places.get(prefix + rest) or prefix + _OPTAX_FIELDS.get(rest, rest)
        if explores:
            name = name.replace(".rule.controller.epsilon", ".rule.explorer.epsilon")
            return name.replace(".rule.controller.", ".rule.explorer.controller.")
        return name

    arrays = {renamed(name): array for name, array in arrays.items()}
    for prefix in {name.partition("actor.head.")[0] for name in arrays if name.endswith("actor.head.bias")}:
        arrays = policy_arrays(arrays, 1, like.rule.explorer.controller, prefix)
    return arrays


def policy_arrays(arrays: Arrays, version: int, like: Controller, prefix: str = "") -> Arrays:
    """Version 1 kept no spans, and added a floor to each variance as it used it. One that never varied gets none."""
    if version > 1:
        return arrays
    normaliser, arrays = like.normaliser, dict(arrays)
    spans = [span and Span.declared(x) for x, span in zip(normaliser.spaces.observation, normaliser.spans, strict=True)]
    for name in [name for name in arrays if re.fullmatch(rf"{re.escape(prefix)}normaliser\.moments\.\d+\.mean", name)]:
        mean, variance = arrays[name], arrays[name := name.removesuffix("mean") + "variance"]
        arrays[name] = np.where(has_varied(mean, variance), variance + (1e-5 * mean) ** 2 + 1e-12, variance)
    return arrays | trees.named(spans, f"{prefix}normaliser.spans.")


def across_optax(arrays: Arrays, like: Learner) -> Arrays:
    """A user's own transformation may have another state in another Optax. It then starts afresh."""
    for prefix, foreign in _foreign(like):
        fresh = trees.named(foreign, prefix)
        found = {name: array for name, array in arrays.items() if name.startswith(prefix)}
        if {name: (x.shape, x.dtype) for name, x in found.items()} != {k: (x.shape, x.dtype) for k, x in fresh.items()}:
            warnings.warn(
                "the checkpoint's state of your Optax optimiser does not fit the one given, in this version of Optax. "
                "The optimiser starts afresh, and all else goes on.",
                stacklevel=1,
            )
            arrays = arrays | fresh
    return arrays


def _foreign(learner: Learner) -> Iterator[tuple[str, Foreign]]:
    for path, node in jax.tree.leaves_with_path(learner, lambda node: isinstance(node, Foreign)):
        if isinstance(node, Foreign):
            yield trees.name_of(path, "learner.") + ".", node
