"""Records the simulator that a run was judged on, and names what has changed in it since.

There are two tests, because neither is enough alone. Hashes of the source find an edit that no short episode shows,
such as a trip threshold, and work for a simulator that ignores its seed. A replay of short episodes finds a change
that is not in the source, such as a table of data or an argument of an object.
"""

import contextlib
import itertools
import operator
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tether.envs.batch import Batch, random_actions
from tether.envs.calls import layers
from tether.envs.environment import Environment
from tether.envs.seeds import Stream, global_generators_kept, seed_global_generators
from tether.errors import TetherError
from tether.expressions.expression import Expression
from tether.storage import config, source_code, text_arguments
from tether.storage.files import is_number, is_text, require_entries
from tether.storage.identity import hashed

_SETTINGS_SUFFIXES = (".json", ".toml", ".yaml", ".yml", ".ini", ".cfg", ".xml")
_COMMENT = re.compile(rb"(?:^|\s)#[^\n]*|<!--.*?-->", re.DOTALL)
_CONTENT = "the content"
# The replay is short, so that rounding on another machine cannot grow past the tolerance.
_REPLAYED_STEPS = 50
_TOLERANCE = 1e-5
# A replay counts only if this many in a row agree.
_REPLAYS = 3

Replay = dict[str, list[float]]


@dataclass(frozen=True)
class RecordedFile:
    """`from_run` is its path as seen from the run's folder. `hashes` has one for each definition that is used."""

    path: str
    from_run: str
    hashes: dict[str, str]


@dataclass(frozen=True)
class PlantRecord:
    """`argument_files` has a hash for each argument that names a settings file. `replay` is empty if none repeats."""

    files: list[RecordedFile] = field(default_factory=list)
    arguments: dict[str, Any] = field(default_factory=dict)
    argument_files: dict[str, str] = field(default_factory=dict)
    replay: Replay = field(default_factory=dict)

    @staticmethod
    def of(environment: Environment, run: Path) -> "PlantRecord":
        """Its source and arguments. This plays no step."""
        secrets = text_arguments.texts_in(text_arguments.arguments_of(environment))
        files = []
        for file, definitions in _source_of(environment).items():
            hashes = {}
            for name, statements in definitions.items():
                texts = source_code.texts_of(statements)
                has_secret = any(_may_be_part_of(secret, text) for text in texts for secret in secrets)
                hashes[name] = source_code.digest(statements, with_text=not has_secret)
            files.append(_recorded(file, run, hashes))
        return PlantRecord(files, _arguments(environment))

    def completed(self, environment: Environment, run: Path, started: float, *, replay: bool) -> "PlantRecord":
        """With the settings files that it names, and a `replay`. A file written since it `started` is its output."""

        def is_input(file: Path) -> bool:
            return _is_settings_file(file) and file.stat().st_mtime < started

        files = list(self.files)
        for file in filter(is_input, _files_named_in_source(environment)):
            files.append(_recorded(file, run, {_CONTENT: _hash_of_settings(file)}))
        named = _files_named_in_arguments(environment)
        argument_files = {name: _hash_of_settings(file) for name, file in named.items() if is_input(file)}
        return PlantRecord(files, self.arguments, argument_files, _repeatable_replay(environment) if replay else {})

    @staticmethod
    def read(stored: Mapping[str, Any]) -> "PlantRecord":
        """Raises ValueError and the like for what no run wrote."""
        for file in stored["files"]:
            require_entries(file, path=_is_path, from_run=_is_path, hashes=lambda x: all(map(is_text, x.values())))
        require_entries(
            stored,
            arguments=lambda table: isinstance(table, dict),
            argument_files=lambda table: isinstance(table, dict),
            replay=lambda table: all(len(sums) == 2 and all(map(is_number, sums)) for sums in table.values()),
        )
        files = [RecordedFile(file["path"], file["from_run"], file["hashes"]) for file in stored["files"]]
        return PlantRecord(files, stored["arguments"], stored["argument_files"], stored["replay"])

    def as_json(self) -> dict[str, Any]:
        files = [{"path": file.path, "from_run": file.from_run, "hashes": file.hashes} for file in self.files]
        return {
            "files": files,
            "arguments": self.arguments,
            "argument_files": self.argument_files,
            "replay": self.replay,
        }

    def _found_files(self, run: Path, environment: Environment | None) -> list[tuple[RecordedFile, Path]]:
        """Each file that is at hand, with where it is now. Its project may have been moved or copied."""
        in_use = [*_source_of(environment), *_files_named_in_source(environment)] if environment else []
        found = []
        for file in self.files:
            places = filter(
                os.path.isfile, [*_namesakes(Path(file.path), in_use), run / file.from_run, Path(file.path)]
            )
            place = next(places, None)
            if place:
                found.append((file, place))
        return found

    def changes(self, run: Path, environment: Environment | None) -> list[str]:
        """What differs now, in words. Without the `environment`, only files are compared."""
        changes = [change for file, path in self._found_files(run, environment) for change in _edits(file, path)]
        if environment is None:
            return changes
        for name, value in _arguments(environment).items():
            if self.arguments.get(name, value) != value:
                changes.append(f"{name} was {self.arguments[name]}, and is now {value}")
        for name, file in _files_named_in_arguments(environment).items():
            recorded = self.argument_files.get(name)
            if recorded and _is_settings_file(file) and _hash_of_settings(file) != recorded:
                changes.append(f"the file that its argument {name} names was edited")
        if self.replay and not changes:
            differing = _differing(self.replay, _repeatable_replay(environment))
            if differing:
                changes.append(f"the same seed and actions now give a different {' and '.join(differing)}")
        return changes


