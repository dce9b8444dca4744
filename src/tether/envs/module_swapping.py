"""Swaps modules in and out of `sys.modules`, so that two projects in one process can use the same module names.

Python caches a module by its name alone. Without swapping, a second project's `import physics` would get the first
project's `physics.py`. The registered Gymnasium environments whose entry points are in a module are swapped with it.
"""

import importlib
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec


class _SwappedOut(NamedTuple):
    """A top-level module with its submodules, and their entries in Gymnasium's registry."""

    modules: dict[str, ModuleType]
    env_specs: dict[str, EnvSpec]


class ModuleSwapper:
    """Keeps the modules that have been swapped out, until the import path leads to them again."""

    def __init__(self) -> None:
        # The key is the folder that the top-level module was imported from, and its name.
        self._swapped_out: dict[tuple[str | None, str], _SwappedOut] = {}

    def follow_import_path(self, folders: list[str]) -> None:
        """Make each module name that exists in these folders refer to the module that `sys.path` now leads to."""
        importlib.invalidate_caches()
        names = {name for name in sys.modules if "." not in name} | {name for _, name in self._swapped_out}
        for name in names - {"__main__"}:
            if PathFinder.find_spec(name, folders):
                self._swap_if_needed(name)

    def forget(self, file: Path) -> None:
        """Drop every module that was loaded from a file, so that the next import reads the file again."""
        for modules in (sys.modules, *(swapped.modules for swapped in self._swapped_out.values())):
            for name, module in list(modules.items()):
                if type(module) is ModuleType and vars(module).get("__file__") == str(file) and name != "__main__":
                    del modules[name]

    def _swap_if_needed(self, name: str) -> None:
        wanted_folder = _import_folder(PathFinder.find_spec(name))
        if wanted_folder is None:
            return
        if sys.modules.get(name):
            loaded_folder = _folder_of_loaded_module(name)
            if loaded_folder == wanted_folder or _is_library_folder(loaded_folder):
                return
            self._swapped_out[loaded_folder, name] = _swap_out(name)
        earlier = self._swapped_out.pop((wanted_folder, name), None)
        if earlier:
            sys.modules.update(earlier.modules)
            gym.registry.update(earlier.env_specs)


def _swap_out(top_name: str) -> _SwappedOut:
    module_names = [name for name in list(sys.modules) if name.partition(".")[0] == top_name]
    env_ids = [env_id for env_id, spec in gym.registry.items() if _entry_module(spec).partition(".")[0] == top_name]
    return _SwappedOut(
        modules={name: sys.modules.pop(name) for name in module_names},
        env_specs={env_id: gym.registry.pop(env_id) for env_id in env_ids},
    )


def _entry_module(spec: EnvSpec) -> str:
    if isinstance(spec.entry_point, str):
        return spec.entry_point.partition(":")[0]
    return str(getattr(spec.entry_point, "__module__", ""))


def _import_folder(spec: ModuleSpec | None) -> str | None:
    """The folder that contains a module's file or a package's folder. A built-in module has none."""
    if spec is None:
        return None
    if spec.submodule_search_locations:
        location = next(iter(spec.submodule_search_locations))
    elif spec.has_location and spec.origin:
        location = spec.origin
    else:
        return None
    return os.path.realpath(os.path.dirname(location))


def _folder_of_loaded_module(top_name: str) -> str | None:
    """The entry of the import path from which a top-level module was loaded."""
    spec = getattr(sys.modules[top_name], "__spec__", None)
    if spec is None or spec.origin:
        return _import_folder(spec)
    # A package without an `__init__.py` changes its location to follow the import path.
    # Only the submodules that were loaded from it still show where it was found.
    for name, module in list(sys.modules.items()):
        if not name.startswith(f"{top_name}."):
            continue
        submodule_spec = getattr(module, "__spec__", None)
        folder = _import_folder(submodule_spec) if submodule_spec and submodule_spec.origin else None
        if folder:
            levels_up = [os.pardir] * name.count(".")
            return os.path.normpath(os.path.join(folder, *levels_up))
    return None


def _is_library_folder(folder: str | None) -> bool:
    """Built-in modules, libraries and Tether itself are shared by the whole process, so they are never swapped out."""
    tether_folder = Path(__file__).resolve().parents[2]
    if folder is None or Path(folder) == tether_folder:
        return True
    standard_library = Path(os.__file__).resolve().parent
    return Path(folder).is_relative_to(standard_library) or Path(folder).name in ("site-packages", "dist-packages")
