"""`tether check`."""

import contextlib
from collections.abc import Sequence
from typing import Annotated

import numpy as np

from tether.cli.flags import Parser, merged
from tether.cli.main import FAILED
from tether.envs.check import check
from tether.envs.environment import Environment
from tether.settings import Setting, record
from tether.training.evaluation import LONGEST_EPISODE


@record
class CheckOptions:
    episodes: Annotated[int, Setting("Episodes to play at random", low=1, high=10**6)] = 5
    longest: Annotated[int, Setting("An episode longer than this counts as endless", 1, 10**9)] = LONGEST_EPISODE


def main(arguments: Sequence[str]) -> int:
    parser = Parser("check", "Play an environment at random, and report its faults. Exits with 1 if it has any.")
    parser.add_argument("env", metavar="ENV", help="A Gymnasium id, module:Id or file.py:Name")
    parser.add_environment_flags(limits=False)
    parser.add_settings("the check", CheckOptions)
    table = merged({}, parser.read(arguments))
    options = CheckOptions(**{name: table[name] for name in ("episodes", "longest") if name in table})
    with contextlib.closing(Environment(table["env"], table["env_args"])) as environment:
        found = check(environment, options.episodes, options.longest)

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
    lines += [f"note: {note}" for note in found.notes]
    lines += [f"fault: {fault}" for fault in found.faults.values()] or ["no faults found"]
    print("\n".join(lines))
    return FAILED if found.faults else 0
