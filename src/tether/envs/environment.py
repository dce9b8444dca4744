"""Finds out what the user's environment is, tries it, and opens batches of it."""

import contextlib
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import gymnasium as gym
import numpy as np

from tether.envs import envpool
from tether.envs.batch import Batch
from tether.envs.board import Board, Simulator
from tether.envs.copies import Copies, close, mask_method, require_distinct, split_reset
from tether.envs.costs import Cost, CostReader
from tether.envs.describe import describe
from tether.envs.jax_env import JaxEnv, is_jax_env
from tether.envs.jax_simulator import JaxSimulator
from tether.envs.pool import Pool, best_workers, pack
from tether.envs.seeds import Stream, derive
from tether.envs.source import Source
from tether.envs.vector import Vector, drifts, mask_source, shows_attributes
from tether.envs.worker import Job
from tether.errors import RunFailed, TetherError, users_fault
from tether.spaces import Spaces

_TIMED_STEPS, _TIMED_SECONDS = 20, 0.05
# With no time limit, an environment that has not ended an episode after this many steps is taken never to.
LONGEST_EPISODE = 200_000
# A key that has not appeared in the info after these episodes, or after one and these steps, is taken to be mistyped.
_SEARCH_EPISODES, _SEARCH_STEPS = 5, 5000


