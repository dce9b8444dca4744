"""Hashes the top-level definitions in the user's Python files that a simulator depends on.

Nothing here runs the code. Comments, docstrings, layout and definitions that the simulator never names play no part.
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

# Stands for the statements of a module that define no name, such as a call of `gym.register`.
UNNAMED = "the code that runs on import"
_EVERY_NAME = "*"
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)

Definitions = dict[str, list[ast.stmt]]


class _Name(NamedTuple):
    module: str
    name: str


def definitions_in(file: Path) -> Definitions:
    """The top-level statements that bind or change each name. Raises OSError, SyntaxError or ValueError."""
    source = file.read_bytes()
    # Parsing alone accepts some code that Python refuses, such as a `nonlocal` with nothing to refer to.
    symtable.symtable(importlib.util.decode_source(source), file.name, "exec")
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, (ast.Module, *_DEFINITIONS)) and ast.get_docstring(node) is not None:
            del node.body[0]
            if not node.body and not isinstance(node, ast.Module):
                node.body.append(ast.Pass())
    definitions: Definitions = defaultdict(list)
    for statement in _split_imports(tree.body):
        names = set(_bound_by(statement))
        if not names or isinstance(statement, ast.Expr):
            names.add(UNNAMED)
        # What a script does under this test may define a simulator, but no other module ever sees it.
        if isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test):
            names = {_in_script(name) for name in names}
        for name in names:
            definitions[name].append(statement)
    # A call such as `tether.train(...)` does not change what it calls, as `GAINS.update(...)` may.
    for name, statements in definitions.items():
        if any(isinstance(statement, ast.Import) for statement in statements):
            definitions[name] = [statement for statement in statements if not isinstance(statement, ast.Expr)]
    return dict(definitions)


def _in_script(name: str) -> str:
    return f"{name} under __main__"


def _split_imports(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    """One import for each name, so that importing one more changes none of the others."""
    for statement in statements:
        if isinstance(statement, _IMPORTS):
            for alias in statement.names:
                single = copy.copy(statement)
                single.names = [alias]
                yield single
        else:
            yield statement


def _bound_by(node: ast.AST) -> Iterator[str]:
    if isinstance(node, _DEFINITIONS):
        yield node.name
    elif isinstance(node, ast.alias):
        yield UNNAMED if node.name == _EVERY_NAME else node.asname or node.name.partition(".")[0]
    elif isinstance(getattr(node, "ctx", None), ast.Store) and not isinstance(node, ast.Tuple | ast.List):
        yield from _root(node)
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and isinstance(node.value.func, ast.Attribute):
        yield from _root(node.value.func)
    else:
        for child in ast.iter_child_nodes(node):
            yield from _bound_by(child)


def _root(node: ast.AST) -> list[str]:
    """The `a` of `a.b[0]`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Starred):
        node = node.value
    return [node.id] if isinstance(node, ast.Name) else []


def texts_of(statements: Iterable[ast.stmt]) -> list[str]:
    values = (constant.value for constant in _text_constants(statements))
    return [value.decode(errors="replace") if isinstance(value, bytes) else str(value) for value in values]


def _text_constants(statements: Iterable[ast.stmt]) -> list[ast.Constant]:
    nodes = (node for statement in statements for node in ast.walk(statement))
    return [node for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str | bytes)]


def digest(statements: list[ast.stmt], *, with_text: bool = True) -> str:
    """Without its text, the hash cannot be used to guess a password that the code holds."""
    if not with_text:
        statements = copy.deepcopy(statements)
        for constant in _text_constants(statements):
            constant.value = ""
    return hashed("\n".join(map(ast.unparse, statements)).encode(errors="backslashreplace"))


