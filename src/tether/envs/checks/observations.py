"""Reports observations that would mislead training: from a wrapper that ignores the seed, or too fine for float32."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from tether.envs.batch import Batch, random_actions
from tether.envs.calls import intercepted, layers
from tether.envs.checks import constructor_draws
from tether.envs.checks.concerns import Concern
from tether.envs.seeds import Stream, restoring_global_generators, seed_global_generators
from tether.spaces import Spaces, has_varied

_TRIAL_RESETS = 3
_TRIAL_STEPS = 8
# A wrapper from any other package is the user's own.
_TRUSTED_PACKAGES = ("gymnasium.", "tether.")


def observation_concerns(env: Any, spaces: Spaces, open_batch: Callable[[Any], Batch]) -> Iterator[Concern]:
    """Take a few steps of a single environment, between two resets with the same seed, and report what they show."""
    wrapper_pairs = [
        (wrapper, inner)
        for wrapper, inner in itertools.pairwise(layers(env))
        if not type(wrapper).__module__.startswith(_TRUSTED_PACKAGES)
    ]
    recorder = _ObservationRecorder(env)
    rng = np.random.default_rng(0)
    with contextlib.closing(open_batch(recorder)) as batch, restoring_global_generators():
        before = _first_observations(env) if wrapper_pairs else {}
        for episode in range(_TRIAL_RESETS):
            batch.reset(0, Stream.PROBE, episode)
        for _ in range(_TRIAL_STEPS):
            batch.step(random_actions(batch, rng))
        after = _first_observations(env) if wrapper_pairs else {}

    def repeats(layer: Any) -> bool:
        return data_equivalence(before.get(id(layer)), after.get(id(layer)))

    for wrapper, inner in wrapper_pairs:
        if repeats(inner) and not repeats(wrapper):
            yield _unrepeatable_wrapper_concern(env, wrapper)
    if recorder.observations:
        yield from _precision_concerns(spaces, recorder.observations)


class _ObservationRecorder:
    """A wrapper that keeps an environment's observations as it gave them, before they become float32."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self.observations: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)

    def reset(self, **arguments: Any) -> Any:
        result = self._env.reset(**arguments)
        self.observations.append(copy.deepcopy(result[0]))
        return result

    def step(self, action: Any) -> Any:
        result = self._env.step(action)
        observation, *_, terminated, _, _ = result
        # Nothing is learned from a terminal observation, so it may be anything.
        if not terminated:
            self.observations.append(copy.deepcopy(observation))
        return result


def _first_observations(env: Any) -> dict[int, Any]:
    """Reset with a fixed seed, and return the observation of each layer (a wrapper or the environment), by `id()`."""
    observations: dict[int, Any] = {}

    def record(layer: Any, reset: Callable[[], Any]) -> Any:
        result = reset()
        observations[id(layer)] = copy.deepcopy(result[0])
        return result

    seed_global_generators()
    with intercepted(layers(env), "reset", record):
        env.reset(seed=0)
    return observations


def _unrepeatable_wrapper_concern(env: Any, wrapper: Any) -> Concern:
    """The wrapper adds unseeded noise if a reset draws random numbers. Otherwise it remembers earlier episodes."""
    symptom = f"the wrapper {type(wrapper).__name__} gives other observations for the same seed"
    env.step_if_just_reset()
    if constructor_draws.draws_at_all(lambda: env.reset(seed=0)):
        return Concern("fault", f"{symptom}, so runs cannot be repeated. Draw its noise from self.np_random.")
    return Concern(
        "refusal",
        f"{symptom}, since it remembers earlier episodes. The saved policy would lack that memory, and would not get "
        "the return that its run reports. If the wrapper learns statistics, remove it: Tether standardises "
        "observations itself. Otherwise clear its memory in reset.",
    )


def _precision_concerns(spaces: Spaces, observations: Sequence[Any]) -> Iterator[Concern]:
    """Report the first entry of each box that really varies, but by too little for the policy's normaliser to use."""
    for leaf in spaces.observation:
        if leaf.kind != "box":
            continue
        values = np.array([leaf.pick(observation).ravel() for observation in observations], float)
        mean = values.mean(0)
        std = values.std(0)
        # The normaliser is meant to ignore rounding errors. These two cases are larger than float64's rounding.
        varies_around_large_offset = (np.abs(mean) > 1e3) & (std > 1e-13 * np.abs(mean))
        varies_in_tiny_units = (np.abs(mean) < 1e-9) & (std > 1e-14)
        is_lost = (varies_around_large_offset | varies_in_tiny_units) & ~has_varied(mean, std**2)
        if is_lost.any():
            entry = int(is_lost.argmax())
            yield Concern(
                "fault",
                f"{leaf.name('observation')}[{entry}] varies by {std[entry]:.2g} around {mean[entry]:.6g}, which "
                "float32 cannot tell from rounding, so the policy ignores it. Subtract the offset, or use other units.",
            )
