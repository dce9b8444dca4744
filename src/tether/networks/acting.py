"""Acts from NumPy to NumPy, with as little as possible done on each call."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from tether.compiling import Compiled, host_device
from tether.networks.controller import Explorer
from tether.networks.normaliser import MOST_DEVIATIONS, scale
from tether.spaces import Observation

# Beyond this many weights the arithmetic outweighs a compiled call's overhead.
_MOST_PLAIN_WEIGHTS = 30_000


class Acting:
    """`Explorer.act` for one batch size. The weights go only to where it acts.

    A compiled call costs about 100 µs between steps of a simulator, more than a small network's arithmetic. So a small
    actor that can be run in NumPy is.
    """

    def __init__(self, like: Explorer, device: Any = None) -> None:
        structure, actor = jax.tree.structure(like), like.controller.actor
        self._device = device or host_device()
        self._remembers = actor.initial_memory().size > 0
        small = sum(array.size for array in jax.tree.leaves(actor)) <= _MOST_PLAIN_WEIGHTS
        self._in_numpy = small and jax.tree.map(np.asarray, actor).in_numpy() is not None

        def act(weights: list, parts: tuple, mask: Any, memory: Any, noise: Any) -> Any:
            action, memory = jax.tree.unflatten(structure, weights).act(Observation(parts, mask), memory, noise)
            return (action, memory) if self._remembers else action

        self._greedy, self._sampled = Compiled(act), Compiled(act)
        self.use(like)

    def use(self, explorer: Explorer) -> None:
        self._plain = _plain(jax.tree.map(np.asarray, explorer)) if self._in_numpy else None
        if not self._plain:
            self._weights = jax.device_put(jax.tree.leaves(explorer), self._device)

    def __call__(
        self, seen: Observation, memory: np.ndarray, noise: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        if self._plain:
            return self._plain(seen.parts[0], noise), memory
        act = self._greedy if noise is None else self._sampled
        if not self._remembers:
            return np.asarray(act(self._weights, seen.parts, seen.mask, None, noise)), memory
        action, remembered = act(self._weights, seen.parts, seen.mask, memory, noise)
        return np.asarray(action), np.array(remembered)


def _plain(explorer: Explorer) -> Callable[[np.ndarray, np.ndarray | None], np.ndarray] | None:
    act, moments = explorer.controller.actor.in_numpy(), explorer.controller.normaliser.moments[0]
    if explorer.straying or not act:
        return None
    if not moments:
        return act
    mean, factor, most = moments.mean, scale(moments).astype(np.float32), np.float32(MOST_DEVIATIONS)
    return lambda x, noise: act(np.minimum(np.maximum((x - mean) * factor, -most), most), noise)
