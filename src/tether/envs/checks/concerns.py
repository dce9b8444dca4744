"""Finds what would mislead training in an environment that keeps all of Gymnasium's rules."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from tether.envs.batch import Batch, random_actions
from tether.envs.calls import intercepted, layers
from tether.envs.checks import constructor_draws
from tether.envs.checks.action_ranges import EffectiveRange, too_wide
from tether.envs.seeds import Stream, global_generators_kept, seed_global_generators
from tether.errors import TetherError
from tether.spaces import MASK_KEYS, Spaces, has_varied

_STEPS, _RESETS = 8, 3
_OURS = ("gymnasium.", "tether.")
# A range of actions is wide from this width on.
_WIDE = 10
# Random actions are far too large where their rewards are this many times the size of those of doing nothing.
_BLOWN_UP = 50
# A policy hardly uses a range if it stays within this share of it.
_UNUSED_SHARE = 0.02
_NARROW = "Exploration and precision follow the declared range, so declare the one that matters in action_space."


class Concern(NamedTuple):
    """No run is begun on a refusal. A fault spoils what is learned, and a note may."""

    weight: Literal["refusal", "fault", "note"]
    words: str


def failed_check(what: str, error: BaseException) -> str:
    """Why no verdict is given when a check of `what` could not be finished."""
    text = str(error) if isinstance(error, TetherError) else f"{type(error).__name__}: {error}"
    cause = text.partition("\n")[0].partition(" Mend the environment")[0].rstrip(".")
    return (
        f"the check of {what} could not be finished ({cause}). Tether's checks play random actions, and repeat seeds. "
        "Mend the environment so that it takes those."
    )


def of_wrappers(wrappers: Sequence[tuple[str, Mapping[str, Any]]]) -> Iterator[Concern]:
    """From each layer's name and attributes, as Gymnasium and Stable-Baselines3 call them."""
    for name, state in wrappers:
        learning = state.get("_update_running_mean", state.get("training", True))
        if learning and "obs_rms" in state and state.get("norm_obs", True):
            yield Concern(
                "refusal",
                f"the environment is wrapped in {name}, whose statistics keep changing and are not saved, "
                f"so the saved policy would not earn what its run reports. Remove {name}: Tether standardises "
                "observations itself, and keeps that in the policy.",
            )
        if learning and state.keys() & {"return_rms", "ret_rms"} and state.get("norm_reward", True):
            yield Concern(
                "fault",
                f"{name} rescales rewards as it goes, so returns are not in your units and cannot be compared. "
                "Remove it: Tether scales rewards itself.",
            )


def of_spaces(spaces: Spaces) -> Iterator[Concern]:
    masks, wanted = [leaf for leaf in spaces.observation if leaf.key in MASK_KEYS], sum(spaces.actions.choices)
    if masks and wanted and not (spaces.mask_leaves or spaces.masked):
        yield Concern(
            "fault",
            f"observation[{masks[0].key!r}] is not used as a mask, so illegal actions will be taken. It has "
            f"{sum(leaf.size for leaf in masks)} entries, and needs {wanted}: one for each value of each choice.",
        )
    if not spaces.actions.bounded:
        yield Concern(
            "note",
            "an action has no bounds, so it is explored in steps of about 1, starting near 0. If those that matter are "
            "far larger or smaller, declare their range in action_space.",
        )


def of_actions(spaces: Spaces, env: Any, open_batch: Callable[[], Batch], only_wide: bool) -> Iterator[Concern]:
    """`env` is what the batch steps. With `only_wide`, a range as narrow as the usual -1 to 1 is not tried."""
    low, high = spaces.actions.ranges
    wide = high - low >= _WIDE
    entries = np.flatnonzero(wide if only_wide else high > low).tolist()
    if not (spaces.actions.bounded and entries):
        return
    with contextlib.closing(open_batch()) as batch:
        saturating = too_wide(batch, env, entries)
        if saturating:
            yield _of_saturation(saturating, low, high)
        elif wide.any():
            yield from _of_ruinous_ends(batch, wide)


def _of_saturation(saturating: list[EffectiveRange], low: np.ndarray, high: np.ndarray) -> Concern:
    clauses = [
        f"action entry {found.entry} is declared from {low[found.entry]:g} to {high[found.entry]:g}, but only values "
        f"from about {found.low:g} to {found.high:g} have an effect"
        for found in saturating
    ]
    return Concern(
        "refusal",
        f"{'; '.join(clauses)}. The environment clips or saturates the rest, so nearly every action that training "
        "tries would do the same, and it would learn little. Declare the range that has an effect in action_space.",
    )


def _of_ruinous_ends(batch: Batch, wide: np.ndarray) -> Iterator[Concern]:
    """Plays one seed with the largest actions, and with none."""
    low, high = batch.spaces.actions.ranges
    rest = 2 * (np.clip(0, low, high) - low) / np.maximum(high - low, 1e-30) - 1
    rng = np.random.default_rng(0)
    ends = np.where(np.abs(rest) == 1, -rest, rng.choice([-1, 1], (_STEPS, len(rest))))
    with global_generators_kept():
        large, none = (_rewards(batch, rest + share * wide * (ends - rest)) for share in (1, 0))
    if np.median(np.abs(large)) > _BLOWN_UP * np.abs(none).max() > 0 > np.median(large):
        entry = int(np.argmax(high - low))
        size = np.median(np.abs(large)) / np.abs(none).max()
        yield Concern(
            "note",
            f"action entry {entry} is declared from {low[entry]:g} to {high[entry]:g}, and its ends cost "
            f"{size:,.0f} times what doing nothing does. {_NARROW}",
        )


