"""The contract that every update rule keeps, and the settings that several rules share."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Protocol

import numpy as np
from jaxtyping import Array

from tether.experience.rollout import Rollout
from tether.limits.objective import Objective
from tether.networks.network import Network
from tether.settings import Setting
from tether.spaces import Actions, Spaces


class Problem(NamedTuple):
    spaces: Spaces
    network: Network
    signals: int
    copies: int
    rollout: int


class Usual(NamedTuple):
    """What a rule gets unless the user says otherwise."""

    copies: int
    batch: int  # steps, over all copies
    spread: Callable[[Actions], float | None] = lambda _: None  # in place of the network's usual first spread
    # Its settings for a run of so many steps that steers the greedy policy to a limit.
    steering_greedily: Callable[[Any, int], Any] = lambda settings, _: settings


class Rule(Protocol):
    """A frozen record of settings, with a pure `init` and `update`. A state has a `controller`, which acts.

    Both are called on a settled record: one with a value for each setting that was left to depend on the spaces.
    """

    name: ClassVar[str]
    # What a way of enforcing limits may act on here.
    enforceable: ClassVar[tuple[str, ...]]
    usual: ClassVar[Usual]

    @property
    def gamma(self) -> float: ...

    @property
    def rollout(self) -> int | None: ...

    def init(self, rng: np.random.Generator, problem: Problem) -> Any: ...

    def update(
        self, state: Any, rollout: Rollout, key: Array, objective: Objective, progress: Array
    ) -> tuple[Any, Any]:
        """The next state and a report. `progress` is the share of the run's steps spent before this rollout."""


Gamma = Annotated[float, Setting("Discount per step", low=0, high=1)]
RolloutSteps = Annotated[
    int | None, Setting("Steps per copy in a batch; none picks it from the copies and the budget", low=1, high=10**8)
]
Schedule = Annotated[
    Literal["linear", "cosine", "constant"], Setting("How learning rates and the trust region shrink over the run")
]
BufferSize = Annotated[int, Setting("Steps that the replay buffer holds", low=1, high=2 * 10**9)]
RandomSteps = Annotated[int, Setting("First steps, in which actions are drawn uniformly", low=0, high=2 * 10**9)]
CriticSteps = Annotated[int, Setting("Gradient steps of the critic in an update", low=1, high=10**4)]
CriticBatch = Annotated[int, Setting("Replayed samples in each step of the critic", low=1, high=10**6)]
CriticHidden = Annotated[tuple[int, ...], Setting("Sizes of the critic's hidden layers", low=1, high=8192)]
ActorBatch = Annotated[int, Setting("Recent samples in each step of the actor", low=1, high=10**6)]
