"""Brings the arrays of older checkpoints and policy files to the current names and meanings.

Checkpoints and policy files number their versions separately. Only `migrate_policy` takes a policy file's version.
A `template` is a fresh learner or controller for the same run. The dotted strings are names on disk (see `schema.py`):

    learner          the arrays that an update changes
    rule, gauge      the algorithm's state, and the cost estimator
    explorer         the behaviour policy: a controller, and the epsilon with which it acts at random
    target           the target network of each critic
    momentum, power  the optimiser's moving averages of the gradient and of its square
    spans            the range over which each array of the observation has been seen
    position         the saved state of the training environments
    candidates       the earlier policies that are kept for the selection after training
"""

import re
import warnings
from typing import Any

import numpy as np

from tether.algorithms.parts.transformations import OptaxState
from tether.policy.controller import Controller
from tether.policy.networks import ObservedRange
from tether.spaces import has_varied
from tether.storage import trees
from tether.storage.array_files import Arrays
from tether.training.state import Learner

# Up to version 2, an optimiser's array was named by its index in an Optax chain, and then by Optax's field.
_OPTAX_CHAIN_NAME = re.compile(r"(learner\.rule\.(?:optimiser|critic_optimiser|actor_state)\.)[01]\.(.*)")
_STORED_NAME_OF_OPTAX_FIELD = {"count": "steps", "mu": "momentum", "nu": "power"}
# Up to version 3, a single Q critic had no index in its name.
_UNNUMBERED_CRITIC = re.compile(r"^learner\.rule\.(critic|target)\.(?!\d)")
_NUMBERED_CRITIC = re.compile(r"(learner\.rule\.(?:critic|target))\.\d+\.")
_CRITIC_OPTIMISER = "learner.rule.critic_optimiser."


def migrate_checkpoint(arrays: Arrays, version: int, template: Learner) -> Arrays:
    if version <= 1:
        arrays = _from_version_1(arrays, template)
    if version <= 2:
        arrays = _from_version_2(arrays, template)
    if version <= 3:
        arrays = _from_version_3(arrays, template)
    return arrays


def require_position_names(arrays: Arrays, version: int) -> None:
    """Raise ValueError if an old checkpoint has a damaged name among the arrays of the environments' saved state.

    Up to version 2, the checksum left out the arrays' names. All other names are checked against a template.
    """
    if version > 2:
        return
    names = {name.removeprefix("position.") for name in arrays if not name.startswith(("learner.", "candidates."))}
    # An environment that is stepped outside JAX has `host_names`. A JAX environment's arrays are numbered.
    fixed_names = {"episode", "age", "totals", "memory", "actions"}
    num_observation_parts = max(1, len(names) - len(fixed_names))
    host_names = fixed_names | {f"observation.{index}" for index in range(num_observation_parts)}
    numbered_names = {str(index) for index in range(len(names))}
    if names not in (host_names, numbered_names):
        raise ValueError("its arrays' names are wrong")


def _from_version_1(arrays: Arrays, template: Learner) -> Arrays:
    """Version 2 moved the estimate of the costs into the cost estimator, whose other parts start afresh."""
    fresh_estimator = trees.to_arrays(template.objective.estimator, "learner.objective.gauge")
    renamed = {
        name.replace(".objective.estimate.", ".objective.gauge.estimate."): array for name, array in arrays.items()
    }
    return fresh_estimator | renamed


def _from_version_2(arrays: Arrays, template: Learner) -> Arrays:
    """Checkpoint version 3 made three changes.

    An optimiser's arrays have Tether's names in place of Optax's. An off-policy algorithm keeps its controller inside
    its explorer. Each controller's arrays went from the format of policy file version 1 to that of version 2.
    """
    # The arrays of a user's own Optax optimiser are now numbered.
    numbered_names = {}
    for prefix, optax_state in _find_optax_states(template):
        for index, name in enumerate(trees.to_arrays(optax_state.value)):
            numbered_names[f"{prefix}.{name}"] = f"{prefix}.arrays.{index}"
    has_explorer = "learner.rule.controller.epsilon" in arrays

    def new_name(name: str) -> str:
        chain_match = _OPTAX_CHAIN_NAME.fullmatch(name)
        if chain_match:
            optimiser, field = chain_match.groups()
            if optimiser + field in numbered_names:
                return numbered_names[optimiser + field]
            return optimiser + _STORED_NAME_OF_OPTAX_FIELD.get(field, field)
        if has_explorer:
            name = name.replace(".rule.controller.epsilon", ".rule.explorer.epsilon")
            return name.replace(".rule.controller.", ".rule.explorer.controller.")
        return name

    arrays = {new_name(name): array for name, array in arrays.items()}
    # Each controller, whether the learner's or a candidate's, has exactly one array with this ending.
    controller_prefixes = {name.removesuffix("actor.head.bias") for name in arrays if name.endswith("actor.head.bias")}
    controller = template.algorithm_state.explorer.controller
    for prefix in controller_prefixes:
        arrays = migrate_policy(arrays, version=1, template=controller, prefix=prefix)
    return arrays


