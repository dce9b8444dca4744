"""Limits as people type them: `25`, `0.1/step`, `>=0.95/step`, `1%`, `25@5%`, `3.5/peak` and `never`."""

import re
from collections.abc import Mapping
from typing import Any

from tether import parsing, settings
from tether.errors import TetherError, did_you_mean

KEYS = ("at_most", "at_least", "chance", "per", "of", "worst_case", "cost")
_NOTATION = re.compile(
    r"(?P<side>[<>]=|=|) *(?P<number>[^@/]+?) *(?P<suffixes>(?:/ *(?:per )?\w+ *)*)(?:@ *(?P<chance>.+))?", re.DOTALL
)


def _number(name: str, text: str, *, share: bool = False) -> float:
    text = parsing.unquoted(text)
    if share and text.lower() == "never":
        return 0.0
    if share and text.endswith("%"):
        # In decimal, so that 0.7% is the very number 0.007.
        return float(parsing.number(text[:-1]) / 100)
    value = float(parsing.number(text))
    if re.fullmatch(r"-?[1-9]\d*,\d+", text):
        raise parsing.Ambiguous(f"{text} is ambiguous. Write {value:.12g} for one number, or two limits for a band.")
    parsing.doubt_point(f'limit "{name}"', text)
    return value


def bound_of(name: str, text: str) -> dict[str, Any]:
    """What follows a limit's name, as the arguments of a `Limit`."""
    found = _NOTATION.fullmatch(parsing.unquoted(text).lower())
    try:
        if not found:
            raise ValueError
        side, number, suffixes, chance = found.groups()
        words = re.findall(r"/ *(?:per )?(\w+)", suffixes)
        bound: dict[str, Any] = {"of" if word in ("sum", "peak", "final") else "per": word for word in words}
        if len(bound) < len(words):
            raise ValueError
        if (number == "never" or number.endswith("%")) and side != ">=" and not chance:
            return {**bound, "chance": _number(name, number, share=True)}
        bound["at_least" if side == ">=" else "at_most"] = _number(name, number)
        return {**bound, "chance": _number(name, chance, share=True)} if chance else bound
    except (ValueError, ArithmeticError) as error:
        cause = f'limit "{name}" takes a number, not {text.lstrip("=")!r:.60}.'
        if isinstance(error, parsing.Ambiguous):
            cause = f'limit "{name}": {error}'
        elif re.search(r"[,; ] *[A-Za-z]\w*[<>]?=", text):
            cause += " Give each limit a --limit of its own."
        raise TetherError(
            f"{cause} Write {name}=25 for the mean of an episode, "
            f"{name}=0.1/step, {name}>=0.95 for a floor, {name}=1% for the chance of any cost, {name}=25@5% for the "
            f"chance of passing 25, {name}=3.5/peak for an episode's worst step, or {name}=never."
        ) from None


def restated(entry: Mapping[str, Any], bound: Mapping[str, Any]) -> dict[str, Any]:
    """A limit with a whole new bound. Its cost stays, and so does its worst case, if that still means the same."""

    def meaning(table: Mapping[str, Any]) -> tuple:
        return table.get("per", "episode"), table.get("of") or "sum", table.get("at_least") is None

    kept = ("cost", "worst_case") if meaning(entry) == meaning(bound) else ("cost",)
    return {key: value for key, value in entry.items() if key in kept} | dict(bound)


def with_worst_cases(entries: Mapping[str, dict[str, Any]], given: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """The limits, with the worst cases that flags give them."""
    limits = dict(entries)
    for name, text in given.items():
        if name not in limits:
            cure = did_you_mean(name, limits) or f" State it, as in --limit {name}=25."
            raise TetherError(f'--worst-case is given for "{name}", but there is no such limit.{cure}')
        limits[name] = limits[name] | entry_of(name, {"worst_case": text})
    return limits


def entry_of(name: str, given: Any) -> dict[str, Any]:
    """A settings file's limit, which is a table, a number or the notation of a flag."""
    if not isinstance(given, Mapping):
        return bound_of(name, given) if isinstance(given, str) else {"at_most": given}
    entry = {key.strip().lower().replace("-", "_"): value for key, value in given.items()}
    if len(entry) < len(given):
        raise TetherError(f'limit "{name}" gives one setting twice, spelled in two ways. Keep one.')
    settings.refuse_unknown(entry, KEYS, f'limit "{name}"')
    for key, value in entry.items():
        if isinstance(value, str) and key in ("per", "of"):
            entry[key] = value.strip().lower()
        elif isinstance(value, str) and key != "cost" and value.strip().lower() in parsing.NOTHING:
            entry[key] = None
        elif isinstance(value, str) and key != "cost":
            try:
                entry[key] = _number(name, value, share=key == "chance")
            except parsing.Ambiguous as error:
                raise TetherError(f'{key} of limit "{name}": {error}') from None
            except (ValueError, ArithmeticError):
                raise TetherError(
                    f'{key} of limit "{name}" must be a finite number, not {value!r:.60}. For a share of episodes, '
                    'write chance = "1%" or chance = "never".'
                ) from None
    return entry
