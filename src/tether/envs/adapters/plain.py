"""Adapts a plain Gymnasium environment, whose instances are stepped one by one, in this process and in workers."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from tether.envs.adapters.instance import Instance
from tether.envs.adapters.recovery import EpisodeLost
from tether.envs.adapters.serial import SerialSimulator
from tether.envs.batch import Batch
from tether.envs.calls import close, mask_method, require_distinct
from tether.envs.checks import constructor_draws, variation
from tether.envs.checks.coexistence import share_simulator
from tether.envs.checks.concerns import Concern, failed_check_reason
from tether.envs.checks.deadline import DeadlineExceeded, deadline
from tether.envs.checks.observations import observation_concerns
from tether.envs.checks.variation import CannotRemake, Variation
from tether.envs.environment import Environment
from tether.envs.guarding import GuardRule
from tether.envs.seeds import Stream, derive_seed
from tether.envs.step_buffer import Simulator
from tether.envs.workers.pool import WorkerPool, pack
from tether.envs.workers.worker import Job
from tether.envs.workers.worker_count import StepTime, Workload
from tether.errors import RunFailed, TetherError

# A slow simulator, which waits 5 ms a step. If workers would not speed up even that, the real one is not timed.
_SLOW_PACE = StepTime(0, 0.005)
# A further instance may wait for ever for a licence or a lock, so it has a deadline of at least this many seconds.
_MIN_DEADLINE_SECONDS = 5.0
# The deadline is also at least this many times as long as the first instance took to make.
_DEADLINE_MULTIPLE = 5
_SHARED_SIMULATOR = "its instances share one simulator, so that a step or a reset of one changes another"

# A function that runs a call and returns its result: `_run_with_deadline` or `_run_without_deadline`.
_CallRunner = Callable[[Callable[[], Any]], Any]


class PlainEnvironment(Environment):
    """The adapter for a single Gymnasium environment, of which it makes as many instances as a batch needs.

    `made` is the first instance, and is environment 0 of every batch. The instances that checks have finished with
    are called spares. Closing one instance may close something that all share, so spares stay open until the end,
    unless a new instance cannot be made while they exist. `playing` says whether a check may step the environment.
    """

    separate = True
    takes_workers = True
    shows_attributes = True
    _needs_process_per_instance = False
    _second_instance_failed = False

    def _inspect(self) -> None:
        env = self.made
        self._spares: list[Any] = []
        if not all(hasattr(env, name) for name in ("reset", "step", "observation_space", "action_space")):
            raise TetherError(
                f"{env!r:.60} is not an environment: it needs reset, step, observation_space and action_space. "
                "Give a Gymnasium id, file.py:Class, a class, a function that makes one, or an instance."
            )
        self.fixed_num_envs = 1 if self.source.is_instance else None
        # The final wrapper needs the spaces, and finding them takes a reset. A temporary wrapper records that reset.
        temporary = Instance(env)
        self.made = temporary
        self.spaces = self._spaces_on_reset(env.observation_space, env.action_space, mask_method(env) is not None)
        self.made = self._job(1).guarded(env)
        self.made.last_reset = temporary.last_reset

    def use_guard(self, guard: GuardRule) -> None:
        super().use_guard(guard)
        self.made.needs_guard = functools.partial(guard.acts_at_once, self.spaces)

    def resolve_num_envs(self, wanted: int | None, playing: bool = True) -> list[Concern]:
        """Try a second instance, and restrict the run if it cannot exist or shares a simulator with the first."""
        if self.fixed_num_envs or wanted == 1:
            self.fixed_num_envs = 1
            return []
        try:
            second, notes = self._make_second_instance(playing)
            try:
                require_distinct([self.made, second])
                with contextlib.suppress(EpisodeLost):
                    self._run_with_deadline(lambda: second.reset(seed=derive_seed(Stream.PROBE)))
                is_shared = playing and self._shares_simulator_with(second)
            finally:
                self._spares.append(second)
        except RunFailed as error:
            return [self._fall_back_to_one_instance(wanted, error)]
        if is_shared:
            return [self._keep_instances_apart(wanted)]
        return notes

    def _fall_back_to_one_instance(self, wanted: int | None, error: RunFailed) -> Concern:
        problem = f"a second instance of {self.name} cannot be made or reset while the first exists ({error})"
        if wanted:
            raise TetherError(f"{problem}. Use --envs 1.") from error
        self.fixed_num_envs = 1
        self._second_instance_failed = True
        return Concern("note", f"{problem}, so one is used. With --envs 1, no second instance is tried.")

    def _keep_instances_apart(self, wanted: int | None) -> Concern:
        self._needs_process_per_instance = True
        if wanted:
            outcome = "Each gets a process of its own."
        else:
            self.fixed_num_envs = 1
            outcome = "One is used; with --envs N, each gets its own process."
        return Concern("note", f"{self.name}: {_SHARED_SIMULATOR}. {outcome}")

    def _make_second_instance(self, playing: bool) -> tuple[Any, list[Concern]]:
        """Return a new instance, with a note if its constructor drew a random number: episodes may then share it."""
        make_env = functools.partial(self._make, self._run_with_deadline)
        if not (playing and self.costs):
            return make_env(), []
        generators = constructor_draws.existing_generators()
        construction = constructor_draws.record_draws(make_env, generators, seed=0)
        draws_at_random = construction.drew_unseeded
        if construction.advanced_states and not draws_at_random:
            # A constructor that seeds the generator itself draws the same numbers each time, so compare two calls.
            self._spares.append(construction.env)
            repeat = constructor_draws.record_draws(make_env, generators, seed=1)
            draws_at_random = constructor_draws.draws_differ(construction, repeat)
            construction = repeat
        if not draws_at_random:
            return construction.env, []
        message = (
            f"{self.name} draws a random number when it is made. If that outlasts a reset, as a parameter of the "
            f"plant does, no limit can be `met`. {variation.DRAW_IN_RESET_ADVICE}"
        )
        return construction.env, [Concern("note", message)]

    def _shares_simulator_with(self, other: Any) -> bool:
        step_buffer, cost_reader = self._step_buffer(2)
        pair = SerialSimulator([self.made, other], step_buffer, cost_reader, self.step_limit, borrowed=2)
        try:
            return share_simulator(Batch(pair, self.watchdog, guard=self.guard))
        except RunFailed as error:
            # If the run meets the same fault, it can say where. If it does not, its episodes are still unchecked.
            self.dependence_reason = failed_check_reason("whether instances share one simulator", error)
            return False

    @contextlib.contextmanager
    def another(self) -> Iterator[Any]:
        try:
            env = self._make(self._run_with_deadline)
        except RunFailed:
            # The simulator's licence may allow no more instances, so close the first and make one in its place.
            yield self._replace_first_instance(self._run_with_deadline)
            return
        try:
            yield env
        finally:
            self._spares.append(env)

    def compare_instances(self, count: int) -> Variation:
        """An empty `Variation()` means that nothing was shown, so a verdict covers only the instances that ran."""
        if self.source.is_instance or self._second_instance_failed or self._asked.render:
            return Variation()
        # Once one new instance has started in time, the others need no deadline.
        runners = itertools.chain([self._run_with_deadline], itertools.repeat(self._run_without_deadline))
        try:
            result = variation.survey(lambda: self._replace_first_instance(next(runners)), count, self.watchdog)
        except CannotRemake:
            if self.fixed_num_envs:
                return Variation()
            raise
        if result.reason_to_withhold and self.fixed_num_envs and not self._needs_process_per_instance:
            # No second instance has been tried yet. If there can be none, a verdict is about this one instance.
            try:
                self._spares.append(self._make(self._run_with_deadline))
            except RunFailed:
                return Variation()
        return result

    def _replace_first_instance(self, run: _CallRunner) -> Instance:
        """Close the environment inside `made`, and put a new one in its place."""
        old_env = self.made.unwrapped

        def make_env() -> Any:
            env = self.source.make()
            if getattr(env, "unwrapped", env) is old_env:
                raise RunFailed("the factory returns the same environment every time")
            return env

        try:
            run(lambda: self.made.replace(make_env))
        except RunFailed as error:
            raise CannotRemake(f"a new instance could not be made after one was closed: {error}") from error
        return self.made

    def _make(self, run_last_attempt: _CallRunner, render_mode: str | None = None) -> Any:
        """Make an instance. If that fails while there are spares, close them and try once more."""
        make_env = functools.partial(self._job(1).make, render_mode)
        if self._spares:
            with contextlib.suppress(RunFailed):
                return self._run_with_deadline(make_env)
            self._close_spares()
        return run_last_attempt(make_env)

    def _run_without_deadline(self, call: Callable[[], Any]) -> Any:
        return self.watchdog.run(call, lambda: "making an instance, of which there may be too many,")

    def _run_with_deadline(self, call: Callable[[], Any]) -> Any:
        """Raise `RunFailed`, with a message of one line, if the call fails or takes too long."""
        longest_call_seconds = max(self.watchdog.longest, self._asked.making_seconds)
        seconds = max(_MIN_DEADLINE_SECONDS, _DEADLINE_MULTIPLE * longest_call_seconds)
        try:
            with deadline(seconds):
                return self.watchdog.run(call, lambda: "starting another instance, which --envs 1 avoids,")
        except DeadlineExceeded:
            raise RunFailed(f"it had not returned after {seconds:.0f} s") from None
        except Exception as error:
            if isinstance(error, EpisodeLost) or type(error) is TetherError:
                raise
            first_line = str(error).partition("\n")[0]
            raise RunFailed(first_line) from error

    def _close_spares(self) -> None:
        while self._spares:
            close(self._spares.pop())

    def close(self) -> None:
        self._close_spares()
        if self.source.is_instance:
            # The user keeps this instance, and their next call is likely to be a reset.
            self.made.step_if_just_reset()
        super().close()

    def renew(self, render_mode: str | None = None) -> Any:
        self._close_spares()
        self.made = self._job(1).guarded(super().renew(render_mode), render_mode)
        return self.made

    def concerns(self, playing: bool = True) -> list[Concern]:
        found = super().concerns(playing)
        if playing:
            # The run will meet any fault itself, and a user's wrapper need not accept the calls of this check.
            with contextlib.suppress(Exception):
                found += observation_concerns(self.made, self.spaces, self.trial_batch)
        return found

    def open(
        self, num_envs: int, workers: int | None = 0, first_env_index: int = 0, load: Workload | None = None
    ) -> Batch:
        if self._needs_process_per_instance:
            workers = num_envs
            if num_envs > 1:
                self._require_independent_processes()
        return super().open(num_envs, workers, first_env_index, load)

    def _require_independent_processes(self) -> None:
        with contextlib.closing(super().open(2, workers=1)) as pair:
            if share_simulator(pair):
                raise TetherError(f"{self.name}: {_SHARED_SIMULATOR}, even from another process. Use --envs 1.")

    def _simulator(self, num_envs: int, workers: int) -> Simulator:
        job = self._job(num_envs)
        render_mode = "human" if self._asked.render else None
        if num_envs > 1:
            # Environment 0 must start as the others do, so the instance that the checks used becomes a spare.
            self._spares.append(self.made)
            self.made = None
            self.made = self._make(self._run_without_deadline, render_mode)
        elif render_mode:
            self.renew(render_mode)
        if workers:
            return WorkerPool(job, workers, self.made)
        others = [self._make(self._run_without_deadline) for _ in range(1, num_envs)]
        step_buffer, cost_reader = self._step_buffer(num_envs)
        return SerialSimulator([self.made, *others], step_buffer, cost_reader, self.step_limit)

    def trial_batch(self, env: Any = None) -> Batch:
        if env is None:
            env = self.made
        step_buffer, cost_reader = self._step_buffer(1)
        return Batch(SerialSimulator([env], step_buffer, cost_reader, self.step_limit), self.watchdog, guard=self.guard)

    def _fastest_workers(self, num_envs: int, load: Workload) -> int:
        """Time a few steps of the first instance, unless the run is too short for workers to matter."""
        if self._asked.replace_failed:
            load = load._replace(segment_length=1)
        if not load.best_workers(_SLOW_PACE, num_envs):
            return 0
        try:
            # This raises if the environment cannot be sent to a worker.
            pack(self._job(num_envs))
            with contextlib.closing(self.trial_batch()) as batch:
                return load.best_workers(StepTime.of(batch), num_envs)
        except TetherError:
            # The run itself will meet the same fault, and can say where.
            return 0

    def _job(self, num_envs: int) -> Job:
        guard = self.guard and self.guard._replace(make_fallback=None)
        return Job(
            self.source,
            self.spaces,
            self.costs,
            self.step_limit,
            num_envs,
            self._asked.replace_failed,
            guard,
            self.cases,
        )
