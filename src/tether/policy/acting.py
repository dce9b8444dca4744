"""Acts from NumPy to NumPy, with as little as possible done on each call."""

from typing import Any

import jax
import numpy as np

from tether.compiling import Compiled, host_device
from tether.plain_actor import PlainActor
from tether.policy.controller import Explorer
from tether.spaces import Observation

# Beyond this many weights the arithmetic outweighs a compiled call's overhead.
_MOST_PLAIN_WEIGHTS = 30_000


class Acting:
    """`Explorer.act` for one batch size. The weights go only to where it acts.

    A compiled call costs about 100 µs between steps of a simulator, more than a small network's arithmetic. So a small
    actor that has a `plain` form acts by that.
    """

    def __init__(self, like: Explorer, device: Any = None) -> None:
        structure, self._device = jax.tree.structure(like), device or host_device()
        self._remembers = like.controller.actor.initial_memory().size > 0

        def act(weights: list, parts: tuple, mask: Any, memory: Any, noise: Any) -> Any:
            action, memory = jax.tree.unflatten(structure, weights).act(Observation(parts, mask), memory, noise)
            return (action, memory) if self._remembers else action

        self._greedy, self._sampled = Compiled(act), Compiled(act)
        self.use(like)

    def use(self, explorer: Explorer) -> None:
        small = sum(array.size for array in jax.tree.leaves(explorer.controller.actor)) <= _MOST_PLAIN_WEIGHTS
        self.plain: PlainActor | None = jax.tree.map(np.asarray, explorer).plain() if small else None
        if not self.plain:
            self._weights = jax.device_put(jax.tree.leaves(explorer), self._device)

    def __call__(
        self, seen: Observation, memory: np.ndarray, noise: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        if self.plain:
            return self.plain.act(seen, memory, None if noise is None else self.plain.dice(noise))
        act = self._greedy if noise is None else self._sampled
        if not self._remembers:
            return np.asarray(act(self._weights, seen.parts, seen.mask, None, noise)), memory
        action, remembered = act(self._weights, seen.parts, seen.mask, memory, noise)
        return np.asarray(action), np.array(remembered)
