"""Adapts a plain Gymnasium environment, whose copies are stepped one by one, here and in workers."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from tether.envs.adapters.instance import Instance
from tether.envs.adapters.recovery import Lost
from tether.envs.adapters.serial import SerialSimulator
from tether.envs.batch import Batch
from tether.envs.calls import close, mask_method, require_distinct
from tether.envs.checks import concerns, constructor_draws, variation
from tether.envs.checks.coexistence import Overdue, deadline, tramples
from tether.envs.checks.concerns import Concern
from tether.envs.checks.variation import CannotRemake, Variation
from tether.envs.environment import Environment
from tether.envs.seeds import Stream, derive
from tether.envs.step_buffer import Simulator
from tether.envs.workers.pool import WorkerPool, pack
from tether.envs.workers.worker import Job
from tether.envs.workers.worker_count import Pace, Workload
from tether.errors import RunFailed, TetherError

_SLOW = Pace(0, 0.005)
# A second copy is waited for this long, and for this many times as long as the first took to make.
_SECOND_COPY_SECONDS, _SECOND_COPY_MULTIPLE = 5.0, 5
_SHARED = "its copies share one simulator, so that a step or a reset of one changes another"


class PlainEnvironment(Environment):
    """`made` is copy 0 of every batch. Closing a copy may close what all share, so spare ones stay open until the end,
    unless their places are needed.
    """

    separate = takes_workers = shows_attributes = True
    _one_to_a_process = _second_refused = False

    def _inspect(self) -> None:
        made, self._spares = self.made, list[Any]()
        if not all(hasattr(made, name) for name in ("reset", "step", "observation_space", "action_space")):
            raise TetherError(
                f"{made!r:.60} is not an environment: it needs reset, step, observation_space and action_space. "
                "Give a Gymnasium id, file.py:Class, a class, a function that makes one, or an instance."
            )
        self.fixed_num_envs = 1 if self.source.is_instance else None
        first = Instance(made)
        self.made = first
        self.spaces = self._spaces_on_reset(made.observation_space, made.action_space, mask_method(made) is not None)
        self.made = self._job(1).guarded(made)
        self.made.start = first.start

    def settle_num_envs(self, wanted: int | None, playing: bool = True) -> list[Concern]:
        if self.fixed_num_envs or wanted == 1:
            self.fixed_num_envs = 1
            return []
        try:
            other, notes = self._second_copy(playing)
            try:
                require_distinct([self.made, other])
                with contextlib.suppress(Lost):
                    self._within_reason(lambda: other.reset(seed=derive(Stream.PROBE)))
                if not (playing and self._trample(other)):
                    return notes
            finally:
                self._spares.append(other)
        except RunFailed as error:
            why = f"a second copy of {self.name} cannot be made or reset while the first exists ({error})"
            if wanted:
                raise TetherError(f"{why}. Use --envs 1.") from error
            self.fixed_num_envs = 1
            self._second_refused = True
            return [Concern("note", f"{why}, so one is used. --envs 1 does that without trying.")]
        self._one_to_a_process, self.fixed_num_envs = True, None if wanted else 1
        cure = "Each gets a process of its own." if wanted else "One is used; with --envs N, each gets its own process."
        return [Concern("note", f"{self.name}: {_SHARED}. {cure}")]

    def _second_copy(self, playing: bool) -> tuple[Any, list[Concern]]:
        """Also says, before any training, if making it drew a random number that may rule out a verdict."""
        make = functools.partial(self._make, self._within_reason)
        if not (playing and self.costs):
            return make(), []
        generators = constructor_draws.existing_generators()
        made = constructor_draws.watched(make, generators, seed=0)
        drew = made.unseeded
        if made.used and not drew:
            # A constructor that seeds the generator itself draws the same numbers each time.
            self._spares.append(made.env)
            again = constructor_draws.watched(make, generators, seed=1)
            drew = constructor_draws.draws_differ(made, again)
            made = again
        words = (
            f"{self.name} draws a random number when it is made. If that outlasts a reset, as a parameter of the "
            f"plant does, no limit can be `met`. {variation.CURE}"
        )
        return made.env, [Concern("note", words)] if drew else []

    def _trample(self, other: Any) -> bool:
        pair = SerialSimulator([self.made, other], *self._step_buffer(2), self.cap, borrowed=2)
        try:
            return tramples(Batch(pair, self.watchdog))
        except RunFailed as error:
            # If the run meets the same fault, it can say where. If it does not, its episodes are still unchecked.
            self.entangled = concerns.failed_check("whether copies share one simulator", error)
            return False

    @contextlib.contextmanager
    def another(self) -> Iterator[Any]:
        try:
            env = self._make(self._within_reason)
        except RunFailed:
            # Every licence seat may be taken, so it takes that of copy 0.
            yield self._remade(self._within_reason)
            return
        try:
            yield env
        finally:
            self._spares.append(env)

    def compare_instances(self, count: int) -> Variation:
        if self.source.is_instance or self._second_refused or self._asked.render:
            return Variation()
        # Once one new instance has started in time, the others need no deadline.
        waits = itertools.chain([self._within_reason], itertools.repeat(self._patiently))
        try:
            found = variation.survey(lambda: self._remade(next(waits)), count, self.watchdog)
        except CannotRemake:
            if self.fixed_num_envs:
                return Variation()
            raise
        if found.doubt and self.fixed_num_envs and not self._one_to_a_process:
            # No second copy was tried until now. If there can be none, a verdict is about this one instance.
            try:
                self._spares.append(self._make(self._within_reason))
            except RunFailed:
                return Variation()
        return found

    def _remade(self, wait: Callable[[Callable[[], Any]], Any]) -> Instance:
        """Closes copy 0, and puts a new instance in its place."""
        old = self.made.unwrapped

        def make() -> Any:
            env = self.source.make()
            if getattr(env, "unwrapped", env) is old:
                raise RunFailed("the factory returns the same environment every time")
            return env

        try:
            wait(lambda: self.made.replace(make))
        except RunFailed as error:
            raise CannotRemake(f"a new instance could not be made after one was closed: {error}") from error
        return self.made

    def _make(self, last_try: Callable[[Callable[[], Any]], Any], render_mode: str | None = None) -> Any:
        make = functools.partial(self._job(1).make, render_mode)
        if self._spares:
            with contextlib.suppress(RunFailed):
                return self._within_reason(make)
            self._close_spares()
        return last_try(make)

    def _patiently(self, make: Callable[[], Any]) -> Any:
        return self.watchdog.run(make, lambda: "making a copy, of which there may be too many,")

    def _within_reason(self, call: Callable[[], Any]) -> Any:
        seconds = max(
            _SECOND_COPY_SECONDS, _SECOND_COPY_MULTIPLE * max(self.watchdog.longest, self._asked.making_seconds)
        )
        try:
            with deadline(seconds):
                return self.watchdog.run(call, lambda: "starting another copy, which --envs 1 avoids,")
        except Overdue:
            raise RunFailed(f"it had not returned after {seconds:.0f} s") from None
        except Exception as error:
            if isinstance(error, Lost) or type(error) is TetherError:
                raise
            raise RunFailed(str(error).partition("\n")[0]) from error

    def _close_spares(self) -> None:
        while self._spares:
            close(self._spares.pop())

    def close(self) -> None:
        self._close_spares()
        if self.source.is_instance:
            # Its owner's next call is likely to be a reset.
            self.made.step_if_just_reset()
        super().close()

    def renew(self, render_mode: str | None = None) -> Any:
        self._close_spares()
        self.made = self._job(1).guarded(super().renew(render_mode), render_mode)
        return self.made

    def concerns(self, playing: bool = True) -> list[Concern]:
        found = super().concerns(playing)
        with contextlib.suppress(Exception):
            # The run will meet any fault itself, and a user's wrapper need not take these calls.
            found += concerns.of_observations(self.made, self.spaces, self.trial_batch) if playing else ()
        return found

    def open(
        self, num_envs: int, workers: int | None = 0, first_env_index: int = 0, load: Workload | None = None
    ) -> Batch:
        if self._one_to_a_process and num_envs > 1:
            with contextlib.closing(super().open(2, 1)) as pair:
                if tramples(pair):
                    raise TetherError(f"{self.name}: {_SHARED}, even from another process. Use --envs 1.")
        return super().open(num_envs, num_envs if self._one_to_a_process else workers, first_env_index, load)

    def _simulator(self, num_envs: int, workers: int) -> Simulator:
        job = self._job(num_envs)
        # Where there may be others, copy 0 starts as they do, untouched by any probe.
        mode = "human" if self._asked.render else None
        if num_envs > 1:
            self._spares.append(self.made)
            self.made = None
            self.made = self._make(self._patiently, mode)
        elif mode:
            self.renew(mode)
        if workers:
            return WorkerPool(job, workers, self.made)
        others = [self._make(self._patiently) for _ in range(1, num_envs)]
        return SerialSimulator([self.made, *others], *self._step_buffer(num_envs), self.cap)

    def trial_batch(self, env: Any = None) -> Batch:
        return Batch(
            SerialSimulator([self.made if env is None else env], *self._step_buffer(1), self.cap), self.watchdog
        )

    def _fastest_workers(self, num_envs: int, load: Workload) -> int:
        """Times a few steps of the spare copy, unless the run is too short for workers to matter."""
        load = load._replace(stretch=1) if self._asked.replace_failed else load
        if not load.best_workers(_SLOW, num_envs):
            return 0
        try:
            pack(self._job(num_envs))
            with contextlib.closing(self.trial_batch()) as batch:
                return load.best_workers(Pace.of(batch), num_envs)
        except TetherError:
            # The run itself will meet the same fault, and can say where.
            return 0

    def _job(self, num_envs: int) -> Job:
        return Job(self.source, self.spaces, self.costs, self.cap, num_envs, self._asked.replace_failed)
