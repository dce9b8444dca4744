"""A trained policy as users hold it, and the compiled call that acts."""

import dataclasses
from typing import Any

import jax
import numpy as np

from tether.compiling import Compiled
from tether.errors import TetherError
from tether.networks.actor import Controller
from tether.networks.network import Network
from tether.spaces import Observation, Spaces, nest


class Acting:
    """`Controller.act` from and to NumPy, for one batch size, with as little as possible done on each call."""

    def __init__(self, controller: Controller, device: Any = None) -> None:
        structure = jax.tree.structure(controller)
        self._device = device or jax.local_devices(backend="cpu")[0]
        self._remembers = controller.actor.torso.memory_size > 0

        def act(weights: list, parts: tuple, mask: Any, memory: Any, noise: Any) -> Any:
            action, memory = jax.tree.unflatten(structure, weights).act(Observation(parts, mask), memory, noise)
            return (action, memory) if self._remembers else action

        self._greedy, self._sampled = Compiled(act), Compiled(act)
        self.use(controller)

    def use(self, controller: Controller) -> None:
        self._weights = jax.device_put(jax.tree.leaves(controller), self._device)

    def __call__(
        self, seen: Observation, memory: np.ndarray, noise: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        act = self._greedy if noise is None else self._sampled
        if not self._remembers:
            return np.asarray(act(self._weights, seen.parts, seen.mask, None, noise)), memory
        action, remembered = act(self._weights, seen.parts, seen.mask, memory, noise)
        return np.asarray(action), np.array(remembered)


class Policy:
    """Chooses actions for one environment. Its public names are `act`, `reset` and `samples`."""

    def __init__(self, controller: Controller, spaces: Spaces, network: Network, samples: bool = False) -> None:
        self.controller = dataclasses.replace(jax.device_get(controller), epsilon=None)
        self.spaces, self.network, self.samples = spaces, network, samples
        self._visible = network.actor_leaves(spaces)
        self._acting = Acting(self.controller)
        self._rng = np.random.default_rng()
        self.reset()

    def reset(self, seed: int | None = None) -> None:
        """Clears the memory: call it at the start of each episode. `seed` makes sampled actions repeatable."""
        self.memory = np.zeros(self.controller.actor.torso.memory_size, np.float32)
        if seed is not None:
            self._rng = np.random.default_rng(seed)

    def act(self, observation: Any, *, mask: Any = None, sample: bool | None = None) -> Any:
        """An action that is ready for `env.step`. Left out, `sample` is `self.samples`."""
        parts: list[Any] = [None] * len(self.spaces.observation)
        for index in self._visible:
            leaf = self.spaces.observation[index]
            parts[index] = leaf.pick(observation).astype(leaf.stored, copy=False)
            if leaf.faults(parts[index]) is not None:
                raise TetherError(f"{leaf.name('observation')} is not finite, or not one of its space's values.")
        sampling = self.samples if sample is None else sample
        noise = self._rng.standard_normal(self.controller.noise_size, np.float32) if sampling else None
        raw, self.memory = self._acting(Observation(tuple(parts), self._legal(mask)), self.memory, noise)
        actions = self.spaces.actions
        return nest(actions.leaves, [part[()] for part in actions.for_environment(self.controller.squash(raw))])

    def _legal(self, mask: Any) -> np.ndarray | None:
        actions = self.spaces.actions
        if not actions.choices:
            if mask is not None:
                raise TetherError("this policy's actions are continuous, so it takes no mask.")
            return None
        if mask is None:
            if self.spaces.masked:
                raise TetherError('this policy was trained with action masks. Pass mask=, as in info["action_mask"].')
            return np.ones(sum(actions.choices), bool)
        legal = actions.flatten_mask(mask)
        if actions.stuck(legal):
            raise TetherError("the action mask leaves no legal action.")
        return legal

    def __reduce__(self) -> tuple:
        """Compiled code cannot be copied or sent to another process, so it is made again."""
        return Policy, (self.controller, self.spaces, self.network, self.samples)

    def __repr__(self) -> str:
        return f"<Policy, {'sampled' if self.samples else 'greedy'}, hidden {self.network.hidden}>"
