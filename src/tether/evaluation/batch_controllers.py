"""What chooses the actions of a batch while it is judged: one of Tether's networks, or someone else's controller."""

from collections.abc import Sequence
from typing import Any, Protocol

import jax
import numpy as np

from tether.envs.batch import Batch, random_actions
from tether.envs.seeds import Stream, derive
from tether.evaluation.external.controller import ExternalController, Inputs
from tether.policy.acting import Acting
from tether.policy.controller import Controller
from tether.policy.explorers import Explorer
from tether.rollout.record import take

# A generator for each copy, which belongs to its episode. None asks for the action without noise.
Noise = Sequence[np.random.Generator] | None


class BatchController(Protocol):
    alone: bool  # it can serve only one episode at a time

    def begin(self, num_envs: Any) -> None:
        """These copies are about to start an episode."""

    def act(self, noise: Noise) -> tuple[np.ndarray, ...]:
        """Every copy's action, as an array for each leaf of the space."""


class CompiledNetworks:
    """Makes pilots for one batch. Controllers of one form share what was compiled, so only the newest pilot may act."""

    def __init__(self, batch: Batch) -> None:
        self._batch, self._acting = batch, dict[Any, Acting]()

    def batch_controller(self, controller: Controller) -> "NetworkBatchController":
        leaves, structure = jax.tree.flatten(explorer := Explorer(controller))
        form = structure, *(leaf.shape for leaf in leaves)
        if form not in self._acting:
            self._acting[form] = Acting(explorer)
        self._acting[form].use(explorer)
        return NetworkBatchController(self._batch, controller, self._acting[form])


class NetworkBatchController:
    alone = False

    def __init__(self, batch: Batch, controller: Controller, acting: Acting) -> None:
        self._acting, self._actions = acting, batch.spaces.actions
        self._memory, current = controller.initial_memory(batch.num_envs), batch.step_buffer.current
        # The actor's leaves, by path: the environment need not give those that only the critic saw.
        parts = dict(zip((leaf.path for leaf in batch.spaces.observation), current.parts, strict=True))
        self._seen = current._replace(
            parts=tuple(leaf and parts[leaf.path] for leaf in controller.actor.visible_leaves)
        )

    def begin(self, num_envs: Any) -> None:
        self._memory[num_envs] = 0

    def act(self, noise: Noise) -> tuple[np.ndarray, ...]:
        variates = None
        if noise:
            drawn = np.array([rng.standard_normal(self._actions.noise_size, np.float32) for rng in noise])
            variates = self._acting.variates(drawn)
        decision = self._acting(self._seen, self._memory, variates)
        self._memory = decision.next_memory
        return self._actions.for_environment(decision.applied_action)


class ExternalBatchController:
    """It serves the one active copy. Where the rest are stepped all the same, they act at random.

    `inputs` are what the controller was last given.
    """

    alone = True

    def __init__(self, batch: Batch, external: ExternalController) -> None:
        self._batch = batch
        self._external = external
        self._rng = np.random.default_rng(0)
        self._idle = self._at_random()

    def _at_random(self) -> tuple[np.ndarray, ...]:
        return self._batch.spaces.actions.for_environment(random_actions(self._batch, self._rng))

    def begin(self, num_envs: Any) -> None:
        """The controller is reset at its first step, since its `reset` may take the first observation."""

    def act(self, noise: Noise) -> tuple[np.ndarray, ...]:
        batch, step_buffer = self._batch, self._batch.step_buffer
        copy = int(step_buffer.active.argmax())
        actions = self._at_random() if batch.spaces.actions.choices else self._idle
        # Such a copy still shows its last observation, and its action is not used.
        if batch.ended[copy] and batch.simulator.resets_on_next_step:
            return actions
        episode_step = 1 if batch.ended[copy] else 1 + int(step_buffer.episode_step[copy])
        if episode_step == 1:
            # With the environment's own seed, the controller could draw the very disturbances that it is to meet.
            self._seed = derive(step_buffer.episode_seed(copy), Stream.NOISE)
        returned = batch.simulator.returned(copy, self._external.takes_info)
        legal = batch.spaces.legal(take(step_buffer.current, copy))
        self.inputs = Inputs(returned.observation, returned.info, legal, self._seed)
        parts = self._external.act(batch.spaces, self.inputs, noise[copy] if noise else None, episode_step)
        for action, part in zip(actions, parts, strict=True):
            action[copy] = part
        return actions
