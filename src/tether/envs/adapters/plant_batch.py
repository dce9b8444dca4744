"""Steps a batch of a plant's episodes in one compiled call, and fills the step buffer."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tether.envs.costs import Cost, CostReader, Step
from tether.envs.step_buffer import RawOutput, StepBuffer
from tether.errors import user_code_error
from tether.expressions.expression import Expression
from tether.plants.definition import Definition
from tether.plants.episode import Outcome, draw_seeded
from tether.plants.simulation import Simulation
from tether.spaces import Observation


class PlantBatch:
    """A `Simulator`. An episode is the same as that of the `Plant` alone, after a reset with the same seed."""

    replayable = True
    seeds_every_episode = True
    resets_on_next_step = False
    busy: str | int = "the plant's simulation"

    def __init__(
        self, simulation: Simulation, step_buffer: StepBuffer, costs: CostReader, max_episode_steps: int | None
    ) -> None:
        self.step_buffer = step_buffer
        self.costs = costs
        self._simulation = simulation
        definition = simulation.definition
        self._last_step = min(definition.steps, max_episode_steps or definition.steps)
        self._values = np.zeros((simulation.size, len(definition.names)))  # those that go with the current observation
        self._previous_actions = np.zeros_like(step_buffer.actions[0])
        # The observation has a second part if a critic is shown the true state.
        self._shown_columns = [
            [definition.names.index(name) for name in leaf.names] for leaf in step_buffer.spaces.observation[1:]
        ]
        is_compilable = simulation.size > 1 and costs.costs and all(map(_is_compilable, costs.costs))
        self._compiled_costs = _CompiledCosts(costs.costs, definition) if is_compilable else None
        costs.notice(dict.fromkeys([*definition.names, *definition.arrays]))

    def returned(self, env_index: int, with_info: bool) -> RawOutput:
        info = self._simulation.info(self._values[env_index]) if with_info else {}
        return RawOutput(self.step_buffer.current.parts[0][env_index].copy(), info)

    def reset(self) -> None:
        self._start_episodes(np.flatnonzero(self.step_buffer.active))

    def step(self) -> None:
        step_buffer = self.step_buffer
        active = step_buffer.active
        actions = step_buffer.actions[0]
        outcome = self._simulation.step(actions, active)
        step_buffer.real[:] = active
        step_buffer.terminated[:] = active & outcome.terminated
        step_buffer.truncated[:] = active & (self._simulation.steps == self._last_step)
        step_buffer.rewards_and_costs[:, 0] = outcome.reward
        self._write(outcome, active, into=step_buffer.next_observation)

        is_first = self._simulation.steps == 1
        self._previous_actions[is_first & active] = actions[is_first & active]
        if self._compiled_costs:
            self._write_compiled_costs(outcome, is_first)
        elif self.costs.costs:
            for env_index in np.flatnonzero(active).tolist():
                self._read_costs(env_index, outcome)
        self._previous_actions[active] = actions[active]

        step_buffer.carry_over(active)
        ended = np.flatnonzero(step_buffer.terminated | step_buffer.truncated)
        step_buffer.episode[ended] += 1
        self._start_episodes(ended)

    def close(self) -> None:
        self._simulation.close()

    def _start_episodes(self, rows: np.ndarray) -> None:
        if len(rows):
            definition = self._simulation.definition
            draws = {row: draw_seeded(definition, self.step_buffer.episode_seed(row)) for row in rows.tolist()}
            self._write(self._simulation.reset(draws), rows, into=self.step_buffer.current)

    def _write(self, outcome: Outcome, rows: np.ndarray, into: Observation) -> None:
        self._values[rows] = outcome.values[rows]
        into.parts[0][rows] = outcome.observation[rows]
        for part, columns in zip(into.parts[1:], self._shown_columns, strict=True):
            part[rows] = outcome.values[rows][:, columns]

    def _read_costs(self, env_index: int, outcome: Outcome) -> None:
        step_buffer = self.step_buffer
        step = Step(
            obs=step_buffer.current.parts[0][env_index].copy(),
            action=step_buffer.actions[0][env_index].copy(),
            info=self._simulation.info(outcome.values[env_index]),
            next_obs=step_buffer.next_observation.parts[0][env_index].copy(),
            previous_action=self._previous_actions[env_index].copy(),
            reward=float(outcome.reward[env_index]),
            terminated=bool(step_buffer.terminated[env_index]),
            truncated=bool(step_buffer.truncated[env_index]),
            env=None,
        )
        try:
            self.costs.read(step_buffer, env_index, step)
        except Exception as error:
            raise user_code_error(f"a cost failed at time {step.info['time']:g}", error) from error

    def _write_compiled_costs(self, outcome: Outcome, is_first: np.ndarray) -> None:
        assert self._compiled_costs
        step_buffer = self.step_buffer
        active = step_buffer.active
        values, summands, margins = self._compiled_costs(
            outcome.values,
            step_buffer.actions[0],
            step_buffer.next_observation.parts[0],
            self._previous_actions,
            np.column_stack([outcome.reward, step_buffer.terminated, step_buffer.truncated]),
        )[:, active]
        step_buffer.values[active, 1:] = values
        step_buffer.rewards_and_costs[active, 1:] = summands
        step_buffer.step_margins[active, 1:] = margins
        earlier_margins = np.where(is_first[active, None], -np.inf, step_buffer.margins[active, 1:])
        step_buffer.margins[active, 1:] = np.maximum(earlier_margins, margins)


def _is_compilable(cost: Cost) -> bool:
    """A cost that reads `obs` is tried again on each episode's last state, and `track` has costs with a memory."""
    is_expression = cost.function is None or isinstance(cost.function, Expression)
    return is_expression and not cost.misses_last_state and not cost.tracked_keys


class _CompiledCosts:
    """Gives the value, the summand and the margin of every cost, as [3, environment, cost]."""

    def __init__(self, costs: Sequence[Cost], definition: Definition) -> None:
        # A worker imports this module with the plant, and must not import JAX for an FMU.
        import jax
        import jax.numpy as jnp

        from tether.compiling import Compiled
        from tether.plants.compiled import double_precision

        def read(values: Any, action: Any, next_obs: Any, previous_action: Any, ending: Any) -> Any:
            info = dict(zip(definition.names, values, strict=True))
            info |= {name: jnp.stack([info[key] for key in keys]) for name, keys in definition.arrays.items()}
            reward, terminated, truncated = ending
            step = Step(None, action, info, next_obs, previous_action, reward, terminated > 0, truncated > 0, None)
            columns = []
            for cost in costs:
                value = cost.value(step, jnp)
                margin = cost.margin()
                distance = cost._replace(function=margin).value(step, jnp) if margin else jnp.nan
                columns.append(jnp.array([value, cost.summand(value, step, jnp), distance]))
            return jnp.stack(columns, 1)

        self._compiled = Compiled(jax.vmap(read, out_axes=1), double_precision=True)
        self._double_precision = double_precision

    def __call__(self, *arrays: np.ndarray) -> np.ndarray:
        with self._double_precision():
            return np.asarray(self._compiled(*arrays))
