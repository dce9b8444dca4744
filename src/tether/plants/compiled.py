"""Simulates a batch of episodes of a plant's equations in compiled code, in double precision.

Before the first episode, a short trial chooses the method of integration and each state's tolerance, and checks that
those are accurate. A compiled call is slower for each array that it takes, so an episode is packed into one row.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tether.compiling import Compiled, host_device
from tether.errors import SimulationFailed, TetherError
from tether.maths.integration import EXPLICIT, STIFF, Method
from tether.plants import episode as episodes
from tether.plants.definition import Definition
from tether.plants.episode import Episode, Outcome
from tether.plants.equations import EquationDynamics, Solved, explaining_errors, failure_message
from tether.plants.simulation import Simulation

# A state's scale is how far it goes in this many control steps, from when it first moves under random actions.
# Over more steps, an unstable plant would give a scale that is far too large.
_SCALE_STEPS = 3
_TRIAL_STEPS = 12
_TRIAL_EPISODES = 3
# A solver's step may be wrong by this share of each state's scale. The later shares are tried if the check fails.
_TOLERANCES = (1e-7, 1e-9)
# The check allows a control step this error, against an integration that is this many times as accurate.
_MAX_CHECKED_ERROR = 1e-5
_CHECK_FACTOR = 100
# The method for stiff equations is tried if the explicit one takes more steps than this in a control step.
_MANY_ATTEMPTS = 100
# One of its steps takes about as long as this many explicit ones.
_STIFF_STEP_COST = 4
# To measure how errors grow, each state is moved by this share of its scale.
_DIFFERENCE_SHARE = 1e-3
# A runaway is looked for in this many episodes, of up to this many steps.
_HELD_EPISODES = 16
_HELD_STEPS = 100


class Packing:
    """Packs a tree of arrays into one vector, and unpacks the last axis of an array into that tree."""

    def __init__(self, example: Any) -> None:
        leaves, self._structure = jax.tree.flatten(example)
        self._shapes = [np.shape(leaf) for leaf in leaves]
        self._edges = np.cumsum([0, *(int(np.prod(shape)) for shape in self._shapes)]).tolist()

    @staticmethod
    def pack(tree: Any, xp: Any) -> Any:
        return xp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)], dtype=float)

    def unpack(self, packed: Any) -> Any:
        parts = zip(self._edges, self._edges[1:], self._shapes, strict=False)
        leaves = [packed[..., start:stop].reshape((*packed.shape[:-1], *shape)) for start, stop, shape in parts]
        return jax.tree.unflatten(self._structure, leaves)


class _Result(NamedTuple):
    row: Any  # the packed episode after the step
    outcome: Outcome
    solved: Solved


class Solver(NamedTuple):
    methods: tuple[Method, ...]  # the second is used for any step on which the first fails
    scales: np.ndarray  # how far each state moves in a few control steps
    tolerance: float = _TOLERANCES[0]
    usual_attempts: float = 0  # the first method's steps in a control step of the trial


@contextlib.contextmanager
def double_precision() -> Iterator[None]:
    with jax.enable_x64(True), jax.default_device(host_device()):
        yield


class CompiledSimulator:
    is_compiled = True

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        shares = episodes.draw(definition, np.random.default_rng(0)).shares
        with explaining_errors(), double_precision():
            jax.eval_shape(functools.partial(episodes.episode_of, definition, xp=jnp), shares)
        example = episodes.episode_of(definition, shares, np)
        self._episodes = Packing(example)
        self.example_row = Packing.pack(example, np)
        self._compiled: dict[tuple[Method | None, int], Compiled] = {}
        # This runs each of the user's functions once, so that a mistake in them shows where the plant is defined.
        with explaining_errors(), double_precision():
            step = functools.partial(self._step_one, EXPLICIT)
            self._results = Packing(jax.eval_shape(step, self.example_row, example.action, example.state))

    def simulation(self, size: int) -> Simulation:
        return _CompiledSimulation(self, size)

    def begin(self, rows: np.ndarray) -> _Result:
        return self._results.unpack(self._call(None, rows))

    def step(self, rows: np.ndarray, actions: np.ndarray, active: Any = True, solver: Solver | None = None) -> _Result:
        solver = solver or self.solver
        tolerances = solver.tolerance * solver.scales
        first, *fallbacks = solver.methods
        packed = self._call(first, rows, actions, tolerances)
        result = self._results.unpack(packed)
        for method in fallbacks:
            has_failed = active & ~np.isnan(result.solved.failure_time)
            if has_failed.any():
                packed[has_failed] = self._call(method, rows, actions, tolerances)[has_failed]
        return result

    def _call(self, method: Method | None, rows: np.ndarray, *arguments: np.ndarray) -> np.ndarray:
        key = (method, len(rows))
        if key not in self._compiled:
            one = functools.partial(self._step_one, method) if method else self._begin_one
            batched = jax.vmap(lambda *each: Packing.pack(one(*each), jnp), in_axes=(0, 0, None) if method else 0)
            self._compiled[key] = Compiled(batched, double_precision=True)
        with double_precision():
            return np.array(self._compiled[key](rows, *arguments))

    def _begin_one(self, row: Array) -> _Result:
        episode = self._episodes.unpack(row)
        solved = Solved.starting_at(episode.state)
        dynamics = EquationDynamics(self.definition, EXPLICIT, episode.state)
        episode, outcome = episodes.begin(self.definition, dynamics, episode, solved)
        return _Result(Packing.pack(episode, jnp), outcome, solved)

    def _step_one(self, method: Method, row: Array, action: Array, tolerances: Array) -> _Result:
        episode = self._episodes.unpack(row)
        dynamics = EquationDynamics(self.definition, method, tolerances)
        start = Solved.starting_at(episode.state)
        episode, solved, outcome = episodes.transition(self.definition, dynamics, episode, start, action)
        return _Result(Packing.pack(episode._replace(state=solved.state), jnp), outcome, solved)

    @functools.cached_property
    def solver(self) -> Solver:
        starts = [self._episodes.unpack(row).state for row, _ in self._trial_episodes()]
        # At first, a state's scale is the width of its starting range, or else its starting value.
        scales = np.where(np.ptp(starts, axis=0) > 0, np.ptp(starts, axis=0), np.abs(starts[0]))
        scales = np.where(scales > 0, scales, 1)
        solver = Solver((EXPLICIT, STIFF), scales)
        if self.definition.is_discrete:
            return solver._replace(scales=self._observed_scales(solver))

        explicit_cost = self._trial_cost(solver._replace(methods=(EXPLICIT,)))
        if explicit_cost > _MANY_ATTEMPTS:
            is_stiff = _STIFF_STEP_COST * self._trial_cost(solver._replace(methods=(STIFF,))) < explicit_cost
            solver = solver._replace(methods=(STIFF, EXPLICIT)) if is_stiff else solver
        solver = solver._replace(scales=self._observed_scales(solver))
        for tolerance in _TOLERANCES:
            solver = solver._replace(tolerance=tolerance)
            errors = self._trial_errors(solver) / solver.scales
            if errors.max() <= _MAX_CHECKED_ERROR:
                return solver._replace(usual_attempts=self._trial_cost(solver))
        raise TetherError(
            f"the equations cannot be integrated accurately: a finer integration changes one step of "
            f"{list(self.definition.states)[errors.argmax()]} by {errors.max():.1e} of its usual movement. "
            "Lower dt, or smooth any jump in the equations."
        )

    @functools.cached_property
    def growth(self) -> float:
        """The factor by which a small error grows in one step with the actuators held, at the worst of some states.

        A plant that is stable at its starts may yet run away, as a reactor does.
        So the growth is also measured later in some episodes, just before the state changes fastest.
        """
        starts = [row for row, _ in self._trial_episodes()]
        later_rows = [self._before_fastest_change(seed) for seed in range(_HELD_EPISODES)]
        return max(self._growth_at(row) for row in starts + later_rows)

    def _growth_at(self, row: np.ndarray) -> float:
        steps = _DIFFERENCE_SHARE * self.solver.scales
        episode = self._episodes.unpack(row)
        states = episode.state + np.vstack([np.zeros(len(steps)), np.diag(steps)])
        rows = [Packing.pack(episode._replace(state=state), np) for state in states]
        ends = np.concatenate([self.step(row[None], episode.action[None]).solved.state for row in rows])
        jacobian = np.nan_to_num((ends[1:] - ends[0]) / steps)
        return np.abs(np.linalg.eigvals(jacobian)).max()

    def _before_fastest_change(self, seed: int) -> np.ndarray:
        """The row that comes one step before the fastest change of state, in an episode with the actuators held."""
        definition = self.definition
        episode = episodes.episode_of(definition, episodes.draw(definition, np.random.default_rng(seed)).shares, np)
        rows = [Packing.pack(episode, np)]
        states = [episode.state]
        for _ in range(min(definition.steps, _HELD_STEPS)):
            result = self.step(rows[-1][None], episode.action[None])
            rows.append(result.row[0])
            states.append(result.solved.state[0])
            if result.outcome.terminated[0] or not np.isnan(result.solved.failure_time[0]):
                break
        fastest = np.abs(np.diff(states, axis=0) / self.solver.scales).max(1).argmax()
        return rows[max(fastest - 1, 0)]

    def _trial_episodes(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The first row of each episode of the trial, and its random actions."""
        definition = self.definition
        low, high = definition.input_bounds
        length = min(definition.dead_time + _TRIAL_STEPS, definition.steps)
        for seed in range(_TRIAL_EPISODES):
            rng = np.random.default_rng(seed)
            episode = episodes.episode_of(definition, episodes.draw(definition, rng).shares, np)
            yield Packing.pack(episode, np), rng.uniform(low, high, (length, len(low)))

    def _trial(self, solver: Solver) -> Iterator[list[tuple[np.ndarray, np.ndarray, Solved]]]:
        """Each episode's steps. Random actions may drive a sound plant to fail, and that only ends the episode."""
        for row, actions in self._trial_episodes():
            rows = row[None]
            steps = []
            for action in actions[:, None]:
                result = self.step(rows, action, solver=solver)
                steps.append((rows, action, result.solved))
                if result.outcome.terminated[0] or not np.isnan(result.solved.failure_time[0]):
                    break
                rows = result.row
            yield steps

    def _trial_cost(self, solver: Solver) -> float:
        return float(np.mean([solved.attempts for *_, solved in next(self._trial(solver))]))

    def _observed_scales(self, solver: Solver) -> np.ndarray:
        scales = np.zeros(len(solver.scales))
        for steps in self._trial(solver):
            start = self._episodes.unpack(steps[0][0]).state
            distances = np.abs([solved.state[0] for *_, solved in steps] - start)
            has_succeeded = np.isnan([solved.failure_time for *_, solved in steps])
            is_early = np.cumsum(distances > 0, axis=0) <= _SCALE_STEPS
            scales = np.maximum(scales, np.where(is_early & has_succeeded, distances, 0).max(0))
        return np.where(scales > 0, scales, solver.scales)

    def _trial_errors(self, solver: Solver) -> np.ndarray:
        """Each state's largest error in one control step. Over many steps, an unstable plant magnifies any error."""
        finer = solver._replace(tolerance=solver.tolerance / _CHECK_FACTOR)
        errors = np.zeros(len(solver.scales))
        for steps in self._trial(solver):
            for rows, action, solved in steps[-_TRIAL_STEPS:]:
                checked = self.step(rows, action, solver=finer).solved
                if np.isnan(solved.failure_time[0]) and np.isnan(checked.failure_time[0]):
                    rounding = 1e-9 * np.abs(solved.state[0])
                    errors = np.maximum(errors, np.abs(checked.state[0] - solved.state[0]) - rounding)
        return errors


class _CompiledSimulation(Simulation):
    def __init__(self, simulator: CompiledSimulator, size: int) -> None:
        super().__init__(simulator.definition, size, checked_names=simulator.definition.names)
        self._simulator = simulator
        self._rows = np.tile(simulator.example_row, (size, 1))

    def _begin(self, started: Mapping[int, Episode]) -> Outcome:
        rows = list(started)
        self._rows[rows] = [Packing.pack(episode, np) for episode in started.values()]
        result = self._simulator.begin(self._rows)
        self._rows[rows] = result.row[rows]
        return result.outcome

    def _advance(self, actions: np.ndarray, active: np.ndarray) -> Outcome:
        # The batch takes as long as its slowest row. So an idle row repeats an active one, whatever its own state is.
        sources = np.where(active, np.arange(self.size), active.argmax())
        result = self._simulator.step(self._rows[sources], actions[sources], active)
        failed_rows = np.flatnonzero(active & ~np.isnan(result.solved.failure_time))
        if len(failed_rows):
            solved = Solved._make(array[failed_rows[0]] for array in result.solved)
            raise SimulationFailed(failure_message(self.definition, solved))
        self._rows[active] = result.row[active]
        return result.outcome._replace(terminated=result.outcome.terminated > 0)
