"""Plays whole episodes with any controller."""

import contextlib
import math
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tether.envs.batch import Batch
from tether.envs.environment import LONGEST_EPISODE
from tether.envs.seeds import Stream, derive
from tether.evaluation.batch_controllers import BatchController, CompiledNetworks, ExternalBatchController
from tether.evaluation.cost_traces import CostTrace
from tether.evaluation.external.controller import ExternalController
from tether.evaluation.recorder import StepRecorder
from tether.policy.controller import Controller

# Of an environment that never ends, each episode is a stretch of this many steps from a reset.
DEFAULT_CUTOFF = 10_000
_BLOCKS, _KEPT_STEPS = 20, 2000


class Stopped(Exception):
    """The user asked to stop in the middle of an evaluation."""


class OutOfSteps(Exception):
    """The episodes that were asked for did not fit in the steps that were allowed."""


class Episodes(NamedTuple):
    """Each array has a row for each episode. A signal is the reward or a cost."""

    totals: np.ndarray  # [episode, signal]
    lengths: np.ndarray
    cut: np.ndarray  # it had not ended, and was stopped
    uncounted: np.ndarray  # [episode, signal]: by how much its last state was worse than any that a cost read
    traces: np.ndarray  # [episode, field of `CostTrace`, signal]
    numbers: np.ndarray  # its place in the stream of episodes, which alone decides its seed
    env_indices: np.ndarray  # which one played it
    turns: np.ndarray  # how many of the stream's episodes come before it in that copy
    openings: np.ndarray  # a hash of its first observation
    failures: np.ndarray  # [episode, 2]: those of its copy since its last episode, made good and not

    @property
    def trace(self) -> CostTrace:
        return CostTrace(*self.traces.swapaxes(0, 1))

    def joined(self, more: "Episodes") -> "Episodes":
        return Episodes(*map(np.concatenate, zip(self, more, strict=True)))


class EpisodeCutoff(NamedTuple):
    """How far episodes are played where the environment has no time limit.

    The first to last for `stretch` steps goes on alone, as a scout, for up to `longest`. If it ends, all are played
    to their ends. If not, the environment is taken never to end, and each episode is cut at `stretch`.
    """

    stretch: int = DEFAULT_CUTOFF
    longest: int = LONGEST_EPISODE


