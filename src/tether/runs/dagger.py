"""Makes a run's first policy by imitation: of a controller with DAgger, or of a log with behaviour cloning.

In DAgger (Ross et al. 2011) the teacher labels every visited state with the action that it would take there, even
while the student is in control. The student therefore learns to recover from its own mistakes.
"""

import contextlib
import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from tether.envs.batch import Batch
from tether.envs.seeds import Stream, derive_seed
from tether.errors import TetherError
from tether.evaluation.batch_controllers import BatchController, Noise
from tether.evaluation.episode_runner import EpisodeRunner, OutOfSteps
from tether.evaluation.evaluation import Contender
from tether.evaluation.recorder import StepRecorder
from tether.evaluation.statefulness import has_state
from tether.policy.controller import Controller
from tether.rollout.record import take
from tether.rollout.recorded_steps import RecordedSteps, concatenate
from tether.spaces import Spaces
from tether.training.imitation import Examples, Imitator, explained_fraction
from tether.training.setup import Setup
from tether.training.warm_start import INITIAL_STD, Imitation, describe_paired_returns

# DAgger takes this share of a run's steps,
_STEP_SHARE = 0.1
# but no more than those of this many whole episodes, kept within this range.
_EPISODES = 100
_MIN_STEPS = 5000
_MAX_STEPS = 20_000
# The share of those steps in each round. The teacher controls the first round. The student controls the next two, with
# a little action noise. The last round tests the student, without noise.
_ROUND_SHARES = (0.4, 0.2, 0.2, 0.2)
# The observation normaliser is given the weight of this many times the run's steps, so that training hardly moves it.
# If it moved, the imitated policy would change with it.
_NORMALISER_WEIGHT = 10
# This share of a log, at its end, is held out to test the imitation,
_HELD_OUT_SHARE = 0.1
# but no more than this many steps.
_MAX_HELD_OUT_STEPS = 10_000
# A policy with memory must process a log one step at a time, so it learns from only this many of the newest steps.
_MAX_LOG_STEPS_WITH_MEMORY = 50_000


class SimulatedSteps(NamedTuple):
    """The steps that DAgger took on the simulator."""

    steps: RecordedSteps
    # True where an episode really ended. It is False where the end of a round broke an episode off.
    completes_episode: np.ndarray


class ImitationResult(NamedTuple):
    """The student (`controller`), with a report of how well it imitates."""

    controller: Controller
    imitation: Imitation
    simulated: SimulatedSteps | None = None


class _LabellingController:
    """A batch controller that records the teacher's action at every step. The student acts, once there is one."""

    plays_one_at_a_time = True

    def __init__(
        self, batch: Batch, teacher: BatchController, student: BatchController | None, demonstrations: list[Examples]
    ) -> None:
        self._batch = batch
        self._teacher = teacher
        self._student = student
        self._demonstrations = demonstrations
        self._unconfirmed: np.ndarray | None = None  # the environments whose last action a guard may have replaced

    def begin(self, env_indices: Any) -> None:
        if self._batch.guard and self._unconfirmed is not None:
            self._demonstrations[-1].applied_action[:] = self._batch.guard.applied[self._unconfirmed]
        self._unconfirmed = None
        self._teacher.begin(env_indices)
        if self._student:
            self._student.begin(env_indices)

    def act(self, noise: Noise) -> tuple[np.ndarray, ...]:
        teacher_action = self._teacher.act(None)
        applied_action = self._student.act(noise) if self._student else teacher_action
        step_buffer = self._batch.step_buffer
        actions = self._batch.spaces.actions
        active = np.flatnonzero(step_buffer.active)
        examples = Examples(
            observation=take(step_buffer.current, active),
            action=actions.encode(teacher_action)[active],
            applied_action=actions.encode(applied_action)[active],
            starts=self._batch.ended[active] | (step_buffer.episode_step[active] == 0),
        )
        self._demonstrations.append(examples)
        self._unconfirmed = active
        return applied_action


