"""The limits that a run, a policy file or an exported model was trained under, for the commands that use it again."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tether.envs.source import Source, registered_limit
from tether.errors import TetherError
from tether.limits import notation
from tether.limits.limit import Limit
from tether.policy.policy import Policy
from tether.runs import controllers
from tether.runs.terminal import escaped
from tether.storage import config, policy_file, text_arguments
from tether.storage.evidence import Evidence

# As a settings file has them, by name. A cost that was a Python function is `config.OBJECT`.
Entries = dict[str, dict[str, Any]]


def evidence_of(controller: Any) -> Evidence:
    """Of an opened controller. It is empty for one that Tether did not train."""
    is_ours = isinstance(controller, Policy | controllers.OnnxFile)
    return (controller.evidence if is_ours else None) or Evidence()


def entries_of(controller: Any) -> Entries:
    """Of an opened controller. A policy of version 1 does not state its costs, but its run's settings do."""
    evidence = evidence_of(controller)
    run = policy_file.run_of(controller.path) if isinstance(controller, Policy) and controller.path else None
    if run and any("cost" not in stated for stated in evidence.limits.values()):
        return config.limit_entries(config.read(run / config.NAME))
    return _entries_in(evidence)


def _entries_in(evidence: Evidence) -> Entries:
    entries = {}
    for name, stated in evidence.limits.items():
        entry = {key: stated[key] for key in notation.KEYS if stated.get(key) is not None}
        cost = entry.pop("cost", None)
        if not isinstance(cost, str) or cost.startswith("your function "):
            entry["cost"] = config.OBJECT
        elif cost != f'info["{name}"]':
            entry["cost"] = cost
        entries[name] = entry
    return entries


def on_functions(entries: Entries) -> list[str]:
    """The limits whose costs no file can hold."""
    return [name for name, entry in entries.items() if config.is_object(entry.get("cost"))]


def refuse_functions(entries: Entries, cure: str) -> None:
    names = on_functions(entries)
    if names:
        raise TetherError(
            f"the policy was trained under a limit on {', '.join(names)}, whose cost was a Python function, "
            f"which no file can hold. {cure}"
        )


def time_limit_of(evidence: Evidence) -> int | None:
    """The length at which its episodes were truncated, unless that is only its environment's registered limit."""
    steps = evidence.environment.get("max_episode_steps")
    return None if steps == registered_limit(str(evidence.environment.get("name"))) else steps


def is_same_environment(trained_on: str, env: Any) -> bool:
    """By name. A class is the same whether it is given as an object, or by its file or module."""
    return Source(env).name.rpartition(":")[2] == trained_on.rpartition(":")[2]


def arguments_not_given(evidence: Evidence, env: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Those that this environment had in training, as `text_arguments.shown` gave them."""
    if not is_same_environment(str(evidence.environment.get("name")), env):
        return {}
    arguments = evidence.environment.get("arguments", {})
    return {name: value for name, value in arguments.items() if name not in given and name != "render_mode"}


def in_words(arguments: Mapping[str, Any]) -> str:
    return ", ".join(name if text_arguments.is_withheld(x) else f"{name}={x}" for name, x in arguments.items())


def of_start(start_from: Any) -> Entries:
    """Of what a run starts from. No Python file is imported."""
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
    # What is wrong with any other path is said when the run opens it.
    return _entries_in(policy_file.evidence_in(path) or Evidence())


def kept_from_start(start_from: Any, announce: Callable[[str], None]) -> tuple[Limit, ...]:
    """The limits of a run from Python that states none."""
    entries = of_start(start_from)
    refuse_functions(entries, "Pass its limits again as limits=[...], or limits=[] to train without any.")
    limits = config.limits_of({"limits": entries})
    if limits:
        announce(f"{keeping(limits)} To train without them, pass limits=[].")
    return limits


def keeping(limits: tuple[Limit, ...]) -> str:
    listed = "; ".join(f"{limit.name}, {limit.demand}" for limit in limits)
    return escaped(f"keeping the limits of the policy that it starts from: {listed}.")
