"""`evaluate`, as users call it."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Never

from tether import settings
from tether.envs.catalogue import adapt
from tether.envs.describe import require_match
from tether.envs.seeds import Stream
from tether.errors import TetherError
from tether.judging.episodes import Player, Reach
from tether.judging.evaluation import Evaluation, examine
from tether.judging.schedule import USUAL_STEPS, Schedule
from tether.limits.limit import Limit, checked
from tether.machine import usable_cores
from tether.networks import Policy
from tether.runs.arguments import check_words
from tether.settings import Setting, record
from tether.storage.policy_file import load
from tether.training.plan import MOST_EPISODES, MaxEpisodeSteps, ReplaceFailed, Simulator

_MOST_COPIES = 16


@record
class EvaluationOptions:
    """The settings of an evaluation."""

    episodes: Annotated[
        int | None,
        Setting("Episodes to play; none is 20, or under limits as many as settle them", low=1, high=MOST_EPISODES),
    ] = None
    seed: Annotated[int, Setting("Seed of the episodes, none of which training has used", 0, 2**63 - 1)] = 0
    sample: Annotated[bool | None, Setting("Sample actions, or act greedily; none does as the policy does")] = None
    envs: Annotated[int | None, Setting("Copies of the environment; none is up to 16", 1, 2**20)] = None
    replace_failed: ReplaceFailed = False
    simulator: Simulator = "gymnasium"
    max_episode_steps: MaxEpisodeSteps = None
    render: Annotated[bool, Setting("Show the episodes")] = False


def evaluate(
    policy: Policy | str | os.PathLike,
    env: Any,
    *,
    limits: Iterable[Limit] | None = None,
    env_args: Mapping[str, Any] | None = None,
    episodes: int | None = None,
    seed: int = EvaluationOptions.seed,
    sample: bool | None = None,
    envs: int | None = None,
    replace_failed: bool = False,
    simulator: Simulator = EvaluationOptions.simulator,
    max_episode_steps: int | None = None,
    render: bool = False,
    **unknown: Never,
) -> Evaluation:
    """Plays fresh episodes, and gives their returns and a verdict on each limit. docs/settings.md has the settings."""
    given = dict(locals())
    settings.refuse_unknown(unknown, list(given)[:-1], "evaluate")
    check_words(env, env_args or {})
    evaluation = measure(policy, env, checked(limits), env_args, settings.picked(EvaluationOptions, given))
    if evaluation.cut:
        warnings.warn(evaluation.cut_notice, stacklevel=2)
    return evaluation


def measure(
    policy: Any, env: Any, limits: tuple[Limit, ...], env_args: Mapping[str, Any] | None, options: EvaluationOptions
) -> Evaluation:
    policy = load(policy) if isinstance(policy, str | os.PathLike) else policy
    if not isinstance(policy, Policy):
        raise TetherError(f"evaluate takes a policy, such as run.policy or tether.load(folder), not {policy!r:.60}.")
    schedule = Schedule.of(limits, options.episodes, USUAL_STEPS)
    count = schedule.stages[0]
    sample = policy.samples if options.sample is None else options.sample
    costs = [limit.as_cost() for limit in limits]
    how = options.simulator, options.max_episode_steps, options.render, options.replace_failed
    environment = adapt(env, env_args, costs, *how)
    with contextlib.closing(environment):
        require_match(policy.spaces, environment.spaces, environment.name, policy.network.critic_only)
        environment.check_costs()
        wanted = 1 if options.render or count == 1 else options.envs
        for concern in [*environment.settle_copies(wanted), *environment.wrapper_concerns()]:
            warnings.warn(concern.words, stacklevel=3)
        copies = environment.fixed_copies or wanted or min(count, _MOST_COPIES)
        steps = count * (environment.cap or 1)
        with contextlib.closing(environment.open(copies, None, steps=steps, cores=usable_cores())) as batch:
            player = Player(batch, policy.controller, options.seed, None if environment.cap else Reach())
            play = functools.partial(player.play, policy.controller, stream=Stream.EVALUATION)
            return examine(environment, player, play, limits, schedule, sample=sample)
