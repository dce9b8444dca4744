"""The contract of a collector, which runs the behaviour policy (the explorer) in the environments to make rollouts."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from tether.envs.batch import Batch
from tether.policy.explorers import Explorer
from tether.rollout.placement import Placement
from tether.rollout.record import Rollout

# The saved state of the environments between rollouts, as named arrays. A checkpoint uses the same names.
Position = dict[str, Any]


class CollectorOptions(NamedTuple):
    explorer: Explorer  # an example, with the same shapes as those that `collect` will be given
    shape: tuple[int, int]  # (the steps of each environment, the environments of all processes)
    seed: int
    deterministic: bool  # some environments are to act deterministically
    placement: Placement
    workers: int | None  # None picks the number that should finish soonest
    steps: int  # the environment steps that this process has left in the run
    lag: int = 0  # how many updates the policy that collects a rollout is behind the newest

    def policy_version(self, index: int) -> int:
        """How many updates the policy that collects a rollout has had."""
        return max(index - self.lag, 0)


class Collected(NamedTuple):
    """`rollout` is None if it was abandoned. `steps` counts the environment steps made, even then."""

    rollout: Rollout | None
    steps: int
    position: Position
    failures: int = 0  # simulators that failed and were replaced


class Collector(Protocol):
    workers: int

    def go_to(self, position: Position | None) -> tuple[Position, bool]:
        """Restore a position, or start if it is None. The flag is False if restoring failed and episodes restarted."""

    def collect(
        self, explorer: Explorer, position: Position, index: int, max_steps: int, stop: Callable[[], bool]
    ) -> Collected:
        """Collect a rollout from the position that was last returned. `index` counts the rollouts before it."""

    def batch(self) -> Batch:
        """This process's environments, for the evaluation after training."""

    def close(self) -> None: ...
