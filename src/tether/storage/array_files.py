"""Reading and checksumming Tether's safetensors files.

Each such file holds named arrays. Its metadata has an entry "tether", which is a JSON description of the arrays.
"""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import safe_open

from tether.storage.validation import parse_versioned_json

Arrays = dict[str, np.ndarray]


class ArrayFile(NamedTuple):
    arrays: Arrays
    description: dict[str, Any]  # the entry "tether" of the metadata, parsed
    metadata: dict[str, str]


def read_arrays(path: Path, newest_version: int) -> ArrayFile:
    with safe_open(path, "numpy") as file:
        metadata = file.metadata() or {}
        description = parse_versioned_json(metadata["tether"], newest_version, path)
        return ArrayFile(arrays=file.get_tensors(), description=description, metadata=metadata)


def checksum(arrays: Mapping[str, np.ndarray], description: str, with_headers: bool = True) -> str:
    """Return the CRC-32 of a description and its arrays. An array's header is its name, type and shape."""
    crc = zlib.crc32(description.encode())
    for name, array in sorted(arrays.items()):
        if with_headers:
            header = f"{name} {array.dtype.name} {list(array.shape)}"
            crc = zlib.crc32(header.encode(), crc)
        crc = zlib.crc32(array.reshape(-1).view(np.uint8).data, crc)
    return str(crc)
