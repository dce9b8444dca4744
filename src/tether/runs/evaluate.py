"""`evaluate`, as users call it."""

import contextlib
import dataclasses
import functools
import math
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Never

from gymnasium.wrappers import TimeLimit

from tether import settings
from tether.envs import working_folder
from tether.envs.calls import layers
from tether.envs.catalogue import adapt
from tether.envs.seeds import Stream, own_seed
from tether.envs.workers.worker_count import Workload
from tether.evaluation.episodes import EpisodeCutoff, EpisodeRunner
from tether.evaluation.evaluation import Evaluation, run_evaluation
from tether.evaluation.external.controller import ExternalController
from tether.evaluation.recorder import StepRecorder
from tether.evaluation.schedule import COMPARED_EPISODES, DEFAULT_STEPS, Schedule
from tether.evaluation.verdict import INSIDE, Verdict
from tether.evaluation.withholding import withheld
from tether.limits.limit import Limit, checked
from tether.machine import usable_cores
from tether.maths.confidence import RISK
from tether.policy.policy import Policy
from tether.runs import stored_limits
from tether.runs.arguments import check_words
from tether.runs.controllers import OnnxFile, as_contender, open_controller
from tether.settings import Setting
from tether.storage import config
from tether.storage.evidence import Evidence
from tether.storage.logs import log_writer
from tether.training.plan import MOST_EPISODES, MaxEpisodeSteps, ReplaceFailed, Simulator

_MOST_COPIES = 16


@settings.record
class EvaluationOptions:
    """The settings of an evaluation."""

    episodes: Annotated[
        int | None,
        Setting("Episodes to play; none is 20, 50 to compare, or as many as settle the limits", 1, MOST_EPISODES),
    ] = None
    seed: Annotated[
        int | None,
        Setting("Seed of the episodes; none continues a policy's own test of limits, and else is 0", 0, 2**63 - 1),
    ] = None
    sample: Annotated[bool | None, Setting("Sample actions, or act greedily; none does as the policy does")] = None
    envs: Annotated[int | None, Setting("Copies of the environment; none is up to 16", 1, 2**20)] = None
    replace_failed: ReplaceFailed = False
    simulator: Simulator = "gymnasium"
    max_episode_steps: MaxEpisodeSteps = None
    render: Annotated[bool, Setting("Show the episodes")] = False


def evaluate(
    policy: Any,
    env: Any,
    *,
    against: Any = None,
    record: str | os.PathLike | None = None,
    limits: Iterable[Limit] | None = None,
    env_args: Mapping[str, Any] | None = None,
    episodes: int | None = None,
    seed: int | None = None,
    sample: bool | None = None,
    envs: int | None = None,
    replace_failed: bool = False,
    simulator: Simulator = EvaluationOptions.simulator,
    max_episode_steps: int | None = None,
    render: bool = False,
    **unknown: Never,
) -> Evaluation:
    """Plays fresh episodes, and gives their returns and a verdict on each limit. docs/settings.md has the settings.

    `policy` is a policy or its path, a function, an object with `act` or `predict`, or an ONNX file. Another of those,
    `against`, plays the same seeds, and the two are compared. `record` is a .csv or .npz file to write the steps to.

    Without `limits`, a policy is judged on those that it was trained under, with the time limit that it had.
    `limits=[]` judges none.
    """
    given = dict(locals())
    settings.refuse_unknown(unknown, list(given)[:-1], "evaluate")
    check_words(env, env_args or {})
    options = settings.from_table(EvaluationOptions, given)
    controller = open_controller(policy)
    evidence = stored_limits.evidence_of(controller)
    unjudged: dict[str, Verdict] = {}
    missing: dict[str, Any] = {}
    if limits is None and evidence.limits:
        limits, unjudged = _own_limits(controller)
        options = _with_time_limit(options, evidence, env, env_args or {})
        if isinstance(env, str | type):
            missing = stored_limits.arguments_not_given(evidence, env, env_args or {})
    evaluation = evaluate_with_options(controller, env, checked(limits), env_args, options, against, record)
    verdicts = _on_another_plant(evaluation.verdicts, missing) if missing else evaluation.verdicts
    evaluation = dataclasses.replace(evaluation, verdicts=verdicts | unjudged)
    if evaluation.cut:
        warnings.warn(evaluation.cut_notice, stacklevel=2)
    return evaluation


