"""Parses limits as flags and settings files give them: `25`, `>=0.95/step`, `1%`, `25@5%`, `3.5/peak` or `never`.

`25@5%` allows 5% of episodes to pass 25, and `1%` allows 1% of episodes to have any cost.
The result is an *entry*: a dict of the keyword arguments of `Limit`, without the name.
"""

import re
from collections.abc import Mapping
from typing import Any

from tether import parsing, settings
from tether.errors import TetherError, did_you_mean

KEYS = ("at_most", "at_least", "chance", "per", "of", "worst_case", "cost")

_NOTATION = re.compile(
    r"(?P<side>[<>]=|=|) *"
    r"(?P<number>[^@/]+?) *"
    r"(?P<suffixes>(?:/ *(?:per )?\w+ *)*)"  # such as "/step" or "/peak"
    r"(?:@ *(?P<chance>.+))?",
    re.DOTALL,
)
_SUFFIX = re.compile(r"/ *(?:per )?(\w+)")
# Text such as "20,30" could be one number or the two ends of a band.
_NUMBERS_WITH_COMMA = re.compile(r"-?[1-9]\d*,\d+")
# The start of a further limit in the same flag, as in "25, heat=3".
_SECOND_LIMIT = re.compile(r"[,; ] *[A-Za-z]\w*[<>]?=")


def _parse_number(name: str, text: str) -> float:
    text = parsing.unquoted(text)
    value = float(parsing.number(text))
    if _NUMBERS_WITH_COMMA.fullmatch(text):
        raise parsing.Ambiguous(f"{text} is ambiguous. Write {value:.12g} for one number, or two limits for a band.")
    parsing.warn_if_point_may_mark_thousands(f'limit "{name}"', text)
    return value


def _parse_chance(name: str, text: str) -> float:
    bare = parsing.unquoted(text)
    if bare.lower() == "never":
        return 0.0
    if bare.endswith("%"):
        # The division is done in decimal, so that 0.7% is exactly the float 0.007.
        return float(parsing.number(bare[:-1]) / 100)
    return _parse_number(name, text)


def _parse_notation(name: str, text: str) -> dict[str, Any]:
    match = _NOTATION.fullmatch(parsing.unquoted(text).lower())
    if not match:
        raise ValueError
    entry: dict[str, Any] = {}
    for suffix in _SUFFIX.findall(match["suffixes"]):
        key = "of" if suffix in ("sum", "peak", "final") else "per"
        if key in entry:
            raise ValueError
        entry[key] = suffix

    number = match["number"]
    is_lower_bound = match["side"] == ">="
    is_chance = number == "never" or number.endswith("%")
    if is_chance and not is_lower_bound and not match["chance"]:
        entry["chance"] = _parse_chance(name, number)
        return entry
    entry["at_least" if is_lower_bound else "at_most"] = _parse_number(name, number)
    if match["chance"]:
        entry["chance"] = _parse_chance(name, match["chance"])
    return entry


def parse_bound(name: str, text: str) -> dict[str, Any]:
    """Parse the text that follows a limit's name, such as `=25@5%`, into an entry."""
    try:
        return _parse_notation(name, text)
    except (ValueError, ArithmeticError) as error:
        cause = f'limit "{name}" takes a number, not {text.lstrip("=")!r:.60}.'
        if isinstance(error, parsing.Ambiguous):
            cause = f'limit "{name}": {error}'
        elif _SECOND_LIMIT.search(text):
            cause += " Give each limit a --limit of its own."
        raise TetherError(
            f"{cause} Write {name}=25 for the mean of an episode, "
            f"{name}=0.1/step, {name}>=0.95 for a floor, {name}=1% for the chance of any cost, {name}=25@5% for the "
            f"chance of passing 25, {name}=3.5/peak for an episode's worst step, or {name}=never."
        ) from None


def with_bound(entry: Mapping[str, Any], bound: Mapping[str, Any]) -> dict[str, Any]:
    """Replace an entry's whole bound. Its cost is kept, and so is its worst case if that still means the same."""

    def meaning_of_worst_case(entry: Mapping[str, Any]) -> tuple[str, str, bool]:
        is_upper_bound = entry.get("at_least") is None
        return entry.get("per", "episode"), entry.get("of") or "sum", is_upper_bound

    kept_keys = ["cost"]
    if meaning_of_worst_case(entry) == meaning_of_worst_case(bound):
        kept_keys.append("worst_case")
    kept = {key: value for key, value in entry.items() if key in kept_keys}
    return kept | dict(bound)


def with_worst_cases(entries: Mapping[str, dict[str, Any]], given: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """Add the values of the `--worst-case` flags to the entries of the limits that they name."""
    limits = dict(entries)
    for name, text in given.items():
        if name not in limits:
            advice = did_you_mean(name, limits) or f" State it, as in --limit {name}=25."
            raise TetherError(f'--worst-case is given for "{name}", but there is no such limit.{advice}')
        limits[name] = limits[name] | parse_entry(name, {"worst_case": text})
    return limits


def parse_entry(name: str, given: Any) -> dict[str, Any]:
    """Parse a limit from a settings file, where it may be a table, a number, or text in the notation of the flag."""
    if isinstance(given, str):
        return parse_bound(name, given)
    if not isinstance(given, Mapping):
        return {"at_most": given}
    table = {key.strip().lower().replace("-", "_"): value for key, value in given.items()}
    if len(table) < len(given):
        raise TetherError(f'limit "{name}" gives one setting twice, spelled in two ways. Keep one.')
    settings.refuse_unknown(table, KEYS, f'limit "{name}"')
    return {key: _parse_table_value(name, key, value) for key, value in table.items()}


def _parse_table_value(name: str, key: str, value: Any) -> Any:
    if key == "cost" or not isinstance(value, str):
        return value
    word = value.strip().lower()
    if key in ("per", "of"):
        return word
    if word in parsing.NONE_WORDS:
        return None
    try:
        return _parse_chance(name, value) if key == "chance" else _parse_number(name, value)
    except parsing.Ambiguous as error:
        raise TetherError(f'{key} of limit "{name}": {error}') from None
    except (ValueError, ArithmeticError):
        raise TetherError(
            f'{key} of limit "{name}" must be a finite number, not {value!r:.60}. For a share of episodes, '
            'write chance = "1%" or chance = "never".'
        ) from None
