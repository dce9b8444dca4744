"""`tether check`."""

import contextlib
from collections.abc import Sequence
from typing import Annotated

import numpy as np

from tether.cli import settings_file
from tether.cli.flags import Parser, merged
from tether.cli.main import FAILED
from tether.envs.catalogue import adapt
from tether.envs.checks.random_episodes import Findings, check
from tether.evaluation.cost_traces import suspected_running_totals
from tether.evaluation.episodes import DEFAULT_CUTOFF
from tether.evaluation.independence import doubt_before
from tether.evaluation.schedule import DEFAULT_STEPS, Schedule, described
from tether.evaluation.verdict import SIGNED, Costs
from tether.evaluation.worst_case import WorstCase
from tether.limits.limit import Limit
from tether.runs.terminal import hanging, print_notice, print_output
from tether.settings import Setting, from_table, record
from tether.storage import config
from tether.training.plan import MaxEpisodeSteps, Simulator

# Where no episode ends, about this many replays take as long as the check did.
_ENDLESS_REPLAYS = 8


@record
class CheckOptions:
    episodes: Annotated[int, Setting("Episodes to play at random", low=1, high=10**6)] = 5
    longest: Annotated[int, Setting("An episode longer than this counts as endless", 1, 10**9)] = DEFAULT_CUTOFF
    envs: Annotated[int | None, Setting("Copies that a run would have; with 1, no second is tried", 1, 2**20)] = None
    simulator: Simulator = "gymnasium"
    max_episode_steps: MaxEpisodeSteps = None


def _spent(limit: Limit, column: int, found: Findings) -> str:
    if limit.per == "step" and found.steps:
        return f"a mean of {limit.shown(found.spent[column] / found.steps)} per step"
    if not found.costs:
        return "not known, since no episode ended"
    sums = np.array(found.costs)[:, column]
    if not limit.on_sum:
        return f"{np.count_nonzero(sums)} of {len(sums)} episodes had {limit.breach}"
    words = "a mean of {} per episode, from {} to {}".format(*map(limit.shown, (sums.mean(), sums.min(), sums.max())))
    costs = Costs(limit, sums, np.array(found.lengths), bool(np.ndim(found.negative) and found.negative[column]))
    if limit.chance or costs.never:
        return f"{costs.broken.sum()} of {len(sums)} episodes had {limit.breach}; {words}"
    return f"{words}. {SIGNED}" if limit.at_most == 0 else words


def main(arguments: Sequence[str]) -> int:
    parser = Parser("check", "Play an environment at random, and report its faults. Exits with 1 if it has any.")
    parser.add_subject("env", "A Gymnasium id, module:Id or file.py:Name", required=False)
    settings_file.add_flag(parser)
    parser.add_environment_flags()
    parser.add_settings("the check", CheckOptions)
    flags = parser.read(arguments)
    table = merged(settings_file.taken_from(flags, CheckOptions, print_notice), flags)
    if "env" not in table:
        parser.error("ENV is missing (a Gymnasium id, module:Id or file.py:Name). Give it, or --config")
    config.refuse_objects(table, "Name them, as in tether check file.py:Name --cost NAME=EXPR.")
    options = from_table(CheckOptions, table)
    limits = config.limits_of(table)
    costs = [limit.as_cost() for limit in limits]
    environment = adapt(table["env"], config.arguments_of(table), costs, options.simulator, options.max_episode_steps)
    with contextlib.closing(environment):
        environment.check_costs()
        found = check(environment, options.episodes, options.longest, options.envs)
        worst_cases = [WorstCase.of(limit, environment) for limit in limits]
        if "failure" not in found.faults:
            found.notes += suspected_running_totals(environment, limits)
        longest = max(found.lengths, default=found.steps // _ENDLESS_REPLAYS)
        if limits and "failure" not in found.faults and (why := doubt_before(environment, longest)):
            found.faults["seed"] = f"no verdict can be given, since {why}"

    def span(values: list) -> str:
        return f"mean {np.mean(values):.4g}, from {min(values):.4g} to {max(values):.4g}" if values else "none seen"

    rows = {
        "observations": ", ".join(map(str, found.spaces.observation)),
        "actions": ", ".join(map(str, found.spaces.actions.leaves)) + (", with a mask" * found.spaces.masked),
        "speed": f"{found.steps / found.seconds:,.0f} steps/s" if found.steps and found.seconds else "not measured",
        "episode length": span(found.lengths),
        "reward": span(found.rewards),
        "return": span(found.returns),
        "info keys": ", ".join(sorted(found.info_keys)) or "none seen",
    }
    lines = [f"{environment.name}, played at random for {found.steps:,} steps"]
    lines += [f"  {name:16}{text}" for name, text in rows.items()]
    for column, limit in enumerate(limits):
        lines.append(described(limit, worst_cases[column], Schedule.of(limits, None, DEFAULT_STEPS)))
        lines.append(f"  at random: {_spent(limit, column, found)}")
        if np.ndim(found.uncounted) and found.uncounted[column]:
            words = f'the cost of "{limit.name}" misses the state that ends an episode. {costs[column].blind_spots}'
            if limit.on_event:
                found.faults[f"cost {limit.name}"] = words
            else:
                found.notes.append(f"{words} Until then, a `met` that rests on it is withheld.")
    remarks = [f"note: {note}" for note in found.notes]
    remarks += [f"fault: {fault}" for fault in found.faults.values()] or ["no faults found"]
    print_output(*lines, *(line for remark in remarks for line in hanging(remark)))
    return FAILED if found.faults else 0
