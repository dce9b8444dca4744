"""Imports a user's file or module, so that it finds its package and its sibling files as it would under plain Python.

A project is the folder that has to be on the import path for that. Several projects may be used in one process, as in
a notebook. Only one is current at a time: its folder comes first on the import path, and its modules are the ones in
`sys.modules`.
"""

import ast
import contextlib
import functools
import hashlib
import importlib
import importlib.util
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

from tether.envs.module_swapping import ModuleSwapper
from tether.errors import TetherError, user_code_error


@contextlib.contextmanager
def command_line(argv: Sequence[str], activity: str) -> Iterator[None]:
    """Run the user's code with `argv` as its command line, and report it as an error if that code exits."""
    original = sys.argv
    sys.argv = list(argv or original)
    try:
        yield
    except SystemExit as error:
        raise TetherError(
            f"{activity} ended the program, with the status {error.code!r}. If it reads a command line, give its "
            'options defaults and pass others by --env-arg, or put that part under `if __name__ == "__main__":`.'
        ) from error
    finally:
        sys.argv = original


@contextlib.contextmanager
def importing(name: str) -> Iterator[None]:
    """Turn a failure to import the named file or module into an error that says what to do."""
    try:
        with warnings.catch_warnings():
            # A worker is sent the parent's Gymnasium ids, and then imports the file, which registers them again.
            warnings.filterwarnings("ignore", ".*Overriding environment")
            yield
    except TetherError:
        raise
    except Exception as error:
        # The missing module may be the named one or one of its packages, or else something that it imports.
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise TetherError(f"there is no module named {name}. Install it, or give file.py:Class.") from None
        raise user_code_error(f"importing {name}", error) from error


def contains_module(folder: Path, module: str) -> bool:
    """Whether a folder contains the module or the package with this dotted name."""
    path = os.path.join(folder, *module.split("."))
    candidates = [os.path.join(path, "__init__.py"), *(path + suffix for suffix in all_suffixes())]
    return any(map(os.path.isfile, candidates))


class Project(NamedTuple):
    """The folders that are added to the import path for a user's file or module."""

    root: str  # comes first on the path, as a script's folder does
    file_folder: str | None = None  # for a file inside a package; comes last, so that its siblings import by name


@functools.cache
def project_of(file: Path, modified: float) -> Project:
    """Find a file's project. `modified` is the file's time of modification, so that an edit bypasses the cache.

    The root is the folder above the outermost package that contains the file. A folder counts as a package if it has
    an `__init__.py`, or if the file's imports treat it as one. However, a file that imports its siblings only by their
    bare names is a script, and its own folder is the root.
    """
    relative_depth, imported_names = _read_imports(file)
    depth = max([relative_depth, *(_package_depth(file, name) for name in imported_names)])
    top_names = {name.partition(".")[0] for name in imported_names} - sys.stdlib_module_names
    is_script = depth == 0 and any(contains_module(file.parent, name) for name in top_names)
    if is_script:
        return Project(root=str(file.parent))

    max_depth = len(file.parents) - 1
    depth = min(depth, max_depth)
    while depth < max_depth and (file.parents[depth] / "__init__.py").is_file():
        depth += 1
    return Project(root=str(file.parents[depth]), file_folder=str(file.parent) if depth else None)


