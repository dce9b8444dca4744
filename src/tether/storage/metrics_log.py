"""A run's `metrics.jsonl`, which has one line of JSON for each update."""

import itertools
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tether.storage.events import EventWriter
from tether.storage.files import reporting_damage, writing
from tether.storage.validation import is_count, is_number, is_text, parse_versioned_json, require_entries
from tether.training import metrics

NAME = "metrics.jsonl"
# A message names at most this many gaps in the metrics.
_MAX_GAPS_NAMED = 5


class MetricsLog:
    """Appends lines of metrics to a run's log, and to its TensorBoard events.

    Opening the log removes the lines after `last_kept_update`. A run that resumes from that update has lost the
    training that those lines describe.
    """

    def __init__(self, run: Path, last_kept_update: int) -> None:
        self._path = run / NAME
        with writing(self._path):
            self._file = self._path.open("a+b", buffering=0)
            kept_bytes = 0
            for line in _read_lines(self._path):
                if line.metrics["update"] <= last_kept_update:
                    kept_bytes = line.end_offset
            self._file.truncate(kept_bytes)

            self._events = EventWriter(run)
            for line in _read_lines(self._path):
                self._events.add(line.metrics)

    def add(self, line: dict[str, Any]) -> None:
        with writing(self._path):
            unwritten = json.dumps(line, allow_nan=False).encode() + b"\n"
            # An unbuffered write may take only some of the bytes.
            while unwritten:
                num_written = self._file.write(unwritten)
                unwritten = unwritten[num_written:]
            self._events.add(line)

    def sync(self) -> None:
        """Wait until the lines are on the disk. A checkpoint must never be there without the lines that led to it."""
        with writing(self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
        self._events.close()


def read(run: Path) -> list[dict[str, Any]]:
    return [line.metrics for line in _read_lines(run / NAME)]


def describe_gaps(lines: Iterable[dict[str, Any]], updates: int) -> str:
    """Name the updates from 1 to `updates` that have no line, as in "updates 2, 5 to 7". The text may be empty."""
    logged = [line["update"] for line in lines if line["update"] <= updates]
    missing_ranges = []
    for before, after in itertools.pairwise([0, *logged, updates + 1]):
        first = before + 1
        last = after - 1
        if first == last:
            missing_ranges.append(str(first))
        elif first < last:
            missing_ranges.append(f"{first} to {last}")
    if not missing_ranges:
        return ""

    noun = "updates" if updates - len(logged) > 1 else "update"
    description = f"{noun} {', '.join(missing_ranges[:_MAX_GAPS_NAMED])}"
    if len(missing_ranges) > _MAX_GAPS_NAMED:
        description += " and others"
    return description


class _Line(NamedTuple):
    metrics: dict[str, Any]
    end_offset: int  # in bytes, from the start of the file


def _read_lines(path: Path) -> Iterator[_Line]:
    """A last line with no newline is left out. It is still being written, or its process was killed."""
    if not path.exists():
        return
    end_offset = 0
    previous_update = 0
    with reporting_damage(f"cannot read {path} ({{why}})."), path.open("rb") as file:
        for number, text in enumerate(file, 1):
            end_offset += len(text)
            if not text.endswith(b"\n") or text.isspace():
                continue
            with reporting_damage(f"line {number} of {path} is damaged ({{why}}). Remove that line."):
                line = parse_versioned_json(text, metrics.VERSION, path)
                _require_valid(line, previous_update)
            previous_update = line["update"]
            yield _Line(metrics=line, end_offset=end_offset)


def _require_valid(line: dict[str, Any], previous_update: int) -> None:
    require_entries(line, update=is_count, steps=is_count)
    for name, value in line.items():
        if not is_text(name) or not _is_metric_value(value):
            raise ValueError(f"its {name!r:.40} is {value!r:.40}")
    if line["update"] <= previous_update:
        raise ValueError(f"update {line['update']} cannot follow update {previous_update}")


def _is_metric_value(value: Any) -> bool:
    """A metric is text, a scalar or a list of scalars. A scalar is a number, a bool or None."""
    if is_text(value):
        return True
    scalars = value if isinstance(value, list) else [value]
    return all(scalar is None or is_number(scalar) or isinstance(scalar, bool) for scalar in scalars)
