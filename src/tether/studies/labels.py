"""Names a study's variants in messages, pages and folder names. A variant is a dict of changes to the settings."""

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

from tether.errors import TetherError
from tether.storage.argument_labels import labelled
from tether.studies.design import Table


def of_value(value: Any) -> str:
    """A setting's value as text. A class or a function is shown by its name."""
    if isinstance(value, functools.partial):
        # The arguments are left out, because they may be an environment's, and so may be passwords.
        return of_value(value.func)
    if isinstance(value, list | tuple):
        return " ".join(str(item) for item in value)
    return str(getattr(value, "__name__", value))


def of_values(key: str, values: list[Any]) -> list[str]:
    """A different label for each of the values that a key is varied over.

    Values that would read alike, as lambdas do, are numbered. An environment's text arguments may be passwords, so they
    are shown only by their numbers.
    """
    if key.startswith("env_args."):
        values = labelled(values)
    texts = [f"{of_value(value):.60}" for value in values]
    return [f"{text} ({number})" if texts.count(text) > 1 else text for number, text in enumerate(texts, 1)]


def of_variant(changes: Table) -> str:
    """Write the changes as in "gamma=0.9, limits.fuel=60"."""
    return ", ".join(f"{key}={of_value(value)}" for key, value in changes.items())


def for_folder(changes: Table) -> str:
    """Write the changes as in "gamma=0.9-fuel=60", with only characters that are safe in a file name."""
    parts = [f"{key.rpartition('.')[2]}={of_value(value)}" for key, value in changes.items()]
    return re.sub(r"[^\w.=-]+", "_", "-".join(parts), flags=re.ASCII)[:60]


@contextlib.contextmanager
def naming_variant_in_errors(changes: Table) -> Iterator[None]:
    try:
        yield
    except TetherError as error:
        if not changes:
            raise
        raise type(error)(f"with {of_variant(changes):.200}: {error}") from error
