"""Numbers and settings as people read them."""

from typing import Any

from tether.limits.limit import Limit, percent

MISSING = "–"


def number(value: float | None) -> str:
    """Four figures, without an exponent for the sizes that returns and costs usually have."""
    if value is None:
        return MISSING
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value + 0.0:.4g}"


def cost(value: float | None, limit: Limit) -> str:
    """In the limit's own units."""
    if value is None:
        return MISSING
    return limit.shown(value) if limit.chance is None else percent(round(value, 5))


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def setting(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(setting, value)) or "empty"
    if isinstance(value, bool):
        return str(value).lower()
    return MISSING if value is None else str(value)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
