"""Makes an environment from an id, a file, a callable or an instance."""

import ast
import contextlib
import functools
import hashlib
import importlib
import importlib.util
import inspect
import itertools
import numbers
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.machinery import PathFinder, all_suffixes
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, load_env_creator, parse_env_id

from tether.errors import TetherError, import_extra, install_hint, nearest, users_fault


class Stored(str):
    """An environment's name, with what a run keeps beside it."""

    folder: Path | None = None  # where its module lies, whatever the working folder
    old_cap: int | None = None  # a cap from when one could not lengthen a registered limit

    @staticmethod
    def of(name: str, folder: Path | None, old_cap: int | None = None) -> "Stored":
        stored = Stored(name)
        stored.folder, stored.old_cap = folder, old_cap
        return stored

    def only_shortens(self, cap: int | None) -> bool:
        return cap is not None and cap == self.old_cap


@dataclass(frozen=True)
class Source:
    """What the user gave, in a form that can be sent to a worker.

    A registered environment is made without Gymnasium's time limit and checker, which cost time and cannot pass on
    a six-value `step`. Its limit is `time_limit`, which whoever steps it applies. But beneath a spec's own wrappers,
    which may skip steps or read it, the limit stays where Gymnasium puts it.
    """

    given: Any
    arguments: Mapping[str, Any] = field(default_factory=dict)
    spec: EnvSpec | None = None
    asked_cap: int | None = None
    argv: tuple[str, ...] = ()  # the command line that the user's code sees, in every process

    @staticmethod
    def of(given: Any, arguments: Mapping[str, Any] | None = None, cap: int | None = None) -> "Source":
        if isinstance(given, Path):
            given = str(given)
        if isinstance(given, str) and given.endswith(".py"):
            raise TetherError(f"name the class or function in that file too, as in {given}:MyEnv.")
        # The command's own arguments are not the environment's. A user's script may share its with it.
        argv = sys.argv[:1] if "tether.cli.main" in sys.modules else sys.argv
        source = Source(given, dict(arguments or {}), argv=tuple(argv))
        if source.is_instance and arguments:
            raise TetherError("env_args need an id or a class to pass them to; this environment is already made.")
        if isinstance(given, str) and ":" in given:
            source = source._located()._imported()
        else:
            _PROJECTS.enter(None)
        if isinstance(given, str) and source._named_factory() is None:
            source = replace(source, spec=_registered(given.rpartition(":")[2]))
        if source.spec and str(source.spec.entry_point).startswith("__main__:"):
            # Another process has another `__main__`, so it is sent the class itself.
            creator: Any = load_env_creator(str(source.spec.entry_point))
            source = replace(source, spec=replace(source.spec, entry_point=creator))
        if cap and isinstance(given, Stored) and given.only_shortens(cap):
            cap = shortened(cap, source.time_limit)
        return replace(source, asked_cap=cap)

    def _located(self) -> "Source":
        """So that it is found from any working folder."""
        (module, _, name), old_cap = self.given.rpartition(":"), getattr(self.given, "old_cap", None)
        if self.file:
            if not os.path.isfile(self.file):
                close = nearest(self.file.name, (path.name for path in self.file.parent.glob("*.py")))
                raise TetherError(f"there is no file {self.file}.{close}")
            _PROJECTS.forget_if_edited(self.file.resolve())
            return replace(self, given=Stored.of(f"{self.file.resolve()}:{name}", None, old_cap))
        folders = filter(None, (getattr(self.given, "folder", None), Path.cwd()))
        home = next((folder for folder in folders if holds(folder, module)), None)
        return replace(self, given=Stored.of(self.given, home, old_cap))

    def _imported(self) -> "Source":
        """A file that rejects the program's command line, which may be a notebook's, is given an empty one."""
        try:
            self._named_factory()
        except TetherError as error:
            if isinstance(error.__cause__, SystemExit) and self.argv[1:]:
                return replace(self, argv=self.argv[:1])._imported()
            raise
        return self

    @property
    def is_instance(self) -> bool:
        return not (isinstance(self.given, str) or callable(self.given))

    @property
    def file(self) -> Path | None:
        path = self.given.rpartition(":")[0] if isinstance(self.given, str) else ""
        return Path(path).expanduser() if path.endswith(".py") else None

    @property
    def name(self) -> str:
        if isinstance(self.given, str):
            return f"{self.file.name}:{self.given.rpartition(':')[2]}" if self.file else self.given
        return getattr(self.given, "__name__", type(self.given).__name__).replace("<lambda>", "the environment")

    @property
    def time_limit(self) -> int | None:
        """Of a registered environment. Either `max_episode_steps` takes the place of the registered one."""
        if not self.spec:
            return None
        return episode_limit(self.arguments, None if self.asked_cap else self.spec.max_episode_steps)

    @property
    def cap(self) -> int | None:
        """The length at which whoever steps it truncates an episode."""
        within = self.spec and self.spec.additional_wrappers
        return min(filter(None, (self.asked_cap, None if within else self.time_limit)), default=None)

    @property
    def _limit_within(self) -> int:
        """What `gym.make` is told."""
        if not self.spec or not self.spec.additional_wrappers:
            return -1
        if self.asked_cap and any(wrapper.name == "TimeAwareObservation" for wrapper in self.spec.additional_wrappers):
            return self.time_limit or max(self.asked_cap, self.spec.max_episode_steps or 0)
        return self.time_limit or -1

    def make(self, render_mode: str | None = None) -> Any:
        if self.is_instance:
            if render_mode and getattr(self.given, "render_mode", None) != render_mode:
                raise TetherError(f"to show this environment, make it with render_mode={render_mode!r}.")
            self._notice_shorter_limit(self.given)
            return self.given
        arguments = {**self.arguments, **({"render_mode": render_mode} if render_mode else {})}
        _PROJECTS.enter(self._project)
        factory = self._named_factory() if isinstance(self.given, str) else self.given
        try:
            with _command_line(self.argv, f"making {self.name}"):
                made = self._made(factory, arguments)
        except gym.error.DependencyNotInstalled as error:
            raise TetherError(f"{self.name} needs a package that is not installed. {error}") from error
        except TetherError:
            raise
        except Exception as error:
            if isinstance(error, TypeError) and "unexpected keyword argument" in str(error):
                raise TetherError(f"{self.name} does not take these arguments: {error}") from error
            raise users_fault(f"making {self.name}", error) from error

        self._notice_shorter_limit(made)
        _PROJECTS.adopt(made)
        return made

    def _made(self, factory: Any, arguments: dict[str, Any]) -> Any:
        if not self.spec:
            _require_arguments(factory, arguments, self.name)
            return factory(**arguments)
        ours: dict[str, Any] = {"max_episode_steps": self._limit_within, "disable_env_checker": True}
        with _quiet_mujoco(self.spec):
            return gym.make(self.spec, **arguments | ours)

    def _notice_shorter_limit(self, layer: Any) -> None:
        while self.asked_cap and isinstance(layer, gym.Wrapper):
            limit = layer._max_episode_steps if isinstance(layer, gym.wrappers.TimeLimit) else self.asked_cap
            if limit < self.asked_cap and limit != self._limit_within:
                warnings.warn(
                    f"max_episode_steps is {self.asked_cap}, but {self.name} has a TimeLimit of its own, which ends "
                    f"episodes after {limit} steps. For longer ones, raise that where the environment is made.",
                    stacklevel=1,
                )
            layer = layer.env

    @property
    def _project(self) -> "_Project | None":
        if self.file:
            return _project_of(self.file, os.path.exists(self.file) and os.path.getmtime(self.file))
        folder = getattr(self.given, "folder", None) if isinstance(self.given, Stored) else None
        return _Project(str(folder)) if folder else None

    def _named_factory(self) -> Any:
        """Imports what comes before the colon. Gives the callable named after it, or None if that is an id."""
        home, _, name = self.given.rpartition(":")
        if not home:
            return None
        with _importing(home), _command_line(self.argv, f"importing {home}"):
            module = _PROJECTS.imported(self._project, self.file or home)
        if callable(getattr(module, name, None)):
            return getattr(module, name)
        if self.file and not any(name in (known, known.rpartition("-v")[0]) for known in gym.registry):
            raise TetherError(f"{self.file} has no class or function named {name}.{nearest(name, vars(module))}")
        return None


