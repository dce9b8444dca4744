"""Adapts a controller to choose the actions of a batch of parallel environments during an evaluation."""

from collections.abc import Sequence
from typing import Any, Protocol

import jax
import numpy as np

from tether.envs.batch import Batch, random_actions
from tether.envs.seeds import Stream, derive_seed
from tether.evaluation.external.controller import ExternalController, Inputs
from tether.policy.acting import Acting
from tether.policy.controller import Controller
from tether.policy.explorers import Explorer
from tether.rollout.record import take

# A random generator for the episode in each environment. None asks for deterministic actions.
Noise = Sequence[np.random.Generator] | None


class BatchController(Protocol):
    """Chooses a batch's actions from its step buffer, the arrays that hold each environment's latest step."""

    plays_one_at_a_time: bool  # whether it can serve only one episode at a time

    def begin(self, starting: Any, /) -> None:
        """Prepare for new episodes. `starting` is a mask or a slice that picks the environments which start one."""

    def act(self, noise: Noise) -> tuple[np.ndarray, ...]:
        """Return every environment's action, as an array for each leaf (array) of the nested action space."""


class CompiledNetworks:
    """Adapts Tether's own controllers to one batch, and compiles each architecture only once.

    Controllers with the same architecture share the compiled program and its weights. So of those, only the one that
    was adapted last may act.
    """

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._acting_by_architecture: dict[Any, Acting] = {}

    def batch_controller(self, controller: Controller) -> "NetworkBatchController":
        explorer = Explorer(controller)
        leaves, structure = jax.tree.flatten(explorer)
        architecture = (structure, tuple(leaf.shape for leaf in leaves))
        if architecture not in self._acting_by_architecture:
            self._acting_by_architecture[architecture] = Acting(explorer)
        acting = self._acting_by_architecture[architecture]
        acting.use(explorer)
        return NetworkBatchController(self._batch, controller, acting)


class NetworkBatchController:
    """Runs one of Tether's own controllers on every environment at once."""

    plays_one_at_a_time = False

    def __init__(self, batch: Batch, controller: Controller, acting: Acting) -> None:
        self._acting = acting
        self._guard = batch.guard if controller.guard else None
        self._actions = batch.spaces.actions
        self._memory = controller.initial_memory(batch.num_envs)

        # The arrays that the actor reads are found by their keys, because the environment need not give those that
        # only the critic saw. They are views of the step buffer, so they always show the current observation.
        current = batch.step_buffer.current
        parts_by_path = {leaf.path: part for leaf, part in zip(batch.spaces.observation, current.parts, strict=True)}
        visible_parts = [parts_by_path[leaf.path] if leaf else None for leaf in controller.visible_leaves]
        self._observation = current._replace(parts=tuple(visible_parts))

    def begin(self, starting: Any, /) -> None:
        self._memory[starting] = 0

    def act(self, noise: Noise) -> tuple[np.ndarray, ...]:
        variates = None
        if noise:
            normal_draws = np.array([rng.standard_normal(self._actions.noise_size, np.float32) for rng in noise])
            variates = self._acting.variates(normal_draws)
        if self._guard:
            self._guard.inform(self._memory)
        decision = self._acting(self._observation, self._memory, variates)
        self._memory = decision.next_memory
        if self._guard:
            self._guard.follow(self._memory)
        return self._actions.for_environment(decision.applied_action)


class ConstantBatchController:
    """Takes one raw action at every step."""

    plays_one_at_a_time = False

    def __init__(self, batch: Batch, action: np.ndarray) -> None:
        self._actions = batch.spaces.actions.for_environment(np.tile(action, (batch.num_envs, 1)).astype(np.float32))

    def begin(self, starting: Any, /) -> None:
        """There is nothing to prepare."""

    def act(self, noise: Noise) -> tuple[np.ndarray, ...]:
        return self._actions


def inputs_of(batch: Batch, env_index: int, with_info: bool, seed: int | None) -> Inputs:
    """What a user's controller may read of an environment. `seed` is its seed in this episode, or None at first."""
    step_buffer = batch.step_buffer
    previous_action = None
    if seed is None:
        # The controller gets a seed of its own. With the environment's, it could draw the coming disturbances.
        seed = derive_seed(step_buffer.episode_seed(env_index) % 2**32, Stream.NOISE)
    else:
        previous_action = tuple(part[env_index].copy() for part in step_buffer.actions)
    returned = batch.simulator.returned(env_index, with_info)
    legal = batch.spaces.legal(take(step_buffer.current, env_index)) if batch.spaces.actions.choices else None
    return Inputs(returned.observation, returned.info, legal, seed, previous_action)


class ExternalBatchController:
    """Runs a controller that Tether did not train, on the one active environment.

    Some simulators step their inactive environments all the same. Those get random actions.

    Attributes:
        inputs: What the controller was given at the latest step.
    """

    plays_one_at_a_time = True

    def __init__(self, batch: Batch, external: ExternalController) -> None:
        self._batch = batch
        self._external = external
        self._rng = np.random.default_rng(0)
        self._idle_actions = self._random_actions()

    def _random_actions(self) -> tuple[np.ndarray, ...]:
        return self._batch.spaces.actions.for_environment(random_actions(self._batch, self._rng))

    def begin(self, starting: Any, /) -> None:
        """Do nothing. The controller is reset at its first step, since its `reset` may take the first observation."""

    def act(self, noise: Noise) -> tuple[np.ndarray, ...]:
        batch = self._batch
        step_buffer = batch.step_buffer
        env_index = int(step_buffer.active.argmax())
        actions = self._random_actions() if batch.spaces.actions.choices else self._idle_actions
        has_ended = batch.ended[env_index]
        if has_ended and batch.simulator.resets_on_next_step:
            # The environment still shows its last observation, and spends this step on its reset.
            return actions

        episode_step = 1 if has_ended else 1 + int(step_buffer.episode_step[env_index])
        seed = None if episode_step == 1 else self.inputs.seed
        self.inputs: Inputs = inputs_of(batch, env_index, self._external.takes_info, seed)
        rng = noise[env_index] if noise else None
        parts = self._external.act(batch.spaces, self.inputs, rng, episode_step)
        for action, part in zip(actions, parts, strict=True):
            action[env_index] = part
        return actions
