"""The contract that every update rule keeps, and the settings that several rules share."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Protocol

import equinox as eqx
import numpy as np
from jaxtyping import Array

from tether.limits.objective import Objective
from tether.policy.explorers import Explorer
from tether.policy.networks import Network
from tether.rollout.record import Rollout
from tether.settings import Setting, record
from tether.spaces import Spaces


class Problem(NamedTuple):
    spaces: Spaces
    network: Network
    num_returns: int
    num_envs: int
    rollout: int


class Defaults(NamedTuple):
    """What a rule gets unless the user says otherwise."""

    num_envs: int
    batch: int  # steps, over all copies
    smallest_batch: int = 512  # that a short run halves it down to
    # Its settings for a run of so many steps that steers the greedy policy to a limit.
    for_deterministic_enforcement: Callable[[Any, int], Any] = lambda settings, _: settings


class State(Protocol):
    """Any tree of arrays. Those inside a `PerCopy` start as zeros, and may be only described."""

    @property
    def explorer(self) -> Explorer:
        """What collects the next rollout. Its controller is what a run starts from, and what it ships."""


class Report(eqx.Module):
    """What an update says of itself."""

    def figures(self) -> dict[str, Any]:
        """A metric for each field, from arrays on the host. A report within it gives its own."""
        line: dict[str, Any] = {}
        for name, value in vars(self).items():
            line |= value.figures() if isinstance(value, Report) else {name: value.tolist()}
        return line


class Algorithm(Protocol):
    """A frozen record of settings, with a pure `init` and `update`. Nothing else is asked of a rule.

    Both are called on a settled record: one with a value for each setting that was left to depend on the sizes.
    """

    name: ClassVar[str]
    # What a way of enforcing limits may act on here.
    enforceable: ClassVar[tuple[str, ...]]
    defaults: ClassVar[Defaults]

    @property
    def rollout(self) -> int | None: ...

    def init(self, rng: np.random.Generator, problem: Problem) -> State: ...

    def update(
        self, state: Any, rollout: Rollout, key: Array, objective: Objective, progress: Array
    ) -> tuple[State, Report]:
        """The next state and a report. `progress` is the share of the run's steps spent before this rollout."""


@record
class Settings:
    """Those that each of Tether's rules has."""

    gamma: Annotated[float, Setting("Discount per step", 0, 1, tried=(0.9, 0.97, 0.997, 0.999, 0.9999))] = 0.99
    rollout: Annotated[
        int | None, Setting("Steps per copy in a batch; none picks it from the copies and the budget", 1, 10**8)
    ] = None
    schedule: Annotated[
        Literal["linear", "cosine", "constant"], Setting("How learning rates and the trust region shrink over the run")
    ] = "linear"
