"""The contract that every kind of environment keeps, with what most kinds do alike."""

import abc
import contextlib
import dataclasses
import functools
import operator
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import VectorEnv

from tether.envs.adapters.instance import members_guarded
from tether.envs.batch import Batch, random_actions
from tether.envs.calls import close, named_layers, split_reset
from tether.envs.checks import concerns, inner_steps, variation
from tether.envs.checks.concerns import Concern
from tether.envs.checks.variation import Variation
from tether.envs.costs import Cost, CostReader
from tether.envs.gymnasium_spaces import describe
from tether.envs.seeds import Stream, derive
from tether.envs.source import Source
from tether.envs.step_buffer import Simulator, StepBuffer
from tether.envs.watchdog import Watchdog
from tether.envs.workers.worker_count import Workload
from tether.errors import RunFailed, TetherError, in_user_code
from tether.spaces import Leaf, Spaces

# With no time limit, an environment that has not ended an episode after this many steps is taken never to.
LONGEST_EPISODE = 200_000
# A key that has not appeared in the info after these episodes, or after one and these steps, is taken to be mistyped.
_SEARCH_EPISODES, _SEARCH_STEPS = 5, 5000


class EnvironmentOptions(NamedTuple):
    render: bool = False
    replace_failed: bool = False
    making_seconds: float = 0.0  # that `made` took