def _own_limits(controller: Policy | ExternalController) -> tuple[tuple[Limit, ...], dict[str, Verdict]]:
    """The limits that a policy states. One whose cost was a function cannot be judged, and is `undecided`."""
    entries = stored_limits.entries_of(controller)
    unjudged = {}
    for name in stored_limits.on_functions(entries):
        entry = entries.pop(name)
        message = "It was not judged, since its cost was a Python function. Pass the limits again as limits=[...]."
        unjudged[name] = Verdict(
            name,
            "undecided",
            at_most=entry.get("at_most"),
            at_least=entry.get("at_least"),
            chance=entry.get("chance"),
            per=entry.get("per", "episode"),
            mean=math.nan,
            lower=-math.inf,
            upper=math.inf,
            worst=math.nan,
            share_over=math.nan,
            episodes=0,
            more_episodes=None,
            message=message,
        )
        warnings.warn(str(unjudged[name]), stacklevel=3)
    return config.limits_of({"limits": entries}), unjudged


def _on_another_plant(verdicts: dict[str, Verdict], missing: Mapping[str, Any]) -> dict[str, Verdict]:
    """A policy's own limits are about the plant that it was trained on, which had the `missing` arguments."""
    why = (
        f"the policy was trained with {stored_limits.in_words(missing)}, and is judged without. "
        "To judge it on the same plant, pass env_args. To judge it on this one, pass limits."
    )
    warnings.warn(why, stacklevel=3)
    return {name: withheld(x, why) if x.status in INSIDE else x for name, x in verdicts.items()}


def _with_time_limit(
    options: EvaluationOptions, evidence: Evidence, env: Any, env_args: Mapping[str, Any]
) -> EvaluationOptions:
    """With the policy's time limit, unless the caller has set one."""
    has_time_limit = any(isinstance(layer, TimeLimit) for layer in layers(env))
    if options.max_episode_steps or "max_episode_steps" in env_args or has_time_limit:
        return options
    return dataclasses.replace(options, max_episode_steps=stored_limits.time_limit_of(evidence))


@working_folder.kept()
def evaluate_with_options(
    given: Any,
    env: Any,
    limits: tuple[Limit, ...],
    env_args: Mapping[str, Any] | None,
    options: EvaluationOptions,
    against: Any = None,
    record: str | os.PathLike | None = None,
    risk_share: float = 1.0,
) -> Evaluation:
    """`risk_share` is the share of the 5% risk of a false `met` that this evaluation may take."""
    path = None if record is None else log_writer.checked(record).absolute()
    controllers = [open_controller(given), *([] if against is None else [open_controller(against)])]
    episodes = options.episodes or (COMPARED_EPISODES if against is not None and not limits else None)
    seed, stream = _episodes_for(controllers[0], limits, options.seed)
    risk = risk_share * RISK
    if stream == Stream.VERDICT:
        risk = min(risk, stored_limits.evidence_of(controllers[0]).risk)
    schedule = Schedule.of(limits, episodes, DEFAULT_STEPS, risk=risk)
    count, costs = schedule.first, [limit.as_cost() for limit in limits]
    how = options.simulator, options.max_episode_steps, options.render, options.replace_failed
    environment = adapt(env, env_args, costs, *how)
    with contextlib.closing(environment):
        entrant = as_contender(controllers[0], environment, options.sample)
        rival = as_contender(controllers[1], environment) if controllers[1:] else None
        environment.check_costs()
        wanted = 1 if options.render or count == 1 else options.envs
        for concern in [*environment.settle_num_envs(wanted), *environment.wrapper_concerns()]:
            warnings.warn(concern.words, stacklevel=3)
        num_envs = environment.fixed_num_envs or wanted or min(count, _MOST_COPIES)
        # A worker is no use to a controller that plays one episode at a time.
        workers = 0 if all(isinstance(x, ExternalController) for x in controllers) else None
        steps, step_recorder = count * (environment.cap or 1), StepRecorder() if path else None
        with contextlib.closing(environment.open(num_envs, workers, load=Workload(steps, usable_cores()))) as batch:
            runner = EpisodeRunner(batch, None if environment.cap else EpisodeCutoff())
            play = functools.partial(runner.play, seed=seed, stream=stream)
            evaluation = run_evaluation(
                environment, runner, play, limits, schedule, entrant, rival=rival, step_recorder=step_recorder
            )
    if path and step_recorder:
        log_writer.write(path, step_recorder.steps(), environment.spaces, environment.costs)
    return evaluation


def _episodes_for(
    controller: Policy | ExternalController, limits: tuple[Limit, ...], seed: int | None
) -> tuple[int, Stream]:
    """A policy that its run tests has its own episodes. Playing others would be a second test, with a second risk."""
    if seed is None and limits and stored_limits.evidence_of(controller).limits:
        assert isinstance(controller, Policy | OnnxFile)
        return own_seed(controller.digest()), Stream.VERDICT
    return seed or 0, Stream.EVALUATION
