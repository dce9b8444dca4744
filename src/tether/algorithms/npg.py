"""Natural policy gradient (Kakade 2001): TRPO's full natural step, unchecked."""

from typing import ClassVar

from tether.algorithms.trpo import Natural
from tether.settings import record


@record
class NPG(Natural):
    """Natural policy gradient."""

    name: ClassVar[str] = "npg"
