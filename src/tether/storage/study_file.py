"""A study's `study.json`: what the study is about, and the results that none of its runs' folders holds.

A study is a sweep or a search over settings. An environment's arguments may be passwords, so the file holds only keyed
hashes of them, which cannot be used to guess them. The key is in a separate file.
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
from tether.storage import config, folder, identity
from tether.storage.files import atomic_write, reporting_damage, write_json
from tether.storage.validation import (
    is_bool,
    is_count,
    is_dict,
    is_positive_count,
    is_text,
    parse_versioned_json,
    require_entries,
)

NAME = "study.json"
KEY = "study.key"
BEST_SETTINGS = "best.toml"
VERSION = 2
# These settings change how runs are carried out, and not what they learn. A study may continue with other values.
_CHANGEABLE_SETTINGS = ("workers", "checkpoint_seconds", "device", "render")
_KEYED_HASH_PREFIX = "keyed hash "
# The names that version 1 gave to the folders of a study's runs.
_VERSION_1_RUN_NAME = re.compile(r"trial\d+|((\d+-.*|defaults|winner\d+)-)?seed\d+")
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
    """What a study keeps between one call and the next. In the methods, `path` is the study's folder.

    The risk is the allowed chance of falsely calling a limit `met`. All the verdicts of a study share one risk, so most
    of these fields record which runs and tests have had a share.

    Attributes:
        subject: Describes the study's kind, its settings and what it varies. Only this is known before the folder is
            read, and a study continues only if it is unchanged.
        planned_runs: How many runs the first call planned.
        runs: The runs' names, in the order in which each got its share of the risk.
        ended: The runs whose verdicts have been seen.
        unshared: The runs that date from version 1, each of which took the whole risk.
        trials: For each trial of a search, its point in the search space ("places"), and whether it was "pruned".
        confirmations: For each winning trial that was tested, its number and the number of seeds.
        settings_hash: The keyed hash of `best.toml`, as the search wrote it.
        looks: How many times a best run has been evaluated again.
        best: Identifies the last such run, and holds its evaluation.
        findings: The study's conclusions, as sentences.
        key: The key of the keyed hashes.
    """

    subject: dict[str, Any]
    planned_runs: int = 1
    runs: list[str] = field(default_factory=list)
    ended: list[str] = field(default_factory=list)
    unshared: list[str] = field(default_factory=list)
    trials: list[dict[str, Any]] = field(default_factory=list)
    confirmations: list[list[int]] = field(default_factory=list)
    settings_hash: str | None = None
    looks: int = 0
    best: dict[str, Any] | None = None
    findings: list[str] = field(default_factory=list)
    key: str = field(default_factory=_new_key, repr=False)

    @staticmethod
    def of(kind: str, table: Mapping[str, Any], vary: Mapping[str, Any], files: Mapping[str, Path]) -> "StudyFile":
        """Describe a new study. `files` are the files that its settings name, whose content is part of its subject."""
        fixed = {name: value for name, value in table.items() if name not in _CHANGEABLE_SETTINGS}
        fixed |= {f"{name} file's hash": identity.file_hash(path) for name, path in files.items()}
        varied = [[name, identity.described(values)] for name, values in vary.items()]
        return StudyFile(subject={"kind": kind, **identity.described(fixed), "vary": varied})

    def require_study_or_free(self, path: Path) -> None:
        """Refuse a folder that holds something other than a study."""
        if not (path / NAME).exists():
            folder.require_free(path)

    def continued(self, path: Path) -> "StudyFile":
        """Return this study with the progress that is stored in the folder. Refuse a folder that holds another."""
        if not (path / NAME).exists():
            return self
        stored = _read(path, self.subject)
        wanted = stored._with_secrets_hashed(self.subject)
        for name in wanted | stored.subject:
            if wanted.get(name) != stored.subject.get(name):
                raise _another_study_error(path, name, stored.subject.get(name), wanted.get(name))
        return dataclasses.replace(stored, subject=self.subject)

    def write(self, path: Path) -> None:
        if not (path / KEY).exists():
            with atomic_write(path / KEY) as scratch:
                scratch.write_text(self.key)
        content = {stored_name: getattr(self, field_name) for field_name, stored_name in _STORED_NAMES.items()}
        content["subject"] = self._with_secrets_hashed(self.subject)
        write_json(path / NAME, {"version": VERSION, **content})

    def index_of(self, run: Path) -> int:
        """Return the run's index among the runs that share the risk, and give it the next index if it has none.

        A run whose folder was removed after its verdict has used up its share, so it gets a new index.
        """
        if run.name in self.ended and not (run / config.NAME).exists():
            self.ended.remove(run.name)
            self.runs[self.runs.index(run.name)] = ""  # the old index stays taken
        if run.name not in self.runs:
            self.runs.append(run.name)
        return self.runs.index(run.name)

    def hash_of_settings(self, path: Path) -> str | None:
        file = path / BEST_SETTINGS
        return self._keyed_hash(file.read_bytes()) if file.is_file() else None

    def require_own_settings(self, path: Path) -> None:
        """Refuse to replace a `best.toml` that the user has written or edited."""
        if not (path / BEST_SETTINGS).exists():
            return
        if self.settings_hash is None or self.hash_of_settings(path) != self.settings_hash:
            raise TetherError(
                f"{path / BEST_SETTINGS} is not as this search wrote it, and would be lost. "
                "Move it, and run this again."
            )

    def _keyed_hash(self, data: bytes) -> str:
        return _KEYED_HASH_PREFIX + hmac.new(self.key.encode(), data, "sha256").hexdigest()[:16]

    def _with_secrets_hashed(self, subject: Mapping[str, Any]) -> dict[str, Any]:
        """Put a keyed hash in place of each entry that may hold an environment's argument, or a plain hash of one."""
        entries = {name: value for name, value in subject.items() if name != "env_args"}
        entries |= {f"env_args.{name}": value for name, value in subject.get("env_args", {}).items()}
        for name, value in entries.items():
            text = json.dumps([name, value], sort_keys=True)
            if name == "registration" or '"env_args.' in text or identity.HASH_SEPARATOR in text:
                entries[name] = self._keyed_hash(text.encode())
        return entries


