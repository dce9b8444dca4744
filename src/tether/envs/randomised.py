"""Draws some of an environment's arguments afresh for each episode.

Such an argument has the value `{"drawn_from": [low, high]}` among the others. So it is stored, shown and overridden as
any argument is.
"""

import contextlib
import math
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from tether.envs.calls import close, layers
from tether.envs.seeds import Stream, derive_seed
from tether.errors import TetherError
from tether.plants.cases import Case

_KEY = "drawn_from"
# In training and selection, this share of the episodes is at a corner of the ranges, which uniform draws seldom near.
_CORNER_SHARE = 0.5


def is_range(value: Any) -> bool:
    return isinstance(value, Mapping) and list(value) == [_KEY]


def with_ranges(arguments: Mapping[str, Any] | None, ranges: Mapping[str, Any] | None) -> dict[str, Any]:
    """The environment's arguments, together with those that are drawn from the `ranges`."""
    combined = dict(arguments or {})
    if ranges is not None and not isinstance(ranges, Mapping):
        raise TetherError('randomise gives each argument its range, as in {"gain": (0.8, 1.2)}.')
    for name, ends in (ranges or {}).items():
        if name in combined:
            raise TetherError(f"{name} is both given a value and randomised. Leave one of those out.")
        combined[name] = {_KEY: checked_range(name, ends)}
    return combined


def with_plain_ranges(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tuple(value[_KEY]) if is_range(value) else value for name, value in arguments.items()}


def checked_range(name: str, ends: Any) -> list[Any]:
    """The two ends as plain Python numbers."""
    is_pair = isinstance(ends, tuple | list) and len(ends) == 2
    if not (is_pair and all(map(_is_finite_number, ends)) and ends[0] < ends[1]):
        raise TetherError(
            f"the range of {name} must be two numbers, the lower first, such as (0.8, 1.2), not {ends!r:.60}."
        )
    return [int(end) if isinstance(end, numbers.Integral) else float(end) for end in ends]


def takes_whole_numbers(ends: list[Any], default: Any) -> bool:
    """A range such as (7, 9) means whole numbers, unless the argument's own default is a float."""
    return all(isinstance(end, int) for end in ends) and not isinstance(default, float)


def _is_finite_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


class Randomised(gym.Wrapper):
    """Makes its environment anew at each reset, with arguments that are drawn uniformly from the episode's seed.

    Setting attributes would not do, because a constructor may derive other values from its arguments.
    """

    def __init__(
        self, arguments: Mapping[str, Any], defaults: Mapping[str, Any], make: Callable[[dict[str, Any]], Any]
    ) -> None:
        self._arguments = arguments
        self._make = make
        self._ranges = {name: checked_range(name, value[_KEY]) for name, value in arguments.items() if is_range(value)}
        self._whole = {name for name, ends in self._ranges.items() if takes_whole_numbers(ends, defaults.get(name))}
        self._rng = np.random.default_rng(0)
        self.favours_ends = False  # if set, the arguments are often at a corner, where limits are hardest to keep
        self.is_held = False  # if set, a reset keeps the environment that there is
        env = self._make({**arguments, **self._drawn_arguments()})
        if isinstance(env, VectorEnv) or not all(hasattr(env, name) for name in ("reset", "step", "action_space")):
            raise TetherError("randomise works only with a plain Gymnasium environment, which this is not.")
        # The wrapper's own constructor takes only subclasses of `gym.Env`, and Tether takes any object like one.
        super().__init__(gym.Env())
        self.env = env

    @property
    def description(self) -> str:
        ranges = [
            f"{name} from {'the whole numbers ' if name in self._whole else ''}{low:g} to {high:g}"
            for name, (low, high) in self._ranges.items()
        ]
        return f"each episode draws {', and '.join(ranges)}."

    @property
    def num_ranges(self) -> int:
        return len(self._ranges)

    def arguments_at(self, shares: np.ndarray) -> dict[str, Any]:
        """The arguments that lie at these shares of their ranges. A share is under 1."""
        return {
            name: low + int(share * (high - low + 1)) if name in self._whole else low + share * (high - low)
            for (name, (low, high)), share in zip(self._ranges.items(), shares.tolist(), strict=True)
        }

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        case = Case.of_seed(seed, self.num_ranges)
        seed = case.noise_seed if case else seed
        if seed is not None:
            # The environment gets the seed itself, and its draws must not follow from these.
            self._rng = np.random.default_rng(derive_seed(seed, Stream.ARGUMENTS))
        if not self.is_held:
            self._replace_environment(self.arguments_at(case.shares) if case else self._drawn_arguments())
        return self.env.reset(seed=seed) if options is None else self.env.reset(seed=seed, options=options)

    def close(self) -> None:
        close(self.env)

    def _replace_environment(self, drawn: dict[str, Any]) -> None:
        observation_shape = self.env.observation_space.shape
        action_space = self.env.action_space
        close(self.env)
        self.env = self._make({**self._arguments, **drawn})
        if self.env.observation_space.shape != observation_shape or self.env.action_space != action_space:
            raise TetherError(
                f"the environment's spaces depend on {' or '.join(self._ranges)}. Leave it out of randomise."
            )

    def _drawn_arguments(self) -> dict[str, Any]:
        drawn = {
            name: int(self._rng.integers(low, high + 1)) if name in self._whole else float(self._rng.uniform(low, high))
            for name, (low, high) in self._ranges.items()
        }
        if self.favours_ends and self._rng.random() < _CORNER_SHARE:
            ends = {name: ends[self._rng.integers(2)] for name, ends in self._ranges.items()}
            drawn = {name: type(drawn[name])(end) for name, end in ends.items()}
        return drawn


def randomised_layers(env: Any) -> list[Randomised]:
    return [layer for layer in layers(env) if isinstance(layer, Randomised)]


@contextlib.contextmanager
def holding_arguments(env: Any) -> Iterator[None]:
    """Draw no new arguments in the block. A check that watches the inner wrappers needs those to outlast a reset."""
    wrappers = randomised_layers(env)
    for wrapper in wrappers:
        wrapper.is_held = True
    try:
        yield
    finally:
        for wrapper in wrappers:
            wrapper.is_held = False
