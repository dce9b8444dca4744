"""`train` and `resume`, as users call them."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from tether import settings
from tether.algorithms.catalogue import RULES
from tether.algorithms.ppo import PPO
from tether.algorithms.rule import Rule
from tether.envs.source import Source
from tether.errors import TetherError
from tether.limits.limit import Limit, checked
from tether.limits.objective import Way
from tether.networks.network import Network
from tether.runs import checkpoint, config, folder, launch, starts
from tether.runs.observer import Observer, Run
from tether.runs.session import Task
from tether.training.cluster import Membership
from tether.training.plan import Options, Plan

Callback = Callable[[dict[str, Any]], Any]
# What may differ when a run is resumed: these change where and for how long it runs, never what an update does.
RESUMABLE = ("steps", "workers", "checkpoint_seconds", "eval_episodes", "device", "render", "target_return")


def train(
    env: Any,
    algorithm: Rule | None = None,
    *,
    out: str | os.PathLike | None = None,
    limits: Iterable[Limit] | None = None,
    enforce: Way | None = None,
    network: Network | None = None,
    env_args: Mapping[str, Any] | None = None,
    start_from: Any = None,
    callback: Callback | None = None,
    **options: Any,
) -> Run:
    """Trains a policy on `env`, evaluates it, and returns the run.

    Left out, `algorithm` is ReplayTRPO for most continuous control, and else PPO; docs/algorithms/README.md says when.
    `options` are the run's settings, such as `steps`, `seed`, `envs`, `workers` and `simulator`; docs/settings.md
    lists them. With `out`, the run is kept in that new folder. `start_from` is a policy, or the path of one, to
    fine-tune. `callback` sees each update's report, and stops the run by returning True.
    """
    known = [*settings.fields(Options), *settings.fields(Membership), "out", "limits", "enforce", "network", "callback"]
    for name in options:
        if name not in known and (
            owners := [r.__name__ for r in (*RULES.values(), Network) if name in settings.fields(r)]
        ):
            raise TetherError(f"{name} is not a setting of train. Give it as tether.{owners[0]}({name}=...).")
    settings.refuse_unknown(options, [*known, "env_args", "start_from"], "train")
    membership = take_membership(options)
    plan = Plan(
        str(env) if isinstance(env, Path) else env,
        PPO() if algorithm is None else algorithm,
        Options(**options),
        network or Network(),
        checked(limits),
        enforce,
        dict(env_args or {}),
        start_from,
        rule_is_open=algorithm is None,
    )
    return begin(plan, None if out is None else Path(out).expanduser(), Observer(callback), membership)


def resume(
    run: str | os.PathLike,
    *,
    env: Any = None,
    algorithm: Rule | None = None,
    limits: Iterable[Limit] | None = None,
    network: Network | None = None,
    env_args: Mapping[str, Any] | None = None,
    start_from: Any = None,
    callback: Callback | None = None,
    **options: Any,
) -> Run:
    """Carries on the run in a folder from its newest checkpoint. A larger `steps` extends it.

    Whatever was a Python object (the environment, a cost, an encoder, an Optax optimiser) must be passed again.
    """
    membership = take_membership(options)
    path = folder.require_run(run)
    stored, again = config.read(path / config.NAME), {"env": env, "start_from": start_from}
    again = {name: value for name, value in again.items() if value is not None}
    again["env_args"] = {**config.subtable(stored, "env_args"), **(env_args or {})}
    for record in filter(None, (algorithm, network)):
        for name, value in config.flat_settings(record).items():
            if value == config.OBJECT:
                again[name] = getattr(record, name)
            elif value != stored.get(name) and getattr(record, name) != settings.fields(type(record))[name].default:
                raise TetherError(
                    f"{name} cannot change in a run. For other settings, start a new one with start_from."
                )
    return carry_on(path, options, Observer(callback), membership, again, checked(limits))


def begin(plan: Plan, out: Path | None, observer: Observer, membership: Membership) -> Run:
    if out and not membership.own_rank:
        folder.require_free(out)
    return launch.run(Task(starts.with_starting_network(plan), out), observer, membership)


def carry_on(
    run: Path,
    options: Mapping[str, Any],
    observer: Observer,
    membership: Membership,
    again: Mapping[str, Any] | None = None,
    limits: tuple[Limit, ...] = (),
) -> Run:
    settings.refuse_unknown(options, RESUMABLE, "resume")
    table = {**config.read(run / config.NAME), **options, **(again or {})}
    if table.get("start_from") == config.OBJECT and checkpoint.saved_updates(run, 0):
        del table["start_from"]
    for limit in limits:
        stored = table.get("limits", {}).get(limit.name)
        if not stored or (stored["at_most"], stored["per"]) != (limit.at_most, limit.per):
            raise TetherError(
                f'limit "{limit.name}" is not as this run had it. For other limits, start a new run with start_from.'
            )
        stored["cost"] = limit.cost
    plan = config.to_plan(table)
    announce_imports(plan.env, observer.announce)
    return launch.run(Task(plan, run, resuming=True), observer, membership)


def announce_imports(env: Any, say: Callable[[str], None]) -> None:
    """A run folder may come from someone else, so what it makes us import is named first."""
    if isinstance(env, str) and ":" in env:
        say(f"importing {Source(env).file or env.rpartition(':')[0]}, as {config.NAME} asks")


def take_membership(options: dict[str, Any]) -> Membership:
    return Membership(**{name: options.pop(name) for name in settings.fields(Membership) if name in options})
