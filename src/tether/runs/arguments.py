"""Finds the type that an environment expects for an argument, and catches text that was meant as False or None."""

import inspect
import re
import warnings
from collections.abc import Mapping
from typing import Any

from gymnasium.envs.registration import load_env_creator

from tether.envs.source import Source
from tether.errors import TetherError
from tether.parsing import BOOLEAN_WORDS, NONE_WORDS

_TYPES_BY_NAME = {
    "bool": bool,
    "int": int,
    "float": float,
    "str": str,
    "tuple": tuple,
    "list": tuple,
    "sequence": tuple,
}


def expected_type(env: Any, name: str) -> type | None:
    """Return the type of an environment's argument, from its annotation or else from its default value.

    Every sequence is reported as `tuple`, and an unknown type as None. This imports the environment.
    """
    try:
        source = Source.of(env)
        parameter = inspect.signature(_constructor(env, source)).parameters.get(name)
    except Exception:
        # If the environment is really faulty, making it will fail too, and that error names the fault.
        return None
    annotated_type = _annotated_type(parameter.annotation) if parameter else None
    if annotated_type:
        return annotated_type
    registered_arguments = source.spec.kwargs if source.spec else {}
    default = registered_arguments.get(name, parameter.default if parameter else None)
    return _TYPES_BY_NAME.get(type(default).__name__)


def _constructor(env: Any, source: Source) -> Any:
    if source.spec:
        entry_point = source.spec.entry_point
        return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    return env if callable(env) else source.named_factory()


def _annotated_type(annotation: Any) -> type | None:
    """Read an annotation as text, because it may be a string. `X | None` counts as X, and other unions as unknown."""
    text = re.sub(r"<class '|'>|\w+\.|optional\[|\| none", "", str(annotation).lower())
    if "|" in text:
        return None
    outer_name = text.partition("[")[0].strip(" ]")
    return _TYPES_BY_NAME.get(outer_name)


def check_text_arguments(env: Any, arguments: Mapping[str, Any]) -> None:
    """Refuse, or warn about, an argument that is text such as "false" or "none", which Python counts as true."""
    for name, value in arguments.items():
        if not isinstance(value, str):
            continue
        word = value.lower()
        means_false = word in BOOLEAN_WORDS and not BOOLEAN_WORDS[word]
        if not means_false and word not in NONE_WORDS:
            continue
        argument_type = expected_type(env, name)
        problem = f"{name} in env_args is the text {value!r}, which Python counts as true."
        if argument_type is bool:
            raise TetherError(f"{problem} Write False without quotes, or in a settings file false.")
        if argument_type is not str and word in ("false", *NONE_WORDS):
            meant = value.title().replace("Null", "None")
            advice = f"If {meant} was meant, give that, as with --env-arg {name}={meant}."
            warnings.warn(f"{problem} {advice}", stacklevel=1)
