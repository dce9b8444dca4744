"""Natural policy gradient (Kakade 2001): TRPO without its line search."""

from typing import ClassVar

from tether.algorithms.trpo import NaturalGradient
from tether.settings import record


@record
class NPG(NaturalGradient):
    """Natural policy gradient (Kakade 2001).

    Each update takes one natural-gradient step, scaled so that its predicted KL divergence is `max_kl`, and then fits
    the critic. Unlike `TRPO`, it does not check the step. Use it as a simple on-policy baseline. It takes any spaces
    and memory, and enforces limits with PID, Lagrangian, CPO or PCPO.

        tether.train("CartPole-v1", tether.NPG(max_kl=0.01))

    Args:
        **settings: Keywords such as `max_kl`, `damping` and `critic_epochs`. docs/settings.md lists them all, under
            "NPG", and docs/algorithms/npg.md describes the algorithm.

    Raises:
        TetherError: If a setting is unknown or out of range.
    """

    name: ClassVar[str] = "npg"
