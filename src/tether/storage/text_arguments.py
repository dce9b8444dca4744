"""Keeps an environment's text arguments out of every file but the run's settings, because one may be a password.

`shown` gives what any other file may say about an argument. `redacted` removes the texts from an error's message.
"""

import functools
import numbers
import os
import re
import types
import urllib.parse
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec

from tether.envs.environment import Environment
from tether.errors import TetherError
from tether.storage import identity, literals
from tether.storage.validation import is_number

WITHHELD = "<text>"
# A shorter piece of a text argument is too common to reveal anything about it.
MIN_REVEALING_LENGTH = 4
# Nested arguments are searched as deep as a settings file can hold them.
_MAX_DEPTH = 150
# A longer literal is data, and is shown by its hash.
_MAX_LITERAL_LENGTH = 200
# If one of these words is in an argument's name, even a number is a secret.
_SECRET_WORDS = {"password", "passwd", "pwd", "passcode", "pin", "secret", "token", "key", "apikey"}
# A run of letters and digits.
_WORD = re.compile(r"[^\W_]+")
# One word of a name such as `db_password`, `apiKey` or `PLC_PIN`.
_WORD_OF_NAME = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


def arguments_of(environment: Environment) -> dict[str, Any]:
    """Return every argument that the environment was made with: from its spec, a `functools.partial` or `env_args`."""
    source = environment.source
    spec = source.spec or spec_of(environment)
    registered = spec.kwargs if spec else {}
    bound = source.given.keywords if isinstance(source.given, functools.partial) else {}
    return {**registered, **bound, **source.arguments}


def first_instance(environment: Environment) -> Any:
    return environment.made[0] if isinstance(environment.made, tuple) else environment.made


def spec_of(environment: Environment) -> EnvSpec | None:
    spec = getattr(first_instance(environment), "spec", None)
    return spec if isinstance(spec, EnvSpec) else None


# Showing an argument.


def shown(value: Any, name: str = "") -> Any:
    """Return what any file may say about the argument called `name`.

    A number, a bool or None is returned as it is. A short list, tuple, set or dict of those becomes the text of its
    literal, such as "(3, 4)". Anything else becomes a placeholder in angle brackets.
    """
    if _is_secret_name(name) and is_number(value):
        return WITHHELD
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if value is None or isinstance(value, bool) or is_number(value):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return f"<{identity.described(value)}>"
    if not _holds_only_numbers(value, _MAX_DEPTH):
        is_text_or_container = isinstance(value, str | bytes | os.PathLike | list | tuple | set | dict)
        return WITHHELD if is_text_or_container else literals.OBJECT

    stored = literals.to_toml(value)
    if stored == literals.OBJECT:
        return literals.OBJECT
    literal = repr(literals.from_toml(stored))
    if len(literal) > _MAX_LITERAL_LENGTH:
        return f"<numbers with the hash {identity.hashed(literal.encode())}>"
    return literal


def is_withheld(shown_value: Any) -> bool:
    """Whether a result of `shown` is a placeholder."""
    return isinstance(shown_value, str) and shown_value.startswith("<")


def restored(shown_value: Any) -> Any:
    """Invert `shown`, for a value that was not withheld."""
    return literals.parse_literal(shown_value) if isinstance(shown_value, str) else shown_value


def shown_from_version_2(stored: Any, name: str) -> Any:
    """Apply `shown` to an argument from a policy file of version 2, which stored the `repr` of each item."""

    def restore_items(item: Any) -> Any:
        if isinstance(item, list):
            return [restore_items(inner) for inner in item]
        if isinstance(item, dict):
            return {key: restore_items(inner) for key, inner in item.items()}
        return restored(item)

    try:
        return shown(restore_items(stored), name)
    except TetherError:
        return WITHHELD


def _is_secret_name(name: Any) -> bool:
    return any(word.lower() in _SECRET_WORDS for word in _WORD_OF_NAME.findall(str(name)))


