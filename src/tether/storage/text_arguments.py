"""Keeps an environment's text arguments out of every file but the run's settings, since one may be a password."""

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
from tether.storage.files import is_number

WITHHELD = "<text>"
_DEEPEST = 150
# A longer literal is data, and is shown by its hash.
_LONGEST_LITERAL = 200
# A shorter piece of a text argument is too common to tell anything about it.
SHORTEST_PIECE = 4
_SECRET_WORDS = {"password", "passwd", "pwd", "passcode", "pin", "secret", "token", "key", "apikey"}
_WORD = re.compile(r"[^\W_]+")


def arguments_of(environment: Environment) -> dict[str, Any]:
    """All that it was made with: its spec's keywords, those of a `functools.partial`, and `env_args`."""
    source = environment.source
    spec = source.spec or spec_of(environment)
    registered = spec.kwargs if spec else {}
    bound = source.given.keywords if isinstance(source.given, functools.partial) else {}
    return {**registered, **bound, **source.arguments}


def spec_of(environment: Environment) -> EnvSpec | None:
    made = environment.made[0] if isinstance(environment.made, tuple) else environment.made
    spec = getattr(made, "spec", None)
    return spec if isinstance(spec, EnvSpec) else None


def _names_a_secret(name: Any) -> bool:
    """Whether a word of the name, as in `db_password` or `apiKey`, says that even a number is a secret."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", str(name))
    return any(word.lower() in _SECRET_WORDS for word in words)


def shown(value: Any, name: str = "") -> Any:
    """What any file may say of an argument: a number, the text of a literal made of numbers, or a mark in <>."""
    if _names_a_secret(name) and is_number(value):
        return WITHHELD
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if value is None or isinstance(value, bool) or is_number(value):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return f"<{identity.described(value)}>"
    if not _is_numeric(value, _DEEPEST):
        is_plain = isinstance(value, str | bytes | os.PathLike | list | tuple | set | dict)
        return WITHHELD if is_plain else literals.OBJECT
    stored = literals.stored(value)
    if stored == literals.OBJECT:
        return literals.OBJECT
    text = repr(literals.restored(stored))
    return text if len(text) <= _LONGEST_LITERAL else f"<numbers with the hash {identity.hashed(text.encode())}>"


def is_withheld(shown_value: Any) -> bool:
    return isinstance(shown_value, str) and shown_value.startswith("<")


def restored(shown_value: Any) -> Any:
    """The argument that `shown` gave this for, unless it is withheld."""
    return literals.restored({"python_literal": shown_value}) if isinstance(shown_value, str) else shown_value


def shown_again(described: Any, name: str) -> Any:
    """As `shown`, from a policy file of version 2, which has the `repr` of each item of an argument."""

    def value_of(item: Any) -> Any:
        if isinstance(item, list):
            return [value_of(inner) for inner in item]
        if isinstance(item, dict):
            return {key: value_of(inner) for key, inner in item.items()}
        return restored(item)

    try:
        return shown(value_of(described), name)
    except TetherError:
        return WITHHELD


def _is_numeric(value: Any, depth: int) -> bool:
    """A table's keys may be names, as in {"kp": 2}."""
    if isinstance(value, dict):
        keys = [key for key in value if not (isinstance(key, str) and key.isidentifier()) or _names_a_secret(key)]
        value = [*keys, *value.values()]
    if isinstance(value, list | tuple | set):
        return depth > 0 and all(_is_numeric(item, depth - 1) for item in value)
    return value is None or isinstance(value, numbers.Number)


def texts_in(arguments: Mapping[str, Any]) -> set[str]:
    """Each text, byte string and path among the arguments' values, at any depth."""
    visited: dict[int, Any] = {}
    texts = {text for value in arguments.values() for text in _texts(value, _DEEPEST, visited) if text}
    return texts | set(_secret_numbers(arguments))


def _secret_numbers(table: Mapping[Any, Any]) -> list[str]:
    return [str(value) for name, value in table.items() if _names_a_secret(name) and is_number(value)]


def _texts(value: Any, depth: int, visited: dict[int, Any]) -> Iterator[str]:
    if isinstance(value, str | bytes | os.PathLike):
        yield os.fsdecode(value)
        return
    if isinstance(value, numbers.Number | type | types.ModuleType) or depth == 0 or id(value) in visited:
        return
    visited[id(value)] = value
    if isinstance(value, Mapping):
        parts = [*value.values(), *(key for key in value if not str(key).isidentifier()), *_secret_numbers(value)]
    elif isinstance(value, list | tuple | set | frozenset):
        parts = list(value)
    elif isinstance(value, bytearray):
        parts = [bytes(value)]
    elif isinstance(value, np.ndarray):
        parts = value.ravel().tolist() if value.dtype.kind in "USO" else []
    elif isinstance(value, functools.partial):
        parts = [value.args, value.keywords]
    else:
        parts = list(vars(value).values()) if type(value).__dictoffset__ else []
    for part in parts:
        yield from _texts(part, depth - 1, visited)


def redacted(message: str, texts: Collection[str]) -> str:
    """A message without those texts. A simulator may quote only a part of one, such as the password in a URL."""
    spellings = {spelling for text in texts for spelling in _spellings(text)}
    secret_words = {word for spelling in spellings for word in _WORD.findall(spelling)}
    long_words = [word for word in secret_words if len(word) >= SHORTEST_PIECE]

    def hidden(found: re.Match) -> str:
        word = found[0]
        if len(word) < SHORTEST_PIECE:
            return WITHHELD if word in secret_words and not word.isdigit() else word
        overlaps = any(word in secret or secret in word for secret in long_words)
        return WITHHELD if overlaps else word

    pieces = [message]
    for spelling in sorted(spellings, key=len, reverse=True):
        whole = re.compile(rf"(?<![^\W_]){re.escape(spelling)}(?![^\W_])")
        pieces = [part for piece in pieces for part in whole.split(piece)]
    return WITHHELD.join(_WORD.sub(hidden, piece) for piece in pieces)


def _spellings(text: str) -> set[str]:
    """As it is, as Python shows it, and as a URL holds it."""
    encoded = text.encode(errors="backslashreplace")
    in_python = {repr(text)[1:-1], repr(encoded)[2:-1]}
    return {text, *in_python, urllib.parse.quote(encoded, safe=""), urllib.parse.unquote(text)}
