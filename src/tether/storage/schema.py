"""The name under which each field of Tether's records is stored.

In each table, a key is the field's name in the code, and its value is the name on disk. To rename a field, change its
key here, and the files stay as they are. To change a value is to change a format, which needs a new version and a
migration.

The records that the documentation describes, such as `Verdict` and the settings, are stored under their public names.
"""

from collections.abc import Mapping
from typing import Any

from tether.algorithms import cma_es, model_gradient, sac
from tether.algorithms.parts import off_policy, on_policy
from tether.algorithms.parts.samples import Model
from tether.algorithms.parts.transformations import OptaxState
from tether.limits.estimate import Estimate, Extremes
from tether.limits.estimator import CostEstimator
from tether.limits.multipliers import MultiplierState
from tether.limits.objective import Objective
from tether.limits.penalties import Penalties
from tether.limits.ranking import RecentSeeds
from tether.linear.search_space import LawSpace
from tether.maths.adam import AdamState
from tether.maths.cma import SearchDistribution
from tether.maths.costates import Costates
from tether.maths.moments import Moments
from tether.maths.soap import AxisStatistics, MatrixState, SoapState
from tether.plants.episode import Draws
from tether.policy.controller import Controller
from tether.policy.explorers import EpsilonExplorer, Explorer
from tether.policy.linear_law import Affine, LinearLaw
from tether.policy.networks import (
    Actor,
    Convolutions,
    CustomEncoder,
    Dense,
    Encoder,
    Layered,
    Normaliser,
    ObservedRange,
    Recurrent,
    ReplayCritic,
    Stack,
    StateCritic,
)
from tether.rollout.record import PerEnv
from tether.rollout.replay import Buffer, Transitions
from tether.spaces import Leaf, Observation
from tether.training.candidates import Candidate
from tether.training.state import Learner, Progress
from tether.training.warm_start import WarmStart


def _unchanged(*names: str) -> dict[str, str]:
    """Return the table for fields that have the same name in the code and on disk."""
    return {name: name for name in names}


