"""Imports a user's file or module as plain Python would, though several projects may share this process."""

import ast
import contextlib
import functools
import hashlib
import importlib
import importlib.util
import itertools
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import PathFinder, all_suffixes
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from tether.errors import TetherError, user_code_error


@contextlib.contextmanager
def command_line(argv: Sequence[str], doing: str) -> Iterator[None]:
    had, sys.argv = sys.argv, list(argv or sys.argv)
    try:
        yield
    except SystemExit as error:
        raise TetherError(
            f"{doing} ended the program, with the status {error.code!r}. If it reads a command line, give its options "
            'defaults and pass others by --env-arg, or put that part under `if __name__ == "__main__":`.'
        ) from error
    finally:
        sys.argv = had


@contextlib.contextmanager
def importing(what: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            # A worker is sent the ids that the file then registers again.
            warnings.filterwarnings("ignore", ".*Overriding environment")
            yield
    except TetherError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{what}.".startswith(f"{error.name}."):
            raise TetherError(f"there is no module named {what}. Install it, or give file.py:Class.") from None
        raise user_code_error(f"importing {what}", error) from error


def holds(folder: Path, module: str) -> bool:
    """Whether a module of this dotted name lies in a folder."""
    path = os.path.join(folder, *module.split("."))
    return any(map(os.path.isfile, [os.path.join(path, "__init__.py"), *(path + end for end in all_suffixes())]))


class Project(NamedTuple):
    """What leads the import path, as a script's folder does. A file in a package also finds those `beside` it."""

    root: str
    beside: str | None = None


@functools.cache
def project_of(file: Path, modified: float) -> Project:
    """Its root is above every package that the file is in, by their `__init__.py` or by how it imports from them.

    But a file that imports those beside it by their names alone is a script, wherever it lies.
    """
    depth, names = 0, []
    with contextlib.suppress(SyntaxError, ValueError, OSError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.level:
                depth = max(depth, node.level)
            elif isinstance(node, ast.Import | ast.ImportFrom):
                names += [f"{node.module}.{x.name}" if isinstance(node, ast.ImportFrom) else x.name for x in node.names]
    depth = max([depth, *(_depth_of_package(file, name) for name in names)])
    tops = {name.partition(".")[0] for name in names} - sys.stdlib_module_names
    if not depth and any(holds(file.parent, top) for top in tops):
        return Project(str(file.parent))
    depth = min(depth, len(file.parents) - 1)
    while depth < len(file.parents) - 1 and (file.parents[depth] / "__init__.py").is_file():
        depth += 1
    return Project(str(file.parents[depth]), str(file.parent) if depth else None)


def _depth_of_package(file: Path, imported: str) -> int:
    """How many folders up lies the package that an absolute import is from; 0 if the file is not in it."""
    top, _, rest = imported.partition(".")
    if not rest or holds(file.parent, top):
        return 0
    inside = (holds(folder, rest) or holds(folder, rest.rpartition(".")[0] or rest) for folder in file.parents)
    found = (
        n for n, (folder, has) in enumerate(zip(file.parents, inside, strict=True), 1) if has and folder.name == top
    )
    return next(found, 0)


def _folder_of(spec: Any) -> str | None:
    """The entry of the import path in which a top-level module lies."""
    with contextlib.suppress(AttributeError, TypeError, LookupError):
        places = list(spec.submodule_search_locations or ()) or [spec.origin] * spec.has_location
        return os.path.realpath(os.path.dirname(places[0]))
    return None


def _loaded_from(name: str) -> str | None:
    """A package without an `__init__.py` follows the import path, so only its modules tell where it was found."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if not spec or spec.origin:
        return _folder_of(spec)
    for key, module in list(sys.modules.items()):
        inner = getattr(module, "__spec__", None) if key.startswith(f"{name}.") else None
        if inner and inner.origin and (folder := _folder_of(inner)):
            return os.path.normpath(os.path.join(folder, *[os.pardir] * key.count(".")))
    return None


def _is_installed(folder: str | None) -> bool:
    """Such a module is shared by all the code in this process, so it is never put aside."""
    if folder is None or folder == str(Path(__file__).resolve().parents[2]):
        return True
    standard = Path(os.__file__).resolve().parent
    return Path(folder).is_relative_to(standard) or Path(folder).name in ("site-packages", "dist-packages")


class _Projects:
    """Lets several projects with the same module names and ids share this process, each in its turn."""

    def __init__(self) -> None:
        self._current: Project | None = None  # None is the program itself
        self._added: list[str] = []  # to the import path, and known there by identity
        self._aside: dict[tuple[str | None, str], tuple[dict, dict]] = {}  # modules and specs, by folder and name
        self._made: list[weakref.ref] = []  # in this turn
        self._modules: dict[tuple[Project | None, Path | str], tuple[ModuleType, dict[str, EnvSpec]]] = {}
        self._modified: dict[Path, int] = {}

    def imported(self, project: Project | None, what: Path | str) -> ModuleType:
        """A file or a module. The ids that it registered are its own again."""
        self.enter(project)
        module, specs = self._modules.get((project, what), (None, {}))
        if module is None or sys.modules.get(module.__name__) is not module:
            importlib.invalidate_caches()
            before = dict(gym.registry)
            module = (
                _import_file(what, project)
                if project and isinstance(what, Path)
                else importlib.import_module(str(what))
            )
            specs = {name: spec for name, spec in gym.registry.items() if before.get(name) is not spec}
            self._modules[project, what] = module, specs if project else {}
        gym.registry.update(specs)
        return module

    def enter(self, project: Project | None) -> None:
        """In the program's own turn, the last project stays at the end of the path."""
        if project == self._current and (not project or sys.path[:1] == [project.root]):
            return
        if project != self._current:
            # What is still being played must find its own modules, should it import one in a step.
            for env, name in itertools.product([made() for made in self._made], ("step", "reset")):
                with contextlib.suppress(AttributeError, TypeError):
                    setattr(env, name, functools.partial(_within, self._current, getattr(env, name)))
            self._made.clear()
        had, self._current = self._added, project
        self._added = list(filter(None, project)) if project else had
        others, first = [entry for entry in sys.path if all(entry is not ours for ours in had)], int(bool(project))
        sys.path[:] = [*self._added[:first], *others, *self._added[first:]]
        self._settle([*had, *self._added])

    def adopt(self, env: Any) -> None:
        with contextlib.suppress(TypeError):
            self._made.append(weakref.ref(env))

    def forget_if_edited(self, file: Path) -> None:
        """So that a file that is changed in a notebook is read again."""
        modified, compiled = file.stat().st_mtime_ns, Path(importlib.util.cache_from_source(str(file)))
        edited = self._modified.get(file, modified) != modified
        if edited or (file not in self._modified and compiled.exists() and compiled.stat().st_mtime_ns < modified):
            with contextlib.suppress(OSError):
                compiled.unlink()
            for modules in (sys.modules, *(modules for modules, _ in self._aside.values())):
                for name, module in list(modules.items()):
                    if type(module) is ModuleType and vars(module).get("__file__") == str(file) and name != "__main__":
                        del modules[name]
        self._modified[file] = modified

    def _settle(self, folders: list[str]) -> None:
        """Each name that these folders have becomes that of the module that the import path now leads to."""
        importlib.invalidate_caches()
        for name in {name for name in sys.modules if "." not in name} | {name for _, name in self._aside}:
            if name == "__main__" or not PathFinder.find_spec(name, folders):
                continue
            wanted, loaded = _folder_of(PathFinder.find_spec(name)), sys.modules.get(name)
            had = _loaded_from(name)
            if wanted is None or (loaded and (had == wanted or _is_installed(had))):
                continue
            if loaded:
                self._aside[had, name] = (
                    _taken(sys.modules, name, lambda key, _: key),
                    _taken(gym.registry, name, _home),
                )
            modules, specs = self._aside.pop((wanted, name), ({}, {}))
            sys.modules.update(modules)
            gym.registry.update(specs)


PROJECTS = _Projects()


def _within(project: Project | None, method: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    PROJECTS.enter(project)
    return method(*arguments, **named)


def _home(_: str, spec: EnvSpec) -> str:
    entry = spec.entry_point
    return entry.partition(":")[0] if isinstance(entry, str) else str(getattr(entry, "__module__", ""))


def _taken(table: dict[str, Any], top: str, module_of: Callable[[str, Any], str]) -> dict[str, Any]:
    """Removes the entries that belong to a top-level module."""
    return {key: table.pop(key) for key, value in list(table.items()) if module_of(key, value).split(".")[0] == top}


def _import_file(file: Path, project: Project) -> ModuleType:
    """By its own name, unless that is a library's or no name at all."""
    top, *rest = file.relative_to(project.root).with_suffix("").parts
    rest, place = rest[:-1] if rest[-1:] == ["__init__"] else rest, Path(project.root, top) if rest else file
    found = None
    with contextlib.suppress(ValueError):
        found = None if "." in top else importlib.util.find_spec(top)
    if not found or str(place) not in map(os.path.realpath, found.submodule_search_locations or [found.origin or ""]):
        top = "tether_user_" + hashlib.sha256(os.fsencode(place)).hexdigest()[:12]
        _load(top, place)
    if "." in "".join(rest[-1:]):
        return _load(".".join([top, *rest[:-1], rest[-1].replace(".", "_")]), file)
    module = importlib.import_module(".".join([top, *rest]))
    if rest and getattr(PathFinder.find_spec(file.stem), "origin", None) == str(file):
        # Those beside it may know it by its name alone.
        sys.modules.setdefault(file.stem, module)
    return module


def _load(name: str, place: Path) -> ModuleType:
    """A file or a package, under a name that no other process could import. So its classes are sent whole."""
    if name in sys.modules:
        return sys.modules[name]
    file, within = (place / "__init__.py", [str(place)]) if place.is_dir() else (place, None)
    spec = importlib.util.spec_from_file_location(name, file, submodule_search_locations=within)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        if file.is_file():
            spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    cloudpickle.register_pickle_by_value(module)
    return module
