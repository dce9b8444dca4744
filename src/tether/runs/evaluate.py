"""The public function `evaluate`, which plays a policy or a controller on fresh episodes and tests its limits."""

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
from tether.envs.batch import Batch
from tether.envs.calls import layers
from tether.envs.catalogue import adapt
from tether.envs.environment import Environment
from tether.envs.randomised import with_ranges
from tether.envs.seeds import Stream, verdict_seed
from tether.envs.workers.worker_count import Workload
from tether.errors import TetherError
from tether.evaluation import side_by_side
from tether.evaluation.compiled_episodes import CompiledEpisodes
from tether.evaluation.episode_runner import EpisodeCutoff, EpisodeRunner
from tether.evaluation.evaluation import Evaluation, evaluate_case, run_evaluation
from tether.evaluation.external.controller import ExternalController
from tether.evaluation.recorder import StepRecorder
from tether.evaluation.schedule import COMPARED_EPISODES, DEFAULT_STEPS, Schedule
from tether.evaluation.search import Searcher
from tether.evaluation.verdict import INSIDE, Verdict
from tether.evaluation.withholding import withhold
from tether.limits.limit import Limit, checked_limits
from tether.machine import usable_cores
from tether.maths.confidence import RISK
from tether.policy.networks import Track
from tether.policy.policy import Policy
from tether.runs import stored_limits
from tether.runs.arguments import check_text_arguments
from tether.runs.controllers import OnnxFile, as_contender, open_controller
from tether.runs.guarding import install_guard_of
from tether.settings import Setting
from tether.storage import config
from tether.storage.evidence import Evidence
from tether.storage.logs import log_writer
from tether.training.plan import MAX_EPISODES, MaxEpisodeSteps, ReplaceFailed, Search, Simulator

# Without a time limit, the number of workers is chosen for episodes of this length.
_TYPICAL_EPISODE_STEPS = 100


@settings.record
class EvaluationOptions:
    """The settings of an evaluation."""

    episodes: Annotated[
        int | None,
        Setting(
            "Episodes to play; none is 20, or 50 for a comparison, or as many as the verdicts need",
            low=1,
            high=MAX_EPISODES,
        ),
    ] = None
    seed: Annotated[
        int | None,
        Setting(
            "Seed of the episodes; none continues a policy's own test of its limits, and otherwise is 0",
            low=0,
            high=2**63 - 1,
        ),
    ] = None
    sample: Annotated[
        bool | None, Setting("Sample actions, or act deterministically; none uses the policy's own setting")
    ] = None
    envs: Annotated[
        int | None, Setting("Parallel environments; none is up to 16, or more for a Plant", low=1, high=2**20)
    ] = None
    replace_failed: ReplaceFailed = False
    simulator: Simulator = "gymnasium"
    max_episode_steps: MaxEpisodeSteps = None
    render: Annotated[bool, Setting("Show the episodes")] = False
    track: Track = ()
    search: Search = False
    case: Annotated[str | None, Setting("Play only the episode with this code, which a search gave")] = None


