"""The plan of a run: everything that defines it, checked as a whole, and the choice of its automatic settings."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeAlias

from tether.algorithms.catalogue import ALGORITHMS
from tether.algorithms.cma_es import CMAES
from tether.algorithms.contract import Algorithm
from tether.algorithms.model_gradient import ModelGradient
from tether.envs.catalogue import adapt
from tether.envs.environment import Environment
from tether.errors import TetherError
from tether.limits.catalogue import CONSTRAINT_METHODS
from tether.limits.limit import Limit
from tether.limits.method import ConstraintMethod
from tether.policy.networks import NETWORKS, Network, sequence_length
from tether.rollout.compilable import closed_loop_of
from tether.settings import Setting, Sizes, record, with_automatic_values
from tether.spaces import TRUE_STATE
from tether.training.default_algorithm import (
    default_algorithm,
    obstacle_to_gradients,
    suits_gradients,
    suits_replay,
    suits_search,
)

MAX_EPISODES = 10**7
# A short run gets smaller batches, so that it still makes about this many updates.
_TARGET_UPDATES = 64
_MIN_AUTOMATIC_ROLLOUT = 8
# Unless the user sets its steps, ModelGradient takes this many, or under a limit on an event these.
_GRADIENT_STEPS = 4_000_000
_GRADIENT_STEPS_WITH_EVENT = 10_000_000

Simulator: TypeAlias = Annotated[Literal["gymnasium", "envpool"], Setting("The library that runs the environment")]
ReplaceFailed = Annotated[
    bool, Setting("When an environment's simulator fails, replace it, count the failure and continue")
]
Search = Annotated[
    bool, Setting("After the verdict, search the stated ranges for the episodes that are worst for the limits")
]
MaxEpisodeSteps = Annotated[int | None, Setting("Truncate each episode after this many steps", 1, 2**31 - 1)]


@record
class Options:
    """The settings of a run that belong to neither the algorithm, the network nor the constraint method."""

    steps: Annotated[
        int,
        Setting(
            "The most environment steps to train for, written as 200000, 200k, 1M or 1e6; unless it is given, "
            "model-gradient takes 4M, or 10M under a limit on an event",
            1,
            10**13,
        ),
    ] = 1_000_000
    seed: Annotated[int, Setting("The random seed of the weights, the actions and every episode", 0, 2**63 - 1)] = 0
    envs: Annotated[int | None, Setting("The number of parallel environments, over all processes", 1, 2**20)] = None
    workers: Annotated[
        int | None,
        Setting("The number of extra processes that step environments; none picks the fastest number", 0, 1024),
    ] = None
    replace_failed: ReplaceFailed = False
    simulator: Simulator = "gymnasium"
    max_episode_steps: MaxEpisodeSteps = None
    target_return: Annotated[
        float | None, Setting("Stop once the mean return of recent episodes reaches this value")
    ] = None
    eval_episodes: Annotated[
        int | None,
        Setting(
            "The number of episodes in the final evaluation; none means 20, or under limits enough for a verdict",
            0,
            MAX_EPISODES,
        ),
    ] = None
    sample: Annotated[
        bool | None,
        Setting(
            "Whether the final policy samples its actions; none makes it deterministic unless sampling is clearly "
            "better"
        ),
    ] = None
    search: Search = False
    cases: Annotated[
        tuple[str, ...] | list[str], Setting("The codes of cases that a search found, which training then plays too")
    ] = ()
    render: Annotated[bool, Setting("Show one environment, which slows the run to the display's frame rate")] = False
    checkpoint_seconds: Annotated[float, Setting("The time between checkpoints, in seconds", low=0)] = 60.0
    device: Annotated[
        Literal["auto", "cpu", "gpu"], Setting("The device that runs the updates; auto picks the faster one")
    ] = "auto"
    processes: Annotated[int, Setting("The number of processes that train one policy together", 1, 4096)] = 1

    def __post_init__(self) -> None:
        if self.envs and self.envs % self.processes:
            raise TetherError(
                f"{self.envs} environments do not divide among {self.processes} processes. "
                f"Set envs to a multiple of {self.processes}."
            )


@dataclass(frozen=True)
class Plan:
    """Everything that defines a run.

    A plan begins as the user gave it, with automatic settings left as None. `resolved` fills those in, once the
    environment has been made.
    """

    env: Any
    algorithm: Algorithm
    options: Options = field(default_factory=Options)
    network: Network = field(default_factory=Network)
    limits: tuple[Limit, ...] = ()
    enforce: ConstraintMethod | None = None  # becomes PID if there are limits and none is given
    env_args: Mapping[str, Any] = field(default_factory=dict)
    start_from: Any = None  # a policy or a controller for a warm start
    # If the user named no algorithm, these are the settings for whichever is chosen, and `algorithm` is a placeholder.
    default_algorithm_settings: Mapping[str, Any] | None = None
    stored: bool = False  # the plan was read from the folder of a run that has already begun
    logs: Any = None  # a plant's logs for a warm start
    # A run's folder cannot store a Python object as `start_from` or `logs`. This names those that a resume lacks.
    absent_starts: tuple[str, ...] = ()
    keeps_actor: bool = False  # the run continues to train the actor of the policy in `start_from`
    replays: bool | None = None  # whether that actor is of the kind that ReplayTRPO trains, and not of PPO's kind
    fallback: Any = None  # the guard's fallback, if that is a controller and not the network's expression
    has_default_steps: bool = False  # the user gave no `steps`, so the algorithm may choose them

    def __post_init__(self) -> None:
        _require_one_of(self.algorithm, ALGORITHMS.values(), "the algorithm")
        _require_one_of(self.network, NETWORKS.values(), "network")
        if self.fallback is not None and not self.network.guard:
            raise TetherError('a fallback needs the condition on which it takes over, as in --guard "obs[1] > 326".')
        if self.plays_own_episodes:
            self._require_suitable_for_own_episodes()
        elif self.enforce is not None:
            _require_one_of(self.enforce, CONSTRAINT_METHODS.values(), "enforce")
            self._require_enforceable(self.enforce)
        elif self.limits:
            object.__setattr__(self, "enforce", CONSTRAINT_METHODS["pid"]())

    @property
    def plays_own_episodes(self) -> bool:
        """Whether the algorithm plays episodes of its own, and so neither collects rollouts nor takes `enforce`."""
        return isinstance(self.algorithm, CMAES | ModelGradient)

    def _require_suitable_for_own_episodes(self) -> None:
        name = type(self.algorithm).__name__
        # A table of settings with limits stands for the default method even if it names none.
        if self.enforce not in (None, CONSTRAINT_METHODS["pid"]()):
            raise TetherError(
                f"{name} keeps limits in its own way, so it takes no constraint method. Leave enforce out."
            )
        object.__setattr__(self, "enforce", None)
        if self.options.processes > 1:
            advice = "To play its episodes on more cores, set workers" if name == "CMAES" else "Leave processes out"
            raise TetherError(f"{name} runs in one process. {advice}.")
        if self.options.sample:
            raise TetherError(f"{name} finds a deterministic policy. Leave sample out, or use another algorithm.")

    def _require_enforceable(self, method: ConstraintMethod) -> None:
        method_name = type(method).__name__
        if method.acts_on not in self.algorithm.enforceable:
            suitable = [kind.__name__ for kind in ALGORITHMS.values() if method.acts_on in kind.enforceable]
            raise TetherError(
                f"{method_name} does not work with {type(self.algorithm).__name__}. "
                f"Use it with {' or '.join(suitable)}, or use PID or Lagrangian."
            )
        if not self.limits:
            raise TetherError(f"{method_name} has no limit to enforce. State one, as in --limit cost=25.")

    def environment(self, prepare: Callable[[Environment], None] = lambda _: None) -> Environment:
        """Make the environment, with a cost for each limit. The caller must close it. `prepare` is as for `adapt`."""
        environment = adapt(
            self.env,
            self.env_args,
            [limit.as_cost() for limit in self.limits],
            simulator=self.options.simulator,
            max_episode_steps=self.options.max_episode_steps,
            render=self.options.render,
            replace_failed=self.options.replace_failed,
            track=self.network.pairs,
            prepare=prepare,
        )
        if TRUE_STATE in self.network.critic_only:
            environment.show_true_state()
        return environment

    @property
    def started(self) -> bool:
        """Whether the run has a warm start from a policy, a controller or logs, in place of fresh weights."""
        return self.start_from is not None or self.logs is not None or bool(self.absent_starts)

    @property
    def shape(self) -> tuple[int, int]:
        """The length of a rollout and the number of parallel environments. The plan must be resolved."""
        assert self.algorithm.rollout and self.options.envs
        return self.algorithm.rollout, self.options.envs

    def enforces_while_sampling(self, environment: Environment) -> bool:
        return bool(self.limits) and not self.enforces_deterministically(environment)

    def enforces_deterministically(self, environment: Environment) -> bool:
        """Whether training enforces the limits on the deterministic policy, and not on the one that explores.

        With discrete actions, the best policy under a limit is often stochastic. So there the answer is no, unless the
        user asked for a deterministic policy. It is also no for a single JAX (`compiled`) environment, which has no
        other beside it to act deterministically while it explores.
        """
        if self.plays_own_episodes:
            return bool(self.limits)
        if not self.limits or (environment.compiled and self.options.envs == 1):
            return False
        if self.options.sample is None:
            return not environment.spaces.actions.choices
        return not self.options.sample

    def with_algorithm(self, replay: bool) -> "Plan":
        """Choose the algorithm, if the user named none. `replay` says whether ReplayTRPO suits the run."""
        if self.default_algorithm_settings is None:
            return self
        return self._with_chosen(default_algorithm(self.default_algorithm_settings, replay))

    def _with_chosen(self, algorithm: Algorithm) -> "Plan":
        return dataclasses.replace(self, algorithm=algorithm, default_algorithm_settings=None)

    @property
    def could_use_gradients(self) -> bool:
        """Whether ModelGradient is the algorithm, provided that the environment suits it."""
        return self.default_algorithm_settings == {} and suits_gradients(self.network, self.enforce, self.options)

    def resolved(self, environment: Environment) -> "Plan":
        """The plan with a value for every automatic setting. At least one batch fits in its budget of steps."""
        if self.could_use_gradients and not obstacle_to_gradients(environment, self.limits):
            return self._with_chosen(ModelGradient()).resolved(environment)
        if self.replays is not None and self.default_algorithm_settings is not None:
            return self.with_algorithm(self.replays).resolved(environment)
        if self.default_algorithm_settings == {} and suits_search(self.network, self.enforce, self.options):
            return self._with_chosen(CMAES()).resolved(environment)
        if self.default_algorithm_settings is not None:
            requested_envs = self.options.envs or self.options.processes * (environment.fixed_num_envs or 1)
            replay = suits_replay(environment, self.network, self.enforce, self.options.steps, requested_envs)
            return self.with_algorithm(replay).resolved(environment)

        if isinstance(self.algorithm, ModelGradient):
            return self._resolved_for_gradients(environment, self.algorithm)
        num_envs = self._choose_num_envs(environment)
        options = dataclasses.replace(self.options, envs=num_envs)
        network = with_automatic_values(self.network_for(environment), Sizes(environment.spaces))
        if self.plays_own_episodes:
            network = dataclasses.replace(network, hidden=network.hidden or ())
            return dataclasses.replace(self, network=network, options=options)

        rollout = self._choose_rollout_length(environment, num_envs)
        plan = dataclasses.replace(self, options=options)
        sizes = Sizes(
            spaces=environment.spaces,
            steps=options.steps,
            batch=rollout * num_envs,
            enforces_while_sampling=plan.enforces_while_sampling(environment),
            started=self.started or bool(network.linear),
        )
        algorithm = self.algorithm
        if plan.enforces_deterministically(environment):
            algorithm = algorithm.defaults.for_deterministic_enforcement(algorithm, options.steps)
        algorithm = dataclasses.replace(with_automatic_values(algorithm, sizes), rollout=rollout)  # type: ignore[type-var]
        network = dataclasses.replace(network, hidden=network.layers)
        return dataclasses.replace(self, algorithm=algorithm, network=network, options=options)

    def _resolved_for_gradients(self, environment: Environment, algorithm: ModelGradient) -> "Plan":
        obstacle = obstacle_to_gradients(environment, self.limits)
        if obstacle and obstacle.is_fatal:
            other = "CMAES" if self.network.linear else "ReplayTRPO" if environment.spaces.actions.continuous else "PPO"
            raise TetherError(
                f"ModelGradient needs a gradient through the plant, but {obstacle.reason}. "
                f"Use {other}, or leave the algorithm out."
            )
        steps = self.options.steps
        if self.has_default_steps:
            steps = _GRADIENT_STEPS_WITH_EVENT if any(limit.on_event for limit in self.limits) else _GRADIENT_STEPS
        loop = closed_loop_of(environment)
        assert loop
        window, batch = algorithm.shape(loop, steps)
        network = with_automatic_values(self.network_for(environment), Sizes(environment.spaces))
        is_law_alone = network.linear and network.hidden is None
        return dataclasses.replace(
            self,
            algorithm=dataclasses.replace(algorithm, rollout=window),
            network=dataclasses.replace(network, hidden=() if is_law_alone else network.layers),
            options=dataclasses.replace(self.options, steps=steps, envs=self.options.envs or batch),
        )

    def _choose_num_envs(self, environment: Environment) -> int:
        options = self.options
        if environment.fixed_num_envs:
            num_envs = environment.fixed_num_envs * options.processes
            if options.envs not in (None, num_envs):
                raise TetherError(
                    f"envs is {options.envs}, but {environment.name} is already made, "
                    f"with {environment.fixed_num_envs}. "
                    "Leave envs out, or give a class or a function that makes one environment."
                )
        elif options.envs:
            num_envs = options.envs
        else:
            default_envs = min(self.algorithm.defaults.num_envs, options.steps)
            num_envs = options.processes * math.ceil(default_envs / options.processes)

        if options.workers and not environment.takes_workers:
            raise TetherError(f"{environment.name} steps all its parallel environments itself, so leave workers out.")
        if num_envs > options.steps:
            raise TetherError(
                f"steps is {options.steps}, less than one step for each of {num_envs} environments. Lower envs."
            )
        return num_envs

    def _choose_rollout_length(self, environment: Environment, num_envs: int) -> int:
        defaults = self.algorithm.defaults
        budget = self.options.steps
        # A recurrent network trains on sequences of `unroll` steps, so the rollout is best a multiple of that.
        unroll = self.network.unroll if self.network.memory else 1

        batch = defaults.batch
        while batch > defaults.smallest_batch and batch * _TARGET_UPDATES > budget:
            batch //= 2
        automatic = max(batch // num_envs, _MIN_AUTOMATIC_ROLLOUT)
        automatic = max(automatic // unroll, 1) * unroll

        # Environments drift if they spend steps on resets. Collecting a batch may then take up to twice its own steps.
        step_overhead = 2 if environment.drifts else 1
        longest = max(1, budget // num_envs // step_overhead)
        if longest >= unroll:
            longest = longest // unroll * unroll

        rollout = min(self.algorithm.rollout or automatic, longest)
        if self.algorithm.rollout and rollout > unroll and 4 * sequence_length(rollout, unroll) < unroll:
            raise TetherError(
                f"a rollout of {rollout} cannot be cut into equal sequences near unroll={unroll}, so memory would "
                f"hardly be trained. Use a multiple, such as {rollout // unroll * unroll}."
            )
        return rollout

    def network_for(self, environment: Environment) -> Network:
        """The network, with the observations that the environment marks as critic-only hidden from the actor.

        An actor that exists already is left alone, and so is the user's own choice of what to hide.
        """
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


def _require_one_of(value: Any, kinds: Collection[type], argument: str) -> None:
    if type(value) not in kinds:
        names = ", ".join(f"tether.{kind.__name__}()" for kind in kinds)
        raise TetherError(f"{argument} must be one of {names}, not {value!r:.60}.")
