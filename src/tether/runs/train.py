"""`train` and `resume`, as users call them."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Never, TypedDict, Unpack

from tether import settings
from tether.algorithms.catalogue import ALGORITHMS
from tether.algorithms.contract import Algorithm
from tether.envs import working_folder
from tether.envs.source import Source
from tether.errors import TetherError
from tether.limits import notation
from tether.limits.limit import Limit, checked
from tether.limits.method import ConstraintMethod
from tether.policy.networks import Network
from tether.runs import controllers, launch, starts, stored_limits
from tether.runs.arguments import check_words
from tether.runs.display import Display
from tether.runs.observer import Callback, Observer, Run
from tether.runs.panels import Lines, watched_panel
from tether.runs.session import Task
from tether.runs.terminal import escaped, print_notice
from tether.settings import Setting
from tether.storage import checkpoint, config, folder, metrics_log
from tether.storage.ledger import ANOTHER, changed
from tether.storage.logs import sources
from tether.training.cluster import Membership
from tether.training.default_algorithm import DEFAULT_RULES, default_algorithm
from tether.training.plan import Options, Plan, Simulator


@settings.record
class Watching:
    """How a call from Python behaves towards whoever sits before it. It is not stored with the run."""

    progress: Annotated[bool | None, Setting("Show progress; none does in a terminal or a notebook")] = None
    raise_on_interrupt: Annotated[bool, Setting("After Ctrl-C, save and then raise KeyboardInterrupt")] = False


class Resumable(TypedDict, total=False):
    """What may differ when a run is resumed: these change where and for how long it runs, never what an update does."""

    steps: int | str
    workers: int | None
    replace_failed: bool
    checkpoint_seconds: float
    eval_episodes: int | None
    device: Literal["auto", "cpu", "gpu"]
    render: bool
    target_return: float | None


RESUMABLE = tuple(Resumable.__annotations__)


def train(
    env: Any,
    algorithm: Algorithm | None = None,
    *,
    out: str | os.PathLike | None = None,
    limits: Iterable[Limit] | None = None,
    enforce: ConstraintMethod | None = None,
    network: Network | None = None,
    env_args: Mapping[str, Any] | None = None,
    start_from: Any = None,
    logs: Any = None,
    callback: Callback | None = None,
    progress: bool | None = None,
    raise_on_interrupt: bool = False,
    steps: int | str = Options.steps,
    seed: int = Options.seed,
    envs: int | None = None,
    workers: int | None = None,
    replace_failed: bool = False,
    simulator: Simulator = Options.simulator,
    max_episode_steps: int | None = None,
    target_return: float | None = None,
    eval_episodes: int | None = None,
    sample: bool | None = None,
    render: bool = False,
    checkpoint_seconds: float = Options.checkpoint_seconds,
    device: Literal["auto", "cpu", "gpu"] = Options.device,
    processes: int = Options.processes,
    coordinator: str | None = None,
    rank: int | None = None,
    join_seconds: int = Membership.join_seconds,
    **unknown: Never,
) -> Run:
    """Trains a policy on `env`, evaluates it, and returns the run.

    Left out, `algorithm` is ReplayTRPO for most continuous control, and else PPO; docs/algorithms/README.md says when.
    docs/settings.md explains each setting. With `out`, the run is kept in that new folder. `callback` sees each
    update's report, and stops the run by returning True.

    `start_from` is anything that `evaluate` takes, such as a policy or today's controller. `logs` is a .csv or .npz
    file, or a Minari dataset. With either, `run.evaluation.against` compares the result with where it started.
    A run that starts from a policy keeps that policy's limits, unless it is given `limits`; `limits=[]` is none.

    Progress is shown in a terminal or a notebook, unless `progress` is False. Ctrl-C saves the run so far and returns
    it, or with `raise_on_interrupt` saves it and raises KeyboardInterrupt, which ends a loop of runs.
    """
    given = dict(locals())
    plan = planned(given, "train")
    path = None if out is None else Path(out).expanduser()
    membership, watching = settings.from_table(Membership, given), settings.from_table(Watching, given)
    return _watched(lambda observer: begin(plan, path, observer, membership), callback, watching)


def planned(given: Mapping[str, Any], caller: str) -> Plan:
    """From all the arguments of `train`."""
    env, algorithm = given["env"], given["algorithm"]
    for name in given["unknown"]:
        if owners := [
            r.__name__ for r in (*DEFAULT_RULES, *ALGORITHMS.values(), Network) if name in settings.fields(r)
        ]:
            ways = " or ".join(f"tether.{owner}({name}=...)" for owner in list(dict.fromkeys(owners))[:2])
            raise TetherError(f"{name} is not a setting of {caller}. Give it as {ways}.")
    settings.refuse_unknown(given["unknown"], [name for name in given if name != "unknown"], caller)
    limits = given["limits"]
    if limits is None and given["start_from"] is not None:
        limits = stored_limits.kept_from_start(given["start_from"], print_notice)
    return Plan(
        str(env) if isinstance(env, Path) else env,
        default_algorithm({}, None) if algorithm is None else algorithm,
        settings.from_table(Options, given),
        given["network"] or Network(),
        checked(limits),
        given["enforce"],
        dict(given["env_args"] or {}),
        controllers.anchored(given["start_from"]),
        open_algorithm={} if algorithm is None else None,
        logs=given["logs"],
    )


def resume(
    run: str | os.PathLike,
    *,
    env: Any = None,
    algorithm: Algorithm | None = None,
    limits: Iterable[Limit] | None = None,
    network: Network | None = None,
    env_args: Mapping[str, Any] | None = None,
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
    """Carries on the run in a folder from its newest checkpoint. A larger `steps` extends it.

    Whatever was a Python object (the environment, a cost, an encoder, an Optax optimiser) must be passed again.
    `progress` and `raise_on_interrupt` are as in `train`.
    """
    watching = settings.from_table(Watching, locals())
    membership, path = settings.from_table(Membership, locals()), folder.require_run(run)
    stored, again = config.read(path / config.NAME), {"env": env, "start_from": start_from, "logs": logs}
    _require_same_environment(stored, env, env_args or {})
    rule = config.records_of(stored).get("algorithm")
    if rule and algorithm is not None and getattr(algorithm, "name", None) != rule.name:
        raise changed("the algorithm", type(algorithm).__name__, f"was {rule.__name__}")
    again = {name: value for name, value in again.items() if value is not None}
    again["env_args"] = {**config.subtable(stored, "env_args"), **(env_args or {})}
    for record in filter(None, (algorithm, network)):
        for name, value in config.flat_settings(record).items():
            if value == config.OBJECT:
                again[name] = getattr(record, name)
            elif value != stored.get(name) and getattr(record, name) != settings.fields(type(record))[name].default:
                raise TetherError(f"{name} cannot change in a run. {ANOTHER}")
    again["limits"] = checked(limits)
    return _watched(lambda observer: continue_run(path, options, observer, membership, **again), callback, watching)


def _watched(work: Callable[[Observer], Run], callback: Callback | None, watching: Watching) -> Run:
    callback = _in_present_folder(callback) if callable(callback) else callback
    panel = None if watching.progress is False else watched_panel() or (Lines() if watching.progress else None)
    with contextlib.closing(Display(panel, callback)) if panel else contextlib.nullcontext() as display:
        run = work(display or Observer(callback))
    if violated := [escaped(x) for x in run.policy.verdicts.values() if x.status == "violated"]:
        warnings.warn("\n".join(["no policy that was found keeps its limits.", *violated]), stacklevel=3)
    if run.stopped == "interrupted":
        kept = f"saved in {escaped(run.folder)}, for tether.resume" if run.folder else "not saved, as it has no `out`"
        words = f"The run was interrupted after {run.steps:,} steps, and not evaluated. It is {kept}."
        if watching.raise_on_interrupt:
            print_notice(words)
            raise KeyboardInterrupt
        print_notice(f"{words} It is returned and the program goes on; to stop that too, pass raise_on_interrupt=True.")
    return run


def _in_present_folder(callback: Callback) -> Callback:
    """The callback's relative paths then lead where the user expects, although the simulator may move elsewhere."""
    present = working_folder.current()

    def call(report: dict[str, Any]) -> Any:
        with working_folder.visiting(present):
            return callback(report)

    return call


