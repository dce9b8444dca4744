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
    pending: list[Any] = [value if isinstance(value, _SHARED_TYPES) else type(value) for _, value in held]
    seen = set()
    shared_attributes: set[str] = set()
    assigned_attributes: set[str] = set()
    while pending:
        value = pending.pop()
        if id(value) in seen or _is_constant(value):
            continue
        seen.add(id(value))
        if isinstance(value, tuple | frozenset):
            pending += value
        elif isinstance(value, staticmethod | classmethod):
            pending.append(value.__func__)
        elif isinstance(value, property):
            pending += [value.fget, value.fset]
        elif isinstance(value, type):
            members = {name: member for name, member in vars(value).items() if not name.startswith(("__", "_abc_"))}
            shared_attributes |= members.keys() - getattr(value, "__dataclass_fields__", {}).keys()
            methods = [vars(value).get(name) for name in _SPECIAL_METHODS]
            pending += [*value.__bases__, *members.values(), *methods]
        elif isinstance(value, types.FunctionType):
            instructions = list(_instructions_of(value.__code__))
            if vars(value).keys() - {"__wrapped__"} or any(_assigns_outside(each, value) for each in instructions):
                return True
            assigned_attributes |= {each.argval for each in instructions if each.opname == "STORE_ATTR"}
            pending += [value.__globals__.get(each.argval) for each in instructions if each.opname == "LOAD_GLOBAL"]
            pending += [cell.cell_contents for cell in value.__closure__ or ()]
            pending += [value.__defaults__, *(value.__kwdefaults__ or {}).values()]
        else:
            return True
    # An assignment to `x.count` may be one to a class's own `count`.
    return bool(shared_attributes & assigned_attributes)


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
