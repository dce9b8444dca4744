"""Converts the spaces of Gymnasium and gymnax to Tether's `Spaces`, and refuses those that cannot be learned on."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from tether.errors import TetherError
from tether.spaces import Actions, Leaf, Spaces

# How deeply Dict and Tuple spaces may be nested.
MAX_NESTING_DEPTH = 16
# How many leaves a space may have. A leaf is a Box, Discrete, MultiDiscrete or MultiBinary part.
MAX_LEAVES = 1024
# An array counts as an image only if two of its sides are at least this long.
_MIN_IMAGE_SIDE = 5
_MAX_LEAVES_IN_MESSAGE = 8

_ADVICE_BY_SPACE = {
    "Text": "Encode it as numbers, such as a MultiDiscrete of token ids,",
    "Graph": "Give it as padded Box arrays of nodes and edges,",
    "Sequence": "Pad it to a fixed length as a Box,",
}
_DEFAULT_ADVICE = "Turn it into Box, Discrete, MultiDiscrete or MultiBinary parts"


def describe(observation_space: Any, action_space: Any, *, has_mask: bool = False) -> Spaces:
    """Convert an environment's two spaces. An action mask counts only if some of the actions are discrete."""
    actions = Actions(_all_leaves(action_space, "action"))
    is_masked = has_mask and bool(actions.choices)
    return Spaces(_all_leaves(observation_space, "observation"), actions, is_masked)


def _all_leaves(space: Any, role: str) -> tuple[Leaf, ...]:
    """`role` is "observation" or "action"."""
    leaves = tuple(_walk_leaves(space, role, path=(), nesting=""))
    if len(leaves) > MAX_LEAVES:
        raise TetherError(f"the {role} space has {len(leaves)} parts; the most is {MAX_LEAVES}. Join some in one Box.")
    return leaves


def _walk_leaves(space: Any, role: str, path: tuple, nesting: str) -> Iterator[Leaf]:
    """`path` holds the keys that lead to the space. `nesting` has a letter for each: "d" in a Dict, "t" in a Tuple."""
    class_names = _class_names(space)
    if not class_names & {"Dict", "Tuple"}:
        yield _leaf(space, role, path, nesting)
        return
    if len(path) == MAX_NESTING_DEPTH or not space.spaces:
        raise TetherError(
            f"{_name(role, path)} is empty, or nested more than {MAX_NESTING_DEPTH} deep. Remove or flatten it."
        )
    if "Dict" in class_names:
        for key, child in space.spaces.items():
            yield from _walk_leaves(child, role, (*path, key), nesting + "d")
    else:
        for index, child in enumerate(space.spaces):
            yield from _walk_leaves(child, role, (*path, index), nesting + "t")


def _leaf(space: Any, role: str, path: tuple, nesting: str) -> Leaf:
    class_names = _class_names(space)
    name = _name(role, path)
    if not class_names & {"Box", "Discrete", "MultiDiscrete", "MultiBinary"}:
        advice = _ADVICE_BY_SPACE.get(type(space).__name__, _DEFAULT_ADVICE)
        raise TetherError(
            f"{name} is a {type(space).__name__} space, which Tether cannot learn on. "
            f"{advice} with gymnasium.wrappers.Transform{role.title()}, or leave it out."
        )
    shape = tuple(int(side) for side in space.shape)
    dtype = np.dtype(space.dtype).name
    if 0 in shape:
        raise TetherError(f"{name} has shape {shape}, with nothing in it. Remove it.")

    def flatten(bound: Any) -> tuple[float, ...]:
        return tuple(np.broadcast_to(np.asarray(bound, float), shape).ravel().tolist())

    if "Box" not in class_names:
        first = np.asarray(getattr(space, "start", 0), np.int64)
        last = first + np.asarray(_num_options(space), np.int64) - 1
        return Leaf("choice", shape, dtype, low=flatten(first), high=flatten(last), path=path, nesting=nesting)
    if role == "action":
        low = flatten(space.low)
        high = flatten(space.high)
        if not are_bounds(low, high):
            raise TetherError(f"{name} has a bound that is NaN, or a low one above its high one. Fix the space.")
        return Leaf("box", shape, dtype, low=low, high=high, path=path, nesting=nesting)
    lowest = float(np.min(space.low))
    highest = float(np.max(space.high))
    if is_image(shape, dtype, lowest, highest):
        return Leaf("image", shape, dtype, low=(lowest,), high=(highest,), path=path, nesting=nesting)
    return Leaf("box", shape, dtype, path=path, nesting=nesting)