def _require_same_environment(stored: Mapping[str, Any], env: Any, arguments: Mapping[str, Any]) -> None:
    """As far as the settings tell. A file may have moved, and the run's ledger knows more of Python objects."""
    if isinstance(env, str | Path) and stored.get("env") != config.OBJECT:
        given, had = Source(str(env)).name, Source(stored.get("env")).name
        if given != had:
            raise changed("the environment", given, f"was {had}")
    kept = config.subtable(stored, "env_args")
    for name, value in arguments.items():
        if name not in kept or kept[name] not in (config.OBJECT, config.storable_argument(value)):
            had = repr(config.arguments_of(stored)[name]) if name in kept else "not given"
            raise changed(f"{name} in env_args", f"{value!r:.60}", f"was {had:.60}")


def _again(limit: Limit, stored: Mapping[str, Any] | None) -> dict[str, Any]:
    """The run's own limit, with its function passed again."""
    had = stored and config.without_cost(limit.name, stored)
    # A worst case plays no part in training, so it may be stated late.
    if not had or not stored or had != dataclasses.replace(limit, cost=None, worst_case=had.worst_case):
        was = f"was {had.demand}" if had else "had no such limit"
        raise changed(f'limit "{limit.name}"', limit.demand, was)

    def spelled(cost: Any) -> Any:
        return config.OBJECT if callable(cost) else cost and "".join(cost.split()) if cost != config.OBJECT else cost

    if spelled(limit.cost) != spelled(stored.get("cost")):
        was = "a function" if stored.get("cost") == config.OBJECT else str(Limit(limit.name, **stored).as_cost())
        raise changed(f'the cost of limit "{limit.name}"', limit.as_cost(), f"was {was}")
    worst_case = {} if limit.worst_case is None else {"worst_case": limit.worst_case}
    return {**stored, "cost": limit.cost, **worst_case}