def has_changed(changes: Sequence[str]) -> str:
    return f"the plant has changed since this run last used it: {'; '.join(changes)}."


def way_forward(run: Path) -> str:
    return (
        "Undo the change, or if it is meant, train on the plant as it is now and get a new verdict: "
        f"tether train --config {run / config.NAME} --start-from {run} (in Python, start_from=)"
    )


def _may_be_part_of(secret: str, text: str) -> bool:
    """A script may build a URL from a password. A word as short as a key of `info` is taken to be chance."""
    return text == secret or (len(text) >= text_arguments.SHORTEST_PIECE and text in secret)


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and "\0" not in value


def _recorded(file: Path, run: Path, hashes: dict[str, str]) -> RecordedFile:
    # On Windows, no path leads from one drive to another.
    from_run = os.path.relpath(file, run.resolve()) if file.drive == run.resolve().drive else file
    return RecordedFile(str(file), Path(from_run).as_posix(), hashes)


def _namesakes(file: Path, others: list[Path]) -> list[Path]:
    """Those of the same name. The one whose path ends most like the file's comes first."""

    def shared_parts(other: Path) -> int:
        same = map(operator.eq, reversed(file.parts), reversed(other.parts))
        return len(list(itertools.takewhile(bool, same)))

    return sorted(filter(shared_parts, others), key=shared_parts, reverse=True)


def _edits(file: RecordedFile, path: Path) -> list[str]:
    try:
        if _CONTENT in file.hashes:
            return [] if _hash_of_settings(path) == file.hashes[_CONTENT] else [f"{path.name} was edited"]
        definitions = source_code.definitions_in(path)
    except (OSError, SyntaxError, ValueError, RecursionError):
        return [f"{path.name} can no longer be read"]
    edited = []
    for name, recorded in sorted(file.hashes.items()):
        statements = definitions.get(name, [])
        if recorded not in (source_code.digest(statements), source_code.digest(statements, with_text=False)):
            edited.append(f"{name} in {path.name} was edited")
    return edited


