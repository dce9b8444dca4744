"""Records the simulator (the plant) on which a run was evaluated, and names what has changed in it since.

There are two checks, because neither is enough alone. Hashes of the source code find an edit that no short episode
shows, such as a trip threshold, and they work for a simulator that ignores its seed. A replay of a few steps finds a
change that is not in the source, such as a table of data or an argument of an object.
"""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tether.envs.calls import layers
from tether.envs.environment import Environment
from tether.plants.plant import Plant
from tether.storage import config, source_code, text_arguments
from tether.storage.identity import content_hash, hashed
from tether.storage.plant_replay import Replay, differing_quantities, repeatable_replay
from tether.storage.validation import is_dict, is_number, is_text, require_entries

# A file with one of these suffixes is taken to hold settings of the simulator.
_SETTINGS_SUFFIXES = (".json", ".toml", ".yaml", ".yml", ".ini", ".cfg", ".xml")
_COMMENT_IN_SETTINGS = re.compile(rb"(?:^|\s)#[^\n]*|<!--.*?-->", re.DOTALL)
# A settings file has a single hash, under this key.
_WHOLE_FILE = "the content"


@dataclass(frozen=True)
class RecordedFile:
    """A Python file or a settings file on which the simulator depends."""

    path: str
    from_run: str  # the path relative to the run's folder, which still holds after the project is moved
    hashes: dict[str, str]  # for a Python file, the hash of each top-level definition that is used


@dataclass(frozen=True)
class PlantRecord:
    """What identifies a simulator.

    Attributes:
        files: The user's Python files that the simulator uses, and the settings files that their code names.
        arguments: The environment's arguments. Text is hidden, because it may be a secret such as a password.
        argument_files: For each argument that names a settings file, the hash of that file.
        replay: The result of a short replay. It is empty if the simulator does not repeat itself.
    """

    files: list[RecordedFile] = field(default_factory=list)
    arguments: dict[str, Any] = field(default_factory=dict)
    argument_files: dict[str, str] = field(default_factory=dict)
    replay: Replay = field(default_factory=dict)

    @staticmethod
    def of(environment: Environment, run: Path) -> "PlantRecord":
        """Record the source code and the arguments. This does not step the simulator."""
        secrets = text_arguments.texts_in(text_arguments.arguments_of(environment))
        files = []
        for file, definitions in _source_of(environment).items():
            hashes = {}
            for name, statements in definitions.items():
                has_secret = _has_secret(source_code.string_constants(statements), secrets)
                hashes[name] = source_code.digest(statements, with_strings=not has_secret)
            files.append(_record_file(file, run, hashes))
        return PlantRecord(files=files, arguments=_shown_arguments(environment))

    def completed(self, environment: Environment, run: Path, started: float, *, replay: bool) -> "PlantRecord":
        """Return the record with the simulator's settings files added, and with a replay if `replay` is set.

        `started` is the time at which the run started. A file that was written since then is the simulator's output.
        """

        def is_input(file: Path) -> bool:
            return _is_settings_file(file) and file.stat().st_mtime < started

        files = list(self.files)
        for file in _files_named_in_source(environment):
            if is_input(file):
                files.append(_record_file(file, run, {_WHOLE_FILE: _hash_of_settings(file)}))
        named_files = _files_named_in_arguments(environment)
        return PlantRecord(
            files=files,
            arguments=self.arguments,
            argument_files={name: _hash_of_settings(file) for name, file in named_files.items() if is_input(file)},
            replay=repeatable_replay(environment) if replay else {},
        )

    def as_json(self) -> dict[str, Any]:
        return {
            "files": [{"path": file.path, "from_run": file.from_run, "hashes": file.hashes} for file in self.files],
            "arguments": self.arguments,
            "argument_files": self.argument_files,
            "replay": self.replay,
        }

    @staticmethod
    def read(stored: Mapping[str, Any]) -> "PlantRecord":
        """Invert `as_json`. Damaged data raises ValueError or the like, so call this under `reporting_damage`."""
        files = []
        for file in stored["files"]:
            require_entries(
                file, path=_is_path, from_run=_is_path, hashes=lambda hashes: all(map(is_text, hashes.values()))
            )
            files.append(RecordedFile(path=file["path"], from_run=file["from_run"], hashes=file["hashes"]))
        require_entries(stored, arguments=is_dict, argument_files=is_dict, replay=_is_replay)
        return PlantRecord(
            files=files,
            arguments=stored["arguments"],
            argument_files=stored["argument_files"],
            replay=stored["replay"],
        )

    def changes(self, run: Path, environment: Environment | None) -> list[str]:
        """Describe each thing that differs now. Without the `environment`, only the files are compared."""
        files_in_use = [*_source_of(environment), *_files_named_in_source(environment)] if environment else []
        changes = []
        for file in self.files:
            path = _locate(file, run, files_in_use)
            if path:
                changes += _describe_edits(file, path)
        if environment is None:
            return changes

        changes += self._argument_changes(environment)
        if self.replay and not changes:
            differing = differing_quantities(self.replay, repeatable_replay(environment))
            if differing:
                changes.append(f"the same seed and actions now give a different {' and '.join(differing)}")
        return changes

    def _argument_changes(self, environment: Environment) -> list[str]:
        changes = []
        for name, value in _shown_arguments(environment).items():
            if name in self.arguments and self.arguments[name] != value:
                is_hash = text_arguments.is_withheld(value)
                changes.append(
                    f"{name} changed" if is_hash else f"{name} was {self.arguments[name]}, and is now {value}"
                )
        for name, file in _files_named_in_arguments(environment).items():
            recorded_hash = self.argument_files.get(name)
            if recorded_hash and _is_settings_file(file) and _hash_of_settings(file) != recorded_hash:
                changes.append(f"the file that its argument {name} names was edited")
        return changes


