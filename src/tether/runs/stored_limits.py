"""Reads the limits and the environment that a policy was trained with, to evaluate it or to train it further."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tether.envs.costs import AS_TRACKED
from tether.envs.source import Source, registered_limit
from tether.errors import TetherError
from tether.limits import notation
from tether.limits.limit import Limit
from tether.policy.networks import Network
from tether.policy.policy import Policy
from tether.runs import controllers
from tether.runs.terminal import escaped
from tether.settings import Pairs
from tether.storage import config, policy_file, text_arguments
from tether.storage.evidence import Evidence

# Limits in the form of a settings file: a table for each name. A cost that was a Python function is `config.OBJECT`.
Entries = dict[str, dict[str, Any]]


def evidence_of(controller: Any) -> Evidence:
    """Return the limits, environment and verdicts stored with a controller. All are empty unless Tether trained it."""
    if isinstance(controller, Policy | controllers.OnnxFile) and controller.evidence:
        return controller.evidence
    return Evidence()


def track_of(controller: Any) -> Pairs:
    """Return each measurement with its set-point, as the controller was trained to track them."""
    return Network(track=evidence_of(controller).environment.get("track", ())).pairs


def entries_of(controller: Any) -> Entries:
    """Return the limits that an opened controller was trained under."""
    evidence = evidence_of(controller)
    run = policy_file.run_of(controller.path) if isinstance(controller, Policy) and controller.path else None
    # Version 1 of the policy file does not state the costs, but the settings of the policy's run do.
    if run and any("cost" not in stated for stated in evidence.limits.values()):
        return config.limit_entries(config.read(run / config.NAME))
    return _entries_in(evidence)


def _entries_in(evidence: Evidence) -> Entries:
    entries = {}
    for name, stated in evidence.limits.items():
        entry = {key: stated[key] for key in notation.KEYS if stated.get(key) is not None}
        cost = entry.pop("cost", None)
        default_costs = (f'info["{name}"]', name + AS_TRACKED)
        if not isinstance(cost, str) or cost.startswith("your function "):
            entry["cost"] = config.OBJECT
        elif cost not in default_costs:
            entry["cost"] = cost
        entries[name] = entry
    return entries


def names_with_function_costs(entries: Entries) -> list[str]:
    """Return the names of the limits whose costs were Python functions, which no file can hold."""
    return [name for name, entry in entries.items() if config.is_object(entry.get("cost"))]


def refuse_function_costs(entries: Entries, advice: str) -> None:
    names = names_with_function_costs(entries)
    if names:
        raise TetherError(
            f"the policy was trained under a limit on {', '.join(names)}, whose cost was a Python function, "
            f"which no file can hold. {advice}"
        )


def time_limit_of(evidence: Evidence) -> int | None:
    """Return the time limit of training, or None if that was just the one that the environment is registered with."""
    time_limit = evidence.environment.get("max_episode_steps")
    registered_time_limit = registered_limit(str(evidence.environment.get("name")))
    return None if time_limit == registered_time_limit else time_limit


def is_same_environment(trained_on: str, env: Any) -> bool:
    """Compare environments by name. A class is the same whether it is given directly, or by its file or module."""
    return Source(env).name.rpartition(":")[2] == trained_on.rpartition(":")[2]


def missing_arguments(evidence: Evidence, env: Any, env_args: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments that `env` had in training and that `env_args` lacks, in the form that the evidence has.

    The result is empty if the policy was trained on another environment.
    """
    if not is_same_environment(str(evidence.environment.get("name")), env):
        return {}
    trained_with = evidence.environment.get("arguments", {})
    return {name: value for name, value in trained_with.items() if name not in env_args and name != "render_mode"}


def describe_arguments(arguments: Mapping[str, Any]) -> str:
    """List the arguments as `name=value`, or by name alone where the evidence does not hold the value."""
    return ", ".join(
        name if text_arguments.is_withheld(value) else f"{name}={value}" for name, value in arguments.items()
    )


def entries_of_start(start_from: Any) -> Entries:
    """Return the limits that a run's `start_from` was trained under. This imports no Python file."""
    if not isinstance(start_from, str | os.PathLike):
        return entries_of(start_from)
    if controllers.python_file(os.fspath(start_from)):
        return {}
    path = Path(start_from).expanduser()
    run = policy_file.run_of(path)
    if run:
        return config.limit_entries(config.read(run / config.NAME))
    if path.suffix.lower() == ".onnx":
        return entries_of(controllers.open_controller(path))
    # If the path is not a policy file, the run reports that later, when it opens the path.
    return _entries_in(policy_file.evidence_in(path) or Evidence())


def inherit_limits(start_from: Any, announce: Callable[[str], None]) -> tuple[Limit, ...]:
    """Return and announce the starting policy's limits, for a call of `train` that gives no `limits`."""
    entries = entries_of_start(start_from)
    refuse_function_costs(entries, "Pass its limits again as limits=[...], or limits=[] to train without any.")
    limits = config.limits_of({"limits": entries})
    if limits:
        announce(f"{describe_inherited(limits)} To train without them, pass limits=[].")
    return limits


def describe_inherited(limits: tuple[Limit, ...]) -> str:
    listed = "; ".join(f"{limit.name}, {limit.demand}" for limit in limits)
    return escaped(f"keeping the limits of the policy that it starts from: {listed}.")
