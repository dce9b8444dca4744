"""Adapts a vector environment that the user has already made."""

import contextlib
from typing import Any

from gymnasium.vector import AutoresetMode, SyncVectorEnv

from tether.envs.adapters.foreign_vectors import StableBaselinesVector
from tether.envs.adapters.vector_members import Members, OverwriteDetector
from tether.envs.adapters.vector_simulator import VectorSimulator, autoreset_mode, mask_reader, takes_filler_steps
from tether.envs.calls import named_layers
from tether.envs.checks.coexistence import share_simulator
from tether.envs.checks.concerns import Concern, failed_check_reason
from tether.envs.environment import Environment
from tether.errors import RunFailed

_SHARED_SIMULATOR = (
    "the vector environment's instances share one simulator or generator, so that a step or a reset of one changes "
    "another, and what is learned may be wrong. Give a class or a function that makes one environment."
)
_LAST_STEP_OVERWRITTEN = (
    "the environment seems to use one {reused} for its steps and its reset. This vector resets it in another process "
    "before an episode's last step is sent, so that step is lost. Return a new one each time, or give a class or a "
    "function that makes one environment."
)


class VectorEnvironment(Environment):
    """The adapter for a vector environment. The vector fixes the number of environments, and where they run."""

    def _inspect(self) -> None:
        vector = self.made
        has_masks = mask_reader(vector) is not None
        resets_on_same_step = autoreset_mode(vector) == AutoresetMode.SAME_STEP
        self.fixed_num_envs = vector.num_envs
        self.drifts = takes_filler_steps(vector)
        self.shows_attributes = hasattr(vector.unwrapped, "get_attr") and not resets_on_same_step
        self._members = Members(vector)
        self.normalisers = self._members.normalisers + self.normalisers
        with self._members.watching():
            self.spaces = self._spaces_on_reset(vector.single_observation_space, vector.single_action_space, has_masks)
        # A cost that reads only the info is at risk too, since the info may hold the observation's own array.
        has_computed_cost = any(cost.function for cost in self.costs)
        self._overwrite_detector = None
        if has_computed_cost and resets_on_same_step and self._members.in_subprocesses:
            self._overwrite_detector = OverwriteDetector(self.spaces.observation)

    @property
    def misread_cost_reason(self) -> str:
        if self._overwrite_detector and self._overwrite_detector.is_overwritten:
            return _LAST_STEP_OVERWRITTEN.format(reused="array of observations")
        if self.costs and isinstance(self.made, StableBaselinesVector) and self.made.reuses_info:
            return _LAST_STEP_OVERWRITTEN.format(reused="info dictionary")
        return ""

    def _simulator(self, num_envs: int, workers: int) -> VectorSimulator:
        step_buffer, cost_reader = self._step_buffer(num_envs)
        return VectorSimulator(
            self.made, step_buffer, cost_reader, self.step_limit, self._members, self._overwrite_detector
        )

    def resolve_num_envs(self, wanted: int | None, playing: bool = True) -> list[Concern]:
        """Report environments that share a simulator. The user made them, so Tether cannot separate them."""
        may_share = isinstance(self.made.unwrapped, SyncVectorEnv | StableBaselinesVector)
        try:
            with contextlib.closing(self.trial_batch()) as batch:
                if playing and may_share and batch.num_envs > 1 and share_simulator(batch, in_lockstep=True):
                    self.dependence_reason = _SHARED_SIMULATOR
        except RunFailed as error:
            self.dependence_reason = failed_check_reason("whether instances share one simulator", error)
            return []
        return [Concern("fault", _SHARED_SIMULATOR)] if self.dependence_reason else []

    def _layers(self) -> list[tuple[str, Any]]:
        """Return the vector's layers, followed by those of its first environment if that is in this process."""
        members = self._members.in_process
        member_layers = named_layers(members[0].env) if members else []
        return named_layers(self.made) + member_layers
