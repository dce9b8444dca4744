"""`tether check`, which plays an environment with random actions and reports what it finds."""

import contextlib
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np

from tether import settings
from tether.cli import exit_status, settings_file
from tether.cli.flags import add_plant_flags, merge_flags
from tether.cli.parser import Parser
from tether.envs.catalogue import adapt
from tether.envs.checks.random_episodes import Findings, check
from tether.envs.environment import Environment
from tether.evaluation.cost_traces import suspected_running_totals
from tether.evaluation.episode_runner import DEFAULT_CUTOFF
from tether.evaluation.independence import problem_before_evaluation
from tether.evaluation.schedule import DEFAULT_STEPS, Schedule, describe_limit
from tether.evaluation.verdict import NEGATIVE_COST_NOTE, Costs
from tether.evaluation.worst_case import WorstCase
from tether.limits.limit import Limit
from tether.policy.networks import Track
from tether.rollout.compilable import closed_loop_of
from tether.runs.terminal import indented_lines, print_output
from tether.settings import Setting
from tether.storage import config
from tether.training.plan import MaxEpisodeSteps, Simulator

# The test of seeding replays about this many episodes. If no episode ended, their length is set so that together they
# take as many steps as the random play did.
_NUM_REPLAYS = 8


@settings.record
class CheckOptions:
    """The settings of a check."""

    episodes: Annotated[int, Setting("Episodes to play at random", low=1, high=10**6)] = 5
    longest: Annotated[int, Setting("An episode longer than this counts as endless", low=1, high=10**9)] = (
        DEFAULT_CUTOFF
    )
    envs: Annotated[
        int | None, Setting("Parallel environments that a run would have; with 1, no second is made", low=1, high=2**20)
    ] = None
    simulator: Simulator = "gymnasium"
    max_episode_steps: MaxEpisodeSteps = None
    track: Track = ()


def main(arguments: Sequence[str]) -> int:
    table = _read_settings(arguments)
    options = settings.from_table(CheckOptions, table)
    limits = config.limits_of(table)
    costs = [limit.as_cost() for limit in limits]
    arguments_of_env = config.arguments_of(table)
    environment = adapt(
        table["env"], arguments_of_env, costs, options.simulator, options.max_episode_steps, track=options.track
    )
    with contextlib.closing(environment):
        environment.check_costs()
        findings = check(environment, options.episodes, options.longest, options.envs)
        worst_cases = [WorstCase.of(limit, environment) for limit in limits]
        _add_obstacles_to_verdicts(findings, environment, limits)
        schedule = Schedule.of(limits, None, DEFAULT_STEPS)
        loop = closed_loop_of(environment)
        if loop:
            schedule = schedule.compiled(limits, loop.steps)
    _add_uncounted_costs(findings, limits)

    lines = [f"{environment.name}, played at random for {findings.steps:,} steps", *_describe_environment(findings)]
    for column, limit in enumerate(limits):
        lines.append(describe_limit(limit, environment.costs[column], worst_cases[column], schedule))
        lines.append(f"  at random: {_describe_cost(limit, column, findings)}")
    for note in findings.notes:
        lines += indented_lines(f"note: {note}")
    for fault in findings.faults.values():
        lines += indented_lines(f"fault: {fault}")
    if not findings.faults:
        lines.append("no faults found")
    print_output(*lines)
    return exit_status.FAILED if findings.faults else exit_status.SUCCESS


def _read_settings(arguments: Sequence[str]) -> dict[str, Any]:
    parser = Parser("check", "Play an environment at random, and report its faults. Exits with 1 if it has any.")
    parser.add_subject("env", "A Gymnasium id, module:Id or file.py:Name", required=False)
    settings_file.add_flag(parser)
    add_plant_flags(parser)
    parser.add_settings("the check", CheckOptions)
    flags = parser.read(arguments)
    from_file = settings_file.pop_config_flag(flags, CheckOptions)
    table = merge_flags(from_file, flags)
    if "env" not in table:
        parser.error("ENV is missing (a Gymnasium id, module:Id or file.py:Name). Give it, or --config")
    config.refuse_objects(table, "Name them, as in tether check file.py:Name --cost NAME=EXPR.")
    return table


