"""A run's `metrics.jsonl`: adding to it as the run goes, and reading it back."""

import itertools
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tether.storage.events import Events
from tether.storage.files import is_count, is_number, is_text, parsed, reporting_damage, require_entries, writing
from tether.training import metrics

NAME = "metrics.jsonl"


class MetricsLog:
    """One line per update, and its TensorBoard events. Lines after update `kept` belong to steps that were lost."""

    def __init__(self, run: Path, kept: int) -> None:
        self._path = run / NAME
        with writing(self._path):
            self._file = self._path.open("a+b", buffering=0)
            self._file.truncate(max((end for end, line in _lines(self._path) if line["update"] <= kept), default=0))
            self._events = Events(run)
            for _, line in _lines(self._path):
                self._events.add(line)

    def add(self, line: dict[str, Any]) -> None:
        with writing(self._path):
            text = json.dumps(line, allow_nan=False).encode() + b"\n"
            while text:
                text = text[self._file.write(text) :]
            self._events.add(line)

    def sync(self) -> None:
        """A checkpoint must never be on the disk without the lines that led to it."""
        with writing(self._path):
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
        self._events.close()


def _lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each with the byte at which it ends. A last one that a kill cut short, or that is being written, is left out."""
    if not path.exists():
        return
    end = before = 0
    with reporting_damage(f"cannot read {path} ({{why}})."), path.open("rb") as file:
        for number, text in enumerate(file, 1):
            end += len(text)
            if not text.endswith(b"\n") or text.isspace():
                continue
            with reporting_damage(f"line {number} of {path} is damaged ({{why}}). Remove that line."):
                line = parsed(text, metrics.VERSION, path)
                require_entries(line, update=is_count, steps=is_count)
                for name, value in line.items():
                    if not is_text(name) or not _is_figure(value):
                        raise ValueError(f"its {name!r:.40} is {value!r:.40}")
                if line["update"] <= before:
                    raise ValueError(f"update {line['update']} cannot follow update {before}")
            before = line["update"]
            yield end, line


def _is_figure(value: Any) -> bool:
    numbers = value if isinstance(value, list) else [value]
    return is_text(value) or all(x is None or is_number(x) or isinstance(x, bool) for x in numbers)


def read(run: Path) -> list[dict[str, Any]]:
    return [line for _, line in _lines(run / NAME)]


def gaps(lines: Iterable[dict[str, Any]], updates: int) -> str:
    """In words, those of so many first updates that have no line. It is empty if all have one."""
    logged = [line["update"] for line in lines if line["update"] <= updates]
    edges = [0, *logged, updates + 1]
    spans = [f"{a + 1} to {b - 1}" if b - a > 2 else str(a + 1) for a, b in itertools.pairwise(edges) if b - a > 1]
    if not spans:
        return ""
    return f"update{'s' * (updates - len(logged) > 1)} {', '.join(spans[:5])}{' and others' * (len(spans) > 5)}"
