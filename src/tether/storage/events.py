"""Writes metrics as TensorBoard events."""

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


class Events:
    """One event per update, written in this thread so that a full disk is noticed. It starts the file afresh."""

    def __init__(self, run: Path) -> None:
        self._file = (run / NAME).open("wb")
        self._write(Event(file_version="brain.Event:2"))

    def add(self, line: dict[str, Any]) -> None:
        values = []
        for name, value in line.items():
            if isinstance(value, str):
                values += text(name, value).value
            elif name not in _NOT_METRICS:
                named = {f"{name}/{i}": x for i, x in enumerate(value)} if isinstance(value, list) else {name: value}
                values += [Summary.Value(tag=tag, simple_value=x) for tag, x in named.items() if x is not None]
        self._write(Event(step=line["steps"], summary=Summary(value=values)))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()

    def _write(self, event: Any) -> None:
        """tensorboardX's writer waits for the disk at each flush. Events need not: resuming writes them again."""
        event.wall_time = time.time()
        body = event.SerializeToString()
        for part in struct.pack("<Q", len(body)), body:
            self._file.write(part + struct.pack("<I", masked_crc32c(part)))
        self._file.flush()
