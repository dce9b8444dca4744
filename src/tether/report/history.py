"""What a run folder says about its run, whether or not that has ended."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tether import settings as declared
from tether.errors import TetherError
from tether.limits.catalogue import CONSTRAINT_METHODS
from tether.limits.limit import Limit
from tether.storage import config, folder, metrics_log, text_arguments
from tether.training.plan import Options

# A table with more entries than this or deeper, and a value of more characters, is data and not settings.
_MOST_ENTRIES, _DEEPEST, _LONGEST = 32, 4, 500
# Beyond this a figure can be neither squared nor drawn.
HUGE = 1e100
_ENDINGS = {"target_return": "reached its target return", "callback": "stopped by its callback"}


@dataclass(frozen=True, eq=False)
class History:
    """`settings` is flat, with names such as `limits.heat.at_most`. `summary` is empty until the run ends."""

    path: Path
    settings: dict[str, Any]
    limits: dict[str, Limit]  # without their costs
    lines: list[dict[str, Any]]
    summary: dict[str, Any]
    arguments: dict[str, Any]  # the environment's, with their text

    @staticmethod
    def read(given: str | os.PathLike, scores_only: bool = False) -> "History":
        path = folder.require_run(given)
        table = config.read(path / config.NAME)
        entries = config.limit_entries(table)
        limits = {name: config.without_cost(name, entry) for name, entry in entries.items()}
        lines, summary = metrics_log.read(path), folder.read_summary(path, scores_only) or {}
        # The settings that are reckoned with, and not only shown.
        numbers = declared.fields(Options)["seed"], declared.fields(CONSTRAINT_METHODS["pid"])["max_multiplier"]
        table |= {field.name: field.read(table[field.name]) for field in numbers if field.name in table}
        settings = _flat({name: value for name, value in table.items() if name != "version"} | {"limits": entries})
        arguments = config.arguments_of(table)
        # A run of an earlier release has its error as the simulator gave it.
        if isinstance(summary.get("error"), str):
            summary["error"] = text_arguments.redacted(summary["error"], text_arguments.texts_in(arguments))
        return History(path, settings, limits, lines, summary, arguments)

    @property
    def shown_settings(self) -> dict[str, Any]:
        """The settings that a page may show, which leaves out the text of the environment's arguments."""
        shown = {name: value for name, value in self.settings.items() if not name.startswith("env_args.")}
        for name, value in self.arguments.items():
            shown[f"env_args.{name}"] = value if config.is_object(value) else text_arguments.shown(value, name)
        return shown

    def series(self, name: str) -> np.ndarray:
        """A figure at each update; NaN where the update has none."""
        values: Any = (line.get(name) for line in self.lines)
        return np.array(
            [value if type(value) in (int, float) and abs(value) < HUGE else np.nan for value in values], float
        )

    def known(self, name: str) -> np.ndarray:
        """A figure at the updates that have it."""
        values = self.series(name)
        return values[np.isfinite(values)]

    def last(self, name: str) -> float | None:
        values = self.known(name)
        return float(values[-1]) if len(values) else None

    @property
    def env(self) -> str:
        return str(self.summary.get("env") or self.settings.get("env"))

    @property
    def evaluation(self) -> dict[str, Any]:
        return self.summary.get("evaluation") or {}

    @property
    def score(self) -> float | None:
        """The mean return of the final evaluation."""
        return self.evaluation.get("mean_return")

    @property
    def verdicts(self) -> dict[str, dict[str, Any]]:
        return self.evaluation.get("verdicts", {})

    @property
    def started(self) -> bool:
        """From something that the user had, and not from fresh weights."""
        return bool({"start_from", "logs"} & self.settings.keys()) or any("stride" in line for line in self.lines[:1])

    @property
    def state(self) -> str:
        stopped = self.summary.get("stopped", "unfinished")
        return _ENDINGS.get(stopped, stopped)


def _flat(table: Mapping[str, Any], prefix: str = "", depth: int = 0) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in table.items():
        if isinstance(value, Mapping) and (not depth or (depth < _DEEPEST and len(value) <= _MOST_ENTRIES)):
            flat |= _flat(value, f"{prefix}{name}.", depth + 1)
        else:
            flat[prefix + name] = _shown(value)
    return flat


def _shown(value: Any) -> Any:
    """Data is known by its start and a checksum. That, and what JSON has no number for, becomes text."""
    try:
        text = json.dumps(value, default=str, sort_keys=True, ensure_ascii=False)
    except RecursionError:
        raise TetherError("a setting is nested too deeply to be shown. Flatten it.") from None
    if len(text) > _LONGEST:
        digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]
        return f"{text[:60]}… ({len(text):,} characters, hash {digest})"
    return text if not isinstance(value, str) and re.search("NaN|Infinity", text) else value
