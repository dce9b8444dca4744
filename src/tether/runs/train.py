"""The public function `train`, which turns its arguments into a plan and starts a new run."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Never

from tether import settings
from tether.algorithms.catalogue import ALGORITHMS
from tether.algorithms.contract import Algorithm
from tether.envs.randomised import with_ranges
from tether.errors import TetherError
from tether.limits.limit import Limit, checked_limits
from tether.limits.method import ConstraintMethod
from tether.policy.networks import Network
from tether.runs import controllers, launch, starts, stored_limits
from tether.runs.arguments import check_text_arguments
from tether.runs.guard_settings import Guard, settings_of
from tether.runs.interactive import InteractiveOptions, run_interactively
from tether.runs.observer import Callback, Observer, Run
from tether.runs.session import Task
from tether.runs.terminal import print_notice
from tether.storage import folder
from tether.training.cluster import Membership
from tether.training.default_algorithm import DEFAULT_ALGORITHMS, default_algorithm
from tether.training.plan import Options, Plan, Simulator


def train(
    env: Any,
    algorithm: Algorithm | None = None,
    *,
    out: str | os.PathLike | None = None,
    limits: Iterable[Limit] | None = None,
    enforce: ConstraintMethod | None = None,
    network: Network | None = None,
    env_args: Mapping[str, Any] | None = None,
    randomise: Mapping[str, tuple[float, float]] | None = None,
    track: Mapping[str, str | float] | None = None,
    guard: Guard | None = None,
    start_from: Any = None,
    logs: Any = None,
    callback: Callback | None = None,
    progress: bool | None = None,
    raise_on_interrupt: bool = False,
    steps: int | str | None = None,
    seed: int = Options.seed,
    envs: int | None = None,
    workers: int | None = None,
    replace_failed: bool = False,
    simulator: Simulator = Options.simulator,
    max_episode_steps: int | None = None,
    target_return: float | None = None,
    eval_episodes: int | None = None,
    sample: bool | None = None,
    search: bool = False,
    cases: Sequence[str] = (),
    render: bool = False,
    checkpoint_seconds: float = Options.checkpoint_seconds,
    device: Literal["auto", "cpu", "gpu"] = Options.device,
    processes: int = Options.processes,
    coordinator: str | None = None,
    rank: int | None = None,
    join_seconds: int = Membership.join_seconds,
    **unknown: Never,
) -> Run:
    """Train a policy on an environment, and evaluate it on fresh episodes.

    Example:
        limits = [tether.Limit("spin", chance=0.05, cost="abs(obs[2]) > 7")]
        run = tether.train("Pendulum-v1", limits=limits, steps="100k", out="runs/pendulum")
        print(run.evaluation.verdicts["spin"].status)

    Args:
        env: A Gymnasium id, `"module:Id"`, `"file.py:Name"`, a class or function that makes an environment, or an
            environment itself.
        algorithm: The algorithm with its settings, such as `tether.PPO(epochs=5)`. The default is `ModelGradient`
            for a `Plant` with equations, `CMAES` for a linear law, `ReplayTRPO` for most other continuous control, and
            `PPO` otherwise. docs/algorithms/README.md says which is chosen when.
        out: A new folder for the run's policy, checkpoints and metrics. Without it, nothing is saved.
        limits: The `tether.Limit`s that the policy must meet. A run that starts from a policy keeps that policy's
            limits by default. Pass `[]` to train without any.
        enforce: The constraint method, such as `tether.CPO()`. The default under limits is `tether.PID()`.
        network: The shape of the policy, such as `tether.Network(hidden=(64, 64))`.
        env_args: Keyword arguments for the environment.
        randomise: Arguments of the environment to draw afresh for each episode, in training and in the verdict. Each
            has a range, as in `{"gain": (0.8, 1.2)}`.
        track: Each measurement with the set-point at which to hold it, as in `{"obs[1]": "obs[0]"}`. The policy is then
            a linear law with integral action, and limits can name `overshoot`, `settling_time`, `offset` and `travel`.
        guard: A `tether.Guard`, which hands control to a fallback while the plant is near trouble. It acts on every
            step of the run, and becomes part of the policy. A run that starts from a guarded policy keeps its guard.
        start_from: A policy or a controller to start from, in any form that `evaluate` accepts.
            `run.evaluation.against` then compares the result with it.
        logs: Logged steps to learn from first: a .csv or .npz file, or a Minari dataset. `run.evaluation.against` then
            compares the result with the policy that training started from.
        callback: A function that is called after each update with a dict of metrics. It returns True to stop the run.
        progress: Whether to show progress. By default it is shown in a terminal or a notebook.
        raise_on_interrupt: By default, Ctrl-C saves the run so far and returns it. If this is True, Ctrl-C saves the
            run and raises `KeyboardInterrupt`, which also ends a loop of runs.
        steps: The most environment steps that training may take, as a number or as text such as `"200k"` or `"1M"`.
            The default is 1M, or for `ModelGradient` 4M to 10M. The evaluation afterwards takes more.
        seed: The seed of the weights, the actions and every episode.
        envs: The number of parallel environments, over all processes. By default it is chosen automatically.
        workers: The number of extra processes that step the environments. By default the fastest number is chosen.
        replace_failed: Whether to replace an environment whose simulator fails, count the failure, and continue.
        simulator: What runs the environment: `"gymnasium"` or `"envpool"`.
        max_episode_steps: A time limit, at which episodes are truncated.
        target_return: Stop once the recent mean return reaches this value.
        eval_episodes: The number of episodes in the final evaluation, or 0 for no evaluation. The default is 20, or 50
            for a comparison, or under limits as many as the verdicts need.
        sample: Whether the returned policy samples its actions. By default it acts deterministically, unless sampling
            is clearly better.
        search: Whether the final evaluation also searches for the episodes that break a limit, as in `evaluate`.
        cases: The codes of cases that a search found. Training plays those often, beside its random episodes.
        render: Whether to show one environment, which slows the run to the speed of the display.
        checkpoint_seconds: The time between checkpoints.
        device: Where updates run: `"cpu"`, `"gpu"`, or `"auto"` for the faster of the two.
        processes: The number of processes that train together.
        coordinator: For a run on several machines, the `"HOST:PORT"` of rank 0. Under Slurm it is found automatically,
            and `"off"` ignores Slurm.
        rank: For a run on several machines, this call's number among the processes, counted from 0.
        join_seconds: How long to wait for the other processes to join.
        **unknown: Any other keyword is refused, with advice on where the setting belongs.

    Returns:
        A `tether.Run`, which holds the `policy`, its `evaluation` and the `metrics` of training. A violated limit gives
        a warning and not an error, so check `run.evaluation.verdicts`.

    Raises:
        TetherError: If an argument is invalid, `out` is already in use, or the environment fails.
        KeyboardInterrupt: After Ctrl-C, if `raise_on_interrupt` is True.
    """
    arguments = dict(locals())
    if steps is None:
        arguments["steps"] = Options.steps
    plan = dataclasses.replace(plan_from_arguments(arguments, "train"), has_default_steps=steps is None)
    path = None if out is None else Path(out).expanduser()
    membership = settings.from_table(Membership, arguments)
    options = settings.from_table(InteractiveOptions, arguments)
    return run_interactively(lambda observer: begin_run(plan, path, observer, membership), callback, options)


def plan_from_arguments(arguments: Mapping[str, Any], caller: str) -> Plan:
    """Build a plan (a run's settings) from all the arguments of `train`, by name. Errors name the function `caller`."""
    _refuse_unknown_keywords(arguments, caller)
    env = arguments["env"]
    algorithm = arguments["algorithm"]
    limits = arguments["limits"]
    start_from = arguments["start_from"]
    if limits is None and start_from is not None:
        limits = stored_limits.inherit_limits(start_from, print_notice)
    network = arguments["network"] or Network()
    if arguments["track"] and isinstance(network, Network):
        network = dataclasses.replace(network, track=arguments["track"])
    fallback = None
    if arguments["guard"] is not None and isinstance(network, Network):
        guard_settings, fallback = settings_of(arguments["guard"])
        network = dataclasses.replace(network, **guard_settings)
    return Plan(
        env=str(env) if isinstance(env, Path) else env,
        algorithm=default_algorithm({}, None) if algorithm is None else algorithm,
        options=settings.from_table(Options, arguments),
        network=network,
        limits=checked_limits(limits),
        enforce=arguments["enforce"],
        env_args=with_ranges(arguments["env_args"], arguments["randomise"]),
        start_from=controllers.with_absolute_path(start_from),
        default_algorithm_settings={} if algorithm is None else None,
        logs=arguments["logs"],
        fallback=controllers.with_absolute_path(fallback),
    )


def _refuse_unknown_keywords(arguments: Mapping[str, Any], caller: str) -> None:
    """If an unknown keyword is a setting of an algorithm or of the network, the error says to give it there."""
    records = dict.fromkeys([*DEFAULT_ALGORITHMS, *ALGORITHMS.values(), Network])
    for name in arguments["unknown"]:
        owners = [record.__name__ for record in records if name in settings.fields(record)]
        if owners:
            examples = " or ".join(f"tether.{owner}({name}=...)" for owner in owners[:2])
            raise TetherError(f"{name} is not a setting of {caller}. Give it as {examples}.")
    known = [name for name in arguments if name != "unknown"]
    settings.refuse_unknown(arguments["unknown"], known, caller)


def begin_run(plan: Plan, out: Path | None, observer: Observer, membership: Membership) -> Run:
    """Carry out a new run. Both the function `train` and the command `tether train` call this."""
    if out and membership.own_rank == 0:
        folder.require_free(out)
    check_text_arguments(plan.env, plan.env_args)
    task = Task(plan=starts.with_starting_network(plan), out=out)
    return launch.run_with_absolute_folder(task, observer, membership)
