"""Makes flags from declared settings, and reads those that take NAME=VALUE."""

import argparse
import ast
import contextlib
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NoReturn, get_origin

from tether import settings
from tether.errors import TetherError, nearest
from tether.limits.notation import bound_of
from tether.runs.screen import lines_of, say
from tether.storage.config import limit_entries, subtable


class Parser(argparse.ArgumentParser):
    """Leaves out of its result every flag that was not given."""

    def __init__(self, command: str, description: str, *, add_help: bool = True) -> None:
        super().__init__(
            f"tether {command}",
            description=description,
            add_help=add_help,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )

    def error(self, message: str) -> NoReturn:
        raise TetherError(f"{message}. See {self.prog} --help.")

    def print_help(self, file: Any = None) -> None:
        # Newer Pythons colour the help, and an escape would be spelled out.
        say(*lines_of(re.sub(r"\x1b\[[\d;]*m", "", self.format_help()).rstrip()))

    def read(self, arguments: Sequence[str]) -> dict[str, Any]:
        given, rest = self.parse_known_args(respelled(arguments))
        for word in rest:
            self.error(f"unknown argument {word}.{nearest(word, self._option_string_actions)}".rstrip("."))
        return vars(given)

    def add_settings(
        self, title: str, record: type, only: Collection[str] | None = None, defaults: bool = True
    ) -> None:
        group = self.add_argument_group(title)
        for name, field in settings.fields(record).items():
            if field.python_only or (only is not None and name not in only):
                continue
            notes = [] if field.kind in (bool, str) else [field.allowed]
            notes += [f"default {shown(field.default)}"] if defaults else []
            how: dict[str, Any] = {"metavar": "N" if field.kind in (int, tuple[int, ...]) else "X"}
            if field.kind is bool:
                how = {"action": argparse.BooleanOptionalAction}
            elif get_origin(field.kind) is tuple:
                how |= {"nargs": "*", "action": _Joined}
            text = field.setting.help + (f" ({'; '.join(notes)})" if notes else "")
            group.add_argument(f"--{name.replace('_', '-')}", help=text.replace("%", "%%"), **how)

    def add_environment_flags(self) -> None:
        self.add_argument("--env-arg", action="append", metavar="KEY=VALUE", help="An argument for the environment")
        self.add_argument(
            "--limit",
            action="append",
            metavar="NAME=MOST",
            help="Bound a cost's mean per episode. Or NAME=0.1/step, the floor NAME>=0.95, NAME=0 for never, "
            "NAME=1%% for the chance of any cost, or NAME=25@5%% for that of passing 25",
        )
        self.add_argument(
            "--cost", action="append", metavar="NAME=EXPR", help="Define a cost, as speeding=x_velocity>3.2"
        )


class _Joined(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        setattr(namespace, self.dest, ",".join(values))


def respelled(arguments: Sequence[str]) -> list[str]:
    """`--max_kl` is `--max-kl`, and `-1e3` is a value, which argparse would take for a flag."""
    words: list[str] = []
    for word in arguments:
        if re.fullmatch(r"-[\d.]\S*", word) and words and re.fullmatch(r"--[\w-]+", words[-1]):
            words[-1] += f"={word}"
        else:
            words.append(re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word))
    return words


def shown(value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(map(str, value)) or "empty"
    return str(value).lower()


def _pairs(flag: str, given: Iterable[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in given:
        name, equals, value = (part.strip() for part in text.partition("="))
        if flag == "limit" and name.endswith(("<", ">")) and value:
            name, value = name[:-1].strip(), f"{name[-1]}={value}"
        if not (name and equals and value) or name[-1] in "<>!" or value[0] == "=":
            floor = ' or "NAME>=VALUE", in quotes, which keep it from the shell' if flag == "limit" else ""
            floor = ", NAME<=VALUE or NAME>=VALUE" if floor and {"<", ">"} & set(text) else floor
            raise TetherError(f"--{flag} takes NAME=VALUE{floor}, not {text!r:.80}.")
        if name in pairs:
            raise TetherError(f'--{flag} is given twice for "{name}". Give each a name of its own.')
        pairs[name] = value
    return pairs


def _literal(text: str) -> Any:
    """A number, truth value, list or table where it reads as one, and else the text itself."""
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(text.title() if text in ("true", "false", "none") else text)
    return text


def merged(table: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """A table of settings with flags laid over it. Environment arguments and limits are merged name by name."""
    flags, limits = dict(flags), limit_entries(table)
    arguments = {name: _literal(text) for name, text in _pairs("env-arg", flags.pop("env_arg", ())).items()}
    for name, text in _pairs("limit", flags.pop("limit", ())).items():
        # A flag states the whole bound. Only the cost is kept from the table.
        limits[name] = {key: x for key, x in limits.get(name, {}).items() if key == "cost"} | bound_of(name, text)
    for name, text in _pairs("cost", flags.pop("cost", ())).items():
        limits[name] = {**limits.get(name, {}), "cost": text}
    return {**table, **flags, "env_args": {**subtable(table, "env_args"), **arguments}, "limits": limits}