def evaluate(
    policy: Any,
    env: Any,
    *,
    against: Any = None,
    record: str | os.PathLike | None = None,
    limits: Iterable[Limit] | None = None,
    env_args: Mapping[str, Any] | None = None,
    randomise: Mapping[str, tuple[float, float]] | None = None,
    track: Mapping[str, str | float] | tuple[()] = (),
    search: bool = False,
    case: str | None = None,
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
    """Play a policy or a controller on fresh episodes, and give their returns and a verdict on each limit.

    Args:
        policy: What to evaluate. It may be a `tether.Policy`, a function from an observation to an action, or an object
            with a method `act` or `predict`. It may also be the path of a run's folder, a policy file or an ONNX model,
            or `"file.py:Name"`.
        env: The environment, in any form that `train` accepts.
        against: A baseline, in any form that `policy` may take. It plays the same seeds, and the result's `against`
            compares the two.
        record: A .csv or .npz file to write the steps to. `train` accepts that file as `logs`.
        limits: The `tether.Limit`s to test. By default a policy is tested on the limits that it was trained under, with
            the time limit that it had. Pass `[]` to test none.
        env_args: Keyword arguments for the environment.
        randomise: Arguments of the environment to draw for each episode, each from a range, as for `train`.
        track: Each measurement with its set-point, which defines costs such as `overshoot`, as for `train`. The default
            is the policy's own.
        search: Whether to also search for the episodes that break a limit, over all that is drawn from a stated range.
            The result's `search` has the worst cases. A breach of never makes that limit `violated`.
        case: The code of a case that a search found. Only that episode is played.
        episodes: The number of episodes. The default is 20, or 50 for a comparison, or under limits as many as the
            verdicts need.
        seed: The seed of the episodes. By default, a policy that was trained under limits plays the episodes of its own
            test of those limits, and anything else uses the seed 0.
        sample: Whether to sample actions or to act deterministically. The default is the policy's own setting.
        envs: The number of parallel environments. The default is up to 16, or more for a `Plant`.
        replace_failed: Whether to replace an environment whose simulator fails, count the failure, and continue.
        simulator: What runs the environment: `"gymnasium"` or `"envpool"`.
        max_episode_steps: A time limit, at which episodes are truncated.
        render: Whether to show the episodes.
        **unknown: Any other keyword is refused, and the error names the closest setting.

    Returns:
        A `tether.Evaluation`, with the `returns`, `lengths` and `costs` of the episodes, and `verdicts` by the name of
        the limit.

    Raises:
        TetherError: If an argument is invalid, the policy does not fit the environment, or the environment or the
            controller fails.
    """
    arguments = dict(locals())
    settings.refuse_unknown(unknown, [name for name in arguments if name != "unknown"], "evaluate")
    env_args = with_ranges(env_args, randomise)
    check_text_arguments(env, env_args)
    options = settings.from_table(EvaluationOptions, arguments | {"track": track or ()})
    controller = open_controller(policy)

    evidence = stored_limits.evidence_of(controller)
    untested_verdicts: dict[str, Verdict] = {}
    missing_args: dict[str, Any] = {}
    if limits is None and evidence.limits:
        limits, untested_verdicts = _limits_from_training(controller)
        options = _with_time_limit_from_training(options, evidence, env, env_args)
        if isinstance(env, str | type):
            missing_args = stored_limits.missing_arguments(evidence, env, env_args)

    evaluation = evaluate_with_options(controller, env, checked_limits(limits), env_args, options, against, record)
    verdicts = evaluation.verdicts
    if missing_args:
        verdicts = _withhold_for_missing_arguments(verdicts, missing_args)
    if evaluation.cut:
        warnings.warn(evaluation.cut_notice, stacklevel=2)
    return dataclasses.replace(evaluation, verdicts=verdicts | untested_verdicts)


def _limits_from_training(controller: Policy | ExternalController) -> tuple[tuple[Limit, ...], dict[str, Verdict]]:
    """Return the policy's limits that can be tested, and an `undecided` verdict for each whose cost was a function."""
    entries = stored_limits.entries_of(controller)
    untested_verdicts = {}
    for name in stored_limits.names_with_function_costs(entries):
        entry = entries.pop(name)
        untested_verdicts[name] = Verdict(
            name=name,
            status="undecided",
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
            message="It was not tested, since its cost was a Python function. Pass the limits again as limits=[...].",
        )
        warnings.warn(str(untested_verdicts[name]), stacklevel=3)
    return config.limits_of({"limits": entries}), untested_verdicts


def _withhold_for_missing_arguments(
    verdicts: dict[str, Verdict], missing_args: Mapping[str, Any]
) -> dict[str, Verdict]:
    """Make each `met` and `likely` `undecided`, because without its arguments this is a different environment."""
    reason = (
        f"the policy was trained with {stored_limits.describe_arguments(missing_args)}, and is evaluated without. "
        "To evaluate it on the same plant, pass env_args. To evaluate it on this one, pass limits."
    )
    warnings.warn(reason, stacklevel=3)
    return {
        name: withhold(verdict, reason) if verdict.status in INSIDE else verdict for name, verdict in verdicts.items()
    }


def _with_time_limit_from_training(
    options: EvaluationOptions, evidence: Evidence, env: Any, env_args: Mapping[str, Any]
) -> EvaluationOptions:
    """Return the options with the time limit that the policy was trained with, unless the caller has set one."""
    has_time_limit_wrapper = any(isinstance(layer, TimeLimit) for layer in layers(env))
    if options.max_episode_steps or "max_episode_steps" in env_args or has_time_limit_wrapper:
        return options
    return dataclasses.replace(options, max_episode_steps=stored_limits.time_limit_of(evidence))


@working_folder.restoring()
def evaluate_with_options(
    policy: Any,
    env: Any,
    limits: tuple[Limit, ...],
    env_args: Mapping[str, Any] | None,
    options: EvaluationOptions,
    against: Any = None,
    record: str | os.PathLike | None = None,
    risk_share: float = 1.0,
) -> Evaluation:
    """Evaluate on exactly the limits and options that are given. The other arguments are as in `evaluate`.

    `risk_share` is the share of the 5% risk of a false `met` that this evaluation may take.
    """
    record_path = None if record is None else log_writer.new_log_path(record).absolute()
    controller = open_controller(policy)
    baseline = None if against is None else open_controller(against)

    if options.case and (options.search or options.episodes or baseline or record_path):
        raise TetherError("a case is one episode of one controller. Leave out search, episodes, against and record.")
    if isinstance(baseline, Policy) and baseline.fallback:
        # The environment's guard is the policy's, so a baseline must call its own fallback itself.
        baseline = ExternalController(baseline, "the other policy")

    episodes = options.episodes
    if episodes is None and baseline is not None and not limits:
        episodes = COMPARED_EPISODES
    seed, stream = _seed_and_stream(controller, limits, options.seed)
    risk = risk_share * RISK
    if stream == Stream.VERDICT:
        # This continues the run's own test, so it may take no more risk than that test was allowed.
        risk = min(risk, stored_limits.evidence_of(controller).risk)
    schedule = Schedule.of(limits, episodes, DEFAULT_STEPS, risk=risk)

    costs = [limit.as_cost() for limit in limits]
    track = options.track or stored_limits.track_of(controller) or stored_limits.track_of(baseline)
    environment = adapt(
        env,
        env_args,
        costs,
        options.simulator,
        options.max_episode_steps,
        options.render,
        options.replace_failed,
        track,
        prepare=functools.partial(install_guard_of, controller),
    )
    with contextlib.closing(environment):
        contender = as_contender(controller, environment, options.sample)
        baseline_contender = (
            None if baseline is None else as_contender(baseline, environment)._replace(is_guarded=False)
        )
        searcher = None
        if options.search or options.case:
            searcher = Searcher(environment, limits, tuple(dict(track).items()), seed=seed)
        environment.check_costs()
        controllers = [each for each in (controller, baseline) if each is not None]
        recorder = StepRecorder() if record_path else None
        compiled = CompiledEpisodes.of(environment, limits)
        is_compiled = compiled and isinstance(controller, Policy) and not (contender.sample or recorder)
        with contextlib.closing(_open_batch(environment, options, schedule.first, controllers)) as batch:
            if compiled and is_compiled:
                schedule = schedule.compiled(limits, compiled.loop.steps)
            # Without a time limit, an episode that never ends must be cut off.
            runner = EpisodeRunner(batch, None if environment.step_limit else EpisodeCutoff(), compiled)
            if searcher and options.case:
                return evaluate_case(environment, runner, searcher, limits, contender, options.case)
            play = functools.partial(runner.play, seed=seed, stream=stream)
            evaluation = run_evaluation(
                environment,
                runner,
                play,
                limits,
                schedule,
                contender,
                baseline=baseline_contender,
                step_recorder=recorder,
                searcher=searcher,
            )
    if record_path and recorder:
        log_writer.write(record_path, recorder.steps(), environment.spaces, environment.costs)
    return evaluation


def _open_batch(environment: Environment, options: EvaluationOptions, episodes: int, controllers: list[Any]) -> Batch:
    """Open as many parallel environments as suit the number of episodes, and warn of any problems with them."""
    requested_envs = 1 if options.render or episodes == 1 else options.envs
    for finding in [*environment.resolve_num_envs(requested_envs), *environment.wrapper_concerns()]:
        warnings.warn(finding.message, stacklevel=4)
    external = [each for each in controllers if isinstance(each, ExternalController)]
    if requested_envs != 1 and not options.sample:
        for controller in external:
            side_by_side.allow_if_quicker(controller, environment, episodes)
    # An external controller takes one call for each environment, so a large batch would not speed it up.
    most_envs = Environment.evaluation_envs if external else environment.evaluation_envs
    num_envs = environment.fixed_num_envs or requested_envs or min(episodes, most_envs)
    # Workers cannot speed up a controller that plays one episode at a time.
    all_play_alone = all(isinstance(each, ExternalController) and not each.spare for each in controllers)
    expected_steps = episodes * (environment.step_limit or _TYPICAL_EPISODE_STEPS)
    load = Workload(expected_steps, usable_cores(), fetches_raw_outputs=bool(external))
    return environment.open(num_envs, 0 if all_play_alone else None, load=load)


def _seed_and_stream(
    controller: Policy | ExternalController, limits: tuple[Limit, ...], seed: int | None
) -> tuple[int, Stream]:
    """Choose the seed and the stream (a purpose, such as a verdict), which together fix every episode's seed.

    A policy that was trained under limits plays the episodes of its run's own test, unless the user gives a seed.
    Other episodes would be a second test, with a second risk of a false `met`.
    """
    if seed is None and limits and stored_limits.evidence_of(controller).limits:
        assert isinstance(controller, Policy | OnnxFile)
        return verdict_seed(controller.digest()), Stream.VERDICT
    return seed or 0, Stream.EVALUATION
