"""Reads Gymnasium's and gymnax's spaces into Tether's plain description, and refuses what cannot be learned on."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from tether.errors import TetherError
from tether.spaces import Actions, Leaf, Spaces

DEEPEST = 16
MOST_LEAVES = 1024
_SMALLEST_IMAGE = 5
_WAYS_FORWARD = {
    "Text": "Encode it as numbers, such as a MultiDiscrete of token ids,",
    "Graph": "Give it as padded Box arrays of nodes and edges,",
    "Sequence": "Pad it to a fixed length as a Box,",
}


def describe(observation_space: Any, action_space: Any, *, has_mask: bool = False) -> Spaces:
    actions = Actions(_all_leaves(action_space, "action"))
    return Spaces(_all_leaves(observation_space, "observation"), actions, has_mask and bool(actions.choices))


def _all_leaves(space: Any, root: str) -> tuple[Leaf, ...]:
    leaves = tuple(_leaves(space, root, (), ""))
    if len(leaves) > MOST_LEAVES:
        raise TetherError(f"the {root} space has {len(leaves)} parts; the most is {MOST_LEAVES}. Join some in one Box.")
    return leaves


def _leaves(space: Any, root: str, path: tuple, nesting: str) -> Iterator[Leaf]:
    # By name, so that gymnax's classes and users' subclasses are read alike.
    kinds = {cls.__name__ for cls in type(space).__mro__}
    name = root + "".join(f"[{key!r}]" for key in path)
    if kinds & {"Dict", "Tuple"}:
        if len(path) == DEEPEST or not space.spaces:
            raise TetherError(f"{name} is empty, or nested more than {DEEPEST} deep. Remove or flatten it.")
        letter, children = ("d", space.spaces.items()) if "Dict" in kinds else ("t", enumerate(space.spaces))
        for key, child in children:
            yield from _leaves(child, root, (*path, key), nesting + letter)
        return
    if not kinds & {"Box", "Discrete", "MultiDiscrete", "MultiBinary"}:
        way = _WAYS_FORWARD.get(type(space).__name__, "Turn it into Box, Discrete, MultiDiscrete or MultiBinary parts")
        raise TetherError(
            f"{name} is a {type(space).__name__} space, which Tether cannot learn on. "
            f"{way} with gymnasium.wrappers.Transform{root.title()}, or leave it out."
        )
    shape, dtype = tuple(int(side) for side in space.shape), np.dtype(space.dtype).name
    if 0 in shape:
        raise TetherError(f"{name} has shape {shape}, with nothing in it. Remove it.")

    def flat(bound: Any) -> tuple[float, ...]:
        return tuple(np.broadcast_to(np.asarray(bound, float), shape).ravel().tolist())

    if "Box" not in kinds:
        count = 2 if "MultiBinary" in kinds else space.nvec if "MultiDiscrete" in kinds else space.n
        start = np.asarray(getattr(space, "start", 0), np.int64)
        yield Leaf("choice", shape, dtype, flat(start), flat(start + np.asarray(count, np.int64) - 1), path, nesting)
    elif root == "action":
        if not are_bounds(flat(space.low), flat(space.high)):
            raise TetherError(f"{name} has a bound that is NaN, or a low one above its high one. Mend the space.")
        yield Leaf("box", shape, dtype, flat(space.low), flat(space.high), path, nesting)
    elif is_image(shape, dtype, low := float(np.min(space.low)), high := float(np.max(space.high))):
        yield Leaf("image", shape, dtype, (low,), (high,), path, nesting)
    else:
        yield Leaf("box", shape, dtype, path=path, nesting=nesting)


def are_bounds(low: Sequence[float], high: Sequence[float]) -> bool:
    return all(a <= b and a < np.inf and b > -np.inf for a, b in zip(low, high, strict=True))


def is_image(shape: tuple[int, ...], dtype: str, low: float, high: float) -> bool:
    """Bytes with 2 to 4 axes, or 3 axes of anything else in [0, 255], with two sides that are not tiny."""
    plausible = 2 <= len(shape) <= 4 if dtype == "uint8" else len(shape) == 3 and low >= 0 and high <= 255
    return plausible and low < high and sorted(shape)[-2] >= _SMALLEST_IMAGE


def _summary(leaves: tuple[Leaf, ...]) -> str:
    return ", ".join(map(str, leaves[:8])) + (", ..." if len(leaves) > 8 else "")


def require_match(policy: Spaces, found: Spaces, name: str, ignored: Collection[str] = ()) -> None:
    """Refuses an environment whose spaces are not those that a policy was trained on, but for the `ignored` keys."""

    def needed(spaces: Spaces) -> tuple[Leaf, ...]:
        return tuple(leaf for leaf in spaces.observation if leaf.key not in ignored)

    def bounds(leaf: Leaf) -> list:
        """A policy works in float32, so to it 0.4 is the same bound in either precision."""
        with np.errstate(over="ignore"):
            return np.array([leaf.low, leaf.high], float if leaf.kind == "choice" else np.float32).tolist()

    def form(leaves: tuple[Leaf, ...]) -> list:
        return [(leaf.kind, leaf.shape, leaf.path, bounds(leaf)) for leaf in leaves]

    for what, trained, given in (
        ("observations", needed(policy), needed(found)),
        ("actions", policy.actions.leaves, found.actions.leaves),
    ):
        if form(trained) != form(given):
            raise TetherError(
                f"the policy does not fit {name}: it was trained on {what} of {_summary(trained)}, "
                f"but these are {_summary(given)}. Give it the environment that it was trained on."
            )
    if policy.masked and not found.masked:
        raise TetherError(f"the policy was trained with action masks, but {name} gives none.")
