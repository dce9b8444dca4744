"""Labels for the values of an environment's argument, which tell them apart without showing a possible password."""

from collections.abc import Sequence
from typing import Any

from tether.storage import text_arguments


def needs_label(value: Any) -> bool:
    """Whether the value must be hidden. Only numbers, and short lists and dicts of numbers, may be shown."""
    return text_arguments.is_withheld(text_arguments.shown(value))


def labelled(values: Sequence[Any]) -> list[Any]:
    return [f"value {position}" if needs_label(value) else value for position, value in enumerate(values, 1)]
