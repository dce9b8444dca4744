"""A study's `study.json`: what it is a study of, and what it has found that no run folder holds.

An environment's arguments may be passwords. So the file tells them apart only by keyed hashes, and the key is kept
in a file of its own. Without the key, nothing can be guessed from them.
"""

import dataclasses
import hmac
import json
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tether.errors import TetherError
from tether.storage import config, folder
from tether.storage.files import atomic_write, is_count, is_text, parsed, reporting_damage, require_entries, write_json
from tether.storage.identity import described, of_file

NAME = "study.json"
KEY = "study.key"
SETTINGS = "best.toml"
VERSION = 2
# These change how runs are carried out, and not what they learn.
_FREE = ("workers", "checkpoint_seconds", "device", "render")
_HASHED = "keyed hash "
# Each field's name in the code, and its name in the file.
_STORED_NAMES = {
    "subject": "subject",
    "planned_runs": "planned_runs",
    "runs": "runs",
    "ended": "ended",
    "unshared": "unshared",
    "trials": "trials",
    "confirmations": "confirmations",
    "settings_hash": "settings_hash",
    "looks": "looks",
    "best": "best",
    "findings": "findings",
}


def _new_key() -> str:
    return secrets.token_hex(32)


@dataclass
class StudyFile:
    """What a study keeps between calls. Only its `subject` is known before its folder is read."""

    subject: dict[str, Any]
    planned_runs: int = 1  # by the first call
    runs: list[str] = field(default_factory=list)  # their names, in the order in which each got its share of the risk
    ended: list[str] = field(default_factory=list)  # the runs whose verdicts have been seen
    unshared: list[str] = field(default_factory=list)  # runs of version 1, which took the whole risk each
    trials: list[dict[str, Any]] = field(default_factory=list)  # of a search
    confirmations: list[list[int]] = field(default_factory=list)  # each winner that was tested, and on how many seeds
    settings_hash: str | None = None  # of best.toml, as the search wrote it
    looks: int = 0  # how often a best run has been judged again
    best: dict[str, Any] | None = None  # which run that last was, with its evaluation
    findings: list[str] = field(default_factory=list)
    key: str = field(default_factory=_new_key, repr=False)

    @staticmethod
    def of(kind: str, table: Mapping[str, Any], vary: Mapping[str, Any], files: Mapping[str, Path]) -> "StudyFile":
        """It is also of what is in the `files` that its settings name."""
        own = {name: value for name, value in table.items() if name not in _FREE}
        own |= {f"{name} file's hash": of_file(path) for name, path in files.items()}
        return StudyFile({"kind": kind, **described(own), "vary": [[key, described(x)] for key, x in vary.items()]})

    def require_place(self, path: Path) -> None:
        if not (path / NAME).exists():
            folder.require_free(path)

    def continued(self, path: Path) -> "StudyFile":
        """The study as the folder has it. Refuses a folder that holds another study."""
        if not (path / NAME).exists():
            return self
        stored = _read(path)
        wanted = stored._hidden(self.subject)
        for name in dict.fromkeys([*wanted, *stored.subject]):
            if wanted.get(name) != stored.subject.get(name):
                raise _another_study(path, name, stored.subject.get(name), wanted.get(name))
        return dataclasses.replace(stored, subject=self.subject)

    def write(self, path: Path) -> None:
        if not (path / KEY).exists():
            with atomic_write(path / KEY) as scratch:
                scratch.write_text(self.key)
        content = {name: getattr(self, field_name) for field_name, name in _STORED_NAMES.items()}
        content["subject"] = self._hidden(self.subject)
        write_json(path / NAME, {"version": VERSION, **content})

    def index_of(self, run: Path) -> int:
        """The run's place among those that share the risk. One that was removed after its verdict needs a new place."""
        if run.name in self.ended and not (run / config.NAME).exists():
            self.ended.remove(run.name)
            self.runs[self.runs.index(run.name)] = ""
        if run.name not in self.runs:
            self.runs.append(run.name)
        return self.runs.index(run.name)

    def hash_of_settings(self, path: Path) -> str | None:
        file = path / SETTINGS
        return self._hash(file.read_bytes()) if file.is_file() else None

    def require_own_settings(self, path: Path) -> None:
        if (path / SETTINGS).exists() and self.hash_of_settings(path) != (self.settings_hash or ""):
            raise TetherError(
                f"{path / SETTINGS} is not as this search wrote it, and would be lost. Move it, and run this again."
            )

    def _hash(self, data: bytes) -> str:
        return _HASHED + hmac.new(self.key.encode(), data, "sha256").hexdigest()[:16]

    def _hidden(self, subject: Mapping[str, Any]) -> dict[str, Any]:
        """With a keyed hash in place of whatever may hold an environment's arguments, or a plain hash of them."""
        entries = {name: value for name, value in subject.items() if name != "env_args"}
        entries |= {f"env_args.{name}": value for name, value in subject.get("env_args", {}).items()}
        for name, value in entries.items():
            text = json.dumps([name, value], sort_keys=True)
            if name == "registration" or '"env_args.' in text or " with the hash " in text:
                entries[name] = self._hash(text.encode())
        return entries


def _read(path: Path) -> StudyFile:
    """Its subject is as the file has it, with keyed hashes."""
    file = path / NAME
    with reporting_damage(f"{file} is damaged ({{why}}). Its runs are whole; choose another folder for the study."):
        content = parsed(file.read_bytes(), VERSION, file)
        require_entries(content, looks=is_count, subject=lambda x: isinstance(x, dict))
        for trial in content["trials"]:
            require_entries(trial, places=lambda x: all(map(is_count, x.values())), pruned=lambda x: type(x) is bool)
        key = (path / KEY).read_text().strip() if (path / KEY).exists() else _new_key()
        if content.pop("version") == 1:
            return _from_version_1(content, path, key)
        require_entries(content, planned_runs=lambda x: is_count(x) and x > 0)
        require_entries(content, runs=_is_names, unshared=_is_names, confirmations=lambda x: isinstance(x, list))
        require_entries(content, ended=lambda x: _is_names(x) and set(x) <= set(content["runs"]))
        return StudyFile(**{field_name: content[name] for field_name, name in _STORED_NAMES.items()}, key=key)


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(map(is_text, value))


def _from_version_1(content: Mapping[str, Any], path: Path, key: str) -> StudyFile:
    """Its findings and its best run's verdict are dropped. They claimed too much, and are made again."""
    folders = (settings.parent.name for settings in path.glob(f"*/{config.NAME}"))
    runs = sorted(name for name in folders if re.fullmatch(r"trial\d+|((\d+-.*|defaults|winner\d+)-)?seed\d+", name))
    file = StudyFile({}, unshared=runs, trials=content["trials"], key=key)
    file.subject = file._hidden(content["subject"])
    if any(line.startswith(f"{SETTINGS} has") for line in content["findings"]):
        file.settings_hash = file.hash_of_settings(path)
    return file


def _another_study(path: Path, name: str, had: Any, wanted: Any) -> TetherError:
    difference = f"its {name} is {had or 'not given'!s:.200}, and this one's is {wanted or 'not given'!s:.200}"
    if str(had).startswith(_HASHED) or str(wanted).startswith(_HASHED):
        difference = f"its {name} is not this one's"
        if not (path / KEY).exists():
            difference += f", or {KEY} is missing from it"
    return TetherError(f"{path} holds another study: {difference}. Choose another folder.")
