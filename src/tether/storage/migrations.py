"""Brings older settings to today's meanings, and the arrays of older checkpoints and policies to today's names."""

import contextlib
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tether.algorithms.parts.optimisers import Foreign
from tether.envs.source import Source, registered_limit
from tether.errors import TetherError
from tether.policy.controller import Controller
from tether.policy.networks import ObservedRange
from tether.spaces import has_varied
from tether.storage import trees
from tether.storage.literals import OBJECT
from tether.training.state import Learner

Arrays = dict[str, np.ndarray]

# Up to version 2, an optimiser's arrays were named by their place in a chain of Optax's, and by its fields.
_CHAINED = re.compile(r"(learner\.rule\.(?:optimiser|critic_optimiser|actor_state)\.)[01]\.(.*)")
_OPTAX_FIELDS = {"count": "steps", "mu": "momentum", "nu": "power"}
# Up to version 3, a lone Q critic had no number.
_LONE_CRITIC = re.compile(r"^learner\.rule\.(critic|target)\.(?!\d)")
_NUMBERED_CRITIC = re.compile(r"(learner\.rule\.(?:critic|target))\.\d+\.")
_CRITIC_OPTIMISER = "learner.rule.critic_optimiser."
# Settings that no longer exist, each with the values that meant what Tether now always does.
_REMOVED_SETTINGS = {
    "actor_follows": ("critic", "none"),
    "apart": (True,),
    "lag": (True,),
    "span_episodes": (True,),
    "weigh_errors": (True, "none"),
}


def settings(table: dict[str, Any], version: Any, may_import: bool) -> dict[str, Any]:
    """`version` is None for a file that states none, which is taken to have today's meanings."""
    if version in (1, 2) and table.get("optimiser") == OBJECT:
        # PPO stored its usual learning rate beside an Optax transformation, which never used it.
        table = {name: value for name, value in table.items() if name != "learning_rate"}
    return _with_cap(table, may_import) if version == 1 else table


def without_removed_settings(table: Mapping[str, Any]) -> dict[str, Any]:
    """A report still shows how an old run was set. Whatever is run from now on has today's learner."""
    for name, unchanged in _REMOVED_SETTINGS.items():
        if table.get(name) not in (None, *unchanged):
            warnings.warn(f"the setting {name} no longer exists, so {name} = {table[name]} is ignored.", stacklevel=1)
    return {name: value for name, value in table.items() if name not in _REMOVED_SETTINGS or value is None}


def _with_cap(table: dict[str, Any], may_import: bool) -> dict[str, Any]:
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
        registered = registered_limit(env)
        if ":" in env and may_import:
            warnings.warn(f"settings of version 1 need the time limit of {env}, so that is imported.", stacklevel=1)
            # If it cannot be, making the environment says so.
            with contextlib.suppress(TetherError):
                registered = Source.of(env).time_limit
        if registered and registered < cap:
            warnings.warn(
                f"in settings of version 1, max_episode_steps = {cap} does not lengthen the registered {registered} "
                "steps. For longer episodes, remove the version from that file.",
                stacklevel=1,
            )
            return table | {"max_episode_steps": registered}
    return table


def checkpoint_arrays(arrays: Arrays, version: int, like: Learner) -> Arrays:
    for migrate in (_from_version_1, _from_version_2, _from_version_3)[version - 1 :]:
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
    return trees.named(like.objective.estimator, "learner.objective.gauge") | moved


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
        arrays = policy_arrays(arrays, 1, like.algorithm_state.explorer.controller, prefix)
    return arrays


def _from_version_3(arrays: Arrays, like: Learner) -> Arrays:
    """Q critics are numbered even if there is only one, and whether they predict their variance is no longer a setting.

    A critic that the run lacked starts as a copy of its first, and a variance head starts afresh.
    """
    if not isinstance(getattr(like.algorithm_state, "critic", None), tuple):
        return arrays
    arrays = {_LONE_CRITIC.sub(r"\g<0>0.", name): array for name, array in arrays.items()}
    fresh = dict(trees.nodes(like, "learner"))
    for name, array in fresh.items():
        if name not in arrays and _NUMBERED_CRITIC.match(name):
            arrays[name] = arrays.get(_NUMBERED_CRITIC.sub(r"\1.0.", name), np.asarray(array))
    # The optimiser's averages are stored by position, so they fit only the very same critics.
    optimiser = {name: np.asarray(x) for name, x in fresh.items() if name.startswith(_CRITIC_OPTIMISER)}
    stored = {name: x.shape for name, x in arrays.items() if name.startswith(_CRITIC_OPTIMISER)}
    return arrays if stored == {name: x.shape for name, x in optimiser.items()} else arrays | optimiser


def policy_arrays(arrays: Arrays, version: int, like: Controller, prefix: str = "") -> Arrays:
    """Version 1 kept no spans, and added a floor to each variance as it used it. One that never varied gets none."""
    if version > 1:
        return arrays
    normaliser, arrays = like.normaliser, dict(arrays)
    spans = [
        span and ObservedRange.declared(x)
        for x, span in zip(normaliser.spaces.observation, normaliser.spans, strict=True)
    ]
    for name in [name for name in arrays if re.fullmatch(rf"{re.escape(prefix)}normaliser\.moments\.\d+\.mean", name)]:
        mean, variance = arrays[name], arrays[name := name.removesuffix("mean") + "variance"]
        arrays[name] = np.where(has_varied(mean, variance), variance + (1e-5 * mean) ** 2 + 1e-12, variance)
    return arrays | trees.named(spans, f"{prefix}normaliser.spans")


def across_optax(arrays: Arrays, like: Learner) -> Arrays:
    """A user's own transformation may have another state in another Optax. It then starts afresh."""
    for prefix, foreign in _foreign(like):
        fresh = trees.named(foreign, prefix.removesuffix("."))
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
    for name, node in trees.nodes(learner, "learner", lambda node: isinstance(node, Foreign)):
        if isinstance(node, Foreign):
            yield f"{name}.", node
