"""The contract that every algorithm implements, and the settings that all of Tether's algorithms have."""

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
    """What an algorithm needs to know to create its state."""

    spaces: Spaces
    network: Network
    num_returns: int  # 1 for the reward, plus 1 for each limit's cost
    num_envs: int
    rollout: int  # the steps of each environment in one batch
    model: Any = None  # for an algorithm that differentiates a plant: its `ClosedLoop` and its `SmoothLimits`
    enforces_while_sampling: bool = False  # the limits are enforced on the policy that samples its actions

    @property
    def input_spaces(self) -> Spaces:
        """The spaces of the rollouts that `update` is given, in which the controller's stages may have added leaves."""
        return self.network.input_spaces(self.spaces)


class Defaults(NamedTuple):
    """How training is set up for an algorithm, unless the user says otherwise."""

    num_envs: int
    batch: int  # the steps in one batch, over all environments
    smallest_batch: int = 512  # a short run halves the batch, down to this size
    # Adapts the algorithm's settings to a run of the given number of steps, if that run enforces limits on the
    # deterministic policy.
    for_deterministic_enforcement: Callable[[Any, int], Any] = lambda settings, _steps: settings
    # If true, a rollout is collected while the update before it runs, and so by a policy that is one update old.
    learns_while_collecting: bool = False


class State(Protocol):
    """An algorithm's state, which may be any tree of arrays.

    Wrap what is kept for each environment, such as a replay buffer, in a `PerEnv`. Those arrays start as zeros, so
    `init` may give just their shapes and types, as `jax.ShapeDtypeStruct`.
    """

    @property
    def explorer(self) -> Explorer:
        """The behaviour policy: the controller that is being trained, with a way of sampling.

        That controller must be the very same object as a node of the state, and not one that is built on each call,
        because a warm start finds it by its identity to replace it.
        """


class Report(eqx.Module):
    """The metrics of one update. The name of each field is the name of a metric."""

    def figures(self) -> dict[str, Any]:
        """Convert the fields, which must be NumPy arrays, to plain values. A nested report adds its own fields."""
        metrics: dict[str, Any] = {}
        for name, value in vars(self).items():
            if isinstance(value, Report):
                metrics |= value.figures()
            else:
                metrics[name] = value.tolist()
        return metrics


class Algorithm(Protocol):
    """A frozen record of settings, with a pure `init`. Most are a `RolloutAlgorithm` too.

    Training first fills in each setting that has an automatic default, so the methods see a value for it.
    """

    name: ClassVar[str]
    # What a constraint method may change in this algorithm: any of "advantages", "loss" and "step".
    enforceable: ClassVar[tuple[str, ...]]
    defaults: ClassVar[Defaults]

    @property
    def rollout(self) -> int | None:
        """The steps of each environment in one batch, or None to let training choose."""

    def init(self, rng: np.random.Generator, problem: Problem) -> State:
        """Create the initial state."""


class RolloutAlgorithm(Algorithm, Protocol):
    """An algorithm that learns from rollouts, with a pure `update`."""

    def update(
        self, state: Any, rollout: Rollout, key: Array, objective: Objective, progress: Array
    ) -> tuple[State, Report]:
        """Learn from one rollout. `progress` is the fraction of the run's steps that came before it."""


@record
class Settings:
    """The settings that each of Tether's algorithms has."""

    gamma: Annotated[
        float, Setting("Discount factor per step", low=0, high=1, tried=(0.9, 0.97, 0.997, 0.999, 0.9999))
    ] = 0.99
    rollout: Annotated[
        int | None,
        Setting(
            "Steps of each environment in a batch; none chooses it from the number of environments and the budget",
            low=1,
            high=10**8,
        ),
    ] = None
    schedule: Annotated[
        Literal["linear", "cosine", "constant"], Setting("How learning rates and the trust region shrink over the run")
    ] = "linear"