# An array's stored name is the names of the fields that lead to it, joined with dots, as in "actor.head.bias".
_POLICY_ARRAYS: dict[type, dict[str, str]] = {
    Controller: _unchanged("actor", "normaliser", "input_stages", "output_stages"),
    Actor: {**_unchanged("torso", "head"), "std_weight": "spread_weight", "std_head": "spread_head"},
    Layered: _unchanged("encoder", "stack", "recurrent"),
    Encoder: _unchanged("custom", "convolutions"),
    CustomEncoder: _unchanged("trained"),
    Convolutions: _unchanged("kernels", "summary"),
    Stack: _unchanged("layers"),
    Dense: _unchanged("weight", "bias"),
    Recurrent: _unchanged("from_input", "from_memory"),
    Normaliser: _unchanged("moments", "spans"),
    Moments: _unchanged("total", "mean", "variance"),
    ObservedRange: _unchanged("low", "high"),
    LinearLaw: _unchanged(
        "signals",
        "integral",
        "change_weights",
        "move_weights",
        "start_position",
        "start_kick",
        "carry",
        "schedule",
        "operating_range",
        "correction_size",
    ),
    Affine: _unchanged("weight", "bias"),
}
# A checkpoint holds these records as well as the policy's.
_CHECKPOINT_ARRAYS: dict[type, dict[str, str]] = {
    Learner: {"algorithm_state": "rule", "objective": "objective"},
    on_policy.State: _unchanged("controller", "critic", "optimiser", "returns", "critic_memory"),
    off_policy.State: {
        **_unchanged("explorer", "critic", "target", "critic_optimiser", "actor_state", "buffer", "updates"),
        "rewards_and_costs": "signals",
    },
    cma_es.State: _unchanged(
        "explorer", "space", "distribution", "average", "recent_seeds", "seeds_played", "poor_generations"
    ),
    cma_es.Space: _unchanged("origin", "laws", "network_step"),
    LawSpace: _unchanged("origin", "directions", "noise", "max_chatter"),
    model_gradient.State: _unchanged(
        "explorer",
        "law_space",
        "law_point",
        "optimiser",
        "gradient_norm",
        "costates",
        "state_bounds",
        "penalties",
        "good_reward",
        "rows",
        "worst_draws",
        "step_fraction",
    ),
    Costates: _unchanged("centre", "weights", "bias"),
    Penalties: _unchanged("scales", "on_event", "back_offs", "multipliers", "targets"),
    Draws: _unchanged("shares", "noise"),
    SearchDistribution: _unchanged(
        "mean", "step_size", "covariance", "step_size_path", "covariance_path", "generation"
    ),
    RecentSeeds: _unchanged("seeds", "margins"),
    Model: _unchanged("actor", "critic"),
    sac.ActorState: _unchanged("log_temperature", "optimiser"),
    Explorer: _unchanged("controller"),
    EpsilonExplorer: _unchanged("controller", "epsilon"),
    StateCritic: _unchanged("torso", "head"),
    ReplayCritic: {**_unchanged("encoder", "stack", "head"), "variance_head": "doubt"},
    Buffer: _unchanged("store", "cursor", "filled"),
    Transitions: {
        **_unchanged("observation", "action", "log_prob", "terminated", "next_observation"),
        "rewards_and_costs": "signals",
        "episode_step": "age",
    },
    Observation: _unchanged("parts", "mask"),
    PerEnv: _unchanged("value"),
    AdamState: {"steps": "steps", "first_moment": "momentum", "second_moment": "power"},
    SoapState: {"steps": "steps", "matrices": "slots"},
    MatrixState: {"first_moment": "momentum", "second_moment": "power", "rows": "rows", "columns": "columns"},
    AxisStatistics: _unchanged("covariance", "basis"),
    OptaxState: _unchanged("arrays"),
    Objective: {"estimator": "gauge", "control": "control", "update_limits": "care"},
    CostEstimator: {**_unchanged("estimate", "history", "budget"), "extremes": "extent"},
    Estimate: {
        **_unchanged("steps", "rate", "step_variance"),
        **_unchanged("episodes", "finished_length", "length", "truncated", "mean", "variance", "broken"),
    },
    Extremes: _unchanged("lowest", "highest", "highest_sum", "highest_survived", "shortest", "longest"),
    MultiplierState: {**_unchanged("multipliers", "integral"), "violation": "smoothed"},
}
# These records are stored as JSON objects, with one entry for each field.
_JSON_ENTRIES: dict[type, dict[str, str]] = {
    Leaf: _unchanged("kind", "shape", "dtype", "low", "high", "path", "nesting", "names", "units"),
    Progress: {
        **_unchanged("updates", "steps", "seconds", "recent", "failures", "spent", "seen"),
        "unfinished_breaches": "spending",
    },
    Candidate: _unchanged("violation", "reward", "steps", "controller"),
    WarmStart: {
        **_unchanged("controller", "sample", "imitation", "trust", "starting_std", "collapses", "is_collapsed"),
        "frozen_until": "held_until",
        "max_std": "widest",
        "starting_return": "earned",
        "within_limits": "inside",
    },
}
STORED_NAMES = _POLICY_ARRAYS | _CHECKPOINT_ARRAYS | _JSON_ENTRIES


def stored_name(kind: type, field: str) -> str:
    """Return a field's name on disk. A class from outside Tether, such as a user's encoder, keeps its own names."""
    if not kind.__module__.startswith("tether."):
        return field
    try:
        return STORED_NAMES[kind][field]
    except KeyError:
        raise NotImplementedError(f"{kind.__name__}.{field} has no stored name. List it in {__name__}.") from None


def to_entries(record: Any) -> dict[str, Any]:
    """Return a record's fields under their stored names."""
    return {name: getattr(record, field) for field, name in _JSON_ENTRIES[type(record)].items()}


def from_entries(kind: type, entries: Mapping[str, Any]) -> Any:
    """Rebuild the record that `to_entries` stored. A field that an earlier version lacked takes its default."""
    fields = {name: field for field, name in _JSON_ENTRIES[kind].items()}
    return kind(**{fields[name]: value for name, value in entries.items()})
