"""Decides, from a cost function's signature, which of a step's values to pass to it."""

import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any, NamedTuple

from tether.errors import TetherError, did_you_mean
from tether.expressions.expression import NAMED_INPUTS, POSITIONAL_INPUTS

_ALL_INPUTS = (*POSITIONAL_INPUTS, *NAMED_INPUTS)


class CostParameters(NamedTuple):
    positional: int  # how many of (obs, action, info) it takes by position
    named: tuple[str, ...]  # the inputs that it takes by keyword


def read_parameters(limit_name: str, function: Callable[..., Any]) -> CostParameters:
    """The first three parameters get (obs, action, info) by position, unless their names ask for other inputs."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:
        # Some built-in functions have no signature.
        return CostParameters(positional=len(POSITIONAL_INPUTS), named=())

    positional = _count_positional_inputs(parameters)
    passed_by_position = _positional_names(parameters)[:positional]
    available = _ALL_INPUTS[positional:]
    named = []
    for parameter in parameters:
        if parameter.name in passed_by_position or parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD):
            continue
        if parameter.name in available and not _binds_users_value(parameter):
            named.append(parameter.name)
        elif parameter.default is Parameter.empty:
            raise TetherError(
                f'the cost of limit "{limit_name}" takes {parameter.name!r}, which Tether cannot give.'
                f"{did_you_mean(parameter.name, available)} "
                f"A cost takes (obs, action, info), then any of: {', '.join(NAMED_INPUTS)}."
            )
    return CostParameters(positional=positional, named=tuple(named))


def _positional_names(parameters: list[Parameter]) -> list[str]:
    kinds = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
    return [parameter.name for parameter in parameters if parameter.kind in kinds]


def _count_positional_inputs(parameters: list[Parameter]) -> int:
    all_three = len(POSITIONAL_INPUTS)
    if any(parameter.kind in (Parameter.VAR_POSITIONAL, Parameter.POSITIONAL_ONLY) for parameter in parameters):
        return all_three
    names = _positional_names(parameters)[:all_three]
    if tuple(names) == POSITIONAL_INPUTS:
        return all_three
    if set(names) <= set(_ALL_INPUTS) or len(names) < all_three:
        # As in (next_obs, action), where each input is passed by its name.
        return 0
    # As in (o, a, next_obs), where only the names of the user's own choosing go by position.
    while names[-1] in NAMED_INPUTS:
        names.pop()
    return len(names)


def _binds_users_value(parameter: Parameter) -> bool:
    """A default such as `env=env` binds a value of the user's own, whereas `terminated=False` is a placeholder."""
    default = parameter.default
    if default is Parameter.empty or default is None:
        return False
    return not (isinstance(default, int | float) and default == 0)
