"""Makes a run's first policy by imitation: of a controller on the simulator, or of the actions in a log."""

import contextlib
import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from tether.envs.batch import Batch
from tether.envs.seeds import Stream, derive
from tether.errors import TetherError
from tether.evaluation.batch_controllers import BatchController, ExternalBatchController, Noise
from tether.evaluation.episodes import EpisodeRunner, OutOfSteps
from tether.evaluation.evaluation import Contender
from tether.evaluation.external.controller import ExternalController, Inputs
from tether.evaluation.recorder import StepRecorder
from tether.policy.controller import Controller
from tether.rollout.record import take
from tether.rollout.recorded_steps import RecordedSteps, concatenate
from tether.spaces import Spaces
from tether.training.imitation import Examples, Imitator, explained
from tether.training.setup import Setup
from tether.training.warm_start import INITIAL_STD, Imitation

# Imitation takes this share of a run's steps, up to so many.
_SHARE, _MOST_STEPS = 0.1, 20_000
# How those are divided: the teacher drives, then the pupil twice with a little noise, and then the pupil is tested.
_ROUNDS = 0.4, 0.2, 0.2, 0.2
# So many observations are shown to the teacher out of their place. It has state if that moves its action this much,
# as a share of the action's spread.
_PROBES, _MOVED = 50, 0.005
# The normaliser counts for this many times the run's steps. If it moved, the imitation would change with it.
_NORMALISER_WEIGHT = 10
# A log's last steps are kept for the test.
_TESTED_SHARE, _MOST_TESTED = 0.1, 10_000
# Memory is worked out step by step, so only this many of a log's steps train it.
_MOST_REMEMBERED = 50_000


class ImitationResult(NamedTuple):
    """`played` has the steps that it took on the simulator, if any."""

    controller: Controller
    imitation: Imitation
    played: RecordedSteps | None
    whole: np.ndarray | None = None  # marks those that truly ended an episode


class _Probes:
    """What the teacher was given at the first step, and at a random sample of the others, by their row."""

    def __init__(self, step_count: int) -> None:
        drawn = np.random.default_rng(0).integers(step_count, size=_PROBES)
        self.rows = {0, *drawn.tolist()}
        self.inputs: dict[int, Inputs] = {}


class _Lesson:
    """The teacher says what it would do at each step, also where the pupil drives (DAgger, Ross et al. 2011)."""

    alone = True

    def __init__(
        self, batch: Batch, teacher: BatchController, pupil: BatchController | None, rows: list, probes: _Probes
    ) -> None:
        self._batch = batch
        self._teacher = teacher
        self._pupil = pupil
        self._rows = rows
        self._probes = probes

    def begin(self, num_envs: Any) -> None:
        for batch_controller in filter(None, (self._teacher, self._pupil)):
            batch_controller.begin(num_envs)

    def act(self, noise: Noise) -> tuple[np.ndarray, ...]:
        batch, advice = self._batch, self._teacher.act(None)
        playing = np.flatnonzero(batch.step_buffer.active)
        starts = batch.ended[playing] | (batch.step_buffer.episode_step[playing] == 0)
        if isinstance(self._teacher, ExternalBatchController) and len(self._rows) in self._probes.rows:
            self._probes.inputs[len(self._rows)] = self._teacher.inputs.copied()
        self._rows.append(
            Examples(take(batch.step_buffer.current, playing), batch.spaces.actions.encode(advice)[playing], starts)
        )
        return self._pupil.act(noise) if self._pupil else advice


def _quiet(fresh: Controller) -> Controller:
    return dataclasses.replace(fresh, actor=fresh.actor.with_std(INITIAL_STD, jnp.minimum))


