"""Declares and reads the flags that take NAME=VALUE, and merges flags into a table (a dict) of settings."""

import argparse
from collections.abc import Iterable
from typing import Any

from tether.cli.env_args import parse_env_arg
from tether.envs.randomised import with_ranges
from tether.errors import TetherError
from tether.limits.notation import parse_bound, with_bound, with_worst_cases
from tether.parsing import ends_of_range, unquoted
from tether.storage.config import limit_entries, subtable


def add_plant_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags for the environment's arguments, its limits and its costs."""
    parser.add_argument("--env-arg", action="append", metavar="KEY=VALUE", help="An argument for the environment")
    parser.add_argument(
        "--randomise",
        action="append",
        metavar="KEY=LOW..HIGH",
        help="An argument for the environment that each episode draws from a range, as in gain=0.8..1.2",
    )
    parser.add_argument(
        "--limit",
        action="append",
        metavar="NAME=MOST",
        help="Bound a cost's mean per episode. Other forms: NAME=0.1/step bounds its mean per step, NAME>=0.95 is a "
        "floor, NAME=0 means never, NAME=1%% bounds the chance of any cost, NAME=25@5%% bounds the chance of passing "
        "25, NAME=3.5/peak bounds an episode's worst step, and NAME>=20/final bounds its last step",
    )
    add_worst_case_flag(parser)
    parser.add_argument(
        "--cost", action="append", metavar="NAME=EXPR", help="Define a cost, as in speeding=x_velocity>3.2"
    )


def add_worst_case_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--worst-case",
        action="append",
        metavar="NAME=VALUE",
        help="The worst that any episode can cost, or any step if the limit is per step. A limit on a mean needs this "
        "to be `met`",
    )


def format_setting(value: Any) -> str:
    """Return a setting's value as the user would type it after a flag."""
    if isinstance(value, tuple):
        return " ".join(str(item) for item in value) or "empty"
    return str(value).lower()


def parse_pairs(flag: str, texts: Iterable[str]) -> dict[str, str]:
    """Return the values of a repeated `--flag NAME=VALUE`, by name. The limit `a>=1` has the value ">=1"."""
    pairs: dict[str, str] = {}
    for text in texts:
        name, _, value = unquoted(text).partition("=")
        name = name.strip()
        value = value.strip()
        if flag == "limit" and name.endswith(("<", ">")) and value:
            value = f"{name[-1]}={value}"
            name = name[:-1].strip()
        is_other_operator = name.endswith(("<", ">", "!")) or value.startswith("=")
        if not name or not value or is_other_operator:
            raise TetherError(f"--{flag} takes {_accepted_forms(flag, text)}, not {text!r:.80}.")
        if name in pairs:
            raise TetherError(f'--{flag} is given twice for "{name}". Give each a name of its own.')
        pairs[name] = value
    return pairs


def parse_range(flag: str, name: str, text: str) -> tuple[float, float]:
    try:
        return ends_of_range(text)
    except (ValueError, ArithmeticError):
        raise TetherError(f"--{flag} takes a range, as in {name}=0.8..1.2, not {text!r:.60}.") from None


def _accepted_forms(flag: str, text: str) -> str:
    if flag != "limit":
        return "NAME=VALUE"
    if "<" in text or ">" in text:
        return "NAME=VALUE, NAME<=VALUE or NAME>=VALUE"
    # The shell may have taken the rest of an unquoted NAME>=VALUE as a redirection.
    return 'NAME=VALUE or "NAME>=VALUE", in quotes, which keep it from the shell'


def merge_flags(table: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """Return the table of settings, overridden by the flags. Environment arguments and limits merge name by name."""
    flags = dict(flags)
    limits = limit_entries(table)

    env = flags.get("env", table.get("env"))
    env_arg_texts = parse_pairs("env-arg", flags.pop("env_arg", ()))
    env_args = {name: parse_env_arg(name, text, env) for name, text in env_arg_texts.items()}
    range_texts = parse_pairs("randomise", flags.pop("randomise", ()))
    env_args = with_ranges(env_args, {name: parse_range("randomise", name, text) for name, text in range_texts.items()})

    for name, text in parse_pairs("limit", flags.pop("limit", ())).items():
        limits[name] = with_bound(limits.get(name, {}), parse_bound(name, text))
    limits = with_worst_cases(limits, parse_pairs("worst-case", flags.pop("worst_case", ())))
    for name, text in parse_pairs("cost", flags.pop("cost", ())).items():
        limits[name] = {**limits.get(name, {}), "cost": unquoted(text)}
    return {**table, **flags, "env_args": {**subtable(table, "env_args"), **env_args}, "limits": limits}
