"""The public function `resume`, which rebuilds a run's plan from its folder and continues the run."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

from tether import settings
from tether.algorithms.contract import Algorithm
from tether.envs.source import Source
from tether.errors import TetherError
from tether.limits import notation
from tether.limits.limit import Limit, checked_limits
from tether.policy.networks import Network
from tether.runs import controllers, launch
from tether.runs.guard_settings import Guard, settings_of
from tether.runs.import_notices import announce_imports
from tether.runs.interactive import InteractiveOptions, run_interactively
from tether.runs.observer import Callback, Observer, Run
from tether.runs.session import Task
from tether.storage import checkpoint, config, folder, metrics_log
from tether.storage.ledger import NEW_RUN_ADVICE, changed_error
from tether.storage.logs import sources
from tether.training.cluster import Membership


class Resumable(TypedDict, total=False):
    """The settings that may change on resuming. They affect where and how long a run trains, but not an update."""

    steps: int | str
    workers: int | None
    replace_failed: bool
    checkpoint_seconds: float
    eval_episodes: int | None
    device: Literal["auto", "cpu", "gpu"]
    render: bool
    target_return: float | None


RESUMABLE = tuple(Resumable.__annotations__)


def resume(
    run: str | os.PathLike,
    *,
    env: Any = None,
    algorithm: Algorithm | None = None,
    limits: Iterable[Limit] | None = None,
    network: Network | None = None,
    env_args: Mapping[str, Any] | None = None,
    guard: Guard | None = None,
    start_from: Any = None,
    logs: Any = None,
    callback: Callback | None = None,
    progress: bool | None = None,
    raise_on_interrupt: bool = False,
    coordinator: str | None = None,
    rank: int | None = None,
    join_seconds: int = Membership.join_seconds,
    **options: Unpack[Resumable],
) -> Run:
    """Continue a run from its newest checkpoint, or extend a finished run with a larger `steps`.

    The settings are read from the run's folder. A folder cannot hold Python objects, so anything that was given to
    `train` as an object must be passed again. Everything else can be left out.

    Args:
        run: The run's folder, which was the `out` of `train`.
        env: The environment, if it was given as an object, a class or a function.
        algorithm: The algorithm, if one of its settings was an object, such as an Optax optimiser.
        limits: The limits whose costs were Python functions. A limit may also be passed to give it a `worst_case`.
        network: The network, if it had an encoder.
        env_args: The environment's arguments that were objects.
        guard: The guard, if its fallback was an object.
        start_from: The controller that the run started from, if it was an object. Once the run has a checkpoint, the
            controller is needed only to compare the result with it.
        logs: The logs, if they were an object and the run has no checkpoint yet.
        callback: A function that is called after each update with a dict of metrics. It returns True to stop the run.
        progress: Whether to show progress. By default it is shown in a terminal or a notebook.
        raise_on_interrupt: Whether Ctrl-C raises `KeyboardInterrupt` once the run is saved, instead of returning it.
        coordinator: For a run on several machines, the `"HOST:PORT"` of rank 0.
        rank: For a run on several machines, this call's number among the processes, counted from 0.
        join_seconds: How long to wait for the other processes to join.
        **options: New values for the settings of `train` that may change: `steps` (the total, including the steps
            already taken), `workers`, `replace_failed`, `checkpoint_seconds`, `eval_episodes`, `device`, `render` and
            `target_return`.

    Returns:
        A `tether.Run`, as from `train`. Its `metrics` cover the whole run.

    Raises:
        TetherError: If the folder holds no run, an object was not passed again, any other setting differs from the
            run's, or the environment has changed since the run's verdicts were given.
        KeyboardInterrupt: After Ctrl-C, if `raise_on_interrupt` is True.
    """
    interactive_options = InteractiveOptions(progress=progress, raise_on_interrupt=raise_on_interrupt)
    membership = Membership(coordinator=coordinator, rank=rank, join_seconds=join_seconds)
    path = folder.require_run(run)
    stored = config.read(path / config.NAME)
    _require_same_environment(stored, env, env_args or {})
    _require_same_algorithm(stored, algorithm)

    given = {"env": env, "start_from": start_from, "logs": logs}
    objects = {name: value for name, value in given.items() if value is not None}
    objects["env_args"] = {**config.subtable(stored, "env_args"), **(env_args or {})}
    if guard is not None:
        guard_settings, fallback = settings_of(guard)
        objects |= _object_settings(Network(**guard_settings), stored)
        if config.is_object(stored.get("fallback")) and fallback is not None:
            objects["fallback"] = fallback
    for record in (algorithm, network):
        if record:
            objects |= _object_settings(record, stored)
    given_limits = checked_limits(limits)

    def carry_out(observer: Observer) -> Run:
        return continue_run(path, options, observer, membership, objects=objects, limits=given_limits)

    return run_interactively(carry_out, callback, interactive_options)


def _require_same_environment(stored: Mapping[str, Any], env: Any, env_args: Mapping[str, Any]) -> None:
    """Refuse an environment or an argument that contradicts the stored settings.

    Only the environment's name is compared, because its file may have moved. A Python object is stored as the mark
    `config.OBJECT`, and is checked later, against a fingerprint in the run's ledger.json.
    """
    if isinstance(env, str | Path) and stored.get("env") != config.OBJECT:
        given_name = Source(str(env)).name
        stored_name = Source(stored.get("env")).name
        if given_name != stored_name:
            raise changed_error("the environment", given_name, f"was {stored_name}")
    stored_args = config.subtable(stored, "env_args")
    for name, value in env_args.items():
        if name in stored_args and stored_args[name] in (config.OBJECT, config.storable_argument(value)):
            continue
        before = repr(config.arguments_of(stored)[name]) if name in stored_args else "not given"
        raise changed_error(f"{name} in env_args", f"{value!r:.60}", f"was {before:.60}")


def _require_same_algorithm(stored: Mapping[str, Any], algorithm: Algorithm | None) -> None:
    stored_class = config.record_classes_of(stored).get("algorithm")
    if stored_class and algorithm is not None and getattr(algorithm, "name", None) != stored_class.name:
        raise changed_error("the algorithm", type(algorithm).__name__, f"was {stored_class.__name__}")


def _object_settings(record: Any, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of an algorithm or a network that are Python objects.

    Each other setting must have its stored value, or be left at its default.
    """
    objects = {}
    for name, storable_value in config.flat_settings(record).items():
        value = getattr(record, name)
        if storable_value == config.OBJECT:
            objects[name] = value
        elif storable_value != stored.get(name) and value != settings.fields(type(record))[name].default:
            raise TetherError(f"{name} cannot change in a run. {NEW_RUN_ADVICE}")
    return objects


