"""Brings the settings in an older `config.toml` to their current meanings."""

import contextlib
import warnings
from collections.abc import Mapping
from typing import Any

from tether.envs.source import Source, registered_limit
from tether.errors import TetherError
from tether.storage import literals

# Settings that no longer exist, each with the values that asked for what Tether now always does.
_REMOVED_SETTINGS: dict[str, tuple] = {
    "actor_follows": ("critic", "none"),
    "apart": (True,),
    "early_return_steps": (1, 8, "none"),
    "lag": (True,),
    "recency": (3,),
    "saturation_penalty": (0.02,),
    "span_episodes": (True,),
    "weigh_errors": (True, "none"),
}
# ReplayTRPO no longer has these, though other algorithms do.
_REMOVED_FROM_REPLAY_TRPO = {
    "cg_iterations": (10,),
    "cg_tolerance": (1e-10,),
    "damping": (0.1,),
    "fisher_stride": (1,),
    "search_gain": (0,),
    "search_shrink": (0.7,),
    "search_trials": (10,),
    "target_rate": (0.75, "none"),
}
# As an argument of `gymnasium.make`, this `max_episode_steps` means no time limit.
_NO_TIME_LIMIT = -1


def migrate(table: dict[str, Any], version: int | None, may_import: bool) -> dict[str, Any]:
    """A file that states no `version` is taken to be current. `may_import` allows importing the environment's code."""
    if version in (1, 2) and table.get("optimiser") == literals.OBJECT:
        # PPO stored its default learning rate even with a user's Optax optimiser, which never used it.
        table = {name: value for name, value in table.items() if name != "learning_rate"}
    if version == 1:
        table = _migrate_time_limit(table, may_import)
    return table


def without_removed_settings(table: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the settings that no longer exist, and warn of each one whose value made a difference.

    This is done when a plan is made, and not in `migrate`, so that a report still shows how an old run was set.
    """
    # Where no algorithm is named, these settings chose ReplayTRPO.
    is_replay_trpo = table.get("algo") in (None, "replay-trpo")
    removed = _REMOVED_SETTINGS | (_REMOVED_FROM_REPLAY_TRPO if is_replay_trpo else {})
    if table.get("return_steps") == 1 and table.get("early_return_steps") not in (None, 1, "none"):
        # This pair asked for returns that are long at first, which is now what no value means.
        table = {**table, "return_steps": "none"}
    for name, harmless_values in removed.items():
        if table.get(name) not in (None, *harmless_values):
            warnings.warn(f"the setting {name} no longer exists, so {name} = {table[name]} is ignored.", stacklevel=1)
    return {name: value for name, value in table.items() if name not in removed or value is None}


def _migrate_time_limit(table: dict[str, Any], may_import: bool) -> dict[str, Any]:
    """Keep the episode length that a file of version 1 had.

    In version 1, the setting `max_episode_steps` could only shorten a registered time limit. As an entry of `env_args`
    for a registered environment, None lifted the registered limit, and -1 lifted the setting's limit too. For any other
    environment, that entry was an ordinary argument.
    """
    env = table.get("env")
    arguments = table.get("env_args", {})
    if not isinstance(env, str) or not isinstance(arguments, dict):
        return table
    argument = arguments.get("max_episode_steps")
    setting = table.get("max_episode_steps")

    if argument == literals.to_toml(None) and registered_limit(env):
        return table | {"env_args": arguments | {"max_episode_steps": _NO_TIME_LIMIT}}
    if argument == _NO_TIME_LIMIT and registered_limit(env):
        return table | {"max_episode_steps": "none"}
    if argument is None and type(setting) is int:
        registered = _find_registered_limit(env, may_import)
        if registered and registered < setting:
            warnings.warn(
                f"in settings of version 1, max_episode_steps = {setting} does not lengthen the registered "
                f"{registered} steps. For longer episodes, remove the version from that file.",
                stacklevel=1,
            )
            return table | {"max_episode_steps": registered}
    return table


def _find_registered_limit(env: str, may_import: bool) -> int | None:
    """An environment named as `module:Id` is registered only when its module is imported."""
    time_limit = registered_limit(env)
    if ":" in env and may_import:
        warnings.warn(f"settings of version 1 need the time limit of {env}, so that is imported.", stacklevel=1)
        # If the import fails, the error is reported later, when the environment is made.
        with contextlib.suppress(TetherError):
            time_limit = Source.of(env).time_limit
    return time_limit