class Environment:
    """`kind` says how it is stepped. `fixed_copies` is set where the user's object decides how many there are."""

    kind: Literal["plain", "vector", "envpool", "jax"]
    fixed_copies: int | None = None
    made: Any = None
    drifts = False

    def __init__(
        self,
        given: Any,
        arguments: Mapping[str, Any] | None = None,
        *,
        costs: Sequence[Cost] = (),
        simulator: str = "gymnasium",
        max_episode_steps: int | None = None,
        render: bool = False,
    ) -> None:
        self.costs = tuple(costs)
        self._render_mode = "human" if render else None
        self.source = Source(given, dict(arguments or {})) if simulator == "envpool" else Source.of(given, arguments)
        self.name = self.source.name
        self.cap = min(filter(None, (max_episode_steps, self.source.time_limit)), default=None)
        if simulator == "envpool":
            self.kind, self.spaces = "envpool", describe(*envpool.spaces_of(self.source))
        else:
            self.made = self.source.make()
            try:
                self.spaces = self._inspect(self.made)
            except BaseException:
                self.close()
                raise
        if render and self.kind != "plain":
            raise TetherError("render shows one copy of a plain Gymnasium environment, which this is not.")

    def _inspect(self, made: Any) -> Spaces:
        if is_jax_env(made):
            self.kind, self.jax = "jax", JaxEnv(made, self.costs, self.cap, self.name)
            return self.jax.spaces
        if isinstance(made, gym.vector.VectorEnv):
            self.kind, self.fixed_copies, self.drifts = "vector", made.num_envs, drifts(made)
            spaces, method = (made.single_observation_space, made.single_action_space), mask_source(made) is not None
        elif all(hasattr(made, name) for name in ("reset", "step", "observation_space", "action_space")):
            self.kind, self.fixed_copies = "plain", 1 if self.source.is_instance else None
            spaces, method = (made.observation_space, made.action_space), mask_method(made) is not None
        else:
            raise TetherError(
                f"{made!r:.60} is not an environment: it needs reset, step, observation_space and action_space. "
                "Give a Gymnasium id, file.py:Class, a class, a function that makes one, or an instance."
            )
        describe(*spaces)
        try:
            _, info = split_reset(made.reset(seed=derive(Stream.PROBE)))
        except TetherError:
            raise
        except Exception as error:
            raise users_fault(f"{self.name} failed in reset", error) from error
        return describe(*spaces, has_mask=method or "action_mask" in info)

    def check_costs(self) -> None:
        """Plays until each cost has been read once, so that a mistyped one is refused before training."""
        if not self.costs or self.kind == "jax":
            return
        if any("env" in cost.named for cost in self.costs) and not self._shows_attributes:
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

    def _choose_workers(self, copies: int, steps: int, cores: int) -> int:
        """Times a few steps of a spare copy. The choice changes the speed and never the result."""
        if self.kind == "envpool":
            return cores - 1
        if self.kind != "plain" or min(copies, cores) == 1 or not best_workers(0.01, copies, steps, cores):
            return 0
        try:
            pack(self._job(copies))
            with contextlib.closing(self.trial_batch()) as batch:
                batch.reset(0, Stream.PROBE)
                rng, seconds = np.random.default_rng(0), [0.0]
                while len(seconds) <= _TIMED_STEPS and sum(seconds) < _TIMED_SECONDS:
                    batch.post(random_actions(batch, rng))
                    start = time.perf_counter()
                    batch.simulator.step()
                    seconds.append(time.perf_counter() - start)
        except TetherError:
            # The run itself will meet the same fault, and can say where.
            return 0
        return best_workers(float(np.median(seconds[1:])), copies, steps, cores)

    def open_fastest(self, copies: int, steps: int, cores: int, first_copy: int = 0) -> tuple[Batch, int]:
        """A batch and its number of workers: none, if the environment turns out not to be makeable in one."""
        if workers := min(self._choose_workers(copies, steps, cores), copies - 1):
            with contextlib.suppress(RunFailed):
                return self.open(copies, workers=workers, first_copy=first_copy), workers
        return self.open(copies, first_copy=first_copy), 0

    def open(self, copies: int, *, workers: int = 0, first_copy: int = 0) -> Batch:
        workers = min(workers, copies - 1)
        if self.kind != "plain":
            return Batch(self._whole(copies, workers), first_copy)
        if workers:
            # A share of one copy could not notice a factory that always returns the same object.
            other = self.source.make()
            close(other)
            require_distinct([self.made, other])
            return Batch(Pool(self._job(copies), workers, self._render_mode), first_copy)
        envs = [self.source.make(None if index else self._render_mode) for index in range(copies)]
        owned = not self.source.is_instance
        return Batch(Copies(envs, self._board(copies), CostReader(self.costs), self.cap, owned=owned), first_copy)

    def close(self) -> None:
        if not self.source.is_instance:
            close(self.made)

    def _whole(self, copies: int, workers: int) -> Simulator:
        """A simulator that steps all its copies in one call."""
        board, costs = self._board(copies), CostReader(self.costs)
        if self.kind == "envpool":
            return envpool.EnvPool(self.source, board, costs, self.cap, threads=workers + 1)
        if self.kind == "jax":
            return JaxSimulator(self.jax, board, costs)
        return Vector(self.made, board, costs, self.cap)

    @property
    def _shows_attributes(self) -> bool:
        return self.kind == "plain" or (self.kind == "vector" and shows_attributes(self.made))

    def trial_batch(self, env: Any = None) -> Batch:
        """Of the spare copy that was made at first, or of `env`. Closing it leaves that copy open."""
        if self.kind == "plain":
            env = self.made if env is None else env
            return Batch(Copies([env], self._board(1), CostReader(self.costs), self.cap, owned=False))
        return self.open(self.fixed_copies or 1)

    def _board(self, copies: int) -> Board:
        return Board(self.spaces, copies, 1 + len(self.costs))

    def _job(self, copies: int) -> Job:
        return Job(self.source, self.spaces, self.costs, self.cap, copies)


def random_actions(batch: Batch, rng: np.random.Generator) -> np.ndarray:
    """A legal raw action for each copy, drawn uniformly."""
    actions, mask = batch.spaces.actions, batch.board.current.mask
    scores = rng.random((batch.copies, sum(actions.choices))) + (0 if mask is None else mask)
    choices = np.split(scores, np.cumsum(actions.choices), axis=1)[:-1]
    columns = [rng.uniform(-1, 1, (batch.copies, actions.continuous)), *(c.argmax(1, keepdims=True) for c in choices)]
    return np.hstack(columns).astype(np.float32)