def _holds_only_numbers(value: Any, depth_left: int) -> bool:
    """None counts as a number. A dict's keys may also be identifiers, as in {"kp": 2}, unless they name a secret."""
    if isinstance(value, dict):
        keys_to_check = [key for key in value if not _is_harmless_name(key)]
        value = [*keys_to_check, *value.values()]
    if isinstance(value, list | tuple | set):
        return depth_left > 0 and all(_holds_only_numbers(item, depth_left - 1) for item in value)
    return value is None or isinstance(value, numbers.Number)


def _is_harmless_name(key: Any) -> bool:
    return isinstance(key, str) and key.isidentifier() and not _is_secret_name(key)


# Removing the arguments' texts from a message.


def texts_in(arguments: Mapping[str, Any]) -> set[str]:
    """Return each string, byte string, path and secret number among the arguments' values, at any depth."""
    texts = set(_secret_numbers(arguments))
    visited: dict[int, Any] = {}
    for value in arguments.values():
        texts.update(_find_texts(value, _MAX_DEPTH, visited))
    return texts - {""}


def _secret_numbers(table: Mapping[Any, Any]) -> list[str]:
    return [str(value) for name, value in table.items() if _is_secret_name(name) and is_number(value)]


def _find_texts(value: Any, depth_left: int, visited: dict[int, Any]) -> Iterator[str]:
    if isinstance(value, str | bytes | os.PathLike):
        yield os.fsdecode(value)
        return
    if isinstance(value, numbers.Number | type | types.ModuleType) or depth_left == 0 or id(value) in visited:
        return
    visited[id(value)] = value
    for part in _parts(value):
        yield from _find_texts(part, depth_left - 1, visited)


def _parts(value: Any) -> list[Any]:
    """Return the values inside a container or an object that may hold text."""
    if isinstance(value, Mapping):
        keys_that_are_data = [key for key in value if not str(key).isidentifier()]
        return [*value.values(), *keys_that_are_data, *_secret_numbers(value)]
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if isinstance(value, bytearray):
        return [bytes(value)]
    if isinstance(value, np.ndarray):
        return value.ravel().tolist() if value.dtype.kind in "USO" else []
    if isinstance(value, functools.partial):
        return [value.args, value.keywords]
    has_attribute_dict = type(value).__dictoffset__ != 0
    return list(vars(value).values()) if has_attribute_dict else []


def redacted(message: str, texts: Collection[str]) -> str:
    """Replace the `texts` in the message with a placeholder.

    A simulator may quote only a part of a text, such as the password in a URL. So whole texts are replaced first, and
    then every word that contains a word of one of them, or is contained in one.
    """
    spellings = {spelling for text in texts for spelling in _spellings(text)}
    secret_words = {word for spelling in spellings for word in _WORD.findall(spelling)}
    long_secret_words = [word for word in secret_words if len(word) >= MIN_REVEALING_LENGTH]

    def redact_word(match: re.Match) -> str:
        word = match[0]
        if len(word) < MIN_REVEALING_LENGTH:
            is_secret = word in secret_words and not word.isdigit()
        else:
            is_secret = any(word in secret or secret in word for secret in long_secret_words)
        return WITHHELD if is_secret else word

    pieces = [message]
    for spelling in sorted(spellings, key=len, reverse=True):
        # The match must not start or end in the middle of a word.
        whole_text = re.compile(rf"(?<![^\W_]){re.escape(spelling)}(?![^\W_])")
        pieces = [part for piece in pieces for part in whole_text.split(piece)]
    return WITHHELD.join(_WORD.sub(redact_word, piece) for piece in pieces)


def _spellings(text: str) -> set[str]:
    """Return the ways in which a message may spell the text: as it is, as `repr` shows it, and as in a URL."""
    encoded = text.encode(errors="backslashreplace")
    return {
        text,
        repr(text)[1:-1],
        repr(encoded)[2:-1],
        urllib.parse.quote(encoded, safe=""),
        urllib.parse.unquote(text),
    }
