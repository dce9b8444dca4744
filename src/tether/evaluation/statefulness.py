"""Finds out whether a controller's action depends on earlier steps of the episode, as that of a PI loop does."""

import contextlib
from typing import Any

import numpy as np

from tether.envs.batch import Batch
from tether.envs.seeds import Stream
from tether.evaluation.batch_controllers import ExternalBatchController, Noise
from tether.evaluation.episode_runner import EpisodeRunner, OutOfSteps
from tether.evaluation.evaluation import Contender
from tether.evaluation.external.controller import ExternalController, Inputs
from tether.linear.regression import root_mean_square

# The controller runs the plant for this many steps,
_PLAYED_STEPS = 300
# and is then shown the inputs of this many of them again, without their history.
_PROBES = 50
# It has state if that changes its action by more than this share of the actions' standard deviation.
_STATE_THRESHOLD = 0.005


class _RecordingController(ExternalBatchController):
    """Keeps each step's inputs, its raw action, and whether it began an episode."""

    def __init__(self, batch: Batch, external: ExternalController) -> None:
        super().__init__(batch, external)
        self.steps: list[tuple[Inputs, np.ndarray, bool]] = []

    def act(self, noise: Noise) -> tuple[np.ndarray, ...]:
        batch = self._batch
        index = int(batch.step_buffer.active.argmax())
        is_first = bool(batch.ended[index] or batch.step_buffer.episode_step[index] == 0)
        is_idle = batch.ended[index] and batch.simulator.resets_on_next_step
        action = super().act(noise)
        if not is_idle:
            self.steps.append((self.inputs.copied(), batch.spaces.actions.encode(action)[index], is_first))
        return action


def has_state(contender: Contender, batch: Batch, share: float = _STATE_THRESHOLD) -> bool:
    """Each probe is shown to the controller twice, without its history.

    The difference between those two actions measures its randomness. It has state if its original action differs from
    them by over twice that, and by a further `share` of the actions' standard deviation.
    """
    controller = contender.controller
    if not isinstance(controller, ExternalController):
        return bool(controller.initial_memory().size)
    recorder = _RecordingController(batch, controller)
    until = _PLAYED_STEPS * batch.num_envs
    with contextlib.suppress(OutOfSteps):
        EpisodeRunner(batch, None).play(recorder, _PLAYED_STEPS, sample=False, seed=0, stream=Stream.PROBE, until=until)
    first_inputs, _, _ = recorder.steps[0]
    probes = recorder.steps[:: max(1, len(recorder.steps) // _PROBES)]

    def actions_without_history() -> Any:
        # The info of a reset may differ from that of a step, so each replay begins with the inputs from a reset.
        episodes = [[inputs] if is_first else [first_inputs, inputs] for inputs, _, is_first in probes]
        return np.array([batch.spaces.actions.encode(controller.replay(batch.spaces, steps)[-1]) for steps in episodes])

    actions = np.array([action for _, action, _ in probes])
    replayed = actions_without_history()
    randomness = root_mean_square(replayed - actions_without_history())
    threshold = 2 * randomness + share * actions.std(0) + 1e-6
    return bool((root_mean_square(replayed - actions) > threshold).any())
