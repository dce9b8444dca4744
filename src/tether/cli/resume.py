"""`tether resume`."""

import contextlib
from collections.abc import Sequence

from tether.cli.flags import Parser
from tether.cli.outcome import CommandDisplay, conclude
from tether.runs.train import RESUMABLE, carry_on, take_membership
from tether.storage import folder
from tether.training.cluster import Membership
from tether.training.plan import Options


def main(arguments: Sequence[str]) -> int:
    parser = Parser("resume", "Carry on a run from its newest checkpoint. A larger --steps extends it.")
    parser.add_argument("run", metavar="RUN", help="The run folder")
    parser.add_settings("what may change", Options, only=RESUMABLE, defaults=False)
    parser.add_settings("several machines", Membership)
    flags = parser.read(arguments)
    run, membership = folder.require_run(flags.pop("run")), take_membership(flags)
    with contextlib.closing(CommandDisplay()) as display:
        resumed = carry_on(run, flags, display, membership)
    return conclude(resumed)