def _read_imports(file: Path) -> tuple[int, list[str]]:
    """The largest number of dots in a file's relative imports, and the dotted names of its absolute imports."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError, OSError):
        # Importing the file will report the problem.
        return 0, []
    relative_depth = 0
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level:
            relative_depth = max(relative_depth, node.level)
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return relative_depth, names


def _package_depth(file: Path, imported_name: str) -> int:
    """How many packages deep a file is, if an absolute import names a package that contains it. Otherwise 0."""
    package, _, inner_name = imported_name.partition(".")
    if not inner_name or contains_module(file.parent, package):
        return 0
    # The last part of the name may be a variable in a module, rather than a module.
    parent_name = inner_name.rpartition(".")[0] or inner_name
    for depth, folder in enumerate(file.parents, 1):
        if folder.name == package and (contains_module(folder, inner_name) or contains_module(folder, parent_name)):
            return depth
    return 0


class _Imported(NamedTuple):
    """A module, and the Gymnasium environments that importing it registered, by their ids, such as "Boiler-v0"."""

    module: ModuleType
    env_specs: dict[str, EnvSpec]


class _Projects:
    """Switches between the projects of this process. The project None stands for the user's main program."""

    def __init__(self) -> None:
        self._current: Project | None = None
        self._added_to_path: list[str] = []
        self._swapper = ModuleSwapper()
        self._envs_of_current: list[weakref.ref] = []
        self._imported: dict[tuple[Project | None, Path | str], _Imported] = {}
        self._modified_ns: dict[Path, int] = {}

    def imported(self, project: Project | None, target: Path | str) -> ModuleType:
        """Enter a project and import a file or a module. If it was imported before, register its environments again."""
        self.enter(project)
        earlier = self._imported.get((project, target))
        if earlier and sys.modules.get(earlier.module.__name__) is earlier.module:
            gym.registry.update(earlier.env_specs)
            return earlier.module

        importlib.invalidate_caches()
        specs_before = dict(gym.registry)
        if project and isinstance(target, Path):
            module = _import_file(target, project)
        else:
            module = importlib.import_module(str(target))
        new_specs = {env_id: spec for env_id, spec in gym.registry.items() if specs_before.get(env_id) is not spec}
        self._imported[project, target] = _Imported(module=module, env_specs=new_specs if project else {})
        return module

    def enter(self, project: Project | None) -> None:
        """Make a project current. When the main program is current, the last project's folders go to the path's end."""
        if project != self._current:
            self._bind_envs_to_current_project()
        elif project is None or sys.path[:1] == [project.root]:
            return
        self._current = project

        previously_added = self._added_to_path
        # The comparison is by identity, so that an equal entry that the user added stays on the path.
        other_entries = [entry for entry in sys.path if not any(entry is added for added in previously_added)]
        if project is None:
            sys.path[:] = [*other_entries, *previously_added]
        else:
            last_entries = [project.file_folder] if project.file_folder else []
            self._added_to_path = [project.root, *last_entries]
            sys.path[:] = [project.root, *other_entries, *last_entries]
        self._swapper.follow_import_path([*previously_added, *self._added_to_path])

    def track(self, env: Any) -> None:
        # Some objects, such as named tuples, cannot be referenced weakly.
        with contextlib.suppress(TypeError):
            self._envs_of_current.append(weakref.ref(env))

    def forget_if_edited(self, file: Path) -> None:
        """Make the next import read a file again if it has changed, as it may in a notebook."""
        modified_ns = file.stat().st_mtime_ns
        bytecode = Path(importlib.util.cache_from_source(str(file)))
        if file in self._modified_ns:
            is_edited = modified_ns != self._modified_ns[file]
        else:
            is_edited = bytecode.exists() and bytecode.stat().st_mtime_ns < modified_ns
        if is_edited:
            # Python checks bytecode by the source's size and its time in whole seconds, which can miss a quick edit.
            with contextlib.suppress(OSError):
                bytecode.unlink()
            self._swapper.forget(file)
        self._modified_ns[file] = modified_ns

    def _bind_envs_to_current_project(self) -> None:
        """Make the current project's environments re-enter it when called, since they may import a module then."""
        for reference in self._envs_of_current:
            env = reference()
            for method in ("step", "reset"):
                # The environment may have been freed, or may not allow its attributes to be set.
                with contextlib.suppress(AttributeError, TypeError):
                    setattr(env, method, functools.partial(_call_in_project, self._current, getattr(env, method)))
        self._envs_of_current.clear()


PROJECTS = _Projects()


def _call_in_project(project: Project | None, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    PROJECTS.enter(project)
    return method(*arguments, **keywords)


def _import_file(file: Path, project: Project) -> ModuleType:
    """Import a file under its own dotted name, or under a made-up name if its own is a library's or is not valid."""
    top_name, *inner_names = file.relative_to(project.root).with_suffix("").parts
    top_location = Path(project.root, top_name) if inner_names else file
    if inner_names[-1:] == ["__init__"]:
        inner_names.pop()

    if not _name_leads_to(top_name, top_location):
        top_name = "tether_user_" + hashlib.sha256(os.fsencode(top_location)).hexdigest()[:12]
        _load_under_name(top_name, top_location)
    if inner_names and "." in inner_names[-1]:
        valid_name = inner_names[-1].replace(".", "_")
        return _load_under_name(".".join([top_name, *inner_names[:-1], valid_name]), file)

    module = importlib.import_module(".".join([top_name, *inner_names]))
    bare_spec = PathFinder.find_spec(file.stem)
    if inner_names and bare_spec and bare_spec.origin == str(file):
        # A sibling may import the file by its bare name, and must then get this same module.
        sys.modules.setdefault(file.stem, module)
    return module


def _name_leads_to(top_name: str, location: Path) -> bool:
    """Whether `import top_name` would give the file or the package at this location."""
    if "." in top_name:
        return False
    try:
        spec = importlib.util.find_spec(top_name)
    except ValueError:
        # A module of that name is loaded and has no spec, as is true of `__main__`.
        return False
    if spec is None:
        return False
    return str(location) in map(os.path.realpath, spec.submodule_search_locations or [spec.origin or ""])


def _load_under_name(name: str, location: Path) -> ModuleType:
    """Load a file or a package under a made-up name. No worker can import that, so its classes are pickled by value."""
    if name in sys.modules:
        return sys.modules[name]
    is_package = location.is_dir()
    file = location / "__init__.py" if is_package else location
    search_locations = [str(location)] if is_package else None
    spec = importlib.util.spec_from_file_location(name, file, submodule_search_locations=search_locations)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    try:
        if file.is_file():
            spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    cloudpickle.register_pickle_by_value(module)
    return module
