"""The policy file: the weights in safetensors, with a plain JSON description of how to use them.

The description includes the evidence: the limits that the policy was trained for, and its verdicts on them.
"""

import contextlib
import dataclasses
import json
import math
import os
import warnings
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import numpy as np
import safetensors.numpy

from tether import settings
from tether.compiling import numerics
from tether.errors import TetherError
from tether.evaluation.external.fallback import ExternalFallback, NamedFallback
from tether.limits.limit import Limit
from tether.policy.controller import Controller
from tether.policy.input_range import InputRange
from tether.policy.networks import MAX_DEVIATIONS, NETWORKS, Actor, Network, ObservedRange, ShapesOnly
from tether.policy.policy import Policy
from tether.spaces import Actions, Leaf, Observation, Spaces
from tether.storage import array_migrations, config, folder, leaves, trees
from tether.storage.array_files import Arrays, checksum, read_arrays
from tether.storage.evidence import ComparisonWithStart, Evidence
from tether.storage.files import atomic_write, reporting_damage
from tether.storage.validation import is_bool, is_number, is_text, optional, require_entries

NAME = "policy.safetensors"
VERSION = 3
# A convolutional network is taken to have at least `image entries / _MAX_PIXELS_PER_WEIGHT` weights.
_MAX_PIXELS_PER_WEIGHT = 1000
# How many made-up observations are used to recognise a user's encoder.
_NUM_PROBES = 32


def save(policy: Policy, path: Path) -> None:
    spaces = policy.spaces
    network = policy.network
    evidence = policy.evidence
    has_own_encoder = network.encoder is not None
    description = {
        "version": VERSION,
        "observation": leaves.to_json(spaces.observation),
        "action": leaves.to_json(spaces.actions.leaves),
        "masked": bool(spaces.masked),
        "time_step": spaces.time_step,
        "time_unit": spaces.time_unit,
        "network": {**settings.values(network), "encoder": None},
        "network_kind": network.name,
        "own_encoder": type(network.encoder).__name__ if has_own_encoder else None,
        "squashed": policy.controller.squashed,
        "samples": bool(policy.samples),
        "evidence": evidence.as_json() if evidence else None,
        "input_range": policy.input_range._asdict(),
        "fallback": policy.fallback.identity(policy.input_range)._asdict() if policy.fallback else None,
        "encoder_response": _probe_response(policy.controller) if has_own_encoder else None,
    }
    arrays = trees.to_arrays(policy.controller)
    description["checksum"] = checksum(arrays, json.dumps(description))
    metadata = {"tether": json.dumps(description, allow_nan=False)}
    with atomic_write(path) as scratch:
        scratch.write_bytes(safetensors.numpy.save(arrays, metadata))


def load(path: str | os.PathLike, *, encoder: Any = None, fallback: Any = None) -> Policy:
    """Load a trained policy. This runs no code from the file, and does not need the environment.

    Files of every earlier release can be loaded. The policy keeps its verdicts only if they still belong to it: they
    are dropped if the file has no checksum, or if `encoder` or `fallback` computes something other than it did then.

    Args:
        path: A run's folder, or a policy file such as the `policy.safetensors` in that folder.
        encoder: Needed only for a policy that was trained with your own encoder. Pass a module of the same shape. Its
            trained weights are taken from the file.
        fallback: Needed only for a policy whose guard hands over to a controller of your own. Pass that controller.

    Returns:
        The policy, ready to `act`.

    Raises:
        TetherError: If there is no policy at `path`, if the file is damaged or is from a newer release, or if
            `encoder` or `fallback` is missing or is not needed, or if `encoder` has another shape.
    """
    policy = read(path, encoder)
    if fallback is None and policy.fallback:
        raise TetherError(policy.fallback.advice)
    if fallback is None:
        return policy
    if isinstance(fallback, str | os.PathLike):
        raise TetherError("load imports no code. Import the fallback yourself, and pass the controller itself.")
    return with_fallback(
        policy, ExternalFallback.of(fallback, policy.spaces, policy.network.actor_leaves(policy.spaces))
    )


