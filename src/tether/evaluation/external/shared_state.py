"""Reads a controller's code, without running it, to tell whether its deep copies could share any state with it.

A deep copy has attributes of its own. It shares all functions, classes and modules, and whatever those hold.
The code of installed libraries is trusted to keep a controller's state in the controller's own objects.
"""

import dis
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from tether.envs.object_graph import is_from_library, reachable_objects

_SHARED_TYPES = (types.FunctionType, type, types.ModuleType)
_CONSTANT_TYPES = (types.NoneType, int, float, str, bytes, range, np.generic, np.ufunc, type(np.clip))
_SPECIAL_METHODS = ("__new__", "__init__", "__post_init__", "__call__", "__getattr__", "__setattr__")


def could_share_state(controller: Any) -> bool:
    """False only if the user's code names nothing outside the controller but constants, and assigns to none of them."""
    # A library's function may wrap one of the user's. The user's own functions are read below.
    held = reachable_objects(controller, lambda value: type(value) is not types.FunctionType or is_from_library(value))
    shared = _shared_values([value if isinstance(value, _SHARED_TYPES) else type(value) for _, value in held])
    if any(map(_could_hold_state, shared)):
        return True

    # An assignment to `x.count` may be one to a class's own `count`.
    class_attributes = {name for value in shared if isinstance(value, type) for name in _class_attributes_of(value)}
    functions = [value for value in shared if isinstance(value, types.FunctionType)]
    return any(class_attributes & _names_in(function, "STORE_ATTR") for function in functions)


def _shared_values(roots: list[Any]) -> list[Any]:
    """Everything that these functions, classes and modules lead to, apart from constants."""
    pending = list(roots)
    found = {}
    while pending:
        value = pending.pop()
        if id(value) not in found and not _is_constant(value):
            found[id(value)] = value
            pending += _values_named_by(value)
    return list(found.values())


def _values_named_by(value: Any) -> list[Any]:
    if isinstance(value, tuple | frozenset):
        return list(value)
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, type):
        special_methods = [vars(value).get(name) for name in _SPECIAL_METHODS]
        return [*value.__bases__, *_members_of(value).values(), *special_methods]
    if isinstance(value, types.FunctionType):
        global_values = [value.__globals__.get(name) for name in _names_in(value, "LOAD_GLOBAL")]
        enclosed_values = [cell.cell_contents for cell in value.__closure__ or ()]
        return [*global_values, *enclosed_values, value.__defaults__, *(value.__kwdefaults__ or {}).values()]
    return []


def _could_hold_state(value: Any) -> bool:
    """Whether a shared value could itself change. The values that it names are judged separately."""
    if isinstance(value, types.FunctionType):
        has_attributes = bool(vars(value).keys() - {"__wrapped__"})
        return has_attributes or any(_assigns_outside(each, value) for each in _instructions_of(value.__code__))
    return not isinstance(value, tuple | frozenset | staticmethod | classmethod | property | type)


def _members_of(cls: type) -> dict[str, Any]:
    return {name: member for name, member in vars(cls).items() if not name.startswith(("__", "_abc_"))}


def _class_attributes_of(cls: type) -> set[str]:
    """A dataclass's fields are left out, because every instance has its own."""
    return _members_of(cls).keys() - getattr(cls, "__dataclass_fields__", {}).keys()


def _names_in(function: types.FunctionType, operation: str) -> set[str]:
    return {each.argval for each in _instructions_of(function.__code__) if each.opname == operation}


def _is_constant(value: Any) -> bool:
    if isinstance(value, types.BuiltinFunctionType):
        # This may be a bound method, such as a list's `append`.
        return isinstance(value.__self__, types.ModuleType | types.NoneType)
    return isinstance(value, _CONSTANT_TYPES) or (isinstance(value, _SHARED_TYPES) and is_from_library(value))


def _instructions_of(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions_of(constant)


def _assigns_outside(instruction: dis.Instruction, function: types.FunctionType) -> bool:
    """Whether it assigns to a name that is declared `global` or `nonlocal`, or imports a module that might hold one."""
    is_nonlocal = instruction.opname == "STORE_DEREF" and instruction.argval in function.__code__.co_freevars
    return is_nonlocal or instruction.opname in ("STORE_GLOBAL", "IMPORT_NAME")