def from_controller(setup: Setup, teacher: Contender, fresh: Controller) -> ImitationResult:
    (plan, environment, *_), rows, step_recorder = setup, list[Examples](), StepRecorder()
    seed, num_envs = plan.options.seed, environment.fixed_num_envs or 1
    budget = min(int(_SHARE * plan.options.steps), _MOST_STEPS)
    ends = np.cumsum([num_envs * max(1, int(share * budget) // num_envs) for share in _ROUNDS]).tolist()
    if ends[-1] > plan.options.steps:
        raise TetherError(f"imitating {teacher.name} takes at least {ends[-1]} steps. Set steps to more.")
    imitator, marks = (
        Imitator(_quiet(fresh), ends[-2] // num_envs, _NORMALISER_WEIGHT * plan.options.steps),
        list[tuple[int, int]](),
    )
    probes = _Probes(ends[-1] // num_envs)
    with contextlib.closing(environment.open(num_envs)) as batch:
        runner = EpisodeRunner(batch, None)
        play = functools.partial(
            runner.play, count=10**9, seed=seed, stream=Stream.IMITATION, step_recorder=step_recorder
        )
        for number, until in enumerate(ends):
            if number:
                imitator.fit(concatenate(rows), derive(seed, Stream.IMITATION, number))
            pupil = runner.batch_controller(imitator.controller) if imitator.controller else None
            with contextlib.suppress(OutOfSteps):
                lesson = _Lesson(batch, runner.batch_controller(teacher.controller), pupil, rows, probes)
                play(lesson, sample=until < ends[-1], first_episode=number * _MOST_STEPS, until=until + num_envs - 1)
            marks.append((len(rows), len(step_recorder)))
    assert imitator.controller
    played, (last_row, last_step) = step_recorder.steps(), marks[-2]
    share = explained(imitator.controller, concatenate(rows[last_row:]))
    own, teachers = _returns(take(played, np.s_[last_step:])), _returns(take(played, np.s_[: marks[0][1]]))
    words = f"imitated {teacher.name} in {runner.steps:,} steps. Where it drives itself, the imitation "
    words += _quality(environment.spaces, share) + f"; it earned {own}, and {teacher.name} {teachers}." * bool(
        own and teachers
    )
    stateful = _has_state(teacher, environment.spaces, concatenate(rows), probes)
    imitation = Imitation(teacher.name, runner.steps, share, stateful, words.removesuffix(".") + ".")
    return ImitationResult(
        imitator.controller, imitation, played, played.terminated | step_recorder.steps(closed=False).truncated
    )


def from_log(setup: Setup, steps: RecordedSteps, fresh: Controller) -> ImitationResult:
    plan, spaces = setup.plan, setup.problem.spaces
    examples = Examples(steps.observation, spaces.actions.encode(steps.action), steps.starts)
    examples = take(examples, np.s_[-_MOST_REMEMBERED:]) if plan.network.memory else examples
    count, seed = len(examples.action), derive(plan.options.seed, Stream.IMITATION)
    kept, imitator = (
        count - min(int(_TESTED_SHARE * count), _MOST_TESTED),
        Imitator(fresh, count, _NORMALISER_WEIGHT * plan.options.steps),
    )
    first = imitator.fit(take(examples, np.s_[:kept]), seed)
    share = explained(first, take(examples, np.s_[kept % count :]))
    words = f"imitated {count:,} logged steps. On the last {count - kept % count:,}, "
    words += f"{'before it had seen them, ' * (kept < count)}the imitation {_quality(spaces, share)}."
    return ImitationResult(imitator.fit(examples, seed + 1), Imitation("the logs", 0, share, False, words), None)


def _quality(spaces: Spaces, share: float) -> str:
    if spaces.actions.continuous:
        return f"explains {share:.1%} of the variance in the actions"
    return f"makes the same choice on {share:.1%} of the steps"


def _returns(steps: RecordedSteps) -> str:
    """Of the episodes before the last, which was broken off."""
    returns = (
        np.add.reduceat(steps.rewards_and_costs[:, 0], np.flatnonzero(steps.starts))[:-1]
        if len(steps.rewards_and_costs)
        else ()
    )
    return f"{np.mean(returns):.4g} over {len(returns):,} episode{'s' * (len(returns) > 1)}" if len(returns) else ""


def _has_state(teacher: Contender, spaces: Spaces, examples: Examples, probes: _Probes) -> bool:
    """Asked twice with no history, its answers differ from what it did by more than from each other."""
    external = teacher.controller
    if not isinstance(external, ExternalController):
        return bool(external.initial_memory().size)

    def afresh(row: int) -> np.ndarray:
        # The info of a reset may differ from that of a step, so each episode begins with one.
        steps = [probes.inputs[row]] if examples.starts[row] else [probes.inputs[0], probes.inputs[row]]
        return spaces.actions.encode(external.replay(spaces, steps)[-1])

    rows = list(probes.inputs)
    first, second = np.swapaxes([(afresh(row), afresh(row)) for row in rows], 0, 1)
    history, chance = (np.sqrt(((first - other) ** 2).mean(0)) for other in (examples.action[rows], second))
    return bool((history > 2 * chance + _MOVED * examples.action.std(0) + 1e-6).any())
