"""Explains why a command was given several positional arguments where it takes one.

Usually one of the words has lost its flag, as in `tether train ppo CartPole-v1`, or a space has split a value in two,
as in `--steps 100 000`.
"""

import os
import re
from collections.abc import Sequence

from tether.algorithms.catalogue import ALGORITHMS
from tether.cli.spelling import ENV_NAME, PAIR_FLAGS, Flags, Switch, normalise_arguments, normalise_flag

# The flags whose values can be recognised, each with a regular expression for its values.
_VALUE_PATTERNS = {
    "--algo": "|".join(ALGORITHMS),
    "--config": r".+\.toml",
    "--onnx": r".+\.onnx",
    "--out": r".+\.html",
    "--video": r".+\.(mp4|gif)",
    "--env": ENV_NAME.pattern,
}


def explain_stray_words(subject_name: str, positionals: list[str], arguments: Sequence[str], flags: Flags) -> str:
    """Return an error message. `subject_name` is the one positional argument that the command takes, such as "env"."""
    given = " and ".join(positionals)
    return (
        _find_missing_flag(subject_name, positionals, flags)
        or _find_split_value(positionals, arguments, flags)
        or f"it takes one {subject_name.upper()}, but was given {given}. Put a name with spaces in quotes"
    )


def _find_missing_flag(subject_name: str, positionals: list[str], flags: Flags) -> str | None:
    for word in positionals:
        key, equals_sign, value = word.partition("=")
        named_flag = normalise_flag(f"--{key}", flags)
        if equals_sign and named_flag in flags:
            return f"{word} needs its flag. Write {named_flag} {value}"
        for flag, pattern in _VALUE_PATTERNS.items():
            if flag in flags and flag != f"--{subject_name}" and re.fullmatch(pattern, word, re.IGNORECASE):
                return f"{word} needs its flag. Write {flag} {word}"
    return None


def _find_split_value(positionals: list[str], arguments: Sequence[str], flags: Flags) -> str | None:
    """Look for a word that is neither an environment nor a path, and that comes straight after a flag's value."""
    strays = [word for word in positionals if not (ENV_NAME.fullmatch(word) or os.path.exists(word))]
    words = normalise_arguments(arguments, flags)
    for index, word in enumerate(words):
        if index == 0 or word not in strays:
            continue
        previous = words[index - 1]
        if previous.startswith("--"):
            flag, _, value = previous.partition("=")
        else:
            flag = words[index - 2] if index >= 2 else ""
            value = previous
        if flag not in flags or not value:
            continue
        if isinstance(flags[flag], Switch):
            return f"{flag} takes true, false or nothing, not {word}"
        form = "NAME=VALUE" if flag in PAIR_FLAGS else "one value"
        return f"{flag} takes {form}, but {value} is followed by {word}. Write it without spaces, or in quotes"
    return None
