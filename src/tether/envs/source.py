"""Makes an environment from an id, a file, a callable or an instance."""

import contextlib
import functools
import hashlib
import importlib
import importlib.util
import inspect
import sys
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, load_env_creator, parse_env_id

from tether.errors import TetherError, import_extra, install_hint, nearest, users_fault


@dataclass(frozen=True)
class Source:
    """What the user gave, in a form that can be sent to a worker.

    A registered environment is made without Gymnasium's time limit and checker, which cost time and cannot pass on
    a six-value `step`. Its limit is `time_limit`, which whoever steps it applies.
    """

    given: Any
    arguments: Mapping[str, Any] = field(default_factory=dict)
    spec: EnvSpec | None = None
    asked_cap: int | None = None

    @staticmethod
    def of(given: Any, arguments: Mapping[str, Any] | None = None, cap: int | None = None) -> "Source":
        if isinstance(given, Path):
            given = str(given)
        if isinstance(given, str) and given.endswith(".py"):
            raise TetherError(f"name the class or function in that file too, as in {given}:MyEnv.")
        source = Source(given, dict(arguments or {}))
        if source.is_instance and arguments:
            raise TetherError("env_args need an id or a class to pass them to; this environment is already made.")
        if source.file:
            source = Source(f"{source.file.resolve()}:{given.rpartition(':')[2]}", source.arguments)
        if isinstance(given, str) and source._named_factory() is None:
            source = Source(source.given, source.arguments, _registered(given.rpartition(":")[2]))
        if source.spec and str(source.spec.entry_point).startswith("__main__:"):
            # Another process has another `__main__`, so it is sent the class itself.
            creator: Any = load_env_creator(str(source.spec.entry_point))
            source = replace(source, spec=replace(source.spec, entry_point=creator))
        return replace(source, asked_cap=cap)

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
        return self.arguments.get("max_episode_steps", self.spec.max_episode_steps) if self.spec else None

    @property
    def cap(self) -> int | None:
        """The length at which whoever steps it truncates an episode."""
        return min(filter(None, (self.asked_cap, self.time_limit)), default=None)

    def make(self, render_mode: str | None = None) -> Any:
        if self.is_instance:
            if render_mode and getattr(self.given, "render_mode", None) != render_mode:
                raise TetherError(f"to show this environment, make it with render_mode={render_mode!r}.")
            return self.given
        arguments = {**self.arguments, **({"render_mode": render_mode} if render_mode else {})}
        factory = self._named_factory() if isinstance(self.given, str) else self.given
        try:
            if self.spec:
                with _quiet_mujoco(self.spec):
                    return gym.make(self.spec, **{**arguments, "max_episode_steps": -1, "disable_env_checker": True})
            _require_arguments(factory, arguments, self.name)
            return factory(**arguments)
        except gym.error.DependencyNotInstalled as error:
            raise TetherError(f"{self.name} needs a package that is not installed. {error}") from error
        except TetherError:
            raise
        except Exception as error:
            if isinstance(error, TypeError) and "unexpected keyword argument" in str(error):
                raise TetherError(f"{self.name} does not take these arguments: {error}") from error
            raise users_fault(f"making {self.name}", error) from error

    def _named_factory(self) -> Any:
        """Imports what comes before the colon. Gives the callable named after it, or None if that is an id."""
        home, _, name = self.given.rpartition(":")
        if not home:
            return None
        module = _import_file(self.file) if self.file else _import_module(home)
        if callable(getattr(module, name, None)):
            return getattr(module, name)
        if self.file and name not in gym.registry:
            raise TetherError(f"{self.file} has no class or function named {name}.{nearest(name, vars(module))}")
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
def _importing(folder: Path, what: str) -> Iterator[None]:
    sys.path.insert(0, str(folder))
    try:
        yield
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and what.startswith(str(error.name)):
            raise TetherError(f"there is no module named {what}. Install it, or give file.py:Class.") from None
        raise users_fault(f"importing {what}", error) from error
    finally:
        sys.path.remove(str(folder))


def _import_module(name: str) -> Any:
    with _importing(Path.cwd(), name):
        return importlib.import_module(name)


def _import_file(path: Path) -> Any:
    if not path.is_file():
        raise TetherError(f"there is no file {path}.{nearest(path.name, (p.name for p in path.parent.glob('*.py')))}")
    return _import_version(path.resolve(), path.stat().st_mtime_ns)


@functools.cache
def _import_version(path: Path, modified: int) -> Any:
    name = "tether_user_" + hashlib.sha256(str(path).encode()).hexdigest()[:12]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    with _importing(path.parent, str(path)):
        spec.loader.exec_module(module)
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
