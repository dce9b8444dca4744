"""Makes instances of an environment from what the user gave: an id, a file, a module, a callable or an instance."""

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
from tether.envs.importing import PROJECTS, Project, command_line, contains_module, importing, project_of
from tether.envs.randomised import Randomised, is_range, with_plain_ranges
from tether.errors import RunFailed, TetherError, did_you_mean, import_extra, install_hint, user_code_error
from tether.plants.plant import Plant

# With this `max_episode_steps`, `gym.make` adds no TimeLimit.
_NO_TIME_LIMIT = -1


class LocatedName(str):
    """An environment's name, such as "plant:Boiler", that also knows the folder from which its module is imported."""

    folder: Path | None = None

    @staticmethod
    def of(name: str, folder: Path | None) -> "LocatedName":
        stored = LocatedName(name)
        stored.folder = folder
        return stored


@dataclass(frozen=True)
class Source:
    """A recipe for making the user's environment, which can be sent to a worker.

    A registered environment is made without Gymnasium's TimeLimit and checker, because they are slow and cannot pass on
    a `step` that returns six values. The simulator truncates episodes instead, after `step_limit` steps.
    The exception is an id that is registered with wrappers of its own. Those may skip steps or read the limit, so the
    TimeLimit stays inside them, where Gymnasium puts it.

    Attributes:
        given: A Gymnasium id such as "CartPole-v1", "file.py:Name", "module:Name", a callable or an instance.
        arguments: The keyword arguments to make the environment with.
        spec: Gymnasium's spec, if `given` names a registered id.
        max_episode_steps: Tether's setting of that name, if the user set it.
        argv: The command line that the user's code sees, in every process.
        program_folder: The program's working folder, to which any paths among the arguments are relative.
    """

    given: Any
    arguments: Mapping[str, Any] = field(default_factory=dict)
    spec: EnvSpec | None = None
    max_episode_steps: int | None = None
    argv: tuple[str, ...] = ()
    program_folder: str | None = None

    @staticmethod
    def of(given: Any, arguments: Mapping[str, Any] | None = None, max_episode_steps: int | None = None) -> "Source":
        """Check what the user gave, import any file or module that it names, and look up any id."""
        if isinstance(given, Path):
            given = str(given)
        if isinstance(given, str) and given.endswith(".py"):
            raise TetherError(f"name the class or function in that file too, as in {given}:MyEnv.")
        # The arguments of the `tether` command are hidden from the environment. Those of a user's own script are not.
        argv = sys.argv[:1] if "tether.cli.main" in sys.modules else sys.argv
        source = Source(
            given,
            arguments=dict(arguments or {}),
            max_episode_steps=max_episode_steps,
            argv=tuple(argv),
            program_folder=working_folder.current(),
        )
        if source.is_instance and arguments:
            raise TetherError(
                "env_args and randomise need an id or a class to pass them to; this environment is already made."
            )

        if _names_a_module(given):
            source = replace(source, given=with_absolute_location(given))._with_module_imported()
        else:
            PROJECTS.enter(None)
        if isinstance(given, str) and source.named_factory() is None:
            env_id = given.rpartition(":")[2]
            source = replace(source, spec=sendable_spec(_registered_spec(env_id)))
        return source

    def _with_module_imported(self) -> "Source":
        """Import the module. If it exits on seeing the program's arguments, such as a notebook's, try with none."""
        try:
            with working_folder.restoring():
                self.named_factory()
        except TetherError as error:
            if isinstance(error.__cause__, SystemExit) and len(self.argv) > 1:
                return replace(self, argv=self.argv[:1])._with_module_imported()
            raise
        return self

    @property
    def is_instance(self) -> bool:
        return not (isinstance(self.given, str) or callable(self.given))

    @property
    def factory(self) -> Any:
        """What is called to make an instance, such as a class or a `Plant`. It is None for a Gymnasium id."""
        return self.named_factory() if isinstance(self.given, str) else self.given

    @property
    def file(self) -> Path | None:
        """The file, if the environment was given as "file.py:Name"."""
        path = self.given.rpartition(":")[0] if isinstance(self.given, str) else ""
        return Path(path).expanduser() if path.endswith(".py") else None

    @property
    def name(self) -> str:
        if self.file:
            return f"{self.file.name}:{self.given.rpartition(':')[2]}"
        if isinstance(self.given, str):
            return self.given
        return getattr(self.given, "__name__", type(self.given).__name__).replace("<lambda>", "the environment")

    @property
    def time_limit(self) -> int | None:
        """The time limit of a registered id.

        `max_episode_steps` among the arguments replaces the registered limit. Tether's own setting removes it.
        """
        if not self.spec:
            return None
        registered = None if self.max_episode_steps else self.spec.max_episode_steps
        return episode_limit(self.arguments, registered)

    @property
    def step_limit(self) -> int | None:
        """The number of steps after which the simulator has to truncate an episode."""
        limits = [self.max_episode_steps]
        has_inner_time_limit = self.spec and self.spec.additional_wrappers
        if not has_inner_time_limit:
            limits.append(self.time_limit)
        return min((limit for limit in limits if limit), default=None)

    @property
    def _inner_time_limit(self) -> int:
        """The `max_episode_steps` to pass to `gym.make`."""
        if not self.spec or not self.spec.additional_wrappers:
            return _NO_TIME_LIMIT
        if self.time_limit:
            return self.time_limit
        observes_time = any(wrapper.name == "TimeAwareObservation" for wrapper in self.spec.additional_wrappers)
        if self.max_episode_steps and observes_time:
            # That wrapper needs a TimeLimit inside it.
            return max(self.max_episode_steps, self.spec.max_episode_steps or 0)
        return _NO_TIME_LIMIT

    def make(self, render_mode: str | None = None) -> Any:
        """Make an instance. This may change the working folder, so call it within `working_folder.restoring`."""
        working_folder.go_to_simulators_folder()
        try:
            return self._make_in_current_folder(render_mode)
        except RunFailed as error:
            if not isinstance(error.__cause__, OSError) or working_folder.current() == self.program_folder:
                raise
        # An earlier instance changed the working folder, and this one needs a path relative to the user's folder.
        with working_folder.visiting(self.program_folder):
            return self._make_in_current_folder(render_mode)

    def _make_in_current_folder(self, render_mode: str | None) -> Any:
        if any(is_range(value) for value in self.arguments.values()):
            if isinstance(self.factory, Plant):
                # A plant draws from a range by itself, and need not be made again for each episode.
                return replace(self, arguments=with_plain_ranges(self.arguments)).make(render_mode)
            return Randomised(
                self.arguments, self._defaults(), lambda drawn: replace(self, arguments=drawn).make(render_mode)
            )
        if self.is_instance:
            if render_mode and getattr(self.given, "render_mode", None) != render_mode:
                raise TetherError(f"to show this environment, make it with render_mode={render_mode!r}.")
            env = self.given
        else:
            env = self._new_instance(render_mode)
            PROJECTS.track(env)
        self._warn_of_shorter_time_limit(env)
        return unnormalised(env)

    def _defaults(self) -> dict[str, Any]:
        """The default of each of the environment's arguments, as far as its signature and its registration show."""
        factory = self.factory
        if self.spec:
            entry_point = self.spec.entry_point
            factory = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
        defaults = {name: parameter.default for name, parameter in inspect.signature(factory).parameters.items()}
        return defaults | (self.spec.kwargs if self.spec else {})

    def _new_instance(self, render_mode: str | None) -> Any:
        arguments = dict(self.arguments)
        if render_mode:
            arguments["render_mode"] = render_mode
        PROJECTS.enter(self._project)
        factory = self.factory
        with self._explaining_errors(), command_line(self.argv, f"making {self.name}"):
            if not self.spec:
                _require_accepted_arguments(factory, arguments, self.name)
                return factory(**arguments)
            arguments.update(max_episode_steps=self._inner_time_limit, disable_env_checker=True)
            with _mujoco_deprecations_hidden(self.spec):
                return gym.make(self.spec, **arguments)

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except gym.error.DependencyNotInstalled as error:
            raise TetherError(f"{self.name} needs a package that is not installed. {error}") from error
        except TetherError:
            raise
        except Exception as error:
            # A signature cannot show this mistake where a constructor passes its `**kwargs` on, as MuJoCo's do.
            if isinstance(error, TypeError) and "unexpected keyword argument" in str(error):
                raise TetherError(f"{self.name} does not take these arguments: {error}") from error
            raise user_code_error(f"making {self.name}", error) from error

    def _warn_of_shorter_time_limit(self, env: Any) -> None:
        if not self.max_episode_steps:
            return
        while isinstance(env, gym.Wrapper):
            if isinstance(env, gym.wrappers.TimeLimit):
                limit = env._max_episode_steps
                if limit < self.max_episode_steps and limit != self._inner_time_limit:
                    warnings.warn(
                        f"max_episode_steps is {self.max_episode_steps}, but {self.name} has a TimeLimit of its own, "
                        f"which ends episodes after {limit} steps. "
                        "For longer ones, raise that where the environment is made.",
                        stacklevel=1,
                    )
            env = env.env

    @property
    def _project(self) -> Project | None:
        if self.file:
            modified = os.path.getmtime(self.file) if os.path.exists(self.file) else 0.0
            return project_of(self.file, modified)
        if isinstance(self.given, LocatedName) and self.given.folder:
            return Project(root=str(self.given.folder))
        return None

    def named_module(self) -> ModuleType | None:
        """Import the file or the module that is named before the colon. None if the name has no colon."""
        module_name = self.given.rpartition(":")[0]
        if not module_name:
            return None
        with importing(module_name), command_line(self.argv, f"importing {module_name}"):
            return PROJECTS.imported(self._project, self.file or module_name)

    def named_factory(self) -> Any:
        """The class or the function that is named after the colon. None if the name is a Gymnasium id instead."""
        module = self.named_module()
        if module is None:
            return None
        name = self.given.rpartition(":")[2]
        factory = getattr(module, name, None)
        if callable(factory):
            return factory
        is_id = any(name in (env_id, env_id.rpartition("-v")[0]) for env_id in gym.registry)
        if self.file and not is_id:
            raise TetherError(f"{self.file} has no class or function named {name}.{did_you_mean(name, vars(module))}")
        return None