def _read(path: Path, wanted_subject: Mapping[str, Any]) -> StudyFile:
    """Read the study in a folder. The result's subject has keyed hashes in place of its secrets."""
    file = path / NAME
    with reporting_damage(f"{file} is damaged ({{why}}). Its runs are whole; choose another folder for the study."):
        content = parse_versioned_json(file.read_bytes(), VERSION, file)
        require_entries(content, looks=is_count, subject=is_dict)
        for trial in content["trials"]:
            require_entries(trial, places=lambda places: all(map(is_count, places.values())), pruned=is_bool)
        key = (path / KEY).read_text().strip() if (path / KEY).exists() else _new_key()
        if content["version"] == 1:
            return _from_version_1(content, path, key, wanted_subject)

        require_entries(
            content,
            planned_runs=is_positive_count,
            runs=_is_list_of_names,
            unshared=_is_list_of_names,
            confirmations=lambda confirmations: isinstance(confirmations, list),
            ended=lambda ended: _is_list_of_names(ended) and set(ended) <= set(content["runs"]),
        )
        fields = {field_name: content[stored_name] for field_name, stored_name in _STORED_NAMES.items()}
        return StudyFile(**fields, key=key)


def _is_list_of_names(value: Any) -> bool:
    return isinstance(value, list) and all(map(is_text, value))


def _from_version_1(content: Mapping[str, Any], path: Path, key: str, wanted_subject: Mapping[str, Any]) -> StudyFile:
    """The findings and the best run's verdict of version 1 claimed too much. They are dropped, and made again."""
    subject = dict(content["subject"])
    # The hash of a `Policy` covers Tether's own attribute names, which have changed. So it cannot be compared.
    if _describes_policy(subject.get("start_from")) and _describes_policy(wanted_subject.get("start_from")):
        subject["start_from"] = wanted_subject["start_from"]

    folder_names = [file.parent.name for file in path.glob(f"*/{config.NAME}")]
    runs = sorted(name for name in folder_names if _VERSION_1_RUN_NAME.fullmatch(name))
    study = StudyFile(subject={}, unshared=runs, trials=content["trials"], key=key)
    study.subject = study._with_secrets_hashed(subject)
    search_wrote_settings = any(finding.startswith(f"{BEST_SETTINGS} has") for finding in content["findings"])
    if search_wrote_settings:
        study.settings_hash = study.hash_of_settings(path)
    return study


def _describes_policy(description: Any) -> bool:
    """A `Run` counts too, because it holds a `Policy`."""
    return str(description).partition(identity.HASH_SEPARATOR)[0] in ("Policy", "Run")


def _another_study_error(path: Path, name: str, stored: Any, wanted: Any) -> TetherError:
    if str(stored).startswith(_KEYED_HASH_PREFIX) or str(wanted).startswith(_KEYED_HASH_PREFIX):
        difference = f"its {name} is not this one's"
        if not (path / KEY).exists():
            difference += f", or {KEY} is missing from it"
    else:
        difference = f"its {name} is {stored or 'not given'!s:.200}, and this one's is {wanted or 'not given'!s:.200}"
    return TetherError(f"{path} holds another study: {difference}. Choose another folder.")