def _source_of(environment: Environment) -> dict[Path, source_code.Definitions]:
    """What its class, its wrappers, whatever makes it and its cost functions depend on."""
    source = environment.source
    made = environment.made if isinstance(environment.made, tuple) else (environment.made,)
    objects = [layer for part in made for layer in layers(part)]
    objects += [inner for layer in objects for copy in _copies_in(layer)[:1] for inner in layers(copy)]
    objects += [cost.function for cost in environment.costs]
    objects += [value for value in source.arguments.values() if callable(value)]
    modules = []
    if isinstance(source.given, str):
        module = source.named_module()
        if module:
            modules.append(module.__name__)
            objects.append(source.named_factory())
    else:
        objects.append(source.given)
    return source_code.used_by(objects, modules)


def _copies_in(vector: Any) -> list[Any]:
    num_envs = getattr(vector, "__dict__", {}).get("envs")
    return num_envs if isinstance(num_envs, list) else []


def _arguments(environment: Environment) -> dict[str, Any]:
    arguments = text_arguments.arguments_of(environment) | {"max_episode_steps": environment.cap}
    arguments.pop("render_mode", None)
    return {str(name): text_arguments.shown(value, name) for name, value in arguments.items()}


def _is_settings_file(path: Path) -> bool:
    return path.suffix.lower() in _SETTINGS_SUFFIXES and os.path.isfile(path) and os.access(path, os.R_OK)


def _hash_of_settings(file: Path) -> str:
    return hashed(b"".join(_COMMENT.sub(b"", file.read_bytes()).split()))


def _files_named_in_source(environment: Environment) -> list[Path]:
    """The settings files that a text in its source names, beside that source or in the working folder."""
    found: set[Path] = set()
    for file, definitions in _source_of(environment).items():
        statements = [statement for each in definitions.values() for statement in each]
        names = source_code.texts_of(statements)
        folders = [file.parent, Path(environment.source.typed_in or "")]
        found.update(filter(_is_settings_file, (folder / name for folder in folders for name in names)))
    return sorted({path.resolve() for path in found})


def _files_named_in_arguments(environment: Environment) -> dict[str, Path]:
    folder = Path(environment.source.typed_in or "")
    arguments = text_arguments.arguments_of(environment)
    return {name: folder / value for name, value in arguments.items() if isinstance(value, str | Path)}


def _repeatable_replay(environment: Environment) -> Replay:
    """Empty where replays differ or fail. Other kinds of environment than a plain one are costly to open again."""
    if not environment.separate:
        return {}
    try:
        with global_generators_kept(), contextlib.closing(environment.trial_batch()) as batch:
            first, *others = [_replay(batch, environment) for _ in range(_REPLAYS)]
    except TetherError:
        return {}
    return {} if any(_differing(first, other) for other in others) else first


def _replay(batch: Batch, environment: Environment) -> Replay:
    """The sums of the positive and of the negative values of each quantity, over some steps of random actions."""
    rng = np.random.default_rng(0)
    seed_global_generators()
    batch.reset(0, Stream.PROBE)
    observations, rewards_and_costs, ages = [], [], []
    for _ in range(_REPLAYED_STEPS):
        batch.step(random_actions(batch, rng))
        observations += [part[0].astype(float).ravel() for part in batch.step_buffer.next_observation.parts]
        rewards_and_costs.append(batch.step_buffer.rewards_and_costs[0].astype(float))
        ages.append(batch.step_buffer.episode_step[0])
    rewards, *costs = np.transpose(rewards_and_costs)
    replay = {"observation": _sums(np.concatenate(observations)), "reward": _sums(rewards)}
    replay["episode length"] = _sums(np.array(ages))
    for cost, values in zip(environment.costs, costs, strict=True):
        if cost.function is None or isinstance(cost.function, Expression):
            replay[f"cost {cost.name}"] = _sums(values)
    return replay


def _sums(values: np.ndarray) -> list[float]:
    finite = values[np.isfinite(values)]
    return [float(finite[finite > 0].sum()), float(finite[finite < 0].sum())]


def _differing(one: Replay, other: Replay) -> list[str]:
    shared = [name for name in one if name in other]
    return [name for name in shared if not np.allclose(one[name], other[name], rtol=_TOLERANCE, atol=1e-9)]
