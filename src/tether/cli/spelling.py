"""Rewrites the many ways in which people type a flag into the one form that argparse accepts.

For example, `—Max_KL 0.1 --render --limits a = 1 b=2` becomes `--max-kl 0.1 --render=true --limit=a=1 --limit=b=2`.
"""

import argparse
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tether.parsing import BOOLEAN_WORDS, NONE_WORDS, unquoted

# A parser's flags, by the name that is typed, as in "--max-kl".
Flags = Mapping[str, argparse.Action]

# Matches `CartPole-v1`, `module:Id` and `file.py:Name`.
ENV_NAME = re.compile(r".+(:[\w/.-]+|-v\d+)")
# These flags take NAME=VALUE, and may be given several times.
PAIR_FLAGS = ("--env-arg", "--limit", "--cost", "--worst-case")

_FLAG = re.compile(r"(?P<dashes>--|[-–—])(?P<name>[A-Za-z][\w-]*)(=(?P<value>.*))?", re.DOTALL)
_LONG_FLAG_WITHOUT_VALUE = re.compile(r"--[\w-]+")
_NEGATIVE_NUMBER = re.compile(r"-[\d.]\S*")
# Other names that people use for a flag. An alias applies only in a command that has no flag of that name.
_ALIASES = {
    "--limit": ["--limits"],
    "--cost": ["--costs"],
    "--env-arg": ["--env-args", "--env-kwargs"],
    "--env": ["--env-id", "--environment"],
    "--algo": ["--algorithm"],
    "--steps": ["--timesteps", "--total-timesteps"],
    "--envs": ["--n-envs", "--num-envs"],
    "--learning-rate": ["--lr"],
    "--episodes": ["--eval-episodes"],
    "--out": ["--output", "-o"],
    "--onnx": ["--out", "--output", "-o"],
    "--run": ["--runs"],
}


class Switch(argparse.Action):
    """The action of a Boolean flag, which may also have a `--no-` form as its second name.

    The user may type `--render`, `--render false` or `--render=false`. `normalise_arguments` turns each into the last
    form, so this action always receives a value.
    """

    def __init__(self, *args: Any, allows_none: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._allows_none = allows_none

    def __call__(self, parser: Any, namespace: Any, value: Any, option_string: str | None = None) -> None:
        word = unquoted(value).lower()
        if word in NONE_WORDS and self._allows_none:
            setattr(namespace, self.dest, None)
        elif word in BOOLEAN_WORDS:
            is_no_form = option_string != self.option_strings[0]
            setattr(namespace, self.dest, not BOOLEAN_WORDS[word] if is_no_form else BOOLEAN_WORDS[word])
        else:
            raise argparse.ArgumentError(self, f"takes true or false, not {value!r:.60}")


def normalise_arguments(arguments: Sequence[str], flags: Flags) -> list[str]:
    words: list[str] = []
    for argument in arguments:
        word = _without_quotes(argument)
        follows_flag = words and _LONG_FLAG_WITHOUT_VALUE.fullmatch(words[-1])
        if follows_flag and _NEGATIVE_NUMBER.fullmatch(word):
            # argparse would take a separate -1e3 for another flag.
            words[-1] += f"={word}"
        else:
            words.append(normalise_flag(word, flags))
    return _join_pairs(_give_switches_values(words, flags))


def _without_quotes(word: str) -> str:
    """Remove quotes that the shell left around a word, unless a file really has that name."""
    has_quotes = unquoted(word) != word.strip()
    return unquoted(word) if has_quotes and not os.path.exists(word) else word


def normalise_flag(word: str, flags: Flags) -> str:
    """Return `--max-kl` for `--Max_KL`, `-max-kl` or `—max-kl`, and resolve aliases. Other words are unchanged."""
    match = _FLAG.fullmatch(word)
    if not match:
        return word
    dashes = "--" if len(match["name"]) > 1 else match["dashes"]
    flag = _resolve_alias(dashes + match["name"].lower().replace("_", "-"), flags)
    if flag not in flags and match["dashes"] != "--":
        # The word has a single dash and names no flag, so it may be a value.
        return word
    return flag if match["value"] is None else f"{flag}={unquoted(match['value'])}"


def _resolve_alias(name: str, flags: Flags) -> str:
    if name not in flags:
        for flag, aliases in _ALIASES.items():
            if name in aliases and flag in flags:
                return flag
    return name


def _give_switches_values(words: list[str], flags: Flags) -> list[str]:
    """Turn `--render` into `--render=true`, and `--render false` into `--render=false`."""
    result = []
    remaining = list(words)
    while remaining:
        word = remaining.pop(0)
        flag, equals_sign, value = word.partition("=")
        if isinstance(flags.get(flag), Switch):
            if not equals_sign and remaining and _is_switch_value(remaining[0]):
                value = remaining.pop(0)
            word = f"{flag}={value or 'true'}"
        result.append(word)
    return result


def _is_switch_value(word: str) -> bool:
    return word.lower() in (*BOOLEAN_WORDS, *NONE_WORDS) and not os.path.exists(word)


def _join_pairs(words: list[str]) -> list[str]:
    """Give each NAME=VALUE a flag of its own, so that `--limit a = 1 b=2` becomes `--limit=a=1 --limit=b=2`."""
    result: list[str] = []
    for word in words:
        previous = result[-1] if result else ""
        flag, equals_sign, pair_so_far = previous.partition("=")
        if flag not in PAIR_FLAGS or word.startswith("--"):
            result.append(word)
        elif not equals_sign:
            result[-1] = f"{flag}={word}"
        elif _continues_pair(pair_so_far, word):
            result[-1] = previous + word
        elif _is_new_pair(word):
            result[-1] = previous.removesuffix(",")
            result.append(f"{flag}={word}")
        else:
            result.append(word)
    return result


def _continues_pair(pair_so_far: str, word: str) -> bool:
    """Return whether `word` is the next piece of a pair that was typed with spaces, as in `a = 1` or `a >= 1`."""
    _, equals_sign, value = pair_so_far.partition("=")
    if not equals_sign:
        return word.startswith(("=", "<=", ">="))
    return not value and not ENV_NAME.fullmatch(word)


def _is_new_pair(word: str) -> bool:
    # A path may contain an equals sign too, as in `seed=1/plant.py:Plant`.
    is_path = os.path.exists(word.partition(":")[0])
    return bool(re.match(r"[\w.-]+[<>]?=", word)) and not is_path