def episode_limit(arguments: Mapping[str, Any], registered: int | None) -> int | None:
    """As `gym.make` reads `max_episode_steps`: None keeps the registered limit, and -1 lifts it."""
    given = arguments.get("max_episode_steps")
    if given is None:
        return registered
    if isinstance(given, bool) or not isinstance(given, numbers.Real) or given % 1 or (given < 1 and given != -1):
        raise TetherError(f"max_episode_steps in env_args must be a count of steps, or -1 for none, not {given!r:.60}.")
    return None if given == -1 else int(float(given))


def shortened(cap: int, registered: int | None) -> int:
    """What a cap means in a settings file of version 1."""
    if registered and registered < cap:
        warnings.warn(
            f"in settings of version 1, max_episode_steps = {cap} does not lengthen the registered {registered} steps. "
            "For longer episodes, write version = 2 in that file.",
            stacklevel=1,
        )
    return min(cap, registered or cap)


def registered_limit(name: str) -> int | None:
    """Of an id that is registered already. It imports nothing."""
    with contextlib.suppress(TetherError):
        return _registered(name).max_episode_steps
    return None


def _registered(name: str) -> EnvSpec:
    with contextlib.suppress(gym.error.Error):
        namespace, stem, version = parse_env_id(name)
        if version is None:
            name = get_env_id(namespace, stem, find_highest_version(namespace, stem))
    if name not in gym.registry:
        way = nearest(name, gym.registry) or " Give your own as file.py:Class, or as module:Id."
        raise TetherError(f"no environment is registered as {name!r}.{way}")
    return gym.registry[name]


