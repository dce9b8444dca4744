"""Tells the values of an environment's argument apart without showing their text, which may be a password."""

from collections.abc import Sequence
from typing import Any

from tether.storage import text_arguments


def needs_label(value: Any) -> bool:
    """Only numbers, and short lists and tables of them, are shown as they are."""
    return text_arguments.is_withheld(text_arguments.shown(value))


def labelled(values: Sequence[Any]) -> list[Any]:
    """Each value as it is, or else a label that gives its place in the list."""
    return [f"value {place}" if needs_label(value) else value for place, value in enumerate(values, 1)]