def _add_obstacles_to_verdicts(findings: Findings, environment: Environment, limits: tuple[Limit, ...]) -> None:
    """Look for costs that seem to be running totals, and for reasons why episodes would not be independent."""
    if "failure" in findings.faults:
        return
    findings.notes += suspected_running_totals(environment, limits)
    if limits:
        episode_length = max(findings.lengths, default=findings.steps // _NUM_REPLAYS)
        reason = problem_before_evaluation(environment, episode_length)
        if reason:
            findings.faults["seed"] = f"no verdict can be given, since {reason}"


def _add_uncounted_costs(findings: Findings, limits: tuple[Limit, ...]) -> None:
    """Report each cost that misses an episode's last state: as a fault for a chance or a bound of 0, else as a note."""
    for column, limit in enumerate(limits):
        if not _is_flagged(findings.uncounted, column):
            continue
        message = (
            f'the cost of "{limit.name}" misses the state that ends an episode. {limit.as_cost().missed_ending_advice}'
        )
        if limit.on_event:
            findings.faults[f"cost {limit.name}"] = message
        else:
            findings.notes.append(f"{message} Until then, a `met` that rests on it is withheld.")


def _is_flagged(per_limit: Any, column: int) -> bool:
    """Read the flag of the limit whose index is `column`. `per_limit` is a scalar if no step was ever taken."""
    return np.ndim(per_limit) > 0 and bool(per_limit[column])


def _describe_environment(findings: Findings) -> list[str]:
    spaces = findings.spaces
    actions = ", ".join(str(leaf) for leaf in spaces.actions.leaves)
    speed = "not measured"
    if findings.steps and findings.seconds:
        speed = f"{findings.steps / findings.seconds:,.0f} steps/s"
    rows = {
        "observations": ", ".join(str(leaf) for leaf in spaces.observation),
        "actions": f"{actions}, with a mask" if spaces.masked else actions,
        "speed": speed,
        "episode length": _describe_range(findings.lengths),
        "reward": _describe_range(findings.rewards),
        "return": _describe_range(findings.returns),
        "info keys": ", ".join(sorted(findings.info_keys)) or "none seen",
    }
    return [f"  {name:16}{text}" for name, text in rows.items()]


def _describe_range(values: Sequence[float]) -> str:
    if not values:
        return "none seen"
    return f"mean {np.mean(values):.4g}, from {min(values):.4g} to {max(values):.4g}"


def _describe_cost(limit: Limit, column: int, findings: Findings) -> str:
    """Describe what random actions cost, in the terms of the limit."""
    if limit.per == "step" and findings.steps:
        return f"a mean of {limit.format_cost(findings.spent[column] / findings.steps)} per step"
    if not findings.costs:
        return "not known, since no episode ended"
    sums = np.array(findings.costs)[:, column]  # `costs` is [episode, limit], with no column for the reward
    if not limit.on_sum:
        return f"{np.count_nonzero(sums)} of {len(sums)} episodes had {limit.breach}"

    mean, lowest, highest = map(limit.format_cost, (sums.mean(), sums.min(), sums.max()))
    statistics = f"a mean of {mean} per episode, from {lowest} to {highest}"
    was_ever_negative = _is_flagged(findings.negative, column)
    costs = Costs(limit, sums, np.array(findings.lengths), was_ever_negative)
    if limit.chance or costs.never:
        return f"{costs.broken.sum()} of {len(sums)} episodes had {limit.breach}; {statistics}"
    return f"{statistics}. {NEGATIVE_COST_NOTE}" if limit.at_most == 0 else statistics
