"""Calls a controller's function with the values that its parameters ask for."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from inspect import Parameter
from typing import Any

from tether.errors import TetherError, did_you_mean

# A parameter of one of these names stands for something that changes from step to step, whatever its default.
_CHANGING = {
    *("t", "time", "step", "timestep", "time_step", "step_count", "elapsed"),
    *("reward", "last_reward", "prev_reward", "previous_reward", "done", "terminated", "truncated"),
    *("last_action", "prev_action", "previous_action"),
}
# With one of these left true, a learned controller explores instead of doing its best.
_EXPLORING = {"explore", "exploration", "exploring", "train", "training"}
# None is a value of its own for these.
_MAY_BE_NONE = {"sample", "options", "rng", "seed", "device"}


class KeywordRefused(Exception):
    """A function with `**kwargs` turned out not to take a keyword. It will not be given that one again."""


def _meaning(name: str) -> str:
    """The name under which Tether knows the value that a parameter asks for."""
    words = set(name.lower().split("_"))
    if words & {"info", "infos"}:
        return "info"
    if name in ("mask", "action_mask", "action_masks"):
        return "mask"
    return name


class Call:
    """One function of a controller, with a value for each parameter that Tether can fill.

    Args:
        function: The user's.
        title: What to call it in an error.
        offered: The values that there are, by name.
        observation_first: Whether its first parameter is the observation, whatever its name.
        keywords: What to give it if it takes `**kwargs`.

    Raises:
        TetherError: It has a parameter that Tether cannot fill, and that has no default.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        title: str,
        offered: Collection[str],
        *,
        observation_first: bool,
        keywords: Collection[str] = (),
    ) -> None:
        self._function = function
        self._positional: list[str] = []
        self._named: dict[str, str] = {}
        self.placeholders: list[Parameter] = []  # those left at a default that is unlikely to be meant
        parameters = _parameters(function)
        takes_keywords = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters)
        bound = function.keywords if isinstance(function, functools.partial) else {}
        self._tried = [name for name in keywords if takes_keywords and name not in bound]
        parameters = [parameter for parameter in parameters if parameter.name not in bound]
        if observation_first and parameters and parameters[0].kind is Parameter.KEYWORD_ONLY:
            self._named[parameters.pop(0).name] = "observation"
        elif observation_first:
            self._positional.append("observation")
            parameters = parameters[1:]
        for parameter in parameters:
            if parameter.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
                self._fill(parameter, title, offered, observation_first)
        self._tried = [name for name in self._tried if not self.names(_meaning(name))]

    def _fill(self, parameter: Parameter, title: str, offered: Collection[str], observation_first: bool) -> None:
        meaning = _meaning(parameter.name)
        if not observation_first and {"obs", "obs0", "observation"} & set(meaning.lower().split("_")):
            meaning = "observation"
        if meaning in offered and parameter.kind is Parameter.POSITIONAL_ONLY:
            self._positional.append(meaning)
        elif meaning in offered:
            self._named[parameter.name] = meaning
        elif parameter.default is Parameter.empty:
            raise TetherError(
                f"{title} takes {parameter.name!r}, which Tether cannot give.{did_you_mean(parameter.name, offered)} "
                f"By name, it gives: {', '.join(offered)}. Read the value from one of those, or bind it with "
                "functools.partial."
            )
        elif _is_placeholder(parameter):
            self.placeholders.append(parameter)

    def names(self, meaning: str) -> bool:
        """Whether it has a parameter for that value."""
        return meaning in (*self._positional, *self._named.values())

    def takes(self, meaning: str) -> bool:
        """Whether it is given that value, in a parameter of its own or among its `**kwargs`."""
        return self.names(meaning) or meaning in map(_meaning, self._tried)

    def __call__(self, values: Mapping[str, Any]) -> Any:
        """A parameter whose value is missing keeps its default.

        Raises:
            KeywordRefused: The call can be made again, and is then without that keyword.
        """
        named = self._named | {name: _meaning(name) for name in self._tried}
        keywords = {name: values[meaning] for name, meaning in named.items() if meaning in values}
        try:
            return self._function(*(values.get(meaning) for meaning in self._positional), **keywords)
        except TypeError as error:
            # It may have passed its keywords on to a function that takes fewer.
            message = str(error)
            refused = [
                name
                for name in self._tried
                if f"keyword argument '{name}'" in message or "takes no keyword arguments" in message
            ]
            if not refused:
                raise
            self._tried = [name for name in self._tried if name not in refused]
            raise KeywordRefused from error


def _parameters(function: Callable[..., Any]) -> list[Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:
        # A compiled function need not have a signature.
        return []


def _is_placeholder(parameter: Parameter) -> bool:
    if parameter.name in _EXPLORING:
        return parameter.default is True
    return parameter.name in _CHANGING or (parameter.default is None and parameter.name not in _MAY_BE_NONE)