def changed_message(changes: Sequence[str]) -> str:
    return f"the plant has changed since this run last used it: {'; '.join(changes)}."


def changed_advice(run: Path) -> str:
    return (
        "Undo the change, or if it is meant, train on the plant as it is now and get a new verdict: "
        f"tether train --config {run / config.NAME} --start-from {run} (in Python, start_from=)"
    )


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and "\0" not in value


def _is_replay(replay: Any) -> bool:
    return all(len(sums) == 2 and all(map(is_number, sums)) for sums in replay.values())


# What the simulator depends on.


def _source_of(environment: Environment) -> dict[Path, source_code.Definitions]:
    """Return the user's definitions that are used by the environment's class, wrappers, factory and cost functions."""
    # `source.given` is what the user passed as the environment, `made` is its instance, and `layers` unwraps that.
    source = environment.source
    instances = environment.made if isinstance(environment.made, tuple) else (environment.made,)
    outer_layers = [layer for instance in instances for layer in layers(instance)]
    objects = list(outer_layers)
    for layer in outer_layers:
        objects += _layers_inside_vector(layer)
    objects += [function for layer in outer_layers if isinstance(layer, Plant) for function in layer.recipe.functions]
    objects += [cost.function for cost in environment.costs]
    objects += [value for value in source.arguments.values() if callable(value)]

    module_names = []
    if isinstance(source.given, str):
        module = source.named_module()
        if module:
            module_names.append(module.__name__)
            objects.append(source.named_factory())
    else:
        objects.append(source.given)
    return source_code.used_by(objects, module_names)


def _layers_inside_vector(layer: Any) -> list[Any]:
    """If the layer is a vector environment with a list `envs`, return the first of those and its wrappers."""
    envs = getattr(layer, "__dict__", {}).get("envs")
    if isinstance(envs, list) and envs:
        return list(layers(envs[0]))
    return []


def _shown_arguments(environment: Environment) -> dict[str, Any]:
    arguments = text_arguments.arguments_of(environment) | {"max_episode_steps": environment.step_limit}
    arguments.pop("render_mode", None)
    shown = {str(name): text_arguments.shown(value, name) for name, value in arguments.items()}
    plant = getattr(environment.made, "unwrapped", None)
    if isinstance(plant, Plant):
        # Its functions are left to the record of the source, since their bytecode depends on the version of Python.
        shown |= {f"the Plant's {name}": f"<{content_hash(value)}>" for name, value in plant.recipe.data.items()}
    return shown


