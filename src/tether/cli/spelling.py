"""Puts a command's words into the one form that its parser takes, or says why they have none."""

import argparse
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tether.algorithms.catalogue import ALGORITHMS
from tether.parsing import NOTHING, TRUTHS, unquoted

ENV_NAME = re.compile(r".+(:[\w/.-]+|-v\d+)")
# What a word looks like that has lost its flag.
_VALUES = {
    "--algo": "|".join(ALGORITHMS),
    "--config": r".+\.toml",
    "--onnx": r".+\.onnx",
    "--out": r".+\.html",
    "--video": r".+\.(mp4|gif)",
    "--env": ENV_NAME.pattern,
}
_PAIRED = ("--env-arg", "--limit", "--cost", "--worst-case")
# Tried where a command has no flag of the name.
_OTHER_NAMES = {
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
    """A flag and its --no- form. `respelled` gives each a value, and the help shows none."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option_string: str | None = None) -> None:
        word = unquoted(value).lower()
        if word not in TRUTHS and not (word in NOTHING and self.const):
            raise argparse.ArgumentError(self, f"takes true or false, not {value!r:.60}")
        setattr(
            namespace, self.dest, None if word in NOTHING else TRUTHS[word] == (option_string == self.option_strings[0])
        )


def respelled(arguments: Sequence[str], flags: Mapping[str, argparse.Action]) -> list[str]:
    words: list[str] = []
    for word in arguments:
        word = word if os.path.exists(word) or unquoted(word) == word.strip() else unquoted(word)
        # What follows a flag is its value, which argparse would take for a flag if it were -1e3.
        if re.fullmatch(r"-[\d.]\S*", word) and words and re.fullmatch(r"--[\w-]+", words[-1]):
            words[-1] += f"={word}"
        else:
            words.append(_flag(word, flags))
    return _with_pairs(_with_switches(words, flags))


def _flag(word: str, flags: Mapping[str, argparse.Action]) -> str:
    """`--Max_KL`, `-max-kl` and `—max-kl` are `--max-kl`."""
    if not (found := re.fullmatch(r"(--|[-–—])([A-Za-z][\w-]*)(=.*)?", word, re.S)):
        return word
    name = ("--" if len(found[2]) > 1 else found[1]) + found[2].lower().replace("_", "-")
    if name not in flags:
        name = next((own for own, others in _OTHER_NAMES.items() if name in others and own in flags), name)
    return name + (f"={unquoted(found[3][1:])}" if found[3] else "") if name in flags or found[1] == "--" else word


def _with_switches(words: list[str], flags: Mapping[str, argparse.Action]) -> list[str]:
    """`--render false` is `--render=false`, and `--render` is `--render=true`."""
    result: list[str] = []
    while words:
        word, *words = words
        name, equals, value = word.partition("=")
        if isinstance(flags.get(name), Switch):
            if not equals and words and not os.path.exists(words[0]) and words[0].lower() in (*TRUTHS, *NOTHING):
                value, *words = words
            word = f"{name}={value or 'true'}"
        result.append(word)
    return result


def _with_pairs(words: list[str]) -> list[str]:
    """`--limit a = 1 b=2` is `--limit=a=1 --limit=b=2`."""
    result: list[str] = []
    for word in words:
        flag, equals, pair = (result[-1] if result else "").partition("=")
        unfinished = re.fullmatch(r"[^=]*=", pair) and not ENV_NAME.fullmatch(word)
        if flag not in _PAIRED or word.startswith("--"):
            result.append(word)
        elif not equals:
            result[-1] += f"={word}"
        elif re.match(r"[<>]?=", word) if "=" not in pair else unfinished:
            result[-1] += word
        elif re.match(r"[\w.-]+[<>]?=", word) and not os.path.exists(word.partition(":")[0]):
            result[-1:] = [result[-1].removesuffix(","), f"{flag}={word}"]
        else:
            result.append(word)
    return result


def ends_with_environment(items: Sequence[str]) -> bool:
    named = items and ENV_NAME.fullmatch(items[-1])
    return bool(named or (len(items) > 1 and items[0][:1].isdigit() and items[-1][:1].isalpha()))


def why_too_many(name: str, subjects: list[str], arguments: Sequence[str], flags: Mapping[str, argparse.Action]) -> str:
    """Several words stand where the command takes one. Most likely one has lost its flag, or been cut in two."""
    for word in subjects:
        key, equals, value = word.partition("=")
        if equals and (flag := _flag(f"--{key}", flags)) in flags:
            return f"{word} needs its flag. Write {flag} {value}"
        for flag, pattern in _VALUES.items():
            if flag in flags and flag != f"--{name}" and re.fullmatch(pattern, word, re.I):
                return f"{word} needs its flag. Write {flag} {word}"
    words = respelled(arguments, flags)
    strays = [word for word in subjects if not (ENV_NAME.fullmatch(word) or os.path.exists(word))]
    for before, last, word in zip(["", *words], words, words[1:], strict=False):
        flag, _, value = last.partition("=") if last.startswith("--") else (before, "", last)
        if word in strays and flag in flags and value:
            if isinstance(flags[flag], Switch):
                return f"{flag} takes true, false or nothing, not {word}"
            form = "NAME=VALUE" if flag in _PAIRED else "one value"
            return f"{flag} takes {form}, but {value} is followed by {word}. Write it without spaces, or in quotes"
    return f"it takes one {name.upper()}, but was given {' and '.join(subjects)}. Put a name with spaces in quotes"
