"""Plays whole episodes, which means running them from reset to end without learning, with any controller."""

import contextlib
import copy
import math
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tether.envs.batch import Batch
from tether.envs.environment import MAX_EPISODE_STEPS
from tether.envs.seeds import Stream, derive_seed
from tether.errors import RunFailed
from tether.evaluation.batch_controllers import (
    BatchController,
    CompiledNetworks,
    ExternalBatchController,
)
from tether.evaluation.compiled_episodes import CompiledEpisodes
from tether.evaluation.cost_traces import CostTrace
from tether.evaluation.episodes import Episodes
from tether.evaluation.external.controller import ExternalController
from tether.evaluation.recorder import StepRecorder
from tether.evaluation.side_by_side import RecordingCopies
from tether.policy.controller import Controller

# In an environment that never ends, each episode is cut off this many steps after its reset.
DEFAULT_CUTOFF = 10_000
# The long trial episode is divided into this many equal blocks, whose means show whether its cost is steady.
_TRIAL_BLOCKS = 20
# The actions of this many of the latest steps are kept, to check how much of their range the policy uses.
_RECENT_STEPS = 2000
# Compiled episodes are drawn and played this many batches at a time.
_COMPILED_BATCHES = 8

AnyController = Controller | ExternalController | BatchController


class Stopped(Exception):
    """The user asked to stop in the middle of an evaluation."""


class OutOfSteps(Exception):
    """The episodes that were asked for did not fit in the steps that were allowed."""


class EpisodeCutoff(NamedTuple):
    """How far episodes are played in an environment that has no time limit.

    The first episode to reach `length` steps goes on alone, as a long trial, until it has had `trial_length` steps.
    If the trial ends, every episode is played to its end. If it does not, the environment is taken never to end, and
    each episode is cut off at `length`.
    """

    length: int = DEFAULT_CUTOFF
    trial_length: int = MAX_EPISODE_STEPS


@dataclass
class _LongTrial:
    """What the long trial episode has shown about one controller. See `EpisodeCutoff`."""

    was_played: bool = False
    episodes_end: bool = False
    block_means: np.ndarray | None = None  # set only if the trial did not end


