"""Observation and action spaces as plain data, on which environments, networks and policy files agree.

A nested space, such as a Dict of Boxes, is described as a flat tuple of its arrays. Each is called a leaf.
"""

from tether.spaces.actions import LAST_ACTION, Actions
from tether.spaces.entries import Entries
from tether.spaces.leaves import MAX_FLOAT32, Leaf, channel_axis, has_varied, nest, port_names
from tether.spaces.observations import ADDED_PATH, MASK_KEYS, TRUE_STATE, Observation, Spaces

__all__ = [
    "ADDED_PATH",
    "LAST_ACTION",
    "MASK_KEYS",
    "MAX_FLOAT32",
    "TRUE_STATE",
    "Actions",
    "Entries",
    "Leaf",
    "Observation",
    "Spaces",
    "channel_axis",
    "has_varied",
    "nest",
    "port_names",
]