def _from_version_3(arrays: Arrays, template: Learner) -> Arrays:
    """Version 4 numbers the Q critics even if there is only one, and their variance heads are no longer a setting.

    A variance head is the output layer with which a critic predicts its own squared error. One that the run lacked
    starts afresh. A critic that the run lacked starts as a copy of the first critic.
    The cost estimator gained two statistics, which start afresh too.
    """
    estimator = template.objective.estimator
    arrays = arrays | {
        "learner.objective.gauge.extent.highest_survived": np.asarray(estimator.extremes.highest_survived),
        "learner.objective.gauge.estimate.truncated": np.asarray(estimator.estimate.truncated),
    }
    has_q_critics = isinstance(getattr(template.algorithm_state, "critic", None), tuple)
    if not has_q_critics:
        return arrays
    arrays = {_UNNUMBERED_CRITIC.sub(r"\g<0>0.", name): array for name, array in arrays.items()}
    fresh = dict(trees.named_leaves(template, "learner"))
    for name, fresh_array in fresh.items():
        if name not in arrays and _NUMBERED_CRITIC.match(name):
            name_in_first_critic = _NUMBERED_CRITIC.sub(r"\1.0.", name)
            arrays[name] = arrays.get(name_in_first_critic, np.asarray(fresh_array))

    # The critics' optimiser starts afresh if any shape differs, because its arrays are not named after the weights.
    fresh_optimiser = {name: np.asarray(array) for name, array in fresh.items() if name.startswith(_CRITIC_OPTIMISER)}
    fresh_shapes = {name: array.shape for name, array in fresh_optimiser.items()}
    stored_shapes = {name: array.shape for name, array in arrays.items() if name.startswith(_CRITIC_OPTIMISER)}
    if stored_shapes == fresh_shapes:
        return arrays
    return arrays | fresh_optimiser


def migrate_policy(arrays: Arrays, version: int, template: Controller, prefix: str = "") -> Arrays:
    """Migrate the controller whose arrays' names start with the `prefix`. Only its normaliser has changed.

    Version 1 added the floor `(1e-5 * mean)**2 + 1e-12` to each variance whenever it normalised an observation. To keep
    the same scaling, that floor is added to the stored variance, except for an entry that never varied. Version 1 also
    kept no observed ranges, so the space's declared bounds stand in for them.
    """
    if version > 1:
        return arrays
    migrated = dict(arrays)
    for name, mean in arrays.items():
        if re.fullmatch(rf"{re.escape(prefix)}normaliser\.moments\.\d+\.mean", name):
            variance_name = name.removesuffix("mean") + "variance"
            variance = arrays[variance_name]
            with_floor = variance + (1e-5 * mean) ** 2 + 1e-12
            migrated[variance_name] = np.where(has_varied(mean, variance), with_floor, variance)

    normaliser = template.normaliser
    declared_ranges = [
        ObservedRange.declared(leaf) if observed_range else None
        for leaf, observed_range in zip(normaliser.spaces.observation, normaliser.spans, strict=True)
    ]
    return migrated | trees.to_arrays(declared_ranges, f"{prefix}normaliser.spans")


def reset_unfit_optax_states(arrays: Arrays, template: Learner) -> Arrays:
    """Start a user's own optimiser afresh, with a warning, if its state has another form in this version of Optax."""
    for prefix, optax_state in _find_optax_states(template):
        fresh = trees.to_arrays(optax_state, prefix)
        stored = {name: array for name, array in arrays.items() if name.startswith(f"{prefix}.")}
        if _shapes_and_types(stored) != _shapes_and_types(fresh):
            warnings.warn(
                "the checkpoint's state of your Optax optimiser does not fit the one given, in this version of Optax. "
                "The optimiser starts afresh, and the rest of the run continues from the checkpoint.",
                stacklevel=1,
            )
            arrays = arrays | fresh
    return arrays


def _shapes_and_types(arrays: Arrays) -> dict[str, Any]:
    return {name: (array.shape, array.dtype) for name, array in arrays.items()}


def _find_optax_states(learner: Learner) -> list[tuple[str, OptaxState]]:
    """Return the state of each Optax optimiser that the user supplied, with its stored name."""
    return trees.find_nodes(learner, "learner", lambda node: isinstance(node, OptaxState))