def _files_named_in_source(environment: Environment) -> list[Path]:
    """Return the settings files that a string in the source names, beside that source or in the working folder."""
    working_folder = Path(environment.source.program_folder or "")
    files: set[Path] = set()
    for source_file, definitions in _source_of(environment).items():
        for statements in definitions.values():
            for string in source_code.string_constants(statements):
                candidates = (source_file.parent / string, working_folder / string)
                files.update(path.resolve() for path in candidates if _is_settings_file(path))
    return sorted(files)


def _files_named_in_arguments(environment: Environment) -> dict[str, Path]:
    """Return each text argument as a path, which need not exist."""
    working_folder = Path(environment.source.program_folder or "")
    arguments = text_arguments.arguments_of(environment)
    return {name: working_folder / value for name, value in arguments.items() if isinstance(value, str | Path)}


def _is_settings_file(path: Path) -> bool:
    return path.suffix.lower() in _SETTINGS_SUFFIXES and os.path.isfile(path) and os.access(path, os.R_OK)


# Recording a file, and comparing it later.


def _has_secret(strings: list[str], secrets: Collection[str]) -> bool:
    """Whether one of the strings is a secret or a part of one, as when a script builds a URL from a password.

    A very short string, such as a key of `info`, is taken to be a part of a secret only by chance.
    """
    for string in strings:
        is_revealing = len(string) >= text_arguments.MIN_REVEALING_LENGTH
        if any(string == secret or (is_revealing and string in secret) for secret in secrets):
            return True
    return False


def _hash_of_settings(file: Path) -> str:
    """Comments and white space do not count."""
    without_comments = _COMMENT_IN_SETTINGS.sub(b"", file.read_bytes())
    return hashed(b"".join(without_comments.split()))


def _record_file(file: Path, run: Path, hashes: dict[str, str]) -> RecordedFile:
    # On Windows, no relative path leads from one drive to another.
    from_run = os.path.relpath(file, run.resolve()) if file.drive == run.resolve().drive else file
    return RecordedFile(path=str(file), from_run=Path(from_run).as_posix(), hashes=hashes)


def _locate(file: RecordedFile, run: Path, files_in_use: list[Path]) -> Path | None:
    """Return where a recorded file is now, or None. Its project may have been moved or copied.

    A file of the same name that the simulator uses now comes first. Of several, the one whose path ends most like the
    recorded path is chosen.
    """
    recorded_path = Path(file.path)
    same_name = [path for path in files_in_use if _shared_ending_length(recorded_path, path) > 0]
    same_name.sort(key=lambda path: _shared_ending_length(recorded_path, path), reverse=True)
    candidates = [*same_name, run / file.from_run, recorded_path]
    return next((path for path in candidates if os.path.isfile(path)), None)


def _shared_ending_length(first: Path, second: Path) -> int:
    length = 0
    for first_part, second_part in zip(reversed(first.parts), reversed(second.parts), strict=False):
        if first_part != second_part:
            break
        length += 1
    return length


def _describe_edits(file: RecordedFile, path: Path) -> list[str]:
    try:
        if _WHOLE_FILE in file.hashes:
            return [] if _hash_of_settings(path) == file.hashes[_WHOLE_FILE] else [f"{path.name} was edited"]
        definitions = source_code.definitions_in(path)
    except source_code.UNREADABLE_ERRORS:
        return [f"{path.name} can no longer be read"]
    edits = []
    for name, recorded_hash in sorted(file.hashes.items()):
        statements = definitions.get(name, [])
        # The record does not say whether the strings were left out of the hash, so either may match.
        if recorded_hash not in (source_code.digest(statements), source_code.digest(statements, with_strings=False)):
            edits.append(f"{name} in {path.name} was edited")
    return edits
