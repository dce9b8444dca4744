"""The interface that the adapter of each kind of environment implements, with the behaviour that they share."""

import abc
import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import VectorEnv

from tether.envs.adapters.instance import guarding_members
from tether.envs.batch import Batch, random_actions
from tether.envs.calls import close, named_layers, split_reset
from tether.envs.checks import concerns, inner_steps, variation
from tether.envs.checks.concerns import Concern
from tether.envs.checks.variation import Variation
from tether.envs.costs import Cost, CostReader
from tether.envs.guarding import GuardRule
from tether.envs.gymnasium_spaces import describe
from tether.envs.randomised import holding_arguments
from tether.envs.seeds import Stream, derive_seed
from tether.envs.source import Source
from tether.envs.step_buffer import Simulator, StepBuffer
from tether.envs.tracking_costs import EPISODE_NAMES, TRACKED_NAMES, Tracking
from tether.envs.watchdog import Watchdog
from tether.envs.workers.worker_count import Workload
from tether.errors import RunFailed, TetherError, in_user_code
from tether.expressions.affine import affine_form
from tether.settings import Pairs
from tether.spaces import Entries, Leaf, Spaces

# Without a time limit, an episode that has not ended after this many steps is assumed never to end.
MAX_EPISODE_STEPS = 200_000
# A cost's key is assumed to be mistyped if it has not appeared in the info after this many episodes.
_MAX_KEY_SEARCH_EPISODES = 5
# The search for the key also stops after this many steps, provided that one whole episode has been played.
_MAX_KEY_SEARCH_STEPS = 5000


class EnvironmentOptions(NamedTuple):
    """The user's options for running the environment, and how long its first instance took to make."""

    render: bool = False
    replace_failed: bool = False
    making_seconds: float = 0.0


