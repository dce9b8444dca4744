"""Derives every seed of a run from the one that the user gave."""

import contextlib
import enum
import hashlib
import random
from collections.abc import Iterator

import numpy as np


class Stream(enum.IntEnum):
    """What a sequence of seeds is for. Each purpose has its own, so that no episode is used for two purposes."""

    TRAINING = 0
    SELECTION = 1  # the episodes that choose which checkpoint to return
    VERDICT = 2  # the episodes that decide whether a policy keeps its limits
    EVALUATION = 3  # any other evaluation
    PROBE = 4  # the trial steps of Tether's checks
    WEIGHTS = 5  # the initial weights
    UPDATES = 6
    NOISE = 7  # the sampling of actions
    IMITATION = 8
    DEMONSTRATIONS = 9
    ARGUMENTS = 10  # those of the environment that are drawn for each episode


def derive_seed(*parts: int) -> int:
    """Hash some integers into a seed of 31 bits, a size that every simulator accepts.

    With `seed + i` instead, runs with neighbouring seeds would share most of their episodes.
    """
    digest = hashlib.blake2b(",".join(str(int(part)) for part in parts).encode(), digest_size=4).digest()
    return int.from_bytes(digest) >> 1


def verdict_seed(weights_digest: str) -> int:
    """The seed of the episodes that evaluate the policy whose weights have this hexadecimal digest.

    If every policy had the same episodes, retraining until a limit is `met` would overfit to those episodes.
    """
    return int(weights_digest, 16)


def seed_global_generators(seed: int = 0) -> None:
    """Seed the global generators of NumPy and Python, so that a check can replay an environment that uses them."""
    np.random.seed(seed)
    random.seed(seed)


@contextlib.contextmanager
def restoring_global_generators() -> Iterator[None]:
    """Restore the global generators of NumPy and Python after the `with` block."""
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
