"""Makes an environment from an id, a file, a callable or an instance."""

import contextlib
import inspect
import numbers
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, load_env_creator, parse_env_id

from tether.envs import working_folder
from tether.envs.adapters.normalisers import unnormalised
from tether.envs.importing import PROJECTS, Project, command_line, holds, importing, project_of
from tether.errors import RunFailed, TetherError, did_you_mean, import_extra, install_hint, user_code_error


class Stored(str):
    """An environment's name, with what a run keeps beside it."""

    folder: Path | None = None  # where its module lies, whatever the working folder

    @staticmethod
    def of(name: str, folder: Path | None) -> "Stored":
        stored = Stored(name)
        stored.folder = folder
        return stored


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
    typed_in: str | None = None  # the program's working folder, from which the paths among the arguments lead

    @staticmethod
    def of(given: Any, arguments: Mapping[str, Any] | None = None, cap: int | None = None) -> "Source":
        if isinstance(given, Path):
            given = str(given)
        if isinstance(given, str) and given.endswith(".py"):
            raise TetherError(f"name the class or function in that file too, as in {given}:MyEnv.")
        # The command's own arguments are not the environment's. A user's script may share its with it.
        argv = sys.argv[:1] if "tether.cli.main" in sys.modules else sys.argv
        source = Source(given, dict(arguments or {}), argv=tuple(argv), typed_in=working_folder.current())
        if source.is_instance and arguments:
            raise TetherError("env_args need an id or a class to pass them to; this environment is already made.")
        if isinstance(given, str) and ":" in given:
            source = source._located()._imported()
        else:
            PROJECTS.enter(None)
        if isinstance(given, str) and source.named_factory() is None:
            source = replace(source, spec=_registered(given.rpartition(":")[2]))
        if source.spec and str(source.spec.entry_point).startswith("__main__:"):
            # Another process has another `__main__`, so it is sent the class itself.
            creator: Any = load_env_creator(str(source.spec.entry_point))
            source = replace(source, spec=replace(source.spec, entry_point=creator))
        return replace(source, asked_cap=cap)

    def _located(self) -> "Source":
        """So that it is found from any working folder."""
        module, _, name = self.given.rpartition(":")
        if self.file:
            if not os.path.isfile(self.file):
                close = did_you_mean(self.file.name, (path.name for path in self.file.parent.glob("*.py")))
                raise TetherError(f"there is no file {self.file}.{close}")
            PROJECTS.forget_if_edited(self.file.resolve())
            return replace(self, given=Stored.of(f"{self.file.resolve()}:{name}", None))
        folders = filter(None, (getattr(self.given, "folder", None), Path.cwd()))
        home = next((folder for folder in folders if holds(folder, module)), None)
        return replace(self, given=Stored.of(self.given, home))

    def _imported(self) -> "Source":
        """A file that rejects the program's command line, which may be a notebook's, is given an empty one."""
        try:
            with working_folder.kept():
                self.named_factory()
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
        """It may leave the process in the simulator's folder, so it is called within `working_folder.kept`."""
        working_folder.go_to_simulators_folder()
        try:
            return self._make_here(render_mode)
        except RunFailed as error:
            if not isinstance(error.__cause__, OSError) or working_folder.current() == self.typed_in:
                raise
        # An earlier instance has changed the working folder, and this one needs a path as the user meant it.
        with working_folder.visiting(self.typed_in):
            return self._make_here(render_mode)

    def _make_here(self, render_mode: str | None) -> Any:
        if self.is_instance:
            if render_mode and getattr(self.given, "render_mode", None) != render_mode:
                raise TetherError(f"to show this environment, make it with render_mode={render_mode!r}.")
            self._notice_shorter_limit(self.given)
            return unnormalised(self.given)
        arguments = {**self.arguments, **({"render_mode": render_mode} if render_mode else {})}
        PROJECTS.enter(self._project)
        factory = self.named_factory() if isinstance(self.given, str) else self.given
        try:
            with command_line(self.argv, f"making {self.name}"):
                made = self._made(factory, arguments)
        except gym.error.DependencyNotInstalled as error:
            raise TetherError(f"{self.name} needs a package that is not installed. {error}") from error
        except TetherError:
            raise
        except Exception as error:
            if isinstance(error, TypeError) and "unexpected keyword argument" in str(error):
                raise TetherError(f"{self.name} does not take these arguments: {error}") from error
            raise user_code_error(f"making {self.name}", error) from error

        self._notice_shorter_limit(made)
        PROJECTS.adopt(made)
        return unnormalised(made)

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
    def _project(self) -> "Project | None":
        if self.file:
            return project_of(self.file, os.path.exists(self.file) and os.path.getmtime(self.file))
        folder = getattr(self.given, "folder", None) if isinstance(self.given, Stored) else None
        return Project(str(folder)) if folder else None

    def named_module(self) -> ModuleType | None:
        """Imports what comes before the colon, if there is one."""
        home = self.given.rpartition(":")[0]
        if not home:
            return None
        with importing(home), command_line(self.argv, f"importing {home}"):
            return PROJECTS.imported(self._project, self.file or home)

    def named_factory(self) -> Any:
        """The callable that is named after the colon, or None if that is an id."""
        module = self.named_module()
        if module is None:
            return None
        name = self.given.rpartition(":")[2]
        if callable(getattr(module, name, None)):
            return getattr(module, name)
        if self.file and not any(name in (known, known.rpartition("-v")[0]) for known in gym.registry):
            raise TetherError(f"{self.file} has no class or function named {name}.{did_you_mean(name, vars(module))}")
        return None


def located(env: Any) -> Any:
    """An environment's name in a form that is found from any working folder. Anything else is given back as it is."""
    return Source(env)._located().given if isinstance(env, str) and ":" in env else env


def episode_limit(arguments: Mapping[str, Any], registered: int | None) -> int | None:
    """As `gym.make` reads `max_episode_steps`: None keeps the registered limit, and -1 lifts it."""
    given = arguments.get("max_episode_steps")
    if given is None:
        return registered
    if isinstance(given, bool) or not isinstance(given, numbers.Real) or given % 1 or (given < 1 and given != -1):
        raise TetherError(f"max_episode_steps in env_args must be a count of steps, or -1 for none, not {given!r:.60}.")
    return None if given == -1 else int(float(given))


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
        way = did_you_mean(name, gym.registry) or " Give your own as file.py:Class, or as module:Id."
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
