"""The contract of a collector of rollouts."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from tether.envs.batch import Batch
from tether.policy.explorers import Explorer
from tether.rollout.placement import Placement
from tether.rollout.record import Rollout

# Where the environments stand between rollouts, as named arrays. A checkpoint stores them under these names.
Position = dict[str, Any]


class CollectorOptions(NamedTuple):
    explorer: Explorer  # one with the shapes of those that it will be given
    shape: tuple[int, int]  # steps and environments, over all processes
    seed: int
    deterministic: bool  # some environments are to act deterministically
    placement: Placement
    workers: int | None  # None picks the number that should finish soonest
    steps: int  # that this process has still to play in the run


class Collected(NamedTuple):
    """`rollout` is None if it was abandoned. `steps` is how many real steps were made either way."""

    rollout: Rollout | None
    steps: int
    position: Position
    failures: int = 0


class Collector(Protocol):
    workers: int

    def go_to(self, position: Position | None) -> tuple[Position, bool]:
        """Start, or return to a position. The flag is False if that failed, and the episodes started afresh."""

    def collect(
        self, explorer: Explorer, position: Position, policy_version: int, max_steps: int, stop: Callable[[], bool]
    ) -> Collected:
        """Play one rollout from the position that it last gave. `policy_version` counts the updates so far."""

    def batch(self) -> Batch:
        """This process's environments, for the evaluation after training."""

    def close(self) -> None: ...
