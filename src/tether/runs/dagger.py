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
from tether.evaluation.batch_controllers import BatchController, ExternalBatchController, Noise
from tether.evaluation.episodes import EpisodeRunner, OutOfSteps
from tether.evaluation.evaluation import Contender
from tether.evaluation.external.controller import ExternalController, Inputs
from tether.evaluation.recorder import StepRecorder
from tether.policy.controller import Controller
from tether.rollout.record import take
from tether.rollout.recorded_steps import RecordedSteps, concatenate
from tether.spaces import Spaces
from tether.training.imitation import Examples, Imitator, explained_fraction
from tether.training.setup import Setup
from tether.training.warm_start import INITIAL_STD, Imitation

# DAgger takes this share of a run's steps,
_STEP_SHARE = 0.1
# but no more than this many.
_MAX_STEPS = 20_000
# The share of those steps in each round. The teacher controls the first round. The student controls the next two, with
# a little action noise. The last round tests the student, without noise.
_ROUND_SHARES = (0.4, 0.2, 0.2, 0.2)
# To find out whether the teacher has internal state, this many inputs are shown to it again without their history.
_NUM_PROBES = 50
# The teacher has state if that changes its action by more than this share of the actions' standard deviation.
_STATE_THRESHOLD = 0.005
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


class _Demonstrations:
    """The teacher's labelled examples so far, in a list with one entry for each step of the parallel environments.

    `probes` keeps the teacher's complete inputs at the first step and at a random sample of the others, by step.
    """

    def __init__(self, expected_steps: int) -> None:
        self.examples: list[Examples] = []
        self.probes: dict[int, Inputs] = {}
        sampled_steps = np.random.default_rng(0).integers(expected_steps, size=_NUM_PROBES)
        self.steps_to_probe = {0, *sampled_steps.tolist()}


class _LabellingController:
    """A batch controller that records the teacher's action at every step. The student acts, once there is one."""

    plays_one_at_a_time = True

    def __init__(
        self, batch: Batch, teacher: BatchController, student: BatchController | None, demonstrations: _Demonstrations
    ) -> None:
        self._batch = batch
        self._teacher = teacher
        self._student = student
        self._demonstrations = demonstrations

    def begin(self, env_indices: Any) -> None:
        self._teacher.begin(env_indices)
        if self._student:
            self._student.begin(env_indices)

    def act(self, noise: Noise) -> tuple[np.ndarray, ...]:
        teacher_action = self._teacher.act(None)
        self._record(teacher_action)
        return self._student.act(noise) if self._student else teacher_action

    def _record(self, teacher_action: tuple[np.ndarray, ...]) -> None:
        demonstrations = self._demonstrations
        step = len(demonstrations.examples)
        if isinstance(self._teacher, ExternalBatchController) and step in demonstrations.steps_to_probe:
            demonstrations.probes[step] = self._teacher.inputs.copied()

        step_buffer = self._batch.step_buffer
        active = np.flatnonzero(step_buffer.active)
        examples = Examples(
            observation=take(step_buffer.current, active),
            action=self._batch.spaces.actions.encode(teacher_action)[active],
            starts=self._batch.ended[active] | (step_buffer.episode_step[active] == 0),
        )
        demonstrations.examples.append(examples)


