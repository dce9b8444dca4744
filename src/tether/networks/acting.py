"""Acts from NumPy to NumPy, with as little as possible done on each call."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from tether.compiling import Compiled
from tether.networks.actor import Controller
from tether.networks.normaliser import MOST_DEVIATIONS
from tether.spaces import Observation

_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {"tanh": np.tanh, "relu": lambda x: np.maximum(x, 0)}
# Beyond this many weights the arithmetic outweighs a compiled call's overhead.
_MOST_PLAIN_WEIGHTS = 30_000


class Acting:
    """`Controller.act` for one batch size.

    A compiled call costs about 100 µs between steps of a simulator, more than a small network's arithmetic. So the
    commonest controller, dense layers from one vector to continuous actions, is run in NumPy instead.
    """

    def __init__(self, controller: Controller, device: Any = None) -> None:
        structure = jax.tree.structure(controller)
        self._device = device or jax.local_devices(backend="cpu")[0]
        self._remembers, self._is_plain = controller.actor.torso.memory_size > 0, _is_plain(controller)

        def act(weights: list, parts: tuple, mask: Any, memory: Any, noise: Any) -> Any:
            action, memory = jax.tree.unflatten(structure, weights).act(Observation(parts, mask), memory, noise)
            return (action, memory) if self._remembers else action

        self._greedy, self._sampled = Compiled(act), Compiled(act)
        self.use(controller)

    def use(self, controller: Controller) -> None:
        """`controller` holds NumPy arrays."""
        self._plain = _plain(controller) if self._is_plain and not controller.epsilon else None
        if not self._plain:
            self._weights = jax.device_put(jax.tree.leaves(controller), self._device)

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


def _is_plain(controller: Controller) -> bool:
    actor, torso = controller.actor, controller.actor.torso
    return (
        [(leaf.kind, len(leaf.shape)) for leaf in torso.encoder.leaves] == [("box", 1)]
        and not (torso.encoder.custom or torso.recurrent or actor.actions.choices)
        and torso.stack.activation in _ACTIVATIONS
        and sum(array.size for array in jax.tree.leaves(actor)) <= _MOST_PLAIN_WEIGHTS
    )


def _plain(controller: Controller) -> Callable[[np.ndarray, np.ndarray | None], np.ndarray]:
    actor, (moments,) = controller.actor, controller.normaliser.moments
    layers = [(layer.weight, layer.bias) for layer in actor.torso.stack.layers]
    activation, spread, head = (
        _ACTIVATIONS[actor.torso.stack.activation],
        actor.spread,
        (actor.head.weight, actor.head.bias),
    )
    deviation, most = moments and moments.spread, np.float32(MOST_DEVIATIONS)

    def act(x: np.ndarray, noise: np.ndarray | None) -> np.ndarray:
        if moments:
            x = np.minimum(np.maximum((x - moments.mean) / deviation, -most), most)
        for weight, bias in layers:
            x = activation(x.dot(weight) + bias)
        mean = x.dot(head[0]) + head[1]
        return mean if noise is None else mean + spread * noise[..., -len(spread) :]

    return act
