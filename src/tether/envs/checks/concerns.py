"""Reports wrappers, spaces and action ranges that follow Gymnasium's rules but would still mislead training."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from tether.envs.adapters.instance import raw_action_nearest_zero
from tether.envs.batch import Batch, random_actions
from tether.envs.checks.action_ranges import EffectiveRange, narrow_effective_ranges
from tether.envs.seeds import Stream, restoring_global_generators, seed_global_generators
from tether.errors import TetherError
from tether.spaces import MASK_KEYS, Spaces

# The rewards of extreme actions and of zero actions are compared over this many steps.
_REWARD_TRIAL_STEPS = 8
# An action's range counts as wide from this width on, in the environment's units.
_MIN_WIDE_RANGE = 10
# A range is far too wide if the penalty at its ends is more than this many times the reward of doing nothing.
_MAX_PENALTY_RATIO = 50
# A policy hardly uses a range if (its largest action - its smallest) < this * (high - low).
_MIN_USED_FRACTION = 0.02
_NARROW_RANGE_ADVICE = (
    "Exploration and precision follow the declared range, so declare the range that matters in action_space."
)


class Concern(NamedTuple):
    """A problem that a check found, with its severity and its message for the user.

    A refusal stops the run before it starts. A fault spoils what is learned, and a note may do so.
    """

    severity: Literal["refusal", "fault", "note"]
    message: str


def failed_check_reason(what: str, error: BaseException) -> str:
    """Explain that no verdict can be given, because the check of `what` raised `error`."""
    message = str(error) if isinstance(error, TetherError) else f"{type(error).__name__}: {error}"
    first_line = message.partition("\n")[0]
    cause = without_advice(first_line).rstrip(".")
    return (
        f"the check of {what} could not be finished ({cause}). Tether's checks play random actions, and repeat seeds. "
        "Fix the environment so that it accepts both."
    )


def without_advice(message: str) -> str:
    """Drop a fault's closing advice, which suggests `tether check` and so makes no sense in a check's own report."""
    return message.partition(" Fix the environment")[0]


def of_wrappers(wrappers: Sequence[tuple[str, Mapping[str, Any]]]) -> Iterator[Concern]:
    """Report normalisers whose statistics are still changing, given each wrapper's class name and attributes."""
    for name, attributes in wrappers:
        # The first attribute is Gymnasium's, and the second is Stable-Baselines3's.
        is_updating = attributes.get("_update_running_mean", attributes.get("training", True))
        if not is_updating:
            continue
        if "obs_rms" in attributes and attributes.get("norm_obs", True):
            yield Concern(
                "refusal",
                f"the environment is wrapped in {name}, whose statistics keep changing and are not saved, so the "
                f"saved policy would not get the return that its run reports. Remove {name}: Tether standardises "
                "observations itself, and saves the statistics in the policy.",
            )
        if ("return_rms" in attributes or "ret_rms" in attributes) and attributes.get("norm_reward", True):
            yield Concern(
                "fault",
                f"{name} rescales rewards as it goes, so returns are not in your units and cannot be compared. "
                "Remove it: Tether scales rewards itself.",
            )


def of_spaces(spaces: Spaces) -> Iterator[Concern]:
    """Report an action mask of the wrong size in the observation, and an action without bounds."""
    named_as_masks = [leaf for leaf in spaces.observation if leaf.key in MASK_KEYS]
    size_needed = sum(spaces.actions.choices)
    if named_as_masks and size_needed and not (spaces.mask_leaves or spaces.masked):
        size = sum(leaf.size for leaf in named_as_masks)
        yield Concern(
            "fault",
            f"observation[{named_as_masks[0].key!r}] is not used as a mask, so illegal actions will be taken. It has "
            f"{size} entries, and needs {size_needed}: one for each value of each choice.",
        )
    if not spaces.actions.bounded:
        yield Concern(
            "note",
            "an action has no bounds, so it is explored in steps of about 1, starting near 0. If the values that "
            "matter are far larger or smaller, declare their range in action_space.",
        )


def of_actions(spaces: Spaces, env: Any, open_batch: Callable[[], Batch], only_wide: bool) -> Iterator[Concern]:
    """Take some trial actions, and report a range that mostly saturates or whose ends are heavily penalised.

    Args:
        open_batch: Makes the batch that steps `env` in the trials.
        only_wide: Whether to skip narrow ranges, such as the common -1 to 1.
    """
    low, high = spaces.actions.ranges
    is_wide = high - low >= _MIN_WIDE_RANGE
    entries = np.flatnonzero(is_wide if only_wide else high > low).tolist()
    if not (spaces.actions.bounded and entries):
        return
    with contextlib.closing(open_batch()) as batch:
        effective_ranges = narrow_effective_ranges(batch, env, entries)
        if effective_ranges:
            yield _saturation_refusal(effective_ranges, low, high)
        elif is_wide.any():
            yield from _extreme_penalty_notes(batch, is_wide)