class EpisodeRunner:
    """Plays episodes on one batch of parallel environments.

    Attributes:
        cutoff: How far episodes are played. With None, every episode is played to its end.
        steps: How many environment steps have been taken so far.
        recent_actions: For each of the latest steps, an array of actions for each leaf of the action space.
    """

    def __init__(self, batch: Batch, cutoff: EpisodeCutoff | None, compiled: CompiledEpisodes | None = None) -> None:
        """`compiled` plays the episodes of any policy that acts deterministically, unless they are recorded."""
        self.batch = batch
        self.compiled = compiled
        self.cutoff = cutoff
        self.num_envs = batch.num_envs
        self.steps = 0
        self.recent_actions: deque[list[np.ndarray]] = deque(maxlen=_RECENT_STEPS)
        self.long_trial = _LongTrial()
        self._networks = CompiledNetworks(batch)
        # This asks the simulator to fill in `uncounted`, which training does not need.
        batch.step_buffer.is_evaluating[0] = True

    @property
    def long_run_means(self) -> np.ndarray | None:
        """The mean reward and costs per step, as [block, column], of a long trial that did not end."""
        return self.long_trial.block_means

    @property
    def cutoff_length(self) -> float:
        """The number of steps at which an episode is cut off, given what the long trial has shown so far."""
        if self.cutoff is None:
            return math.inf
        return self.cutoff.trial_length if self.long_trial.episodes_end else self.cutoff.length

    @contextlib.contextmanager
    def for_another_controller(self) -> Iterator[None]:
        """Set aside the long trial and the recent actions, since another controller's episodes may end differently."""
        long_trial = self.long_trial
        recent_actions = self.recent_actions
        self.long_trial = _LongTrial()
        self.recent_actions = deque(maxlen=0)
        try:
            yield
        finally:
            self.long_trial = long_trial
            self.recent_actions = recent_actions

    def batch_controller(self, controller: AnyController) -> BatchController:
        if isinstance(controller, Controller):
            return self._networks.batch_controller(controller)
        if isinstance(controller, ExternalController):
            return ExternalBatchController(self.batch, controller)
        return controller

    def play(
        self,
        controller: AnyController,
        count: int,
        *,
        sample: bool,
        seed: int,
        stream: Stream,
        first_episode: int = 0,
        until: float = math.inf,
        allow_long_trial: bool = True,
        should_stop: Callable[[int], bool] = lambda steps: False,
        step_recorder: StepRecorder | None = None,
        repeats: int = 1,
        cases: Sequence[int] = (),
    ) -> Episodes:
        """Play consecutive episodes of a stream, and return them in the order of their numbers.

        An episode depends only on its number, so asking for more episodes plays the same ones first.

        Args:
            controller: What chooses the actions.
            count: How many episodes to play.
            sample: Whether the controller samples its actions, or acts deterministically.
            seed: With `stream`, this decides the seed of every episode.
            stream: What the episodes are for. Each purpose has its own seeds.
            first_episode: The number of the first episode.
            until: The value that `steps` may not pass.
            allow_long_trial: Whether an episode that reaches the cut-off length may go on as the long trial.
            should_stop: Is called with `steps` before each step.
            step_recorder: Is given every step.
            repeats: How many consecutive episodes have the same seed.
            cases: The seeds of chosen episodes, which are played in place of the stream's.

        Raises:
            OutOfSteps: The next step would take `steps` past `until`.
            Stopped: `should_stop` returned True.
        """
        request = _Request(
            first_episode=first_episode,
            num_episodes=count,
            sample=sample,
            seed=seed,
            stream=stream,
            until=until,
            allow_long_trial=allow_long_trial,
            should_stop=should_stop,
            step_recorder=step_recorder,
            repeats=repeats,
            cases=cases,
        )
        if self.compiles(controller, sample) and step_recorder is None and repeats == 1:
            return self._play_compiled(controller, request)
        suits_copies = not sample and not cases and step_recorder is None and count > 1 and self.num_envs > 1
        if isinstance(controller, ExternalController) and controller.spare and suits_copies:
            return self._play_side_by_side(controller, request)
        return _Playthrough(self, self.batch_controller(controller), request).run()

    def _play_side_by_side(self, controller: ExternalController, request: "_Request") -> Episodes:
        """Let copies play a round of episodes at a time. Once one has acted differently, the controller plays alone."""

        def play(batch_controller: BatchController, numbers: range) -> Episodes:
            part = request._replace(first_episode=numbers.start, num_episodes=len(numbers))
            return _Playthrough(self, batch_controller, part).run()

        copies = [copy.deepcopy(controller.spare or controller) for _ in range(self.num_envs)]
        remaining = range(request.first_episode, request.first_episode + request.num_episodes)
        parts = []
        while remaining and not controller.differed_from_copy:
            numbers = remaining[: self.num_envs]
            together = RecordingCopies(self.batch, copies)
            snapshots = controller.snapshots()
            try:
                episodes = play(together, numbers)
            except RunFailed:
                # The simulator may have failed because a copy did. The controller's own error then says more.
                together.count_confirmed_by(controller, together.episodes_with_failure())
                raise
            # An environment that writes to the controller has left the copies without that input.
            confirmed = together.count_confirmed_by(controller, numbers) if controller.snapshots() == snapshots else 0
            controller.differed_from_copy = confirmed < len(numbers)
            parts.append(episodes.take(np.arange(confirmed)))
            remaining = remaining[confirmed:]
        if remaining:
            parts.append(play(self.batch_controller(controller), remaining))
        return Episodes.concatenate(parts)

    def compiles(self, controller: AnyController, sample: bool) -> bool:
        return self.compiled is not None and isinstance(controller, Controller) and not sample

    def _play_compiled(self, controller: Any, request: "_Request") -> Episodes:
        compiled = self.compiled
        assert compiled
        stream_seed = derive_seed(request.seed, request.stream, 0)
        all_numbers = request.first_episode + np.arange(request.num_episodes)
        parts = []
        for start in range(0, len(all_numbers), _COMPILED_BATCHES * compiled.batch):
            if request.should_stop(self.steps):
                raise Stopped
            numbers = all_numbers[start : start + _COMPILED_BATCHES * compiled.batch]
            seeds = [
                request.cases[number] if request.cases else derive_seed(stream_seed, number)
                for number in numbers.tolist()
            ]
            played = compiled.play(controller, compiled.loop.draws(seeds))
            self.steps += int(played.lengths[~played.has_failed].sum())
            if self.steps > request.until:
                self.steps = int(request.until)
                raise OutOfSteps
            self.recent_actions.append([np.stack([played.action_range[:, 0].min(0), played.action_range[:, 1].max(0)])])
            parts.append(Episodes.of_played(played, numbers, self.num_envs).take(~played.has_failed))
            # Step by step, the solver tries harder. If it still fails, the error gives the name and the time.
            for number in numbers[played.has_failed].tolist():
                alone = request._replace(first_episode=number, num_episodes=1)
                parts.append(_Playthrough(self, self.batch_controller(controller), alone).run())
        episodes = Episodes.concatenate(parts)
        return episodes.take(episodes.numbers.argsort())


class _Request(NamedTuple):
    """The arguments of `EpisodeRunner.play`."""

    first_episode: int
    num_episodes: int
    sample: bool
    seed: int
    stream: Stream
    until: float
    allow_long_trial: bool
    should_stop: Callable[[int], bool]
    step_recorder: StepRecorder | None
    repeats: int
    cases: Sequence[int]


