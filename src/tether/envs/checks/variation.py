"""Finds out whether the instances that a factory makes differ from one another after the same reset.

A verdict, on whether a policy keeps a limit, rests on episodes from a few instances. If each instance draws a parameter
once, those episodes are only a few draws of that parameter, and a rare bad instance may not be among them.
"""

import contextlib
import itertools
import numbers
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from tether.envs.adapters.instance import Instance
from tether.envs.adapters.recovery import EpisodeLost
from tether.envs.calls import layers
from tether.envs.checks import constructor_draws, contents
from tether.envs.checks.deadline import DeadlineExceeded, deadline
from tether.envs.seeds import Stream, derive_seed, restoring_global_generators, seed_global_generators
from tether.envs.watchdog import Watchdog
from tether.errors import RunFailed

DRAW_IN_RESET_ADVICE = "Draw it in reset, from self.np_random, so that each episode has its own."
_CONSEQUENCE_AND_ADVICE = f"so episodes on the same instance are not independent. {DRAW_IN_RESET_ADVICE}"
# All the instances are compared if that should take no longer than this.
_MAX_SECONDS = 5.0
# A constructor that draws random numbers gets longer, because only a complete comparison can then allow a verdict.
_MAX_SECONDS_AFTER_DRAWS = 30.0
# A comparison stops once its time exceeds max_seconds * max(this, the fraction of the instances that it has made).
_EARLY_STOP_FRACTION = 0.2
# At least this many instances are compared, however long that takes.
_MIN_INSTANCES = 3
# An attribute belongs to the episode if it changes within one instance, over up to this many repeats of a reset.
_MAX_REPEATED_RESETS = 24
# The first instance has nothing to differ from yet, so its reset is repeated this fixed number of times.
_FIRST_INSTANCE_RESETS = 3


class CannotRemake(RunFailed):
    """The factory gives no new instance."""


class Variation(NamedTuple):
    """The result of comparing instances. With neither field set, a verdict covers only the instances that played."""

    reason_to_withhold: str | None = None  # the reason why no verdict can be given, if there is one
    alike: bool = False  # whether a verdict extends to instances that played no episode


def survey(next_instance: Callable[[], Instance], count: int, watchdog: Watchdog) -> Variation:
    """Compare up to `count` instances. `next_instance` closes the last one, and makes the next."""
    generators = constructor_draws.existing_generators()
    with restoring_global_generators():
        first = constructor_draws.record_draws(next_instance, generators, seed=0)
        comparison = _Comparison(first.env, watchdog)
        second = constructor_draws.record_draws(next_instance, generators, seed=1)
        draws_at_random = constructor_draws.draws_differ(first, second)
        max_seconds = _MAX_SECONDS_AFTER_DRAWS if draws_at_random else _MAX_SECONDS
        instance = second.env
        start = time.monotonic()
        for instances_made in itertools.count(2):
            with contextlib.suppress(EpisodeLost):
                comparison.add(instance, draws_at_random)
            seconds_allowed = max_seconds * max(_EARLY_STOP_FRACTION, instances_made / count)
            is_too_slow = time.monotonic() - start > seconds_allowed
            if instances_made >= count or (instances_made >= _MIN_INSTANCES and is_too_slow):
                break
            seed_global_generators(instances_made)
            instance = next_instance()
    return _conclude(comparison, draws_at_random, is_complete=instances_made >= count)


def _conclude(comparison: "_Comparison", draws_at_random: bool, is_complete: bool) -> Variation:
    differences = comparison.differences()
    for path, values in differences.items():
        if not _is_identifier(values, draws_at_random):
            return Variation(
                reason_to_withhold=f"instances differ in `{path}` after the same reset, {_CONSEQUENCE_AND_ADVICE}"
            )
    if draws_at_random and not (is_complete and comparison.resets_replace_draws):
        return Variation(
            reason_to_withhold=f"each instance draws a random number when it is made, {_CONSEQUENCE_AND_ADVICE}"
        )
    return Variation(alike=is_complete and not differences)


def survey_vector(vector: Any, count: int, watchdog: Watchdog) -> Variation:
    """Compare new instances from the factory of a vector's first environment.

    A vector's instances are fixed, so a verdict never extends beyond them. It is withheld if the new instances differ.
    """
    innermost = layers(vector)[-1]
    factories = getattr(innermost, "env_fns", [])
    if len(factories) < 2:
        return Variation()
    envs_in_use = [env.unwrapped for env in getattr(innermost, "envs", ())]
    instance = Instance(None)

    def make_env() -> Any:
        try:
            with deadline(_MAX_SECONDS):
                env = factories[0]()
        except (Exception, DeadlineExceeded) as error:
            raise CannotRemake("the vector's instances may hold every licence seat") from error
        if any(env.unwrapped is used for used in envs_in_use):
            raise CannotRemake("the factory returns an instance that the vector holds")
        return env

    def next_instance() -> Instance:
        instance.replace(make_env)
        return instance

    with contextlib.closing(instance):
        try:
            return Variation(reason_to_withhold=survey(next_instance, count, watchdog).reason_to_withhold)
        except CannotRemake:
            return Variation()


