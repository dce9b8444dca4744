"""Carries the ids that a user's script registered into the processes that it starts."""

import contextlib
import dataclasses
import pickle
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import load_env_creator


def packed_registry() -> list[bytes]:
    """An entry that cannot be sent is left out. If it is needed, the error on making it says so."""
    packed = []
    for spec in gym.registry.values():
        entry = spec.entry_point
        if not str(entry).startswith(("gymnasium.", "envpool.", "tether.")):
            with contextlib.suppress(Exception):
                own: Any = (
                    load_env_creator(entry) if isinstance(entry, str) and entry.startswith("__main__:") else entry
                )
                packed.append(cloudpickle.dumps(dataclasses.replace(spec, entry_point=own)))
    return packed


def adopt_registry(packed: list[bytes]) -> None:
    for entry in packed:
        with contextlib.suppress(Exception):
            spec = pickle.loads(entry)
            gym.registry.setdefault(spec.id, spec)
