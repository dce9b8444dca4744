"""Everything that defines a run, checked as a whole."""

import dataclasses
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeAlias

from tether.algorithms.catalogue import ALGORITHMS
from tether.algorithms.contract import Algorithm
from tether.envs.catalogue import adapt
from tether.envs.environment import Environment
from tether.errors import TetherError
from tether.limits.catalogue import CONSTRAINT_METHODS
from tether.limits.limit import Limit
from tether.limits.method import ConstraintMethod
from tether.policy.networks import NETWORKS, Network, sequence_length
from tether.settings import Setting, Sizes, record, with_automatic_values
from tether.training.default_algorithm import default_algorithm, suits_replay

MOST_EPISODES = 10**7
# A short run gets smaller batches, so that it has about this many updates.
_WANTED_UPDATES = 64
_SHORTEST_ROLLOUT = 8

Simulator: TypeAlias = Annotated[Literal["gymnasium", "envpool"], Setting("What runs the environment")]
ReplaceFailed = Annotated[bool, Setting("Replace a copy whose simulator fails, count that, and go on")]
MaxEpisodeSteps = Annotated[int | None, Setting("Truncate episodes at this length", 1, 2**31 - 1)]


@record
class Options:
    """The settings of a run that belong to no rule or network."""

    steps: Annotated[int, Setting("Training steps, never exceeded: 200000, 200k, 1M or 1e6", 1, 10**13)] = 1_000_000
    seed: Annotated[int, Setting("Seed of the weights, the actions and every episode", 0, 2**63 - 1)] = 0
    envs: Annotated[int | None, Setting("Copies of the environment, over all processes", 1, 2**20)] = None
    workers: Annotated[int | None, Setting("Extra processes that step copies; none picks the fastest", 0, 1024)] = None
    replace_failed: ReplaceFailed = False
    simulator: Simulator = "gymnasium"
    max_episode_steps: MaxEpisodeSteps = None
    target_return: Annotated[float | None, Setting("Stop once the recent mean return reaches this")] = None
    eval_episodes: Annotated[
        int | None,
        Setting("Episodes of the final evaluation; none is 20, or enough for a verdict under limits", 0, MOST_EPISODES),
    ] = None
    sample: Annotated[
        bool | None,
        Setting("Ship a policy that samples, or a greedy one; none is greedy unless sampling is clearly better"),
    ] = None
    render: Annotated[bool, Setting("Show one copy, which slows the run to the display's pace")] = False
    checkpoint_seconds: Annotated[float, Setting("Time between checkpoints", low=0)] = 60.0
    device: Annotated[Literal["auto", "cpu", "gpu"], Setting("Where updates run; auto picks the faster")] = "auto"
    processes: Annotated[int, Setting("Processes that train together", 1, 4096)] = 1

    def __post_init__(self) -> None:
        if self.envs and self.envs % self.processes:
            raise TetherError(
                f"{self.envs} copies do not divide among {self.processes} processes. Set envs to a multiple."
            )


