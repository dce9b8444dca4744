"""Steps a batch of parallel environments of any kind, and checks each transition."""

from typing import Any

import numpy as np

from tether.envs.guarding import BatchGuard, GuardRule
from tether.envs.seeds import Stream, derive_seed
from tether.envs.step_buffer import Simulator, describe_current_call
from tether.envs.watchdog import Watchdog
from tether.errors import RunFailed
from tether.spaces import MAX_FLOAT32, Observation


class Batch:
    """Parallel environments that are stepped together. After `step`, `step_buffer` holds the transition, a row each.

    Attributes:
        first_env_index: The index of the step buffer's first environment among those of all training processes.
        totals: Each episode's sums so far, as `[environment, column]`. Column 0 is the reward, and `1 + i` is cost `i`.
        ended: Whether the last step ended each environment's episode.
        real_steps: The number of environments that made a transition in the last step.
        steps: The number of calls of `step` since the last reset.
        guard: If there is one, it may replace any action, and the step buffer then has the action that was applied.
    """

    def __init__(
        self,
        simulator: Simulator,
        watchdog: Watchdog,
        first_env_index: int = 0,
        workers: int = 0,
        rows: range | None = None,
        guard: GuardRule | None = None,
    ) -> None:
        """If the simulator steps only some `rows` of its step buffer, the batch covers only those rows."""
        self.simulator = simulator
        self.watchdog = watchdog
        self.first_env_index = first_env_index
        self.workers = workers
        self.step_buffer = simulator.step_buffer.view_of_rows(rows) if rows else simulator.step_buffer
        self._first_row = rows.start if rows else 0
        self.spaces = self.step_buffer.spaces
        self.num_envs = self.step_buffer.num_envs
        self.totals = self.step_buffer.totals
        self.ended = self.step_buffer.ended
        self.guard = BatchGuard(guard, simulator) if guard else None
        self.real_steps = 0
        self.steps = 0

    def reset(
        self,
        seed: int,
        stream: Stream,
        episodes: np.ndarray | int = 0,
        active: Any = True,
        shared: bool = False,
        repeats: int = 1,
    ) -> None:
        """Start a new episode in each environment.

        Args:
            seed: The run's seed.
            stream: What the episodes are for. With `seed`, it determines the sequence of episode seeds.
            episodes: The number of the episode to start, for all environments or for each.
            active: Which environments to reset and step. Where they are separate objects, the rest are left alone.
            shared: If true, the environments take turns in one sequence of seeds, so the same episodes are played
                however many environments there are. Otherwise each environment has a sequence of its own.
            repeats: How many consecutive episodes of a sequence have the same seed.
        """
        step_buffer = self.step_buffer
        if shared:
            step_buffer.seeds[:] = derive_seed(seed, stream, 0)
            step_buffer.stride[:] = self.num_envs
            step_buffer.offset[:] = np.arange(self.num_envs)
        else:
            step_buffer.seeds[:] = [
                derive_seed(seed, stream, self.first_env_index + row) for row in range(self.num_envs)
            ]
            step_buffer.stride[:] = 1
            step_buffer.offset[:] = 0
        step_buffer.repeats[:] = repeats
        step_buffer.is_training[:] = stream in (Stream.TRAINING, Stream.SELECTION)
        step_buffer.margins[:] = np.nan
        step_buffer.step_margins[:] = np.nan
        step_buffer.episode[:] = episodes
        step_buffer.episode_step[:] = 0
        step_buffer.attempt[:] = 0
        step_buffer.active[:] = active
        self.totals[:] = 0
        self.ended[:] = False
        self.steps = 0

        self.watchdog.run(self.simulator.reset, self.describe_current_call)
        step_buffer.lost[:] = False
        self._check_observation(step_buffer.current, "the first observation")
        self._check_masks()

    def write_actions(self, actions: np.ndarray | tuple) -> None:
        parts = actions if isinstance(actions, tuple) else self.spaces.actions.for_environment(actions)
        for destination, part in zip(self.step_buffer.actions, parts, strict=True):
            destination[...] = part

    def step(self, actions: np.ndarray | tuple) -> None:
        """Step every active environment. Where `step_buffer.real` is then false, there was no transition.

        `actions` is an array of raw actions, in which -1 and 1 are the bounds of a continuous entry. It may instead be
        a tuple in the environment's units, with an item for each array of the action space.
        """
        # This code runs at every step, after the simulator has evicted it from the processor's caches.
        # Each NumPy call then takes a measurable time, so quick tests skip the work that is seldom needed.
        step_buffer = self.step_buffer
        self.write_actions(actions)
        if np.count_nonzero(self.ended):
            step_buffer.episode_step[self.ended] = 0
            self.totals[self.ended] = 0
        step_buffer.episode_step += 1
        self.steps += 1
        if self.guard:
            raw_actions = self.spaces.actions.encode(actions) if isinstance(actions, tuple) else actions
            self.guard.override(raw_actions, is_idle=self.ended & self.simulator.resets_on_next_step)

        self.watchdog.run(self.simulator.step, self.describe_current_call)

        np.logical_or(step_buffer.terminated, step_buffer.truncated, self.ended)
        self.real_steps = int(np.count_nonzero(step_buffer.real))
        if self.real_steps < self.num_envs:
            self._discard_steps_without_transition()
        self._check_observation(step_buffer.next_observation, "observation")
        rewards_and_costs = step_buffer.rewards_and_costs
        # If the sum of squares is in range, so is every entry. A NaN fails the comparison too.
        if not np.vdot(rewards_and_costs, rewards_and_costs) <= MAX_FLOAT32:
            self._check_rewards_and_costs()
        if np.count_nonzero(self.ended):
            self._check_observation(step_buffer.current, "after a reset, observation")
        self._check_masks()
        self.totals += rewards_and_costs

    def outcome(self, env_index: int) -> np.ndarray:
        """An environment's last step as one vector: the reward, whether it ended, the observation and the costs."""
        reward, *costs = self.step_buffer.rewards_and_costs[env_index]
        observation = [part[env_index].ravel() for part in self.step_buffer.next_observation.parts]
        return np.concatenate([[reward, self.ended[env_index]], *observation, costs])

    def describe_current_call(self) -> str:
        return describe_current_call(self.simulator, self.first_env_index)

    def close(self) -> None:
        self.simulator.close()

    def _discard_steps_without_transition(self) -> None:
        """Undo the counting for each environment that was skipped, that spent the step on a reset, or that failed."""
        step_buffer = self.step_buffer
        no_transition = ~step_buffer.real
        step_buffer.episode_step -= no_transition
        step_buffer.rewards_and_costs[no_transition] = 0
        self.ended &= step_buffer.real
        # An environment that failed has already begun another episode.
        step_buffer.episode_step[step_buffer.lost] = 0
        self.totals[step_buffer.lost] = 0
        step_buffer.lost[:] = False

    def _check_observation(self, observation: Observation, name: str) -> None:
        for leaf, part in zip(self.spaces.observation, observation.parts, strict=True):
            is_invalid = leaf.faults(part)
            if is_invalid is None:
                continue
            is_invalid[~self.step_buffer.active] = False
            if is_invalid.any():
                row, *entry = np.argwhere(is_invalid)[0].tolist()
                problem = f"{leaf.name(name)}{entry or ''} is {part[row, *entry]}"
                if leaf.kind == "choice":
                    problem += ", outside its space"
                raise self._error(row, problem)

    def _check_rewards_and_costs(self) -> None:
        rewards_and_costs = self.step_buffer.rewards_and_costs
        is_valid = np.abs(rewards_and_costs) <= MAX_FLOAT32
        if is_valid.all():
            return
        row, column = np.argwhere(~is_valid)[0]
        value = rewards_and_costs[row, column]
        if column == 0:
            raise self._error(row, f"the reward is {value}")
        cost = self.simulator.costs.costs[column - 1]
        raise self._error(row, f"the cost {cost.name!r} is {value}", to_fix="the environment or the cost")

    def _check_masks(self) -> None:
        mask = self.spaces.legal(self.step_buffer.current)
        if mask is None:
            return
        # An environment that will spend the next step on its reset still shows its last observation.
        must_act = self.step_buffer.active & ~(self.ended & self.simulator.resets_on_next_step)
        stuck_rows = np.flatnonzero(self.spaces.actions.leaves_no_action(mask) & must_act)
        if len(stuck_rows):
            raise self._error(stuck_rows[0], "the action mask leaves no legal action, yet the episode has not ended")

    def _error(self, row: Any, problem: str, to_fix: str = "the environment") -> RunFailed:
        return RunFailed(
            f"environment {self.first_env_index + self._first_row + row}, step {self.steps} "
            f"(step {self.step_buffer.episode_step[row]} of its episode): {problem}. "
            f"Fix {to_fix}; `tether check` helps to find such faults."
        )


def random_actions(batch: Batch, rng: np.random.Generator) -> np.ndarray:
    """A uniform, legal raw action for each environment: the continuous entries, and then the discrete ones' indices."""
    actions = batch.spaces.actions
    # Each discrete entry takes the option with the highest random score. Adding the mask puts legal options first.
    scores = rng.random((batch.num_envs, sum(actions.choices)))
    mask = batch.spaces.legal(batch.step_buffer.current)
    if mask is not None:
        scores = scores + mask
    scores_by_choice = np.split(scores, np.cumsum(actions.choices), axis=1)[:-1]
    discrete = [choice_scores.argmax(1, keepdims=True) for choice_scores in scores_by_choice]
    continuous = rng.uniform(-1, 1, (batch.num_envs, actions.continuous))
    return np.hstack([continuous, *discrete]).astype(np.float32)
