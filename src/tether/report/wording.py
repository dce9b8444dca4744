"""Formats numbers and settings for people to read."""

from typing import Any

from tether.limits.limit import Limit, percent

_MISSING = "–"
_CONSTRAINT_METHOD_NAMES = {
    "pid": "PID-Lagrangian",
    "lagrangian": "the Lagrangian method",
    "cpo": "CPO",
    "pcpo": "PCPO",
    "p3o": "P3O",
}


def number(value: float | None) -> str:
    """Four significant figures, and no exponent at the sizes that returns and costs usually have."""
    if value is None:
        return _MISSING
    if 1000 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    # Adding zero turns -0.0 into 0.0.
    return f"{value + 0.0:.4g}"


def cost(value: float | None, limit: Limit) -> str:
    """A cost in its limit's units. Under a limit on a chance, that is a percentage of episodes."""
    if value is None:
        return _MISSING
    return limit.format_cost(value) if limit.chance is None else percent(round(value, 5))


def duration(seconds: float) -> str:
    if seconds < 2 * 60:
        return f"{seconds:.0f} s"
    if seconds < 2 * 3600:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def setting(value: Any) -> str:
    """A setting's value as it would be typed on the command line."""
    if value is None:
        return _MISSING
    if isinstance(value, list):
        return " ".join(map(setting, value)) or "empty"
    if isinstance(value, bool):
        return str(value).lower()
    return str(value)


def constraint_method(enforce: Any) -> str:
    """The literature's name for a value of the setting `enforce`. A user's own method keeps the name that it has."""
    return _CONSTRAINT_METHOD_NAMES.get(str(enforce), str(enforce))
