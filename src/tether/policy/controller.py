"""The deployed controller: everything between an observation and the action that the environment receives."""

import hashlib
from collections.abc import Callable

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array

from tether.policy.networks import Actor, Distribution, Network, Normaliser
from tether.policy.pipeline import Clip, ControlStep, Memory, Normalise, RunNetwork, Scale, Squash, Stage, run_stages
from tether.spaces import Observation, Spaces


class Controller(eqx.Module):
    """All that a policy file stores. Algorithms train its `actor` and update its `normaliser`.

    If it is `squashed`, continuous actions are bounded by a tanh. Otherwise they are clipped.
    """

    actor: Actor
    normaliser: Normaliser
    squashed: bool = eqx.field(static=True, default=False)
    input_stages: tuple[Stage, ...] = ()
    output_stages: tuple[Stage, ...] = ()

    @staticmethod
    def create(
        rng: np.random.Generator,
        spaces: Spaces,
        network: Network,
        *,
        squashed: bool = False,
        state_dependent_std: bool = False,
    ) -> "Controller":
        return Controller(
            Actor(rng, spaces, network, state_dependent_std=state_dependent_std),
            Normaliser.create(spaces, network.normalise_observations),
            squashed,
            network.input_stages(spaces),
            network.output_stages(spaces),
        )

    def pipeline(self, choose: Callable[[Distribution], Array] = Distribution.mode) -> list[Stage]:
        """Its stages in order. `choose` takes an action from the network's distribution."""
        actions = self.actor.actions
        stages = [*self.input_stages, Normalise(self.normaliser), RunNetwork(self.actor, choose)]
        if self.squashed:
            stages.append(Squash())
        elif self.output_stages:
            # Scaling clips too, but these stages must see an action that the actuator could take.
            stages.append(Clip(actions))
        return [*stages, *self.output_stages, Scale(actions)]

    def step(
        self, observation: Observation, memory: Memory, choose: Callable[[Distribution], Array] = Distribution.mode
    ) -> tuple[ControlStep, Memory]:
        """Compute one control step and the next memory, for any leading axes."""
        return run_stages(self.pipeline(choose), ControlStep(observation, observation), memory)

    def initial_memory(self, *batch: int) -> np.ndarray:
        """The memory of all its stages at the start of an episode."""
        size = sum(stage.memory_size for stage in self.pipeline())
        return np.zeros((*batch, size), np.float32)

    def network_inputs(
        self, observation: Observation, next_observation: Observation, memory: Memory
    ) -> tuple[Observation, Observation, Memory]:
        """A transition as the network meets it: both observations after the input stages, and the network's memory.

        To an algorithm, the input and output stages are part of the environment.
        """
        step, next_memory = run_stages(self.input_stages, ControlStep(observation, observation), memory)
        next_step, _ = run_stages(self.input_stages, ControlStep(next_observation, next_observation), next_memory)
        start = next_memory.shape[-1]
        network_memory = memory[..., start : start + self.actor.torso.memory_size]
        return step.network_input, next_step.network_input, network_memory


def weights_digest(controller: Controller) -> str:
    """A short hash of all its arrays."""
    arrays = (np.asarray(array).tobytes() for array in jax.tree.leaves(controller))
    return hashlib.sha256(b"".join(arrays)).hexdigest()[:16]