def _require_arguments(factory: Any, arguments: dict[str, Any], name: str) -> None:
    signature = inspect.signature(factory)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        takes = ", ".join(signature.parameters) or "none"
        raise TetherError(f"cannot make {name}: {error}. Its arguments are: {takes}.") from None


@contextlib.contextmanager
def _command_line(argv: Sequence[str], doing: str) -> Iterator[None]:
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
def _importing(what: str) -> Iterator[None]:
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
        raise users_fault(f"importing {what}", error) from error


def holds(folder: Path, module: str) -> bool:
    """Whether a module of this dotted name lies in a folder."""
    path = os.path.join(folder, *module.split("."))
    return any(map(os.path.isfile, [os.path.join(path, "__init__.py"), *(path + end for end in all_suffixes())]))


class _Project(NamedTuple):
    """What leads the import path, as a script's folder does. A file in a package also finds those `beside` it."""

    root: str
    beside: str | None = None


@functools.cache
def _project_of(file: Path, modified: float) -> _Project:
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
        return _Project(str(file.parent))
    depth = min(depth, len(file.parents) - 1)
    while depth < len(file.parents) - 1 and (file.parents[depth] / "__init__.py").is_file():
        depth += 1
    return _Project(str(file.parents[depth]), str(file.parent) if depth else None)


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
        self._current: _Project | None = None  # None is the program itself
        self._added: list[str] = []  # to the import path, and known there by identity
        self._aside: dict[tuple[str | None, str], tuple[dict, dict]] = {}  # modules and specs, by folder and name
        self._made: list[weakref.ref] = []  # in this turn
        self._modules: dict[tuple[_Project | None, Path | str], tuple[ModuleType, dict[str, EnvSpec]]] = {}
        self._modified: dict[Path, int] = {}

    def imported(self, project: _Project | None, what: Path | str) -> ModuleType:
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

    def enter(self, project: _Project | None) -> None:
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


_PROJECTS = _Projects()


def _within(project: _Project | None, method: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    _PROJECTS.enter(project)
    return method(*arguments, **named)


def _home(_: str, spec: EnvSpec) -> str:
    entry = spec.entry_point
    return entry.partition(":")[0] if isinstance(entry, str) else str(getattr(entry, "__module__", ""))


def _taken(table: dict[str, Any], top: str, module_of: Callable[[str, Any], str]) -> dict[str, Any]:
    """Removes the entries that belong to a top-level module."""
    return {key: table.pop(key) for key, value in list(table.items()) if module_of(key, value).split(".")[0] == top}


def _import_file(file: Path, project: _Project) -> ModuleType:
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


@contextlib.contextmanager
def _quiet_mujoco(spec: EnvSpec) -> Iterator[None]:
    """MuJoCo warns of each copy of Gymnasium's own model files, on the terminal and in a log file that it creates."""
    if not str(spec.entry_point).startswith(("gymnasium.envs.mujoco", "tether.envs.velocity")):
        yield
        return
    mujoco = import_extra("mujoco", "mujoco")
    handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda text: None if "deprecated" in text else warnings.warn(text, stacklevel=1))
    try:
        yield
    except gym.error.DependencyNotInstalled as error:
        raise TetherError(f"{spec.id} needs MuJoCo. {install_hint('mujoco')}") from error
    finally:
        mujoco.set_mju_user_warning(handler)
