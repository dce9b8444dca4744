"""A run's `metrics.jsonl`: adding to it as the run goes, and reading it back."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tether.storage.events import Events
from tether.storage.files import parsed, trusting, writing
from tether.training import metrics

NAME = "metrics.jsonl"


class MetricsLog:
    """One line per update, and its TensorBoard events. Lines after update `kept` belong to steps that were lost."""

    def __init__(self, run: Path, kept: int) -> None:
        self._path = run / NAME
        with writing(self._path):
            self._file = self._path.open("a+b", buffering=0)
            self._file.truncate(sum(len(text) for text, line in _lines(self._path) if line["update"] <= kept))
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


def _lines(path: Path) -> Iterator[tuple[bytes, dict[str, Any]]]:
    """A last line that was cut short, by a kill or because it is being written, is left out."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, text in enumerate(file, 1):
            if not text.endswith(b"\n"):
                return
            with trusting(f"line {number} of {path} is damaged. Remove that line."):
                line = parsed(text, metrics.VERSION, path)
                int(line["update"])
            yield text, line


def read(run: Path) -> list[dict[str, Any]]:
    return [line for _, line in _lines(run / NAME)]
