"""Matches a plant's keywords to the variables that a state-space model or an FMU already has."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from tether.errors import TetherError, did_you_mean
from tether.plants.definition import TABLES, Definition, Keywords, require_known
from tether.plants.quantities import is_sequence


def renamed(own_names: Sequence[str], names: Mapping[str, str]) -> list[str]:
    """The model's own names, with the user's in place of some."""
    require_known(names, "names", own_names, "variable")
    result = [names.get(name, name) for name in own_names]
    for name in names.values():
        if result.count(name) > 1:
            raise TetherError(f"with these names, two of the model's variables are called {name}.")
    return result


def with_arrays_expanded(keywords: Keywords, arrays: Mapping[str, Sequence[str]]) -> Keywords:
    """Replace the name of an array by those of its entries. They all get its value, unless that is a list for each."""

    def expanded(keyword: str) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for name, given in getattr(keywords, keyword).items():
            entries = arrays.get(name, [name])
            is_range = isinstance(given, tuple) and len(given) == 2 and not is_sequence(given[0])
            has_one_for_each = name in arrays and is_sequence(given) and len(given) == len(entries) and not is_range
            table |= zip(entries, given if has_one_for_each else [given] * len(entries), strict=True)
        return table

    observe = [entry for name in keywords.observe for entry in arrays.get(name, [name])]
    tables = {keyword: expanded(keyword) for keyword in TABLES if keyword != "outputs"}
    return dataclasses.replace(keywords, observe=observe, **tables)


def require_used(definition: Definition, keywords: Keywords, own_names: Collection[str]) -> None:
    """Refuse a parameter or a signal that neither the model nor a formula reads, since it must be misspelt."""
    starts = [start for start in definition.starts.values() if not isinstance(start, tuple)]
    formulas = [*definition.formulas, *starts]
    read = {*definition.observe, *own_names, *(name for formula in formulas for name in formula.names)}
    # What a user's function reads is not known, so beside one only a near miss is refused.
    has_function = any(map(callable, [keywords.reward, keywords.terminate, *keywords.outputs.values()]))
    for name in (*definition.parameters, *definition.signals):
        hint = did_you_mean(name, set(own_names) - {*definition.starts, *definition.parameters, *definition.signals})
        if name not in read and (hint or not has_function):
            raise TetherError(f"the model has no variable {name!r:.60}, and nothing else reads it.{hint}")