class Environment(abc.ABC):
    """A user's environment, from which batches of parallel environments can be opened. Each kind has a subclass.

    Wherever it appears, `playing` says whether a check may step the environment.

    Attributes:
        source: Makes new instances.
        made: The first instance that the source made. EnvPool has none.
        costs: The costs that are read at every step.
        step_limit: The number of steps after which Tether itself truncates an episode, if it does.
        normalisers: The normalising wrappers that were removed, so that observations and rewards are the true ones.
    """

    spaces: Spaces
    # The number of parallel environments, where the user's object decides it.
    fixed_num_envs: int | None = None
    # The keys of the observation that only the critic sees.
    critic_only: tuple[str, ...] = ()
    # Whether each parallel environment is an object of its own, which can be made, inspected and rendered alone.
    separate = False
    # Whether workers can step some of the parallel environments.
    takes_workers = False
    # Whether a cost may read the environment's attributes through `env`.
    shows_attributes = False
    # Whether some parallel environments spend a step on their reset while the others go on.
    drifts = False
    # The reason why the episodes of parallel environments are not independent, if one is known.
    dependence_reason = ""
    # Whether the seed is known to determine an episode, so that no replay is needed to show it.
    follows_seed = False
    # Whether the steps run inside compiled code, where they take almost no time.
    compiled = False
    # For some keys of the info, the bounds that they never leave, or the expression that defines them.
    known_values: Mapping[str, tuple[float, float] | str] = MappingProxyType({})
    # The unit of some keys of the info.
    units: Mapping[str, str] = MappingProxyType({})
    # For how many steps the delays that the environment declares can hide an action.
    dead_time = 0
    # Whether it is a `Plant` whose model is compiled.
    has_equations = False
    # Whether the observation is known to have every state, so that it hides no lag.
    shows_state = False
    # Unless the user sets `envs`, an evaluation has one environment for each episode, up to this many.
    evaluation_envs = 16
    # The evaluation keeps here the compiled code that plays this environment's whole episodes, if it can have any.
    compiled_episodes: Any = None
    # Every batch of the environment has this guard.
    guard: GuardRule | None = None
    # The seeds of the chosen episodes that training adds to its own.
    cases: tuple[int, ...] = ()

    def __init__(
        self, source: Source, made: Any, costs: Sequence[Cost], step_limit: int | None, options: EnvironmentOptions
    ) -> None:
        self.source = source
        self.name = source.name
        self.made = made
        self.costs = tuple(costs)
        self.step_limit = step_limit
        self.normalisers: tuple[Any, ...] = getattr(made, "removed_normalisers", ())
        for setting, is_on in (("render", options.render), ("replace_failed", options.replace_failed)):
            if is_on and not self.separate:
                raise TetherError(
                    f"{setting} works only with a plain Gymnasium environment, which this is not. "
                    "Give an id, a class or a function that makes one environment."
                )
        self._asked = options
        self.watchdog = Watchdog()
        self._guards = contextlib.ExitStack()
        try:
            self._guards.enter_context(guarding_members(made))
            self.watchdog.run(self._inspect, lambda: f"the first reset of {self.name}")
        except BaseException:
            self._guards.close()
            self.watchdog.close()
            raise

    @abc.abstractmethod
    def _inspect(self) -> None:
        """Set `spaces`, and any of the class attributes above that depend on the user's object."""

    @abc.abstractmethod
    def _simulator(self, num_envs: int, workers: int) -> Simulator:
        """Make the object that steps a new batch's environments."""

    def _fastest_workers(self, num_envs: int, load: Workload) -> int:
        """The number of workers that should finish the `load` soonest. It changes the speed, and never the result."""
        return load.cores - 1 if self.takes_workers else 0

    def open(
        self, num_envs: int, workers: int | None = 0, first_env_index: int = 0, load: Workload | None = None
    ) -> Batch:
        """Open a batch of parallel environments.

        If `workers` is None, the number is chosen to suit the `load`. It is then 0 if the workers fail to start.
        """
        wanted = self._fastest_workers(num_envs, load or Workload()) if workers is None else workers
        worker_count = min(wanted, num_envs - 1)
        try:
            simulator = self._simulator(num_envs, worker_count)
            return Batch(
                simulator, self.watchdog, first_env_index=first_env_index, workers=worker_count, guard=self.guard
            )
        except RunFailed:
            if workers is None and worker_count:
                return self.open(num_envs, 0, first_env_index)
            raise

    def use_guard(self, guard: GuardRule) -> None:
        """From now on, every step goes through this guard."""
        self.guard = guard

    def new_fallback(self) -> Any:
        """Another instance of the guard's fallback, or None unless that is a controller outside the policy's file."""
        return self.guard.make_fallback() if self.guard and self.guard.make_fallback else None

    def trial_batch(self, env: Any = None) -> Batch:
        """The smallest possible batch, for checks. If environments are `separate`, it steps `env`, or else `made`."""
        return self.open(self.fixed_num_envs or 1)

    def resolve_num_envs(self, wanted: int | None, playing: bool = True) -> list[Concern]:
        """Find out whether several instances can exist at once, and set `fixed_num_envs` if they cannot."""
        return []

    def concerns(self, playing: bool = True) -> list[Concern]:
        """Find what would mislead training, from the spaces, the wrappers and, if `playing`, a few trial steps."""
        findings = [*self.wrapper_concerns(playing), *concerns.of_spaces(self.spaces)]
        removed_wrappers = [(type(wrapper).__name__, vars(wrapper)) for wrapper in self.normalisers]
        findings += [concern for concern in concerns.of_wrappers(removed_wrappers) if concern.severity == "refusal"]
        # This check holds each actuator at its extremes, which a guard would not let it do.
        if playing and not self.guard:
            with contextlib.suppress(TetherError):
                # A compiled environment gets fewer trials, because each has to be compiled first.
                findings += concerns.of_actions(self.spaces, self.made, self.trial_batch, only_wide=self.compiled)
        return findings

    def wrapper_concerns(self, playing: bool = True) -> list[Concern]:
        findings = list(concerns.of_wrappers(self._layers()))
        if playing:
            for name, reason in self.uncounted_costs.items():
                findings.append(Concern("fault", f'limit "{name}" cannot be `met`, because {reason}'))
        return findings

    @functools.cached_property
    def uncounted_costs(self) -> dict[str, str]:
        """The name of each cost that may miss a wrapper's inner steps, such as skipped frames, with the reason."""
        if not (self.separate or isinstance(self.made, VectorEnv)):
            return {}
        try:
            with holding_arguments(self.made):
                reasons = inner_steps.uncounted(
                    self.made, self.spaces, self.costs, self.step_limit, self.watchdog, self.guard
                )
            if not self.separate:
                with contextlib.closing(self.trial_batch()) as batch:
                    reasons |= inner_steps.costs_missing_vector_steps(self.made, batch)
        except Exception as error:
            return {cost.name: concerns.failed_check_reason("its wrappers", error) for cost in self.costs}
        return reasons

    def compare_instances(self, count: int) -> Variation:
        """Find out whether up to `count` new instances behave alike.

        This closes instances, so it must be called after the last episode.
        """
        if isinstance(self.made, VectorEnv):
            return variation.survey_vector(self.made, count, self.watchdog)
        # EnvPool, for which nothing is `made`, runs only its own tasks, and their seeds determine them.
        return Variation(alike=self.made is None)

    @property
    def time_limit(self) -> int | None:
        """The maximum length of an episode, if Tether or the environment sets one."""
        limits = [limit for limit in (self.step_limit, self._own_time_limit()) if limit]
        return min(limits, default=None)

    def _own_time_limit(self) -> int | None:
        limits = [attributes["_max_episode_steps"] for name, attributes in self._layers() if name == "TimeLimit"]
        return min(limits, default=None)

    @property
    def misread_cost_reason(self) -> str:
        """The reason why the costs of the episodes so far may have been read wrongly, or "" if none has appeared."""
        return ""

    def _layers(self) -> list[tuple[str, Any]]:
        return named_layers(self.made)

    def declared(self, leaf: Leaf) -> Leaf | None:
        """Return a leaf (one array of the observation) with its Box's declared bounds, or None if it has none."""
        if leaf.kind != "box":
            return None
        try:
            space = getattr(self.made, "single_observation_space", None) or self.made.observation_space
            for key in leaf.path:
                space = space[key]
            low = np.broadcast_to(space.low, leaf.shape).ravel().tolist()
            high = np.broadcast_to(space.high, leaf.shape).ravel().tolist()
            return dataclasses.replace(leaf, low=tuple(low), high=tuple(high))
        except (AttributeError, LookupError, TypeError, ValueError):
            return None

    def another(self) -> contextlib.AbstractContextManager:
        """A new instance, for the length of a `with` block. Raises `RunFailed` if none can be made."""
        raise RunFailed(f"{self.name} makes no separate instances")

    def show_true_state(self) -> bool:
        """Add the leaf `TRUE_STATE` to `spaces`, for a critic. Return False if nothing hidden is known."""
        return False

    def renew(self, render_mode: str | None = None) -> Any:
        """Close `made`, and then replace it with a new instance."""
        if not self.source.is_instance:
            close(self.made)
            self.made = None
        self.made = self.source.make(render_mode)
        return self.made

    def define_tracked_costs(self, track: Pairs) -> None:
        """Let the costs read the keys that `track` defines. A key that the info gives by itself keeps its meaning."""
        entries = Entries.of(self.spaces)
        measurements, set_points = zip(*track, strict=True)
        tracking = Tracking(
            entries, *affine_form([*measurements, *set_points], entries, "track"), self.spaces.time_step or 1
        )
        wanted = {key for cost in self.costs for key in cost.keys if key in TRACKED_NAMES}
        # A compiled environment computes its costs itself, and says so if one of their keys is missing.
        if not wanted or self.compiled:
            return
        missing = self._keys_missing_from_info(wanted)
        for cost in self.costs:
            if cost.per_step and missing.intersection(cost.keys, EPISODE_NAMES):
                raise TetherError(f'limit "{cost.name}" is on a figure of a whole episode, so it cannot be per step.')
        tracked_keys = [tuple(key for key in cost.keys if key in missing) for cost in self.costs]
        self.costs = tuple(
            cost._replace(tracked_keys=keys, tracking=tracking) if keys else cost
            for cost, keys in zip(self.costs, tracked_keys, strict=True)
        )

    def _keys_missing_from_info(self, keys: set[str]) -> set[str]:
        """Take random actions until the info has shown all the keys, or for a whole episode."""
        rng = np.random.default_rng(0)
        with contextlib.closing(self.trial_batch()) as batch:
            batch.reset(0, Stream.PROBE)
            while batch.steps < _MAX_KEY_SEARCH_STEPS and not batch.ended[0]:
                batch.step(random_actions(batch, rng))
                if keys.isdisjoint(batch.simulator.costs.unseen):
                    break
        return keys.intersection(batch.simulator.costs.unseen)

    def check_costs(self) -> None:
        """Take random steps until each cost has been read, so that a mistyped cost is refused before training."""
        if not self.costs:
            return
        if any("env" in cost.named for cost in self.costs) and not self.shows_attributes:
            raise TetherError(
                f"a cost cannot read env in {self.name}, which hides its parallel environments or resets them within "
                "the step. Put the value in its info, or give a class or a function that makes one environment."
            )
        with contextlib.closing(self.trial_batch()) as batch:
            try:
                self._search_for_cost_keys(batch)
            except RunFailed as error:
                if type(error.__cause__) is TetherError:
                    # The user's input was refused, and no run has started that could have failed.
                    raise error.__cause__ from None
                raise error from None
        batch.simulator.costs.require_all_seen(self.name)

    def _search_for_cost_keys(self, batch: Batch) -> None:
        """Take random actions until every key that a cost reads has appeared in the info, or the search runs out."""
        reader = batch.simulator.costs
        rng = np.random.default_rng(0)
        max_steps = max(self.step_limit or MAX_EPISODE_STEPS, _MAX_KEY_SEARCH_STEPS)
        episodes = 0
        batch.reset(0, Stream.PROBE)
        for steps in range(1, max_steps + 1):
            batch.step(random_actions(batch, rng))
            episodes += batch.ended[0]
            has_run_out = episodes == _MAX_KEY_SEARCH_EPISODES or (episodes > 0 and steps >= _MAX_KEY_SEARCH_STEPS)
            if not reader.unseen or has_run_out:
                return
            if steps == _MAX_KEY_SEARCH_STEPS:
                warnings.warn(
                    f"{reader.unseen[0]!r} has not been in the info for {steps:,} steps, so the episode is played "
                    f"to its end to look for it. So far the info has had: {', '.join(sorted(reader.keys))}.",
                    stacklevel=3,
                )

    def close(self) -> None:
        """Close what Tether made. An instance that the user gave stays open."""
        self._guards.close()
        self.watchdog.close()
        if not self.source.is_instance:
            close(self.made)

    def _step_buffer(self, num_envs: int) -> tuple[StepBuffer, CostReader]:
        step_buffer = StepBuffer(self.spaces, num_envs, num_returns=1 + len(self.costs), training_cases=self.cases)
        return step_buffer, CostReader(self.costs)

    def _spaces_on_reset(self, observation_space: Any, action_space: Any, has_mask: bool) -> Spaces:
        """Describe the spaces. This resets the environment, because an action mask may show only in the first info."""
        # Spaces that Tether cannot learn on are refused before the reset.
        describe(observation_space, action_space)
        with in_user_code(f"{self.name} failed in reset"):
            _, info = split_reset(self.made.reset(seed=derive_seed(Stream.PROBE)))
        return describe(observation_space, action_space, has_mask=has_mask or "action_mask" in info)
