"""A case is one chosen episode: where each thing that is drawn lies in its range, and a seed for any other chance.

Those numbers are packed into one long seed. So whatever can be reset with a seed can play a case.
"""

import re
from typing import NamedTuple

import numpy as np

from tether.errors import TetherError

# A case's seed, written in hexadecimal, is this mark, 8 digits of its own seed, and 4 digits for each share.
_MARK = "ca5eca5e"
_CODE = re.compile(rf"{_MARK}([0-9a-f]{{8}})((?:[0-9a-f]{{4}})+)")
_LEVELS = 16**4


class Case(NamedTuple):
    shares: np.ndarray  # each is between 0 and 1
    noise_seed: int

    @property
    def code(self) -> str:
        levels = np.clip(self.shares * _LEVELS, 0, _LEVELS - 1).astype(">u2")
        return f"{_MARK}{self.noise_seed:08x}{levels.tobytes().hex()}"

    @property
    def seed(self) -> int:
        return int(self.code, 16)

    @staticmethod
    def of_seed(seed: int | None, size: int) -> "Case | None":
        """None for an ordinary seed. A case must have `size` shares."""
        return Case.of_code(f"{seed:x}", size) if seed and _CODE.fullmatch(f"{seed:x}") else None

    @staticmethod
    def of_code(code: str, size: int) -> "Case":
        match = _CODE.fullmatch(str(code).strip().lower())
        if not match:
            raise TetherError(f"{code!r:.40} is not the code of a case, which begins with {_MARK}. A search gives one.")
        levels = np.frombuffer(bytes.fromhex(match[2]), ">u2")
        if len(levels) != size:
            raise TetherError(
                f"the case {code:.24}... draws {len(levels)} numbers, and an episode of this environment draws {size}. "
                "It is cut short, or was found on another environment."
            )
        return Case((levels + 0.5) / _LEVELS, int(match[1], 16))
