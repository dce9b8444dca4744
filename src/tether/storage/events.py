"""Writes a run's metrics as TensorBoard events."""

import contextlib
import struct
import time
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c
from tensorboardX.summary import text

NAME = "events.out.tfevents.tether"
_NOT_METRICS = ("version", "update", "steps")


class EventWriter:
    """Starts a run's event file afresh, and adds one event for each update.

    tensorboardX's own writer is not used, for two reasons. Writing in the caller's thread lets the run notice a full
    disk. And that writer waits for the disk at each flush, which is needless, because resuming rewrites the events.
    """

    def __init__(self, run: Path) -> None:
        self._file = (run / NAME).open("wb")
        self._write(Event(file_version="brain.Event:2"))

    def add(self, line: dict[str, Any]) -> None:
        values = []
        for name, value in line.items():
            if isinstance(value, str):
                values += text(name, value).value
            elif name not in _NOT_METRICS:
                values += _scalars(name, value)
        self._write(Event(step=line["steps"], summary=Summary(value=values)))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()

    def _write(self, event: Any) -> None:
        """Write a TFRecord: the length and then the body, each followed by its checksum."""
        event.wall_time = time.time()
        body = event.SerializeToString()
        length = struct.pack("<Q", len(body))
        for part in (length, body):
            self._file.write(part + struct.pack("<I", masked_crc32c(part)))
        self._file.flush()


def _scalars(name: str, value: Any) -> list[Any]:
    """A list becomes one scalar for each entry, tagged "name/0", "name/1" and so on. None is left out."""
    if isinstance(value, list):
        by_tag = {f"{name}/{index}": number for index, number in enumerate(value)}
    else:
        by_tag = {name: value}
    return [Summary.Value(tag=tag, simple_value=number) for tag, number in by_tag.items() if number is not None]
