"""Adapts a `Plant`. Equations are simulated in compiled batches, and an FMU is stepped as any plain environment is."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from tether.envs.adapters.plain import PlainEnvironment
from tether.envs.adapters.plant_batch import PlantBatch
from tether.envs.batch import Batch
from tether.envs.checks import concerns, constructor_draws
from tether.envs.checks.concerns import Concern
from tether.envs.checks.variation import Variation
from tether.envs.costs import Cost
from tether.envs.environment import EnvironmentOptions
from tether.envs.seeds import restoring_global_generators
from tether.envs.source import Source
from tether.envs.step_buffer import Simulator
from tether.envs.tracking_costs import TRACKED_NAMES
from tether.envs.workers.worker_count import Workload
from tether.errors import TetherError
from tether.expressions.ranges import step_range
from tether.plants.definition import TIME, require_known
from tether.plants.plant import Plant
from tether.spaces import TRUE_STATE, Actions, Leaf

# An evaluation of equations plays up to this many episodes at once,
_MAX_BATCH = 1024
# as long as their noise, which is drawn for a whole episode, has no more steps than this.
_MAX_BATCH_STEPS = 1_000_000

_FREE_ENDING = (
    "the reward is never positive, and terminate ends an episode at no charge, so a policy may learn to fail early. "
    'Put a penalty in the reward, as in "- 100 * terminated".'
)


class PlantEnvironment(PlainEnvironment):
    """Tether made the plant, so it needs none of the checks for shared state, hidden draws or wrappers."""

    def __init__(
        self, source: Source, made: Plant, costs: Sequence[Cost], step_limit: int | None, options: EnvironmentOptions
    ) -> None:
        if options.render:
            raise TetherError("a Plant cannot be rendered. `tether report` draws its episodes.")
        if not made.definition.inputs:
            raise TetherError(f"{made.__name__} has no input to control. Name a tunable parameter in inputs instead.")
        self._simulator_of_plant = made.recipe.simulator
        self._definition = made.definition
        # An FMU that fails has lost an episode, and the run goes on.
        replace_failed = options.replace_failed or not self._simulator_of_plant.is_compiled
        super().__init__(source, made, costs, step_limit, options._replace(replace_failed=replace_failed))

    def _inspect(self) -> None:
        super()._inspect()
        # The first step compiles, which should not count in any timing of the plant.
        self.made.step_if_just_reset()
        definition = self._definition
        self.spaces = dataclasses.replace(
            self.spaces,
            observation=(self._named(self.spaces.observation[0], definition.observe),),
            actions=Actions((self._named(self.spaces.actions.leaves[0], [*definition.inputs]),)),
            time_step=definition.dt,
            time_unit=definition.units.get(TIME, ""),
        )
        expressions = {name: output.expression.text for name, output in definition.outputs.items() if output.expression}
        self.known_values = definition.known_ranges | expressions
        self.has_equations = self.follows_seed = self._simulator_of_plant.is_compiled
        # An actuator with a rate limit has its position as a further state.
        limited = [name for name, rate in zip(definition.inputs, definition.rate_limits, strict=True) if rate < np.inf]
        self.shows_state = self.has_equations and {*definition.states, *limited} <= set(definition.observe)
        self.units = definition.units
        self.dead_time = definition.dead_time
        if self.is_batched:
            self.evaluation_envs = max(min(_MAX_BATCH, _MAX_BATCH_STEPS // definition.steps), self.evaluation_envs)

    def _named(self, leaf: Leaf, names: Sequence[str]) -> Leaf:
        units = tuple(self._definition.units.get(name, "") for name in names)
        return dataclasses.replace(leaf, names=tuple(names), units=units)

    @property
    def is_batched(self) -> bool:
        reads_env = any("env" in cost.named for cost in self.costs)
        return self._simulator_of_plant.is_compiled and not self._asked.replace_failed and not reads_env

    @property
    def hidden_names(self) -> list[str]:
        """The states, the drawn parameters and the signals that the observation does not give exactly."""
        definition = self._definition
        states = [*definition.states]
        if not self._simulator_of_plant.is_compiled:
            states = [variable.name for variable in self.made.recipe.model.variables if variable.is_state]
        ranges = definition.known_ranges
        drawn = [name for name in (*definition.parameters, *definition.signals) if ranges[name].low < ranges[name].high]
        noises = dict(zip(definition.observe, definition.noise, strict=True))
        exact = [name for name in definition.observe if not noises[name] and name not in definition.delays]
        return [name for name in (*states, *drawn) if name not in exact]

    def show_true_state(self) -> bool:
        names = self.hidden_names
        if names and len(self.spaces.observation) == 1:
            leaf = self._named(Leaf("box", (len(names),), "float32", path=(TRUE_STATE,), nesting="d"), names)
            self.spaces = dataclasses.replace(self.spaces, observation=(*self.spaces.observation, leaf))
        return bool(names)

    def _own_time_limit(self) -> int:
        return self._definition.steps

    def resolve_num_envs(self, wanted: int | None, playing: bool = True) -> list[Concern]:
        return []

    @property
    def uncounted_costs(self) -> dict[str, str]:  # type: ignore[override]
        return {}

    def compare_instances(self, count: int) -> Variation:
        if isinstance(self.source.factory, Plant):
            return Variation(alike=True)
        generators = constructor_draws.existing_generators()
        with restoring_global_generators():
            first, second = (constructor_draws.record_draws(self.source.make, generators, seed) for seed in (0, 1))
        if constructor_draws.draws_differ(first, second):
            return Variation(
                f"{self.name} draws a random number as it makes the plant. Give the Plant a range instead."
            )
        return Variation(alike=True)

    def concerns(self, playing: bool = True) -> list[Concern]:
        found = list(concerns.of_spaces(self.spaces))
        reward = self._definition.reward
        if self._definition.terminate and reward.expression and "terminated" not in reward.names:
            _, highest_reward = step_range(reward.expression.text, self.spaces, last=True, known=self.known_values)
            if highest_reward <= 0:
                found.append(Concern("note", _FREE_ENDING))
        if playing and not self.guard:
            with contextlib.suppress(TetherError):
                found += concerns.of_actions(self.spaces, self.made, self.trial_batch, only_wide=True)
        return found

    def _keys_missing_from_info(self, keys: set[str]) -> set[str]:
        return keys - set(self._definition.names)

    def check_costs(self) -> None:
        known = [*self._definition.names, *self._definition.arrays]
        for cost in self.costs:
            require_known(cost.keys, f'limit "{cost.name}"', [*known, *TRACKED_NAMES])
        untracked = [key for cost in self.costs for key in cost.keys if key not in (*known, *cost.tracked_keys)]
        if untracked:
            raise TetherError(f"the plant has no {untracked[0]}. Tether defines it if you give track or --track.")
        super().check_costs()

    def _fastest_workers(self, num_envs: int, load: Workload) -> int:
        return 0 if self.is_batched else super()._fastest_workers(num_envs, load)

    def _simulator(self, num_envs: int, workers: int) -> Simulator:
        if workers or not self.is_batched:
            return super()._simulator(num_envs, workers)
        step_buffer, cost_reader = self._step_buffer(num_envs)
        return PlantBatch(self._simulator_of_plant.simulation(num_envs), step_buffer, cost_reader, self.step_limit)

    def trial_batch(self, env: Any = None) -> Batch:
        if env is None and self.is_batched:
            return Batch(self._simulator(1, workers=0), self.watchdog, guard=self.guard)
        return super().trial_batch(env)
