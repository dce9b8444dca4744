"""What a run folder says about its run, whether or not that has ended."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tether.errors import TetherError
from tether.limits.limit import Limit
from tether.storage import config, folder, metrics_log

_ENDINGS = {"target_return": "reached its target return", "callback": "stopped by its callback"}


@dataclass(frozen=True, eq=False)
class History:
    """`settings` is flat, with names such as `limits.heat.at_most`. `summary` is empty until the run ends."""

    path: Path
    settings: dict[str, Any]
    limits: dict[str, Limit]  # without their costs
    lines: list[dict[str, Any]]
    summary: dict[str, Any]

    @staticmethod
    def read(given: str | os.PathLike) -> "History":
        path = folder.require_run(given)
        table = config.read(path / config.NAME)
        entries = config.limit_entries(table)
        limits = {name: config.without_cost(name, entry) for name, entry in entries.items()}
        try:
            lines, summary = metrics_log.read(path), folder.read_summary(path) or {}
        except OSError as error:
            raise TetherError(f"cannot read {error.filename}: {error.strerror}.") from error
        settings = _flat({name: value for name, value in table.items() if name != "version"} | {"limits": entries})
        return History(path, settings, limits, lines, summary)

    def series(self, name: str) -> np.ndarray:
        """A figure at each update; NaN where the update has none."""
        values = (line.get(name) for line in self.lines)
        return np.array([value if type(value) in (int, float) else np.nan for value in values], float)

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
    def state(self) -> str:
        stopped = self.summary.get("stopped", "unfinished")
        return _ENDINGS.get(stopped, stopped)


def _flat(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in table.items():
        flat |= _flat(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {prefix + name: value}
    return flat