def begin(plan: Plan, out: Path | None, observer: Observer, membership: Membership) -> Run:
    if out and not membership.own_rank:
        folder.require_free(out)
    check_words(plan.env, plan.env_args)
    return _launched(Task(starts.with_starting_network(plan), out), observer, membership)


def _launched(task: Task, observer: Observer, membership: Membership) -> Run:
    """The simulator may change the working folder, so the run is given an absolute path. The user sees their own."""
    run = launch.run(task._replace(out=task.out and task.out.absolute()), observer, membership)
    return dataclasses.replace(run, folder=run.folder and task.out)


def continue_run(
    run: Path, options: Mapping[str, Any], observer: Observer, membership: Membership, **again: Any
) -> Run:
    """`again` has the Python objects that the run's settings could not hold, and any newly stated `worst_cases`."""
    settings.refuse_unknown(options, RESUMABLE, "resume")
    limits = again.pop("limits", ())
    worst_cases = again.pop("worst_cases", {})
    stored = config.read(run / config.NAME, may_import=True)
    # A run writes every setting, and would write over a file of the user's that happens to have this name.
    if "checkpoint_seconds" not in stored and not (run / metrics_log.NAME).exists():
        raise TetherError(
            f"{run} is not a run folder. To train with its settings: tether train --config {run / config.NAME}"
        )
    table = {**stored, **options, **again}
    if checkpoint.saved_updates(run, 0):
        table = {name: x for name, x in table.items() if name not in ("start_from", "logs") or not config.is_object(x)}
    entries = notation.with_worst_cases(config.limit_entries(table), worst_cases)
    table["limits"] = entries | {limit.name: _again(limit, entries.get(limit.name)) for limit in limits}
    plan = config.to_plan(table)
    announce_imports(plan.env, observer.announce, table.get("start_from") if "start_from" not in again else None)
    plan = dataclasses.replace(plan, start_from=controllers.anchored(plan.start_from), logs=sources.anchored(plan.logs))
    return _launched(Task(plan, run, resuming=True), observer, membership)


def announce_imports(env: Any, say: Callable[[str], None], start_from: Any = None) -> None:
    """A run folder may come from someone else, so what it makes us import is named first."""
    if isinstance(env, str) and ":" in env:
        say(escaped(f"importing {Source(env).file or env.rpartition(':')[0]}, as {config.NAME} asks"))
    if file := controllers.python_file(start_from):
        say(escaped(f"importing {file}, as {config.NAME} asks"))


def take_membership(options: dict[str, Any]) -> Membership:
    return Membership(**{name: options.pop(name) for name in settings.fields(Membership) if name in options})