def continue_run(
    run: Path,
    options: Mapping[str, Any],
    observer: Observer,
    membership: Membership,
    *,
    objects: Mapping[str, Any] | None = None,
    limits: Iterable[Limit] = (),
    worst_cases: Mapping[str, str] | None = None,
) -> Run:
    """Continue the run in a folder. Both the function `resume` and the command `tether resume` call this.

    `options` has new values of `Resumable` settings. `objects` and `limits` supply the Python objects that the folder
    could not hold. `worst_cases` has newly stated worst cases, by the name of the limit.
    """
    objects = objects or {}
    settings.refuse_unknown(options, RESUMABLE, "resume")
    table = {**_read_run_settings(run), **options, **objects}
    absent_starts: tuple[str, ...] = ()
    if checkpoint.saved_updates(run, 0):  # those of rank 0
        # The checkpoint already holds what was learned from these, so the run can continue without them.
        absent_starts = tuple(name for name in ("start_from", "logs") if config.is_object(table.get(name)))
        table = {name: value for name, value in table.items() if name not in absent_starts}
    entries = notation.with_worst_cases(config.limit_entries(table), worst_cases or {})
    table["limits"] = entries | {limit.name: _completed_entry(entries.get(limit.name), limit) for limit in limits}

    plan = config.to_plan(table)
    stored_start = None if "start_from" in objects else table.get("start_from")
    announce_imports(plan.env, observer.announce, [stored_start, plan.fallback])
    plan = dataclasses.replace(
        plan,
        start_from=controllers.with_absolute_path(plan.start_from),
        logs=sources.with_absolute_path(plan.logs),
        absent_starts=absent_starts,
    )
    return launch.run_with_absolute_folder(Task(plan=plan, out=run, resuming=True), observer, membership)


def _read_run_settings(run: Path) -> dict[str, Any]:
    """Read the folder's settings file, but refuse one that the user wrote, because resuming would overwrite it."""
    path = run / config.NAME
    stored = config.read(path, may_import=True)
    # A run writes every setting, including this one that users rarely do.
    written_by_run = "checkpoint_seconds" in stored or (run / metrics_log.NAME).exists()
    if not written_by_run:
        raise TetherError(f"{run} is not a run folder. To train with its settings: tether train --config {path}")
    return stored


def _completed_entry(entry: Mapping[str, Any] | None, limit: Limit) -> dict[str, Any]:
    """Return a limit's stored entry, with the cost and the worst case of the `limit` that was passed again.

    Raises:
        TetherError: If the run had no such limit, or had it with another bound or another cost.
    """
    subject = f'limit "{limit.name}"'
    if not entry:
        raise changed_error(subject, limit.demand, "had no such limit")
    stored_limit = config.without_cost(limit.name, entry)
    # A worst case plays no part in training, so it may be stated after the run has begun.
    if stored_limit != dataclasses.replace(limit, cost=None, worst_case=stored_limit.worst_case):
        raise changed_error(subject, limit.demand, f"was {stored_limit.demand}")

    stored_cost = entry.get("cost")
    if _comparable_cost(limit.cost) != _comparable_cost(stored_cost):
        before = "a function" if stored_cost == config.OBJECT else str(Limit(limit.name, **entry).as_cost())
        raise changed_error(f"the cost of {subject}", limit.as_cost(), f"was {before}")

    completed = {**entry, "cost": limit.cost}
    if limit.worst_case is not None:
        completed["worst_case"] = limit.worst_case
    return completed


def _comparable_cost(cost: Any) -> Any:
    """Return a form of the cost in which all functions are equal, and spaces in an expression do not matter."""
    if callable(cost) or cost == config.OBJECT:
        return config.OBJECT
    return "".join(cost.split()) if cost else cost
