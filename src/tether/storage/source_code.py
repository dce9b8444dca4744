"""Finds and hashes the top-level definitions in the user's Python files that a simulator depends on.

The files are parsed, and never run. A hash does not depend on comments, docstrings or layout, and definitions that the
simulator never names are left out. So an edit that cannot change the simulator does not count as a change.
"""

import ast
import copy
import functools
import importlib.util
import symtable
import sys
import types
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, NamedTuple

from tether.storage.identity import hashed

# What `definitions_in` raises for a file that cannot be read or parsed.
UNREADABLE_ERRORS = (OSError, SyntaxError, ValueError, RecursionError)
# The name for a module's statements that define no name, such as a call of `gym.register`. Messages show it.
_IMPORT_TIME_CODE = "the code that runs on import"
# This is added to a name that is defined under `if __name__ == "__main__"`.
_MAIN_SUFFIX = " under __main__"
_EVERY_NAME = "*"
_DEFINITION_NODES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)

# For each top-level name of a module, the statements that bind or change it.
Definitions = dict[str, list[ast.stmt]]


class _Reference(NamedTuple):
    module: str
    name: str  # a top-level name in that module


class _ParsedModule(NamedTuple):
    name: str
    file: Path
    definitions: Definitions


# The definitions in one file.


def definitions_in(file: Path) -> Definitions:
    source = file.read_bytes()
    # Parsing alone accepts some code that Python refuses, such as a `nonlocal` with nothing to refer to.
    symtable.symtable(importlib.util.decode_source(source), file.name, "exec")
    tree = ast.parse(source)
    _remove_docstrings(tree)

    definitions: Definitions = defaultdict(list)
    for statement in _split_imports(tree.body):
        names = set(_names_changed_by(statement))
        if not names or isinstance(statement, ast.Expr):
            names.add(_IMPORT_TIME_CODE)
        # A script may define its simulator under `if __name__ == "__main__"`, but no other module sees those names.
        if isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test):
            names = {name + _MAIN_SUFFIX for name in names}
        for name in names:
            definitions[name].append(statement)

    # A call such as `GAINS.update(...)` may change `GAINS`, but `tether.train(...)` does not change the module.
    for name, statements in definitions.items():
        is_module = any(isinstance(statement, ast.Import) for statement in statements)
        if is_module:
            definitions[name] = [statement for statement in statements if not isinstance(statement, ast.Expr)]
    return dict(definitions)


def _remove_docstrings(tree: ast.Module) -> None:
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, *_DEFINITION_NODES)) and ast.get_docstring(node) is not None:
            del node.body[0]
            if not node.body and not isinstance(node, ast.Module):
                node.body.append(ast.Pass())


