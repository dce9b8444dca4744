"""`Guard`, in which the user states a guard, and its conversion to a run's settings."""

import os
from dataclasses import dataclass
from typing import Any

from tether.errors import TetherError
from tether.storage import config


@dataclass(frozen=True, kw_only=True)
class Guard:
    """Hands control to a fallback while the plant is near trouble, in training and in the deployed controller alike.

        guard = tether.Guard(when="obs[1] > 326", until="obs[1] < 324", fallback=PID)
        run = tether.train(env, limits=limits, guard=guard)

    Args:
        when: The condition on which the fallback takes over. It is an expression of the observation.
        fallback: A controller in any form that `evaluate` accepts, a constant action, or an expression for the action.
            The last two become part of the policy's file.
        until: The condition on which the policy gets control back. By default, that is as soon as `when` is false.

    Raises:
        TetherError: If a condition is not text, or there is no fallback.
    """

    when: str
    fallback: Any
    until: str | None = None

    def __post_init__(self) -> None:
        for name, condition in (("when", self.when), ("until", self.until or self.when)):
            if not (isinstance(condition, str) and condition.strip()):
                raise TetherError(
                    f'a guard\'s {name} must be an expression such as "obs[1] > 326", so that it can be exported with '
                    f"the policy, and not {condition!r:.60}."
                )
        if self.fallback is None:
            raise TetherError("a guard needs a fallback: a controller, a constant action or an expression.")


def settings_of(guard: Any) -> tuple[dict[str, Any], Any]:
    """The settings of the network, and the fallback if it is a controller outside the policy's file."""
    if not isinstance(guard, Guard):
        raise TetherError(f"guard must be a tether.Guard(when=..., until=..., fallback=...), not {guard!r:.60}.")
    fallback = os.fspath(guard.fallback) if isinstance(guard.fallback, os.PathLike) else guard.fallback
    expression, controller = config.split_fallback(fallback)
    return {"guard": guard.when, "guard_until": guard.until, "fallback": expression}, controller
