"""The deployed controller: everything between an observation and the action that the environment receives."""

import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from tether.policy.guard import HandOver, Watch
from tether.policy.linear_law import LinearLaw
from tether.policy.networks import Actor, Distribution, Network, Normaliser
from tether.policy.pipeline import (
    Clip,
    ControlStep,
    Memory,
    Normalise,
    RunNetwork,
    Scale,
    Squash,
    Stage,
    run_pipeline,
    run_stages,
)
from tether.spaces import ADDED_PATH, LAST_ACTION, Leaf, Observation, Spaces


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
        input_spaces = network.input_spaces(spaces)
        return Controller(
            Actor(rng, input_spaces, network, state_dependent_std=state_dependent_std),
            Normaliser.create(input_spaces, network.normalise_observations),
            squashed,
            network.input_stages(spaces),
            network.output_stages(spaces),
        )

    @property
    def visible_leaves(self) -> tuple[Leaf | None, ...]:
        """The leaves of the environment's observation, with None for those that only a critic sees."""
        return tuple(leaf for leaf in self.actor.visible_leaves if leaf is None or leaf.path != ADDED_PATH)

    @property
    def law(self) -> LinearLaw | None:
        return next((stage for stage in self.input_stages if isinstance(stage, LinearLaw)), None)

    def with_law(self, law: LinearLaw) -> "Controller":
        stages = tuple(law if isinstance(stage, LinearLaw) else stage for stage in self.input_stages)
        return dataclasses.replace(self, input_stages=stages)

    @property
    def guard(self) -> Watch | None:
        return next((stage for stage in self.input_stages if isinstance(stage, Watch)), None)

    def with_input_range(self, input_range: Any) -> "Controller":
        """If it has a guard, that also acts on any input outside this `InputRange`."""
        if not self.guard:
            return self
        guard = dataclasses.replace(self.guard, input_range=input_range)
        return dataclasses.replace(self, input_stages=(guard, *self.input_stages[1:]))

    def pipeline(self, choose: Callable[[Distribution], Array] = Distribution.mode) -> list[Stage]:
        """Its stages in order. `choose` takes an action from the network's distribution."""
        actions = self.actor.actions
        stages = [*self.input_stages, Normalise(self.normaliser), RunNetwork(self.actor, choose)]
        if self.squashed:
            stages.append(Squash())
        elif self.output_stages:
            # Scaling clips too, but these stages must see an action that the actuator could take.
            stages.append(Clip(actions))
        stages += self.output_stages
        if self.guard:
            stages.append(HandOver(self.guard))
        return [*stages, Scale(actions)]

    def step(
        self, observation: Observation, memory: Memory, choose: Callable[[Distribution], Array] = Distribution.mode
    ) -> tuple[ControlStep, Memory]:
        """Compute one control step and the next memory, for any leading axes."""
        return run_pipeline(self.pipeline(choose), ControlStep(observation, observation), self._after_guard(memory))

    def _after_guard(self, memory: Memory) -> Memory:
        """If the guard acted in the last step, make every stage's memory follow the action that was really applied."""
        guard = self.guard
        if not guard:
            return memory
        stages = self.pipeline()
        with jax.named_scope("AfterGuard"):
            applied_action = guard.actions.from_units(memory[..., LAST_ACTION : guard.memory_size])
            parts = jnp.split(memory, np.cumsum([stage.memory_size for stage in stages])[:-1], -1)
            followed = [stage.overridden(part, applied_action) for stage, part in zip(stages, parts, strict=True)]
            return jnp.where(memory[..., :1] > 0, jnp.concatenate(followed, -1), memory)

    def initial_memory(self, *batch: int) -> np.ndarray:
        """The memory of all its stages at the start of an episode."""
        size = sum(stage.memory_size for stage in self.pipeline())
        return np.zeros((*batch, size), np.float32)

    def network_input(self, observation: Observation, memory: Memory) -> Observation:
        """The observation after the input stages."""
        step, _ = run_stages(self.input_stages, ControlStep(observation, observation), self._after_guard(memory))
        return step.network_input

    def memory_after(self, observation: Observation, memory: Memory, action: Array) -> Memory:
        """The next memory, if `action` is what was chosen from the network's distribution."""
        _, next_memory = self.step(observation, memory, choose=lambda _: action)
        return next_memory

    def memories_before(self, observations: Observation, applied_actions: Any, starts: Any) -> Memory:
        """The memory before each of some recorded steps, of which `starts` marks each episode's first.

        Only the input stages' part is filled in, since another controller chose the actions.
        """
        blank = jnp.asarray(self.initial_memory())

        def advance(memory: Array, row: tuple[Observation, Array, Array]) -> tuple[Array, Array]:
            observation, applied_action, starts_episode = row
            memory = jnp.where(starts_episode, 0, memory)
            step = ControlStep(observation, observation, applied_action=applied_action)
            _, own_memory = run_pipeline(self.input_stages, step, memory)
            return blank.at[: len(own_memory)].set(own_memory), memory

        _, memories = jax.lax.scan(advance, blank, (observations, applied_actions, starts))
        return memories

    def network_inputs(
        self, observation: Observation, next_observation: Observation, memory: Memory, action: Array, applied: Array
    ) -> tuple[Observation, Observation, Memory]:
        """A transition as the network meets it: both observations after the input stages, and the network's memory.

        To an algorithm, the input and output stages and any guard are part of the environment.
        """
        next_memory = self.memory_after(observation, memory, action)
        if self.guard:
            last_action = np.s_[..., LAST_ACTION : self.guard.memory_size]
            next_memory = next_memory.at[last_action].set(self.actor.actions.in_units(applied))
        start = sum(stage.memory_size for stage in self.input_stages)
        network_memory = memory[..., start : start + self.actor.torso.memory_size]
        return (
            self.network_input(observation, memory),
            self.network_input(next_observation, next_memory),
            network_memory,
        )


def weights_digest(controller: Controller) -> str:
    """A short hash of all its arrays."""
    arrays = (np.asarray(array).tobytes() for array in jax.tree.leaves(controller))
    return hashlib.sha256(b"".join(arrays)).hexdigest()[:16]