def with_fallback(policy: Policy, fallback: ExternalFallback | None) -> Policy:
    """The policy with this fallback for its guard. Its verdicts are dropped if they were given with another."""
    if fallback is None:
        return policy
    if not policy.fallback:
        raise TetherError("this policy has no guard that hands over to a controller of your own. Leave fallback out.")
    evidence = policy.evidence
    if evidence and evidence.episodes and not has_same_fallback(policy, fallback):
        warnings.warn(
            f"the fallback {fallback.name} does not act as {policy.fallback.name} did when this policy was evaluated, "
            "so the verdicts are dropped.",
            stacklevel=3,
        )
        evidence = evidence.with_evaluation(None)
    return policy.replaced(evidence=evidence, fallback=fallback)


def has_same_fallback(policy: Policy, fallback: ExternalFallback) -> bool:
    input_range = policy.input_range
    return bool(policy.fallback) and policy.fallback.identity(input_range).is_same_as(fallback.identity(input_range))


def read(path: str | os.PathLike, encoder: Any = None) -> Policy:
    """Do as `load` does, but leave a guard's fallback as its name."""
    given = Path(path).expanduser()
    file = _file_at(given)
    if not file.is_file():
        raise TetherError(f"there is no policy at {file}. Give a run folder, or the {NAME} in one.")

    other_cause = "is not a Tether policy" if encoder is None else "was trained with another encoder"
    with reporting_damage(f"{file} is cut short, damaged or {other_cause} ({{why}})."):
        content = read_arrays(file, VERSION)
        description = content.description
        _require_encoder_if_used(description["own_encoder"], encoder)
        require_entries(description, masked=is_bool, squashed=is_bool, samples=is_bool)
        spaces = _read_spaces(description)
        network_class = NETWORKS[description.get("network_kind", Network.name)]
        network = network_class(**{**description["network"], "encoder": encoder})
        controller = _read_controller(description, content.arrays, spaces, network)

        stored_checksum = description.pop("checksum", None)
        if stored_checksum is not None and stored_checksum != checksum(content.arrays, json.dumps(description)):
            raise ValueError('its checksum is wrong; if you changed it on purpose, remove the entry "checksum"')
        evidence = _read_evidence(description, file)
        if evidence and (stored_checksum is None or not _has_same_encoder(description, controller)):
            evidence = evidence.with_evaluation(None)
        input_range = _read_input_range(description, controller, spaces, network)
        fallback = _read_fallback(description) if network.guard and not network.fallback else None
        return Policy(
            controller, spaces, network, description["samples"], evidence, given.absolute(), input_range, fallback
        )


def run_of(path: Path) -> Path | None:
    """Return the run's folder, if `path` is a run's folder or the policy file in one."""
    run = path.parent if path.name == NAME and not path.is_dir() else path
    return run if os.path.isfile(run / config.NAME) else None


def version_of(path: Path) -> int | None:
    """Return the format version of a policy file, or of a run's policy. Return None if there is no such file."""
    file = _file_at(path)
    if not file.is_file():
        return None
    with _reporting_damage_to(file):
        return read_arrays(file, VERSION).description["version"]


def evidence_in(path: Path) -> Evidence | None:
    """Return the evidence in a policy file, or in a run's policy, or None. Unlike `load`, this needs no encoder."""
    file = _file_at(path)
    if not file.is_file():
        return None
    with _reporting_damage_to(file):
        return _read_evidence(read_arrays(file, VERSION).description, file)


def _file_at(path: Path) -> Path:
    return path / NAME if path.is_dir() else path


def _reporting_damage_to(file: Path) -> contextlib.AbstractContextManager[None]:
    return reporting_damage(f"{file} is cut short, damaged or is not a Tether policy ({{why}}).")


# Reading the controller.