@dataclass(frozen=True)
class Plan:
    """Where the user named no rule, `open_algorithm` has the settings for it, and `algorithm` only stands in."""

    env: Any
    algorithm: Algorithm
    options: Options = field(default_factory=Options)
    network: Network = field(default_factory=Network)
    limits: tuple[Limit, ...] = ()
    enforce: ConstraintMethod | None = None
    env_args: Mapping[str, Any] = field(default_factory=dict)
    start_from: Any = None
    open_algorithm: Mapping[str, Any] | None = None
    stored: bool = False  # it is that of a run that has begun
    logs: Any = None
    keeps_actor: bool = False  # that of the policy that it starts from

    def __post_init__(self) -> None:
        for value, kinds, what in (
            (self.algorithm, ALGORITHMS.values(), "the algorithm"),
            (self.network, NETWORKS.values(), "network"),
            (self.enforce or CONSTRAINT_METHODS["pid"](), CONSTRAINT_METHODS.values(), "enforce"),
        ):
            if type(value) not in kinds:
                names = ", ".join(f"tether.{kind.__name__}()" for kind in kinds)
                raise TetherError(f"{what} must be one of {names}, not {value!r:.60}.")
        if self.enforce is None:
            object.__setattr__(self, "enforce", CONSTRAINT_METHODS["pid"]() if self.limits else None)
            return
        method, rule = type(self.enforce).__name__, type(self.algorithm).__name__
        if self.enforce.acts_on not in self.algorithm.enforceable:
            partners = " or ".join(r.__name__ for r in ALGORITHMS.values() if self.enforce.acts_on in r.enforceable)
            raise TetherError(f"{method} does not work with {rule}. Use it with {partners}, or use PID or Lagrangian.")
        if not self.limits:
            raise TetherError(f"{method} has no limit to enforce. State one, as in --limit cost=25.")

    def environment(self) -> Environment:
        options, costs = self.options, [limit.as_cost() for limit in self.limits]
        how = options.simulator, options.max_episode_steps, options.render, options.replace_failed
        return adapt(self.env, self.env_args, costs, *how)

    @property
    def started(self) -> bool:
        """From something that the user has, and not from fresh weights."""
        return self.start_from is not None or self.logs is not None

    def with_algorithm(self, replay: bool) -> "Plan":
        """Closes an open choice of rule."""
        if self.open_algorithm is None:
            return self
        return dataclasses.replace(self, algorithm=default_algorithm(self.open_algorithm, replay), open_algorithm=None)

    def resolved(self, environment: Environment) -> "Plan":
        """With every setting settled. The copies and the rollout let at least one batch fit in the budget."""
        options, algorithm, processes = self.options, self.algorithm, self.options.processes
        if self.open_algorithm is not None:
            wanted = options.envs or processes * (environment.fixed_num_envs or 1)
            replay = suits_replay(environment, self.network, self.enforce, options.steps, wanted)
            return self.with_algorithm(replay).resolved(environment)
        num_envs = options.envs or processes * -(-min(algorithm.defaults.num_envs, options.steps) // processes)
        if environment.fixed_num_envs:
            num_envs = environment.fixed_num_envs * processes
            if options.envs not in (None, num_envs):
                raise TetherError(
                    f"envs is {options.envs}, but {environment.name} is already made, "
                    f"with {environment.fixed_num_envs}. "
                    "Leave envs out, or give a class or a function that makes one copy."
                )
        if options.workers and not environment.takes_workers:
            raise TetherError(f"{environment.name} steps all its copies itself, so leave workers out.")
        if num_envs > options.steps:
            raise TetherError(
                f"steps is {options.steps}, less than one step for each of {num_envs} copies. Lower envs."
            )
        batch = algorithm.defaults.batch
        while batch > algorithm.defaults.smallest_batch and batch * _WANTED_UPDATES > options.steps:
            batch //= 2
        usual = max(batch // num_envs, _SHORTEST_ROLLOUT)
        # Where copies drift apart, a batch may take up to twice its own steps.
        room = max(1, options.steps // num_envs // (2 if environment.drifts else 1))
        # With memory, a rollout is cut into equal sequences, so it is best a multiple of their length.
        unit = self.network.unroll if self.network.memory else 1
        rollout = min(algorithm.rollout or max(usual // unit, 1) * unit, room // unit * unit or room)
        if algorithm.rollout and rollout > unit and 4 * sequence_length(rollout, unit) < unit:
            raise TetherError(
                f"a rollout of {rollout} cannot be cut into equal sequences near unroll={unit}, so memory would "
                f"hardly be trained. Use a multiple, such as {rollout // unit * unit}."
            )
        options = dataclasses.replace(options, envs=num_envs)
        deterministic = dataclasses.replace(self, options=options).enforces_deterministically(environment)
        sampling = bool(self.limits) and not deterministic
        sizes = Sizes(environment.spaces, options.steps, rollout * num_envs, sampling, self.started)
        if deterministic:
            algorithm = algorithm.defaults.for_deterministic_enforcement(algorithm, options.steps)
        algorithm = dataclasses.replace(with_automatic_values(algorithm, sizes), rollout=rollout)  # type: ignore[type-var]
        network = with_automatic_values(self._network_for(environment), sizes)
        return dataclasses.replace(self, algorithm=algorithm, network=network, options=options)

    def _network_for(self, environment: Environment) -> Network:
        """Hides from a new actor what the environment means for a critic, unless the user has chosen what to hide."""
        if not environment.critic_only or self.network.critic_only or self.stored or self.keeps_actor:
            return self.network
        if self.network.shared:
            warnings.warn(
                f"{environment.name} means {', '.join(environment.critic_only)} for a critic alone, but with shared "
                "layers the policy needs it too. Turn shared off for a policy that acts without it.",
                stacklevel=2,
            )
            return self.network
        return dataclasses.replace(self.network, critic_only=environment.critic_only)

    def enforces_deterministically(self, environment: Environment) -> bool:
        """Whether training holds the greedy policy to the limits, and not the one that explores.

        Among discrete choices, the best policy under a limit is often a mixture, so there it must be asked for.
        """
        if not self.limits or (environment.compiled and self.options.envs == 1):
            return False
        return not (bool(environment.spaces.actions.choices) if self.options.sample is None else self.options.sample)

    @property
    def shape(self) -> tuple[int, int]:
        """A resolved plan's rollout and copies."""
        assert self.algorithm.rollout and self.options.envs
        return self.algorithm.rollout, self.options.envs