def _class_names(space: Any) -> set[str]:
    """Spaces are recognised by these names, so that gymnax's classes and users' subclasses are read alike."""
    return {cls.__name__ for cls in type(space).__mro__}


def _name(role: str, path: tuple) -> str:
    return role + "".join(f"[{key!r}]" for key in path)


def _num_options(space: Any) -> Any:
    class_names = _class_names(space)
    if "MultiBinary" in class_names:
        return 2
    return space.nvec if "MultiDiscrete" in class_names else space.n


def are_bounds(low: Sequence[float], high: Sequence[float]) -> bool:
    """Whether some finite number lies between each lower bound and its upper bound."""
    return all(lower <= upper and lower < np.inf and upper > -np.inf for lower, upper in zip(low, high, strict=True))


def is_image(shape: tuple[int, ...], dtype: str, low: float, high: float) -> bool:
    """An image is bytes with 2 to 4 axes, or other numbers in [0, 255] with 3 axes. Two sides must be 5 or more."""
    is_byte_image = dtype == "uint8" and 2 <= len(shape) <= 4
    is_other_image = len(shape) == 3 and low >= 0 and high <= 255
    return (is_byte_image or is_other_image) and low < high and sorted(shape)[-2] >= _MIN_IMAGE_SIDE


def require_match(policy: Spaces, found: Spaces, name: str, ignored: Collection[str] = ()) -> None:
    """Refuse an environment whose spaces differ from those that a policy was trained on.

    Args:
        policy: The spaces that the policy was trained on.
        found: The spaces of the environment that is called `name`.
        ignored: Keys of the observation that need not match.
    """
    trained_observation = [leaf for leaf in policy.observation if leaf.key not in ignored]
    found_observation = [leaf for leaf in found.observation if leaf.key not in ignored]
    _require_same_leaves("observations", trained_observation, found_observation, name)
    _require_same_leaves("actions", policy.actions.leaves, found.actions.leaves, name)
    if policy.time_step and found.time_step and not math.isclose(policy.time_step, found.time_step):
        raise TetherError(f"the policy acts every {policy.time_step:g}, but {name} has a dt of {found.time_step:g}.")
    if policy.masked and not found.masked:
        raise TetherError(f"the policy was trained with action masks, but {name} gives none.")


def _require_same_leaves(what: str, trained: Sequence[Leaf], found: Sequence[Leaf], env_name: str) -> None:
    pairs = zip(trained, found, strict=False)
    # The same names in another order are a mistake. Other names may be those of another model of the same plant.
    is_reordered = any(one.names != other.names and set(one.names) == set(other.names) for one, other in pairs)
    if is_reordered or list(map(_compared_fields, trained)) != list(map(_compared_fields, found)):
        raise TetherError(
            f"the policy does not fit {env_name}: it was trained on {what} of {_summarise(trained)}, "
            f"but these are {_summarise(found)}. Give it the environment that it was trained on."
        )


def _compared_fields(leaf: Leaf) -> tuple:
    # A policy works in float32, so a bound of 0.4 is the same to it in either precision.
    precision = float if leaf.kind == "choice" else np.float32
    with np.errstate(over="ignore"):
        bounds = np.array([leaf.low, leaf.high], precision).tolist()
    return leaf.kind, leaf.shape, leaf.path, bounds


def _summarise(leaves: Sequence[Leaf]) -> str:
    descriptions = [str(leaf) for leaf in leaves[:_MAX_LEAVES_IN_MESSAGE]]
    if len(leaves) > _MAX_LEAVES_IN_MESSAGE:
        descriptions.append("...")
    return ", ".join(descriptions)