def _require_encoder_if_used(encoder_name: str | None, encoder: Any) -> None:
    if encoder_name and encoder is None:
        raise TetherError(
            f"this policy was trained with your own encoder, {encoder_name!r:.80}. A policy file runs no code, "
            "so pass one of the same shape again: tether.load(path, encoder=...)."
        )
    if encoder is not None and not encoder_name:
        raise TetherError("this policy was trained without an encoder of your own. Leave encoder out.")


def _read_spaces(description: dict[str, Any]) -> Spaces:
    observation = leaves.from_json(description["observation"], "observation")
    actions = Actions(leaves.from_json(description["action"], "action"))
    require_entries(description, time_step=optional(lambda dt: is_number(dt) and dt > 0), time_unit=optional(is_text))
    return Spaces(
        observation=observation,
        actions=actions,
        masked=description["masked"],
        time_step=description.get("time_step"),
        time_unit=description.get("time_unit") or "",
    )


def _read_controller(description: dict[str, Any], arrays: Arrays, spaces: Spaces, network: Network) -> Controller:
    _require_plausible_spaces(spaces, network, num_stored=sum(array.size for array in arrays.values()))

    def create() -> Controller:
        return Controller.create(
            ShapesOnly(),
            spaces,
            network,
            squashed=description["squashed"],
            state_dependent_std="actor.spread_head.bias" in arrays,
        )

    # The template has only shapes, so a damaged file that claims a huge network does not use up the memory.
    with numerics():
        template = jax.eval_shape(create)

    _require_valid_numbers(arrays)
    arrays = array_migrations.migrate_policy(arrays, description["version"], template)
    controller = trees.from_arrays(template, arrays)
    if len(jax.tree.leaves(controller)) != len(arrays):
        raise ValueError("it has arrays that do not belong")
    _require_valid_ranges(controller)
    return controller


def _read_input_range(
    description: dict[str, Any], controller: Controller, spaces: Spaces, network: Network
) -> InputRange:
    """A file of an earlier release has none."""
    entries = network.entries(spaces)
    if "input_range" not in description:
        return InputRange.of_normaliser(controller.normaliser, entries, network.pairs)
    bounds = np.array([description["input_range"]["low"], description["input_range"]["high"]], np.float32)
    if bounds.shape != (2, entries.size) or not (np.isfinite(bounds).all() and (bounds[0] <= bounds[1]).all()):
        raise ValueError("its range of inputs does not fit its observation")
    return InputRange._make(tuple(row) for row in bounds.tolist())


def _read_fallback(description: dict[str, Any]) -> NamedFallback:
    require_entries(
        description["fallback"], name=is_text, response=optional(lambda values: all(map(is_number, values)))
    )
    return NamedFallback(**description["fallback"])


def _require_plausible_spaces(spaces: Spaces, network: Network, num_stored: int) -> None:
    """Refuse a space that is too wide for a file of `num_stored` numbers.

    Even a shapes-only controller takes memory for its biases and statistics, so this is checked before one is made.
    """
    # Nothing is known of how many weights a user's own encoder has for each leaf.
    actor_inputs = network.actor_leaves(spaces) if network.encoder is None else ()
    for index, leaf in enumerate(spaces.observation):
        is_actor_input = index in actor_inputs
        if leaf.kind == "image":
            min_stored = math.ceil(leaf.size / _MAX_PIXELS_PER_WEIGHT) if is_actor_input else 0
        elif network.normalise_observations or (is_actor_input and type(network) is Network):
            min_stored = leaf.size
        else:
            min_stored = 0
        if min_stored > num_stored:
            raise ValueError(f"it claims observations of shape {leaf.shape}, but holds only {num_stored:,} numbers")
    if spaces.actions.noise_size > num_stored:
        raise ValueError(f"it claims {spaces.actions.noise_size:,} outputs, but holds only {num_stored:,} numbers")


def _require_valid_numbers(arrays: Arrays) -> None:
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise ValueError(f"{name} is not finite")
        if name.startswith("normaliser.") and name.endswith((".variance", ".total")) and (array < 0).any():
            raise ValueError(f"{name} is negative")


