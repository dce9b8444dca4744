"""What an environment's signature says of its arguments."""

import inspect
import re
import warnings
from collections.abc import Mapping
from typing import Any

from gymnasium.envs.registration import load_env_creator

from tether.envs.source import Source
from tether.errors import TetherError
from tether.parsing import NOTHING, TRUTHS

_KINDS = {"bool": bool, "int": int, "float": float, "str": str, "tuple": tuple, "list": tuple, "sequence": tuple}


def kind_of(env: Any, name: str) -> type | None:
    """By the argument's annotation, or else by its default. Any sequence is `tuple`. This imports the environment."""
    try:
        source = Source.of(env)
        maker: Any = source.spec.entry_point if source.spec else env if callable(env) else source.named_factory()
        parameter = inspect.signature(load_env_creator(maker) if isinstance(maker, str) else maker).parameters.get(name)
    except Exception:
        # If that is a fault, making the environment will meet it too, and name it.
        return None
    note = re.sub(r"<class '|'>|\w+\.|optional\[|\| none", "", str(parameter and parameter.annotation).lower())
    if "|" not in note and (kind := _KINDS.get(note.partition("[")[0].strip(" ]"))):
        return kind
    default = (source.spec.kwargs if source.spec else {}).get(name, parameter and parameter.default)
    return _KINDS.get(type(default).__name__)


def check_words(env: Any, arguments: Mapping[str, Any]) -> None:
    """To Python, the text "false" is true."""
    for name, value in arguments.items():
        if not isinstance(value, str) or (TRUTHS.get(value.lower(), True) and value.lower() not in NOTHING):
            continue
        kind, words = kind_of(env, name), f"{name} in env_args is the text {value!r}, which Python counts as true."
        if kind is bool:
            raise TetherError(f"{words} Write False without quotes, or in a settings file false.")
        if kind is not str and value.lower() in ("false", *NOTHING):
            meant = value.title().replace("Null", "None")
            warnings.warn(f"{words} If {meant} was meant, give that, as with --env-arg {name}={meant}.", stacklevel=1)
