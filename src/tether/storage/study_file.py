"""A study's `study.json`: what it is a study of, and what it has found that no run folder holds."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tether.errors import TetherError
from tether.storage import folder
from tether.storage.files import is_count, parsed, require_entries, trusting, write_json
from tether.storage.identity import described, hashed, of_file

NAME = "study.json"
VERSION = 1
# These change how runs are carried out, and not what they learn.
_FREE = ("workers", "checkpoint_seconds", "device", "render")


@dataclass
class StudyFile:
    """`trials` are those of a search. `best` names the run that was judged again, with that `evaluation`."""

    subject: dict[str, Any]
    trials: list[dict[str, Any]] = field(default_factory=list)
    looks: int = 0
    best: dict[str, Any] | None = None
    findings: list[str] = field(default_factory=list)

    @staticmethod
    def of(kind: str, table: Mapping[str, Any], vary: Mapping[str, Any], files: Mapping[str, Path]) -> "StudyFile":
        """It is also of what is in the `files` that its settings name."""
        own = {name: value for name, value in table.items() if name not in _FREE}
        own |= {f"{name} file's hash": of_file(path) for name, path in files.items()}
        return StudyFile({"kind": kind, **described(own), "vary": [[key, described(x)] for key, x in vary.items()]})

    @property
    def digest(self) -> str:
        return hashed(json.dumps(self.subject, sort_keys=True).encode())

    def require_place(self, path: Path) -> None:
        if not (path / NAME).exists():
            folder.require_free(path)

    def carrying_on(self, path: Path) -> "StudyFile":
        """Refuses a folder that holds another study."""
        if not (file := path / NAME).exists():
            return self
        with trusting(f"{file} is damaged ({{why}}). Its runs are whole; choose another folder for the study."):
            content = parsed(file.read_bytes(), VERSION, file)
            require_entries(content, looks=is_count, subject=lambda x: isinstance(x, dict))
            for trial in content["trials"]:
                require_entries(
                    trial, places=lambda x: all(map(is_count, x.values())), pruned=lambda x: type(x) is bool
                )
            stored = StudyFile(**{name: content[name] for name in asdict(self)})
        for name in dict.fromkeys([*self.subject, *stored.subject]):
            if (now := self.subject.get(name)) != (had := stored.subject.get(name)):
                raise TetherError(
                    f"{path} holds another study: its {name} is {had or 'not given'!s:.200}, "
                    f"and this one's is {now or 'not given'!s:.200}. Choose another folder."
                )
        return stored

    def write(self, path: Path) -> None:
        write_json(path / NAME, {"version": VERSION, **asdict(self)})