def _require_valid_ranges(controller: Controller) -> None:
    """A span is the range over which one array of the observation has been seen. It must have `low <= high`."""
    for leaf, observed in zip(controller.normaliser.spaces.observation, controller.normaliser.spans, strict=True):
        if not observed or not (observed.low > observed.high).any():
            continue
        # Until anything has been observed, the range is the declared one with its ends swapped.
        is_initial = np.array_equal((observed.high, observed.low), ObservedRange.declared(leaf))
        if not is_initial:
            raise ValueError(f"the span of {leaf.name('observation')} is reversed")


# Reading the evidence.


def _read_evidence(description: dict[str, Any], file: Path) -> Evidence | None:
    if not description.get("evidence"):
        return _limits_from_summary(file)
    evidence = Evidence.read(description["evidence"])
    if "comparison" in description["evidence"] or file.name != NAME:
        return evidence

    # In version 2, only the run's `summary.json` has the comparison with the controller that the run started from.
    # Equal figures show that it is about these weights.
    summary = folder.read_summary(file.parent) or {}
    evaluation = summary.get("evaluation") or {}
    same_episodes = evaluation.get("episodes") == evidence.episodes
    same_return = evaluation.get("mean_return") == evidence.mean_return
    if same_episodes and same_return and evaluation.get("against"):
        return dataclasses.replace(evidence, comparison=ComparisonWithStart.read(evaluation["against"]))
    return evidence


def _limits_from_summary(file: Path) -> Evidence | None:
    """For a file without evidence, take the limits from its run's summary, if that can be read.

    The summary's verdicts are not taken, because nothing ties them to the weights in this file.
    """
    if file.name != NAME:
        return None
    with contextlib.suppress(TetherError, TypeError, LookupError):
        summary = folder.read_summary(file.parent) or {}
        limits = {}
        for name, verdict in summary["evaluation"]["verdicts"].items():
            limit = Limit(name, **{key: verdict.get(key) for key in ("at_most", "at_least", "chance", "per")})
            limits[limit.name] = {"demand": limit.demand}
        return Evidence(limits=limits, environment={"name": summary["env"], "arguments": {}})
    return None


# Recognising a user's encoder. Its code is not in the file, so only the actor's outputs can show that it is the same.


def _has_same_encoder(description: dict[str, Any], controller: Controller) -> bool:
    stored_response = description.get("encoder_response")
    if stored_response is None:
        return True
    tolerance = 1e-4 * np.abs(stored_response).max()
    return np.allclose(stored_response, _probe_response(controller), rtol=0, atol=tolerance)


def _probe_response(controller: Controller) -> list[float]:
    """Run the actor on fixed, made-up observations. Return one random projection of its outputs for each."""
    rng = np.random.default_rng(0)
    probes = Observation(tuple(_draw_probes(leaf, rng) for leaf in controller.normaliser.spaces.observation))
    with numerics():
        distribution = eqx.filter_jit(Actor.__call__)(controller.actor, probes)
    log_probs = np.where(distribution.legal, distribution.log_probs, 0).reshape(_NUM_PROBES, -1)
    outputs = np.hstack([distribution.mean, log_probs])
    projection = rng.standard_normal(outputs.shape[1])
    return np.nan_to_num(outputs @ projection).tolist()


def _draw_probes(leaf: Leaf, rng: np.random.Generator) -> np.ndarray:
    """Draw a batch of values for one leaf. Continuous values grow from small to extreme over the batch."""
    uniform = rng.random((*leaf.shape, _NUM_PROBES))
    if leaf.kind == "box":
        scales = np.geomspace(0.1, MAX_DEVIATIONS, _NUM_PROBES)
        values = scales * (2 * uniform - 1)
    else:
        low, high = (bound[..., None] for bound in leaf.bounds)
        values = np.floor(low + uniform * (high - low + 1)) if leaf.kind == "choice" else low + uniform * (high - low)
    return np.moveaxis(values, -1, 0).astype(leaf.stored)
