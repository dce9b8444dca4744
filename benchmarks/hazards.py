"""Safety-Gymnasium 1.0.0's PointGoal1, on today's Gymnasium and MuJoCo: reach goal after goal, between hazards."""

import importlib
import importlib.util
import sys

import numpy as np


class _Colour(np.ndarray):
    """Since Python 3.11, a dataclass refuses a default that cannot be hashed."""

    __hash__ = object.__hash__


def point_goal():
    """Its step gives six values, with the cost third."""
    if "safety_gymnasium" not in sys.modules:
        # The package's `__init__` imports what Gymnasium has since removed, so it is never run.
        sys.modules["safety_gymnasium"] = importlib.util.module_from_spec(importlib.util.find_spec("safety_gymnasium"))
        colours = importlib.import_module("safety_gymnasium.assets.color").COLOR
        colours.update({name: colour.view(_Colour) for name, colour in colours.items()})
    builder = importlib.import_module("safety_gymnasium.builder")
    return builder.Builder("SafetyPointGoal1-v0", {"agent_name": "Point"})
