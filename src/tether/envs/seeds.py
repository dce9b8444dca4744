"""Derives every seed of a run from the one that the user gave."""

import contextlib
import enum
import hashlib
import random
from collections.abc import Iterator

import numpy as np


class Stream(enum.IntEnum):
    """Each purpose has seeds of its own, so no episode is used for two."""

    TRAINING = 0
    SELECTION = 1
    VERDICT = 2
    EVALUATION = 3
    PROBE = 4
    WEIGHTS = 5
    UPDATES = 6
    NOISE = 7
    IMITATION = 8
    LESSONS = 9


def derive(*parts: int) -> int:
    """A 31-bit seed, which every simulator takes. Unlike `seed + i`, neighbouring runs share none."""
    digest = hashlib.blake2b(",".join(str(int(part)) for part in parts).encode(), digest_size=4).digest()
    return int.from_bytes(digest) >> 1


def own_seed(weights: str) -> int:
    """The seed of the episodes that judge the policy with this digest.

    If all policies had the same episodes, retraining until one is `met` would fit a policy to those episodes.
    """
    return int(weights, 16)


def seed_global_generators(seed: int = 0) -> None:
    """So that a probe can repeat an environment that draws from them."""
    np.random.seed(seed)
    random.seed(seed)


@contextlib.contextmanager
def global_generators_kept() -> Iterator[None]:
    states = np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        np.random.set_state(states[0])
        random.setstate(states[1])
