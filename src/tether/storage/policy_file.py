"""The policy file: weights in safetensors, and beside them plain JSON that says how to use them."""

import contextlib
import dataclasses
import json
import math
import os
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np
import safetensors.numpy

from tether import settings
from tether.compiling import numerics
from tether.errors import TetherError
from tether.limits.limit import Limit
from tether.policy.controller import Controller
from tether.policy.networks import MOST_DEVIATIONS, NETWORKS, Actor, Network, ObservedRange, ShapesOnly
from tether.policy.policy import Policy
from tether.spaces import Actions, Leaf, Observation, Spaces
from tether.storage import config, folder, leaves, migrations, trees
from tether.storage.evidence import ComparisonWithStart, Evidence
from tether.storage.files import atomic_write, checksum, read_arrays, reporting_damage, require_entries

NAME = "policy.safetensors"
VERSION = 3
# Convolutions have fewer weights than their image has entries, but never by this much.
_PIXELS_PER_WEIGHT = 1000
_PROBES = 32


def save(policy: Policy, path: Path) -> None:
    spaces, network = policy.spaces, policy.network
    description = {
        "version": VERSION,
        "observation": leaves.described(spaces.observation),
        "action": leaves.described(spaces.actions.leaves),
        "masked": bool(spaces.masked),
        "network": {**settings.values(network), "encoder": None},
        "network_kind": network.name,
        "own_encoder": None if network.encoder is None else type(network.encoder).__name__,
        "squashed": policy.controller.squashed,
        "samples": bool(policy.samples),
        "evidence": (evidence := policy.evidence) and evidence.as_json(),
        "encoder_response": _response(policy.controller, spaces) if network.encoder is not None else None,
    }
    arrays = trees.named(policy.controller)
    text = json.dumps({**description, "checksum": checksum(arrays, json.dumps(description))}, allow_nan=False)
    with atomic_write(path) as scratch:
        scratch.write_bytes(safetensors.numpy.save(arrays, {"tether": text}))


def load(path: str | os.PathLike, *, encoder: Any = None) -> Policy:
    """Opens a run folder or a policy file. A policy that was trained with your own `encoder` needs it again."""
    given = Path(path).expanduser()
    file = given / NAME if given.is_dir() else given
    if not file.is_file():
        raise TetherError(f"there is no policy at {file}. Give a run folder, or the {NAME} in one.")
    cause = "was trained with another encoder" if encoder is not None else "is not a Tether policy"
    with reporting_damage(f"{file} is cut short, damaged or {cause} ({{why}})."):
        arrays, description, _ = read_arrays(file, VERSION)
        parts, had = _rebuild(description, arrays, encoder), description.pop("checksum", None)
        if had is not None and had != checksum(arrays, json.dumps(description)):
            raise ValueError('its checksum is wrong; if you changed it on purpose, remove the entry "checksum"')
        evidence = _evidence(description, file)
        if evidence and not (had and _encodes_alike(description, *parts[:2])):
            evidence = evidence.judged(None)
        return Policy(*parts, description["samples"], evidence, given.absolute())


def run_of(path: Path) -> Path | None:
    """The run that this path is, or whose own policy file it is."""
    run = path.parent if path.name == NAME and not path.is_dir() else path
    return run if os.path.isfile(run / config.NAME) else None


def version_of(path: Path) -> int | None:
    """Of a policy file or a run's policy. None if there is no such file."""
    file = path / NAME if path.is_dir() else path
    if not file.is_file():
        return None
    with reporting_damage(f"{file} is cut short, damaged or is not a Tether policy ({{why}})."):
        return read_arrays(file, VERSION)[1]["version"]


def evidence_in(path: Path) -> Evidence | None:
    """What a policy file or a run's policy states, which needs no encoder. None if there is no such file."""
    file = path / NAME if path.is_dir() else path
    if not file.is_file():
        return None
    with reporting_damage(f"{file} is cut short, damaged or is not a Tether policy ({{why}})."):
        _, description, _ = read_arrays(file, VERSION)
        return _evidence(description, file)


def _evidence(description: dict[str, Any], file: Path) -> Evidence | None:
    if not description.get("evidence"):
        return _of_older_run(file)
    evidence = Evidence.read(description["evidence"])
    if "comparison" in description["evidence"] or file.name != NAME:
        return evidence
    # In version 2, only the summary has the comparison. The same figures show that it is about these weights.
    evaluation = (folder.read_summary(file.parent) or {}).get("evaluation") or {}
    same = (evaluation.get("episodes"), evaluation.get("mean_return")) == (evidence.episodes, evidence.mean_return)
    if not same or not evaluation.get("against"):
        return evidence
    return dataclasses.replace(evidence, comparison=ComparisonWithStart.read(evaluation["against"]))


