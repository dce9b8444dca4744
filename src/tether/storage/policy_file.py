"""The policy file: weights in safetensors, and beside them plain JSON that says how to use them."""

import dataclasses
import json
import math
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from tether import settings
from tether.compiling import numerics
from tether.envs.describe import DEEPEST, MOST_LEAVES
from tether.errors import TetherError
from tether.networks import NETWORKS, Controller, Network, Policy, ShapesOnly
from tether.spaces import Actions, Leaf, Spaces
from tether.storage import migrations, trees
from tether.storage.files import read_arrays, replacing, trusting

NAME = "policy.safetensors"
VERSION = 2
_MOST_ENTRIES = 10**8


def save(policy: Policy, path: Path) -> None:
    spaces, network = policy.spaces, policy.network
    description = {
        "version": VERSION,
        "observation": [dataclasses.asdict(leaf) for leaf in spaces.observation],
        "action": [dataclasses.asdict(leaf) for leaf in spaces.actions.leaves],
        "masked": spaces.masked,
        "network": {**settings.values(network), "encoder": None},
        "network_kind": network.name,
        "own_encoder": None if network.encoder is None else type(network.encoder).__name__,
        "squashed": policy.controller.squashed,
        "samples": policy.samples,
    }
    with replacing(path) as scratch:
        scratch.write_bytes(safetensors.numpy.save(trees.named(policy.controller), {"tether": json.dumps(description)}))


def load(path: str | os.PathLike, *, encoder: Any = None) -> Policy:
    """Opens a run folder or a policy file. A policy that was trained with your own `encoder` needs it again."""
    file = Path(path).expanduser()
    file = file / NAME if file.is_dir() else file
    if not file.is_file():
        raise TetherError(f"there is no policy at {file}. Give a run folder, or the {NAME} in one.")
    cause = "was trained with another encoder" if encoder is not None else "is not a Tether policy"
    with trusting(f"{file} is cut short, damaged or {cause} ({{why}})."):
        arrays, description, _ = read_arrays(file, VERSION)
        return _rebuild(description, arrays, encoder)


def _rebuild(description: dict[str, Any], arrays: dict[str, np.ndarray], encoder: Any) -> Policy:
    wanted = description["own_encoder"]
    if wanted and encoder is None:
        raise TetherError(
            f"this policy was trained with your own encoder, {wanted!r:.80}. A policy file runs no code, "
            "so pass one of the same shape again: tether.load(path, encoder=...)."
        )
    if encoder is not None and not wanted:
        raise TetherError("this policy was trained without an encoder of your own. Leave encoder out.")
    observation, action = _leaves(description["observation"]), _leaves(description["action"])
    spaces = Spaces(observation, Actions(action), bool(description["masked"]))
    network = NETWORKS[description.get("network_kind", Network.name)](**{**description["network"], "encoder": encoder})
    # Only shapes are made, so a file that claims a huge network costs nothing until its arrays are found to be there.
    with numerics():
        squashed = bool(description["squashed"])
        template = jax.eval_shape(lambda: Controller.create(ShapesOnly(), spaces, network, squashed=squashed))
    arrays = migrations.policy_arrays(arrays, description["version"], template)
    controller = trees.filled(template, arrays)
    if len(jax.tree.leaves(controller)) != len(arrays) or not all(np.isfinite(x).all() for x in arrays.values()):
        raise ValueError("it has arrays that do not belong, or that are not finite")
    return Policy(controller, spaces, network, samples=bool(description["samples"]))


def _leaves(described: list[dict[str, Any]]) -> tuple[Leaf, ...]:
    def frozen(value: Any) -> Any:
        return tuple(value) if isinstance(value, list) else value

    leaves = tuple(Leaf(**{name: frozen(value) for name, value in leaf.items()}) for leaf in described)
    if not 0 < len(leaves) <= MOST_LEAVES:
        raise ValueError(f"a space has {len(leaves)} parts")
    for leaf in leaves:
        if not all(type(side) is int and side > 0 for side in leaf.shape) or math.prod(leaf.shape) > _MOST_ENTRIES:
            raise ValueError(f"a space claims the shape {leaf.shape}")
        if leaf.kind == "choice" and not 0 < min(leaf.choices) <= sum(leaf.choices) <= _MOST_ENTRIES:
            raise ValueError(f"a space claims {max(leaf.choices)} values")
        if (
            leaf.kind not in ("box", "image", "choice")
            or np.dtype(leaf.dtype).kind not in "biuf"
            or not len(leaf.nesting) == len(leaf.path) <= DEEPEST
            or not len(leaf.low)
            == len(leaf.high)
            in {"box": (0, leaf.size), "image": (1,), "choice": (leaf.size,)}[leaf.kind]
        ):
            raise ValueError("a space is described wrongly")
    return leaves
