"""Gets true values from a vector's members, which are the single environments inside it.

A member may have a normaliser of its own, and the vector may reset a member before its last step has been read.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tether.envs.adapters.divergence import DivergenceLog
from tether.envs.adapters.normalisers import require_unaffected, without_normalisers
from tether.envs.calls import layers
from tether.envs.object_graph import plain_copy
from tether.errors import TetherError
from tether.spaces import Leaf


class Members:
    """The environments inside one vector.

    Attributes:
        in_process: A stand-in for each environment, without its normalisers. It is empty if they cannot be reached.
        normalisers: The normalisers that were removed from the first environment.
        observation_space: One environment's observation space, before any wrapper around the vector changes it.

    Raises:
        TetherError: The environments have normalisers that cannot be bypassed.
    """

    def __init__(self, vector: Any) -> None:
        *wrappers, innermost = layers(vector)
        self._vector = innermost
        envs = getattr(innermost, "envs", None)
        self.in_process = [_Member(env) for env in envs] if isinstance(envs, list) else []
        self.normalisers = self.in_process[0].normalisers if self.in_process else ()
        self.observation_space = getattr(innermost, "single_observation_space", None) or innermost.observation_space
        self._divergence_log = DivergenceLog()
        if self.normalisers:
            for wrapper in wrappers:
                require_unaffected(wrapper, self.normalisers)
        if self.in_subprocesses:
            self._refuse_remote_normalisers()

    @property
    def in_subprocesses(self) -> bool:
        return hasattr(self._vector, "processes")

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Put the stand-ins in the vector for one reset or step. If there are none, watch MuJoCo's log instead."""
        if not self.in_process:
            with self._divergence_log.watching():
                yield
            return
        originals = self._vector.envs
        self._vector.envs = self.in_process
        try:
            yield
        finally:
            self._vector.envs = originals

    def _refuse_remote_normalisers(self) -> None:
        # Gymnasium's name for this method is `call`, and Stable-Baselines3's is `env_method`.
        call_on_each = getattr(self._vector, "call", None) or self._vector.env_method
        for attribute, name in (("obs_rms", "NormalizeObservation"), ("return_rms", "NormalizeReward")):
            if any(call_on_each("has_wrapper_attr", attribute)):
                raise TetherError(
                    f"the environments of this vector are wrapped in {name} in other processes, so the true values, "
                    f"which limits and returns need, are not known. Remove {name}: Tether standardises observations "
                    "and rewards itself. Or give a class or a function that makes one environment."
                )


class _Member:
    """A stand-in for one environment, which bypasses its normalisers and copies the last step of each episode."""

    def __init__(self, env: Any) -> None:
        self.env, self.normalisers = without_normalisers(env)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            # The reset that follows may write over both.
            observation, info = plain_copy((observation, info))
        return observation, reward, terminated, truncated, info


class OverwriteDetector:
    """A detector of resets, in another process, that write over an episode's last observation before it is sent.

    The symptom is that the last observation of every episode equals the first observation of the next. Each leaf
    (one array of a nested observation) is tested separately.
    """

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        self._leaf_count = len(leaves)
        # The leaves that have shown the symptom at every episode's end. A single number cannot be written over.
        self._suspect_leaves = {index for index, leaf in enumerate(leaves) if leaf.shape}
        self._varying_leaves: set[int] = set()
        self._has_seen_an_end = False

    def record_step(self, before: Sequence[np.ndarray], after: Sequence[np.ndarray]) -> None:
        for index in self._suspect_leaves - self._varying_leaves:
            if not np.array_equal(before[index], after[index]):
                self._varying_leaves.add(index)

    def record_episode_end(
        self, last: Sequence[np.ndarray], next_first: Sequence[np.ndarray], may_stack_frames: bool
    ) -> None:
        self._has_seen_an_end = True
        for index in list(self._suspect_leaves):
            matches = last[index] == next_first[index]
            if may_stack_frames:
                # A reset sets the earlier frames of a stacked observation to zero.
                matches = matches | (next_first[index] == 0)
            if not np.all(matches):
                self._suspect_leaves.remove(index)

    @property
    def is_overwritten(self) -> bool:
        """A leaf that never changes has the symptom anyway, so it counts only if all the leaves have the symptom."""
        all_are_suspect = len(self._suspect_leaves) == self._leaf_count
        some_suspect_varies = bool(self._suspect_leaves & self._varying_leaves)
        return self._has_seen_an_end and (all_are_suspect or some_suspect_varies)