def _names_a_module(env: Any) -> bool:
    return isinstance(env, str) and ":" in env


def with_absolute_location(env: Any) -> Any:
    """Make "file.py:Name" or "module:Name" independent of the working folder. Anything else is returned unchanged."""
    if not _names_a_module(env):
        return env
    module_name, _, name = env.rpartition(":")
    file = Source(env).file
    if file:
        if not os.path.isfile(file):
            hint = did_you_mean(file.name, (sibling.name for sibling in file.parent.glob("*.py")))
            raise TetherError(f"there is no file {file}.{hint}")
        PROJECTS.forget_if_edited(file.resolve())
        return LocatedName.of(f"{file.resolve()}:{name}", None)
    for folder in (getattr(env, "folder", None), Path.cwd()):
        if folder and contains_module(folder, module_name):
            return LocatedName.of(env, folder)
    return LocatedName.of(env, None)


def episode_limit(arguments: Mapping[str, Any], registered: int | None) -> int | None:
    """Read the argument `max_episode_steps` as `gym.make` does: None keeps the registered limit, -1 removes it."""
    steps = arguments.get("max_episode_steps")
    if steps is None:
        return registered
    is_whole_number = isinstance(steps, numbers.Real) and not isinstance(steps, bool) and steps % 1 == 0
    if not is_whole_number or (steps < 1 and steps != _NO_TIME_LIMIT):
        raise TetherError(f"max_episode_steps in env_args must be a count of steps, or -1 for none, not {steps!r:.60}.")
    return None if steps == _NO_TIME_LIMIT else int(float(steps))