class _Comparison:
    """A comparison of instances with the first one, attribute by attribute, each after a reset with the same seed.

    An attribute is named by its path from the environment, such as `plant.pumps[0].gain`.
    """

    def __init__(self, first: Instance, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._seed_numbers = itertools.count(1)
        self._first_before_reset = contents.values(first.env)
        self._first_after_reset = self._values_after_reset(first)
        self._first_objects = contents.objects(first.env)
        # For each later instance, its values of the attributes in which it differs from the first.
        self._differences_by_instance: list[dict[str, Any]] = []
        # The attributes in which some instance has differed from the first.
        self._differing: set[str] = set()
        # The attributes that already differ before any reset, if the constructor draws random numbers.
        self._drawn: set[str] = set()
        # The drawn attributes that no reset sets anew.
        self._drawn_and_kept: set[str] = set()
        # The attributes that differ between resets of one instance: what an episode leaves behind, and what a reset
        # draws without regard to its seed.
        self._episodic: set[str] = set()
        for _ in range(_FIRST_INSTANCE_RESETS):
            self._episodic |= _differing_paths(self._first_after_reset, self._values_after_reset(first))

    def add(self, instance: Instance, draws_at_random: bool) -> None:
        """Compare a new instance, which must not have been reset yet."""
        newly_drawn: set[str] = set()
        if draws_at_random:
            newly_drawn = _differing_paths(self._first_before_reset, contents.values(instance.env)) - self._drawn
        self._compare_after_reset(instance)
        if newly_drawn:
            self._drawn_and_kept |= newly_drawn & self._carried_over(instance)
            self._drawn |= newly_drawn

    @property
    def resets_replace_draws(self) -> bool:
        """Whether the constructor's draws show in attributes, none of which carries over between episodes."""
        return bool(self._drawn) and not self._drawn_and_kept

    def differences(self) -> dict[str, list[Any]]:
        """Return each attribute in which the instances differ, with its value in each of them."""
        found = {}
        for path in sorted(self._without_episodic(self._differing)):
            first_value = self._first_after_reset.get(path)
            later_values = [differences.get(path, first_value) for differences in self._differences_by_instance]
            found[path] = [first_value, *later_values]
        return found

    def _compare_after_reset(self, instance: Instance) -> None:
        values = self._values_after_reset(instance)
        paths = self._without_episodic(_differing_paths(self._first_after_reset, values))
        if paths:
            # An object that the instances share may change over time, but it is the same for all of them.
            objects = contents.objects(instance.env)
            shared = {path for path, value in objects.items() if value is self._first_objects.get(path)}
            paths = {path for path in paths if not contents.is_within(path, shared)}
        # Repeat the reset while an attribute differs for the first time: it may be episodic, but change only rarely.
        for _ in range(_MAX_REPEATED_RESETS):
            untested = self._without_episodic(paths) - self._differing
            if not untested:
                break
            self._episodic |= _differing_paths(values, self._values_after_reset(instance))
        self._differing |= paths
        self._differences_by_instance.append({path: values.get(path) for path in paths})

    def _carried_over(self, instance: Instance) -> set[str]:
        """Return the attributes that keep changing from one episode to the next, as wear does, given the same noise."""
        with contents.generators_kept(instance.env) as restore_generators:
            before = self._values_after_reset(instance)
            restore_generators()
            return _differing_paths(before, self._values_after_reset(instance))

    def _without_episodic(self, paths: set[str]) -> set[str]:
        return {path for path in paths if not contents.is_within(path, self._episodic)}

    def _values_after_reset(self, instance: Instance) -> dict[str, Any]:
        # A reset with a seed of its own comes first, since a parameter may be drawn in the first reset and then kept.
        self._reset(instance, next(self._seed_numbers))
        self._reset(instance, 0)
        return contents.values(instance.env)

    def _reset(self, instance: Instance, seed_number: int) -> None:
        seed_global_generators(seed_number)
        seed = derive_seed(Stream.PROBE, seed_number)
        self._watchdog.run(lambda: instance.reset(seed=seed), lambda: "a new instance's reset")


def _differing_paths(one: dict[str, Any], other: dict[str, Any]) -> set[str]:
    return {path for path in one.keys() | other.keys() if one.get(path) != other.get(path)}


def _is_identifier(values: list[Any], draws_at_random: bool) -> bool:
    """Whether an attribute with these values in successive instances looks like a label, and not like a parameter."""
    if len(set(values)) < len(values):
        return False
    is_name = all(isinstance(value, str | bytes) for value in values)
    is_handle = not draws_at_random and all(isinstance(value, numbers.Integral) for value in values)
    if is_name or is_handle:
        return True
    # A serial number or a time of creation always increases.
    if not all(isinstance(value, numbers.Real) for value in values):
        return False
    return all(earlier < later for earlier, later in itertools.pairwise(values))
