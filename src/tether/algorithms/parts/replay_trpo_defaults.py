"""Those of ReplayTRPO's settings whose defaults depend on how many entries an action has."""

from typing import Any

from tether.settings import Setting
from tether.spaces import Actions, Spaces

# With few entries the danger is to settle on the first gait that is found. Wide noise, long returns and an actor that
# climbs the averaged critic all put that off. With more, learning is slow enough already, and they hold it back.
_FEW = 6


def first_spread(actions: Actions) -> float:
    """Wide noise on many joints topples a body, which then learns a slow and wary gait and keeps it."""
    return 0.6 if actions.size <= _FEW else 0.2


def holds_random_actions(actions: Actions) -> bool:
    """A held action carries a vehicle to a far reward. But it throws a jointed body onto its back."""
    return actions.size <= 2


# Both rates fall as the action gains entries. With many, the actor finds the errors of a hasty critic and climbs them.
# With few, a slow critic lets the actor settle on its first gait before the worth of a better one has spread.
def _critic_rate(spaces: Spaces, settings: Any) -> float | None:
    rate = min(2e-3, max(1e-3, round(6e-3 / spaces.actions.size, 4)))
    return rate if isinstance(settings.critic_optimiser, str) else None


def _target_rate(spaces: Spaces, _: Any) -> float:
    return min(0.6, max(0.2, round(1.8 / spaces.actions.size, 3)))


CRITIC_RATE = Setting(
    "Learning rate at the start; none is 0.006 / entries, from 0.001 to 0.002", 0, 100, usual=_critic_rate
)
TARGET_RATE = Setting(
    "Share of the way the target moves in an update; none is 1.8 / entries, from 0.2 to 0.6",
    above=0,
    high=1,
    usual=_target_rate,
)
RETURN_STEPS = Setting(
    f"Rewards summed in a target; none is 3, or 1 for over {_FEW} entries",
    1,
    256,
    usual=lambda spaces, _: 3 if spaces.actions.size <= _FEW else 1,
)
ACTOR_FOLLOWS = Setting(
    f"Whose Q the actor climbs; none is the target, an average of recent critics, for up to {_FEW} entries",
    usual=lambda spaces, _: "target" if spaces.actions.size <= _FEW else "critic",
)
