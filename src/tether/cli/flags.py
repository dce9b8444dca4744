"""Makes flags from declared settings, and reads those that take NAME=VALUE."""

import argparse
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NoReturn, get_origin

from tether import settings
from tether.cli.env_args import argument
from tether.cli.words import Switch, ends_with_environment, respelled, why_too_many
from tether.errors import TetherError, did_you_mean
from tether.limits.notation import bound_of, restated, with_worst_cases
from tether.parsing import unquoted
from tether.runs.terminal import lines_of, print_output
from tether.storage.config import limit_entries, subtable

_ELSEWHERE = {
    "--resume": "To carry on a run: tether resume RUN",
    "--json": "eval and compare have it, and a run's summary.json holds its result",
    "--video": "To film a policy: tether eval RUN --video FILE.mp4",
    "--onnx": "To export a policy: tether export RUN --onnx FILE",
}


class Parser(argparse.ArgumentParser):
    """Leaves out of its result every flag that was not given."""

    def __init__(self, command: str, description: str, *, add_help: bool = True) -> None:
        super().__init__(
            f"tether {command}",
            description=description,
            add_help=add_help,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
            formatter_class=_Formatter,
        )

    def error(self, message: str) -> NoReturn:
        raise TetherError(f"{message.removesuffix('.')}{'.' * (message[-1] != '?')} See {self.prog} --help.")

    def print_help(self, file: Any = None) -> None:
        # Newer Pythons colour the help, and an escape would be spelled out.
        print_output(*lines_of(re.sub(r"\x1b\[[\d;]*m", "", self.format_help()).rstrip()))

    def add_subject(self, name: str, text: str, *, several: bool = False, required: bool = True) -> None:
        """What the command works on. It may stand anywhere, or follow a flag of its name."""
        self._subject, self._several, self._missing = (
            name,
            several,
            f"{name.upper()} is missing ({text[0].lower()}{text[1:]})" * required,
        )
        self.add_argument(name, nargs="*" if several else "?", metavar=name.upper(), help=text)
        self.add_argument(f"--{name}", dest="flagged", action="append", help=argparse.SUPPRESS)

    def add_switch(self, flag: str, text: str) -> None:
        self.add_argument(flag, action=Switch, help=text)

    def known(self, arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
        """The flags that it has, and the other words."""
        given, rest = self.parse_known_args(respelled(arguments, self._option_string_actions))
        return vars(given), rest

    def read(self, arguments: Sequence[str], explain: Callable[[str], None] = lambda name: None) -> dict[str, Any]:
        """`explain` may raise a better error for a setting that this command has no flag for."""
        flags, rest = self.known(arguments)
        for flag in (word.partition("=")[0] for word in rest if re.match(r"[-–—]+[A-Za-z]", word)):
            if flag in _ELSEWHERE:
                self.error(f"unknown argument {flag}. {_ELSEWHERE[flag]}")
            explain(flag.lstrip("-–—").replace("-", "_"))
            self.error(f"unknown argument {flag}.{did_you_mean(flag, self._option_string_actions)}")
        first = flags.pop(self._subject, [])
        subjects = [*flags.pop("flagged", []), *(first if isinstance(first, list) else [first])]
        subjects += [word for word in rest if word != "--"]
        for name in [action.dest for action in self._actions if isinstance(action, _Listed) and action.dest in flags]:
            # A list takes every word up to the next flag, the environment's name among them.
            if not subjects and ends_with_environment(flags[name]):
                subjects.append(flags[name].pop())
            flags[name] = " ".join(flags[name])
        if len(subjects) > 1 and not self._several:
            self.error(why_too_many(self._subject, subjects, arguments, self._option_string_actions))
        if not subjects and self._missing:
            self.error(self._missing)
        return flags | ({self._subject: subjects if self._several else subjects[0]} if subjects else {})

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
            names = [f"--{name.replace('_', '-')}"]
            if field.kind is bool:
                how = {"action": Switch, "const": field.optional}
                names.append(f"--no-{names[0][2:]}")
            elif get_origin(field.kind) is tuple:
                how |= {"nargs": "*", "action": _Listed}
            text = field.setting.help + (f" ({'; '.join(notes)})" if notes else "")
            group.add_argument(*names, help=text.replace("%", "%%"), **how)

    def add_environment_flags(self) -> None:
        self.add_argument("--env-arg", action="append", metavar="KEY=VALUE", help="An argument for the environment")
        self.add_argument(
            "--limit",
            action="append",
            metavar="NAME=MOST",
            help="Bound a cost's mean per episode. Or NAME=0.1/step, the floor NAME>=0.95, NAME=0 for never, "
            "NAME=1%% for the chance of any cost, NAME=25@5%% for that of passing 25, NAME=3.5/peak for an "
            "episode's worst step, or NAME>=20/final for its last",
        )
        self.add_worst_case_flag()
        self.add_argument(
            "--cost", action="append", metavar="NAME=EXPR", help="Define a cost, as speeding=x_velocity>3.2"
        )

    def add_worst_case_flag(self) -> None:
        self.add_argument(
            "--worst-case",
            action="append",
            metavar="NAME=VALUE",
            help="The worst that any episode can cost, or under a limit per step any step. A mean needs it to be `met`",
        )


class _Listed(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        setattr(namespace, self.dest, list(values))


class _Formatter(argparse.HelpFormatter):
    """Shows the usual way to type a switch and a subject, though others are taken."""

    def _format_args(self, action: argparse.Action, default_metavar: str) -> str:
        if not action.option_strings:
            return f"{action.metavar}{' ...' * (action.nargs == '*')}"
        return "" if isinstance(action, Switch) else super()._format_args(action, default_metavar)

    def _format_action_invocation(self, action: argparse.Action) -> str:
        return super()._format_action_invocation(action).replace(" ,", ",").rstrip()

    def _format_usage(self, *arguments: Any, **named: Any) -> str:
        return super()._format_usage(*arguments, **named).replace(" ]", "]")


def shown(value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(map(str, value)) or "empty"
    return str(value).lower()


def pairs(flag: str, given: Iterable[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for text in given:
        name, equals, value = (part.strip() for part in unquoted(text).partition("="))
        if flag == "limit" and name.endswith(("<", ">")) and value:
            name, value = name[:-1].strip(), f"{name[-1]}={value}"
        if not (name and equals and value) or name[-1] in "<>!" or value[0] == "=":
            floor = ' or "NAME>=VALUE", in quotes, which keep it from the shell' if flag == "limit" else ""
            floor = ", NAME<=VALUE or NAME>=VALUE" if floor and {"<", ">"} & set(text) else floor
            raise TetherError(f"--{flag} takes NAME=VALUE{floor}, not {text!r:.80}.")
        if name in found:
            raise TetherError(f'--{flag} is given twice for "{name}". Give each a name of its own.')
        found[name] = value
    return found


def merged(table: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """A table of settings with flags laid over it. Environment arguments and limits are merged name by name."""
    flags, limits = dict(flags), limit_entries(table)
    env, given = flags.get("env", table.get("env")), pairs("env-arg", flags.pop("env_arg", ()))
    arguments = {name: argument(name, text, env) for name, text in given.items()}
    for name, text in pairs("limit", flags.pop("limit", ())).items():
        limits[name] = restated(limits.get(name, {}), bound_of(name, text))
    limits = with_worst_cases(limits, pairs("worst-case", flags.pop("worst_case", ())))
    for name, text in pairs("cost", flags.pop("cost", ())).items():
        limits[name] = {**limits.get(name, {}), "cost": unquoted(text)}
    return {**table, **flags, "env_args": {**subtable(table, "env_args"), **arguments}, "limits": limits}
