"""Reads one environment's info out of a Gymnasium vector's, and keeps the vector from corrupting it."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np


class InfoRow(Mapping):
    """One environment's view of a vector's info.

    A vector's info has an array under each `key`, and a mask under `_key` that says which environments gave a value.
    """

    def __init__(self, info: Mapping, env_index: int | np.integer) -> None:
        self._info = info
        self._env_index = env_index

    def __getitem__(self, key: str) -> Any:
        has_value = self._info.get(f"_{key}")
        if has_value is not None and not has_value[self._env_index]:
            raise KeyError(key)
        value = self._info[key]
        if isinstance(value, Mapping):
            return InfoRow(value, self._env_index)
        if isinstance(value, list | tuple) or np.ndim(value):
            return value[self._env_index]
        # A wrapper around the vector may add a single value, which applies to all environments.
        return value

    def __iter__(self) -> Iterator[str]:
        return (key for key in self._info if not str(key).startswith("_") and key in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def to_dict(self) -> dict:
        return {key: value.to_dict() if isinstance(value, InfoRow) else value for key, value in self.items()}


def patch_info_merging(vector: Any) -> None:
    """Correct two faults in the private method with which an unwrapped vector merges its environments' infos.

    Gymnasium gives each array the type of the first environment's value, so costs of 0 and 0.7 would become 0 and 0.
    It also keeps a final observation without copying it, although the reset that follows may write over it. Both
    happen before `step` returns, so no wrapper could recover the true values.
    """
    add_info = vector._add_info

    def add_info_without_loss(merged: dict, info: dict, env_index: int) -> dict:
        for key, value in info.items():
            array = merged.get(key)
            if isinstance(array, np.ndarray) and array.dtype.kind in "biuf" and np.asarray(value).dtype.kind in "iuf":
                merged[key] = array.astype(np.result_type(array, np.asarray(value)), copy=False)
        if "final_obs" in info:
            info = {**info, "final_obs": copy.deepcopy(info["final_obs"])}
        return add_info(merged, info, env_index)

    vector._add_info = add_info_without_loss


def restore_info_merging(vector: Any) -> None:
    vars(vector).pop("_add_info", None)
