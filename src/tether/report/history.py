"""Reads the settings, metrics and summary in a run's folder, whether or not the run has ended."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tether import settings as declared_settings
from tether.errors import TetherError
from tether.limits.catalogue import CONSTRAINT_METHODS
from tether.limits.limit import Limit
from tether.storage import config, folder, metrics_log, text_arguments
from tether.training.plan import Options

# A table or a value beyond these sizes is data, such as a year of prices, and is abbreviated on the page.
_MAX_TABLE_ENTRIES = 32
_MAX_TABLE_DEPTH = 4
_MAX_VALUE_CHARACTERS = 500
# A larger number cannot safely be squared or drawn.
_MAX_MAGNITUDE = 1e100
_STOP_REASONS = {"target_return": "reached its target return", "callback": "stopped by its callback"}


@dataclass(frozen=True, eq=False)
class History:
    path: Path
    settings: dict[str, Any]  # flattened, with names such as `limits.heat.at_most`
    limits: dict[str, Limit]  # without their cost functions
    updates: list[dict[str, Any]]  # the metrics of each update
    summary: dict[str, Any]  # how the run ended, and its final evaluation; empty until it ends
    env_args: dict[str, Any]  # as the user gave them, so they may hold a password

    @staticmethod
    def read(given: str | os.PathLike, scores_only: bool = False) -> "History":
        """Read a run's folder. With `scores_only`, only the summary's score and statuses are checked for damage."""
        path = folder.require_run(given)
        table = config.read(path / config.NAME)
        limit_entries = config.limit_entries(table)
        limits = {name: config.without_cost(name, entry) for name, entry in limit_entries.items()}
        updates = metrics_log.read(path)
        summary = folder.read_summary(path, scores_only) or {}

        table |= _validated_numbers(table)
        without_version = {name: value for name, value in table.items() if name != "version"}
        settings = _flatten(without_version | {"limits": limit_entries})
        env_args = config.arguments_of(table)
        # Earlier releases stored the simulator's error as it was raised, so it may quote a password.
        if isinstance(summary.get("error"), str):
            summary["error"] = text_arguments.redacted(summary["error"], text_arguments.texts_in(env_args))
        return History(path=path, settings=settings, limits=limits, updates=updates, summary=summary, env_args=env_args)

    @property
    def shown_settings(self) -> dict[str, Any]:
        """The settings that a page may show. Text in the environment's arguments is hidden."""
        shown = {name: value for name, value in self.settings.items() if not name.startswith("env_args.")}
        for name, value in self.env_args.items():
            shown[f"env_args.{name}"] = value if config.is_object(value) else text_arguments.shown(value, name)
        return shown

    def series(self, metric: str) -> np.ndarray:
        """The metric at every update, with NaN where an update did not report it."""
        values = [update.get(metric) for update in self.updates]
        return np.array([value if is_plottable(value) else np.nan for value in values], float)

    def reported(self, metric: str) -> np.ndarray:
        """The metric at only those updates that reported it."""
        values = self.series(metric)
        return values[np.isfinite(values)]

    def last(self, metric: str) -> float | None:
        values = self.reported(metric)
        return float(values[-1]) if len(values) else None

    @property
    def env(self) -> str:
        return str(self.summary.get("env") or self.settings.get("env"))

    @property
    def evaluation(self) -> dict[str, Any]:
        """The final evaluation, as the summary stores it. It is empty if the run has none."""
        return self.summary.get("evaluation") or {}

    @property
    def score(self) -> float | None:
        """The mean return of the final evaluation."""
        return self.evaluation.get("mean_return")

    @property
    def mean_episode_length(self) -> float | None:
        """The mean number of steps in an episode of the final evaluation."""
        length = self.evaluation.get("mean_length")
        return length if is_plottable(length) else None

    @property
    def verdicts(self) -> dict[str, dict[str, Any]]:
        return self.evaluation.get("verdicts", {})

    @property
    def starting_controller_verdicts(self) -> dict[str, dict[str, Any]]:
        """The verdicts on the controller that the run started from, if the policy was compared with one."""
        comparison = self.evaluation.get("against") or {}
        verdicts = comparison.get("verdicts")
        # Reading the summary does not check this entry, so a damaged file may have anything there.
        if not isinstance(verdicts, dict):
            return {}
        return {name: verdict for name, verdict in verdicts.items() if isinstance(verdict, dict)}

    @property
    def gains(self) -> list[str]:
        """The lines that describe the policy's linear law, if it has one."""
        lines = self.summary.get("gains")
        return [str(line) for line in lines] if isinstance(lines, list) else []

    @property
    def is_warm_started(self) -> bool:
        """Whether the run began from the user's controller, policy or logs, and not from random weights."""
        if "start_from" in self.settings or "logs" in self.settings:
            return True
        # Only a warm-started run reports the metric `stride`, which is the fraction of each update that is applied.
        return bool(self.updates) and "stride" in self.updates[0]

    @property
    def state(self) -> str:
        """How the run ended, such as `finished` or `failed`. It is `unfinished` if the run has not ended."""
        stopped = self.summary.get("stopped", "unfinished")
        return _STOP_REASONS.get(stopped, stopped)


def is_plottable(value: Any) -> bool:
    """Whether a value from a JSON file is a finite number that is small enough to draw."""
    return type(value) in (int, float) and abs(value) < _MAX_MAGNITUDE


def _validated_numbers(table: Mapping[str, Any]) -> dict[str, Any]:
    """Check the two settings that are used in calculations. The others are only displayed, so any value will do."""
    seed = declared_settings.fields(Options)["seed"]
    max_multiplier = declared_settings.fields(CONSTRAINT_METHODS["pid"])["max_multiplier"]
    return {field.name: field.read(table[field.name]) for field in (seed, max_multiplier) if field.name in table}


def _flatten(table: Mapping[str, Any], prefix: str = "", depth: int = 0) -> dict[str, Any]:
    """Replace nested tables by dotted names. Below the top level, a large or deep table stays a single value."""
    flat: dict[str, Any] = {}
    for name, value in table.items():
        is_table = isinstance(value, Mapping)
        if is_table and (depth == 0 or (depth < _MAX_TABLE_DEPTH and len(value) <= _MAX_TABLE_ENTRIES)):
            flat |= _flatten(value, f"{prefix}{name}.", depth + 1)
        else:
            flat[prefix + name] = _abbreviate(value)
    return flat


def _abbreviate(value: Any) -> Any:
    """Replace a long value by its start and a hash. A value with NaN or infinity becomes text, as JSON has neither."""
    try:
        text = json.dumps(value, default=str, sort_keys=True, ensure_ascii=False)
    except RecursionError:
        raise TetherError("a setting is nested too deeply to be shown. Flatten it.") from None
    if len(text) > _MAX_VALUE_CHARACTERS:
        digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:8]
        return f"{text[:60]}… ({len(text):,} characters, hash {digest})"
    if not isinstance(value, str) and re.search("NaN|Infinity", text):
        return text
    return value
