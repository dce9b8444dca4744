"""Watches the single environments inside a vector, which may reset one before its last step has been read."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tether.envs.adapters.divergence import DivergenceLog
from tether.envs.adapters.normalisers import require_indifferent, without_normalisers
from tether.envs.calls import layers
from tether.envs.object_graph import plain_copy
from tether.errors import TetherError
from tether.spaces import Leaf


class Members:
    """Those of one vector. `in_process` holds them where they can be reached, each beneath its normalisers.

    Raises:
        TetherError: They have normalisers beneath which they cannot be read.
    """

    def __init__(self, vector: Any) -> None:
        *wrappers, self._base = layers(vector)
        envs = getattr(self._base, "envs", None)
        self.in_process = [_Member(env) for env in envs] if isinstance(envs, list) else []
        self.normalisers = self.in_process[0].normalisers if self.in_process else ()
        self.observation_space = getattr(self._base, "single_observation_space", None) or self._base.observation_space
        self._log = DivergenceLog()
        if self.normalisers:
            for wrapper in wrappers:
                require_indifferent(wrapper, self.normalisers)
        if self.in_subprocesses:
            self._refuse_remote_normalisers()

    @property
    def in_subprocesses(self) -> bool:
        return hasattr(self._base, "processes")

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Goes around each reset and step of the vector, which is left as it was."""
        if not self.in_process:
            with self._log.watched():
                yield
            return
        originals = self._base.envs
        self._base.envs = self.in_process
        try:
            yield
        finally:
            self._base.envs = originals

    def _refuse_remote_normalisers(self) -> None:
        ask = getattr(self._base, "call", None) or self._base.env_method
        for attribute, name in (("obs_rms", "NormalizeObservation"), ("return_rms", "NormalizeReward")):
            if any(ask("has_wrapper_attr", attribute)):
                raise TetherError(
                    f"the environments of this vector are wrapped in {name} in other processes, so the true values, "
                    f"which limits and returns need, are not known. Remove {name}: Tether standardises observations "
                    "and rewards itself. Or give a class or a function that makes one copy."
                )


class _Member:
    """Stands in for one environment while its vector steps."""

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


class LastObservations:
    """Finds out whether, in another process, each reset writes over the last observation before that is sent.

    If so, the last observation of every episode is the first of the next.
    """

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        # A single number cannot be written over.
        self._suspects = {index for index, leaf in enumerate(leaves) if leaf.shape}
        self._leaf_count = len(leaves)
        self._varying: set[int] = set()
        self._has_ended = False

    def note_step(self, before: Sequence[np.ndarray], after: Sequence[np.ndarray]) -> None:
        unknown = self._suspects - self._varying
        self._varying |= {index for index in unknown if not np.array_equal(before[index], after[index])}

    def note_end(self, last: Sequence[np.ndarray], first: Sequence[np.ndarray], stacked: bool) -> None:
        """`stacked` observations have earlier frames, which a reset sets to zero."""
        self._has_ended = True
        for index in list(self._suspects):
            same = last[index] == first[index]
            if not np.all(same | (first[index] == 0) if stacked else same):
                self._suspects.remove(index)

    @property
    def overwritten(self) -> bool:
        """A part of the observation that never changes is no sign of it, unless no other part changes either."""
        return self._has_ended and (len(self._suspects) == self._leaf_count or bool(self._suspects & self._varying))