def _saturation_refusal(effective_ranges: list[EffectiveRange], low: np.ndarray, high: np.ndarray) -> Concern:
    clauses = [
        f"action entry {found.entry} is declared from {low[found.entry]:g} to {high[found.entry]:g}, but only values "
        f"from about {found.low:g} to {found.high:g} have an effect"
        for found in effective_ranges
    ]
    return Concern(
        "refusal",
        f"{'; '.join(clauses)}. The environment clips or saturates the rest, so nearly every action that training "
        "tries would do the same, and it would learn little. Declare the range that has an effect in action_space.",
    )


def _extreme_penalty_notes(batch: Batch, is_wide: np.ndarray) -> Iterator[Concern]:
    """Compare one seed's rewards with the wide entries at their ends, and with all entries at rest (nearest zero)."""
    low, high = batch.spaces.actions.ranges
    at_rest = raw_action_nearest_zero(batch.spaces.actions)
    random_ends = np.random.default_rng(0).choice([-1, 1], (_REWARD_TRIAL_STEPS, len(at_rest)))
    # An entry that rests at one end of its range goes to the other end.
    ends = np.where(np.abs(at_rest) == 1, -at_rest, random_ends)
    with restoring_global_generators():
        extreme_rewards = _rewards_of(batch, at_rest + is_wide * (ends - at_rest))
        resting_rewards = _rewards_of(batch, np.broadcast_to(at_rest, ends.shape))
    extreme_size = np.median(np.abs(extreme_rewards))
    resting_size = np.abs(resting_rewards).max()
    is_penalty = np.median(extreme_rewards) < 0
    if is_penalty and resting_size > 0 and extreme_size > _MAX_PENALTY_RATIO * resting_size:
        entry = int(np.argmax(high - low))
        yield Concern(
            "note",
            f"action entry {entry} is declared from {low[entry]:g} to {high[entry]:g}, and its ends cost "
            f"{extreme_size / resting_size:,.0f} times what doing nothing does. {_NARROW_RANGE_ADVICE}",
        )


def _rewards_of(batch: Batch, continuous_actions: np.ndarray) -> np.ndarray:
    """Return environment 0's reward for each action in turn, given from -1 to 1. Any discrete entries are random."""
    rng = np.random.default_rng(0)
    seed_global_generators()
    batch.reset(0, Stream.PROBE)
    rewards = []
    for continuous_action in continuous_actions:
        actions = random_actions(batch, rng)
        actions[:, : len(continuous_action)] = continuous_action
        batch.step(actions)
        rewards.append(batch.step_buffer.rewards_and_costs[0, 0])
    return np.array(rewards)


def unused_range_concerns(spaces: Spaces, raw_min: np.ndarray, raw_max: np.ndarray) -> Iterator[Concern]:
    """Report the first wide range that a trained policy hardly uses, given its extreme actions, from -1 to 1."""
    low, high = spaces.actions.ranges
    width = high - low
    taken_min = low + (np.clip(raw_min, -1, 1) + 1) / 2 * width
    taken_max = low + (np.clip(raw_max, -1, 1) + 1) / 2 * width
    # A policy that stays at the end furthest from zero needs the whole range.
    largest_taken = np.maximum(np.abs(taken_min), np.abs(taken_max))
    reaches_far_end = largest_taken > (1 - _MIN_USED_FRACTION) * np.maximum(np.abs(low), np.abs(high))
    hardly_varies = taken_max - taken_min < _MIN_USED_FRACTION * width
    # An actuator that is held at zero, where its range ends, is simply off.
    stays_off = (low * high == 0) & (largest_taken < _MIN_USED_FRACTION * width)
    is_hardly_used = hardly_varies & ~reaches_far_end & ~stays_off & (width >= _MIN_WIDE_RANGE)
    if spaces.actions.bounded and is_hardly_used.any():
        entry = int(is_hardly_used.argmax())
        yield Concern(
            "note",
            f"the policy kept action entry {entry} between {taken_min[entry]:.4g} and {taken_max[entry]:.4g}, though "
            f"it is declared from {low[entry]:g} to {high[entry]:g}. {_NARROW_RANGE_ADVICE}",
        )