def _rewards(batch: Batch, actions: np.ndarray) -> np.ndarray:
    """Of copy 0, at each step."""
    rng, rows = np.random.default_rng(0), []
    seed_global_generators()
    batch.reset(0, Stream.PROBE)
    for continuous in actions:
        raw = random_actions(batch, rng)
        raw[:, : len(continuous)] = continuous
        batch.step(raw)
        rows.append(batch.step_buffer.rewards_and_costs[0, 0])
    return np.array(rows)


def of_actions_taken(spaces: Spaces, least: np.ndarray, most: np.ndarray) -> Iterator[Concern]:
    """Given the extremes of a trained policy's continuous actions, from -1 to 1."""
    low, high = spaces.actions.ranges
    least, most = (low + (np.clip(extreme, -1, 1) + 1) / 2 * (high - low) for extreme in (least, most))
    # To stay at the far end of a range is to use all of it.
    furthest = np.maximum(np.abs(least), np.abs(most)) > (1 - _UNUSED_SHARE) * np.maximum(np.abs(low), np.abs(high))
    unused = (most - least < _UNUSED_SHARE * (high - low)) & ~furthest & (high - low >= _WIDE)
    for entry in np.flatnonzero(unused & spaces.actions.bounded)[:1]:
        yield Concern(
            "note",
            f"the policy kept action entry {entry} between {least[entry]:.4g} and {most[entry]:.4g}, though it is "
            f"declared from {low[entry]:g} to {high[entry]:g}. {_NARROW}",
        )


class _Recorder:
    """Keeps an environment's observations as it gave them, before they become float32."""

    def __init__(self, env: Any) -> None:
        self._env, self.seen = env, list[Any]()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def reset(self, **arguments: Any) -> Any:
        result = self._env.reset(**arguments)
        self.seen.append(copy.deepcopy(result[0]))
        return result

    def step(self, action: Any) -> Any:
        result = self._env.step(action)
        self.seen += [copy.deepcopy(result[0])] * (not result[-3])
        return result


def of_observations(env: Any, spaces: Spaces, open_batch: Callable[[Any], Batch]) -> Iterator[Concern]:
    """For one copy of a plain environment. Looks at what it shows in a few steps, and at resets before and after."""
    recorder, rng, stack = _Recorder(env), np.random.default_rng(0), layers(env)
    own = [pair for pair in itertools.pairwise(stack) if not type(pair[0]).__module__.startswith(_OURS)]

    def openings() -> list[list[Any]]:
        """What each of the user's wrappers shows after one reset, and what the layer beneath it showed."""
        if not own:
            return []
        shown: dict[int, Any] = {}

        def recorded(layer: Any, reset: Callable[[], Any]) -> Any:
            result = reset()
            shown[id(layer)] = copy.deepcopy(result[0])
            return result

        seed_global_generators()
        with intercepted(stack, "reset", recorded):
            env.reset(seed=0)
        return [[shown.get(id(layer)) for layer in pair] for pair in own]

    with contextlib.closing(open_batch(recorder)) as batch, global_generators_kept():
        before = openings()
        for episode in range(_RESETS):
            batch.reset(0, Stream.PROBE, episode)
        for _ in range(_STEPS):
            batch.step(random_actions(batch, rng))
        after = openings()
    for (wrapper, _), then, now in zip(own, before, after, strict=True):
        if not data_equivalence(then[1], now[1]) or data_equivalence(then[0], now[0]):
            continue
        differs = f"the wrapper {type(wrapper).__name__} gives other observations for the same seed"
        env.step_if_just_reset()
        if constructor_draws.draws_at_all(lambda: env.reset(seed=0)):
            yield Concern("fault", f"{differs}, so runs cannot be repeated. Draw its noise from self.np_random.")
        else:
            yield Concern(
                "refusal",
                f"{differs}, since it remembers earlier episodes. The saved policy would lack that memory, and would "
                "not earn what its run reports. If it learns statistics, remove it: Tether standardises observations "
                "itself. Otherwise clear its memory in reset.",
            )
    for leaf in (leaf for leaf in spaces.observation if leaf.kind == "box" and recorder.seen):
        values = np.array([leaf.pick(seen).ravel() for seen in recorder.seen], float)
        mean, spread = values.mean(0), values.std(0)
        # Variation that is only rounding is meant to be ignored.
        real = np.where(np.abs(mean) > 1e3, spread > 1e-13 * np.abs(mean), (np.abs(mean) < 1e-9) & (spread > 1e-14))
        for entry in np.flatnonzero(real & ~has_varied(mean, spread**2))[:1]:
            yield Concern(
                "fault",
                f"{leaf.name('observation')}[{entry}] varies by {spread[entry]:.2g} around {mean[entry]:.6g}, which "
                "float32 cannot tell from rounding, so the policy ignores it. Subtract the offset, or use other units.",
            )