def _of_older_run(file: Path) -> Evidence | None:
    """The summary beside a file without evidence tells its limits. Nothing ties the verdicts there to its weights."""
    with contextlib.suppress(TetherError, TypeError, LookupError):
        summary = (file.name == NAME and folder.read_summary(file.parent)) or {}
        keys, verdicts = ("at_most", "at_least", "chance", "per"), summary["evaluation"]["verdicts"]
        limits = [Limit(name, **{key: found.get(key) for key in keys}) for name, found in verdicts.items()]
        return Evidence({x.name: {"demand": x.demand} for x in limits}, {"name": summary["env"], "arguments": {}})
    return None


def _response(controller: Controller, spaces: Spaces) -> list[float]:
    """To made-up observations, from small to extreme. An encoder's code is not in the file, so only this tells that it
    is the same.
    """
    rng, reach = np.random.default_rng(0), np.geomspace(0.1, MOST_DEVIATIONS, _PROBES)

    def made_up(leaf: Leaf) -> np.ndarray:
        share = rng.random((*leaf.shape, _PROBES))
        if leaf.kind == "box":
            return np.moveaxis(reach * (2 * share - 1), -1, 0).astype(leaf.stored)
        low, high = (bound[..., None] for bound in leaf.bounds)
        values = np.floor(low + share * (high - low + 1)) if leaf.kind == "choice" else low + share * (high - low)
        return np.moveaxis(values, -1, 0).astype(leaf.stored)

    with numerics():
        found = eqx.filter_jit(Actor.__call__)(controller.actor, Observation(tuple(map(made_up, spaces.observation))))
    outputs = np.hstack([found.mean, np.where(found.legal, found.log_probs, 0).reshape(_PROBES, -1)])
    return np.nan_to_num(outputs @ rng.standard_normal(outputs.shape[1])).tolist()


def _encodes_alike(description: dict[str, Any], controller: Controller, spaces: Spaces) -> bool:
    had = description.get("encoder_response")
    return had is None or np.allclose(had, _response(controller, spaces), rtol=0, atol=1e-4 * np.abs(had).max())


def _rebuild(
    description: dict[str, Any], arrays: dict[str, np.ndarray], encoder: Any
) -> tuple[Controller, Spaces, Network]:
    wanted = description["own_encoder"]
    if wanted and encoder is None:
        raise TetherError(
            f"this policy was trained with your own encoder, {wanted!r:.80}. A policy file runs no code, "
            "so pass one of the same shape again: tether.load(path, encoder=...)."
        )
    if encoder is not None and not wanted:
        raise TetherError("this policy was trained without an encoder of your own. Leave encoder out.")
    require_entries(description, **dict.fromkeys(("masked", "squashed", "samples"), lambda flag: type(flag) is bool))
    observation, action = (leaves.read(description[root], root) for root in ("observation", "action"))
    spaces = Spaces(observation, Actions(action), description["masked"])
    network = NETWORKS[description.get("network_kind", Network.name)](**{**description["network"], "encoder": encoder})
    _require_backing(spaces, network, sum(array.size for array in arrays.values()))
    # Only shapes are made, so a file that claims a huge network costs nothing until its arrays are found to be there.
    with numerics():
        kind = {"squashed": description["squashed"], "state_dependent_std": "actor.spread_head.bias" in arrays}
        template = jax.eval_shape(lambda: Controller.create(ShapesOnly(), spaces, network, **kind))
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise ValueError(f"{name} is not finite")
        if name.startswith("normaliser.") and name.endswith((".variance", ".total")) and (array < 0).any():
            raise ValueError(f"{name} is negative")
    arrays = migrations.policy_arrays(arrays, description["version"], template)
    controller = trees.filled(template, arrays)
    if len(jax.tree.leaves(controller)) != len(arrays):
        raise ValueError("it has arrays that do not belong")
    for leaf, span in zip(observation, controller.normaliser.spans, strict=True):
        # Until anything is seen, a span is the declared one inside out.
        if span and (span.low > span.high).any() and not np.array_equal(span[::-1], ObservedRange.declared(leaf)):
            raise ValueError(f"the span of {leaf.name('observation')} is reversed")
    return controller, spaces, network


def _require_backing(spaces: Spaces, network: Network, entries: int) -> None:
    """Even shapes cost memory, for biases and statistics. So no space may be wider than the file's arrays allow."""
    seen = network.actor_leaves(spaces) if network.encoder is None else ()
    for index, leaf in enumerate(spaces.observation):
        if leaf.kind == "image":
            width = math.ceil(leaf.size / _PIXELS_PER_WEIGHT) * (index in seen)
        else:
            width = leaf.size * (network.normalise_observations or (index in seen and type(network) is Network))
        if width > entries:
            raise ValueError(f"it claims observations of shape {leaf.shape}, but holds only {entries:,} numbers")
    if spaces.actions.noise_size > entries:
        raise ValueError(f"it claims {spaces.actions.noise_size:,} outputs, but holds only {entries:,} numbers")