def imitate_controller(setup: Setup, teacher: Contender, untrained: Controller) -> ImitationResult:
    """Train a student to imitate `teacher` on the simulator, with DAgger."""
    environment = setup.environment
    options = setup.plan.options
    num_envs = environment.fixed_num_envs or 1
    round_ends = _round_ends(options.steps, num_envs, environment.time_limit)
    total_steps = round_ends[-1]
    if total_steps > options.steps:
        raise TetherError(f"imitating {teacher.name} takes at least {total_steps} steps. Set steps to more.")

    low_noise_actor = untrained.actor.with_std(INITIAL_STD, jnp.minimum)
    max_examples = round_ends[-2] // num_envs  # the last round is never fitted to
    imitator = Imitator(
        dataclasses.replace(untrained, actor=low_noise_actor), max_examples, _NORMALISER_WEIGHT * options.steps
    )
    demonstrations: list[Examples] = []
    recorder = training_recorder = StepRecorder()
    test_recorder = StepRecorder()
    # Where each round begins, in the demonstrations and in the recorder.
    first_examples = []
    first_steps = []
    with contextlib.closing(environment.open(num_envs)) as batch:
        stateful = has_state(teacher, batch)
        runner = EpisodeRunner(batch, None)  # no episode is cut off
        for round_index, round_end in enumerate(round_ends):
            first_examples.append(len(demonstrations))
            first_steps.append(len(recorder))
            if round_index > 0:
                imitator.fit(concatenate(demonstrations), derive_seed(options.seed, Stream.IMITATION, round_index))
            student = runner.batch_controller(imitator.controller) if imitator.controller else None
            labeller = _LabellingController(batch, runner.batch_controller(teacher.controller), student, demonstrations)
            # The last round has the seeds of the first, so that the student can be compared with the teacher.
            is_test = round_end == total_steps
            if is_test:
                recorder = test_recorder
            # A round ends when its steps run out, so the number of episodes is set beyond reach.
            with contextlib.suppress(OutOfSteps):
                runner.play(
                    labeller,
                    count=10**9,
                    seed=options.seed,
                    stream=Stream.IMITATION,
                    step_recorder=recorder,
                    sample=not is_test,
                    first_episode=0 if is_test else round_index * _MAX_STEPS,
                    until=round_end + num_envs - 1,
                )
    assert imitator.controller

    recorders = (training_recorder, test_recorder)
    steps = concatenate([recorder.steps() for recorder in recorders])
    test_examples = concatenate(demonstrations[first_examples[-1] :])
    explained_share = explained_fraction(imitator.controller, test_examples)
    message = f"imitated {teacher.name} in {runner.steps:,} steps. When it is in control, the imitation "
    message += _describe_fit(environment.spaces, explained_share)
    taught = _returns_of(take(steps, np.s_[: first_steps[1]]))
    copied = _returns_of(test_recorder.steps())[: len(taught)]
    if len(copied):
        message += f"; {describe_paired_returns(copied, taught[: len(copied)], teacher.name)}"
    imitation = Imitation(
        teacher=teacher.name,
        steps=runner.steps,
        explained=explained_share,
        stateful=stateful,
        message=f"{message}.",
    )
    completes_episode = steps.terminated | concatenate(
        [recorder.steps(closed=False).truncated for recorder in recorders]
    )
    simulated = SimulatedSteps(steps=steps, completes_episode=completes_episode)
    return ImitationResult(controller=imitator.controller, imitation=imitation, simulated=simulated)


def _round_ends(run_steps: int, num_envs: int, episode_length: int | None) -> list[int]:
    """Return the step count at the end of each round. Every environment takes at least one step in each round."""
    enough = np.clip(_EPISODES * (episode_length or _MAX_STEPS), _MIN_STEPS, _MAX_STEPS)
    budget = min(int(_STEP_SHARE * run_steps), int(enough))
    round_lengths = [num_envs * max(1, int(share * budget) // num_envs) for share in _ROUND_SHARES]
    return np.cumsum(round_lengths).tolist()


def imitate_log(setup: Setup, steps: RecordedSteps, untrained: Controller) -> ImitationResult:
    """Fit a student to the logged actions. It is first tested on held-out steps, and then fitted to those too."""
    plan = setup.plan
    spaces = setup.problem.spaces
    action = spaces.actions.encode(steps.action)
    examples = Examples(observation=steps.observation, action=action, applied_action=action, starts=steps.starts)
    if plan.network.memory:
        examples = take(examples, np.s_[-_MAX_LOG_STEPS_WITH_MEMORY:])
    num_examples = len(examples.action)
    num_held_out = min(int(_HELD_OUT_SHARE * num_examples), _MAX_HELD_OUT_STEPS)
    # A log that is too short to hold any steps out is tested on the steps that it was fitted to.
    num_tested = num_held_out or num_examples

    seed = derive_seed(plan.options.seed, Stream.IMITATION)
    imitator = Imitator(untrained, num_examples, _NORMALISER_WEIGHT * plan.options.steps)
    trial_student = imitator.fit(take(examples, np.s_[: num_examples - num_held_out]), seed)
    explained_share = explained_fraction(trial_student, take(examples, np.s_[num_examples - num_tested :]))
    student = imitator.fit(examples, seed + 1)

    unseen = "before it had seen them, " if num_held_out else ""
    message = (
        f"imitated {num_examples:,} logged steps. On the last {num_tested:,}, {unseen}the imitation "
        f"{_describe_fit(spaces, explained_share)}."
    )
    imitation = Imitation(teacher="the logs", steps=0, explained=explained_share, stateful=False, message=message)
    return ImitationResult(controller=student, imitation=imitation)


def _describe_fit(spaces: Spaces, explained_share: float) -> str:
    if spaces.actions.continuous:
        return f"explains {explained_share:.1%} of the variance in the actions"
    return f"makes the same choice on {explained_share:.1%} of the steps"


def _returns_of(steps: RecordedSteps) -> np.ndarray:
    """The returns of one round's episodes, without the last, which the end of the round broke off."""
    rewards = steps.rewards_and_costs[:, 0]  # the costs are in the later columns
    return np.add.reduceat(rewards, np.flatnonzero(steps.starts))[:-1] if len(rewards) else rewards
