"""Calls a controller's function with the values that its parameters ask for by their names."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from inspect import Parameter
from typing import Any

from tether.errors import TetherError, did_you_mean

# A parameter with one of these names stands for something that changes from step to step, whatever its default.
_TIME_NAMES = {"t", "time", "step", "timestep", "time_step", "step_count", "elapsed"}
_OUTCOME_NAMES = {"reward", "last_reward", "prev_reward", "previous_reward", "done", "terminated", "truncated"}
_ACTION_NAMES = {"last_action", "prev_action", "previous_action"}
_CHANGING_NAMES = _TIME_NAMES | _OUTCOME_NAMES | _ACTION_NAMES
# If a parameter with one of these names is left true, a learned controller explores instead of doing its best.
_EXPLORATION_NAMES = {"explore", "exploration", "exploring", "train", "training"}
# For a parameter with one of these names, a default of None is a proper value, and not a missing one.
_OPTIONAL_NAMES = {"sample", "options", "rng", "seed", "device"}
# A parameter of `reset` asks for the observation if its name has one of these words.
_OBSERVATION_WORDS = {"obs", "obs0", "observation"}


class KeywordRefused(Exception):
    """A function with `**kwargs` turned out not to take a keyword. It will not be given that keyword again."""


class UserFunction:
    """One function of a controller, and which value (such as "observation" or "info") goes to each parameter.

    Args:
        function: The user's function.
        title: What an error message calls the function.
        offered: The names of the values that Tether can give.
        observation_first: Whether the first parameter is the observation, whatever its name.
        keywords: The keywords to try, if the function takes `**kwargs`.

    Attributes:
        placeholders: The parameters that are left at a default which the user is unlikely to have meant.

    Raises:
        TetherError: The function has a parameter that Tether cannot fill, and that has no default.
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
        self._positional: list[str] = []  # the name of the value for each position
        self._by_keyword: dict[str, str] = {}  # the name of the value for each parameter
        self.placeholders: list[Parameter] = []

        all_parameters = _parameters_of(function)
        already_bound = function.keywords if isinstance(function, functools.partial) else {}
        parameters = [parameter for parameter in all_parameters if parameter.name not in already_bound]
        if observation_first:
            if parameters and parameters[0].kind is Parameter.KEYWORD_ONLY:
                self._by_keyword[parameters[0].name] = "observation"
            else:
                self._positional.append("observation")
            parameters = parameters[1:]
        for parameter in parameters:
            if parameter.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
                self._match(parameter, title, offered, observation_first)

        self._extra_keywords: list[str] = []  # those that go into `**kwargs`
        if any(parameter.kind is Parameter.VAR_KEYWORD for parameter in all_parameters):
            self._extra_keywords = [
                name for name in keywords if name not in already_bound and not self.has_parameter_for(_value_name(name))
            ]

    def _match(self, parameter: Parameter, title: str, offered: Collection[str], observation_first: bool) -> None:
        """Decide which value a parameter is given, if any."""
        value_name = _value_name(parameter.name)
        if not observation_first and _OBSERVATION_WORDS & _words_in(value_name):
            value_name = "observation"

        if value_name in offered and parameter.kind is Parameter.POSITIONAL_ONLY:
            self._positional.append(value_name)
        elif value_name in offered:
            self._by_keyword[parameter.name] = value_name
        elif parameter.default is Parameter.empty:
            raise TetherError(
                f"{title} takes {parameter.name!r}, which Tether cannot give.{did_you_mean(parameter.name, offered)} "
                f"By name, it gives: {', '.join(offered)}. Read the value from one of those, or bind it with "
                "functools.partial."
            )
        elif _is_placeholder(parameter):
            self.placeholders.append(parameter)

    def has_parameter_for(self, value_name: str) -> bool:
        return value_name in self._positional or value_name in self._by_keyword.values()

    def receives(self, value_name: str) -> bool:
        """Whether the function is given that value, in a parameter of its own or among its `**kwargs`."""
        return self.has_parameter_for(value_name) or value_name in map(_value_name, self._extra_keywords)

    def __call__(self, values: Mapping[str, Any]) -> Any:
        """Call the function. A parameter that is passed by keyword keeps its default if its value is missing.

        Raises:
            KeywordRefused: The call can be made again, and will then leave out the keyword that was refused.
        """
        by_keyword = self._by_keyword | {name: _value_name(name) for name in self._extra_keywords}
        arguments = [values.get(value_name) for value_name in self._positional]
        keywords = {name: values[value_name] for name, value_name in by_keyword.items() if value_name in values}
        try:
            return self._function(*arguments, **keywords)
        except TypeError as error:
            # The function may have passed its `**kwargs` on to another function that takes fewer.
            message = str(error)
            refused = [
                name
                for name in self._extra_keywords
                if f"keyword argument '{name}'" in message or "takes no keyword arguments" in message
            ]
            if not refused:
                raise
            self._extra_keywords = [name for name in self._extra_keywords if name not in refused]
            raise KeywordRefused from error


def _words_in(name: str) -> set[str]:
    return set(name.lower().split("_"))


def _value_name(parameter_name: str) -> str:
    """The name under which Tether knows the value that a parameter asks for."""
    if _words_in(parameter_name) & {"info", "infos"}:
        return "info"
    if parameter_name in ("mask", "action_mask", "action_masks"):
        return "mask"
    return parameter_name


def _parameters_of(function: Callable[..., Any]) -> list[Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:
        # A compiled function need not have a signature.
        return []


def _is_placeholder(parameter: Parameter) -> bool:
    """Whether the user's own loop probably passes another value than the parameter's default."""
    if parameter.name in _EXPLORATION_NAMES:
        return parameter.default is True
    if parameter.name in _CHANGING_NAMES:
        return True
    return parameter.default is None and parameter.name not in _OPTIONAL_NAMES