class _Playthrough:
    """The state and the steps of one call of `EpisodeRunner.play`.

    The environments take the episode numbers in turn: at turn t, environment i plays episode t * num_envs + i.
    Taking the first episodes to end instead would favour short ones.
    """

    def __init__(self, runner: EpisodeRunner, controller: BatchController, request: _Request) -> None:
        batch = runner.batch
        self._runner = runner
        self._batch = batch
        self._controller = controller
        self._request = request
        batch.step_buffer.cases = request.cases
        self._env_indices = np.arange(batch.num_envs)

        # Each environment plays from its entry in `_turns` up to, but not including, its entry in `_end_turns`.
        self._turns = self._first_turns_from(request.first_episode)
        self._end_turns = self._first_turns_from(request.first_episode + request.num_episodes)
        # Some simulators take a seed only when all their environments are reset, so they play one round at a time.
        # So do those that cannot hold an environment still while another one plays alone.
        if controller.plays_one_at_a_time:
            self._plays_in_rounds = not batch.simulator.replayable
        else:
            self._plays_in_rounds = not batch.simulator.seeds_every_episode

        # These describe the episode that is under way in each environment.
        self._trace = CostTrace.blank(batch.totals.shape)
        self._openings = [0] * batch.num_envs  # the hash of its first observation
        self._noise = [np.random.default_rng(0)] * batch.num_envs

        self._failures_counted = batch.step_buffer.failures.copy()
        self._finished: dict[int, Episodes] = {}  # by episode number

    def run(self) -> Episodes:
        while (self._turns < self._end_turns).any():
            playing = self._reset()
            # An environment whose episode is cut off waits for the others, and starts again at the next reset.
            while playing.any():
                self._batch.step_buffer.active[:] = (
                    self._earliest(playing) if self._controller.plays_one_at_a_time else playing
                )
                self._step()
                self._collect_finished(playing)
        return Episodes.concatenate(self._finished[number] for number in sorted(self._finished))

    def _first_turns_from(self, episode_number: int) -> np.ndarray:
        """For each environment, the first turn at which it plays that episode or a later one."""
        # Negating twice makes the division round up.
        return -((self._env_indices - episode_number) // self._batch.num_envs)

    def _episode_number(self, env_index: int) -> int:
        return int(self._turns[env_index]) * self._batch.num_envs + env_index

    def _earliest(self, candidates: np.ndarray) -> np.ndarray:
        """Narrow a mask of environments to the one whose episode has the lowest number."""
        earliest_index = np.where(candidates, self._turns, np.inf).argmin()
        return candidates & (self._env_indices == earliest_index)

    def _reset(self) -> np.ndarray:
        """Start new episodes, and return the mask of the environments that are to play them."""
        batch = self._batch
        seed = self._request.seed
        stream = self._request.stream
        playing = self._turns < self._end_turns
        if self._plays_in_rounds:
            turn = self._turns[playing].min()
            playing = (
                self._earliest(playing) if self._controller.plays_one_at_a_time else playing & (self._turns == turn)
            )
            # Reset once or twice, at random. The simulator has just reset itself, so always resetting once more would
            # make a simulator that takes its cases from a list play only every second case.
            num_resets = 1 + derive_seed(seed, turn, int(playing.argmax())) % 2
            for _ in range(num_resets):
                batch.reset(seed, stream, turn, shared=True, repeats=self._request.repeats)
        else:
            batch.reset(seed, stream, self._turns, playing, shared=True, repeats=self._request.repeats)

        self._controller.begin(np.s_[:])
        for env_index in range(batch.num_envs):
            self._begin_episode(env_index)
        return playing

    def _begin_episode(self, env_index: int) -> None:
        request = self._request
        self._trace.clear(env_index)
        observation_bytes = b"".join(part[env_index].tobytes() for part in self._batch.step_buffer.current.parts)
        self._openings[env_index] = zlib.crc32(observation_bytes)
        if request.sample:
            noise_seed = derive_seed(request.seed, request.stream, Stream.NOISE, self._episode_number(env_index))
            self._noise[env_index] = np.random.default_rng(noise_seed)

    def _step(self) -> None:
        runner = self._runner
        request = self._request
        batch = self._batch
        step_buffer = batch.step_buffer
        if request.should_stop(runner.steps):
            raise Stopped
        if runner.steps + batch.num_envs > request.until:
            raise OutOfSteps

        if request.step_recorder is not None:
            request.step_recorder.before_step(batch)
        actions = self._controller.act(self._noise if request.sample else None)
        batch.step(actions)
        if request.step_recorder is not None:
            request.step_recorder.after_step(batch)

        # A step is not `real` where the environment was skipped, or was only reset.
        runner.recent_actions.append([part[step_buffer.active & step_buffer.real] for part in actions])
        runner.steps += batch.real_steps
        self._controller.begin(batch.ended | ~step_buffer.real)
        if batch.simulator.costs.costs:
            self._trace.add_step(batch)
        if batch.real_steps < batch.num_envs:
            # An episode that was lost when its environment failed starts again.
            restarted = step_buffer.active & (step_buffer.episode_step == 0)
            for env_index in np.flatnonzero(restarted).tolist():
                self._begin_episode(env_index)

    def _collect_finished(self, playing: np.ndarray) -> None:
        """Store the episodes that have just ended or been cut off. Clear `playing` where an environment must wait."""
        batch = self._batch
        long_trial = self._runner.long_trial
        reached_cutoff = batch.step_buffer.episode_step >= self._runner.cutoff_length
        is_finished = (batch.ended | reached_cutoff) & batch.step_buffer.active
        finished = {env_index: self._snapshot(env_index) for env_index in np.flatnonzero(is_finished).tolist()}
        cut_indices = [env_index for env_index in finished if not batch.ended[env_index]]

        if cut_indices and self._request.allow_long_trial and not long_trial.was_played:
            trial_index = cut_indices[0]
            self._play_long_trial(trial_index)
            playing[:] = False
            if long_trial.episodes_end:
                # The other episodes that reached the cut-off length will be played again, to their ends.
                for env_index in cut_indices:
                    del finished[env_index]
                finished[trial_index] = self._snapshot(trial_index)

        for env_index, episode in finished.items():
            self._store(env_index, episode)
            self._turns[env_index] += 1
            has_episodes_left = self._turns[env_index] < self._end_turns[env_index]
            if not has_episodes_left or env_index in cut_indices or self._plays_in_rounds:
                playing[env_index] = False
            self._begin_episode(env_index)

        # If an episode has lasted the whole trial length without ending, go back to the shorter cut-off. No sum over an
        # episode can be evaluated now, so the remaining episodes need not be played so far.
        for env_index in cut_indices:
            if batch.step_buffer.episode_step[env_index] >= self._runner.cutoff_length and not batch.ended[env_index]:
                long_trial.episodes_end = False

    def _snapshot(self, env_index: int) -> Episodes:
        """One environment's episode as it stands. `_store` fills in its failures."""
        step_buffer = self._batch.step_buffer
        has_ended = self._batch.ended[env_index]
        return Episodes(
            totals=np.array([self._batch.totals[env_index]]),
            lengths=np.array([step_buffer.episode_step[env_index]]),
            cut=np.array([not has_ended]),
            uncounted=np.array([step_buffer.uncounted[env_index] * has_ended]),
            traces=np.array([[array[env_index] for array in self._trace]]),
            margins=np.array([step_buffer.margins[env_index]]),
            numbers=np.array([self._episode_number(env_index)]),
            env_indices=np.array([env_index]),
            turns=np.array([self._turns[env_index]]),
            first_observation_hashes=np.array([self._openings[env_index]]),
            failures=np.empty(0),
            interventions=np.array([self._batch.guard.counts[env_index] if self._batch.guard else 0]),
        )

    def _store(self, env_index: int, episode: Episodes) -> None:
        """Keep a finished episode, with every failure of its environment that no earlier episode has counted."""
        failures = self._batch.step_buffer.failures[env_index]
        new_failures = failures - self._failures_counted[env_index]
        self._failures_counted[env_index] = failures
        self._finished[self._episode_number(env_index)] = episode._replace(failures=np.array([new_failures]))

    def _play_long_trial(self, env_index: int) -> None:
        """Play one episode on alone, to find out whether episodes end. This leaves every environment inactive."""
        batch = self._batch
        step_buffer = batch.step_buffer
        cutoff = self._runner.cutoff
        assert cutoff
        step_buffer.active[:] = self._env_indices == env_index

        block_length = max(1, (cutoff.trial_length - cutoff.length) // _TRIAL_BLOCKS)
        block_end = cutoff.length + block_length
        totals_at_block_edges = [batch.totals[env_index].copy()]
        while not batch.ended[env_index] and step_buffer.episode_step[env_index] < cutoff.trial_length:
            self._step()
            if step_buffer.episode_step[env_index] == block_end:
                totals_at_block_edges.append(batch.totals[env_index].copy())
                block_end += block_length
        step_buffer.active[:] = False

        long_trial = self._runner.long_trial
        long_trial.was_played = True
        long_trial.episodes_end = bool(batch.ended[env_index])
        if not long_trial.episodes_end:
            long_trial.block_means = np.diff(totals_at_block_edges, axis=0) / block_length