def registered_limit(env_id: str) -> int | None:
    """The time limit of an id, if the id is registered already. Nothing is imported."""
    try:
        return _registered_spec(env_id).max_episode_steps
    except TetherError:
        return None


def sendable_spec(spec: EnvSpec) -> EnvSpec:
    """Replace an entry point such as "__main__:Boiler" with the class, since another process has another `__main__`."""
    if not str(spec.entry_point).startswith("__main__:"):
        return spec
    creator: Any = load_env_creator(str(spec.entry_point))
    return replace(spec, entry_point=creator)


def _registered_spec(env_id: str) -> EnvSpec:
    """Look up an id. An id without a version means the latest version."""
    with contextlib.suppress(gym.error.Error):
        namespace, name, version = parse_env_id(env_id)
        if version is None:
            env_id = get_env_id(namespace, name, find_highest_version(namespace, name))
    if env_id not in gym.registry:
        hint = did_you_mean(env_id, gym.registry) or " Give your own as file.py:Class, or as module:Id."
        raise TetherError(f"no environment is registered as {env_id!r}.{hint}")
    return gym.registry[env_id]


def _require_accepted_arguments(factory: Any, arguments: dict[str, Any], name: str) -> None:
    signature = inspect.signature(factory)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        accepted = ", ".join(signature.parameters) or "none"
        raise TetherError(f"cannot make {name}: {error}. Its arguments are: {accepted}.") from None


@contextlib.contextmanager
def _mujoco_deprecations_hidden(spec: EnvSpec) -> Iterator[None]:
    """Stop MuJoCo from warning about Gymnasium's own model files each time that one is loaded.

    MuJoCo would print those warnings, and create a log file for them.
    """
    if not str(spec.entry_point).startswith(("gymnasium.envs.mujoco", "tether.envs.velocity")):
        yield
        return

    def warn_unless_deprecation(text: str) -> None:
        if "deprecated" not in text:
            warnings.warn(text, stacklevel=1)

    mujoco = import_extra("mujoco", "mujoco")
    original_handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(warn_unless_deprecation)
    try:
        yield
    except gym.error.DependencyNotInstalled as error:
        raise TetherError(f"{spec.id} needs MuJoCo. {install_hint('mujoco')}") from error
    finally:
        mujoco.set_mju_user_warning(original_handler)