class EpisodeRunner:
    """Plays on one batch.

    `actions` are its latest. `long_run` is set once a scout has not ended: the mean signals of a step, in
    each of some equal blocks of its run.
    """

    def __init__(self, batch: Batch, reach: EpisodeCutoff | None) -> None:
        self._batch, self._networks = batch, CompiledNetworks(batch)
        self.reach, self.num_envs, self.steps = reach, batch.num_envs, 0
        self._scouted = self._ends = False
        self.actions: deque[list[np.ndarray]] = deque(maxlen=_KEPT_STEPS)
        self.long_run: np.ndarray | None = None
        batch.step_buffer.judging[0] = True

    @property
    def cut_at(self) -> float:
        if self.reach is None:
            return math.inf
        return self.reach.longest if self._ends else self.reach.stretch

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """To another controller, whose episodes may end where these did not, or go on otherwise."""
        own = self._scouted, self._ends, self.long_run, self.actions
        self._scouted, self._ends, self.long_run, self.actions = False, False, None, deque(maxlen=0)
        try:
            yield
        finally:
            self._scouted, self._ends, self.long_run, self.actions = own

    def batch_controller(self, controller: Controller | ExternalController | BatchController) -> BatchController:
        if isinstance(controller, Controller):
            return self._networks.batch_controller(controller)
        return (
            ExternalBatchController(self._batch, controller)
            if isinstance(controller, ExternalController)
            else controller
        )

    def play(
        self,
        controller: Controller | ExternalController | BatchController,
        count: int,
        *,
        sample: bool,
        seed: int,
        stream: Stream,
        first_episode: int = 0,
        until: float = math.inf,
        scouting: bool = True,
        watch: Callable[[int], bool] = lambda _: False,
        step_recorder: StepRecorder | None = None,
    ) -> Episodes:
        """Plays `count` episodes of a stream, from the one numbered `first_episode`, and gives them in that order.

        The copies take the numbers in turn, since taking the first episodes to end would favour short ones. An episode
        depends only on its number, so asking for more episodes plays the same ones first.

        Raises `OutOfSteps` rather than let `steps` pass `until`. `watch` is told `steps`, and stops the play by
        returning True.
        """
        batch, step_buffer = self._batch, self._batch.step_buffer
        batch_controller = self.batch_controller(controller)
        num_envs = np.arange(batch.num_envs)
        # Copy c plays the episodes c, c + copies, and so on. These are its next turn, and the first that it skips.
        turns = -((num_envs - first_episode) // batch.num_envs)
        end_turns = -((num_envs - first_episode - count) // batch.num_envs)
        # Some simulators take a seed only when all their copies are reset, so they play one round at a time.
        # So do those that cannot hold a copy still while another one plays alone.
        in_rounds = not (batch.simulator.replayable if batch_controller.alone else batch.simulator.seeds_every_episode)
        found: dict[int, tuple] = {}
        trace = CostTrace.blank(batch.totals.shape)
        failures_counted = step_buffer.failures.copy()
        openings = [0] * batch.num_envs
        noise = [np.random.default_rng(0)] * batch.num_envs

        def number_of(copy: int) -> int:
            return int(turns[copy]) * batch.num_envs + copy

        def begin(copy: int) -> None:
            trace.clear(copy)
            openings[copy] = self._opening(copy)
            if sample:
                noise[copy] = np.random.default_rng(derive(seed, stream, Stream.NOISE, number_of(copy)))

        def step() -> None:
            if watch(self.steps):
                raise Stopped
            if self.steps + batch.num_envs > until:
                raise OutOfSteps
            if step_recorder is not None:
                step_recorder.before(batch)
            batch.step(actions := batch_controller.act(noise if sample else None))
            if step_recorder is not None:
                step_recorder.after(batch)
            self.actions.append([part[step_buffer.active & step_buffer.real] for part in actions])
            self.steps += batch.real_steps
            batch_controller.begin(batch.ended | ~step_buffer.real)
            if batch.simulator.costs.costs:
                trace.add(batch)
            if batch.real_steps < batch.num_envs:
                # An episode that was lost with its simulator starts again.
                for copy in np.flatnonzero(step_buffer.active & (step_buffer.episode_step == 0)).tolist():
                    begin(copy)

        def episode(copy: int) -> tuple:
            ended = batch.ended[copy]
            return (
                batch.totals[copy].copy(),
                int(step_buffer.episode_step[copy]),
                not ended,
                step_buffer.uncounted[copy] * ended,
                np.array([array[copy] for array in trace]),
                number_of(copy),
                copy,
                int(turns[copy]),
                openings[copy],
            )

        def first_of(candidates: np.ndarray) -> np.ndarray:
            """The copy whose episode has the lowest number."""
            return candidates & (num_envs == np.where(candidates, turns, np.inf).argmin())

        while (ready := turns < end_turns).any():
            # A copy whose episode is cut waits for the rest. Then all that still owe episodes start new ones.
            if in_rounds:
                turn = turns[ready].min()
                ready = first_of(ready) if batch_controller.alone else ready & (turns == turn)
                # The simulator has just reset itself. With exactly two resets to an episode, one that takes its cases
                # from a list would play only every second case.
                for _ in range(1 + derive(seed, turn, int(ready.argmax())) % 2):
                    batch.reset(seed, stream, turn, shared=True)
            else:
                batch.reset(seed, stream, turns, ready, shared=True)
            batch_controller.begin(np.s_[:])
            for copy in range(batch.num_envs):
                begin(copy)
            while ready.any():
                step_buffer.active[:] = first_of(ready) if batch_controller.alone else ready
                step()
                over = (batch.ended | (step_buffer.episode_step >= self.cut_at)) & step_buffer.active
                done = {copy: episode(copy) for copy in np.flatnonzero(over).tolist()}
                long = [copy for copy in done if not batch.ended[copy]]
                if long and scouting and not self._scouted:
                    self._scout(long[0], step)
                    ready[:] = False
                    if self._ends:
                        done = {copy: row for copy, row in done.items() if copy not in long}
                        done[long[0]] = episode(long[0])
                for copy, row in done.items():
                    found[number_of(copy)] = (*row, step_buffer.failures[copy] - failures_counted[copy])
                    failures_counted[copy] = step_buffer.failures[copy]
                    turns[copy] += 1
                    ready[copy] &= turns[copy] < end_turns[copy] and copy not in long and not in_rounds
                    begin(copy)
                # Once one has run to the longest without an end, no sum can be judged, and the rest need not.
                self._ends &= not any(
                    step_buffer.episode_step[copy] >= self.cut_at and not batch.ended[copy] for copy in long
                )
        rows = [found[number] for number in sorted(found)]
        return Episodes(*map(np.array, zip(*rows, strict=True)))

    def _scout(self, copy: int, step: Callable[[], None]) -> None:
        """Leaves every copy inactive."""
        batch, step_buffer = self._batch, self._batch.step_buffer
        assert self.reach
        step_buffer.active[:] = np.arange(batch.num_envs) == copy
        marks = [(self.reach.stretch, batch.totals[copy].copy())]
        block = max(1, (self.reach.longest - self.reach.stretch) // _BLOCKS)
        while not batch.ended[copy] and step_buffer.episode_step[copy] < self.reach.longest:
            step()
            if step_buffer.episode_step[copy] == marks[-1][0] + block:
                marks.append((marks[-1][0] + block, batch.totals[copy].copy()))
        self._scouted, self._ends, step_buffer.active[:] = True, bool(batch.ended[copy]), False
        if not self._ends:
            self.long_run = np.diff([totals for _, totals in marks], axis=0) / block

    def _opening(self, copy: int) -> Any:
        return zlib.crc32(b"".join(part[copy].tobytes() for part in self._batch.step_buffer.current.parts))
