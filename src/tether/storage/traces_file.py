"""A run's `traces.json`: a typical episode of its evaluation and the worst, step by step, which its report draws."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tether.evaluation.traces import Signal, Trace
from tether.storage.files import remove, reporting_damage, write_json
from tether.storage.validation import is_number, is_string, optional, parse_versioned_json, require_entries

NAME = "traces.json"
VERSION = 1


def write(run: Path, traces: Sequence[Trace]) -> None:
    """Without traces, this removes those of an earlier evaluation."""
    if not traces:
        remove(run / NAME)
        return
    episodes = [trace._asdict() | {"signals": [signal._asdict() for signal in trace.signals]} for trace in traces]
    write_json(run / NAME, {"version": VERSION, "episodes": episodes})


def read(run: Path) -> list[Trace]:
    path = run / NAME
    if not path.exists():
        return []
    with reporting_damage(f"{path} is damaged ({{why}}). Remove it, and the report will have no traces."):
        return [_trace_of(stored) for stored in parse_versioned_json(path.read_bytes(), VERSION, path)["episodes"]]


def _trace_of(stored: dict[str, Any]) -> Trace:
    require_entries(
        stored, kind=is_string, reason=is_string, episode_return=is_number, baseline_return=optional(is_number)
    )
    require_entries(stored, time_step=optional(is_number), time_unit=optional(is_string))
    for signal in stored["signals"]:
        require_entries(
            signal,
            name=is_string,
            kind=is_string,
            values=_are_numbers,
            baseline_values=optional(_are_numbers),
            set_points=optional(_are_numbers),
            unit=optional(is_string),
            bounds=optional(lambda bounds: all(map(is_number, bounds.values()))),
        )
    return Trace(**stored)._replace(signals=[Signal(**signal) for signal in stored["signals"]])


def _are_numbers(values: Any) -> bool:
    return isinstance(values, list) and all(map(optional(is_number), values))
