"""The argument parser that every command uses. It makes flags from declared settings, and explains mistakes."""

import argparse
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn, get_origin

from tether import settings
from tether.cli.flags import format_setting
from tether.cli.spelling import ENV_NAME, Switch, normalise_arguments
from tether.cli.stray_words import explain_stray_words
from tether.errors import TetherError, did_you_mean
from tether.runs.terminal import print_output, split_lines, without_colours

# Advice for a flag that users try on a command that lacks it.
_ADVICE_FOR_FLAG = {
    "--resume": "To continue a run: tether resume RUN",
    "--json": "eval and compare have it, and a run's summary.json holds its result",
    "--video": "To film a policy: tether eval RUN --video FILE.mp4",
    "--onnx": "To export a policy: tether export RUN --onnx FILE",
}


class Parser(argparse.ArgumentParser):
    """An argparse parser that raises `TetherError`, and whose result has only the flags that were given.

    Each command has a subject: the positional argument that it works on, such as an environment or a run.
    """

    def __init__(self, command: str, description: str = "", *, add_help: bool = True) -> None:
        super().__init__(
            f"tether {command}",
            description=description,
            add_help=add_help,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
            formatter_class=_HelpFormatter,
        )
        self.command = command
        self._list_settings: list[str] = []

    def error(self, message: str) -> NoReturn:
        if not message.endswith((".", "?")):
            message += "."
        raise TetherError(f"{message} See {self.prog} --help.")

    def print_help(self, file: Any = None) -> None:
        # Newer versions of Python colour the help, and `print_output` would show the colour codes as text.
        print_output(*split_lines(without_colours(self.format_help()).rstrip()))

    def add_subject(self, name: str, help_text: str, *, several: bool = False, required: bool = True) -> None:
        """Add the positional argument. The user may put it anywhere among the flags, or give it as `--NAME`."""
        self._subject_name = name
        self._subject_help = help_text
        self._takes_several_subjects = several
        self._requires_subject = required
        self.add_argument(name, nargs="*" if several else "?", metavar=name.upper(), help=help_text)
        self.add_argument(f"--{name}", dest="subjects_from_flag", action="append", help=argparse.SUPPRESS)

    def add_switch(self, flag: str, help_text: str) -> None:
        self.add_argument(flag, action=Switch, help=help_text)

    def add_settings(
        self, title: str, record: type, only: Collection[str] | None = None, show_defaults: bool = True
    ) -> None:
        """Add a flag for each field of `record`, a class of settings. The values stay text, which that class checks."""
        group = self.add_argument_group(title)
        for name, field in settings.fields(record).items():
            if field.python_only or (only is not None and name not in only):
                continue
            dashed_name = name.replace("_", "-")
            flag = f"--{dashed_name}"
            help_text = _setting_help(field, show_defaults)
            metavar = "N" if field.kind in (int, tuple[int, ...]) else "X"
            if field.kind is bool:
                no_flag = f"--no-{dashed_name}"
                group.add_argument(flag, no_flag, action=Switch, allows_none=field.optional, help=help_text)
            elif field.kind == settings.Pairs:
                group.add_argument(flag, action="append", metavar="A=B", help=help_text)
            elif get_origin(field.kind) is tuple:
                group.add_argument(flag, nargs="*", metavar=metavar, help=help_text)
                self._list_settings.append(name)
            else:
                group.add_argument(flag, metavar=metavar, help=help_text)

    def read_known(self, arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
        """Return the values of the flags that this parser has, by name, and the words that are left over."""
        words = normalise_arguments(arguments, self._option_string_actions)
        namespace, leftover = self.parse_known_args(words)
        return vars(namespace), leftover

    def read(self, arguments: Sequence[str], explain_unknown: Callable[[str], None] | None = None) -> dict[str, Any]:
        """Return the values of the subject and the flags, by name.

        An unknown flag is an error. `explain_unknown` is first called with its name, and may raise a better error.
        """
        values, leftover = self.read_known(arguments)
        for word in leftover:
            if re.match(r"[-–—]+[A-Za-z]", word):
                self._refuse_flag(word.partition("=")[0], explain_unknown)

        subjects = self._pop_subjects(values, leftover)
        for name in self._list_settings:
            if name in values:
                # A list takes every word up to the next flag, so it may have taken the environment's name too.
                if not subjects and _ends_with_environment(values[name]):
                    subjects.append(values[name].pop())
                values[name] = " ".join(values[name])

        if len(subjects) > 1 and not self._takes_several_subjects:
            self.error(explain_stray_words(self._subject_name, subjects, arguments, self._option_string_actions))
        if subjects:
            values[self._subject_name] = subjects if self._takes_several_subjects else subjects[0]
        elif self._requires_subject:
            description = self._subject_help[0].lower() + self._subject_help[1:]
            self.error(f"{self._subject_name.upper()} is missing ({description})")
        return values

    def _refuse_flag(self, flag: str, explain_unknown: Callable[[str], None] | None) -> NoReturn:
        if flag in _ADVICE_FOR_FLAG:
            self.error(f"unknown argument {flag}. {_ADVICE_FOR_FLAG[flag]}")
        if explain_unknown:
            explain_unknown(flag.lstrip("-–—").replace("-", "_"))
        self.error(f"unknown argument {flag}.{did_you_mean(flag, self._option_string_actions)}")

    def _pop_subjects(self, values: dict[str, Any], leftover: list[str]) -> list[str]:
        """Collect every word that stands as a subject. argparse finds only those before the next flag."""
        from_flag = values.pop("subjects_from_flag", [])
        positional = values.pop(self._subject_name, [])
        if isinstance(positional, str):
            positional = [positional]
        return [*from_flag, *positional, *(word for word in leftover if word != "--")]


def _setting_help(field: settings.Field, show_default: bool) -> str:
    notes = []
    if field.kind not in (bool, str):
        notes.append(field.allowed)
    if show_default:
        notes.append(f"default {format_setting(field.default)}")
    text = f"{field.setting.help} ({'; '.join(notes)})" if notes else field.setting.help
    # argparse treats the help as a format string.
    return text.replace("%", "%%")


def _ends_with_environment(items: Sequence[str]) -> bool:
    """Return whether the last item is an environment: it has the form of one, or it is a word after numbers."""
    if not items:
        return False
    is_word_after_numbers = len(items) > 1 and items[0][:1].isdigit() and items[-1][:1].isalpha()
    return is_word_after_numbers or bool(ENV_NAME.fullmatch(items[-1]))


class _HelpFormatter(argparse.HelpFormatter):
    """A help formatter that shows a switch without a value, and a subject without brackets.

    The last two methods remove the space that argparse leaves for a switch's value.
    """

    def _format_args(self, action: argparse.Action, default_metavar: str) -> str:
        if isinstance(action, Switch):
            return ""
        if not action.option_strings:
            return f"{action.metavar} ..." if action.nargs == "*" else str(action.metavar)
        return super()._format_args(action, default_metavar)

    def _format_action_invocation(self, action: argparse.Action) -> str:
        return super()._format_action_invocation(action).replace(" ,", ",").rstrip()

    def _format_usage(self, *args: Any, **kwargs: Any) -> str:
        return super()._format_usage(*args, **kwargs).replace(" ]", "]")