def _split_imports(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Give each imported name its own statement, so that importing one more name changes no other name's hash."""
    for statement in statements:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            for alias in statement.names:
                single_import = copy.copy(statement)
                single_import.names = [alias]
                yield single_import
        else:
            yield statement


def _names_changed_by(node: ast.AST) -> Iterator[str]:
    """Yield the names that a statement defines, imports, assigns to or calls a method of."""
    is_assigned = isinstance(getattr(node, "ctx", None), ast.Store)
    if isinstance(node, _DEFINITION_NODES):
        yield node.name
    elif isinstance(node, ast.alias):
        if node.name == _EVERY_NAME:
            yield _IMPORT_TIME_CODE
        else:
            yield node.asname or node.name.partition(".")[0]
    elif is_assigned and not isinstance(node, ast.Tuple | ast.List):
        yield from _root_name(node)
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and isinstance(node.value.func, ast.Attribute):
        yield from _root_name(node.value.func)
    else:
        for child in ast.iter_child_nodes(node):
            yield from _names_changed_by(child)


def _root_name(node: ast.AST) -> Iterator[str]:
    """Yield the `a` of `a.b[0]`. Yield nothing if the expression does not start with a name."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Starred):
        node = node.value
    if isinstance(node, ast.Name):
        yield node.id


# Hashing a definition.


def digest(statements: list[ast.stmt], *, with_strings: bool = True) -> str:
    """Hash the statements. Without their strings, the hash cannot be used to guess a password that they hold."""
    if not with_strings:
        statements = copy.deepcopy(statements)
        for node in _string_nodes(statements):
            node.value = ""
    source = "\n".join(ast.unparse(statement) for statement in statements)
    return hashed(source.encode(errors="backslashreplace"))


def string_constants(statements: Iterable[ast.stmt]) -> list[str]:
    """Return the strings that are written in the statements. Byte strings are decoded."""
    values = [node.value for node in _string_nodes(statements)]
    return [value.decode(errors="replace") if isinstance(value, bytes) else str(value) for value in values]


def _string_nodes(statements: Iterable[ast.stmt]) -> list[ast.Constant]:
    nodes = [node for statement in statements for node in ast.walk(statement)]
    return [node for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str | bytes)]


# Following references from one definition to the next.


def used_by(objects: Iterable[Any], modules: Collection[str] = ()) -> dict[Path, Definitions]:
    """Return the user's definitions that the `objects` use, directly or not, and the code that the `modules` run."""
    parse_module = functools.cache(_parse_users_module)
    pending = [reference for value in objects for reference in _references_to(value)]
    pending += [_Reference(module, _IMPORT_TIME_CODE) for module in modules]
    visited: set[_Reference] = set()
    used: dict[Path, Definitions] = {}
    while pending:
        reference = pending.pop()
        if reference in visited:
            continue
        visited.add(reference)
        module = parse_module(reference.module)
        if module is None:
            continue
        if reference.name == _EVERY_NAME:
            importable_names = [name for name in module.definitions if not name.endswith(_MAIN_SUFFIX)]
            pending += [_Reference(module.name, name) for name in importable_names]
            continue

        definitions = _look_up(reference.name, module)
        if definitions:
            used.setdefault(module.file, {}).update(definitions)
        pending += _dependencies(reference.name, definitions, module)
    return used


def _look_up(name: str, module: _ParsedModule) -> Definitions:
    """Return the definitions of one name. The running script may also define it under its test of `__name__`."""
    keys = [name, name + _MAIN_SUFFIX] if module.name == "__main__" else [name]
    definitions = {}
    for key in keys:
        statements = module.definitions.get(key, [])
        # The import-time code is recorded even if there is none, so that adding some shows as a change.
        if statements or key == _IMPORT_TIME_CODE:
            definitions[key] = statements
    return definitions


def _dependencies(name: str, definitions: Definitions, module: _ParsedModule) -> Iterator[_Reference]:
    """Yield what must be followed next from the `definitions` of one name."""
    is_script = module.name == "__main__"
    # Using a module runs its import-time code. But in the running script, that code is the training itself.
    if not is_script:
        yield _Reference(module.name, _IMPORT_TIME_CODE)
    for statements in definitions.values():
        for statement in statements:
            yield from (_Reference(module.name, global_name) for global_name in _globals_read_by(statement))
            yield from _imported_by(statement, module)
    # A name that the script does not define may come from a `from ... import *`.
    if is_script and name not in module.definitions:
        for statement in module.definitions.get(_IMPORT_TIME_CODE, []):
            if isinstance(statement, ast.ImportFrom):
                yield from _imported_by(statement, module)


def _references_to(value: Any) -> Iterator[_Reference]:
    """Yield the top-level names under which a function, a class or an object's class is defined."""
    if isinstance(value, functools.partial):
        for part in (value.func, *value.args, *value.keywords.values()):
            yield from _references_to(part)
    elif isinstance(value, types.MethodType):
        yield from _references_to(value.__self__)
    elif isinstance(value, types.FunctionType):
        yield _Reference(value.__module__, _top_level_name(value))
        # A lambda has no definition to look up, so the names that its code uses are followed too.
        for name in value.__code__.co_names:
            yield _Reference(value.__module__, name)
    else:
        value_class = value if isinstance(value, type) else type(value)
        for base in value_class.__mro__:
            yield _Reference(base.__module__, _top_level_name(base))


def _top_level_name(function_or_class: Any) -> str:
    return function_or_class.__qualname__.partition(".")[0]


def _globals_read_by(statement: ast.stmt) -> Iterator[str]:
    scopes = [symtable.symtable(ast.unparse(statement), "<source>", "exec")]
    while scopes:
        scope = scopes.pop()
        scopes += scope.get_children()
        for symbol in scope.get_symbols():
            # A class body may read a global and bind the same name, as in `LIMIT = LIMIT`.
            if symbol.is_referenced() and (symbol.is_global() or isinstance(scope, symtable.Class)):
                yield symbol.get_name()


def _imported_by(statement: ast.stmt, module: _ParsedModule) -> Iterator[_Reference]:
    package = module.name if module.file.name == "__init__.py" else module.name.rpartition(".")[0]
    package_depth = len(package.split(".")) if package else 0
    for node in ast.walk(statement):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield _Reference(alias.name, _EVERY_NAME)
                yield _Reference(alias.name.partition(".")[0], _EVERY_NAME)
        elif isinstance(node, ast.ImportFrom) and node.level <= package_depth:
            imported_module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                # The name is either a definition in that module, or a module in that package.
                yield _Reference(imported_module, alias.name)
                yield _Reference(f"{imported_module}.{alias.name}", _EVERY_NAME)


# Finding a module's file.


def _parse_users_module(name: str) -> _ParsedModule | None:
    """Return None for a library's module, and for a module without readable source, such as a notebook."""
    origin = _find_module_file(name)
    if not origin or not origin.endswith(".py"):
        return None
    file = Path(origin).resolve()
    if _is_library_file(file):
        return None
    try:
        return _ParsedModule(name=name, file=file, definitions=definitions_in(file))
    except UNREADABLE_ERRORS:
        return None


def _find_module_file(name: str) -> str | None:
    if name in sys.modules:
        return getattr(sys.modules[name], "__file__", None)
    # A module that only the simulator's `step` imports may not be loaded yet. Search for it without importing it.
    top_package, *submodules = str(name).split(".")
    spec = getattr(sys.modules.get(top_package), "__spec__", None) or PathFinder.find_spec(top_package)
    for submodule in submodules:
        if spec is None:
            break
        spec = PathFinder.find_spec(submodule, list(spec.submodule_search_locations or ()))
    return spec.origin if spec else None


def _is_library_file(file: Path) -> bool:
    standard_library = Path(ast.__file__).resolve().parent
    tether_package = Path(__file__).resolve().parents[1]
    is_installed = "site-packages" in file.parts or "dist-packages" in file.parts
    return is_installed or file.is_relative_to(standard_library) or file.is_relative_to(tether_package)
