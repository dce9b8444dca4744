"""Finds out whether the instances that a factory makes differ from one another after the same reset.

A verdict's episodes are played on a few instances. If each instance draws a parameter once, those episodes are only a
few draws of that parameter, and a rare bad unit may not be among them.
"""

import contextlib
import itertools
import numbers
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from tether.envs.adapters.instance import Instance
from tether.envs.adapters.recovery import Lost
from tether.envs.calls import layers
from tether.envs.checks import constructor_draws, contents
from tether.envs.checks.coexistence import Overdue, deadline
from tether.envs.seeds import Stream, derive, global_generators_kept, seed_global_generators
from tether.envs.watchdog import Watchdog
from tether.errors import RunFailed

CURE = "Draw it in reset, from self.np_random, so that each episode has its own."
_NOT_INDEPENDENT = "so episodes on the same instance are not independent"
# All the instances are compared if that should take no longer than this. More depends on it after a random draw.
_SECONDS, _SECONDS_AFTER_DRAWS = 5.0, 30.0
# Otherwise the comparison stops after this share of that time.
_TRIAL_SHARE = 0.2
_FEWEST_INSTANCES = 3
# An attribute that changes within one instance, over up to this many resets, belongs to the episode.
_REPEATED_RESETS, _REPEATED_RESETS_OF_THE_FIRST = 24, 3


class CannotRemake(RunFailed):
    """The factory gives no new instance."""


class Variation(NamedTuple):
    """`doubt` says why no verdict can be given. `alike` is whether a verdict extends to instances that did not play."""

    doubt: str | None = None
    alike: bool = False


def survey(renew: Callable[[], Instance], count: int, watchdog: Watchdog) -> Variation:
    """Compares up to `count` instances. `renew` closes the last one and makes the next."""
    generators = constructor_draws.existing_generators()
    with global_generators_kept():
        first = constructor_draws.watched(renew, generators, seed=0)
        as_made = contents.values(first.env.env)
        comparison = _Comparison(first.env, watchdog)
        second = constructor_draws.watched(renew, generators, seed=1)
        drew = constructor_draws.draws_differ(first, second)
        seconds = _SECONDS_AFTER_DRAWS if drew else _SECONDS
        # The attributes that differ as soon as an instance is made, and those of them that no reset sets anew.
        drawn: set[str] = set()
        carried_over: set[str] = set()
        instance = second.env
        start = time.monotonic()
        for made in itertools.count(2):
            newly_drawn = _differing(as_made, contents.values(instance.env)) - drawn if drew else set()
            with contextlib.suppress(Lost):
                comparison.add(instance)
                if newly_drawn:
                    carried_over |= newly_drawn & comparison.carried_over(instance)
                    drawn |= newly_drawn
            too_slow = time.monotonic() - start > seconds * max(_TRIAL_SHARE, made / count)
            if made >= count or (made >= _FEWEST_INSTANCES and too_slow):
                break
            seed_global_generators(made)
            instance = renew()
    differences = comparison.differences()
    for path, series in differences.items():
        if not _is_identifier(series, drew):
            return Variation(f"instances differ in `{path}` after the same reset, {_NOT_INDEPENDENT}. {CURE}")
    complete = made >= count
    draws_are_replaced = complete and drawn and not carried_over
    if drew and not draws_are_replaced:
        return Variation(f"each instance draws a random number when it is made, {_NOT_INDEPENDENT}. {CURE}")
    return Variation(alike=complete and not differences)


def of_vector(vector: Any, count: int, watchdog: Watchdog) -> Variation:
    """A vector's instances are fixed, so a verdict covers only those. It is withheld if their factory's differ."""
    base = layers(vector)[-1]
    factories = getattr(base, "env_fns", [])
    if len(factories) < 2:
        return Variation()
    in_use = [env.unwrapped for env in getattr(base, "envs", ())]
    sample = Instance(None)

    def make() -> Any:
        try:
            with deadline(_SECONDS):
                env = factories[0]()
        except (Exception, Overdue) as error:
            raise CannotRemake("the vector's instances may hold every licence seat") from error
        if any(env.unwrapped is used for used in in_use):
            raise CannotRemake("the factory returns an instance that the vector holds")
        return env

    def renew() -> Instance:
        sample.replace(make)
        return sample

    with contextlib.closing(sample), contextlib.suppress(CannotRemake):
        return Variation(survey(renew, count, watchdog).doubt)
    return Variation()


class _Comparison:
    """Compares the attributes of instances with those of the first, each after a reset with the same seed."""

    def __init__(self, first: Instance, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._seeds = itertools.count()
        self._reference = self._state(first)
        self._objects = contents.objects(first.env)
        self._changes: list[dict[str, Any]] = []
        self._tested: set[str] = set()
        # What an episode leaves behind, and what a reset draws without regard to its seed.
        self._episodic: set[str] = set()
        for _ in range(_REPEATED_RESETS_OF_THE_FIRST):
            self._episodic |= _differing(self._reference, self._state(first))

    def add(self, instance: Instance) -> None:
        state = self._state(instance)
        paths = self._lasting(_differing(self._reference, state))
        if paths:
            objects = contents.objects(instance.env)
            shared = {path for path, value in objects.items() if value is self._objects.get(path)}
            paths = {path for path in paths if not contents.is_within(path, shared)}
        for _ in range(_REPEATED_RESETS):
            if not self._lasting(paths) - self._tested:
                break
            self._episodic |= _differing(state, self._state(instance))
        self._tested |= paths
        self._changes.append({path: state.get(path) for path in paths})

    def carried_over(self, instance: Instance) -> set[str]:
        """The attributes that go on changing from one episode to the next, as wear does, given the same noise."""
        with contents.generators_kept(instance.env) as restore_generators:
            before = self._state(instance)
            restore_generators()
            return _differing(before, self._state(instance))

    def differences(self) -> dict[str, list[Any]]:
        """Each attribute in which the instances differ, with its value in each of them."""
        found = {}
        for path in sorted(self._lasting(self._tested)):
            usual = self._reference.get(path)
            found[path] = [usual, *(changes.get(path, usual) for changes in self._changes)]
        return found

    def _lasting(self, paths: set[str]) -> set[str]:
        return {path for path in paths if not contents.is_within(path, self._episodic)}

    def _state(self, instance: Instance) -> dict[str, Any]:
        """An episode with a seed of its own comes first, since a parameter may be drawn in the first reset and kept."""
        self._reset(instance, 1 + next(self._seeds))
        self._reset(instance, 0)
        return contents.values(instance.env)

    def _reset(self, instance: Instance, number: int) -> None:
        seed_global_generators(number)
        self._watchdog.run(lambda: instance.reset(seed=derive(Stream.PROBE, number)), lambda: "a new instance's reset")


def _differing(one: dict[str, Any], other: dict[str, Any]) -> set[str]:
    return {path for path in one.keys() | other.keys() if one.get(path) != other.get(path)}


def _is_identifier(series: list[Any], drew: bool) -> bool:
    """Whether an attribute looks like a name, a handle, a serial number or a time of creation."""
    if len(set(series)) < len(series):
        return False
    if all(isinstance(value, str | bytes) for value in series):
        return True
    if all(isinstance(value, numbers.Integral) for value in series) and not drew:
        return True
    return all(isinstance(value, numbers.Real) for value in series) and all(
        earlier < later for earlier, later in itertools.pairwise(series)
    )