def imitate_controller(setup: Setup, teacher: Contender, untrained: Controller) -> ImitationResult:
    """Train a student to imitate `teacher` on the simulator, with DAgger."""
    environment = setup.environment
    options = setup.plan.options
    num_envs = environment.fixed_num_envs or 1
    round_ends = _round_ends(options.steps, num_envs)
    total_steps = round_ends[-1]
    if total_steps > options.steps:
        raise TetherError(f"imitating {teacher.name} takes at least {total_steps} steps. Set steps to more.")

    low_noise_actor = untrained.actor.with_std(INITIAL_STD, jnp.minimum)
    max_examples = round_ends[-2] // num_envs  # the last round is never fitted to
    imitator = Imitator(
        dataclasses.replace(untrained, actor=low_noise_actor), max_examples, _NORMALISER_WEIGHT * options.steps
    )
    demonstrations = _Demonstrations(total_steps // num_envs)
    recorder = StepRecorder()
    # Where each round begins, in the demonstrations and in the recorder.
    first_examples = []
    first_steps = []
    with contextlib.closing(environment.open(num_envs)) as batch:
        runner = EpisodeRunner(batch, None)  # no episode is cut off
        for round_index, round_end in enumerate(round_ends):
            first_examples.append(len(demonstrations.examples))
            first_steps.append(len(recorder))
            if round_index > 0:
                imitator.fit(
                    concatenate(demonstrations.examples), derive_seed(options.seed, Stream.IMITATION, round_index)
                )
            student = runner.batch_controller(imitator.controller) if imitator.controller else None
            labeller = _LabellingController(batch, runner.batch_controller(teacher.controller), student, demonstrations)
            # A round ends when its steps run out, so the number of episodes is set beyond reach.
            with contextlib.suppress(OutOfSteps):
                runner.play(
                    labeller,
                    count=10**9,
                    seed=options.seed,
                    stream=Stream.IMITATION,
                    step_recorder=recorder,
                    sample=round_end < total_steps,
                    first_episode=round_index * _MAX_STEPS,
                    until=round_end + num_envs - 1,
                )
    assert imitator.controller

    steps = recorder.steps()
    test_examples = concatenate(demonstrations.examples[first_examples[-1] :])
    explained_share = explained_fraction(imitator.controller, test_examples)
    message = f"imitated {teacher.name} in {runner.steps:,} steps. When it is in control, the imitation "
    message += _describe_fit(environment.spaces, explained_share)
    teacher_return = _describe_return(take(steps, np.s_[: first_steps[1]]))
    student_return = _describe_return(take(steps, np.s_[first_steps[-1] :]))
    if student_return and teacher_return:
        message += f"; its return was {student_return}, and that of {teacher.name} was {teacher_return}"
    imitation = Imitation(
        teacher=teacher.name,
        steps=runner.steps,
        explained=explained_share,
        stateful=_has_state(teacher, environment.spaces, demonstrations),
        message=f"{message}.",
    )
    completes_episode = steps.terminated | recorder.steps(closed=False).truncated
    simulated = SimulatedSteps(steps=steps, completes_episode=completes_episode)
    return ImitationResult(controller=imitator.controller, imitation=imitation, simulated=simulated)


def _round_ends(run_steps: int, num_envs: int) -> list[int]:
    """Return the step count at the end of each round. Every environment takes at least one step in each round."""
    budget = min(int(_STEP_SHARE * run_steps), _MAX_STEPS)
    round_lengths = [num_envs * max(1, int(share * budget) // num_envs) for share in _ROUND_SHARES]
    return np.cumsum(round_lengths).tolist()


def imitate_log(setup: Setup, steps: RecordedSteps, untrained: Controller) -> ImitationResult:
    """Fit a student to the logged actions. It is first tested on held-out steps, and then fitted to those too."""
    plan = setup.plan
    spaces = setup.problem.spaces
    examples = Examples(observation=steps.observation, action=spaces.actions.encode(steps.action), starts=steps.starts)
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


def _describe_return(steps: RecordedSteps) -> str | None:
    """Describe the mean return of one round, or return None if it completed no episode."""
    rewards = steps.rewards_and_costs[:, 0]  # the costs are in the later columns
    if len(rewards) == 0:
        return None
    # The last episode is left out, because the end of the round broke it off.
    returns = np.add.reduceat(rewards, np.flatnonzero(steps.starts))[:-1]
    if len(returns) == 0:
        return None
    episodes = "1 episode" if len(returns) == 1 else f"{len(returns):,} episodes"
    return f"{np.mean(returns):.4g} over {episodes}"


def _has_state(teacher: Contender, spaces: Spaces, demonstrations: _Demonstrations) -> bool:
    """Return whether the teacher's action depends on earlier steps of the episode, as that of a PI controller does.

    Each probe (the saved inputs of one step) is shown to the teacher twice more, without its history. The difference
    between those actions measures its randomness. It has state if its original action differs by over twice that.
    """
    controller = teacher.controller
    if not isinstance(controller, ExternalController):
        return bool(controller.initial_memory().size)
    examples = concatenate(demonstrations.examples)
    probes = demonstrations.probes

    def action_without_history(step: int) -> np.ndarray:
        # The info of a reset may differ from that of a step, so each replay begins with the inputs from a reset.
        inputs = [probes[step]] if examples.starts[step] else [probes[0], probes[step]]
        return spaces.actions.encode(controller.replay(spaces, inputs)[-1])

    first_actions = []
    second_actions = []
    for step in probes:
        first_actions.append(action_without_history(step))
        second_actions.append(action_without_history(step))
    history_effect = _rms_difference(np.array(first_actions), examples.action[list(probes)])
    randomness = _rms_difference(np.array(first_actions), np.array(second_actions))
    threshold = 2 * randomness + _STATE_THRESHOLD * examples.action.std(0) + 1e-6
    return bool((history_effect > threshold).any())


def _rms_difference(actions: np.ndarray, other_actions: np.ndarray) -> np.ndarray:
    return np.sqrt(((actions - other_actions) ** 2).mean(0))
