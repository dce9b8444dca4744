"""Checks of what was read from a stored file: its format version, and the types of its entries."""

import json
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from tether.errors import TetherError

Check = Callable[[Any], bool]


def require_version(version: Any, newest_version: int, path: Path) -> None:
    if type(version) is not int or version < 1:
        raise TetherError(
            f"{path} has the format version {version!r:.40}, which is not one. It should be {newest_version}."
        )
    if version > newest_version:
        raise TetherError(
            f"{path} is in format version {version}, and this Tether reads up to {newest_version}. Upgrade Tether."
        )


def parse_versioned_json(text: bytes | str, newest_version: int, path: Path) -> dict[str, Any]:
    content = json.loads(text)
    require_version(content["version"], newest_version, path)
    return content


def require_entries(content: Mapping[str, Any], **checks: Check) -> None:
    """Raise ValueError unless each named entry passes its check. A missing entry is checked as None.

    The error's text is a clause, which `files.reporting_damage` puts into a message about the file.
    """
    for name, check in checks.items():
        if check(content.get(name)):
            continue
        if name in content:
            raise ValueError(f"its {name} is {content[name]!r:.40}")
        raise ValueError(f"it has no {name}")


def optional(check: Check) -> Check:
    """Return a check that also accepts None, and so a missing entry."""
    return lambda value: value is None or check(value)


def is_bool(value: Any) -> bool:
    return type(value) is bool


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def is_positive_count(value: Any) -> bool:
    return is_count(value) and value > 0


def is_number(value: Any) -> bool:
    """Whether the value is an int or a float within the finite range of a float. A bool is not a number here."""
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def is_string(value: Any) -> bool:
    return isinstance(value, str)


def is_text(value: Any) -> bool:
    """Whether the value is a string that UTF-8 can encode. One with half of a surrogate pair cannot be encoded."""
    return isinstance(value, str) and (value.isascii() or not re.search("[\ud800-\udfff]", value))


def is_dict(value: Any) -> bool:
    return isinstance(value, dict)
