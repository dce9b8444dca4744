"""The one interface to any simulator: steps in, checked transitions out."""

from typing import Any

import numpy as np

from tether.envs.seeds import Stream, derive
from tether.envs.step_buffer import Simulator, whereabouts
from tether.envs.watchdog import Watchdog
from tether.errors import RunFailed
from tether.spaces import Observation

_LARGEST = float(np.finfo(np.float32).max)


class Batch:
    """Copies of an environment. After `step`, the board holds the transition, and `totals` each episode's sums.

    `first_env_index` is the number of the board's first copy among those of all processes. With `rows`, it is the share
    of the board that its simulator steps. `steps` counts its calls of `step` since the last reset.
    """

    def __init__(
        self,
        simulator: Simulator,
        watchdog: Watchdog,
        first_env_index: int = 0,
        workers: int = 0,
        rows: range | None = None,
    ) -> None:
        self.simulator, self.watchdog, self.first_env_index = simulator, watchdog, first_env_index
        self.step_buffer, self._first_row = (
            simulator.step_buffer.part(rows) if rows else simulator.step_buffer,
            rows.start if rows else 0,
        )
        self.spaces, self.num_envs, self.workers = self.step_buffer.spaces, self.step_buffer.num_envs, workers
        self.totals, self.ended = self.step_buffer.totals, self.step_buffer.ended
        self.real_steps, self.steps = 0, 0

    def reset(
        self, seed: int, stream: Stream, episodes: np.ndarray | int = 0, active: Any = True, shared: bool = False
    ) -> None:
        """Starts the given episode of each copy's stream. Separate copies that are not `active` are left alone.

        If the stream is `shared`, the copies take its seeds in turn, so their number does not change which are played.
        """
        step_buffer = self.step_buffer
        if shared:
            step_buffer.seeds[:] = derive(seed, stream, 0)
            step_buffer.stride[:] = self.num_envs
            step_buffer.offset[:] = np.arange(self.num_envs)
        else:
            step_buffer.seeds[:] = [derive(seed, stream, self.first_env_index + copy) for copy in range(self.num_envs)]
            step_buffer.stride[:] = 1
            step_buffer.offset[:] = 0
        step_buffer.episode[:], step_buffer.episode_step[:], step_buffer.attempt[:], step_buffer.active[:] = (
            episodes,
            0,
            0,
            active,
        )
        self.totals[:], self.ended[:], self.steps = 0, False, 0
        self.watchdog.run(self.simulator.reset, self.whereabouts)
        step_buffer.lost[:] = False
        self._check(step_buffer.current, "the first observation")
        self._check_masks()

    def post(self, actions: np.ndarray | tuple) -> None:
        parts = actions if isinstance(actions, tuple) else self.spaces.actions.for_environment(actions)
        for shared, part in zip(self.step_buffer.actions, parts, strict=True):
            shared[...] = part

    def step(self, actions: np.ndarray | tuple) -> None:
        """Takes what `Actions.decode` takes or gives. A step that is not `real` is no transition."""
        step_buffer = self.step_buffer
        self.post(actions)
        # This runs between all steps, with caches left cold by the simulator, so each NumPy call that is saved shows.
        if np.count_nonzero(self.ended):
            step_buffer.episode_step[self.ended], self.totals[self.ended] = 0, 0
        step_buffer.episode_step += 1
        self.steps += 1
        self.watchdog.run(self.simulator.step, self.whereabouts)
        np.logical_or(step_buffer.terminated, step_buffer.truncated, self.ended)
        self.real_steps = int(np.count_nonzero(step_buffer.real))
        if self.real_steps < self.num_envs:
            step_buffer.episode_step -= ~step_buffer.real
            step_buffer.rewards_and_costs[~step_buffer.real] = 0
            self.ended &= step_buffer.real
            step_buffer.episode_step[step_buffer.lost], self.totals[step_buffer.lost], step_buffer.lost[:] = 0, 0, False
        self._check(step_buffer.next_observation, "observation")
        if not np.vdot(step_buffer.rewards_and_costs, step_buffer.rewards_and_costs) <= _LARGEST:
            for copy, column in np.argwhere(~(np.abs(step_buffer.rewards_and_costs) <= _LARGEST)):
                field = f"the cost {self.simulator.costs.costs[column - 1].name!r}" if column else "the reward"
                raise self._fault(
                    copy, f"{field} is {step_buffer.rewards_and_costs[copy, column]}", " or the cost" * bool(column)
                )
        if np.count_nonzero(self.ended):
            self._check(step_buffer.current, "after a reset, observation")
        self._check_masks()
        self.totals += step_buffer.rewards_and_costs

    def outcome(self, copy: int) -> np.ndarray:
        """Its last step as one row: the reward, whether the episode ended, the observation and the costs."""
        parts = [part[copy].ravel() for part in self.step_buffer.next_observation.parts]
        return np.concatenate(
            [
                [self.step_buffer.rewards_and_costs[copy, 0], self.ended[copy]],
                *parts,
                self.step_buffer.rewards_and_costs[copy, 1:],
            ]
        )

    def whereabouts(self) -> str:
        return whereabouts(self.simulator, self.first_env_index)

    def close(self) -> None:
        self.simulator.close()

    def _check(self, observation: Observation, root: str) -> None:
        for leaf, part in zip(self.spaces.observation, observation.parts, strict=True):
            faults = leaf.faults(part)
            if faults is not None:
                faults[~self.step_buffer.active] = False
                for copy, *entry in np.argwhere(faults)[:1].tolist():
                    outside = ", outside its space" if leaf.kind == "choice" else ""
                    raise self._fault(copy, f"{leaf.name(root)}{entry or ''} is {part[copy, *entry]}{outside}")

    def _check_masks(self) -> None:
        if (mask := self.spaces.legal(self.step_buffer.current)) is not None:
            # A copy that is about to spend a step on its reset still shows its last observation.
            due = self.step_buffer.active & ~(self.ended & self.simulator.resets_on_next_step)
            for copy in np.flatnonzero(self.spaces.actions.stuck(mask) & due):
                raise self._fault(copy, "the action mask leaves no legal action, yet the episode has not ended")

    def _fault(self, copy: Any, what: str, also: str = "") -> RunFailed:
        return RunFailed(
            f"copy {self.first_env_index + self._first_row + copy}, step {self.steps} "
            f"(step {self.step_buffer.episode_step[copy]} of its episode): {what}. "
            f"Mend the environment{also}; `tether check` helps to find such faults."
        )


def random_actions(batch: Batch, rng: np.random.Generator) -> np.ndarray:
    """A legal raw action for each copy, drawn uniformly."""
    actions, mask = batch.spaces.actions, batch.spaces.legal(batch.step_buffer.current)
    scores = rng.random((batch.num_envs, sum(actions.choices))) + (0 if mask is None else mask)
    choices = np.split(scores, np.cumsum(actions.choices), axis=1)[:-1]
    columns = [rng.uniform(-1, 1, (batch.num_envs, actions.continuous)), *(c.argmax(1, keepdims=True) for c in choices)]
    return np.hstack(columns).astype(np.float32)