def used_by(objects: Iterable[Any], modules: Collection[str] = ()) -> dict[Path, Definitions]:
    """The definitions that these classes and functions name, directly or not, and what the `modules` run on import."""
    read = functools.cache(_read)
    waiting = [name for value in objects for name in _names_of(value)]
    waiting += [_Name(module, UNNAMED) for module in modules]
    visited: set[_Name] = set()
    used: dict[Path, Definitions] = {}
    while waiting:
        wanted = waiting.pop()
        if wanted in visited:
            continue
        visited.add(wanted)
        module, name = wanted
        file, definitions = read(module)
        if file is None:
            continue
        if name == _EVERY_NAME:
            waiting += [_Name(module, each) for each in definitions if not each.endswith(_in_script(""))]
            continue
        # A script's own calls are the training, and no part of the simulator.
        is_script = module == "__main__"
        if not is_script:
            waiting.append(_Name(module, UNNAMED))
        for key in (name, _in_script(name)) if is_script else (name,):
            statements = definitions.get(key, [])
            # A name without a definition is recorded too if it is UNNAMED, so that a call that is added shows.
            if statements or key == UNNAMED:
                used.setdefault(file, {})[key] = statements
            for statement in statements:
                waiting += [_Name(module, other) for other in _globals_read(statement)]
                waiting += _imported_by(statement, module, file)
        if is_script and name not in definitions:
            starred = [each for each in definitions.get(UNNAMED, []) if isinstance(each, ast.ImportFrom)]
            waiting += [other for each in starred for other in _imported_by(each, module, file)]
    return used


def _names_of(value: Any) -> Iterator[_Name]:
    if isinstance(value, functools.partial):
        for part in (value.func, *value.args, *value.keywords.values()):
            yield from _names_of(part)
    elif isinstance(value, types.MethodType):
        yield from _names_of(value.__self__)
    elif isinstance(value, types.FunctionType):
        for name in (value.__qualname__.partition(".")[0], *value.__code__.co_names):
            yield _Name(value.__module__, name)
    else:
        for base in (value if isinstance(value, type) else type(value)).__mro__:
            yield _Name(base.__module__, base.__qualname__.partition(".")[0])


def _read(module: str) -> tuple[Path | None, Definitions]:
    """Of a module of the user's own. A library's, or one without source such as a notebook's, has no file."""
    origin = _origin(module)
    if not origin or not origin.endswith(".py"):
        return None, {}
    file = Path(origin).resolve()
    if _is_installed(file):
        return None, {}
    try:
        return file, definitions_in(file)
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None, {}


def _is_installed(file: Path) -> bool:
    standard_library = Path(ast.__file__).resolve().parent
    own_package = Path(__file__).resolve().parents[1]
    in_library = "site-packages" in file.parts or "dist-packages" in file.parts
    return in_library or file.is_relative_to(standard_library) or file.is_relative_to(own_package)


def _origin(module: str) -> str | None:
    """A module that only `step` imports may not be loaded yet, so it is looked for on the import path."""
    if module in sys.modules:
        return getattr(sys.modules[module], "__file__", None)
    top, *inner = str(module).split(".")
    spec = getattr(sys.modules.get(top), "__spec__", None) or PathFinder.find_spec(top)
    for part in inner:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    return spec.origin if spec else None


def _globals_read(statement: ast.stmt) -> Iterator[str]:
    tables = [symtable.symtable(ast.unparse(statement), "<source>", "exec")]
    while tables:
        table = tables.pop()
        tables += table.get_children()
        for symbol in table.get_symbols():
            # A class body may read a global and bind the same name, as in `LIMIT = LIMIT`.
            if symbol.is_referenced() and (symbol.is_global() or isinstance(table, symtable.Class)):
                yield symbol.get_name()


def _imported_by(statement: ast.stmt, module: str, file: Path) -> Iterator[_Name]:
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(statement):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield _Name(alias.name, _EVERY_NAME)
                yield _Name(alias.name.partition(".")[0], _EVERY_NAME)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package.split(".") if package else ()):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                # The name is a definition in that module, or a module in that package.
                yield _Name(source, alias.name)
                yield _Name(f"{source}.{alias.name}", _EVERY_NAME)