class Environment(abc.ABC):
    """One subclass adapts each kind. `made` is what the source made when it was first tried, if anything."""

    spaces: Spaces
    fixed_num_envs: int | None = None  # where the user's object decides how many there are
    critic_only: tuple[str, ...] = ()  # keys of its observation that it means for a critic alone
    separate = False  # each copy is an object of its own, which can be made, watched and shown alone
    takes_workers = False
    shows_attributes = False  # a cost may read `env`
    drifts = False  # some copies spend steps on resetting while the others go on
    entangled = ""  # why its copies' episodes are not separate draws, if that is known
    follows_seed = False  # for certain, so that no replay need show it
    compiled = False  # its steps run inside compiled code, and cost next to nothing

    def __init__(
        self, source: Source, made: Any, costs: Sequence[Cost], cap: int | None, asked: EnvironmentOptions
    ) -> None:
        self.source, self.name, self.made, self.costs, self.cap = source, source.name, made, tuple(costs), cap
        # The wrappers that were left out, so that it gives true observations and rewards.
        self.normalisers: tuple[Any, ...] = getattr(made, "removed_normalisers", ())
        for setting in ("render", "replace_failed"):
            if getattr(asked, setting) and not self.separate:
                raise TetherError(
                    f"{setting} is for the copies of a plain Gymnasium environment, which this is not. "
                    "Give an id, a class or a function that makes one copy."
                )
        self._asked, self.watchdog = asked, Watchdog()
        self._guards = contextlib.ExitStack()
        try:
            self._guards.enter_context(members_guarded(made))
            self.watchdog.run(self._inspect, lambda: f"the first reset of {self.name}")
        except BaseException:
            self._guards.close()
            self.watchdog.close()
            raise

    @abc.abstractmethod
    def _inspect(self) -> None:
        """Sets `spaces`, and any of the facts above that depend on the object."""

    @abc.abstractmethod
    def _simulator(self, num_envs: int, workers: int) -> Simulator: ...

    def _fastest_workers(self, num_envs: int, load: Workload) -> int:
        """The choice changes the speed and never the result."""
        return (load.cores - 1) * self.takes_workers

    def open(
        self, num_envs: int, workers: int | None = 0, first_env_index: int = 0, load: Workload | None = None
    ) -> Batch:
        """With `workers` None, it has as many as should bear the `load` soonest, or none if it cannot go to one."""
        count = min(self._fastest_workers(num_envs, load or Workload()) if workers is None else workers, num_envs - 1)
        try:
            return Batch(self._simulator(num_envs, count), self.watchdog, first_env_index, count)
        except RunFailed:
            if workers is None and count:
                return self.open(num_envs, 0, first_env_index)
            raise

    def settle_num_envs(self, wanted: int | None, playing: bool = True) -> list[Concern]:
        """Finds out whether it can have several copies at once. If not, it is held to what it can have."""
        return []

    def concerns(self, playing: bool = True) -> list[Concern]:
        """What would mislead training, as far as its spaces, its wrappers and, if `playing`, a few steps tell."""
        found = [*self.wrapper_concerns(playing), *concerns.of_spaces(self.spaces)]
        removed = [(type(wrapper).__name__, vars(wrapper)) for wrapper in self.normalisers]
        found += [concern for concern in concerns.of_wrappers(removed) if concern.weight == "refusal"]
        if playing:
            with contextlib.suppress(TetherError):
                # Each trial of a compiled environment has to be compiled first.
                found += concerns.of_actions(self.spaces, self.made, self.trial_batch, only_wide=self.compiled)
        return found

    def wrapper_concerns(self, playing: bool = True) -> list[Concern]:
        found = list(concerns.of_wrappers(self._layers()))
        for name, reason in self.uncounted_costs.items() if playing else ():
            found.append(Concern("fault", f'limit "{name}" cannot be `met`, because {reason}'))
        return found

    @functools.cached_property
    def uncounted_costs(self) -> dict[str, str]:
        """For each cost that may miss the inner steps of a wrapper, by its name, the reason."""
        if not (self.separate or isinstance(self.made, VectorEnv)):
            return {}
        try:
            found = inner_steps.uncounted(self.made, self.spaces, self.costs, self.cap, self.watchdog)
            if not self.separate:
                with contextlib.closing(self.trial_batch()) as batch:
                    found |= inner_steps.uncounted_around_vector(self.made, batch)
        except Exception as error:
            return {cost.name: concerns.failed_check("its wrappers", error) for cost in self.costs}
        return found

    def compare_instances(self, count: int) -> Variation:
        """Whether up to `count` new instances are alike. It closes instances, so it comes after the last episode."""
        if isinstance(self.made, VectorEnv):
            return variation.of_vector(self.made, count, self.watchdog)
        # EnvPool's tasks are its own, and draw from their seeds alone.
        return Variation(alike=self.made is None)

    @property
    def time_limit(self) -> int | None:
        """The most steps that an episode can last, where that is declared."""
        return min(filter(None, (self.cap, self._own_time_limit())), default=None)

    def _own_time_limit(self) -> int | None:
        limits = [state["_max_episode_steps"] for name, state in self._layers() if name == "TimeLimit"]
        return min(limits, default=None)

    @property
    def misread(self) -> str:
        """Why the costs of the episodes so far may not be the true ones, if that has shown."""
        return ""

    def _layers(self) -> list[tuple[str, Any]]:
        return named_layers(self.made)

    def declared(self, leaf: Leaf) -> Leaf | None:
        """A `box` leaf of the observation with the bounds that its space declares, where those can be seen."""
        with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
            space = getattr(self.made, "single_observation_space", None) or self.made.observation_space
            space = functools.reduce(operator.getitem, leaf.path, space)
            low, high = (tuple(np.broadcast_to(x, leaf.shape).ravel().tolist()) for x in (space.low, space.high))
            return dataclasses.replace(leaf, low=low, high=high) if leaf.kind == "box" else None
        return None

    def another(self) -> contextlib.AbstractContextManager:
        """A new instance, for a while. Raises `RunFailed` if there can be none."""
        raise RunFailed(f"{self.name} makes no separate copies")

    def renew(self, render_mode: str | None = None) -> Any:
        """Makes `made` afresh, once the old one is gone."""
        if not self.source.is_instance:
            close(self.made)
            self.made = None
        self.made = self.source.make(render_mode)
        return self.made

    def trial_batch(self, env: Any = None) -> Batch:
        """The smallest, to try things on. Where copies are separate it is of `env`, or else of `made`."""
        return self.open(self.fixed_num_envs or 1)

    def check_costs(self) -> None:
        """Plays until each cost has been read once, so that a mistyped one is refused before training."""
        if not self.costs:
            return
        if any("env" in cost.named for cost in self.costs) and not self.shows_attributes:
            raise TetherError(
                f"a cost cannot read env in {self.name}, which hides its copies or resets them within the step. "
                "Put the value in its info, or give a class or a function that makes one copy."
            )
        with contextlib.closing(self.trial_batch()) as batch:
            reader, rng, episodes = batch.simulator.costs, np.random.default_rng(0), 0
            try:
                batch.reset(0, Stream.PROBE)
                for steps in range(1, max(self.cap or LONGEST_EPISODE, _SEARCH_STEPS) + 1):
                    batch.step(random_actions(batch, rng))
                    episodes += batch.ended[0]
                    if not reader.unseen or episodes == _SEARCH_EPISODES or (episodes and steps >= _SEARCH_STEPS):
                        break
                    if steps == _SEARCH_STEPS:
                        warnings.warn(
                            f"{reader.unseen[0]!r} has not been in the info for {steps:,} steps, so the episode is "
                            f"played to its end to look for it. So far it has: {', '.join(sorted(reader.keys))}.",
                            stacklevel=2,
                        )
            except RunFailed as error:
                raise error.__cause__ if type(error.__cause__) is TetherError else error from None
        reader.require_all_seen(self.name)

    def close(self) -> None:
        self._guards.close()
        self.watchdog.close()
        if not self.source.is_instance:
            close(self.made)

    def _step_buffer(self, num_envs: int) -> tuple[StepBuffer, CostReader]:
        return StepBuffer(self.spaces, num_envs, 1 + len(self.costs)), CostReader(self.costs)

    def _spaces_on_reset(self, observation_space: Any, action_space: Any, has_mask: bool) -> Spaces:
        """A mask may show only in the first info. Spaces that cannot be learned on are refused before that."""
        describe(observation_space, action_space)
        with in_user_code(f"{self.name} failed in reset"):
            _, info = split_reset(self.made.reset(seed=derive(Stream.PROBE)))
        return describe(observation_space, action_space, has_mask=has_mask or "action_mask" in info)
